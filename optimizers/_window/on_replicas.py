"""A window that each replica of a mesh sums on its own rows, and that looks like one batch's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import dtypes, exchange, memory, trees, versions
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split import sharing
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem
from paxclip.optimizers._split.steps import PieceContext
from paxclip.optimizers._split.tiles.tiling import Tiling
from paxclip.optimizers._window.exact import ExactWindow, Finished
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.plain import Added, Pass, PlainWindow
from paxclip.optimizers._window.reducers import Reducer

Forward = Callable[[Arrays, Arrays, jax.Array | None, Tree], Tree]
"""Maps the weights' leaves, a sub-batch's rows, its key and the mutable state to its `Outputs`."""


def loop_on(replicas: Replicas, loop: Loop) -> Loop:
    """The loop that each replica runs."""

    def constrain(tree: Tree) -> Tree:
        return replicas.kept_apart(loop.accumulator.constrain(tree))

    mesh = None if replicas.are_explicit or replicas.are_devices else replicas.mesh
    meter = dataclasses.replace(loop.accumulator.meter, mesh=mesh)
    accumulator = dataclasses.replace(loop.accumulator, constrain=constrain, meter=meter)
    return dataclasses.replace(loop, accumulator=accumulator, axes=replicas.named_axes)


class OnReplicas:
    """Takes a window whose plan is shared out, and which holds all replicas' inputs."""

    def __init__(self, window: ExactWindow, replicas: Replicas) -> None:
        self._window, self._replicas, self.passes = window, replicas, window.passes

    def __call__(self, state: StageState) -> Finished:
        """The gradient is summed over the replicas already."""
        window, plan, moving = self._window, self.passes.plan, self.passes.moving
        cuts, graph = plan.body.results, plan.traced.graph

        def one_replica(inputs: Arrays, shared: Tree) -> tuple[Finished, dict[int, jax.Array]]:
            weights = trees.with_gradients(window.weights, memory.on_device(inputs[: len(moving)]))
            own = dataclasses.replace(window, inputs=inputs, weights=weights, scale=shared[1])
            summed, outputs, _, next_values = own(shared[0])
            summed = summed._replace(
                mean=self._replicas.total(summed.mean),
                outputs=summed.outputs._replace(pieces=[], next_values=[]),
            )
            common: Tree = [None if cut else x for x, cut in zip(outputs, cuts, strict=True)]
            rows = {at: outputs[at] for at, cut in enumerate(cuts) if cut}
            return Finished(summed, common, 1.0, next_values), rows

        shared = state, window.scale
        done, rows = sharing.run(plan, one_replica, window.inputs, shared, cuts, moving)
        outputs = [rows.get(at, x) for at, x in enumerate(done.outputs)]
        mean = list(map(versions.typed_like, done.summed.mean, [x.aval for x in graph.inputs]))
        return done._replace(
            summed=done.summed._replace(mean=mean),
            outputs=list(map(versions.typed_like, outputs, [x.aval for x in graph.outputs])),
        )

    def outputs(self, done: Finished) -> Tree:
        """The loss's outputs."""
        values, stacked = list(done.outputs), done.summed.outputs
        for (at, way), alone in zip(self._window.ways.items(), stacked.alone, strict=True):
            values[at] = Reducer(done.summed.kept).by(way, alone, stacked.weight)
        return self.passes.plan.traced.results.filled(values)


def plain(
    window: PlainWindow,
    forward: Forward,
    passes: Callable[[PlainWindow, Forward, float], Callable[..., Pass]],
    batch: Arrays,
    named: Replicas | None,
    *,
    state: StageState,
    key: jax.Array | None,
    mutable: Tree,
    dims: Sequence[int],
) -> Added:
    """Runs the window of `exact=False`, on each replica where that is the same.

    A sub-batch stays one batch, since the replicas exchange its totals as they come to them.
    `passes` makes what a window runs, from a function like `forward` and the cotangent of its loss.
    Their outputs must be the pair of `aux` and `per_example`.
    """
    loop, leaves, replicas = window.loop, trees.gradients(window.weights), None
    is_shown = any(map(versions.sharding_axes, versions.types_of(batch), dims))
    is_traced = loop.length > 1 and not jax.config.values["jax_disable_jit"]
    if is_traced and not loop.axes and (named.count > 1 if named else is_shown):
        plan, mutable = dtypes.widening(
            lambda mutable: (_of_sub_batch(window, forward, batch, dims, (key, mutable)), mutable),
            mutable,
        )
        # One piece has room for any groups of rows, so they show only when it is shared out.
        problem, least = plan.problem, plan.setting.group_size
        sizes = (n for n in range(2 * least, problem.rows, least) if problem.divides(1, n))
        larger = (_apart(plans.in_groups(problem, plan.traced, plan.layout, n)) for n in sizes)
        plan = sharing.shared_out(_apart(plan), named, larger)
        replicas = plan.setting.replicas
    if replicas is None:
        run = passes(window, _in_tiles(forward, loop.tiling), 1)
        return window(run, batch, state=state, key=key, mutable=mutable, dims=dims)

    layout, results, cuts = plan.layout, plan.traced.results, plan.body.results
    arrays, structure = jax.tree.flatten((leaves, batch, key, mutable))
    tiling = dataclasses.replace(loop.tiling, taken=replicas.axes)

    def one_replica(inputs: Arrays, shared: Tree) -> tuple[Added, dict[int, jax.Array]]:
        def own_rows(*given: Tree) -> Tree:
            piece = PieceContext(layout, layout.number(0), exchanges=True)
            operands = [*jax.tree.leaves(given), *inputs[len(arrays) :]]
            return results.filled(plan.body.run(piece, operands))

        leaves, batch, key, mutable = structure.unflatten(inputs[: len(arrays)])
        weights = trees.with_gradients(window.weights, memory.on_device(leaves))
        own = dataclasses.replace(
            window, loop=loop_on(replicas, loop), weights=weights, scale=shared[1]
        )
        run = passes(own, _in_tiles(own_rows, tiling), 1 / replicas.count)
        added = own(run, batch, state=shared[0], key=key, mutable=mutable, dims=dims)
        stacks = dict(zip(places, jax.tree.leaves(added.outputs), strict=True))
        rows = {at: stacks.pop(at) for at in places if cuts[at]}
        summed = added.summed._replace(mean=replicas.total(added.summed.mean), outputs=None)
        next_values = exchange.largest(added.next_values, layout.axes)
        return Added(summed, added.weights, stacks, next_values), rows

    positions = results.positions.aux, results.positions.per_example
    places, of_stacks = jax.tree.leaves(positions), [cut and cut.moved(1) for cut in cuts]
    trained = range(len(leaves))
    # Outside `jit`, a constraint may leave no dimension free.
    mapped = functools.partial(sharing.run, plan, one_replica, cuts=of_stacks, trained=trained)
    added: Added
    added, rows = jax.jit(mapped)([*arrays, *plan.traced.closure], (state, window.scale))
    made, arrangement = jax.tree.flatten((added.summed.mean, added.summed.mutable))
    types = versions.types_of(jax.tree.leaves((leaves, mutable)))
    mean, mutable = arrangement.unflatten(map(versions.typed_like, made, types))
    outputs = jax.tree.map((added.outputs | rows).__getitem__, positions)
    return added._replace(summed=added.summed._replace(mean=mean, mutable=mutable), outputs=outputs)


def _in_tiles(forward: Forward, tiling: Tiling) -> Forward:
    return lambda *args: tiling(functools.partial(forward, *args))


def _of_sub_batch(
    window: PlainWindow, forward: Forward, batch: Arrays, dims: Sequence[int], others: Tree
) -> Plan:
    """A plan of one piece, by the weights, the rows, and the leaves of the key and the state."""
    loop, weights = window.loop, trees.gradients(window.weights)
    leaves, structure = jax.tree.flatten(others)
    first, last = len(weights), len(weights) + len(batch)

    def function(*inputs: jax.Array) -> Tree:
        key, mutable = structure.unflatten(inputs[last:])
        outputs = forward(list(inputs[:first]), list(inputs[first:last]), key, mutable)
        fitted = outputs._replace(mutable=dtypes.fit(outputs.mutable, mutable))
        return jax.tree.map(jnp.asarray, fitted)

    rows = jax.make_jaxpr(lambda x: loop.sub_batch(x, 0, dims))(batch)
    problem = Problem(
        function=function,
        types=[*versions.types_of(weights), *rows.out_avals, *versions.types_of(leaves)],
        batch=range(first, last),
        weights=range(first),
        overwritten=[at for at, x in enumerate(window.overwritten.flags(window.weights)) if x],
        group_size=loop.group_size,
        tiling=loop.tiling,
        row_dims=[*[0] * first, *dims, *[0] * len(leaves)],
    )
    traced = problem.trace()
    whole = [*range(first), *range(last, len(traced.graph.inputs))]
    return plans.make(dataclasses.replace(problem, whole=whole), traced, Layout(1))


def _apart(plan: Plan) -> Plan:
    """Leaves the per-example outputs on their replicas."""
    traced = plan.traced
    apart = jax.tree.leaves(traced.results.positions.per_example)
    body = plans.steps(plan.setting, traced.graph, plan.cuts, apart) if apart else plan.body
    return dataclasses.replace(plan, body=body)
