"""Telling a model's trained weights from the rest of it, whatever framework it comes from."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree


def weights_of(params: Tree) -> Tree:
    """Returns `params`, or its real and complex arrays where it holds more than weights.

    That is an Equinox module with a field that is no array, or any tree with a leaf that is no
    number. As in Equinox, a Python number is then a setting. Elsewhere it is a weight, as in JAX.
    """
    leaves = jax.tree.leaves(params)
    has_numbers = not all(hasattr(leaf, "dtype") for leaf in leaves)
    if all(map(trees.is_numeric, leaves)) and not (has_numbers and _has_equinox(params)):
        return params
    return jax.tree.map(lambda x: x if _is_float_array(x) else None, params)


def updated(weights: Tree, updates: Tree) -> Tree:
    """Adds updates to the real and complex weights."""
    new = optax.apply_updates(trees.gradients(weights), trees.where_gradient(weights, updates))
    return trees.with_gradients(weights, new)


def _is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and trees.is_gradient(leaf)


def _has_equinox(tree: Tree) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return any(isinstance(node, module) for node in nodes)


class Model:
    """The `params` and the further arguments of one call.

    `weights` is what gets a gradient. It has the structure of `params`, with `None` for each leaf
    that is not trained, and an `nnx.State` for each NNX module.
    """

    def __init__(self, params: Tree, unsplit: Sequence[Any] = (), wrt: Any = None) -> None:
        self._wrt, self._params, self.unsplit = wrt, params, tuple(unsplit)
        own, further = _modules(params), _modules(self.unsplit, graphs.is_shared)
        self._graph = graphs.Graph(own + further, len(own), wrt) if own + further else None
        if own and self._graph:
            self.weights = _replaced(params, self._graph.weights())
        else:
            self.weights = weights_of(params) if wrt is None else _picked(params, wrt)
        if (own or wrt is not None) and not trees.gradients(self.weights):
            raise ValueError(
                f"wrt={wrt!r} picks no weight, so nothing would be trained: pick among "
                f"{trees.listing(trees.names(params))}."
            )

    def carried(self) -> Tree:
        """The state inside NNX modules, for a loop to carry."""
        return self._graph and self._graph.carried()

    def arrays(self) -> Tree:
        """All arrays that a pass may read beside `weights`."""
        leaves = jax.tree.leaves((self._params, self.unsplit), is_leaf=graphs.is_module)
        return [x for x in leaves if isinstance(x, jax.Array)], self._graph and self._graph.arrays()

    def with_arrays(self, arrays: Tree) -> "Model":
        """A copy whose passes read these in place of `arrays()`."""
        other, remaining = copy.copy(self), iter(arrays[0])
        other._params, other.unsplit = jax.tree.map(
            lambda x: next(remaining) if isinstance(x, jax.Array) else x,
            (self._params, self.unsplit),
            is_leaf=graphs.is_module,
        )
        other._graph = self._graph and self._graph.with_arrays(arrays[1])
        return other

    def with_weights(self, weights: Tree) -> "Model":
        """A copy with other `weights`."""
        other = copy.copy(self)
        other.weights = weights
        return other

    def with_unsplit(self, unsplit: Sequence[Any]) -> "Model":
        """A copy with other further arguments, which hold the same modules."""
        other = copy.copy(self)
        other.unsplit = tuple(unsplit)
        return other

    def call(
        self, function: Callable[..., Any], weights: Tree, carried: Tree, axes: Axes = ()
    ) -> tuple[Any, Tree]:
        """Returns `function(params, *unsplit)` with these weights, and the next `carried`."""
        if self._graph is None:
            return function(trees.merge(weights, self._params), *self.unsplit), None
        opened = self._graph.opened(self._states(weights), carried, axes)
        modules = iter(opened.values())

        def filled(node: Any, weight: Any) -> Any:
            return next(modules) if graphs.is_module(node) else node if weight is None else weight

        params = jax.tree.map(filled, self._params, weights, is_leaf=graphs.is_module)
        result = function(params, *_replaced(self.unsplit, list(modules), graphs.is_shared))
        return result, self._graph.read(opened, self._states(weights), carried)

    def write(self, carried: Tree) -> None:
        """Stores what the passes changed in the user's NNX modules."""
        if self._graph is not None:
            self._graph.write(carried)

    def as_gradient(self, grads: Tree) -> Tree:
        """Without `wrt`, the gradient of an NNX module is a module, as that of `jax.grad` is."""
        if self._graph is None or self._wrt is not None or not _modules(self._params):
            return grads
        modules = iter(self._graph.as_modules(self._states(grads)))
        return jax.tree.map(
            lambda node, grad: next(modules) if graphs.is_module(node) else grad,
            self._params,
            grads,
            is_leaf=graphs.is_module,
        )

    def _states(self, weights: Tree) -> list[Tree]:
        nodes, structure = jax.tree.flatten(self._params, is_leaf=graphs.is_module)
        pairs = zip(nodes, structure.flatten_up_to(weights), strict=True)
        return [state for node, state in pairs if graphs.is_module(node)]


def _modules(tree: Tree, is_one: Callable[[Any], bool] = graphs.is_module) -> list[Any]:
    return list(filter(is_one, jax.tree.leaves(tree, is_leaf=is_one)))


def _replaced(
    tree: Tree, values: Sequence[Any], is_one: Callable[[Any], bool] = graphs.is_module
) -> Tree:
    remaining = iter(values)
    return jax.tree.map(lambda x: next(remaining) if is_one(x) else x, tree, is_leaf=is_one)


def _picked(params: Tree, wrt: Any) -> Tree:
    """Applies a filter in Equinox's form: a prefix tree of booleans, or of functions of a leaf."""

    def pick(choice: Any, subtree: Tree) -> Tree:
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
