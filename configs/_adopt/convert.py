"""Rewriting a task's config to use paxclip's classes."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
from absl import logging
from paxml import learners as pax_learners
from paxml import programs, tasks_lib
from paxml.base_experiment import BaseExperiment
from praxis import pax_fiddle

from paxclip import learners, optimizers
from paxclip.configs._adopt import modes
from paxclip.configs._adopt.modes import Count
from paxclip.configs._learner_configs import is_a, is_accumulator, mode_of
from paxclip.configs._task import FitsWarmStarts, Task
from paxclip.optimizers._base import checks
from paxclip.optimizers._guards.stop import Stop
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
    task: pax_fiddle.Config, options: Options, experiment: Callable[[], BaseExperiment]
) -> list[str]:
    """Converts `task` in place, and returns what changed. The function gives its experiment."""

    def draws_windows() -> bool:
        trial = copy.copy(experiment())
        # Its `train_programs` may ask for the task, which must not start another conversion.
        vars(trial).update(task=lambda: task, _converted=lambda same: same)
        return all(
            type(x) is programs.SingleTaskTrainProgram or isinstance(x, learners.TrainProgram)
            for x in trial.train_programs()
        )

    checks.flag("scale_steps", options.scale_steps)
    if options.steps is not None:
        checks.count("steps", options.steps)
    learner = task.train.learner.clone()
    before, notes = mode_of(learner).steps_per_window, _swap_learner(learner)
    size = options.num_sub_batches, options.global_batch_size
    notes += modes.enter(learner, options.mode, *size, draws_windows) + equip(learner, options)
    pax_fiddle.build(learner.clone().set(name="learner"))  # Fails before the task is touched.

    task.train.learner = learner
    if (cls := fdl.get_callable(task)) is tasks_lib.SingleTask:
        pax_fiddle.update_callable(task, Task)
    elif task.train.init_from_checkpoint_rules and not is_a(task, FitsWarmStarts):
        fitted = type(cls.__name__, (FitsWarmStarts, cls), {"__module__": cls.__module__})
        pax_fiddle.update_callable(task, fitted)
    return notes + _fit_steps(task, options, before, mode_of(learner).steps_per_window)


@functools.lru_cache(maxsize=1)  # The launcher asks for the task several times.
def say(*notes: str) -> None:
    """Logs what a conversion has changed."""
    for note in notes or ["The experiment needs no change."]:
        logging.warning("paxclip: %s", note)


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
        notes.append(_set_threshold(learner, options.clip_norm))
    return notes + _add_guards(learner, options)


def _swap_learner(learner: pax_fiddle.Config) -> list[str]:
    if is_a(learner, learners.Learner):
        return []
    if (cls := fdl.get_callable(learner)) not in LEARNERS:
        raise ValueError(
            f"The learner is {cls.__module__}.{cls.__qualname__}, whose own behaviour would be "
            "lost: derive it from paxclip.learners.Learner or MultiOptimizerLearner."
        )
    pax_fiddle.update_callable(learner, LEARNERS[cls])
    return [f"The learner is now paxclip.learners.{cls.__name__}."]


def _set_threshold(learner: pax_fiddle.Config, clip_norm: float) -> str:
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
    return f"{whose} norm is now {f'clipped to {clip_norm}' if clip_norm else 'not clipped'}."


def _add_guards(learner: pax_fiddle.Config, options: Options) -> list[str]:
    given = learner.guard if isinstance(learner.guard, list | tuple) else [learner.guard]
    guards, notes = [guard for guard in given if guard is not None], []

    def add(make: Callable[..., optimizers.Guard], **arguments: int) -> None:
        if type(make(**arguments)) not in map(type, pax_fiddle.build(guards)):
            guards.append(pax_fiddle.Config(make, **arguments))
            learner.guard = list(guards)
            notes.append(f"The guard {make.__name__} is added.")

    skips = learner.check_valid_step and learner.enable_skip_step_on_gradient_anomalies
    if options.skip_spikes and not skips:
        raise ValueError(
            "skip_spikes=True would have no effect, because the learner does not skip anomalies: "
            "set its check_valid_step and enable_skip_step_on_gradient_anomalies."
        )
    if options.stop_after is not None:
        if not skips:
            return ["The run is not stopped on anomalies, because the learner does not skip them."]
        add(optimizers.stop_after, limit=options.stop_after)
        add(optimizers.name_culprit)
    if options.skip_spikes:  # A lasting change must be accepted well before it stops the run.
        halves = [x.limit // 2 for x in pax_fiddle.build(guards) if isinstance(x, Stop)]
        default: Any = optimizers.skip_spikes()
        add(optimizers.skip_spikes, accept_after=max(min([default.accept_after, *halves]), 1))
    return notes
