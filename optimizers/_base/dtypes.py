"""Letting the values that a loop carries widen, as they would outside a loop.

An optimizer may start its moments in bfloat16 and return them in float32. A loop must return the
dtypes that it was given, and casting back would round every small update away.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree

T = TypeVar("T")
R = TypeVar("R")


class _TooNarrowError(Exception):
    """Ends the tracing of a loop whose carry needs the dtypes of `args[0]`."""


def widest(new: Tree, old: Tree) -> Tree:
    """The shapes of `old`, each with a dtype that can hold both its leaf and that of `new`."""

    def describe(value: ArrayLike, model: ArrayLike) -> jax.ShapeDtypeStruct:
        dtype = trees.dtype_of(model)
        if trees.is_gradient(value) and trees.dtype_of(value) != dtype:
            dtype = jnp.promote_types(trees.dtype_of(value), dtype)
        return jax.ShapeDtypeStruct(jnp.shape(model), dtype)

    return jax.tree.map(describe, trees.like_structure(new, old), old)


def promoted(new: Tree, old: Tree) -> Tree:
    """The leaves of `new` in the structure of `old`, each in the wider dtype of the two."""
    return trees.like(new, widest(new, old))


def select(flag: ArrayLike, new: Tree, old: T) -> T:
    """`new` where the scalar `flag` holds, else `old`, in the wider dtype of the two."""
    chosen: T = trees.select(flag, new, trees.like(old, widest(new, old)))
    return chosen


def fit(new: Tree, carry: T) -> T:
    """`new` as the next `carry` of a loop that runs under `widening`."""
    needed = widest(new, carry)
    pairs = zip(jax.tree.leaves(needed), jax.tree.leaves(carry), strict=True)
    if any(wide.dtype != trees.dtype_of(leaf) for wide, leaf in pairs):
        raise _TooNarrowError(needed)
    return trees.like(new, carry)


def widening(loop: Callable[[T], R], carry: T) -> R:
    """Returns `loop(carry)`. Where the loop's call of `fit` needs more room, it is traced again."""
    while True:
        try:
            return loop(carry)
        except _TooNarrowError as error:
            carry = trees.like(carry, error.args[0])
