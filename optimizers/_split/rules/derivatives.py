"""Functions with a custom derivative. The derivative is traced and split as the function is."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._base.versions import JaxprEqn
from paxclip.optimizers._split.context import RuleContext, Wanted, at_least
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.rules.products import total_of
from paxclip.optimizers._split.rules.shapes import regroups
from paxclip.optimizers._split.rules.squares import softmax
from paxclip.optimizers._split.steps import Body, Cuts, PieceContext, Recipe, Run, Sum
from paxclip.optimizers._split.values import Degree, ValueInfo, met

T = TypeVar("T")
_Arguments = tuple[jax.Array, Arrays]
"""A sub-batch's number, and its arrays."""


class Halves(NamedTuple):
    """The two graphs of a reverse derivative."""

    forward: Graph
    """It returns the results, and then the residuals."""
    backward: Graph
    """It takes the residuals, and then the cotangents of the results that are floats."""


def _once(trace: Callable[["_Call"], T]) -> Callable[["_Call"], T | None]:
    """Keeps a trace, and no failure, as that may be for want of the axes of a `shard_map`."""

    def traced(call: "_Call") -> T | None:
        memo, key = call.eqn.memo, (trace.__name__, call.moving)
        if key not in memo:
            with contextlib.suppress(Exception):  # The user's rule raises it again, if it is used.
                memo[key] = trace(call)
        return memo.get(key)

    return traced


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call of such a function. A trace of its derivative is `None` where that fails."""

    eqn: Eqn
    moving: tuple[int, ...]
    """The operands that may be differentiated."""

    @classmethod
    def of(cls, eqn: Eqn, infos: Sequence[ValueInfo] | None = None) -> "_Call":
        """JAX takes no derivative by the operands that the function closes over."""
        arguments = range(eqn.params.get("num_consts", 0), len(eqn.operands))
        floats = [at for at in arguments if eqn.operands[at].is_float]
        return cls(eqn, tuple(at for at in floats if infos is None or infos[at].perturbed_by))

    @property
    def floats(self) -> list[int]:
        """The results that have a derivative."""
        return [at for at, var in enumerate(self.eqn.results) if var.is_float]

    def _results(self, xs: Sequence[jax.Array], *moved: jax.Array) -> tuple[Arrays, Arrays]:
        """The floats and all results, as a function of the moving operands."""
        changed = dict(zip(self.moving, moved, strict=True))
        results = versions.bind(self.eqn.traced, [changed.get(*x) for x in enumerate(xs)], {})
        return [results[at] for at in self.floats], results

    @_once
    def jvp(self) -> Graph:
        """The graph from the operands and their tangents to the results and theirs."""
        operands = self.eqn.operands

        def jvp(*given: jax.Array) -> tuple[Arrays, Arrays]:
            xs, tangents = given[: len(operands)], list(given[len(operands) :])
            function, moved = functools.partial(self._results, xs), [xs[at] for at in self.moving]
            _, tangents, results = jax.jvp(function, moved, tangents, has_aux=True)
            return results, tangents

        return Graph.traced(jvp, operands + [operands[at] for at in self.moving], self.eqn)

    @_once
    def halves(self) -> Halves:
        eqn, structures = self.eqn, []

        def forward(*xs: jax.Array) -> tuple[Arrays, Arrays]:
            function, moved = functools.partial(self._results, xs), [xs[at] for at in self.moving]
            _, pullback, results = jax.vjp(function, *moved, has_aux=True)
            residuals, structure = jax.tree.flatten(pullback)
            structures.append(structure)
            return results, residuals

        first = Graph.traced(forward, eqn.operands, eqn)
        residuals = first.outputs[len(eqn.results) :]

        def backward(*xs: jax.Array) -> Arrays:
            pullback = structures[0].unflatten(xs[: len(residuals)])
            return list(pullback(list(xs[len(residuals) :])))

        cotangents = [eqn.results[at] for at in self.floats]
        return Halves(first, Graph.traced(backward, residuals + cotangents, eqn))


def differentiated(eqn: Eqn) -> Sequence[int]:
    """The operands whose gradients the second of the `halves` returns."""
    return _Call.of(eqn).moving


def halves(eqn: Eqn) -> Sequence[Graph]:
    """Both halves of a call's derivative by all its floats, or nothing if it has none."""
    return _with_axes(eqn, _Call.of(eqn).halves) or ()


def as_split(eqn: Eqn, moving: tuple[int, ...]) -> Sequence[Graph]:
    """The graph behind each body of `Recipe.derivative`, or nothing if the trace fails."""
    call = _Call(eqn, moving)
    if eqn.name == "custom_jvp_call":
        return [graph] if (graph := _with_axes(eqn, call.jvp)) else []
    return _with_axes(eqn, call.halves) or ()


def _with_axes(eqn: Eqn, traced: Callable[[], T]) -> T:
    """A rule inside a `shard_map` may need its axes. The operation keeps what is traced."""

    def trace(maps: list[JaxprEqn]) -> tuple[()]:
        if maps:
            jax.eval_shape(
                lambda: versions.Mapped.of(maps[0]).call(lambda: trace(maps[1:]), (), ())
            )
        else:
            traced()
        return ()

    trace([caller for caller in eqn.callers if versions.name_of(caller) == "shard_map"])
    return traced()


def _call(ctx: RuleContext) -> _Call:
    """Inside a derivative, it is not known which operands move."""
    return _Call.of(ctx.eqn, None if ctx.setting.in_derivative else ctx.infos)


def _body(
    ctx: RuleContext, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None = None
) -> Body:
    """Analyses the function, or a part of its derivative."""
    setting = dataclasses.replace(ctx.setting, in_derivative=True, floor=ValueInfo())
    return setting.body(graph, inputs, wanted)


def _of_linear(ctx: RuleContext, graph: Graph, count: int) -> list[ValueInfo]:
    """How a graph's outputs depend on its last `count` inputs."""
    last = [ValueInfo(depends_on=1 << at, degree=Degree.LINEAR) for at in range(count)]
    return _body(ctx, graph, [ValueInfo()] * (len(graph.inputs) - count) + last).infos


def _is_next_value(ctx: RuleContext, at: int) -> bool:
    """Whether an operand's cotangent is a next value, which is merged by its maximum."""
    perturbed_by = ctx.infos[at].perturbed_by
    return bool(perturbed_by) and not perturbed_by & ~ctx.setting.overwritten


def is_linear(ctx: RuleContext) -> bool:
    """Whether the gradients are proved to be linear in the cotangents. Clipped ones are not."""
    call = _call(ctx)
    if not call.moving or not call.floats:
        return True
    if not versions.has_custom_vjp(ctx.eqn.traced):  # JAX transposes the rule, solvers and all.
        graph = None if versions.is_softmax(ctx.eqn.traced) else call.jvp()
        return not graph or all(solves_directly(eqn, ctx) for eqn in graph.walk())
    if not (traced := call.halves()):
        return False
    grads = zip(call.moving, _of_linear(ctx, traced.backward, len(call.floats)), strict=True)
    return all(
        grad.degree in (Degree.ZERO, Degree.LINEAR) or _is_next_value(ctx, at) for at, grad in grads
    )


def solves_directly(eqn: Eqn, ctx: RuleContext) -> bool:
    """The same for any linear solve. An iteration that stops early is not linear."""
    if eqn.name != "custom_linear_solve" or (solve := eqn.params["jaxprs"].transpose_solve) is None:
        return True
    count = len(eqn.operands) - sum(eqn.params["const_lengths"])
    solutions = _of_linear(ctx, Graph.of(solve), count)[:count]
    return all(solution.degree in (Degree.ZERO, Degree.LINEAR) for solution in solutions)


def sources(ctx: RuleContext) -> list[list[int]]:
    """For each result, the operands to which the rule gives a gradient, if that is known."""
    call, count = _call(ctx), len(ctx.eqn.results)
    if ctx.eqn.name != "custom_jvp_call":
        if not (traced := call.halves()):
            return []
        grads = zip(call.moving, _of_linear(ctx, traced.backward, len(call.floats)), strict=True)
        return [[at for at, grad in grads if grad.degree != Degree.ZERO]] * count
    if not (graph := call.jvp()):
        return []
    tangents = zip(call.floats, _of_linear(ctx, graph, len(call.moving))[count:], strict=True)
    reads = {result: tangent.depends_on for result, tangent in tangents}
    return [
        [at for bit, at in enumerate(call.moving) if reads.get(result, 0) >> bit & 1]
        for result in range(count)
    ]


def _custom(ctx: RuleContext) -> Recipe | None:
    eqn, call = ctx.eqn, _call(ctx)
    if not eqn.graphs:
        return None
    info = met([ctx.setting.floor, *ctx.infos]).opaque()
    # As it was traced, it has the types of the whole mesh.
    is_retyped = ctx.setting.replicas and ctx.setting.replicas.are_explicit
    if not any([*ctx.cuts, *ctx.wanted, is_retyped]):
        return Recipe(ctx.cuts, ctx.wanted, _whole(eqn), infos=[info] * len(eqn.results))
    # Whole, it is refused by JAX itself if the weights that it closes over are differentiated.
    if met(ctx.infos[: eqn.params.get("num_consts", 0)]).perturbed_by & ctx.setting.weights:
        return None

    operands = [ValueInfo(x.cut, perturbed_by=x.perturbed_by) for x in ctx.infos]
    primal = _body(ctx, eqn.graphs[0], operands, at_least(ctx.wanted))
    # A result may be a sum over the rows, as that of a fused loss is.
    outputs = enumerate(zip(eqn.graphs[0].outputs, primal.infos, strict=True))
    totals = {at: total_of(eqn, var) for at, (var, x) in outputs if x.degree > Degree.FIXED}
    sums = [at for at, total in totals.items() if isinstance(total, Sum)]
    are_linear = all(primal.infos[at].degree == Degree.LINEAR for at in sums)
    if not are_linear or any(primal.results[at] for at in totals):
        ctx.blame(primal)
        return softmax(ctx)
    split = (_SplitJvp if eqn.name == "custom_jvp_call" else _SplitVjp)(ctx, call, primal)
    # A derivative inside a derivative is split only when it is taken, as it may never end.
    derivative = split.derivative if call.moving and not ctx.setting.in_derivative else ()
    if derivative is None:
        return None
    # Replicas look for a regrouping among the plan's steps alone.
    if any(regroups(ctx, body) for body in derivative) and not regroups(ctx, primal):
        return None

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        function = split.differentiable if call.moving else split.plain
        return piece.merged(totals, function(piece.layout, piece.number, piece.layout.local(xs)))

    infos = [
        ctx.setting.settle(totals[at], (eqn, at), info, info) if at in totals else info
        for at in range(len(eqn.results))
    ]
    recipe = Recipe(primal.operands, primal.results, run, infos=infos).around(primal)
    return recipe._replace(crossings=[*totals.values()], derivative=derivative, moving=call.moving)


def _whole(eqn: Eqn) -> Run:
    """Outside `jit`, a backward rule would get constants as NumPy's arrays, which it may index."""

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        bound = functools.partial(piece.bind, eqn)
        return bound(xs) if eqn.name == "custom_jvp_call" else jax.jit(bound)(xs)

    return run


@dataclasses.dataclass(frozen=True)
class _Split:
    """A call in pieces. JAX keeps its rules, so they must not hold on to a `PieceContext`."""

    ctx: RuleContext
    call: _Call
    primal: Body

    def plain(self, layout: Layout, number: jax.Array, xs: Arrays) -> Arrays:
        return self.primal.run(PieceContext(layout, number), xs)

    @functools.cached_property
    def derivative(self) -> Sequence[Body] | None:
        """Its steps, or `None` if it cannot be split as the function is."""
        raise NotImplementedError

    def _required(self) -> Sequence[Body]:
        if self.derivative is None:
            raise ValueError(
                f"The custom derivative at {self.call.eqn.line()} mixes rows when it is "
                "differentiated again: take higher derivatives of the loss without splitting it."
            )
        return self.derivative


def _agree(infos: Sequence[ValueInfo], expected: Sequence[ValueInfo]) -> bool:
    """Whether the same results are sums over the rows, and the others read no such sum."""
    pairs = zip(infos, expected, strict=True)
    return all(x.degree in (Degree.ZERO, max(y.degree, Degree.FIXED)) for x, y in pairs)


class _SplitJvp(_Split):
    @property
    def _cuts(self) -> Cuts:
        """Those of the operands and their tangents."""
        return self.primal.operands + [self.primal.operands[at] for at in self.call.moving]

    @functools.cached_property
    def derivative(self) -> tuple[Body] | None:
        if not (graph := self.call.jvp()):
            return None
        primal, positions = self.primal, [*range(len(self.primal.outputs)), *self.call.floats]
        wanted = [primal.results[at] for at in positions]
        body = _body(self.ctx, graph, list(map(ValueInfo, self._cuts)), wanted)
        if _agree(body.infos, [primal.infos[at] for at in positions]):
            return (body,)
        self.ctx.blame(body)
        return None

    def differentiable(self, layout: Layout, number: jax.Array, xs: Arrays) -> Arrays:
        count = len(self.primal.outputs)

        def jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Arrays, Tree]:
            number, xs = primals
            given = [*xs, *(tangents[1][at] for at in self.call.moving)]
            outputs = self._required()[0].run(PieceContext(layout, number), given, self._cuts)
            moved = dict(zip(self.call.floats, outputs[count:], strict=True))
            zeros = [np.zeros(np.shape(x), jax.dtypes.float0) for x in outputs[:count]]
            return outputs[:count], [moved.get(at, zero) for at, zero in enumerate(zeros)]

        function = jax.custom_jvp(lambda number, xs: self.plain(layout, number, xs))
        function.defjvp(jvp)
        return function(number, xs)


class _SplitVjp(_Split):
    @functools.cached_property
    def derivative(self) -> tuple[Body, Body] | None:
        """The sub-batches' gradients of a whole operand are added up.

        So each must be linear in the sums over its own rows, and in the cotangents of whole
        results, of which it has only its own term.
        """
        ctx, call, primal, count = self.ctx, self.call, self.primal, len(self.primal.outputs)
        if not (traced := call.halves()):
            return None
        results = [*primal.results, *[...] * (len(traced.forward.outputs) - count)]
        forward = _body(ctx, traced.forward, list(map(ValueInfo, primal.operands)), results)
        if not _agree(forward.infos[:count], primal.infos):
            ctx.blame(forward)
            return None

        def cotangent(at: int) -> ValueInfo:
            is_term = not primal.results[at] and primal.infos[at].degree <= Degree.FIXED
            return ValueInfo(primal.results[at], degree=Degree.LINEAR if is_term else Degree.FIXED)

        wanted = [primal.operands[at] for at in call.moving]
        residuals = [ValueInfo(info.cut, degree=info.degree) for info in forward.infos[count:]]
        backward = _body(ctx, traced.backward, [*residuals, *map(cotangent, call.floats)], wanted)
        has_joins = bool(forward.joins or backward.joins)
        for at, cut, grad in zip(call.moving, wanted, backward.infos, strict=True):
            is_right = grad.degree in (Degree.ZERO, Degree.FIXED if cut else Degree.LINEAR)
            if not is_right and (cut or has_joins or not _is_next_value(ctx, at)):
                ctx.blame(forward)
                ctx.blame(backward)
                return None
        return forward, backward

    def differentiable(self, layout: Layout, number: jax.Array, xs: Arrays) -> Arrays:
        call, primal, count = self.call, self.primal, len(self.primal.outputs)

        def forward(number: jax.Array, xs: Arrays) -> tuple[Arrays, _Arguments]:
            outputs = self._required()[0].run(PieceContext(layout, number), xs, primal.operands)
            return outputs[:count], (number, outputs[count:])

        def backward(saved: _Arguments, cotangents: Arrays) -> tuple[None, list[jax.Array | None]]:
            (first, second), (number, residuals) = self._required(), saved
            cuts = first.results[count:] + [primal.results[at] for at in call.floats]
            given = [*residuals, *(cotangents[at] for at in call.floats)]
            grads = layout.local(second.run(PieceContext(layout, number), given, cuts))
            by_operand = dict(zip(call.moving, grads, strict=True))
            return None, [by_operand.get(at) for at in range(len(primal.inputs))]

        function = jax.custom_vjp(lambda number, xs: self.plain(layout, number, xs))
        function.defvjp(forward, backward)
        return function(number, xs)


RULES = dict.fromkeys(versions.CUSTOM_CALLS, _custom)
