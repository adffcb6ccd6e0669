"""Reading from a loss's plan why a mean over its sub-batches is not the big batch."""

from typing import NamedTuple

from paxclip.optimizers._split import report
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.values import met
from paxclip.optimizers._window.sizing import LOSS, Sizing

_EXACT = "leave exact=False out"


class Finding(NamedTuple):
    """The fields of an `AccumulationCheck` that does not match."""

    cause: str
    why: str
    remedy: str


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
    passes, plan = sizing.passes, sizing.passes.plan
    if (size := plan.setting.group_size) > plan.problem.group_size:
        why = f"the loss couples each {size} adjacent rows, which sub-batches pull apart"
        return Finding("split groups", why, f"{_EXACT}, or give group_size={size}")
    fed_back = plan.crossings_of(met(crossing.partial for crossing in passes.active).depends_on)
    mixing = [crossing for crossing in fed_back if crossing.total.level.model]
    mixing += plan.joins()
    mixing += [
        crossing
        for crossing in plan.body.crossings
        if crossing in sizing.read and crossing.total.level.model
    ]
    if mixing:
        return _mixed(report.line_of(mixing[0]))
    if draws := [eqn for eqn in plan.traced.graph.walk() if eqn.name == "random_bits"]:
        return _random(draws[0].line())
    if fed_back:
        return _mixed(report.line_of(fed_back[0]))
    line = report.line_of((sizing.counts or passes.active or plan.body.crossings)[0])
    is_divided = bool(sizing.counts) or passes.piece_program.reads([LOSS], passes.active).share
    if not is_divided:
        why = f"the loss is a sum over examples at {line}, and sub-batches are averaged"
        return Finding(
            "summed loss", why, f"{_EXACT}, or divide it and return the divisor as its weight"
        )
    if not sizing.has_one_divisor:
        why = f"the loss has terms with different divisors, one of them at {line}"
        return Finding("several terms", why, _EXACT)
    if has_state and bool(sizing.counts) == sizing.has_weight:
        why = "the loss may read mutable state, which each sub-batch changes"
        return Finding("moving state", why, _EXACT)
    if sizing.counts:
        why = f"the loss is divided by the count at {line}, which is not its weight"
        return Finding(
            "wrong weight", why, f"{_EXACT}, or return Loss(value, weight) with that count"
        )
    why = "the loss is a mean over a fixed number, and its weight varies"
    return Finding("wrong weight", why, f"{_EXACT}, or return the loss without a weight")


def _mixed(line: str) -> Finding:
    return Finding("mixed examples", f"a row's loss depends on the other rows at {line}", _EXACT)


def _random(line: str) -> Finding:
    why = f"the sub-batches draw other numbers than the big batch at {line}"
    return Finding("randomness", why, "training needs no change; to compare, turn the draws off")
