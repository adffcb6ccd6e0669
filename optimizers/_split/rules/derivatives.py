"""Functions with a custom derivative. The derivative is traced and split as the function is."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.context import RuleContext, Wanted, at_least
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.rules.products import total_of
from paxclip.optimizers._split.rules.shapes import regroups
from paxclip.optimizers._split.rules.squares import softmax
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe, Sum
from paxclip.optimizers._split.values import PROPORTIONAL, Degree, ValueInfo, met

_Arguments = tuple[jax.Array, Arrays]
"""A sub-batch's number, and its arrays."""
_OnPiece = Callable[[jax.Array, Arrays], Arrays]
_Steps = Callable[[], Sequence[Body]]


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of such a function. A trace of its derivative is empty where that fails."""

    eqn: Eqn
    moving: tuple[int, ...]
    """The operands that may be differentiated."""

    @classmethod
    def of(cls, eqn: Eqn, ctx: RuleContext | None = None) -> "Call":
        """JAX takes no derivative by the operands that the function closes over."""
        arguments = range(eqn.params.get("num_consts", 0), len(eqn.operands))
        moving = [at for at in arguments if eqn.operands[at].is_float]
        if ctx and not ctx.setting.in_derivative:  # In one, it is not known which operands move.
            moving = [at for at in moving if ctx.infos[at].perturbed_by]
        return cls(eqn, tuple(moving))

    @property
    def floats(self) -> list[int]:
        """The results that have a derivative."""
        return [at for at, var in enumerate(self.eqn.results) if var.is_float]

    def halves(self) -> Sequence[Graph]:
        """The two graphs of the reverse derivative.

        The first returns the results, and then the residuals. The second takes the residuals, and
        then the cotangents of the `floats`.
        """
        return self._traced(self._halves)

    def as_written(self) -> Sequence[Graph]:
        """Those, or one from the operands and their tangents to the results and theirs."""
        return self._traced(self._jvp if self.eqn.name == "custom_jvp_call" else self._halves)

    def _traced(self, trace: Callable[[], Sequence[Graph]]) -> Sequence[Graph]:
        memo, key = self.eqn.memo, (trace.__name__, self.moving)
        if key not in memo:  # A failure is not kept, as it may be for want of a `shard_map`'s axes.
            with contextlib.suppress(Exception):  # The user's rule raises it again, if it is used.
                memo[key] = trace()
        graphs: Sequence[Graph] = memo.get(key, ())
        return graphs

    def _results(self, xs: Sequence[jax.Array], *moved: jax.Array) -> tuple[Arrays, Arrays]:
        """The floats and all results, as a function of the moving operands."""
        changed = dict(zip(self.moving, moved, strict=True))
        results = versions.bind(self.eqn.traced, [changed.get(*x) for x in enumerate(xs)], {})
        return [results[at] for at in self.floats], results

    def _jvp(self) -> Sequence[Graph]:
        operands = self.eqn.operands

        def jvp(*given: jax.Array) -> tuple[Arrays, Arrays]:
            xs, tangents = given[: len(operands)], list(given[len(operands) :])
            function, moved = functools.partial(self._results, xs), [xs[at] for at in self.moving]
            _, tangents, results = jax.jvp(function, moved, tangents, has_aux=True)
            return results, tangents

        return [Graph.traced(jvp, operands + [operands[at] for at in self.moving], self.eqn)]

    def _halves(self) -> Sequence[Graph]:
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
        return first, Graph.traced(backward, residuals + cotangents, eqn)


def halves(eqn: Eqn) -> Sequence[Graph]:
    """Both halves of a call's derivative by all its floats, or nothing if it has none."""
    return with_axes(eqn, Call.of(eqn).halves) if eqn.name in RULES else ()


def with_axes(eqn: Eqn, trace: Callable[[], Sequence[Graph]]) -> Sequence[Graph]:
    """Outside the analysis, a rule inside a `shard_map` must be given its axes."""
    for caller in reversed(eqn.callers):
        if versions.name_of(caller) == "shard_map":
            trace = functools.partial(versions.Mapped.of(caller).inside, trace)
    return trace()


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
    call = Call.of(ctx.eqn, ctx)
    if not call.moving or not call.floats or versions.is_softmax(ctx.eqn.traced):
        return True
    if not versions.has_custom_vjp(ctx.eqn.traced):  # JAX transposes the rule, solvers and all.
        return all(solves_directly(eqn, ctx) for x in call.as_written() for eqn in x.walk())
    if not (graphs := call.halves()):
        return False
    grads = zip(call.moving, _of_linear(ctx, graphs[1], len(call.floats)), strict=True)
    return all(grad.degree in PROPORTIONAL or _is_next_value(ctx, at) for at, grad in grads)


def solves_directly(eqn: Eqn, ctx: RuleContext) -> bool:
    """The same for any linear solve. An iteration that stops early is not linear."""
    if eqn.name != "custom_linear_solve" or (solve := eqn.params["jaxprs"].transpose_solve) is None:
        return True
    count = len(eqn.operands) - sum(eqn.params["const_lengths"])
    solutions = _of_linear(ctx, Graph.of(solve), count)[:count]
    return all(solution.degree in PROPORTIONAL for solution in solutions)


def sources(ctx: RuleContext) -> list[list[int]]:
    """For each result, the operands to which the rule gives a gradient, if that is known."""
    call, count = Call.of(ctx.eqn, ctx), len(ctx.eqn.results)
    if not (graphs := call.as_written()):
        return []
    if ctx.eqn.name != "custom_jvp_call":
        grads = zip(call.moving, _of_linear(ctx, graphs[1], len(call.floats)), strict=True)
        return [[at for at, grad in grads if grad.degree != Degree.ZERO]] * count
    tangents = zip(call.floats, _of_linear(ctx, graphs[0], len(call.moving))[count:], strict=True)
    reads = {result: tangent.depends_on for result, tangent in tangents}
    return [
        [at for bit, at in enumerate(call.moving) if reads.get(result, 0) >> bit & 1]
        for result in range(count)
    ]


def _custom(ctx: RuleContext) -> Recipe | None:
    eqn, call, is_jvp = ctx.eqn, Call.of(ctx.eqn, ctx), ctx.eqn.name == "custom_jvp_call"
    if not eqn.graphs:
        return None
    info = met([ctx.setting.floor, *ctx.infos]).opaque()

    def whole(piece: PieceContext, xs: Arrays) -> Arrays:
        """A backward rule may index its operands, so copies stand for any that are NumPy's.

        Under `jit` itself, a rule that gets no cotangent would not run, as FP8's scales need.
        """
        if is_jvp or eqn.uses_reference:
            return piece.bind(eqn, xs)
        return piece.bind(eqn, [jax.jit(jnp.copy)(x) if jnp.ndim(x) else x for x in xs])

    # As it was traced, it has the types of the whole mesh.
    is_retyped = ctx.setting.replicas and ctx.setting.replicas.are_explicit
    if not any([*ctx.cuts, *ctx.wanted, is_retyped]):
        return Recipe(ctx.cuts, ctx.wanted, whole, infos=[info] * len(eqn.results))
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
    split = functools.cache(lambda: (_split_jvp if is_jvp else _split_vjp)(ctx, call, primal))
    # A derivative inside a derivative is split only when it is taken, as it may never end.
    derivative = split() if call.moving and not ctx.setting.in_derivative else ()
    if derivative is None:
        return None
    # Replicas look for a regrouping among the plan's steps alone.
    if any(regroups(ctx, body) for body in derivative) and not regroups(ctx, primal):
        return None

    def required() -> Sequence[Body]:
        if (bodies := split()) is None:
            raise ValueError(
                f"The custom derivative at {eqn.line()} mixes rows when it is differentiated "
                "again: take higher derivatives of the loss without splitting it."
            )
        return bodies

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        layout = piece.layout  # JAX keeps the rules, so they must not hold on to `piece`.

        def function(number: jax.Array, xs: Arrays) -> Arrays:
            return primal.run(PieceContext(layout, number), xs)

        with_rule = (_with_jvp if is_jvp else _with_vjp)(function, call, primal, required, layout)
        results = (with_rule if call.moving else function)(piece.number, layout.local(xs))
        return piece.merged(totals, results)

    infos = [
        ctx.setting.settle(totals[at], (eqn, at), info, info) if at in totals else info
        for at in range(len(eqn.results))
    ]
    recipe = Recipe(primal.operands, primal.results, run, infos=infos).around(primal)
    return recipe._replace(crossings=[*totals.values()], derivative=derivative, moving=call.moving)


def _agree(infos: Sequence[ValueInfo], expected: Sequence[ValueInfo]) -> bool:
    """Whether the same results are sums over the rows, and the others read no such sum."""
    pairs = zip(infos, expected, strict=True)
    return all(x.degree in (Degree.ZERO, max(y.degree, Degree.FIXED)) for x, y in pairs)


def _split_jvp(ctx: RuleContext, call: Call, primal: Body) -> Sequence[Body] | None:
    """The derivative's steps, or `None` if it cannot be split as the function is."""
    if not (graphs := call.as_written()):
        return None
    positions = [*range(len(primal.outputs)), *call.floats]
    cuts = primal.operands + [primal.operands[at] for at in call.moving]
    wanted = [primal.results[at] for at in positions]
    body = _body(ctx, graphs[0], list(map(ValueInfo, cuts)), wanted)
    if _agree(body.infos, [primal.infos[at] for at in positions]):
        return (body,)
    ctx.blame(body)
    return None


def _split_vjp(ctx: RuleContext, call: Call, primal: Body) -> Sequence[Body] | None:
    """The same for both halves. The sub-batches' gradients of a whole operand are added up.

    So each must be linear in the sums over its own rows, and in the cotangents of whole results, of
    which it has only its own term.
    """
    if not (graphs := call.halves()):
        return None
    count = len(primal.outputs)
    results = [*primal.results, *[...] * (len(graphs[0].outputs) - count)]
    forward = _body(ctx, graphs[0], list(map(ValueInfo, primal.operands)), results)
    if not _agree(forward.infos[:count], primal.infos):
        ctx.blame(forward)
        return None

    def cotangent(at: int) -> ValueInfo:
        is_term = not primal.results[at] and primal.infos[at].degree <= Degree.FIXED
        return ValueInfo(primal.results[at], degree=Degree.LINEAR if is_term else Degree.FIXED)

    wanted = [primal.operands[at] for at in call.moving]
    residuals = [ValueInfo(info.cut, degree=info.degree) for info in forward.infos[count:]]
    backward = _body(ctx, graphs[1], [*residuals, *map(cotangent, call.floats)], wanted)
    has_joins = bool(forward.joins or backward.joins)
    for at, cut, grad in zip(call.moving, wanted, backward.infos, strict=True):
        is_right = grad.degree in (Degree.ZERO, Degree.FIXED if cut else Degree.LINEAR)
        if not is_right and (cut or has_joins or not _is_next_value(ctx, at)):
            ctx.blame(forward)
            ctx.blame(backward)
            return None
    return forward, backward


def _with_jvp(plain: _OnPiece, call: Call, primal: Body, rule: _Steps, layout: Layout) -> _OnPiece:
    count, cuts = len(primal.outputs), primal.operands + [primal.operands[at] for at in call.moving]

    def jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Arrays, Tree]:
        number, xs = primals
        given = [*xs, *(tangents[1][at] for at in call.moving)]
        outputs = rule()[0].run(PieceContext(layout, number), given, cuts)
        moved = dict(zip(call.floats, outputs[count:], strict=True))
        zeros = [np.zeros(np.shape(x), jax.dtypes.float0) for x in outputs[:count]]
        return outputs[:count], [moved.get(at, zero) for at, zero in enumerate(zeros)]

    function = jax.custom_jvp(plain)
    function.defjvp(jvp)
    return function


def _with_vjp(plain: _OnPiece, call: Call, primal: Body, rule: _Steps, layout: Layout) -> _OnPiece:
    count = len(primal.outputs)

    def forward(number: jax.Array, xs: Arrays) -> tuple[Arrays, _Arguments]:
        outputs = rule()[0].run(PieceContext(layout, number), xs, primal.operands)
        return outputs[:count], (number, outputs[count:])

    def backward(saved: _Arguments, cotangents: Arrays) -> tuple[None, list[jax.Array | None]]:
        (first, second), (number, residuals) = rule(), saved
        cuts = first.results[count:] + [primal.results[at] for at in call.floats]
        given = [*residuals, *(cotangents[at] for at in call.floats)]
        grads = layout.local(second.run(PieceContext(layout, number), given, cuts))
        by_operand = dict(zip(call.moving, grads, strict=True))
        return None, [by_operand.get(at) for at in range(len(primal.inputs))]

    function = jax.custom_vjp(plain)
    function.defvjp(forward, backward)
    return function


RULES = dict.fromkeys(versions.CUSTOM_CALLS, _custom)
