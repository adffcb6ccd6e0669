"""The Learner's summaries, under Pax's keys."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from paxml.learners import Learner
from praxis import base_layer, py_utils

from paxclip.learners._learner.reports import Added
from paxclip.learners._stock.handover import NewWeights
from paxclip.optimizers._base import stages, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Clipper
from paxclip.optimizers._clip.groups import GroupClipper
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._pax import layout
from paxclip.optimizers._pax.optimizer_step import OptimizerStep, Stepped

_CLIP_KEYS = {
    "norm": "raw_grad_norm",
    "clipped_norm": "clipped_grad_norm",
    "scale": "grad_scale",
    "max_norm": "clip_threshold",
    "clip_rate": "clip_rate",
}
OPTIMIZER_SUFFIX = "-optimizer"
"""Ends the name of an optimizer's clip group, so that an optimizer may be named like a metric."""
_COUNTS = ("optimizer_steps", "sub_batches", "skipped_sub_batches", "skipped_windows", "anomalies/")


def _scalar(key: str, value: ArrayLike, always: bool = False) -> None:
    value, kind = jnp.asarray(value, jnp.float32), base_layer.SummaryType.AGGREGATE_SCALAR
    if base_layer.JaxContext.has_context():
        base_layer.add_global_summary(key, value, kind, verbosity=0 if always else 2)


def learning(
    values: Mapping[str, ArrayLike], optimizer_name: str | None = None, *, always: bool = False
) -> None:
    """Writes summaries as `learning/<optimizer name>/<key>`.

    `always` writes them at any `summary_verbosity`. That is for what shows a skip.
    """
    prefix = f"learning/{optimizer_name}/" if optimizer_name else "learning/"
    for key, value in values.items():
        _scalar(prefix + key, value, always)


def key(name: str) -> str:
    """The key that `learning/<name>` has among a step's outputs."""
    kind = base_layer.SummaryType.AGGREGATE_SCALAR
    return f"learning/{name}{base_layer.get_summary_type_suffix(kind)}"


def pax_names(tree: Tree) -> list[str]:
    """Pax's names for the leaves."""
    return list(jax.tree.leaves(py_utils.extract_prefixed_keys_from_nested_map(tree)))


def _per_variable(tree: Tree, prefixes: Sequence[str], norms: jax.Array) -> None:
    pairs = zip(pax_names(tree), jax.tree.leaves(tree), strict=True)
    for index, name in enumerate(name for name, leaf in pairs if trees.is_gradient(leaf)):
        _scalar(prefixes[index] + name, norms[index])


def sub_batch(
    learner: Learner, norm: jax.Array, valid: jax.Array, owner: str | None, always: bool = False
) -> None:
    """Writes a sub-batch's norm and verdict, under its optimizer's name where it has one."""
    if learner.grad_norm_summary:
        learning({"sub_batch_grad_norm": norm}, owner)
    if learner.check_valid_step:
        learning({"is_valid_step": valid}, owner, always=always)


def gradients(learner: Learner, tree: Tree, norms: jax.Array, owners: Sequence[str | None]) -> None:
    """Writes each variable's gradient norm, under its optimizer's name where it has one."""
    if learner.grad_norm_individual_vars:  # Pax's keys have two slashes after an optimizer's name.
        prefixes = ["per_var_grad_norm/" + (f"{owner}//" if owner else "") for owner in owners]
        _per_variable(tree, prefixes, norms)


def weights(learner: Learner, variables: Tree, applied: NewWeights | None) -> None:
    """Writes the weights' norms."""
    if not (learner.var_norm_summary or learner.var_norm_individual_vars):
        return
    leaves = trees.gradients(variables)
    if applied and not learner.var_norm_individual_vars:
        known = set(map(id, jax.tree.leaves(trees.restrict(variables, applied.weights))))
        leaves = [applied.old_norm, *(leaf for leaf in leaves if id(leaf) not in known)]
    norms = measuring.measure(leaves)
    if learner.var_norm_summary:
        learning({"var_norm": norms.total})
    if learner.var_norm_individual_vars:
        _per_variable(variables, ["per_var_norm/"] * len(leaves), norms.parts)


def step(
    learner: Learner,
    optimizer_step: OptimizerStep,
    done: Stepped,
    added: Added,
    plot_rate: Callable[[jax.Array], None],
) -> None:
    """Writes what `update_states` did with this step's batch, and with the last window."""
    settings, entry, ledger = learner._settings, done.entry, done.entry.ledger
    _last_window(learner, Clipper.behind(optimizer_step.clipper), entry)
    trained, groups = optimizer_step.trained(done.updates), optimizer_step.accumulator.meter.groups
    owners = [(groups or {}).get(name) for name in trees.names(trained)]
    gradients(learner, trained, entry.last.variable_norms, owners)

    threshold = settings.rules.max_norm
    sub_batch(learner, ledger.sub_batch_norm, ledger.is_valid, None, always=not settings.is_plain)
    for name, norm in added.group_norms.items():
        sub_batch(learner, norm, ledger.is_valid | (norm < (threshold or jnp.inf)), name)
    if settings.mode.name == "in_step":
        dropped = jnp.count_nonzero(added.judged.causes) if settings.rules.skip else 0
        learning({"dropped_sub_batches": dropped}, always=True)
    if settings.mode.draws_batches and entry.tokens:
        learning({"tokens_seen": entry.tokens.millions * 1e6 + entry.tokens.rest}, always=True)
    if threshold:
        learning({"skip_threshold": threshold})
    for key, value in stages.metrics(entry.state).items() if settings.keeps_state else ():
        stage, metric = key.split("/", 1)
        if stage != layout.ACCUMULATOR:
            learning({key: value})
        elif metric.startswith(_COUNTS):
            learning({metric: value}, always=True)
    if not settings.is_plain:
        steps = layout.count_steps(done.base, ledger.optimizer_steps)
        plot_rate(jnp.maximum(steps - 1, 0))
        count = {} if settings.keeps_state else {"optimizer_steps": steps}
        learning({"loss_weight": added.weight} | count, always=True)


def clip_record(record: Record, *, per_tensor: bool, norms: bool, rate: bool) -> Record:
    """One limit's metrics under Pax's keys. Pax reports a scale of 1 for per-tensor clipping."""
    is_wanted = {"norm": norms, "clipped_norm": norms, "clip_rate": rate}
    record = record | ({"scale": 1.0} if per_tensor else {})
    return {_CLIP_KEYS[k]: record[k] for k in _CLIP_KEYS if k in record and is_wanted.get(k, True)}


def _last_window(learner: Learner, clipper: Clipper | None, entry: layout.Entry) -> None:
    """Writes what the clip and the optimizer did to the last finished window."""
    last, norms, rate = entry.last, learner.grad_norm_summary, learner._settings.keeps_state
    if norms:
        learning({"raw_grad_norm": last.raw_norm, "clipped_grad_norm": last.clipped_norm})
        learning({"applied_grad_norm": last.applied_norm})
    if clipper is None:
        scale = jnp.where(last.raw_norm > 0, last.clipped_norm / last.raw_norm, 1)
        learning(({"grad_scale": scale} if norms else {}) | stages.metrics(entry.clip))
        return
    record, limits = entry.clip.stages[clipper.name], clipper.groups
    per_tensor = all(limit.per_tensor for limit in limits.values())
    learning(clip_record(record, per_tensor=per_tensor, norms=False, rate=rate))
    if isinstance(clipper, GroupClipper):
        for name, limit in limits.items():
            group = clip_record(record[name], per_tensor=limit.per_tensor, norms=norms, rate=rate)
            learning(group, name.removesuffix(OPTIMIZER_SUFFIX))
    metrics = stages.metrics(entry.clip).items()
    learning({k: v for k, v in metrics if k.startswith(f"{clipper.name}/variables/")})
