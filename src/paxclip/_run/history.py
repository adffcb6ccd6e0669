"""What has happened to a run, which its checkpoints do not say: rewinds, migrations and stops.

A batch's number is its place in the input, counted from 1. A checkpoint tells how many batches the
run has used. The history turns that into a number, by adding those that were passed over.
"""

import bisect
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from paxclip._run import files

FILE = "paxclip_history.json"
MIGRATING = "checkpoints.partial"
"""The folder in which a migration writes, before its checkpoint takes its place."""
Spans = Sequence[Sequence[int]]
"""Pairs of a first and a last batch number."""


@dataclasses.dataclass(frozen=True)
class History:
    """The contents of a log folder's `FILE`."""

    key_generation: int = 0
    """Each migration that changes Pax's step raises this, and with it all random keys."""
    batch_offset: int = 0
    """How many more batches lie behind the run than its migrated checkpoint counts."""
    passed_over: Spans = ()
    to_pass_over: Spans = ()
    """What a rewind has asked for. The next start drops those that lie behind its checkpoint."""
    rewinds: Sequence[int] = ()
    """The step to which each rewind went back."""
    rewinding: str | None = None
    """Where the last rewind sets things aside, for as long as it has not finished."""
    rewound_at: float | None = None
    """The time of the last rewind. Earlier summaries of later steps are out of date."""
    checksums: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """By number, of the batches to pass over that the anomaly log has named. Others are trusted."""
    steps_per_window: int | None = None
    """How many of Pax's steps have made an optimizer step."""
    stopped: str | None = None
    """Why the run has stopped itself, until it is rewound or started again."""

    @classmethod
    def read(cls, log_dir: epath.PathLike) -> "History":
        """A folder without the file has an empty history."""
        file = files.path(log_dir) / FILE
        with files.parsing(file, "restore it, because the run's place in its input depends on it"):
            return cls(**files.read_json(file)) if file.exists() else cls()

    def write(self, log_dir: epath.PathLike) -> None:
        """Replaces the folder's history."""
        files.replace(files.path(log_dir) / FILE, json.dumps(dataclasses.asdict(self)) + "\n")

    def number(self, used: int) -> int:
        """The number of the last batch that was drawn, once the run has used this many."""
        number = self.batch_offset + used
        for first, last in self.passed_over:
            if first <= number:
                number += last - first + 1
        return number

    def passes_over(self, number: int) -> bool:
        """Whether the run leaves this batch out."""
        after = bisect.bisect(self.passed_over, number, key=lambda span: span[0])
        return after > 0 and number <= self.passed_over[after - 1][1]

    def without(self, number: int) -> "History":
        """The history of a run that trains on this batch after all."""
        spans = [
            [first, min(last, number - 1)] for first, last in self.passed_over if first < number
        ]
        return dataclasses.replace(self, passed_over=[*spans, *_after(self.passed_over, number)])

    def resumed(self, used: int, *, goes_on: bool = True) -> "History":
        """The history of a run that starts from a checkpoint that has used this many batches.

        Unless its input `goes_on` from there, only batches that have a checksum can be recognised.
        """
        number = self.number(used)
        spans = merged([*self.passed_over, *_after(self.to_pass_over, number)])
        resumed = dataclasses.replace(self, passed_over=spans, to_pass_over=[], stopped=None)
        if goes_on:
            return resumed
        behind = [span for span in self.passed_over if span[0] <= number]
        known = [[n, n] for n in map(int, self.checksums) if n > number and resumed.passes_over(n)]
        return dataclasses.replace(resumed, passed_over=merged([*behind, *known]))

    def migrated(self, used: int, new_used: int, *, new_keys: bool) -> "History":
        """The history of a copy whose checkpoint counts `new_used` batches in place of `used`."""
        number = self.number(used)
        ahead = _after(self.resumed(used).passed_over, number)
        generation = self.key_generation + 1 if new_keys else self.key_generation
        return History(generation, number - new_used, ahead, checksums=self.checksums)


def require_finished(log_dir: epath.PathLike) -> None:
    """Refuses a log folder in which a rewind or a migration has stopped halfway."""
    is_migrating = (files.path(log_dir) / MIGRATING).exists()
    if is_migrating or History.read(log_dir).rewinding:
        command = "migrate" if is_migrating else "rewind"
        raise ValueError(
            f"`paxclip {command}` has not finished in {log_dir}: run the same command again."
        )


def merged(spans: Iterable[Sequence[int]]) -> Spans:
    """Sorts spans, and joins those that touch."""
    joined: list[list[int]] = []
    for first, last in sorted(map(tuple, spans)):
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        else:
            joined.append([first, last])
    return joined


def _after(spans: Spans, number: int) -> Spans:
    return [[max(first, number + 1), last] for first, last in spans if last > number]
