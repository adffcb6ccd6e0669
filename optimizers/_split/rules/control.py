"""Loops and branches. Each analyses its body, and passes the body's sites on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._split.asks import Ask, at_least, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.facts import Degree, Facts, met
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.steps import Body, Cuts, Recipe, Site, Sweep


def nested(bodies: Sequence[Body], **fields: Any) -> dict[str, Any]:
    """The fields of a recipe that runs these bodies."""
    sites = [site for body in bodies for site in body.sites]
    is_fresh = any(step.recipe.is_fresh for body in bodies for step in body.steps)
    return {"bodies": bodies, "sites": sites, "is_fresh": is_fresh} | fields


def _moved(cuts: Cuts, by: int) -> list[Cut | None]:
    return [cut and cut.moved(by) for cut in cuts]


def _settled(
    turn: Callable[[list[Facts]], Body], start: Sequence[Facts]
) -> tuple[list[Facts], Body, bool]:
    """Finds facts of the carry that hold in every turn, unless totals feed each other."""
    carry = list(start)
    for _ in range(len(carry) + 3):
        body = turn(carry)
        before, carry = carry, [old.meet(new) for old, new in zip(carry, body.facts, strict=False)]
        # Each turn takes its piece of a carry that has been joined, which `Facts` cannot show.
        carry = [each._replace(is_joined=each.is_joined and not each.cut) for each in carry]
        if carry == before:
            return carry, body, True
    return carry, body, False


def _scan(ask: Ask) -> Recipe | None:
    (graph,), length = ask.eqn.graphs, ask.params["length"]
    fixed, carried = versions.scan_arity(ask.eqn.traced)
    first = fixed + carried
    scanned = [*ask.cuts[first:], *ask.wanted[carried:]]
    if any(cut and cut.dim == 0 for cut in scanned):
        return _over_rows(ask, fixed, carried)
    slices = [x._replace(cut=x.cut and x.cut.moved(-1)) for x in ask.facts[first:]]
    pairs = zip(ask.facts[fixed:first], ask.wanted, strict=False)
    start = [each._replace(cut=each.cut or wanted) for each, wanted in pairs]

    def turn(carry: list[Facts]) -> Body:
        wanted = at_least([each.cut for each in carry] + _moved(ask.wanted[carried:], -1))
        return ask.setting.body(graph, [*ask.facts[:fixed], *carry, *slices], wanted)

    carry, body, is_settled = _settled(turn, start)
    cuts = [each.cut for each in carry]
    given = [*body.operands[:fixed], *cuts, *body.operands[first:]]
    operands = given[:first] + _moved(given[first:], 1)
    results = cuts + _moved(body.results[carried:], 1)
    if not is_settled:
        is_deep = met(carry).level.model > met(ask.facts).level.model + 1
        if not is_deep or any(site.joins for site in body.sites):
            ask.blame(body)
            return None
        start = [x._replace(cut=cut) for x, cut in zip(start, cuts, strict=True)]
        return _unrolled(ask, turn, start, Recipe(operands, results, lambda sweep, xs: xs))

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        def step(state: list[Any], each: Any) -> Any:
            inner = sweep.inside(body.sites, each[1])
            outputs = body.run(inner, [*xs[:fixed], *state, *each[0]], given)
            return outputs[:carried], (outputs[carried:], [inner.partials[s] for s in body.sites])

        last, (stacked, partials) = _like(ask, length)(
            step, xs[fixed:first], (xs[first:], sweep.given(body.sites))
        )
        sweep.partials.update(zip(body.sites, partials, strict=True))
        return [*last, *stacked]

    fields = nested([body], facts=[*carry, *body.facts[carried:]], repeats=length)
    return Recipe(operands, results, run, **fields)


def _like(ask: Ask, length: int) -> Any:
    options = {key: ask.params[key] for key in ("reverse", "unroll")}
    return functools.partial(jax.lax.scan, length=length, **options)


def _unrolled(
    ask: Ask, turn: Callable[[list[Facts]], Body], carry: list[Facts], forms: Recipe
) -> Recipe:
    """A scan whose turns wait for each other's totals, as layers with batch norm do."""
    fixed, carried = versions.scan_arity(ask.eqn.traced)
    first, order = fixed + carried, -1 if ask.params["reverse"] else 1
    given = [*forms.operands[:first], *_moved(forms.operands[first:], -1)]
    bodies = []
    for _ in range(ask.params["length"]):
        bodies.append(turn(carry))
        carry = bodies[-1].facts[:carried]

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        state, stacked = xs[fixed:first], []
        for at, body in zip(range(len(bodies))[::order], bodies, strict=True):
            outputs = body.run(sweep, [*xs[:fixed], *state, *(x[at] for x in xs[first:])], given)
            state = outputs[:carried]
            stacked.append(outputs[carried:])
        return [*state, *map(jnp.stack, zip(*stacked[::order], strict=True))]

    outputs = map(met, zip(*(body.facts[carried:] for body in bodies), strict=True))
    return forms._replace(run=run, **nested(bodies, facts=[*carry, *outputs]))


def _over_rows(ask: Ask, fixed: int, carried: int) -> Recipe | None:
    """A scan along the cut, as in `lax.map`. It may carry only sums that no turn reads."""
    (graph,), first = ask.eqn.graphs, fixed + carried
    rest = [[None] * len(var.shape) for var in (*ask.eqn.operands, *ask.eqn.results)]
    operands, results = rest[: len(ask.shapes)], rest[len(ask.shapes) :]
    found = ask.match(
        operands[:first] + [["rows", *each[1:]] for each in operands[first:]],
        results[:carried] + [["rows", *each[1:]] for each in results[carried:]],
    )
    if (
        not found
        or ask.eqn.has_effects
        or not all(_is_sum(graph, fixed, n) for n in range(carried))
    ):
        return None
    whole = [each._replace(cut=None) for each in ask.facts]
    body = ask.setting.body(graph, whole)
    sites = [Site(ask.eqn) for _ in range(carried)]
    partial = met(body.facts)._replace(held_by=None, degree=met(whole).degree)
    totals = [
        ask.setting.settle(site, (ask.eqn, at), partial, partial).meet(whole[fixed + at])
        for at, site in enumerate(sites)
    ]

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        def step(state: list[Any], each: list[Any]) -> Any:
            outputs = body.run(sweep, [*xs[:fixed], *state, *each])
            return outputs[:carried], outputs[carried:]

        start = xs[fixed:first]
        zeros = sweep.layout.local(list(map(jnp.zeros_like, start)))
        sums, stacked = _like(ask, ask.params["length"] // ask.count)(step, zeros, xs[first:])
        merged = map(jnp.add, start, sweep.summed(dict(enumerate(sites)), sums))
        return [*merged, *stacked]

    mapped = [each._replace(held_by=None) for each in body.facts[carried:]]
    return found.running(run, sites=sites, facts=[*totals, *mapped])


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


def _while(ask: Ask) -> Recipe | None:
    test, graph = ask.eqn.graphs
    tested = ask.params["cond_nconsts"]
    first = tested + ask.params["body_nconsts"]

    def turn(carry: list[Facts]) -> Body:
        wanted = at_least([each.cut for each in carry])
        return ask.setting.body(graph, [*ask.facts[tested:first], *carry], wanted)

    carry, body, _ = _settled(turn, ask.facts[first:])
    condition = ask.setting.body(test, [*ask.facts[:tested], *carry])
    if flags := condition.results[0]:  # Under `vmap`, each row stops by itself.
        carry, body, _ = _settled(turn, [x._replace(cut=x.cut or flags) for x in carry])
        condition = ask.setting.body(test, [*ask.facts[:tested], *carry])
    cuts = [each.cut for each in carry]
    if condition.sites or body.sites or (flags and set(cuts) != {flags}):
        ask.blame(condition)
        ask.blame(body)
        return None
    operands = [*condition.operands[:tested], *body.operands[: first - tested], *cuts]

    def run(sweep: Sweep, xs: list[Any]) -> Sequence[Any]:
        def goes_on(state: list[Any]) -> Any:
            return condition.run(sweep, xs[:tested] + state, operands[:tested] + cuts)[0]

        def step(state: list[Any]) -> list[Any]:
            new = body.run(sweep, xs[tested:first] + state, operands[tested:])
            if not test.outputs[0].shape:
                return new
            own = goes_on(state)
            masks = [jax.lax.broadcast_in_dim(own, x.shape, range(own.ndim)) for x in new]
            return list(map(jax.lax.select, masks, new, state))

        last: list[Any] = jax.lax.while_loop(lambda x: jnp.any(goes_on(x)), step, xs[first:])
        return last

    each = met([*ask.facts, *carry])
    each = each._replace(degree=Degree.OTHER if each.degree > Degree.FIXED else Degree.FIXED)
    return Recipe(operands, cuts, run, **nested([condition, body], facts=[each] * len(cuts)))


def _cond(ask: Ask) -> Recipe | None:
    which, *facts = ask.facts
    setting = dataclasses.replace(ask.setting, floor=ask.setting.floor.meet(which))
    bodies = [setting.body(graph, facts) for graph in ask.eqn.graphs]
    choices = zip(ask.wanted, *(body.results for body in bodies), strict=True)
    results = [next(filter(None, cuts), None) for cuts in choices]
    bodies = [
        body if body.results == results else setting.body(graph, facts, results)
        for graph, body in zip(ask.eqn.graphs, bodies, strict=True)
    ]
    forms = zip(*(body.operands for body in bodies), strict=True)
    given = [cuts[0] if len(set(cuts)) == 1 else None for cuts in forms]
    fields = nested(bodies, facts=list(map(met, zip(*(x.facts for x in bodies), strict=True))))
    if which.degree > Degree.FIXED:
        fields["facts"] = [each._replace(degree=Degree.OTHER) for each in fields["facts"]]

    def run(sweep: Sweep, xs: list[Any]) -> list[Any]:
        def branch(body: Body) -> tuple[list[Any], list[Any]]:
            inner = sweep.inside(body.sites, sweep.given(body.sites))
            outputs = body.run(inner, xs[1:], given)
            return outputs, [inner.partials[site] for site in body.sites]

        programs = [Program.of(functools.partial(branch, body)) for body in bodies]

        def taken(own: Program[Any]) -> tuple[list[Any], list[Any]]:
            outputs, partials = own()
            return outputs, [partials if each is own else each.zeros()[1] for each in programs]

        calls = [functools.partial(taken, each) for each in programs]
        outputs, partials = _choose(ask.params.get("branches_platforms"), xs[0], calls)
        sweep.partials.update(zip(fields["sites"], jax.tree.leaves(partials), strict=True))
        return list(outputs)

    return Recipe([None, *given], results, run, **fields)


def _choose(platforms: Any, index: Any, calls: Sequence[Callable[[], Any]]) -> Any:
    """A branch for one platform may hold kernels that others cannot compile."""
    if platforms is None:
        return jax.lax.switch(index, calls)
    pairs = zip(platforms, calls, strict=True)
    return jax.lax.platform_dependent(**{n: call for ns, call in pairs for n in ns or ["default"]})


RULES = table(("cond", _cond), ("scan", _scan), ("while", _while))
