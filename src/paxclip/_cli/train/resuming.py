"""What `paxclip train` remembers about the run in a log folder."""

import json
from collections.abc import Callable
from typing import Any

from etils import epath

from paxclip._run import files

_RECORD = "paxclip_train.json"
TEXT = "text"
"""The setting that holds a digest of the text files' contents."""


def saved_step(folder: epath.PathLike) -> int:
    """The step of the latest checkpoint, or 0."""
    return max(files.checkpoints(folder), default=0)


def require_same_run(folder: epath.PathLike, settings: dict[str, object]) -> Callable[[], None]:
    """Refuses other settings than those that trained here. The result records the new ones."""
    path, step = files.path(folder) / _RECORD, saved_step(folder)
    with files.parsing(path, "remove it, and resume with the settings that started the run"):
        first = {"start": step, "settings": {}}
        record: Any = files.read_json(path) if path.exists() else first
        start, recorded = int(record["start"]), dict(record["settings"])
    # A start that failed before its first checkpoint must not bind the corrected command.
    for name, new in settings.items() if step > start else ():
        if (old := recorded.get(name, new)) != new:
            before = f"with {name} {old}" if old else f"without {name}"
            before = "when its text files had other contents" if name == TEXT else before
            raise ValueError(
                f"The run in {folder} was started {before}: do the same now, or use another "
                "--log-dir, which `paxclip migrate` can fill from this one."
            )
    text = json.dumps({"start": min(start, step), "settings": settings})
    return lambda: None if recorded == settings else files.replace(path, text)
