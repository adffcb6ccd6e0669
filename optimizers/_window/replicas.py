"""Accumulating inside one step when the batch's rows are split over replicas.

Each replica then holds a partial gradient: its own rows' gradient, times the fraction of the weight
that those rows have. The partial gradients of all replicas add up to the sub-batch's gradient.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import exchange, placement, trees
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, PassFn

AXIS = "paxclip_replicas"
"""The name of the replicas' axis under `over_replicas`."""


def weights(own: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Returns this replica's weight and that of all. A negative one must not hide in the sum."""
    own = placement.make_varying(own, axes)
    return own, exchange.total(jnp.where(own < 0, jnp.nan, own), axes)


def partial(value: jax.Array, own: jax.Array, total: jax.Array) -> jax.Array:
    """Returns this replica's term of the weighted mean of `value`."""
    return jnp.where(own != 0, trees.widen(value) * jnp.where(own != 0, own / total, 0), 0)


def without_empty(grads: Tree, is_empty: Any) -> Tree:
    """The gradient of a replica with only padding may be 0 / 0. This makes that 0."""
    leaves = map(trees.widen, trees.gradients(grads))
    return trees.with_gradients(
        grads, [jnp.where(is_empty & ~jnp.isfinite(leaf), 0, leaf) for leaf in leaves]
    )


def as_partial(pass_fn: PassFn, axes: Axes) -> PassFn:
    """Makes a pass return its replica's partial gradient, and all replicas' loss and weight."""

    def partial_pass(rows: Tree, key: jax.Array | None, mutable: Tree) -> SubBatch:
        done = pass_fn(rows, exchange.own_key(key, axes), mutable)
        own, total = weights(done.weight, axes)
        leaves = [partial(leaf, own, total) for leaf in trees.gradients(done.grads)]
        loss = exchange.total(partial(done.loss, own, total), axes)
        grads = trees.with_gradients(done.grads, leaves)
        return done._replace(loss=loss, weight=total, grads=grads)

    return partial_pass


def are_explicit(mesh: Any, axes: Axes) -> bool:
    """Whether arrays' types name these axes of the mesh."""
    return bool(set(axes) & set(getattr(mesh, "explicit_axes", ())))


def shared_out(
    function: Callable[[Loop, Tree, Tree], tuple[Tree, Tree]],
    loop: Loop,
    batch: Tree,
    given: Tree,
    mesh: Mesh,
) -> Any:
    """Runs `function(loop, rows, given)` for each replica along the loop's axes of the mesh.

    `function` returns what is the same on all replicas, and rows, which are joined. It must take
    its arrays from `given`, because `shard_map` cannot close over one with an explicit sharding.
    """
    axes = loop.axes
    if are_explicit(mesh, axes):  # JAX cannot lower the `psum` of `over_replicas` there.
        batches.check_rows(batch, loop.length, _count(mesh, axes), loop.group_size)
        return _in_shard_map(functools.partial(function, loop), batch, given, mesh, axes)
    accumulator = dataclasses.replace(loop.accumulator, constrain=_kept_on_replica(mesh))
    own_loop = dataclasses.replace(loop, accumulator=accumulator, axes=(AXIS,))

    def one_replica(rows: Tree) -> tuple[Tree, Tree]:
        # The model's own constraints split rows over the axes, and that is done already.
        program = Program.of(lambda own: function(own_loop, own, given), rows)
        return program.with_constraints(lambda each: placement.without(each, axes))(rows)

    shared, rows = over_replicas(one_replica, batch, mesh, axes, loop)
    return shared, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rows)


def over_replicas(
    function: Callable[[Tree], tuple[Tree, Tree]], batch: Tree, mesh: Mesh, axis: Any, loop: Loop
) -> tuple[Tree, Tree]:
    """Maps `function` over each replica's rows, under the axis name `AXIS`.

    `function` returns a pair: what is the same on all replicas, and what each has of its own. The
    latter gains a first axis. A `psum` over `AXIS` becomes an all-reduce over the mesh's `axis`.
    """
    replicas = _count(mesh, placement.as_axes(axis))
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


def _in_shard_map(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    batch: Tree,
    shared: Tree,
    mesh: Mesh,
    axes: Axes,
) -> Any:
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


def _count(mesh: Mesh, axes: Axes) -> int:
    """How many replicas these axes of the mesh make."""
    for axis in axes:
        if axis not in mesh.shape:
            raise ValueError(f"The mesh has no axis {axis!r}: name one of {mesh.axis_names}.")
    return placement.size(mesh, axes)


def _kept_on_replica(mesh: Mesh) -> Callable[[Tree], Tree]:
    """Returns a constraint that, under `over_replicas`, keeps each replica's sum on its devices."""

    def constrain(x: jax.Array) -> Any:
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    return lambda tree: trees.with_gradients(tree, list(map(constrain, trees.gradients(tree))))
