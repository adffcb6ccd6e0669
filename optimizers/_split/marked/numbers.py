"""The numbers that a marked function holds. One that differs between two traces counts the rows."""

import collections
import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Hashable, Iterator

import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.constants import Known
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var
from paxclip.optimizers._split.rules import RULES, derivatives, indexing
from paxclip.optimizers._split.rules.remat import RUN_ONCE


def of(
    graph: Graph, outputs: Collection[Var], given: Collection[Var] = ()
) -> collections.Counter[Hashable]:
    """Those that go into the outputs' values and their custom derivatives, with their counts.

    Those that only go into positions are left out, as they follow an array's size by right.
    """
    return collections.Counter(_read(graph, set(outputs), given, order=1))


def _read(graph: Graph, live: set[Var], given: Collection[Var], order: int) -> list[Hashable]:
    """The numbers that the `live` variables read. It adds the variables that they read."""
    numbers: list[Hashable] = []
    for eqn in reversed(graph.eqns):
        read = [at for at, var in enumerate(eqn.results) if var in live and var not in given]
        if not read:
            continue
        takes_positions = eqn.graphs or eqn.name not in RULES or eqn.name in indexing.RULES
        live.update(var for var in eqn.operands if var.is_float or not takes_positions)
        runs_once = eqn.name in (*RUN_ONCE, ROW_WISE)
        for inner, passed in eqn.calls():
            fed_back = [x for x in inner.outputs if x.is_float and not runs_once]
            ends = {*fed_back, *(var for at, var in enumerate(inner.outputs) if at in read)}
            numbers += _read(inner, ends, (), order)
            live.update(outer for var, outer in passed.items() if var in ends)
        if eqn.name in versions.CUSTOM_CALLS:  # Its derivative may be all that reads a count.
            live.update(var for var in eqn.operands if not var.shape)
        for half in derivatives.halves(eqn) if order else ():
            numbers += _read(half, {var for var in half.outputs if var.is_float}, (), order - 1)
        if not eqn.graphs:
            numbers += _of_parameters(eqn)
    # A zero counts no rows, and JAX fills in as many as a derivative happens to need.
    return numbers + [_described(x) for x in live if x.value is not None and not x.is_zero]


def _described(constant: Var) -> Hashable:
    return constant.shape, np.asarray(constant.value).tobytes() if constant.is_concrete else None


def _of_parameters(eqn: Eqn) -> Iterator[Hashable]:
    """A kernel's floats, an exponent, and all that a callback closes over."""
    for program in versions.inner_programs(eqn.traced):
        operands = (var for inner in Graph.of(program).walk() for var in inner.operands)
        yield from (_described(var) for var in operands if var.value is not None and var.is_float)
    for value in eqn.params.values():
        for number in _held(value, set()):
            if callable(value) or number.dtype.kind == "f" or eqn.name == "integer_pow":
                yield eqn.name, number.tobytes()


def _held(value: object, seen: set[int]) -> Iterator[Known]:
    """The numbers in a container or a closure. `seen` gathers those that have been opened."""
    if isinstance(value, int | float | complex | np.generic | np.ndarray):
        yield np.asarray(value)
    elif id(value) not in seen:
        seen.add(id(value))
        for part in _parts(value):
            yield from _held(part, seen)


def _parts(value: object) -> list[object]:
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, getattr(value.__self__, "__dict__", None)]
    if inspect.isfunction(value):
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return [value.__defaults__, value.__kwdefaults__, *(cell.cell_contents for cell in cells)]
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    if not (callable(value) or is_record) or inspect.isclass(value):
        return []
    names = [*getattr(value, "__slots__", ()), "__dict__"]
    return [getattr(value, name, None) for name in names if name != "__weakref__"]
