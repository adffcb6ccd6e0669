"""Accumulating inside one step when the batch's rows are split over replicas.

Each replica then holds a partial gradient: its own rows' gradient, times the fraction of the weight
that those rows have. The partial gradients of all replicas add up to the sub-batch's gradient.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, PassFn

T = TypeVar("T")
AXIS = "paxclip_replicas"
"""The name of the replicas' axis under `over_replicas`."""


def weights(own: jax.Array, axes: str | Axes) -> tuple[jax.Array, jax.Array]:
    """Returns this replica's weight and that of all. A negative one must not hide in the sum."""
    own = placement.make_varying(own, axes)
    return own, jax.lax.psum(jnp.where(own < 0, jnp.nan, own), axes)


def partial(value: jax.Array, own: jax.Array, total: jax.Array) -> jax.Array:
    """Returns this replica's term of the weighted mean of `value`."""
    return jnp.where(own != 0, trees.widen(value) * jnp.where(own != 0, own / total, 0), 0)


def without_empty(grads: Tree, is_empty: Any) -> Tree:
    """The gradient of a replica with only padding may be 0 / 0. This makes that 0."""
    leaves = map(trees.widen, trees.gradients(grads))
    return trees.with_gradients(
        grads, [jnp.where(is_empty & ~jnp.isfinite(leaf), 0, leaf) for leaf in leaves]
    )


def as_partial(pass_fn: PassFn, axis_name: str) -> PassFn:
    """Makes a pass return its replica's partial gradient, and all replicas' loss and weight."""

    def partial_pass(rows: Tree, key: jax.Array | None, mutable: Tree) -> SubBatch:
        done = pass_fn(rows, batches.fold_in(key, jax.lax.axis_index(axis_name)), mutable)
        own, total = weights(done.weight, axis_name)
        leaves = [partial(leaf, own, total) for leaf in trees.gradients(done.grads)]
        loss = jax.lax.psum(partial(done.loss, own, total), axis_name)
        grads = trees.with_gradients(done.grads, leaves)
        return done._replace(loss=loss, weight=total, grads=grads)

    return partial_pass


def over_replicas(
    function: Callable[[Tree], tuple[Tree, Tree]], batch: Tree, mesh: Mesh, axis: Any, loop: Loop
) -> tuple[Tree, Tree]:
    """Maps `function` over each replica's rows, under the axis name `AXIS`.

    `function` returns a pair: what is the same on all replicas, and what each has of its own. The
    latter gains a first axis. A `psum` over `AXIS` becomes an all-reduce over the mesh's `axis`.
    """
    replicas = count(mesh, placement.as_axes(axis))
    rows = batches.check_rows(batch, loop.length, replicas, loop.group_size)
    folded = batches.fold(batch, (replicas, rows // replicas))
    shared, own = jax.vmap(
        function,
        in_axes=(jax.tree.map(lambda x: 0 if jnp.ndim(x) else None, folded),),
        out_axes=(None, 0),
        axis_name=AXIS,
        spmd_axis_name=axis,
    )(folded)
    return shared, own


def within_one(function: Callable[[Tree], T], axes: Axes) -> Callable[[Tree], T]:
    """Takes `axes` out of a function's sharding constraints, for use under `over_replicas`.

    The model's own constraints split rows over them, and `over_replicas` has done that already.
    """

    def call(rows: Tree) -> T:
        program = Program.of(function, rows)
        return program.with_constraints(lambda each: placement.without(each, axes))(rows)

    return call


def over_explicit_replicas(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    batch: Tree,
    shared: Tree,
    mesh: Mesh,
    axes: Axes,
) -> Any:
    """Runs `function(rows, shared)` on each replica, under the mesh's own explicit `axes`.

    JAX cannot lower the `psum` of `over_replicas` there. `function` returns what is the same on all
    replicas, and rows, which are joined.
    """
    specs = jax.tree.map(lambda x: PartitionSpec(axes) if jnp.ndim(x) else PartitionSpec(), batch)

    def placed(leaf: Any, first: Axes = ()) -> Any:
        spec = recent_jax.typeof(leaf).sharding.spec
        kept = [tuple(a for a in placement.as_axes(each) if a not in axes) for each in spec]
        kept[:1] = [first + each for each in kept[:1]]
        return placement.reshard(leaf, NamedSharding(mesh, PartitionSpec(*kept)))

    return recent_jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(specs, PartitionSpec()),
        out_specs=(PartitionSpec(), PartitionSpec(axes)),
        axis_names=set(axes),
    )(jax.tree.map(lambda x: placed(x, axes), batch), jax.tree.map(placed, shared))


def count(mesh: Mesh, axes: Axes) -> int:
    """How many replicas these axes of the mesh make."""
    for axis in axes:
        if axis not in mesh.shape:
            raise ValueError(f"The mesh has no axis {axis!r}: name one of {mesh.axis_names}.")
    return placement.size(mesh, axes)


def kept_on_replica(mesh: Mesh) -> Callable[[Tree], Tree]:
    """Returns a constraint that, under `over_replicas`, keeps each replica's sum on its devices."""

    def constrain(x: jax.Array) -> Any:
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    return lambda tree: trees.with_gradients(tree, list(map(constrain, trees.gradients(tree))))
