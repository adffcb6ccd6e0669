"""Experiments that run paxclip's train program, and guard their log folder and its checkpoints."""

import contextlib
from typing import Any

import jax
from absl import flags, logging
from etils import epath
from paxml import base_executor, base_experiment, executors, parameterized_experiment, programs
from paxml.checkpoints import TrainingCheckpointer
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from praxis import pax_fiddle

from paxclip import learners
from paxclip._run import files, history, lock
from paxclip.configs import _learner_configs
from paxclip.configs._checkpoints import damage, fitting, restoring, seams, verifying
from paxclip.learners._program import feed

_UNTIL_EXIT = contextlib.ExitStack()


def _claimed(log_dir: epath.PathLike) -> contextlib.AbstractContextManager[None]:
    """The first host holds the lock for all."""
    is_first = jax.process_index() == 0
    return lock.held(log_dir, lock.LAUNCHER) if is_first else contextlib.nullcontext()


class _Checked(base_executor.BaseExecutor):
    """Runs Pax's default executor, or one derived from it, with paxclip's checks around it."""

    def __init__(self, executor: executors.DefaultExecutor) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_executor"), name)

    def setup(
        self,
        jax_task: SingleTask,
        job_log_dir: epath.Path,
        checkpointer: TrainingCheckpointer,
        partitioner: Partitioner,
        input_specs_provider: object,
        train_input_p: pax_fiddle.Config,
        *args: object,
        **kw: object,
    ) -> None:
        given = (jax_task, job_log_dir, checkpointer, partitioner, input_specs_provider)
        history.require_finished(job_log_dir)
        folder = files.checkpoints(job_log_dir).get(checkpointer.step_to_restore)
        if folder is None:
            if external := jax_task.train.external_checkpoint_path:
                verifying.check_external(external)
                restoring.fit_layout(checkpointer, jax_task, files.path(external))
            self._executor.setup(*given, train_input_p, *args, **kw)
            return
        damage.check(folder)
        try:
            fitting.require_fit(folder, jax_task.learners[0])
        except ValueError:  # An array that is lost would look like one that was never there.
            damage.check_parts(folder)
            raise
        restoring.fit_layout(checkpointer, jax_task, folder)
        self._executor.setup(*given, train_input_p, *args, **kw)
        fitting.check_length(jax_task, self._partitioned_train_state)
        self._place_input(folder, partitioner.preprocess_input_config(train_input_p))

    def start(self) -> None:
        if isinstance(self._train_program, learners.TrainProgram):
            self._log_before_preemption()
        with _claimed(self._job_log_dir):
            self._executor.start()

    def _place_input(self, folder: epath.Path, config: pax_fiddle.Config) -> None:
        """Pax places deterministic SeqIO by its step, which need not count the batches."""
        task, past = self._task, history.History.read(self._job_log_dir)
        number = past.number(feed.batches_used(self._partitioned_train_state))
        if task.train.enable_input_checkpointing and (folder / "train_input").exists():
            return
        if hasattr(config, "deterministic_input_start_index"):
            if number != self._checkpointer.step_to_restore:
                self._executor._train_input_pipeline, *_ = self._maybe_create_train_input(
                    task, number, config
                )
            if getattr(config, "deterministic_input", True):
                return
        is_whole = _learner_configs.mode_of(task.hparams.train.learner).draws_batches
        if number and (is_whole or task.train.enable_input_checkpointing or past.rewinds):
            logging.warning(
                "paxclip: %s holds no position of the input, which therefore starts anew, and "
                "batch numbers no longer name the same data. Set train.enable_input_checkpointing.",
                folder,
            )

    def _log_before_preemption(self) -> None:
        """A preemption saves a checkpoint at any step, and the anomaly log must reach that far."""
        checkpointer, save = self._checkpointer, self._checkpointer.save_if_needed

        def save_if_needed(step: int, *args: object, **kwargs: object) -> None:
            if checkpointer.reached_preemption(step):
                self._train_program.write_anomalies()
            save(step, *args, **kwargs)

        checkpointer.save_if_needed = save_if_needed


class Supervised(base_experiment.BaseExperiment):
    """Swaps Pax's default train program and executor for paxclip's, and keeps custom ones."""

    def datasets(self) -> list[pax_fiddle.Config]:
        """A job that is called without the launcher asks for these before it opens a checkpoint."""
        seams.install()
        return list(super().datasets())

    def validate(self) -> None:
        """Claims the launcher's log folder, before Pax removes unfinished checkpoints from it."""
        super().validate()
        seams.install()
        names = ("job_log_dir", "mode", "study")
        log_dir, mode, study = (flags.FLAGS[n].value if n in flags.FLAGS else None for n in names)
        if log_dir and mode == "train" and not study:  # A study's trials have folders of their own.
            _UNTIL_EXIT.enter_context(_claimed(log_dir))
            damage.check_metadata(log_dir)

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
            return _Checked(given)
        if not isinstance(given, _Checked):
            logging.warning(
                "paxclip: %s is no DefaultExecutor, so paxclip cannot check that a checkpoint fits "
                "the config, or place deterministic SeqIO: derive it from that class.",
                type(given).__name__,
            )
        return given


class Experiment(Supervised, parameterized_experiment.ParameterizedExperiment):
    """Pax's `ParameterizedExperiment`, with its fields, run by `learners.TrainProgram`.

    Raises:
        ValueError: At launch, where another process is training in the log folder, where its last
            checkpoint is damaged, or where that holds other state than the learner needs.
            `paxclip migrate` fits such state.
    """
