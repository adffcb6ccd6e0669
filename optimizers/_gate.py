"""Running the optimizer only on the calls that end a window."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers import _dtypes, _trees
from paxclip.optimizers._trees import Tree

T = TypeVar("T")


def run_if(
    flag: jax.Array,
    function: Callable[[T, Tree], Tree],
    carry: T,
    read: Tree,
    pin: Callable[[T], T] = _trees.unchanged,
) -> T:
    """`function(carry, read)` where `flag` holds, else `carry`, at no cost when it does not.

    This is a loop of zero or one passes because XLA updates a loop's carry in place,
    while `lax.cond` copies its operands on both branches.
    """
    if not _trees.is_traced(flag):
        return _dtypes.promoted(function(carry, read), carry) if flag else carry

    def body(loop: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # XLA would lift work on `read` alone, such as weight decay, out of the loop and do it on
        # every call. Selecting by the loop's own flag ties that work to the loop.
        tied = [jnp.where(loop[0], leaf, 0) for leaf in _trees.gradients(read)]
        done = function(pin(loop[1]), _trees.with_gradients(read, tied))
        return _lowered(loop[0]), pin(_dtypes.fit(done, loop[1]))

    def run(start: T) -> tuple[jax.Array, T]:
        return jax.lax.while_loop(lambda loop: loop[0], body, (flag, pin(start)))

    return pin(_dtypes.widening(run, carry)[1])


def _lowered(flag: jax.Array) -> jax.Array:
    """False. XLA's CPU compiler takes the loop for small and gives it one core, unless it sorts."""
    return jnp.sort(jnp.stack([flag, ~flag]))[0] if jax.default_backend() == "cpu" else ~flag
