"""Merging the summaries of several steps, under `summary_accumulate_interval_steps`.

Pax takes the plain mean of everything. That would let one skipped sub-batch's NaN into the loss,
and report a running count of optimizer steps as a fraction.
"""

import re
from collections.abc import Sequence

import numpy as np
from paxml import summary_utils
from praxis import base_layer

from paxclip.optimizers._base.trees import Tree

_SUFFIX = base_layer.get_summary_type_suffix(base_layer.SummaryType.AGGREGATE_SCALAR)
_OF_WINDOW = re.compile(
    r"lr|per_var_grad_norm/.*|learning/(.*/)?(lr|(raw|clipped|applied)_grad_norm|grad_scale)"
)
_OF_SUB_BATCH = re.compile(r"learning/(.*/)?(sub_batch_grad_norm|loss_weight|var_norm)")


def install(handler: summary_utils.SummaryHandler, *, by_weight: bool) -> None:
    """Makes Pax's handler leave skipped steps out of means, and take counts as they stand.

    `by_weight` weighs the steps' losses, which is right where each step is a sub-batch.
    """
    write, reported_steps = handler._write, 0.0

    def merge_and_write() -> None:
        nonlocal reported_steps
        if f"learning/loss_weight{_SUFFIX}" in handler._summary_tensors:
            reported_steps = _merge(handler, reported_steps, by_weight=by_weight)
        write()

    handler._write = merge_and_write


def _merge(handler: summary_utils.SummaryHandler, before: float, *, by_weight: bool) -> float:
    """Merges the steps that follow `before` optimizer steps, and returns the count after them."""
    summaries = handler._summary_tensors
    weights = np.array(summaries[f"learning/loss_weight{_SUFFIX}"], float)
    steps = np.array(summaries[f"learning/optimizer_steps{_SUFFIX}"], float)
    # With nothing kept there is no true mean, and the skipped steps' values show why.
    kept = [index for index, weight in enumerate(weights) if weight] or range(len(weights))
    windows = list(np.flatnonzero(np.diff(steps, prepend=before))) or [-1]

    def pick(values: Sequence[Tree], indices: Sequence[int] = kept) -> list[Tree]:
        return [values[index] for index in indices]

    by = weights[kept] if by_weight and weights.any() else None
    handler._losses = [np.average(np.array(pick(handler._losses), float), axis=0, weights=by)]
    for key, pairs in handler._weighted_scalars_list.items():
        handler._weighted_scalars_list[key] = pick(pairs)
    for key, values in summaries.items():
        name = key.removesuffix(_SUFFIX)
        if name == "learning/dropped_sub_batches":
            summaries[key] = [np.sum(values)]
        elif _OF_WINDOW.fullmatch(name):
            summaries[key] = pick(values, windows)
        elif not name.endswith("/is_valid_step"):
            is_running = name.startswith("learning/") and not _OF_SUB_BATCH.fullmatch(name)
            summaries[key] = values[-1:] if is_running else pick(values)
    return float(steps[-1])
