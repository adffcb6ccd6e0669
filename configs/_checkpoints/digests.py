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
from numpy.typing import NDArray

Block = NDArray[Any]
Array = jax.Array | Block
MODULUS = 2**32
_ODD = np.uint32(0x9E3779B1)
# Fetching this many elements from an accelerator takes less time than compiling would.
_SMALL = 2**21
_FITS_CACHE = 2**19


def of_arrays(arrays: Sequence[Array]) -> list[int]:
    """The digest of each. All hosts must call this together for arrays that they share."""
    started = [None if _is_for_numpy(x) else _on_devices(x) for x in arrays]

    def finished(array: Array, digest: jax.Array | None) -> int:
        return of_block(np.asarray(array)) if digest is None else int(digest)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(finished, arrays, started))


def _is_for_numpy(array: Array) -> bool:
    """On a CPU, NumPy takes half the time that XLA does."""
    if not isinstance(array, jax.Array):
        return True
    is_here = array.is_fully_addressable or array.is_fully_replicated
    return is_here and (array.size <= _SMALL or jax.default_backend() == "cpu")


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


@jax.jit
def _on_devices(array: jax.Array) -> Array:
    words = _words(jnp.atleast_1d(array))
    return _summed(jnp, _scrambled(words), [0] * words.ndim, 0)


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


def _summed(xp: types.ModuleType, terms: Array, starts: Sequence[int], first_depth: int) -> Array:
    for depth, start in enumerate(reversed(starts), first_depth):
        terms = (terms * _factors(xp, terms.shape[-1], start, depth)).sum(-1, dtype=np.uint32)
    return terms
