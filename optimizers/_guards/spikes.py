"""Rejecting gradients that stand out from the recent ones."""

import dataclasses

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._guards.protocol import Guard, Sample

# Past values this many times the median are left out of the mean and the deviation. Otherwise
# one 1000-fold spike would hide the next ones for as long as it stayed in the history.
_OUTLIER = 10
# Once they make up more than this share, they are the data and count again.
_RARE = 0.1
# The least deviation, as a share of the mean, so that rounding is no spike in a constant series.
_LEAST_DEVIATION = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spikes(Guard):
    name: str
    needs_sub_batch_norms: bool
    sigmas: float
    history: int
    warmup: int

    def init(self) -> Record:
        def series() -> Record:
            slots = {key: jnp.zeros(self.history, jnp.float32) for key in ("values", "weights")}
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
        past = series["values"] * _steadiness(series, series["weights"])
        mean, margin = self._statistics(series, past)
        return sample.norm * _steadiness(series, sample.weight) > mean + margin

    def _high_loss(self, series: Record, sample: Sample) -> jax.Array | bool:
        if sample.loss is None:
            return False
        mean, margin = self._statistics(series, series["values"])
        return (sample.loss - mean) * _steadiness(series, sample.weight) > margin

    def _statistics(self, series: Record, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean, and how far above it a spike begins: infinitely far while warming up."""
        filled = series["weights"] > 0
        ordered = jnp.sort(jnp.where(filled, jnp.abs(values), jnp.inf))
        median = ordered[filled.sum() // 2]
        usual = filled & (jnp.abs(values) <= _OUTLIER * median)
        usual = jnp.where(usual.sum() < (1 - _RARE) * filled.sum(), filled, usual)
        count = jnp.maximum(usual.sum(), 2)
        mean = jnp.sum(values, where=usual) / count
        deviation = jnp.sqrt(jnp.sum(jnp.square(values - mean), where=usual) / (count - 1))
        margin = self.sigmas * jnp.maximum(deviation, _LEAST_DEVIATION * jnp.abs(mean))
        return mean, jnp.where((series["count"] >= self.warmup) & (median > 0), margin, jnp.inf)

    def _remember(self, state: Record, sample: Sample) -> Record:
        """Rejected values enter too: that is how a lasting change comes to be accepted."""
        state = dict(state)
        for key, value in (("_norm", sample.norm), ("_loss", sample.loss)):
            if key in state and value is not None:
                series = state[key]
                slot = jnp.arange(self.history) == series["count"] % self.history
                entered = {
                    "values": jnp.where(slot, value, series["values"]),
                    "weights": jnp.where(slot, sample.weight, series["weights"]),
                    "count": series["count"] + 1,
                }
                sound = jnp.isfinite(value) & jnp.isfinite(sample.weight) & (sample.weight > 0)
                state[key] = trees.select(sound, entered, series)
        return state


def _steadiness(series: Record, weight: jax.Array) -> jax.Array:
    """Noise grows as 1 / sqrt(weight). This factor takes that out of a short sub-batch."""
    weights = series["weights"]
    typical = weights.sum() / jnp.maximum((weights > 0).sum(), 1)
    return jnp.sqrt(jnp.clip(weight / jnp.where(typical > 0, typical, 1), 0, 1))


def skip_spikes(
    *,
    level: str = "sub_batch",
    sigmas: float = 6,
    history: int = 128,
    warmup: int | None = None,
    name: str = "spikes",
) -> Guard:
    """Makes a guard that rejects values far above the mean of the recent ones.

    A lasting change of level is accepted after about a tenth of `history`.

    Args:
        level: `"sub_batch"` judges each sub-batch's norm, so the rest of its window trains.
            `"window"` judges the window's norm and loss, and skips the whole step.
        sigmas: How many standard deviations above the mean a spike begins.
        history: How many sub-batches or windows the statistics span.
        warmup: How many to see before rejecting any. The default is half of `history`.
        name: The name of this stage.

    Returns:
        A guard.

    Raises:
        ValueError: `level` is unknown, `history` is below 4, or `warmup` is below 2.
    """
    if level not in ("sub_batch", "window"):
        raise ValueError(f"level={level!r} is not valid: use 'sub_batch' or 'window'.")
    checks.between("sigmas", sigmas, 0)
    checks.count("history", history, least=4)
    warmup = history // 2 if warmup is None else warmup
    checks.count("warmup", warmup, least=2)
    return _Spikes(
        name=name,
        needs_sub_batch_norms=level == "sub_batch",
        sigmas=sigmas,
        history=history,
        warmup=warmup,
    )
