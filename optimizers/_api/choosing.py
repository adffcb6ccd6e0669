"""Choosing the number of sub-batches by what the compiler says of a step's memory."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Sequence

import jax

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.arguments import is_array, rows_along
from paxclip.optimizers._api.calls import Call
from paxclip.optimizers._base import checks, versions
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._window.loop import IndivisibleError


def choose_num_sub_batches(
    make_step: Callable[[int], Callable[..., Tree]],
    *args: Tree,
    memory_limit: float | None = None,
    batch_argnums: int | Sequence[int] | None = None,
    batch_axis: Tree = 0,
) -> int:
    """Finds the smallest number of sub-batches with which a step fits in memory.

    It compiles the step for a few numbers, and runs none. A
    step's memory is that of its arguments, results and temporaries on one device. A donated
    argument counts once. From 2 on, more sub-batches are taken to need no more memory.

    Args:
        make_step: Takes K, and returns the step under `jax.jit`, `nnx.jit` or `eqx.filter_jit`.
        *args: The step's arguments. Except with Equinox, a `jax.ShapeDtypeStruct` may stand for an
            array.
        memory_limit: The bytes that the step may take. The default is all that JAX may use of the
            first device, or on a CPU all of the machine's. Give less if other arrays live there.
        batch_argnums: The positions in `args` of the batch. The default is the arrays that end
            them, or else the last tree.
        batch_axis: As in `sub_batched`, for those arguments.

    Returns:
        K.

    Raises:
        ValueError: No K fits, and the message gives the least that the step needs. Or an argument
            is not valid, or this JAX does not report a step's memory.
        TypeError: `make_step` returns a function that is not jitted.
    """
    if memory_limit is not None:
        checks.between("memory_limit", memory_limit, 1)
    limit = _capacity() if memory_limit is None else memory_limit
    rows = _rows(make_step, args, batch_argnums, batch_axis)
    needs: dict[int, float] = {}
    failures: list[Exception] = []

    def fits(k: int) -> bool:
        try:
            needs[k] = _bytes(make_step(k), args)
        except versions.CompilerError as error:  # It may refuse what is far too large.
            needs[k] = math.inf
            failures.append(error)
        return needs[k] <= limit

    if fits(1):  # This needs no sum of gradients, so it may take less than 2 does.
        return 1
    divisors = [k for k in range(1, rows + 1) if rows % k == 0]
    untried = [k for k in range(2, rows + 1) if Layout.about(k, divisors).runs == k]
    while untried:
        k = untried.pop(middle := len(untried) // 2)
        try:
            untried = untried[:middle] if fits(k) else untried[middle:]
        except IndivisibleError:  # It takes only divisors, and may keep groups of rows together.
            untried = [k for k in untried if k in divisors]
    if fitting := [k for k, need in needs.items() if need <= limit]:
        return min(fitting)
    least = min(needs, key=needs.__getitem__)
    if needs[least] == math.inf:
        raise failures[-1]
    raise ValueError(
        f"The step does not fit in {limit:,.0f} bytes with any number of sub-batches of its {rows} "
        f"rows. It needs at least {needs[least]:,} bytes, at num_sub_batches={least}: donate or "
        "shard the weights and the optimizer's state, use jax.checkpoint, raise num_tiles, or "
        f"shorten the rows. If the batch does not have {rows} rows, give batch_argnums or "
        "batch_axis."
    )


def _rows(
    step: Callable[..., Tree], args: Sequence[Tree], argnums: int | Sequence[int] | None, axis: Tree
) -> int:
    if argnums is not None:
        return Call.of(step, args, {}, argnums, axis).guesses()[0]
    with_rows = [at for at, x in enumerate(args) if any(map(rows_along, arguments.leaves(x)))]
    arrays = list(itertools.takewhile(lambda at: at and is_array(args[at]), reversed(with_rows)))
    last_first = arrays or with_rows[-1:]  # The first wins a tie, and the earlier may be weights.
    call = Call.of(step, args, {}, last_first[::-1], axis)
    return dataclasses.replace(call, batch_argnums=last_first).guesses()[0]


def _capacity() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _bytes(step: Callable[..., Tree], args: Sequence[Tree]) -> int:
    if not hasattr(step, "lower"):
        raise TypeError(f"make_step returned {step!r}, which is not jitted: return jax.jit(step).")
    program = step.lower(*args).compile()
    memory = getattr(program, "compiled", program).memory_analysis()  # Equinox wraps JAX's.
    if not (memory and memory.argument_size_in_bytes):
        raise ValueError(
            f"JAX {jax.__version__} does not report a step's memory on this device: upgrade it, or "
            "choose num_sub_batches yourself."
        )
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held + memory.temp_size_in_bytes)
