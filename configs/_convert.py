"""Rewriting a task's config to use paxclip's classes."""

from typing import Any

import fiddle as fdl
from paxml import learners as pax_learners
from paxml import sgf, tasks_lib
from praxis import optimizers as praxis_optimizers
from praxis import pax_fiddle

from paxclip import learners, optimizers
from paxclip.configs import _step_fields
from paxclip.configs._learner_configs import (
    ignored_by_praxis,
    is_a,
    is_accumulator,
    is_stock_accumulator,
    steps_per_window,
    sub_batches_per_step,
    without_accumulator,
)
from paxclip.configs._task import FitsWarmStarts, Task
from paxclip.optimizers._pax import CLIP_FIELDS, ShardedStaticAccumulator, checks

MODES = ("across_steps", "in_step")
LEARNERS = {
    pax_learners.Learner: learners.Learner,
    pax_learners.MultiOptimizerLearner: learners.MultiOptimizerLearner,
}


def convert(
    task: Any,
    *,
    num_sub_batches: int | None = None,
    mode: str | None = None,
    clip_norm: float | None = None,
    steps: int | None = None,
    scale_steps: bool = True,
    stop_after: int | None = None,
) -> list[str]:
    """Converts `task` in place, and returns what changed. `adopt` explains the arguments."""
    learner = task.train.learner.clone()
    before, inside = steps_per_window(learner), sub_batches_per_step(learner)
    if mode is None:
        mode = MODES[is_a(learner.stochastic_gradient, learners.SubBatchGradient)]
    if mode not in MODES:
        raise ValueError(f"mode={mode!r} is not valid: use one of {MODES}.")
    length = before * inside if num_sub_batches is None else num_sub_batches
    checks.count("num_sub_batches", length)
    after = length if mode == "across_steps" else 1

    notes = _swap_learner(learner) + _set_accumulator(learner, after)
    notes += _set_gradient(learner, length if mode == "in_step" else None)
    if after != before:
        notes.append(f"An optimizer step now takes {after} of the input's batches, not {before}.")
    if clip_norm is not None:
        notes += _set_threshold(learner, clip_norm)
    if stop_after is not None:
        notes += _add_stop(learner, stop_after)
    if steps is not None:
        checks.count("steps", steps)
    pax_fiddle.build(learner.clone().set(name="learner"))  # Fails before the task is touched.

    task.train.learner = learner
    _swap_task(task)
    if after != before and scale_steps:
        notes += _step_fields.rescale(task, before, after)
    elif after != before:
        notes.append(
            f"Step counts are left as they are, though {after} now make an optimizer step."
        )
    if steps is not None:
        task.train.num_train_steps = steps * after
        notes.append(f"num_train_steps is now {steps * after}, for {steps} optimizer steps.")
        if task.train.summary_interval_steps > steps * after:
            task.train.summary_interval_steps = after
            notes.append(f"summary_interval_steps is now {after}, or no summary would be written.")
    return notes + _step_fields.keep_summaries_sampled(task.train)


def _swap_learner(learner: Any) -> list[str]:
    if is_a(learner, learners.Learner):
        return []
    cls = fdl.get_callable(learner)
    if cls not in LEARNERS:
        raise ValueError(
            f"The learner is {cls.__module__}.{cls.__qualname__}, whose own behaviour would be "
            "lost: derive it from paxclip.learners.Learner or MultiOptimizerLearner."
        )
    pax_fiddle.update_callable(learner, LEARNERS[cls])
    return [f"The learner is now paxclip.learners.{cls.__name__}."]


def _set_accumulator(learner: Any, length: int) -> list[str]:
    auxiliary = list(getattr(learner, "auxiliary_optimizers", ()))
    notes = []
    for optimizer in filter(is_accumulator, [learner.optimizer, *auxiliary]):
        cls = fdl.get_callable(optimizer)
        if (
            is_stock_accumulator(optimizer)
            and cls is not praxis_optimizers.ShardedStaticAccumulator
        ):
            raise ValueError(
                f"The accumulator is {cls.__module__}.{cls.__qualname__}, whose own behaviour "
                "would be lost: derive it from paxclip.optimizers.ShardedStaticAccumulator."
            )
        for field in ignored_by_praxis(optimizer):
            if field != "lr_schedule":
                notes.append(f"optimizer_tpl.{field}, which Praxis ignored, now takes effect.")
    for optimizer in filter(is_accumulator, auxiliary):
        if optimizer.num_sub_batches != steps_per_window(learner):
            raise ValueError(
                f"An auxiliary optimizer has num_sub_batches={optimizer.num_sub_batches} and the "
                f"main one {steps_per_window(learner)}, but all share one window: make them equal."
            )
    if auxiliary:
        notes += ["The auxiliary optimizers share the main one's window."] * (length > 1)
        learner.auxiliary_optimizers = list(map(without_accumulator, auxiliary))

    optimizer = learner.optimizer
    if length == 1:
        learner.optimizer = without_accumulator(optimizer)
        return notes + ["The accumulator is removed."] * is_accumulator(optimizer)
    if is_a(optimizer, ShardedStaticAccumulator) and optimizer.num_sub_batches == length:
        return notes
    if not is_accumulator(optimizer):
        optimizer = pax_fiddle.Config(ShardedStaticAccumulator, optimizer_tpl=optimizer)
    elif not is_a(optimizer, ShardedStaticAccumulator):
        pax_fiddle.update_callable(optimizer, ShardedStaticAccumulator)
    if not optimizer.ema_decay:  # Pax looks for it on the outer config alone.
        optimizer.ema_decay = optimizer.optimizer_tpl.ema_decay
    learner.optimizer = optimizer.set(num_sub_batches=length)
    return [*notes, f"paxclip's ShardedStaticAccumulator now sums {length} sub-batches."]


def _set_gradient(learner: Any, length: int | None) -> list[str]:
    gradient = learner.stochastic_gradient
    in_step = is_a(gradient, learners.SubBatchGradient)
    if length is None:
        if in_step and gradient.combine is not None:
            raise ValueError(
                "SubBatchGradient has a combine, which only works inside one step: use "
                "mode='in_step', or remove combine to train on the model's own loss."
            )
        if in_step:
            learner.stochastic_gradient = gradient.per_sub_batch
        return ["SubBatchGradient is removed."] * in_step
    if in_step and gradient.num_sub_batches == length:
        return []
    if not in_step:
        standard = gradient is None or fdl.get_callable(gradient) is sgf.StandardGradient
        own = None if standard else gradient
        gradient = pax_fiddle.Config(learners.SubBatchGradient, per_sub_batch=own)
    learner.stochastic_gradient = gradient.set(num_sub_batches=length)
    notes = [f"Each batch is now split into {length} sub-batches within the step."]
    if learner.on_anomaly == "replace":
        learner.on_anomaly = "drop"
        notes.append("on_anomaly is now 'drop', because one step has no spare sub-batch.")
    return notes


def _set_threshold(learner: Any, clip_norm: float) -> list[str]:
    checks.threshold("clip_norm", clip_norm, off="0")
    if learner.clipper is not None:
        raise ValueError(f"clip_norm={clip_norm} has no effect beside a clipper: change that one.")
    optimizer = learner.optimizer
    for each in [optimizer, optimizer.optimizer_tpl] if is_accumulator(optimizer) else [optimizer]:
        each.set(**dict.fromkeys(CLIP_FIELDS, 0.0))
    optimizer.clip_gradient_norm_to_value = clip_norm
    separate = getattr(learner, "apply_separate_scaling", False)
    whose = "The main optimizer's" if separate else "The whole batch's"
    return [f"{whose} norm is now {f'clipped to {clip_norm}' if clip_norm else 'not clipped'}."]


def _add_stop(learner: Any, limit: int) -> list[str]:
    if not (learner.check_valid_step and learner.enable_skip_step_on_gradient_anomalies):
        return ["The run is not stopped on anomalies, because the learner does not skip them."]
    guards = learner.guard if isinstance(learner.guard, list | tuple) else [learner.guard]
    guards = [guard for guard in guards if guard is not None]
    present = {fdl.get_callable(g) if isinstance(g, fdl.Buildable) else type(g) for g in guards}
    wanted = [
        pax_fiddle.Config(optimizers.stop_after, limit=limit),
        pax_fiddle.Config(optimizers.name_culprit),
    ]
    added = [g for g in wanted if not {fdl.get_callable(g), type(fdl.build(g))} & present]
    learner.guard = guards + added
    return [f"The guard {fdl.get_callable(guard).__name__} is added." for guard in added]


def _swap_task(task: Any) -> None:
    cls = fdl.get_callable(task)
    if cls is tasks_lib.SingleTask:
        pax_fiddle.update_callable(task, Task)
    elif task.train.init_from_checkpoint_rules and not is_a(task, FitsWarmStarts):
        pax_fiddle.update_callable(
            task, type(cls.__name__, (FitsWarmStarts, cls), {"__module__": cls.__module__})
        )
