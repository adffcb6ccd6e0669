"""Taking the gradient of one batch by itself, and finding what it weighs in a window."""

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes import loss
from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import train_step
from paxclip.learners._stock.train_step import GradCall
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.sizes import means
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.verdicts import Rules


def weighed(
    gradient: sgf.BaseStochasticGradient, call: GradCall, weighing: Weighing, mean: means.Mean
) -> tuple[tuple[jax.Array, sgf.GradAuxInfo], Tree, jax.Array]:
    """Returns Pax's `(loss, aux)`, the gradient, and the batch's weight over all replicas."""
    (value, aux), grads = call.run(train_step.own_grad_fn(gradient))
    weight = weighing.declared(aux)
    if weighing.weigh_by is not None and not weighing.exact:
        weight = weighing.named(aux)
    elif mean.count is not None:
        weight, axis = jnp.asarray(mean.count, jnp.float32), train_step.replica_axis()
        if weighing.exact:  # No weight is right for such a batch, so it must not pass for sound.
            weight = jnp.where(mean.is_floored, jnp.nan, weight)
        weight = jax.lax.psum(weight, axis) if axis else weight
    aux, grads = train_step.without_empty_replica(value, aux, grads)
    return (value, aux), grads, jnp.ones(()) if weight is None else weight


def mean_of(call: GradCall, weighing: Weighing, hparams: Tree, length: int) -> means.Mean:
    """Reads what the loss of one batch, in a window of `length`, is a mean over."""
    if not (rows := train_step.rows_of(call.inputs)):
        return means.Mean(None, None)
    whole = loss.whole(
        call,
        weighing,
        hparams and trees.restrict(hparams, call.with_grad),
        sub_batch_rows=rows,
        loop=Loop(accumulator=Accumulator(rules=Rules(length=1, on_anomaly="drop"))),
        batch=list(map(jnp.asarray, loss.with_rows(call.inputs))),
    )
    return whole.mean(length, is_replicated=train_step.num_replicas() > 1)
