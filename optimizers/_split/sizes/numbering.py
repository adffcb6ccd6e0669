"""Finding what a loss computes from its rows' numbers, such as `arange(rows) // 4`.

Such an array reads no input. So it can be computed, for this number of rows and for another.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paxclip.optimizers._base import trees
from paxclip.optimizers._split import constants
from paxclip.optimizers._split.graph import Eqn, Var
from paxclip.optimizers._split.sizes.twins import Twins


class Numbering(NamedTuple):
    """The arrays that follow from the rows' numbers, and the operations that use them."""

    constants: set[Var]
    """All that reads no input."""
    numbered: set[Var]
    """The constants that may differ between rows, and the indices that have such a column."""
    uses: list[tuple[Var, Eqn]]
    """Where one of those meets data, is reduced over the rows, or leaves an inner graph."""
    outer: Mapping[Var, Var]
    """The variable that is passed in for each input of an inner graph, in both traces."""

    def parts(self, var: Var) -> Iterator[Var]:
        """Looks through broadcasts, and takes the columns of an index apart."""
        var = self.outer.get(var, var)
        eqn = var.source
        if eqn and (eqn.name == "broadcast_in_dim" or _has_columns(eqn)):
            for operand in filter(self.numbered.__contains__, eqn.operands):
                yield from self.parts(operand)
        else:
            yield var


def of(twins: Twins, eqns: Sequence[Eqn] | None = None) -> Numbering:
    """Follows the rows' numbers through `twins.graph`, or through these of its operations."""
    eqns = list(twins.graph.walk()) if eqns is None else eqns
    outer = constants.passed_in(twins.graph) | constants.passed_in(twins.other)
    fixed: set[Var] = set()
    numbered: set[Var] = set()
    uses: list[tuple[Var, Eqn]] = []
    for eqn in eqns:
        for var in eqn.operands:
            origin = outer.get(var, var)
            is_given = origin.value is not None and not trees.is_traced(origin.value)
            if is_given or origin in fixed:
                fixed.add(var)
            if origin in numbered or (is_given and twins.grows(origin)):
                numbered.add(var)
        operands = [var for var in eqn.operands if var in numbered]
        is_total = any(map(twins.grows, operands)) and not any(map(twins.grows, eqn.results))
        if fixed.issuperset(eqn.operands) and constants.is_pure(eqn) and not is_total:
            fixed.update(eqn.results)
            if operands or _tells_rows_apart(eqn, twins):
                numbered.update(eqn.results)
        elif operands and _has_columns(eqn):
            numbered.update(eqn.results)
        elif eqn.name not in constants.CALLS:
            uses += [(var, eqn) for var in operands]
    for eqn in eqns:
        for var in (outer.get(x, x) for graph in eqn.graphs for x in graph.outputs):
            if var in numbered or (var.value is not None and twins.grows(var)):
                uses.append((var, eqn))
    return Numbering(fixed, numbered, uses, outer)


def _has_columns(eqn: Eqn) -> bool:
    return constants.keeps_columns(eqn) and len(eqn.results[0].shape) > 1


def _tells_rows_apart(eqn: Eqn, twins: Twins) -> bool:
    """Whether it may give rows different values, where its operands give all the same."""
    (result, *_), params = eqn.results, eqn.params
    if eqn.name in ("concatenate", "iota") or eqn.name.startswith("cum"):
        return params.get("dimension", params.get("axis")) in twins.grows(result)
    if eqn.name in ("pad", "reshape", "tile"):
        old, new = ([x.shape[dim] for dim in twins.grows(x)] for x in (eqn.operands[0], result))
        return old != new
    is_write = eqn.name.startswith(("dynamic_update", "scatter"))
    return is_write and bool(twins.grows(result))


def indices(eqn: Eqn) -> list[tuple[Var, int]]:
    """The arrays that index an operation's first operand, each with the dimension it indexes."""
    if eqn.name == "dynamic_slice":
        pairs = enumerate(zip(eqn.operands[0].shape, eqn.results[0].shape, strict=True))
        return [(eqn.operands[1 + dim], dim) for dim, (old, new) in pairs if old != new]
    dims = indexed_dims(eqn)
    source = eqn.operands[1].source if dims else None
    if source and source.name == "concatenate" and len(source.operands) == len(dims):
        return list(zip(source.operands, dims, strict=True))
    return [(eqn.operands[1], dim) for dim in dims]


def indexed_dims(eqn: Eqn) -> tuple[int, ...]:
    """For a gather or a scatter, the dimension of its table that each column of indices names."""
    is_lookup = eqn.name == "gather" or eqn.name.startswith("scatter")
    return tuple(eqn.params["dimension_numbers"][2]) if is_lookup else ()
