"""One-line conversion of an existing experiment."""

import copy
import functools
from collections.abc import Callable, Sequence

import fiddle as fdl
from absl import logging
from paxml import parameterized_experiment, programs
from paxml.base_experiment import BaseExperiment
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs import _learner_configs
from paxclip.configs._adopt.convert import Options, convert
from paxclip.configs._adopt.modes import Count
from paxclip.configs._experiment import Experiment, Supervised


def adopt(
    config: pax_fiddle.Config,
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
    replica_axis: str | Sequence[str] | None = None,
    num_tiles: int | None = None,
) -> None:
    """Converts an experiment to paxclip in place, and logs what changed.

    This is a fiddler, so the launcher can apply it with `--fiddler`. An argument that is `None`
    keeps what the experiment has.

    Args:
        config: An experiment's config.
        num_sub_batches: The window's length. With whole windows it may be a ramp, which is a
            dictionary from optimizer steps to the length from there on, as `{0: 2, 1000: 8}`.
        global_batch_size: With whole windows, a window's rows over all hosts, or a ramp of them, in
            place of `num_sub_batches`.
        mode: `"whole_windows"` makes each of Pax's steps an optimizer step on that many batches.
            `"across_steps"` makes each batch one of Pax's steps. `"in_step"` splits each batch. An
            experiment that does not accumulate yet gets `"whole_windows"` by default, or
            `"across_steps"` if it has a train program of its own.
        clip_norm: The threshold for the whole batch's norm. 0 turns clipping off.
        steps: The run's length in optimizer steps.
        scale_steps: Across steps, Pax counts sub-batches. This keeps the run's length, its
            intervals and all other step fields of the task the same in optimizer steps.
        stop_after: Adds the guards `stop_after`, with this limit, and `name_culprit`, unless the
            learner has them.
        skip_spikes: Adds the guard `skip_spikes`, unless the learner has it. It rejects sub-batches
            whose norms stand out, which a clip on the whole batch would let steer the step.
        exact: The Learner's field, which is True unless it is set. False takes each sub-batch for a
            batch of its own.
        max_passes: The Learner's field, which is 4 unless it is set.
        replica_axis: The Learner's field. It names the mesh axes over which the gradient is
            exchanged once a window, and `()` turns that off. The Learner chooses unless it is set.
        num_tiles: The Learner's field. It sets the number of tiles for a sub-batch's logits, and 1
            turns them off. The Learner chooses unless it is set.

    Raises:
        ValueError: `config` is no experiment, an argument is not valid, or the experiment has a
            custom learner or accumulator whose behaviour would be lost.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "config"})
    if not _learner_configs.is_a(config, BaseExperiment):
        raise ValueError(
            f"adopt was given {type(config).__name__}, which is no experiment's config: name a "
            "function that returns a pax_fiddle.Config of a ParameterizedExperiment."
        )
    cls = fdl.get_callable(config)
    if "task" not in fdl.ordered_arguments(config):  # The class makes its task when it is asked.
        cls = _converting(cls, options)
    else:
        say(converted(lambda: pax_fiddle.build(config), config.task, options))
        if cls is parameterized_experiment.ParameterizedExperiment:
            cls = Experiment
        elif not issubclass(cls, Supervised):
            cls = type(cls.__name__, (Supervised, cls), {"__module__": cls.__module__})
    pax_fiddle.update_callable(config, cls)


def _converting(cls: type[BaseExperiment], options: Options) -> type:
    def task(self: BaseExperiment) -> pax_fiddle.Config:
        config = cls.task(self).clone()
        say(converted(lambda: self, config, options))
        return config

    bases = (cls,) if issubclass(cls, Supervised) else (Supervised, cls)
    members = {"task": task, "adopted_with": options, "__module__": cls.__module__}
    return type(cls.__name__, bases, members)


def converted(
    experiment: Callable[[], BaseExperiment], task: pax_fiddle.Config, options: Options
) -> tuple[str, ...]:
    """Converts the task of the experiment that the function returns, and says what changed."""

    def draws_windows() -> bool:
        trial = copy.copy(experiment())
        vars(trial)["task"] = lambda: task  # Its train_programs may ask for it.
        return all(
            type(x) is programs.SingleTaskTrainProgram or isinstance(x, learners.TrainProgram)
            for x in trial.train_programs()
        )

    return tuple(convert(task, options, draws_windows))


@functools.lru_cache(maxsize=1)  # The launcher asks for the task several times.
def say(notes: tuple[str, ...]) -> None:
    """Logs what a conversion has changed."""
    for note in notes or ["The experiment needs no change."]:
        logging.warning("paxclip: %s", note)
