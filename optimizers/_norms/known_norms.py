"""Passing a gradient's norms to a clipper that stands inside an optax chain.

The accumulator has often measured the gradient that it hands to the inner optimizer. An optax chain
has no way to carry those norms to the clipper, so they are offered in a context variable, and the
clipper recognizes the arrays by identity. A clipper that gets other arrays finds nothing and
measures them itself, so a miss costs one pass and changes no norm. What does change a norm, namely
which leaves are shards or no gradients at all, is offered by the leaves' names.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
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


class Offer(NamedTuple):
    """What the accumulator tells the clippers inside its optimizer."""

    leaves: Sequence[jax.Array] = ()
    known: Known | None = None
    """What it knows about those very arrays."""
    axes: Mapping[str, Axes] = MappingProxyType({})
    """By a variable's name, the axes over which it is a shard."""
    overwritten: Overwritten = Overwritten()

    def recall(self, leaves: Sequence[jax.Array]) -> Known | None:
        """What is on offer for these arrays, or `None` unless all of them are on offer."""
        ours, given = list(map(id, self.leaves)), list(map(id, leaves))
        if self.known is None or ours == given:  # One array may stand in two places.
            return self.known
        indices = {key: index for index, key in enumerate(ours)}
        is_offered = indices.keys() >= set(given)
        return self.known.subset([indices[key] for key in given]) if is_offered else None


_NOTHING = Offer()
_offer = contextvars.ContextVar("offer", default=_NOTHING)


@contextlib.contextmanager
def offering(offer: Offer) -> Iterator[None]:
    """Makes an offer to the clippers that run inside the `with` block."""
    token = _offer.set(offer)
    try:
        yield
    finally:
        _offer.reset(token)


def offered() -> Offer:
    """The offer that holds here."""
    return _offer.get()
