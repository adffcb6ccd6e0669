"""All that differs between Pax 1.4.0 and Pax's main branch, and between their releases of Orbax.

`make test-pax-main` runs the tests on that branch.
"""

import contextlib
import os
from typing import Any, Literal
from unittest import mock

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath
from jax.sharding import NamedSharding
from orbax.checkpoint import type_handlers
from paxml import checkpoints
from praxis import py_utils
from praxis.base_input import BaseInput

from paxclip.optimizers._base.trees import Tree

IS_MAIN = hasattr(checkpoints, "PaxCheckpointHandlerImpl")
Index = tuple[slice, ...]
_stock_unreplicate = py_utils._unreplicate


def written_parts(array: jax.Array) -> dict[Any, Index]:
    """The part of an array that Orbax saves from each of this host's devices.

    Replicas may differ in their last bits. Older Orbax saves the first, and newer a slice of each.
    """
    if not IS_MAIN:
        return {x.device: x.index for x in array.addressable_shards if x.replica_id == 0}
    from orbax.checkpoint._src.serialization import replica_slices

    handler = type_handlers.get_type_handler(jax.Array)
    parts = replica_slices.get_replica_slices(
        array,
        handler._replica_id,
        handler._use_replica_parallel,
        handler._min_slice_bytes_for_replica_parallel,
        handler._max_replicas_for_replica_parallel,
    )
    return {part.unsliced_data.device: part.index for part in parts.replica_slices}


async def open_array(info: type_handlers.ParamInfo) -> ts.TensorStore:
    """Opens the array that Orbax asks a handler to restore."""
    is_ocdbt = info.is_ocdbt_checkpoint
    if IS_MAIN:
        spec = type_handlers.get_json_tspec_read(info, is_ocdbt)
    else:
        spec = type_handlers.get_tensorstore_spec(os.fspath(info.parent_dir), info.name, is_ocdbt)
    return await ts.open(spec, open=True, context=type_handlers.get_ts_context(use_ocdbt=is_ocdbt))


async def create_array(
    info: type_handlers.ParamInfo, like: jax.ShapeDtypeStruct, chunks: tuple[int, ...]
) -> ts.TensorStore:
    """Creates the array that Orbax asks a handler to save."""
    is_ocdbt = info.is_ocdbt_checkpoint
    host = jax.process_index() if is_ocdbt else None
    if IS_MAIN:
        # Orbax makes the folder in another thread, and would find it taken.
        ocp.future.CommitFutureAwaitingContractedSignals(info.await_path_creation()).result()
        spec = type_handlers.get_json_tspec_write(
            info, is_ocdbt, like.shape, chunks, like.dtype, host
        )
    else:
        folder = os.fspath(info.parent_dir)
        spec = type_handlers.get_tensorstore_spec(folder, info.name, is_ocdbt, host)
        spec["metadata"] = {"shape": like.shape, "chunks": chunks, "compressor": {"id": "zstd"}}
    context = type_handlers.get_ts_context(use_ocdbt=is_ocdbt)
    return await ts.open(spec, create=True, dtype=like.dtype.name, context=context)


def restoring() -> contextlib.AbstractContextManager[object]:
    """Within this, the main branch restores each of the formats that it saves."""
    if not IS_MAIN:
        return contextlib.nullcontext()
    return mock.patch.object(checkpoints.PaxCheckpointHandlerImpl, "restore", _restore_by_names)


def _restore_by_names(handler: Any, directory: epath.Path, args: Any) -> Tree:
    """Without OCDBT, Pax finds its arrays by their folders' names, and tells Orbax to list none.

    Orbax 0.12 lists them all the same, by position, and then refuses the tree that Pax asks for.
    A transformation, even one that changes nothing, leads to the code that needs no list.
    """
    if type_handlers.is_ocdbt_checkpoint(directory):
        return ocp.BasePyTreeCheckpointHandler.restore(handler, directory, args)
    reader = checkpoints.PaxCheckpointHandler()
    inner = reader._handler_impl
    inner.set_param_names(handler.get_param_names(None))
    getattr(inner, "_metadata_manager", inner).read_metadata_file = inner._read_metadata_file
    return ocp.PyTreeCheckpointHandler.restore(
        reader, directory, args.item, args.restore_args, legacy_transform_fn=lambda _, *same: same
    )


def call_input(source: BaseInput, name: Literal["save", "restore"], path: epath.Path) -> None:
    """Saves or restores an input's position.

    SeqIO's input hands its path and its NumPy iterator to TensorFlow. The release that Pax 1.4.0
    pins takes neither, but takes the path as text, and the iterator inside that one.
    """
    method = getattr(source, name)
    if IS_MAIN or method.__module__ != "paxml.seqio_input":
        method(path)
        return
    with mock.patch.object(source, "_iter", getattr(source._iter, "_iterator", source._iter)):
        method(os.fspath(path))


def mend_outputs(*, is_on: bool) -> None:
    """Lets the main branch evaluate and decode on a mesh where a host has one device."""
    py_utils._unreplicate = _unreplicate if IS_MAIN and is_on else _stock_unreplicate


def _unreplicate(value: Tree) -> Tree:
    """On such a host, Praxis takes every array for one of pmap's, and keeps only its first row."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, NamedSharding) and not any(sharding.spec):
        return value.addressable_data(0)
    return _stock_unreplicate(value)
