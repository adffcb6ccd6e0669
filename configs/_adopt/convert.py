"""Rewriting a task's config to use paxclip's classes."""

import math
from collections.abc import Callable

import fiddle as fdl
from paxml import learners as pax_learners
from paxml import tasks_lib
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._adopt import guards, modes, step_fields
from paxclip.configs._adopt.modes import Count
from paxclip.configs._learner_configs import is_a, is_accumulator, mode_of
from paxclip.configs._task import FitsWarmStarts, Task
from paxclip.optimizers._base import checks
from paxclip.optimizers._pax.fields import CLIP_FIELDS

LEARNERS = {
    pax_learners.Learner: learners.Learner,
    pax_learners.MultiOptimizerLearner: learners.MultiOptimizerLearner,
}


def convert(
    task: pax_fiddle.Config,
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
    before, notes = mode_of(learner).steps_per_window, _swap_learner(learner)
    notes += modes.enter(
        learner, mode, modes.Size(num_sub_batches, global_batch_size), draws_windows
    )
    after = mode_of(learner).steps_per_window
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
        notes += step_fields.rescale(task, before, after)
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
    return notes + step_fields.keep_summaries_sampled(task.train)


def equip(
    learner: pax_fiddle.Config,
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
        notes += guards.add_stop(learner, stop_after)
    if skip_spikes:
        notes += guards.add_spikes(learner)
    return notes


def _swap_learner(learner: pax_fiddle.Config) -> list[str]:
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


def _set_threshold(learner: pax_fiddle.Config, clip_norm: float) -> list[str]:
    checks.threshold("clip_norm", clip_norm, off="0")
    if learner.clipper is not None:
        raise ValueError(f"clip_norm={clip_norm} has no effect beside a clipper: change that one.")
    optimizer = learner.optimizer
    unclipped = dict.fromkeys(CLIP_FIELDS, 0.0)
    if is_accumulator(optimizer):
        optimizer.optimizer_tpl.set(**unclipped)
    optimizer.set(**unclipped).clip_gradient_norm_to_value = clip_norm
    separate = getattr(learner, "apply_separate_scaling", False)
    whose = "The main optimizer's" if separate else "The whole batch's"
    return [f"{whose} norm is now {f'clipped to {clip_norm}' if clip_norm else 'not clipped'}."]


def _swap_task(task: pax_fiddle.Config) -> None:
    cls = fdl.get_callable(task)
    if cls is tasks_lib.SingleTask:
        pax_fiddle.update_callable(task, Task)
    elif task.train.init_from_checkpoint_rules and not is_a(task, FitsWarmStarts):
        pax_fiddle.update_callable(
            task, type(cls.__name__, (FitsWarmStarts, cls), {"__module__": cls.__module__})
        )
