"""A checkpoint's arrays as handles, so that only one part of one of them is ever in memory."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from orbax.checkpoint import type_handlers

_SMALL = 4096
"""Arrays of up to this many elements, such as counts, are read at once."""


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that is read, or made, when it is needed."""

    shape: tuple[int, ...]
    dtype: Any
    source: Callable[[], Any]
    """Returns an array or a TensorStore. Beyond its end, or beyond `filled`, lie zeros."""
    filled: tuple[int, ...]
    chunks: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> "Lazy":
        """Wraps an array, unless it is a handle already."""
        if isinstance(value, Lazy):
            return value
        return cls(value.shape, value.dtype, lambda: value, value.shape, value.shape)

    def like(self, model: Any) -> "Lazy":
        """The same values in the dtype of `model`, and padded to its shape."""
        chunks = model.shape if self.chunks == self.shape else self.chunks
        return dataclasses.replace(self, shape=model.shape, dtype=model.dtype, chunks=chunks)

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], Any]]:
        """Each chunk's place and values."""
        source, sizes = self.source(), list(zip(self.shape, self.chunks, strict=True))
        spans = [[slice(i, min(i + c, n)) for i in range(0, n, max(c, 1))] for n, c in sizes]
        for place in itertools.product(*spans):
            ends = zip(place, self.filled, strict=True)
            part = tuple(slice(min(s.start, n), min(s.stop, n)) for s, n in ends)
            values = np.asarray(np.asarray(source[part]), self.dtype)
            missing = [(0, s.stop - s.start - n) for s, n in zip(place, values.shape, strict=True)]
            yield place, np.pad(values, missing) if np.any(missing) else values

    def __array__(self, dtype: Any = None) -> Any:
        whole = dataclasses.replace(self, chunks=self.shape)
        return np.asarray(next(whole.blocks())[1], dtype)


def _spec(info: Any, process: int | None = None) -> Any:
    folder, is_ocdbt = os.fspath(info.parent_dir), info.is_ocdbt_checkpoint
    return type_handlers.get_tensorstore_spec(folder, info.name, is_ocdbt, process)


class _Handler(type_handlers.ArrayHandler):
    """Orbax's handler of arrays, which restores handles, and saves them a chunk at a time."""

    def __init__(self, typestr: str) -> None:
        super().__init__()
        self._typestr = typestr

    def typestr(self) -> str:
        return self._typestr

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        found = []
        for info, arg in zip(infos, args, strict=True):
            context = type_handlers.get_ts_context(info.is_ocdbt_checkpoint)
            store = await ts.open(_spec(info), open=True, context=context)
            shape, chunks = arg.global_shape, store.chunk_layout.read_chunk.shape or ()
            lazy = Lazy(shape, arg.dtype, lambda store=store: store, shape, chunks)  # type: ignore[misc]
            found.append(np.asarray(lazy) if math.prod(shape) <= _SMALL else lazy)
        return found

    async def serialize(self, values: Sequence[Lazy], infos: Sequence[Any], args: Any) -> list[Any]:
        for value, info in zip(values, infos, strict=True):
            is_ocdbt = info.is_ocdbt_checkpoint
            process = type_handlers.get_process_index_for_subdir(is_ocdbt, info.ocdbt_merge)
            chunks = list(map(min, value.chunks, value.shape))
            layout = {"shape": value.shape, "chunks": chunks, "compressor": {"id": "zstd"}}
            store = await ts.open(
                _spec(info, process) | {"metadata": layout},
                create=True,
                dtype=np.dtype(value.dtype).name,
                context=type_handlers.get_ts_context(is_ocdbt),
            )
            for place, block in value.blocks():
                await store[place].write(block)
        return []


@contextlib.contextmanager
def lazily(kind: type = jax.Array) -> Iterator[None]:
    """Within this, Pax's checkpointers restore and save `Lazy` arrays in the place of `kind`."""
    usual = type_handlers.get_type_handler(kind)
    type_handlers.register_type_handler(
        kind, _Handler(usual.typestr()), lambda own: issubclass(own, kind | Lazy), override=True
    )
    try:
        yield
    finally:
        type_handlers.register_type_handler(kind, usual, override=True)
