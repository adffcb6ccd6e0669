"""Checking that what a loss computes from its rows' places holds for each batch of a big one.

Such an array, as `arange(rows) // 4` or an identity matrix, reads no input. So it can be computed
for one batch and for the big one. At each batch's rows, the big array must repeat the small one, or
name the rows that the small one names.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.graph import Eqn, Graph, Var, needed
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.sizes import twins as sizes

FITTED = "paxclip_fitted"
"""The profiler's scope around a layer that has been fitted to the big batch, such as a pipeline."""
_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")


class Twins(NamedTuple):
    """A plan's loss beside its trace for another number of rows."""

    plan: Plan
    other: Graph
    of: Mapping[Var, Var]

    @classmethod
    def traced(cls, plan: Plan, length: int) -> "Twins | None":
        """Compares with one batch. Very few rows have a simpler trace, so twice as many may do."""
        graph, rows = plan.traced.graph, dict.fromkeys(plan.problem.batch, 0)
        for times, over in ((1, length), (2, 1)):
            try:
                other = plan.problem.resized(rows, Fraction(times, over)).trace(1).graph
            except Exception:
                continue
            if not sizes.difference(graph, other):
                return cls.paired(plan, other)
        return None

    @classmethod
    def paired(cls, plan: Plan, other: Graph) -> "Twins":
        """Compares with a trace that has the same operations."""
        pairs = zip(_variables(plan.traced.graph), _variables(other), strict=True)
        return cls(plan, other, dict(pairs))

    def grows(self, var: Var) -> tuple[int, ...]:
        """The dimensions that follow the number of rows."""
        return sizes.growing(var, self.of[var])


def _variables(graph: Graph) -> list[Var]:
    return [*graph.inputs, *(var for eqn in graph.walk() for var in (*eqn.operands, *eqn.results))]


def of_loss(graph: Graph) -> Iterator[Eqn]:
    """The operations that the loss needs, less those of fitted layers."""

    def walk(eqns: list[Eqn]) -> Iterator[Eqn]:
        for eqn in eqns:
            if all(scope.name != FITTED for scope in eqn.scopes.stack):
                yield eqn
                for inner in eqn.graphs:
                    yield from walk(inner.eqns)

    return walk(needed(graph.eqns, graph.outputs[:1]))


def _passed_in(graph: Graph) -> dict[Var, Var]:
    """The outer variable behind each input of a call, and behind each constant of a scan."""
    outer: dict[Var, Var] = {}
    for eqn in filter(lambda each: each.graphs, graph.walk()):
        pairs = list(zip(eqn.graphs[0].inputs, eqn.operands, strict=False))
        count = versions.scan_arity(eqn.traced)[0] if eqn.name == "scan" else 0
        pairs = pairs if eqn.name in _CALLS else pairs[:count]
        outer |= {inner: outer.get(var, var) for inner, var in pairs}
    return outer


def _is_pure(eqn: Eqn) -> bool:
    """Whether its operands alone decide it. Noise differs between rows, and means nothing."""
    is_collective = {"axes", "axis_name"} & set(eqn.params) and not eqn.name.startswith("reduce_")
    is_random = eqn.name.startswith(("random_", "rng_", "threefry"))
    return not (eqn.graphs or eqn.has_effects or is_collective or is_random)


class Places:
    """The arrays that follow from the rows' places alone, and the operations that use them."""

    def __init__(self, graph: Graph, grows: Callable[[Var], tuple[int, ...]]) -> None:
        self._grows, self._outer = grows, _passed_in(graph)
        self._values: dict[Var, Any] = {}
        self.constants: set[Var] = set()
        """All that reads no input."""
        self.numbered: set[Var] = set()
        """Those of them that differ between rows."""
        self._uses: list[tuple[Var, Eqn]] = []
        for eqn in of_loss(graph):
            self._follow(eqn)

    def _follow(self, eqn: Eqn) -> None:
        for var in eqn.operands:
            outer = self._outer.get(var, var)
            is_given = outer.value is not None and not trees.is_traced(outer.value)
            if is_given or outer in self.constants:
                self.constants.add(var)
            if outer in self.numbered or (is_given and self._grows(outer)):
                self.numbered.add(var)
        numbered = [var for var in eqn.operands if var in self.numbered]
        if _is_pure(eqn) and self.constants.issuperset(eqn.operands):
            self.constants.update(eqn.results)
            if numbered or self._tells_rows_apart(eqn):
                self.numbered.update(eqn.results)
        elif eqn.name not in _CALLS:
            self._uses += [(part, eqn) for var in numbered for part in self._parts(var)]

    def _tells_rows_apart(self, eqn: Eqn) -> bool:
        """Whether it may give rows different values, where its operands give all the same."""
        (result, *_), params = eqn.results, eqn.params
        if eqn.name in ("concatenate", "iota") or eqn.name.startswith("cum"):
            return params.get("dimension", params.get("axis")) in self._grows(result)
        if eqn.name in ("pad", "reshape", "tile"):
            old, new = ([x.shape[dim] for dim in self._grows(x)] for x in (eqn.operands[0], result))
            return old != new
        is_write = eqn.name.startswith(("dynamic_update", "scatter"))
        return is_write and bool(self._grows(result))

    def _parts(self, var: Var) -> Iterator[Var]:
        """Looks through broadcasts, and takes the columns of an index apart."""
        var = self._outer.get(var, var)
        eqn = var.source
        is_columns = eqn and eqn.name == "concatenate" and eqn.params["dimension"]
        if eqn and (eqn.name == "broadcast_in_dim" or is_columns):
            for operand in filter(self.numbered.__contains__, eqn.operands):
                yield from self._parts(operand)
        else:
            yield var

    def misfit(self, plan: Plan, twins: Twins) -> Eqn | None:
        """A use that changes its meaning in the groups of `plan`, a plan of the same loss."""
        self._outer |= _passed_in(twins.other)
        runs: dict[int, set[int]] = {}
        for step, _ in plan.body.walk():
            for var, cut in (*step.operands, *step.results):
                if cut:
                    runs.setdefault(var.shape[cut.dim], set()).add(cut.run)
        group, rows = plan.setting.group_size, plan.problem.rows
        for size in {var.shape[dim] for var in twins.of for dim in self._grows(var)}:
            runs.setdefault(size, {group, max(size * group // rows, 1)})
        return next((eqn for x, eqn in self._uses if not self._fits(x, twins.of[x], runs)), None)

    def _fits(self, var: Var, twin: Var, runs: Mapping[int, set[int]]) -> bool:
        ours, theirs = self._value(var), self._value(twin)
        small, big = sorted((ours, theirs), key=np.size)
        dims, top = self._grows(var), ours.max(initial=0)
        if not dims:
            return bool(np.array_equal(small, big))
        length = big.shape[dims[0]] // small.shape[dims[0]]
        is_index = np.issubdtype(small.dtype, np.integer)
        table = min((size for size in runs if is_index and size > top), default=None)
        for own in itertools.product(*(runs[var.shape[dim]] for dim in dims)):
            shapes = [(small.shape[d], run, big.shape[d]) for d, run in zip(dims, own, strict=True)]
            if any(size % run or size * length != whole for size, run, whole in shapes):
                continue
            batches = [_of_batch(big, dims, own, length, at) for at in range(length)]
            meanings = [[small] * length]
            for run in runs[table] if table else ():
                meanings.append([_in_big(small, run, length, at) for at in range(length)])
            if any(all(map(np.array_equal, batches, each)) for each in meanings):
                return True
        return False

    def _value(self, var: Var) -> Any:
        var = self._outer.get(var, var)
        if var.value is not None:
            return np.asarray(var.value)
        if var not in self._values:
            eqn = var.source
            assert eqn
            results = operands = list(map(self._value, eqn.operands))
            if eqn.name != "sharding_constraint":
                with jax.ensure_compile_time_eval():
                    results = versions.bind(eqn.traced, operands, {})
            self._values.update(zip(eqn.results, map(np.asarray, results), strict=True))
        return self._values[var]


def _in_big(places: Any, run: int, length: int, batch: int) -> Any:
    """Where these places of one batch lie in the big one."""
    return (places // run * length + batch) * run + places % run


def _of_batch(big: Any, dims: tuple[int, ...], runs: tuple[int, ...], length: int, at: int) -> Any:
    for dim, run in zip(dims, runs, strict=True):
        big = big.take(_in_big(np.arange(big.shape[dim] // length), run, length, at), dim)
    return big
