"""Finding the batch among a call's arguments."""

import collections
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.batches import first_dimension


def leaves(tree: Tree) -> list[Any]:
    """The leaves, with each NNX module as one."""
    return list(jax.tree.leaves(tree, is_leaf=graphs.is_shared))


def is_model(argument: Tree) -> bool:
    """Whether an argument is one of Equinox's modules, or their state."""
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(argument, equinox.Module | equinox.nn.State)


def is_static(leaf: Any, rows: int) -> bool:
    """Whether it is a NumPy array that the loss may use to index or to shape, and not as data."""
    is_index = isinstance(leaf, np.ndarray) and not jnp.issubdtype(leaf.dtype, jnp.inexact)
    return is_index and first_dimension(leaf) != rows


def positions(argnums: int | Sequence[int], count: int) -> list[int]:
    """Reads a `batch_argnums` argument, for a call with `count` positional arguments."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(each, int) and -count <= each < count for each in numbers):
        raise ValueError(
            f"batch_argnums={argnums!r} is not valid for a call with {count} positional "
            "arguments: give the positions of those that hold the batch."
        )
    return [each % count for each in numbers]


def likely_rows(arguments: Sequence[Tree], unit: int = 1) -> list[int]:
    """The first dimensions that may count the rows, from the likeliest on.

    Each argument has one vote, which its arrays share. A vector, which may hold a weight for each
    class, counts half. A dimension that `unit` divides comes before any other, and one that only
    modules have comes last. The choice changes how much memory is saved, and never the result.
    """
    votes: dict[int, Any] = collections.defaultdict(lambda: np.zeros(3))
    for argument in arguments:
        arrays, is_data = list(filter(first_dimension, leaves(argument))), not is_model(argument)
        for array in arrays:
            share = min(array.ndim, 2) / 2 / len(arrays)
            votes[first_dimension(array)] += (is_data * share, share, np.prod(array.shape))
    if not votes:
        raise ValueError(
            "The batch holds no array with rows: pass it after the weights, and not in a closure."
        )
    return sorted(
        votes, key=lambda n: (votes[n][0] > 0, n % unit == 0, *votes[n].round(6)), reverse=True
    )
