"""An array as a handle, so that only one part of it is ever in memory."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import tensorstore as ts
from numpy.typing import DTypeLike

from paxclip.configs._checkpoints import digests


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that is read, or made, when it is needed."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    source: Callable[[], digests.Array | ts.TensorStore]
    """Returns an array or a TensorStore. Beyond its end, or beyond `filled`, lie zeros."""
    filled: tuple[int, ...]
    chunks: tuple[int, ...]
    _digests: dict[DTypeLike, int] = dataclasses.field(default_factory=dict)
    """By dtype. Padding changes no digest, so the copies that `like` makes share these."""

    @classmethod
    def of(cls, value: "Lazy | digests.Array") -> "Lazy":
        """Wraps an array, unless it is a handle already."""
        if isinstance(value, Lazy):
            return value
        return cls(value.shape, value.dtype, lambda: value, value.shape, value.shape)

    @classmethod
    def stored(cls, store: ts.TensorStore, shape: tuple[int, ...], dtype: DTypeLike) -> "Lazy":
        """The part of a TensorStore that lies within `shape`."""
        return cls(shape, dtype, lambda: store, shape, store.chunk_layout.read_chunk.shape or ())

    def like(self, model: jax.ShapeDtypeStruct) -> "Lazy":
        """The same values in the dtype of `model`, and padded to its shape."""
        chunks = model.shape if self.chunks == self.shape else self.chunks
        return dataclasses.replace(self, shape=model.shape, dtype=model.dtype, chunks=chunks)

    def blocks(
        self, first: int = 0, step: int = 1
    ) -> Iterator[tuple[tuple[slice, ...], digests.Block]]:
        """The place and the values of every `step`-th chunk."""
        source, sizes = self.source(), list(zip(self.shape, self.chunks, strict=True))
        spans = [[slice(i, min(i + c, n)) for i in range(0, n, max(c, 1))] for n, c in sizes]
        for place in itertools.islice(itertools.product(*spans), first, None, step):
            ends = zip(place, self.filled, strict=True)
            part = tuple(slice(min(s.start, n), min(s.stop, n)) for s, n in ends)
            values = np.asarray(np.asarray(source[part]), self.dtype)
            missing = [(0, s.stop - s.start - n) for s, n in zip(place, values.shape, strict=True)]
            yield place, np.pad(values, missing) if np.any(missing) else values

    def digest_of(self, first: int = 0, step: int = 1) -> int:
        """The digest of every `step`-th chunk."""
        terms = (digests.of_block(x, [s.start for s in at]) for at, x in self.blocks(first, step))
        return sum(terms) % digests.MODULUS

    def digest(self) -> int:
        """The digest of the whole array."""
        if (dtype := np.dtype(self.dtype)) not in self._digests:
            self._digests[dtype] = self.digest_of()
        return self._digests[dtype]

    def __array__(self, dtype: DTypeLike | None = None) -> digests.Block:
        whole = dataclasses.replace(self, chunks=self.shape)
        return np.asarray(next(whole.blocks())[1], dtype)
