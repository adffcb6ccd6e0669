"""Warnings about a train program or a task that leaves one of the Learner's options unserved."""

from paxclip.learners._learner.settings import Settings
from paxclip.optimizers._pax import Stop, TrainStep, warn

_OUR_PROGRAM = "paxclip.learners._program.program"
_USE_OUR_PROGRAM = (
    "use paxclip.configs.Experiment, adopt or PaxclipMixin, or return "
    "paxclip.learners.TrainProgram from train_programs()."
)


def check(settings: Settings, step: TrainStep, *, is_window: bool) -> None:
    """Refuses, or warns of, what this train step's program and task will not do."""
    train = step.task.train
    if settings.whole_windows and not (step.program_modules or is_window):
        raise ValueError(
            "Whole windows need several batches for each step, and this step has one: "
            f"{_USE_OUR_PROGRAM} For a train loop of your own, use mode='across_steps'."
        )
    if step.program_modules and _OUR_PROGRAM not in step.program_modules:
        if settings.whole_windows:
            raise ValueError(
                "This train program would count each batch as a step, where whole windows need "
                f"several for each: {_USE_OUR_PROGRAM}"
            )
        if any(isinstance(guard, Stop) for guard in settings.rules.guards):
            warn(
                "stop_after cannot stop this run, because its train program does not look at the "
                f"alarm: {_USE_OUR_PROGRAM}"
            )
        if train.summary_accumulate_interval_steps and not settings.is_plain:
            warn(
                "with summary_accumulate_interval_steps, this train program averages running "
                f"counts and the losses of skipped sub-batches: {_USE_OUR_PROGRAM}"
            )
    if "paxclip.configs._task" in {cls.__module__ for cls in type(step.task).__mro__}:
        return
    for rules in (train.init_from_checkpoint_rules or {}).values():
        optimizer = rules.task_p.train.learner.optimizer
        is_whole = getattr(optimizer, "whole_windows", False)
        source = 1 if is_whole else getattr(optimizer, "num_sub_batches", 1)
        if rules.load_step and source != settings.steps_per_window:
            warn(
                f"load_step takes the step of a run with {source} of Pax's steps in an optimizer "
                f"step, and this one has {settings.steps_per_window}: use paxclip.configs.Task, "
                "which rescales it."
            )
