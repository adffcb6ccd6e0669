"""Accumulating inside one step when the batch's rows are split over replicas.

Each replica then holds a partial gradient: its own rows' gradient, times the fraction of the weight
that those rows have. The partial gradients of all replicas add up to the sub-batch's gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, PassFn

AXIS = "paxclip_replicas"
"""The name of the replicas' axis under `over_replicas`."""


def as_partial(pass_fn: PassFn, axis_name: str) -> PassFn:
    """Makes a pass return its replica's partial gradient, and all replicas' loss and weight."""

    def partial_pass(rows: Tree, key: jax.Array | None, mutable: Tree) -> SubBatch:
        done = pass_fn(rows, batches.fold_in(key, jax.lax.axis_index(axis_name)), mutable)
        own = placement.make_varying(done.weight, axis_name)
        # A negative weight must not hide in the sum.
        total = jax.lax.psum(jnp.where(own < 0, jnp.nan, own), axis_name)

        def scaled(value: jax.Array) -> Any:
            return jnp.where(own != 0, trees.widen(value) * (own / total), 0)

        grads = trees.with_gradients(done.grads, list(map(scaled, trees.gradients(done.grads))))
        loss = jax.lax.psum(scaled(done.loss), axis_name)
        return done._replace(loss=loss, weight=total, grads=grads)

    return partial_pass


def over_replicas(
    function: Callable[[Tree], tuple[Tree, Tree]], batch: Tree, mesh: Mesh, axis: str, loop: Loop
) -> tuple[Tree, Tree]:
    """Maps `function` over each replica's rows, under the axis name `AXIS`.

    `function` returns a pair: what is the same on all replicas, and what each has of its own. The
    latter gains a first axis. A `psum` over `AXIS` becomes an all-reduce over the mesh's `axis`.
    """
    if axis not in mesh.shape:
        raise ValueError(f"The mesh has no axis {axis!r}: name one of {mesh.axis_names}.")
    if getattr(mesh, "explicit_axes", ()):  # JAX cannot lower a mapped `psum` over such an axis.
        raise ValueError(
            "mesh= needs automatic axes, and this mesh has explicit ones: call the function "
            f"inside shard_map over {axis!r}, and leave mesh= out."
        )
    replicas = mesh.shape[axis]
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


def kept_on_replica(mesh: Mesh) -> Callable[[Tree], Tree]:
    """Returns a constraint that, under `over_replicas`, keeps each replica's sum on its devices."""

    def constrain(x: jax.Array) -> Any:
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    return lambda tree: trees.with_gradients(tree, list(map(constrain, trees.gradients(tree))))
