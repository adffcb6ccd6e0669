"""Finding what a checkpoint has lost. TensorStore would read a missing chunk as zeros."""

import base64
import collections
import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

import tensorstore as ts

from paxclip._run import files


def remedy(step_dir: Any) -> str:
    """What to do about a damaged checkpoint."""
    log_dir = step_dir.parent.parent
    own = int(step_dir.name.rpartition("_")[2])
    steps = [step for step in files.checkpoints(log_dir) if step != own]
    if not steps or steps[-1] > own:  # A rewind would set the later ones aside too.
        return "restore the checkpoint from a copy, or move it out of its folder"
    command = f"paxclip rewind {shlex.quote(str(log_dir))} --step {steps[-1]}"
    return f"restore the checkpoint from a copy, or go back to the one before it with `{command}`"


def check_metadata(log_dir: Any) -> None:
    """Pax reads the metadata of any one checkpoint in the folder, and names no file if it fails."""
    for step_dir in files.checkpoints(log_dir).values():
        _has_metadata(step_dir)


def check(step_dir: Any) -> None:
    """Refuses a checkpoint that lacks a part. A part that is cut short fails when it is read."""
    state, fix = step_dir / "state", remedy(step_dir)
    if not _has_metadata(step_dir):
        return
    if not state.exists():
        raise ValueError(f"{state} is missing: {fix}.")
    if (position := step_dir / "train_input").exists():
        _check_position(position, fix)
    is_ocdbt = (state / "manifest.ocdbt").exists()
    if (state / "checkpoint").exists() and not (is_ocdbt or (state / "_METADATA").exists()):
        return  # Flax's format is this one file.
    # Orbax has a helper for this, but not in the versions that Pax's main branch runs on.
    place = f"{os.fspath(state)}/"
    folder = {"driver": "file", "path": place} if files.is_local(state) else place
    with files.parsing(state, fix):
        store = ts.KvStore.open(
            {"driver": "ocdbt", "base": folder} if is_ocdbt else folder
        ).result()
        arrays = collections.defaultdict(set)
        for key in store.list().result():
            name, _, part = key.decode().partition("/")
            arrays[name].add(part)
    found = {name: parts for name, parts in arrays.items() if parts != {""}}
    for name, parts in found.items():
        if lost := _lost_parts(store, state, name, parts, fix):
            raise ValueError(f"{state / name / min(lost)} is missing: {fix}.")
    if absent := [name for name in _listed(state, fix) if name not in found]:
        raise ValueError(f"{state / absent[0]} is missing: {fix}.")


def check_warm_starts(train: Any) -> None:
    """Checks the checkpoints from which a task's `init_from_checkpoint_rules` load."""
    for folder, rule in train.init_from_checkpoint_rules.items():
        found = files.checkpoints_in(files.path(folder))
        if step_dir := found.get(max(found, default=0) if rule.step is None else rule.step):
            check(step_dir)


def _check_position(folder: Any, fix: str) -> None:
    """Each host has saved its input's position in a file whose name gives the number of hosts."""
    counts = (int(file.name.rpartition("-")[2]) for file in folder.glob("process_*-of-*"))
    hosts = max(counts, default=1)
    for file in (folder / f"process_{index}-of-{hosts}" for index in range(hosts)):
        if not (file.exists() and file.stat().length):
            raise ValueError(f"{file} is {'empty' if file.exists() else 'missing'}: {fix}.")


def _listed(state: Any, fix: str) -> list[str]:
    """The names of the arrays whose shardings Orbax has noted."""
    file = state / "_sharding"
    with files.parsing(file, fix):
        noted = files.read_json(file) if file.exists() else ()
        return [base64.urlsafe_b64decode(name).decode() for name in noted]


def is_read_error(error: Exception, step_dir: Any) -> bool:
    """TensorStore's errors start with a status code, and name their file."""
    is_of_file = isinstance(error, FileNotFoundError) or re.match(r"[A-Z_]{6,}: ", str(error))
    return bool(is_of_file) and str(step_dir) in str(error)


@contextlib.contextmanager
def naming(step_dir: Any) -> Iterator[None]:
    """Says in one line which file TensorStore has failed to read."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        if not is_read_error(error, step_dir):
            raise
        text = str(error).partition(" [")[0]
        raise ValueError(f"{step_dir} is damaged ({text}): {remedy(step_dir)}.") from error


def _lost_parts(store: Any, state: Any, name: str, parts: set[str], fix: str) -> set[str]:
    if "zarr.json" in parts or "array_metadatas" in name:  # Newer Orbax writes these.
        return set()
    if ".zarray" not in parts:
        return {".zarray"}
    with files.parsing(state / name / ".zarray", fix):
        array = json.loads(store[f"{name}/.zarray"])
        if array["fill_value"] is not None:  # A chunk that holds only this is left out on purpose.
            return set()
        sizes = zip(array["shape"], array["chunks"], strict=True)
        grid = itertools.product(*(range(-(-size // chunk)) for size, chunk in sizes))
        return {".".join(map(str, index)) or "0" for index in grid} - parts


def _has_metadata(step_dir: Any) -> bool:
    """Reads Pax's metadata. Its oldest checkpoints have none, and no folder for the state."""
    file = step_dir / "metadata" / "metadata"
    if not (file.parent.exists() or (step_dir / "state").exists()):
        return False
    with files.parsing(file, remedy(step_dir)):
        return "version" in files.read_json(file)
