"""Where memory is: weights that the host keeps, and rows that devices share out."""

import jax

from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._base.trees import Tree


def too_few_rows(rows: int, devices: int, asked: int) -> str | None:
    """The warning where the batch has a row for each device, and a sub-batch has not."""
    if not 1 < devices <= rows < devices * asked:
        return None
    return (
        f"the result is right, but each of {asked} sub-batches has fewer rows than the {devices} "
        f"devices that share them. More than {rows // devices} saves no memory, and adds time and "
        f"traffic: give num_sub_batches={rows // devices}, or a larger batch."
    )


def on_device(tree: Tree) -> Tree:
    """Moves the arrays whose type says that they are elsewhere. On old JAX no type does.

    Their gradient is summed on the device.
    """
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
