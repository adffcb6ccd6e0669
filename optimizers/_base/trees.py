"""Pytree helpers: which leaves are gradients, their names, and selection."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Tree: TypeAlias = Any
Arrays: TypeAlias = list[jax.Array]
Scalar: TypeAlias = jax.Array | float
DType: TypeAlias = "np.dtype[np.generic]"
T = TypeVar("T")


def is_gradient(leaf: object) -> bool:
    """Whether a leaf is real or complex. Integer and `float0` leaves are not."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return not isinstance(leaf, type) and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def is_numeric(leaf: object) -> bool:
    """Whether a leaf is an array or a Python number."""
    is_array = hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array or isinstance(leaf, int | float | complex)


def gradients(tree: Tree) -> Arrays:
    """The real and complex leaves, in order."""
    return [leaf for leaf in jax.tree.leaves(tree) if is_gradient(leaf)]


def largest(leaves: Sequence[jax.Array]) -> list[int]:
    """The positions of the few leaves, such as stacked layers, of which a copy would matter."""
    least = max(sum(leaf.size for leaf in leaves) / 16, 2**19)
    return [at for at, leaf in enumerate(leaves) if leaf.size > least]


def with_gradients(tree: Tree, values: Iterable[object]) -> Tree:
    """`tree` with its real and complex leaves replaced, in order."""
    remaining = iter(values)
    return jax.tree.map(lambda x: next(remaining) if is_gradient(x) else x, tree)


def where_gradient(model: Tree, tree: Tree) -> Arrays:
    """The leaves of `tree` where `model` has real or complex ones.

    Some optimizers give an integer variable a float for its update.
    """
    pairs = zip(jax.tree.leaves(model), jax.tree.leaves(tree), strict=True)
    return [leaf for of_model, leaf in pairs if is_gradient(of_model)]


def path_name(path: Sequence[Hashable]) -> str:
    """Joins a key path with slashes: `encoder/layers/0/kernel`."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]  # Flax NNX boxes each array as `Variable.value`.
    labels = (
        next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
        for key in path
    )
    return "/".join(map(str, labels)) or "value"


def all_names(tree: Tree) -> tuple[str, ...]:
    """The names of the leaves."""
    return tuple(path_name(path) for path, _ in jax.tree_util.tree_leaves_with_path(tree))


def names(tree: Tree) -> tuple[str, ...]:
    """The names of `gradients(tree)`."""
    pairs = zip(all_names(tree), jax.tree.leaves(tree), strict=True)
    return tuple(name for name, leaf in pairs if is_gradient(leaf))


def by_name(tree: Tree) -> dict[str, Tree]:
    """The leaves by name."""
    return dict(zip(all_names(tree), jax.tree.leaves(tree), strict=True))


def listing(items: Sequence[str], limit: int = 12) -> str:
    """Names for an error message, cut short where there are many."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def dtype_of(leaf: ArrayLike) -> DType:
    """A leaf's dtype as it stands, or the one that JAX would give a Python number."""
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def wide_dtype(leaf: ArrayLike) -> DType:
    """The dtype for sums of `leaf`: its own, but at least float32."""
    dtype = jnp.result_type(leaf)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def widen(leaf: ArrayLike) -> jax.Array:
    """`leaf` in `wide_dtype`."""
    return jnp.asarray(leaf).astype(wide_dtype(leaf))


def norm_dtype(leaves: Sequence[ArrayLike]) -> DType:
    """The real dtype of a norm over `leaves`: float64 if one has it, else float32."""
    has_doubles = any(jnp.finfo(wide_dtype(leaf)).bits == 64 for leaf in leaves)
    return jnp.dtype(jnp.float64 if has_doubles else jnp.float32)


def merge(part: Tree, whole: Tree) -> Tree:
    """`part`, with the leaves of `whole` where it has empty nodes in their place."""
    return jax.tree.map(lambda leaf, node: node if jax.tree.leaves(node) else leaf, whole, part)


def restrict(whole: Tree, part: Tree) -> Tree:
    """`whole`, with the empty nodes that `part` has in place of leaves."""
    return jax.tree.map(lambda leaf, node: leaf if jax.tree.leaves(node) else node, whole, part)


def like_structure(new: Tree, old: Tree) -> Tree:
    """The leaves of `new` in the structure of `old`."""
    return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))


def like(new: Tree, old: T) -> T:
    """The leaves of `new` in the structure and dtypes of `old`.

    Praxis swaps `None` for masked nodes, which neither a loop nor a checkpoint allows.
    """
    result: T = jax.tree.map(_cast, like_structure(new, old), old)
    return result


def _cast(value: jax.Array, model: jax.Array) -> jax.Array:
    dtype = dtype_of(model)
    return value if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(value).astype(dtype)


def select(flag: ArrayLike, new: Tree, old: T) -> T:
    """`new` where the scalar `flag` holds, else `old` bit for bit."""
    result: T = jax.tree.map(lambda a, b: jnp.where(flag, a, b), like(new, old), old)
    return result


def is_key(value: object) -> bool:
    """Whether it is an array of typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_traced(value: object) -> bool:
    """Whether `value` is only known when the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def unchanged(tree: T) -> T:
    """Returns `tree`. This is the default where a function may constrain arrays' shardings."""
    return tree
