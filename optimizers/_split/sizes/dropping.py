"""Proving that a plan without a sub-batch gives the loss of the batch without its rows.

That holds if the loss's trace for fewer rows differs only in shapes and scalars, and if its pieces
are this plan's pieces. So every dimension that grows with the rows must be cut, and no piece may
know its place among the others.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split import constants
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.constants import Known
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var, needed
from paxclip.optimizers._split.plan import Plan, bits
from paxclip.optimizers._split.rules import derivatives, elementwise
from paxclip.optimizers._split.rules.randomness import ON_KEYS
from paxclip.optimizers._split.sizes import numbering, scalars
from paxclip.optimizers._split.sizes.numbering import Numbering
from paxclip.optimizers._split.sizes.twins import Twins, pair
from paxclip.optimizers._split.steps import Recipe, Step

INEXACT = "give exact=False, which takes each sub-batch for a batch of its own"
_ROW_BY_ROW = {*ON_KEYS, *elementwise.RULES}.union(
    "broadcast_in_dim iota random_gamma random_poisson squeeze transpose".split()
)
"""Rows keep their random draws, so a draw may tell them apart."""


def finished(plan: Plan, per_example: Collection[int] = (), *, joins_them: bool = False) -> Plan:
    """Adds what leaving a sub-batch out takes, or why none can be left out.

    The `per_example` outputs keep all rows. They stay in pieces, unless the plan `joins_them`.
    """
    kept_apart = () if joins_them else per_example
    problem, graph, taken = plan.problem, plan.traced.graph, plan.taken()
    dims = {at: cut.dim for at, cut in taken.items() if at < len(problem.types)}
    sizes = scalars.read(problem, dims, plan.layout.length, trusted(plan))
    data = {*problem.maybe_batched, *problem.unbatched_data, *plan.local}
    cuts = {at: cut for at, cut in taken.items() if at in data} | dict(plan.cuts)
    setting = dataclasses.replace(plan.setting, grows=sizes.grows)
    wholes = (var for step, _ in plan.body.walk() for var, cut in step.operands if not cut)
    if kept_apart or cuts != plan.cuts or any(map(sizes.grows, wholes)):
        body = plans.steps(setting, graph, cuts, kept_apart)
        plan = dataclasses.replace(plan, setting=setting, cuts=cuts, body=body)
    plan = dataclasses.replace(plan, sizes=sizes, fewest=sizes.fewest)

    needs_all = sizes.fewest == plan.layout.length
    why = misplacement(plan, per_example) or (needs_all and sizes.why_no_fewer)
    if not why and (eqn := _reader_of_other_rows(plan)):
        why = f"has a total that meets an array of the batch with other rows at {eqn.line()}"
    pinned = sizes.pinned(graph)
    laws = {var: law.at for var, law in sizes.laws.items() if var not in pinned}
    return dataclasses.replace(plan, laws=laws, obstacle=f"the loss {why}" if why else None)


def trusted(plan: Plan) -> set[Eqn]:
    """The operations that a smaller trace replaces, on the word of `row_wise`."""
    marked = [eqn for eqn in plan.traced.graph.walk() if eqn.name == ROW_WISE]
    inside = {eqn for region in marked for eqn in region.graphs[0].walk()}
    return inside - {step.eqn for step, _ in plan.body.walk()} if inside else inside


def misplacement(plan: Plan, per_example: Collection[int] = ()) -> str | None:
    """Why a piece depends on which pieces there are and on their order, if it does.

    The result is the rest of a sentence about the loss. Its `per_example` outputs may be gathered
    from all replicas, as Pax does under pmap.
    """
    graph = plan.traced.graph
    outputs = list(graph.outputs)
    for at in per_example:
        if (source := outputs[at].source) and source.name == "all_gather":
            outputs[at] = source.operands[0]
    sizes, eqns = plan.sizes, list(_needed(dataclasses.replace(graph, outputs=outputs)))
    assert sizes
    live, joined = set(eqns), {join.var for join in plan.body.joins}
    steps = [(step.eqn, step) for step, _ in plan.body.walk() if step.eqn and step.eqn in live]
    for eqn, step in steps:
        if any(var in joined and not cut for var, cut in step.operands):
            return f"joins rows at {eqn.line()}"
    if sizes.twins is None:
        return sizes.why_no_fewer
    for twins, numbers in sizes.numberings.items():
        for eqn, step in steps:
            if not is_cut_where_it_grows(eqn, step, twins, sizes.laws):
                return f"counts on all rows at {eqn.line()}"
            if not splits_derivative(eqn, step.recipe, twins):
                return f"has a custom derivative that goes by its rows' places at {eqn.line()}"
        reader = _reader_of_numbers(plan, live, twins, numbers)
        if reader := reader or _resized(eqns, numbers, sizes.laws):
            return f"uses its rows' numbers at {reader.line()}"
    return None


def _needed(graph: Graph) -> Iterator[Eqn]:
    """The operations that the outputs depend on. A print sees all rows in any case."""
    for eqn in needed(graph.eqns, graph.outputs, effects=False):
        yield eqn
        for inner in eqn.graphs:
            yield from _needed(inner)


def is_cut_where_it_grows(eqn: Eqn, step: Step, twins: Twins, laws: Collection[Var]) -> bool:
    """Whether the step is the one that the smaller batch would have."""
    for var, cut in (*step.operands, *step.results):
        if cut is None:
            if twins.grows(var) and not (step.recipe.bodies or _mixes_no_rows(eqn, twins)):
                return False
        elif twins.grows(var) != (cut.dim,) or not twins.is_proportional(var, cut.dim):
            return False
    if eqn.graphs and not step.recipe.bodies:  # It runs as it was traced.
        inside = [var for inner in eqn.walk() if inner is not eqn for var in inner.operands]
        if any(var in laws or twins.grows(var) for var in inside):
            return False
    twin, cuts = twins.eqns[eqn], [cut for _, cut in (*step.operands, *step.results) if cut]
    if eqn.name == "scan" and eqn.params["length"] != twin.params["length"]:
        return bool(cuts) and not step.recipe.bodies
    return _shifts(twin) == [
        (offset * twins.ratio if cuts and dim == cuts[0].dim else offset, rest)
        for dim, (offset, rest) in enumerate(_shifts(eqn))
    ]


def splits_derivative(eqn: Eqn, recipe: Recipe, twins: Twins) -> bool:
    """The same for a custom derivative's steps. Most are elementwise, and cost no trace."""
    steps = [step for body in recipe.derivative for step, _ in body.walk() if step.eqn]
    names = {inner.name for step in steps if step.eqn for inner in step.eqn.walk()}
    if names <= _ROW_BY_ROW | derivatives.RULES.keys() or versions.is_softmax(eqn.traced):
        return True
    calls = (derivatives.Call(x, recipe.moving) for x in (eqn, twins.eqns[eqn]))
    ours, theirs = (derivatives.with_axes(call.eqn, call.as_written) for call in calls)
    if len(ours) != len(theirs):
        return False
    pairs = (pair(*graphs, twins.ratio) for graphs in zip(ours, theirs, strict=True))
    return all(
        isinstance(half, Twins) and is_cut_where_it_grows(step.eqn, step, half, ())
        for body, half in zip(recipe.derivative, pairs, strict=True)
        for step, _ in body.walk()
        if step.eqn
    )


def _mixes_no_rows(eqn: Eqn, twins: Twins) -> bool:
    """Whether an operation may make all rows at once."""
    if eqn.name == "tile":
        return all(eqn.operands[0].shape[dim] == 1 for dim in twins.grows(eqn.results[0]))
    if eqn.name == "slice":  # Any key will do for a row.
        return bool(eqn.operands[0].source and eqn.operands[0].source.name in ON_KEYS)
    return eqn.name in _ROW_BY_ROW


def _shifts(eqn: Eqn) -> list[tuple[int, int]]:
    """How a slice or a padding moves each dimension: by whole strides, and by the rest or gaps."""
    if eqn.name == "pad":
        return [(low, between) for low, _, between in eqn.params["padding_config"]]
    starts = eqn.params["start_indices"] if eqn.name == "slice" else ()
    pairs = zip(starts, eqn.params.get("strides") or [1] * len(starts), strict=False)
    return [(start - start % stride, start % stride) for start, stride in pairs]


def _reader_of_numbers(plan: Plan, eqns: set[Eqn], twins: Twins, numbers: Numbering) -> Eqn | None:
    """An operation that gets other numbers in one piece than in another, or in the twin's."""
    steps: dict[Eqn | None, list[Step]] = {}
    for step, _ in plan.body.walk():
        steps.setdefault(step.eqn, []).append(step)
    replaced, count = trusted(plan), plan.layout.count
    for var, eqn in numbers.uses:
        if eqn not in eqns or eqn.name in ON_KEYS or numbers.outer.get(var, var).source in replaced:
            continue
        cuts = [dict(step.operands) for step in steps.get(eqn, ())]
        if not cuts or not all(_repeats(var, eqn, each, count, twins, numbers) for each in cuts):
            return eqn
    return None


def _repeats(
    var: Var, eqn: Eqn, cuts: Mapping[Var, Cut | None], count: int, twins: Twins, numbers: Numbering
) -> bool:
    """Whether an operand has the same piece everywhere. An index counts within its table's."""
    both, counts, cut = (var, twins.vars[var]), (count, int(count * twins.ratio)), cuts.get(var)

    def is_same(arrays: list[Known | None], table: Cut | None = None) -> bool:
        ours, theirs = (_piece(x, cut, n, table) for x, n in zip(arrays, counts, strict=True))
        return ours is not None and theirs is not None and np.array_equal(ours, theirs)

    dims = numbering.indexed_dims(eqn)
    if not dims or var is not eqn.operands[1]:
        return is_same([constants.value(x, numbers.outer) for x in both])
    table = cuts[eqn.operands[0]]
    columns = [[constants.column(x, at, numbers.outer) for x in both] for at in range(len(dims))]
    return all(
        is_same(column, table if table and table.dim == dim else None)
        for dim, column in zip(dims, columns, strict=True)
        if column[0] is not None  # The other columns come from the data.
    )


def _piece(array: Known | None, cut: Cut | None, count: int, table: Cut | None) -> Known | None:
    """The piece that all `count` sub-batches have, if they have the same."""
    if array is None or cut is None:
        return array
    shape, array = cut.piece(array.shape, count), constants.compact(array)
    if table:
        places = array.astype(np.int64)
        array = places // (table.run * count) * table.run + places % table.run
    if array.shape[cut.dim] == 1:
        return np.broadcast_to(array, shape)
    before, after = array.shape[: cut.dim], array.shape[cut.dim + 1 :]
    pieces = np.moveaxis(array.reshape(*before, -1, count, cut.run, *after), cut.dim + 1, 0)
    first = np.broadcast_to(pieces[0].reshape(*before, -1, *after), shape)
    return first if (pieces == pieces[0]).all() else None


def _resized(eqns: list[Eqn], numbers: Numbering, laws: Collection[Var]) -> Eqn | None:
    """Where the rows' numbers meet a scalar that would have to both stay and shrink."""
    numbered = numbers.numbered
    resized: set[Var] = set()
    for eqn in eqns:
        reads_law = any(numbers.outer.get(var, var) in laws for var in eqn.operands)
        if numbered.isdisjoint(eqn.results) and (reads_law or resized.intersection(eqn.operands)):
            resized.update(filter(laws.__contains__, eqn.operands))
            resized.update(filter(numbers.constants.__contains__, eqn.results))
    for eqn in filter(lambda each: numbered.intersection(each.results), eqns):
        if any(numbers.outer.get(var, var) in resized for var in eqn.operands):
            return eqn
    return None


def _reader_of_other_rows(plan: Plan) -> Eqn | None:
    """Where rows that are not cut meet a total, as the labels of images meet their tiles' sums."""
    whole = bits([at for at in plan.problem.unbatched_data if not plan.body.operands[at]])
    totals = sum({crossing.bit for crossing in plan.body.crossings})
    for step in plan.body.steps:
        is_whole = not any(step.recipe.operands) and not any(step.recipe.results)
        is_apart = any(inputs & whole and not inputs & totals for inputs in step.depends_on)
        if is_whole and is_apart and any(inputs & totals for inputs in step.depends_on):
            return step.eqn
    return None
