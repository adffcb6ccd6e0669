"""The Learner's summaries, under Pax's keys."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from paxml.learners import Learner
from praxis import base_layer, py_utils

from paxclip.learners._learner.settings import Settings
from paxclip.learners._stock.handover import NewWeights
from paxclip.optimizers._base import stages, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Clipper
from paxclip.optimizers._clip.groups import GroupClipper
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._pax import layout
from paxclip.optimizers._pax.optimizer_step import OptimizerStep, Stepped
from paxclip.optimizers._window.ledger import Ledger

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


def _variable_names(tree: Tree) -> list[str]:
    pairs = zip(pax_names(tree), jax.tree.leaves(tree), strict=True)
    return [name for name, leaf in pairs if trees.is_gradient(leaf)]


def sub_batch(
    learner: Learner,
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


def gradients(learner: Learner, tree: Tree, norms: jax.Array, owners: Sequence[str | None]) -> None:
    """Writes each variable's gradient norm, under its optimizer's name where it has one."""
    if not learner.grad_norm_individual_vars:
        return
    for index, name in enumerate(_variable_names(tree)):
        owner = f"{owners[index]}//" if owners[index] else ""  # Pax's keys have two slashes here.
        _scalar(f"per_var_grad_norm/{owner}{name}", norms[index])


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
        for index, name in enumerate(_variable_names(variables)):
            _scalar(f"per_var_norm/{name}", norms.parts[index])


def step(
    learner: Learner,
    settings: Settings,
    optimizer_step: OptimizerStep,
    done: Stepped,
    *,
    before: Ledger,
    weight: jax.Array,
    group_norms: dict[str, jax.Array],
    plot_rate: Callable[[jax.Array], None],
) -> None:
    """Writes what `update_states` did with this step's batch, and with the last window."""
    entry, ledger, threshold = done.entry, done.entry.ledger, settings.rules.max_norm
    _clip(optimizer_step.clipper, entry, norms=learner.grad_norm_summary, rate=settings.keeps_state)
    if learner.grad_norm_summary:
        learning({"applied_grad_norm": entry.last.applied_norm})
    trained, groups = optimizer_step.trained(done.updates), optimizer_step.accumulator.meter.groups
    owners = [(groups or {}).get(name) for name in trees.names(trained)]
    gradients(learner, trained, entry.last.variable_norms, owners)

    sub_batch(learner, ledger.sub_batch_norm, ledger.is_valid, None, always=not settings.is_plain)
    for name, norm in group_norms.items():
        sub_batch(learner, norm, ledger.is_valid | (norm < (threshold or jnp.inf)), name)
    if settings.mode.name == "in_step":
        dropped = ledger.skipped_sub_batches - before.skipped_sub_batches
        learning({"dropped_sub_batches": dropped}, always=True)
    if settings.mode.draws_batches and entry.tokens:
        learning({"tokens_seen": entry.tokens.millions * 1e6 + entry.tokens.rest}, always=True)
    if threshold:
        learning({"skip_threshold": threshold})
    if settings.keeps_state:
        _counts_and_guards(entry)
    if not settings.is_plain:
        steps = layout.count_steps(done.base, ledger.optimizer_steps)
        plot_rate(jnp.maximum(steps - 1, 0))
        count = {} if settings.keeps_state else {"optimizer_steps": steps}
        learning({"loss_weight": weight} | count, always=True)


def clip_record(record: Record, *, per_tensor: bool, norms: bool, rate: bool) -> Record:
    """One limit's metrics under Pax's keys. Pax reports a scale of 1 for per-tensor clipping."""
    is_wanted = {"norm": norms, "clipped_norm": norms, "clip_rate": rate}
    record = record | ({"scale": 1.0} if per_tensor else {})
    return {_CLIP_KEYS[k]: record[k] for k in _CLIP_KEYS if k in record and is_wanted.get(k, True)}


def _clip(
    tx: optax.GradientTransformation, entry: layout.Entry, *, norms: bool, rate: bool
) -> None:
    """Writes what the clip did to the last finished window."""
    last, clipper = entry.last, Clipper.behind(tx)
    if norms:
        learning({"raw_grad_norm": last.raw_norm, "clipped_grad_norm": last.clipped_norm})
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


def _counts_and_guards(entry: layout.Entry) -> None:
    """Writes the running counts, and each guard's metrics."""
    for key, value in stages.metrics(entry.state).items():
        stage, metric = key.split("/", 1)
        if stage != layout.ACCUMULATOR:
            learning({key: value})
        elif metric.startswith(_COUNTS):
            learning({metric: value}, always=True)
