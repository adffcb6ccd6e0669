"""Telling whether one weight makes the mean of a loss over batches that of their rows together.

That is so if each term of the loss is a sum over rows divided by a multiple of one count, or reads
no rows. The count is then the weight. To find out, each value of the loss is written as a sum of
products, whose factors are powers of sums over rows.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan, bits
from paxclip.optimizers._split.problem import Problem
from paxclip.optimizers._split.report import line_of
from paxclip.optimizers._split.sizes import stacking
from paxclip.optimizers._split.sizes import twins as sizes
from paxclip.optimizers._split.sizes.places import Twins
from paxclip.optimizers._split.sizes.polynomials import (
    ONE,
    ROWS,
    SCALE,
    Factor,
    Polynomial,
    Terms,
    product,
)
from paxclip.optimizers._split.steps import Join, Stack
from paxclip.optimizers._split.values import SUMS

_SAME_SUM = frozenset(
    """broadcast_in_dim convert_element_type copy name reduce_sum reshape sharding_constraint
    squeeze stop_gradient transpose""".split()
)
"""The sum of such an operation's result is a fixed multiple of its operand's."""
_PRODUCTS = ("conv_general_dilated", "dot_general", "mul")
_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")
_LARGEST_EPSILON, _LARGEST_FLOOR = 1e-4, 1


class Mean(NamedTuple):
    """What a loss is a mean over."""

    count: Any
    """Its value for this replica's batch, or `None` to take the weight that the loss declares."""
    flaw: str | None
    """Why no weight makes the loss exact, if none does."""
    is_fixed: bool = False
    """Whether the count depends on the batch's shape alone."""
    group_size: int = 1
    """How many adjacent rows the loss couples."""
    is_floored: Any = False
    """Whether this batch's count is above 0 and below the floor that the loss puts on it."""


def of(problem: Problem, arrays: Sequence[Any], length: int, *, is_replicated: bool) -> Mean:
    """Reads a loss on one batch, beside the big one that `length` such batches make.

    The loss's second output is the weight that it declares. `is_replicated` says that the replicas'
    gradients will be added before they are weighed.
    """
    rows, length, times = dict.fromkeys(problem.batch, 0), max(length, 2), 1
    own = first = problem.trace(1)
    try:
        traced = (big := problem.resized(rows, length)).trace(length)
        # A trace on one row or one pair lacks some operations, so the next size may have to serve.
        if odd := sizes.difference(own.graph, traced.graph):
            own, times = problem.resized(rows, 2).trace(1), 2
            traced = (big := problem.resized(rows, 2 * length)).trace(length)
    except Exception as error:
        return Mean(None, f"it cannot be read on more rows ({sizes.brief(error)})")
    pairs = [
        pair
        for eqn, twin in zip(own.graph.walk(), traced.graph.walk(), strict=False)
        for pair in zip(
            (*eqn.operands, *eqn.results), (*twin.operands, *twin.results), strict=False
        )
    ]
    if odd and (sizes.difference(own.graph, traced.graph) or sizes.least(pairs) > 2):
        return Mean(None, f"it changes with the number of rows at {odd.line()}")
    for var, twin in pairs:
        if twin.source:
            twin.grows = sizes.growing(var, twin)  # So that a sum over noise crosses rows too.

    def in_groups(size: int) -> Plan:
        return plans.make(dataclasses.replace(big, group_size=size), traced, Layout(length))

    plan = in_groups(big.group_size)
    reader = _Reader(plan)
    inputs = [reader.opaque(var)._replace(is_known=True) for var in own.graph.inputs]
    for at in problem.overwritten:
        inputs[at] = inputs[at]._replace(marks=frozenset([SCALE]))
    loss, *rest = reader.read(own.graph, plan.traced.graph, inputs)
    weight = rest[0] if own.results.positions.weight else Polynomial(ONE)
    divisor, flaw = _divisor(loss.terms, reader.made_at, is_replicated)
    if joins := plan.joins():
        flaw = f"it joins rows at {line_of(joins[0])}"
    elif SCALE in loss.marks:
        flaw = "it reads FP8 scales, which every batch would change"
    elif tests := sorted(
        (x for x in loss.marks if x.last is not getattr(divisor, "last", None)),
        key=lambda each: each.order,
    ):
        flaw = flaw or f"it tests the count at {tests[0].line}, and is not divided by it"
    elif not flaw and (unmasked := _unmasked(loss, divisor)):
        flaw = (
            f"its sum at {unmasked.line} is not multiplied by the mask that its divisor counts, so "
            "it would be lost in a batch whose count is 0"
        )
    elif loss.flaw:
        flaw = f"it uses a result of the whole batch at {loss.flaw.line()}"
    elif plan.loss.needs_scale:
        flaw = "it has a custom derivative that is not linear, and must see the whole batch's scale"
    elif not flaw:
        found = stacking.in_fitting_groups(Twins.paired(plan, own.graph), length, in_groups)
        plan, flaw = (plan, f"it {found}") if isinstance(found, str) else (found, None)
    count: Any = None
    is_floored: Any = False
    if divisor is ROWS:
        count = (
            None
            if weight.terms == Polynomial.of(ROWS).terms and not weight.flaw
            else loss.rows / times
        )
    elif divisor:
        marks = sorted((x for x in loss.marks if x.floor is not None), key=lambda x: x.order)
        needs = [divisor.last, *(each.eqn for each in marks)]
        twins = [_twin(eqn, own.graph, first.graph) for eqn in needs if eqn]
        if not all(twins):
            return Mean(None, f"its count at {divisor.line} changes with the number of rows")
        given = first.graph, [*arrays, *first.closure]
        last, *floors = filter(None, twins)
        count = _computed(last.results[0], *given)
        for mark, eqn in zip(marks, floors, strict=True):
            left, right = (_computed(var, *given) for var in eqn.operands)
            raw, floor = (left, right) if mark.floor == 1 else (right, left)
            is_floored |= (raw > 0) & (raw < floor)
    elif not flaw:
        count = 1.0
    return Mean(count, flaw, divisor in (ROWS, None), plan.setting.group_size, is_floored)


def _twin(eqn: Eqn, graph: Graph, other: Graph) -> Eqn | None:
    """The same operation in a trace on fewer rows, which may lack operations of other kinds."""
    ours, theirs = ([x for x in each.walk() if x.name == eqn.name] for each in (graph, other))
    return theirs[ours.index(eqn)] if len(ours) == len(theirs) else None


def _unmasked(loss: Polynomial, divisor: Factor | None) -> Factor | None:
    """A sum that need not be 0 where the count is, in a loss that provides for a count of 0."""
    if divisor is None or not loss.marks:
        return None
    sums = [x for term in loss.terms for x, power in term if power == 1 and not x.is_count]
    return min((x for x in sums if divisor.bag not in x.masks), key=lambda x: x.order, default=None)


def _computed(total: Var, graph: Graph, inputs: Sequence[Any]) -> Any:
    """Computes one scalar of a graph. Inside a loop, it must read only the loop's constants."""
    outer: dict[Var, Var] = {}
    for eqn in filter(lambda each: each.graphs, graph.walk()):
        pairs = zip(eqn.graphs[0].inputs, eqn.operands, strict=False)
        outer |= {inner: outer.get(var, var) for inner, var in pairs}
    total = outer.get(total, total)
    needed, waiting = set(), [total]
    while waiting:
        if (source := waiting.pop().source) and source not in needed:
            needed.add(source)
            waiting += [outer.get(var, var) for var in source.operands]
    known = dict(zip(graph.inputs, inputs, strict=True))
    for eqn in filter(needed.__contains__, graph.walk()):
        operands = [known.get(x, x.value) for x in (outer.get(var, var) for var in eqn.operands)]
        known.update(zip(eqn.results, versions.bind(eqn.traced, operands, {}), strict=True))
    return jnp.reshape(known.get(total, total.value), ())


def _divisor(
    terms: Terms, made_at: Mapping[Any, Eqn], is_replicated: bool
) -> tuple[Factor | None, str | None]:
    """The one count that divides all terms with rows, or else why there is none."""
    lines: dict[Factor, str] = {}
    for term in sorted(filter(None, terms), key=lambda each: sorted(x.order for x, _ in each)):
        (first, power), *rest = sorted(term, key=lambda pair: (-pair[1], pair[0].order))
        place = first.eqn or made_at.get(term)
        line = place.line() if place else "its end"
        if not rest and power == 1 and first is not ROWS:
            return None, f"its sum over rows at {line} is not divided by a count"
        if (
            power != 1
            or first.is_odd
            or len(rest) != 1
            or rest[0][1] != -1
            or not rest[0][0].is_count
        ):
            hint = ", which under pmap must be the weight that comes with the loss" * is_replicated
            return None, f"its term at {line} is no sum over rows divided by one count{hint}"
        if is_replicated and not rest[0][0].is_shared:
            return None, f"its term at {line} is divided by a count that is each replica's own"
        lines.setdefault(rest[0][0], line)
    if len(lines) > 1:
        first_line, second_line, *_ = lines.values()
        return None, f"its terms at {first_line} and {second_line} are divided by different numbers"
    return next(iter(lines), None), None


@dataclasses.dataclass
class _Reader:
    """Reads a loss beside its `plan` for more rows, which shows what follows their number."""

    plan: Plan

    def __post_init__(self) -> None:
        self._crossings = {
            crossing.eqn: crossing
            for crossing in self.plan.body.crossings
            if not isinstance(crossing, Join)
        }
        self._numbers: dict[Hashable, int] = {}
        self._factors: dict[Hashable, Factor] = {}
        self.made_at: dict[Any, Eqn] = {}
        """Where each product first appears."""

    def opaque(self, key: Hashable) -> Polynomial:
        """A value of which only its identity is known."""
        number = self._number(key)
        return Polynomial(ONE, number, number, masks=frozenset([number]))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _factor(self, key: Hashable, **fields: Any) -> Factor:
        return self._factors.setdefault(key, Factor(order=len(self._factors), **fields))

    def read(self, graph: Graph, big: Graph, inputs: Sequence[Polynomial]) -> list[Polynomial]:
        """The forms of a graph's outputs."""
        known = dict(zip(graph.inputs, inputs, strict=True))

        def forms(ours: list[Var], theirs: list[Var]) -> list[Polynomial]:
            pairs = zip(ours, theirs, strict=True)
            return [known[x] if x.value is None else self._constant(x, twin) for x, twin in pairs]

        for eqn, twin in zip(graph.eqns, big.eqns, strict=True):
            operands = forms(eqn.operands, twin.operands)
            results = (self._nested if eqn.graphs else self._results)(eqn, twin, operands)
            for term in Polynomial.met(results).terms:
                self.made_at.setdefault(term, eqn)
            known.update(zip(eqn.results, results, strict=True))
        return forms(graph.outputs, big.outputs)

    def _constant(self, var: Var, twin: Var) -> Polynomial:
        is_number = not var.shape and isinstance(var.value, int | float | np.generic | np.ndarray)
        if not (is_number or (var.is_float and not var.shape and not trees.is_traced(var.value))):
            return self.opaque(id(var.value))._replace(is_known=True)
        value, other = (complex(np.asarray(each.value)).real for each in (var, twin))
        form = self.opaque(("number", value))._replace(is_known=True)
        if value == other or math.isnan(value):
            return form._replace(terms=ONE if value else frozenset(), value=value)
        tolerance = max(float(jnp.finfo(var.aval.dtype).eps) * 2 if var.is_float else 0, 1e-6)
        for power in (1, -1):
            if math.isclose(value * self.plan.layout.length**power, other, rel_tol=tolerance):
                return form._replace(terms=Polynomial.of(ROWS, power).terms, rows=value**power)
        return form._replace(terms=Polynomial.of(self._factor(var, is_odd=True)).terms)

    def _results(self, eqn: Eqn, twin: Eqn, operands: list[Polynomial]) -> list[Polynomial]:
        if not eqn.results:
            return []
        if not any(var.is_float for var in eqn.results) and eqn.name not in _SAME_SUM:
            operands = [each.as_index() for each in operands]
        params = tuple(x if isinstance(x, Hashable) else eqn for x in eqn.params.values())
        key = self._number((eqn.name, params, *(each.key for each in operands)))
        form = Polynomial.met(operands)._replace(key=key, bag=key)
        varying = [each for each in operands if each.value is None]
        is_rounded = eqn.name == "convert_element_type" and _rounds(eqn)
        if (eqn.name in _SAME_SUM and not is_rounded) or (eqn.name == "mul" and len(varying) == 1):
            form = form._replace(bag=(varying or operands)[0].bag)
            if eqn.name not in ("mul", "reduce_sum"):
                form = form._replace(value=operands[0].value, is_test=operands[0].is_test)
        form = form._replace(masks=_masks(eqn, operands) | {form.bag})
        if eqn.name == "max" and _without_guard(eqn, operands) is not None:
            at, floor = next((at, x.value) for at, x in enumerate(operands) if x.value is not None)
            if floor > _LARGEST_EPSILON and (count := varying[0].as_count):
                mark = self._factor(eqn, eqn=eqn, last=count.last, floor=at)
                form = form._replace(marks=form.marks | {mark})
        is_test = eqn.name in _COMPARISONS and any(each.value == 0 for each in operands)
        if is_test and varying and (count := varying[0].as_count):
            return [form._replace(terms=ONE, is_test=True, marks=form.marks | {count})]
        terms = None if is_rounded and not form.is_plain else self._terms(eqn, operands)
        form = form.flawed(eqn) if terms is None else form._replace(terms=terms)
        if len(eqn.results) == 1:
            return [self._summed(eqn, twin, operands, form)]
        return [form._replace(key=(own := self._number(var)), bag=own) for var in eqn.results]

    def _terms(self, eqn: Eqn, operands: list[Polynomial]) -> Terms | None:
        """`None` where the operation is not linear in a value that holds sums over rows."""
        if eqn.name == "stop_gradient" and not operands[0].holds_only_counts:
            return None  # It has the value of a sum, and would cancel one that has a derivative.
        if eqn.name in _PRODUCTS:
            return product(operands[0].terms, operands[1].terms)
        if all(each.is_plain for each in operands) and eqn.name not in (*_SAME_SUM, "div"):
            return ONE
        if eqn.name == "div":
            inverse = operands[1].inverse()
            return None if inverse is None else product(operands[0].terms, inverse)
        if eqn.name == "integer_pow" and eqn.params["y"] == -1:
            return operands[0].inverse()
        if (guarded := _without_guard(eqn, operands)) is not None:
            return guarded
        if eqn.name == "psum" and (count := operands[0].as_count) and count is not ROWS:
            fields = {"eqn": count.eqn, "last": count.last, "is_count": True, "is_shared": True}
            return Polynomial.of(self._factor(("shared", count), bag=count.bag, **fields)).terms
        if eqn.name not in SUMS and eqn.name not in _SAME_SUM:
            return None
        first = int(eqn.name == "select_n")
        kinds = [var.is_float == eqn.results[0].is_float for var in eqn.operands]
        pairs = enumerate(zip(operands, kinds, strict=True))
        values = [x for at, (x, is_like) in pairs if at >= first and (is_like or len(kinds) == 1)]
        if not all(each.is_plain or each in values for each in operands):
            return None
        return frozenset().union(*(each.terms for each in values))

    def _summed(
        self, eqn: Eqn, twin: Eqn, operands: list[Polynomial], form: Polynomial
    ) -> Polynomial:
        """Takes in a sum over rows, if the operation makes one."""
        crossing = self._crossings.get(twin)
        if (
            crossing and eqn.name == "reduce_sum" and operands[0].value is not None
        ):  # `ones(n).sum()`
            return form._replace(
                terms=Polynomial.of(ROWS).terms, rows=math.prod(eqn.operands[0].shape)
            )
        if crossing and isinstance(crossing, Stack):
            return form.flawed(eqn)
        if crossing:
            perturbed_by = crossing.partial.perturbed_by & bits(self.plan.problem.whole)
            is_count = (
                eqn.name == "reduce_sum" and form.is_plain and form.is_known and not perturbed_by
            )
            factor = self._factor(("sum", form.bag) if is_count else eqn, eqn=eqn, masks=form.masks)
            form = form._replace(terms=product(form.terms or ONE, Polynomial.of(factor).terms))
        alone, is_scalar = form.factor, math.prod(twin.results[0].shape) == 1
        is_whole = alone and alone is self._factors.get(("sum", form.bag))
        if alone and is_whole and is_scalar and eqn.name == "reduce_sum":
            count = self._factor(
                ("count", form.bag), eqn=alone.eqn, last=eqn, is_count=True, bag=form.bag
            )
            return form._replace(terms=Polynomial.of(count).terms)
        return form

    def _nested(self, eqn: Eqn, twin: Eqn, operands: list[Polynomial]) -> list[Polynomial]:
        graphs = list(zip(eqn.graphs, twin.graphs, strict=True))
        inner = graphs[0][0].inputs
        if eqn.name in _CALLS and len(inner) == len(operands):
            results = self.read(*graphs[0], operands)
            # A custom derivative may read the value of a total, whatever its function does.
            is_clear = eqn.name == "remat2" or all(each.holds_only_counts for each in operands)
            return results if is_clear else [each.flawed(eqn) for each in results]
        if eqn.name == "scan" and eqn.params["length"] == twin.params["length"]:
            return self._scan(eqn, graphs[0], operands)
        outputs = [x for ours, theirs in graphs for x in self._in_isolation(ours, theirs)]
        form = Polynomial.met([*operands, *outputs])
        is_plain = all(each.as_index().is_plain for each in [*operands, *outputs])
        # A loop that has more turns for more rows hands its state from row to row.
        if eqn.name == "scan" and twin not in self._crossings:
            is_plain &= not versions.scan_arity(eqn.traced)[1]
        form = form._replace(terms=ONE) if is_plain else form.flawed(eqn)
        results = [form._replace(key=self._number(x), bag=self._number(x)) for x in eqn.results]
        if twin in self._crossings:  # A scan over the rows carries sums.
            for at in range(versions.scan_arity(eqn.traced)[1] if eqn.name == "scan" else 0):
                total = Polynomial.of(self._factor((eqn, at), eqn=eqn))
                results[at] = results[at]._replace(terms=total.terms)
        return results

    def _in_isolation(self, graph: Graph, big: Graph) -> list[Polynomial]:
        return self.read(graph, big, list(map(self.opaque, graph.inputs)))

    def _scan(
        self, eqn: Eqn, graphs: tuple[Graph, Graph], operands: list[Polynomial]
    ) -> list[Polynomial]:
        """The carry's terms are those of all turns, unless they keep growing."""
        (fixed, carried), inner = versions.scan_arity(eqn.traced), graphs[0].inputs
        pairs = zip(inner[fixed:], operands[fixed:], strict=True)
        given = [self.opaque(var).with_terms_of([each]) for var, each in pairs]
        for _ in range(3):
            outputs = self.read(*graphs, [*operands[:fixed], *given])
            carry = [
                x.with_terms_of([x, y]) for x, y in zip(given[:carried], outputs, strict=False)
            ]
            if carry == given[:carried]:
                break
            given[:carried] = carry
        else:
            carry = [each if each.is_plain else each.flawed(eqn) for each in carry]
        pairs = zip(eqn.results, [*carry, *outputs[carried:]], strict=True)
        is_known = all(each.is_known for each in operands)
        return [self.opaque(var).with_terms_of([x])._replace(is_known=is_known) for var, x in pairs]


def _rounds(conversion: Eqn) -> bool:
    (old,), (new,) = conversion.operands, conversion.results
    return bool(new.aval.dtype == bool or (old.is_float and not new.is_float))


def _masks(eqn: Eqn, operands: list[Polynomial]) -> frozenset[int]:
    """The bags that make an operation's result 0 where they are all 0."""
    first, *others = operands or [Polynomial(ONE)]
    is_positive = eqn.name in ("gt", "ne") and others[0].value == 0
    if eqn.name in (*_PRODUCTS, "and"):
        return first.masks | others[0].masks
    if is_positive or eqn.name in (*_SAME_SUM, "abs", "div", "integer_pow", "square"):
        return first.masks
    if eqn.name == "select_n" and others[0].value == 0:
        return first.masks | others[1].masks
    if eqn.name not in SUMS:
        return frozenset()
    terms = [each.masks for each in operands[eqn.name == "select_n" :] if each.value != 0]
    return frozenset.intersection(*terms) if terms else frozenset()


def _without_guard(eqn: Eqn, operands: list[Polynomial]) -> Terms | None:
    """Sees through what keeps a count from 0: an epsilon, a floor, or a test of the count."""
    varying = [each for each in operands if each.value is None]
    if eqn.name == "select_n" and operands[0].is_test and len(varying) == 2:
        return varying[1].terms
    largest = {"add": _LARGEST_EPSILON, "max": _LARGEST_FLOOR}.get(eqn.name)
    if largest is None or len(varying) != 1 or not varying[0].as_count:
        return None
    is_small = all(0 <= each.value <= largest for each in operands if each.value is not None)
    return varying[0].terms if is_small else None
