"""A head that the user has wrapped in `sub_batched`, inside a loss that paxclip splits too.

To the outer plan it would be a custom derivative whose rows must be joined. So it leaves its own
operations in the outer trace, in a scope that asks for as many tiles.
"""

import contextlib
import itertools
from collections.abc import Sequence

import jax

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.tiles import heads

_READING, _SCOPE = "paxclip_reading", "paxclip_tiles="


def welcome() -> contextlib.AbstractContextManager[object]:
    """A block in which they may be left. As a named axis, it is in the keys of JAX's caches."""
    return versions.named_axes({_READING: 1})


def are_welcome() -> bool:
    return versions.is_bound(_READING)


def asking(count: int) -> contextlib.AbstractContextManager[object]:
    """The scope."""
    scope: contextlib.AbstractContextManager[object] = jax.named_scope(f"{_SCOPE}{count}")
    return scope


def tiles(eqn: Eqn) -> int:
    """How many tiles an operation's scopes ask for, or 0."""
    names = (scope.name for scope in eqn.scopes.stack if scope.name.startswith(_SCOPE))
    return max((int(name.removeprefix(_SCOPE)) for name in names), default=0)


def are_in_vain(graph: Graph, batch: Sequence[int]) -> bool:
    """Whether tiles would not reach one, which must then keep its own split.

    That is so in a loop or a call, for all but the largest heads, and where rows meet other rows.
    """
    if any(tiles(x) for eqn in graph.eqns if not tiles(eqn) for x in eqn.walk()):
        return True
    if not (products := {x for x in graph.eqns if x.name == "dot_general" and tiles(x)}):
        return False
    asked = list(itertools.takewhile(lambda x: any(map(tiles, x.products)), heads.of(graph, 0)))
    with_rows = {graph.inputs[at] for at in batch}
    for eqn in graph.eqns:
        if not with_rows.isdisjoint(eqn.operands):
            with_rows.update(eqn.results)
    mixes_rows = any(with_rows.issuperset(eqn.operands) for x in asked for eqn in x.products)
    return mixes_rows or not products <= {eqn for head in asked for eqn in head.work}
