"""Functions with a custom derivative. The derivative is traced and split as the function is."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.context import Match, RuleContext, Wanted, at_least, table
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules.control import nested
from paxclip.optimizers._split.steps import (
    Body,
    Cuts,
    PieceContext,
    Recipe,
    Sum,
)
from paxclip.optimizers._split.values import Degree, ValueInfo, met


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call of such a function."""

    eqn: Eqn
    moving: Sequence[int]
    """The operands that may be differentiated."""

    @property
    def floats(self) -> list[int]:
        """The results that have a derivative."""
        return [at for at, var in enumerate(self.eqn.results) if var.is_float]

    def function(self, xs: Sequence[Any]) -> Callable[..., tuple[list[Any], list[Any]]]:
        """The call as a function of the moving operands. It returns the floats, and all results."""

        def call(*moved: Any) -> tuple[list[Any], list[Any]]:
            own = dict(zip(self.moving, moved, strict=True))
            results = versions.bind(self.eqn.traced, [own.get(*x) for x in enumerate(xs)], {})
            return [results[at] for at in self.floats], results

        return call

    def traced(self, trace: Callable[[], Any]) -> Any:
        """The result of `trace`, or `None` for a function that refuses to be differentiated."""
        memo, key = self.eqn.memo, tuple(self.moving)
        if key not in memo:
            try:
                memo[key] = trace()
            except Exception:  # The whole call raises it again, if it is ever differentiated.
                memo[key] = None
        return memo[key]


@dataclasses.dataclass(frozen=True)
class _Custom(_Call):
    """Such a call in the analysis."""

    ctx: RuleContext

    @classmethod
    def of(cls, ctx: RuleContext) -> "_Custom":
        """JAX takes no derivative by the operands that the function closes over."""
        pairs = list(enumerate(zip(ctx.eqn.operands, ctx.infos, strict=True)))
        own, is_unknown = pairs[ctx.params.get("num_consts", 0) :], ctx.setting.in_derivative
        return cls(
            ctx.eqn,
            [at for at, (x, f) in own if x.is_float and (f.perturbed_by or is_unknown)],
            ctx,
        )

    def body(self, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None = None) -> Body:
        """Analyses a part of the derivative."""
        setting = dataclasses.replace(self.ctx.setting, in_derivative=True, floor=ValueInfo())
        return setting.body(graph, inputs, wanted)


def _fixed(cuts: Cuts) -> list[ValueInfo]:
    return [ValueInfo(cut) for cut in cuts]


def _custom(ctx: RuleContext) -> Recipe | None:
    custom, eqn, is_vjp = _Custom.of(ctx), ctx.eqn, ctx.eqn.name != "custom_jvp_call"
    if not eqn.graphs:
        return None
    each = met([ctx.setting.floor, *ctx.infos])
    each = each._replace(degree=Degree.OTHER if each.degree > Degree.FIXED else Degree.FIXED)
    is_checked = bool(custom.moving) and not ctx.setting.in_derivative
    is_odd = is_vjp and is_checked and not _is_linear(custom)
    each = each._replace(needs_scale=each.needs_scale or is_odd)
    if not any([*ctx.cuts, *ctx.wanted]):
        infos = [each._replace(held_by=eqn) if is_odd else each] * len(eqn.results)
        return Match(eqn, ctx.cuts, ctx.wanted).bound()._replace(infos=infos)

    own = [ValueInfo(x.cut, perturbed_by=x.perturbed_by) for x in ctx.infos]
    primal = custom.body(eqn.graphs[0], own, at_least(ctx.wanted))
    # A result may be a sum over the rows, as that of a fused loss is.
    pairs = zip(primal.infos, primal.results, strict=True)
    crossings = {at: Sum(eqn) for at, (x, cut) in enumerate(pairs) if x.degree > Degree.FIXED}
    if any(primal.infos[at].degree != Degree.LINEAR or primal.results[at] for at in crossings):
        ctx.blame(primal)
        return None
    derive = functools.cache(lambda: (_with_vjp if is_vjp else _with_jvp)(custom, primal))
    if is_checked and derive() is None:
        return None

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        call = (_vjp_call if is_vjp else _jvp_call) if custom.moving else _plain_call
        alone = PieceContext(piece.layout, piece.number)
        return piece.summed(crossings, call(custom, primal, derive, alone, piece.layout.local(xs)))

    infos = [
        ctx.setting.settle(crossings[at], (eqn, at), each, each) if at in crossings else each
        for at in range(len(eqn.results))
    ]
    fields = nested([primal], crossings=list(crossings.values()), infos=infos)
    return Recipe(primal.operands, primal.results, run, **fields)


def _plain_call(
    custom: _Custom, primal: Body, derive: Any, piece: PieceContext, xs: list[Any]
) -> Any:
    return primal.run(piece, xs)


def _derived(custom: _Custom, derive: Callable[[], Any]) -> Any:
    """A derivative inside a derivative is split only when it is taken, as it may never end."""
    if (found := derive()) is None:
        raise ValueError(
            f"The custom derivative at {custom.eqn.line()} mixes rows when it is "
            "differentiated again: take higher derivatives of the loss without splitting it."
        )
    return found


def _with_jvp(custom: _Custom, primal: Body) -> Body | None:
    """The steps from the operands and their tangents to the results and theirs."""
    eqn, moving, count = custom.eqn, custom.moving, len(primal.inputs)

    def jvp(*given: Any) -> Any:
        moved = [given[at] for at in moving]
        _, tangents, results = jax.jvp(
            custom.function(given[:count]), moved, list(given[count:]), True
        )
        return results, tangents

    inputs = eqn.operands + [eqn.operands[at] for at in moving]
    if not (graph := custom.traced(lambda: Graph.traced(jvp, inputs, eqn))):
        return None
    cuts = primal.operands + [primal.operands[at] for at in moving]
    positions = [*range(len(eqn.results)), *custom.floats]
    body = custom.body(graph, _fixed(cuts), [primal.results[at] for at in positions])
    if _agree(body.infos, [primal.infos[at] for at in positions]):
        return body
    custom.ctx.blame(body)
    return None


def _agree(found: Sequence[ValueInfo], expected: Sequence[ValueInfo]) -> bool:
    """Whether the same results are sums over the rows, and the others read no such sum."""
    pairs = zip(found, expected, strict=True)
    return all(x.degree in (Degree.ZERO, max(y.degree, Degree.FIXED)) for x, y in pairs)


def _jvp_call(
    custom: _Custom, primal: Body, derive: Any, piece: PieceContext, xs: list[Any]
) -> Any:
    layout = piece.layout  # JAX keeps the rule, which must not hold the sweep's tracers.

    @jax.custom_jvp
    def call(number: Any, xs: list[Any]) -> list[Any]:
        return primal.run(PieceContext(layout, number), xs)

    @call.defjvp
    def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (number, xs), count = primals, len(primal.outputs)
        cuts = primal.operands + [primal.operands[at] for at in custom.moving]
        given = [*xs, *(tangents[1][at] for at in custom.moving)]
        found = _derived(custom, derive).run(PieceContext(layout, number), given, cuts)
        moved = dict(zip(custom.floats, found[count:], strict=True))
        zeros = [np.zeros(np.shape(x), jax.dtypes.float0) for x in found[:count]]
        return found[:count], [moved.get(*each) for each in enumerate(zeros)]

    return call(piece.number, xs)


class _Halves(NamedTuple):
    """The forward half returns the results and the residuals. The backward half takes the latter,
    and the results' cotangents."""

    forward: Any
    backward: Any


def _trace_halves(custom: _Call) -> _Halves:
    eqn, structures = custom.eqn, []

    def forward(*xs: Any) -> Any:
        moved = [xs[at] for at in custom.moving]
        _, pullback, results = jax.vjp(custom.function(xs), *moved, has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return results, residuals

    first = Graph.traced(forward, eqn.operands, eqn)
    residuals: list[Var] = first.outputs[len(eqn.results) :]

    def backward(*xs: Any) -> Any:
        return structures[0].unflatten(xs[: len(residuals)])(list(xs[len(residuals) :]))

    cotangents = [eqn.results[at] for at in custom.floats]
    return _Halves(first, Graph.traced(backward, residuals + cotangents, eqn))


def halves(eqn: Eqn) -> Sequence[Graph]:
    """Traces both halves of a call's derivative by all its floats, if it has one."""
    own = list(enumerate(eqn.operands))[eqn.params.get("num_consts", 0) :]
    call = _Call(dataclasses.replace(eqn, memo={}), [at for at, var in own if var.is_float])
    return call.traced(functools.partial(_trace_halves, call)) or ()


def backward_rules(eqn: Eqn, twin: Eqn) -> Iterator[tuple[Graph, Graph | None]]:
    """The backward rules that the analysis has traced for `eqn`, each with that of its `twin`."""
    for moving, halves in eqn.memo.items():
        if isinstance(halves, _Halves):
            call = _Call(twin, moving)
            other = call.traced(functools.partial(_trace_halves, call))
            yield halves.backward, other and other.backward


def _is_next_value(custom: _Custom, at: int) -> bool:
    """Whether an operand's cotangent is a next value, which is merged by its maximum."""
    reads = custom.ctx.infos[at].perturbed_by
    return bool(reads) and not reads & ~custom.ctx.setting.overwritten


def _is_linear(custom: _Custom) -> bool:
    """Whether the gradients are linear in the cotangents. One that clips them is not."""
    if not (halves := custom.traced(lambda: _trace_halves(custom))):
        return True
    linear = [ValueInfo(degree=Degree.LINEAR)] * len(custom.floats)
    inputs = [ValueInfo()] * (len(halves.backward.inputs) - len(linear)) + linear
    pairs = zip(custom.moving, custom.body(halves.backward, inputs).infos, strict=True)
    allowed = (Degree.ZERO, Degree.LINEAR)
    return all(x.degree in allowed or _is_next_value(custom, at) for at, x in pairs)


def _with_vjp(custom: _Custom, primal: Body) -> _Halves | None:
    """The steps of both halves.

    The sub-batches' gradients of a whole operand are added up. So each must be linear in the sums
    over its own rows, and in the cotangents of whole results, of which it has only its own term.
    """
    if not (halves := custom.traced(lambda: _trace_halves(custom))):
        return None
    count, extra = len(primal.outputs), len(halves.forward.outputs) - len(primal.outputs)
    forward = custom.body(
        halves.forward, _fixed(primal.operands), [*primal.results, *[...] * extra]
    )
    cuts = forward.results
    if not _agree(forward.infos[:count], primal.infos):
        custom.ctx.blame(forward)
        return None

    def cotangent(at: int) -> ValueInfo:
        is_own_term = not cuts[at] and primal.infos[at].degree <= Degree.FIXED
        return ValueInfo(cuts[at], degree=Degree.LINEAR if is_own_term else Degree.FIXED)

    wanted = [primal.operands[at] for at in custom.moving]
    saved = [ValueInfo(each.cut, degree=each.degree) for each in forward.infos[count:]]
    inputs = saved + list(map(cotangent, custom.floats))
    backward = custom.body(halves.backward, inputs, wanted)
    has_joins = bool(forward.joins or backward.joins)
    for at, cut, found in zip(custom.moving, wanted, backward.infos, strict=True):
        is_right = found.degree in (Degree.ZERO, Degree.FIXED if cut else Degree.LINEAR)
        if not is_right and (cut or has_joins or not _is_next_value(custom, at)):
            custom.ctx.blame(forward)
            custom.ctx.blame(backward)
            return None
    return _Halves(forward, backward)


def _vjp_call(
    custom: _Custom, primal: Body, derive: Any, piece: PieceContext, xs: list[Any]
) -> Any:
    count, layout = len(primal.outputs), piece.layout

    @jax.custom_vjp
    def call(number: Any, xs: list[Any]) -> list[Any]:
        return primal.run(PieceContext(layout, number), xs)

    def forward(number: Any, xs: list[Any]) -> Any:
        half = _derived(custom, derive).forward
        found = half.run(PieceContext(layout, number), xs, primal.operands)
        return found[:count], (number, found[count:])

    def backward(saved: Any, cotangents: list[Any]) -> Any:
        halves, (number, residuals) = derive(), saved
        cuts = halves.forward.results[count:] + [primal.results[at] for at in custom.floats]
        given = [*residuals, *(cotangents[at] for at in custom.floats)]
        found = halves.backward.run(PieceContext(layout, number), given, cuts)
        grads = dict(zip(custom.moving, layout.local(found), strict=True))
        return None, [grads.get(at) for at in range(len(primal.inputs))]

    call.defvjp(forward, backward)
    return call(piece.number, xs)


RULES = table(("call_hi_primitive custom_jvp_call custom_vjp_call", _custom))
