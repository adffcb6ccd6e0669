"""The report's picture. Each run has a colour, and each kind of line a style."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from paxclip._cli.events import Run, Series

_TITLES = _LOSS, _NORM, _CLIPPED, _ANOMALIES, _GROUPS, _NOISE = (
    "Loss",
    "Gradient norm",
    "Share of steps clipped so far",
    "Anomalies so far, by cause",
    "Norm by clip group or optimizer",
    "Noise scale (critical batch, in loss weight)",
)
_LOGARITHMIC = (_NORM, _GROUPS, _NOISE)
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_Style = dict[str, Any]
"""Keywords for matplotlib's lines."""


def _scalars(run: Run) -> Iterator[tuple[str, str, Series | None, _Style]]:
    """The panel, the label, the points and the style of each line."""
    yield _LOSS, "training", run.loss(), {"lw": 1}
    for (name, series), marker in zip(run.held_out.items(), itertools.cycle("osD^")):
        yield _LOSS, name, series, {"ls": "", "marker": marker, "mec": "black"}
    sub_batch = run.get("sub_batch_grad_norm")
    yield _NORM, "sub-batch", sub_batch, {"ls": "", "marker": ".", "ms": 4, "alpha": 0.4}
    label, dashes = ("full batch", "-") if sub_batch else ("each step, stock Pax", "-.")
    yield _NORM, label, run.get("raw_grad_norm"), {"ls": dashes, "lw": 1.2}
    yield _NORM, "clip threshold", run.get("clip_threshold"), {"ls": "--", "lw": 1}
    yield _NORM, "skip threshold", run.get("skip_threshold"), {"ls": ":", "lw": 1}
    yield _CLIPPED, "", run.clip_rate(), {}
    causes, valid = run.anomalies(), run.get("is_valid_step")
    if not causes and valid and not valid.values.all():  # Stock Pax logs no cause.
        invalid = np.cumsum(valid.values < 1, dtype=float)
        causes = {"invalid, of logged steps": Series(valid.steps, invalid)}
    for name, series in causes.items():
        yield _ANOMALIES, name, series, {"drawstyle": "steps-post"}
    for name, series in run.by_prefix("raw_grad_norm").items():
        yield _GROUPS, name, series, {"lw": 1}
    for series in run.by_prefix("critical_batch").values():
        yield _NOISE, "", series, {}


def _mark(axes: Axes, run: Run, color: str) -> None:
    """Marks the skips and the rewinds along the top."""
    skips = np.unique([line.optimizer_step for line in run.skips or ()])
    if not run.skips and (counts := run.get("skipped_sub_batches")):
        skips = run.in_optimizer_steps(counts.steps[np.diff(counts.values, prepend=0) > 0])
    rewinds = run.in_optimizer_steps(run.history.rewinds)
    for label, steps, marker in (("skip", skips, "|"), ("rewind", rewinds, "<")):
        if len(steps):
            top: _Style = {"transform": axes.get_xaxis_transform(), "color": color}
            axes.plot(steps, [0.97] * len(steps), marker, label=label, **top)


def _literal(text: str) -> str:
    """Keeps matplotlib from reading a name as a formula."""
    return text.replace("$", r"\$")


def draw(runs: Sequence[Run]) -> Figure:
    """The panels that have something to show, with all runs overlaid."""
    colors, lines = [f"C{index}" for index in range(len(runs))], collections.defaultdict(list)
    for run, color in zip(runs, colors, strict=True):
        for title, label, series, style in _scalars(run):
            if series is None:
                continue
            shown = np.isfinite(series.values) & ((series.values > 0) | (title not in _LOGARITHMIC))
            style = style | {"color": color} | ({"marker": "o"} if shown.sum() == 1 else {})
            if shown.any():
                points = run.in_optimizer_steps(series.steps[shown]), series.values[shown]
                lines[title].append((label, points, style))

    titles = [title for title in _TITLES if title in lines or title == _LOSS]
    half = len(titles) if len(titles) <= 3 else (len(titles) + 1) // 2
    rows = [list(np.repeat(row, 6 // len(row))) for row in (titles[:half], titles[half:]) if row]
    figure = Figure(figsize=(13, 3.5 * len(rows) + 0.3), layout="constrained")
    has_stock_run = any(run.get("optimizer_steps") is None for run in runs)
    x_label = "optimizer step (Pax's step for a stock run)" if has_stock_run else "optimizer step"
    panels = figure.subplot_mosaic(rows)
    for title, axes in panels.items():
        axes.sharex(panels[_LOSS])
        axes.set(title=title, xlabel=x_label)
        axes.grid(alpha=0.25)
        styles: dict[str, _Style] = {}
        for label, points, style in lines[title]:
            dashes = styles.setdefault(label, {"ls": _DASHES[len(styles) % len(_DASHES)]})
            axes.plot(*points, label=_literal(label), **dashes | style)
        if title in _LOGARITHMIC:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=12))
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    for run, color in zip(runs, colors, strict=True):
        _mark(panels[_LOSS], run, color)
    for axes in panels.values():
        if by_label := {
            label: x for x, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }:
            axes.legend(by_label.values(), by_label, fontsize=8)
    handles = [Line2D([], [], color=color, lw=4) for color in colors]
    names = [_literal(run.name) for run in runs]
    figure.legend(handles, names, loc="outside upper center", ncols=4, frameon=False)
    return figure
