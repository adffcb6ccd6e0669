"""The Learner's summaries, under Pax's keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer, py_utils

from paxclip.learners._step import Admitted, Applied
from paxclip.optimizers import _norms, _state, _trees
from paxclip.optimizers._clipping import Clipper
from paxclip.optimizers._groups import GroupClipper
from paxclip.optimizers._pipeline import Pipeline
from paxclip.optimizers._state import Record
from paxclip.optimizers._trees import Tree

_CLIP_KEYS = {
    "norm": "raw_grad_norm",
    "clipped_norm": "clipped_grad_norm",
    "scale": "grad_scale",
    "max_norm": "clip_threshold",
    "clip_rate": "clip_rate",
}
OPTIMIZER_SUFFIX = "-optimizer"
"""On the clip groups of separate scaling, so that an optimizer may be named "norm" or "scale"."""
_COUNTS = ("optimizer_steps", "skipped_sub_batches", "skipped_windows", "anomalies/")


def _scalar(key: str, value: Any, always: bool = False) -> None:
    value, kind = jnp.asarray(value, jnp.float32), base_layer.SummaryType.AGGREGATE_SCALAR
    base_layer.add_global_summary(key, value, kind, verbosity=0 if always else 2)


def learning(
    values: Mapping[str, Any], optimizer_name: str | None = None, *, always: bool = False
) -> None:
    """Writes summaries as `learning/<optimizer name>/<key>`.

    `always` writes them at any `summary_verbosity`. That is for what shows a skip.
    """
    prefix = f"learning/{optimizer_name}/" if optimizer_name else "learning/"
    for key, value in values.items():
        _scalar(prefix + key, value, always)


def entry(key: str, value: Any) -> dict[str, jax.Array]:
    """One summary, in the form in which the forward pass returns them."""
    suffix = base_layer.get_summary_type_suffix(base_layer.SummaryType.AGGREGATE_SCALAR)
    return {key + suffix: jnp.asarray(value, jnp.float32)}


def pax_names(tree: Tree) -> list[str]:
    """Pax's names for the leaves."""
    return list(jax.tree.leaves(py_utils.extract_prefixed_keys_from_nested_map(tree)))


def _variable_names(tree: Tree) -> list[str]:
    pairs = zip(pax_names(tree), jax.tree.leaves(tree), strict=True)
    return [name for name, leaf in pairs if _trees.is_gradient(leaf)]


def sub_batch(
    learner: Any,
    norm: jax.Array,
    valid: jax.Array,
    optimizer_name: str | None,
    always: bool = False,
) -> None:
    """Writes a sub-batch's norm and verdict."""
    if learner.grad_norm_summary:
        learning({"sub_batch_grad_norm": norm}, optimizer_name)
    if learner.check_valid_step:
        learning({"is_valid_step": valid}, optimizer_name, always=always)


def gradients(learner: Any, tree: Tree, norms: jax.Array, owners: Sequence[str | None]) -> None:
    """Writes each variable's gradient norm, under its optimizer's name where it has one."""
    for index, name in enumerate(
        _variable_names(tree) if learner.grad_norm_individual_vars else ()
    ):
        owner = f"{owners[index]}//" if owners[index] else ""  # Pax's keys have two slashes here.
        _scalar(f"per_var_grad_norm/{owner}{name}", norms[index])


def weights(learner: Any, variables: Tree, applied: Applied | None) -> None:
    """Writes the weights' norms."""
    if not (learner.var_norm_summary or learner.var_norm_individual_vars):
        return
    leaves = _trees.gradients(variables)
    if applied and not learner.var_norm_individual_vars:
        known = set(map(id, jax.tree.leaves(_trees.restrict(variables, applied.weights))))
        leaves = [applied.weight_norm, *(leaf for leaf in leaves if id(leaf) not in known)]
    norms = _norms.measure(leaves)
    if learner.var_norm_summary:
        learning({"var_norm": norms.total})
    for index, name in enumerate(
        _variable_names(variables) if learner.var_norm_individual_vars else ()
    ):
        _scalar(f"per_var_norm/{name}", norms.parts[index])


def step(
    learner: Any,
    pipeline: Pipeline,
    admitted: Admitted,
    entry: Record,
    *,
    stateful: bool,
    extended: bool,
) -> None:
    """Writes what `update_states` did with this sub-batch, and with the last finished window."""
    window, mean = pipeline.window, admitted.pending.mean
    if not stateful:  # With no last window to recall, describe this one even if it was skipped.
        with _norms.reusing(_trees.gradients(mean), admitted.pending.norms):
            _, entry = pipeline.clip_and_measure(
                mean, entry | {"clip": pipeline.clip.init(mean)}, None
            )
    _clip(pipeline.clip, entry, norms=learner.grad_norm_summary, rate=stateful)
    if learner.grad_norm_summary:
        learning({"applied_grad_norm": entry["last"]["applied_norm"]})
    owners = [(window.sections or {}).get(name) for name in _trees.names(mean)]
    gradients(learner, mean, entry["last"]["variable_norms"], owners)

    record = entry["ledger"].stages[window.name]
    sub_batch(learner, record["sub_batch_norm"], record["is_valid"], None, always=extended)
    for name, norm in admitted.section_norms.items():
        sub_batch(learner, norm, record["is_valid"] | (norm < (window.max_norm or jnp.inf)), name)
    if window.max_norm:
        learning({"skip_threshold": window.max_norm})
    if stateful:
        _ledger(entry, window.name)


def clip_record(record: Record, *, per_tensor: bool, norms: bool, rate: bool) -> dict[str, Any]:
    """One limit's metrics under Pax's keys. Pax reports a scale of 1 for per-tensor clipping."""
    wanted = ["scale", "max_norm"] + ["norm", "clipped_norm"] * norms + ["clip_rate"] * rate
    record = record | ({"scale": 1.0} if per_tensor else {})
    return {_CLIP_KEYS[key]: record[key] for key in wanted if key in record}


def _clip(tx: Any, entry: Record, *, norms: bool, rate: bool) -> None:
    """Writes what the clip did to the last finished window."""
    last, clipper = entry["last"], Clipper.behind(tx)
    if norms:
        learning({"raw_grad_norm": last["raw_norm"], "clipped_grad_norm": last["clipped_norm"]})
    if clipper is None:
        scale = jnp.where(last["raw_norm"] > 0, last["clipped_norm"] / last["raw_norm"], 1)
        learning(({"grad_scale": scale} if norms else {}) | _state.metrics(entry["clip"]))
        return
    record, limits = entry["clip"].stages[clipper.name], clipper.limits()
    per_tensor = all(limit.per_tensor for limit in limits.values())
    learning(clip_record(record, per_tensor=per_tensor, norms=False, rate=rate))
    if isinstance(clipper, GroupClipper):
        for name, limit in limits.items():
            own = clip_record(record[name], per_tensor=limit.per_tensor, norms=norms, rate=rate)
            learning(own, name.removesuffix(OPTIMIZER_SUFFIX))
    every = _state.metrics(entry["clip"]).items()
    learning({k: v for k, v in every if k.startswith(f"{clipper.name}/variables/")})


def _ledger(entry: Record, window_name: str) -> None:
    """Writes the running counts, and each guard's metrics."""
    for key, value in _state.metrics(entry["ledger"]).items():
        stage, metric = key.split("/", 1)
        if stage != window_name:
            learning({key: value})
        elif metric.startswith(_COUNTS):
            learning({metric: value}, always=True)
