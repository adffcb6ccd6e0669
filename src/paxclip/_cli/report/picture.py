"""The report's picture. Each run has a colour, and each kind of line a style."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from paxclip._cli.events import Run, Series

_Numbers = Sequence[float] | NDArray[np.float64]
_Style = dict[str, Any]
"""Keywords for matplotlib's lines."""
_STYLES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))


class _Panel:
    """Gathers lines first, because a panel that has none is left out."""

    def __init__(self, title: str, *, log: bool = False) -> None:
        self._title, self._log = title, log
        self.lines: list[tuple[_Numbers, _Numbers, _Style]] = []
        self._marks: list[tuple[_Numbers, _Style]] = []
        self._legend: dict[str, _Style] = {}

    def line(
        self, run: Run, series: Series | None, color: str, label: str = "", **style: Any
    ) -> None:
        if series is None:
            return
        shown = np.isfinite(series.values) & ((series.values > 0) | (not self._log))
        if shown.any():
            style = self._legend.setdefault(label, style) if label else style
            style = style | {"color": color} | ({"marker": "o"} if shown.sum() == 1 else {})
            steps = run.in_optimizer_steps(series.steps[shown])
            self.lines.append((steps, series.values[shown], style))

    def family(self, run: Run, lines: dict[str, Series], color: str, **style: Any) -> None:
        for label, series in lines.items():
            dashes = _STYLES[len(self._legend) % len(_STYLES)]
            self.line(run, series, color, label, ls=dashes, **style)

    def mark(self, steps: _Numbers, color: str, label: str, marker: str) -> None:
        """Marks optimizer steps along the top."""
        if len(steps):
            style = self._legend.setdefault(label, {"ls": "", "marker": marker})
            self._marks.append((steps, style | {"color": color}))

    def draw(self, axes: Axes, x_label: str, color: str) -> None:
        axes.set(title=self._title, xlabel=x_label)
        axes.grid(alpha=0.25)
        for steps, values, style in self.lines:
            axes.plot(steps, values, **style)
        for steps, style in self._marks:
            axes.plot(steps, [0.97] * len(steps), transform=axes.get_xaxis_transform(), **style)
        if self._log:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=12))
            axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        if self._legend:
            handles = [Line2D([], [], color=color, **style) for style in self._legend.values()]
            axes.legend(handles, list(map(_literal, self._legend)), fontsize=8)


def _literal(text: str) -> str:
    """Keeps matplotlib from reading a name as a formula."""
    return text.replace("$", r"\$")


def _clip_rate(run: Run) -> Series | None:
    """The Learner's own count, or else the share of the logged steps."""
    if (rate := run.get("clip_rate")) or not (clipped := run.clipped()):
        return rate
    return Series(clipped.steps, np.cumsum(clipped.values) / np.arange(1, len(clipped.steps) + 1))


def _causes(run: Run) -> dict[str, Series]:
    """Stock Pax logs no cause, and only the verdict of the steps that it samples."""
    valid = run.get("is_valid_step")
    if run.anomalies() or valid is None or valid.values.all():
        return run.anomalies()
    return {
        "invalid, of logged steps": Series(valid.steps, np.cumsum(valid.values < 1, dtype=float))
    }


def _skips(run: Run) -> _Numbers:
    """The optimizer steps at which the run skipped, from its anomaly log or else its counts."""
    if run.skips or (counts := run.get("skipped_sub_batches")) is None:
        return sorted({line.optimizer_step for line in run.skips or ()})
    return run.in_optimizer_steps(counts.steps[np.diff(counts.values, prepend=0) > 0])


def _panels(runs: Sequence[Run], colors: Sequence[str]) -> list[_Panel]:
    panels = loss, norms, clipping, skips, groups, noise = (
        _Panel("Loss"),
        _Panel("Gradient norm", log=True),
        _Panel("Share of steps clipped so far"),
        _Panel("Anomalies so far, by cause"),
        _Panel("Norm by clip group or optimizer", log=True),
        _Panel("Noise scale (critical batch, in loss weight)", log=True),
    )
    for run, color in zip(runs, colors, strict=True):
        loss.line(run, run.loss(), color, "training", lw=1)
        for (name, series), marker in zip(run.held_out.items(), itertools.cycle("osD^")):
            loss.line(run, series, color, name, ls="", marker=marker, mec="black")
        loss.mark(_skips(run), color, "skip", "|")
        loss.mark(run.in_optimizer_steps(run.history.rewinds), color, "rewind", "<")
        sub_batch = run.get("sub_batch_grad_norm")
        norms.line(run, sub_batch, color, "sub-batch", ls="", marker=".", ms=4, alpha=0.4)
        label, style = ("full batch", "-") if sub_batch else ("each step, stock Pax", "-.")
        norms.line(run, run.get("raw_grad_norm"), color, label, ls=style, lw=1.2)
        norms.line(run, run.get("clip_threshold"), color, "clip threshold", ls="--", lw=1)
        norms.line(run, run.get("skip_threshold"), color, "skip threshold", ls=":", lw=1)
        clipping.line(run, _clip_rate(run), color)
        skips.family(run, _causes(run), color, drawstyle="steps-post")
        groups.family(run, run.by_prefix("raw_grad_norm"), color, lw=1)
        for series in run.by_prefix("critical_batch").values():
            noise.line(run, series, color)
    return [panel for panel in panels if panel.lines] or [loss]


def draw(runs: Sequence[Run]) -> Figure:
    """The panels that have something to show, with all runs overlaid."""
    colors = [f"C{index}" for index in range(len(runs))]
    panels = _panels(runs, colors)
    half = len(panels) if len(panels) <= 3 else (len(panels) + 1) // 2
    rows = list(filter(None, (panels[:half], panels[half:])))
    figure = Figure(figsize=(13, 3.5 * len(rows) + 0.3), layout="constrained")
    grid = figure.add_gridspec(len(rows), 6)
    has_stock_run = any(run.get("optimizer_steps") is None for run in runs)
    x_label = "optimizer step (Pax's step for a stock run)" if has_stock_run else "optimizer step"
    for index, row in enumerate(rows):
        width = 6 // len(row)
        for place, panel in enumerate(row):
            cell = grid[index, place * width : (place + 1) * width]
            axes = figure.add_subplot(cell, sharex=next(iter(figure.axes), None))
            panel.draw(axes, x_label, colors[0] if len(runs) == 1 else "dimgray")
    handles = [Line2D([], [], color=color, lw=4) for color in colors]
    names = [_literal(run.name) for run in runs]
    figure.legend(
        handles, names, loc="outside upper center", ncols=min(len(runs), 4), frameon=False
    )
    return figure
