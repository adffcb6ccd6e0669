"""Turning the steps' reports into lines of the anomaly log, and saving offending batches."""

import functools
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from etils import epath
from numpy.typing import NDArray

from paxclip._run import anomalies, files
from paxclip._run.anomalies import Line
from paxclip.learners._learner.reports import Report, Status, on_host
from paxclip.learners._program.feed import Drawn, checksums
from paxclip.optimizers import Cause
from paxclip.optimizers._base import trees

BATCHES = "bad_batches"
_BUCKET_SECONDS, _BUCKET_SHARE = 30, 0.01
"""A bucket rewrites the whole log. It does so at most this often, and in this share of the time."""


class Journal:
    """Holds reports until `read` is called, so that the host need not wait for every step."""

    def __init__(
        self, log_dir: epath.PathLike, step: int, *, skips: bool, num_to_save: int, old_alarms: int
    ) -> None:
        self._log_dir, self._skips, self._old_alarms = files.path(log_dir), skips, old_alarms
        self._unread: list[tuple[int, Sequence[Drawn], Report]] = []
        self._unwritten: list[Line] = []
        self._next_write = 0.0
        self._window: dict[int, Drawn | None] = {}
        """By number. The first is `None` if an earlier job has drawn it."""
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
        self._window = {max(first, 1): None} if position else {}

    def add(self, step: int, drawn: Sequence[Drawn], report: Report) -> None:
        """Takes the report of a step that was given one batch, or one for each sub-batch."""
        kept = drawn if self._room > 0 else [one._replace(batch=None) for one in drawn]
        self._unread.append((step, kept, report))

    def read(self) -> list[Status]:
        """Waits for the steps that have not been read, and logs their anomalies."""
        statuses = []
        while self._unread:
            step, drawn, report = self._unread.pop(0)
            statuses.append(report.read_status())
            self._unwritten += self._lines(step, drawn, report, statuses[-1])
        if time.monotonic() >= self._next_write:
            self.write()
        return statuses

    def write(self) -> None:
        """Puts all that has been read into the file."""
        lines, self._unwritten, started = self._unwritten, [], time.monotonic()
        if lines and jax.process_index() == 0:
            anomalies.append(self._log_dir, lines)
            if not files.is_local(self._log_dir):
                pause = max(_BUCKET_SECONDS, (time.monotonic() - started) / _BUCKET_SHARE)
                self._next_write = started + pause

    def _lines(
        self, step: int, drawn: Sequence[Drawn], report: Report, status: Status
    ) -> Iterator[Line]:
        line = functools.partial(Line, step=step, optimizer_step=status.optimizer_step)
        self._window |= {one.number: one for one in drawn}
        if status.num_anomalies:
            self._window_has_anomaly, judged = True, on_host(report.judged)
            is_split = len(drawn) < len(judged.causes)
            is_harmless = self._skips and status.stepped and status.alarms == self._old_alarms
            for index in np.flatnonzero(judged.causes).tolist():
                batch, cause = drawn[0 if is_split else index], Cause(judged.causes[index])
                self._save(batch)
                culprit, layer, num_nonfinite = _blame(report, cause, judged.part_norms[index])
                yield line(
                    batch=batch.number,
                    sub_batch=index if is_split else None,
                    cause=cause.name.lower(),
                    norm=anomalies.number(judged.norms[index]),
                    loss=anomalies.number(judged.losses[index]),
                    culprit=culprit,
                    layer=layer,
                    num_nonfinite=num_nonfinite,
                    skipped=self._skips,
                    rest_trained=bool(is_harmless) if is_split else None,
                    checksums=checksums([batch]),
                )
        if not status.ended:
            return
        norm, loss = on_host(report.window)
        if status.window_cause or not (status.stepped or self._window_has_anomaly):
            yield line(
                batch=drawn[-1].number,
                window_from=min(self._window),
                cause=Cause(status.window_cause).name.lower() if status.window_cause else "empty",
                norm=anomalies.number(norm) if status.window_cause == Cause.SPIKE else None,
                loss=anomalies.number(loss) if status.window_cause else None,
                skipped=not status.stepped,
                checksums=checksums([*filter(None, self._window.values())]),
            )
        self.window_loss = float(loss) if status.stepped else self.window_loss
        self._window, self._window_has_anomaly = {}, False

    def _save(self, drawn: Drawn) -> None:
        file = self._log_dir / BATCHES / f"{drawn.number}{self._suffix}"
        if self._room > 0 and not file.exists():
            files.write_arrays(file, **trees.by_name(drawn.batch))
            self._room -= 1


def _blame(
    report: Report, cause: Cause, norms: NDArray[np.float32]
) -> tuple[str | None, int | None, int]:
    """The variable and the layer to blame, if any, and how many variables are not finite."""
    bad = [report.parts[part] for part in np.flatnonzero(~np.isfinite(norms))]
    num_bad = len({variable for variable, _ in bad})
    # As in `name_culprit`: where a NaN has spread, no variable is more to blame than another.
    if cause in (Cause.THRESHOLD, Cause.SPIKE) or (num_bad == 1 and cause != Cause.WEIGHT):
        variable, layer = bad[0] if bad else report.parts[int(np.argmax(norms))]
        return variable, layer if len(bad) <= 1 else None, num_bad
    return None, None, num_bad
