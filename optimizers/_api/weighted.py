"""A window whose gradient is the weighted mean of those of its sub-batches' own losses."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._api.losses import Losses, Mutable
from paxclip.optimizers._base import exchange, placement, programs, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import reducers, replicas
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.reducers import Reducer
from paxclip.optimizers._window.whole_loss import Outputs


class _Stacked(NamedTuple):
    """What the loop stacks for each sub-batch."""

    weight: jax.Array
    """This replica's own."""
    aux: Tree
    next_values: list[jax.Array]
    """Those of the overwritten leaves."""
    per_example: Tree


def _warn_of_ratio() -> None:
    warnings.warn(
        "paxclip: the loss's weight depends on the parameters, so the loss is a ratio, and its "
        "sub-batches' gradients do not average to the big batch's: leave exact=False out. "
        "If the loss takes the weight for a constant, use stop_gradient on it.",
        stacklevel=2,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightedWindow:
    """`scale` is the loss scale, if there is one."""

    loop: Loop
    losses: Losses
    weights: Tree
    overwritten: Overwritten
    scale: jax.Array | None
    is_exact: bool
    """Whether one sub-batch is all of the batch, so that the mean is the big batch's gradient."""

    def __call__(
        self, batch: Tree, mutable: Mutable, state: StageState, ways: Mapping[str, str]
    ) -> tuple[Summed, Outputs, list[jax.Array]]:
        """Returns the window, the batch's outputs, and the overwritten leaves' next values."""
        loop, key = self.loop, None if self.is_exact else self.losses.key
        summed = loop(self._pass, batch, params=self.weights, state=state, key=key, mutable=mutable)
        weights, aux, next_values, per_example = summed.outputs
        reducer, rows = Reducer(summed.kept, loop.axes), loop.rows_of(batch)
        outputs = Outputs(
            loss=summed.loss,
            weight=summed.weight,
            aux=reducers.reduced(aux, ways, reducer, weights),
            mutable=summed.mutable,
            per_example=jax.tree.map(lambda x: loop.in_row_order(x, rows), per_example),
        )
        return summed, outputs, [reducer.by("max", each, weights) for each in next_values]

    def _pass(self, rows: Tree, key: jax.Array | None, mutable: Mutable) -> SubBatch:
        """Returns this replica's partial gradient of a sub-batch's own loss."""
        spread, axes = self.loop.placed, self.loop.axes
        key, dtype = exchange.own_key(key, axes), trees.norm_dtype(trees.gradients(self.weights))

        def scaled(weights: Tree) -> tuple[jax.Array, Any]:
            loss = self.losses.call(weights, rows, key, mutable, axes)
            spread.check_loss(loss.value)
            if not self.is_exact:
                programs.if_differentiated(loss.weight, _warn_of_ratio)
            share, own = loss.value, jax.lax.stop_gradient(jnp.asarray(loss.weight, dtype))
            own, total = replicas.weights(own, axes) if axes else (own, own)
            if axes:
                # The loss is scaled and not the gradient, because the backward pass of a loss that
                # gathers its weights, or averages over the replicas, mixes the replicas' terms.
                share = replicas.partial(placement.make_varying(share, axes), own, total)
            aux = (loss._replace(value=exchange.total(share, axes)), own, total)
            return share if self.scale is None else trees.widen(share) * self.scale, aux

        grad_fn = jax.grad(scaled, has_aux=True, allow_int=True)
        grads, (loss, own, total) = grad_fn(spread.local(self.weights))
        grads = spread.terms(grads)
        next_values, grads = self.overwritten.picked(grads), self.overwritten.hidden(grads)
        if self.scale is not None:
            leaves = [trees.widen(leaf) / self.scale for leaf in trees.gradients(grads)]
            grads = trees.with_gradients(grads, leaves)
        grads = replicas.without_empty(grads, own == 0) if axes else grads
        stacked = _Stacked(own, loss.aux, next_values, loss.per_example)
        return SubBatch(grads, total, loss.value, stacked, loss.mutable)
