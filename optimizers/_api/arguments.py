"""Finding the batch among a call's arguments."""

import collections
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._api import graphs
from paxclip.optimizers._base.trees import Tree


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array that JAX can take, or the description of one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def first_dimension(leaf: Any) -> int:
    """The number of rows that a leaf would have. It is 0 for a scalar or a single raw key."""
    if not is_array(leaf) or not leaf.shape:
        return 0
    is_key = leaf.dtype == jnp.uint32 and leaf.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape
    return 0 if is_key else int(leaf.shape[0])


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
