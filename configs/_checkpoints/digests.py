"""A digest of an array's bits, which does not depend on how the array is sharded or padded.

Each element is scrambled, and multiplied by an odd number for each coordinate of its place. The
digest is the sum of those, modulo 2**32. So the digests of an array's blocks add up to its own, a
zero adds nothing, and a flipped bit always shows.
"""

import concurrent.futures
import os
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from paxclip.learners._stock import versions

Block = NDArray[Any]
Array = jax.Array | Block
MODULUS = 2**32
_ODD = np.uint32(0x9E3779B1)
# Fetching this many elements from an accelerator takes less time than compiling would.
_SMALL = 2**21
_FITS_CACHE = 2**19


def of_arrays(arrays: Sequence[Array]) -> list[int]:
    """The digest of each, from the replicas that Orbax saves.

    All hosts must call this together for arrays that they share.
    """
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        local = np.array(list(pool.map(_on_this_host, arrays)), np.uint32)
    is_shared = [isinstance(x, jax.Array) and not x.is_fully_addressable for x in arrays]
    if any(is_shared):
        local = np.where(is_shared, over_hosts(local), local)
    return [int(digest) for digest in local]


def over_hosts(digests: Block) -> Block:
    """Adds up the digests that each host has of its own blocks."""
    shares = multihost_utils.process_allgather(digests).reshape(jax.process_count(), -1)
    return np.asarray(shares.sum(0, np.uint32))


def _on_this_host(array: Array) -> int:
    if not isinstance(array, jax.Array):
        return of_block(np.asarray(array))
    parts = versions.written_parts(array)
    shards = [x for x in array.addressable_shards if x.device in parts]
    # For each shard and dimension: where the shard starts, and where its part starts and stops.
    bounds = np.zeros((len(shards), array.ndim, 3), np.int64)
    for at, shard in enumerate(shards):
        for axis, size in enumerate(array.shape):
            part = parts[shard.device][axis].indices(size)
            bounds[at, axis] = shard.index[axis].indices(size)[0], *part[:2]
    blocks = [shard.data for shard in shards]
    if blocks and array.ndim and not _is_for_numpy(blocks):
        return _on_devices(blocks, bounds)
    total = 0
    for block, spans in zip(blocks, bounds, strict=True):
        place = tuple(slice(start - origin, stop - origin) for origin, start, stop in spans)
        total += of_block(np.asarray(block)[place], spans[:, 1].tolist())
    return total % MODULUS


def _is_for_numpy(blocks: Sequence[jax.Array]) -> bool:
    """On a CPU, NumPy takes half the time that XLA does."""
    return sum(block.size for block in blocks) <= _SMALL or jax.default_backend() == "cpu"


def of_block(block: Block, starts: Sequence[int] = ()) -> int:
    """The digest of a block in the host's memory, whose first element lies at `starts`."""
    if not block.size:
        return 0
    block = np.ascontiguousarray(block)
    *starts, last = starts or [0] * block.ndim
    rows = block.reshape(-1, block.shape[-1])
    factors = _factors(np, _words(rows[:1]).shape[1], last * max(block.itemsize // 4, 1), 0)
    step = max(_FITS_CACHE // len(factors), 1)
    parts = (_words(rows[at : at + step]) for at in range(0, len(rows), step))
    sums = np.concatenate([np.einsum("ij,j->i", _scrambled(part), factors) for part in parts])
    return int(_summed(np, sums.reshape(block.shape[:-1]), starts, 1))


def _on_devices(blocks: Sequence[jax.Array], bounds: Block) -> int:
    """Views the shards as one array, so that one program serves all devices, and moves nothing."""
    mesh = Mesh(np.array([block.devices().pop() for block in blocks]), ("shards",))
    rows, *others = blocks[0].shape
    joined = jax.make_array_from_single_device_arrays(
        (len(blocks) * rows, *others), NamedSharding(mesh, PartitionSpec("shards")), blocks
    )
    bounds[:, -1] *= max(joined.dtype.itemsize // 4, 1)
    return int(np.asarray(_of_shards(joined, bounds.astype(np.uint32))).sum(dtype=np.uint32))


@jax.jit
def _of_shards(joined: jax.Array, bounds: jax.Array) -> Array:
    def of_shard(block: jax.Array, spans: jax.Array) -> Array:
        words = _words(block)
        for axis, (origin, start, stop) in enumerate(spans):
            places = jax.lax.broadcasted_iota(np.uint32, words.shape, axis) + origin
            words = jnp.where((start <= places) & (places < stop), words, 0)
        return _summed(jnp, _scrambled(words), list(spans[:, 0]), 0)

    return jax.vmap(of_shard)(joined.reshape(len(bounds), -1, *joined.shape[1:]), bounds)


def _words(block: Array) -> Array:
    """The elements' bits as unsigned integers. A wide element makes several, side by side."""
    if block.dtype.itemsize >= 4:
        return block.view(np.uint32)
    if jnp.issubdtype(block.dtype, jnp.inexact):
        return block.view(f"uint{8 * block.dtype.itemsize}").astype(np.uint32)
    return block.astype(np.int32).view(np.uint32)


def _scrambled(words: Array) -> Array:
    """A one-to-one map that keeps 0. Without it, two flipped signs would cancel."""
    return words ^ (words >> 16)


def _factors(xp: types.ModuleType, count: int, start: int, depth: int) -> Any:
    """An odd number for each place along the dimension that is `depth` from the last."""
    places = (xp.arange(count) + start).astype(np.uint32) * _ODD + np.uint32(depth + 1)
    return _scrambled(_scrambled(places) * _ODD) | np.uint32(1)


def _summed(xp: types.ModuleType, terms: Array, starts: Sequence[Any], first_depth: int) -> Array:
    for depth, start in enumerate(reversed(starts), first_depth):
        terms = (terms * _factors(xp, terms.shape[-1], start, depth)).sum(-1, dtype=np.uint32)
    return terms
