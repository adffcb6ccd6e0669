"""Restoring and saving a checkpoint's arrays as `Lazy` handles."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from orbax.checkpoint import type_handlers
from orbax.checkpoint.type_handlers import ParamInfo, RestoreArgs

from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.learners._stock import versions
from paxclip.optimizers._base.trees import Tree

_SMALL = 4096
"""Arrays of up to this many elements, such as counts, are read at once."""


class _Handler(type_handlers.ArrayHandler):
    """Orbax's handler of arrays, which restores handles, and saves them a chunk at a time."""

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: Sequence[RestoreArgs]
    ) -> list[Tree]:
        leaves = []
        for info, arg in zip(infos, args, strict=True):
            lazy = Lazy.stored(await versions.open_array(info), arg.global_shape, arg.dtype)
            leaves.append(np.asarray(lazy) if math.prod(lazy.shape) <= _SMALL else lazy)
        return leaves

    async def serialize(
        self, values: Sequence[Lazy], infos: Sequence[ParamInfo], args: object
    ) -> list[object]:
        for value, info in zip(values, infos, strict=True):
            like = jax.ShapeDtypeStruct(value.shape, value.dtype)
            chunks = tuple(map(min, value.chunks, value.shape))
            store = await versions.create_array(info, like, chunks)
            for place, block in value.blocks():
                await store[place].write(block)
        return []


@contextlib.contextmanager
def lazily(kind: type = jax.Array) -> Iterator[None]:
    """Within this, Pax's checkpointers restore and save `Lazy` arrays in the place of `kind`."""
    usual, handler = type_handlers.get_type_handler(kind), _Handler()
    handler.typestr = usual.typestr  # The checkpoint names the type that a job will restore.
    type_handlers.register_type_handler(
        kind, handler, lambda cls: issubclass(cls, kind | Lazy), override=True
    )
    try:
        yield
    finally:
        type_handlers.register_type_handler(kind, usual, override=True)
