"""The user's word that a function treats each row by itself."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast

import jax
import jax.ad_checkpoint

from paxclip.optimizers._api import arguments
from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._split.graph import ROW_WISE, Role

P = ParamSpec("P")
R = TypeVar("R")


def row_wise(
    function: Callable[P, R], *, batch_argnums: int | Sequence[int] | None = None
) -> Callable[P, R]:
    """Marks a function that treats each row by itself, such as a kernel or a callback.

    paxclip cannot look inside those, so it would join their rows. Where it would, it traces the
    loss at a sub-batch's size, and takes the marked function's results with rows from there. Its
    other results, its state and its random numbers are the whole batch's. The mark changes
    nothing else, so any function or method can have it.

    >>> @row_wise
    ... def doubled(x):
    ...     return jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    >>> doubled(jnp.ones(2)).tolist()
    [2.0, 2.0]

    Args:
        function: It takes all that has rows as arguments, with the rows first, and may close over
            weights. Each row that it returns depends on that row alone, and not on how many there
            are. It may run more than once for a row.
        batch_argnums: The positions of the arguments whose rows it treats one by one. The default
            is all that have the batch's rows. Give it where those differ in their first dimension,
            or where each row reads all of another argument's rows, which must then be joined.

    Returns:
        A function with the arguments and the results of `function`.
    """
    role = Role.ARGUMENT if batch_argnums is None else Role.ROWS
    versions.allow_names_in_shard_map()

    # A function's attributes include Linen's `compact`. Those of a module are its state.
    @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        given = dict[int | str, object](enumerate(args)) | kwargs
        positions = arguments.positions(() if batch_argnums is None else batch_argnums, len(args))
        with jax.named_scope(ROW_WISE):
            for key, value in given.items():
                if batch_argnums is None or key in positions:
                    given[key] = _labelled(value, f"{role.value} {key}")
            positional = [given.pop(at) for at in range(len(args))]
            result = cast(Callable[..., R], function)(*positional, **cast(dict[str, object], given))
            _labelled(result, Role.RESULT.value)
        return result

    return marked


def _labelled(value: object, label: str) -> object:
    """Names a tree's arrays in the trace.

    An array comes back as a new variable, which tells it from the same array in a closure. A
    container comes back as it is, because a copy would lose what the function writes to it.
    """
    named = [
        recent_jax.ad_checkpoint.checkpoint_name(leaf, f"{label} {at}")
        for at, leaf in enumerate(jax.tree.leaves(value))
        if _takes_name(leaf)
    ]
    return named[0] if named and isinstance(value, jax.Array) else value


def _takes_name(leaf: object) -> bool:
    """`jax_debug_key_reuse` would take a name for a use of a key."""
    if not (trees.is_traced(leaf) and isinstance(leaf, jax.Array)):
        return False
    is_key = trees.is_key(leaf)
    return not (is_key and recent_jax.config.jax_debug_key_reuse)
