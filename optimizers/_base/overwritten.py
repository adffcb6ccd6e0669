"""Leaves whose gradient is their next value, such as FP8 scales. They are no part of any norm."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.trees import Tree

FLAX_COLLECTION = "_overwrite_with_gradient"


def either(first: jax.Array, second: jax.Array) -> jax.Array:
    """A next value from two parts of a loss. A part that does not use the leaf gives zeros."""
    return jnp.where((first == 0) | (second == 0), first + second, jnp.maximum(first, second))


@dataclasses.dataclass(frozen=True)
class Overwritten:
    """Picks the leaves in Flax's FP8 collection, and those that match one of `patterns`."""

    patterns: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "patterns", checks.patterns("overwritten", self.patterns))

    def check(self, params: Tree) -> None:
        """Requires that each pattern matches a leaf, unless there are none."""
        names = trees.names(params)
        for pattern in self.patterns:
            if names and not any(re.search(pattern, name) for name in names):
                raise ValueError(
                    f"overwritten holds {pattern!r}, which matches nothing: remove it, or match "
                    f"one of {trees.listing(names)}."
                )

    def flags(self, tree: Tree) -> list[bool]:
        """Whether each of `trees.gradients(tree)` is picked."""
        return [
            FLAX_COLLECTION in name.split("/") or any(re.search(p, name) for p in self.patterns)
            for name in trees.names(tree)
        ]

    def picked(self, tree: Tree) -> list[jax.Array]:
        return list(itertools.compress(trees.gradients(tree), self.flags(tree)))

    def placed(self, tree: Tree, values: Sequence[ArrayLike]) -> Tree:
        """`tree` with `values` in place of the picked leaves."""
        remaining, pairs = iter(values), zip(trees.gradients(tree), self.flags(tree), strict=True)
        return trees.with_gradients(tree, [next(remaining) if flag else x for x, flag in pairs])

    def hidden(self, grads: Tree) -> Tree:
        """`grads` with zeros in the picked leaves. A NaN or an infinity stays, as an anomaly."""
        return self.placed(grads, [jnp.where(jnp.isfinite(x), 0, x) for x in self.picked(grads)])
