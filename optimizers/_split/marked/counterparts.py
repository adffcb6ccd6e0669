"""Which variable of a loss plays the part of which, in its trace at the size of a piece.

JAX traces simpler operations for a single row, so the two need not agree from end to end. All
that is needed here are the calls of marked functions, what those are given, and the way of the
weights and the keys to them. Whatever cannot be told is left out.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var
from paxclip.optimizers._split.problem import Traced

Counterparts = dict[Var, Var]
"""For variables of the small trace, those of the big one."""


class Call(NamedTuple):
    """A call of a marked function in both traces."""

    big: Eqn
    small: Eqn
    counterparts: Counterparts
    """Those inside it."""


def calls(big: Traced, small: Traced) -> Iterator[Call]:
    """The marked calls that both traces have."""

    def inputs(traced: Traced) -> dict[Hashable, Var]:
        positions = range(len(traced.graph.inputs) - len(traced.closure))
        keys = [*positions, *(("closure", id(value)) for value in traced.closure)]
        return dict(zip(keys, traced.graph.inputs, strict=True))

    ours = inputs(big)
    start = {var: ours[key] for key, var in inputs(small).items() if key in ours}
    return _calls_in(big.graph, small.graph, start)


def _calls_in(big: Graph, small: Graph, start: Counterparts) -> Iterator[Call]:
    known = _followed(big, small, start)
    ours, theirs = ([x for x in graph.eqns if _holds_mark(x)] for graph in (big, small))
    if [(x.name, len(x.graphs)) for x in ours] != [(x.name, len(x.graphs)) for x in theirs]:
        return
    for eqn, other in zip(ours, theirs, strict=True):
        positions = _positions(eqn, other, known)
        for number, (graph, smaller) in enumerate(zip(eqn.graphs, other.graphs, strict=True)):
            given, taken = eqn.inputs_by_operand(number), other.inputs_by_operand(number)
            inner = {taken[j]: given[i] for j, i in positions.items() if j in taken and i in given}
            if eqn.name == ROW_WISE:
                yield Call(eqn, other, _followed(graph, smaller, inner))
            yield from _calls_in(graph, smaller, inner)


def _holds_mark(eqn: Eqn) -> bool:
    return any(inner.name == ROW_WISE for inner in eqn.walk())


def _positions(big: Eqn, small: Eqn, known: Counterparts) -> dict[int, int]:
    """For operands of `small`, those of `big`. A closure's order is that of its first use."""
    ours, theirs = (eqn.params.get("arguments", [""] * len(eqn.operands)) for eqn in (big, small))
    positions = {}
    for at, (var, name) in enumerate(zip(small.operands, theirs, strict=True)):
        candidates = [
            position
            for position, operand in enumerate(big.operands)
            if ours[position] == name and (name or _is_same(operand, known.get(var, var)))
        ]
        if len(candidates) == 1:
            positions[at] = candidates[0]
        elif at in candidates and len(big.operands) == len(small.operands):
            positions[at] = at
    return positions


def _is_same(var: Var, other: Var) -> bool:
    if var.is_concrete and other.is_concrete and var.value is not other.value:
        return var.aval == other.aval and np.array_equal(var.value, other.value)
    return var is other or (var.value is not None and var.value is other.value)


def _followed(big: Graph, small: Graph, start: Counterparts) -> Counterparts:
    """Adds the results of operations that have the same name, and counterparts for operands."""
    known, ours, theirs = dict(start), _by_operands(big), _by_operands(small)
    for (name, operands), group in theirs.items():
        if any(var and var not in known for var in operands):
            continue
        alike = ours.get((name, tuple(var and known[var] for var in operands)), [])
        for eqn, other in _in_order(alike, group):
            known.update(zip(other.results, eqn.results, strict=True))
    return known


def _by_operands(graph: Graph) -> dict[tuple[str, tuple[Var | None, ...]], list[Eqn]]:
    """A constant may follow the number of rows, so `None` stands for any."""
    groups = collections.defaultdict(list)
    for eqn in graph.eqns:
        groups[eqn.name, tuple(x if x.value is None else None for x in eqn.operands)].append(eqn)
    return groups


def _in_order(ours: Sequence[Eqn], theirs: Sequence[Eqn]) -> Iterator[tuple[Eqn, Eqn]]:
    """Pairs operations as they come. If one trace has more, only those of the same types pair."""

    def kind(eqn: Eqn) -> Hashable:
        return len(eqn.results) if len(ours) == len(theirs) else tuple(x.aval for x in eqn.results)

    for wanted in set(map(kind, theirs)):
        big, small = ([eqn for eqn in side if kind(eqn) == wanted] for side in (ours, theirs))
        if len(big) == len(small):
            yield from zip(big, small, strict=True)
