"""Telling which sub-batch is at fault, where a bad one makes the others look bad too."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._guards.protocol import Cause
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.run.passes import by_level
from paxclip.optimizers._split.run.pieces import ByCrossing
from paxclip.optimizers._split.steps import Crossing, Join, Stack
from paxclip.optimizers._window.loop import Summed


def cause_in(arrays: Sequence[jax.Array], axes: Axes = ()) -> jax.Array:
    """The anomaly that these arrays hold on any replica: a NaN, else an infinity, else none."""
    has_nan, has_inf = (any_of(map(test, arrays)) for test in (jnp.isnan, jnp.isinf))
    return on_any_replica(_cause(has_nan, has_inf), axes)


def on_any_replica(causes: jax.Array, axes: Axes) -> jax.Array:
    """The same from each replica's own causes, in one exchange."""
    flags = [causes == int(Cause.NAN), causes == int(Cause.INF)]
    return _cause(*exchange.anywhere(flags, axes)) if axes else causes


def _cause(has_nan: jax.Array, has_inf: jax.Array) -> jax.Array:
    otherwise = jnp.where(has_inf, int(Cause.INF), int(Cause.NONE))
    return jnp.where(has_nan, int(Cause.NAN), otherwise).astype(jnp.int32)


def any_of(flags: Iterable[ArrayLike]) -> jax.Array:
    """Whether any element of these arrays holds."""
    return functools.reduce(operator.or_, map(jnp.any, flags), jnp.array(False))


def first_of(flags: jax.Array) -> jax.Array:
    """The first position that holds, or 0. Under a local `enable_x64`, int64 would not lower."""
    return jax.lax.argmax(flags, 0, jnp.int32)


def differ(arrays: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """Whether the replicas hold different values in one of these arrays, judging by their sums."""
    if not arrays:
        return jnp.array(False)
    sums = jax.lax.stop_gradient(jnp.stack([jnp.abs(x).sum(dtype=jnp.float32) for x in arrays]))
    return jnp.any(exchange.largest(sums, axes) > exchange.smallest(sums, axes))


def flaws(plan: Plan, partials: ByCrossing, sizes: Sequence[jax.Array]) -> jax.Array:
    """The anomaly in this replica's results of each pass for a sub-batch, in the passes' order.

    `sizes` are those of its terms of the cotangents. The last place is left for its gradient.
    """

    def judged(crossing: Crossing) -> jax.Array:
        """Minus infinity in a joined row is a mask, and an empty maximum is infinite too."""
        allowed = crossing.fill if isinstance(crossing, Stack) else 0
        allowed = -jnp.inf if isinstance(crossing, Join) else allowed
        return jnp.where(partials[crossing] == allowed, 0, partials[crossing])

    floats = [x for x in plan.crossings_of(plan.loss.depends_on) if trees.is_gradient(partials[x])]
    forward = [list(map(judged, level)) for level in by_level(floats)]
    return jnp.stack(list(map(cause_in, [*forward, *([size] for size in sizes), []])))


def culprits(
    summed: Summed,
    by_pass: jax.Array,
    *,
    is_finite: jax.Array,
    has_finite_loss: jax.Array,
    are_apart: bool,
) -> jax.Array:
    """The cause of each sub-batch that the next attempt must leave out. `by_pass` stacks `flaws`.

    `is_finite` says which gradients are, even among those of weight 0. A NaN reaches all
    sub-batches through a total, so the first pass that made one decides. Where the sub-batches'
    norms `are_apart`, all that are too large go at once.
    """
    is_broken = summed.was_added & ~is_finite
    is_rejected = summed.was_added & (summed.causes != 0)
    by_gradient = jnp.where(is_rejected, summed.causes, int(Cause.NAN))
    by_pass = by_pass.at[:, -1].set(jnp.where(is_broken & ~summed.overflowed, by_gradient, 0))
    # The loss may mask a flaw after a join, and then no one is at fault.
    is_harmed = is_broken.any() | ~has_finite_loss
    by_pass = jnp.where(summed.was_added[:, None] & is_harmed, by_pass, 0)
    first = by_pass[:, first_of(by_pass.any(0))]
    if are_apart:
        return jnp.where(first != 0, first, jnp.where(is_rejected & ~is_broken, summed.causes, 0))
    return jnp.where(first.any(), first, jnp.where(_worst(summed, is_rejected), summed.causes, 0))


def _worst(summed: Summed, suspects: jax.Array) -> jax.Array:
    """The suspects to leave out of the next attempt.

    An outlier distorts the cotangents of all sub-batches. So only those go whose norm is at least
    half the largest, and the others are judged again.
    """
    is_large = (summed.causes == int(Cause.THRESHOLD)) | (summed.causes == int(Cause.SPIKE))
    badness = jnp.where(suspects, jnp.where(is_large, summed.norms, jnp.inf), 0)
    return suspects & ~(badness < badness.max() / 2)
