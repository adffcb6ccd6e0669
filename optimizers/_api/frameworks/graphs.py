"""Taking Flax NNX modules apart for a loop, and writing back what their passes changed.

Flax is never imported here. A program that has an NNX module has imported it already.
"""

import copy
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.rules.randomness import folded
from paxclip.optimizers._window.loop import Counters

_KEY, _COUNT, _STATE, _CONSTANT = "key", "count", "state", "constant"
SETTLED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The modules whose statistics a judged window has written, so that they hold no skipped rows."""


def nnx() -> Any:
    """The module `flax.nnx`, or `None` unless the program has imported it."""
    return sys.modules.get("flax.nnx")


def is_module(node: Any) -> bool:
    """Whether `node` is an NNX module, or another object of NNX's, such as a random stream."""
    # Before Flax 0.11, `Pytree` was called `Object`.
    base: Any = getattr(nnx(), "Pytree", None) or getattr(nnx(), "Object", ())
    return isinstance(node, base)


def is_shared(node: Any) -> bool:
    """Whether it is a module or one of NNX's variables, which a function may change in place."""
    return is_module(node) or isinstance(node, getattr(nnx(), "Variable", ()))


class Graph:
    """Some modules, which may share variables. `wrt` applies to the first `num_trained`."""

    def __init__(self, modules: Sequence[Any], num_trained: int, wrt: Any) -> None:
        self._modules, self._num_trained = dict(enumerate(modules)), num_trained
        picks = nnx().filterlib.to_predicate(_is_weight if wrt is None else wrt)

        def is_trained(path: tuple[Any, ...], variable: Any) -> bool:
            return bool(path[0] < num_trained and picks(path[1:], variable))

        self._graphdef, self._trained, self._rest = nnx().split(self._modules, is_trained, ...)
        roles = nnx().map_state(lambda _, v: jax.tree.map(lambda _: _role(v), v), self._rest)
        self._values, self._roles = trees.by_name(self._rest), trees.by_name(roles)
        self._changed: set[str] = set()
        flat = nnx().to_flat_state(self._trained)
        if any(_is_fp8(variable) for _, variable in flat):
            raise ValueError(
                f"wrt={wrt!r} picks FP8 scales, which an NNX optimizer would take for weights: "
                "leave them out, or train the Linen layer with Flax's TrainState."
            )
        self._no_params = [path for path, v in flat if not isinstance(v, nnx().Param)]

    def arrays(self) -> dict[str, Any]:
        """The arrays that are not trained."""
        return {name: x for name, x in self._values.items() if isinstance(x, jax.Array)}

    def with_arrays(self, arrays: dict[str, Any]) -> "Graph":
        """A copy whose passes read these in place of `arrays()`."""
        other = copy.copy(self)
        other._values = self._values | arrays
        return other

    def weights(self) -> list[Tree]:
        """The `nnx.State` of each trained module's trained variables."""
        empty = nnx().State({})
        return [self._trained.get(index, empty) for index in range(self._num_trained)]

    def carried(self) -> tuple[Tree, Counters]:
        """What a pass may change. Random streams advance even where a sub-batch is dropped."""
        return self._with_role(_STATE, self._values), Counters(
            self._with_role(_COUNT, self._values)
        )

    def opened(self, weights: Sequence[Tree], carried: Any, axes: Axes) -> dict[int, Any]:
        """New modules for one pass. Each replica over `axes` has random streams of its own."""
        values = self._values | carried[0] | carried[1].values
        if axes:
            keys = self._with_role(_KEY, values)
            values |= jax.tree.map(lambda key: folded(key, jax.lax.axis_index(axes)), keys)
        return self._merged(weights, list(values.values()))

    def read(self, opened: dict[int, Any], weights: Sequence[Tree], carried: Any) -> Any:
        """What the modules of `opened` hold after their pass, in the structure of `carried`."""
        before = dict(nnx().to_flat_state(trees.like_structure(list(weights), self._trained)))
        after = dict(nnx().to_flat_state(nnx().state(opened)))
        for path in self._no_params:
            old, new = (list(map(id, jax.tree.leaves(each[path]))) for each in (before, after))
            if old != new:
                raise ValueError(
                    f"The loss writes to {'/'.join(map(str, path[1:]))}, which is trained, so the "
                    "write would be lost: pass a wrt that leaves it out, such as nnx.Param."
                )
        found, given = trees.by_name(nnx().state(opened)), carried[0] | carried[1].values
        values = {name: found.get(name, old) for name, old in given.items()}
        self._changed |= {name for name, old in given.items() if values[name] is not old}
        return self._with_role(_STATE, values), Counters(self._with_role(_COUNT, values))

    def write(self, carried: Any) -> None:
        """Updates the user's modules in place."""
        SETTLED.update(filter(is_module, self._modules.values()))
        values = self._values | carried[0] | carried[1].values
        flags = trees.like_structure([name in self._changed for name in values], self._rest)
        new = trees.like_structure(list(values.values()), self._rest)
        pairs = zip(*map(nnx().to_flat_state, (new, flags)), strict=True)
        if changed := [entry for entry, (_, flag) in pairs if any(jax.tree.leaves(flag))]:
            nnx().update(self._modules, nnx().from_flat_state(changed))

    def as_modules(self, grads: Sequence[Tree]) -> list[Any]:
        """Gives gradients the modules' own structure, with zeros for what is not trained."""
        zeros = [jnp.zeros_like(x) if trees.is_numeric(x) else x for x in self._values.values()]
        return list(self._merged(grads, zeros).values())[: self._num_trained]

    def _merged(self, weights: Sequence[Tree], rest: list[Any]) -> dict[int, Any]:
        # Unflattening makes new variables, so nothing that a pass does reaches the user's.
        trained = trees.like_structure(list(weights), self._trained)
        modules: dict[int, Any] = nnx().merge(
            self._graphdef, trained, trees.like_structure(rest, self._rest)
        )
        return modules

    def _with_role(self, role: str, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self._roles[name] == role}


class InPlace:
    """Some modules, all of whose variables a function may change, as it may under `nnx.jit`."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = dict(enumerate(modules))
        parts: Any = nnx().split(self._modules) if modules else (None, None)
        self._graphdef, self._state = parts
        found = [(n, x) for n, x in trees.by_name(self._state).items() if _is_array(x)]
        self.arrays = [array for _, array in found]
        self.names = [name.split("/") for name, _ in found]
        self._before: dict[Any, list[Any]] = {}

    def opened(self, arrays: Sequence[Any]) -> list[Any]:
        """New modules that hold these in place of `arrays`."""
        if not self._modules:
            return []
        remaining = iter(arrays)
        state = jax.tree.map(lambda x: next(remaining) if _is_array(x) else x, self._state)
        self._before = {path: jax.tree.leaves(x) for path, x in nnx().to_flat_state(state)}
        return list(nnx().merge(self._graphdef, state).values())

    def changes(self, opened: Sequence[Any]) -> Tree:
        """The variables of the `opened` modules that are new, or that hold something new."""
        if not self._modules:
            return None
        after = nnx().to_flat_state(nnx().state(dict(enumerate(opened))))
        return nnx().from_flat_state(
            (path, each)
            for path, each in after
            if list(map(id, jax.tree.leaves(each))) != list(map(id, self._before.get(path, ())))
        )

    def write(self, changes: Tree) -> None:
        """Updates the user's modules."""
        if changes:
            nnx().update(self._modules, changes)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _is_fp8(variable: Any) -> bool:
    """NNX makes a type of variable for each collection of a Linen layer that it wraps."""
    return isinstance(variable, nnx().variable_type_from_name(FLAX_COLLECTION, allow_register=True))


def _is_weight(_: Any, variable: Any) -> bool:
    """`jax.grad` takes any float for a weight. This leaves out those that NNX calls state."""
    state = nnx().BatchStat | nnx().Cache | nnx().Intermediate | nnx().metrics.MetricState
    if isinstance(variable, state) or _is_fp8(variable):
        return False
    leaves = jax.tree.leaves(variable)
    is_float = all(hasattr(leaf, "dtype") and trees.is_gradient(leaf) for leaf in leaves)
    return is_float or isinstance(variable, nnx().Param)


def _role(variable: Any) -> str:
    if isinstance(variable, nnx().RngState):
        return _COUNT if isinstance(variable, nnx().RngCount) else _KEY
    is_numeric = all(map(trees.is_numeric, jax.tree.leaves(variable)))
    is_constant = isinstance(variable, nnx().Param | nnx().Intermediate) or not is_numeric
    return _CONSTANT if is_constant else _STATE
