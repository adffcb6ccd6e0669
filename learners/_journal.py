"""Turning the steps' reports into lines of the anomaly log, and saving offending batches."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from paxclip._run import anomalies, files
from paxclip._run.anomalies import Line
from paxclip.learners._reports import Report, Status, on_host
from paxclip.optimizers._pax import Cause, Tree, trees

BATCHES = "bad_batches"


class _Unread(NamedTuple):
    step: int
    number: int
    batch: Tree
    report: Report


class Journal:
    """Holds reports until `read` is called, so that the host need not wait for every step."""

    def __init__(self, log_dir: Any, step: int, *, skips: bool, num_to_save: int) -> None:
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
                first -= replaces
        self._window_from = max(first, 1) if position else None

    def add(self, step: int, number: int, batch: Tree, report: Report) -> None:
        """Takes the report of the step that was given the batch of this number."""
        self._unread.append(_Unread(step, number, batch if self._room > 0 else None, report))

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
        where: dict[str, Any] = {
            "step": unread.step,
            "optimizer_step": status.optimizer_step,
            "batch": unread.number,
        }
        self._window_from = self._window_from or unread.number
        if status.num_anomalies:
            self._window_has_anomaly = True
            self._save(unread)
            for found in _of_sub_batches(unread.report):
                yield Line(**where, **found, skipped=self._skips)
        if not status.ended:
            return
        norm, loss, _ = on_host(unread.report.window)
        if status.window_cause or not (status.stepped or self._window_has_anomaly):
            yield Line(
                **where,
                window_from=self._window_from,
                cause=Cause(status.window_cause).name.lower() if status.window_cause else "empty",
                norm=anomalies.number(norm) if status.window_cause == Cause.SPIKE else None,
                loss=anomalies.number(loss) if status.window_cause else None,
                skipped=not status.stepped,
            )
        self.window_loss = float(loss) if status.stepped else self.window_loss
        self._window_from, self._window_has_anomaly = None, False

    def _save(self, unread: _Unread) -> None:
        file = self._log_dir / BATCHES / f"{unread.number}{self._suffix}"
        if self._room > 0 and not file.exists():
            file.parent.mkdir(exist_ok=True)
            with file.open("wb") as opened:
                np.savez(opened, **trees.by_name(unread.batch))
            self._room -= 1


def _of_sub_batches(report: Report) -> Iterator[dict[str, Any]]:
    judged = on_host(report.judged)
    for index in np.flatnonzero(judged.causes):
        cause, norms = Cause(judged.causes[index]), judged.part_norms[index]
        bad = [report.parts[part] for part in np.flatnonzero(~np.isfinite(norms))]
        variables = {variable for variable, _ in bad}
        # As in `name_culprit`: where a NaN has spread, no variable is more to blame than another.
        variable, layer = bad[0] if bad else report.parts[int(np.argmax(norms))]
        is_blamed = len(variables) <= 1 and cause != Cause.WEIGHT
        yield {
            "sub_batch": int(index) if len(judged.causes) > 1 else None,
            "cause": cause.name.lower(),
            "norm": anomalies.number(judged.norms[index]),
            "loss": anomalies.number(judged.losses[index]),
            "culprit": variable if is_blamed else None,
            "layer": layer if is_blamed and len(bad) <= 1 else None,
            "num_nonfinite": len(variables),
        }
