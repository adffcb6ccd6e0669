"""Weights that are kept in the host's memory. Their gradient is summed on the device."""

import jax

from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._base.trees import Tree


def on_device(tree: Tree) -> Tree:
    """Moves the arrays whose type says that they are elsewhere. On old JAX no type does."""
    if not hasattr(jax, "memory"):
        return tree
    return jax.tree.map(lambda leaf: _moved(leaf, recent_jax.memory.Space.Device), tree)


def in_memory_of(array: jax.Array, aval: object) -> jax.Array:
    """Moves a gradient to where values of this type are, as `jax.grad` returns it."""
    return _moved(array, aval.memory_space) if hasattr(aval, "memory_space") else array


def _moved(array: jax.Array, space: object) -> jax.Array:
    if not isinstance(array, jax.Array) or recent_jax.typeof(array).memory_space == space:
        return array
    moved: jax.Array = recent_jax.device_put(array, space)
    return moved
