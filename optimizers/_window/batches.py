"""Splitting a batch's rows into sub-batches, and putting results back in the batch's order."""

import jax
import jax.numpy as jnp

from paxclip.optimizers._base.trees import Tree


def check_rows(batch: Tree, length: int, replicas: int = 1) -> int:
    """The batch's size, which must divide into `length` sub-batches on every replica."""
    sizes = sorted({jnp.shape(x)[0] for x in jax.tree.leaves(batch) if jnp.ndim(x)})
    if len(sizes) != 1:
        raise ValueError(
            f"The batch's arrays have first dimensions {sizes}: give them all one batch size, "
            "and close over arrays that are not split."
        )
    rows, unit = int(sizes[0]), length * replicas
    if rows % unit or not rows:
        near = [n for n in (rows // unit * unit, (rows // unit + 1) * unit) if n]
        lengths = [k for k in range(1, rows + 1) if rows % (k * replicas) == 0]
        raise ValueError(
            f"A batch of {rows} rows does not divide into num_sub_batches={length}"
            + (f" on each of {replicas} replicas" if replicas > 1 else "")
            + f": use {' or '.join(map(str, near))} rows"
            + (f", or num_sub_batches from {lengths}." if lengths else ".")
        )
    return rows


def fold(batch: Tree, shape: tuple[int, int]) -> Tree:
    """Reshapes the first dimension of each array to `shape`. Scalars stay as they are."""
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]) if jnp.ndim(x) else x, batch)


def split(batch: Tree, length: int) -> Tree:
    """Arranges the batch for `take`.

    Sub-batch i holds rows i, i + K, i + 2K and so on. This keeps each device's rows on that device,
    where contiguous sub-batches would move all of them.
    """
    return fold(batch, (check_rows(batch, length) // length, length))


def take(arranged: Tree, index: jax.Array) -> Tree:
    """Returns one sub-batch of what `split` arranged."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, 1, False) if jnp.ndim(x) else x, arranged
    )


def in_row_order(stacked: jax.Array) -> jax.Array:
    """Turns per-example results of shape (K, rows, ...) back into the batch's order."""
    return jnp.swapaxes(stacked, 0, 1).reshape(-1, *stacked.shape[2:])


def fold_in(key: jax.Array | None, index: jax.Array) -> jax.Array | None:
    """Derives the random key of a sub-batch or a replica, where there is a key."""
    return None if key is None else jax.random.fold_in(key, index)
