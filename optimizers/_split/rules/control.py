"""Loops, branches and calls. Each analyses its body, and passes the body's crossings on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import joining, versions
from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._base.versions import ClosedJaxpr
from paxclip.optimizers._split.context import RuleContext, Wanted, at_least, rows_first, table
from paxclip.optimizers._split.cuts import Cut, Cuts
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe, Sum
from paxclip.optimizers._split.values import Degree, ValueInfo, met

_Turn = Callable[[list[ValueInfo]], Body]
"""Analyses one turn of a loop, given its carry."""


def _moved(cuts: Cuts, by: int) -> list[Cut | None]:
    return [cut and cut.moved(by) for cut in cuts]


def _settled(turn: _Turn, start: Sequence[ValueInfo]) -> tuple[list[ValueInfo], Body, bool]:
    """Finds what holds for the carry in every turn. The flag is off if totals feed each other."""
    carry = list(start)
    for _ in range(len(carry) + 3):
        body = turn(carry)
        before, carry = carry, [old.meet(new) for old, new in zip(carry, body.infos, strict=False)]
        # Each turn takes its piece of a carry that has been joined, which `ValueInfo` cannot show.
        carry = [info._replace(is_joined=info.is_joined and not info.cut) for info in carry]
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
    start = [info._replace(cut=info.cut or wanted) for info, wanted in pairs]

    def turn(carry: list[ValueInfo]) -> Body:
        wanted = at_least([info.cut for info in carry] + _moved(ctx.wanted[carried:], -1))
        return ctx.setting.body(graph, [*ctx.infos[:fixed], *carry, *slices], wanted)

    carry, body, is_settled = _settled(turn, start)
    cuts = [info.cut for info in carry]
    given = [*body.operands[:fixed], *cuts, *body.operands[first:]]
    operands = given[:first] + _moved(given[first:], 1)
    results = cuts + _moved(body.results[carried:], 1)
    is_deep = met(carry).level.model > met(ctx.infos).level.model + 1
    if not is_settled and (not is_deep or body.joins):
        ctx.blame(body)
        return None

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        def step(state: Arrays, scanned: tuple[Arrays, Arrays | None]) -> tuple[Arrays, Tree]:
            sliced, totals = scanned
            arrays = [*xs[:fixed], *state, *sliced]
            outputs, partials = body.run_inside(piece, totals, arrays, given)
            return outputs[:carried], (outputs[carried:], partials)

        scanned = xs[first:], piece.given(body.crossings)
        last, (stacked, partials) = _scan_like(ctx, length)(step, xs[fixed:first], scanned)
        piece.partials.update(zip(body.crossings, partials, strict=True))
        return [*last, *stacked]

    if is_settled:
        infos = [*carry, *body.infos[carried:]]
        return Recipe(operands, results, run, infos=infos, repeats=length).around(body)

    # The turns wait for each other's totals, as layers with batch norm do.
    carry = [info._replace(cut=cut) for info, cut in zip(start, cuts, strict=True)]
    bodies, order = [], -1 if ctx.params["reverse"] else 1
    for _ in range(length):
        bodies.append(turn(carry))
        carry = bodies[-1].infos[:carried]

    def unrolled(piece: PieceContext, xs: Arrays) -> Arrays:
        state, stacked = xs[fixed:first], []
        for at, body in zip(range(length)[::order], bodies, strict=True):
            outputs = body.run(piece, [*xs[:fixed], *state, *(x[at] for x in xs[first:])], given)
            state = outputs[:carried]
            stacked.append(outputs[carried:])
        return [*state, *map(joining.stack, zip(*stacked[::order], strict=True))]

    outputs = map(met, zip(*(body.infos[carried:] for body in bodies), strict=True))
    return Recipe(operands, results, unrolled, infos=[*carry, *outputs]).around(*bodies)


def _scan_like(ctx: RuleContext, length: int) -> Callable[..., tuple[Arrays, Tree]]:
    options = {key: ctx.params[key] for key in ("reverse", "unroll")}
    return functools.partial(jax.lax.scan, length=length, **options)


def _over_rows(ctx: RuleContext, fixed: int, carried: int) -> Recipe | None:
    """A scan along the cut, as in `lax.map`. It may carry only sums that no turn reads."""
    (graph,), first = ctx.eqn.graphs, fixed + carried
    operands = [rows_first(shape, has_rows=at >= first) for at, shape in enumerate(ctx.shapes)]
    results = [rows_first(x.shape, has_rows=at >= carried) for at, x in enumerate(ctx.eqn.results)]
    match = ctx.match(operands, results)
    only_sums = all(_is_sum(graph, fixed, at) for at in range(carried))
    if not match or ctx.eqn.has_effects or not only_sums:
        return None
    whole = [info._replace(cut=None) for info in ctx.infos]
    body = ctx.setting.body(graph, whole)
    if body.crossings:
        return None
    crossings = [Sum(ctx.eqn) for _ in range(carried)]
    outer = met(whole)
    # Each turn is one row's, so whatever is whole inside it is a piece outside.
    outputs = [x._replace(perturbed_by=x.perturbed_by & outer.perturbed_by) for x in body.infos]
    totals = []
    for at, crossing in enumerate(crossings):
        partial = met(outputs)._replace(degree=outer.degree, perturbed_by=outputs[at].perturbed_by)
        total = ctx.setting.settle(crossing, (ctx.eqn, at), partial, partial)
        totals.append(total.meet(whole[fixed + at]))

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        def step(state: Arrays, sliced: Arrays) -> tuple[Arrays, Arrays]:
            outputs = body.run(piece, [*xs[:fixed], *state, *sliced])
            return outputs[:carried], outputs[carried:]

        start = xs[fixed:first]
        zeros = piece.layout.local(list(map(jnp.zeros_like, start)))
        length = ctx.params["length"] // piece.layout.parts
        sums, stacked = _scan_like(ctx, length)(step, zeros, xs[first:])
        merged = map(jnp.add, start, piece.merged(dict(enumerate(crossings)), sums))
        return [*merged, *stacked]

    return match.running(run, crossings=crossings, infos=[*totals, *outputs[carried:]])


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
        wanted = at_least([info.cut for info in carry])
        return ctx.setting.body(graph, [*ctx.infos[tested:first], *carry], wanted)

    carry, body, is_settled = _settled(turn, ctx.infos[first:])
    condition = ctx.setting.body(test, [*ctx.infos[:tested], *carry])
    if flags := condition.results[0]:  # Under `vmap`, each row stops by itself.
        carry, body, is_settled = _settled(turn, [x._replace(cut=x.cut or flags) for x in carry])
        condition = ctx.setting.body(test, [*ctx.infos[:tested], *carry])
    cuts = [info.cut for info in carry]
    if condition.crossings or body.crossings or (flags and set(cuts) != {flags}):
        ctx.blame(condition, body)
        return None
    operands = [*condition.operands[:tested], *body.operands[: first - tested], *cuts]

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        def goes_on(state: Arrays) -> jax.Array:
            return condition.run(piece, xs[:tested] + state, operands[:tested] + cuts)[0]

        def step(state: Arrays) -> Arrays:
            new = body.run(piece, xs[tested:first] + state, operands[tested:])
            if not test.outputs[0].shape:
                return new
            by_row = goes_on(state)
            masks = [jax.lax.broadcast_in_dim(by_row, x.shape, range(by_row.ndim)) for x in new]
            return list(map(jax.lax.select, masks, new, state))

        return jax.lax.while_loop(lambda state: jnp.any(goes_on(state)), step, xs[first:])

    info = met([*ctx.infos, *carry]).opaque()
    infos = [info._replace(perturbed_by=x.perturbed_by) for x in carry]
    if is_settled and condition.infos[0].degree <= Degree.FIXED:  # No sum decides when it stops.
        infos = [x._replace(degree=last.degree) for x, last in zip(infos, carry, strict=True)]
    return Recipe(operands, cuts, run, infos=infos).around(condition, body)


def _cond(ctx: RuleContext) -> Recipe | None:
    which, *operands = ctx.infos
    setting = dataclasses.replace(ctx.setting, floor=ctx.setting.floor.meet(which))
    bodies = [setting.body(graph, operands) for graph in ctx.eqn.graphs]
    choices = zip(ctx.wanted, *(body.results for body in bodies), strict=True)
    results = [next(filter(None, cuts), None) for cuts in choices]
    bodies = [
        body if body.results == results else setting.body(graph, operands, results)
        for graph, body in zip(ctx.eqn.graphs, bodies, strict=True)
    ]
    forms = zip(*(body.operands for body in bodies), strict=True)
    given = [cuts[0] if len(set(cuts)) == 1 else None for cuts in forms]
    infos = list(map(met, zip(*(body.infos for body in bodies), strict=True)))
    if which.degree > Degree.FIXED:
        infos = [info._replace(degree=Degree.OTHER) for info in infos]

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        def traced(body: Body) -> Program[tuple[Arrays, Arrays]]:
            totals = piece.given(body.crossings)
            return Program.of(lambda: body.run_inside(piece, totals, xs[1:], given))

        branches = list(map(traced, bodies))

        def taken(branch: Program[tuple[Arrays, Arrays]]) -> tuple[Arrays, list[Arrays]]:
            outputs, partials = branch()
            return outputs, [partials if x is branch else x.zeros()[1] for x in branches]

        outputs, partials = _choose(ctx, xs[0], [functools.partial(taken, x) for x in branches])
        for body, of_body in zip(bodies, partials, strict=True):
            piece.partials.update(zip(body.crossings, of_body, strict=True))
        return list(outputs)

    return Recipe([None, *given], results, run, infos=infos).around(*bodies)


def _choose(ctx: RuleContext, index: jax.Array, calls: Sequence[Callable[[], Tree]]) -> Tree:
    """A branch for one platform may hold kernels that others cannot compile."""
    if (platforms := ctx.params.get("branches_platforms")) is None:
        return jax.lax.switch(index, calls)
    pairs = zip(platforms, calls, strict=True)
    by_name = {name: call for names, call in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(**by_name)


def _as_jaxpr(body: Body, piece: PieceContext, xs: Arrays) -> tuple[ClosedJaxpr, Arrays]:
    """Traces a body for a primitive that takes a jaxpr. Its partials follow its outputs.

    A jaxpr may not close over tracers, so it first takes the arrays that are returned with it.
    """

    def call(state: tuple[jax.Array, jax.Array | None, Arrays | None], xs: Arrays) -> Tree:
        number, share, totals = state
        inner = dataclasses.replace(piece, number=number, share=share)
        return body.run_inside(inner, totals, xs)

    state = piece.number, piece.share, piece.given(body.crossings)
    return jax.make_jaxpr(call)(state, xs), jax.tree.leaves(state)


def _annotated(ctx: RuleContext) -> Recipe:
    """A call that tells the compiler how or where to run its function."""
    body = ctx.setting.body(ctx.eqn.graphs[0], ctx.infos, at_least(ctx.wanted))
    count = len(body.outputs)

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        jaxpr, state = _as_jaxpr(body, piece, xs)
        changes: dict[str, object] = {"jaxpr": jaxpr}
        if spaces := ctx.params.get("out_memory_spaces"):
            on_device = [recent_jax.memory.Space.Device] * len(body.crossings)
            changes["out_memory_spaces"] = (*spaces, *on_device)
        results = versions.bind(ctx.eqn.traced, [*state, *xs], changes)
        piece.partials.update(zip(body.crossings, results[count:], strict=True))
        return results[:count]

    return Recipe(body.operands, body.results, run, infos=body.infos).around(body)


def _linear_solve(ctx: RuleContext) -> Recipe | None:
    """The operator, the solver and their transposes must all keep the rows apart.

    JAX's own primitive then runs them on a piece, and differentiates the solution as it would.
    """
    eqn, programs = ctx.eqn, ctx.params["jaxprs"]
    if eqn.has_effects or not any([*ctx.cuts, *ctx.wanted]):
        return None
    first = sum(ctx.params["const_lengths"])
    names = [name for name, program in programs._asdict().items() if program is not None]
    positions = {name: sorted(eqn.inputs_by_operand(at)) for at, name in enumerate(names)}
    graphs = dict(zip(names, eqn.graphs, strict=True))

    def analysed(name: str, infos: Sequence[ValueInfo], wanted: Wanted) -> Body:
        graph, inputs = graphs[name], [infos[at] for at in positions[name]]
        return ctx.setting.body(graph, inputs, wanted[: len(graph.outputs)])

    cuts = analysed("solve", ctx.infos, at_least(ctx.wanted)).results
    sides = list(zip(ctx.cuts[first:], cuts, strict=False))
    if not all(cuts) or any(given and given != cut for given, cut in sides):
        return None
    # The operator is also applied to the solution, which depends on all operands.
    infos = [*ctx.infos[:first], *(met(ctx.infos)._replace(cut=cut) for _, cut in sides)]
    bodies = {name: analysed(name, infos, cuts) for name in names}
    if any(body.crossings for body in bodies.values()):
        ctx.blame(*bodies.values())
        return None
    operands = [cut for body in bodies.values() for cut in body.operands[: -len(sides)]]

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        jaxprs, lengths, constants = {}, {}, []
        for name, body in bodies.items():
            arrays = [xs[at] for at in positions[name]]
            jaxprs[name], state = _as_jaxpr(body, piece, arrays)
            constants += [*state, *arrays[: -len(sides)]]
            lengths[name] = len(state) + len(arrays) - len(sides)
        changes = {
            "jaxprs": programs._replace(**jaxprs),
            "const_lengths": ctx.params["const_lengths"]._replace(**lengths),
        }
        return versions.bind(eqn.traced, [*constants, *xs[first:]], changes)

    info = met([*ctx.infos, *bodies["matvec"].infos]).opaque()
    recipe = Recipe([*operands, *cuts[: len(sides)]], cuts, run, infos=[info] * len(cuts))
    return recipe.around(*bodies.values())


RULES = table(
    ("compute_on xla_metadata_call", _annotated),
    ("cond", _cond),
    ("custom_linear_solve", _linear_solve),
    ("scan", _scan),
    ("while", _while),
)
