"""Keeping plans for later calls.

A function may compute something else each time, through what it closes over. So it is traced on
every call, and a plan is reused only for the same operations and constants.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem, Traced
from paxclip.optimizers._split.rules import derivatives

_KEPT = 8
"""For so many sets of shapes, the last plan is kept."""
_DEEPEST = 3
"""So many custom derivatives may call each other."""


class Plans:
    """The latest plans of one function. They hold on to none of its arguments."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[list[Any], Plan]] = {}

    def get(
        self, problem: Problem, traced: Traced, how: Hashable, make: Callable[[], Plan]
    ) -> Plan:
        """The plan of `make`, less the function and its trace's closure and results.

        `how` is all else it reads.
        """
        fields = {k: v for k, v in vars(problem).items() if k not in ("function", "traces")}
        key = (how, *(v if isinstance(v, int) else tuple(v) for v in fields.values()))
        outline, kept = list(_outline(traced.graph)), self._kept.pop(key, None)
        # A NumPy array that the kept plan holds may have been written to since.
        if kept is None or not kept[0] == outline == list(_outline(kept[1].traced.graph)):
            kept = outline, _bare(make())
        self._kept = dict([*self._kept.items(), (key, kept)][-_KEPT:])
        return kept[1]


def _bare(plan: Plan) -> Plan:
    problem = dataclasses.replace(plan.problem, function=NotImplemented, traces={})
    return dataclasses.replace(
        plan, problem=problem, traced=Traced(plan.traced.graph, [], NotImplemented)
    )


@dataclasses.dataclass(eq=False)
class _Same:
    """Compares by identity."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _outline(graph: Graph, around: tuple[Any, ...] | None = ()) -> Iterator[Any]:
    """Items that are all equal for two graphs only if those compute the same.

    `around` outlines the custom derivatives that the graph is a part of. `None` leaves its own out.
    """
    numbers: dict[Var, int] = {}

    def named(variables: list[Var]) -> list[Any]:
        return [
            (x.aval, numbers.setdefault(x, len(numbers)) if x.value is None else _frozen(x.value))
            for x in variables
        ]

    yield named(graph.inputs)
    for eqn in graph.eqns:
        yield eqn.name, named(eqn.operands), named(eqn.results), versions.settings(eqn.traced)
        for inner in eqn.graphs:
            yield list(_outline(inner, around))
        if eqn.name not in derivatives.RULES or not eqn.graphs:
            yield {key: _parameter(eqn, value) for key, value in eqn.params.items()}
        elif around is not None:
            yield _of_derivative(eqn, around)
    yield named(graph.outputs)


def _of_derivative(eqn: Eqn, around: tuple[Any, ...]) -> Any:
    """A custom derivative is a new object on every trace, unless JAX has cached a call of it."""
    if eqn.call:
        return _Same(eqn.traced)
    if len(around) > _DEEPEST or not (halves := derivatives.halves(eqn)):
        return object()  # It is not known to equal anything.
    own = [list(_outline(each, None)) for each in halves]
    if own in around:  # A derivative may call its own function, without end.
        return own
    return [list(_outline(each, (*around, own))) for each in halves]


def _parameter(eqn: Eqn, value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_parameter(eqn, each) for each in value]
    is_read = bool(eqn.graphs) and hasattr(value, "eqns")
    return None if is_read else _frozen(value)


def _frozen(value: Any) -> Any:
    """NumPy's arrays may change in place, and JAX's cannot. A number's bytes tell 0 from -0."""
    if isinstance(value, jax.Array):
        return _Same(value)
    if trees.is_numeric(value) and (hasattr(value, "__array__") or isinstance(value, float)):
        return np.shape(value), hashlib.sha256(np.asarray(value).tobytes()).digest()
    return value
