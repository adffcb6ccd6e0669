"""Finding what follows the number of rows, by comparing a loss's traces at two sizes.

A mean has the number of rows baked in. To leave a sub-batch out, that constant must shrink, while
the constants of a sum or a count must not.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import trees
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import derivatives
from paxclip.optimizers._split.steps import Body

_CUSTOM = ("call_hi_primitive", "custom_jvp_call", "custom_vjp_call")
_POWERS = (1, -1, 2, -2, 0.5, -0.5)


class UnclearError(Exception):
    """The two traces differ in a way that says nothing of a third size."""


def annotate(graph: Graph, doubled: Graph, rows: int) -> None:
    """Sets `grows` and `resized` of the variables of `graph`, or of none if it raises."""
    found: dict[Var, tuple[Var, Any]] = {}
    _compare(graph, doubled, rows, found, None)
    for var, (other, resized) in found.items():
        var.grows, var.resized = growing(var, other), resized
        var.is_proportional = all(2 * var.shape[dim] == other.shape[dim] for dim in var.grows)


def growing(var: Var, other: Var) -> tuple[int, ...]:
    """The dimensions in which a variable differs from its twin in a trace of another size."""
    return tuple(dim for dim, size in enumerate(var.shape) if size != other.shape[dim])


def difference(graph: Graph, other: Graph) -> Eqn | None:
    """The first operation in which two traces differ."""

    def outline(eqn: Eqn) -> Any:
        return eqn.name, [len(var.shape) for var in (*eqn.operands, *eqn.results)]

    pairs = itertools.zip_longest(graph.walk(), other.walk())
    return next((x or y for x, y in pairs if not x or not y or outline(x) != outline(y)), None)


def _compare(
    graph: Graph, doubled: Graph, rows: int, found: dict[Var, Any], within: Eqn | None
) -> None:
    def pair(ours: list[Var], theirs: list[Var], eqn: Eqn | None, is_fixed: bool = False) -> None:
        if [len(x.shape) for x in ours] != [len(x.shape) for x in theirs]:
            raise _unclear(eqn)
        for var, other in zip(ours, theirs, strict=True):
            resized = None if is_fixed or var.value is None else _resized(var, other, rows, eqn)
            if resized and within and within.name in _CUSTOM:
                raise _unclear(eqn)
            found[var] = (other, resized)

    pair(graph.inputs, doubled.inputs, within)
    data = {var for var in graph.inputs if growing(var, found[var][0])}
    numbered: set[Var] = set()  # Rows keep their numbers, so a constant that meets these stays.
    for eqn, twin in itertools.zip_longest(graph.eqns, doubled.eqns):
        if not eqn or not twin or eqn.name != twin.name:
            raise _unclear(eqn or twin)
        pair(eqn.results, twin.results, eqn)
        grown = growing(eqn.results[0], twin.results[0]) if eqn.results else ()
        is_iota = eqn.name == "iota" and eqn.params["dimension"] in grown
        if data.intersection(eqn.operands):
            data.update(eqn.results)
        elif is_iota or (grown and not eqn.graphs and numbered.intersection(eqn.operands)):
            numbered.update(var for var in eqn.results if var.aval.dtype != bool)
        pair(eqn.operands, twin.operands, eqn, bool(numbered.intersection(eqn.results)))
        for inner, other in zip(eqn.graphs, twin.graphs, strict=True):
            is_in_custom = within and within.name in _CUSTOM
            _compare(inner, other, rows, found, within if is_in_custom else eqn)
        for halves, other in derivatives.backward_rules(eqn, twin):
            if other is None:
                raise _unclear(eqn)
            _compare(halves, other, rows, found, eqn)
    pair(graph.outputs, doubled.outputs, within)


def _unclear(eqn: Eqn | None) -> UnclearError:
    place = f" at {eqn.line()}" if eqn else ""
    return UnclearError(f"the loss depends on the number of rows in a way that is not clear{place}")


def _resized(var: Var, other: Var, rows: int, eqn: Eqn | None) -> Callable[[Any], Any] | None:
    """Fits a power of the number of rows to a constant, or one of two usual corrections."""
    is_opaque = trees.is_traced(var.value) or jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)
    if var.value is other.value or is_opaque:
        return None
    if other.value is None or trees.is_traced(other.value):
        raise _unclear(eqn)
    ours = np.asarray(var.value)
    theirs = np.asarray(other.value)[tuple(map(slice, ours.shape))]
    if ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes():
        return None
    if var.shape or not np.isreal(ours) or ours.dtype == bool:
        raise _unclear(eqn)
    first, second = float(ours.real), float(theirs.real)
    tolerance = 2 * float(jnp.finfo(var.aval.dtype).eps) if var.is_float else 1e-9

    def law(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def resized(share: Any) -> Any:
            value = function(share) if var.is_float else jnp.round(function(share))
            return jnp.where(share == 1, ours, value.astype(var.aval.dtype)).astype(var.aval.dtype)

        return resized

    if powers := [p for p in _POWERS if math.isclose(first * 2**p, second, rel_tol=tolerance)]:
        return law(lambda share: first * share ** powers[0])
    slope = second - first
    if slope % rows == 0 and abs(first - slope) <= 2:
        return law(lambda share: first + slope * (share - 1))
    if 1 < first <= 2 and math.isclose(2 * first / (first + 1), second, rel_tol=tolerance):
        return law(lambda share: share / (share - 1 + 1 / first))  # Bessel's n / (n - 1).
    raise _unclear(eqn)


def misfit(body: Body) -> Eqn | None:
    """An operation that would still count rows which have been left out, if there is one."""
    joined = sum({site.bit for site in body.sites if site.joins})
    for step, _ in body.walk():
        eqn, slots = step.eqn, [*step.operands, *step.results]
        if not eqn or eqn.graphs or any(reads & joined for reads in step.reads):
            continue
        if any(
            cut and (var.grows, var.is_proportional) != ((cut.dim,), True) for var, cut in slots
        ):
            return eqn
        loses_rows = not any(var.grows for var in eqn.results)
        if loses_rows and any(var.grows and not cut for var, cut in step.operands):
            return eqn
    return None
