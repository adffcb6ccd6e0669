"""Rejecting gradients that stand out from the recent ones."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, stages, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._guards.protocol import Guard, Sample

# The median distance from the median, times this, is a normal distribution's standard deviation.
_TO_SIGMA = 1.4826
# The least deviations, as shares of the median. In a very steady run a harmless ripple would
# otherwise be a spike.
_LEAST_OF_NORM, _LEAST_OF_LOSS = 0.05, 1e-3
# High values that make up this share of the history, and not as one burst, are part of the data.
_COMMON = 0.25
# Only this many values of a burst count towards that share.
_BURST = 3
# The most that `accept_after` is by default. The shipped experiments stop after 100 anomalies.
_LATEST = 50
# Log weights must differ by about the root of this before they say much about the slope.
_PRIOR = 0.1


class _Past(NamedTuple):
    """A history, with its newest value first. NaN marks a place that is empty."""

    values: jax.Array
    weights: jax.Array

    @classmethod
    def of(cls, series: Record) -> "_Past":
        values, weights = (jnp.roll(series[k], -series["count"])[::-1] for k in cls._fields)
        return cls(*(jnp.where(weights > 0, each, jnp.nan) for each in (values, weights)))

    def steadiness(self, weight: jax.Array) -> jax.Array:
        """Noise grows as 1 / sqrt(weight). This factor takes that out of a short one's loss."""
        return jnp.sqrt(jnp.minimum(weight / _median(self.weights), 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spikes(Guard):
    name: str
    needs_sub_batch_norms: bool
    needs_window_norms: bool
    sigmas: float
    history: int
    warmup: int
    accept_after: int
    published_rule: bool

    def init(self) -> Record:
        def series() -> Record:
            slots = {key: jnp.zeros(self.history, jnp.float32) for key in _Past._fields}
            return slots | {"count": jnp.zeros((), jnp.int32)}

        watched = ["_norm"] if self.needs_sub_batch_norms else ["_norm", "_loss"]
        return {key: series() for key in watched}

    def reject_sub_batch(self, state: Record, sample: Sample) -> jax.Array | bool:
        return self.needs_sub_batch_norms and self._high_norm(state["_norm"], sample)

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        return self._remember(state, sample) if self.needs_sub_batch_norms else state

    def reject_window(self, state: Record, sample: Sample) -> jax.Array | bool:
        if self.needs_sub_batch_norms:
            return False
        return self._high_norm(state["_norm"], sample) | self._high_loss(state["_loss"], sample)

    def record_window(self, state: Record, sample: Sample) -> Record:
        return state if self.needs_sub_batch_norms else self._remember(state, sample)

    def _high_norm(self, series: Record, sample: Sample) -> jax.Array:
        past = _Past.of(series)
        if self.published_rule:
            return self._is_warm(series, past.values) & self._above_mean(past.values, sample.norm)
        # A norm of 0 says nothing about the scale of the others.
        logs = jnp.log(jnp.where(past.values > 0, past.values, jnp.nan))
        sizes, own_size = jnp.log(past.weights), jnp.log(sample.weight)
        slope, largest = _slope(logs, sizes), jnp.nanmax(sizes)
        logs -= slope * (sizes - largest)
        own = jnp.log(sample.norm) - slope * jnp.minimum(own_size - largest, 0)
        return self._is_warm(series, logs) & self._stands_out(logs, own, _LEAST_OF_NORM)

    def _high_loss(self, series: Record, sample: Sample) -> jax.Array | bool:
        if sample.loss is None:
            return False
        past = _Past.of(series)
        if self.published_rule:
            return self._is_warm(series, past.values) & self._above_mean(past.values, sample.loss)
        median = _median(past.values)
        own = median + (sample.loss - median) * past.steadiness(sample.weight)
        least = _LEAST_OF_LOSS * jnp.abs(median)
        is_high = self._stands_out(past.values, own, least) & (median != 0)
        return self._is_warm(series, past.values) & is_high

    def _is_warm(self, series: Record, past: jax.Array) -> jax.Array:
        is_enough = jnp.sum(~jnp.isnan(past)) >= min(self.warmup, self.history // 2)
        is_warm: jax.Array = (series["count"] >= self.warmup) & is_enough
        return is_warm

    def _above_mean(self, past: jax.Array, value: jax.Array) -> jax.Array:
        unit = jnp.nanmax(jnp.abs(past))  # The squares could overflow in any other.
        limit = jnp.nanmean(past / unit) + self.sigmas * jnp.nanstd(past / unit, ddof=1)
        return value / unit > limit

    def _stands_out(self, past: jax.Array, value: jax.Array, least: jax.Array | float) -> jax.Array:
        """Whether `value` is far above the usual level, and neither a new level nor a second."""
        median, deviation = _spread(past, least)
        margin = self.sigmas * deviation
        is_raised = past > median + margin / 2

        new_median, new_deviation = _spread(past[: self.accept_after], deviation)
        is_lasting = is_raised[: self.accept_after].all()
        fits_new_level = is_lasting & (value <= new_median + self.sigmas * new_deviation)

        alike = is_raised & (past >= value - margin)
        in_burst = jnp.stack([jnp.roll(alike, -i) for i in range(1, _BURST + 1)]).all(0)
        is_common = jnp.sum(alike & ~in_burst) >= max(_COMMON * self.history, _BURST + 1)
        return (value > median + margin) & ~fits_new_level & ~is_common

    def _remember(self, state: Record, sample: Sample) -> Record:
        """Rejected values enter too. They hardly move a median, and they show a lasting change."""
        state = dict(state)
        for key, value in (("_norm", sample.norm), ("_loss", sample.loss)):
            if key in state and value is not None:
                series = state[key]
                slot = jnp.arange(self.history) == series["count"] % self.history
                entered = {
                    "values": jnp.where(slot, value, series["values"]),
                    "weights": jnp.where(slot, sample.weight, series["weights"]),
                    "count": stages.next_place(series["count"], self.history),
                }
                sound = jnp.isfinite(value) & jnp.isfinite(sample.weight) & (sample.weight > 0)
                sound &= (value != 0) | (key == "_loss") | self.published_rule
                state[key] = trees.select(sound, entered, series)
        return state


def _median(values: jax.Array) -> jax.Array:
    return jnp.nanquantile(values, 0.5, method="lower")


def _slope(logs: jax.Array, sizes: jax.Array) -> jax.Array:
    """How the log norm changes with the log weight: -1/2 for pure noise, and 0 for pure signal.

    This compares the lighter sub-batches with the heavier. Where they hardly differ, it is -1/2.
    """
    is_light = sizes < jnp.nanmean(sizes)
    rise, run = (
        jnp.nan_to_num(
            _median(jnp.where(is_light, jnp.nan, each))
            - _median(jnp.where(is_light, each, jnp.nan))
        )
        for each in (logs, sizes)
    )
    return jnp.clip((rise * run - _PRIOR / 2) / (run**2 + _PRIOR), -0.5, 0)


def _spread(values: jax.Array, least: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """The median, and an estimate of the standard deviation that outliers do not move."""
    median = _median(values)
    return median, jnp.maximum(_TO_SIGMA * jnp.nanmedian(jnp.abs(values - median)), least)


def skip_spikes(
    *,
    level: str = "sub_batch",
    sigmas: float = 6,
    history: int = 128,
    warmup: int | None = None,
    accept_after: int | None = None,
    published_rule: bool = False,
    name: str = "spikes",
) -> Guard:
    """Makes a guard that rejects values far above the median of the recent ones.

    Norms are compared by their logarithms, so their scale does not matter.

    Args:
        level: `"sub_batch"` judges each sub-batch's norm, so the rest of its window trains.
            `"window"` judges the window's norm and loss, and skips the whole step.
        sigmas: How many standard deviations above the median a spike begins.
        history: How many sub-batches or windows the statistics span.
        warmup: How many to see before rejecting any. The default is half of `history`.
        accept_after: After this many high values in a row, their level is accepted for as long as
            it lasts. The default is a tenth of `history`, from 2 to 50. Keep it below the limit of
            `stop_after`.
        published_rule: Use OLMo-core's rule, which goes by the plain mean and standard deviation.
            One spike then hides the next ones, and `accept_after` does not apply.
        name: The name of this stage.

    Returns:
        A guard.

    Raises:
        ValueError: `level` is unknown, `history` is below 4, `warmup` is below 2, or
            `accept_after` is not between 1 and half of `history`.
    """
    if level not in ("sub_batch", "window"):
        raise ValueError(f"level={level!r} is not valid: use 'sub_batch' or 'window'.")
    checks.between("sigmas", sigmas, 0)
    checks.count("history", history, least=4)
    warmup = history // 2 if warmup is None else warmup
    checks.count("warmup", warmup, least=2)
    if accept_after is None:
        accept_after = min(max(round(history / 10), 2), _LATEST)
    checks.count("accept_after", accept_after)
    if 2 * accept_after > history:
        raise ValueError(
            f"accept_after={accept_after} is too late, because the median follows a change after "
            f"half of history={history}: raise history to {2 * accept_after} or more."
        )
    return _Spikes(
        name=name,
        needs_sub_batch_norms=level == "sub_batch",
        needs_window_norms=level == "window",
        sigmas=sigmas,
        history=history,
        warmup=warmup,
        accept_after=accept_after,
        published_rule=published_rule,
    )
