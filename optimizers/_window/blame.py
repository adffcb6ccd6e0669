"""Telling which sub-batch is at fault, where a bad one makes the others look bad too."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._guards.protocol import Cause
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.run.pieces import ByCrossing
from paxclip.optimizers._split.steps import Crossing, Join, Stack
from paxclip.optimizers._window.loop import Summed


def cause_in(arrays: Sequence[Any], axes: Axes = ()) -> jax.Array:
    """The anomaly that these arrays hold on any replica: a NaN, else an infinity, else none."""
    return causes_in([arrays], axes)[0]


def causes_in(stages: Sequence[Sequence[Any]], axes: Axes = ()) -> jax.Array:
    """The same for each of several lists of arrays, in one exchange."""
    found = [[any_of(map(test, arrays)) for arrays in stages] for test in (jnp.isnan, jnp.isinf)]
    has_nan, has_inf = exchange.anywhere(found, axes)
    return jnp.asarray(jnp.where(has_nan, int(Cause.NAN), has_inf * int(Cause.INF)), jnp.int32)


def any_of(flags: Iterable[Any]) -> Any:
    """Whether any element of these arrays holds."""
    return functools.reduce(operator.or_, map(jnp.any, flags), jnp.array(False))


def _worst(summed: Summed, suspects: jax.Array) -> jax.Array:
    """The suspects to leave out of the next attempt.

    An outlier distorts the slopes of all sub-batches. So only those go whose norm is at least half
    the largest, and the others are judged again.
    """
    is_large = (summed.causes == int(Cause.THRESHOLD)) | (summed.causes == int(Cause.SPIKE))
    badness = jnp.where(suspects, jnp.where(is_large, summed.norms, jnp.inf), 0)
    return suspects & ~(badness < badness.max() / 2)


def differ(arrays: Sequence[Any], axes: Axes) -> Any:
    """Whether the replicas hold different values in one of these arrays, judging by their sums."""
    if not arrays:
        return False
    sums = jnp.stack([jnp.abs(each).sum(dtype=jnp.float32) for each in arrays])
    sums = jax.lax.stop_gradient(sums)
    return (exchange.largest(sums, axes) > exchange.smallest(sums, axes)).any()


def flaws(plan: Plan, partials: ByCrossing, sizes: Sequence[Any], axes: Axes) -> jax.Array:
    """The anomaly in a sub-batch's results of each pass, in the order of the passes.

    `sizes` are those of its terms of the slopes. The last place is left for its gradient.
    """

    def judged(crossing: Crossing) -> Any:
        """Minus infinity in a joined row is a mask, and an empty maximum is infinite too."""
        allowed = crossing.fill if isinstance(crossing, Stack) else 0
        allowed = -jnp.inf if isinstance(crossing, Join) else allowed
        return jnp.where(partials[crossing] == allowed, 0, partials[crossing])

    floats = [
        crossing
        for crossing in plan.crossings_of(plan.loss.depends_on)
        if trees.is_gradient(partials[crossing])
    ]
    levels = sorted({crossing.total.level for crossing in floats})
    stages = [
        [judged(crossing) for crossing in floats if crossing.total.level == each] for each in levels
    ]
    return causes_in([*stages, *([size] for size in sizes), []], axes)


def culprits(summed: Summed, found: jax.Array, has_finite_loss: Any, are_apart: bool) -> Any:
    """The cause of each sub-batch that the next attempt must leave out. `found` stacks `flaws`.

    A NaN reaches all sub-batches through a total, so the first pass that made one decides. Where
    the sub-batches' norms `are_apart`, all that are too large go at once.
    """
    is_open = summed.was_added
    is_broken, is_new = is_open & ~summed.is_finite, is_open & (summed.causes != 0)
    by_gradient = jnp.where(is_new, summed.causes, int(Cause.NAN))
    found = found.at[:, -1].set(by_gradient * (is_broken & ~summed.overflowed))
    # The loss may mask a flaw after a join, and then no one is at fault.
    found = jnp.where(is_open[:, None] & (is_broken.any() | ~has_finite_loss), found, 0)
    first = found[:, jnp.argmax(found.any(0))]
    if are_apart:
        return jnp.where(first != 0, first, summed.causes * (is_new & ~is_broken))
    return jnp.where(first.any(), first, summed.causes * _worst(summed, is_new))
