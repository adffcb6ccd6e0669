"""Making a plan from which a sub-batch can be left out."""

import dataclasses
from collections.abc import Collection, Sequence

from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split import sizes
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan, Problem, Traced, bits
from paxclip.optimizers._split.report import line_of
from paxclip.optimizers._split.sizes import brief

INEXACT = "give exact=False, which takes each sub-batch for a batch of its own"


def trace(problem: Problem, length: int) -> Traced:
    """Traces the loss on the rows at hand. It refuses one that takes only a sub-batch's."""
    try:
        return problem.trace(length)
    except Exception as error:
        if length > 1 and _for_a_sub_batch(problem, length):
            raise ValueError(
                f"The loss fails on the batch's {problem.rows} rows ({brief(error)}), and works "
                f"on a sub-batch's {problem.rows // length}: write it for the whole batch, or "
                f"{INEXACT}."
            ) from error
        raise


def of_own_rows(problem: Problem, length: int, traced: Traced | None = None) -> Plan:
    """A first plan for the rows at hand. It refuses a loss that was written for a sub-batch."""
    plan = plans.make(problem, traced or trace(problem, length), Layout(length))
    read, line = _rows_read(plan)
    if length > 1 and read < problem.rows:
        each = _for_a_sub_batch(problem, length)
        if each and _rows_read(each)[0] == each.problem.rows:
            raise ValueError(
                f"The loss reads {read} of the batch's {problem.rows} rows at {line}, and would "
                f"read all of a sub-batch's: write it for the whole batch, or {INEXACT}."
            )
    return plan


def _for_a_sub_batch(problem: Problem, length: int) -> Plan | None:
    """A plan for one sub-batch's rows, each in a piece of its own, if the loss takes them."""
    for inputs in ([*problem.batch, *problem.doubtful], problem.batch):
        try:
            small = problem.resized(dict.fromkeys(inputs, 0), 1, length)
            traced = small.trace(small.rows)
        except Exception:
            continue
        return plans.make(dataclasses.replace(small, group_size=1), traced, Layout(small.rows))
    return None


def _rows_read(plan: Plan) -> tuple[int, str]:
    """How many rows the loss reads, and where it picks them if it reads only some."""
    rows, graph = plan.problem.rows, plan.traced.graph
    cuts = {var: cut for step in plan.body.steps for var, cut in step.operands if cut}
    batch, line = {graph.inputs[at] for at in plan.problem.batch}, ""
    read: set[int] = set()
    waiting: list[Var] = [graph.outputs[0]]
    seen = set(waiting)
    while waiting:
        var = waiting.pop()
        if var in batch:
            return rows, ""
        if not (eqn := var.source):
            continue
        cut = cuts.get(eqn.operands[0]) if eqn.name == "slice" else None
        if cut and (size := eqn.operands[0].shape[cut.dim]) != var.shape[cut.dim]:
            strides = eqn.params["strides"] or [1] * len(var.shape)
            span = (eqn.params["start_indices"], eqn.params["limit_indices"], strides)
            read.update(at * rows // size for at in range(*(each[cut.dim] for each in span)))
            line = eqn.line()
        else:
            waiting += set(eqn.operands) - seen
            seen.update(eqn.operands)
    return len(read) or rows, line


def finished(plan: Plan, *, kept_apart: Collection[int], guarded: Sequence[int]) -> Plan:
    """Finds out whether the outputs `guarded` can do without a sub-batch's rows."""
    problem, taken = plan.problem, plan.taken()
    given = {*problem.doubtful, *problem.others, *plan.local}
    cuts = {at: cut for at, cut in taken.items() if at in given} | dict(plan.cuts)
    dims = {at: cut.dim for at, cut in taken.items() if at < len(problem.types)}

    def traced(times: int, over: int) -> Graph:
        count = plan.layout.count * min(times, over) // over
        return problem.resized(dims, times, over).trace(count).graph

    obstacle = None
    try:
        sizes.annotate(plan.traced.graph, problem.rows, plan.layout.length, traced)
    except sizes.UnclearError as error:
        obstacle = str(error)
    body = plans.steps(plan.setting, plan.traced.graph, cuts, kept_apart)
    plan = dataclasses.replace(plan, cuts=cuts, body=body, is_sized=not obstacle)
    if set(plan.local) - {at for at, cut in enumerate(plan.body.operands) if cut}:
        raise ValueError(
            f"The loss needs all replicas' rows of an argument at once: put it in the batch, or "
            f"{INEXACT}."
        )
    if joins := plan.joins(guarded):
        obstacle = f"the loss joins rows at {line_of(joins[0])}"
    elif not obstacle and (eqn := _reader_of_others(plan)):
        obstacle = f"a total meets an array of the batch with other rows at {eqn.line()}"
    elif not obstacle and (eqn := sizes.misfit(plan.body)):
        obstacle = f"the loss counts on all rows at {eqn.line()}"
    layout = dataclasses.replace(plan.layout, in_blocks=len(plan.groups()) < 2)
    return dataclasses.replace(plan, layout=layout, obstacle=obstacle)


def _reader_of_others(plan: Plan) -> Eqn | None:
    """Where rows that are not cut meet a total, as the labels of images meet their tiles' sums."""
    whole = bits([at for at in plan.problem.others if not plan.body.operands[at]])
    totals = sum({site.bit for site in plan.body.sites})
    for step in plan.body.steps:
        is_whole = not any(step.recipe.operands) and not any(step.recipe.results)
        is_apart = any(each & whole and not each & totals for each in step.reads)
        if is_whole and is_apart and any(each & totals for each in step.reads):
            return step.eqn
    return None
