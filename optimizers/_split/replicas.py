"""What a loss exchanges between replicas, and a plan whose batch is the rows of them all."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, needed
from paxclip.optimizers._split.plan import Plan, bits
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.rules import shapes
from paxclip.optimizers._split.run.pieces import PieceProgram
from paxclip.optimizers._split.sizes import dropping, order
from paxclip.optimizers._split.sizes.dropping import INEXACT


def exchanges(plan: Plan, axes: Axes) -> dict[Eqn, bool]:
    """The function's own collectives over `axes`, on more than its weights.

    Each comes with whether the loss needs it. The others serve only a metric or the state.
    """
    data, graph = bits(plan.problem.data), plan.traced.graph
    reading = {step.eqn for step, _ in plan.body.walk() if any(x & data for x in step.depends_on)}
    of_loss, is_needed = set(needed(graph.eqns, graph.outputs[:1], effects=False)), {}
    for outer in reversed(graph.eqns if axes else ()):
        _, *inside = outer.walk()
        is_opaque = outer in reading and reading.isdisjoint(inside)
        for eqn in outer.walk():
            if not eqn.named_axes.isdisjoint(axes) and (eqn in reading or is_opaque):
                is_needed[eqn] = outer in of_loss
    return is_needed


def _all_axes(eqn: Eqn) -> set[str]:
    """Also those of the operations inside it and in its derivative, less those that it binds."""
    inner = [each for x in (*eqn.graphs, *jax.tree.leaves(eqn.memo)) for each in x.eqns]
    bound = versions.Mapped.of(eqn.traced).axes if eqn.name == "shard_map" else ()
    return eqn.named_axes.union(*map(_all_axes, inner)).difference(bound)


def mixes_cotangents(plan: Plan, moving: Sequence[int]) -> bool:
    """Whether the way back adds up terms of replicas that may each scale their loss differently."""
    graph, moved = plan.traced.graph, bits(moving)
    inputs = [set(placement.varying_axes_of(var.aval)) for var in graph.inputs]
    of_loss = set(placement.varying_axes_of(graph.outputs[0].aval))
    if any(of_loss - inputs[at] for at in moving):
        return True
    are_equal = set().union(*inputs) - of_loss  # Only types can show that.
    on_the_way = [x.eqn for x in plan.body.steps if x.eqn and any(r & moved for r in x.depends_on)]
    return any(_all_axes(eqn) - are_equal for eqn in on_the_way)


def spanning(problem: Problem, local: dict[int, int], layout: Layout) -> Plan:
    """A first plan for the rows of all replicas. `local` has the dimension of each input's rows."""
    maybe_batched = [at for at in problem.maybe_batched if at in local]
    whole = dataclasses.replace(
        problem.resized(local, layout.replicas), maybe_batched=maybe_batched
    )
    traced = whole.attempt()
    if isinstance(traced, Failure):
        raise ValueError(
            f"The loss fails on all {whole.rows} rows of the {layout.replicas} replicas "
            f"({traced.error}): let it take any number of rows, and pass every array with rows "
            f"in the batch, even if it is state. Or {INEXACT}."
        )
    return dataclasses.replace(plans.make(whole, traced, layout), local=local)


def in_order(plan: Plan) -> Plan:
    """Lays a finished plan's pieces out so that the replicas' rows stand in the batch's order."""
    layout, groups = plan.layout, plan.problem.rows // plan.setting.group_size
    if set(plan.local) - {at for at, cut in enumerate(plan.body.operands) if cut}:
        raise ValueError(
            "The loss needs all replicas' rows of an argument at once: put it in the batch, or "
            f"{INEXACT}."
        )
    if layout.replicas == 1:
        return plan
    if reader := _reader_of_ids(plan):
        raise ValueError(
            f"The loss spans the replicas' rows, and at {reader.line()} it takes numbers from the "
            "batch for those of rows or segments, which may count within each replica or over all. "
            "Say which with a collective: pmean the loss, or psum the segments' totals. For "
            "classes, use one_hot. Or run it under jit without axis_name, where there is one "
            f"batch. Or {INEXACT}."
        )
    if not (regrouping := shapes.regrouping(plan.body, groups)):
        block = groups // layout.replicas
    elif (why := dropping.misplacement(plan)) or plan.body.joins:
        raise ValueError(
            f"The loss regroups the batch's rows at {regrouping.line()}, as pairs of halves do, so "
            f"the replicas' rows cannot keep their order, and it {why or 'returns rows in aux'}. "
            f"Run it under jit without axis_name, where there is one batch. Or {INEXACT}."
        )
    else:  # Nothing sees the order. In turns, each replica's halves lie in the batch's halves.
        block = 1
    return dataclasses.replace(plan, layout=dataclasses.replace(layout, block=block))


def _reader_of_ids(plan: Plan) -> Eqn | None:
    """Where numbers from the batch name rows, or the segments that the loss merges rows into."""
    if not (twins := plan.sizes and plan.sizes.twins):
        return None
    if plan.obstacle and (reader := order.reader_of_row_numbers(plan, twins, outputs=None)):
        return reader
    scatters = {x.eqn for x in plan.body.crossings if x.eqn and x.eqn.name.startswith("scatter")}
    return order.reader_of_row_numbers(plan, twins, totals=scatters) if scatters else None


def common_inputs(piece_program: PieceProgram) -> list[int]:
    """The inputs that one batch has one value of, so that the replicas must agree on them.

    Those are all that meet the totals, and any real scalar. It raises where they may be a second
    set of rows, or are known to differ. The caller must compare the others when they have values.
    """
    plan, problem = piece_program.plan, piece_program.plan.problem
    at_end, inputs = set(piece_program.reads([0]).inputs), plan.traced.graph.inputs
    scalars = {at for at, var in enumerate(inputs) if var.is_float and not var.shape}
    read = at_end | {at for at in scalars if plan.loss.depends_on >> at & 1}
    common = sorted(at for at in read - set(problem.whole) if not plan.body.operands[at])
    for at in common:
        differs = set(placement.varying_axes_of(inputs[at].aval)) & set(plan.layout.axes)
        if differs or at < len(problem.types):
            reader = next(eqn for eqn in plan.traced.graph.eqns if inputs[at] in eqn.operands)
            raise ValueError(
                f"The loss spans the replicas' rows, and at {reader.line()} it reads a value of "
                f"shape {inputs[at].shape} that may be one replica's own. If it comes from the "
                "batch's rows, compute it inside the loss. If all replicas have the same, close "
                "over it. If it is a second set of rows, write the loss with its own psum. Or "
                f"{INEXACT}."
            )
    return [at for at in common if not jnp.issubdtype(inputs[at].aval.dtype, jax.dtypes.extended)]
