"""Refusing the kinds of gradient whose norm is not that of the arrays in them."""

import numbers
import sys

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import placement, trees, versions
from paxclip.optimizers._base.trees import Tree


def check_gradient(grads: Tree) -> None:
    """Requires dense arrays of numbers, which hold their whole value."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(grads, is_leaf=_is_packed):
        if fault := _fault(leaf):
            raise TypeError(f"The gradient of {trees.path_name(path)} {fault}.")


def _is_packed(node: object) -> bool:
    """Whether a node of a pytree stands for one array, as a sparse or a quantized one does."""
    sparse = sys.modules.get("jax.experimental.sparse")
    is_sparse = sparse is not None and isinstance(node, sparse.JAXSparse)
    return is_sparse or hasattr(type(node), "dequantize") or hasattr(type(node), "materialise")


def _fault(leaf: object) -> str | None:
    if isinstance(leaf, numbers.Number | np.generic):
        return None
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        if hasattr(leaf, "__jax_array__") or versions.is_constant(leaf):
            return None
        return (
            f"is a {type(leaf).__name__}, whose norm cannot be measured: give a dense array, or "
            "None for what is not trained"
        )
    is_extended = jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    if is_extended and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return f"has the dtype {leaf.dtype}, whose norm cannot be measured: convert it to float32"
    if axes := placement.typed_axes(leaf, "unreduced"):
        return (
            f"is unreduced over {axes}, so each device holds only a term of it: reshard it first, "
            "or give the weights to accumulate_value_and_grad"
        )
    return None
