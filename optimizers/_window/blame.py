"""Telling which sub-batch is at fault, where a bad one makes the others look bad too."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import placement
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._guards.protocol import Cause
from paxclip.optimizers._window.loop import Summed


def cause_in(arrays: Sequence[Any], axes: Axes = ()) -> jax.Array:
    """The anomaly that these arrays hold on any replica: a NaN, else an infinity, else none."""
    return causes_in([arrays], axes)[0]


def causes_in(stages: Sequence[Sequence[Any]], axes: Axes = ()) -> jax.Array:
    """The same for each of several lists of arrays, in one exchange."""
    found = [[any_of(map(test, arrays)) for arrays in stages] for test in (jnp.isnan, jnp.isinf)]
    has_nan, has_inf = anywhere(found, axes)
    return jnp.asarray(jnp.where(has_nan, int(Cause.NAN), has_inf * int(Cause.INF)), jnp.int32)


def any_of(flags: Iterable[Any]) -> Any:
    """Whether any element of these arrays holds."""
    return functools.reduce(operator.or_, map(jnp.any, flags), jnp.array(False))


def anywhere(flag: Any, axes: Axes) -> Any:
    """Whether each flag holds on any replica."""
    flag = jnp.asarray(flag)
    return jax.lax.psum(placement.make_varying(flag * 1, axes), axes) > 0 if axes else flag


def worst(summed: Summed, suspects: jax.Array) -> jax.Array:
    """The suspects to leave out of the next attempt.

    An outlier distorts the slopes of all sub-batches. So only those go whose norm is at least half
    the largest, and the others are judged again.
    """
    is_large = (summed.causes == int(Cause.THRESHOLD)) | (summed.causes == int(Cause.SPIKE))
    badness = jnp.where(suspects, jnp.where(is_large, summed.norms, jnp.inf), 0)
    return suspects & ~(badness < badness.max() / 2)
