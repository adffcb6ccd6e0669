"""Loops and branches. Each analyses its body, and passes the body's crossings on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._split.context import RuleContext, at_least, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.steps import (
    Body,
    Cuts,
    PieceContext,
    Recipe,
    Sum,
)
from paxclip.optimizers._split.values import Degree, ValueInfo, met


def nested(bodies: Sequence[Body], **fields: Any) -> dict[str, Any]:
    """The fields of a recipe that runs these bodies."""
    crossings = [crossing for body in bodies for crossing in body.crossings]
    is_fresh = any(step.recipe.is_fresh for body in bodies for step in body.steps)
    return {"bodies": bodies, "crossings": crossings, "is_fresh": is_fresh} | fields


def _moved(cuts: Cuts, by: int) -> list[Cut | None]:
    return [cut and cut.moved(by) for cut in cuts]


def _settled(
    turn: Callable[[list[ValueInfo]], Body], start: Sequence[ValueInfo]
) -> tuple[list[ValueInfo], Body, bool]:
    """Finds facts of the carry that hold in every turn, unless totals feed each other."""
    carry = list(start)
    for _ in range(len(carry) + 3):
        body = turn(carry)
        before, carry = carry, [old.meet(new) for old, new in zip(carry, body.infos, strict=False)]
        # Each turn takes its piece of a carry that has been joined, which `ValueInfo` cannot show.
        carry = [each._replace(is_joined=each.is_joined and not each.cut) for each in carry]
        if carry == before:
            return carry, body, True
    return carry, body, False


def _scan(ctx: RuleContext) -> Recipe | None:
    (graph,), length = ctx.eqn.graphs, ctx.params["length"]
    fixed, carried = versions.scan_arity(ctx.eqn.traced)
    first = fixed + carried
    scanned = [*ctx.cuts[first:], *ctx.wanted[carried:]]
    if any(cut and cut.dim == 0 for cut in scanned):
        return _over_rows(ctx, fixed, carried)
    slices = [x._replace(cut=x.cut and x.cut.moved(-1)) for x in ctx.infos[first:]]
    pairs = zip(ctx.infos[fixed:first], ctx.wanted, strict=False)
    start = [each._replace(cut=each.cut or wanted) for each, wanted in pairs]

    def turn(carry: list[ValueInfo]) -> Body:
        wanted = at_least([each.cut for each in carry] + _moved(ctx.wanted[carried:], -1))
        return ctx.setting.body(graph, [*ctx.infos[:fixed], *carry, *slices], wanted)

    carry, body, is_settled = _settled(turn, start)
    cuts = [each.cut for each in carry]
    given = [*body.operands[:fixed], *cuts, *body.operands[first:]]
    operands = given[:first] + _moved(given[first:], 1)
    results = cuts + _moved(body.results[carried:], 1)
    if not is_settled:
        is_deep = met(carry).level.model > met(ctx.infos).level.model + 1
        if not is_deep or body.joins:
            ctx.blame(body)
            return None
        start = [x._replace(cut=cut) for x, cut in zip(start, cuts, strict=True)]
        return _unrolled(ctx, turn, start, Recipe(operands, results, lambda piece, xs: xs))

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        def step(state: list[Any], each: Any) -> Any:
            inner = piece.inside(body.crossings, each[1])
            outputs = body.run(inner, [*xs[:fixed], *state, *each[0]], given)
            return outputs[:carried], (
                outputs[carried:],
                [inner.partials[s] for s in body.crossings],
            )

        last, (stacked, partials) = _like(ctx, length)(
            step, xs[fixed:first], (xs[first:], piece.given(body.crossings))
        )
        piece.partials.update(zip(body.crossings, partials, strict=True))
        return [*last, *stacked]

    fields = nested([body], infos=[*carry, *body.infos[carried:]], repeats=length)
    return Recipe(operands, results, run, **fields)


def _like(ctx: RuleContext, length: int) -> Any:
    options = {key: ctx.params[key] for key in ("reverse", "unroll")}
    return functools.partial(jax.lax.scan, length=length, **options)


def _unrolled(
    ctx: RuleContext, turn: Callable[[list[ValueInfo]], Body], carry: list[ValueInfo], forms: Recipe
) -> Recipe:
    """A scan whose turns wait for each other's totals, as layers with batch norm do."""
    fixed, carried = versions.scan_arity(ctx.eqn.traced)
    first, order = fixed + carried, -1 if ctx.params["reverse"] else 1
    given = [*forms.operands[:first], *_moved(forms.operands[first:], -1)]
    bodies = []
    for _ in range(ctx.params["length"]):
        bodies.append(turn(carry))
        carry = bodies[-1].infos[:carried]

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        state, stacked = xs[fixed:first], []
        for at, body in zip(range(len(bodies))[::order], bodies, strict=True):
            outputs = body.run(piece, [*xs[:fixed], *state, *(x[at] for x in xs[first:])], given)
            state = outputs[:carried]
            stacked.append(outputs[carried:])
        return [*state, *map(jnp.stack, zip(*stacked[::order], strict=True))]

    outputs = map(met, zip(*(body.infos[carried:] for body in bodies), strict=True))
    return forms._replace(run=run, **nested(bodies, infos=[*carry, *outputs]))


def _over_rows(ctx: RuleContext, fixed: int, carried: int) -> Recipe | None:
    """A scan along the cut, as in `lax.map`. It may carry only sums that no turn reads."""
    (graph,), first = ctx.eqn.graphs, fixed + carried
    rest = [[None] * len(var.shape) for var in (*ctx.eqn.operands, *ctx.eqn.results)]
    operands, results = rest[: len(ctx.shapes)], rest[len(ctx.shapes) :]
    found = ctx.match(
        operands[:first] + [["rows", *each[1:]] for each in operands[first:]],
        results[:carried] + [["rows", *each[1:]] for each in results[carried:]],
    )
    if (
        not found
        or ctx.eqn.has_effects
        or not all(_is_sum(graph, fixed, n) for n in range(carried))
    ):
        return None
    whole = [each._replace(cut=None) for each in ctx.infos]
    body = ctx.setting.body(graph, whole)
    crossings = [Sum(ctx.eqn) for _ in range(carried)]
    partial = met(body.infos)._replace(held_by=None, degree=met(whole).degree)
    totals = [
        ctx.setting.settle(crossing, (ctx.eqn, at), partial, partial).meet(whole[fixed + at])
        for at, crossing in enumerate(crossings)
    ]

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        def step(state: list[Any], each: list[Any]) -> Any:
            outputs = body.run(piece, [*xs[:fixed], *state, *each])
            return outputs[:carried], outputs[carried:]

        start = xs[fixed:first]
        zeros = piece.layout.local(list(map(jnp.zeros_like, start)))
        sums, stacked = _like(ctx, ctx.params["length"] // ctx.count)(step, zeros, xs[first:])
        merged = map(jnp.add, start, piece.summed(dict(enumerate(crossings)), sums))
        return [*merged, *stacked]

    mapped = [each._replace(held_by=None) for each in body.infos[carried:]]
    return found.running(run, crossings=crossings, infos=[*totals, *mapped])


def _is_sum(graph: Graph, fixed: int, position: int) -> bool:
    """Whether each turn only adds to this part of the carry."""
    old, new = graph.inputs[fixed + position], graph.outputs[position]
    uses = [var for eqn in graph.eqns for var in eqn.operands] + graph.outputs
    while new is not old:
        eqn = new.source
        if not eqn or uses.count(new) != 1 or eqn.name not in ("add", "convert_element_type"):
            return False
        chain = [x for x in eqn.operands if x is old or (x.source and old in x.source.operands)]
        if len(chain) != 1:
            return False
        new = chain[0]
    return uses.count(old) == 1 and graph.outputs[position] is not old


def _while(ctx: RuleContext) -> Recipe | None:
    test, graph = ctx.eqn.graphs
    tested = ctx.params["cond_nconsts"]
    first = tested + ctx.params["body_nconsts"]

    def turn(carry: list[ValueInfo]) -> Body:
        wanted = at_least([each.cut for each in carry])
        return ctx.setting.body(graph, [*ctx.infos[tested:first], *carry], wanted)

    carry, body, _ = _settled(turn, ctx.infos[first:])
    condition = ctx.setting.body(test, [*ctx.infos[:tested], *carry])
    if flags := condition.results[0]:  # Under `vmap`, each row stops by itself.
        carry, body, _ = _settled(turn, [x._replace(cut=x.cut or flags) for x in carry])
        condition = ctx.setting.body(test, [*ctx.infos[:tested], *carry])
    cuts = [each.cut for each in carry]
    if condition.crossings or body.crossings or (flags and set(cuts) != {flags}):
        ctx.blame(condition)
        ctx.blame(body)
        return None
    operands = [*condition.operands[:tested], *body.operands[: first - tested], *cuts]

    def run(piece: PieceContext, xs: list[Any]) -> Sequence[Any]:
        def goes_on(state: list[Any]) -> Any:
            return condition.run(piece, xs[:tested] + state, operands[:tested] + cuts)[0]

        def step(state: list[Any]) -> list[Any]:
            new = body.run(piece, xs[tested:first] + state, operands[tested:])
            if not test.outputs[0].shape:
                return new
            own = goes_on(state)
            masks = [jax.lax.broadcast_in_dim(own, x.shape, range(own.ndim)) for x in new]
            return list(map(jax.lax.select, masks, new, state))

        last: list[Any] = jax.lax.while_loop(lambda x: jnp.any(goes_on(x)), step, xs[first:])
        return last

    each = met([*ctx.infos, *carry])
    each = each._replace(degree=Degree.OTHER if each.degree > Degree.FIXED else Degree.FIXED)
    return Recipe(operands, cuts, run, **nested([condition, body], infos=[each] * len(cuts)))


def _cond(ctx: RuleContext) -> Recipe | None:
    which, *infos = ctx.infos
    setting = dataclasses.replace(ctx.setting, floor=ctx.setting.floor.meet(which))
    bodies = [setting.body(graph, infos) for graph in ctx.eqn.graphs]
    choices = zip(ctx.wanted, *(body.results for body in bodies), strict=True)
    results = [next(filter(None, cuts), None) for cuts in choices]
    bodies = [
        body if body.results == results else setting.body(graph, infos, results)
        for graph, body in zip(ctx.eqn.graphs, bodies, strict=True)
    ]
    forms = zip(*(body.operands for body in bodies), strict=True)
    given = [cuts[0] if len(set(cuts)) == 1 else None for cuts in forms]
    fields = nested(bodies, infos=list(map(met, zip(*(x.infos for x in bodies), strict=True))))
    if which.degree > Degree.FIXED:
        fields["infos"] = [each._replace(degree=Degree.OTHER) for each in fields["infos"]]

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        def branch(body: Body) -> tuple[list[Any], list[Any]]:
            inner = piece.inside(body.crossings, piece.given(body.crossings))
            outputs = body.run(inner, xs[1:], given)
            return outputs, [inner.partials[crossing] for crossing in body.crossings]

        programs = [Program.of(functools.partial(branch, body)) for body in bodies]

        def taken(own: Program[Any]) -> tuple[list[Any], list[Any]]:
            outputs, partials = own()
            return outputs, [partials if each is own else each.zeros()[1] for each in programs]

        calls = [functools.partial(taken, each) for each in programs]
        outputs, partials = _choose(ctx.params.get("branches_platforms"), xs[0], calls)
        piece.partials.update(zip(fields["crossings"], jax.tree.leaves(partials), strict=True))
        return list(outputs)

    return Recipe([None, *given], results, run, **fields)


def _choose(platforms: Any, index: Any, calls: Sequence[Callable[[], Any]]) -> Any:
    """A branch for one platform may hold kernels that others cannot compile."""
    if platforms is None:
        return jax.lax.switch(index, calls)
    pairs = zip(platforms, calls, strict=True)
    return jax.lax.platform_dependent(**{n: call for ns, call in pairs for n in ns or ["default"]})


RULES = table(("cond", _cond), ("scan", _scan), ("while", _while))
