"""Telling which arrays have rows, and splitting those into sub-batches."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.cuts import Cut, Layout


class IndivisibleError(ValueError):
    """A batch's rows do not make the number of sub-batches that was asked for."""


class Roles(NamedTuple):
    """What a loss's inputs are to it. These are the fields of `Problem` that have these names."""

    batch: Sequence[int]
    weights: Sequence[int]
    maybe_batched: Sequence[int] = ()
    unbatched_data: Sequence[int] = ()
    row_dims: Sequence[int] = ()


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array that JAX can take, or the description of one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def rows_along(leaf: Tree, dim: int | None = 0) -> int:
    """The number of rows that a leaf would have. It is 0 for a scalar or a single raw key."""
    if dim is None or not is_array(leaf) or not leaf.shape:
        return 0
    is_key = leaf.dtype == jnp.uint32 and leaf.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape
    return 0 if is_key else int(leaf.shape[dim])


def check_rows(batch: Tree, length: int, group_size: int = 1) -> int:
    """The batch's size, which must give `length` sub-batches of whole groups."""
    sizes = sorted({jnp.shape(x)[0] for x in jax.tree.leaves(batch) if jnp.ndim(x)})
    if len(sizes) != 1:
        raise ValueError(
            f"The batch's arrays have first dimensions {sizes}, or those that batch_axis names: "
            "give them all one batch size, and close over arrays that are not split."
        )
    check_size(int(sizes[0]), length, group_size)
    return int(sizes[0])


def check_size(rows: int, length: int, group_size: int = 1) -> None:
    """The same for a number of rows."""
    unit = length * group_size
    if rows % unit or not rows:
        near = [n for n in (rows // unit * unit, (rows // unit + 1) * unit) if n]
        lengths = [k for k in range(1, rows + 1) if rows % (k * group_size) == 0]
        raise IndivisibleError(
            f"A batch of {rows} rows does not divide into num_sub_batches={length}"
            + (f" of whole groups of group_size={group_size}" if group_size > 1 else "")
            + f": use {' or '.join(map(str, near))} rows"
            + (f", or num_sub_batches from {lengths}." if lengths else ".")
        )


def take(
    batch: Tree, index: ArrayLike, length: int, group_size: int, dims: Sequence[int] = ()
) -> Tree:
    """Returns one sub-batch. `dims` may give the dimension of each leaf's rows.

    A group is `group_size` adjacent rows. Sub-batch i holds groups i, i + K, i + 2K and so on. This
    keeps each device's rows on that device, where contiguous sub-batches would move all of them.
    """
    leaves, structure = jax.tree.flatten(batch)
    cuts = [Cut(dim, group_size) for dim in dims or [0] * len(leaves)]
    pairs = list(zip(leaves, cuts, strict=True))
    sizes = [np.empty(x.shape[cut.dim]) for x, cut in pairs if jnp.ndim(x)]
    check_rows(sizes, length, group_size=group_size)
    piece = functools.partial(Layout(length).take_local, index=index)
    return structure.unflatten(piece(x, cut) if jnp.ndim(x) else x for x, cut in pairs)
