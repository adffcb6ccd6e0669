"""Running a function on each replica of a mesh, under `jit`."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree

T = TypeVar("T")
AXIS = "paxclip_replicas"
"""The name of the replicas' axis under `vmap`."""


def current_mesh() -> Mesh:
    """The mesh that `jax.set_mesh` has set. It is empty where there is none, as on old JAX."""
    if not hasattr(jax.sharding, "get_abstract_mesh"):
        return Mesh(np.empty((), object), ())
    mesh: Mesh = recent_jax.sharding.get_abstract_mesh()
    return mesh


def are_explicit(mesh: Mesh, axes: Axes) -> bool:
    """Whether arrays' types name these axes of the mesh."""
    return not set(axes).isdisjoint(getattr(mesh, "explicit_axes", ()))


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The places along some axes of a mesh. Each has a block of the batch's rows.

    Explicit axes take `shard_map`, because JAX cannot lower the `psum` of a `vmap` there. Others
    take `vmap`, which leaves the remaining axes to the compiler on every JAX.
    """

    mesh: Mesh
    axes: Axes

    def __post_init__(self) -> None:
        for axis in self.axes:
            if axis not in self.mesh.shape:
                names = self.mesh.axis_names
                raise ValueError(f"The mesh has no axis {axis!r}: name one of {names}.")

    @property
    def count(self) -> int:
        return placement.size(self.mesh, self.axes)

    @property
    def are_explicit(self) -> bool:
        return are_explicit(self.mesh, self.axes)

    @property
    def named_axes(self) -> Axes:
        """The names by which a function under `run` exchanges values with the other replicas."""
        return self.axes if self.are_explicit else (AXIS,)

    def run(
        self,
        function: Callable[[Tree, Tree], tuple[T, Tree]],
        batch: Tree,
        shared: Tree = None,
        *,
        is_typed: bool = True,
    ) -> tuple[T, Tree]:
        """Runs `function(rows, shared)` on each replica. A scalar in `batch` goes to all.

        It returns a pair: what is the same on all replicas, and rows, which are joined. It must
        close over no array with an explicit sharding. Unless `is_typed`, JAX does not track which
        values differ between the replicas.
        """
        if self.are_explicit:
            return self._in_shard_map(function, batch, shared, is_typed)

        def one_replica(rows: Tree) -> tuple[T, Tree]:
            if self.axes == (AXIS,):  # No constraint of the model's can name this axis.
                return function(rows, shared)
            # The model's own constraints split rows over the axes, and that is done already.
            program = Program.of(lambda rows: function(rows, shared), rows)
            return program.with_constraints(lambda x: placement.without(x, self.axes))(rows)

        def folded(leaf: jax.Array) -> jax.Array:
            return leaf.reshape(self.count, len(leaf) // self.count, *leaf.shape[1:])

        common, rows = jax.vmap(
            one_replica,
            in_axes=(jax.tree.map(lambda x: 0 if jnp.ndim(x) else None, batch),),
            out_axes=(None, 0),
            axis_name=AXIS,
            spmd_axis_name=self.axes,
        )(jax.tree.map(lambda x: folded(x) if jnp.ndim(x) else x, batch))
        return common, jax.tree.map(lambda x: jax.lax.collapse(x, 0, min(x.ndim, 2)), rows)

    def kept_apart(self, tree: Tree) -> Tree:
        """Under `run`, keeps each replica's copy of the real leaves on that replica's devices."""
        if self.are_explicit:
            return tree

        def constrained(leaf: jax.Array) -> Tree:
            free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * leaf.ndim)
            return jax.lax.with_sharding_constraint(leaf, NamedSharding(self.mesh, free))

        return trees.with_gradients(tree, list(map(constrained, trees.gradients(tree))))

    def _in_shard_map(
        self,
        function: Callable[[Tree, Tree], tuple[T, Tree]],
        batch: Tree,
        shared: Tree,
        is_typed: bool,
    ) -> tuple[T, Tree]:
        by_rows, whole = PartitionSpec(self.axes), PartitionSpec()

        def placed(leaf: jax.Array, first: Axes = ()) -> Tree:
            """Shards the first dimension over `first`, and no other over the replicas."""
            spec = list(map(placement.as_axes, recent_jax.typeof(leaf).sharding.spec))
            wanted = [tuple(axis for axis in axes if axis not in self.axes) for axes in spec]
            wanted[:1] = [first + axes for axes in wanted[:1]]
            if wanted == spec:
                return leaf
            return placement.reshard(leaf, NamedSharding(self.mesh, PartitionSpec(*wanted)))

        results: tuple[T, Tree] = recent_jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(jax.tree.map(lambda x: by_rows if jnp.ndim(x) else whole, batch), whole),
            out_specs=(whole, by_rows),
            axis_names=set(self.axes),
            check_vma=is_typed,
        )(jax.tree.map(lambda x: placed(x, self.axes), batch), jax.tree.map(placed, shared))
        return results
