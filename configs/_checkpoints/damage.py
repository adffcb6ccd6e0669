"""Finding what a checkpoint has lost. TensorStore would read a missing chunk as zeros."""

import base64
import collections
import contextlib
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from typing import NoReturn

import jax
import tensorstore as ts
from etils import epath
from flax import serialization

from paxclip._run import files
from paxclip.optimizers._base.trees import Tree

DIGESTS = "paxclip_digests"
"""The item of a checkpoint that holds its arrays' digests."""


def remedy(step_dir: epath.Path) -> str:
    """What to do about a damaged checkpoint."""
    log_dir = step_dir.parent.parent
    steps = list(files.checkpoints(log_dir).items())
    if len(steps) < 2 or steps[-1][1] != step_dir:  # A rewind would set the later ones aside too.
        return "restore the checkpoint from a copy, or move it out of its folder"
    command = f"paxclip rewind {shlex.quote(str(log_dir))} --step {steps[-2][0]}"
    return f"restore the checkpoint from a copy, or go back to the one before it with `{command}`"


def parsing(file: epath.Path, step_dir: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Names a checkpoint's file whose contents are not what the enclosed code expects."""
    return files.parsing(file, functools.partial(remedy, step_dir))


def is_ocdbt(step_dir: epath.Path) -> bool:
    """Whether its arrays lie in TensorStore's database."""
    return bool((step_dir / "state" / "manifest.ocdbt").exists())


def is_one_file(step_dir: epath.Path) -> bool:
    """Whether it has Pax's Flax format."""
    state = step_dir / "state"
    has_others = is_ocdbt(step_dir) or (state / "_METADATA").exists()
    return bool((state / "checkpoint").exists() and not has_others)


def read_one_file(step_dir: epath.Path) -> tuple[str, list[Tree]]:
    """The printed tree and the arrays of a checkpoint in Pax's Flax format."""
    with parsing(file := step_dir / "state" / "checkpoint", step_dir):
        saved: Tree = serialization.msgpack_restore(file.read_bytes())
        return saved["str_pytree_state"], jax.tree.leaves(saved["flattened_state"])


def store_of(step_dir: epath.Path) -> ts.KvStore:
    """TensorStore's view of the arrays. Orbax's helper for this is not in all of its releases."""
    place = f"{os.fspath(step_dir / 'state')}/"
    folder = place if "://" in place else {"driver": "file", "path": place}
    spec = {"driver": "ocdbt", "base": folder} if is_ocdbt(step_dir) else folder
    return ts.KvStore.open(spec).result()


def check_metadata(log_dir: epath.PathLike) -> None:
    """Pax reads the metadata of any one checkpoint in the folder, and names no file if it fails."""
    for step_dir in files.checkpoints(log_dir).values():
        _has_metadata(step_dir)


def check(step_dir: epath.Path) -> None:
    """Refuses a checkpoint that lacks a part. Where it has digests, those show a lost chunk."""
    if not _has_metadata(step_dir):
        return
    if not (step_dir / "state").exists():
        refuse(step_dir / "state", step_dir)
    if (step_dir / "train_input").exists():
        _check_position(step_dir)
    if not (step_dir / DIGESTS).exists():
        check_parts(step_dir)


def check_parts(step_dir: epath.Path) -> None:
    """Lists the arrays' files, and names one that is missing."""
    state = step_dir / "state"
    if not state.exists() or is_one_file(step_dir):
        return
    with parsing(state, step_dir):
        store, arrays = store_of(step_dir), collections.defaultdict(set)
        for key in store.list().result():
            name, _, part = key.decode().partition("/")
            arrays[name].add(part)
    stored = {name: parts for name, parts in arrays.items() if parts != {""}}
    for name, parts in stored.items():
        if lost := _lost_parts(store, step_dir, name, parts):
            refuse(state / name / min(lost), step_dir)
    if absent := [name for name in _listed(step_dir) if name not in stored]:
        refuse(state / absent[0], step_dir)


def refuse(file: epath.Path, step_dir: epath.Path, flaw: str = "missing") -> NoReturn:
    """Names a flaw of a checkpoint, and the way on."""
    raise files.DamageError(f"{file} is {flaw}: {remedy(step_dir)}.")


def _check_position(step_dir: epath.Path) -> None:
    """Each host has saved its input's position in files whose names give the number of hosts."""
    folder = step_dir / "train_input"
    named = [(re.match(r"process_(\d+)-of-(\d+)", x.name), x) for x in folder.iterdir()]
    positions = [(int(match[1]), int(match[2]), file) for match, file in named if match]
    hosts = max((count for _, count, _ in positions), default=1)
    if lost := set(range(hosts)) - {index for index, _, _ in positions}:
        refuse(folder / f"process_{min(lost)}-of-{hosts}", step_dir)
    for index, _, file in positions:
        is_own = index % jax.process_count() == jax.process_index()
        if is_own and not (file.is_dir() or file.stat().length):
            refuse(file, step_dir, "empty")


def _listed(step_dir: epath.Path) -> list[str]:
    """The names of the arrays whose shardings Orbax has noted."""
    file = step_dir / "state" / "_sharding"
    with parsing(file, step_dir):
        noted = files.read_json(file) if file.exists() else ()
        return [base64.urlsafe_b64decode(name).decode() for name in noted]


@contextlib.contextmanager
def naming(step_dir: epath.Path) -> Iterator[None]:
    """Says in one line which file TensorStore has failed to read."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        # TensorStore's errors start with a status code, and name their file.
        is_of_file = isinstance(error, FileNotFoundError) or re.match(r"[A-Z_]{6,}: ", str(error))
        if not (is_of_file and str(step_dir) in str(error)):
            raise
        text = str(error).partition(" [")[0]
        raise files.DamageError(f"{step_dir} is damaged ({text}): {remedy(step_dir)}.") from error


def _lost_parts(store: ts.KvStore, step_dir: epath.Path, name: str, parts: set[str]) -> set[str]:
    if "zarr.json" in parts or "array_metadatas" in name:  # Newer Orbax writes these.
        return set()
    if ".zarray" not in parts:
        return {".zarray"}
    with parsing(step_dir / "state" / name / ".zarray", step_dir):
        array = json.loads(store[f"{name}/.zarray"])
        if array["fill_value"] is not None:  # A chunk that holds only this is left out on purpose.
            return set()
        sizes = zip(array["shape"], array["chunks"], strict=True)
        grid = itertools.product(*(range(-(-size // chunk)) for size, chunk in sizes))
        return {".".join(map(str, index)) or "0" for index in grid} - parts


def _has_metadata(step_dir: epath.Path) -> bool:
    """Reads Pax's metadata. Its oldest checkpoints have none, and no folder for the state."""
    file = step_dir / "metadata" / "metadata"
    if not (file.parent.exists() or (step_dir / "state").exists()):
        return False
    with parsing(file, step_dir):
        return "version" in files.read_json(file)
