"""Stopping a run that skips everything."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paxclip.optimizers._base import checks
from paxclip.optimizers._base.stages import Record, TypedRecord, counted
from paxclip.optimizers._guards import culprit
from paxclip.optimizers._guards.protocol import Cause, Guard, Sample

_OVERFLOW = "an overflow at a loss scale that cannot fall"
# These stand in the place of a `Cause`, after a step that was clipped to almost nothing and after a
# sub-batch of weight 0. Saved states have no room for a count of those, so it goes down from there.
_CLIPPED_AWAY, _IDLE = -1, -2


class DeadRunError(RuntimeError):
    """Raised by `raise_if_stopped` after too many anomalies in a row."""


@dataclasses.dataclass(frozen=True)
class _Alarms(TypedRecord):
    MEMORY = ("streak", "sub_batch", "cause")

    sub_batches_in_a_row: jax.Array
    windows_in_a_row: jax.Array
    alarms: jax.Array
    """This only grows, so a host that looks every few steps misses no alarm."""
    streak: jax.Array
    """The length of the streak at the last alarm."""
    sub_batch: jax.Array
    """The number of the sub-batch at the last alarm."""
    cause: jax.Array
    """The cause of the last anomaly."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stop(Guard):
    """The guard that `stop_after` makes."""

    name: str
    limit: int
    needs_window_norms: bool = False

    def init(self) -> Record:
        return {key: jnp.zeros((), jnp.int32) for key in _Alarms.stored_keys().values()}

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        old = _Alarms.load(state)
        streak = jnp.where(sample.cause != Cause.NONE, counted(old.sub_batches_in_a_row), 0)
        new = old.replace(sub_batches_in_a_row=streak, cause=jnp.maximum(old.cause, _IDLE))
        return self._checked(new, streak, sample)

    def record_window(self, state: Record, sample: Sample) -> Record:
        # One bad sub-batch in every window also kills a run that uses "skip_window".
        old, bad = _Alarms.load(state), (sample.cause != Cause.NONE) | sample.spoiled
        streak = jnp.where(bad | sample.clipped_away, counted(old.windows_in_a_row), 0)
        cause = jnp.where(~bad & sample.clipped_away, _CLIPPED_AWAY, old.cause)
        return self._checked(old.replace(windows_in_a_row=streak, cause=cause), streak, sample)

    def record_idle(self, state: Record, sample: Sample, length: int | jax.Array) -> Record:
        """A sub-batch of weight 0 is no anomaly, but a run that gets nothing else is dead too."""
        old = _Alarms.load(state)
        streak = jnp.clip(_IDLE - old.cause, 0, 2**30) + 1
        new = old.replace(cause=_IDLE - streak)
        # One window of padding is usual at the end of the data, however long it is.
        return self._checked(new, jnp.where(streak <= length, 0, streak), sample)

    def _checked(self, record: _Alarms, streak: jax.Array, sample: Sample) -> Record:
        alarm = streak >= self.limit
        return record.replace(
            alarms=record.alarms + alarm,
            streak=jnp.where(alarm, streak, record.streak),
            sub_batch=jnp.where(alarm, sample.sub_batches, record.sub_batch),
            cause=jnp.where(sample.cause != Cause.NONE, sample.cause, record.cause),
        ).stored()


def stop_after(limit: int, *, name: str = "stop") -> Guard:
    """Makes a guard that sets an alarm in the state after `limit` anomalies in a row.

    The guard raises no exception. `raise_if_stopped` does that when it sees the alarm. Bad
    gradients are skipped before and after the alarm alike.

    A step also counts as lost if one of paxclip's clippers scales it to almost nothing: below a
    thousandth for an adaptive clipper, and below a millionth for a fixed one. The guard sees the
    clippers inside its own `accumulate` or Learner. Sub-batches of weight 0 count too, once they
    have filled more than a whole window.

    Args:
        limit: How many anomalous sub-batches in a row, or lost steps in a row, set the
            alarm.
        name: The prefix of this stage's metrics.

    Returns:
        A guard.

    Raises:
        ValueError: `limit` is not a positive integer.
    """
    checks.count("limit", limit)
    return Stop(name=name, limit=limit)


def alarms(state: optax.OptState) -> list[jax.Array]:
    """How many alarms each `stop_after` has set."""
    return [record.alarms for record in _Alarms.find(state).values()]


def count_alarms(state: optax.OptState) -> int:
    """How many alarms `stop_after` has set in all."""
    return sum(map(_number, alarms(state)))


def raise_if_stopped(state: optax.OptState, *, known_alarms: int = 0) -> None:
    """Raises `DeadRunError` if `stop_after` has set an alarm.

    This waits for the device, so call it every few steps, outside `jit`, and before saving.

    Args:
        state: A state that holds a `stop_after` guard.
        known_alarms: The metric `stop/alarms` of a restored state, to look past old alarms.

    Raises:
        DeadRunError: There are more alarms than `known_alarms`.
        ValueError: The state has no `stop_after` guard.
    """
    if not alarms(state):
        raise ValueError("The state has no stop_after() guard: pass one as guard=.")
    if count_alarms(state) > known_alarms:
        remedy = (
            "Mend the data or the settings and resume; if the weights themselves have diverged, "
            "resume from an earlier checkpoint."
        )
        raise DeadRunError(explanation(state, remedy))


def explanation(
    state: optax.OptState, remedy: str, place: Callable[[int], str] = culprit.by_count
) -> str:
    """What has set the last alarm, and what to do.

    `remedy` is that for anomalies. `place` names a sub-batch, given its count over the run.
    """
    record = max(_Alarms.find(state).values(), key=lambda alarm: _number(alarm.sub_batch))
    cause, streak, sub_batch = map(_number, (record.cause, record.streak, record.sub_batch))
    if cause == _CLIPPED_AWAY:
        return (
            f"Training stopped: {streak} steps in a row were clipped to almost nothing, up to "
            f"{place(sub_batch)}. Raise the clipper's threshold or mend its rule; if the "
            "weights have diverged, resume from an earlier checkpoint."
        )
    if cause <= _IDLE:
        return (
            f"Training stopped: {streak} sub-batches in a row had nothing to learn from, up to "
            f"{place(sub_batch)}. The last had a loss weight of 0: mend the data or its masks."
        )
    last = culprit.WORDS.get(Cause(cause), _OVERFLOW)
    if anomaly := culprit.last_anomaly(state):
        last = culprit.described(anomaly, place)
    return (
        f"Training stopped: {streak} anomalies in a row, up to {place(sub_batch)}. The last "
        f"anomaly was {last}. {remedy}"
    )


def _number(value: jax.Array) -> int:
    """A replicated scalar, with or without pmap's leading axis."""
    return int(np.asarray(value).flat[0])
