"""Merging the outputs of a whole window's sub-batches, on the host."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from paxml import metric_utils
from praxis import base_layer, py_utils

from paxclip.learners._reports import Outputs, on_host

_COUNT = re.compile(r"(^|/)num_")
_SUFFIX = base_layer.get_summary_type_suffix(base_layer.SummaryType.AGGREGATE_SCALAR)
_WEIGHT, _NORM, _VALID = (
    f"learning/{key}{_SUFFIX}" for key in ("loss_weight", "sub_batch_grad_norm", "is_valid_step")
)


def merged(kept: Sequence[Outputs], last: Outputs, *, all_valid: bool, in_full: bool) -> Outputs:
    """Returns the outputs of the window that `last` has ended.

    The summaries of the learner describe the window already. Those of the model are merged only if
    `in_full`, because most steps' summaries are never read.
    """
    assert last.report is not None
    _, loss, weight = on_host(last.report.window)
    kept = kept or [last]  # A migrated window may have been filled before this run began.
    pairs = on_host([each.weighted_scalars for each in kept])
    scalars = {key: _scalar(key, *zip(*(p[key] for p in pairs), strict=True)) for key in pairs[0]}
    summaries = last.summary_tensors.copy()
    if in_full:
        keys = [key for key in (*last.report.forward_keys, _NORM, _WEIGHT) if key in summaries]
        own = {key: [each.summary_tensors[key] for each in kept] for key in keys}
        weights = on_host(own[_WEIGHT])
        summaries.update({key: _summary(key, values, weights) for key, values in own.items()})
        summaries[_WEIGHT] = weight
        if _VALID in summaries:
            summaries[_VALID] = np.float32(all_valid)
    metrics = [py_utils.maybe_unreplicate_for_fully_replicated(each.clu_metrics) for each in kept]
    merged: Outputs = kept[-1].replace(
        loss=jnp.asarray(loss),
        weighted_scalars=type(last.weighted_scalars)(scalars),
        summary_tensors=summaries,
        clu_metrics=last.clu_metrics and functools.reduce(metric_utils.merge_clu_metrics, metrics),
    )
    return merged


def with_scalar(outputs: Outputs, key: str, value: float) -> Outputs:
    """Adds the summary `learning/<key>`."""
    outputs.summary_tensors[f"learning/{key}{_SUFFIX}"] = np.float64(value)
    return outputs


def _scalar(key: str, values: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Any]:
    value, weight = np.array(values, np.float64), np.array(weights, np.float64)
    if _COUNT.search(key) and (weight == weight[0]).all():  # Praxis gives a count a fixed weight.
        return value.sum(0), weight[0]
    value, weight = (np.moveaxis(each, 0, -1) for each in (value, weight))
    total = weight.sum(-1)
    return (np.where(weight != 0, value, 0) * weight).sum(-1) / np.where(total, total, 1), total


def _summary(key: str, values: Sequence[Any], weights: Sequence[Any]) -> Any:
    kind = base_layer.get_summary_base_type(base_layer.get_summary_type_from_key(key))
    if kind != base_layer.SummaryType.SCALAR:
        return values[-1]
    stacked = np.array(on_host(values), np.float64)
    if key == _NORM:
        return stacked.max(0)
    if _COUNT.search(key):
        return stacked.sum(0)
    return np.average(stacked, 0, weights if np.any(weights) else None)
