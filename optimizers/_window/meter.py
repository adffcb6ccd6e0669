"""Measuring a gradient in as much detail as the rules and the guards need."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from paxclip.optimizers._base import checks, placement, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Part
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._norms.known_norms import Known
from paxclip.optimizers._norms.measuring import Norms


class Reading(NamedTuple):
    """A gradient's norms. This is all that the rules learn about it."""

    norms: Norms
    parts: Sequence[Part]
    """What each of `norms.parts` belongs to."""
    group_norms: dict[str, jax.Array]
    """The norm of each of the meter's `groups`."""


def stacked_by(patterns: Sequence[str]) -> Callable[[str], int]:
    """Reads a `stacked` argument. Variables that match have one leading dimension of layers."""
    checked = checks.patterns("stacked", patterns)
    return lambda name: int(any(re.search(pattern, name) for pattern in checked))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Meter:
    """Knows how a model's variables are stacked, grouped and sharded."""

    layer_rank: Callable[[str], int] | None = None
    """How many leading dimensions of a variable count layers. `None` keeps variables whole."""
    groups: Mapping[str, str] | None = None
    """The group of each variable, where the skip threshold applies to each group's norm alone."""
    shards: Mapping[str, Sequence[int]] | None = None
    """Into how many shards a mesh divides each dimension of each variable, where that is known."""
    mesh: Mesh | None = None
    """The replicas' mesh, where they run under `vmap` and have several devices each."""
    sharded_over: Tree = None
    overwritten: Overwritten | None = None

    def read(self, grads: Tree) -> Reading:
        return self.reading(grads, self.norms(grads))

    def norms(self, grads: Tree) -> Norms:
        """A gradient's bare norms. They span its shards."""
        axes = placement.shard_axes(grads, self.sharded_over)
        leaves = trees.gradients(self.overwritten.hidden(grads) if self.overwritten else grads)
        return measuring.measure(leaves, axes=axes, layer_ranks=self.ranks(grads))

    def are_overwritten(self, grads: Tree) -> list[bool]:
        """Whether each leaf is a next value and no gradient."""
        if self.overwritten is None:
            return [False] * len(trees.gradients(grads))
        return self.overwritten.flags(grads)

    def blank(self, grads: Tree) -> Reading:
        """A reading of zeros, for a gradient that is not measured."""
        dtype = trees.norm_dtype(trees.gradients(grads))
        parts = jnp.zeros(len(self._parts(grads)), dtype)
        return self.reading(grads, Norms(jnp.zeros((), dtype), parts))

    def reading(self, grads: Tree, norms: Norms) -> Reading:
        """Labels norms that were measured already."""
        parts = self._parts(grads)
        if self.groups is None:
            return Reading(norms, parts, {})
        owners = np.array([self.groups.get(part.variable, "") for part in parts])
        group_norms = {
            group: measuring.combine(norms.parts[np.flatnonzero(owners == group)])
            for group in dict.fromkeys(self.groups.values())
        }
        return Reading(norms, parts, group_norms)

    def known(self, grads: Tree, reading: Reading | None) -> Known:
        """What a clipper can take over from this meter, with one norm for each variable."""
        leaves = trees.gradients(grads)
        norms = reading and measuring.per_leaf(reading.norms, leaves, self.ranks(grads))
        return Known(placement.shard_axes(grads, self.sharded_over), norms)

    def ranks(self, grads: Tree) -> list[int]:
        """How many leading dimensions of each leaf count its parts."""
        pairs = zip(trees.names(grads), trees.gradients(grads), strict=True)
        return [min(self.layer_rank(n), jnp.ndim(x)) if self.layer_rank else 0 for n, x in pairs]

    def _parts(self, grads: Tree) -> list[Part]:
        leaves = zip(trees.names(grads), trees.gradients(grads), self.ranks(grads), strict=True)
        return [
            Part(name, layer if rank else None)
            for name, leaf, rank in leaves
            for layer in range(math.prod(jnp.shape(leaf)[:rank]))
        ]
