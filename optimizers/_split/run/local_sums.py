"""Summing a split loss's gradient on each replica, so that it is all-reduced once and not K times.

That needs the batch's type to name the replicas' axes, and a second plan, with weights that are
each replica's own. Wherever that plan could mean something else, the first one stands, which is as
right.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import exchange, placement, trees, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.run import differentiable
from paxclip.optimizers._split.steps import Step

_ON_SCALARS = ("scatter", "select_and_scatter")
"""The operations whose inner program only combines two scalars, and is never evaluated."""


class _UnfitError(Exception):
    """Ends the trace of a replica whose plan turns out not to work there."""


def attempt(plan: Plan, problem: Problem, inputs: Arrays) -> Arrays | None:
    """The outputs of this call's `problem`, or `None` to run the plan as it is."""
    rows = problem.types[problem.batch[0]]
    if problem.overwritten or plan.has_effects or not versions.TRANSPOSES_TWICE:
        return None
    if plan.sizes:  # A replica's own plan would lack the cuts that other sizes have shown.
        return None
    if placement.varying_axes_of(rows):
        return _in_shard_map(plan, problem, inputs)
    if versions.shards(rows, problem.row_dim(problem.batch[0])) == 1:
        return None
    if _on_mesh not in plan.memo:
        plan.memo[_on_mesh] = _on_mesh(plan, inputs)
    function: Callable[[Arrays], Arrays] | None = plan.memo[_on_mesh]
    return function(inputs) if function else None


def _in_shard_map(plan: Plan, call: Problem, inputs: Arrays) -> Arrays | None:
    """The mark that makes a weight a replica's own has the all-reduce for its derivative."""
    problem, graph = plan.problem, plan.traced.graph
    axes = placement.varying_axes(inputs[problem.batch[0]])
    marked = [
        placement.make_varying(x, axes) if at in problem.weights and trees.is_gradient(x) else x
        for at, x in enumerate(inputs[: len(problem.types)])
    ]
    if all(new is old for new, old in zip(marked, inputs, strict=False)):
        return None
    types = versions.types_of(marked)
    problem = dataclasses.replace(problem, function=call.function, types=types, traces={})
    traced = problem.attempt()
    if isinstance(traced, Failure) or _meaning(traced.graph) != _meaning(graph):
        return None
    local = plans.make(problem, traced, plan.layout)
    outputs = differentiable.call(local, [*marked, *traced.closure])
    return [
        _common(output, placement.varying_axes_of(var.aval))
        for output, var in zip(outputs, graph.outputs, strict=True)
    ]


def _meaning(graph: Graph) -> tuple[list[tuple[str, list[Axes]]], list[bytes]]:
    """A derivative by a common weight is summed over the replicas, and one by their own is not.

    So the loss must neither take one itself, nor have a custom rule that was written for one.
    """

    def types(eqn: Eqn) -> list[Axes]:
        is_custom = eqn.name in versions.CUSTOM_VJPS
        return [placement.varying_axes_of(var.aval) for var in eqn.operands if is_custom]

    values = [var.value for eqn in graph.walk() for var in eqn.operands if not var.shape]
    numbers = [np.complex64(x) for x in values if x is not None and not isinstance(x, jax.Array)]
    casts = ("convert_element_type", "pvary")  # These come and go with the types.
    operations = [(eqn.name, types(eqn)) for eqn in graph.walk() if eqn.name not in casts]
    return operations, sorted(number.tobytes() for number in numbers)


def _common(value: jax.Array, differing: Axes) -> jax.Array:
    """Types a value as equal on all replicas, as it is except over the `differing` axes."""
    axes = tuple(axis for axis in placement.varying_axes(value) if axis not in differing)
    return exchange.agreed(value, axes)


def _on_mesh(plan: Plan, inputs: Arrays) -> Callable[[Arrays], Arrays] | None:
    """A function that runs each replica's rows apart, as sub-batches of the one big batch.

    Its derivative gives each replica an equal share of the cotangent, and sums their gradients.
    """
    first, dims = plan.problem.batch[0], plan.problem.dims(plan.cuts)
    sharding = placement.recent_jax.typeof(inputs[first]).sharding
    axes = placement.as_axes(sharding.spec[plan.problem.row_dim(first)])
    replicas = Replicas(sharding.mesh, axes)
    if not _shares_only_rows(plan, replicas.axes):
        return None

    @jax.jit
    def function(inputs: Arrays) -> Arrays:
        rows = {at: jnp.moveaxis(inputs[at], dim, 0) for at, dim in dims.items()}
        shared = {at: x for at, x in enumerate(inputs) if at not in plan.cuts}
        one_replica = functools.partial(_one_replica, plan, replicas)
        return replicas.run(one_replica, rows, shared, is_typed=False)[0]

    try:  # The rules may trace, so the replica's plan can be made only on the replica.
        jax.eval_shape(function, inputs)
    except _UnfitError:
        return None
    return function


def _shares_only_rows(plan: Plan, axes: Axes) -> bool:
    """Whether the rows are sharded over these axes, and no other input or output."""
    graph = plan.traced.graph
    types: Tree = [var.aval for var in (*graph.inputs, *graph.outputs)]
    for at, spec in enumerate(aval.sharding.spec for aval in types):
        if at in plan.cuts:
            if placement.as_axes(spec[plan.problem.row_dim(at)]) != axes:
                return False
        elif not {*axes}.isdisjoint(placement.as_axes([*spec, *spec.reduced])):
            return False  # It would have to be gathered.
    return all(eqn.name != "shard_map" for eqn in graph.walk())


def _one_replica(
    plan: Plan, replicas: Replicas, rows: dict[int, jax.Array], shared: dict[int, jax.Array]
) -> tuple[Arrays, None]:
    traced = plan.traced._replace(graph=plan.traced.graph.rewritten(versions.within_shard))
    problem = dataclasses.replace(plan.problem, whole=sorted(shared))
    layout = Layout(plan.layout.length, replicas.count, replicas.axes)
    local = plans.in_groups(problem, traced, layout, plan.setting.group_size)
    local = dataclasses.replace(local, local=problem.dims(rows))
    body = local.body
    keeps_rows = all(body.operands[at] for at in rows) and len(local.groups()) < 2
    # A custom derivative that clips would notice that it has only a share.
    needs_scale = any(info.needs_scale for info in body.infos)
    keeps_types = any(_keeps_types(step) for step, _ in body.walk())
    if body.joins or not keeps_rows or needs_scale or keeps_types:
        raise _UnfitError
    inputs = {at: jnp.moveaxis(x, 0, problem.row_dim(at)) for at, x in rows.items()} | shared
    return differentiable.call(local, [inputs[at] for at in sorted(inputs)]), None


def _keeps_types(step: Step) -> bool:
    """Whether it runs an inner program as that was traced, with the types of the whole mesh."""
    if step.eqn is None or step.recipe.bodies or step.eqn.name.startswith(_ON_SCALARS):
        return False
    has_program = any(hasattr(value, "eqns") for value in jax.tree.leaves(step.eqn.params))
    return has_program or bool(step.eqn.graphs)
