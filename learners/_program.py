"""The train program that runs whole windows, logs anomalies and stops a dead run."""

import functools
import shlex
from typing import Any, NoReturn

import jax
from absl import logging
from paxml import programs, trainer_lib
from praxis import trees as praxis_trees

from paxclip._run.history import History
from paxclip.learners import _feed, _intervals, _window_outputs
from paxclip.learners._journal import Journal
from paxclip.learners._learner import Learner
from paxclip.learners._plan import Mode, Plan
from paxclip.learners._reports import Outputs, on_host
from paxclip.optimizers import DeadRunError
from paxclip.optimizers._pax import Anomaly, Stop, checks, last_anomaly, layout, stop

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
        self._known_alarms = self._missing = 0
        self._logged: Anomaly | None = None
        self._journal: Journal | None = None
        self._plan: Plan | None = None

    @property
    def _has_begun(self) -> bool:
        return isinstance(self._train_input, _feed.Feed)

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
            self._plan = plan = learner._join_program(self.train_unpadded_global_batch_size)
            self._journal = Journal(
                job_log_dir,
                self._initial_step,
                skips=plan.rules.skip,
                num_to_save=learner.save_bad_batches,
            )
        if task.train.summary_accumulate_interval_steps:
            across_steps = self._plan is not None and self._plan.steps_per_window > 1
            _intervals.Handler.convert(self._train_summary_handler, by_weight=across_steps)

    def run(self, state: Any, step: int) -> Any:
        """One step, and now and then a look at the guards."""
        if not self._has_begun:
            self._begin(state)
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
        if self._plan and self._plan.whole_windows:
            return step + 1, *self._whole_window(step, state, prng_key, inputs, static_args)
        state, outputs = self._one_batch(step, state, prng_key, inputs, static_args)
        is_across = self._plan and self._plan.steps_per_window > 1
        if self._journal and is_across and self._train_summary_handler.should_write(step + 1):
            self._journal.read()
            if self._journal.window_loss is not None:
                _window_outputs.with_scalar(outputs, "window_loss", self._journal.window_loss)
        return step + 1, state, outputs

    def write_anomalies(self) -> None:
        """Brings `anomalies.jsonl` up to date."""
        if self._journal:
            self._journal.read()

    def shutdown(self) -> None:
        """Writes what is left to write."""
        self.write_anomalies()
        super().shutdown()

    def _begin(self, state: Any) -> None:
        """Reads the first state. Its alarms and its last anomaly are old news."""
        self._known_alarms = stop.count_alarms(state.opt_states)
        self._logged, used = last_anomaly(state.opt_states), _feed.batches_used(state)
        history, number = self._history.resumed(used), self._history.number(used)
        if any(first <= number for first, _ in self._history.to_pass_over):
            logging.warning(
                "paxclip: The checkpoint has already been given the batches up to %d, so those "
                "cannot be passed over: rewind to an earlier --step to undo them.",
                number,
            )
        if self._history.to_pass_over and jax.process_index() == 0:
            history.write(self._log_dir)
        self._train_input = _feed.Feed(self._train_input, history, used)
        plan = self._plan
        if self._journal and plan and plan.mode is Mode.ACROSS_STEPS:
            rules, stages = plan.rules, on_host(layout.load(state.opt_states[0])[1].state)
            position = int(rules.ledger(stages).position)
            self._missing = int(rules.length_at(stages)) - position
            self._journal.reopen_window(number, position, replaces=rules.on_anomaly == "replace")

    def _get_train_step(self, inputs: Any) -> Any:
        if not self._train_step_created:
            step = functools.partial(_reporting_step, self._history.key_generation)
            self._train_step_fn, self._train_step_input_partition_spec = (
                self._partitioner.partition(step, praxis_trees.get_shape_dtype(inputs), False)
            )
            self._train_step_created = True
        return super()._get_train_step(inputs)

    def _one_batch(self, step: int, *arguments: Any) -> tuple[Any, Outputs]:
        _, state, outputs = super().train_step(step, *arguments)
        if self._journal and self._has_begun and getattr(outputs, "report", None):
            feed = self._train_input
            self._journal.add(step, feed.number, feed.last, outputs.report)
        return state, outputs

    def _whole_window(
        self, step: int, state: Any, key: Any, inputs: Any, static_args: Any
    ) -> tuple[Any, Outputs]:
        """Runs batches until the optimizer steps. It waits once for all that a window lacks."""
        assert self._plan
        assert self._journal
        kept, all_valid, drawn = list[Outputs](), True, 0
        limits = [guard.limit + 1 for guard in self._plan.rules.guards if isinstance(guard, Stop)]
        most = max([_MOST_WINDOWS, *limits]) * self._plan.longest
        while drawn < most:
            done = []
            for _ in range(max(self._missing, 1)):
                inputs = self._next_inputs() if drawn else inputs
                state, outputs = self._one_batch(step, state, key, inputs, static_args)
                self._pending_train_losses.add_computation(outputs.loss)
                self._pending_train_losses.wait_for_next()
                done.append(outputs)
                drawn += 1
            statuses = self._journal.read()
            kept += [each for each, status in zip(done, statuses, strict=True) if status.kept]
            all_valid &= not any(status.num_anomalies for status in statuses)
            self._missing = statuses[-1].missing
            if statuses[-1].alarms > self._known_alarms:
                self._poll(state)
            if statuses[-1].stepped:
                return state, self._merged(step + 1, kept, outputs, all_valid)
            if statuses[-1].ended:
                kept.clear()
        reason = f"Training stopped: {drawn} batches in a row have made no optimizer step."
        self._stop(f"{reason} {self._remedy}")

    def _merged(self, step: int, kept: list[Outputs], last: Outputs, all_valid: bool) -> Outputs:
        handler = self._train_summary_handler
        uses = (handler.should_write, handler.should_accumulate, handler.should_log)
        in_full = any(use(step) for use in uses)
        outputs = _window_outputs.merged(kept, last, all_valid=all_valid, in_full=in_full)
        return _window_outputs.with_scalar(outputs, "batches_seen", self._train_input.number)

    def _next_inputs(self) -> Any:
        batch = self._train_input.get_next_padded()
        specs = self.train_input_partition_spec(batch)
        return self._partitioner.preprocess_inputs(self._train_input, batch, specs)

    def _poll(self, state: Any) -> None:
        self.write_anomalies()
        if (anomaly := last_anomaly(state.opt_states)) != self._logged:
            self._logged = anomaly
            logging.warning("paxclip: anomaly: %s", anomaly)
        if stop.count_alarms(state.opt_states) > self._known_alarms:
            self._stop(stop.explanation(state.opt_states, self._remedy))

    @property
    def _remedy(self) -> str:
        return (
            "Mend the data or the settings, or go back and pass over those batches with: "
            f"paxclip rewind {shlex.quote(str(self._log_dir))}"
        )

    def _stop(self, message: str) -> NoReturn:
        self.shutdown()  # Writes the summaries that show what happened.
        raise DeadRunError(message)


def _reporting_step(key_generation: int, task: Any, state: Any, key: Any, *arguments: Any) -> Any:
    """Pax's step, with the Learner's report among its outputs."""
    learner = task.learners[0]
    is_whole = isinstance(learner, Learner) and learner._plan.whole_windows
    # Pax folds its step into the key. That repeats within a whole window, and after a migration.
    if is_whole or key_generation:
        key = jax.random.fold_in(key, _LAST_INT32 - key_generation)
    if is_whole:
        key = jax.random.fold_in(key, layout.load(state.opt_states[0])[1].ledger.sub_batches)
    new, outputs = trainer_lib.train_step_single_learner(task, state, key, *arguments)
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
