"""The spike guard's memory of recent values, and statistics of it that outliers do not move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base.stages import Record

# The median distance from the median, times this, is a normal distribution's standard deviation.
_TO_SIGMA = 1.4826
# Log weights must differ by about the root of this before they say much about the slope.
_PRIOR = 0.1
# Saved states have one integer for a history. Its bits from this one up count the recent skips.
_SKIP = 2**27
LONGEST = _SKIP // 2


class History(NamedTuple):
    """Recent values, with the newest first. NaN marks a place that is empty."""

    values: jax.Array
    weights: jax.Array
    seen: jax.Array
    """How many values have entered. It goes back by whole turns before it would overflow."""
    skips: jax.Array
    """How much of the budget for skips is spent."""

    @classmethod
    def load(cls, ring: Record) -> "History":
        """Reads what `entered` has stored."""
        skips, count = jnp.divmod(ring["count"], _SKIP)
        length = len(ring["values"])
        # Old XLA gets `jnp.roll` wrong if the state is sharded.
        order = (count - 1 - jnp.arange(length, dtype=count.dtype)) % length
        values, weights = (jnp.asarray(ring[key])[order] for key in ("values", "weights"))
        values, weights = (jnp.where(weights > 0, column, jnp.nan) for column in (values, weights))
        return cls(values, weights, count, skips)

    def steadiness(self, weight: jax.Array) -> jax.Array:
        """Noise grows as 1 / sqrt(weight). This factor takes that out of a short one's value."""
        return jnp.sqrt(jnp.minimum(weight / median(self.weights), 1))

    def log_norms(self, norm: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logarithms of the past norms and of `norm`, as they would be at one weight."""
        # A norm of 0 says nothing about the scale of the others.
        logs = jnp.log(jnp.where(self.values > 0, self.values, jnp.nan))
        sizes = jnp.log(self.weights)
        slope, largest = _slope(logs, sizes), jnp.nanmax(sizes)
        latest = jnp.log(norm) - slope * jnp.minimum(jnp.log(weight) - largest, 0)
        return logs - slope * (sizes - largest), latest


def empty(length: int) -> Record:
    """The ring in which a history is stored."""
    slots = {key: jnp.zeros(length, jnp.float32) for key in ("values", "weights")}
    return slots | {"count": jnp.zeros((), jnp.int32)}


def entered(ring: Record, value: jax.Array, weight: jax.Array, skips: jax.Array) -> Record:
    """The ring with `value` in the place of its oldest."""
    length, count = len(ring["values"]), ring["count"] % _SKIP
    slot = jnp.arange(length) == count % length
    count += jnp.where(count < _SKIP - 1, 1, 1 - LONGEST // length * length)
    return {
        "values": jnp.where(slot, value, ring["values"]),
        "weights": jnp.where(slot, weight, ring["weights"]),
        "count": skips * _SKIP + count,
    }


def median(values: jax.Array) -> jax.Array:
    """The middle value, or the lower of the two."""
    return jnp.nanquantile(values, 0.5, method="lower")


def spread(values: jax.Array, least: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """The median, and an estimate of the standard deviation."""
    middle = median(values)
    return middle, jnp.maximum(_TO_SIGMA * jnp.nanmedian(jnp.abs(values - middle)), least)


def _slope(logs: jax.Array, sizes: jax.Array) -> jax.Array:
    """How the log norm changes with the log weight: -1/2 for pure noise, and 0 for pure signal.

    This compares the lighter sub-batches with the heavier. Where they hardly differ, it is -1/2.
    """
    is_light = sizes < jnp.nanmean(sizes)
    rise, run = (
        jnp.nan_to_num(
            median(jnp.where(is_light, jnp.nan, x)) - median(jnp.where(is_light, x, jnp.nan))
        )
        for x in (logs, sizes)
    )
    return jnp.clip((rise * run - _PRIOR / 2) / (run**2 + _PRIOR), -0.5, 0)
