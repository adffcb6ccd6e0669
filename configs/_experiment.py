"""Experiments that run paxclip's train program, and guard their log folder and its checkpoints."""

import contextlib
import sys
from typing import Any

from absl import flags, logging
from paxml import base_executor, base_experiment, executors, parameterized_experiment, programs

from paxclip import learners
from paxclip.configs._checkpoints import seams
from paxclip.configs._executor import Executor, claimed

_UNTIL_EXIT = contextlib.ExitStack()


class Supervised(base_experiment.BaseExperiment):
    """Swaps Pax's default train program and executor for paxclip's, and keeps custom ones."""

    def __getattribute__(self, name: str) -> Any:
        """Each of Pax's jobs asks for the task first. A derived class need not call its base's."""
        if name == "task":
            seams.cover(sys._getframe(1))
        return super().__getattribute__(name)

    def validate(self) -> None:
        """Claims the launcher's log folder, before Pax removes unfinished checkpoints from it."""
        super().validate()
        names = ("job_log_dir", "mode", "study")
        log_dir, mode, study = (flags.FLAGS[n].value if n in flags.FLAGS else None for n in names)
        if log_dir and mode == "train" and not study:  # A study's trials have folders of their own.
            _UNTIL_EXIT.enter_context(claimed(log_dir))

    def train_programs(self) -> list[programs.Program]:
        """The programs, with `learners.TrainProgram` in place of Pax's own."""
        return [
            learners.TrainProgram() if type(train) is programs.SingleTaskTrainProgram else train
            for train in super().train_programs()
        ]

    def executor(self) -> base_executor.BaseExecutor:
        """The executor, with paxclip's checks added to one that derives from Pax's default."""
        given = super().executor() or executors.DefaultExecutor()
        if isinstance(given, executors.DefaultExecutor):
            return Executor(given)
        if not isinstance(given, Executor):
            logging.warning(
                "paxclip: %s is no DefaultExecutor, so paxclip cannot check that a checkpoint fits "
                "the config, keep the input's position, or save on SIGTERM: derive it from that "
                "class.",
                type(given).__name__,
            )
        return given


class Experiment(Supervised, parameterized_experiment.ParameterizedExperiment):
    """Pax's `ParameterizedExperiment`, with its fields, run by `learners.TrainProgram`.

    Raises:
        ValueError: At launch, where another process is training in the log folder, where its last
            checkpoint is damaged, or where that holds state that the learner has no place for.
            `paxclip migrate` fits such state.
    """
