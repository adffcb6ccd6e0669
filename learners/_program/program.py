"""The train program that runs whole windows, logs anomalies and stops a dead run."""

import functools
import itertools
import shlex
from typing import Any, NoReturn

import jax
import numpy as np
from absl import logging
from paxml import programs, trainer_lib
from praxis import trees as praxis_trees

from paxclip._run import rejections
from paxclip._run.history import History
from paxclip.learners._learner import summaries
from paxclip.learners._learner.learner import Learner
from paxclip.learners._learner.reports import Outputs, on_host
from paxclip.learners._learner.settings import Mode, Settings
from paxclip.learners._program import feed, intervals, windows
from paxclip.learners._program.journal import Journal
from paxclip.learners._stock.train_step import Batches
from paxclip.optimizers import DeadRunError
from paxclip.optimizers._pax import Anomaly, Ledger, Stop, checks, last_anomaly, layout, stop

# Even without `stop_after`, a step gives up after this many windows' worth of batches.
_MOST_WINDOWS = 100
_LAST_INT32 = 2**31 - 1


class TrainProgram(programs.SingleTaskTrainProgram):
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

    _train_input: Any
    _train_step_created: bool

    def __init__(self, *, poll_interval_steps: int = 20) -> None:
        super().__init__()
        checks.count("poll_interval_steps", poll_interval_steps)
        self._poll_interval_steps = poll_interval_steps
        self._known_alarms = self._optimizer_steps = 0
        self._window_steps: dict[int, Any] = {}
        self._logged: Anomaly | None = None
        self._counts: rejections.Counts | None = None
        self._journal: Journal | None = None
        self._settings: Settings | None = None

    @property
    def _has_begun(self) -> bool:
        return isinstance(self._train_input, feed.Feed)

    @property
    def train_input(self) -> Any:
        """The training input."""
        return self._train_input.source if self._has_begun else super().train_input

    def setup(
        self, task: Any, train_input: Any, partitioner: Any, job_log_dir: Any, *args: Any, **kw: Any
    ) -> None:
        """Pax's set-up, with a summary handler that knows skips and running counts."""
        super().setup(task, train_input, partitioner, job_log_dir, *args, **kw)
        self._log_dir, self._history = job_log_dir, History.read(job_log_dir)
        if isinstance(learner := task.learners[0], Learner):
            self._settings = own = learner._join_program()
            if own.whole_windows:
                self._lengths = learner.optimizer._lengths(self.train_unpadded_global_batch_size)
            self._journal = Journal(
                job_log_dir,
                self._initial_step,
                skips=own.rules.skip,
                num_to_save=learner.save_bad_batches,
            )
        if task.train.summary_accumulate_interval_steps:
            across_steps = self._settings is not None and self._settings.steps_per_window > 1
            intervals.Handler.convert(self._train_summary_handler, by_weight=across_steps)

    def run(self, state: Any, step: int) -> Any:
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
        self, step: int, state: Any, prng_key: Any, inputs: Any, static_args: Any
    ) -> Any:
        """One of Pax's steps, which is one batch or a whole window."""
        if self._settings and self._settings.whole_windows:
            return step + 1, *self._whole_window(step, state, prng_key, inputs, static_args)
        _, state, outputs = super().train_step(step, state, prng_key, inputs, static_args)
        if self._journal and self._has_begun and getattr(outputs, "report", None):
            self._journal.add(step, [self._train_input.drawn], outputs.report)
        is_across = self._settings and self._settings.steps_per_window > 1
        if self._journal and is_across and self._train_summary_handler.should_write(step + 1):
            self._journal.read()
            if self._journal.window_loss is not None:
                outputs.summary_tensors[summaries.key("window_loss")] = np.float64(
                    self._journal.window_loss
                )
        return step + 1, state, outputs

    def write_anomalies(self) -> None:
        """Brings `anomalies.jsonl` up to date."""
        if self._journal:
            self._journal.read()

    def shutdown(self) -> None:
        """Writes what is left to write."""
        self.write_anomalies()
        super().shutdown()

    def _begin(self, state: Any) -> Any:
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
        own = self._settings
        if own and own.whole_windows:
            self._optimizer_steps = int(
                on_host(layout.load(state.opt_states[0])[1].ledger.optimizer_steps)
            )
            return windows.without_open_window(state)
        if self._journal and own and own.mode is Mode.ACROSS_STEPS:
            position = int(on_host(layout.load(state.opt_states[0])[1].ledger.position))
            replaces = own.rules.on_anomaly == "replace"
            self._journal.reopen_window(number, position, replaces=replaces)
        return state

    def _get_train_step(self, inputs: Any) -> Any:
        """With whole windows this only serves to shard one batch, and is never compiled."""
        if not self._train_step_created:
            self._train_step_fn, self._train_step_input_partition_spec = self._partition(inputs)
            self._train_step_created = True
        return super()._get_train_step(inputs)

    def _partition(self, inputs: Any) -> Any:
        step = functools.partial(_reporting_step, self._history.key_generation)
        return self._partitioner.partition(step, praxis_trees.get_shape_dtype(inputs), False)

    def _whole_window(
        self, step: int, state: Any, key: Any, inputs: Any, static_args: Any
    ) -> tuple[Any, Outputs]:
        """Runs windows until the optimizer steps. Fresh batches take the places of bad ones."""
        assert self._settings
        assert self._journal
        rules, length = self._settings.rules, self._lengths(self._optimizer_steps)
        window, all_valid, count = [(self._train_input.drawn, inputs)], True, 1
        limits = [guard.limit + 1 for guard in rules.guards if isinstance(guard, Stop)]
        most = max([_MOST_WINDOWS, *limits]) * max(self._lengths.counts)
        while True:
            count += length - len(window)
            window += [self._draw() for _ in range(length - len(window))]
            drawn, given = zip(*window, strict=True)
            windows.check(drawn, exact=self._settings.weighing.exact)
            if length not in self._window_steps:
                self._window_steps[length], _ = self._partition(given)
            state, outputs = self._window_steps[length](state, key, given, static_args)
            self._journal.add(step, drawn, outputs.report)
            (status,) = self._journal.read()
            all_valid &= not status.num_anomalies
            if status.alarms > self._known_alarms:
                self._poll(state)
            if status.stepped:
                self._optimizer_steps += 1
                return state, windows.described(outputs, drawn[-1].number, all_valid=all_valid)
            if count >= most:
                reason = f"Training stopped: {count} batches in a row have made no optimizer step."
                self._stop(f"{reason} {self._remedy}")
            is_sound = on_host(outputs.report.judged.causes) == 0
            window = [] if status.ended else list(itertools.compress(window, is_sound))

    def _draw(self) -> tuple[feed.Drawn, Any]:
        """The next batch, as the input gave it and as it lies on the devices."""
        batch = self._train_input.get_next_padded()
        specs = self.train_input_partition_spec(batch)
        placed = self._partitioner.preprocess_inputs(self._train_input, batch, specs)
        return self._train_input.drawn, placed

    def _poll(self, state: Any) -> None:
        self.write_anomalies()
        if (anomaly := last_anomaly(state.opt_states)) != self._logged:
            self._logged = anomaly
            logging.warning("paxclip: anomaly: %s", anomaly)
        self._watch_rejections(state)
        if stop.count_alarms(state.opt_states) > self._known_alarms:
            self._stop(stop.explanation(state.opt_states, self._remedy))

    def _watch_rejections(self, state: Any) -> None:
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


def _reporting_step(
    key_generation: int, task: Any, state: Any, key: Any, inputs: Any, *arguments: Any
) -> Any:
    """Pax's step, with the Learner's report among its outputs."""
    learner = task.learners[0]
    is_whole = isinstance(learner, Learner) and learner._settings.whole_windows
    # Pax folds its step into the key. That repeats where a window is run again, and after a
    # migration.
    if is_whole or key_generation:
        key = jax.random.fold_in(key, _LAST_INT32 - key_generation)
    if is_whole:
        key = jax.random.fold_in(key, layout.load(state.opt_states[0])[1].ledger.sub_batches)
        inputs = Batches(inputs)
    new, outputs = trainer_lib.train_step_single_learner(task, state, key, inputs, *arguments)
    report = learner._reports.take() if isinstance(learner, Learner) else None
    if is_whole:
        if report is None:
            raise ValueError(
                f"{type(learner).__name__} does not run paxclip's update_states in the train step "
                "itself, which whole windows need: call super().update_states there."
            )
        stepped = layout.load(new.opt_states[0])[1].ledger.stepped
        new = new.replace(step=state.step + stepped.astype(state.step.dtype))
    return new, Outputs(**vars(outputs), report=report)
