"""Making a plan for a loss. It works on shapes alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax

from paxclip.optimizers._base import flags, versions
from paxclip.optimizers._split import draws, peak
from paxclip.optimizers._split.context import Setting, Wanted
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.graph import Graph, Var
from paxclip.optimizers._split.marked.marks import Marks, joined_calls
from paxclip.optimizers._split.problem import Failure, Problem, Traced, check_repeatable
from paxclip.optimizers._split.rules import partitioned
from paxclip.optimizers._split.sizes.scalars import Sizes
from paxclip.optimizers._split.steps import Body, Crossing, Join
from paxclip.optimizers._split.values import ValueInfo, met

_WIDE = ("complex128", "float64", "int64", "uint64")


def bits(positions: Collection[int]) -> int:
    """The set of the inputs at these positions, as `ValueInfo` holds it."""
    return sum(1 << position for position in set(positions))


@dataclasses.dataclass(frozen=True, eq=False)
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
    marks: Marks
    """The calls of `row_wise` functions at a piece's size, if the plan needs them."""
    _: dataclasses.KW_ONLY
    local: Collection[int] = ()
    """The inputs that hold only one replica's rows."""
    sizes: Sizes | None = None
    """What the loss's traces at other sizes show, if they have been made."""
    laws: Mapping[Var, Callable[[jax.Array], jax.Array]] = dataclasses.field(default_factory=dict)
    """The scalars that follow the rows that are kept."""
    obstacle: str | None = None
    """Why a sub-batch cannot be left out, if it cannot."""
    fewest: int = 1
    """Otherwise, how many sub-batches must be kept for the result to be proved."""
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    """What has been traced from it, for its next use."""

    @property
    def loss(self) -> ValueInfo:
        return self.body.infos[0]

    @property
    def has_effects(self) -> bool:
        return any(eqn.has_effects for eqn in self.traced.graph.eqns)

    def flags(self) -> "contextlib._GeneratorContextManager[None]":
        """A block, or a decorator, for its passes. They need 64 bits where the loss has them."""
        results = (var for eqn in self.traced.graph.walk() for var in eqn.results)
        dtypes = {getattr(var.aval, "dtype", None) for var in results}
        return flags.standard(x64=any(str(dtype) in _WIDE for dtype in dtypes))

    def input_types(self) -> list[versions.Aval]:
        """Those that one replica has."""
        types = [versions.within_shard(var.aval) for var in self.traced.graph.inputs]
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

    def why_marks_join(self) -> str | None:
        """A sentence on why the rows of a `row_wise` function are joined, if they are."""
        return self.marks.why_joined(self.traced.graph, self.body, self.layout.count)

    @functools.cached_property
    def memory(self) -> peak.Memory:
        """The likely size of the activations."""
        return peak.of(
            self.body,
            self.setting,
            data=bits(self.problem.data),
            read=-1 if self.has_effects else met(self.body.infos).depends_on,
            weights=self.weights,
        )

    @property
    def weights(self) -> list[Var]:
        """The inputs that make up the model."""
        inputs = enumerate(self.traced.graph.inputs)
        return [var for at, var in inputs if self.setting.weights & bits([at])]

    def taken(self) -> dict[int, Cut]:
        """The cuts of all inputs of which a piece is read."""
        body, positions = self.body, {var: at for at, var in enumerate(self.traced.graph.inputs)}
        slots = [slot for step in body.steps if not step.eqn for slot in step.results] + body.inputs
        return {positions[var]: cut for var, cut in slots if cut and var in positions}

    def groups(self) -> set[int]:
        """Into how many runs the cuts divide their dimensions. Pairs of halves have fewer."""
        slots = [slot for step, _ in self.body.walk() for slot in (*step.operands, *step.results)]
        return {var.shape[cut.dim] // cut.run for var, cut in slots + self.body.inputs if cut}


def steps(
    setting: Setting, graph: Graph, cuts: Mapping[int, Cut], apart: Collection[int] = ()
) -> Body:
    """Analyses a whole loss. The outputs `apart` stay in pieces, if they are in pieces."""
    inputs = _inputs(graph, cuts)
    wanted = [... if at in apart else None for at in range(len(graph.outputs))]
    while clashing := draws.clashing(graph, body := setting.body(graph, inputs, wanted)):
        setting = dataclasses.replace(setting, whole_draws=setting.whole_draws | clashing)
    if met(body.infos).is_exposed and not setting.joins_exposed:
        return steps(dataclasses.replace(setting, joins_exposed=True), graph, cuts, apart)
    return body


def _inputs(graph: Graph, cuts: Mapping[int, Cut]) -> list[ValueInfo]:
    return [
        ValueInfo(cuts.get(at), depends_on=1 << at, perturbed_by=1 << at if var.is_float else 0)
        for at, var in enumerate(graph.inputs)
    ]


def make(problem: Problem, traced: Traced, layout: Layout) -> Plan:
    """Finds the smallest group of adjacent rows with which the least is left whole."""
    if layout.count > 1:
        check_repeatable(traced.graph)
    rows = problem.rows
    sizes = range(problem.group_size, rows // layout.count + 1, problem.group_size)
    plans: list[Plan] = []
    for size in [n for n in sizes if problem.divides(layout.count, n)] or [1]:
        plan = in_groups(problem, traced, layout, size)
        if by_chance := _sized_by_chance(plan):
            maybe_batched = [at for at in problem.maybe_batched if at not in by_chance]
            problem = dataclasses.replace(problem, maybe_batched=maybe_batched)
            plan, plans = in_groups(problem, traced, layout, size), []
        if layout.count > 1 and any(joined_calls(traced.graph, plan.body)):
            plan = in_groups(problem, traced, layout, size, Marks.of(traced, of_one_piece(plan)))
        plans.append(plan)
        best = min(plans, key=lambda plan: (plan.memory.whole, len(plan.body.crossings)))
        # A cut that falls inside the loss's own groups makes fewer runs.
        if not best.joins() and min(best.groups(), default=rows) >= rows // size:
            break
    if layout.width > 1 and (best.marks.calls or not can_merge(traced.graph)):
        return dataclasses.replace(best, layout=dataclasses.replace(layout, width=1))
    return best


def can_merge(graph: Graph) -> bool:
    """What is traced at a piece's size runs at no other. That goes for `Marks` too."""
    return all(eqn.name != partitioned.NAME for eqn in graph.walk_with_derivatives())


def of_any_graph(graph: Graph, count: int, wanted: Wanted | None = None) -> tuple[Body, Setting]:
    """The steps that make the `wanted` pieces of the outputs, from inputs that are all whole."""
    positions = range(len(graph.inputs))
    setting = Setting(
        count=count,
        rows=count,
        weights=bits(positions),
        whole=graph.inputs,
        bits={at: 1 << at for at in positions},
        analyse=Marks().analyse,
    )
    return setting.body(graph, _inputs(graph, {}), wanted), setting


def in_groups(
    problem: Problem, traced: Traced, layout: Layout, size: int, marks: Marks | None = None
) -> Plan:
    """The plan that keeps each `size` adjacent rows together."""
    inputs, marks = traced.graph.inputs, marks or Marks()
    closure = [at for at in range(len(problem.types), len(inputs)) if inputs[at].shape]
    setting = Setting(
        count=layout.count,
        rows=problem.rows,
        group_size=size,
        weights=bits([at for at in [*problem.weights, *closure] if inputs[at].is_float]),
        overwritten=bits(problem.overwritten),
        whole={inputs[at] for at in problem.whole},
        bits={at: 1 << at for at in range(len(inputs))},
        analyse=marks.analyse,
    )
    cuts = {at: Cut(problem.row_dim(at), size) for at in [*problem.batch, *problem.maybe_batched]}
    cuts = {at: cut for at, cut in cuts.items() if cut.fits(inputs[at].aval, layout.count)}
    return Plan(problem, traced, layout, setting, cuts, steps(setting, traced.graph, cuts), marks)


def of_one_piece(plan: Plan) -> Traced | Failure:
    """The loss's trace at the size of a piece."""
    problem, count = plan.problem, plan.layout.count
    dims = {at: cut.dim for at, cut in plan.taken().items() if at < len(problem.types)}
    traced = problem.resized(dims, Fraction(1, count)).attempt()
    if isinstance(traced, Failure):  # An array that is read only after the join has no cut yet.
        unbatched = problem.dims(at for at in problem.unbatched_data if problem.types[at].shape)
        sizes = {at: problem.types[at].shape[dim] for at, dim in unbatched.items()}
        later = problem.dims(at for at, size in sizes.items() if size % problem.rows == 0)
        if later.keys() - dims.keys():
            return problem.resized(later | dims, Fraction(1, count)).attempt()
    return traced


def _sized_by_chance(plan: Plan) -> set[int]:
    """The inputs among `maybe_batched` that turn out to have no rows.

    The cut of such an array clashes with the rows'. It is a table that the rows look into, or the
    loss fails where it grows with them, as a frozen matrix does and a second tower's output not.
    """
    problem, batch = plan.problem, bits(plan.problem.batch)
    meet_rows = {
        step.eqn for step, _ in plan.body.walk() if any(x & batch for x in step.depends_on)
    }
    tables: set[int] = set()
    clashing: set[int] = set()
    for join in plan.body.joins:
        if not join.eqn or join.partial.depends_on & (batch | plan.setting.weights):
            continue
        sources = {at for at in problem.maybe_batched if join.partial.depends_on & bits([at])}
        if join.eqn.name == "gather" and join.var is join.eqn.operands[0]:
            tables |= sources
        elif join.eqn in meet_rows:
            clashing |= sources
    batched = set(problem.maybe_batched) - tables
    if clashing.isdisjoint(batched):
        return tables
    doubled = problem.resized(problem.dims([*problem.batch, *batched]), 2)
    return tables | clashing if isinstance(doubled.attempt(), Failure) else tables
