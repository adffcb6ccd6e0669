"""The train program that runs whole windows, logs anomalies and stops a dead run."""

import shlex
from typing import NoReturn

import jax
from absl import logging
from etils import epath
from paxml import programs, summary_utils
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState
from praxis import trees as praxis_trees
from praxis.base_input import BaseInput

from paxclip._run import rejections
from paxclip._run.history import History
from paxclip.learners._learner.learner import Learner
from paxclip.learners._learner.reports import Outputs, on_host
from paxclip.learners._learner.settings import Settings
from paxclip.learners._learner.surroundings import ServesLearner
from paxclip.learners._program import drivers, feed, intervals
from paxclip.learners._program.journal import Journal
from paxclip.optimizers import Anomaly, DeadRunError, last_anomaly
from paxclip.optimizers._base import checks
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards import stop
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.ledger import Ledger


class TrainProgram(programs.SingleTaskTrainProgram, ServesLearner):
    """Pax's train program, with what paxclip needs of the host.

    It runs whole windows where the accumulator asks for them, writes `anomalies.jsonl`, and passes
    over the batches that `paxclip rewind` has named.

    It looks at the anomalies and the guards every `poll_interval_steps`, before each periodic
    checkpoint and at the end. With whole windows it also looks after every window. Their state is
    replicated, so all hosts raise `DeadRunError` at the same step.

    Args:
        poll_interval_steps: How many of Pax's steps pass between two looks at the state.

    Raises:
        DeadRunError: From `run`, after `stop_after` has set an alarm, or where 100 windows' worth
            of batches have not made a whole window's step.
    """

    _train_input: BaseInput
    _train_step_created: bool
    _train_summary_handler: summary_utils.SummaryHandler

    def __init__(self, *, poll_interval_steps: int = 20) -> None:
        super().__init__()
        checks.count("poll_interval_steps", poll_interval_steps)
        self._poll_interval_steps = poll_interval_steps
        self._known_alarms = 0
        self._logged: Anomaly | None = None
        self._counts: rejections.Counts | None = None
        self._journal: Journal | None = None
        self._settings: Settings | None = None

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
        self._log_dir, self._history = job_log_dir, History.read(job_log_dir)
        learner = task.learners[0] if isinstance(task.learners[0], Learner) else None
        if learner:
            self._settings, learner._handover.is_report_wanted = learner._settings, True
            self._journal = Journal(
                job_log_dir,
                self._initial_step,
                skips=learner._settings.rules.skip,
                num_to_save=learner.save_bad_batches,
            )
        if task.train.summary_accumulate_interval_steps:
            by_weight = bool(self._settings and self._settings.mode.SPANS_STEPS)
            paxs = self._train_summary_handler
            self._train_summary_handler = intervals.Handler(paxs, by_weight=by_weight)
        host = drivers.Host(
            run_step=super().train_step,
            partition=self._partition,
            rows=self.train_unpadded_global_batch_size,
            draw=self._draw,
            writes_summaries=self._train_summary_handler.should_write,
            on_alarms=self._on_alarms,
            give_up=self._give_up,
        )
        self._driver = drivers.choose(host, learner, self._journal, self._history.key_generation)

    def run(self, state: TrainState, step: int) -> programs.TrainProgramOutput:
        """One step, and now and then a look at the guards."""
        if not self._has_begun:
            state = self._begin(state)
        output = super().run(state, step)
        train, step = self._task.train, output.new_train_step
        intervals = (self._poll_interval_steps, train.save_interval_steps or 1)
        if step >= train.num_train_steps or any(step % interval == 0 for interval in intervals):
            self._poll(output.state)
        return output

    def train_step(
        self, step: int, state: TrainState, prng_key: jax.Array, inputs: Tree, static_args: Tree
    ) -> tuple[int, TrainState, Outputs]:
        """One of Pax's steps, which is one batch or a whole window."""
        return step + 1, *self._driver.step(step, state, prng_key, inputs, static_args)

    def write_anomalies(self) -> None:
        """Brings `anomalies.jsonl` up to date."""
        if self._journal:
            self._journal.read()

    def shutdown(self) -> None:
        """Writes what is left to write."""
        self.write_anomalies()
        super().shutdown()

    def _begin(self, state: TrainState) -> TrainState:
        """Reads the first state, and returns it. Its alarms and its last anomaly are old news."""
        self._known_alarms = stop.count_alarms(state.opt_states)
        self._watch_rejections(state)
        self._logged, used = last_anomaly(state.opt_states), feed.batches_used(state)
        history, number = self._history.resumed(used), self._history.number(used)
        if any(first <= number for first, _ in self._history.to_pass_over):
            logging.warning(
                "paxclip: The checkpoint has already been given the batches up to %d, so those "
                "cannot be passed over: rewind to an earlier --step to undo them.",
                number,
            )
        if self._history.to_pass_over and jax.process_index() == 0:
            history.write(self._log_dir)
        self._train_input = feed.Feed(self._train_input, history, used)
        return self._driver.begin(state, self._train_input)

    def _get_train_step(self, inputs: Tree) -> object:
        """With whole windows this only serves to shard one batch, and is never compiled."""
        if not self._train_step_created:
            self._train_step_fn, self._train_step_input_partition_spec = self._partition(inputs)
            self._train_step_created = True
        return super()._get_train_step(inputs)

    def _partition(self, inputs: Tree) -> tuple[drivers.CompiledStep, Tree]:
        shapes = praxis_trees.get_shape_dtype(inputs)
        step, specs = self._partitioner.partition(self._driver.traced, shapes, False)
        return step, specs

    def _draw(self) -> Tree:
        batch = self._train_input.get_next_padded()
        specs = self.train_input_partition_spec(batch)
        return self._partitioner.preprocess_inputs(self._train_input, batch, specs)

    def _on_alarms(self, state: TrainState, alarms: int) -> None:
        if alarms > self._known_alarms:
            self._poll(state)

    def _give_up(self, reason: str) -> NoReturn:
        self._stop(f"Training stopped: {reason}. {self._remedy}")

    def _poll(self, state: TrainState) -> None:
        self.write_anomalies()
        if (anomaly := last_anomaly(state.opt_states)) != self._logged:
            self._logged = anomaly
            logging.warning("paxclip: anomaly: %s", anomaly)
        self._watch_rejections(state)
        if stop.count_alarms(state.opt_states) > self._known_alarms:
            self._stop(stop.explanation(state.opt_states, self._remedy))

    def _watch_rejections(self, state: TrainState) -> None:
        if not (self._settings and self._settings.rules.guards):
            return
        ledger = Ledger.load(on_host(layout.load(state.opt_states[0])[1].ledger.stored()))
        windows = int(ledger.optimizer_steps) + int(ledger.skipped_windows)
        rejected, skipped = int(ledger.anomalies["spike"]), int(ledger.skipped_sub_batches)
        now = rejections.Counts(rejected, skipped, int(ledger.sub_batches), windows)
        if self._counts is None or now.rejected >= self._counts.rejected + rejections.ENOUGH:
            if alarm := now.alarm_since(self._counts or now):
                logging.warning("paxclip: %s", alarm)
            self._counts = now

    @property
    def _remedy(self) -> str:
        return (
            "Mend the data or the settings, or go back and pass over those batches with: "
            f"paxclip rewind {shlex.quote(str(self._log_dir))}"
        )

    def _stop(self, message: str) -> NoReturn:
        self.shutdown()  # Writes the summaries that show what happened.
        raise DeadRunError(message)
