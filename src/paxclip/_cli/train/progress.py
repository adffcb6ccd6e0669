"""Following the launcher's log, to show a progress bar."""

import re
import sys
from collections.abc import Callable
from typing import NoReturn

import tqdm

_SUMMARY = re.compile(r"\d+ +(\d+) \S+\] summary tensor at step=(\d+) (\S+?)(?:_scalar)? (\S+)$")
_HOST = re.compile(r"\] JAX process: (\d+) / \d+$")
_TOTAL = re.compile(r"train\.num_train_steps : ([\d.e+]+)")
_START = re.compile(r"Model initial global_step=(\d+)")
_NOTE = re.compile(r"(?:\] |Warning: )paxclip: (.*)")
_ERROR = re.compile(r"[\w.]*(Error|Exception)\b.*|FATAL .*")
_SELF_EXPLAINING = re.compile(r"^[\w.]*\b(ValueError|DeadRunError): ")


class Progress:
    """What the log has said so far. `on_first_host` is called once it says that this is host 0."""

    def __init__(self, on_first_host: Callable[[], None]) -> None:
        self._on_first_host = on_first_host
        self.host: int | None = None
        self.bar: tqdm.tqdm[NoReturn] | None = None
        self.total: int | None = None
        self.start = self.step = 0
        self.values: dict[str, float] = {}
        self.error = ""
        self._notes: set[str] = set()
        self._losses: dict[str, float] = {}

    def close(self, *, finished: bool) -> None:
        """Ends the bar. Pax need not write a summary at its last step."""
        if self.bar is not None:
            if finished and self.total is not None:
                self.bar.update(max(self.total - self.step, 0))
            self.bar.close()

    def read(self, line: str) -> None:
        if summary := _SUMMARY.search(line):
            self._take(*summary.groups())
        elif host := _HOST.search(line):
            self.host = int(host[1])
            if self.host == 0:
                self._on_first_host()
        elif total := _TOTAL.search(line):
            self.total = int(float(total[1]))
        elif start := _START.search(line):
            self.start = self.step = int(start[1])
            pause = 0.2 if sys.stderr.isatty() else 15  # A log file gets a line now and then.
            self.bar = tqdm.tqdm(
                total=self.total, initial=self.step, unit="step", mininterval=pause, maxinterval=60
            )
        elif (note := _NOTE.search(line)) and note[1] not in self._notes:
            self._notes.add(note[1])
            tqdm.tqdm.write(note[1], file=sys.stderr)
        elif _ERROR.fullmatch(line):
            self.error = _SELF_EXPLAINING.sub("", line)

    def _take(self, thread: str, step: str, key: str, value: str) -> None:
        # Evaluation logs a "loss" too. Training's is the one that learning summaries follow.
        if key == "loss":
            self._losses[thread] = float(value)
        elif key.startswith("learning/") and self.bar is not None:
            self.values[key.removeprefix("learning/")] = float(value)
            if thread in self._losses:
                self.values["loss"] = self._losses.pop(thread)
            self.bar.set_postfix_str(self.status(), refresh=False)
            self.bar.update(int(step) - self.step)
            self.step = int(step)

    def status(self) -> str:
        labels = {"loss": "loss", "raw_grad_norm": "norm", "skipped_sub_batches": "skips"}
        shown = [(label, self.values[key]) for key, label in labels.items() if key in self.values]
        return ", ".join(f"{k} {v:.0f}" if k == "skips" else f"{k} {v:.3f}" for k, v in shown)
