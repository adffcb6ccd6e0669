"""Planning one window's loss. The core and Pax both come here."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, joining, memory, placement, trees, versions
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Scalar, Tree
from paxclip.optimizers._split import cuts, replicas, report, reuse, sharing
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.graph import Eqn
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.run.passes import Passes
from paxclip.optimizers._split.run.pieces import PieceProgram
from paxclip.optimizers._split.sizes import dropping, means, order
from paxclip.optimizers._window import reducers
from paxclip.optimizers._window.exact import ExactWindow, Finished
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.on_replicas import OnReplicas, loop_on
from paxclip.optimizers._window.sizing import Sizing


class Outputs(NamedTuple):
    """What the whole batch's loss returns. The loss and its weight are the first two arrays."""

    loss: jax.Array
    weight: Scalar | None
    """`None` where the loss declares none."""
    aux: Tree
    mutable: Tree
    per_example: Tree = None


class Roles(NamedTuple):
    """What a loss's inputs are to it. These are the fields of `Problem` that have these names."""

    batch: Sequence[int]
    weights: Sequence[int]
    maybe_batched: Sequence[int] = ()
    unbatched_data: Sequence[int] = ()
    row_dims: Sequence[int] = ()


@dataclasses.dataclass(kw_only=True)
class WholeLoss:
    """One window's loss. `batch` holds this replica's data."""

    loss_fn: Callable[[Tree, Sequence[jax.Array], Axes], Outputs]
    """Takes the weights, the batch, and the axes over which keys must differ."""
    loop: Loop
    weights: Tree
    batch: Sequence[jax.Array]
    overwritten: Overwritten
    roles: Roles | None = None
    """Those of the `arrays`. By default, all of the `batch` has rows."""
    replicas: Replicas | None = None
    """Those of a mesh, which are to sum their own rows. The default is those that types show."""
    is_apart: bool = False
    """Whether each replica has a loss of its own, even if that exchanges nothing."""
    has_forced_weight: bool = False
    """Whether every loss must return a weight. One that learns nothing may then return anything."""
    joins_per_example: bool = False
    """Whether each replica gets the per-example outputs of all that the loss spans."""

    def __post_init__(self) -> None:
        self._axes = self.loop.axes
        trained = placement.make_varying(jax.tree.map(jnp.asarray, self.weights), self._axes)
        self._trained = trees.gradients(trained)

    @property
    def arrays(self) -> Arrays:
        """The inputs of the `problem`."""
        return [*self._trained, *self.batch]

    def _function(self, apart: Axes, *inputs: jax.Array) -> Outputs:
        count = len(self._trained)
        weights = trees.with_gradients(self.weights, inputs[:count])
        outputs = self.loss_fn(weights, inputs[count:], apart)
        self.loop.placed.check_loss(outputs.loss)
        weight = outputs.weight
        outputs = outputs._replace(
            loss=placement.make_varying(placement.plain(outputs.loss), self._axes),
            weight=None if weight is None else trees.widen(weight * 1.0),
        )
        # A number such as `len(batch)` becomes an array, so that it shrinks with the rows.
        numeric: Outputs = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if trees.is_numeric(leaf) else leaf, outputs
        )
        return numeric

    def problem(self) -> Problem:
        count, flags = len(self._trained), self.overwritten.flags(self.weights)
        roles = self.roles or Roles(range(count, count + len(self.batch)), range(count))
        return Problem(
            function=functools.partial(self._function, self._axes if self.is_apart else ()),
            types=versions.types_of(self.arrays),
            **roles._asdict(),
            whole=range(count),
            overwritten=[at for at, flag in enumerate(flags) if flag],
            group_size=self.loop.group_size,
            tiling=self.loop.tiling,
        )

    def _first_plan(self, problem: Problem) -> Plan:
        length = self.loop.length
        plan = _of_own_rows(problem, length)
        if not self._axes or self.is_apart:
            return plan
        if replicas.exchanges(plan, self._axes):
            with_own_keys = functools.partial(self._function, self._axes)
            return _of_own_rows(dataclasses.replace(problem, function=with_own_keys), length)
        taken = plan.taken().items()
        local = {at: cut.dim for at, cut in taken if problem.batch[0] <= at < len(problem.types)}
        shared = Layout(length, exchange.count(self._axes), self._axes)
        return replicas.spanning(problem, local, shared)

    def plan(self, kept: Plans | None = None) -> Plan:
        """Plans the loss of all replicas' rows, or of this one's if the loss exchanges its own."""
        problem, length = self.problem(), self.loop.length
        self.loop.rows_of(self.batch[0], [problem.row_dim(len(self._trained))])
        if kept is None or self._axes:  # JAX keeps the trace of what runs on replicas.
            return self._finished(self._first_plan(problem))
        how = length, jax.tree.structure(problem.trace().results.positions)
        plan = kept.get(problem, how, lambda: self._finished(_of_own_rows(problem, length)))
        return reuse.attached(plan, problem)

    def _finished(self, first: Plan) -> Plan:
        per_example = jax.tree.leaves(first.traced.results.positions.per_example)
        plan = dropping.finished(first, per_example, joins_them=self.joins_per_example)
        return replicas.in_order(plan)

    def mean(self, length: int, *, is_replicated: bool) -> means.Mean:
        """What the loss of this one batch is a mean over. See `means.of_batch`."""
        whole = self.problem()
        problem = dataclasses.replace(whole, function=lambda *inputs: whole.function(*inputs)[:2])
        return means.of_batch(problem, self.arrays, length, is_replicated=is_replicated)

    def _only_for_metrics(self, plan: Plan) -> Eqn | None:
        """A collective of the function's own, if it has some and the loss needs none."""
        is_needed = {} if self.is_apart else replicas.exchanges(plan, self._axes)
        return None if any(is_needed.values()) else next(iter(is_needed), None)

    def is_needless(self, plan: Plan) -> bool:
        """Whether one plain pass over the batch does as well as the plan."""
        if plan.layout.count > 1 or self._only_for_metrics(plan):
            return False
        if has_weight(plan) or plan.has_effects:
            return True
        kind = means.of(plan)  # The plan serves only to find the loss's count.
        return not (kind.count and (self._axes or not isinstance(kind, means.Coupled)))

    def window(
        self,
        plan: Plan,
        max_passes: int,
        ways: Mapping[str, str] | None = None,
        scale: jax.Array | None = None,
    ) -> ExactWindow | OnReplicas:
        """The window that carries the plan out, on each replica where that is the same."""
        report.warn(report.cost(plan, self.loop.length))
        collective, loop = self._only_for_metrics(plan), self.loop
        if not self._axes and plan.layout.count > 1:
            plan = sharing.shared_out(plan, self.replicas)
        if on := plan.setting.replicas:
            loop = loop_on(on, loop)
        kind = means.of(plan)
        why = kind.why or (kind.count and kind.count.scaled_floor())
        if collective and (why := why or dropping.misplacement(plan)):
            raise ValueError(
                f"The collective at {collective.line()} serves only a metric or the state, and "
                "keeps the loss from spanning the replicas, whose losses do not average to the "
                f"batch's: the loss {why}. Remove the collective, as metrics span them too. Or "
                f"{dropping.INEXACT}."
            )
        with on.entered() if on else contextlib.nullcontext():
            passes = Passes(PieceProgram(plan), range(len(self._trained)))
            sizing = Sizing(
                passes,
                kind,
                loop.axes,
                has_weight=has_weight(plan) and bool(passes.active or not self.has_forced_weight),
                is_one_batch=bool(collective),
                is_shared_out=bool(on),
            )
        if plan.layout.count > 1:
            loop.placed.check_terms([passes.piece_program.totals[x] for x in passes.active])
            report.check(plan, passes.count(passes.read), max_passes, "give exact=False")
        inputs = [*self.arrays, *plan.traced.closure]
        is_spanning = plan.layout.replicas > 1 and not on
        common = replicas.common_inputs(passes.piece_program) if is_spanning else []
        aux = plan.traced.results.positions.aux
        chosen = zip(jax.tree.leaves(aux), reducers.chosen(aux, ways or {}), strict=True)
        by_position = {at: way for at, way in chosen if way and not plan.joins([at])}
        if by_position and plan.sizes and plan.sizes.why_no_fewer:
            raise ValueError(
                f"reduce needs each sub-batch's own aux, but the loss {plan.sizes.why_no_fewer}: "
                "leave reduce out, which gives the whole batch's aux, or give exact=False."
            )
        window = ExactWindow(
            loop=loop,
            passes=passes,
            sizing=sizing,
            inputs=inputs,
            common=[inputs[at] for at in common],
            weights=memory.on_device(self.weights),
            overwritten=self.overwritten,
            scale=scale,
            ways=by_position,
        )
        return OnReplicas(window, on) if on else window

    def explanation(self, window: ExactWindow | OnReplicas) -> report.Explanation:
        passes, cost = window.passes, report.cost(window.passes.plan, self.loop.length)
        return report.explanation(passes.plan, passes.count(passes.read), cost, passes.tiles())

    def own_outputs(self, plan: Plan, done: Finished) -> Outputs:
        """The outputs in their trees, as this replica's loss has them."""
        outputs: Outputs = plan.traced.results.filled(done.outputs)
        return outputs


def _of_own_rows(problem: Problem, length: int) -> Plan:
    return plans.make(problem, problem.trace(), Layout(length))


def has_weight(plan: Plan) -> bool:
    """Whether the loss declares its weight."""
    return plan.traced.results.positions.weight is not None


def stacked(
    sub_batches: Sequence[Arrays], make: Callable[[Arrays, int], WholeLoss]
) -> tuple[WholeLoss, Plan]:
    """Plans one big batch whose sub-batches are these, each given as its arrays with rows.

    `make` takes the big batch's arrays, and how many adjacent rows come from one batch.
    """
    stacks, made = [joining.stack(arrays, -1) for arrays in zip(*sub_batches, strict=True)], {}

    def joined(size: int) -> list[jax.Array]:
        return [cuts.interleaved(stack, Cut(0, size)) for stack in stacks]

    def plan_in_groups(size: int) -> Plan:
        whole = make(joined(size), size)
        made[plan := whole.plan()] = whole
        return plan

    plan = order.in_fitting_groups(plan_in_groups(1), plan_in_groups)
    if isinstance(plan, str):
        raise ValueError(
            f"The loss {plan}. To split one batch and join none, use mode='in_step'. To take each "
            "batch by itself, give exact=False."
        )
    made[plan].batch = joined(plan.setting.group_size)
    return made[plan], plan


def fitted() -> contextlib.AbstractContextManager[None]:
    """The scope for a layer that the caller has fitted to such a big batch, and vouches for."""
    scope: contextlib.AbstractContextManager[None] = jax.named_scope(order.FITTED)
    return scope
