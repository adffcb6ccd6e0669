"""Keeping a digest of each array with a checkpoint, and comparing what is read with it."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from etils import epath
from flax import serialization
from paxml import checkpoints
from paxml.train_states import TrainState

from paxclip._run import damage, files
from paxclip.configs._checkpoints import digests
from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree

Record = dict[str, dict[str, Any]]
"""The shape, the dtype and the digest of each array, by the name under which it is stored."""


def by_stored_name(state: TrainState, *, in_folders: bool) -> dict[str, Lazy | digests.Array]:
    """A train state's arrays. `in_folders` is for the format with a folder for each."""
    if in_folders:
        arrays, names, _ = checkpoints._tensorstore_prepare(state)
        return dict(zip(names, arrays, strict=True))
    return {name.replace("/", "."): leaf for name, leaf in trees.by_name(state).items()}


def _digests(arrays: Collection[Lazy | digests.Array]) -> list[int]:
    at_hand = iter(digests.of_arrays([x for x in arrays if not isinstance(x, Lazy)]))
    return [x.digest() if isinstance(x, Lazy) else next(at_hand) for x in arrays]


def record_of(state: TrainState, *, in_folders: bool) -> Record:
    """Describes a train state."""
    arrays = by_stored_name(state, in_folders=in_folders)
    return {
        name: {"shape": np.shape(x), "dtype": np.result_type(x.dtype).name, "digest": digest}
        for (name, x), digest in zip(arrays.items(), _digests(arrays.values()), strict=True)
    }


def read(step_dir: epath.Path) -> Record:
    """The record that was saved with a checkpoint. One that was saved without has an empty one."""
    file = step_dir / damage.DIGESTS / "metadata"
    if not file.parent.exists():
        return {}
    with damage.parsing(file, step_dir):
        pairs = dict(files.read_json(file)).items()
        return {name: {key: x[key] for key in ("shape", "dtype", "digest")} for name, x in pairs}


def read_one_file(step_dir: epath.Path) -> tuple[str, list[Tree]]:
    """The printed tree of a checkpoint in Pax's Flax format, and what each of its places holds."""
    with damage.parsing(file := step_dir / "state" / "checkpoint", step_dir):
        saved: Tree = serialization.msgpack_restore(file.read_bytes())
        return saved["str_pytree_state"], list(saved["flattened_state"])


def check_restored(step_dir: epath.Path, record: Record, state: TrainState) -> None:
    """Compares restored arrays where they lie, so that nothing is read twice."""
    is_flax, in_folders = damage.is_one_file(step_dir), damage.is_in_folders(step_dir)
    arrays = {k: x for k, x in by_stored_name(state, in_folders=in_folders).items() if k in record}
    changed = []
    for (name, x), digest in zip(arrays.items(), _digests(arrays.values()), strict=True):
        saved = record[name]
        is_same_type = np.result_type(x.dtype).name == saved["dtype"]
        if digest == saved["digest"] and is_same_type:
            continue
        if is_flax or (is_same_type and list(np.shape(x)) == saved["shape"]):
            _refuse(step_dir, name)
        changed.append(name)
    # These have been cast or cut on purpose, so only the files can tell.
    check_stored(step_dir, {name: record[name] for name in changed})


def check_stored(step_dir: epath.Path, record: Record) -> None:
    """Reads the arrays of `record` from the files. Each host takes a share of the chunks."""
    if not record:
        return
    if damage.is_one_file(step_dir):  # This format names no array, so only digests can be matched.
        stored = set(digests.of_arrays(jax.tree.leaves(read_one_file(step_dir)[1])))
        if changed := [name for name, saved in record.items() if saved["digest"] not in stored]:
            _refuse(step_dir, changed[0])
        return
    store, hosts, of_host = damage.store_of(step_dir).spec().to_json(), jax.process_count(), []
    with damage.naming(step_dir):
        for at, name in enumerate(record):
            array = ts.open({"driver": "zarr", "kvstore": store, "path": name}, read=True).result()
            lazy = Lazy.stored(array, array.shape, array.dtype.numpy_dtype)
            of_host.append(lazy.digest_of((jax.process_index() + at) % hosts, hosts))
    totals = digests.over_hosts(np.array(of_host, np.uint32))
    for (name, saved), digest in zip(record.items(), totals, strict=True):
        if digest != saved["digest"]:
            _refuse(step_dir, name)


def _refuse(step_dir: epath.Path, name: str) -> None:
    damage.check_parts(step_dir)
    damage.refuse(step_dir, step_dir, f"damaged, because {name} is not what was saved")
