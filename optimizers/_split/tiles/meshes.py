"""Tiles on a mesh, with no more traffic than the whole head has.

Where the tokens are sharded, the compiler would all-reduce the head's gradient for each tile, and
might gather the head as often. So each shard of tokens gets a copy of the head before the loop. The
derivative of that copying is one all-reduce after it.
"""

import functools
from typing import NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import advice
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.tiles import heads
from paxclip.optimizers._split.tiles.heads import Head


class Shards(NamedTuple):
    """How the logits are sharded. A dimension that is not has no entry."""

    mesh: Mesh | None = None
    axes: dict[int, Axes] = {}  # noqa: RUF012

    @classmethod
    def of(cls, graph: Graph, head: Head, taken: Axes) -> "Shards | None":
        """`None` where the program does not show it. Replicas have the axes that are `taken`."""
        logits = head.logits
        constraints = [eqn for eqn in graph.walk() if eqn.name == "sharding_constraint"]
        typed = getattr(getattr(logits.aval, "sharding", None), "mesh", None)
        meshes = [mesh for eqn in constraints for mesh, _ in advice.shardings(eqn)] + [typed]
        if not (mesh := next((x for x in meshes if x is not None and not x.empty), None)):
            return cls()
        bound = (*taken, *getattr(typed, "manual_axes", ()))
        free = {x for x, size in mesh.shape.items() if size > 1 and not versions.is_bound(x)}
        free.difference_update(bound)
        spec = [versions.sharding_axes(logits.aval, dim) for dim in range(len(logits.shape))]
        if not free <= set(getattr(typed, "explicit_axes", ())):
            own = (x for x in constraints if x in head.work and x.operands[0].shape == logits.shape)
            given = next((spec for eqn in own for _, spec in advice.shardings(eqn)), None)
            if given is None or PartitionSpec.UNCONSTRAINED in given:
                return None
            spec = list(map(placement.as_axes, given))
        axes = {dim: tuple(x for x in names if x in free) for dim, names in enumerate(spec)}
        return cls(mesh, {dim: names for dim, names in axes.items() if names})

    def count(self, *dims: int) -> int:
        """Into how many shards these dimensions are divided."""
        axes = tuple(axis for dim in dims for axis in self.axes.get(dim, ()))
        return placement.size(self.mesh, axes) if self.mesh else 1


class Copies(NamedTuple):
    """Those of the weights of one of a head's products. `side` is the operand with the tokens."""

    product: Eqn
    side: int
    shards: Shards

    @property
    def weights(self) -> Var:
        return self.product.operands[1 - self.side]

    @property
    def dims(self) -> list[int]:
        """The logits' dimensions of tokens that are sharded."""
        sides = [side for side, _ in heads.sources(self.product)]
        return [dim for dim in self.shards.axes if sides[dim] == self.side]

    @property
    def _axes(self) -> Axes:
        return tuple(axis for dim in self.dims for axis in self.shards.axes[dim])

    def of(self, weights: jax.Array) -> jax.Array:
        """The weights, with a leading dimension for each of the `dims`."""
        mesh, leading = self.shards.mesh, [self.shards.axes[dim] for dim in self.dims]
        assert mesh
        shape = (*map(self.shards.count, self.dims), *weights.shape)
        if set(self._axes) <= set(getattr(mesh, "explicit_axes", ())):
            whole: Tree = placement.without(recent_jax.typeof(weights).sharding, self._axes)
            sharding = whole.update(spec=PartitionSpec(*leading, *whole.spec))
            copies: jax.Array = recent_jax.numpy.broadcast_to(
                placement.reshard(weights, whole), shape, out_sharding=sharding
            )
            return copies
        spec: list[object] = [PartitionSpec.UNCONSTRAINED] * weights.ndim
        for dim, (side, at) in enumerate(heads.sources(self.product)):
            if side != self.side:
                spec[at] = self.shards.axes.get(dim)
        sharding = NamedSharding(mesh, PartitionSpec(*leading, *spec))
        copies = jax.lax.with_sharding_constraint(jax.numpy.broadcast_to(weights, shape), sharding)
        return copies

    def multiplied(self, operands: Arrays) -> Arrays:
        """The product, from its own operands and then the copies."""
        changes = {
            key: placement.without(value, self._axes)
            for key, value in self.product.params.items()
            if key == "out_sharding"
        }

        def on_shard(tokens: jax.Array, weights: jax.Array, dims: list[int]) -> jax.Array:
            if not dims:
                factors = [weights, tokens] if self.side else [tokens, weights]
                return versions.bind(self.product.traced, factors, changes)[0]
            dim, (_, at) = dims[0], heads.sources(self.product)[dims[0]]
            blocks = tokens.reshape(*tokens.shape[:at], len(weights), -1, *tokens.shape[at + 1 :])
            mapped = jax.vmap(functools.partial(on_shard, dims=dims[1:]), (at, 0), dim)
            return jax.lax.collapse(mapped(blocks, weights), dim, dim + 2)

        return [on_shard(operands[self.side], operands[-1], self.dims)]
