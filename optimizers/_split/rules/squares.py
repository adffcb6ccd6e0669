"""Sums around a centre: a metric's squares around a mean, and a softmax's exponentials.

As such a sum is written, it waits for the centre, and so costs a pass through the model. Each
sub-batch can instead sum around its own centre, and those merge exactly once the other is known.
"""

import dataclasses
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.context import RuleContext, at_least, table, where_equal
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var, needed
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack

_NAME, _EXPONENTIALS = "squares_around", "exponentials_around"
_SOFTMAX = ["reduce_max", "sub", "exp", "reduce_sum"]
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
            graph.eqns[at] = eqn.results[0].source = _as_one(eqn, _NAME, _all_squares, operands)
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


def _as_one(eqn: Eqn, name: str, terms: Callable[..., jax.Array], operands: list[Var]) -> Eqn:
    """One operation in place of a `reduce_sum` and of the `terms` that it adds up."""

    def whole(*xs: jax.Array) -> jax.Array:
        return terms(*xs).astype(eqn.results[0].aval.dtype).sum(tuple(eqn.params["axes"]))

    with versions.as_traced(eqn.traced, eqn.scopes):
        program = jax.make_jaxpr(jax.jit(whole))(*(var.aval for var in operands))
    return dataclasses.replace(eqn, name=name, operands=operands, traced=program.jaxpr.eqns[-1])


def _all_squares(x: jax.Array, centre: jax.Array, mask: ArrayLike = 1) -> jax.Array:
    return jnp.square((x - centre) * mask)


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


def softmax(ctx: RuleContext) -> Recipe | None:
    """JAX's `softmax` and `logsumexp` along the cut. They need no custom derivative to be right."""
    eqn, (graph,) = ctx.eqn, ctx.eqn.graphs
    # Weights bring a product, and `vmap` may bring arrays of different layouts together.
    parts = [x for x in graph.eqns if x.name in (*_SOFTMAX, "mul", "real", "transpose")]
    if not versions.is_softmax(eqn.traced) or [part.name for part in parts] != _SOFTMAX:
        return None
    key = (_EXPONENTIALS, ())
    if key not in eqn.memo:  # A loop around it settles only if each turn meets the same graph.
        # The maximum's operand has minus infinity wherever a mask leaves an element out.
        largest, difference, _, total = parts
        operands = [largest.operands[0], difference.operands[1]]
        one = _as_one(total, _EXPONENTIALS, _all_exponentials, operands)
        eqns = [one if inner is total else inner for inner in graph.eqns]
        eqn.memo[key] = Graph(graph.inputs, needed(eqns, graph.outputs), graph.outputs)
    body = ctx.setting.body(eqn.memo[key], ctx.infos, at_least(ctx.wanted))
    return Recipe(body.operands, body.results, body.run, infos=body.infos).around(body)


def _all_exponentials(x: jax.Array, centre: jax.Array) -> jax.Array:
    return jnp.exp(jnp.where(x == -jnp.inf, x, x - centre))


def _exponentials(ctx: RuleContext) -> Recipe | None:
    shape, dtype = ctx.shapes[0], ctx.eqn.results[0].aval.dtype
    axes = tuple(dim for dim, size in enumerate(ctx.shapes[1]) if size != shape[dim])
    if not ctx.cuts[0] or ctx.cuts[0].dim not in axes or ctx.cuts[1]:
        return None
    crossing = Stack(ctx.eqn, fill=0)

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        x, centre = map(trees.widen, xs)
        largest = jax.lax.stop_gradient(x).max(axes, keepdims=True)
        largest = jnp.where(jnp.isfinite(largest), largest, 0)
        partial = jnp.stack([largest, jnp.exp(x - largest).sum(axes, keepdims=True)])
        centres, sums = piece.total(crossing, partial)
        shifts = jnp.where(sums == 0, 0, centres - centre[..., None])
        return [(sums * jnp.exp(shifts)).sum(-1).reshape(ctx.shape).astype(dtype)]

    return Recipe([ctx.cuts[0], None], [None], run, crossings=[crossing], late=[1])


RULES = table((_NAME, _squares), (_EXPONENTIALS, _exponentials))
