"""Rewriting a task's config to use paxclip's classes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import fiddle as fdl
from paxml import learners as pax_learners
from paxml import tasks_lib
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._adopt import guards, modes
from paxclip.configs._adopt.modes import Count
from paxclip.configs._learner_configs import is_a, is_accumulator, mode_of
from paxclip.configs._task import FitsWarmStarts, Task
from paxclip.optimizers._base import checks
from paxclip.optimizers._pax.fields import CLIP_FIELDS

LEARNERS = {
    pax_learners.Learner: learners.Learner,
    pax_learners.MultiOptimizerLearner: learners.MultiOptimizerLearner,
}
STEP_FIELDS = (
    "train.num_train_steps",
    "train.save_interval_steps",
    "train.eval_interval_steps",
    "train.decode_interval_steps",
    "train.decode_start_after_n_steps",
    "train.summary_interval_steps",
    "train.log_train_output_interval_steps",
    "train.compute_steps_per_sec_interval_steps",
    "train.profiler_capture_step",
    "train.profiler_num_steps",
    "vn.vn_start_step",
)
"""Across steps, Pax counts sub-batches in these. A test lists its others, and why each stays."""


class Options(NamedTuple):
    """The arguments of `adopt`, which explains them."""

    num_sub_batches: Count | None = None
    global_batch_size: Count | None = None
    mode: str | None = None
    clip_norm: float | None = None
    steps: int | None = None
    scale_steps: bool = True
    stop_after: int | None = None
    skip_spikes: bool = False
    exact: bool | None = None
    max_passes: int | None = None
    replica_axis: str | Sequence[str] | None = None
    num_tiles: int | None = None


def convert(
    task: pax_fiddle.Config, options: Options, draws_windows: Callable[[], bool] = lambda: True
) -> list[str]:
    """Converts `task` in place, and returns what changed.

    `draws_windows` tells whether the experiment's train program will be paxclip's.
    """
    checks.flag("scale_steps", options.scale_steps)
    if options.steps is not None:
        checks.count("steps", options.steps)
    learner = task.train.learner.clone()
    before, notes = mode_of(learner).steps_per_window, _swap_learner(learner)
    size = options.num_sub_batches, options.global_batch_size
    notes += modes.enter(learner, options.mode, *size, draws_windows) + equip(learner, options)
    pax_fiddle.build(learner.clone().set(name="learner"))  # Fails before the task is touched.

    task.train.learner = learner
    _swap_task(task)
    return notes + _fit_steps(task, options, before, mode_of(learner).steps_per_window)


def _fit_steps(task: pax_fiddle.Config, options: Options, before: int, after: int) -> list[str]:
    """An optimizer step took `before` of Pax's steps, and now takes `after`."""
    train, steps, rescales = task.train, options.steps, after != before and options.scale_steps
    notes = _rescale(task, before, after) if rescales else []
    if after != before and not rescales:
        notes = [f"Step counts are left as they are, though {after} now make an optimizer step."]
    if steps is not None:
        train.num_train_steps = steps * after
        notes.append(f"num_train_steps is now {steps * after}, for {steps} optimizer steps.")
        if train.summary_interval_steps > steps * after:
            train.summary_interval_steps = after
            notes.append(f"summary_interval_steps is now {after}, or no summary would be written.")
    if (steps or rescales) and is_a(task, Task) and math.isfinite(train.num_train_steps):
        task.optimizer_steps = int(train.num_train_steps) // after
    sampling, interval = train.summary_accumulate_interval_steps, train.summary_interval_steps
    if sampling and sampling > interval:  # Pax fails on an interval in which it samples no step.
        train.summary_accumulate_interval_steps = interval
        notes.append(f"summary_accumulate_interval_steps goes from {sampling} to {interval}.")
    return notes


def _rescale(task: pax_fiddle.Config, before: int, after: int) -> list[str]:
    notes = []
    for path in STEP_FIELDS:
        *parents, field = path.split(".")
        owner = functools.reduce(getattr, parents, task)
        if (old := getattr(owner, field)) and math.isfinite(old):
            setattr(owner, field, math.ceil(old / before) * after)
            notes.append(f"{field} goes from {int(old)} to {getattr(owner, field)}.")
    if task.train.external_checkpoint_path and after > 1:
        notes.append(
            "The step in external_checkpoint_path is not rescaled: fit that checkpoint with "
            "`paxclip migrate` first."
        )
    return notes


def equip(learner: pax_fiddle.Config, options: Options) -> list[str]:
    """The part of `convert` that leaves the optimizer's class and the step counts alone."""
    checks.flag("skip_spikes", options.skip_spikes)
    notes = _swap_learner(learner)
    for field in ("exact", "max_passes", "replica_axis", "num_tiles"):
        if (value := getattr(options, field)) is not None and value is not getattr(learner, field):
            setattr(learner, field, value)
            notes.append(f"The learner's {field} is now {value!r}.")
    if options.clip_norm is not None:
        notes += _set_threshold(learner, options.clip_norm)
    if options.stop_after is not None:
        notes += guards.add_stop(learner, options.stop_after)
    if options.skip_spikes:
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
        fitted = type(cls.__name__, (FitsWarmStarts, cls), {"__module__": cls.__module__})
        pax_fiddle.update_callable(task, fitted)
