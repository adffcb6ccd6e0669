"""Telling a model's trained weights from the rest of it, whatever framework it comes from."""

import sys
from collections.abc import Sequence

import jax
import optax

from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._api.frameworks.graphs import Modules
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree


def weights_of(params: Tree) -> Tree:
    """Returns `params`, or its real and complex arrays where it holds more than weights.

    That is an Equinox module with a field that is no array, or any tree with a leaf that is no
    number. As in Equinox, a Python number is then a setting. Elsewhere it is a weight, as in JAX.
    """
    leaves = jax.tree.leaves(params)
    has_numbers = not all(hasattr(leaf, "dtype") for leaf in leaves)
    has_settings = has_numbers and any(map(is_equinox, jax.tree.leaves(params, is_equinox)))
    if all(map(trees.is_numeric, leaves)) and not has_settings:
        return params
    return jax.tree.map(lambda x: x if _is_float_array(x) else None, params)


def updated(weights: Tree, updates: Tree) -> Tree:
    """Adds updates to the real and complex weights."""
    new = optax.apply_updates(trees.gradients(weights), trees.where_gradient(weights, updates))
    return trees.with_gradients(weights, new)


def _is_float_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and trees.is_gradient(leaf)


def is_equinox(node: object) -> bool:
    """Whether it is one of Equinox's modules, or their state."""
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module | equinox.nn.State)


def trained(params: Tree, wrt: Tree, modules: Modules) -> list[Tree]:
    """Where the trained weights are among the leaves of a call whose first argument is `params`.

    There is an entry for each leaf or NNX module of `params`: a position, an `nnx.State` of
    positions, or `None`. The call's leaves begin with those of its `modules`.
    """
    nodes, structure = jax.tree.flatten(params, graphs.is_module)
    count = sum(map(graphs.is_module, nodes))
    if count:
        weights = [node if trees.is_numeric(node) else None for node in nodes]
    else:
        weights = structure.flatten_up_to(
            weights_of(params) if wrt is None else _picked(params, wrt)
        )
    states = (_trained_state(modules, number, wrt) for number in range(count))
    return [
        next(states) if graphs.is_module(node) else None if weight is None else at
        for at, (node, weight) in enumerate(zip(nodes, weights, strict=True), len(modules.leaves))
    ]


def _trained_state(modules: Modules, number: int, wrt: Tree) -> Tree:
    picks = graphs.nnx().filterlib.to_predicate(_is_weight if wrt is None else wrt)
    picked = [v for v in modules.variables if v.path[0] == number and picks(v.path[1:], v.node)]
    if any(graphs.is_fp8(variable.node) for variable in picked):
        raise ValueError(
            f"wrt={wrt!r} picks FP8 scales, which an NNX optimizer would take for weights: "
            "leave them out, or train the Linen layer with Flax's TrainState."
        )
    return graphs.nnx().from_flat_state([(v.path[1:], v.positions) for v in picked])


def _is_weight(_: Sequence[object], node: Tree) -> bool:
    """`jax.grad` takes any float for a weight. This leaves out those that NNX calls state."""
    is_metric = isinstance(node, graphs.nnx().metrics.MetricState)
    if is_metric or graphs.is_fp8(node) or graphs.is_a(node, "BatchStat", "Cache", "Intermediate"):
        return False
    return all(map(_is_float_array, jax.tree.leaves(node))) or graphs.is_a(node, "Param")


def is_statistic(node: Tree) -> bool:
    """Whether a write to a variable outlasts a window, unless it is trained or a random stream."""
    is_numeric = all(map(trees.is_numeric, jax.tree.leaves(node)))
    return is_numeric and not graphs.is_a(node, "Param", "Intermediate", "RngState")


def _picked(params: Tree, wrt: Tree) -> Tree:
    """Applies a filter in Equinox's form: a prefix tree of booleans, or of functions of a leaf."""

    def pick(choice: object, subtree: Tree) -> Tree:
        if isinstance(choice, type) or not (callable(choice) or isinstance(choice, bool)):
            raise ValueError(f"it holds {choice!r}")
        test = choice if callable(choice) else lambda _: choice
        return jax.tree.map(lambda x: x if _is_float_array(x) and test(x) else None, subtree)

    try:
        return jax.tree.map(pick, wrt, params)
    except ValueError as error:
        raise ValueError(
            f"wrt does not fit params ({str(error)[:200]}): give a function of a leaf, or a tree "
            "of booleans that is a prefix of params. Only an NNX module takes NNX's filters."
        ) from None
