"""Finding the batch among a call's arguments."""

import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._base import placement
from paxclip.optimizers._base.trees import Tree

Dims = list[int | None]
"""For each of some `leaves`, the dimension that would count its rows, or `None` if it has none."""


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array that JAX can take, or the description of one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def rows_along(leaf: Tree, dim: int | None = 0) -> int:
    """The number of rows that a leaf would have. It is 0 for a scalar or a single raw key."""
    if dim is None or not is_array(leaf) or not leaf.shape:
        return 0
    is_key = leaf.dtype == jnp.uint32 and leaf.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape
    return 0 if is_key else int(leaf.shape[dim])


def leaves(tree: Tree) -> list[Tree]:
    """The leaves, with each NNX module as one."""
    return list(jax.tree.leaves(tree, is_leaf=graphs.is_shared))


def positions(argnums: int | Sequence[int], count: int) -> list[int]:
    """Reads a `batch_argnums` argument, for a call with `count` positional arguments."""
    given = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(number, int) and -count <= number < count for number in given):
        raise ValueError(
            f"batch_argnums={argnums!r} is not valid for a call with {count} positional "
            "arguments: give the positions of those that hold the batch."
        )
    return [number % count for number in given]


def check_batch_axis(batch_axis: Tree) -> None:
    """Refuses one that no call could make sense of."""
    axes = jax.tree.leaves(batch_axis)
    if not axes or any(isinstance(x, bool) or not isinstance(x, numbers.Integral) for x in axes):
        raise ValueError(
            f"batch_axis={batch_axis!r} is not valid: use an integer, or a tree of integers and "
            "None that is a prefix of the batch's."
        )


def entries(batch_axis: Tree, count: int) -> list[Tree]:
    """One for each of `count` positional arguments, or else one for the first alone."""
    is_for_each = type(batch_axis) in (tuple, list) and len(batch_axis) == count
    return list(batch_axis) if is_for_each else [batch_axis]


def row_dims(batch_axis: Tree, batch: list[Tree], positional: int) -> Dims:
    """Reads a `batch_axis` for the batch's arguments, of which so many are positional."""
    check_batch_axis(batch_axis)
    if isinstance(batch_axis, numbers.Integral):
        return _under(int(batch_axis), batch)
    prefixes = entries(batch_axis, positional) + [0] * len(batch)
    axes, structure = jax.tree.flatten(prefixes[: len(batch)], is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(batch)
    except ValueError as error:
        raise ValueError(
            f"batch_axis={batch_axis!r} does not fit the batch: give one integer, a tree that is a "
            f"prefix of its first argument, or a tuple of {positional}, with one for each of its "
            "positional arguments."
        ) from error
    return [dim for axis, tree in zip(axes, subtrees, strict=True) for dim in _under(axis, tree)]


def _under(axis: int | None, tree: Tree) -> Dims:
    """An array that lacks the dimension, as labels do beside inputs, has the nearest one."""
    if axis is None or axis == 0:
        return [axis for _ in leaves(tree)]
    ranks = [len(leaf.shape) if rows_along(leaf) else 0 for leaf in leaves(tree)]
    if any(ranks) and not -max(ranks) <= axis < max(ranks):
        raise ValueError(
            f"batch_axis holds {axis}, and the arrays that it stands for have no such dimension: "
            f"use a number from 0 to {max(ranks) - 1}."
        )
    return [max(min(axis, rank - 1) if axis > 0 else axis + rank, 0) for rank in ranks]


def require_function(loss_fn: object) -> None:
    """Refuses a `loss_fn` that cannot be called."""
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn is a {type(loss_fn).__name__}, which is no function: give the function "
            "itself, and not its result."
        )


def check_mesh(axis_name: str | tuple[str, ...] | None, mesh: Mesh | None) -> None:
    """Requires that a mesh comes with some of its axes."""
    axes, names = placement.as_axes(axis_name), getattr(mesh, "axis_names", ())
    if mesh is not None and (axis_name is None or not set(axes) <= set(names)):
        raise ValueError(
            f"mesh= needs the axis that splits the batch's rows, and axis_name={axis_name!r}: name "
            f"one of {names or 'the axes of a jax.sharding.Mesh'}."
        )
