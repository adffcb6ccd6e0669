"""Reducing what the sub-batches of one step returned to what the big batch would have."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import trees


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Reduces arrays whose first axis counts sub-batches. Those not kept may hold anything."""

    kept: jax.Array
    axis_name: str | None = None
    """The axis of the replicas, where `total` and `mean` are to span them too."""

    def total(self, values: jax.Array) -> Any:
        """The sum, in float32 or wider."""
        total = self._masked(trees.widen(values), 0).sum(0)
        return total if self.axis_name is None else jax.lax.psum(total, self.axis_name)

    def mean(self, values: jax.Array, weights: jax.Array) -> Any:
        """The weighted mean, or 0 where there is no weight. Values of weight 0 may be NaN."""
        weights = _expanded(trees.widen(weights), values.ndim)
        weight = self.total(weights)
        total = self.total(jnp.where(weights != 0, trees.widen(values) * weights, 0))
        return total / jnp.where(weight != 0, weight, 1)

    def maximum(self, values: jax.Array) -> Any:
        """The largest value."""
        return self._masked(values, -jnp.inf).max(0)

    def first(self, values: jax.Array) -> Any:
        """The first kept sub-batch's value, for things that have no mean."""
        return values[jnp.argmax(self.kept)]

    def _masked(self, values: jax.Array, otherwise: Any) -> Any:
        return jnp.where(_expanded(self.kept, values.ndim), values, otherwise)


def _expanded(array: jax.Array, ndim: int) -> jax.Array:
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))
