"""Measuring norms without overflow or underflow.

A sum of squares can leave the range of the float type where the norm does not. A CPU then makes a
second, rescaled pass. An accelerator sums the squares at three scales in one pass, with no branch.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paxclip.optimizers._base import checks, joining, kernels, kinds, placement, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._norms import summing

Reduce = Callable[[jax.Array], jax.Array]
_SMALL = 2**12
"""Leaves of so few elements may wait in memory for each other, and share their kernels."""


class Norms(NamedTuple):
    """A norm, and the norms of the parts that make it up."""

    total: jax.Array
    parts: jax.Array
    """One per leaf, or one per layer of a stacked leaf."""


def global_norm(tree: Tree, *, norm_type: float = 2, sharded_over: Tree = None) -> jax.Array:
    """Computes the norm of all real and complex leaves of `tree`, in float32 or wider.

    >>> float(global_norm({"w": jnp.array([3e19, 4e19])})) == float(jnp.float32(5e19))
    True

    Args:
        tree: Any pytree. Outside `jit`, its leaves may live on different meshes. Flax's FP8
            collection is left out.
        norm_type: A positive p, `math.inf`, or 0 to count the leaves that hold a non-zero.
        sharded_over: Inside `pmap` or `shard_map`, which leaves are shards: an axis name, a
            `PartitionSpec`, or a prefix tree of them with `None` for replicated leaves. The
            default takes it from `shard_map`'s types where JAX tracks them, and otherwise
            takes every leaf as replicated.

    Returns:
        The norm, as a scalar.

    Raises:
        ValueError: `norm_type` is negative, or `sharded_over` does not fit `tree`.
        TypeError: A leaf is no dense array of numbers.
    """
    kinds.check_gradient(tree)
    axes, tree = placement.shard_axes(tree, sharded_over), Overwritten().hidden(tree)
    return measure(trees.gradients(tree), checks.norm_type(norm_type), axes=axes).total


def measure(
    leaves: Sequence[jax.Array],
    p: float = 2,
    *,
    axes: Sequence[Axes] | None = None,
    layer_ranks: Sequence[int] | None = None,
) -> Norms:
    """The p-norm of `leaves`, with `layer_ranks` leading dimensions of each kept as parts."""
    dtype = trees.norm_dtype(leaves)
    if not leaves:
        return Norms(jnp.zeros((), dtype), jnp.zeros((0,), dtype))
    axes = axes or [()] * len(leaves)
    ranks = layer_ranks or [0] * len(leaves)

    def local(group: Sequence[jax.Array], ranks: Sequence[int]) -> Norms:
        given = (list(group), p, tuple(ranks))
        norms = _of_traced_type(*given) if trees.is_traced(p) else _local_norms(*given)
        return Norms(*map(placement.detach, norms))

    def parts(place: tuple[Axes, Hashable], group: Arrays, ranks: list[int]) -> jax.Array:
        return across_shards(local(group, ranks).parts, p, place[0])

    places = list(zip(axes, map(placement.home, leaves), strict=True))
    if len(set(places)) == 1 and not axes[0]:
        return local(leaves, ranks)
    return _from_parts(summing.in_groups(parts, places, leaves, ranks), p)


def combine(parts: jax.Array, p: float = 2) -> jax.Array:
    """The norm of a whole, from the norms of its parts."""
    return _careful_norm(parts, p, jnp.sum, functools.partial(jnp.max, initial=0))


def per_leaf(norms: Norms, leaves: Sequence[jax.Array], layer_ranks: Sequence[int]) -> Norms:
    """Folds 2-norms of layers into one for each leaf."""
    if not any(layer_ranks):
        return norms
    ends = np.cumsum([summing.num_layers(*pair) for pair in zip(leaves, layer_ranks, strict=True)])
    layers = jnp.split(norms.parts, ends[:-1])
    return Norms(norms.total, jnp.stack([x[0] if x.size == 1 else combine(x) for x in layers]))


def _careful_norm(values: jax.Array, p: float, add: Reduce, largest: Reduce) -> jax.Array:
    """A norm of magnitudes, scaled by the largest so that no power leaves the float range."""
    if trees.is_traced(p):
        count, top = (_careful_norm(values, order, add, largest) for order in (0, math.inf))
        scale = jnp.where(jnp.isfinite(top) & (top > 0), top, 1)
        other = scale * add((values / scale) ** p) ** (1 / p)
        return jnp.where(p == 0, count, jnp.where(p == math.inf, top, other))
    if p == 0:
        return add((values != 0).astype(values.dtype))
    if p == 1:
        return add(values)
    top = jax.lax.stop_gradient(largest(jax.lax.stop_gradient(values)))
    if p == math.inf:
        # A maximum taken across devices can lose a NaN. A sum cannot.
        return top + add(jnp.where(jnp.isnan(values), values, 0))
    top = jnp.where(jnp.isfinite(top) & (top > 0), top, 1)
    # Compilers divide by way of the reciprocal, which is flushed to zero above 2**126.
    shrink = jnp.where(top > 1, 2.0**-32, 1).astype(top.dtype)
    return top * _root(add(_power(values * shrink / (top * shrink), p)), p)


def _power(values: jax.Array, p: float) -> jax.Array:
    if p != 2:
        return jnp.abs(values) ** p
    if jnp.iscomplexobj(values):
        return jnp.square(values.real) + jnp.square(values.imag)
    return jnp.square(values)


def _root(values: jax.Array, p: float) -> jax.Array:
    return jnp.sqrt(values) if p == 2 else values ** (1 / p)


def _careful_parts(leaves: Sequence[jax.Array], p: float, ranks: Sequence[int]) -> jax.Array:
    def one(leaf: jax.Array, rank: int) -> jax.Array:
        dims = tuple(range(rank, jnp.ndim(leaf)))
        add = functools.partial(jnp.sum, axis=dims, keepdims=True)
        largest = functools.partial(jnp.max, axis=dims, keepdims=True, initial=0)
        return _careful_norm(jnp.abs(trees.widen(leaf)), p, add, largest).reshape(-1)

    return joining.short(map(one, leaves, ranks))


@functools.partial(jax.jit, static_argnums=(1, 2))  # So that leaves of one shape share a trace.
def _power_sum(leaf: jax.Array, p: float, rank: int, scale: jax.Array | None = None) -> jax.Array:
    """One for each layer."""
    leaf = trees.widen(leaf)
    if scale is not None:  # A CPU would write a capped array to memory.
        leaf = (_scaled if leaf.size == 1 else jnp.multiply)(leaf, scale)
    return jnp.sum(_power(leaf, p), axis=range(rank, leaf.ndim)).reshape(-1)


def _smallest_exact_sum(leaves: Sequence[jax.Array]) -> float:
    """Below this, the powers that underflowed could add up to more than a rounding error."""
    limits = [jnp.finfo(trees.wide_dtype(leaf)) for leaf in leaves]
    return sum(float(f.tiny / f.eps) * jnp.size(x) for f, x in zip(limits, leaves, strict=True))


def _scales(dtype: trees.DType) -> tuple[float, float]:
    """Powers of two, which scale exactly. They bring a square back from either extreme."""
    exponent = int(jnp.finfo(dtype).maxexp)
    return 2.0 ** (exponent * 11 // 16), 2.0 ** (-exponent * 10 // 16)


def _scaled(leaf: jax.Array, scale: ArrayLike) -> jax.Array:
    """Real numbers to square, in the place of `leaf * scale`."""
    # The cap's square overflows, so it changes no sum. It keeps derivatives finite, and keeps XLA
    # from squaring a scalar's scale first, which would leave the range.
    cap = 2.0 ** (jnp.finfo(leaf.dtype).maxexp * 3 // 4)
    return jnp.clip((jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf) * scale, -cap, cap)


def _rescaled_parts(
    leaves: Sequence[jax.Array], ranks: Sequence[int], sums: jax.Array
) -> jax.Array:
    """2-norms from one more pass, scaled up or down by what the sums of squares showed."""
    is_small = jnp.sum(sums) < 1
    scale = jnp.where(is_small, *_scales(sums.dtype))
    pairs = zip(leaves, ranks, strict=True)
    scaled = [_power_sum(at_least(leaf, sums.dtype), 2, rank, scale) for leaf, rank in pairs]
    return roots(_at_three_scales(sums, joining.short(scaled), is_small), leaves)


def _at_three_scales(plain: jax.Array, scaled: jax.Array, is_up: jax.Array) -> jax.Array:
    return jnp.stack([plain, jnp.where(is_up, scaled, jnp.inf), jnp.where(is_up, 0, scaled)])


def _with_second_pass(leaves: Sequence[jax.Array], p: float, ranks: Sequence[int]) -> Norms:
    sums = joining.short(_power_sum(x, p, rank) for x, rank in zip(leaves, ranks, strict=True))
    total = jnp.sum(sums)

    def rescue() -> Norms:
        parts = _rescaled_parts(leaves, ranks, sums) if p == 2 else _careful_parts(leaves, p, ranks)
        return _from_parts(parts, p)

    ordinary = jnp.isfinite(total) & (total >= _smallest_exact_sum(leaves))
    return kernels.compute_if(~ordinary, rescue, Norms(_root(total, p), _root(sums, p)))


def _three_squares(leaf: jax.Array) -> Arrays:
    """The squares of the elements as they are, scaled up, and scaled down."""
    leaf = trees.widen(leaf)
    scaled = [_scaled(leaf, scale) for scale in _scales(leaf.dtype)]
    return [_power(values, 2) for values in (leaf, *scaled)]


@functools.partial(jax.jit, static_argnums=1)
def _two_sums(leaf: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """The plain sum of squares, and the one scaled sum that could be needed beside it."""
    plain = _power_sum(leaf, 2, rank)
    scale = jnp.where(plain < 1, *_scales(plain.dtype))
    layers = leaf.shape[:rank] + (1,) * (leaf.ndim - rank) if plain.size != 1 else ()
    return plain, _power_sum(leaf, 2, rank, scale.reshape(layers))


def at_least(leaf: jax.Array, dtype: trees.DType) -> jax.Array:
    """Leaves that are measured together take the same scales, so one in float64 widens all."""
    return leaf.astype(jnp.promote_types(leaf.dtype, dtype)) if dtype == jnp.float64 else leaf


def squares(leaves: Sequence[jax.Array], ranks: Sequence[int]) -> jax.Array:
    """A column for each layer, with its sum of squares at three scales. These add up."""

    large = {leaves[at].size for at in trees.largest(leaves)}

    def of_alike(alike: Arrays, rank: int) -> jax.Array:
        size, is_local = alike[0].size, summing.are_on_one_device(alike)
        if is_local and size <= _SMALL:
            alike, rank = [jnp.stack(alike)], rank + 1
        run = kernels.in_one_go if is_local and size in large else lambda function: function()
        return summing.table([run(functools.partial(_two_sums, leaf, rank)) for leaf in alike])

    def in_two_passes() -> jax.Array:
        plain, scaled = summing.by_shape(of_alike, leaves, ranks)
        return _at_three_scales(plain, scaled, plain < 1)

    at_once = functools.partial(summing.sums, _three_squares, leaves, ranks)
    return summing.fastest(leaves, one_sum=in_two_passes, several=at_once)


def roots(sums: jax.Array, leaves: Sequence[jax.Array]) -> jax.Array:
    """2-norms from `squares`, each from whichever of three sums has stayed within the range."""
    plain, up, down = sums
    # For a leaf of constant zeros, XLA may square the scale first, and multiply 0 by infinity.
    is_small, is_large = (plain < _smallest_exact_sum(leaves)) & jnp.isfinite(up), jnp.isinf(plain)
    chosen = jnp.where(is_small, up, jnp.where(is_large, down, plain))
    raised, lowered = _scales(sums.dtype)
    factor = jnp.where(is_small, 1 / raised, jnp.where(is_large, 1 / lowered, 1))
    # The root has no derivative at 0, and one variable's zeros must not spoil the total's.
    return jnp.where(chosen == 0, 0, jnp.sqrt(jnp.where(chosen == 0, 1, chosen)) * factor)


def _in_one_pass(leaves: Sequence[jax.Array], ranks: Sequence[int]) -> Norms:
    sums = summing.sums(_three_squares, leaves, ranks)
    norms = roots(jnp.concatenate([sums.sum(1, keepdims=True), sums], axis=1), leaves)
    return Norms(norms[0], norms[1:])


@functools.partial(jax.jit, static_argnames=("p", "ranks"))
def _local_norms(leaves: Arrays, p: float, ranks: tuple[int, ...]) -> Norms:
    if p in (0, 1, math.inf):
        return _from_parts(_careful_parts(leaves, p, ranks), p)
    dtype = trees.norm_dtype(leaves)
    leaves = [at_least(leaf, dtype) for leaf in leaves]
    twice = functools.partial(_with_second_pass, leaves, p, ranks)
    once = functools.partial(_in_one_pass, leaves, ranks)
    return summing.fastest(leaves, one_sum=twice, several=once) if p == 2 else twice()


def _of_traced_type(leaves: Arrays, p: float, ranks: tuple[int, ...]) -> Norms:
    euclidean: Norms = _local_norms(leaves, 2, ranks)
    return kernels.compute_if(
        jnp.not_equal(p, 2), lambda: _from_parts(_careful_parts(leaves, p, ranks), p), euclidean
    )


def _from_parts(parts: jax.Array, p: float = 2) -> Norms:
    return Norms(combine(parts, p), parts)


def across_shards(parts: jax.Array, p: float, axes: Axes) -> jax.Array:
    """The norms of whole arrays, from those of their shards over these named axes."""
    if not axes:
        return parts
    add = functools.partial(jax.lax.psum, axis_name=axes)
    return _careful_norm(parts, p, add, functools.partial(jax.lax.pmax, axis_name=axes))


def of_subset(known: Norms, leaves: Sequence[jax.Array], positions: Sequence[int]) -> Norms:
    """The 2-norm of `leaves`, which stand at `positions` among those that gave `known`."""
    if list(positions) == list(range(len(known.parts))):
        return known
    if not leaves or not trees.is_traced(known.parts):
        return measure(leaves)
    # Norms from one sum are exact beside the whole, but a subset may consist of tiny ones alone.
    parts = known.parts[np.array(positions)]

    def rescued() -> jax.Array:
        is_tiny = combine(parts) < math.sqrt(_smallest_exact_sum(leaves))
        rescue = functools.partial(_rescaled_parts, leaves, [0] * len(leaves), jnp.square(parts))
        return kernels.compute_if(is_tiny, rescue, parts)

    return _from_parts(summing.fastest(leaves, one_sum=rescued, several=lambda: parts))
