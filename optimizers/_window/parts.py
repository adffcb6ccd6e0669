"""The parts of a loss that is written as two functions, of which the second is `combine`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree


class Parts(NamedTuple):
    """What some rows add to a loss of the whole batch. `combine` makes that loss from them.

    The `loss_fn` of `accumulate_value_and_grad` returns them. `combine` receives the whole batch's
    `sums`, `rows` and `weight`.

    Attributes:
        sums: A tree of arrays that are sums over the examples, such as a total loss and a count of
            tokens. They are added over sub-batches and replicas.
        rows: A tree of arrays with one row for each row, or for each group of rows. They are joined
            in the batch's order.
        weight: The size by which guards compare a sub-batch with others. It does not scale the
            gradient.
        aux: As in `Loss`.
        mutable: The next mutable state.
    """

    sums: Tree = None
    rows: Tree = None
    weight: jax.Array | float = 1.0
    aux: Tree = None
    mutable: Tree = None


def checked(parts: Parts) -> Parts:
    """Returns the `sums`, `rows` and `weight` as arrays."""
    if not jax.tree.leaves((parts.sums, parts.rows)):
        raise ValueError("The Parts are empty, so combine has nothing to read: give sums or rows.")
    named = {"sums": parts.sums, "rows": parts.rows, "weight": parts.weight}
    for name, leaf in trees.by_name(named).items():
        if not _is_numeric(leaf):
            raise TypeError(
                f"Parts.{name} is a {getattr(leaf, 'dtype', type(leaf).__name__)}: give a number, "
                "or an array of numbers."
            )
    if len(jax.tree.leaves(parts.weight)) != 1 or np.ndim(parts.weight):
        raise ValueError(
            f"Parts.weight has shape {np.shape(parts.weight)}: give one scalar for all rows."
        )
    sums = jax.tree.map(summable, parts.sums)
    return Parts(sums, jax.tree.map(jnp.asarray, parts.rows), trees.widen(parts.weight * 1.0))


def check_combine(combine: Any, *, exact: bool = True) -> None:
    """Requires `None`, or a function for a loss that is exact."""
    if combine is not None and not callable(combine):
        raise TypeError(f"combine={combine!r} is not valid: give a function of (params, parts).")
    if combine is not None and not exact:
        raise ValueError(
            "combine makes one loss of the whole batch, and exact=False takes each sub-batch for a "
            "batch of its own: leave one of the two out. For ghost batch norm under a loss of the "
            "whole batch, vmap the model over groups of rows."
        )


def checked_loss(loss: Any) -> jax.Array:
    """Requires that `combine` has returned a real scalar."""
    if not isinstance(loss, jax.Array):
        found = f"a {type(loss).__name__}: return the whole batch's loss alone, as a real scalar"
    elif loss.ndim or not jnp.issubdtype(loss.dtype, jnp.floating):
        found = (
            f"a {loss.dtype} array of shape {loss.shape}: return the whole batch's loss as a real "
            "scalar, and sum Parts.sums over the sub-batch's rows"
        )
    else:
        return loss
    raise TypeError(f"combine returned {found}.")


def _is_numeric(leaf: Any) -> bool:
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, int | float | complex)
    return any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, jnp.bool_))


def summable(leaf: Any) -> jax.Array:
    """Returns `leaf` in 32 bits or more. An integer stays one, so that a count stays exact."""
    dtype = jnp.result_type(leaf)
    if trees.is_gradient(leaf) or dtype.itemsize >= 4:
        return trees.widen(leaf)
    return jnp.asarray(leaf, jnp.int32)


def of_all_replicas(own: Parts, axes: Axes) -> Parts:
    """Adds the replicas' sums and weights, and joins their rows."""
    if not axes:
        return own

    def joined(rows: jax.Array) -> Any:
        # Unlike the result of `all_gather`, that of a sum is known to be equal on all replicas.
        is_own = jnp.arange(exchange.count(axes)) == jax.lax.axis_index(axes)
        placed = jnp.where(is_own.reshape(-1, *[1] * rows.ndim), rows, jnp.zeros_like(rows))
        return exchange.total(placed, axes).astype(rows.dtype).reshape(-1, *rows.shape[1:])

    sums, weight = exchange.total((own.sums, own.weight), axes)
    return Parts(sums, jax.tree.map(joined, own.rows), weight)
