"""AutoClip: Seetharaman et al., arXiv 2007.14469."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import checks, stages, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._clip.whole import clip_by_rule

# Norms below this share of that quantile are left out, or they would scale the others to nothing.
_NEGLIGIBLE, _UPPER = 0.01, 0.8
# Norms that stay above this multiple of the earlier ones' median are a new level.
_RISE = 2


def _quantile(norms: jax.Array, share: float) -> jax.Array:
    return jnp.nanquantile(jnp.where(norms > 0, norms, jnp.nan), share, method="lower")


def autoclip(
    *,
    percentile: float = 10,
    history: int = 1000,
    accept_after: int = 25,
    published_rule: bool = False,
    name: str = "autoclip",
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Clips to a percentile of the last `history` norms, this one included.

    Norms of 0, and those below a hundredth of the 80th percentile, are left out.

    Args:
        percentile: A number from 0 to 100.
        history: How many norms to remember.
        accept_after: After this many norms in a row that are over twice the median of the earlier
            ones, the earlier ones are forgotten.
        published_rule: Follow the paper, which leaves out no norm and accepts no change sooner.
        name: The prefix of this stage's metrics.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: An argument is out of its range.
    """
    checks.between("percentile", percentile, 0, 100)
    checks.count("history", history)
    checks.count("accept_after", accept_after)

    def init() -> Record:
        return {"count": jnp.zeros((), jnp.int32), "norms": jnp.zeros(history)}

    def rule(memory: Record, norm: jax.Array) -> tuple[jax.Array, Record]:
        count = memory["count"]
        ages = (count % history - jnp.arange(history)) % history
        norms, counts = jnp.where(ages == 0, norm, memory["norms"]), ages <= count
        if not published_rule:
            is_earlier = ages >= accept_after
            level = _RISE * _quantile(jnp.where(is_earlier, norms, 0), 0.5)
            has_risen = jnp.all(is_earlier | (norms > level))
            # A rise with a few dips takes half as long again.
            has_risen |= jnp.sum((ages < 2 * accept_after) & (norms > level)) >= 1.5 * accept_after
            norms = jnp.where(is_earlier & has_risen, 0, norms)
            counts = (norms > 0) & (norms >= _NEGLIGIBLE * _quantile(norms, _UPPER))
        threshold = jnp.nanpercentile(jnp.where(counts, norms, jnp.nan), percentile)
        new = {"count": stages.next_place(count, history), "norms": norms}
        return jnp.where(counts.any(), threshold, 0), trees.select(
            (norm > 0) | published_rule, new, memory
        )

    return clip_by_rule(rule, init=init, name=name, **options)
