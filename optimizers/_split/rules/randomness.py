"""Random numbers. A piece of a draw is made at the piece's size."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._split.context import RuleContext, every, table
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.rules.elementwise import elementwise, leading
from paxclip.optimizers._split.steps import Recipe

_WORD = 2**32


def _bits(ctx: RuleContext) -> Recipe | None:
    """Threefry hashes each element's position, so a piece can get the whole draw's own bits."""
    key, rank = ctx.eqn.operands[0], len(ctx.shapes[0])
    labels = every(ctx.shape)
    found = ctx.match([labels[:rank]], [labels] * len(ctx.eqn.results))
    if not found or found.operands[0]:
        return found.bound() if found else None
    cut, shape = found.cut, found.cut.piece(ctx.shape, ctx.count)
    with versions.as_traced(ctx.eqn.traced, ctx.eqn.scopes):
        by_position = bool(jax.config.values["jax_threefry_partitionable"])
    if by_position:
        sizes = [math.prod(ctx.shape[rank : cut.dim + 1]), math.prod(ctx.shape[cut.dim + 1 :])]
    else:
        sizes = [2 * math.prod(ctx.shape[rank:]) + 1]
    if versions.is_threefry(key.aval.dtype) and len(ctx.eqn.results) == 1 and max(sizes) < _WORD:
        draw = _Draw(ctx.eqn.results[0].aval, cut, by_position)
        return found.running(lambda piece, xs: [_threefry(draw, piece.layout, xs[0], piece.number)])
    return found.running(
        lambda piece, xs: piece.bind(ctx.eqn, [folded(xs[0], piece.number)], shape=shape[rank:]),
        is_fresh=True,
    )


def folded(keys: Any, number: Any) -> Any:
    """The keys of one sub-batch, or of one replica. Stacked layers have an array of them."""
    fold = jax.vmap(jax.random.fold_in, (0, None))
    return fold(keys.reshape(-1), number).reshape(keys.shape)


class _Draw(NamedTuple):
    """The type of a whole draw, its cut, and whether JAX's generator is the partitionable one."""

    aval: Any
    cut: Cut
    by_position: bool


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that layers of one shape share a trace.
def _threefry(draw: _Draw, layout: Layout, keys: Any, number: Any) -> Any:
    (aval, cut, by_position), rank = draw, keys.ndim
    whole, width, shape = aval.shape, 8 * aval.dtype.itemsize, cut.piece(aval.shape, layout.count)

    def flat(dims: range) -> Any:
        """Each element's position, counted over these dimensions alone."""
        total = jnp.zeros((1,) * len(shape), jnp.uint32)
        for dim in dims:
            own = jnp.arange(shape[dim], dtype=jnp.uint32)
            if dim == cut.dim:
                own = layout.in_whole(own, whole[dim], cut, number)
            total = total * np.uint32(whole[dim]) + own.reshape(-1, *[1] * (len(shape) - dim - 1))
        return total

    def hashed(first: Any, second: Any) -> Any:
        data = jax.random.key_data(keys)
        data = data.reshape(*keys.shape, *[1] * (len(shape) - rank), 2) if rank else data
        counters = (jnp.broadcast_to(each, shape) for each in (first, second))
        words = [data[..., 0], data[..., 1], *(versions.typed_like(x, aval) for x in counters)]
        axes = tuple({axis for each in words for axis in placement.varying_axes(each)})
        return versions.threefry(*placement.make_varying(words, axes))

    dtype = aval.dtype
    if by_position:
        if math.prod(whole[rank:]) <= _WORD:
            position = flat(range(rank, len(shape)))
            first, second = hashed(position & 0, position)  # `vmap` must batch both or neither.
        else:
            high, low = _times(flat(range(rank, cut.dim + 1)), math.prod(whole[cut.dim + 1 :]))
            position = low + flat(range(cut.dim + 1, len(shape)))
            first, second = hashed(high + (position < low), position)
        if width < 64:
            return (first ^ second).astype(dtype)
    else:  # The words of the whole draw are hashed in pairs, one from each half.
        size, position = math.prod(whole[rank:]), flat(range(rank, len(shape)))
        count = np.uint32(-(-size * width // 32))
        half = count - count // np.uint32(2)

        def word(at: Any) -> Any:
            partner = at % half + half
            return jnp.where(at < half, *hashed(at % half, jnp.where(partner < count, partner, 0)))

        if width < 64:
            per_word = 32 // width
            return (word(position // per_word) >> (position % per_word * width)).astype(dtype)
        first, second = word(position), word(position + np.uint32(size))
    return (first.astype(dtype) << 32) | second.astype(dtype)


def _times(words: Any, factor: int) -> tuple[Any, Any]:
    """The high and the low word of a product. JAX may have no integers of 64 bits."""
    (a, b), (c, d) = (words >> 16, words & 0xFFFF), map(np.uint32, divmod(factor, 2**16))
    middle = (b * d >> 16) + (a * d & 0xFFFF) + (b * c & 0xFFFF)
    return a * c + (a * d >> 16) + (b * c >> 16) + (middle >> 16), words * np.uint32(factor)


RULES = table(
    ("random_bits", _bits),
    ("random_clone random_fold_in random_gamma random_gamma_grad threefry2x32", elementwise),
    ("random_seed random_split random_unwrap random_wrap", leading),
)
