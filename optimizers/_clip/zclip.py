"""ZClip: Kumar et al., arXiv 2504.02507."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import Record, TypedRecord
from paxclip.optimizers._clip.whole import clip_by_rule

_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Memory(TypedRecord):
    """What ZClip keeps between steps."""

    count: jax.Array
    """First it counts the warm-up. Beyond that it is the pressure of spikes."""
    mean: jax.Array
    variance: jax.Array

    def is_cap(self, threshold: jax.Array) -> jax.Array:
        """Whether the last threshold was `max_norm`. The rule's own is never so low."""
        return threshold < self.mean / 2


def _first_memory() -> Record:
    return Memory(jnp.zeros((), jnp.int32), jnp.zeros(()), jnp.zeros(())).stored()


def _as_variance(deviation: jax.Array) -> jax.Array:
    """A deviation whose square float32 could not hold is stored as it is, with a minus sign."""
    return jnp.where((deviation > 1e-15) & (deviation < 1e15), deviation**2, -deviation)


def _as_deviation(variance: jax.Array) -> jax.Array:
    return jnp.where(variance < 0, -variance, jnp.sqrt(jnp.abs(variance)))


def zclip(
    *,
    z_threshold: float = 2.5,
    decay: float = 0.97,
    warmup_steps: int = 25,
    max_norm: float | None = None,
    accept_after: int = 25,
    published_rule: bool = False,
    name: str = "zclip",
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Clips norms that stand out from their moving mean, the harder the more they do.

    A norm that is z deviations above the mean becomes `mean + z_threshold**2 / z * deviation`.

    Args:
        z_threshold: Norms more than this many standard deviations above the mean are clipped.
        decay: The decay of the moving mean and variance, which follow the clipped norm.
        warmup_steps: The number of steps that only gather the first mean and variance.
        max_norm: A fixed cap that holds throughout, warm-up included.
        accept_after: After this many spikes in a row, the mean moves to their level.
        published_rule: Follow the paper in all things. The mean then never follows a lasting rise,
            norms of 0 enter it, and the rule fails for norms near 1e-6 and below.
        name: The prefix of this stage's metrics.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: An argument is out of its range, or `max_norm` is 0.
    """
    checks.between("z_threshold", z_threshold, 0)
    checks.between("decay", decay, 0, 1)
    checks.count("warmup_steps", warmup_steps)
    checks.count("accept_after", accept_after)
    checks.threshold("max_norm", max_norm)

    def rule(memory: Record, norm: jax.Array) -> tuple[jax.Array, Record]:
        old = Memory.load(memory)
        count, mean, deviation = old.count, old.mean, _as_deviation(old.variance)
        if not published_rule:  # A mean of 0 has learned nothing.
            count = jnp.where(mean > 0, count, 0)
        warm = count >= warmup_steps
        z = (norm - mean) / (deviation + _EPSILON * (1 if published_rule else mean))
        spike = warm & (z > z_threshold)
        clipped = jnp.where(spike, mean + z_threshold**2 / z * deviation, norm)
        usual = jnp.maximum(norm, mean + z_threshold * deviation)
        threshold = jnp.where(spike, clipped, usual)

        # Warm-up takes the plain mean and variance, by Welford's recurrence.
        rate = jnp.where(warm, 1 - decay, 1 / (count + 1))
        new_mean = mean + rate * (clipped - mean)
        share = rate * (1 - rate) * jnp.where(warm, 1 - rate, 1)
        new_deviation = jnp.hypot(
            jnp.sqrt(1 - rate) * deviation, jnp.sqrt(share) * (clipped - mean)
        )

        # A spike adds 4 and any other norm takes 1 away, so frequent spikes are a change too.
        pressure = jnp.clip(count - warmup_steps, 0, 4 * accept_after)
        pressure = jnp.maximum(pressure + jnp.where(spike, 4, -1), 0) * (not published_rule)
        moved = pressure >= 4 * accept_after
        new = Memory(
            count=jnp.where(warm, warmup_steps + jnp.where(moved, 0, pressure), count + 1),
            mean=jnp.where(moved, norm, new_mean),
            variance=_as_variance(
                jnp.where(moved, jnp.minimum(deviation / mean, 1) * norm, new_deviation)
            ),
        ).stored()
        if max_norm is not None:
            threshold = jnp.minimum(threshold, max_norm)
        return threshold, trees.select((norm > 0) | published_rule, new, memory)

    return clip_by_rule(rule, init=_first_memory, name=name, **options)
