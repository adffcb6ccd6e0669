"""Telling whether a loss is one mean, so that one weight makes its sub-batches' mean exact.

That is so if each term of the loss is a sum over rows divided by a multiple of one count, or reads
no rows. The count is then the weight. Everything that needs to know asks here: the weights that
guards see, replicas that have losses of their own, Pax across steps, and `check_accumulation`.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._split import constants
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.report import line_of
from paxclip.optimizers._split.sizes import dropping, order
from paxclip.optimizers._split.sizes.polynomials import ROWS, SCALE, Factor, Floor, Polynomial, Term
from paxclip.optimizers._split.sizes.reading import as_polynomials
from paxclip.optimizers._split.steps import Crossing

_order = operator.attrgetter("order")


class Count(NamedTuple):
    """A sum over rows that divides a loss, such as that of a mask."""

    crossings: Sequence[Crossing]
    """Each of these sums a fixed multiple of it."""
    scalar: Eqn
    """The operation that gives it."""
    floors: Sequence[Floor]

    def scaled_floor(self) -> str | None:
        """Where a floor is put on a multiple of the count, as the rest of a sentence."""
        sums = {crossing.eqn for crossing in self.crossings}
        for floor in self.floors:
            eqn = floor.eqn.operands[floor.position].source
            while eqn and eqn not in sums and eqn.name in ("convert_element_type", "reduce_sum"):
                eqn = eqn.operands[0].source
            if eqn not in sums:
                return f"puts a floor on a multiple of its count at {floor.eqn.line()}"
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """What a loss is made of."""

    why: str | None = None
    """Why no weight makes its sub-batches' mean exact, as the rest of a sentence."""
    count: Count | None = None
    """The count that divides all of its terms, if there is one."""
    counts: Sequence[Count] = ()
    """Its counts, if each of its terms is divided by one. Where all are 0, there is no loss."""
    rows: float | None = None
    """The multiple of the number of rows that divides all of its terms, if there is one."""
    declares_rows: bool = False
    """Whether the weight that it returns is such a multiple."""


class OneMean(Kind):
    """Each term is a sum over rows divided by one count or by their number, or reads no rows."""


class OneSum(Kind):
    """Each term is a sum over rows that nothing divides, or reads no rows."""


class SumOfMeans(Kind):
    """Each term has one sum over rows, and they have different or unusual divisors."""


class Coupled(Kind):
    """A row's gradient depends on the other rows in another way."""


def of(plan: Plan, *, is_replicated: bool = False) -> Kind:
    """Reads a plan's loss. Its second output is the weight that it declares, if it does.

    `is_replicated` says that the replicas' gradients will be added before they are weighed.
    """
    assert plan.sizes
    reading = as_polynomials(plan, range(min(len(plan.body.outputs), 2)))
    loss, *others = reading.outputs

    def as_count(factor: Factor) -> Count:
        assert factor.last
        floors = [mark.floor for mark in sorted(loss.marks, key=_order) if mark.floor]
        return Count(reading.counted_by[factor.bag], factor.last, floors)

    terms = sorted(filter(None, loss.terms), key=lambda term: sorted(x.order for x, _ in term))
    divisors = set(map(_divisor, terms))
    divisor = divisors.pop() if len(divisors) == 1 else None
    counts = [_counts_in(term) for term in terms or filter(_counts_in, loss.hidden)]
    kind: type[Kind] = OneMean
    why = None
    if joins := plan.joins():
        kind, why = Coupled, f"joins rows at {line_of(joins[0])}"
    elif loss.flaw:
        kind, why = Coupled, f"uses a result of the whole batch at {loss.flaw.line()}"
    elif plan.sizes.why_no_fewer:
        kind, why = SumOfMeans, plan.sizes.why_no_fewer
    elif finding := _odd_terms(terms, reading.made_at, is_replicated) or _flaw(plan, loss, divisor):
        kind, why = finding
    return kind(
        why=why,
        count=as_count(divisor) if divisor and divisor.last else None,
        counts=list(map(as_count, sorted(set().union(*counts), key=_order))) if all(counts) else (),
        rows=loss.rows if divisor is ROWS else None,
        declares_rows=any(x.as_count is ROWS and not x.flaw for x in others),
    )


def _counts_in(term: Term) -> set[Factor]:
    return {factor for factor, n in term if n < 0 and factor.last}


def _divisor(term: Term) -> Factor | None:
    """The count that divides a term, if that is one sum over rows divided by one count."""
    above, below = ([factor for factor, n in term if n == sign] for sign in (1, -1))
    is_mean = len(term) == 2 and len(above) == len(below) == 1 and not above[0].is_odd
    return below[0] if is_mean and below[0].is_count else None


def _is_sum(term: Term) -> bool:
    return len(term) == 1 and all(n == 1 and factor.eqn for factor, n in term)


def _odd_terms(
    terms: Sequence[Term], made_at: dict[Term, Eqn], is_replicated: bool
) -> tuple[type[Kind], str] | None:
    """Why these terms have no common divisor that can serve as a weight."""
    lines: dict[Factor, str] = {}
    for term in terms:
        first, _ = min(term, key=lambda pair: (-pair[1], pair[0].order))
        place = first.eqn or made_at.get(term)
        line = place.line() if place else "its end"
        if _is_sum(term):
            kind = OneSum if all(map(_is_sum, terms)) else SumOfMeans
            return kind, f"has a sum over rows at {line} that is not divided by a count"
        if (divisor := _divisor(term)) is None:
            sums = [n for factor, n in term if not (factor.is_count or factor.is_odd)]
            why = f"has a term at {line} that is no sum over rows divided by one count"
            if is_replicated:
                why += ", which under pmap must be the weight that comes with the loss"
            return SumOfMeans if sums in ([], [1]) else Coupled, why
        if is_replicated and not divisor.is_shared:
            return SumOfMeans, f"has a term at {line} whose count is each replica's own"
        lines.setdefault(divisor, line)
    if len(lines) > 1:
        one, other, *_ = lines.values()
        return SumOfMeans, f"has terms at {one} and {other} that are divided by different numbers"
    return None


def _flaw(plan: Plan, loss: Polynomial, divisor: Factor | None) -> tuple[type[Kind], str] | None:
    """What keeps a loss that has the form of one mean from being weighed as one."""
    marks = sorted(loss.marks, key=_order)
    if SCALE in marks:
        return Coupled, "reads FP8 scales, which every batch would change"
    if tests := [mark for mark in marks if not divisor or mark.last is not divisor.last]:
        return Coupled, f"tests the count at {tests[0].line}, and is not divided by it"
    sums = [factor for term in loss.terms for factor, n in term if n == 1 and not factor.is_count]
    if divisor and marks and (unmasked := [x for x in sums if divisor.bag not in x.masks]):
        return SumOfMeans, (
            f"has a sum at {min(unmasked, key=_order).line} that is not multiplied by "
            "the mask that its divisor counts, so it would be lost in a batch whose count is 0"
        )
    if plan.loss.needs_scale:
        return Coupled, "has a custom derivative that is not linear, and needs the batch's scale"
    return None


@dataclasses.dataclass(frozen=True)
class Mean:
    """What the loss of one batch weighs in a window of several."""

    count: jax.Array | float | None
    """This replica's, or `None` to take the weight that the loss declares."""
    flaw: str | None
    """Why no weight makes the loss exact, if none does."""
    is_fixed: bool = False
    """Whether the count depends on the batch's shape alone."""
    group_size: int = 1
    """How many adjacent rows the loss couples."""
    is_floored: jax.Array | bool = False
    """Whether this batch's count is above 0 and below the floor that the loss puts on it."""


def of_batch(
    problem: Problem, arrays: Sequence[jax.Array], length: int, *, is_replicated: bool
) -> Mean:
    """Reads the loss of the big batch that `length` batches make, and weighs the one at hand."""
    length, small = max(length, 2), problem.trace()
    big = problem.resized(dict.fromkeys(problem.batch, 0), length)
    if isinstance(traced := big.attempt(), Failure):
        return Mean(None, f"it cannot be read on more rows ({traced.error})")

    def in_groups(size: int) -> Plan:
        grouped = dataclasses.replace(big, group_size=size)
        return dropping.finished(plans.make(grouped, traced, Layout(length)))

    plan = in_groups(big.group_size)
    kind = of(plan, is_replicated=is_replicated)
    fitting = kind.why or order.in_fitting_groups(plan, in_groups)
    flaw = f"it {fitting}" if isinstance(fitting, str) else None
    size = (plan if isinstance(fitting, str) else fitting).setting.group_size
    if kind.rows:
        return Mean(None if kind.declares_rows else kind.rows / length, flaw, True, size)
    if kind.count is None:
        return Mean(None if flaw else 1.0, flaw, True, size)
    inputs = [*arrays, *small.closure]
    count = _evaluate(kind.count, traced.graph, small.graph, inputs)
    if count is None:
        line = kind.count.scalar.line()
        return Mean(None, f"its count at {line} changes with the number of rows")
    return Mean(count[0], flaw, False, size, count[1])


def _evaluate(
    count: Count, big: Graph, small: Graph, arrays: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array] | None:
    """Computes a count of `big` in a trace of one batch, and whether it lies below a floor."""
    inputs, outer = dict(zip(small.inputs, arrays, strict=True)), constants.passed_in(small)
    values = []
    for eqn, position in ((count.scalar, None), *(floor[:2] for floor in count.floors)):
        # A trace of very few rows may lack operations of other kinds.
        ours, theirs = ([x for x in graph.walk() if x.name == eqn.name] for graph in (big, small))
        if len(ours) != len(theirs):
            return None
        twin = theirs[ours.index(eqn)]
        var = twin.results[0] if position is None else twin.operands[position]
        if (value := constants.evaluate(var, inputs, outer)) is None:
            return None
        values.append(jnp.asarray(value))
    is_floored = jnp.array(False)
    for floor, operand in zip(count.floors, values[1:], strict=True):
        is_floored |= jnp.any((operand > 0) & (operand < floor.least))
    return values[0].reshape(()), is_floored
