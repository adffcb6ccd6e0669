"""The window of `exact=False`: the weighted mean of the sub-batches' own gradients.

The core and Pax both come here. They differ in how they take one sub-batch's gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import replicas
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.reducers import Reducer


class Pass(NamedTuple):
    """One replica's rows of one sub-batch, taken for a batch of their own."""

    loss: jax.Array
    weight: jax.Array
    outputs: Tree
    mutable: Tree
    gradient: Callable[[jax.Array | None], Tree]
    """Returns the gradient of the loss times a factor, or for `None` that of the loss itself.

    The loss is scaled and not its gradient, because the backward pass of a loss that gathers its
    weights, or averages over the replicas, mixes the replicas' terms.
    """


class Added(NamedTuple):
    """A window that has not been closed."""

    summed: Summed
    weights: jax.Array
    """This replica's, for each sub-batch."""
    outputs: Tree
    """Those of the passes, stacked in the same way."""
    next_values: list[jax.Array]
    """Those of the overwritten leaves."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainWindow:
    """`weights` gives the gradient its shapes, and `scale` is the loss scale, if there is one."""

    loop: Loop
    weights: Tree
    overwritten: Overwritten
    axes: Axes
    """Those over which the replicas are still to be weighed, and need keys of their own."""
    scale: jax.Array | None = None

    def __call__(
        self,
        run: Callable[[Tree, jax.Array | None, Tree], Pass],
        batch: Tree,
        *,
        state: StageState,
        key: jax.Array | None,
        mutable: Tree,
    ) -> Added:
        """Adds up `run(rows, key, mutable)`. Each pass sees the state of the last kept one."""

        def one_pass(rows: Tree, key: jax.Array | None, mutable: Tree) -> SubBatch:
            return self._weighed(run(rows, exchange.own_key(key, self.axes), mutable))

        summed = self.loop(
            one_pass, batch, params=self.weights, state=state, key=key, mutable=mutable
        )
        weights, outputs, next_values = summed.outputs
        reducer = Reducer(summed.kept, self.axes)
        return Added(summed, weights, outputs, [reducer.by("max", x, weights) for x in next_values])

    def _weighed(self, done: Pass) -> SubBatch:
        """This replica's partial gradient, with the loss and the weight of all replicas."""
        loss, weight, total, factor = done.loss, done.weight, done.weight, self.scale
        if self.axes:
            weight, total = replicas.weights(weight, self.axes)
            loss = exchange.total(replicas.partial(loss, weight, total), self.axes)
            factor = replicas.partial(jnp.ones(()) if factor is None else factor, weight, total)
        grads = done.gradient(factor)
        next_values, grads = self.overwritten.picked(grads), self.overwritten.hidden(grads)
        if self.scale is not None:
            leaves = [trees.widen(leaf) / self.scale for leaf in trees.gradients(grads)]
            grads = trees.with_gradients(grads, leaves)
        return SubBatch(
            grads=replicas.without_empty(grads, weight == 0) if self.axes else grads,
            weight=total,
            loss=loss,
            outputs=(weight, done.outputs, next_values),
            mutable=done.mutable,
        )
