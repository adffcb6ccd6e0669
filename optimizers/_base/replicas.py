"""Running a function on each replica of a mesh, under `jit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap  # type: ignore[attr-defined]
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import exchange, placement, trees, versions
from paxclip.optimizers._base.in_place import Leaves
from paxclip.optimizers._base.placement import Axes, recent_jax, reshard
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Arrays, Tree

T = TypeVar("T")
_Move = Callable[[jax.Array, jax.Array, int], jax.Array]
"""Takes an array, this replica's index, and the number of replicas."""
AXIS = "paxclip_replicas"
"""The name of the replicas' axis under `vmap`."""
_PARTS = 16
"""A large leaf is all-reduced in so many."""


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The places along some axes of a mesh. Each has a block of the batch's rows.

    A mesh with explicit axes takes `shard_map`, because JAX cannot lower the `psum` of a `vmap`
    there. Others take `vmap`, which leaves the remaining axes to the compiler on every JAX.
    """

    mesh: Mesh
    axes: Axes
    gathers: bool = False
    """Whether the axes may shard the trained weights, of which each replica then gets a copy."""
    argument: str = "axis_name"
    """The one by which the user names the axes."""

    def __post_init__(self) -> None:
        for axis in self.axes:
            if axis not in self.mesh.shape:
                names = self.mesh.axis_names
                raise ValueError(f"The mesh has no axis {axis!r}: name one of {names}.")

    @classmethod
    def named(cls, axis_name: str | Axes | None, mesh: Mesh | None) -> "Replicas | None":
        """Those that a user means. There are none where `pmap` or the like has bound the axes."""
        if not (axes := placement.as_axes(axis_name)):
            return None if axis_name is None else cls(placement.current_mesh(), ())
        if any(map(versions.is_bound, axes)):
            if mesh is not None:
                raise ValueError(
                    f"axis_name={axes!r} belongs to a pmap or a shard_map around this call, and "
                    "mesh= is for a call under jit: leave mesh out."
                )
            return None
        if (mesh := mesh or placement.current_mesh()).empty:
            raise ValueError(
                f"axis_name={axes!r} is no axis of a pmap or a shard_map around this call, and no "
                "mesh is set: give mesh=, or leave axis_name out."
            )
        replicas = cls(mesh, axes)
        # Old JAX would gather over the other axes too, and so undo tensor parallelism.
        gathers = hasattr(jax, "shard_map") or replicas.count == mesh.size
        return dataclasses.replace(replicas, gathers=gathers)

    @property
    def count(self) -> int:
        return placement.size(self.mesh, self.axes)

    @property
    def are_explicit(self) -> bool:
        """Whether arrays' types name any axis of the mesh."""
        return bool(getattr(self.mesh, "explicit_axes", ()))

    @property
    def are_devices(self) -> bool:
        """Whether each is one device, and they run under `vmap`."""
        return self.count == self.mesh.size and not self.are_explicit

    @property
    def named_axes(self) -> Axes:
        """The names by which a function under `run` exchanges values with the other replicas."""
        return self.axes if self.are_explicit else (AXIS,)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A block in which to trace programs that are later called under `run`."""
        if not self.are_explicit:
            with versions.named_axes({AXIS: self.count}):
                yield
            return
        sizes = {axis: self.mesh.shape[axis] for axis in self.axes}
        manual = placement.with_manual(placement.current_mesh(self.mesh), self.axes)
        with versions.named_axes(sizes), recent_jax.sharding.use_abstract_mesh(manual):
            yield

    def run(
        self, function: Callable[[Tree, Tree], tuple[T, Tree]], batch: Tree, shared: Tree = None
    ) -> tuple[T, Tree]:
        """Runs `function(rows, shared)` on each replica.

        It returns a pair: what is the same on all replicas, and rows, which are joined. It must
        close over no array with an explicit sharding.
        """
        if self.are_explicit:
            return self._in_shard_map(function, batch, shared)

        def folded(leaf: jax.Array) -> jax.Array:
            return leaf.reshape(self.count, len(leaf) // self.count, *leaf.shape[1:])

        stacks = jax.tree.map(folded, batch)
        # Under the `vmap`, JAX would take a `shard_map`'s residuals for equal on all replicas.
        with self.entered():
            first = jax.tree.map(lambda stack: stack[0], stacks)
            program = Program.of(lambda rows: function(rows, shared), first)
        # The model's own constraints split rows over the axes, and that is done already.
        program = program.with_constraints(lambda x: placement.without(x, self.axes))

        def one_replica(rows: Tree) -> tuple[T, Tree]:
            with versions.shared_shard_maps():
                common, own = program(rows)
            return jax.tree.map(_of_first, common), own

        mapped = jax.vmap(one_replica, out_axes=(None, 0), axis_name=AXIS, spmd_axis_name=self.axes)
        common, rows = mapped(stacks)
        return common, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows)

    def gathered(self, weights: Arrays) -> Arrays:
        """Makes whole what the axes shard. A constraint could not leave the other axes free."""
        if self.are_explicit or not self.gathers:
            return weights
        whole = PartitionSpec()
        mapped = versions.Mapped(self.mesh, (), (), self.axes, is_typed=True)
        gather = jax.custom_jvp(lambda xs: list(mapped.call(trees.unchanged, (whole,), whole, xs)))
        # Old XLA cannot compile the `psum` in the `shard_map`'s own derivative.
        gather.defjvp(lambda primals, tangents: (gather(*primals), tangents[0]))
        return gather(weights)

    def kept_apart(self, tree: Tree) -> Tree:
        """Under `run`, keeps each replica's copy of the real leaves on that replica's devices."""
        if self.are_explicit:
            return tree

        def constrained(leaf: jax.Array) -> Tree:
            free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * leaf.ndim)
            return jax.lax.with_sharding_constraint(leaf, NamedSharding(self.mesh, free))

        return trees.with_gradients(tree, list(map(constrained, trees.gradients(tree))))

    def total(self, terms: Arrays) -> Arrays:
        """Under `run`, sums a gradient over the replicas.

        XLA gives an all-reduce's result a new buffer. So the largest leaves, such as stacked
        layers, go in parts, unless they may be sharded: to take a part might then gather them.
        """
        large = {at: terms[at] for at in trees.largest(terms) if terms[at].size % _PARTS == 0}
        if not large or self.count < self.mesh.size:
            return exchange.total(terms, self.named_axes)
        if self.are_explicit:
            # A type may name an axis of size 1, and JAX would then refuse to cut the parts.
            whole = NamedSharding(placement.current_mesh(), PartitionSpec())
            sums = _total_in_parts({at: reshard(x, whole) for at, x in large.items()}, self.axes)
            sums = {at: reshard(x, recent_jax.typeof(large[at]).sharding) for at, x in sums.items()}
        else:
            mapped = versions.Mapped(self.mesh, (), (), self.mesh.axis_names, is_typed=False)
            index = jax.lax.axis_index(AXIS)
            sums = mapped.call(
                lambda stacks: _total_in_parts({at: x[0] for at, x in stacks.items()}, self.axes),
                (PartitionSpec(self.axes),),
                PartitionSpec(),
                {at: _side_by_side(x, index, self.count) for at, x in large.items()},
            )
        rest = {at: x for at, x in enumerate(terms) if at not in large}
        return list(jax.tree.leaves(sums | exchange.total(rest, self.named_axes)))

    def nested(
        self, mapped: versions.Mapped, function: Callable[[Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        """Under `run`, runs one replica's part of a `shard_map` that also maps over the axes."""
        in_specs, out_specs = (
            [placement.spec_without(spec, self.axes) for spec in specs]
            for specs in (mapped.in_specs, mapped.out_specs)
        )
        mapped = mapped._replace(is_typed=False)
        if self.are_explicit:
            others = tuple(axis for axis in mapped.axes if axis not in self.axes)
            mapped = mapped._replace(mesh=placement.current_mesh(), axes=others)
            return list(mapped.call(function, (in_specs,), out_specs, arrays))

        # Its derivative would sum over each axis that the specs leave out. So they name these too.
        def of_first(stacks: Arrays) -> Arrays:
            return [x[None] for x in function([stack[0] for stack in stacks])]

        in_specs, out_specs = (
            [PartitionSpec(self.axes, *spec) for spec in specs] for specs in (in_specs, out_specs)
        )
        stacks = [_transposable(_side_by_side, _own, jnp.asarray(x)) for x in arrays]
        stacks = mapped.call(of_first, (in_specs,), out_specs, stacks)
        return [_transposable(_own, _side_by_side, stack) for stack in stacks]

    def _in_shard_map(
        self, function: Callable[[Tree, Tree], tuple[T, Tree]], batch: Tree, shared: Tree
    ) -> tuple[T, Tree]:
        by_rows, whole = PartitionSpec(self.axes), PartitionSpec()
        mesh = placement.current_mesh(self.mesh)

        def placed(leaf: jax.Array, first: Axes = ()) -> Tree:
            """Shards the first dimension over `first`, and no other over the replicas."""
            spec = list(map(placement.as_axes, recent_jax.typeof(leaf).sharding.spec))
            wanted = [tuple(axis for axis in axes if axis not in self.axes) for axes in spec]
            wanted[:1] = [first + axes for axes in wanted[:1]]
            if wanted == spec:
                return leaf
            return reshard(leaf, NamedSharding(mesh, PartitionSpec(*wanted)))

        shown = tuple(axis for axis in self.axes if axis in getattr(mesh, "explicit_axes", ()))
        arrays = jax.tree.map(lambda x: placed(x, shown), batch), jax.tree.map(placed, shared)
        mapped = versions.Mapped(mesh, (), (), self.axes, is_typed=False)
        results: tuple[T, Tree] = mapped.call(function, (by_rows, whole), (whole, by_rows), *arrays)
        return results


def _total_in_parts(leaves: Leaves, axes: Axes) -> Leaves:
    """Each part's total takes that part's place."""

    def turn(index: jax.Array, parts: Leaves) -> Leaves:
        totals = exchange.total({at: x[index] for at, x in parts.items()}, axes)
        return {
            at: jax.lax.dynamic_update_index_in_dim(parts[at], x, index, 0)
            for at, x in totals.items()
        }

    parts = jax.lax.fori_loop(
        0, _PARTS, turn, {at: x.reshape(_PARTS, -1) for at, x in leaves.items()}
    )
    return {at: x.reshape(leaves[at].shape) for at, x in parts.items()}


def _of_first(value: jax.Array) -> jax.Array:
    """One copy of a value that all replicas have, even if `vmap` cannot tell that they agree."""
    return jax.lax.all_gather(value, AXIS)[0] if versions.is_batched(value) else value


def _side_by_side(value: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """All replicas' values, on a new first dimension. It only leaves the `vmap`: no data moves."""
    repeated = functools.partial(jax.lax.broadcast, sizes=[count])
    stacked = custom_vmap(lambda x, _: repeated(x))
    stacked.def_vmap(lambda _, are_batched, x, __: (x if are_batched[0] else repeated(x), False))
    stack: jax.Array = stacked(value, index)
    return stack


def _own(stack: jax.Array, index: jax.Array, count: int) -> jax.Array:
    """The inverse of `_side_by_side`."""
    picked = custom_vmap(lambda x, index: x[index])
    picked.def_vmap(lambda _, __, x, ___: (x, True))
    value: jax.Array = picked(stack, index)
    return value


def _transposable(move: _Move, back: _Move, value: jax.Array) -> jax.Array:
    """Its rules cannot name the axis, since a second derivative calls them outside the `vmap`."""
    count = exchange.count((AXIS,))
    function = jax.custom_vjp(lambda x, index: move(x, index, count))
    function.defvjp(
        lambda x, index: (move(x, index, count), index),
        lambda index, cotangent: (back(cotangent, index, count), None),
    )
    moved: jax.Array = function(value, jax.lax.axis_index(AXIS))
    return moved
