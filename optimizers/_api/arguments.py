"""Finding the batch among a call's arguments."""

import collections
import math
import numbers
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base import placement
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.batches import rows_along

Dims = list[int | None]
"""For each of some `leaves`, the dimension that would count its rows, or `None` if it has none."""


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


def row_dims(batch_axis: Tree, batch: Sequence[Tree], positional: int) -> list[Dims]:
    """Reads a `batch_axis` for each of the batch's arguments, of which so many are positional."""
    check_batch_axis(batch_axis)
    if isinstance(batch_axis, numbers.Integral):
        remaining = iter(under(int(batch_axis), batch))
        return [[next(remaining) for _ in leaves(argument)] for argument in batch]
    prefixes, dims = entries(batch_axis, positional), []
    for prefix, argument in zip(prefixes + [0] * len(batch), batch, strict=False):
        axes, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
        try:
            subtrees = structure.flatten_up_to(argument)
        except ValueError as error:
            raise ValueError(
                f"batch_axis={batch_axis!r} does not fit the batch: give one integer, a tree that "
                f"is a prefix of its first argument, or a tuple of {positional}, with one for each "
                "of its positional arguments."
            ) from error
        dims.append([dim for pair in zip(axes, subtrees, strict=True) for dim in under(*pair)])
    return dims


def under(axis: int | None, tree: Tree) -> Dims:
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


def likely_rows(arguments: Sequence[Tree], dims: Sequence[Dims], unit: int = 1) -> list[int]:
    """The sizes along `dims` that may count the rows, from the likeliest on.

    Each argument has one vote, which its arrays share. A vector, which may hold a weight for each
    class, counts half. A dimension that `unit` divides comes before any other, and one that only
    modules have comes last. A tie goes to the earlier argument, and then to the larger arrays.
    """
    of_data, of_all, sizes = (collections.defaultdict[int, float](float) for _ in range(3))
    first_argument: dict[int, int] = {}
    for number, argument in enumerate(arguments):
        pairs = zip(leaves(argument), dims[number], strict=True)
        shapes = [(leaf.shape, rows) for leaf, dim in pairs if (rows := rows_along(leaf, dim))]
        for shape, rows in shapes:
            vote = min(len(shape), 2) / 2 / len(shapes)
            of_data[rows] += 0 if models.is_equinox(argument) else vote
            of_all[rows] += vote
            sizes[rows] += math.prod(shape)
            first_argument.setdefault(rows, number)
    if not of_all:
        raise ValueError(
            "The batch holds no array with rows: pass it after the weights, and not in a closure."
        )

    def likelihood(rows: int) -> tuple[float, ...]:
        votes = round(of_data[rows], 6), round(of_all[rows], 6)
        return of_data[rows] > 0, rows % unit == 0, *votes, -first_argument[rows], sizes[rows]

    return sorted(of_all, key=likelihood, reverse=True)


def require_function(loss_fn: object) -> None:
    """Refuses a `loss_fn` that cannot be called."""
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn is a {type(loss_fn).__name__}, which is no function: give the function "
            "itself, and not its result."
        )


def check_mesh(axis_name: str | tuple[str, ...] | None, mesh: Mesh | None) -> None:
    """Requires that a mesh comes with some of its axes."""
    axes = placement.as_axes(axis_name)
    if mesh is not None and not (
        axis_name is not None and {*axes} <= {*getattr(mesh, "axis_names", ())}
    ):
        raise ValueError(
            f"mesh= needs the axis that splits the batch's rows, and axis_name={axis_name!r}: name "
            f"one of {getattr(mesh, 'axis_names', 'the axes of a jax.sharding.Mesh')}."
        )
