"""Rewriting a task's config to use paxclip's classes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import fiddle as fdl
from paxml import learners as pax_learners
from paxml import sgf, tasks_lib
from praxis import optimizers as praxis_optimizers
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs import _guards, _step_fields
from paxclip.configs._learner_configs import (
    has_whole_windows,
    ignored_by_praxis,
    is_a,
    is_accumulator,
    is_stock_accumulator,
    steps_per_window,
    sub_batches_per_step,
    without_accumulator,
)
from paxclip.configs._task import FitsWarmStarts, Task
from paxclip.optimizers._base import checks
from paxclip.optimizers._pax.fields import CLIP_FIELDS
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator

MODES = ("across_steps", "in_step", "whole_windows")
Count = int | Mapping[int, int]
"""A number, or a ramp of numbers by optimizer step."""
_REMOVED = "The accumulator is removed."
LEARNERS = {
    pax_learners.Learner: learners.Learner,
    pax_learners.MultiOptimizerLearner: learners.MultiOptimizerLearner,
}


def convert(
    task: Any,
    *,
    num_sub_batches: Count | None = None,
    global_batch_size: Count | None = None,
    mode: str | None = None,
    clip_norm: float | None = None,
    steps: int | None = None,
    scale_steps: bool = True,
    stop_after: int | None = None,
    skip_spikes: bool = False,
    exact: bool | None = None,
    max_passes: int | None = None,
    draws_windows: Callable[[], bool] = lambda: True,
) -> list[str]:
    """Converts `task` in place, and returns what changed. `adopt` explains the arguments.

    `draws_windows` tells whether the experiment's train program will be paxclip's.
    """
    checks.flag("scale_steps", scale_steps)
    learner = task.train.learner.clone()
    mode, length, target = _window(learner, mode, num_sub_batches, global_batch_size, draws_windows)
    before, after = steps_per_window(learner), length if mode == "across_steps" else 1

    notes = _swap_learner(learner) + _set_accumulator(learner, after)
    notes += _set_gradient(learner, length if mode == "in_step" else None)
    if mode == "whole_windows":
        notes = _set_whole_windows(learner, task.train.learner, length, target, notes)
    elif after != before:
        notes.append(f"An optimizer step now takes {after} of the input's batches, not {before}.")
    notes += equip(
        learner,
        clip_norm=clip_norm,
        stop_after=stop_after,
        skip_spikes=skip_spikes,
        exact=exact,
        max_passes=max_passes,
    )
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
    is_in_windows = steps is not None or (after != before and scale_steps)
    if is_in_windows and is_a(task, Task) and math.isfinite(task.train.num_train_steps):
        task.optimizer_steps = int(task.train.num_train_steps) // after
    return notes + _step_fields.keep_summaries_sampled(task.train)


def equip(
    learner: Any,
    *,
    clip_norm: float | None,
    stop_after: int | None,
    skip_spikes: bool,
    exact: bool | None,
    max_passes: int | None,
) -> list[str]:
    """The part of `convert` that leaves the optimizer's class and the step counts alone."""
    checks.flag("skip_spikes", skip_spikes)
    notes = _swap_learner(learner)
    for field, value in {"exact": exact, "max_passes": max_passes}.items():
        if value is not None and value is not getattr(learner, field):
            setattr(learner, field, value)
            notes.append(f"The learner's {field} is now {value!r}.")
    if clip_norm is not None:
        notes += _set_threshold(learner, clip_norm)
    if stop_after is not None:
        notes += _guards.add_stop(learner, stop_after)
    if skip_spikes:
        notes += _guards.add_spikes(learner)
    return notes


def _window(
    learner: Any, mode: str | None, length: Any, target: Any, draws_windows: Callable[[], bool]
) -> tuple[str, Any, Any]:
    """The mode, `num_sub_batches` and `global_batch_size`, from those given and those it has."""
    was_whole = has_whole_windows(learner)
    if length is None and target is None:
        length = steps_per_window(learner) * sub_batches_per_step(learner)
        if was_whole:
            length, target = learner.optimizer.num_sub_batches, learner.optimizer.global_batch_size
    needs_whole = target is not None or isinstance(length, Mapping)
    if mode is None:
        in_step = is_a(learner.stochastic_gradient, learners.SubBatchGradient)
        is_new = not (in_step or is_accumulator(learner.optimizer)) and length != 1
        is_whole = was_whole or needs_whole or (is_new and draws_windows())
        mode = "whole_windows" if is_whole else MODES[in_step]
    if mode not in MODES:
        raise ValueError(f"mode={mode!r} is not valid: use one of {MODES}.")
    if mode != "whole_windows":
        if needs_whole:
            raise ValueError(
                f"mode={mode!r} cannot follow a ramp or a global_batch_size: use "
                "mode='whole_windows', or give one number as num_sub_batches."
            )
        checks.count("num_sub_batches", length)
    return mode, 1 if length is None else length, target


def _set_whole_windows(
    learner: Any, old: Any, length: Any, target: Any, notes: list[str]
) -> list[str]:
    """Wraps the optimizer that `_set_accumulator` has bared, or puts paxclip's wrapper back."""
    if is_a(old.optimizer, ShardedStaticAccumulator):
        learner.optimizer = old.optimizer.clone()
    _wrap(learner).set(whole_windows=True, num_sub_batches=length, global_batch_size=target)
    size = f"{length} of the input's batches" if target is None else f"{target} rows"
    notes = [note for note in notes if note != _REMOVED]
    return [*notes, f"Each of Pax's steps is now an optimizer step on {size}."]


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
        return notes + [_REMOVED] * is_accumulator(optimizer)
    if is_a(optimizer, ShardedStaticAccumulator) and steps_per_window(learner) == length:
        return notes
    if has_whole_windows(learner):
        optimizer.set(whole_windows=False, global_batch_size=None)
    _wrap(learner).num_sub_batches = length
    return [*notes, f"paxclip's ShardedStaticAccumulator now sums {length} sub-batches."]


def _wrap(learner: Any) -> Any:
    """Makes the learner's optimizer paxclip's accumulator, and returns it."""
    optimizer = learner.optimizer
    if not is_accumulator(optimizer):
        optimizer = pax_fiddle.Config(ShardedStaticAccumulator, optimizer_tpl=optimizer)
    elif not is_a(optimizer, ShardedStaticAccumulator):
        pax_fiddle.update_callable(optimizer, ShardedStaticAccumulator)
    if not optimizer.ema_decay:  # Pax looks for it on the outer config alone.
        optimizer.ema_decay = optimizer.optimizer_tpl.ema_decay
    learner.optimizer = optimizer
    return learner.optimizer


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


def _swap_task(task: Any) -> None:
    cls = fdl.get_callable(task)
    if cls is tasks_lib.SingleTask:
        pax_fiddle.update_callable(task, Task)
    elif task.train.init_from_checkpoint_rules and not is_a(task, FitsWarmStarts):
        pax_fiddle.update_callable(
            task, type(cls.__name__, (FitsWarmStarts, cls), {"__module__": cls.__module__})
        )
