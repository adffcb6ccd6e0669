"""The train program that runs whole windows, logs anomalies and stops a dead run."""

import dataclasses
import functools
import itertools
import shlex
from collections.abc import Callable
from typing import NoReturn

import jax
import numpy as np
from absl import logging
from etils import epath
from paxml import programs, trainer_lib
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState
from praxis import trees as praxis_trees
from praxis.base_input import BaseInput

from paxclip._run import rejections
from paxclip._run.history import History
from paxclip.learners._learner import summaries
from paxclip.learners._learner.learner import Learner
from paxclip.learners._learner.reports import Outputs, on_host
from paxclip.learners._learner.surroundings import ServesLearner
from paxclip.learners._modes.mode import Mode
from paxclip.learners._program import feed, intervals, windows
from paxclip.learners._program.ahead import Ahead
from paxclip.learners._program.journal import Journal
from paxclip.learners._stock.train_step import Batches
from paxclip.optimizers import Anomaly, DeadRunError, last_anomaly
from paxclip.optimizers._base import checks
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards import culprit, stop
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.ledger import Ledger

# Even without `stop_after`, a step gives up after this many windows' worth of batches.
_MOST_WINDOWS = 100
_LAST_INT32 = 2**31 - 1
_Result = tuple[TrainState, Outputs]
_CompiledStep = Callable[..., _Result]


class TrainProgram(programs.SingleTaskTrainProgram, ServesLearner):
    """Pax's train program, with what paxclip needs of the host.

    It runs whole windows where the accumulator asks for them, writes `anomalies.jsonl`, and passes
    over the batches that `paxclip rewind` has named.

    It looks at the anomalies and the guards every `poll_interval_steps`, before each periodic
    checkpoint and at the end. With whole windows it also looks after every window. Their state is
    replicated, so all hosts raise `DeadRunError` at the same step.

    Args:
        poll_interval_steps: How many of Pax's steps pass between two looks at the state.
        draw_ahead: With whole windows, draw the next window's batches while the devices work. Turn
            it off for an input whose batches depend on the steps before them.

    Raises:
        DeadRunError: From `run`, after `stop_after` has set an alarm, or where 100 windows' worth
            of batches have not made a whole window's step.
    """

    _resumed: History | None = None
    """The history with which the run starts, where paxclip's executor has worked that out."""
    _train_input: BaseInput
    _train_step_created: bool

    def __init__(self, *, poll_interval_steps: int = 20, draw_ahead: bool = True) -> None:
        super().__init__()
        checks.count("poll_interval_steps", poll_interval_steps)
        self._poll_interval_steps, self._draws_ahead = poll_interval_steps, draw_ahead
        self._logged: Anomaly | None = None
        self._counts: rejections.Counts | None = None
        self._journal: Journal | None = None
        self._mode = Mode("none")
        self._window_steps: dict[int, _CompiledStep] = {}

    @property
    def _has_begun(self) -> bool:
        return isinstance(self._train_input, feed.Feed)

    @property
    def train_input(self) -> BaseInput:
        """The training input."""
        return self._train_input.source if self._has_begun else super().train_input

    def setup(
        self,
        task: SingleTask,
        train_input: BaseInput,
        partitioner: Partitioner,
        job_log_dir: epath.Path,
        *args: object,
        **kw: object,
    ) -> None:
        """Pax's set-up, with a summary handler that knows skips and running counts."""
        super().setup(task, train_input, partitioner, job_log_dir, *args, **kw)
        self._log_dir, self._history = job_log_dir, self._resumed or History.read(job_log_dir)
        self._learner = learner = task.learners[0]
        if isinstance(learner, Learner):
            self._mode, learner._handover.is_report_wanted = learner._settings.mode, True
        if task.train.summary_accumulate_interval_steps:
            intervals.install(self._train_summary_handler, by_weight=self._mode.spans_steps)
        if self._mode.draws_batches:
            self._lengths = self._learner.optimizer._lengths(self.train_unpadded_global_batch_size)
            self._ahead = Ahead.of(train_input)
            if self._draws_ahead and task.train.enable_input_checkpointing and not self._resumed:
                self._draws_ahead = False
                logging.warning(
                    "paxclip: The devices wait for each window's batches, because this executor's "
                    "checkpoints could lose those drawn ahead: use paxclip.configs.Experiment, "
                    "with an executor that derives from Pax's default."
                )

    def run(self, state: TrainState, step: int) -> programs.TrainProgramOutput:
        """One step, and now and then a look at the guards."""
        if not self._has_begun:
            state = self._begin(state)
        output = super().run(state, step)
        self._record(self._train_input.history)
        if is_saved := self._is_saved(output.new_train_step):
            self.write_anomalies()
        if is_saved or output.new_train_step % self._poll_interval_steps == 0:
            self._poll(output.state)
        return output

    def train_step(
        self, step: int, state: TrainState, prng_key: jax.Array, inputs: Tree, static_args: Tree
    ) -> tuple[int, TrainState, Outputs]:
        """One of Pax's steps, which is one batch or a whole window."""
        if self._mode.draws_batches:
            return step + 1, *self._whole_window(step, state, prng_key, inputs, static_args)
        _, state, outputs = super().train_step(step, state, prng_key, inputs, static_args)
        if self._journal and (report := getattr(outputs, "report", None)):
            self._journal.add(step, [self._train_input.drawn], report)
            if self._mode.spans_steps and self._train_summary_handler.should_write(step + 1):
                self._journal.read()
                if (loss := self._journal.window_loss) is not None:
                    outputs.summary_tensors[summaries.key("window_loss")] = np.float64(loss)
        return step + 1, state, outputs

    def write_anomalies(self) -> None:
        """Brings `anomalies.jsonl` up to date."""
        if self._journal:
            self._journal.read()
            self._journal.write()

    def shutdown(self) -> None:
        """Writes what is left to write."""
        self.write_anomalies()
        super().shutdown()

    def _begin(self, state: TrainState) -> TrainState:
        """Reads the first state, and returns it. Its alarms and its last anomaly are old news."""
        self._known_alarms = stop.count_alarms(state.opt_states)
        self._watch_rejections(state)
        self._logged, used = last_anomaly(state.opt_states), feed.batches_used(state)
        self._record(self._resumed or feed.resumed(self._history, used))
        self._train_input = feed.Feed(self._train_input, self._history, used)
        if not isinstance(self._learner, Learner):
            return state
        rules = self._learner._settings.rules
        self._journal = Journal(
            self._log_dir,
            self._initial_step,
            skips=rules.skip,
            num_to_save=self._learner.save_bad_batches,
            old_alarms=self._known_alarms,
        )
        if self._mode.spans_steps:
            replaces = rules.on_anomaly == "replace"
            position = int(on_host(_ledger(state).position))
            self._journal.reopen_window(self._history.number(used), position, replaces=replaces)
        if not self._mode.draws_batches:
            return state
        self._optimizer_steps = int(on_host(_ledger(state).optimizer_steps))
        return windows.without_open_window(state)

    def _is_saved(self, step: int) -> bool:
        """Whether a checkpoint is planned after this many steps."""
        train = self._task.train
        return bool(step >= train.num_train_steps or step % (train.save_interval_steps or 1) == 0)

    def _record(self, history: History) -> None:
        if history != self._history and jax.process_index() == 0:
            history.write(self._log_dir)
        self._history = history

    def _whole_window(
        self, step: int, state: TrainState, key: jax.Array, first: Tree, static_args: Tree
    ) -> _Result:
        """Runs windows until the optimizer steps. Fresh batches take the places of bad ones."""
        length = self._lengths(self._optimizer_steps)
        window, all_valid, count = [(first, self._train_input.drawn)], True, 1
        limits = [limit + 1 for limit in self._learner._settings.rules.stop_limits]
        most = max([_MOST_WINDOWS, *limits]) * max(self._lengths.counts)
        while True:
            count += length - len(window)
            window += [self._draw() for _ in range(length - len(window))]
            given, drawn = zip(*window, strict=True)
            windows.check(drawn, exact=self._learner.exact)
            if length not in self._window_steps:
                self._window_steps[length], _ = self._partition(given)
            state, outputs = self._window_steps[length](state, key, given, static_args)
            # A planned checkpoint is left with nothing but the input's own position to save.
            if self._draws_ahead and not self._is_saved(step + 1):
                self._ahead.fill(self._lengths(self._optimizer_steps + 1))
            assert self._journal
            assert outputs.report
            self._journal.add(step, drawn, outputs.report)
            (status,) = self._journal.read()
            all_valid &= not status.num_anomalies
            if status.alarms > self._known_alarms:
                self._poll(state)
            if status.stepped:
                self._optimizer_steps += 1
                # Only the host knows these, such as that a batch was replaced.
                values = outputs.summary_tensors
                values[summaries.key("batches_seen")] = np.float64(drawn[-1].number)
                if (name := summaries.key("is_valid_step")) in values:
                    values[name] = np.float32(all_valid)
                return state, outputs
            if count >= most:
                reason = f"{count} batches in a row have made no optimizer step"
                self._stop(f"Training stopped: {reason}. {self._remedy}")
            is_sound = on_host(outputs.report.judged.causes) == 0
            window = [] if status.ended else list(itertools.compress(window, is_sound))

    def _traced_step(
        self, task: SingleTask, state: TrainState, key: jax.Array, inputs: Tree, *rest: Tree
    ) -> _Result:
        """Pax's step, with the Learner's report among its outputs."""
        learner, is_window = task.learners[0], self._mode.draws_batches
        # Pax folds its step into the key. That repeats after a migration, and stands still where a
        # window is run again.
        if is_window or self._history.key_generation:
            key = jax.random.fold_in(key, _LAST_INT32 - self._history.key_generation)
        if is_window:
            key, inputs = jax.random.fold_in(key, _ledger(state).sub_batches), Batches(inputs)
        new, outputs = trainer_lib.train_step_single_learner(task, state, key, inputs, *rest)
        report = learner._handover.report.take() if isinstance(learner, Learner) else None
        if is_window and report is None:
            raise ValueError(
                f"{type(learner).__name__} does not run paxclip's update_states in the train "
                "step itself, which whole windows need: call super().update_states there."
            )
        if is_window:
            new = new.replace(step=state.step + _ledger(new).stepped.astype(state.step.dtype))
        return new, Outputs(**vars(outputs), report=report)

    def _get_train_step(self, inputs: Tree) -> object:
        """With whole windows this only serves to shard one batch, and is never compiled."""
        if not self._train_step_created:
            self._train_step_fn, self._train_step_input_partition_spec = self._partition(inputs)
            self._train_step_created = True
        return super()._get_train_step(inputs)

    def _partition(self, inputs: Tree) -> tuple[_CompiledStep, Tree]:
        shapes = praxis_trees.get_shape_dtype(inputs)
        step, specs = self._partitioner.partition(self._traced_step, shapes, False)
        return step, specs

    def _draw(self) -> tuple[Tree, feed.Drawn]:
        """The next batch as it lies on the devices, and as the input gave it."""
        batch = self._train_input.get_next_padded()
        specs = self.train_input_partition_spec(batch)
        placed = self._partitioner.preprocess_inputs(self._train_input, batch, specs)
        return placed, self._train_input.drawn

    def _poll(self, state: TrainState) -> None:
        if self._journal:
            self._journal.read()
        place = functools.partial(self._place, state)
        if (anomaly := last_anomaly(state.opt_states)) and anomaly != self._logged:
            self._logged = anomaly
            logging.warning("paxclip: anomaly: %s", culprit.described(anomaly, place))
        self._watch_rejections(state)
        if stop.count_alarms(state.opt_states) > self._known_alarms:
            self._stop(stop.explanation(state.opt_states, self._remedy, place))

    def _place(self, state: TrainState, count: int) -> str:
        """Names a sub-batch as the anomaly log does. The guards count only those that they see."""
        length = self._mode.sub_batches_per_step
        batches_ago, later = divmod(int(on_host(_ledger(state).sub_batches)) - count, length)
        number = self._train_input.history.number(feed.batches_used(state) - batches_ago)
        return f"batch {number}" + (f", sub-batch {length - 1 - later}" if length > 1 else "")

    def _watch_rejections(self, state: TrainState) -> None:
        if not (isinstance(self._learner, Learner) and self._learner._settings.rules.guards):
            return
        ledger = Ledger.load(on_host(_ledger(state).stored()))
        ended = int(ledger.optimizer_steps) + int(ledger.skipped_windows)
        rejected, skipped = int(ledger.anomalies["spike"]), int(ledger.skipped_sub_batches)
        now = rejections.Counts(rejected, skipped, int(ledger.sub_batches), ended)
        if self._counts is None or now.rejected >= self._counts.rejected + rejections.ENOUGH:
            if alarm := now.alarm_since(self._counts or now):
                logging.warning("paxclip: %s", alarm)
            self._counts = now

    @property
    def _remedy(self) -> str:
        return (
            "Mend the data or the settings, or go back to before those batches with: "
            f"paxclip rewind {shlex.quote(str(self._log_dir))}"
        )

    def _stop(self, message: str) -> NoReturn:
        self.shutdown()  # Writes the summaries that show what happened.
        self._record(dataclasses.replace(self._train_input.history, stopped=message))
        raise DeadRunError(message)


def _ledger(state: TrainState) -> Ledger:
    return layout.load(state.opt_states[0])[1].ledger
