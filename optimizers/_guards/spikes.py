"""Rejecting gradients that are rare or enormous, and keeping those that keep coming."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._guards import history as histories
from paxclip.optimizers._guards.history import History, median, spread
from paxclip.optimizers._guards.protocol import Cause, Guard, Sample

# A moderate spike is at least this many times the usual norm, and an enormous one more than that.
_MODERATE, _ENORMOUS = math.log(3), math.log(50)
# Faults may outnumber the first norms, or be the first, so those are also held to a fixed limit. A
# run whose usual norm is larger loses only its warm-up.
_EARLY_LIMIT = 1e10
# Norms cannot tell moderate faults from a second source of data, so only this many are skipped.
# One more is allowed after every `_REFILL` values. That is a prime, so that the skips do not keep
# falling on a source that comes in a fixed rhythm.
_BUDGET, _REFILL = 8, 1499
# High values that make up this share of the history are part of the data.
_COMMON, _COMMON_IF_ENORMOUS = 0.25, 0.45
# Only this many values of a burst count towards the first share.
_BURST = 3
# The least deviations, as shares of the median. In a very steady run a harmless ripple would
# otherwise be a spike.
_LEAST_OF_NORM, _LEAST_OF_LOSS = 0.05, 1e-3
_ACCEPT_AFTER = 48
"""The most that `accept_after` is by default. The shipped experiments stop after 100 anomalies."""


class _Reasons(NamedTuple):
    """The reasons to reject a value."""

    certain: jax.Array | bool
    on_budget: jax.Array | bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spikes(Guard):
    name: str
    needs_window_norms: bool
    """Whether it judges windows. Otherwise it judges sub-batches."""
    sigmas: float
    history: int
    warmup: int
    accept_after: int
    strict: bool
    published_rule: bool

    def init(self) -> Record:
        watched = ["_norm", "_loss"] if self.needs_window_norms else ["_norm"]
        return {key: histories.empty(self.history) for key in watched}

    def reject_sub_batch(self, state: Record, sample: Sample) -> jax.Array | bool:
        return not self.needs_window_norms and jnp.logical_or(*self._reasons(state, sample))

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        return state if self.needs_window_norms else self._remember(state, sample)

    def reject_window(self, state: Record, sample: Sample) -> jax.Array | bool:
        return self.needs_window_norms and jnp.logical_or(*self._reasons(state, sample))

    def record_window(self, state: Record, sample: Sample) -> Record:
        return self._remember(state, sample) if self.needs_window_norms else state

    def _reasons(self, state: Record, sample: Sample) -> _Reasons:
        norms = History.load(state["_norm"])
        is_high_loss = "_loss" in state and self._is_high_loss(History.load(state["_loss"]), sample)
        if self.published_rule:
            return _Reasons(self._is_above_mean(norms, sample.norm) | is_high_loss)
        logs, log_norm = norms.log_norms(sample.norm, sample.weight)
        is_warm = self._is_warm(norms.seen, logs)
        # A long sub-batch counts for more, but its norm must be enormous as it stands.
        is_large = jnp.log(sample.norm) > _usual(jnp.log(norms.values)) + _ENORMOUS
        is_enormous = is_large & self._is_enormous(logs, log_norm)
        is_early = norms.seen < min(self.warmup, self.accept_after)
        is_enormous |= is_early & (sample.norm > _EARLY_LIMIT)
        is_high = is_warm & self._stands_out(logs, log_norm, _LEAST_OF_NORM)
        if self.strict:
            return _Reasons(is_enormous | is_high | is_high_loss)
        # A rare short sub-batch may be all noise, whatever the others show.
        steadied = jnp.log(sample.norm * norms.steadiness(sample.weight) / median(norms.values))
        is_moderate = (is_high & (steadied >= _MODERATE)) | is_high_loss
        return _Reasons(is_enormous, is_moderate & ~is_enormous & (norms.skips < _BUDGET))

    def _is_high_loss(self, past: History, sample: Sample) -> jax.Array | bool:
        if sample.loss is None:
            return False
        if self.published_rule:
            return self._is_above_mean(past, sample.loss)
        middle = median(past.values)
        steadied = middle + (sample.loss - middle) * past.steadiness(sample.weight)
        is_high = self._stands_out(past.values, steadied, _LEAST_OF_LOSS * jnp.abs(middle))
        return self._is_warm(past.seen, past.values) & is_high & (middle != 0)

    def _is_warm(self, count: jax.Array, past: jax.Array) -> jax.Array:
        is_enough = jnp.sum(~jnp.isnan(past)) >= min(self.warmup, self.history // 2)
        return (count >= self.warmup) & is_enough

    def _is_above_mean(self, past: History, value: jax.Array) -> jax.Array:
        unit = jnp.nanmax(jnp.abs(past.values))  # The squares could overflow in any other.
        scaled = past.values / unit
        limit = jnp.nanmean(scaled) + self.sigmas * jnp.nanstd(scaled, ddof=1)
        return self._is_warm(past.seen, past.values) & (value / unit > limit)

    def _stands_out(self, past: jax.Array, value: jax.Array, least: jax.Array | float) -> jax.Array:
        """Whether `value` is many deviations above the usual level, and of no accepted level."""
        middle, deviation = spread(past, least)
        margin = self.sigmas * deviation
        new_middle, new_deviation = spread(past[: self.accept_after], deviation)
        is_raised = past > middle + margin / 2
        fits_recent = value <= new_middle + self.sigmas * new_deviation
        is_new_level = is_raised[: self.accept_after].all() & fits_recent
        alike = is_raised & (past >= value - margin)
        in_burst = jnp.stack([jnp.roll(alike, -i) for i in range(1, _BURST + 1)]).all(0)
        is_common = jnp.sum(alike & ~in_burst) >= max(_COMMON * self.history, _BURST + 1)
        return (value > middle + margin) & ~is_new_level & ~is_common

    def _is_enormous(self, logs: jax.Array, log_norm: jax.Array) -> jax.Array:
        """The same with a fixed factor in place of the deviations."""
        limit = _usual(logs) + _ENORMOUS
        is_raised = logs > limit - _MODERATE
        fits_recent = log_norm <= median(logs[: self.accept_after]) + _ENORMOUS
        is_new_level = is_raised[: self.accept_after].all() & fits_recent
        alike = jnp.sum(is_raised & (logs >= log_norm - _ENORMOUS))
        is_common = alike >= _COMMON_IF_ENORMOUS * jnp.sum(~jnp.isnan(logs))
        return (log_norm > limit) & ~is_new_level & ~is_common

    def _remember(self, state: Record, sample: Sample) -> Record:
        """Rejected values enter too. They hardly move a median, and they show a lasting change."""
        norms = History.load(state["_norm"])
        is_spent = self._reasons(state, sample).on_budget & (sample.cause == Cause.SPIKE)
        is_refilled = (norms.seen % _REFILL == 0) & (norms.skips > 0)
        skips = jnp.minimum(norms.skips, _BUDGET) + is_spent - is_refilled
        state = dict(state)
        for key, value in (("_norm", sample.norm), ("_loss", sample.loss)):
            if key in state and value is not None:
                sound = jnp.isfinite(value) & jnp.isfinite(sample.weight) & (sample.weight > 0)
                sound &= (value != 0) | (key == "_loss") | self.published_rule
                entered = histories.entered(state[key], value, sample.weight, skips)
                state[key] = trees.select(sound, entered, state[key])
        return state


def _usual(logs: jax.Array) -> jax.Array:
    """The middle of the lowest level that is common. Faults and larger sources leave it alone."""
    low = jnp.nanquantile(logs, 0.25, method="lower")
    return median(jnp.where(logs <= low + _ENORMOUS / 2, logs, jnp.nan))


def skip_spikes(
    *,
    level: str = "sub_batch",
    strict: bool = False,
    sigmas: float | None = None,
    history: int = 128,
    warmup: int | None = None,
    accept_after: int | None = None,
    published_rule: bool = False,
    name: str = "spikes",
) -> Guard:
    """Makes a guard that skips what is rare or enormous, and trains on what keeps coming.

    A norm above 50 times the usual one is enormous, and is rejected unless such norms last. A
    moderate spike is at least 3 times the usual norm, and stands out by `sigmas`. The guard rejects
    8 of those, and then about one in 1,500 sub-batches, so it cannot shut out a source of data.

    Args:
        level: `"sub_batch"` judges each sub-batch's norm, so the rest of its window trains.
            `"window"` judges the window's norm and loss, and skips the whole step.
        strict: Reject all that stands out by `sigmas`, however often it comes. This is for data
            that is known to hold junk. It also shuts out a rare, clean source with larger norms.
        sigmas: How many standard deviations above the median the logarithm of a spike lies. The
            default is 4, or 6 under `published_rule`.
        history: How many sub-batches or windows the statistics span.
        warmup: How many to see before rejecting a moderate spike, or any under `published_rule`.
            The default is half of `history`, and at most 16 unless `published_rule` is set.
        accept_after: After this many high values in a row, their level is accepted for as long as
            it lasts. The default is 3/8 of `history`, and at most 48. Keep it below the limit of
            `stop_after`.
        published_rule: Use OLMo-core's rule, which goes by the plain mean and standard deviation.
            One spike then hides the next ones. It has no budget, and no `accept_after`.
        name: The name of this stage.

    Returns:
        A guard.

    Raises:
        ValueError: `level` is unknown, `history` is below 4, `warmup` is below 2, or
            `accept_after` is not between 1 and half of `history`.
    """
    if level not in ("sub_batch", "window"):
        raise ValueError(f"level={level!r} is not valid: use 'sub_batch' or 'window'.")
    checks.flag("strict", strict)
    checks.flag("published_rule", published_rule)
    checks.count("history", history, least=4, most=histories.LONGEST)
    if sigmas is None:
        sigmas = 6 if published_rule else 4
    if warmup is None:
        warmup = history // 2 if published_rule else min(history // 2, 16)
    if accept_after is None:
        accept_after = min(max(3 * history // 8, 2), _ACCEPT_AFTER)
    checks.between("sigmas", sigmas, 0)
    checks.count("warmup", warmup, least=2, most=histories.LONGEST)
    checks.count("accept_after", accept_after)
    if 2 * accept_after > history:
        raise ValueError(
            f"accept_after={accept_after} is too late, because the median follows a change after "
            f"half of history={history}: raise history to {2 * accept_after} or more."
        )
    return _Spikes(
        name=name,
        needs_window_norms=level == "window",
        sigmas=sigmas,
        history=history,
        warmup=warmup,
        accept_after=accept_after,
        strict=strict,
        published_rule=published_rule,
    )
