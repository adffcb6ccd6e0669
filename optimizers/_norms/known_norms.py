"""Passing a gradient's norms to a clipper that stands inside an optax chain.

The accumulator has often measured the gradient that it hands to the inner optimizer. An optax chain
has no way to carry those norms to the clipper, so they are offered in a context variable, and the
clipper recognizes the arrays by identity. A clipper that gets other arrays finds nothing and
measures them itself, so a miss costs one pass and changes no norm. What does change
a norm, namely which leaves are shards or no gradients at all, is offered by the leaves' names.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._norms.measuring import Norms


class Known(NamedTuple):
    """What the accumulator knows about some leaves of a gradient."""

    axes: Sequence[Axes]
    """For each leaf, the named axes over which it is one shard of a larger array."""
    norms: Norms | None
    """The 2-norms of the whole gradient, one part for each of its leaves, if they were measured."""
    positions: Sequence[int]
    """Where these leaves stand in the whole gradient."""

    def subset(self, indices: Sequence[int]) -> "Known":
        """What is known about those of the leaves that `indices` picks."""
        axes = [self.axes[index] for index in indices]
        return Known(axes, self.norms, [self.positions[index] for index in indices])

    def norms_of(self, leaves: Sequence[jax.Array], axes: Sequence[Axes]) -> Norms | None:
        """The leaves' 2-norms over `axes`, if these follow from what was measured."""
        if self.norms is None or list(axes) != list(self.axes):
            return None
        if any(axes) and list(self.positions) != list(range(len(self.norms.parts))):
            return None
        return measuring.of_subset(self.norms, leaves, self.positions)


_offer: contextvars.ContextVar[tuple[Sequence[jax.Array], Known] | None]
_offer = contextvars.ContextVar("known_norms", default=None)


@contextlib.contextmanager
def offering(leaves: Sequence[jax.Array], known: Known) -> Iterator[None]:
    """Lets the clippers that run inside the `with` block recall `known` for these very arrays."""
    token = _offer.set((leaves, known))
    try:
        yield
    finally:
        _offer.reset(token)


class Roles(NamedTuple):
    """What `accumulate` was told about the variables."""

    axes: Mapping[str, Axes]
    overwritten: Overwritten


_NO_ROLES = Roles({}, Overwritten())
_roles = contextvars.ContextVar("roles", default=_NO_ROLES)


@contextlib.contextmanager
def under(roles: Roles) -> Iterator[None]:
    """Gives these roles to the clippers that run inside the `with` block."""
    token = _roles.set(roles)
    try:
        yield
    finally:
        _roles.reset(token)


def roles() -> Roles:
    """The roles that hold here."""
    return _roles.get()


def recall(leaves: Sequence[jax.Array]) -> Known | None:
    """What is on offer for these arrays, or `None` unless all of them are on offer."""
    if (offer := _offer.get()) is None:
        return None
    if list(map(id, leaves)) == list(map(id, offer[0])):  # One array may stand in two places.
        return offer[1]
    indices = {id(leaf): index for index, leaf in enumerate(offer[0])}
    if any(id(leaf) not in indices for leaf in leaves):
        return None
    return offer[1].subset([indices[id(leaf)] for leaf in leaves])
