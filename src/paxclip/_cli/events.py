"""Reading the scalars that the launcher wrote for TensorBoard."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    from etils import epath
    from tensorboard.backend.event_processing import event_file_loader
    from tensorboard.util import tensor_util

    from paxclip._run import anomalies, files
    from paxclip._run.history import History
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        'This needs TensorBoard and matplotlib: run pip install ".[report]" in the checkout.'
    ) from None


_FRAME_BYTES = 16
"""Each record of an event file also has its length and two checksums."""


class Series(NamedTuple):
    """One scalar over a run."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class Run(NamedTuple):
    """A run's training scalars by tag, and its evaluation losses by data set."""

    name: str
    scalars: dict[str, Series]
    held_out: dict[str, Series]
    skips: Sequence[anomalies.Line] | None = None
    """The anomaly log, if the run keeps one."""
    history: History = History()

    def in_optimizer_steps(self, steps: Sequence[int] | NDArray[np.int64]) -> NDArray[np.float64]:
        """Converts Pax's steps. A stock run does not log its optimizer's, so they stay."""
        counted = self.get("optimizer_steps")
        if counted is None:
            return np.asarray(steps)
        # Before the first summary and after the last, the run is taken to have kept its pace.
        pace, last = counted.values[-1] / max(counted.steps[-1], 1), counted.steps[-1]
        known = np.interp(steps, [0, *counted.steps], [0, *counted.values])
        return np.asarray(known + pace * np.maximum(np.subtract(steps, last), 0))

    def loss(self) -> Series:
        """The window's loss. Across steps, Pax's own is that of one sub-batch."""
        return self.get("window_loss") or self.scalars["loss"]

    def get(self, key: str) -> Series | None:
        """The summary `learning/<key>`."""
        return self.scalars.get(f"learning/{key}")

    def by_prefix(self, key: str) -> dict[str, Series]:
        """The summaries `learning/<name>/<key>` by name: of clip groups, optimizers or guards."""
        split = {tuple(tag.split("/")): series for tag, series in self.scalars.items()}
        return {t[1]: s for t, s in split.items() if t[0] == "learning" and t[2:] == (key,)}

    def anomalies(self) -> dict[str, Series]:
        """The running count of each cause that occurred."""
        prefix = "learning/anomalies/"
        occurred = {tag: series for tag, series in self.scalars.items() if series.values.any()}
        return {t.removeprefix(prefix): s for t, s in occurred.items() if t.startswith(prefix)}

    def clip_rate(self) -> Series | None:
        """The share of clipped steps so far: the Learner's own count, or else of logged steps."""
        if rate := self.get("clip_rate"):
            return rate
        raw, clipped = self.get("raw_grad_norm"), self.get("clipped_grad_norm")
        if raw and clipped:  # `grad_scale` would hide per-tensor clipping.
            steps, of_raw, at = np.intersect1d(raw.steps, clipped.steps, return_indices=True)
            is_clipped = clipped.values[at] < raw.values[of_raw] * (1 - 1e-6)
        elif scale := self.get("grad_scale") or self.get("main/grad_scale"):
            steps, is_clipped = scale.steps, scale.values < 1
        else:
            return None
        return Series(steps, np.cumsum(is_clipped) / np.arange(1, len(steps) + 1))

    def window_norms(self, key: str = "raw_grad_norm") -> NDArray[np.float64]:
        """The finite logged norms that the clip saw, with each window counted once."""
        norms, windows = self.get(key), self.get("optimizer_steps")
        if norms is None:
            return np.zeros(0)
        values = norms.values
        if windows is not None:
            _, shared, at = np.intersect1d(norms.steps, windows.steps, return_indices=True)
            is_new = np.diff(windows.values[at], prepend=0) != 0
            # A migrated run counts its old windows, and logs 0 until its first new one ends.
            fresh = np.trim_zeros(values[shared][is_new], "f")
            values = np.concatenate([np.delete(values, shared), fresh])
        return np.extract(np.isfinite(values), values)


def read_run(given: epath.PathLike) -> Run:
    """Reads a job's log folder, or the folder of its training events."""
    log_dir = files.path(given)
    if not log_dir.is_dir():
        raise ValueError(f"{str(given)!r} is no folder: name the launcher's --job_log_dir.")
    history = History.read(log_dir)
    candidates = (log_dir / "summaries" / "train", log_dir / "train", log_dir)
    scalars = next(filter(None, (_read_folder(folder, history) for folder in candidates)), {})
    if "loss" not in scalars and not (history.stopped or history.rewinds):
        raise ValueError(
            f"{str(given)!r} holds no training events: name the launcher's --job_log_dir, or "
            "wait for the first summary."
        )
    skips = anomalies.read(log_dir) if (log_dir / anomalies.FILE).exists() else None
    return Run(str(given), scalars, held_out_losses(log_dir), skips, history)


def held_out_losses(log_dir: epath.Path) -> dict[str, Series]:
    """The loss of each evaluation set."""
    folders, history = sorted((log_dir / "summaries").glob("eval_test_*")), History.read(log_dir)
    by_set = {x.name.removeprefix("eval_test_"): _read_folder(x, history) for x in folders}
    return {name: scalars["loss"] for name, scalars in by_set.items() if "loss" in scalars}


def _warn_if_cut(path: epath.Path) -> None:
    """TensorBoard's loader stops in silence at a record that is damaged or half written."""
    size, records = path.stat().length, event_file_loader.RawEventFileLoader(str(path)).Load()
    if (read := sum(len(record) + _FRAME_BYTES for record in records)) < size:
        print(
            f"paxclip: warning: {path} is damaged or cut short after {read:,} of its {size:,} "
            "bytes, so its later steps are left out.",
            file=sys.stderr,
        )


def _read_folder(folder: epath.Path, history: History) -> dict[str, Series]:
    """Each start of the launcher writes one file."""
    points: dict[str, dict[int, float]] = {}
    for path in sorted(folder.glob("*tfevents*")):
        _warn_if_cut(path)
        logged = [
            (value.tag.removesuffix("_scalar"), event.step, tensor_util.make_ndarray(value.tensor))
            for event in event_file_loader.EventFileLoader(str(path)).Load()
            if event.wall_time >= (history.rewound_at or 0) or event.step <= history.rewinds[-1]
            for value in event.summary.value
            if value.metadata.plugin_data.plugin_name == "scalars"
        ]
        # A resumed run replaces what the killed one did after its last checkpoint.
        resumed = min((step for tag, step, _ in logged if tag == "loss"), default=np.inf)
        points = {t: {s: v for s, v in old.items() if s < resumed} for t, old in points.items()}
        for tag, step, number in logged:
            points.setdefault(tag, {})[step] = float(number)
    return {
        tag: Series(np.array(sorted(by_step)), np.array([by_step[s] for s in sorted(by_step)]))
        for tag, by_step in points.items()
        if by_step
    }
