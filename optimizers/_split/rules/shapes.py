"""Operations that move elements about."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.context import RuleContext, every, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe

T = TypeVar("T")


def _broadcast(ctx: RuleContext) -> Recipe | None:
    pairs = zip(ctx.params["broadcast_dimensions"], ctx.shapes[0], strict=True)
    operand = [dim if size == ctx.shape[dim] else None for dim, size in pairs]
    match = ctx.match([operand], [every(ctx.shape)])
    return match.shaped("shape") if match else None


def _iota(ctx: RuleContext) -> Recipe | None:
    if not (match := ctx.match([], [every(ctx.shape)])):
        return None
    if (cut := match.cut).dim != ctx.params["dimension"]:
        return match.shaped("shape")

    def run(piece: PieceContext, _: list[jax.Array]) -> list[jax.Array]:
        aval, shape = ctx.eqn.results[0].aval, cut.piece(ctx.shape, piece.layout.parts)
        in_piece = versions.typed_like(jax.lax.broadcasted_iota(jnp.int32, shape, cut.dim), aval)
        in_whole = piece.layout.in_whole(in_piece, ctx.shape[cut.dim], cut, piece.number)
        return [in_whole.astype(aval.dtype)]

    return match.running(run)


def _reshape(ctx: RuleContext) -> Recipe | None:
    """A cut is a stride in the flat array. It goes to the dimension that holds its whole period."""
    order = ctx.params["dimensions"] or range(len(ctx.shapes[0]))
    old, new = [ctx.shapes[0][dim] for dim in order], ctx.shape
    (given,), (wanted,) = ctx.cuts, ctx.wanted
    if given:
        wanted = _same_stride(Cut(order.index(given.dim), given.run), old, new, ctx.count)
    elif wanted and (given := _same_stride(wanted, new, old, ctx.count)):
        given = Cut(order[given.dim], given.run)
    match = ctx.checked([given], [wanted]) if given and wanted else None
    return match.shaped("new_sizes") if match else None


def _same_stride(cut: Cut, source: Sequence[int], target: Sequence[int], count: int) -> Cut | None:
    stride = cut.run * math.prod(source[cut.dim + 1 :])
    for dim, size in enumerate(target):
        below = math.prod(target[dim + 1 :])
        if stride and stride % below == 0 and size * below % (stride * count) == 0:
            return Cut(dim, stride // below)
    return None


def stacking(ctx: RuleContext, axis: int) -> Recipe | None:
    """The result has a new dimension, which cannot be cut."""
    result = every(ctx.shape, but=[axis])
    return ctx.along([[dim for dim in result if dim is not None]] * len(ctx.shapes), [result])


def _concatenate(ctx: RuleContext) -> Recipe | None:
    """Along the cut, this holds too, as long as each array has whole turns of all pieces."""
    return ctx.mixing(()) if len(ctx.shapes[0]) == len(ctx.shape) else None


def _split(ctx: RuleContext) -> Recipe | None:
    labels = every(ctx.shape)
    if not (match := ctx.match([labels], [labels] * len(ctx.eqn.results))):
        return None
    if match.cut.dim != ctx.params["axis"]:
        return match.bound()
    return match.sized(lambda parts: {"sizes": tuple(n // parts for n in ctx.params["sizes"])})


def _slice(ctx: RuleContext) -> Recipe | None:
    """Along the cut, a slice must span whole turns, and its stride must stay within a run."""
    starts, limits = ctx.params["start_indices"], ctx.params["limit_indices"]
    cut = ctx.cuts[0] or ctx.wanted[0]
    assert cut
    dim, stride = cut.dim, ctx.params["strides"][cut.dim] if ctx.params["strides"] else 1
    run, offset = cut.run if ctx.cuts[0] else cut.run * stride, starts[dim] % stride
    first = starts[dim] - offset
    end = first + ctx.shape[dim] * stride
    if run % stride or first % (run * ctx.count) or end > ctx.shapes[0][dim]:
        return None
    match = ctx.checked([Cut(dim, run)], [Cut(dim, run // stride)])

    def bounds(parts: Fraction) -> dict[str, object]:
        return {
            "start_indices": _with(starts, dim, first // parts + offset),
            "limit_indices": _with(limits, dim, end // parts),
        }

    return match.sized(bounds) if match else None


def _with(values: Sequence[T], dim: int, value: T) -> tuple[T, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def _pad(ctx: RuleContext) -> Recipe | None:
    """Along the cut, padding must add or remove whole turns."""
    if not (match := ctx.match([every(ctx.shape), []], [every(ctx.shape)])):
        return None
    config, dim = ctx.params["padding_config"], match.cut.dim
    low, high, between = config[dim]
    if between or low % (match.cut.run * ctx.count):
        return None
    return match.sized(
        lambda parts: {"padding_config": _with(config, dim, (low // parts, high // parts, 0))}
    )


def regrouping(body: Body, groups: int, *, in_shards: bool = True) -> Eqn | None:
    """An operation that takes a part of the batch's groups, or shifts them by a part."""
    for step, _ in body.walk():
        cuts = [(var, cut) for var, cut in (*step.operands, *step.results) if cut]
        if not (step.eqn and cuts) or (step.eqn.is_in_shard and not in_shards):
            continue
        runs = [var.shape[cut.dim] // cut.run for var, cut in cuts]
        params, (_, first) = step.eqn.params, cuts[0]
        starts = params.get("start_indices") or [x[0] for x in params.get("padding_config", ())]
        if starts:
            runs.append(starts[first.dim] // first.run)
        if any(count % groups for count in runs):
            return step.eqn
    return None


def regroups(ctx: RuleContext, body: Body) -> bool:
    """Whether a body has one. Dropping and replicas go by those, and see only the plan's steps."""
    runs = [var.shape[cut.dim] // cut.run for var, cut in (*body.inputs, *body.outputs) if cut]
    return bool(regrouping(body, math.gcd(ctx.setting.rows // ctx.setting.group_size, *runs)))


RULES = table(
    ("broadcast_in_dim", _broadcast),
    ("concatenate tile", _concatenate),
    ("iota", _iota),
    ("pad", _pad),
    ("reshape", _reshape),
    ("rev", lambda ctx: ctx.mixing(ctx.params["dimensions"])),
    ("slice", _slice),
    ("split", _split),
    ("squeeze", lambda ctx: ctx.removing(ctx.params["dimensions"])),
    ("stack", lambda ctx: stacking(ctx, ctx.params["axis"])),
    ("transpose", lambda ctx: ctx.along([every(ctx.shape)], [list(ctx.params["permutation"])])),
    ("unstack", lambda ctx: ctx.removing([ctx.params["axis"]])),
)
