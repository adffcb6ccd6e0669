"""Finding the batch among a call's arguments."""

import collections
import math
from collections.abc import Sequence

import jax

from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.batches import first_dimension


def leaves(tree: Tree) -> list[Tree]:
    """The leaves, with each NNX module as one."""
    return list(jax.tree.leaves(tree, is_leaf=graphs.is_shared))


def positions(argnums: int | Sequence[int], count: int) -> list[int]:
    """Reads a `batch_argnums` argument, for a call with `count` positional arguments."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise ValueError(
            f"batch_argnums={argnums!r} is not valid for a call with {count} positional "
            "arguments: give the positions of those that hold the batch."
        )
    return [number % count for number in numbers]


def likely_rows(arguments: Sequence[Tree], unit: int = 1) -> list[int]:
    """The first dimensions that may count the rows, from the likeliest on.

    Each argument has one vote, which its arrays share. A vector, which may hold a weight for each
    class, counts half. A dimension that `unit` divides comes before any other, and one that only
    modules have comes last. A tie goes to the earlier argument, and then to the larger arrays.
    """
    of_data, of_all, sizes = (collections.defaultdict[int, float](float) for _ in range(3))
    first_argument: dict[int, int] = {}
    for number, argument in enumerate(arguments):
        shapes = [leaf.shape for leaf in leaves(argument) if first_dimension(leaf)]
        for shape in shapes:
            rows, vote = shape[0], min(len(shape), 2) / 2 / len(shapes)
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
