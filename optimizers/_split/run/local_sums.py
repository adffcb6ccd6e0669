"""Summing a split loss's gradient on each replica, so that it is all-reduced once and not K times.

Wherever that could mean something else, the plan runs as it is, which is as right.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np

from paxclip.optimizers._base import exchange, placement, trees, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split import reuse, sharing
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.run import differentiable
from paxclip.optimizers._split.run.differentiable import Function, Residuals
from paxclip.optimizers._split.sizes import dropping


def shared_out(plan: Plan, call: Problem, named: Replicas | None) -> Plan:
    """The plan to give to `differentiable`, for the `named` replicas or those that types show."""
    if named not in plan.memo:
        with plan.flags():
            plan.memo[named] = local = reuse.bare(
                sharing.shared_out(reuse.attached(plan, call), named)
            )
            if replicas := local.setting.replicas:
                local.memo[Function] = _OnReplicas(local, replicas)
    shared: Plan = plan.memo[named]
    return shared


class _OnReplicas(Function):
    """Each of its parts is mapped by itself, so no derivative is taken of the map."""

    def __init__(self, plan: Plan, replicas: Replicas) -> None:
        self._replicas = replicas
        with replicas.entered():
            super().__init__(plan)
            self.passes = super().passes

    def _forward_only(self, inputs: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        values = super()._forward_only
        return self._typed(*self._mapped(lambda own, _: (values(own), {}), inputs)[0])

    def _with_gradient(
        self, moving: Sequence[int], inputs: Arrays
    ) -> tuple[tuple[Arrays, Arrays], dict[int, jax.Array]]:
        gradient = functools.partial(super()._with_gradient, moving)
        values, grads = self._mapped(lambda own, _: gradient(own), inputs, moving)
        return self._typed(*values), grads

    def _from_cotangents(
        self, used: Sequence[int], saved: Residuals, given: Arrays
    ) -> dict[int, jax.Array]:
        gradient = functools.partial(super()._from_cotangents, used)

        def one_replica(inputs: Arrays, shared: Tree) -> tuple[None, dict[int, jax.Array]]:
            return None, gradient(saved._replace(inputs=inputs, totals=shared[0]), shared[1])

        return self._mapped(one_replica, saved.inputs, [*saved.grads], (saved.totals, given))[1]

    def _mapped(
        self,
        part: Callable[[Arrays, Tree], tuple[Tree, dict[int, jax.Array]]],
        inputs: Sequence[jax.Array],
        moving: Sequence[int] = (),
        shared: Tree = None,
    ) -> tuple[Tree, dict[int, jax.Array]]:
        """`part` returns values that all replicas have, and its own term of the gradient."""
        plan, cuts, axes = self.plan, self.plan.body.operands, self.plan.layout.axes

        def one_replica(inputs: Arrays, shared: Tree) -> tuple[Tree, dict[int, jax.Array]]:
            values, terms = part(inputs, shared)
            rows = {at: x for at, x in terms.items() if cuts[at]}
            whole = self._replicas.kept_apart({at: terms[at] for at in terms.keys() - rows.keys()})
            next_values = {at: whole.pop(at) for at in plan.problem.overwritten if at in whole}
            sums = dict(zip(whole, self._replicas.total([*whole.values()]), strict=True))
            return (values, sums | exchange.largest(next_values, axes)), rows

        (values, grads), rows = sharing.run(plan, one_replica, inputs, shared, cuts, moving)
        types = [var.aval for var in plan.traced.graph.inputs]
        return values, {at: versions.typed_like(x, types[at]) for at, x in (grads | rows).items()}

    def _typed(self, outputs: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
        types = [var.aval for var in self.plan.traced.graph.outputs]
        return list(map(versions.typed_like, outputs, types)), totals


def in_shard_map(plan: Plan, call: Problem, inputs: Arrays) -> Arrays | None:
    """The outputs of `call` in a typed `shard_map`, or `None` to run the plan as it is.

    The mark that makes a weight a replica's own has the all-reduce for its derivative.
    """
    problem = plan.problem
    axes = placement.varying_axes(inputs[problem.batch[0]])
    marked = [
        placement.make_varying(x, axes) if at in problem.weights and trees.is_gradient(x) else x
        for at, x in enumerate(inputs[: len(problem.types)])
    ]
    if all(map(operator.is_, marked, inputs)) or not versions.TRANSPOSES_TWICE:
        return None
    types = versions.types_of(marked)
    problem = dataclasses.replace(problem, function=call.function, types=types, traces={})
    traced = problem.attempt()
    if isinstance(traced, Failure):
        why = f"fails on weights that are a replica's own ({traced.error})"
    elif eqn := _obstacle(plan, traced.graph):
        why = f"has an operation ({eqn.name}) at {eqn.line()} that needs the common weights"
    else:
        local = plans.make(problem, traced, plan.layout)
        local = dropping.finished(local) if plan.sizes else local
        outputs = differentiable.call(local, [*marked, *traced.closure])
        return list(map(_typed_as, outputs, plan.traced.graph.outputs))
    sharing.warn(Replicas(placement.current_mesh(), axes), why)
    return None


def _typed_as(value: jax.Array, var: Var) -> jax.Array:
    """Types a value as equal on all replicas, except over the axes on which `var` differs."""
    differing = placement.varying_axes_of(var.aval)
    axes = tuple(axis for axis in placement.varying_axes(value) if axis not in differing)
    return exchange.agreed(value, axes)


def _obstacle(plan: Plan, marked: Graph) -> Eqn | None:
    """An operation that would do something else in the trace with the replica's own weights."""
    graph = plan.traced.graph
    next_values = {graph.inputs[at] for at in plan.problem.overwritten}
    for eqn in graph.eqns:
        if eqn.has_effects or not next_values.isdisjoint(eqn.operands):
            return eqn
    (ours, numbers), (theirs, their_numbers) = _meaning(graph), _meaning(marked)
    pairs = zip(ours.items(), theirs.values(), strict=False)
    is_same = len(ours) == len(theirs) and numbers == their_numbers
    return next((eqn for (eqn, x), y in pairs if x != y), None if is_same else graph.eqns[-1])


def _meaning(graph: Graph) -> tuple[dict[Eqn, tuple[str, list[Axes]]], list[bytes]]:
    """A derivative by a common weight is summed over the replicas, and one by their own is not.

    So the loss must neither take one itself, nor have a custom rule that was written for one.
    """

    def types(eqn: Eqn) -> list[Axes]:
        is_custom = eqn.name in versions.CUSTOM_VJPS
        return [placement.varying_axes_of(var.aval) for var in eqn.operands if is_custom]

    values = [var.value for eqn in graph.walk() for var in eqn.operands if not var.shape]
    numbers = [np.complex64(x) for x in values if x is not None and not isinstance(x, jax.Array)]
    casts = ("convert_element_type", "pvary")  # These come and go with the types.
    operations = {eqn: (eqn.name, types(eqn)) for eqn in graph.walk() if eqn.name not in casts}
    return operations, sorted(number.tobytes() for number in numbers)
