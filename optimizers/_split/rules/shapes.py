"""Operations that move elements about."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.asks import Ask, every, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.steps import Recipe, Sweep


def _broadcast(ask: Ask) -> Recipe | None:
    pairs = zip(ask.params["broadcast_dimensions"], ask.shapes[0], strict=True)
    operand = [dim if size == ask.shape[dim] else None for dim, size in pairs]
    found = ask.match([operand], [every(ask.shape)])
    return found.bound(shape=found.cut.piece(ask.shape, ask.count)) if found else None


def _iota(ask: Ask) -> Recipe | None:
    if not (found := ask.match([], [every(ask.shape)])):
        return None
    cut, shape = found.cut, found.cut.piece(ask.shape, ask.count)
    if cut.dim != ask.params["dimension"]:
        return found.bound(shape=shape)

    def run(sweep: Sweep, _: list[Any]) -> list[Any]:
        aval = ask.eqn.results[0].aval
        own = versions.typed_like(jax.lax.broadcasted_iota(jnp.int32, shape, cut.dim), aval)
        return [
            sweep.layout.in_whole(own, ask.shape[cut.dim], cut, sweep.number).astype(aval.dtype)
        ]

    return found.running(run)


def _reshape(ask: Ask) -> Recipe | None:
    """A cut is a stride in the flat array. It goes to the dimension that holds its whole period."""
    order = ask.params["dimensions"] or range(len(ask.shapes[0]))
    old, new, (given,), (wanted,) = (
        [ask.shapes[0][d] for d in order],
        ask.shape,
        ask.cuts,
        ask.wanted,
    )
    if given:
        wanted = _same_stride(Cut(order.index(given.dim), given.run), old, new, ask.count)
    elif wanted and (given := _same_stride(wanted, new, old, ask.count)):
        given = Cut(order[given.dim], given.run)
    found = ask.checked([given], [wanted]) if given and wanted else None
    return found.bound(new_sizes=found.cut.piece(new, ask.count)) if found else None


def _same_stride(cut: Cut, source: Any, target: Any, count: int) -> Cut | None:
    stride = cut.run * math.prod(source[cut.dim + 1 :])
    for dim, size in enumerate(target):
        below = math.prod(target[dim + 1 :])
        if stride and stride % below == 0 and size * below % (stride * count) == 0:
            return Cut(dim, stride // below)
    return None


def _transpose(ask: Ask) -> Recipe | None:
    return ask.along([every(ask.shape)], [list(ask.params["permutation"])])


def _squeeze(ask: Ask) -> Recipe | None:
    operand = every(ask.shapes[0], but=ask.params["dimensions"])
    return ask.along([operand], [[dim for dim in operand if dim is not None]])


def _stack(ask: Ask) -> Recipe | None:
    result = every(ask.shape, but=[ask.params["axis"]])
    return ask.along([[dim for dim in result if dim is not None]] * len(ask.shapes), [result])


def _unstack(ask: Ask) -> Recipe | None:
    operand = every(ask.shapes[0], but=[ask.params["axis"]])
    result = [dim for dim in operand if dim is not None]
    return ask.along([operand], [result] * len(ask.eqn.results))


def _concatenate(ask: Ask) -> Recipe | None:
    """Along the cut, this holds too, as long as each array has whole turns of all pieces."""
    return ask.along([every(ask.shape)] * len(ask.shapes), [every(ask.shape)])


def _tile(ask: Ask) -> Recipe | None:
    return _concatenate(ask) if len(ask.shapes[0]) == len(ask.shape) else None


def _split(ask: Ask) -> Recipe | None:
    labels = every(ask.shape)
    if not (found := ask.match([labels], [labels] * len(ask.eqn.results))):
        return None
    parts = ask.count if found.cut.dim == ask.params["axis"] else 1
    return found.bound(sizes=tuple(size // parts for size in ask.params["sizes"]))


def _slice(ask: Ask) -> Recipe | None:
    """Along the cut, a slice must span whole turns, and its stride must stay within a run."""
    starts, limits = (list(ask.params[key]) for key in ("start_indices", "limit_indices"))
    cut = ask.cuts[0] or ask.wanted[0]
    assert cut
    dim, stride = cut.dim, ask.params["strides"][cut.dim] if ask.params["strides"] else 1
    run, offset = cut.run if ask.cuts[0] else cut.run * stride, starts[dim] % stride
    first = starts[dim] - offset
    end = first + ask.shape[dim] * stride
    if run % stride or first % (run * ask.count) or end > ask.shapes[0][dim]:
        return None
    found = ask.checked([Cut(dim, run)], [Cut(dim, run // stride)])
    starts[dim], limits[dim] = first // ask.count + offset, end // ask.count
    return found.bound(start_indices=tuple(starts), limit_indices=tuple(limits)) if found else None


def _pad(ask: Ask) -> Recipe | None:
    """Along the cut, padding must add or remove whole turns."""
    if not (found := ask.match([every(ask.shape), []], [every(ask.shape)])):
        return None
    config = list(ask.params["padding_config"])
    low, high, between = config[found.cut.dim]
    config[found.cut.dim] = (low // ask.count, high // ask.count, 0)
    is_aligned = not between and low % (found.cut.run * ask.count) == 0
    return found.bound(padding_config=tuple(config)) if is_aligned else None


def _reverse(ask: Ask) -> Recipe | None:
    labels = every(ask.shape, but=ask.params["dimensions"])
    return ask.along([labels], [labels])


RULES = table(
    ("broadcast_in_dim", _broadcast),
    ("concatenate", _concatenate),
    ("iota", _iota),
    ("pad", _pad),
    ("reshape", _reshape),
    ("rev", _reverse),
    ("slice", _slice),
    ("split", _split),
    ("squeeze", _squeeze),
    ("stack", _stack),
    ("tile", _tile),
    ("transpose", _transpose),
    ("unstack", _unstack),
)
