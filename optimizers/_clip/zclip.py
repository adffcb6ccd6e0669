"""ZClip: Kumar et al., arXiv 2504.02507."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import checks
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._clip.whole import clip_by_rule


def zclip(
    *,
    z_threshold: float = 2.5,
    decay: float = 0.97,
    warmup_steps: int = 25,
    max_norm: float | None = None,
    name: str = "zclip",
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Clips norms that stand out from their moving mean, the harder the more they do.

    Args:
        z_threshold: Norms more than this many standard deviations above the mean are clipped.
        decay: The decay of the moving mean and variance, which follow the clipped norm.
        warmup_steps: The number of steps that only gather the first mean and variance.
        max_norm: A fixed cap that holds throughout, warm-up included.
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
    checks.threshold("max_norm", max_norm)
    if max_norm == 0:
        raise ValueError("max_norm=0 would zero every gradient: use None for no cap.")

    def init() -> Record:
        return {"count": jnp.zeros((), jnp.int32), "mean": jnp.zeros(()), "variance": jnp.zeros(())}

    def rule(memory: Record, norm: jax.Array) -> tuple[jax.Array, Record]:
        count, mean, variance = memory["count"], memory["mean"], memory["variance"]
        warm, deviation = count >= warmup_steps, jnp.sqrt(variance)
        z = (norm - mean) / (deviation + 1e-6)
        spike = warm & (z > z_threshold)
        clipped = jnp.where(spike, mean + z_threshold**2 / z * deviation, norm)
        # Warm-up takes the plain mean and variance, by Welford's recurrence.
        rate = jnp.where(warm, 1 - decay, 1 / (count + 1))
        new_mean = mean + rate * (clipped - mean)
        spread = (clipped - new_mean) * (clipped - jnp.where(warm, new_mean, mean))
        memory = {
            "count": jnp.minimum(count + 1, warmup_steps),
            "mean": new_mean,
            "variance": variance + rate * (spread - variance),
        }
        threshold = jnp.where(spike, clipped, jnp.maximum(norm, mean + z_threshold * deviation))
        return threshold if max_norm is None else jnp.minimum(threshold, max_norm), memory

    return clip_by_rule(rule, init=init, name=name, **options)
