"""`paxclip report`: what a run did, in a few lines and one picture."""

import argparse
import collections
import io

import numpy as np

from paxclip._cli import events
from paxclip._cli.report import picture
from paxclip._run import files, rejections

_PERCENTILES = (10, 50, 90, 99, 100)


def summary(run: events.Run) -> list[str]:
    """One run's figures, and what has happened to it."""
    lines = _figures(run) if "loss" in run.scalars else ["no summary of a step yet"]
    lines += _skips(run)
    if run.history.rewinds:
        lines.append(f"rewound to step {', '.join(map(str, run.history.rewinds))}")
    return lines + list(filter(None, [_alarm(run), run.history.stopped]))


def _figures(run: events.Run) -> list[str]:
    loss, last = run.loss(), run.scalars["loss"].steps[-1]
    steps = run.get("optimizer_steps")
    lines = [
        f"step {last}" + (f", {steps.values[-1]:.0f} optimizer steps" if steps else ""),
        f"loss {loss.values[0]:.3f} at first, {loss.values[-1]:.3f} at last",
        *(f"loss on {name} {series.values[-1]:.3f}" for name, series in run.held_out.items()),
    ]
    if sub_batch := run.get("sub_batch_grad_norm"):
        norms = {"full-batch norm": run.window_norms(), "sub-batch norm": sub_batch.values}
    else:  # Stock Pax logs the norm of each step's batch, even where that is a sub-batch.
        norms = {"norm of each step": run.window_norms()}
    for name in run.by_prefix("raw_grad_norm"):
        norms[f"norm of {name}"] = run.window_norms(f"{name}/raw_grad_norm")
    for label, values in norms.items():
        if (finite := values[np.isfinite(values)]).size:
            percentiles = zip(_PERCENTILES, np.percentile(finite, _PERCENTILES), strict=True)
            figures = ", ".join(f"p{percent} {value:.3g}" for percent, value in percentiles)
            lines.append(f"{label}: {figures} (of {finite.size} logged)")

    if rate := run.clip_rate():
        counted = "optimizer" if run.get("clip_rate") else "logged"
        lines.append(f"clipped in {rate.values[-1]:.1%} of {counted} steps")
    for series in run.by_prefix("critical_batch").values():
        if series.values[-1] > 0:
            lines.append(f"critical batch {series.values[-1]:,.0f} in units of the loss weight")
    return lines


def _skips(run: events.Run) -> list[str]:
    """The anomaly log goes on past the last summary, which is where a run dies."""
    if run.skips is not None:
        lines = [line for line in run.skips if line.cause != "empty"]
        count = sum(line.skipped and line.window_from is None for line in lines)
        causes = dict(collections.Counter(line.cause for line in lines))
    elif skipped := run.get("skipped_sub_batches"):
        count = int(skipped.values[-1])
        causes = {cause: int(series.values[-1]) for cause, series in run.anomalies().items()}
    elif valid := run.get("is_valid_step"):
        return [f"{np.sum(valid.values < 1)} of {valid.values.size} logged steps were invalid"]
    else:
        return []
    listed = ", ".join(f"{cause} {number}" for cause, number in causes.items())
    said = [f"skipped {count} sub-batches" + (listed and f" ({listed})")]
    if (windows := run.get("skipped_windows")) and windows.values[-1]:
        said.append(f"{windows.values[-1]:.0f} windows made no step, by step {windows.steps[-1]}")
    return said


def _alarm(run: events.Run) -> str | None:
    """Looks at the whole run, and at its last rejections, which may have begun only lately."""
    keys = ["anomalies/spike", "skipped_sub_batches", "sub_batches"]
    keys += ["optimizer_steps", "skipped_windows"]
    if len(logged := list(filter(None, map(run.get, keys)))) < len(keys):
        return None
    *counts, made, lost = (np.interp(logged[2].steps, *series) for series in logged)
    *earlier, last = map(rejections.Counts, *counts, made + lost)
    start = rejections.Counts(0, 0, 0, 0)
    recent = [then for then in earlier if then.rejected <= last.rejected - rejections.ENOUGH]
    return last.alarm_since(recent[-1] if recent else start) or last.alarm_since(start)


def run(arguments: argparse.Namespace) -> int:
    """Prints each run's summary, and draws them all."""
    runs = [events.read_run(folder) for folder in arguments.log_dirs]
    for one in runs:
        print(one.name, *summary(one), sep="\n  ")
    if not (runs := [one for one in runs if "loss" in one.scalars]):
        return 0
    output = files.path(arguments.output or files.path(arguments.log_dirs[0]) / "report.png")
    drawn = io.BytesIO()
    picture.draw(runs).savefig(drawn, format=output.suffix[1:] or "png", dpi=110)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(drawn.getvalue())
    print(f"Picture: {output}")
    return 0
