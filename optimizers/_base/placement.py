"""Where leaves live: split over named axes, or committed to different devices."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from paxclip.optimizers._base.trees import Tree, is_gradient, is_traced

Axes = tuple[str, ...]
T = TypeVar("T")
# JAX, for the names that explicit meshes need. The oldest JAX, on which mypy runs, lacks them.
recent_jax: Any = jax
_ON_EXPLICIT = "on an explicit mesh: upgrade JAX, or give the mesh automatic axes."


def varying_axes(leaf: object) -> Axes:
    """The `shard_map` axes over which JAX knows `leaf` to differ. Old JAX knows none."""
    if not is_traced(leaf) or not hasattr(jax, "typeof"):
        return ()
    return varying_axes_of(jax.typeof(leaf))


def varying_axes_of(aval: object) -> Axes:
    """The same for any value of this type."""
    return tuple(sorted(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ())))


def is_typed(axes: Axes) -> bool:
    """Whether JAX tracks which values differ over these axes. Under `pmap` it does not."""
    return bool(varying_axes(jax.lax.axis_index(axes)))


def is_on_mesh(leaf: jax.Array) -> bool:
    """Whether the type of `leaf` names a mesh. On old JAX it never does."""
    return hasattr(jax, "typeof") and not recent_jax.typeof(leaf).sharding.mesh.empty


def as_axes(names: str | Sequence[str] | None) -> Axes:
    """Reads an `axis_name` argument."""
    return tuple(jax.tree.leaves(names))


def make_varying(tree: Tree, names: str | Axes) -> Tree:
    """Marks leaves as local to each shard, so that `grad` does not all-reduce for them."""
    axes = as_axes(names)
    if not axes or not is_typed(axes):
        return tree

    def mark(leaf: Tree) -> Tree:
        if not (missing := tuple(axis for axis in axes if axis not in varying_axes(leaf))):
            return leaf
        if hasattr(jax.lax, "pcast"):
            return recent_jax.lax.pcast(leaf, missing, to="varying")
        return recent_jax.lax.pvary(leaf, missing)

    return jax.tree.map(mark, tree)


def zeros_like(leaf: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Zeros that vary over the same axes as `leaf`. Those of JAX 0.6 vary over none."""
    zeros: jax.Array = make_varying(jnp.zeros_like(leaf, dtype), varying_axes(leaf))
    return zeros


def typed_axes(leaf: object, kind: str) -> Axes:
    """The explicit mesh axes over which `leaf` is typed `"reduced"` or `"unreduced"`."""
    if not isinstance(leaf, jax.Array) or not hasattr(jax, "typeof"):
        return ()
    return tuple(sorted(getattr(jax.typeof(leaf).sharding.spec, kind, ())))


def require_support(types: Sequence[object]) -> None:
    """JAX 0.5 has explicit meshes, and lacks the operations that cut a batch on one."""
    specs = (getattr(getattr(aval, "sharding", None), "spec", ()) for aval in types)
    if jax.__version_info__ < (0, 6) and any(map(any, specs)):
        raise ValueError(f"JAX {jax.__version__} cannot split a batch {_ON_EXPLICIT}")


def reshard(leaf: jax.Array, sharding: Sharding) -> jax.Array:
    """Gives an array another sharding on an explicit mesh."""
    if not hasattr(jax.sharding, "reshard"):
        raise ValueError(f"JAX {jax.__version__} cannot reshard {_ON_EXPLICIT}")
    resharded: jax.Array = recent_jax.sharding.reshard(leaf, sharding)
    return resharded


def typed_reduced(leaf: jax.Array, axes: Axes) -> jax.Array:
    """Returns `leaf` typed `reduced` over just these axes. No data moves."""
    if typed_axes(leaf, "reduced") == axes:
        return leaf
    sharding = recent_jax.typeof(leaf).sharding
    spec = sharding.spec.update(reduced=frozenset(axes))
    return reshard(leaf, NamedSharding(sharding.mesh, spec))


def plain(tree: Tree) -> Tree:
    """Returns `tree` with no leaf typed `reduced`."""
    return jax.tree.map(lambda leaf: typed_reduced(leaf, ()), tree)


def reduced_like(updates: Tree, params: Tree) -> Tree:
    """Types each update `reduced` where its weight is, so that the two can be added."""
    axes = [typed_axes(leaf, "reduced") for leaf in jax.tree.leaves(params)]
    leaves, structure = jax.tree.flatten(updates)
    if not any(axes) or len(axes) != len(leaves):
        return updates
    return structure.unflatten(map(typed_reduced, leaves, axes))


def current_mesh(otherwise: Mesh | None = None) -> Mesh:
    """The mesh that `jax.set_mesh` or a `shard_map` has set. Old JAX has none, so it is empty."""
    if not hasattr(jax.sharding, "get_abstract_mesh"):
        return otherwise or Mesh(np.empty((), object), ())
    mesh: Mesh = recent_jax.sharding.get_abstract_mesh()
    return otherwise if otherwise and mesh.empty else mesh


def with_manual(mesh: Any, axes: Axes) -> Mesh:
    """The mesh that types name inside a `shard_map` over these axes."""
    kinds = dict.fromkeys(axes, recent_jax.sharding.AxisType.Manual)
    manual: Mesh = mesh.abstract_mesh.update_axis_types(kinds)
    return manual


def partitions(spec: Tree) -> tuple[Tree, ...]:
    """A spec's entry for each dimension. One that says `reduced` cannot be iterated."""
    return tuple(spec.partitions if hasattr(spec, "partitions") else spec)


def axes_of(spec: Tree, dim: int | None = None) -> Axes:
    """The axes that a spec names for a dimension, or for any."""
    named = jax.tree.leaves(partitions(spec) if dim is None else partitions(spec)[dim : dim + 1])
    return tuple(axis for axis in named if axis is not PartitionSpec.UNCONSTRAINED)


def spec_without(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    """Takes some axes out of a spec."""
    kept = [
        names
        if names is PartitionSpec.UNCONSTRAINED
        else tuple(axis for axis in as_axes(names) if axis not in axes) or None
        for names in partitions(spec)
    ]
    return PartitionSpec(*kept)


def without(sharding: T, axes: Axes, mesh: Mesh | None = None) -> T | NamedSharding:
    """Takes some axes out of a named sharding, perhaps for another mesh. Anything else stays."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec, kind = spec_without(sharding.spec, axes), sharding.memory_kind
    return NamedSharding(mesh or sharding.mesh, spec, memory_kind=kind)


def within_shard(sharding: Tree) -> Tree:
    """A sharding that was traced outside the present `shard_map`, for use inside it."""
    if type(sharding) is tuple:  # `device_put` has one for each operand.
        return tuple(map(within_shard, sharding))
    if isinstance(sharding, NamedSharding):
        old, mesh = sharding.mesh, current_mesh()
        has_types = getattr(old, "explicit_axes", ())
        named = old.axis_names if has_types else axes_of(sharding.spec)
        manual = set(getattr(mesh, "manual_axes", ())) - set(getattr(old, "manual_axes", ()))
        if axes := tuple(axis for axis in named if axis in manual):
            return without(sharding, axes, mesh)
    return sharding


def size(mesh: Mesh, axes: Axes) -> int:
    """How many places these axes of a mesh have together."""
    return math.prod(mesh.shape[axis] for axis in axes)


def shard_axes(tree: Tree, sharded_over: Tree) -> list[Axes]:
    """For each gradient leaf, the named axes over which it is one shard of a larger array."""
    if sharded_over is None:
        return [varying_axes(leaf) for leaf in jax.tree.leaves(tree) if is_gradient(leaf)]
    specs, structure = jax.tree.flatten(
        sharded_over, is_leaf=lambda node: node is None or isinstance(node, PartitionSpec)
    )
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"sharded_over={sharded_over!r} does not fit the gradient: give one axis name or "
            "PartitionSpec, or a tree of them that is a prefix of the gradient's."
        ) from error
    return [
        tuple(jax.tree.leaves(tuple(spec) if isinstance(spec, PartitionSpec) else spec))
        for spec, subtree in zip(specs, subtrees, strict=True)
        for leaf in jax.tree.leaves(subtree)
        if is_gradient(leaf)
    ]


def home(leaf: object) -> Hashable:
    """Equal for leaves that one compiled program can take together."""
    if is_traced(leaf) or not isinstance(leaf, jax.Array):
        return None
    return getattr(leaf.sharding, "mesh", None) or frozenset(leaf.sharding.device_set)


def detach(scalars: jax.Array) -> jax.Array:
    """Frees eagerly computed scalars from their devices, so that any leaf can meet them."""
    return scalars if is_traced(scalars) else jnp.asarray(np.asarray(scalars))
