"""Where leaves live: split over named axes, or committed to different devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from paxclip.optimizers._base.trees import Tree, is_gradient, is_traced

Axes = tuple[str, ...]


def varying_axes(leaf: Any) -> Axes:
    """The `shard_map` axes over which JAX knows `leaf` to differ. Old JAX knows none."""
    if not is_traced(leaf) or not hasattr(jax, "typeof"):
        return ()
    kind: Any = jax.typeof(leaf)
    return tuple(sorted(kind.mat.varying if hasattr(kind, "mat") else getattr(kind, "vma", ())))


def make_varying(tree: Tree, axis_name: str) -> Tree:
    """Marks leaves as local to each shard, so that `grad` does not all-reduce for them."""
    if axis_name not in varying_axes(jax.lax.axis_index(axis_name)):
        return tree
    lax: Any = jax.lax

    def mark(leaf: Any) -> Any:
        if axis_name in varying_axes(leaf):
            return leaf
        if hasattr(lax, "pcast"):
            return lax.pcast(leaf, axis_name, to="varying")
        return lax.pvary(leaf, axis_name)

    return jax.tree.map(mark, tree)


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


def home(leaf: Any) -> Hashable:
    """Equal for leaves that one compiled program can take together."""
    if is_traced(leaf) or not isinstance(leaf, jax.Array):
        return None
    return getattr(leaf.sharding, "mesh", None) or frozenset(leaf.sharding.device_set)


def detach(scalars: jax.Array) -> jax.Array:
    """Frees eagerly computed scalars from their devices, so that any leaf can meet them."""
    return scalars if is_traced(scalars) else jnp.asarray(np.asarray(scalars))
