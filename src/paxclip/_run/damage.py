"""Finding what a checkpoint has lost. TensorStore would read a missing chunk as zeros."""

import base64
import collections
import contextlib
import functools
import itertools
import json
import os
import shlex
from collections.abc import Iterator
from typing import NoReturn

import tensorstore as ts
from etils import epath

from paxclip._run import files

DIGESTS = "paxclip_digests"
"""The item of a checkpoint that holds its arrays' digests."""
_OF_FILES = ("NOT_FOUND", "DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")
"""TensorStore's errors start with a status. The others tell of permissions or of the network."""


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


def is_in_folders(step_dir: epath.Path) -> bool:
    """Whether it has the third format, with a folder for each array."""
    return not (is_ocdbt(step_dir) or is_one_file(step_dir))


def store_of(step_dir: epath.Path) -> ts.KvStore:
    """TensorStore's view of the arrays. Orbax's helper for this is not in all of its releases."""
    place = f"{os.fspath(step_dir / 'state')}/"
    folder = place if "://" in place else {"driver": "file", "path": place}
    spec = {"driver": "ocdbt", "base": folder} if is_ocdbt(step_dir) else folder
    return ts.KvStore.open(spec).result()


def check(step_dir: epath.Path, unread: tuple[str, ...] = ()) -> None:
    """Refuses a checkpoint that lacks a part. Where it has digests, those show a lost chunk.

    `unread` has the beginnings of the names of arrays that the job does not need.
    """
    if not has_metadata(step_dir):
        return
    if not (step_dir / "state").exists():
        refuse(step_dir / "state", step_dir)
    if not (step_dir / DIGESTS).exists():
        check_parts(step_dir, unread)


def check_parts(step_dir: epath.Path, unread: tuple[str, ...] = ()) -> None:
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
        if not name.startswith(unread) and (lost := _lost_parts(store, step_dir, name, parts)):
            refuse(state / name / min(lost), step_dir)
    file = state / "_sharding"  # Orbax names the arrays here too, so a lost folder shows.
    with parsing(file, step_dir):
        noted = files.read_json(file) if file.exists() else ()
        names = [base64.urlsafe_b64decode(name).decode() for name in noted]
    if absent := [name for name in names if not (name in stored or name.startswith(unread))]:
        refuse(state / absent[0], step_dir)


def refuse(file: epath.Path, step_dir: epath.Path, flaw: str = "missing") -> NoReturn:
    """Names a flaw of a checkpoint, and the way on."""
    raise files.DamageError(f"{file} is {flaw}: {remedy(step_dir)}.")


@contextlib.contextmanager
def naming(step_dir: epath.Path) -> Iterator[None]:
    """Says in one line which file TensorStore has failed to read."""
    try:
        yield
    except Exception as raised:  # Newer Orbax wraps TensorStore's error in a bare `Exception`.
        error = raised.__cause__ if type(raised) is Exception else raised
        is_of_file = isinstance(error, FileNotFoundError) or str(error).startswith(_OF_FILES)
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


def has_metadata(step_dir: epath.Path) -> bool:
    """Reads Pax's metadata. Its oldest checkpoints have none, and no folder for the state."""
    file = step_dir / "metadata" / "metadata"
    if not (file.parent.exists() or (step_dir / "state").exists()):
        return False
    with parsing(file, step_dir):
        return "version" in files.read_json(file)
