"""Random numbers. A piece of a draw is made at the piece's size."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.versions import Aval
from paxclip.optimizers._split.context import Match, RuleContext, every, table
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.rules.elementwise import elementwise, leading
from paxclip.optimizers._split.steps import PieceContext, Recipe

_HASHES = "philox2x32 philox4x32 threefry2x32 threefry4x32"
DRAWS = frozenset(
    f"""prng_random_bits random_bits random_gamma random_poisson rng_bit_generator rng_uniform
    {_HASHES}""".split()
)
"""The primitives that make random numbers. The first operand is any key that they have."""
ON_KEYS = tuple(f"random_{x}" for x in "bits clone fold_in seed split unwrap wrap".split())
"""Those whose operands only choose a key."""
_WORD = 2**32
_THREEFRY = "key<fry>"
_DRAW_KEY_BY_KEY = frozenset({_THREEFRY, "key<fry4>", "key<phx2>", "key<phx4>"})
_DRAW_FROM_THE_FIRST_KEY = frozenset({"key<rbg>", "key<urbg>"})
"""For an array of keys, as under `vmap`, these generators make all numbers from the first."""
_SPLIT_KEY_BY_KEY = _DRAW_KEY_BY_KEY | {"key<rbg>"}
_SALT = np.uint32(0x9E3779B9)
"""Keeps the sub-batches' keys apart from those that the loss folds or splits from the same key."""


def _generator(ctx: RuleContext) -> str:
    return str(ctx.eqn.operands[0].aval.dtype)


def _goes_by_position(ctx: RuleContext) -> bool:
    with versions.as_traced(ctx.eqn.traced, ctx.eqn.scopes):
        return bool(jax.config.values["jax_threefry_partitionable"])


def _bits(ctx: RuleContext) -> Recipe | None:
    """Threefry hashes each element's position, so a piece can get the whole draw's own bits."""
    generator, rank, labels = _generator(ctx), len(ctx.shapes[0]), every(ctx.shape)
    if not (match := ctx.match([labels[:rank]], [labels] * len(ctx.eqn.results))):
        return None
    if match.operands[0]:
        if generator in _DRAW_FROM_THE_FIRST_KEY:
            return _fresh(ctx, match)
        return match.bound() if generator in _DRAW_KEY_BY_KEY else None
    if by_position := _goes_by_position(ctx):
        end = match.cut.dim + 1
        counters = max(math.prod(ctx.shape[rank:end]), math.prod(ctx.shape[end:]))
    else:
        counters = 2 * math.prod(ctx.shape[rank:]) + 1
    if generator != _THREEFRY or counters >= _WORD:
        return _fresh(ctx, match)
    if len(ctx.eqn.results) > 1:
        return None
    aval = ctx.eqn.results[0].aval
    draw = functools.partial(_threefry, aval=aval, cut=match.cut, by_position=by_position)
    return match.running(lambda piece, xs: [draw(xs[0], piece.number, piece.layout)])


def _fresh(ctx: RuleContext, match: Match) -> Recipe | None:
    """Gives each piece numbers of its own. `draws.py` sees to it that no other draw disagrees."""
    # A custom derivative may draw again what its function drew, in steps that no plan lists.
    if ctx.eqn in ctx.setting.whole_draws or ctx.setting.in_derivative:
        return None

    def run(piece: PieceContext, keys: Sequence[jax.Array]) -> list[jax.Array]:
        shape = match.cut.piece(ctx.shape, piece.layout.parts)[len(ctx.shapes[0]) :]
        salted = piece.number.astype(jnp.uint32) ^ _SALT
        return piece.bind(ctx.eqn, [folded(keys[0], salted)], shape=shape)

    return match.running(run, is_fresh=True)


def folded(keys: jax.Array, number: ArrayLike) -> jax.Array:
    """The keys of one sub-batch, or of one replica. Stacked layers have an array of them."""
    fold = jax.vmap(jax.random.fold_in, (0, None))
    return fold(keys.reshape(-1), number).reshape(keys.shape)


def _key_by_key(ctx: RuleContext) -> Recipe | None:
    """A split is cut only along the keys. Gamma's sampler too splits each among its elements."""
    rule = elementwise if ctx.eqn.name == "random_fold_in" else leading
    return rule(ctx) if _generator(ctx) in _SPLIT_KEY_BY_KEY else None


def _poisson(ctx: RuleContext) -> Recipe | None:
    """Each element follows from its rate and from the hashes of its position, in every round."""
    rank, labels = len(ctx.shapes[0]), every(ctx.shape)
    match = ctx.match([labels[:rank], labels], [labels])
    if not match or _generator(ctx) != _THREEFRY:
        return None
    if match.operands[0]:
        return match.bound()
    draw = versions.poisson_by_position()
    if not draw or rank or not _goes_by_position(ctx) or math.prod(ctx.shape) > _WORD:
        return None

    def run(piece: PieceContext, xs: Sequence[jax.Array]) -> list[jax.Array]:
        key, rates = xs[0], jax.lax.stop_gradient(xs[1])
        positions = _positions(ctx.shape, match.cut, piece.layout, piece.number, range(rates.ndim))
        positions = versions.typed_like(positions, ctx.eqn.results[0].aval)
        key = placement.make_varying(key, placement.varying_axes(rates))
        return [draw(key, rates, dtype=ctx.params["dtype"], counts=(positions & 0, positions))]

    return match.running(run)


def _positions(
    whole: Sequence[int], cut: Cut, layout: Layout, number: jax.Array, dims: range
) -> jax.Array:
    """The position of each of a piece's elements in the whole, counted over `dims` alone."""
    shape = cut.piece(whole, layout.parts)
    total = jnp.zeros((1,) * len(shape), jnp.uint32)
    for dim in dims:
        along = jnp.arange(shape[dim], dtype=jnp.uint32)
        if dim == cut.dim:
            along = layout.in_whole(along, whole[dim], cut, number)
        along = along.reshape([-1 if other == dim else 1 for other in range(len(shape))])
        total = total * np.uint32(whole[dim]) + along
    return total


# It is jitted so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnames=("aval", "cut", "layout", "by_position"))
def _threefry(
    keys: jax.Array, number: jax.Array, layout: Layout, *, aval: Aval, cut: Cut, by_position: bool
) -> jax.Array:
    """A piece of a draw of the type `aval`. The partitionable generator goes `by_position`."""
    rank, dtype = keys.ndim, aval.dtype
    whole, width, shape = aval.shape, 8 * dtype.itemsize, cut.piece(aval.shape, layout.parts)
    flat = functools.partial(_positions, whole, cut, layout, number)

    def hashed(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
        data = jax.random.key_data(keys)
        data = data.reshape(*keys.shape, *[1] * (len(shape) - rank), 2) if rank else data
        counters = (jnp.broadcast_to(counter, shape) for counter in (first, second))
        words = [data[..., 0], data[..., 1], *(versions.typed_like(x, aval) for x in counters)]
        axes = tuple({axis for word in words for axis in placement.varying_axes(word)})
        first, second = versions.threefry(*placement.make_varying(words, axes))
        return first, second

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

        def word(at: jax.Array) -> jax.Array:
            partner = at % half + half
            return jnp.where(at < half, *hashed(at % half, jnp.where(partner < count, partner, 0)))

        if width < 64:
            per_word = 32 // width
            shift = position % per_word * width
            return jnp.right_shift(word(position // per_word), shift).astype(dtype)
        first, second = word(position), word(position + np.uint32(size))
    return (first.astype(dtype) << 32) | second.astype(dtype)


def _times(words: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of a product. JAX may have no integers of 64 bits."""
    (a, b), (c, d) = (words >> 16, words & 0xFFFF), map(np.uint32, divmod(factor, 2**16))
    middle = (b * d >> 16) + (a * d & 0xFFFF) + (b * c & 0xFFFF)
    return a * c + (a * d >> 16) + (b * c >> 16) + (middle >> 16), words * np.uint32(factor)


RULES = table(
    ("random_bits", _bits),
    (f"random_clone random_gamma_grad {_HASHES}", elementwise),
    ("random_poisson", _poisson),
    ("random_seed random_unwrap random_wrap", leading),
    ("random_fold_in random_gamma random_split", _key_by_key),
)
