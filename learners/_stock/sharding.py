"""The mesh that Pax has entered, and holding arrays to their variables' shardings on it.

Pax enters its mesh with `with mesh:`, and Praxis's layers look for it in `thread_resources`. The
newest JAX deprecates both, but its replacements neither see nor set a mesh of that kind. This file
must therefore use them for as long as Pax does, and no other file does.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax
from jax.interpreters import pxla
from jax.sharding import Mesh
from praxis import base_layer

from paxclip.optimizers._base import replicas, trees
from paxclip.optimizers._base.trees import Tree


def current_mesh() -> Mesh:
    """The mesh that Pax has entered. It is empty on one device and under pmap."""
    mesh: Mesh = pxla.thread_resources.env.physical_mesh
    return mesh


@contextlib.contextmanager
def replicas_apart(axis: str) -> Iterator[replicas.Replicas]:
    """Enters a mesh on which a function can be mapped over the replicas along `axis`.

    The model's own constraints split rows over `axis`. Within one replica that axis must have size
    1, so the devices along it get a second name.
    """
    mesh = current_mesh()
    if axis not in mesh.shape:
        raise ValueError(
            f"replica_axis={axis!r} is no axis of the mesh: use one of {mesh.axis_names}."
        )
    index = mesh.axis_names.index(axis)
    names = (*mesh.axis_names[:index], replicas.AXIS, *mesh.axis_names[index:])
    shape = (*mesh.devices.shape[: index + 1], 1, *mesh.devices.shape[index + 1 :])
    with Mesh(mesh.devices.reshape(shape), names) as split:
        yield replicas.Replicas(split, (replicas.AXIS,))


def constraint(hparams: Tree) -> Callable[[Tree], Tree]:
    """Returns a function that shards gradients, weights and moments like their variables.

    Left alone, XLA may shard a loop's copy of a replicated variable like another variable of the
    same shape, and gather it afterwards.
    """
    variables = trees.by_name(hparams)

    def constrain(name: str, leaf: jax.Array) -> jax.Array:
        axes = [axis for axis in current_mesh().axis_names if axis != replicas.AXIS]
        parts = name.split("/")  # An optimizer's state holds the variables' tree, under a prefix.
        for start in range(len(parts) if axes else 0):
            variable = variables.get("/".join(parts[start:]))
            if variable is not None and tuple(variable.full_shape) == leaf.shape:
                leaf = base_layer.maybe_shard(leaf, variable.full_split_dims_mapping, axes)
                break
        return leaf

    return lambda tree: jax.tree_util.tree_map_with_path(
        lambda path, leaf: constrain(trees.path_name(path), leaf), tree
    )
