"""AutoClip: Seetharaman et al., arXiv 2007.14469."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import checks
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._clip.whole import clip_by_rule


def autoclip(
    *, percentile: float = 10, history: int = 1000, name: str = "autoclip", **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Clips to a percentile of the last `history` norms, this one included.

    Args:
        percentile: A number from 0 to 100.
        history: How many norms to remember.
        name: The prefix of this stage's metrics.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: `percentile` or `history` is out of its range.
    """
    checks.between("percentile", percentile, 0, 100)
    checks.count("history", history)

    def init() -> Record:
        return {"count": jnp.zeros((), jnp.int32), "norms": jnp.zeros(history)}

    def rule(memory: Record, norm: jax.Array) -> tuple[jax.Array, Record]:
        count = memory["count"]
        slots = jnp.arange(history)
        norms = jnp.where(slots == count % history, norm, memory["norms"])
        threshold = jnp.nanpercentile(jnp.where(slots <= count, norms, jnp.nan), percentile)
        return threshold, {"count": count + 1, "norms": norms}

    return clip_by_rule(rule, init=init, name=name, **options)
