"""The files in which a checkpoint holds the training input's position.

Each host saves its own, under a name that gives the number of hosts. Beside them paxclip keeps a
record, with a checksum of each file and of each of the input's settings.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping

from etils import epath

from paxclip._run import damage, files

FOLDER = "train_input"
"""Pax's name for this item of a checkpoint."""
_RECORD, _FAILED = "checksums_{}.json", "not_saved_{}"
Checksums = Mapping[str, int]


def path(step_dir: epath.Path, host: int, hosts: int) -> epath.Path:
    """What Pax gives a host's input to save to. The input may add suffixes."""
    return step_dir / FOLDER / f"process_{host}-of-{hosts}"


def count_hosts(step_dir: epath.Path) -> int:
    """How many hosts have saved their positions. 0 if the checkpoint holds none."""
    folder = step_dir / FOLDER
    if not folder.exists():
        return 0
    names = [file.name for file in folder.iterdir()]
    if any(name.startswith(_FAILED.format("")) for name in names):
        return 0
    return max(map(int, re.findall(r"process_\d+-of-(\d+)", " ".join(names))), default=1)


def record(position: epath.Path, settings: Checksums) -> None:
    """Describes what a host's input has saved."""
    start = len(position.parent.parts)
    saved = {"/".join(x.parts[start:]): zlib.crc32(x.read_bytes()) for x in _files(position)}
    files.replace(_beside(position, _RECORD), json.dumps({"files": saved, "settings": settings}))


def record_failure(position: epath.Path) -> None:
    """Marks that a host's input could not save, which leaves the checkpoint with no position."""
    files.replace(_beside(position, _FAILED), "")


def check(position: epath.Path) -> Checksums | None:
    """Refuses a host's position if it has changed. Returns its settings, if it has a record."""
    step_dir, file = position.parent.parent, _beside(position, _RECORD)
    if not file.exists():
        if not any(_files(position)):
            damage.refuse(position, step_dir)
        return None
    with damage.parsing(file, step_dir):
        recorded = files.read_json(file)
        checksums, settings = dict(recorded["files"]), dict(recorded["settings"])
    for name, checksum in checksums.items():
        if not (saved := position.parent / name).exists():
            damage.refuse(saved, step_dir)
        if zlib.crc32(saved.read_bytes()) != checksum:
            damage.refuse(saved, step_dir, "not what was saved")
    return settings


def check_all(step_dir: epath.Path) -> None:
    """Checks the positions of all hosts."""
    hosts = count_hosts(step_dir)
    for host in range(hosts):
        check(path(step_dir, host, hosts))


def _beside(position: epath.Path, pattern: str) -> epath.Path:
    return position.parent / pattern.format(position.name)


def _files(position: epath.Path) -> Iterator[epath.Path]:
    pending = list(position.parent.glob(f"*{position.name}*"))
    while pending:
        if (file := pending.pop()).is_dir():
            pending += file.iterdir()
        else:
            yield file
