"""Pax's loss function as the core's plan needs it: a function of any number of rows."""

import itertools
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer

from paxclip.learners._modes.weighing import Weighing, scalars_of
from paxclip.learners._stock import train_step
from paxclip.learners._stock.layers import Sized
from paxclip.learners._stock.train_step import GradCall
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import roles
from paxclip.optimizers._window import parts, whole_loss
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.parts import Parts


def with_rows(batch: Tree) -> list[Any]:
    """The arrays of a batch that have a row for each example."""
    return list(itertools.compress(jax.tree.leaves(batch), train_step.have_rows(batch)))


def whole(
    call: GradCall,
    weighing: Weighing,
    hparams: Tree,
    *,
    sub_batch_rows: int,
    run: int = 1,
    loop: Loop,
    **fields: Any,
) -> whole_loss.WholeLoss:
    """The loss of rows like those of `call`, whose inputs are one of the input's batches.

    Each `run` adjacent rows lie in one sub-batch. `fields` are the others of `WholeLoss`.
    """
    given, replicas = train_step.rows_of(call.inputs), train_step.num_replicas()
    leaves, flags = jax.tree.leaves(call.inputs), train_step.have_rows(call.inputs)

    def loss_fn(weights: Tree, batch: Sequence[Any], *_: Any) -> whole_loss.Outputs:
        rows, arrays = len(batch[0]), iter(batch)
        inputs = [next(arrays) if flag else x for x, flag in zip(leaves, flags, strict=True)]
        own = call._replace(with_grad=weights, inputs=trees.like_structure(inputs, call.inputs))
        sized = Sized(
            times=Fraction(rows, given), sub_batches=rows // sub_batch_rows, run=Fraction(run, rows)
        )
        with sized.applied():
            loss, aux = own.forward()
        weight, outputs = weighing.declared(aux), train_step.outputs_of(aux)
        # Under pmap, Pax has weighed the replicas already, and the core will average them.
        return whole_loss.Outputs(
            loss=loss * replicas,
            weight=None if weight is None else weight / replicas,
            aux=outputs and outputs._replace(updated_vars={}),
            mutable=outputs and outputs.updated_vars,
        )

    fp8 = trees.names(roles.only_fp8(call.with_grad, hparams)) if hparams else ()
    return whole_loss.WholeLoss(
        loss_fn=loss_fn,
        loop=loop,
        weights=call.with_grad,
        overwritten=Overwritten([f"^{re.escape(name)}$" for name in fp8]),
        is_apart=bool(train_step.replica_axis()),
        has_forced_weight=True,
        **fields,
    )


def combined(call: GradCall, combine: Callable[..., Any], keys: Sequence[str]) -> GradCall:
    """Returns a call whose loss is that of `combine`. `keys` name the model's own."""

    def loss_fn(with_grad: Tree, rest: Any, key: Any) -> Any:
        _, aux = call.loss_fn(with_grad, rest, key)
        outputs = train_step.required_outputs(aux)
        params = call._replace(with_grad=with_grad, no_grad=rest[0]).variables(base_layer.PARAMS)
        sums = {name: _as_sum(*pair) for name, pair in scalars_of(aux).items()}
        offered = Parts(sums, outputs.per_example, jnp.ones(()))
        program = Program.of(lambda each: parts.checked_loss(combine(params, each)), offered)
        if not any(program.reads[:-1]):
            raise ValueError(
                "combine reads nothing that the model returns, so the data would have no effect: "
                f"use parts.sums, which holds {trees.listing(sorted(sums))}, or parts.rows."
            )
        loss, scalars = program(offered), outputs.scalars.copy()
        if len(keys) == 1 and keys[0] in scalars:
            scalars[keys[0]] = (loss, scalars[keys[0]][1])
        info = tuple(outputs._replace(loss=loss, scalars=scalars))
        return loss / train_step.num_replicas(), aux.replace(aux_info=info, loss_weight=None)

    return call._replace(loss_fn=loss_fn)


def _as_sum(value: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    """Turns a mean and its weight into a total and that weight. A mean of nothing may be NaN."""
    weight = trees.widen(weight * 1.0)
    return jnp.where(weight != 0, trees.widen(value) * weight, 0), weight
