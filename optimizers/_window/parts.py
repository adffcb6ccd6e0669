"""The parts of a loss, and how those of the sub-batches become those of the whole batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import placement, trees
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
            gradient. Under `exact=False`, a sub-batch of weight 0 is left out of all sums, so give
            0 only to one that holds nothing but padding.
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


def check_sizes(parts: Parts, rows: int, group_size: int) -> None:
    """Requires one row for each of a sub-batch's `rows`, or for each of its groups."""
    sizes = sorted({rows, rows // group_size})
    for name, leaf in trees.by_name({"rows": parts.rows}).items():
        if not jnp.ndim(leaf) or leaf.shape[0] not in sizes:
            raise ValueError(
                f"Parts.{name} has shape {jnp.shape(leaf)}, and the sub-batch has {rows} rows: "
                f"give it a first dimension of {' or '.join(map(str, sizes))}. A sum over the rows "
                "belongs in Parts.sums, and one row for each group of rows needs group_size=."
            )


def check_combine(combine: Any) -> None:
    """Requires a function or `None`."""
    if combine is not None and not callable(combine):
        raise TypeError(f"combine={combine!r} is not valid: give a function of (params, parts).")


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


def flaws(parts: Parts) -> Parts:
    """Marks the elements that no loss can use. A row may hold minus infinity, which is a mask."""
    sums = jax.tree.map(lambda x: ~jnp.isfinite(x), parts.sums)
    rows = jax.tree.map(lambda x: ~jnp.isfinite(x) & (x != -jnp.inf), parts.rows)
    return Parts(sums, rows, ~jnp.isfinite(parts.weight))


def mended(parts: Parts, where: Any = True) -> Parts:
    """Puts ones in place of the flaws, so that one sub-batch's NaN does not reach the others."""
    fixed: Parts = jax.tree.map(
        lambda x, flaw: jnp.where(flaw & where, jnp.ones_like(x), x), parts, flaws(parts)
    )
    return fixed


def addends(parts: Parts, counts: Any) -> Parts:
    """Returns the sums and the weight where the scalar `counts` holds, and else zeros."""
    selected: Parts = jax.tree.map(
        lambda x: jnp.where(counts, x, jnp.zeros_like(x)), parts._replace(rows=None)
    )
    return selected


def of_all_replicas(own: Parts, axis_name: str | Axes | None) -> Parts:
    """Adds the replicas' sums and weights, and joins their rows."""
    if axis_name is None:
        return own
    own = placement.make_varying(own, axis_name)
    replicas, index = jax.lax.psum(1, axis_name), jax.lax.axis_index(axis_name)

    def joined(rows: jax.Array) -> Any:
        # Unlike the result of `all_gather`, that of `psum` is known to be equal on all replicas.
        is_own = (jnp.arange(replicas) == index).reshape(-1, *[1] * rows.ndim)
        placed = jnp.where(is_own, rows, jnp.zeros_like(rows))
        return jax.lax.psum(placed, axis_name).astype(rows.dtype).reshape(-1, *rows.shape[1:])

    sums, weight = jax.lax.psum((own.sums, own.weight), axis_name)
    return Parts(sums, jax.tree.map(joined, own.rows), weight)


def own_rows(rows: Tree, axis_name: str | Axes | None) -> Tree:
    """Returns this replica's part of rows that `of_all_replicas` has joined."""
    if axis_name is None:
        return rows
    replicas, index = jax.lax.psum(1, axis_name), jax.lax.axis_index(axis_name)
    return jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:])[index], rows)
