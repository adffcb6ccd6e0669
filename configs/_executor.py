"""Pax's executor, with what paxclip does as a training job starts, saves and is told to end."""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
from absl import logging
from etils import epath
from paxml import base_executor, executors
from paxml.checkpoints import TrainingCheckpointer
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from paxml.trainer_lib import TrainStateMetadata
from praxis import pax_fiddle

from paxclip import learners
from paxclip._run import damage, files, history, lock
from paxclip.configs._checkpoints import contents, fitting, restoring, seams, verifying
from paxclip.configs._checkpoints.inputs import Position
from paxclip.learners._learner import surroundings
from paxclip.learners._program import feed
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

_OTHER_STAGES = "holds a guard or a clipper that this config lacks, resizes or reorders"


def claimed(log_dir: epath.PathLike) -> contextlib.AbstractContextManager[None]:
    """The first host holds the log folder's lock for all."""
    is_first = jax.process_index() == 0
    return lock.held(log_dir, lock.LAUNCHER) if is_first else contextlib.nullcontext()


class Executor(base_executor.BaseExecutor):
    """Runs Pax's default executor, or one derived from it."""

    def __init__(self, executor: executors.DefaultExecutor) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_executor"), name)

    def setup(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._setup(*args, **kwargs)
        except BaseException:
            seams.uncover()
            raise

    def _setup(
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
        history.require_finished(job_log_dir)
        past, saved = history.History.read(job_log_dir), None
        if folder := files.checkpoints(job_log_dir).get(checkpointer.step_to_restore):
            damage.check(folder)
            saved = checkpointer.checkpoint_manager.checked = contents.of(folder)
        elif isinstance(learner := jax_task.learners[0], learners.Learner):
            surroundings.check_warm_starts(learner._settings, jax_task)
        if folder is None and (external := jax_task.train.external_checkpoint_path):
            verifying.check_external(external)
            saved = contents.of(files.path(external)) or contents.of(files.path(external).parent)
        checkpointer.get_model_states = functools.partial(
            _restore, checkpointer.get_model_states, jax_task, saved, is_own=folder is not None
        )
        given = (jax_task, job_log_dir, checkpointer, partitioner, input_specs_provider)
        self._executor.setup(*given, train_input_p, *args, **kw)
        if folder and saved:
            fitting.require_counts(saved, jax_task, self._partitioned_train_state, past)
        used = feed.batches_used(self._partitioned_train_state)
        if folder is None:  # A warm start has a step, and its input starts at the first batch.
            past = history.History(batch_offset=-used)
        config = partitioner.preprocess_input_config(train_input_p)
        past = feed.resumed(
            past, used, goes_on=self._place_input(folder, past.number(used), config)
        )
        length = fitting.mode_of(jax_task.learners[0]).steps_per_window
        self._history = dataclasses.replace(past, steps_per_window=length)
        if isinstance(program := self._train_program, learners.TrainProgram):
            program._resumed = self._history
            checkpointer.checkpoint_manager.before_saving = program.write_anomalies
        elif any(last > past.number(used) for _, last in past.passed_over):
            raise ValueError(
                f"A rewind has named batches to pass over, and {type(program).__name__} cannot: "
                f"derive it from paxclip.learners.TrainProgram, or take them out of "
                f"{job_log_dir / history.FILE}."
            )

    def start(self) -> None:
        with self._saving_on_sigterm(), claimed(self._job_log_dir):
            try:
                if jax.process_index() == 0:
                    self._history.write(self._job_log_dir)
                self._executor.start()
            finally:
                seams.uncover()

    def _place_input(
        self, folder: epath.Path | None, number: int, config: pax_fiddle.Config
    ) -> bool:
        """Returns whether the input goes on as it did after the batch that has this number."""
        is_required = self._task.train.enable_input_checkpointing
        position = Position(self._train_input_pipeline, config, is_required=is_required)
        # Pax places such an input by its step, which need not count the batches.
        if position.goes_by_number and number != (self._checkpointer.step_to_restore or 0):
            source, *_ = self._maybe_create_train_input(self._task, number, config)
            self._executor._train_input_pipeline = source
        if position.is_kept:
            self._checkpointer.checkpoint_manager.position = position
        return folder is None or position.resume(folder)

    @contextlib.contextmanager
    def _saving_on_sigterm(self) -> Iterator[None]:
        """Ends the loop after the running step, so that Pax saves, and then lets the signal act.

        Several hosts must agree on a step. JAX's distributed runtime does that for them, and Pax
        saves there by itself.
        """
        is_free = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        if jax.process_count() > 1 or not (is_free and is_main):
            yield
            return
        received, should_run = list[int](), self._train_program.should_run

        def until_told(state: Tree, step: int) -> bool:
            if received:
                logging.warning("paxclip: Saving step %d, and ending on SIGTERM.", step)
            return not received and should_run(state, step)

        def receive(number: int, _: object, launcher: int = os.getpid()) -> None:
            if os.getpid() != launcher:  # The input has forked a worker, which must end at once.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            received.append(number)

        self._train_program.should_run = until_told
        signal.signal(signal.SIGTERM, receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def _restore(
    get_model_states: Any,
    task: SingleTask,
    saved: contents.Contents | None,
    partitioner: Partitioner,
    metadata: TrainStateMetadata,
    key: jax.Array,
    *_input: object,
    is_own: bool,
) -> Any:
    """Has Pax read the tree that the checkpoint holds, and returns the task's.

    An external checkpoint goes to the user's handler, which may fit it in ways of its own.
    """
    held = saved and restoring.held_by(saved, task, metadata)
    if saved and is_own:
        try:
            fitting.require_mode(saved, task.learners[0])
            if held is None:
                fitting.refuse(saved, _OTHER_STAGES)
        except ValueError:  # An array that is lost would look like one that was never there.
            damage.check_parts(saved.step_dir)
            raise
    entry = layout.entry_of(metadata.unpadded_global_shapes.opt_states)
    if not (saved and held and entry and restoring.differs(saved, entry)):
        return get_model_states(partitioner, metadata, key)
    as_saved = restoring.described(saved, held, task, metadata)
    state, *others = get_model_states(partitioner, as_saved, key)
    return restoring.completed(state, held, task, metadata, partitioner), *others
