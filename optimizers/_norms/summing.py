"""Taking several sums over each of many arrays, in the way that suits each platform's compiler."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import joining, kernels, placement
from paxclip.optimizers._base.trees import Arrays, Tree

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Hashable)
Terms = Callable[[jax.Array], Sequence[jax.Array]]
"""Maps an array, element by element, to the terms of several sums."""

_SMALL = 2**16
"""A GPU reads this many elements in far less time than it takes to launch a kernel."""
_SHORTEST_ROW, _LONGEST_ROW = 2**7, 2**12
"""Short rows leave many totals to store. A CPU adds a long row's elements with too much error."""
_TOGETHER, _IN_TURN = 8, 32
"""How many large arrays, and how many small ones, share a loop on a CPU."""


def fastest(
    leaves: Sequence[jax.Array], *, one_sum: Callable[[], T], several: Callable[[], T]
) -> T:
    """Chooses between `one_sum` of the leaves with a branch, and `several` from `sums` without.

    Several sums cost an accelerator one read. A CPU reads once for each, except on JAX 0.4.
    """
    if has_old_cpu_compiler() and are_on_one_device(leaves):
        return several()
    return kernels.on_cpu(one_sum, several)


def sums(terms: Terms, leaves: Sequence[jax.Array], ranks: Sequence[int]) -> jax.Array:
    """Sums each leaf's terms over all but its first `rank` dimensions, which count its layers.

    The result has a row for each kind of term, and a column for each layer of each leaf.
    """

    def by(method: Callable[[Terms, Arrays, int], jax.Array]) -> jax.Array:
        return by_shape(functools.partial(method, terms), leaves, ranks)

    if not are_on_one_device(leaves):  # The other methods would move more than scalars.
        return by(_plainly)
    methods = {"cuda": _on_gpu, "default": _plainly}
    methods |= {"cpu": _on_old_cpu} if has_old_cpu_compiler() else {}
    branches: Tree = {name: functools.partial(by, method) for name, method in methods.items()}
    result: jax.Array = jax.lax.platform_dependent(**branches)
    return result


def num_layers(leaf: jax.Array, rank: int) -> int:
    """How many layers the leaf stacks in its first `rank` dimensions."""
    return math.prod(jnp.shape(leaf)[:rank])


def by_shape(
    function: Callable[[Arrays, int], jax.Array], leaves: Sequence[jax.Array], ranks: Sequence[int]
) -> jax.Array:
    """`in_groups` for the leaves that have one type and one rank."""
    kinds = [(leaf.shape, leaf.dtype, rank) for leaf, rank in zip(leaves, ranks, strict=True)]
    return in_groups(lambda kind, alike, _: function(alike, kind[2]), kinds, leaves, ranks)


def in_groups(
    function: Callable[[Kind, Arrays, list[int]], jax.Array],
    kinds: Sequence[Kind],
    leaves: Sequence[jax.Array],
    ranks: Sequence[int],
) -> jax.Array:
    """Calls `function` with each kind, the leaves of that kind, and their ranks.

    It must return a column for each layer. The result has them all, in the order of the leaves.
    """
    groups: dict[Kind, list[int]] = {}
    for index, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(index)
    tables = [
        function(kind, [leaves[i] for i in members], [ranks[i] for i in members])
        for kind, members in groups.items()
    ]
    order = [index for members in groups.values() for index in members]
    owners = np.repeat(order, [num_layers(leaves[i], ranks[i]) for i in order])
    return jnp.concatenate(tables, axis=-1)[..., np.argsort(owners, kind="stable")]


def has_old_cpu_compiler() -> bool:
    return bool(jax.__version_info__ < (0, 4, 31))


def are_on_one_device(leaves: Sequence[jax.Array]) -> bool:
    """Whether it is certain that no leaf is sharded."""
    return jax.device_count() == 1 and not any(map(placement.is_on_mesh, leaves))


def _plainly(terms: Terms, alike: Arrays, rank: int) -> jax.Array:
    return table([_separate_sums(terms, leaf, rank) for leaf in alike])


def _on_gpu(terms: Terms, alike: Arrays, rank: int) -> jax.Array:
    """A large leaf takes one kernel, and all small ones share one."""
    if alike[0].size <= _SMALL:
        return table(_joint_sums(terms, [jnp.stack(alike)], rank + 1))
    if len(alike) == 1 or _row_length(alike[0], rank) < _SHORTEST_ROW:
        return table([_joint_sums(terms, [leaf], rank)[0] for leaf in alike])
    return _by_rows(terms, alike, rank, together=1)


def _on_old_cpu(terms: Terms, alike: Arrays, rank: int) -> jax.Array:
    """The CPU compiler of JAX 0.4 writes a plain sum's operand to memory, and adds it on one core.

    Its own time grows with the square of the number of loops, so leaves share them. Small ones take
    turns in one piece of code, which costs a copy of each within the cache.
    """
    if alike[0].size > _SMALL or len(alike) == 1:
        return _by_rows(terms, alike, rank, together=_TOGETHER)

    def in_turn(leaves: Arrays) -> jax.Array:
        def one(index: jax.Array) -> jax.Array:
            leaf = jax.lax.switch(index, [lambda leaf=leaf: leaf for leaf in leaves])
            return _by_rows(terms, [leaf], rank, together=1)

        tables: jax.Array = jax.lax.map(one, jnp.arange(len(leaves)))
        return tables

    tables = jnp.concatenate(list(map(in_turn, _batches(alike, _IN_TURN))))
    return jnp.swapaxes(tables, 0, 1).reshape(tables.shape[1], -1)


def _row_length(leaf: jax.Array, rank: int) -> int:
    size = math.prod(leaf.shape[rank:])
    return next(n for n in range(min(size, _LONGEST_ROW) or 1, 0, -1) if size % n == 0)


def _by_rows(terms: Terms, alike: Arrays, rank: int, *, together: int) -> jax.Array:
    """Sums the rows of `together` leaves at a time, and then all leaves' rows at once."""
    shape, length = alike[0].shape, _row_length(alike[0], rank)
    layers, rows = math.prod(shape[:rank]), math.prod(shape[rank:]) // length
    folded = [leaf.reshape(layers * rows, length) for leaf in alike]
    batches = _batches(folded, together)
    of_rows = table([of_leaf for batch in batches for of_leaf in _joint_sums(terms, batch, 1)])
    return of_rows.reshape(len(of_rows), len(alike) * layers, rows).sum(-1)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _separate_sums(terms: Terms, leaf: jax.Array, rank: int) -> Arrays:
    return [jnp.sum(term, axis=range(rank, leaf.ndim)).reshape(-1) for term in terms(leaf)]


@functools.partial(jax.jit, static_argnums=(0, 2))
def _joint_sums(terms: Terms, alike: Arrays, rank: int) -> list[Arrays]:
    """All sums of all the leaves, as one operation."""
    values, structure = jax.tree.flatten([list(terms(leaf)) for leaf in alike])
    totals = jax.lax.reduce(
        tuple(values),
        tuple(np.zeros((), value.dtype) for value in values),
        lambda a, b: tuple(map(jax.lax.add, a, b)),
        tuple(range(rank, alike[0].ndim)),
    )
    return list(jax.tree.unflatten(structure, [total.reshape(-1) for total in totals]))


def _batches(leaves: Arrays, size: int) -> list[Arrays]:
    return [leaves[start : start + size] for start in range(0, len(leaves), size)]


def table(per_leaf: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """A row for each kind of sum, from each leaf's sums of all kinds."""
    kinds = list(zip(*per_leaf, strict=True))
    return joining.short(sums for kind in kinds for sums in kind).reshape(len(kinds), -1)
