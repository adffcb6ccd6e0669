"""Finding what follows the number of rows, by comparing a loss's traces at several sizes.

A mean has the number of rows baked in. To leave a sub-batch out, that constant must shrink, while
the constants of a sum or a count must not.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import trees
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import derivatives
from paxclip.optimizers._split.steps import Body, Join

_CUSTOM = ("call_hi_primitive", "custom_jvp_call", "custom_vjp_call")
_POWERS = (1, -1, 2, -2, 0.5, -0.5)
_Law = Callable[[Any], Any]
"""Gives a constant's value for a share of the rows."""


class UnclearError(Exception):
    """The traces differ in a way that says nothing of another size."""


def annotate(graph: Graph, rows: int, length: int, traced: Callable[[int, int], Graph]) -> None:
    """Sets `grows` and `resized` of the variables of `graph`, or of none if it raises.

    `traced` gives the loss on a fraction of the rows, from its numerator and its denominator.
    """
    found: dict[Var, tuple[Var, _Law | None]] = {}
    try:
        doubled = traced(2, 1)
    except Exception as error:
        raise UnclearError(f"the loss takes no other number of rows ({brief(error)})") from error
    _compare(graph, doubled, functools.partial(_law, rows), found, None)
    # A dimension of size 1 has a simpler trace, so the fewest rows to try are those that leave 2.
    fewest = math.ceil(2 * length / least((var, other) for var, (other, _) in found.items()))
    for kept in sorted({fewest, length - 1}) if fewest < length else ():
        try:
            fewer = traced(kept, length)
        except Exception:  # A metric may need more rows, such as the five best.
            continue
        _compare(graph, fewer, functools.partial(_check, found, kept / length), {}, None)
        break
    for var, (other, law) in found.items():
        var.grows, var.resized = growing(var, other), law and functools.partial(_resized, var, law)
        var.is_proportional = all(2 * var.shape[dim] == other.shape[dim] for dim in var.grows)


def brief(error: Exception) -> str:
    """The start of an error of the user's, for a message of ours."""
    first, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first[:200]}"


def growing(var: Var, other: Var) -> tuple[int, ...]:
    """The dimensions in which a variable differs from its twin in a trace of another size."""
    return tuple(dim for dim, size in enumerate(var.shape) if size != other.shape[dim])


def least(twins: Iterable[tuple[Var, Var]]) -> int:
    """The smallest dimension of the first variables that follows the number of rows, or 1."""
    return min((x.shape[dim] for x, other in twins for dim in growing(x, other)), default=1) or 1


def difference(graph: Graph, other: Graph) -> Eqn | None:
    """The first operation in which two traces differ."""

    def outline(eqn: Eqn) -> Any:
        return eqn.name, [len(var.shape) for var in (*eqn.operands, *eqn.results)]

    pairs = itertools.zip_longest(graph.walk(), other.walk())
    return next((x or y for x, y in pairs if not x or not y or outline(x) != outline(y)), None)


def _compare(
    graph: Graph, resized: Graph, fit: Callable[..., Any], found: dict[Var, Any], within: Eqn | None
) -> None:
    """Enters each variable's twin in `found`, with what `fit` makes of a constant."""

    def pair(ours: list[Var], theirs: list[Var], eqn: Eqn | None, is_fixed: bool = False) -> None:
        if [len(x.shape) for x in ours] != [len(x.shape) for x in theirs]:
            raise _unclear(eqn)
        for var, other in zip(ours, theirs, strict=True):
            law = None if is_fixed or var.value is None else fit(var, other, eqn)
            if law and within and within.name in _CUSTOM:
                raise _unclear(eqn)
            found[var] = (other, law)

    pair(graph.inputs, resized.inputs, within)
    data = {var for var in graph.inputs if growing(var, found[var][0])}
    numbered: set[Var] = set()  # Rows keep their numbers, so a constant that meets these stays.
    for eqn, twin in itertools.zip_longest(graph.eqns, resized.eqns):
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
            _compare(inner, other, fit, found, within if is_in_custom else eqn)
        for halves, other in derivatives.backward_rules(eqn, twin):
            if other is None:
                raise _unclear(eqn)
            _compare(halves, other, fit, found, eqn)
    pair(graph.outputs, resized.outputs, within)


def _unclear(eqn: Eqn | None) -> UnclearError:
    place = f" at {eqn.line()}" if eqn else ""
    return UnclearError(f"the loss depends on the number of rows in a way that is not clear{place}")


def _number(var: Var, other: Var, eqn: Eqn | None) -> float | None:
    """The value of a constant's twin, or `None` if it is the same. Only a number may differ."""
    is_opaque = trees.is_traced(var.value) or jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)
    if var.value is other.value or is_opaque:
        return None
    if other.value is None or trees.is_traced(other.value):
        raise _unclear(eqn)
    common = tuple(map(slice, map(min, var.shape, other.shape)))
    ours, theirs = (np.asarray(each.value)[common] for each in (var, other))
    if ours.tobytes() == theirs.tobytes():
        return None
    if var.shape or not np.isreal(ours) or ours.dtype == bool:
        raise _unclear(eqn)
    return float(theirs.real)


def _is_close(var: Var, first: float, second: float, slack: float = 1) -> bool:
    tolerance = 2 * float(jnp.finfo(var.aval.dtype).eps) if var.is_float else 1e-9
    return math.isclose(first, second, rel_tol=slack * tolerance)


def _law(rows: int, var: Var, doubled: Var, eqn: Eqn | None) -> _Law | None:
    """Fits a power of the number of rows to a constant, or one of two usual corrections."""
    if (second := _number(var, doubled, eqn)) is None:
        return None
    first = float(np.asarray(var.value).real)
    if powers := [p for p in _POWERS if _is_close(var, first * 2**p, second)]:
        return lambda share: first * share ** powers[0]
    slope = second - first
    if slope % rows == 0 and abs(first - slope) <= 2:
        return lambda share: first + slope * (share - 1)
    if 1 < first <= 2 and _is_close(var, 2 * first / (first + 1), second):
        return lambda share: share / (share - 1 + 1 / first)  # Bessel's n / (n - 1).
    raise _unclear(eqn)


def _check(found: dict[Var, Any], share: float, var: Var, other: Var, eqn: Eqn | None) -> None:
    """A law that was fitted on more rows must hold on fewer. That of `min(rows, 16)` does not."""
    (_, law), value = found[var], _number(var, other, eqn)
    if law:
        value = float(np.asarray(other.value).real)
    # Bessel's law magnifies the rounding of the constant as the share falls.
    if value is not None and not (law and _is_close(var, law(share), value, slack=2 / share)):
        raise _unclear(eqn)


def _resized(var: Var, law: _Law, share: Any) -> Any:
    value, dtype = law(share) if var.is_float else jnp.round(law(share)), var.aval.dtype
    return jnp.where(share == 1, np.asarray(var.value), value.astype(dtype)).astype(dtype)


def misfit(body: Body) -> Eqn | None:
    """An operation that would still count rows which have been left out, if there is one."""
    joined = sum({crossing.bit for crossing in body.crossings if isinstance(crossing, Join)})
    for step, _ in body.walk():
        eqn, slots = step.eqn, [*step.operands, *step.results]
        if not eqn or eqn.graphs or any(reads & joined for reads in step.depends_on):
            continue
        if any(
            cut and (var.grows, var.is_proportional) != ((cut.dim,), True) for var, cut in slots
        ):
            return eqn
        loses_rows = not any(var.grows for var in eqn.results)
        if loses_rows and any(var.grows and not cut for var, cut in step.operands):
            return eqn
    return None
