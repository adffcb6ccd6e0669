"""Fingerprints: short linear images of a gradient, whose norms estimate the gradient's.

Each element gets a random sign, and the elements are folded into a short row (a count sketch). With
the same signs, the replicas' fingerprints add up to that of their summed gradient. The square of a
fingerprint's norm is unbiased, and the norm's standard deviation is about `1 / sqrt(2 * width)`.
Where a few elements hold most of the norm, the error is mostly smaller, and larger when two meet.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import joining, kernels, placement, trees
from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._norms import measuring, summing

# The widths are primes, so that the elements of one column do not meet.
WIDTH = 24_571
"""That of the fingerprint that leaves share. The standard deviation is then 0.45%."""
_OF_LEAF = 23_567
"""Each leaf is folded to this first. It differs from `WIDTH`, so that large leaves start apart."""
_OF_PART = 47
"""A variable or a layer has a fingerprint of its own, to tell its share of the norm within 10%."""
_SHIFTS = 127
"""The most places at which a leaf's blocks start."""


class Fingerprint(NamedTuple):
    """Those of different leaves, layers or replicas can be added."""

    shared: jax.Array
    parts: jax.Array
    """A row for each part: its short fingerprint, and then the sum of its magnitudes.

    Only that sum tells a NaN from infinities whose signs have met.
    """

    def part_norms(self) -> jax.Array:
        """Estimates that combine to the norm of the shared fingerprint."""
        total = measuring.combine(jnp.abs(self.shared))
        parts = jax.vmap(measuring.combine)(jnp.abs(self.parts[:, :-1]))
        # A few elements can cancel in so short a row, and must still count.
        parts = jnp.where(parts.any(), parts, total / math.sqrt(len(parts)))
        ratio = total / measuring.combine(parts)
        parts *= jnp.where(jnp.isfinite(ratio) & (ratio > 0), ratio, 1)
        parts = jnp.where(jnp.isnan(parts), jnp.inf, parts)
        return jnp.where(jnp.isnan(self.parts[:, -1]), jnp.nan, parts)


def of(
    leaves: Arrays,
    ranks: Sequence[int],
    seed: jax.Array,
    shards: Sequence[tuple[int, ...]],
    on: Mesh | None = None,
) -> Fingerprint:
    """The fingerprint of leaves whose first `ranks` dimensions count parts.

    `shards` has, for each dimension of each leaf, a multiple of its number of shards. Old XLA also
    needs the mesh that the leaves are `on`, which may shard a gradient further than its variable.
    """

    def of_leaves(leaves: Arrays, seed: jax.Array) -> Fingerprint:
        prints = [_of_leaf(*given, seed) for given in zip(leaves, ranks, shards, strict=True)]
        # Small leaves stand side by side, so that none meets another.
        joined = _joined(sorted((joining.whole(x.shared, on) for x in prints), key=len))
        # Leaves of one shape have had the same signs, so that they share compiled code.
        shared, _ = _sketch(joined, mixed(seed + 1), WIDTH)
        shared = jnp.roll(_padded(shared, WIDTH), (seed % WIDTH).astype(jnp.int32))
        return Fingerprint(shared, joining.short(of_leaf.parts for of_leaf in prints))

    mesh = recent_jax.typeof(leaves[0]).sharding.mesh if placement.is_on_mesh(leaves[0]) else None
    if mesh is None or not mesh.explicit_axes:
        return of_leaves(leaves, seed)
    options = {"axes": mesh.explicit_axes, "out_sharding": NamedSharding(mesh, PartitionSpec())}
    made: Fingerprint = recent_jax.sharding.auto_axes(of_leaves, **options)(leaves, seed)
    return made


def _joined(rows: Arrays) -> jax.Array:
    """Concatenates rows whose lengths rise. The old CPU compiler is very slow at long ones."""
    if not summing.has_old_cpu_compiler():
        return jnp.concatenate(rows)
    short = max(sum(len(row) < _OF_LEAF for row in rows), 1)
    ends = np.cumsum(list(map(len, rows)))
    joined = _padded(jnp.concatenate(rows[:short]), ends[-1])
    for row, start in zip(rows[short:], ends[short - 1 :], strict=False):
        joined = jax.lax.dynamic_update_slice(joined, row, [start])
    return joined


def mixed(numbers: jax.Array) -> jax.Array:
    """A hash of each `uint32`. Its high bits are the best."""
    for factor in (0x9E3779B1, 0x85EBCA6B):
        numbers = (numbers ^ (numbers >> 15)) * np.uint32(factor)
    return numbers


@functools.partial(jax.jit, static_argnums=(1, 2))  # So that leaves of one shape share a trace.
def _of_leaf(leaf: jax.Array, rank: int, shards: tuple[int, ...], seed: jax.Array) -> Fingerprint:
    """Folds each block where it lies, because to flatten a sharded leaf would move it."""
    leaf = trees.widen(leaf)
    if jnp.iscomplexobj(leaf):
        leaf, shards = jnp.stack([leaf.real, leaf.imag], -1), (*shards, 1)
    grid = (*leaf.shape[:rank], *map(math.gcd, leaf.shape[rank:], shards[rank:]))
    blocks, magnitudes = _sketch(_in_blocks(leaf, grid), seed, _OF_LEAF)
    short = _padded(_folded(_spread(blocks, _OF_PART), _OF_PART), _OF_PART)
    parts = joining.concatenate([short, magnitudes[..., None]], -1).sum(range(rank, len(grid)))
    return Fingerprint(_staggered(blocks), parts.reshape(-1, _OF_PART + 1))


def _in_blocks(leaf: jax.Array, grid: Sequence[int]) -> jax.Array:
    """Cuts the leaf into a grid of blocks, and flattens each on a last axis."""
    sides = [side // max(count, 1) for side, count in zip(leaf.shape, grid, strict=True)]
    split = leaf.reshape([size for pair in zip(grid, sides, strict=True) for size in pair])
    order = (*range(0, split.ndim, 2), *range(1, split.ndim, 2))
    return split.transpose(order).reshape(*grid, math.prod(sides))


def _sketch(blocks: jax.Array, seed: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Each block's elements, signed and folded to at most `width`, and their magnitudes' sum."""
    *grid, size = blocks.shape
    seeds = mixed(seed + _numbers(grid)) if math.prod(grid) > 1 else seed

    def signed(stretch: jax.Array, start: jax.Array | int) -> jax.Array:
        places = jax.lax.broadcasted_iota(jnp.uint32, stretch.shape, len(grid))
        return jnp.where(mixed(seeds + jnp.uint32(start) + places) >> 31, stretch, -stretch)

    def at_once() -> tuple[jax.Array, jax.Array]:
        return _folded(signed(blocks, 0), width), jnp.abs(blocks).sum(-1)

    def add(turn: jax.Array, sums: Arrays) -> Arrays:
        stretch = jax.lax.dynamic_slice_in_dim(blocks, turn * width, width, len(grid))
        return [sums[0] + signed(stretch, turn * width), sums[1] + jnp.abs(stretch)]

    def in_turns() -> tuple[jax.Array, jax.Array]:
        """A CPU would write the signed blocks to memory, if it had to sum them at once."""
        end = size - size % width
        first = [signed(blocks[..., end:], end), jnp.abs(blocks[..., end:])]
        sums = jax.lax.fori_loop(0, size // width, add, [_padded(x, width) for x in first])
        return sums[0], sums[1].sum(-1)

    return at_once() if size <= width else kernels.on_cpu(in_turns, at_once)


def _staggered(blocks: jax.Array) -> jax.Array:
    """Adds the blocks up, each shifted by its number, so that a row's or a column's do not meet.

    A product does the shifting, because each device can take that of its own blocks.
    """
    *grid, size = blocks.shape
    shifts = min(math.prod(grid), _SHIFTS)
    if shifts == 1 or not blocks.size:
        return blocks.ravel()
    step = -(-min(_OF_LEAF, blocks.size) // shifts) | 1  # An odd one keeps columns apart.
    if size < step and shifts < math.prod(grid):
        blocks = _spread(blocks, step)
        size = step = blocks.shape[-1]
    count = -(-size // step)
    tiles = _padded(blocks, count * step).reshape(*grid, count, step)
    places = (_numbers(grid) + jnp.arange(count, dtype=jnp.uint32)) % shifts
    is_at = jax.nn.one_hot(places, shifts, dtype=tiles.dtype)
    over = list(range(places.ndim))
    return jnp.tensordot(is_at, tiles, (over, over)).ravel()


def _spread(blocks: jax.Array, width: int) -> jax.Array:
    """Lengthens short blocks with zeros, so that their sum fills this width."""
    *grid, size = blocks.shape
    slots, numbers = min(-(-width // max(size, 1)), math.prod(grid)), _numbers(grid)
    if slots <= 1:
        return blocks
    # Blocks that get the same shift take different slots.
    is_at = (numbers // _SHIFTS + numbers % _SHIFTS) % slots == jnp.arange(slots, dtype=jnp.uint32)
    return jnp.where(is_at[..., None], blocks[..., None, :], 0).reshape(*grid, slots * size)


def _numbers(grid: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(grid), dtype=jnp.uint32).reshape(*grid, 1)


def _folded(rows: jax.Array, width: int) -> jax.Array:
    """Adds up the stretches of this width along the last axis."""
    *rest, size = rows.shape
    if size <= width:
        return rows
    count = -(-size // width)
    return _padded(rows, count * width).reshape(*rest, count, width).sum(-2)


def _padded(rows: jax.Array, size: int) -> jax.Array:
    return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, size - rows.shape[-1])])
