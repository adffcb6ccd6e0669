"""Sharing one batch's plan out among the replicas of a mesh, so that each sums its own rows.

The loss is traced as its author wrote it, on the whole mesh. Its steps are then made again for one
replica's part of a sub-batch. They must cut every array as before, so that all that was proved of
the plan still holds. Otherwise the plan stays as it is, and the compiler partitions it.
"""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split import report
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import ROW_WISE, Eqn
from paxclip.optimizers._split.marked.marks import Marks
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.rules import RULES, kernels, partitioned, shapes, squares
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.steps import Body, Step

T = TypeVar("T")
_ON_SCALARS = ("scatter", "select_and_scatter")
"""The operations whose inner program only combines two scalars, and is never evaluated."""
_NOT_BATCHED = ("dot_product_attention", "ragged_dot", "scaled_")
"""`vmap` takes these only if all their operands are batched, which weights are not."""


def shared_out(plan: Plan, named: Replicas | None, others: Iterable[Plan] = ()) -> Plan:
    """The plan for the `named` replicas, or those that types show. Or a warning, and this one.

    The `others` would do as well.
    """
    replicas = named or shown(plan)
    if replicas is None or replicas.count == 1:
        return plan
    first = attempt(plan, replicas)
    for local in itertools.chain([first], (attempt(other, replicas) for other in others)):
        if isinstance(local, Plan):
            return local
    warn(replicas, str(first))
    return plan


def warn(replicas: Replicas, why: str) -> None:
    """`why` is the rest of a sentence about the loss."""
    warnings.warn(
        f"paxclip: the result is right, but the gradient is all-reduced over {replicas.axes} for "
        f"each sub-batch, and not once, because the loss {why}. To accept that, give "
        f"{replicas.argument}=().",
        stacklevel=2,
    )


def shown(plan: Plan) -> Replicas | None:
    """The explicit axes that shard the rows and no weight."""
    problem, body = plan.problem, plan.body
    slots = [*body.inputs, *(slot for step in body.steps for slot in step.results)]
    rows = [(var.aval, cut.dim) for var, cut in slots if cut]
    aval: Tree
    aval, dim = next((x for x in rows if versions.shards(*x) > 1), (None, 0))
    with_rows = {*problem.data, *plan.taken()}
    of_weights: set[str] = set()
    for at, (var, cut) in enumerate(body.inputs):
        if not cut and (at in problem.weights or at not in with_rows):
            of_weights.update(versions.sharding_axes(var.aval), _partial_axes(var.aval))
    axes = tuple(axis for axis in versions.sharding_axes(aval, dim) if axis not in of_weights)
    return Replicas(aval.sharding.mesh, axes) if axes else None


def attempt(plan: Plan, replicas: Replicas) -> Plan | str:
    """The plan for these replicas, or why there is none, as the rest of a sentence on the loss."""
    problem, graph, size = plan.problem, plan.traced.graph, plan.setting.group_size
    layout = dataclasses.replace(plan.layout, replicas=replicas.count, axes=replicas.named_axes)
    setting = dataclasses.replace(plan.setting, count=layout.count, replicas=replicas)
    if not all(setting.fits(cut, graph.inputs[at]) for at, cut in plan.cuts.items()):
        return (
            f"has sub-batches of {problem.rows // layout.length} rows, which {replicas.count} "
            f"replicas cannot share. Give each a multiple of {replicas.count * size} rows"
        )
    if why := _obstacle(plan, layout.count):
        return why
    groups, marks = problem.rows // size, plan.marks
    layout = dataclasses.replace(layout, block=groups // replicas.count)
    if marks.calls and problem.divides(layout.count):
        small = plans.of_one_piece(dataclasses.replace(plan, layout=layout))
        marks = Marks.of(plan.traced, small)
    else:
        marks = Marks()
    setting = dataclasses.replace(setting, analyse=marks.analyse)
    apart = [at for at, cut in enumerate(plan.body.results) if cut]
    body = plans.steps(setting, graph, plan.cuts, apart)
    known = {(type(crossing), crossing.eqn) for crossing in plan.body.crossings}
    new = [crossing for crossing in body.crossings if (type(crossing), crossing.eqn) not in known]
    if new or _cuts(body) != _cuts(plan.body):
        line = report.line_of(new[0]) if new else graph.eqns[-1].line()
        return f"needs the rows of several replicas at {line}"
    if eqn := next((x for x in _bound(body) if not _can_be_mapped(x, replicas)), None):
        return f"has an operation ({eqn.name}) at {eqn.line()} that needs the whole mesh"
    local = {at: cut.dim for at, cut in enumerate(body.operands) if cut}
    return dataclasses.replace(
        plan, layout=layout, setting=setting, body=body, marks=marks, local=local, memo={}
    )


def _obstacle(plan: Plan, count: int) -> str | None:
    """What would go wrong, or cost memory, if each replica had one block of the rows."""
    body, graph, groups = plan.body, plan.traced.graph, plan.problem.rows // plan.setting.group_size
    manual = getattr(placement.current_mesh(), "manual_axes", ())
    if manual and placement.is_typed(manual):
        return f"runs inside a shard_map over {manual} that checks types"
    if plan.has_effects:
        eqn = [eqn for eqn in graph.walk() if eqn.has_effects][-1]
        return f"has a side effect at {eqn.line()}, which each replica would repeat"
    if plan.layout.length == 1 and plan.loss.needs_scale:  # Each has a share of the cotangent.
        calls = [eqn for eqn in graph.walk() if eqn.name in versions.CUSTOM_VJPS] or graph.eqns
        return f"has a derivative at {calls[-1].line()} that may not be linear"
    if regrouping := shapes.regrouping(body, groups, in_shards=False):
        return f"regroups its rows at {regrouping.line()}, as pairs of halves do"
    for var, cut in [*body.inputs, *body.outputs]:
        if cut and var.shape[cut.dim] != groups * cut.run:
            reader = var.source or next(eqn for eqn in graph.eqns if var in eqn.operands)
            return f"has an array with several blocks of the batch's rows at {reader.line()}"
    memory, weights = plan.memory, sum(var.nbytes for var in plan.weights)
    if memory.whole > max(weights / 2, memory.pieces / count / 2, report.SMALL):
        line = next(map(report.line_of, body.joins), (memory.unsplit or graph.eqns[-1]).line())
        return f"works on all rows at {line}, which each replica would have to hold"
    return None


def _steps(body: Body) -> Iterator[Step]:
    """All of them, also those of custom derivatives."""
    for step, _ in body.walk():
        yield step
        for derivative in step.recipe.derivative:
            yield from _steps(derivative)


def _cuts(body: Body) -> collections.Counter[tuple[tuple[int, ...], Cut]]:
    slots = [*body.inputs, *(slot for step in _steps(body) for slot in step.results)]
    return collections.Counter((var.shape, cut) for var, cut in slots if cut)


def _bound(body: Body) -> Iterator[Eqn]:
    """The operations that run as JAX's primitives. Rules have rebuilt the loops and calls."""
    for step in _steps(body):
        eqn, recipe = step.eqn, step.recipe
        if eqn and not recipe.bodies and not (eqn.name in squares.RULES and recipe.crossings):
            yield from eqn.walk_with_derivatives()
        if eqn and eqn.name == "shard_map" and not all(recipe.results):
            yield eqn


def _can_be_mapped(eqn: Eqn, replicas: Replicas) -> bool:
    """Whether it is known to mean the same under `Replicas.run`."""
    if eqn.name in ("shard_map", partitioned.NAME):
        return False
    # A `shard_map` has been rebuilt around it, and gives it its shards as before.
    if eqn.is_in_shard:
        return True
    if not replicas.are_explicit:
        if eqn.name == "sharding_constraint":
            return isinstance(eqn.params["sharding"], NamedSharding)
        if eqn.name == "conv_general_dilated":  # See its rule.
            return replicas.are_devices
        is_known = eqn.name in RULES or eqn.name == kernels.PALLAS
        return is_known and not eqn.name.startswith(_NOT_BATCHED)
    for var in eqn.arrays:
        if _partial_axes(var.aval) or (var.value is not None and not var.is_concrete):
            return False
    # An inner program has the types of the whole mesh.
    has_program = any(hasattr(value, "eqns") for value in jax.tree.leaves(eqn.params))
    is_rebuilt = eqn.name.startswith((*_ON_SCALARS, ON_TRUST, ROW_WISE))
    return is_rebuilt or not (has_program or eqn.graphs)


def _partial_axes(aval: object) -> set[str]:
    """Those over which a type says `reduced` or `unreduced`."""
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    return {*getattr(spec, "reduced", ()), *getattr(spec, "unreduced", ())}


def run(
    plan: Plan,
    function: Callable[[Arrays, Tree], tuple[T, Mapping[int, jax.Array]]],
    inputs: Sequence[jax.Array],
    shared: Tree,
    cuts: Sequence[Cut | None],
    trained: Sequence[int] = (),
) -> tuple[T, dict[int, jax.Array]]:
    """Runs `function(inputs, shared)` on each replica, with that replica's rows of the inputs.

    It returns what is the same on all replicas, and arrays with rows, by their places in `cuts`.
    """
    replicas, dims = plan.setting.replicas, {at: x.dim for at, x in enumerate(cuts) if x}
    assert replicas
    rows = {at: (x, cut.dim) for at, x in enumerate(inputs) if (cut := plan.body.operands[at])}
    whole = {at: x for at, x in enumerate(inputs) if at not in rows}
    weights = [at for at in trained if at in whole]
    whole.update(zip(weights, replicas.gathered([whole[at] for at in weights]), strict=True))

    def one_replica(own: dict[int, jax.Array], others: Tree) -> tuple[T, Tree]:
        arrays = others[0] | {at: jnp.moveaxis(x, 0, rows[at][1]) for at, x in own.items()}
        common, made = function([arrays[at] for at in range(len(inputs))], others[1])
        return common, {at: jnp.moveaxis(x, dims[at], 0) for at, x in made.items()}

    batch = {at: jnp.moveaxis(x, dim, 0) for at, (x, dim) in rows.items()}
    common, joined = replicas.run(one_replica, batch, (whole, shared))
    return common, {at: jnp.moveaxis(x, 0, dims[at]) for at, x in joined.items()}
