"""The file that has one line of JSON for each skip."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import SupportsFloat

from etils import epath

from paxclip._run import files

FILE = "anomalies.jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Line:
    """One anomaly, or one window that was skipped without any. docs/runs.md has the fields."""

    step: int
    optimizer_step: int
    batch: int
    sub_batch: int | None = None
    window_from: int | None = None
    cause: str
    norm: float | str | None
    loss: float | str | None
    culprit: str | None = None
    layer: int | None = None
    num_nonfinite: int | None = None
    skipped: bool = True
    rest_trained: bool | None = None
    checksums: dict[str, int] | None = None

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last batch that are to blame."""
        return self.window_from or self.batch, self.batch


def number(value: SupportsFloat) -> float | str:
    """JSON has no NaN and no infinity, so those are written as text."""
    return float(value) if math.isfinite(value) else str(float(value))


def read(log_dir: epath.PathLike) -> list[Line]:
    """The lines, without a last one that a kill has cut short."""
    file = files.path(log_dir) / FILE
    with files.parsing(file, "mend that line, or move the file away"):
        *whole, last = (file.read_bytes() if file.exists() else b"").decode("utf-8-sig").split("\n")
        if last.rstrip().endswith("}"):
            whole.append(last)
        return [Line(**json.loads(line)) for line in whole if line.strip()]


def append(log_dir: epath.PathLike, lines: Sequence[Line]) -> None:
    """Adds lines."""
    files.append(files.path(log_dir) / FILE, _text(lines))


def cut_back(log_dir: epath.PathLike, step: int) -> list[Line]:
    """Forgets what came after the checkpoint of `step`, which will repeat. Returns the rest."""
    kept = [line for line in read(log_dir) if line.step < step]
    files.replace(files.path(log_dir) / FILE, _text(kept))
    return kept


def _text(lines: Sequence[Line]) -> str:
    return "".join(json.dumps(dataclasses.asdict(line)) + "\n" for line in lines)
