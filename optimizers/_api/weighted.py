"""The core's side of the plain window: one sub-batch's gradient, and the batch's outputs."""

import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from paxclip.optimizers._api.losses import LossCall, Mutable
from paxclip.optimizers._base import memory, placement, programs, trees
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._window import on_replicas, reducers
from paxclip.optimizers._window.on_replicas import Forward
from paxclip.optimizers._window.plain import Added, Pass, PlainWindow
from paxclip.optimizers._window.whole_loss import Outputs


def add_up(
    window: PlainWindow,
    loss: LossCall,
    state: StageState,
    ways: Mapping[str, str],
    replicas: Replicas | None,
    *,
    exact: bool,
) -> tuple[Added, Outputs]:
    """`exact` says that one sub-batch is all of the batch, so that it has the batch's own key."""
    loop, spread = window.loop, window.loop.placed
    dtype = trees.norm_dtype(trees.gradients(loss.weights))

    def forward(leaves: Arrays, rows: Arrays, key: jax.Array | None, mutable: Mutable) -> Outputs:
        weights = trees.with_gradients(loss.weights, leaves)
        call = loss.with_weights(weights).with_leaves(loss.batch, rows).with_state(mutable)
        outputs = call.outputs(loop.axes, key)
        spread.check_loss(outputs.loss)
        weight, written = 1.0 if outputs.weight is None else outputs.weight, outputs.mutable
        after = mutable.holding(mutable.in_modules | written.in_modules)
        return outputs._replace(
            loss=placement.plain(outputs.loss),
            weight=jnp.asarray(weight, dtype),
            aux=(outputs.aux, dict.fromkeys(written.in_modules)),
            mutable=after._replace(given=written.given),
        )

    def passes(window: PlainWindow, forward: Forward, share: float) -> Callable[..., Pass]:
        def run(rows: Arrays, key: jax.Array | None, mutable: Mutable) -> Pass:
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

    batch, dims = [loss.leaves[at] for at in loss.batch], [loss.dims[at] or 0 for at in loss.batch]
    given: Tree = {"state": state, "key": None if exact else loss.key, "mutable": loss.state}
    added = on_replicas.plain(window, forward, passes, batch, replicas, dims=dims, **given)
    summed, ((aux, written), per_example) = added.summed, added.outputs
    rows, reducer = loop.rows_of(loss.rows), reducers.Reducer(summed.kept, loop.axes)
    chosen = zip(reducers.chosen(aux, ways), jax.tree.leaves(aux), strict=True)
    reduced = [reducer.by(way or "mean", values, added.weights) for way, values in chosen]
    return added, Outputs(
        loss=summed.loss,
        weight=summed.weight,
        aux=trees.like_structure(reduced, aux),
        mutable=summed.mutable.only(written),
        per_example=jax.tree.map(lambda x: loop.in_row_order(x, rows), per_example),
    )


def _warn_of_ratio() -> None:
    warnings.warn(
        "paxclip: the loss's weight depends on the parameters, so the loss is a ratio, and its "
        "sub-batches' gradients do not average to the big batch's: leave exact=False out. "
        "If the loss takes the weight for a constant, use stop_gradient on it.",
        stacklevel=2,
    )
