"""The mesh that Pax has entered, and holding arrays to their variables' shardings on it.

Pax enters its mesh with `with mesh:`, and Praxis's layers look for it in `thread_resources`. The
newest JAX deprecates both, but its replacements neither see nor set a mesh of that kind. This file
must therefore use them for as long as Pax does, and no other file does.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
from jax.interpreters import pxla
from jax.sharding import Mesh
from paxml import partitioning
from paxml.tasks_lib import SingleTask
from praxis import base_layer

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import call_stack


def current_mesh() -> Mesh:
    """The mesh that Pax has entered. It is empty on one device and under pmap."""
    mesh: Mesh = pxla.thread_resources.env.physical_mesh
    return mesh


def mesh_sizes(model: base_layer.BaseLayer) -> dict[str, int]:
    """The axes of the mesh that a model's config asks for. Under pmap there are none."""
    if model.mesh_shape is None:
        return {}
    return dict(zip(model.mesh_axis_names, map(int, model.mesh_shape), strict=True))


def is_automatic() -> bool:
    """Whether the compiler chooses the variables' shardings, so that the config shows none."""
    return call_stack.caller(partitioning.AutoShardingPjitPartitioner) is not None


def read_axes(value: str | Sequence[str] | None) -> Axes | None:
    """Reads the field `replica_axis`."""
    if value is None:
        return None
    axes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(axis, str) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"replica_axis={value!r} is not valid: give a mesh axis's name, or a tuple of distinct "
            "ones. None chooses them, and () exchanges each sub-batch's gradient."
        )
    return tuple(map(str, axes))


def named_axes(named: Sequence[str], sizes: Mapping[str, int]) -> Axes:
    """Those among the `named` axes that have several devices, on a mesh of these sizes."""
    if unknown := [axis for axis in named if sizes and axis not in sizes]:
        raise ValueError(
            f"replica_axis={unknown[0]!r} is no axis of the mesh: use one of {tuple(sizes)}."
        )
    return tuple(axis for axis, size in sizes.items() if axis in named and size > 1)


def axes_of_rows(task: SingleTask, sizes: Mapping[str, int], hparams: Tree = None) -> Axes:
    """The axes that split the batch's rows, as a model with these variables works on them.

    Unless the task says otherwise, Pax spreads the rows over all axes. Those that split a variable,
    even a frozen one, may then gather the rows again.
    """
    if mappings := [x[:1] for x in (task.train.inputs_split_mapping or {}).values() if x]:
        return _axes(mappings, sizes)
    taken = axes_of_variables(hparams, sizes)
    return tuple(axis for axis, size in sizes.items() if size > 1 and axis not in taken)


def axes_of_variables(hparams: Tree, sizes: Mapping[str, int]) -> Axes:
    """The axes that split any of these variables."""
    return _axes([each.full_split_dims_mapping for each in jax.tree.leaves(hparams)], sizes)


def shards(hparams: base_layer.WeightHParams, sizes: Mapping[str, int]) -> list[int]:
    """Into how many shards a mesh of these sizes divides each dimension of a variable."""
    if not sizes:
        return [1] * len(hparams.full_shape)
    spec = base_layer.to_partition_spec(hparams.full_split_dims_mapping, list(sizes))
    counts = [math.prod(sizes[axis] for axis in jax.tree.leaves(axes)) for axes in spec]
    return counts + [1] * (len(hparams.full_shape) - len(counts))


def _axes(mappings: Sequence[base_layer.SplitDimsMapping], sizes: Mapping[str, int]) -> Axes:
    specs = [tuple(base_layer.to_partition_spec(each, list(sizes))) for each in mappings]
    return tuple(axis for axis in dict.fromkeys(jax.tree.leaves(specs)) if sizes[axis] > 1)


def replicas(axes: Axes, hparams: Tree) -> Replicas | None:
    """Those along these axes of Pax's mesh, for a model with these trained variables."""
    if not axes:
        return None
    mesh = current_mesh()
    gathers = not set(axes).isdisjoint(axes_of_variables(hparams, mesh.shape))
    return Replicas(mesh, axes, gathers=gathers, argument="replica_axis")


def constraint(hparams: Tree) -> Callable[[Tree], Tree]:
    """Returns a function that shards gradients, weights and moments like their variables.

    Left alone, XLA may shard a loop's copy of a replicated variable like another variable of the
    same shape, and gather it afterwards.
    """
    variables = trees.by_name(hparams)

    def constrain(path: Sequence[Hashable], leaf: jax.Array) -> Tree:
        axes = current_mesh().axis_names
        # An optimizer's state holds the variables' tree, under a prefix.
        parts = trees.path_name(path).split("/") if axes else []
        for start in range(len(parts)):
            variable = variables.get("/".join(parts[start:]))
            if variable is not None and tuple(variable.full_shape) == leaf.shape:
                return base_layer.maybe_shard(leaf, variable.full_split_dims_mapping, axes)
        return leaf

    return lambda tree: jax.tree_util.tree_map_with_path(constrain, tree)
