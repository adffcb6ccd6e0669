"""Restoring and saving a checkpoint's arrays as `Lazy` handles."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from orbax.checkpoint import type_handlers
from orbax.checkpoint.type_handlers import ParamInfo, RestoreArgs

from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.optimizers._base.trees import Tree

_SMALL = 4096
"""Arrays of up to this many elements, such as counts, are read at once."""


def _spec(info: ParamInfo, process: int | None = None) -> Any:
    folder, is_ocdbt = os.fspath(info.parent_dir), info.is_ocdbt_checkpoint
    return type_handlers.get_tensorstore_spec(folder, info.name, is_ocdbt, process)


class _Handler(type_handlers.ArrayHandler):
    """Orbax's handler of arrays, which restores handles, and saves them a chunk at a time."""

    def __init__(self, typestr: str) -> None:
        super().__init__()
        self._typestr = typestr

    def typestr(self) -> str:
        return self._typestr

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: Sequence[RestoreArgs]
    ) -> list[Tree]:
        leaves = []
        for info, arg in zip(infos, args, strict=True):
            context = type_handlers.get_ts_context(info.is_ocdbt_checkpoint)
            store = await ts.open(_spec(info), open=True, context=context)
            lazy = Lazy.stored(store, arg.global_shape, arg.dtype)
            leaves.append(np.asarray(lazy) if math.prod(lazy.shape) <= _SMALL else lazy)
        return leaves

    async def serialize(
        self, values: Sequence[Lazy], infos: Sequence[ParamInfo], args: object
    ) -> list[object]:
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
        kind, _Handler(usual.typestr()), lambda cls: issubclass(cls, kind | Lazy), override=True
    )
    try:
        yield
    finally:
        type_handlers.register_type_handler(kind, usual, override=True)
