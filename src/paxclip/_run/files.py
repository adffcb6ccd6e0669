"""Reading and writing in a log folder, which may be local or in a bucket."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath


def is_local(log_dir: Any) -> bool:
    """Whether it is a path, and no URL."""
    return "://" not in os.fspath(log_dir)


def path(log_dir: Any) -> Any:
    """An absolute path in Pax's path library, whose `resolve` takes a URL for a relative path."""
    return epath.Path(os.path.abspath(log_dir) if is_local(log_dir) else log_dir)


def checkpoints(log_dir: Any) -> dict[int, Any]:
    """The folders of the finished checkpoints, in the order of their steps."""
    return checkpoints_in(path(log_dir) / "checkpoints")


def checkpoints_in(folder: Any) -> dict[int, Any]:
    """The same for a folder of checkpoints that may have any name."""
    found = {
        int(match[1]): each
        for each in (folder.iterdir() if folder.exists() else ())
        if (match := re.fullmatch(r"checkpoint_(\d+)", each.name))
        # A bucket cannot rename a folder, so Orbax marks a finished one with this file.
        and (is_local(folder) or (each / "commit_success.txt").exists())
    }
    return dict(sorted(found.items()))


@contextlib.contextmanager
def parsing(file: Any, remedy: str) -> Iterator[None]:
    """Names the file whose contents are not what the enclosed code expects."""
    try:
        yield
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        why = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({error})"
        raise ValueError(f"{file} {why}: {remedy}.") from error


def replace(file: Any, text: str) -> None:
    """Writes a file so that a kill leaves either the old text or the new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(text)
    partial.replace(file)


def read_json(file: Any) -> Any:
    """Takes UTF-8, UTF-16 and UTF-32, as an editor may have saved the file."""
    return json.loads(file.read_bytes())
