"""Describing a traced program in values that can be compared."""

import hashlib
from typing import cast

import jax
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import derivatives, kernels

_DEEPEST = 3
"""So many custom derivatives may call each other."""
FIRST_ORDER = (object(),)
"""As `around`, this leaves out the custom derivatives that others call."""


def of(graph: Graph, around: tuple[object, ...] | None = ()) -> list[object]:
    """Items that are all equal for two graphs only if those compute the same.

    `around` outlines the custom derivatives that the graph is a part of. `None` leaves its own out.
    """
    numbers: dict[Var, int] = {}

    def named(variables: list[Var]) -> list[object]:
        return [
            (x.aval, numbers.setdefault(x, len(numbers)) if x.value is None else _frozen(x.value))
            for x in variables
        ]

    items: list[object] = [named(graph.inputs)]
    for eqn in graph.eqns:
        items += eqn.name, named(eqn.operands), named(eqn.results), versions.settings(eqn.traced)
        items.append([of(inner, around) for inner in eqn.graphs])
        if not is_custom(eqn):
            items.append(parameters(eqn))
        elif around is not None:
            items.append(_of_derivative(eqn, around))
    return [*items, named(graph.outputs)]


def is_custom(eqn: Eqn) -> bool:
    """Whether it calls a function that has a custom derivative."""
    return eqn.name in derivatives.RULES and bool(eqn.graphs)


def _of_derivative(eqn: Eqn, around: tuple[object, ...]) -> object:
    """A custom derivative is a new object on every trace, unless JAX has cached a call of it."""
    if versions.is_softmax(eqn.traced):  # The function's own outline says which one it is.
        return None
    if eqn.call:
        return id(eqn.traced), eqn.traced  # Holding it keeps its identity from being reused.
    if len(around) > _DEEPEST or not (halves := derivatives.halves(eqn)):
        return object()  # It is not known to equal anything.
    shallow = [of(half, None) for half in halves]
    if around is FIRST_ORDER or shallow in around:  # One may call its own function without end.
        return shallow
    return [of(half, (*around, shallow)) for half in halves]


def parameters(eqn: Eqn) -> dict[str, object]:
    """An operation's parameters, less the programs that are among its `graphs`."""

    def described(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(described, value))
        if isinstance(value, dict):
            return {key: described(item) for key, item in value.items()}
        if hasattr(value, "eqns"):
            return None if eqn.graphs else of(Graph.of(cast(versions.Jaxpr, value)))
        return _frozen(value)

    params = kernels.parameters(eqn) if eqn.name == kernels.PALLAS else eqn.params
    # A reduction's function is new on every trace, and its jaxpr says the same.
    return {key: described(value) for key, value in params.items() if key != "computation"}


def _frozen(value: object) -> object:
    """NumPy's arrays may change in place, and JAX's cannot. A number's bytes tell 0 from -0."""
    if isinstance(value, jax.Array):
        return id(value), value
    if trees.is_numeric(value) and (hasattr(value, "__array__") or isinstance(value, float)):
        return np.shape(value), hashlib.sha256(np.asarray(value).tobytes()).digest()
    return value
