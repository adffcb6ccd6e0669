"""Proving that a variable which goes on from batch to batch ends at the big batch's value.

It does if its update is its old value, merged with a reduction of the rows by the same operation,
as in `old + x.sum()` and `maximum(old, x.max())`. The big batch's plan shows where rows are
reduced, and a trace of one batch shows what else follows their number.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.sizes.dropping import is_cut_where_it_grows
from paxclip.optimizers._split.sizes.twins import Difference, Twins, does_the_same, pair


class Reduction(NamedTuple):
    """The primitives of one associative and commutative operation."""

    merges: Collection[str]
    of_rows: Collection[str]


SUM = Reduction(("add", "sub"), ("dot_general", "reduce_sum", "scatter-add"))
REDUCTIONS = (SUM, *(Reduction([x], [f"reduce_{x}"]) for x in ("max", "min", "or", "and")))
_SYNCED = "sum of the rows with REQUIRES_SUM_SYNC, as it must be under pmap"
_COPIES = ("convert_element_type", "copy", "name", "sharding_constraint", "stop_gradient")
_MOVES = ("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose")


class _Form(enum.Flag):
    """What is proved of an array. Under a sum, a zero is both plain and reduced."""

    UNKNOWN = 0
    PLAIN = enum.auto()
    """A batch has the big batch's value, or its own rows of that."""
    REDUCED = enum.auto()
    """Merging the batches' values gives the big batch's."""
    CHAINED = enum.auto()
    """It is the variable's old value, merged with any number of reduced ones."""


def flaw(
    update: Callable[..., list[jax.Array]],
    state: Mapping[str, jax.Array],
    batch: Sequence[jax.Array],
    length: int,
    chained: Mapping[int, Sequence[Reduction]],
) -> str | None:
    """Names a variable of `state` for which the proof fails, and the reason.

    `update` maps the state's arrays and the batch's to the next state. The places in `chained` go
    on from batch to batch, by one of the given reductions. The others move once for all batches.
    """
    rows = range(len(state), len(state) + len(batch))
    types = versions.types_of([*state.values(), *batch])
    problem = Problem(function=update, types=types, batch=rows)
    big = problem.resized(dict.fromkeys(rows, 0), length)
    if isinstance(traced := big.attempt(), Failure):
        return f"its variables cannot be read on more rows ({traced.error})"
    graph, twins = traced.graph, pair(traced.graph, problem.trace().graph, Fraction(1, length))
    if isinstance(twins, Difference):
        return f"its variables {twins}"
    plan = plans.make(big, traced, Layout(length))
    body = plans.steps(dataclasses.replace(plan.setting, grows=twins.grows), graph, plan.cuts)
    steps = [step for step, _ in body.walk()]
    planned = {step.eqn for step in steps}
    fitting = {
        eqn
        for eqn in twins.eqns
        if does_the_same(eqn, twins)
        and (eqn in planned or not any(map(twins.grows, eqn.operands)))
        and not (eqn.name == "iota" and eqn.params["dimension"] in twins.grows(eqn.results[0]))
    } - {x.eqn for x in steps if x.eqn and not is_cut_where_it_grows(x.eqn, x, twins, ())}
    crossing = {step.eqn for step in steps if step.recipe.crossings}

    def forms(reduction: Reduction, place: int | None) -> list[_Form]:
        places = range(len(graph.inputs))
        inputs = [_Form.UNKNOWN if at in chained else _Form.PLAIN for at in places]
        if place is not None:
            inputs[place] = _Form.CHAINED
        return _Reader(reduction, length, twins, fitting, crossing).read(graph, inputs)

    outputs = zip(state, graph.outputs, forms(SUM, None), strict=True)
    for place, (name, var, form) in enumerate(outputs):
        subject = f"{name} at {var.source.line()}" if var.source else name
        if place not in chained and _Form.PLAIN not in form:
            return f"{subject} reads the number of rows, or a variable that batches change"
        if place in chained and not any(
            _Form.CHAINED in forms(reduction, place)[place] for reduction in chained[place]
        ):
            kinds = "sum, maximum or minimum of the rows" if len(chained[place]) > 1 else _SYNCED
            return f"{subject} is no running {kinds}"
    return None


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Finds the forms of the big batch's arrays under one reduction."""

    reduction: Reduction
    length: int
    twins: Twins
    """The big batch's trace, and one batch's."""
    fitting: Collection[Eqn]
    """The operations that the plan runs just as one batch has them."""
    crossing: Collection[Eqn | None]

    def read(self, graph: Graph, inputs: Sequence[_Form]) -> list[_Form]:
        """The forms of a graph's outputs."""
        known = dict(zip(graph.inputs, inputs, strict=True))

        def form_of(var: Var) -> _Form:
            form = known[var] if var.value is None else self._constant(var)
            # Only a sum notices that it is given the same value by every batch.
            is_fixed = _Form.PLAIN in form and not self.twins.grows(var)
            return form | _Form.REDUCED if is_fixed and self.reduction is not SUM else form

        for eqn in graph.eqns:
            operands = list(map(form_of, eqn.operands))
            if eqn not in self.fitting:
                results = [_Form.UNKNOWN] * len(eqn.results)
            elif eqn.graphs:
                results = self._nested(eqn, operands)
            else:
                results = [self._result(eqn, operands)] * len(eqn.results)
            known.update(zip(eqn.results, results, strict=True))
        return list(map(form_of, graph.outputs))

    def _constant(self, var: Var) -> _Form:
        big, small = var.value, self.twins.vars[var].value
        if small is None or trees.is_traced(big) or trees.is_traced(small):
            return _Form.PLAIN if big is small else _Form.UNKNOWN
        if np.shape(big) == np.shape(small) and np.array_equal(big, small, equal_nan=var.is_float):
            return _Form.PLAIN if np.any(big) else _Form.PLAIN | _Form.REDUCED
        if var.shape or self.reduction is not SUM:
            return _Form.UNKNOWN
        tolerance = 1e-6 if var.is_float else 0
        counts_rows = math.isclose(big, self.length * float(small), rel_tol=tolerance)
        return _Form.REDUCED if counts_rows else _Form.UNKNOWN

    def _result(self, eqn: Eqn, operands: list[_Form]) -> _Form:
        if eqn in self.crossing:
            start, *rows = operands if eqn.name == "scatter-add" else (_Form.REDUCED, *operands)
            is_reduction = eqn.name in self.reduction.of_rows and _all(_Form.PLAIN, rows)
            return start & ~_Form.PLAIN if is_reduction else _Form.UNKNOWN
        form = _Form.PLAIN if _all(_Form.PLAIN, operands) else _Form.UNKNOWN
        if any(map(self.twins.grows, eqn.results)) or _truncates(eqn):
            return form
        if eqn.name in _COPIES:
            return operands[0]
        if self._is_reduced(eqn, operands):
            return form | _Form.REDUCED
        if eqn.name in self.reduction.merges:
            for old, new in [operands] if eqn.name == "sub" else [operands, operands[::-1]]:
                if _Form.CHAINED in old and _Form.REDUCED in new:
                    return _Form.CHAINED
        return form

    def _is_reduced(self, eqn: Eqn, operands: list[_Form]) -> bool:
        """Whether it makes no difference if the batches' values are merged before or after."""
        if self.reduction is SUM and eqn.name in ("div", "dot_general", "mul"):
            is_exact = eqn.name != "div" or eqn.results[0].is_float
            orders = [operands] if eqn.name == "div" else [operands, operands[::-1]]
            return is_exact and any(_Form.REDUCED in x and _Form.PLAIN in y for x, y in orders)
        names = [*_MOVES, *self.reduction.merges]
        names += ("neg", "psum", "reduce_sum") if self.reduction is SUM else self.reduction.of_rows
        return eqn.name in names and _all(_Form.REDUCED, operands)

    def _nested(self, eqn: Eqn, operands: list[_Form]) -> list[_Form]:
        if eqn.name == "remat2":
            return self.read(eqn.graphs[0], operands)
        if eqn.name == "scan":
            return self._scan(eqn, operands)
        outputs = [x for g in eqn.graphs for x in self.read(g, [_Form.PLAIN] * len(g.inputs))]
        is_plain = _all(_Form.PLAIN, [*operands, *outputs])
        return [_Form.PLAIN if is_plain else _Form.UNKNOWN] * len(eqn.results)

    def _scan(self, eqn: Eqn, operands: list[_Form]) -> list[_Form]:
        """Stacked layers each take their own slice of a variable, and return its next value."""
        num_fixed, num_carried = versions.scan_arity(eqn.traced)
        if eqn.params["length"] != self.twins.eqns[eqn].params["length"]:
            # Its turns are rows, which the body's shapes do not show. A carry would mix them.
            if num_carried:
                return [_Form.UNKNOWN] * len(eqn.results)
            return [form & _Form.PLAIN for form in self.read(eqn.graphs[0], operands)]
        fixed = [form & ~_Form.CHAINED for form in operands[:num_fixed]]
        carry = [form & _Form.PLAIN for form in operands[num_fixed : num_fixed + num_carried]]
        while True:
            outputs = self.read(eqn.graphs[0], fixed + carry + operands[num_fixed + num_carried :])
            kept = [before & after for before, after in zip(carry, outputs, strict=False)]
            if kept == carry:
                return carry + outputs[num_carried:]
            carry = kept


def _all(form: _Form, forms: Sequence[_Form]) -> bool:
    return all(form in other for other in forms)


def _truncates(eqn: Eqn) -> bool:
    if eqn.name != "convert_element_type" or eqn.results[0].is_float:
        return False
    return not np.can_cast(eqn.operands[0].aval.dtype, eqn.results[0].aval.dtype)
