"""Turning the steps' reports into lines of the anomaly log, and saving offending batches."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from paxclip._run import anomalies, files
from paxclip._run.anomalies import Line
from paxclip.learners._learner.reports import Report, Status, on_host
from paxclip.learners._program.feed import Drawn
from paxclip.optimizers import Cause
from paxclip.optimizers._base import trees

BATCHES = "bad_batches"


class _Unread(NamedTuple):
    step: int
    drawn: Sequence[Drawn]
    report: Report


class Journal:
    """Holds reports until `read` is called, so that the host need not wait for every step."""

    def __init__(
        self, log_dir: epath.PathLike, step: int, *, skips: bool, num_to_save: int
    ) -> None:
        self._log_dir, self._skips = files.path(log_dir), skips
        self._unread: collections.deque[_Unread] = collections.deque()
        self._window_from: int | None = None
        self._window_has_anomaly = False
        self.window_loss: float | None = None
        """That of the last window that made a step."""
        self._suffix = f".host_{jax.process_index()}.npz"
        saved = list((self._log_dir / BATCHES).glob(f"*{self._suffix}")) if num_to_save else []
        self._room = num_to_save - len(saved)
        self._earlier = anomalies.cut_back(log_dir, step) if jax.process_index() == 0 else []

    def reopen_window(self, number: int, position: int, *, replaces: bool) -> None:
        """Takes up a restored window in which the batches up to `number` fill `position` places."""
        first = number - position + 1
        for line in reversed(self._earlier):
            if line.batch >= first:
                self._window_has_anomaly = True
                first -= 1 if replaces else 0
        self._window_from = max(first, 1) if position else None

    def add(self, step: int, drawn: Sequence[Drawn], report: Report) -> None:
        """Takes the report of a step that was given one batch, or one for each sub-batch."""
        kept = drawn if self._room > 0 else [one._replace(batch=None) for one in drawn]
        self._unread.append(_Unread(step, kept, report))

    def read(self) -> list[Status]:
        """Waits for the steps that have not been read, and logs their anomalies."""
        statuses, lines = [], list[Line]()
        while self._unread:
            unread = self._unread.popleft()
            statuses.append(unread.report.read_status())
            lines += self._lines(unread, statuses[-1])
        if lines and jax.process_index() == 0:
            anomalies.append(self._log_dir, lines)
        return statuses

    def _lines(self, unread: _Unread, status: Status) -> Iterator[Line]:
        line = functools.partial(Line, step=unread.step, optimizer_step=status.optimizer_step)
        self._window_from = self._window_from or unread.drawn[0].number
        is_split = len(unread.drawn) < unread.report.judged.causes.shape[-1]
        for index, details in _of_sub_batches(unread.report) if status.num_anomalies else ():
            self._window_has_anomaly, drawn = True, unread.drawn[0 if is_split else index]
            self._save(drawn)
            sub_batch = index if is_split else None
            yield line(batch=drawn.number, sub_batch=sub_batch, skipped=self._skips, **details)
        if not status.ended:
            return
        norm, loss = on_host(unread.report.window)
        if status.window_cause or not (status.stepped or self._window_has_anomaly):
            yield line(
                batch=unread.drawn[-1].number,
                window_from=self._window_from,
                cause=Cause(status.window_cause).name.lower() if status.window_cause else "empty",
                norm=anomalies.number(norm) if status.window_cause == Cause.SPIKE else None,
                loss=anomalies.number(loss) if status.window_cause else None,
                skipped=not status.stepped,
            )
        self.window_loss = float(loss) if status.stepped else self.window_loss
        self._window_from, self._window_has_anomaly = None, False

    def _save(self, drawn: Drawn) -> None:
        file = self._log_dir / BATCHES / f"{drawn.number}{self._suffix}"
        if self._room > 0 and not file.exists():
            files.write_arrays(file, **trees.by_name(drawn.batch))
            self._room -= 1


def _of_sub_batches(report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    judged = on_host(report.judged)
    for index in np.flatnonzero(judged.causes):
        cause, norms = Cause(judged.causes[index]), judged.part_norms[index]
        bad = [report.parts[part] for part in np.flatnonzero(~np.isfinite(norms))]
        variables = {variable for variable, _ in bad}
        # As in `name_culprit`: where a NaN has spread, no variable is more to blame than another.
        variable, layer = bad[0] if bad else report.parts[int(np.argmax(norms))]
        is_large = cause in (Cause.THRESHOLD, Cause.SPIKE)
        is_blamed = is_large or (len(variables) == 1 and cause != Cause.WEIGHT)
        yield (
            int(index),
            {
                "cause": cause.name.lower(),
                "norm": anomalies.number(judged.norms[index]),
                "loss": anomalies.number(judged.losses[index]),
                "culprit": variable if is_blamed else None,
                "layer": layer if is_blamed and len(bad) <= 1 else None,
                "num_nonfinite": len(variables),
            },
        )
