"""What the host does for one of Pax's steps, in each mode."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from paxml import trainer_lib
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState

from paxclip.learners._learner import summaries
from paxclip.learners._learner.learner import Learner
from paxclip.learners._learner.reports import Outputs, on_host
from paxclip.learners._modes.across_steps import AcrossSteps
from paxclip.learners._modes.looping import WholeWindows
from paxclip.learners._program import windows
from paxclip.learners._program.feed import Feed
from paxclip.learners._program.journal import Journal
from paxclip.learners._stock.train_step import Batches
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.ledger import Ledger

# Even without `stop_after`, a step gives up after this many windows' worth of batches.
_MOST_WINDOWS = 100
_LAST_INT32 = 2**31 - 1
_Result = tuple[TrainState, Outputs]
CompiledStep = Callable[..., _Result]


class Host(NamedTuple):
    """What the train program does for its driver."""

    run_step: Callable[..., tuple[int, TrainState, Outputs]]
    """Pax's own `train_step`."""
    partition: Callable[[Tree], tuple[CompiledStep, Tree]]
    """Makes a step for inputs of these shapes."""
    rows: int
    """Those of one batch, over all hosts."""
    draw: Callable[[], Tree]
    """The next one, as it lies on the devices."""
    writes_summaries: Callable[[int], bool]
    on_alarms: Callable[[TrainState, int], None]
    """Takes the state, and how many alarms it holds."""
    give_up: Callable[[str], NoReturn]


class Driver:
    """One batch makes one step. `learner` is `None` where it is not paxclip's."""

    def __init__(self, host: Host, learner: Any, journal: Any, key_generation: int) -> None:
        self._host, self._learner, self._generation = host, learner, key_generation
        self._journal: Journal = journal
        self._feed: Any = None

    def begin(self, state: TrainState, feed: Feed) -> TrainState:
        """Takes up a state that has had the feed's batches so far, and returns it."""
        self._feed = feed
        return state

    def step(self, step: int, state: TrainState, *arguments: Tree) -> _Result:
        """Returns the next state and the outputs."""
        _, state, outputs = self._host.run_step(step, state, *arguments)
        if self._feed and (report := getattr(outputs, "report", None)):
            self._journal.add(step, [self._feed.drawn], report)
        return state, outputs

    def traced(self, task: SingleTask, state: TrainState, key: jax.Array, *rest: Tree) -> _Result:
        """Pax's step, with the Learner's report among its outputs."""
        if self._generation:  # Pax folds its step into the key, and that repeats after a migration.
            key = jax.random.fold_in(key, _LAST_INT32 - self._generation)
        return _reporting(task, state, key, *rest)


class _OfSubBatches(Driver):
    """One batch makes one of Pax's steps, and several of those a window."""

    def begin(self, state: TrainState, feed: Feed) -> TrainState:
        replaces = self._learner._settings.rules.on_anomaly == "replace"
        position = int(on_host(_ledger(state).position))
        self._journal.reopen_window(feed.number, position, replaces=replaces)
        return super().begin(state, feed)

    def step(self, step: int, state: TrainState, *arguments: Tree) -> _Result:
        state, outputs = super().step(step, state, *arguments)
        if self._host.writes_summaries(step + 1):
            self._journal.read()
            if (loss := self._journal.window_loss) is not None:
                outputs.summary_tensors[summaries.key("window_loss")] = np.float64(loss)
        return state, outputs


class _OfWindows(Driver):
    """Several batches make one step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lengths = self._learner.optimizer._lengths(self._host.rows)
        self._steps: dict[int, CompiledStep] = {}
        self._optimizer_steps = 0

    def begin(self, state: TrainState, feed: Feed) -> TrainState:
        self._optimizer_steps = int(on_host(_ledger(state).optimizer_steps))
        return super().begin(windows.without_open_window(state), feed)

    def step(self, step: int, state: TrainState, *arguments: Tree) -> _Result:
        """Runs windows until the optimizer steps. Fresh batches take the places of bad ones."""
        (key, first, static_args), host, settings = arguments, self._host, self._learner._settings
        length = self._lengths(self._optimizer_steps)
        window, all_valid, count = [(first, self._feed.drawn)], True, 1
        limits = [limit + 1 for limit in settings.rules.stop_limits]
        most = max([_MOST_WINDOWS, *limits]) * max(self._lengths.counts)
        while True:
            count += length - len(window)
            window += [(host.draw(), self._feed.drawn) for _ in range(length - len(window))]
            given, drawn = zip(*window, strict=True)
            windows.check(drawn, exact=settings.weighing.exact)
            if length not in self._steps:
                self._steps[length], _ = host.partition(given)
            state, outputs = self._steps[length](state, key, given, static_args)
            assert outputs.report
            self._journal.add(step, drawn, outputs.report)
            (status,) = self._journal.read()
            all_valid &= not status.num_anomalies
            host.on_alarms(state, status.alarms)
            if status.stepped:
                self._optimizer_steps += 1
                return state, windows.described(outputs, drawn[-1].number, all_valid=all_valid)
            if count >= most:
                host.give_up(f"{count} batches in a row have made no optimizer step")
            is_sound = on_host(outputs.report.judged.causes) == 0
            window = [] if status.ended else list(itertools.compress(window, is_sound))

    def traced(self, task: SingleTask, state: TrainState, key: jax.Array, *rest: Tree) -> _Result:
        # Pax's step stands still where a window is run again, and the count of batches does not.
        key = jax.random.fold_in(key, _LAST_INT32 - self._generation)
        key = jax.random.fold_in(key, _ledger(state).sub_batches)
        new, outputs = _reporting(task, state, key, Batches(rest[0]), *rest[1:])
        if outputs.report is None:
            raise ValueError(
                f"{type(self._learner).__name__} does not run paxclip's update_states in the train "
                "step itself, which whole windows need: call super().update_states there."
            )
        step = state.step + _ledger(new).stepped.astype(state.step.dtype)
        return new.replace(step=step), outputs


def choose(host: Host, learner: Learner | None, journal: Journal | None, generation: int) -> Driver:
    """The driver for a learner's mode."""
    kinds: dict[type, type[Driver]] = {AcrossSteps: _OfSubBatches, WholeWindows: _OfWindows}
    kind = kinds.get(type(learner and learner._settings.mode), Driver)
    return kind(host, learner, journal, generation)


def _ledger(state: TrainState) -> Ledger:
    return layout.load(state.opt_states[0])[1].ledger


def _reporting(task: SingleTask, *arguments: Tree) -> _Result:
    new, outputs = trainer_lib.train_step_single_learner(task, *arguments)
    learner = task.learners[0]
    report = learner._handover.report.take() if isinstance(learner, Learner) else None
    return new, Outputs(**vars(outputs), report=report)
