"""Putting a plan into words: its explanation, its warning, and its refusal."""

import dataclasses
import warnings
from collections.abc import Sequence

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.memory import too_few_rows
from paxclip.optimizers._split import advice, steps
from paxclip.optimizers._split.plan import Plan

# Below this many bytes, only a model that runs whole is worth a warning.
SMALL = 2**20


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
class Tiles:
    """A head that runs in tiles of tokens.

    Attributes:
        line: The file and line of its product.
        shape: That of the logits of one sub-batch, which are never held whole.
        count: The number of tiles.
    """

    line: str
    shape: tuple[int, ...]
    count: int

    def __str__(self) -> str:
        return f"The logits of shape {self.shape} at {self.line} run in {self.count} tiles."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """The result of `explain`. Printing it gives the plan in words.

    Attributes:
        rows: The number of rows in the batch.
        num_sub_batches: How many sub-batches they are split into.
        group_size: How many adjacent rows stay in one sub-batch.
        passes: How often each sub-batch runs forward through the model. `max_passes` limits this.
        crossings: Each `Crossing`, in the order in which they become known.
        whole_share: The likely share of the activations' memory that is not split, from 0 to 1.
        cannot_drop: Why an anomaly costs the whole step. `None` if it costs only its sub-batch.
        fewest: With fewer sound sub-batches than this, the step is lost in any case.
        why_no_fewer: What the loss does with fewer, if that sets the limit.
        warning: Why the plan saves less than half of what K promises, and what to do. `None` if it
            saves more.
        tiles: The `Tiles` of each head that has any.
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
    warning: str | None = None
    tiles: tuple[Tiles, ...] = ()

    def __str__(self) -> str:
        groups = f", in groups of {self.group_size} adjacent rows" if self.group_size > 1 else ""
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        cost = "An anomaly costs only its sub-batch."
        if self.cannot_drop:
            cost = f"An anomaly costs the step, because {self.cannot_drop}."
        elif self.fewest > 1:
            cost += f" A step needs {self.fewest} sound ones, as the loss {self.why_no_fewer}."
        lines = [
            *([f"Warning: {self.warning}"] if self.warning else []),
            f"{self.rows} rows run as {self.num_sub_batches} sub-batches{groups}.",
            f"The loss takes {passes} through the model.",
            f"About {1 - self.whole_share:.0%} of its activations' memory is split.",
            *map(str, self.tiles),
            cost,
            "These cross rows:" if self.crossings else "Nothing crosses rows.",
            *dict.fromkeys(f"  {crossing}" for crossing in self.crossings),
        ]
        return "\n".join(lines)


def line_of(crossing: steps.Crossing) -> str:
    """Where a crossing is."""
    return crossing.eqn.line() if crossing.eqn else "the loss's result"


def explanation(
    plan: Plan, passes: int, warning: str | None, tiles: Sequence[Tiles]
) -> Explanation:
    """Describes a plan. The `warning` is that of `cost`."""
    crossings = [
        Crossing(
            line=line_of(crossing),
            operation=crossing.eqn.name if crossing.eqn else "return",
            is_join=isinstance(crossing, steps.Join),
            shape=advice.array_of(crossing).shape,
            is_needed=bool(crossing.bit & plan.loss.depends_on),
            after_passes=crossing.total.level.model,
        )
        for crossing in sorted(plan.body.crossings, key=lambda each: each.total.level)
        if plan.layout.count > 1  # One sub-batch runs as it was written.
    ]
    return Explanation(
        rows=plan.problem.rows,
        num_sub_batches=plan.layout.runs,
        group_size=plan.setting.group_size,
        passes=passes,
        crossings=tuple(crossings),
        whole_share=plan.memory.whole_share,
        cannot_drop=plan.obstacle if plan.layout.count > 1 else None,
        fewest=plan.layout.runs if plan.obstacle else -(-plan.fewest // plan.layout.width),
        why_no_fewer=plan.sizes.why_no_fewer if plan.sizes else None,
        warning=warning,
        tiles=tuple(tiles),
    )


def check(plan: Plan, passes: int, max_passes: int, inexact: str) -> None:
    """Refuses a plan of too many passes.

    `inexact` says how the caller's user can have each sub-batch taken for a batch of its own.
    """
    if passes > max_passes:
        crossings = plan.crossings_of(plan.loss.depends_on)
        waits = [s for s in crossings if s.partial.depends_on & plan.setting.weights]
        places = dict.fromkeys(line_of(x) for x in waits if x.total.level.model < passes)
        lines = trees.listing(list(places), 3)
        raise ValueError(
            f"The loss needs {passes} passes through the model, and max_passes={max_passes}. Each "
            f"pass waits for a result of the whole batch, as batch norm does, at {lines}. Give "
            f"max_passes={passes} to pay for them, or use layers that treat each row by itself, "
            f"such as group norm. To take each sub-batch for a batch of its own, {inexact}."
        )


def cost(plan: Plan, asked: int, batch: object = None) -> str | None:
    """Why a plan saves less than half of what `asked` sub-batches promise, if it does.

    That is half of the bytes, or half of the factor by which the peak would fall. For `batch`, see
    `advice.shared_rows`.
    """
    if asked == 1:
        return None
    memory, replicas = plan.memory, plan.layout.replicas
    for rows, devices in advice.shared_rows(plan, batch):
        if warning := too_few_rows(rows, devices, asked):
            return warning
    big, ours = (memory.whole + memory.pieces) / replicas, memory.peak(float(plan.layout.parts))
    promised, weights = big / asked, sum(var.nbytes for var in plan.weights)
    is_large = ours - promised > SMALL
    is_model_whole = memory.unsplit and memory.whole_share > 0.5
    loses_bytes = ours > (big + promised) / 2 and (is_large or is_model_whole)
    if not (loses_bytes or (is_large and ours + weights > 2 * (promised + weights))):
        return None
    if memory.whole < memory.pieces / plan.layout.count and plan.layout.length < asked:
        cause = f"its rows make only {plan.layout.length}. Use more rows, and shorter ones."
    else:
        cause = advice.cause(plan)
    return (
        f"the result is right, but the activations take about {ours / big:.0%} of the big batch's "
        f"memory, where {asked} sub-batches promise {1 / asked:.0%}, because {cause}"
    )


def warn(cost: str | None) -> None:
    """Gives the warning of `cost`, if there is one."""
    if cost:
        warnings.warn(f"paxclip: {cost} explain prints the whole plan.", stacklevel=2)
