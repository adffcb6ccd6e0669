"""The train program that reports anomalies and stops a dead run."""

from typing import Any

from absl import logging
from paxml import programs

from paxclip.learners import _intervals, _plan
from paxclip.optimizers._pax import Anomaly, checks, last_anomaly, stop


class TrainProgram(programs.SingleTaskTrainProgram):
    """Pax's train program, which also acts on the Learner's `stop_after` and `name_culprit`.

    It reads their state every `poll_interval_steps`, before each periodic checkpoint and at the
    end. That state is replicated, so all hosts raise `DeadRunError` at the same step.

    Args:
        poll_interval_steps: How many of Pax's steps pass between two looks at the state.

    Raises:
        DeadRunError: From `run`, after `stop_after` has set an alarm.
    """

    def __init__(self, *, poll_interval_steps: int = 20) -> None:
        super().__init__()
        checks.count("poll_interval_steps", poll_interval_steps)
        self._poll_interval_steps = poll_interval_steps
        self._known_alarms: int | None = None
        self._logged: Anomaly | None = None

    def setup(self, *args: Any, **kwargs: Any) -> None:
        """Pax's set-up, with a summary handler that knows skips and running counts."""
        super().setup(*args, **kwargs)
        if self._task.train.summary_accumulate_interval_steps:
            across_steps = _plan.window_length(self._task.learners[0].optimizer) > 1
            _intervals.Handler.convert(self._train_summary_handler, by_weight=across_steps)

    def run(self, state: Any, step: int) -> Any:
        """One step, and now and then a look at the guards."""
        if self._known_alarms is None:  # What a restored checkpoint holds is old news.
            self._known_alarms = stop.count_alarms(state.opt_states)
            self._logged = last_anomaly(state.opt_states)
        output = super().run(state, step)
        train, step = self._task.train, output.new_train_step
        intervals = (self._poll_interval_steps, train.save_interval_steps or 1)
        if step >= train.num_train_steps or any(step % interval == 0 for interval in intervals):
            self._poll(output.state.opt_states, self._known_alarms)
        return output

    def _poll(self, opt_states: Any, known_alarms: int) -> None:
        if (anomaly := last_anomaly(opt_states)) != self._logged:
            self._logged = anomaly
            logging.warning("paxclip: anomaly: %s", anomaly)
        if stop.count_alarms(opt_states) > known_alarms:
            self.shutdown()  # Writes the summaries that show what happened.
            stop.raise_if_stopped(opt_states, known_alarms=known_alarms)
