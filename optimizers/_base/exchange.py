"""Reducing values over the replicas' named axes. Without axes, a value is its own result."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree

T = TypeVar("T")


def count(axes: Axes) -> int:
    """How many replicas there are."""
    return int(jax.lax.psum(1, axes)) if axes else 1


def total(tree: T, axes: Axes) -> T:
    """The sum of each leaf."""
    return _reduced(jax.lax.psum, tree, axes)


def largest(value: T, axes: Axes) -> T:
    """The maximum."""
    return _reduced(jax.lax.pmax, value, axes)


def smallest(value: T, axes: Axes) -> T:
    """The minimum."""
    return _reduced(jax.lax.pmin, value, axes)


def anywhere(flags: Tree, axes: Axes) -> jax.Array:
    """Whether each flag holds on any replica."""
    return total(jnp.asarray(flags, jnp.int32), axes) > 0 if axes else jnp.asarray(flags)


def agreed(value: jax.Array, axes: Axes) -> jax.Array:
    """One value for all replicas: the mean of a float, or the largest of a counter."""
    if axes and trees.is_gradient(value):
        return total(value, axes) / count(axes)
    return largest(value, axes)


def own_key(key: jax.Array | None, axes: Axes) -> jax.Array | None:
    """A random key for this replica alone, where there is a key."""
    return key if key is None or not axes else jax.random.fold_in(key, jax.lax.axis_index(axes))


def _reduced(collective: Callable[[T, Axes], T], tree: T, axes: Axes) -> T:
    return collective(placement.make_varying(tree, axes), axes) if axes else tree
