"""Merging the summaries of several steps, under `summary_accumulate_interval_steps`.

Pax takes the plain mean of everything. That would let one skipped sub-batch's NaN into the loss,
and report a running count of optimizer steps as a fraction.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from paxml import summary_utils
from praxis import base_layer

from paxclip.optimizers._base.trees import Tree

_SUFFIX = base_layer.get_summary_type_suffix(base_layer.SummaryType.AGGREGATE_SCALAR)
_OF_WINDOW = re.compile(
    r"lr|per_var_grad_norm/.*|learning/(.*/)?(lr|(raw|clipped|applied)_grad_norm|grad_scale)"
)
_OF_SUB_BATCH = re.compile(r"learning/(.*/)?(sub_batch_grad_norm|loss_weight|var_norm)")


class Handler(summary_utils.SummaryHandler):
    """Pax's handler, which leaves skipped steps out of means and takes counts as they stand."""

    _losses: list[Tree]

    def __init__(self, paxs: summary_utils.SummaryHandler, *, by_weight: bool) -> None:
        """Takes over from a handler that Pax has made, with its settings.

        `by_weight` weighs the steps' losses, which is right where each step is a sub-batch.
        """
        super().__init__(
            paxs._summary_writer,
            paxs._write_interval_steps,
            accumulate_interval_steps=paxs._accumulate_interval_steps,
            log_interval_steps=paxs._log_interval_steps,
            is_async=paxs._summary_pool is not None,
            name=paxs._name,
            metrics_prefix=paxs._metrics_prefix,
        )
        paxs.close()
        self._by_weight, self._reported_steps = by_weight, 0.0

    def _write(self) -> None:
        if weights := self._summary_tensors.get(f"learning/loss_weight{_SUFFIX}"):
            self._merge(np.array(weights, float))
        super()._write()

    def _merge(self, weights: NDArray[np.float64]) -> None:
        # With nothing kept there is no true mean, and the skipped steps' values show why.
        kept = [index for index, weight in enumerate(weights) if weight] or range(len(weights))
        steps = np.array(self._summary_tensors[f"learning/optimizer_steps{_SUFFIX}"], float)
        windows = list(np.flatnonzero(np.diff(steps, prepend=self._reported_steps))) or [-1]
        self._reported_steps = steps[-1]

        def pick(values: Sequence[Tree], indices: Sequence[int] = kept) -> list[Tree]:
            return [values[index] for index in indices]

        def merge(name: str, values: list[Tree]) -> list[Tree]:
            if name == "learning/dropped_sub_batches":
                return [np.sum(values)]
            if _OF_WINDOW.fullmatch(name):
                return pick(values, windows)
            if name.endswith("/is_valid_step"):
                return values
            is_running = name.startswith("learning/") and not _OF_SUB_BATCH.fullmatch(name)
            return values[-1:] if is_running else pick(values)

        by = weights[kept] if self._by_weight and weights.any() else None
        self._losses = [np.average(np.array(pick(self._losses), np.float64), axis=0, weights=by)]
        for key, pairs in self._weighted_scalars_list.items():
            self._weighted_scalars_list[key] = pick(pairs)
        for key, values in self._summary_tensors.items():
            self._summary_tensors[key] = merge(key.removesuffix(_SUFFIX), values)
