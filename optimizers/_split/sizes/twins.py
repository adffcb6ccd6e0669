"""Pairing a loss's trace with its trace for another number of rows, and finding what differs."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split import outlines
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.rules import derivatives

_FOLLOWING_SHAPES = {
    "broadcast_in_dim": ["shape"],
    "conv_general_dilated": ["batch_group_count", "feature_group_count"],
    "custom_partitioning": ["call"],
    "dynamic_slice": ["slice_sizes"],
    "gather": ["slice_sizes"],
    "iota": ["shape"],
    "pad": ["padding_config"],
    "random_bits": ["shape"],
    "random_split": ["shape"],
    "remat2": ["policy"],
    "reshape": ["new_sizes"],
    "scan": ["length"],
    "slice": ["start_indices", "limit_indices"],
    "split": ["sizes"],
    "squares_around": ["jaxpr"],
    "tile": ["reps"],
}
"""The parameters that may differ. They state shapes or offsets, or change no value."""


class Difference(NamedTuple):
    """Where two traces differ in more than their shapes and scalars."""

    eqn: Eqn | None

    def __str__(self) -> str:
        place = self.eqn.line() if self.eqn else "its results"
        return f"changes with the number of rows at {place}"


@dataclasses.dataclass(frozen=True, eq=False)
class Twins:
    """Two graphs with the same operations. Each variable and operation of `graph` has a twin."""

    graph: Graph
    other: Graph
    ratio: Fraction
    """The rows of `other`, as a multiple of those of `graph`."""
    vars: Mapping[Var, Var]
    eqns: Mapping[Eqn, Eqn]

    def grows(self, var: Var) -> tuple[int, ...]:
        """The dimensions that follow the number of rows."""
        twin = self.vars.get(var, var)
        if var.shape == twin.shape:
            return ()
        return tuple(dim for dim, size in enumerate(var.shape) if size != twin.shape[dim])

    def is_proportional(self, var: Var, dim: int) -> bool:
        """Whether a dimension and its twin are in the ratio of the rows."""
        return var.shape[dim] * self.ratio == self.vars[var].shape[dim]

    def changed_scalars(self) -> Iterator[tuple[Var, Eqn | None]]:
        """The scalar constants that differ, each with the operation that reads it."""
        for var, eqn in _constants(self.graph):
            if not var.shape and not _is_equal(var, self.vars[var]):
                yield var, eqn


def at_ratio(
    problem: Problem, dims: Mapping[int, int], ratio: Fraction
) -> Twins | Difference | Failure:
    """Pairs a problem's trace with that for `ratio` times the rows, which lie along `dims`."""
    traced, other = problem.trace(), problem.resized(dims, ratio).attempt()
    if isinstance(other, Failure):
        return other
    twins = pair(traced.graph, other.graph, ratio)
    is_same_closure = list(map(id, traced.closure)) == list(map(id, other.closure))
    ours, theirs = (trees.all_names(each.results.positions) for each in (traced, other))
    is_same = is_same_closure and ours == theirs
    return twins if isinstance(twins, Difference) or is_same else Difference(None)


def pair(graph: Graph, other: Graph, ratio: Fraction = Fraction(1)) -> Twins | Difference:
    """Pairs two graphs whose operations are the same, and are connected in the same way."""
    variables: dict[Var, Var] = {}
    eqns: dict[Eqn, Eqn] = {}

    def paired(ours: list[Var], theirs: list[Var]) -> bool:
        return len(ours) == len(theirs) and all(map(are_alike, ours, theirs))

    def are_alike(var: Var, twin: Var) -> bool:
        known = variables.setdefault(var, twin)
        ours, theirs = ((len(x.shape), getattr(x.aval, "dtype", None)) for x in (var, twin))
        if ours != theirs or (var.value is None) != (twin.value is None):
            return False
        return known is twin if var.value is None else _is_equal(known, twin)

    def difference(ours: Graph, theirs: Graph, within: Eqn | None) -> Difference | None:
        if not paired(ours.inputs, theirs.inputs):
            return Difference(within)
        for eqn, twin in itertools.zip_longest(ours.eqns, theirs.eqns):
            if not eqn or not twin or (eqn.name, len(eqn.graphs)) != (twin.name, len(twin.graphs)):
                return Difference(eqn or twin)
            if not (paired(eqn.operands, twin.operands) and paired(eqn.results, twin.results)):
                return Difference(eqn)
            eqns[eqn] = twin
            for inner in zip(eqn.graphs, twin.graphs, strict=True):
                if inside := difference(*inner, eqn):
                    return inside
        return None if paired(ours.outputs, theirs.outputs) else Difference(within)

    return difference(graph, other, None) or Twins(graph, other, ratio, variables, eqns)


def _is_equal(constant: Var, other: Var) -> bool:
    if constant.value is other.value:
        return True
    if trees.is_traced(constant.value) or trees.is_traced(other.value):
        return False
    is_key = constant.is_of(jax.dtypes.prng_key)
    ours, theirs = (jax.random.key_data(x.value) if is_key else x.value for x in (constant, other))
    return np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def _constants(graph: Graph, within: Eqn | None = None) -> Iterator[tuple[Var, Eqn | None]]:
    for eqn in graph.eqns:
        yield from ((var, eqn) for var in eqn.operands if var.value is not None)
        for inner in eqn.graphs:
            yield from _constants(inner, eqn)
    yield from ((var, within) for var in graph.outputs if var.value is not None)


def change(twins: Twins, trusted: Collection[Eqn]) -> Difference | None:
    """What differs beside shapes and scalars: a parameter, an array or a custom derivative."""
    for var, eqn in _constants(twins.graph):
        is_fixed = var.shape and not twins.grows(var) and eqn not in trusted
        if is_fixed and not _is_equal(var, twins.vars[var]):
            return Difference(eqn)
    # The calls of one jitted function share their equations.
    for eqn in {id(eqn.traced): eqn for eqn in twins.eqns if eqn not in trusted}.values():
        if eqn.results and not does_the_same(eqn, twins):
            return Difference(eqn)
    return None


def does_the_same(eqn: Eqn, twins: Twins) -> bool:
    """Whether an operation has the parameters and the derivative of its twin."""
    twin = twins.eqns[eqn]
    if eqn.traced is twin.traced:
        return True
    if not outlines.is_custom(eqn):
        return _has_same_parameters(eqn, twin)
    if versions.is_softmax(eqn.traced) and versions.is_softmax(twin.traced):
        return True  # Its derivative follows from its function, and costs a trace in each layer.
    ours, theirs = ([each.graphs[0], *derivatives.halves(each)] for each in (eqn, twin))
    halves = [pair(*graphs) for graphs in zip(ours, theirs, strict=False)]
    return len(halves) > 1 and all(isinstance(x, Twins) and _ignores_size(x) for x in halves)


def _has_same_parameters(eqn: Eqn, twin: Eqn) -> bool:
    if eqn.name == "custom_partitioning":
        calls = pair(Graph.of(eqn.params["call"]), Graph.of(twin.params["call"]))
        if not (isinstance(calls, Twins) and _ignores_size(calls)):
            return False
    free = dict.fromkeys(_FOLLOWING_SHAPES.get(eqn.name, ()))
    return outlines.parameters(eqn) | free == outlines.parameters(twin) | free


def _ignores_size(twins: Twins) -> bool:
    """Whether a custom function or its derivative neither counts nor numbers its rows.

    Its scalars cannot follow the rows that are kept, because JAX keeps the rule beyond a trace.
    """
    with_rows = set(filter(twins.grows, twins.graph.inputs))
    for eqn, twin in twins.eqns.items():
        if eqn.name == "iota" and eqn.params["dimension"] in twins.grows(eqn.results[0]):
            return False
        if not outlines.is_custom(eqn) and not _has_same_parameters(eqn, twin):
            return False
        if with_rows.intersection(eqn.operands):
            with_rows.update(eqn.results, *(inner.inputs for inner in eqn.graphs))
        elif any(map(twins.grows, eqn.operands)) and not any(map(twins.grows, eqn.results)):
            return False
    return all(_is_equal(var, twins.vars[var]) for var, _ in _constants(twins.graph))
