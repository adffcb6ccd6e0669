"""Operations that combine the elements along some dimensions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paxclip.optimizers._split import ties
from paxclip.optimizers._split.context import Match, RuleContext, every, table
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack, widened

_OF_STACK: dict[str, Callable[..., jax.Array]] = {
    "reduce_and": jnp.all,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_prod": jnp.prod,
}


def _reduce(ctx: RuleContext) -> Recipe | None:
    eqn, operand = ctx.eqn, every(ctx.shapes[0])
    match = ctx.match([operand], [[dim for dim in operand if dim not in ctx.params["axes"]]])
    if not match or match.results[0]:
        return match.bound() if match else None
    if eqn.name == "reduce_sum":
        return match.summed(lambda piece, xs: piece.bind(eqn, [widened(xs[0])])[0])
    fill = neutral(eqn.name, eqn.results[0].aval.dtype)
    if fill is None:
        return None
    if ties.has_ties(eqn):
        return _extreme(match, fill)
    crossing, dtype = Stack(eqn, fill), eqn.results[0].aval.dtype

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        stack = piece.total(crossing, piece.bind(eqn, [widened(xs[0])])[0])
        return [_OF_STACK[eqn.name](stack, axis=-1).astype(dtype)]

    return match.running(run, crossings=[crossing])


def neutral(name: str, dtype: DTypeLike) -> float | None:
    """The value that changes no reduction, or `None` where the reduction is not split."""
    if name == "reduce_prod":
        return 1
    if dtype == jnp.bool_:
        return name in ("reduce_and", "reduce_min") if name in _OF_STACK else None
    if name not in ("reduce_max", "reduce_min") or jnp.issubdtype(dtype, jnp.complexfloating):
        return None
    if jnp.issubdtype(dtype, jnp.floating):
        # Some types of eight bits have no infinity.
        has_infinity = np.isinf(np.array(np.inf).astype(dtype))
        largest = np.inf if has_infinity else float(jnp.finfo(dtype).max)
        return -largest if name == "reduce_max" else largest
    return int(jnp.iinfo(dtype).min if name == "reduce_max" else jnp.iinfo(dtype).max)


def _extreme(match: Match, fill: float) -> Recipe:
    """JAX shares the derivative of a maximum equally among ties, so each sub-batch counts its."""
    eqn, axes = match.eqn, tuple(match.eqn.params["axes"])
    values, tied = Stack(eqn, fill), Stack(eqn, 0)

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        (partial,) = piece.bind(eqn, xs)
        counts = piece.total(tied, ties.of(eqn, xs[0]).sum(axes))
        stack = piece.total(values, partial)
        fixed = jax.lax.stop_gradient(stack)
        best = _OF_STACK[eqn.name](fixed, axis=-1)
        counts = jnp.where(fixed == best[..., None], counts, 0)
        shares = (counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)).astype(stack.dtype)
        zeros = jnp.where(jnp.isfinite(fixed), stack - fixed, 0)
        return [best + (zeros * shares).sum(-1)]

    return match.running(run, crossings=[values, tied])


def _along_one(ctx: RuleContext) -> Recipe | None:
    """An operation that works along one dimension, and keeps the rank."""
    keys = [key for key in ("axis", "dimension", "reduction_dimension") if key in ctx.params]
    return ctx.mixing([(ctx.params[keys[0]] if keys else -1) % len(ctx.shape)])


def _window(ctx: RuleContext) -> Recipe | None:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    spans = [ctx.params[key] for key in keys if key in ctx.params]
    moving = [
        dim
        for dim, padding in enumerate(ctx.params["padding"])
        if any(padding) or any(span[dim] != 1 for span in spans)
    ]
    return ctx.mixing(moving)


RULES = table(
    ("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor", _reduce),
    ("argmax argmin", lambda ctx: ctx.removing(ctx.params["axes"])),
    ("reduce", lambda ctx: ctx.removing(ctx.params["dimensions"])),
    ("approx_top_k cumlogsumexp cummax cummin cumprod cumsum sort top_k", _along_one),
    ("reduce_window reduce_window_max reduce_window_min reduce_window_sum", _window),
    ("select_and_gather_add select_and_scatter_add", _window),
)
