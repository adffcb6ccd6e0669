"""A metric's sum of squares around a mean, such as the one in a summary of a layer's spread.

As it is written, it waits for the mean, and so costs a pass through the model. Each sub-batch can
instead take its squares around its own mean, and those merge exactly once the other is known.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.context import RuleContext, table, where_equal
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var, needed
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack

_NAME = "squares_around"
_SQUARES = (("square", None), ("integer_pow", 2))


def gather(graph: Graph, of_loss: Collection[Var]) -> None:
    """Makes one operation of each such sum, unless the outputs `of_loss` depend on it."""
    live = set(of_loss)
    for at, eqn in reversed(list(enumerate(graph.eqns))):
        if eqn.name in ("remat2", ROW_WISE, "scan"):
            carried = versions.scan_arity(eqn.traced)[1] if eqn.name == "scan" else 0
            pairs = enumerate(zip(eqn.results, eqn.graphs[0].outputs, strict=True))
            outputs = [inner for n, (var, inner) in pairs if n < carried or var in live]
            gather(eqn.graphs[0], outputs)
        if live.intersection(eqn.results):
            live.update(eqn.operands)
        elif operands := _operands(eqn):
            graph.eqns[at] = eqn.results[0].source = _as_one(eqn, operands)
    graph.eqns = needed(graph.eqns, graph.outputs)


def _operands(eqn: Eqn) -> list[Var] | None:
    """The `x`, `centre` and any `mask` of `sum(square((x - centre) * mask))`."""
    if eqn.name != "reduce_sum" or eqn.results[0].shape:
        return None
    square = eqn.operands[0].source
    if square and square.name == "convert_element_type":
        square = square.operands[0].source
    if not square or (square.name, square.params.get("y")) not in _SQUARES:
        return None
    inner = square.operands[0].source
    mask = inner.operands[1:] if inner and inner.name == "mul" else []
    if inner and mask:
        inner = inner.operands[0].source
    if not inner or inner.name != "sub" or inner.operands[1].shape:
        return None
    x = inner.operands[0]
    is_real = x.is_of(jnp.floating) and eqn.results[0].is_float
    return [*inner.operands, *mask] if is_real and x.shape == eqn.operands[0].shape else None


def _as_one(eqn: Eqn, operands: list[Var]) -> Eqn:
    def whole(x: jax.Array, centre: jax.Array, mask: ArrayLike = 1) -> jax.Array:
        return jnp.square((x - centre) * mask).astype(eqn.results[0].aval.dtype).sum()

    with versions.as_traced(eqn.traced, eqn.scopes):
        program = jax.make_jaxpr(jax.jit(whole))(*(var.aval for var in operands))
    return dataclasses.replace(eqn, name=_NAME, operands=operands, traced=program.jaxpr.eqns[-1])


def _squares(ctx: RuleContext) -> Recipe | None:
    if not (match := ctx.match([where_equal(shape, ctx.shapes[0]) for shape in ctx.shapes], [[]])):
        return None
    crossing, dtype = Stack(ctx.eqn, fill=0), ctx.eqn.results[0].aval.dtype

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        x, centre, *mask = map(trees.widen, xs)
        weights = jnp.broadcast_to(jnp.square(mask[0]) if mask else jnp.ones((), x.dtype), x.shape)
        count = weights.sum()
        mean = (x * weights).sum() / jnp.where(count > 0, count, 1)
        moments = jnp.stack([count, mean, (jnp.square(x - mean) * weights).sum()])
        counts, means, squares = piece.total(crossing, moments)
        return [(squares + counts * jnp.square(means - centre)).sum().astype(dtype)]

    return match.running(run, crossings=[crossing], late=[1])


RULES = table((_NAME, _squares))
