"""Branches and loops that are written around the behaviour of XLA.

Only this file and those of `_norms/` know of platforms. They tell them apart with
`lax.platform_dependent`, which chooses when the program is lowered. A program that is traced on a
CPU and compiled for a TPU therefore gets the TPU's version.

On a GPU, each branch and each turn of an open-ended loop makes the host wait for a flag, and each
kernel has a fixed cost. On a CPU or a TPU, a branch costs next to nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import dtypes, placement, programs, trees
from paxclip.optimizers._base.trees import Arrays, Tree

T = TypeVar("T")
# Older releases may lack the barrier's rules for `vmap` and `grad`.
_HAS_BARRIER = jax.__version_info__ >= (0, 7)


def on_gpu(gpu: Callable[..., T], default: Callable[..., T], *args: Tree) -> T:
    """Calls one of two functions, by the platform for which the program is lowered."""
    result: T = jax.lax.platform_dependent(*args, cuda=gpu, rocm=gpu, default=default)
    return result


def on_cpu(cpu: Callable[..., T], default: Callable[..., T], *args: Tree) -> T:
    """The same for a CPU."""
    result: T = jax.lax.platform_dependent(*args, cpu=cpu, default=default)
    return result


def _branch(flag: jax.Array, taken: Callable[..., T], other: Callable[..., T], *args: Tree) -> T:
    # XLA's GPU compiler considers sums and products cheap, and runs both sides of a two-way branch.
    # It leaves a three-way branch alone.
    result: T = jax.lax.switch(2 * flag.astype(jnp.int32), [other, other, taken], *args)
    return result


def compute_if(flag: jax.Array, function: Callable[[], T], default: T) -> T:
    """Returns `function()` where `flag` holds, else `default`. Use it for small results."""
    if not trees.is_traced(flag):
        return function() if flag else default
    return _branch(flag, function, lambda: default)


def compute_if_or_always(flag: jax.Array, function: Callable[[], T], default: T) -> T:
    """The same for a result that is not used unless `flag` holds. A GPU takes no branch."""
    branch = functools.partial(compute_if, flag, function, default)
    return on_gpu(function, branch) if trees.is_traced(flag) else branch()


def zeros_unless(flag: jax.Array, leaves: Arrays) -> Arrays:
    """Returns `leaves` where `flag` holds, and else zeros. No large one is copied for that."""

    def selected(flag: jax.Array, leaves: Arrays) -> Arrays:
        copy = apart(flag)
        return [jnp.where(copy, leaf, 0) for leaf in leaves]

    def as_branch(flag: jax.Array, leaves: Arrays) -> Arrays:
        zeros = functools.partial(jax.tree.map, placement.zeros_like)
        return _branch(~flag, zeros, trees.unchanged, leaves)

    def large_in_place(flag: jax.Array, leaves: Arrays) -> Arrays:
        """A loop for all leaves would take long to compile."""
        large = trees.largest(leaves)
        rest = [at for at in range(len(leaves)) if at not in large]
        made = selected(flag, [leaves[at] for at in rest])
        made += programs.overwriting(selected, flag, [leaves[at] for at in large]) if large else []
        return [made[at] for at in np.argsort(rest + large)]

    if not trees.is_traced(flag):
        return selected(flag, leaves)
    return on_gpu(as_branch, large_in_place, flag, leaves)


def run_if(
    flag: jax.Array,
    function: Callable[[T, Tree], Tree],
    carry: T,
    read: Tree,
    constrain: Callable[[T], T] = trees.unchanged,
) -> T:
    """Returns `function(carry, read)` where `flag` holds, and else `carry`, at no cost.

    On a GPU this is a branch. Elsewhere it is a loop of zero or one turns, because XLA updates a
    loop's carry in place, while a CPU's branch copies it. `constrain` holds it to its shardings.
    """
    if not trees.is_traced(flag):
        return dtypes.promoted(function(carry, read), carry) if flag else carry

    @jax.jit  # So that it is traced once for all platforms.
    def step(carry: T, leaves: Arrays) -> T:
        results = function(constrain(carry), trees.with_gradients(read, leaves))
        return constrain(dtypes.fit(results, carry))

    def turn(loop: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # XLA would lift work on `read` alone, such as weight decay, out of the loop and do it on
        # every call.
        tied = [_tied(loop[0], leaf) for leaf in trees.gradients(read)]
        again = on_cpu(_false_by_sorting, jnp.logical_not, loop[0])
        return again, step(loop[1], tied)

    def as_loop(start: T) -> T:
        return jax.lax.while_loop(lambda loop: loop[0], turn, (flag, start))[1]

    def as_branch(start: T) -> T:
        end: T = _branch(flag, lambda x: step(x, trees.gradients(read)), trees.unchanged, start)
        return end

    return constrain(dtypes.widening(lambda x: on_gpu(as_branch, as_loop, constrain(x)), carry))


def _tied(true: jax.Array, leaf: jax.Array) -> jax.Array:
    """Returns `leaf`, which now seems to depend on `true`. A CPU may copy it to select it."""
    return apart((true, leaf))[1] if _HAS_BARRIER else jnp.where(true, leaf, 0)


def _false_by_sorting(flag: jax.Array) -> jax.Array:
    """Returns False.

    XLA's CPU compiler runs loops that it considers small on one thread. A sort in the loop turns
    that off.
    """
    return jnp.sort(jnp.stack([flag, ~flag]))[0]


def apart(values: T) -> T:
    """Returns copies whose work XLA keeps apart from that on the originals.

    Its GPU compiler merges small kernels that share an operand, so that each waits for the other's.
    Its CPU compiler repeats the work for a scalar in every kernel that reads it.
    """
    if not _HAS_BARRIER:
        return values
    copies: T = placement.recent_jax.lax.optimization_barrier(values)
    return copies


def before_transpose(
    function: Callable[[jax.Array], jax.Array], array: jax.Array, order: Sequence[int]
) -> jax.Array:
    """Applies an elementwise function to an array that was computed in this order of dimensions.

    A CPU transposes ten times as slowly in a kernel that also reads a scalar.
    """
    if list(order) == sorted(order) or not _HAS_BARRIER:
        return function(array)

    def in_two_kernels(array: jax.Array) -> jax.Array:
        return apart(function(array.transpose(order))).transpose(np.argsort(order))

    return on_cpu(in_two_kernels, function, array)


def in_one_go(function: Callable[[], T]) -> T:
    """Runs `function` in a branch that is always taken.

    A CPU would otherwise start other work between its kernels, and often hold one more array.
    """
    program = programs.Program.of(function)
    return _branch(apart(jnp.array(True)), lambda: program(), lambda: program.zeros())


def on_one_copy(function: Callable[[jax.Array], T], array: jax.Array) -> T:
    """Returns `function(array)`, whose kernels all read the same stored bits of `array`."""
    if _HAS_BARRIER:
        return function(apart(array))
    unforeseen = jnp.isnan(array[(slice(1),) * array.ndim]).any()
    return _branch(unforeseen, function, function, array)


def for_stacking(outputs: T, index: jax.Array) -> T:
    """Returns the outputs of a scan's turn as they are. `index` is that turn's.

    A GPU stacks a finished array by a copy that runs in the background. XLA then reorders the whole
    turn to hide that copy, and holds all gradients at once. It leaves a computed array alone.
    """
    true = index >= 0  # XLA does not foresee this.

    def computed(leaf: jax.Array) -> jax.Array:
        is_plain = trees.is_traced(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
        return jnp.where(true, leaf, jnp.zeros_like(leaf)) if is_plain else leaf

    result: T = jax.tree.map(computed, outputs)
    return result
