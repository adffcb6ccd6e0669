"""Reading from a loss's plan why a mean over its sub-batches is not the big batch."""

from typing import NamedTuple

from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.sizes import dropping
from paxclip.optimizers._split.sizes.means import Coupled, OneSum, SumOfMeans
from paxclip.optimizers._window.sizing import Sizing

_EXACT = "leave exact=False out"


class Finding(NamedTuple):
    """The fields of an `AccumulationCheck` that does not match."""

    cause: str
    why: str
    remedy: str


OF_DROPPING = Finding(
    "dropping",
    "without a sub-batch, the gradient is not that of the batch without its rows",
    "remove any row_wise whose function counts its rows, or give on_anomaly='skip_window'",
)


def of_split_loss(sizing: Sizing) -> Finding:
    """Only what the plan cannot see, or cannot reproduce, makes a split loss differ."""
    plan = sizing.passes.plan
    for step, _ in plan.body.walk():
        if step.eqn and step.recipe.is_fresh and not step.recipe.bodies:
            return _random(step.eqn.line())
    for step, _ in plan.body.walk():
        if step.eqn and step.eqn.name == ON_TRUST:
            why = f"the row_wise function at {step.eqn.line()} does not treat each row by itself"
            return Finding("mixed examples", why, "remove row_wise")
    why = "the sub-batches' sums are rounded in another order, and the loss magnifies that"
    return Finding("rounding", why, "training needs no change; to compare, use float64")


def of_mean(sizing: Sizing, *, has_state: bool) -> Finding:
    """The likeliest of the causes that the plan shows. Those that are certain come first."""
    plan, kind = sizing.passes.plan, sizing.kind
    why = f"the loss {kind.why}"
    if (size := plan.setting.group_size) > plan.problem.group_size:
        why = f"the loss couples each {size} adjacent rows, which sub-batches pull apart"
        return Finding("split groups", why, f"{_EXACT}, or give group_size={size}")
    if isinstance(kind, Coupled):
        return Finding("mixed examples", why, _EXACT)
    if isinstance(kind, SumOfMeans):
        return Finding("several terms", why, _EXACT)
    if isinstance(kind, OneSum):
        remedy = f"{_EXACT}, or divide it and return the divisor as its weight"
        return Finding("summed loss", f"{why}, and sub-batches are averaged", remedy)
    if draws := [eqn for eqn in plan.traced.graph.walk() if eqn.name == "random_bits"]:
        return _random(draws[0].line())
    if misplacement := dropping.misplacement(plan):
        return Finding("mixed examples", f"the loss {misplacement}", _EXACT)
    if has_state and bool(kind.count) == sizing.has_weight:
        why = "the loss may read mutable state, which each sub-batch changes"
        return Finding("moving state", why, _EXACT)
    if kind.count:
        line = kind.count.scalar.line()
        why = f"the loss is divided by the count at {line}, which is not its weight"
        remedy = f"{_EXACT}, or return Loss(value, weight) with that count"
        return Finding("wrong weight", why, remedy)
    why = "the loss is a mean over a fixed number, and its weight varies"
    return Finding("wrong weight", why, f"{_EXACT}, or return the loss without a weight")


def _random(line: str) -> Finding:
    why = f"the sub-batches draw other numbers than the big batch at {line}"
    return Finding("randomness", why, "training needs no change; to compare, turn the draws off")
