"""Making a plan from which a sub-batch can be left out."""

import dataclasses
from collections.abc import Collection, Sequence
from fractions import Fraction

from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.plan import Plan, bits
from paxclip.optimizers._split.problem import Problem, Traced
from paxclip.optimizers._split.report import line_of
from paxclip.optimizers._split.sizes import twins as sizes

INEXACT = "give exact=False, which takes each sub-batch for a batch of its own"


def of_own_rows(problem: Problem, length: int, traced: Traced | None = None) -> Plan:
    """A first plan for the rows at hand."""
    return plans.make(problem, traced or problem.trace(length), Layout(length))


def finished(plan: Plan, *, kept_apart: Collection[int], guarded: Sequence[int]) -> Plan:
    """Finds out whether the outputs `guarded` can do without a sub-batch's rows."""
    problem, taken = plan.problem, plan.taken()
    given = {*problem.maybe_batched, *problem.unbatched_data, *plan.local}
    cuts = {at: cut for at, cut in taken.items() if at in given} | dict(plan.cuts)
    dims = {at: cut.dim for at, cut in taken.items() if at < len(problem.types)}

    def traced(times: int, over: int) -> Graph:
        count = plan.layout.count * min(times, over) // over
        return problem.resized(dims, Fraction(times, over)).trace(count).graph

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
    whole = bits([at for at in plan.problem.unbatched_data if not plan.body.operands[at]])
    totals = sum({crossing.bit for crossing in plan.body.crossings})
    for step in plan.body.steps:
        is_whole = not any(step.recipe.operands) and not any(step.recipe.results)
        is_apart = any(each & whole and not each & totals for each in step.depends_on)
        if is_whole and is_apart and any(each & totals for each in step.depends_on):
            return step.eqn
    return None
