"""Passing a gradient's norms to a clipper that stands inside an optax chain.

The accumulator has often measured the gradient that it hands to the inner optimizer. An optax chain
has no way to carry those norms to the clipper, so they are offered in a context variable, and the
clipper recognizes the arrays by identity. A clipper that gets other arrays finds nothing and
measures them itself, so a miss costs one pass and changes no norm. What does change a norm, namely
which leaves are shards or no gradients at all, is offered by the leaves' names.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._norms.measuring import Norms


class Known(NamedTuple):
    """What the accumulator knows about the leaves of a gradient."""

    axes: Sequence[Axes] = ()
    """For each leaf, the named axes over which it is one shard of a larger array."""
    norms: Norms | None = None
    """The 2-norms, with one part for each leaf, if they were measured."""

    def norms_at(
        self, positions: list[int], leaves: Sequence[jax.Array], axes: list[Axes]
    ) -> Norms | None:
        """The 2-norms over `axes` of the leaves at these positions, if they follow from `norms`."""
        is_whole = positions == list(range(len(self.axes)))
        if axes != [self.axes[at] for at in positions] or (any(axes) and not is_whole):
            return None
        return self.norms and measuring.of_subset(self.norms, leaves, positions)


class Offer(NamedTuple):
    """What the accumulator tells the clippers inside its optimizer."""

    leaves: Sequence[jax.Array] = ()
    known: Known = Known()
    names: Sequence[str] = ()
    overwritten: Overwritten = Overwritten()

    def positions(self, leaves: Sequence[jax.Array]) -> list[int]:
        """Where these very arrays stand among those on offer. It is empty unless all do."""
        ours, given = list(map(id, self.leaves)), list(map(id, leaves))
        if ours == given:  # One array may stand in two places.
            return list(range(len(ours)))
        places = {key: at for at, key in enumerate(ours)}
        return [places[key] for key in given] if places.keys() >= set(given) else []

    def axes_of(self, grads: Tree) -> list[Axes]:
        """Those over which each leaf is a shard: by identity, else by name, else by its type."""
        if positions := self.positions(trees.gradients(grads)):
            return [self.known.axes[at] for at in positions]
        by_name = dict(zip(self.names, self.known.axes, strict=False))
        pairs = zip(trees.names(grads), placement.shard_axes(grads, None), strict=True)
        return [by_name.get(name, typed) for name, typed in pairs]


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
