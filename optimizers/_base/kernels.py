"""Operations that are written around the behaviour of XLA. No other file knows of platforms.

Platforms are told apart with `lax.platform_dependent`, which chooses when the program is lowered.
A program that is traced on a CPU and compiled for a TPU therefore gets the TPU's version.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import dtypes, trees
from paxclip.optimizers._base.trees import Tree

T = TypeVar("T")


def compute_if(flag: jax.Array, function: Callable[[], T], default: T) -> T:
    """Returns `function()` where `flag` holds, else `default`. Use it for small results."""
    if not trees.is_traced(flag):
        return function() if flag else default
    # XLA's GPU compiler considers sums cheap, and runs both sides of a two-way branch. It leaves a
    # three-way branch alone.
    result: T = jax.lax.switch(2 * flag.astype(jnp.int32), [lambda: default] * 2 + [function])
    return result


def run_if(
    flag: jax.Array,
    function: Callable[[T, Tree], Tree],
    carry: T,
    read: Tree,
    constrain: Callable[[T], T] = trees.unchanged,
) -> T:
    """Returns `function(carry, read)` where `flag` holds, and else `carry`, at no cost.

    This is a loop of zero or one passes, because XLA updates a loop's carry in place, while
    `lax.cond` copies its operands on both branches. `constrain` holds the carry to its shardings.
    """
    if not trees.is_traced(flag):
        return dtypes.promoted(function(carry, read), carry) if flag else carry

    def body(loop: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # XLA would lift work on `read` alone, such as weight decay, out of the loop and do it on
        # every call. Selecting by the loop's own flag ties that work to the loop.
        tied = [jnp.where(loop[0], leaf, 0) for leaf in trees.gradients(read)]
        done = function(constrain(loop[1]), trees.with_gradients(read, tied))
        again = jax.lax.platform_dependent(loop[0], cpu=_false_by_sorting, default=jnp.logical_not)
        return again, constrain(dtypes.fit(done, loop[1]))

    def run(start: T) -> tuple[jax.Array, T]:
        return jax.lax.while_loop(lambda loop: loop[0], body, (flag, constrain(start)))

    return constrain(dtypes.widening(run, carry)[1])


def _false_by_sorting(flag: jax.Array) -> jax.Array:
    """Returns False.

    XLA's CPU compiler runs loops that it considers small on one thread. A sort in the loop turns
    that off.
    """
    return jnp.sort(jnp.stack([flag, ~flag]))[0]


def sum_trailing(values: jax.Array, rank: int) -> jax.Array:
    """Sums all but the first `rank` dimensions."""

    def plain(values: jax.Array) -> jax.Array:
        return jnp.sum(values, axis=tuple(range(rank, values.ndim)))

    def by_rows(values: jax.Array) -> jax.Array:
        rows, _ = jax.lax.reduce(
            (values, jnp.zeros(values.shape, bool)),
            (np.zeros((), values.dtype), False),
            lambda a, b: (a[0] + b[0], a[1] | b[1]),
            (values.ndim - 1,),
        )
        return plain(rows)

    # The CPU compiler of JAX 0.4 writes a plain sum's operand to memory and adds it on one core. It
    # fuses a sum that has a second operand, which takes a third of the time. That sum is only exact
    # for short rows. On a mesh, summing rows first would move more than scalars between devices.
    is_old = jax.__version_info__ < (0, 4, 31) and jax.device_count() == 1
    if is_old and values.ndim > rank + 1 and values.size > 2**15 and values.shape[-1] <= 2**13:
        total: jax.Array = jax.lax.platform_dependent(values, cpu=by_rows, default=plain)
        return total
    return plain(values)
