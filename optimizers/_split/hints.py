"""A head that the user has wrapped in `sub_batched`, inside a loss that paxclip splits too.

To the outer plan it would be a custom derivative whose rows must be joined. So it leaves its own
operations in the outer trace, in a scope that asks for as many tiles.
"""

import contextlib

import jax

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.graph import Eqn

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
