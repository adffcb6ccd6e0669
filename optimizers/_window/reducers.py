"""Reducing what the sub-batches of one step returned to what the big batch would have."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree

WAYS = ("mean", "sum", "max", "min")


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Reduces arrays whose first axis counts sub-batches. Those not kept may hold anything."""

    kept: jax.Array
    axes: Axes = ()
    """The replicas' axes, where `total`, `mean` and `by` are to span them too."""

    def total(self, values: jax.Array) -> jax.Array:
        """The sum, in float32 or wider."""
        return exchange.total(self._masked(trees.widen(values), 0).sum(0), self.axes)

    def mean(self, values: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted mean, or 0 where there is no weight. Values of weight 0 may be NaN."""
        weights = _expanded(trees.widen(weights), values.ndim)
        weight = self.total(weights)
        total = self.total(jnp.where(weights != 0, trees.widen(values) * weights, 0))
        return total / jnp.where(weight != 0, weight, 1)

    def maximum(self, values: jax.Array) -> jax.Array:
        return self._masked(values, -jnp.inf).max(0)

    def by(self, way: str, values: jax.Array, weights: jax.Array) -> jax.Array:
        """Reduces in one of `WAYS` over the sub-batches that have weight. Integers stay exact."""
        if way == "mean":
            return self.mean(values, weights)
        values, weights = placement.make_varying((_summable(values), weights), self.axes)
        counts = _expanded(self.kept & (weights != 0), values.ndim)
        if way == "sum":
            return exchange.total(jnp.sum(jnp.where(counts, values, 0), 0), self.axes)
        limits = (jnp.finfo if trees.is_gradient(values) else jnp.iinfo)(values.dtype)
        neutral = jnp.asarray(limits.min if way == "max" else limits.max, values.dtype)
        reduce, over = (jnp.max, exchange.largest) if way == "max" else (jnp.min, exchange.smallest)
        best = over(reduce(jnp.where(counts, values, neutral), 0), self.axes)
        return jnp.where(exchange.anywhere(counts.any(), self.axes), best, 0)

    def first(self, values: jax.Array) -> jax.Array:
        """The first kept sub-batch's value, for things that have no mean."""
        return values[jax.lax.argmax(self.kept, 0, jnp.int32)]

    def _masked(self, values: jax.Array, otherwise: float) -> jax.Array:
        return jnp.where(_expanded(self.kept, values.ndim), values, otherwise)


def checked_ways(reduce: str | Mapping[str, Tree]) -> dict[str, str]:
    """Reads a `reduce` argument, as a way for each path. The empty path stands for everything."""
    ways = {"": reduce} if isinstance(reduce, str) else trees.by_name(reduce)
    if not isinstance(reduce, str | Mapping) or not all(way in WAYS for way in ways.values()):
        raise ValueError(
            f"reduce={reduce!r} is not valid: give one of {WAYS}, or a dictionary from names in "
            "aux to those."
        )
    return {} if reduce == "mean" else ways


def chosen(aux: Tree, ways: Mapping[str, str]) -> list[str | None]:
    """For each leaf, the way of the longest path that leads to it, if there is one."""
    names = trees.all_names(aux)

    def paths(name: str) -> list[str]:
        return [path for path in ways if not path or f"{name}/".startswith(f"{path}/")]

    if unknown := ways.keys() - {"", *(path for name in names for path in paths(name))}:
        raise ValueError(
            f"reduce names {min(unknown)!r}, which is not in the aux of loss_fn: use one of "
            f"[{trees.listing(names)}]."
        )
    return [ways.get(max(paths(name), key=len, default="")) for name in names]


def _summable(values: jax.Array) -> jax.Array:
    """Returns `values` in 32 bits or more. An integer stays one, so that a count stays exact."""
    if trees.is_gradient(values) or values.dtype.itemsize >= 4:
        return trees.widen(values)
    return values.astype(jnp.int32)


def _expanded(array: jax.Array, ndim: int) -> jax.Array:
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))
