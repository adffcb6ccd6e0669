"""`jax.checkpoint`, and the functions that `row_wise` marks with one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._split.context import RuleContext, at_least, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Graph, Var
from paxclip.optimizers._split.rules.control import nested
from paxclip.optimizers._split.rules.randomness import folded
from paxclip.optimizers._split.steps import PieceContext, Recipe

PIECES = versions.TraceSetting()
"""The number of pieces, while a loss is traced to be split."""


@dataclasses.dataclass(frozen=True, eq=False)
class RowWise:
    """A policy that saves everything, so that its checkpoint changes nothing.

    It carries a function's trace at a piece's size to the rule below, through any calls and loops.
    """

    small: Any
    """That trace. It has the checkpoint's operands."""
    shapes: list[tuple[int, ...]]
    """Those of the operands and results. A transformation such as `vmap` changes them."""

    def __call__(self, *args: Any, **params: Any) -> bool:
        return True


def _remat(ctx: RuleContext) -> Recipe | None:
    policy, variables = ctx.params["policy"], [*ctx.eqn.operands, *ctx.eqn.results]
    is_marked = isinstance(policy, RowWise) and policy.shapes == [x.shape for x in variables]
    if is_marked and any([*ctx.cuts, *ctx.wanted]) and (recipe := _row_wise(ctx, policy.small)):
        return recipe
    body = ctx.setting.body(ctx.eqn.graphs[0], ctx.infos, at_least(ctx.wanted))

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        def call(arrays: list[Any], totals: list[Any] | None) -> Any:
            inner = piece.inside(body.crossings, totals)
            return body.run(inner, arrays), [
                inner.partials[crossing] for crossing in body.crossings
            ]

        prevent_cse = any(jax.tree.leaves(ctx.params["prevent_cse"]))
        if not isinstance(policy, RowWise):
            call = recent_jax.checkpoint(call, prevent_cse=prevent_cse, policy=policy)
        outputs, partials = call(xs, piece.given(body.crossings))
        piece.partials.update(zip(body.crossings, partials, strict=True))
        return list(outputs)

    return Recipe(body.operands, body.results, run, **nested([body], infos=body.infos))


def _row_wise(ctx: RuleContext, small: Any) -> Recipe | None:
    """The dimensions that are smaller in the small trace are the rows."""

    def labels(var: Var, aval: Any) -> list[str | None]:
        pairs = zip(var.shape, aval.shape, strict=True)
        return [None if n == own else "rows" if n == own * ctx.count else "odd" for n, own in pairs]

    variables, avals = [*ctx.eqn.operands, *ctx.eqn.results], [*small.in_avals, *small.out_avals]
    if any(len(x.shape) != aval.ndim for x, aval in zip(variables, avals, strict=True)):
        return None
    named = list(map(labels, variables, avals))
    operands, results = named[: len(ctx.shapes)], named[len(ctx.shapes) :]
    if any("odd" in x or x.count("rows") > 1 for x in named) or not all(
        "rows" in x for x in results
    ):
        return None
    given = [
        (var, cut) for var, cut in zip(variables, [*ctx.cuts, *ctx.wanted], strict=True) if cut
    ]
    groups = given[0][0].shape[given[0][1].dim] // given[0][1].run
    dims = [each.index("rows") if "rows" in each else None for each in named]
    sizes = [0 if dim is None else x.shape[dim] for x, dim in zip(variables, dims, strict=True)]
    cuts = [None if d is None else Cut(d, n // groups) for d, n in zip(dims, sizes, strict=True)]
    pairs = zip([*ctx.cuts, *ctx.wanted], cuts, strict=True)
    if any(size % groups for size in sizes) or any(own and own != cut for own, cut in pairs):
        return None
    found = ctx.checked(cuts[: len(operands)], cuts[len(operands) :])
    draws = any(eqn.name == "random_bits" for eqn in Graph.of(small).walk())

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        if draws:
            xs = [x if cut else _own_key(x, piece.number) for x, cut in zip(xs, cuts, strict=False)]
        return list(jax.core.eval_jaxpr(*versions.opened(small), *xs))

    return found.running(run, is_fresh=draws) if found else None


def _own_key(array: Any, number: Any) -> Any:
    """Keeps the sub-batches from drawing the same numbers. Any other array stays as it is."""
    if not hasattr(array, "dtype"):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return folded(array, number)
    if (
        array.dtype == jnp.uint32
        and array.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape
    ):
        return jax.random.key_data(folded(jax.random.wrap_key_data(array), number))
    return array


RULES = table(("remat2", _remat))
