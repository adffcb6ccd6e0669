"""The user's word that a function treats each row by itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._split.rules.remat import PIECES, RowWise
from paxclip.optimizers._window import batches

P = ParamSpec("P")
R = TypeVar("R")


def row_wise(
    function: Callable[P, R], *, batch_argnums: int | Sequence[int] | None = None
) -> Callable[P, R]:
    """Marks a function that treats each row by itself, such as a kernel or a callback.

    paxclip cannot look inside those, so it would join their rows. A marked function is traced
    again at a sub-batch's size instead. Outside a loss that is being split, the mark does nothing.

    >>> @row_wise
    ... def doubled(x):
    ...     return jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    >>> doubled(jnp.ones(2)).tolist()
    [2.0, 2.0]

    Args:
        function: It takes and returns arrays whose first dimension counts rows, and works for any
            number of them. It may close over weights. It may run more than once for a row, and
            random numbers that it draws are not the big batch's.
        batch_argnums: The positions of the arguments that have rows. The default is every array
            whose first dimension is that of the first one.

    Returns:
        A function with the arguments and the results of `function`.
    """

    @functools.wraps(function, updated=())
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        count = PIECES.get()
        named, structure = jax.tree_util.tree_flatten_with_path([*args, kwargs])
        leaves = [leaf for _, leaf in named]
        arrays = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        numbers = range(len(args) + 1) if batch_argnums is None else jax.tree.leaves(batch_argnums)
        sizes = {
            at: batches.first_dimension(leaves[at])
            for at in arrays
            if named[at][0][0].idx in numbers
        }
        rows = next(filter(None, sizes.values()), 0)
        if not count or not rows or rows % count:
            return function(*args, **kwargs)

        def trace(smaller: Sequence[int]) -> tuple[Any, Any]:
            def flat(*given: Any) -> Any:
                own = dict(zip(arrays, given, strict=True))
                *positional, keywords = jax.tree.unflatten(
                    structure, [own.get(*x) for x in enumerate(leaves)]
                )
                return function(*positional, **keywords)

            types = [
                versions.reshaped_type(x, (x.shape[0] // count, *x.shape[1:]))
                if at in smaller
                else x
                for at, x in zip(
                    arrays, versions.types_of([leaves[at] for at in arrays]), strict=True
                )
            ]
            with PIECES.set(None):
                return jax.make_jaxpr(flat, return_shape=True)(*types)

        whole, shapes = trace(())
        with_rows = [
            at for at, n in sizes.items() if n == rows or (n and batch_argnums is not None)
        ]
        try:
            small, _ = trace(with_rows)
        except Exception as error:
            raise ValueError(
                f"The row_wise function {getattr(function, '__name__', function)} fails on "
                f"{rows // count} rows: let it take any number of rows. If an argument only "
                f"happens to have a first dimension of {rows}, name the others in batch_argnums."
            ) from error
        results = _checkpoint(whole, small, [leaves[at] for at in arrays])
        result: R = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return result

    return marked


def _checkpoint(whole: Any, small: Any, arrays: Sequence[Any]) -> list[Any]:
    """Runs the whole trace under a checkpoint whose operands serve both traces."""
    closure = {id(each): each for each in [*whole.consts, *small.consts]}
    operands = [*closure.values(), *arrays]

    def runner(program: Any) -> Callable[..., list[Any]]:
        positions = [list(closure).index(id(each)) for each in program.consts]
        return lambda *given: jax.core.eval_jaxpr(
            program.jaxpr, [given[at] for at in positions], *given[len(closure) :]
        )

    types = [*versions.types_of(operands[: len(closure)]), *small.in_avals]
    shapes = [tuple(each.shape) for each in [*versions.types_of(operands), *whole.out_avals]]
    policy = RowWise(jax.make_jaxpr(runner(small))(*types), shapes)
    return list(recent_jax.checkpoint(runner(whole), prevent_cse=False, policy=policy)(*operands))
