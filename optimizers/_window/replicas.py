"""Weighing the replicas over which a sub-batch's rows are split.

Each replica holds a partial gradient: its own rows' gradient, times the fraction of the weight
that those rows have. The partial gradients of all replicas add up to the sub-batch's gradient.
"""

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree


def weights(own: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Returns this replica's weight and that of all. A negative one must not hide in the sum."""
    own = placement.make_varying(own, axes)
    return own, exchange.total(jnp.where(own < 0, jnp.nan, own), axes)


def partial(value: jax.Array, own: jax.Array, total: jax.Array) -> jax.Array:
    """Returns this replica's term of the weighted mean of `value`."""
    return jnp.where(own != 0, trees.widen(value) * jnp.where(own != 0, own / total, 0), 0)


def without_empty(grads: Tree, is_empty: jax.Array | bool) -> Tree:
    """The gradient of a replica with only padding may be 0 / 0. This makes that 0."""
    leaves = map(trees.widen, trees.gradients(grads))
    return trees.with_gradients(
        grads, [jnp.where(is_empty & ~jnp.isfinite(leaf), 0, leaf) for leaf in leaves]
    )
