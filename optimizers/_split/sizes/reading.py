"""Reading each value of a loss as a polynomial in its sums over rows."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split import constants
from paxclip.optimizers._split.graph import Eqn, Graph, Var, needed
from paxclip.optimizers._split.plan import Plan, bits
from paxclip.optimizers._split.rules.elementwise import COMPARISONS
from paxclip.optimizers._split.sizes.polynomials import (
    ONE,
    ROWS,
    SCALE,
    Factor,
    Floor,
    Polynomial,
    Term,
    Terms,
    power,
    product,
)
from paxclip.optimizers._split.steps import Crossing, Join, Sum
from paxclip.optimizers._split.values import SUMS

_SAME_SUM = frozenset(
    """broadcast_in_dim convert_element_type copy name pvary reduce_sum reshape reshard
    sharding_constraint squeeze stop_gradient transpose""".split()
)
"""The sum of such an operation's result is a fixed multiple of its operand's."""
_PRODUCTS = ("conv_general_dilated", "dot_general", "mul")
_LARGEST_EPSILON, _LARGEST_FLOOR = 1e-4, 1


class Reading(NamedTuple):
    """Some outputs of a plan, as polynomials."""

    outputs: list[Polynomial]
    made_at: dict[Term, Eqn]
    """Where each product first appears."""
    counted_by: dict[int, list[Crossing]]
    """The crossings that sum each bag."""


def as_polynomials(plan: Plan, positions: Sequence[int]) -> Reading:
    """Reads the outputs at these positions."""
    graph, reader = plan.traced.graph, _Reader(plan)
    inputs = [reader.opaque(var)._replace(is_known=True) for var in graph.inputs]
    for at in plan.problem.overwritten:
        inputs[at] = inputs[at]._replace(marks=frozenset([SCALE]))
    outputs = [graph.outputs[at] for at in positions]
    polynomials = reader.read(Graph(graph.inputs, needed(graph.eqns, outputs), outputs), inputs)
    return Reading(polynomials, reader.made_at, reader.counted_by)


class _Reader:
    def __init__(self, plan: Plan) -> None:
        assert plan.sizes
        self._sizes, self._trained = plan.sizes, bits(plan.problem.whole)
        self._crossings = {x.eqn: x for x in plan.body.crossings if not isinstance(x, Join)}
        self._pieces = {var for step, _ in plan.body.walk() for var, cut in step.results if cut}
        self._numbered = plan.sizes.numbered
        self._opposites: dict[int, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._factors: dict[Hashable, Factor] = {}
        self.made_at: dict[Term, Eqn] = {}
        self.counted_by: dict[int, list[Crossing]] = {}

    def opaque(self, key: Hashable) -> Polynomial:
        """A value of which only its identity is known."""
        number = self._number(key)
        return Polynomial(ONE, number, number, masks=frozenset([number]))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _factor(self, key: Hashable, **fields: object) -> Factor:
        if key not in self._factors:
            self._factors[key] = Factor(order=len(self._factors), **fields)  # type: ignore[arg-type]
        return self._factors[key]

    def read(self, graph: Graph, inputs: Sequence[Polynomial]) -> list[Polynomial]:
        """The polynomials of a graph's outputs."""
        known = dict(zip(graph.inputs, inputs, strict=True))

        def polynomials(variables: list[Var]) -> list[Polynomial]:
            return [known[var] if var.value is None else self._constant(var) for var in variables]

        for eqn in filter(lambda each: each.results, graph.eqns):
            operands = polynomials(eqn.operands)
            results = self._nested(eqn, operands) if eqn.graphs else self._flat(eqn, operands)
            for var, result in zip(eqn.results, results, strict=True):
                if eqn in self._crossings and var not in self._pieces:
                    result = self._summed(eqn, var, operands, result)
                known[var] = result = self._counted(eqn, result)
                for term in result.terms:
                    self.made_at.setdefault(term, eqn)
        return polynomials(graph.outputs)

    def _constant(self, var: Var) -> Polynomial:
        if var.shape or not var.is_concrete:
            return self.opaque(id(var.value))._replace(is_known=True)
        value, law = complex(np.asarray(var.value)).real, self._sizes.laws.get(var)
        number = self.opaque(("number", value, law and law.power))._replace(is_known=True)
        if law is None:
            return number._replace(terms=ONE if value else frozenset(), value=value)
        if law.power in (1, -1):
            return number._replace(terms=power(ROWS, int(law.power)), rows=value**law.power)
        return number._replace(terms=power(self._factor(var, is_odd=True)))

    def _flat(self, eqn: Eqn, operands: list[Polynomial]) -> list[Polynomial]:
        """The results of an operation that has no inner graph."""
        if eqn.results[0] in self._numbered:  # Such arrays are compared by their values.
            operands = [x._replace(terms=ONE, flaw=None, rows=0) for x in operands]
        params = tuple(x if isinstance(x, Hashable) else eqn for x in eqn.params.values())
        key = self._number((eqn.name, params, *(operand.key for operand in operands)))
        result = Polynomial.sum(operands)._replace(key=key, bag=key)
        varying = [operand for operand in operands if operand.value is None]
        is_rounded = eqn.name == "convert_element_type" and _rounds(eqn)
        if (eqn.name in _SAME_SUM and not is_rounded) or (eqn.name == "mul" and len(varying) == 1):
            result = result._replace(bag=(varying or operands)[0].bag)
            if eqn.name not in ("mul", "reduce_sum"):
                result = result._replace(value=operands[0].value, is_test=operands[0].is_test)
        masks = _masks(eqn, operands) | {result.bag}
        if eqn.name == "eq":
            self._opposites[key] = self._number(("ne", params, *(x.key for x in operands)))
        elif eqn.name == "select_n" and operands[-1].value == 0:  # As in `where(a == b, 0, x)`.
            masks |= {self._opposites.get(operands[0].bag, key)}
        result = result._replace(masks=masks)
        if guarded := self._guarded_count(eqn, operands, result):
            return [guarded]
        terms = None if is_rounded and not result.is_plain else self._terms(eqn, operands)
        result = result.flawed(eqn) if terms is None else result._replace(terms=terms)
        if len(eqn.results) == 1:
            return [result]
        return [result._replace(key=self._number(x), bag=self._number(x)) for x in eqn.results]

    def _guarded_count(
        self, eqn: Eqn, operands: list[Polynomial], result: Polynomial
    ) -> Polynomial | None:
        """Sees through what keeps a count from 0: an epsilon, a floor, or a test of the count."""
        varying = [operand for operand in operands if operand.value is None]
        if eqn.name == "select_n" and operands[0].is_test and len(varying) == 2:
            return result._replace(terms=varying[1].terms)
        if len(varying) != 1 or len(operands) != 2 or not (count := varying[0].as_count):
            return None
        ((at, bound),) = [(at, x.value) for at, x in enumerate(operands) if x.value is not None]
        if eqn.name in COMPARISONS and bound == 0:
            return result._replace(terms=ONE, is_test=True, marks=result.marks | {count})
        is_fraction = count is ROWS and eqn.results[0].is_float and bound > _LARGEST_EPSILON
        if eqn.name not in ("add", "max") or bound < 0 or is_fraction:
            return None
        result = result._replace(terms=varying[0].terms)
        if bound > (_LARGEST_FLOOR if eqn.name == "max" else _LARGEST_EPSILON):
            return result._replace(flaw=result.flaw or eqn)  # No weight makes up for it.
        if bound and count is not ROWS:
            floor = Floor(eqn, 1 - at, bound if eqn.name == "max" else bound / _LARGEST_EPSILON)
            mark = self._factor(eqn, eqn=eqn, last=count.last, floor=floor)
            return result._replace(marks=result.marks | {mark})
        return result

    def _terms(self, eqn: Eqn, operands: list[Polynomial]) -> Terms | None:
        """`None` where the operation is not linear in a value that holds sums over rows."""
        if eqn.name == "stop_gradient" and not operands[0].holds_only_counts:
            return None  # It has the value of a sum, and would cancel one that has a derivative.
        if eqn.name in _PRODUCTS:
            return product(operands[0].terms, operands[1].terms)
        if all(x.is_plain for x in operands) and eqn.name not in _SAME_SUM and eqn.name != "div":
            return ONE
        if eqn.name == "div":
            inverse = operands[1].inverse()
            return None if inverse is None else product(operands[0].terms, inverse)
        if eqn.name == "integer_pow" and eqn.params["y"] == -1:
            return operands[0].inverse()
        if eqn.name.startswith("psum") and (count := operands[0].as_count) and count is not ROWS:
            fields = {"eqn": count.eqn, "last": count.last, "is_count": True, "is_shared": True}
            return power(self._factor(("shared", count), bag=count.bag, **fields))
        if eqn.name not in SUMS and eqn.name not in _SAME_SUM:
            return None
        is_float, first = eqn.results[0].is_float, int(eqn.name == "select_n")
        pairs = list(zip(operands, eqn.operands, strict=True))[first:]
        addends = [x for x, var in pairs if var.is_float == is_float or len(operands) == 1]
        if not all(x.is_plain or x in addends for x in operands):
            return None
        return frozenset().union(*(x.terms for x in addends))

    def _summed(
        self, eqn: Eqn, var: Var, operands: list[Polynomial], result: Polynomial
    ) -> Polynomial:
        """Takes in the sum over rows that an operation makes."""
        crossing = self._crossings[eqn]
        if not isinstance(crossing, Sum):
            return result.flawed(eqn)
        if eqn.name == "reduce_sum" and operands[0].value is not None:  # As in `ones(n).sum()`.
            return result._replace(terms=power(ROWS), rows=eqn.operands[0].size)
        is_data = not crossing.partial.perturbed_by & self._trained
        is_count = eqn.name == "reduce_sum" and result.is_plain and result.is_known and is_data
        if is_count:
            self.counted_by.setdefault(result.bag, []).append(crossing)
        factor = self._factor(("sum", result.bag) if is_count else var, eqn=eqn, masks=result.masks)
        return result._replace(terms=product(result.terms or ONE, power(factor)))

    def _counted(self, eqn: Eqn, result: Polynomial) -> Polynomial:
        """A sum without a derivative becomes a count once it is a scalar."""
        if eqn.name != "reduce_sum" or eqn.results[0].size != 1:
            return result
        total = self._factors.get(("sum", result.bag))
        if total is None or result.terms != power(total):
            return result
        fields = {"eqn": total.eqn, "last": eqn, "is_count": True, "bag": result.bag}
        return result._replace(terms=power(self._factor(("count", result.bag), **fields)))

    def _nested(self, eqn: Eqn, operands: list[Polynomial]) -> list[Polynomial]:
        """The results of a call, a loop or a branch."""
        twin = self._sizes.twins.eqns[eqn] if self._sizes.twins else eqn
        if eqn.name in constants.CALLS and len(eqn.graphs[0].inputs) == len(operands):
            results = self.read(eqn.graphs[0], operands)
            # A custom derivative may read the value of a total, whatever its function does.
            is_clear = "custom" not in eqn.name or all(x.holds_only_counts for x in operands)
            return results if is_clear else [result.flawed(eqn) for result in results]
        has_fixed_length = eqn.name == "scan" and eqn.params["length"] == twin.params["length"]
        if has_fixed_length and eqn not in self._crossings:
            return self._scan(eqn, operands)
        inside = [y for x in eqn.graphs for y in self.read(x, list(map(self.opaque, x.inputs)))]
        result = Polynomial.sum([*operands, *inside])
        is_plain = all(x.is_plain for x in [*operands, *inside])
        if eqn.name == "scan" and eqn not in self._crossings:  # A carry would go from row to row.
            is_plain &= not versions.scan_arity(eqn.traced)[1]
        result = result._replace(terms=ONE) if is_plain else result.flawed(eqn)
        return [result._replace(key=self._number(x), bag=self._number(x)) for x in eqn.results]

    def _scan(self, eqn: Eqn, operands: list[Polynomial]) -> list[Polynomial]:
        """The carry's terms are those of all turns, unless they keep growing."""
        (fixed, carried), (graph,) = versions.scan_arity(eqn.traced), eqn.graphs
        pairs = zip(graph.inputs[fixed:], operands[fixed:], strict=True)
        given = [self.opaque(var).with_terms_of([operand]) for var, operand in pairs]
        for _ in range(3):
            outputs = self.read(graph, [*operands[:fixed], *given])
            turns = zip(given[:carried], outputs, strict=False)
            carry = [old.with_terms_of([old, new]) for old, new in turns]
            if carry == given[:carried]:
                break
            given[:carried] = carry
        else:
            carry = [x if x.is_plain else x.flawed(eqn) for x in carry]
        is_known = all(operand.is_known for operand in operands)
        return [
            self.opaque(var).with_terms_of([result])._replace(is_known=is_known)
            for var, result in zip(eqn.results, [*carry, *outputs[carried:]], strict=True)
        ]


def _rounds(conversion: Eqn) -> bool:
    (old,), (new,) = conversion.operands, conversion.results
    return bool(new.aval.dtype == bool or (old.is_float and not new.is_float))


def _masks(eqn: Eqn, operands: list[Polynomial]) -> frozenset[int]:
    """The bags that make an operation's result 0 where they are all 0."""
    first, *others = operands or [Polynomial(ONE)]
    is_positive = eqn.name in ("gt", "ne") and others[0].value == 0
    if eqn.name in (*_PRODUCTS, "and"):
        return first.masks | others[0].masks
    if is_positive or eqn.name in _SAME_SUM or eqn.name in ("abs", "div", "integer_pow", "square"):
        return first.masks
    if eqn.name == "select_n" and others[0].value == 0:
        return first.masks | others[1].masks
    if eqn.name not in SUMS:
        return frozenset()
    addends = others if eqn.name == "select_n" else operands
    masks = [addend.masks for addend in addends if addend.value != 0]
    return frozenset.intersection(*masks) if masks else frozenset()
