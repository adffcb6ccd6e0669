"""Putting a plan into words: its explanation, its warning, and its refusal."""

import dataclasses
import warnings
from collections.abc import Sequence

from paxclip.optimizers._base import trees
from paxclip.optimizers._split import steps
from paxclip.optimizers._split.plan import Plan

# Below this many bytes, only a model that runs whole is worth a warning.
_SMALL = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Crossing:
    """A place where a loss crosses rows.

    Attributes:
        line: The file and line.
        operation: JAX's name for the operation there.
        is_join: Whether the sub-batches' rows are put together. Otherwise only a total crosses.
        shape: The shape of the joined array, or of the total.
        is_needed: Whether the loss depends on it. Otherwise it serves a metric or the state.
        after_passes: How many passes through the model must have run before it is known.
    """

    line: str
    operation: str
    is_join: bool
    shape: tuple[int, ...]
    is_needed: bool
    after_passes: int

    def __str__(self) -> str:
        what = f"rows of shape {self.shape} are joined for" if self.is_join else "a total by"
        when = (
            f"known after pass {self.after_passes}" if self.after_passes else "from the data alone"
        )
        use = "" if self.is_needed else ", for outputs only"
        return f"{self.line}: {what} {self.operation}, {when}{use}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """The result of `explain`. Printing it gives the plan in words.

    Attributes:
        rows: The number of rows in the batch.
        num_sub_batches: How many sub-batches they are split into.
        group_size: How many adjacent rows stay in one sub-batch.
        passes: How often each sub-batch runs forward through the model. `max_passes` limits this.
        crossings: Each `Crossing`, in the order in which they become known.
        whole_share: The share of the loss's intermediate bytes that are not split, from 0 to 1.
        cannot_drop: Why an anomaly costs the whole step. `None` if it costs only its sub-batch.
        fewest: With fewer sound sub-batches than this, the step is lost in any case.
        why_no_fewer: What the loss does with fewer, if that sets the limit.
    """

    rows: int
    num_sub_batches: int
    group_size: int
    passes: int
    crossings: tuple[Crossing, ...]
    whole_share: float
    cannot_drop: str | None
    fewest: int = 1
    why_no_fewer: str | None = None

    def __str__(self) -> str:
        groups = f", in groups of {self.group_size} adjacent rows" if self.group_size > 1 else ""
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        cost = "An anomaly costs only its sub-batch."
        if self.cannot_drop:
            cost = f"An anomaly costs the step, because {self.cannot_drop}."
        elif self.fewest > 1:
            cost += f" A step needs {self.fewest} sound ones, as the loss {self.why_no_fewer}."
        lines = [
            f"{self.rows} rows run as {self.num_sub_batches} sub-batches{groups}.",
            f"The loss takes {passes} through the model.",
            f"{1 - self.whole_share:.0%} of its intermediate bytes are split.",
            cost,
            "These cross rows:" if self.crossings else "Nothing crosses rows.",
            *dict.fromkeys(f"  {crossing}" for crossing in self.crossings),
        ]
        return "\n".join(lines)


def line_of(crossing: steps.Crossing) -> str:
    """Where a crossing is."""
    return crossing.eqn.line() if crossing.eqn else "the loss's result"


def _shape(crossing: steps.Crossing) -> tuple[int, ...]:
    if isinstance(crossing, steps.Join):
        return crossing.var.shape
    return crossing.eqn.results[0].shape if crossing.eqn else ()


def explanation(plan: Plan, passes: int) -> Explanation:
    """Describes a plan."""
    crossings = [
        Crossing(
            line=line_of(crossing),
            operation=crossing.eqn.name if crossing.eqn else "return",
            is_join=isinstance(crossing, steps.Join),
            shape=_shape(crossing),
            is_needed=bool(crossing.bit & plan.loss.depends_on),
            after_passes=crossing.total.level.model,
        )
        for crossing in sorted(plan.body.crossings, key=lambda each: each.total.level)
    ]
    return Explanation(
        rows=plan.problem.rows,
        num_sub_batches=plan.layout.length,
        group_size=plan.setting.group_size,
        passes=passes,
        crossings=tuple(crossings),
        whole_share=plan.memory.whole_share,
        cannot_drop=plan.obstacle,
        fewest=plan.layout.length if plan.obstacle else plan.fewest,
        why_no_fewer=plan.sizes.why_no_fewer if plan.sizes else None,
    )


def check(plan: Plan, passes: int, max_passes: int, inexact: str) -> None:
    """Refuses a plan of too many passes, and warns of one that saves little.

    `inexact` says how the caller's user can have each sub-batch taken for a batch of its own.
    """
    if passes > max_passes:
        crossings = plan.crossings_of(plan.loss.depends_on)
        waits = [s for s in crossings if s.partial.depends_on & plan.setting.weights]
        lines = _lines([crossing for crossing in waits if crossing.total.level.model < passes])
        raise ValueError(
            f"The loss needs {passes} passes through the model, and max_passes={max_passes}. Each "
            f"pass waits for a result of the whole batch, as batch norm does, at {lines}. Give "
            f"max_passes={passes} to pay for them, or use layers that treat each row by itself, "
            f"such as group norm. To take each sub-batch for a batch of its own, {inexact}."
        )
    whole, _, unsplit = plan.memory
    if plan.layout.count > 1 and plan.memory.whole_share > 0.5 and (unsplit or whole > _SMALL):
        joins = sorted(
            plan.joins(range(len(plan.body.infos))), key=lambda crossing: crossing.total.level
        )
        if joins and joins[0].eqn:
            cause = f"the rows are joined for {joins[0].eqn.name} at {line_of(joins[0])}"
        else:
            cause = (
                f"the work at {unsplit.line() if unsplit else _lines(plan.body.crossings)} is whole"
            )
        way_on = "If that code treats each row by itself, wrap it in row_wise."
        warnings.warn(
            f"paxclip: the result is right, but {plan.memory.whole_share:.0%} of the loss's "
            f"memory is not split, because {cause}. {plan.why_marks_join() or way_on} "
            "explain prints the whole plan.",
            stacklevel=2,
        )


def _lines(crossings: Sequence[steps.Crossing]) -> str:
    return trees.listing(list(dict.fromkeys(map(line_of, crossings))), 3)
