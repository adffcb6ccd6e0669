"""Making one big batch of several batches, so that each of them is one of its sub-batches.

The batches take turns, each with a group of adjacent rows. A loss was written for one batch, so
whatever it assumes of its rows' places must still hold in the big one. At each batch's rows, an
array that is computed from those places must repeat the one batch's, or name the same rows.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split import constants, outlines
from paxclip.optimizers._split.constants import Known
from paxclip.optimizers._split.graph import Eqn, Graph, Var, needed
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.rules import derivatives
from paxclip.optimizers._split.rules.elementwise import COMPARISONS
from paxclip.optimizers._split.sizes import dropping, numbering
from paxclip.optimizers._split.sizes.numbering import Numbering
from paxclip.optimizers._split.sizes.twins import Twins, at_ratio, pair

FITTED = "paxclip_fitted"
"""The profiler's scope around a layer that has been fitted to the big batch, such as a pipeline."""
_CARRY_NUMBERS = frozenset(
    """abs add and broadcast_in_dim ceil clamp concatenate convert_element_type copy div floor max
    min mul neg or pad pvary rem reshape rev round select_n sharding_constraint slice squeeze
    split stack stop_gradient sub tile transpose unstack xor""".split()
)
"""These do so in floats too."""


def in_fitting_groups(plan: Plan, in_groups: Callable[[int], Plan]) -> Plan | str:
    """The plan with the smallest groups that keep the loss's meaning, or else why none does.

    `plan` is the big batch's, and `in_groups` plans it again with a least size of group.
    """
    length, rows = plan.layout.length, dict.fromkeys(plan.problem.batch, 0)
    if length == 1 or (not plan.obstacle and plan.sizes and not plan.sizes.why_no_fewer):
        return plan  # Each of its pieces has been shown to be one batch's program.
    # Very few rows have a simpler trace, so twice as many may have to do.
    candidates = (
        at_ratio(plan.problem, rows, ratio) for ratio in (Fraction(1, length), Fraction(2))
    )
    if not (twins := next((each for each in candidates if isinstance(each, Twins)), None)):
        return (
            f"may depend on its rows' places, and {plan.sizes and plan.sizes.why_no_fewer}, so it "
            f"may not hold for a window of {length} batches"
        )
    if eqn := reader_of_row_numbers(plan, twins):
        return (
            f"takes numbers from the batch for row numbers at {eqn.line()}, and those would name "
            f"other rows in a window of {length} batches"
        )
    numbers = numbering.of(twins, _of_loss(plan))
    batch_size, least = plan.problem.rows // length, plan.setting.group_size
    for size in (n for n in range(least, batch_size + 1, least) if batch_size % n == 0):
        grouped = plan if size == least else in_groups(size)
        misfit = _rearrangement(plan, grouped, twins, numbers) or _misfit(grouped, twins, numbers)
        if not (misfit := misfit or _misfit_derivative(plan, grouped, twins)):
            return grouped
        eqn = eqn or misfit
    return (
        f"depends on its rows' places at {eqn.line() if eqn else 'its end'}, and no order of a "
        f"window's {length} batches keeps what that means in each"
    )


def _of_loss(plan: Plan, outputs: int | None = 1) -> list[Eqn]:
    """The operations behind the first outputs, less those that someone vouches for."""
    graph, trusted = plan.traced.graph, dropping.trusted(plan)

    def walk(eqns: list[Eqn]) -> Iterator[Eqn]:
        for eqn in eqns:
            if eqn not in trusted and all(scope.name != FITTED for scope in eqn.scopes.stack):
                yield eqn
                for inner in eqn.graphs:
                    yield from walk(inner.eqns)

    return list(walk(needed(graph.eqns, graph.outputs[:outputs])))


def _rearrangement(plan: Plan, grouped: Plan, twins: Twins, numbers: Numbering) -> Eqn | None:
    """An operation that goes by the rows' order, and that `grouped` does not keep to one batch."""
    # Each plan may have a trace of its own.
    same = dict(zip(plan.traced.graph.walk(), grouped.traced.graph.walk(), strict=True))
    steps = {step.eqn: step for step, _ in grouped.body.walk()}
    for eqn in _of_loss(plan):
        if not (dims := _dims_in_order(eqn, twins, numbers)):
            continue
        step = steps.get(same[eqn])
        cut_dims = {cut.dim for _, cut in step.operands[:1] if cut} if step else set()
        is_proportional = eqn.name not in ("pad", "slice", "split") or all(
            twins.is_proportional(var, dim) for var in eqn.results for dim in dims
        )
        if not (is_proportional and dims <= cut_dims):
            return eqn
    return None


def _misfit_derivative(plan: Plan, grouped: Plan, twins: Twins) -> Eqn | None:
    """A call whose custom derivative goes by the rows' places, which its function need not show."""
    recipes = {step.eqn: step.recipe for step, _ in plan.body.walk() if step.recipe.bodies}
    for eqn in filter(outlines.is_custom, _of_loss(plan)):
        if not any(map(twins.grows, eqn.operands)) or versions.is_softmax(eqn.traced):
            continue
        if eqn in recipes and not recipes[eqn].derivative:  # Nothing takes it.
            continue
        is_split = eqn in recipes and dropping.splits_derivative(eqn, recipes[eqn], twins)
        for ours, theirs in zip(*map(derivatives.halves, (eqn, twins.eqns[eqn])), strict=False):
            if not isinstance(half := pair(ours, theirs, twins.ratio), Twins):
                if plan.problem.rows * twins.ratio > 1:  # JAX traces a single row in its own way.
                    return eqn
                continue
            # As a call's, the results that hold numbers count as uses. Those may be residuals.
            call = dataclasses.replace(eqn, operands=[], graphs=[ours])
            numbers = numbering.of(half, list(call.walk()))
            is_ordered = any(_dims_in_order(inner, half, numbers) for inner in half.eqns)
            if (is_ordered and not is_split) or _misfit(grouped, half, numbers):
                return eqn
    return None


def _dims_in_order(eqn: Eqn, twins: Twins, numbers: Numbering) -> set[int]:
    """The dimensions of rows in the first operand along which an operation goes by position."""
    if not eqn.results or numbers.constants.issuperset(eqn.operands):
        return set()
    source, result, params = eqn.operands[0], eqn.results[0], eqn.params
    dims = set(twins.grows(source))
    if eqn.name in ("dynamic_slice", "pad", "slice", "split"):
        return {dim for dim in dims if source.shape[dim] != result.shape[dim]}
    if eqn.name == "rev":
        return dims & set(params["dimensions"])
    if eqn.name.startswith("cum"):
        return dims & {params["axis"]}
    if eqn.name == "reshape":  # Merging dimensions pairs no rows.
        least = min((result.shape[dim] for dim in twins.grows(result)), default=0)
        return {dim for dim in dims if source.shape[dim] > least}
    return dims & {
        dim
        for var, dim in numbering.indices(eqn)
        if var in numbers.constants and var not in numbers.numbered
    }


def _misfit(plan: Plan, twins: Twins, numbers: Numbering) -> Eqn | None:
    """A use of the rows' numbers that changes its meaning in the groups of `plan`."""
    runs: dict[int, set[int]] = {}
    for step, _ in plan.body.walk():
        for var, cut in (*step.operands, *step.results):
            if cut:
                runs.setdefault(var.shape[cut.dim], set()).add(cut.run)
    group, rows = plan.setting.group_size, plan.problem.rows
    for size in {var.shape[dim] for var in twins.vars for dim in twins.grows(var)}:
        runs.setdefault(size, {group, max(size * group // rows, 1)})
    for used, eqn in numbers.uses:
        for var in numbers.parts(used):
            ours, theirs = (constants.value(x, numbers.outer) for x in (var, twins.vars[var]))
            if ours is None or theirs is None or not _fits(ours, theirs, twins.grows(var), runs):
                return eqn
    return None


def _fits(ours: Known, theirs: Known, dims: Sequence[int], runs: Mapping[int, set[int]]) -> bool:
    """`runs` has, for each size of dimension, how many adjacent elements may be one batch's."""
    small, big = sorted((ours, theirs), key=np.size)
    if not dims:
        return bool(np.array_equal(small, big))
    length = big.shape[dims[0]] // small.shape[dims[0]]
    is_index = np.issubdtype(small.dtype, np.integer)
    table = min((size for size in runs if is_index and size > ours.max(initial=0)), default=None)
    meanings = [[small] * length]
    for run in runs[table] if table else ():
        meanings.append([_in_big(small, run, length, at) for at in range(length)])
    for choice in itertools.product(*(runs[ours.shape[dim]] for dim in dims)):
        cuts = dict(zip(dims, choice, strict=True))
        if all(
            small.shape[dim] % run == 0 and small.shape[dim] * length == big.shape[dim]
            for dim, run in cuts.items()
        ):
            batches = [_of_batch(big, cuts, length, at) for at in range(length)]
            if any(all(map(np.array_equal, batches, meaning)) for meaning in meanings):
                return True
    return False


def _in_big(places: Known, run: int, length: int, batch: int) -> Known:
    """Where these places of one batch lie in the big one."""
    numbers = places.astype(np.int64)
    return np.asarray((numbers // run * length + batch) * run + numbers % run)


def _of_batch(big: Known, runs: Mapping[int, int], length: int, batch: int) -> Known:
    for dim, run in runs.items():
        places = _in_big(np.arange(big.shape[dim] // length), run, length, batch)
        big = big.take(places.astype(np.int64), dim)
    return big


def reader_of_row_numbers(
    plan: Plan, twins: Twins, outputs: int | None = 1, totals: Collection[Eqn | None] = ()
) -> Eqn | None:
    """Where numbers from the batch index rows or these `totals`, or meet the rows' numbers."""
    eqns = _of_loss(plan, outputs)
    numbers = numbering.of(twins, eqns)
    needed, from_data = set(eqns), {plan.traced.graph.inputs[at] for at in plan.cuts}
    for eqn in filter(needed.__contains__, _following(plan.traced.graph, from_data, numbers)):
        has_numbers = any(x in numbers.numbered and not x.is_of(bool) for x in eqn.operands)
        is_compared = has_numbers and eqn.name in (*COMPARISONS, "sub")
        if is_compared or any(
            column in from_data and (dim in twins.grows(eqn.operands[0]) or eqn in totals)
            for column, dim in numbering.indices(eqn)
        ):
            return eqn
    return None


def _following(graph: Graph, marked: set[Var], numbers: Numbering) -> Iterator[Eqn]:
    """Marks what arithmetic makes of the marked numbers, and yields their readers."""
    for eqn in graph.eqns:
        for inner, passed in eqn.calls():
            marked.update(inside for inside, outside in passed.items() if outside in marked)
            yield from _following(inner, marked, numbers)
            pairs = zip(eqn.results, inner.outputs, strict=False)
            marked.update(outside for outside, inside in pairs if inside in marked)
        if eqn.graphs or marked.isdisjoint(eqn.operands):
            continue
        if eqn.name == "add" and any(_is_row_start(var, numbers) for var in eqn.operands):
            continue
        if eqn.name in ("gather", "sort", "top_k"):  # The last two also give places, which are new.
            pairs = zip(eqn.operands, eqn.results, strict=False)
            marked.update(result for operand, result in pairs if operand in marked)
        if eqn.name in _CARRY_NUMBERS:
            marked.update(eqn.results)
        elif not eqn.name.startswith(("arg", "cum", "sort", "top_k")):
            marked.update(x for x in eqn.results if x.is_of(np.integer))
        yield eqn


def _is_row_start(var: Var, numbers: Numbering) -> bool:
    """Whether it is `arange(rows) * width`. What is added to that is a column, and no row."""
    while var.source and var.source.name in ("broadcast_in_dim", "pvary", "reshape"):
        var = var.source.operands[0]
    return var in numbers.numbered and bool(var.source and var.source.name == "mul")
