"""The core's side of the plain window: one sub-batch's gradient, and the batch's outputs."""

import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from paxclip.optimizers._api.losses import LossCall
from paxclip.optimizers._base import memory, placement, programs, trees
from paxclip.optimizers._base.in_place import Leaves
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import sharing
from paxclip.optimizers._window import on_replicas, reducers
from paxclip.optimizers._window.loop import Summed
from paxclip.optimizers._window.on_replicas import Forward
from paxclip.optimizers._window.plain import Pass, PlainWindow
from paxclip.optimizers._window.whole_loss import Outputs


def add_up(
    window: PlainWindow,
    loss: LossCall,
    state: StageState,
    ways: Mapping[str, str],
    replicas: Replicas | None,
    *,
    exact: bool,
) -> tuple[Summed, Outputs, Arrays]:
    """`exact` says that one sub-batch is all of the batch, so that it has the batch's own key."""
    loop, dtype = window.loop, trees.norm_dtype(trees.gradients(loss.weights))

    def forward(leaves: Arrays, rows: Arrays, key: jax.Array | None, mutable: Leaves) -> Outputs:
        call = loss.with_weights(trees.with_gradients(loss.weights, leaves)).with_rows(rows)
        outputs = call.replaced(mutable).outputs(loop.axes, key)
        loop.placed.check_loss(outputs.loss)
        return outputs._replace(
            loss=placement.plain(outputs.loss),
            weight=jnp.asarray(1.0 if outputs.weight is None else outputs.weight, dtype),
            aux=(outputs.aux, dict.fromkeys(outputs.mutable)),  # The keys tell what was written.
            mutable=mutable | outputs.mutable,
        )

    def passes(window: PlainWindow, forward: Forward, share: float) -> Callable[..., Pass]:
        def run(rows: Arrays, key: jax.Array | None, mutable: Leaves) -> Pass:
            def value_of(leaves: Arrays) -> tuple[jax.Array, Outputs]:
                outputs = forward(leaves, rows, key, mutable)
                if not exact:
                    programs.if_differentiated(outputs.weight, _warn_of_ratio)
                return placement.make_varying(trees.widen(outputs.loss), loop.axes), outputs

            leaves = trees.gradients(placement.make_varying(window.weights, loop.axes))
            value, backward, outputs = jax.vjp(value_of, leaves, has_aux=True)

            def gradient(factor: jax.Array | None) -> Tree:
                seed = placement.zeros_like(value) + share
                (leaves,) = backward(seed if factor is None else seed * factor.astype(value.dtype))
                return trees.with_gradients(loss.weights, memory.on_device(leaves))

            weight = jax.lax.stop_gradient(jnp.asarray(outputs.weight))
            stacked = outputs.aux, outputs.per_example
            return Pass(outputs.loss, weight, stacked, outputs.mutable, gradient)

        return run

    batch, dims = loss.rows, loss.row_dims(loss.batch)
    given: Tree = {"state": state, "key": None if exact else loss.key, "mutable": loss.state}
    added = on_replicas.plain(window, forward, passes, batch, replicas, dims=dims, **given)
    summed, ((aux, written), per_example) = added.summed, added.outputs
    rows, reducer = loop.rows_of(batch, dims), reducers.Reducer(summed.kept, loop.axes)
    chosen = zip(reducers.chosen(aux, ways), jax.tree.leaves(aux), strict=True)
    reduced = [reducer.by(way or "mean", values, added.weights) for way, values in chosen]
    outputs = Outputs(
        loss=summed.loss,
        weight=summed.weight,
        aux=trees.like_structure(reduced, aux),
        mutable={at: summed.mutable[at] for at in written},
        per_example=jax.tree.map(lambda x: loop.in_row_order(x, rows), per_example),
    )
    return summed, outputs, added.next_values


def warn_of_unnamed_axes(loss: LossCall) -> None:
    """Inside a `shard_map`, JAX all-reduces each gradient of a weight that the replicas share."""
    of_rows = placement.varying_axes(loss.rows[0]) if loss.rows else ()
    held = {axis for x in trees.gradients(loss.weights) for axis in placement.varying_axes(x)}
    if axes := tuple(axis for axis in of_rows if axis not in held):
        why = "is given one replica's rows, and no axis_name. Name the axis"
        sharing.warn(Replicas(placement.current_mesh(), axes), why)


def _warn_of_ratio() -> None:
    warnings.warn(
        "paxclip: the loss's weight depends on the parameters, so the loss is a ratio, and its "
        "sub-batches' gradients do not average to the big batch's: leave exact=False out. "
        "If the loss takes the weight for a constant, use stop_gradient on it.",
        stacklevel=2,
    )
