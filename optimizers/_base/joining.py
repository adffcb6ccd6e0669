"""Joining arrays along a dimension that a mesh may shard.

Where the mesh has a further axis, old XLA multiplies such a concatenation by its number of copies
along that axis. JAX 0.4.26 and 0.4.34 do, and 0.7.0 does not, so none before it is trusted.
"""

import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_SHORT = 1024
"""`short` takes the square of an array's length in memory, up to this length."""


def _may_be_wrong() -> bool:
    return bool(jax.__version_info__ < (0, 7) and jax.device_count() > 1)


def concatenate(arrays: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """`jnp.concatenate` for arrays that are not empty.

    On old XLA it selects from each in turn, because some updates of slices are wrong there too.
    """
    if len(arrays) == 1 or not _may_be_wrong():
        return jnp.concatenate(arrays, axis)
    jax.eval_shape(lambda: jnp.concatenate(arrays, axis))  # Selecting would broadcast a misfit.
    joined, *rest = (jnp.moveaxis(array, axis, 0) for array in arrays)
    *starts, size = itertools.accumulate(array.shape[axis] for array in arrays)
    at = jnp.arange(size)

    def repeated(rows: jax.Array, start: int) -> jax.Array:
        return rows[(at - start) % len(rows)] if len(rows) > 1 else rows

    joined = repeated(joined, 0)
    for rows, start in zip(rest, starts, strict=True):
        is_before = jnp.expand_dims(at < start, range(1, rows.ndim))
        joined = jnp.where(is_before, joined, repeated(rows, start))
    return jnp.moveaxis(joined, 0, axis)


def stack(arrays: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """`jnp.stack`, in the same way."""
    return concatenate([jnp.expand_dims(array, axis) for array in arrays], axis)


def whole(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Gives every device of the mesh all of the array, so that `jnp.concatenate` is safe."""
    if mesh is None or not _may_be_wrong():
        return array
    copied: jax.Array = jax.lax.with_sharding_constraint(
        array, NamedSharding(mesh, PartitionSpec())
    )
    return copied


def short(arrays: Iterable[jax.Array]) -> jax.Array:
    """`jnp.concatenate` for many arrays of a few floats, such as the layers' norms."""

    def unsharded(rows: jax.Array) -> jax.Array:
        """Sums over the rows, which gives every device the result. A gather or scatter does not."""
        is_own = jnp.expand_dims(jnp.eye(len(rows), dtype=bool), range(2, rows.ndim + 1))
        return jnp.where(is_own, rows[:, None], 0).sum(0)

    arrays = list(arrays)
    if not _may_be_wrong():
        return jnp.concatenate(arrays)
    if max(map(len, arrays)) > _SHORT:
        return concatenate([x for x in arrays if len(x)])
    return jnp.concatenate([unsharded(x) if len(x) > 1 else x for x in arrays])
