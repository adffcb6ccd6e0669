"""Finding a train program or a task that leaves one of the Learner's options unserved."""

from paxml.tasks_lib import SingleTask

from paxclip.learners._learner.settings import Settings
from paxclip.learners._modes.mode import Mode
from paxclip.learners._stock.handover import TrainStep
from paxclip.optimizers._pax.fields import warn

_USE_OUR_PROGRAM = (
    "use paxclip.configs.Experiment, adopt or PaxclipMixin, or return "
    "paxclip.learners.TrainProgram from train_programs()."
)


class ServesLearner:
    """Marks paxclip's train program."""


class RescalesStep:
    """Marks a task whose warm starts count in optimizer steps."""


def check(settings: Settings, step: TrainStep, *, is_window: bool) -> None:
    """Refuses, or warns of, what this train step's program and task will not do."""
    train, needs_windows = step.task.train, settings.mode.draws_batches
    if needs_windows and not (step.program or is_window):
        raise ValueError(
            "Whole windows need several batches for each step, and this step has one: "
            f"{_USE_OUR_PROGRAM} For a train loop of your own, use mode='across_steps'."
        )
    if step.program and not isinstance(step.program, ServesLearner):
        if needs_windows:
            raise ValueError(
                "This train program would count each batch as a step, where whole windows need "
                f"several for each: {_USE_OUR_PROGRAM}"
            )
        if settings.rules.stop_limits:
            warn(
                "stop_after cannot stop this run, because its train program does not look at the "
                f"alarm: {_USE_OUR_PROGRAM}"
            )
        if train.summary_accumulate_interval_steps and not settings.is_plain:
            warn(
                "with summary_accumulate_interval_steps, this train program averages running "
                f"counts and the losses of skipped sub-batches: {_USE_OUR_PROGRAM}"
            )
    check_warm_starts(settings, step.task)


def check_warm_starts(settings: Settings, task: SingleTask) -> None:
    """Refuses a task that would load a step in another unit than its own."""
    if isinstance(task, RescalesStep):
        return
    steps = settings.mode.steps_per_window
    for rules in (task.train.init_from_checkpoint_rules or {}).values():
        optimizer = rules.task_p.train.learner.optimizer
        is_accumulator = hasattr(optimizer, "num_sub_batches")
        source = Mode.of(optimizer if is_accumulator else None).steps_per_window
        if rules.load_step and source != steps:
            raise ValueError(
                f"load_step takes the step of a run with {source} of Pax's steps in an optimizer "
                f"step, and this one has {steps}: use paxclip.configs.Task, "
                "which rescales it, and a new log folder if this start has saved that step."
            )
