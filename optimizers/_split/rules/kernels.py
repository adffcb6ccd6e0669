"""Pallas kernels. One is split along an axis of its grid whose steps cannot see each other.

They have a table of their own, as the other readers of `RULES` must take a kernel for opaque.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

import numpy as np

from paxclip.optimizers._base import grids, versions
from paxclip.optimizers._split import constants, rules
from paxclip.optimizers._split.context import RuleContext, table
from paxclip.optimizers._split.cuts import Cut, Cuts
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import partitioned
from paxclip.optimizers._split.steps import Recipe
from paxclip.optimizers._split.values import Degree, ValueInfo, degree_of, met

PALLAS = "pallas_call"
_WRITES = ("addupdate", "masked_swap", "swap")
_ACCESSES = (*_WRITES, "get", "masked_load")
_NESTING = ("cond", "scan", "while", *constants.CALLS)
_PLACES = ("num_programs", "program_id")
_MOVES = (*_ACCESSES, "repeat", "roll")
_OF_PALLAS = (*_PLACES, *_MOVES, "bitcast", "max_contiguous", "multiple_of", "reciprocal")


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A kernel that only computes, and reads and writes its references."""

    eqn: Eqn
    grid: grids.Grid
    body: Graph
    index_maps: list[Graph | None]

    @classmethod
    def of(cls, eqn: Eqn) -> "_Kernel | None":
        """`None` if it may also copy memory, signal, print or draw."""
        if eqn.uses_reference or not (grid := grids.Grid.of(eqn.traced)):
            return None
        index_maps = [Graph.of(x) if x else None for x in grid.index_maps]
        kernel = cls(eqn, grid, Graph.of(eqn.params["jaxpr"]), index_maps)
        others = [x for x in kernel.eqns if not _is_plain(x)]
        is_known = all(x.name in (_NESTING if x.graphs else _OF_PALLAS) for x in others)
        return kernel if is_known else None

    @functools.cached_property
    def eqns(self) -> list[Eqn]:
        return [eqn for graph in (self.body, *self.index_maps) if graph for eqn in graph.walk()]

    @property
    def _bounds(self) -> int:
        """How many operands are sizes of the grid. The body does not get those."""
        return sum(not isinstance(size, int) for size in self.grid.sizes)

    @functools.cached_property
    def references(self) -> dict[Var, int]:
        """The position among `Eqn.arrays` behind each reference. Scratch lies past their end."""
        prefetched = [x.inputs[len(self.grid.sizes) :] for x in self.index_maps if x]
        given = (pair for inputs in (self.body.inputs, *prefetched) for pair in enumerate(inputs))
        positions = {var: self._bounds + at for at, var in given}
        for eqn in self.eqns:
            for _, passed in eqn.calls():
                positions |= {var: positions[x] for var, x in passed.items() if x in positions}
        return positions

    @property
    def aliases(self) -> list[tuple[int, int]]:
        """The positions of an operand and a result that share their memory."""
        pairs = self.eqn.params["input_output_aliases"]
        return [(self._bounds + old, len(self.eqn.operands) + new) for old, new in pairs]

    def _resets_scratch(self, axis: int) -> bool:
        """Whether each place along an axis starts by setting all of the scratch that it uses.

        That an axis is declared parallel proves nothing, as one core runs its steps in order.
        """
        start = {x: Var(x.aval) for eqn in self.eqns for x in eqn.results if not _is_plain(eqn)}
        for eqn in self.eqns:
            if eqn.name == "program_id" and self.grid.numbered[eqn.params["axis"]] > axis:
                start[eqn.results[0]].value = np.int32(0)
        read = {var for eqn in self.eqns for var in eqn.operands}
        read.update(var for eqn in self.eqns for graph in eqn.graphs for var in graph.outputs)
        certain = set(_certain(self.body, start))
        parts: list[object] = []
        for eqn in self.body.walk():
            at = self.references[eqn.operands[0]] if eqn.name in _ACCESSES else 0
            if at < len(self.eqn.arrays) or at in parts or (at, _part(eqn)) in parts:
                continue
            if eqn.name != "swap" or eqn not in certain or eqn.results[0] in read:
                return False
            is_all = eqn.results[0].size == eqn.operands[0].size
            parts.append(at if is_all else (at, _part(eqn)))
        return True

    def blocks(self, axis: int) -> list[Cut | None] | None:
        """How the steps along an axis divide each array, if they share nothing that is written."""
        steps = self.grid.sizes[axis]
        places = [self.grid.numbered[x.params["axis"]] for x in self.eqns if x.name in _PLACES]
        if not isinstance(steps, int) or axis in places:
            return None
        cuts: list[Cut | None] = [None] * len(self.eqn.arrays)
        for at, (block, graph) in enumerate(zip(self.grid.blocks, self.index_maps, strict=True)):
            if not graph:
                continue
            dims = [dim for dim, var in enumerate(graph.outputs) if var is graph.inputs[axis]]
            if len(dims) > 1 or any(graph.inputs[axis] in eqn.operands for eqn in graph.eqns):
                return None
            for dim in dims:
                size = block.get(dim)
                if not size or size * steps != self.eqn.arrays[at].shape[dim]:
                    return None
                cuts[at] = Cut(dim, size)
        written = [self.references[x.operands[0]] for x in self.body.walk() if x.name in _WRITES]
        written += range(len(self.eqn.operands), len(cuts))
        is_shared = any(at in written and not cut for at, cut in enumerate(cuts))
        if is_shared or any(cuts[x] != cuts[y] for x, y in self.aliases):
            return None
        has_scratch = self._bounds + len(self.body.inputs) > len(self.eqn.arrays)
        return cuts if not has_scratch or self._resets_scratch(axis) else None


def _is_plain(eqn: Eqn) -> bool:
    return eqn.name in rules.RULES and constants.is_pure(eqn)


def _certain(graph: Graph, given: Mapping[Var, Var]) -> Iterator[Eqn]:
    """The operations that run whatever the data are, where some variables have `given` values."""
    for eqn in graph.eqns:
        yield eqn
        if eqn.name == "cond" and (branch := constants.value(eqn.operands[0], given)) is not None:
            yield from _certain(eqn.graphs[branch.item()], given)


def _part(access: Eqn) -> object:
    """Equal for two accesses only if they always have the same index."""
    indices = access.operands[1 if access.name == "get" else 2 :]
    if "tree" not in access.params or not all(var.is_concrete for var in indices):
        return access
    return access.params["tree"], [np.asarray(var.value).tolist() for var in indices]


def _pallas_call(ctx: RuleContext) -> Recipe | None:
    """A step may mix the rows of its block, so a piece must consist of whole blocks."""
    if not (kernel := _Kernel.of(ctx.eqn)):
        return None
    first = len(ctx.cuts)
    for axis in range(len(kernel.grid.sizes)):
        blocks = kernel.blocks(axis) or []
        runs = (x.run // y.run for x, y in zip(ctx.cuts, blocks, strict=False) if x and y)
        if not (steps := max(runs, default=0)):
            continue
        cuts = [block and Cut(block.dim, block.run * steps) for block in blocks]
        agrees = all(x in (None, cut) for x, cut in zip(ctx.cuts, cuts, strict=False))
        if agrees and (match := ctx.checked(cuts[:first], cuts[first:])):
            return match.sized(functools.partial(_shrunk, kernel, axis, cuts))
    return None


def _shrunk(kernel: _Kernel, axis: int, cuts: Cuts, parts: Fraction) -> dict[str, object]:
    pairs = zip(kernel.eqn.arrays, cuts, strict=True)
    shapes = [cut.piece(var.shape, parts) if cut else var.shape for var, cut in pairs]
    return grids.shrunk(kernel.eqn.traced, axis, parts, shapes)


def parameters(eqn: Eqn) -> dict[str, object]:
    """A kernel's parameters, less the sizes that follow from the shapes of its arrays."""
    if not (kernel := _Kernel.of(eqn)):
        return eqn.params
    sizes = ["tiled" if kernel.blocks(at) else n for at, n in enumerate(kernel.grid.sizes)]
    return grids.parameters(eqn.traced, sizes)


def degrees(ctx: RuleContext) -> list[Degree]:
    """Those of a kernel's results. A reference has the degree of all that is ever written to it."""
    eqn, operands = ctx.eqn, ctx.infos
    if all(info.degree <= Degree.FIXED for info in operands):
        return [Degree.FIXED] * len(eqn.results)
    if eqn.name == partitioned.NAME:
        inputs = [ValueInfo(degree=info.degree) for info in operands]
        return [x.degree for x in ctx.setting.body(Graph.of(eqn.params["call"]), inputs).infos]
    unknown = [Degree.OTHER] * len(eqn.results)
    pairs = zip(eqn.operands, operands, strict=True)
    is_steered = any(info.degree > Degree.FIXED and not var.is_float for var, info in pairs)
    if is_steered or not (kernel := _Kernel.of(eqn)):
        return unknown
    known: dict[Var | int, Degree] = dict(enumerate(info.degree for info in operands))

    def read(var: Var) -> Degree:
        if var.value is None:
            return known.get(kernel.references.get(var, var), Degree.ZERO)
        return Degree.ZERO if var.is_zero else Degree.FIXED

    def add(key: Var | int, degree: Degree) -> None:
        known[key] = degree.plus(known.get(key, Degree.ZERO))

    before = None
    while before != known:
        before = dict(known)
        for at, other in (*kernel.aliases, *(pair[::-1] for pair in kernel.aliases)):
            add(at, known.get(other, Degree.ZERO))
        for inner in kernel.eqns:
            for var, degree in _flows(inner, read):
                if degree > Degree.FIXED and not var.is_float:  # It may pick a branch or an index.
                    return unknown
                add(kernel.references.get(var, var), degree)
    return [known.get(len(operands) + at, Degree.ZERO) for at in range(len(eqn.results))]


def _flows(eqn: Eqn, read: Callable[[Var], Degree]) -> list[tuple[Var, Degree]]:
    """The variables to which an operation in a kernel gives a value, each with its degree."""
    if eqn.graphs:
        links = [(outer, var) for _, passed in eqn.calls() for var, outer in passed.items()]
        links += [*_carried(eqn), *(pair[::-1] for pair in _carried(eqn))]
        links += [pair for x in eqn.graphs for pair in zip(x.outputs, eqn.results, strict=False)]
        return [(target, read(source)) for source, target in links]
    operands = [ValueInfo(degree=read(var)) for var in eqn.operands]
    targets = [*eqn.results, *(eqn.operands[:1] if eqn.name in _WRITES else ())]
    floats = [var for var in eqn.arrays if var.is_float]
    if eqn.name in _MOVES:
        degree = met(x for x, var in zip(operands, eqn.operands, strict=True) if var in floats)
        # A reference may be viewed as another dtype.
        is_cast = len(floats) < 2 or {x.aval.dtype for x in floats} != {eqn.operands[0].aval.dtype}
        return [(var, (degree.opaque() if is_cast else degree).degree) for var in targets]
    is_zero = eqn.name == "convert_element_type" and operands[0].degree == Degree.ZERO
    return [(var, Degree.ZERO if is_zero else degree_of(eqn, operands)) for var in targets]


def _carried(eqn: Eqn) -> list[tuple[Var, Var]]:
    """The results of a loop that it carries, each with the inputs that it becomes."""
    if eqn.name == "scan":
        fixed, carried = versions.scan_arity(eqn.traced)
        return list(zip(eqn.results[:carried], eqn.graphs[0].inputs[fixed:], strict=False))
    graphs = eqn.graphs if eqn.name == "while" else []
    return [pair for x in graphs for pair in zip(eqn.results[::-1], x.inputs[::-1], strict=False)]


RULES = table((PALLAS, _pallas_call), (partitioned.NAME, partitioned.rule))
