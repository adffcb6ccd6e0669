"""Summing a split loss's gradient on each replica, so that it is all-reduced once and not K times.

That needs the batch's type to name the replicas' axes, and a second plan, with weights that are
each replica's own. Wherever that plan fails or could mean something else, the first one stands,
which is as right.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from paxclip.optimizers._base import exchange, placement, trees, versions
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem
from paxclip.optimizers._split.run import differentiable


class _UnfitError(Exception):
    """The loss cannot be summed on each replica."""


def _require(condition: Any) -> None:
    if not condition:
        raise _UnfitError


def attempt(plan: Plan, problem: Problem, inputs: Sequence[Any]) -> Any:
    """The outputs of the plan's `function`, or `None` to run the plan as it is."""
    function = problem.function
    rows = plan.problem.types[plan.problem.batch[0]]
    if plan.problem.overwritten or plan.has_effects or not versions.TRANSPOSES_TWICE:
        return None
    if placement.varying_axes_of(rows):
        local = _tried(functools.partial(_in_shard_map, plan, function), inputs)
    elif versions.shards(rows, 0) > 1:
        if _on_mesh not in plan.memo:
            plan.memo[_on_mesh] = _tried(functools.partial(_on_mesh, plan), inputs)
        local = plan.memo[_on_mesh]
    else:
        return None
    return local and local(inputs)


def _tried(function: Callable[[Any], list[Any]], inputs: Sequence[Any]) -> Any:
    """The function under `jit`, if it and its derivative can be traced."""
    jitted = jax.jit(function)

    def floats(moved: list[Any]) -> list[Any]:
        return trees.gradients(jitted(trees.with_gradients(inputs, moved)))

    def there_and_back() -> Any:
        outputs, back = jax.vjp(floats, trees.gradients(inputs))
        return back(outputs)

    try:
        jax.eval_shape(there_and_back)
    except Exception:
        return None
    return jitted


def _in_shard_map(plan: Plan, function: Any, inputs: Sequence[Any]) -> list[Any]:
    """The mark that makes a weight a replica's own has the all-reduce for its derivative."""
    problem, graph = plan.problem, plan.traced.graph
    axes = placement.varying_axes(inputs[problem.batch[0]])
    own = [
        placement.make_varying(x, axes) if at in problem.weights and trees.is_gradient(x) else x
        for at, x in enumerate(inputs[: len(problem.types)])
    ]
    _require(any(x is not y for x, y in zip(own, inputs, strict=False)))
    problem = dataclasses.replace(problem, function=function, types=versions.types_of(own))
    traced = problem.trace(plan.layout.count)
    _require(_meaning(traced.graph) == _meaning(graph))
    outputs = differentiable.call(plans.make(problem, traced, plan.layout), [*own, *traced.closure])
    return [
        _common(x, placement.varying_axes_of(var.aval))
        for x, var in zip(outputs, graph.outputs, strict=True)
    ]


def _meaning(graph: Graph) -> list[Any]:
    """A derivative by a common weight is summed over the replicas, and one by their own is not.

    So the loss must neither take one itself, nor have a custom rule that was written for one.
    """

    def types(eqn: Eqn) -> Any:
        is_custom = eqn.name in ("call_hi_primitive", "custom_vjp_call")
        return [placement.varying_axes_of(var.aval) for var in eqn.operands if is_custom]

    values = [var.value for eqn in graph.walk() for var in eqn.operands if not var.shape]
    numbers = [np.complex64(x) for x in values if x is not None and not isinstance(x, jax.Array)]
    casts = ("convert_element_type", "pvary")  # These come and go with the types.
    operations = [(eqn.name, types(eqn)) for eqn in graph.walk() if eqn.name not in casts]
    return [operations, sorted(each.tobytes() for each in numbers)]


def _common(value: Any, differing: Axes) -> Any:
    """Types a value as equal on all replicas, as it is except over the `differing` axes."""
    axes = tuple(axis for axis in placement.varying_axes(value) if axis not in differing)
    return exchange.agreed(value, axes)


def _on_mesh(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """Runs each replica's rows under `shard_map`, as sub-batches of the one big batch.

    Its derivative gives each replica an equal share of the cotangent, and sums their gradients.
    """
    problem, graph, local = plan.problem, plan.traced.graph, dict.fromkeys(plan.cuts, 0)
    sharding = graph.inputs[problem.batch[0]].aval.sharding
    axes = placement.as_axes(sharding.spec[0])
    layout = Layout(plan.layout.length, placement.size(sharding.mesh, axes), axes)
    for at, var in enumerate([*graph.inputs, *graph.outputs]):
        spec = var.aval.sharding.spec
        if at in local:
            _require(placement.as_axes(spec[0]) == axes)
        else:  # What is sharded over the replicas would have to be gathered.
            _require({*axes}.isdisjoint(placement.as_axes([*spec, *spec.reduced])))
    _require(all(eqn.name != "shard_map" for eqn in graph.walk()))

    def one_replica(*own: Any) -> list[Any]:
        traced = plan.traced._replace(graph=graph.rewritten(versions.within_shard))
        whole = dataclasses.replace(problem, whole=sorted({*range(len(own))} - {*local}))
        shared = plans.in_groups(whole, traced, layout, plan.setting.group_size)
        shared = dataclasses.replace(shared, local=local)
        _require(all(shared.body.operands[at] for at in local) and len(shared.groups()) < 2)
        _require(not shared.body.joins)
        # A custom derivative that clips would notice that it has only a share.
        _require(not any(each.needs_scale for each in shared.body.infos))
        return differentiable.call(shared, own)

    return list(
        recent_jax.shard_map(
            one_replica,
            mesh=sharding.mesh,
            in_specs=tuple(PartitionSpec(*[axes] * (at in local)) for at in range(len(inputs))),
            out_specs=PartitionSpec(),
            axis_names={*axes},
            check_vma=False,
        )(*inputs)
    )
