"""Pax's loss function as the core's plan needs it: a function of any number of rows."""

import itertools
import re
from collections.abc import Sequence
from fractions import Fraction

import jax

from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import train_step
from paxclip.learners._stock.layers import Sized
from paxclip.learners._stock.train_step import GradCall
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import roles
from paxclip.optimizers._window import whole_loss
from paxclip.optimizers._window.loop import Loop


def with_rows(batch: Tree) -> list[jax.Array]:
    """The arrays of a batch that have a row for each example."""
    return list(itertools.compress(jax.tree.leaves(batch), train_step.have_rows(batch)))


def overwritten(call: GradCall, hparams: Tree) -> Overwritten:
    """Picks the FP8 scales among the variables that get a gradient, which `hparams` describes."""
    names = trees.names(roles.only_fp8(call.with_grad, hparams)) if hparams else ()
    return Overwritten([f"^{re.escape(name)}$" for name in names])


def whole(
    call: GradCall,
    weighing: Weighing,
    hparams: Tree,
    *,
    sub_batch_rows: int,
    run: int = 1,
    loop: Loop,
    batch: Sequence[jax.Array],
    is_folded: bool = False,
) -> whole_loss.WholeLoss:
    """The loss of rows like those of `call`, whose inputs are one of the input's batches.

    Each `run` adjacent rows lie in one sub-batch.
    """
    given, replicas = train_step.rows_of(call.inputs), train_step.num_replicas()
    leaves, flags = jax.tree.leaves(call.inputs), train_step.have_rows(call.inputs)

    def loss_fn(weights: Tree, batch: Sequence[jax.Array], *_: object) -> whole_loss.Outputs:
        rows, arrays = len(batch[0]), iter(batch)
        inputs = [next(arrays) if flag else x for x, flag in zip(leaves, flags, strict=True)]
        resized = call._replace(with_grad=weights, inputs=trees.like_structure(inputs, call.inputs))
        sized = Sized(
            times=Fraction(rows, given), sub_batches=rows // sub_batch_rows, run=Fraction(run, rows)
        )
        with sized.applied():
            loss, aux = resized.forward()
        weight, outputs = weighing.declared(aux), train_step.outputs_of(aux)
        # Under pmap, Pax has weighed the replicas already, and the core will average them.
        return whole_loss.Outputs(
            loss=loss * replicas,
            weight=None if weight is None else weight / replicas,
            aux=outputs and outputs._replace(updated_vars={}, per_example=None),
            per_example=outputs and outputs.per_example,
            mutable=outputs and outputs.updated_vars,
        )

    return whole_loss.WholeLoss(
        loss_fn=loss_fn,
        loop=loop,
        weights=call.with_grad,
        overwritten=overwritten(call, hparams),
        is_apart=bool(train_step.replica_axis()),
        has_forced_weight=True,
        joins_per_example=True,
        batch=batch,
        is_folded=is_folded,
    )
