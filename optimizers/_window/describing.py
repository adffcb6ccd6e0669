"""Measuring a sub-batch inside the loop, one leaf or one layer at a time.

Each leaf leaves a small description, and is then free. Descriptions add up, over a leaf's layers
and over the replicas, so one exchange gives the norms of a whole window's sub-batches.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import exchange, kernels, placement, replicas, trees, versions
from paxclip.optimizers._base.in_place import Layer, Leaves
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._norms import fingerprints, measuring, summing
from paxclip.optimizers._norms.measuring import Norms
from paxclip.optimizers._window.meter import Meter
from paxclip.optimizers._window.sharding import WeightSharding

Description = dict[int, Tree]
"""For each bundle, by its number: sums of squares, a fingerprint, or a small bundle's leaves."""


class _Kind(NamedTuple):
    """What the leaves of a bundle have in common."""

    shards: Axes
    """The named axes over which each is a shard."""
    replicas: Axes
    """Those over which each is a partial gradient."""
    group: str | None
    """A group's norm decides something, so on replicas each has a fingerprint of its own."""


@dataclasses.dataclass(frozen=True)
class Describer:
    """Describes gradients of `weights`, of which it reads only the names and the types."""

    meter: Meter
    placed: WeightSharding
    weights: Tree

    def __call__(self, terms: Leaves, layer: Layer, number: jax.Array) -> Description:
        """Describes some leaves. The sub-batch's `number` in the run chooses the signs."""
        described = functools.partial(self._described, terms, number)
        if all(list(order) == sorted(order) for order in layer.orders.values()):
            return described(layer)
        as_given = dataclasses.replace(layer, orders={})
        return kernels.on_cpu(lambda: described(layer), lambda: described(as_given))

    def _described(self, terms: Leaves, number: jax.Array, layer: Layer) -> Description:
        terms = {at: self._prepared(at, term, layer) for at, term in terms.items()}
        seed = fingerprints.mixed(number.astype(jnp.uint32))
        for index in layer.index:
            seed = fingerprints.mixed(seed + index.astype(jnp.uint32) + 1)
        described: Description = {}
        for key, (kind, bundle) in enumerate(self._bundles.items()):
            if not (members := [at for at in bundle if at in terms]):
                continue
            leaves, ranks = [terms[at] for at in members], [self._ranks[at] for at in members]
            table = functools.partial(self._table, bundle, members, layer)
            if not kind.replicas:
                described[key] = table(measuring.squares(leaves, ranks).T)
            elif self._is_small(bundle):
                described[key] = list(map(trees.widen, leaves))
            else:
                shards = [self._shards(at, terms[at], layer, kind.replicas) for at in members]
                of_call = fingerprints.mixed(seed + np.uint32(members[0]))
                made = fingerprints.of(leaves, ranks, of_call, shards, self.meter.mesh)
                described[key] = made._replace(parts=table(made.parts))
        return described

    @property
    def whole(self) -> list[int]:
        """The leaves that must not come in layers, because they are their own description."""
        partial = (bundle for kind, bundle in self._bundles.items() if kind.replicas)
        return [at for bundle in partial if self._is_small(bundle) for at in bundle]

    def norms(self, descriptions: Sequence[Description]) -> Norms:
        """A sub-batch's norms, from descriptions that cover it. All replicas get the same."""
        if not self._bundles:
            return measuring.measure([])
        of_bundles, owners = [], []
        for key, (kind, bundle) in enumerate(self._bundles.items()):
            terms = [described[key] for described in descriptions if key in described]
            added = jax.tree.map(lambda *x: functools.reduce(jnp.add, x), *terms)
            parts = self._part_norms(kind, bundle, exchange.total(added, kind.replicas))
            of_bundles.append(measuring.across_shards(parts, 2, kind.shards))
            owners += [at for at in bundle for _ in range(self._num_parts(at))]
        parts = jnp.concatenate(of_bundles)
        parts = parts if owners == sorted(owners) else parts[np.argsort(owners, kind="stable")]
        return Norms(measuring.combine(parts), parts)

    def _part_norms(self, kind: _Kind, bundle: list[int], described: Tree) -> jax.Array:
        if not kind.replicas:
            sums = described.T
        elif self._is_small(bundle):
            sums = measuring.squares(described, [self._ranks[at] for at in bundle])
        else:
            return fingerprints.Fingerprint(*described).part_norms()
        return measuring.roots(sums, [self._leaves[at] for at in bundle])

    def _prepared(self, at: int, term: jax.Array, layer: Layer) -> jax.Array:
        """A next value counts only if it is not finite."""
        term = jax.lax.stop_gradient(term).transpose(self._order(at, layer))
        term = jnp.where(jnp.isfinite(term), 0, term) if self._are_overwritten[at] else term
        return measuring.at_least(term, self._dtype)

    def _order(self, at: int, layer: Layer) -> list[int]:
        """That in which a leaf's dimensions are read. Those that count parts stay first."""
        rank, order = self._ranks[at], layer.orders.get(at, range(jnp.ndim(self._leaves[at])))
        return [*range(rank), *(dim for dim in order if dim >= rank)]

    def _shards(self, at: int, term: jax.Array, layer: Layer, axes: Axes) -> tuple[int, ...]:
        """For each dimension of a term, a multiple of its number of shards on one replica."""
        if self.meter.shards and (known := self.meter.shards.get(self._names[at])):
            return tuple(known[dim] for dim in self._order(at, layer))
        (aval,), unseen = versions.types_of([term]), _unseen_shards(term, axes)
        return tuple(unseen * versions.shards(aval, dim) for dim in range(term.ndim))

    def _table(
        self, bundle: list[int], members: list[int], layer: Layer, rows: jax.Array
    ) -> jax.Array:
        """Puts the members' rows in their places among those of all the bundle's parts."""
        if members == bundle and not layer.index:
            return rows
        counts = list(map(self._num_parts, bundle))
        starts = dict(zip(bundle, itertools.accumulate(counts, initial=0), strict=False))

        def places(at: int) -> jax.Array:
            shape, rank = jnp.shape(self._leaves[at]), self._ranks[at]
            numbers = starts[at] + np.arange(self._num_parts(at))
            spread = numbers.reshape(shape[:rank] + (1,) * (len(shape) - rank))
            return layer.of(at, jnp.asarray(spread)).ravel()

        table = jnp.zeros_like(rows, shape=(sum(counts), rows.shape[1]))
        return table.at[jnp.concatenate(list(map(places, members)))].set(rows, unique_indices=True)

    @functools.cached_property
    def _bundles(self) -> dict[_Kind, list[int]]:
        """The positions of the leaves that are measured together."""
        meter, placed, bundles = self.meter, self.placed, dict[_Kind, list[int]]()
        typed = placement.shard_axes(self.weights, meter.sharded_over)
        for at, name in enumerate(self._names):
            sharded = placed.shards[at] if placed.shards else ()
            over = tuple(x for x in placed.axes if x not in sharded and exchange.count((x,)) > 1)
            shards = tuple(dict.fromkeys(x for x in (*typed[at], *placed.axes) if x not in over))
            group = meter.groups.get(name) if over and meter.groups else None
            bundles.setdefault(_Kind(shards, over, group), []).append(at)
        return bundles

    def _is_small(self, bundle: list[int]) -> bool:
        return sum(jnp.size(self._leaves[at]) for at in bundle) <= fingerprints.WIDTH

    def _num_parts(self, at: int) -> int:
        return summing.num_layers(self._leaves[at], self._ranks[at])

    @functools.cached_property
    def _leaves(self) -> Arrays:
        return trees.gradients(self.weights)

    @functools.cached_property
    def _names(self) -> Sequence[str]:
        return trees.names(self.weights)

    @functools.cached_property
    def _dtype(self) -> trees.DType:
        return trees.norm_dtype(self._leaves)

    @functools.cached_property
    def _ranks(self) -> list[int]:
        return self.meter.ranks(self.weights)

    @functools.cached_property
    def _are_overwritten(self) -> list[bool]:
        return self.meter.are_overwritten(self.weights)


def _unseen_shards(term: jax.Array, axes: Axes) -> int:
    """How many devices of one replica may share a term, without its type showing it."""
    mesh = placement.is_on_mesh(term) and placement.recent_jax.typeof(term).sharding.mesh
    if replicas.AXIS not in axes:
        return placement.size(mesh, mesh.auto_axes) if mesh else 1
    devices = placement.size(mesh, mesh.auto_axes) if mesh else jax.device_count()
    return max(devices // exchange.count(axes), 1)
