"""The core's side of the plain window: one sub-batch's gradient, and the batch's outputs."""

import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from paxclip.optimizers._api.losses import LossCall, Mutable
from paxclip.optimizers._base import memory, placement, programs, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import reducers
from paxclip.optimizers._window.plain import Added, Pass, PlainWindow
from paxclip.optimizers._window.whole_loss import Outputs


def add_up(
    window: PlainWindow, loss: LossCall, state: StageState, ways: Mapping[str, str], *, exact: bool
) -> tuple[Added, Outputs]:
    """`exact` says that one sub-batch is all of the batch, so that it has the batch's own key."""
    loop, spread = window.loop, window.loop.placed
    dtype = trees.norm_dtype(trees.gradients(loss.weights))

    def run(rows: Tree, key: jax.Array | None, mutable: Mutable) -> Pass:
        def forward(leaves: list[jax.Array]) -> tuple[jax.Array, Outputs]:
            weights = trees.with_gradients(loss.weights, leaves)
            call = loss.with_weights(weights).with_leaves(loss.batch, rows).with_state(mutable)
            outputs = call.outputs(loop.axes, key)
            spread.check_loss(outputs.loss)
            if not exact:
                programs.if_differentiated(outputs.weight, _warn_of_ratio)
            value = trees.widen(placement.plain(outputs.loss))
            return placement.make_varying(value, loop.axes), outputs

        leaves = trees.gradients(spread.local(loss.weights))
        value, backward, outputs = jax.vjp(forward, leaves, has_aux=True)

        def gradient(factor: jax.Array | None) -> Tree:
            ones = placement.zeros_like(value) + 1
            (leaves,) = backward(ones if factor is None else ones * factor.astype(value.dtype))
            return spread.terms(trees.with_gradients(loss.weights, memory.on_device(leaves)))

        weight, written = 1.0 if outputs.weight is None else outputs.weight, outputs.mutable
        after = mutable.holding(mutable.in_modules | written.in_modules)
        return Pass(
            loss=outputs.loss,
            weight=jax.lax.stop_gradient(jnp.asarray(weight, dtype)),
            outputs=(outputs.aux, outputs.per_example, dict.fromkeys(written.in_modules)),
            mutable=after._replace(given=written.given),
            gradient=gradient,
        )

    batch, dims = [loss.leaves[at] for at in loss.batch], [loss.dims[at] or 0 for at in loss.batch]
    key = None if exact else loss.key
    added = window(run, batch, state=state, key=key, mutable=loss.state, dims=dims)
    summed, (aux, per_example, written) = added.summed, added.outputs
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
