"""Making a plan for a loss. It works on shapes alone."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.analysis import analyse
from paxclip.optimizers._split.context import Setting
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.problem import Failure, Problem, Traced
from paxclip.optimizers._split.steps import Body, Crossing, Join
from paxclip.optimizers._split.values import ValueInfo, met


def bits(positions: Collection[int]) -> int:
    """The set of the inputs at these positions, as `ValueInfo` holds it."""
    return sum(1 << position for position in set(positions))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """How a loss runs in sub-batches."""

    problem: Problem
    traced: Traced
    layout: Layout
    setting: Setting
    cuts: Mapping[int, Cut]
    """Those that the inputs were given."""
    body: Body
    """The steps for one sub-batch."""
    local: Collection[int] = ()
    """The inputs that hold only one replica's rows."""
    is_sized: bool = False
    """Whether it is known how the loss's constants follow the number of rows."""
    obstacle: str | None = None
    """Why a sub-batch cannot be left out, if it cannot."""
    fewest: int = 1
    """Otherwise, how many sub-batches must be kept for the result to be proved."""
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)
    """What has been traced from it, for its next use."""

    @property
    def loss(self) -> ValueInfo:
        return self.body.infos[0]

    @property
    def has_effects(self) -> bool:
        return any(eqn.has_effects for eqn in self.traced.graph.eqns)

    def input_types(self) -> list[Any]:
        """Those that one replica has."""
        types = [var.aval for var in self.traced.graph.inputs]
        for at in self.local:
            cut = self.body.operands[at]
            shape = cut.piece(types[at].shape, self.layout.replicas) if cut else types[at].shape
            types[at] = versions.reshaped_type(types[at], shape)
        return types

    def crossings_of(self, reads: int) -> list[Crossing]:
        """The crossings in a set."""
        return [crossing for crossing in self.body.crossings if crossing.bit & reads]

    def joins(self, outputs: Sequence[int] = (0,)) -> list[Join]:
        """The joins that these outputs depend on."""
        reads = met(self.body.infos[at] for at in outputs).depends_on
        return [crossing for crossing in self.crossings_of(reads) if isinstance(crossing, Join)]

    @functools.cached_property
    def memory(self) -> "Memory":
        """The sizes of the arrays that the loss computes from the batch."""
        problem, whole, pieces = self.problem, 0, 0
        data = bits(problem.data)
        unsplit = None
        for (eqn, recipe, _, results, reads), repeats in self.body.walk():
            if recipe.bodies or not any(each & data for each in reads):
                continue
            whole += repeats * sum(var.nbytes for var, cut in results if not cut)
            pieces += repeats * sum(var.nbytes for var, cut in results if cut)
            is_layer = eqn and eqn.name in ("dot_general", "conv_general_dilated")
            if is_layer and not any(recipe.operands) and not all(each & data for each in reads):
                unsplit = unsplit or eqn
        return Memory(whole, pieces, unsplit)

    def taken(self) -> dict[int, Cut]:
        """The cuts of all inputs of which a piece is read."""
        body, positions = self.body, {var: at for at, var in enumerate(self.traced.graph.inputs)}
        slots = [slot for step in body.steps if not step.eqn for slot in step.results] + body.inputs
        return {positions[var]: cut for var, cut in slots if cut and var in positions}

    def groups(self) -> set[int]:
        """Into how many runs the cuts divide their dimensions. Pairs of halves have fewer."""
        slots = [slot for step, _ in self.body.walk() for slot in (*step.operands, *step.results)]
        return {var.shape[cut.dim] // cut.run for var, cut in slots + self.body.inputs if cut}


class Memory(NamedTuple):
    """Bytes, as the big batch would have them."""

    whole: int
    pieces: int
    unsplit: Eqn | None
    """The first layer of the model that runs on the whole batch, if one does."""

    @property
    def whole_share(self) -> float:
        return self.whole / (self.whole + self.pieces or 1)


def steps(
    setting: Setting, graph: Graph, cuts: Mapping[int, Cut], apart: Collection[int] = ()
) -> Body:
    """Analyses a whole loss. The outputs `apart` stay in pieces, if they are in pieces."""
    inputs = [
        ValueInfo(cuts.get(at), depends_on=1 << at, perturbed_by=var.is_float << at)
        for at, var in enumerate(graph.inputs)
    ]
    wanted = [... if at in apart else None for at in range(len(graph.outputs))]
    return setting.body(graph, inputs, wanted)


def make(problem: Problem, traced: Traced, layout: Layout) -> Plan:
    """Finds the smallest group of adjacent rows with which the least is left whole."""
    rows, aval = problem.rows, traced.graph.inputs[problem.batch[0]].aval
    sizes = range(problem.group_size, rows // layout.count + 1, problem.group_size)
    made: list[Plan] = []
    for size in [n for n in sizes if Cut(0, n).fits(aval, layout.count)] or [1]:
        made.append(in_groups(problem, traced, layout, size))
        if (maybe_batched := _with_rows(made[-1])) != list(problem.maybe_batched):
            problem = dataclasses.replace(problem, maybe_batched=maybe_batched)
            made = [in_groups(problem, traced, layout, size)]
        best = min(made, key=lambda each: each.memory.whole)
        # A cut that falls inside the loss's own groups makes fewer runs.
        if not best.joins() and min(best.groups(), default=rows) >= rows // size:
            break
    return best


def in_groups(problem: Problem, traced: Traced, layout: Layout, size: int) -> Plan:
    """The plan that keeps each `size` adjacent rows together."""
    inputs, cut = traced.graph.inputs, Cut(0, size)
    closure = [at for at in range(len(problem.types), len(inputs)) if inputs[at].shape]
    setting = Setting(
        count=layout.count,
        rows=problem.rows,
        group_size=size,
        weights=bits([at for at in [*problem.weights, *closure] if inputs[at].is_float]),
        overwritten=bits(problem.overwritten),
        whole={inputs[at] for at in problem.whole},
        bits={at: 1 << at for at in range(len(inputs))},
        analyse=analyse,
    )
    with_rows = [*problem.batch, *problem.maybe_batched]
    cuts = {at: cut for at in with_rows if cut.fits(inputs[at].aval, layout.count)}
    body = steps(setting, traced.graph, cuts)
    return Plan(
        problem=problem, traced=traced, layout=layout, setting=setting, cuts=cuts, body=body
    )


def _with_rows(plan: Plan) -> list[int]:
    """The doubtful inputs, less those whose size turns out to be chance.

    The cut of such an array clashes with the rows'. It is a table that the rows look into, or the
    loss fails where it grows with them, as a frozen matrix does and a second tower's output not.
    """
    problem, batch, tables, clashing = plan.problem, bits(plan.problem.batch), 0, 0
    meet_rows = {
        step.eqn for step, _ in plan.body.walk() if any(x & batch for x in step.depends_on)
    }
    for crossing in plan.body.crossings:
        if (
            isinstance(crossing, Join)
            and crossing.eqn
            and not crossing.partial.depends_on & (batch | plan.setting.weights)
        ):
            is_table = crossing.eqn.name == "gather" and crossing.var is crossing.eqn.operands[0]
            tables |= crossing.partial.depends_on * is_table
            clashing |= crossing.partial.depends_on * (crossing.eqn in meet_rows)
    rest = [at for at in problem.maybe_batched if not tables >> at & 1]
    if clashing & bits(rest):
        doubled = problem.resized(dict.fromkeys([*problem.batch, *rest], 0), 2)
        if isinstance(doubled.attempt(plan.layout.count), Failure):
            return [at for at in rest if not clashing >> at & 1]
    return rest
