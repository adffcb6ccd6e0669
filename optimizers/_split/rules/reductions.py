"""Operations that combine the elements along some dimensions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._split import ties
from paxclip.optimizers._split.asks import Ask, Match, every, table
from paxclip.optimizers._split.steps import Recipe, Site, Sweep, widened

_OF_STACK: dict[str, Callable[..., Any]] = {
    "reduce_and": jnp.all,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_prod": jnp.prod,
}


def _reduce(ask: Ask) -> Recipe | None:
    eqn, operand = ask.eqn, every(ask.shapes[0])
    found = ask.match([operand], [[dim for dim in operand if dim not in ask.params["axes"]]])
    if not found or found.results[0]:
        return found.bound() if found else None
    if eqn.name == "reduce_sum":
        return found.summed(lambda sweep, xs: sweep.bind(eqn, [widened(xs[0])])[0])
    fill = neutral(eqn.name, eqn.results[0].aval.dtype)
    if fill is None:
        return None
    if ties.has_ties(eqn):
        return _extreme(found, fill)
    site, dtype = Site(eqn, fill), eqn.results[0].aval.dtype

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        stack = sweep.total(site, sweep.bind(eqn, [widened(xs[0])])[0])
        return [_OF_STACK[eqn.name](stack, axis=-1).astype(dtype)]

    return found.running(run, sites=[site])


def neutral(name: str, dtype: Any) -> Any:
    """The value that changes no reduction, or `None` where the reduction is not split."""
    if name == "reduce_prod":
        return 1
    if dtype == jnp.bool_:
        return name in ("reduce_and", "reduce_min") if name in _OF_STACK else None
    if name not in ("reduce_max", "reduce_min") or jnp.issubdtype(dtype, jnp.complexfloating):
        return None
    if jnp.issubdtype(dtype, jnp.floating):
        return -jnp.inf if name == "reduce_max" else jnp.inf
    return jnp.iinfo(dtype).min if name == "reduce_max" else jnp.iinfo(dtype).max


def _extreme(found: Match, fill: float) -> Recipe:
    """JAX shares the derivative of a maximum equally among ties, so each sub-batch counts its."""
    eqn, axes = found.eqn, tuple(found.eqn.params["axes"])
    values, tied = Site(eqn, fill), Site(eqn, 0)

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        (own,) = sweep.bind(eqn, xs)
        counts = sweep.total(tied, ties.of(eqn, xs[0]).sum(axes))
        stack = sweep.total(values, own)
        fixed = jax.lax.stop_gradient(stack)
        best = _OF_STACK[eqn.name](fixed, axis=-1)
        counts = jnp.where(fixed == best[..., None], counts, 0)
        shares = (counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)).astype(stack.dtype)
        zeros = jnp.where(jnp.isfinite(fixed), stack - fixed, 0)
        return [best + (zeros * shares).sum(-1)]

    return found.running(run, sites=[values, tied])


def _elsewhere(ask: Ask) -> Recipe | None:
    """A reduction that can be cut only along the dimensions that it keeps."""
    gone = ask.params["axes" if "axes" in ask.params else "dimensions"]
    operands = [every(shape, but=gone) for shape in ask.shapes]
    result = [dim for dim in operands[0] if dim is not None]
    return ask.along(operands, [result] * len(ask.eqn.results))


def _along_one(ask: Ask) -> Recipe | None:
    """An operation that works along one dimension, and keeps the rank."""
    keys = [key for key in ("axis", "dimension", "reduction_dimension") if key in ask.params]
    labels = every(ask.shape, but=[(ask.params[keys[0]] if keys else -1) % len(ask.shape)])
    return ask.along([labels] * len(ask.shapes), [labels] * len(ask.eqn.results))


def _window(ask: Ask) -> Recipe | None:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    spans = [ask.params[key] for key in keys if key in ask.params]
    moving = [
        dim
        for dim, padding in enumerate(ask.params["padding"])
        if any(padding) or any(each[dim] != 1 for each in spans)
    ]
    operands = [every(shape, but=moving) for shape in ask.shapes]
    return ask.along(operands, [every(ask.shape, but=moving)] * len(ask.eqn.results))


RULES = table(
    ("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor", _reduce),
    ("argmax argmin reduce", _elsewhere),
    ("approx_top_k cumlogsumexp cummax cummin cumprod cumsum sort top_k", _along_one),
    ("reduce_window reduce_window_max reduce_window_min reduce_window_sum", _window),
    ("select_and_gather_add select_and_scatter_add", _window),
)
