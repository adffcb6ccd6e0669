"""Reducing values over the replicas' named axes. Without axes, a value is its own result."""

from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree


def count(axes: Axes) -> int:
    """How many replicas there are."""
    return int(jax.lax.psum(1, axes)) if axes else 1


def total(tree: Tree, axes: Axes) -> Any:
    """The sum of each leaf."""
    return jax.lax.psum(placement.make_varying(tree, axes), axes) if axes else tree


def largest(value: Any, axes: Axes) -> Any:
    """The maximum."""
    return jax.lax.pmax(placement.make_varying(value, axes), axes) if axes else value


def smallest(value: Any, axes: Axes) -> Any:
    """The minimum."""
    return jax.lax.pmin(placement.make_varying(value, axes), axes) if axes else value


def anywhere(flags: Any, axes: Axes) -> Any:
    """Whether each flag holds on any replica."""
    return total(jnp.asarray(flags) * 1, axes) > 0 if axes else jnp.asarray(flags)


def agreed(value: Any, axes: Axes) -> Any:
    """One value for all replicas: the mean of a float, or the largest of a counter."""
    if axes and trees.is_gradient(value):
        return total(value, axes) / count(axes)
    return largest(value, axes)


def own_key(key: Any, axes: Axes) -> Any:
    """A random key for this replica alone, where there is a key."""
    return key if key is None or not axes else jax.random.fold_in(key, jax.lax.axis_index(axes))
