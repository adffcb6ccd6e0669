"""Reducing values over the replicas' named axes. Without axes, a value is its own result."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Scalar, Tree

T = TypeVar("T")


def count(axes: Axes) -> int:
    """How many replicas there are."""
    return int(jax.lax.psum(1, axes)) if axes else 1


def total(tree: T, axes: Axes) -> T:
    return _reduced(jax.lax.psum, tree, axes)


def largest(value: T, axes: Axes) -> T:
    return _reduced(jax.lax.pmax, value, axes)


def smallest(value: T, axes: Axes) -> T:
    return _reduced(jax.lax.pmin, value, axes)


def anywhere(flags: Tree, axes: Axes) -> jax.Array:
    """Whether each flag holds on any replica."""
    return total(jnp.asarray(flags, jnp.int32), axes) > 0 if axes else jnp.asarray(flags)


def agreed(value: jax.Array, axes: Axes) -> jax.Array:
    """One value for all replicas: the mean of a float, or the largest of a counter."""
    if axes and trees.is_gradient(value):
        return total(value, axes) / count(axes)
    return largest(value, axes)


def total_weight(weight: jax.Array, axes: Axes) -> jax.Array:
    """The sum of the replicas' weights. A negative one must not hide in it."""
    return total(jnp.where(weight < 0, jnp.nan, weight), axes)


def fraction(weight: jax.Array, of_all: jax.Array, axes: Axes) -> jax.Array:
    """How much this replica counts for. Its gradient times this is its term of the batch's."""
    varying: jax.Array = placement.make_varying(weight, axes)
    return jnp.where(varying != 0, varying / of_all, 0)


def averaged(value: jax.Array, fraction: Scalar, axes: Axes) -> jax.Array:
    """The mean by the replicas' fractions, in float32 or wider. One without any may hold a NaN."""
    return total(jnp.where(fraction != 0, trees.widen(value) * fraction, 0), axes)


def without_empty(grads: Tree, is_empty: jax.Array | bool) -> Tree:
    """The gradient of a replica with only padding may be 0 / 0. This makes that 0."""
    leaves = map(trees.widen, trees.gradients(grads))
    return trees.with_gradients(
        grads, [jnp.where(is_empty & ~jnp.isfinite(x), 0, x) for x in leaves]
    )


def own_key(key: jax.Array | None, axes: Axes) -> jax.Array | None:
    """A random key for this replica alone, where there is a key."""
    return key if key is None or not axes else jax.random.fold_in(key, jax.lax.axis_index(axes))


def _reduced(collective: Callable[[T, Axes], T], tree: T, axes: Axes) -> T:
    return collective(placement.make_varying(tree, axes), axes) if axes else tree
