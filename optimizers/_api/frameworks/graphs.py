"""Taking Flax NNX modules apart into arrays, and writing back what a function did to them.

Flax is never imported here. A program that has an NNX module has imported it already.
"""

import sys
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._base.trees import Tree

_JUDGED: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
"""The arrays of statistics that `grad_fn` has left in a module, by identity.

Nothing else goes from there to `apply_gradients`. A later pass puts other arrays in their place.
"""


def nnx() -> Any:
    """The module `flax.nnx`, or `None` unless the program has imported it."""
    return sys.modules.get("flax.nnx")


def is_module(node: object) -> bool:
    """Whether `node` is an NNX module, or another object of NNX's, such as a random stream."""
    # Before Flax 0.11, `Pytree` was called `Object`.
    base = getattr(nnx(), "Pytree", None) or getattr(nnx(), "Object", None)
    return base is not None and isinstance(node, base)


def is_shared(node: object) -> bool:
    """Whether it is a module or one of NNX's variables, which a function may change in place."""
    return is_module(node) or is_a(node, "Variable")


def is_a(node: object, *kinds: str) -> bool:
    """Whether it belongs to one of NNX's classes of these names."""
    return nnx() is not None and isinstance(node, tuple(getattr(nnx(), name) for name in kinds))


def is_fp8(node: object) -> bool:
    """NNX makes a type of variable for each collection of a Linen layer that it wraps."""
    return isinstance(node, nnx().variable_type_from_name(FLAX_COLLECTION, allow_register=True))


def is_judged(statistic: Tree) -> bool:
    """Whether a variable is as `grad_fn` left it, so that no skipped row has had a part in it."""
    return all(id(leaf) in _JUDGED for leaf in jax.tree.leaves(statistic))


class Variable(NamedTuple):
    """One variable of some modules."""

    path: tuple[Hashable, ...]
    """It starts with the number of the first module that holds the variable."""
    node: Tree
    positions: Tree
    """A copy that holds the positions of its leaves among those of all variables."""


class Modules:
    """Some modules and bare variables, which may share variables, as a list of leaves."""

    def __init__(self, modules: Sequence[object]) -> None:
        self._modules = dict(enumerate(modules))
        parts: Tree = nnx().split(self._modules) if modules else (None, None)
        self._graphdef, state = parts
        self.leaves, self._structure = jax.tree.flatten(state)
        self.names = trees.all_names(state)
        positions = self._by_path(range(len(self.leaves)))
        self.variables = [
            Variable(path, node, positions[path])
            for path, node in self._by_path(self.leaves).items()
        ]

    def opened(self, leaves: Sequence[object]) -> list[object]:
        """New modules that hold these leaves. Nothing that is done to them reaches the user's."""
        if not self._modules:
            return []
        return list(nnx().merge(self._graphdef, self._structure.unflatten(leaves)).values())

    def changes(self, opened: Sequence[object], leaves: Sequence[object]) -> Tree:
        """The `nnx.State` of what is new in modules that were `opened` with these leaves."""
        if not self._modules:
            return None
        before = {path: jax.tree.leaves(node) for path, node in self._by_path(leaves).items()}
        return nnx().from_flat_state(
            (path, node)
            for path, node in nnx().to_flat_state(nnx().state(dict(enumerate(opened))))
            if list(map(id, jax.tree.leaves(node))) != list(map(id, before.get(path, ())))
        )

    def by_position(self, changes: Tree) -> dict[int, jax.Array]:
        """The leaves of `changes`, less those of new variables."""
        written = trees.by_name(changes)
        return {at: written[name] for at, name in enumerate(self.names) if name in written}

    def write(self, changes: Tree) -> None:
        """Updates the user's modules."""
        if changes:
            nnx().update(self._modules, changes)

    def write_judged(self, written: Mapping[int, jax.Array]) -> None:
        """Updates the leaves at these positions to what a judged window has left."""
        if not self._modules:
            return
        leaves = [written.get(*pair) for pair in enumerate(self.leaves)]
        self.write(self.changes(self.opened(leaves), self.leaves))
        statistics = jax.tree.leaves(nnx().state(self._modules, nnx().BatchStat))
        _JUDGED.update({id(leaf): leaf for leaf in statistics if isinstance(leaf, jax.Array)})

    def _by_path(self, leaves: Sequence[object]) -> dict[tuple[Hashable, ...], Tree]:
        return dict(nnx().to_flat_state(self._structure.unflatten(leaves))) if self._modules else {}
