"""Reading and writing in a log folder, which may be local or in a bucket."""

import contextlib
import io
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from zipfile import BadZipFile

import numpy as np
from etils import epath
from numpy.typing import ArrayLike

_MARKED = "gs://"
"""Where Orbax writes a checkpoint in its place and then marks it. Elsewhere it renames a folder."""
_MARK = "commit_success.txt"
_WRITE_SECONDS = 1.0
"""A bucket refuses to write one object more often than this."""
_last_writes: dict[epath.Path, float] = {}


class DamageError(ValueError):
    """A file is missing, or does not hold what was written."""


def is_local(log_dir: epath.PathLike) -> bool:
    """Whether it is a path, and no URL."""
    return "://" not in os.fspath(log_dir)


def path(log_dir: epath.PathLike) -> epath.Path:
    """An absolute path in Pax's path library, whose `resolve` takes a URL for a relative path."""
    return epath.Path(os.path.abspath(log_dir) if is_local(log_dir) else log_dir)


def checkpoints(log_dir: epath.PathLike, *, finished: bool = True) -> dict[int, epath.Path]:
    """The folders of a log folder's checkpoints, in the order of their steps."""
    return by_step(path(log_dir) / "checkpoints", finished=finished)


def by_step(folder: epath.Path, *, finished: bool = True) -> dict[int, epath.Path]:
    """The same for the folder that holds them."""
    needs_mark = finished and os.fspath(folder).startswith(_MARKED)
    saved = {
        int(match[1]): child
        for child in (folder.iterdir() if folder.exists() else ())
        if (match := re.fullmatch(r"checkpoint_(\d+)", child.name))
        and (not needs_mark or (child / _MARK).exists())
    }
    return dict(sorted(saved.items()))


def require_checkpoints(log_dir: epath.PathLike, step: int | None) -> dict[int, epath.Path]:
    """The finished checkpoints. There must be one, and one of `step` if that is given."""
    saved = checkpoints(log_dir)
    if not saved:
        raise ValueError(f"{log_dir} holds no checkpoint: name the launcher's --job_log_dir.")
    if step is not None and step not in saved:
        raise ValueError(f"{log_dir} has no checkpoint of step {step}: use one of {[*saved]}.")
    return saved


def has_flax_name(checkpoint: epath.Path) -> bool:
    """Whether it is named as in Pax's Flax format. The others pad the step to eight digits."""
    return len(checkpoint.name.partition("_")[2]) < 8


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies a file or a folder over what may be there. A checkpoint's mark comes last."""
    if not source.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.copy(target, overwrite=True)
        return
    for child in sorted(source.iterdir(), key=lambda child: child.name == _MARK):
        copy(child, target / child.name)


def remove(target: epath.Path) -> None:
    """Deletes a file or a folder. A checkpoint's mark goes first."""
    if not target.is_dir():
        target.unlink()
        return
    (target / _MARK).unlink(missing_ok=True)
    target.rmtree(missing_ok=True)


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a file or a folder so that, wherever this stops, a second call finishes it.

    A bucket renames a folder object by object. That would leave neither folder whole.
    """
    if is_local(source) and not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    else:
        copy(source, target)
        remove(source)


@contextlib.contextmanager
def parsing(file: epath.Path, remedy: str | Callable[[], str]) -> Iterator[None]:
    """Names the file whose contents are not what the enclosed code expects."""
    try:
        yield
    except (ValueError, KeyError, TypeError, FileNotFoundError, BadZipFile) as error:
        why = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({error})"
        raise DamageError(f"{file} {why}: {remedy() if callable(remedy) else remedy}.") from error


def replace(file: epath.Path, content: str | bytes) -> None:
    """Writes a file so that a kill leaves either the old content or the new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    if is_local(file):
        partial = file.with_name(f"{file.name}.partial")
        partial.write_bytes(data)
        partial.replace(file)
        return
    time.sleep(max(_last_writes.get(file, -math.inf) + _WRITE_SECONDS - time.monotonic(), 0))
    file.write_bytes(data)  # An object appears whole or not at all.
    _last_writes[file] = time.monotonic()


def append(file: epath.Path, text: str) -> None:
    """Adds text to a file. A bucket cannot, and some of its clients then overwrite the file."""
    if is_local(file):
        with file.open("a") as opened:
            opened.write(text)
    else:
        replace(file, (file.read_bytes() if file.exists() else b"") + text.encode())


def write_arrays(file: epath.Path, *arrays: ArrayLike, **named: ArrayLike) -> None:
    """Writes NumPy's archive. That needs a file in which it can seek, which a bucket has not."""
    archive = io.BytesIO()
    np.savez(archive, *arrays, **named)
    replace(file, archive.getvalue())


def read_json(file: epath.Path) -> Any:
    """Takes UTF-8, UTF-16 and UTF-32, as an editor may have saved the file."""
    return json.loads(file.read_bytes())
