"""Adding gradients to their sums."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

from paxclip.optimizers._base.trees import Tree

Leaves: TypeAlias = dict[int, jax.Array]
"""Arrays for some leaves of a gradient, by position."""


class Layer(NamedTuple):
    """Which part of each leaf some gradients are. They keep the leaf's rank."""

    dims: dict[int, tuple[int, ...]]
    """For each leaf, the dimensions that count layers. A whole leaf has none."""
    index: tuple[jax.Array, ...] = ()
    """The layer's number along each of those."""

    def of(self, position: int, whole: jax.Array) -> jax.Array:
        """The same part of an array that has the shape of the leaf at this position."""
        for dim, number in zip(self.dims[position], self.index, strict=True):
            whole = jax.lax.dynamic_slice_in_dim(whole, number, 1, dim)
        return whole


Terms: TypeAlias = Callable[[Tree, Leaves, Layer], tuple[Leaves, Tree]]
"""Maps a context and some gradients to the terms to add, and to a small description of them."""


class Described(NamedTuple):
    """The descriptions from one call of a `Terms`."""

    dims: dict[int, tuple[int, ...]]
    stacked: Tree
    """It has a leading axis for each dimension that counts layers."""


def as_they_are(context: Tree, grads: Leaves, layer: Layer) -> tuple[Leaves, None]:
    """The `Terms` of a plain sum."""
    return grads, None
