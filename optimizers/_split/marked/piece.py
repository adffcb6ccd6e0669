"""The operation that computes a marked function's results for one piece, from the small trace.

The user's word covers the rows of the function's arguments, and no more. Whatever else would differ
from the big batch is an obstacle, for which the rows stay joined.
"""

import functools
import itertools
from collections.abc import Collection, Generator, Sequence

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn, Graph, Role, Var, needed
from paxclip.optimizers._split.marked import numbers
from paxclip.optimizers._split.marked.counterparts import Call
from paxclip.optimizers._split.rules import RULES, derivatives
from paxclip.optimizers._split.rules.randomness import DRAWS
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.steps import Slot

_OF_EQUINOX = "maybe_set nonbatchable select_if_vmap unvmap_all unvmap_any unvmap_max vprim".split()
"""What its loops are made of. They read counters, which are no seeds."""
_LARGEST_SEED = 4
"""The number of words in the longest of JAX's keys."""


def cut_of(whole: Var, piece: Var, count: int, groups: int) -> Cut | None:
    """The cut into `count` such pieces, each of which takes its turn among `groups` runs."""
    cuts = [Cut(dim, n // groups) for dim, n in enumerate(whole.shape) if n and n % groups == 0]
    return next((cut for cut in cuts if cut.piece(whole.shape, count) == piece.shape), None)


def operation(
    call: Call, names: Collection[str], count: int, groups: int, slots: Collection[Slot] = ()
) -> Eqn | str:
    """The operation for those of the named results that have rows, or the obstacle to it.

    `slots` are the forms in which the rules read the variables of the big trace.
    """
    (big,), (small,), known = call.big.graphs, call.small.graphs, call.counterparts
    cut_like = functools.partial(cut_of, count=count, groups=groups)
    rows = {
        var: name
        for var, name in zip(small.inputs, call.small.params["arguments"], strict=True)
        if name and var in known and (cut := cut_like(known[var], var)) and cut.dim == 0
    }
    if not rows:
        return "none of its arguments has the batch's rows first: pass them so"
    by_default = [var for var, name in rows.items() if name.startswith(Role.ARGUMENT.value)]
    if len({var.shape[0] for var in by_default}) > 1:
        return "its arguments have different numbers of rows: name its own in batch_argnums"
    returned = dict(zip(call.small.params["returned"], small.outputs, strict=True))
    sizes = {known[argument].shape[0] for argument in rows}
    results = {
        var: returned[name]
        for var, name in zip(big.outputs, call.big.params["returned"], strict=True)
        if name in names and name in returned and (cut := cut_like(var, returned[name]))
        if var.shape[cut.dim] in sizes
    }
    if not results:
        return "no result has one row for each of its arguments' rows: let it return those"

    graph = _computing(call, list(results.values()))
    if any(var not in known or var.aval.dtype != known[var].aval.dtype for var in graph.inputs):
        return "it closes over a value that is made from the rows: pass that as an argument"
    cuts = {var: cut_like(known[var], var) for var in graph.inputs}
    for var, cut in cuts.items():
        is_own = var in rows or var not in small.inputs  # It is an argument's rows, or a draw.
        if var.shape != known[var].shape and not (cut and is_own):
            return (
                "each row may read all rows of another array: if it reads only its own, pass that "
                "array as an argument with its rows first, and name it in any batch_argnums"
            )
        if cut and var not in small.inputs:
            # Its shape does not tell whether a longer draw is two views, or the tokens of each row.
            forms = {form for whole, form in slots if form and whole is known[var]}
            if not forms and known[var].shape[cut.dim] in sizes:
                forms = {cut}
            if [form.piece(known[var].shape, count) for form in forms] != [var.shape]:
                return "it is not known which rows its draws belong to: draw for each row"
            (cuts[var],) = forms
    if obstacle := _repeated(graph, [var for var, cut in cuts.items() if not cut]):
        return obstacle
    operands = [known[var] for var in graph.inputs]
    if numbers.of(big, results, operands) != numbers.of(graph, graph.outputs):
        return "a number in it follows the number of rows: move that part out of it"

    params = {
        "operands": [*cuts.values()],
        "results": [cut_like(*pair) for pair in results.items()],
    }
    effects = {effect for eqn in graph.eqns for effect in eqn.traced.effects}
    traced = call.big.traced.replace(params=params, effects=effects)
    return Eqn(ON_TRUST, operands, [*results], [graph], traced, call.big.callers, call.big.scopes)


def substituted(graph: Graph, piece: Eqn) -> Graph:
    """A graph in which `piece` computes its results, and all that only served those is gone."""
    later, before, after = set(piece.results), list[Eqn](), list[Eqn]()
    for eqn in graph.eqns:
        if eqn.results and set(piece.results).issuperset(eqn.results):
            continue
        if later.isdisjoint(eqn.operands):
            before.append(eqn)
        else:
            later.update(eqn.results)
            after.append(eqn)
    eqns = [*before, piece, *after]
    # The piece has the side effects that results depend on, unless other results read them too.
    rest = needed([eqn for eqn in eqns if eqn is piece or not _is_stateful(eqn)], graph.outputs)
    is_complete = set(graph.inputs).issuperset(_inputs(rest, graph.outputs))
    return Graph(graph.inputs, rest if is_complete else needed(eqns, graph.outputs), graph.outputs)


def _computing(call: Call, outputs: list[Var]) -> Graph:
    """The part of the small trace that computes these, less what must not run for each piece.

    That is a print, a random draw, or a custom derivative that may need all of a weight's gradient.
    """
    (small,), known = call.small.graphs, call.counterparts
    from_rows = {var for var in small.inputs if var not in known or var.shape != known[var].shape}
    inside = []
    for eqn in small.eqns:
        if eqn.has_effects or from_rows.intersection(eqn.operands):
            from_rows.update(eqn.results)
        elif all(var in known for var in eqn.results) and any(map(_draws_or_derives, eqn.walk())):
            continue
        if eqn.results or _is_stateful(eqn):
            inside.append(eqn)
    eqns = needed(inside, outputs)
    return Graph(_inputs(eqns, outputs), eqns, outputs)


def _inputs(eqns: Sequence[Eqn], outputs: Sequence[Var]) -> list[Var]:
    made = {var for eqn in eqns for var in eqn.results}
    read = [*(var for eqn in eqns for var in eqn.operands), *outputs]
    return [var for var in dict.fromkeys(read) if var.value is None and var not in made]


def _draws_or_derives(eqn: Eqn) -> bool:
    makes_key = any(var.is_of(jax.dtypes.prng_key) for var in eqn.results)
    return makes_key or eqn.name in (*DRAWS, "pure_callback", *versions.CUSTOM_VJPS)


def _is_stateful(eqn: Eqn) -> bool:
    """Whether results may depend on a side effect of it, as they do not on a print."""
    return eqn.has_effects and (eqn.uses_reference or bool(eqn.results))


def _repeated(graph: Graph, common: Collection[Var]) -> str | None:
    """The obstacle in what each piece would do alike, as all have the inputs `common`."""
    for eqn, shared in _with_shared_operands(graph, common):
        if _may_draw(eqn, shared):
            return (
                f"each sub-batch might draw the same numbers at {eqn.line()}: give that a key for "
                "each row, or numbers drawn before it, and let a callback close over other integers"
            )
        is_weight = shared == eqn.operands and any(x.is_float and x.value is None for x in shared)
        if eqn.name in versions.CUSTOM_VJPS and is_weight:
            return (
                f"the custom derivative at {eqn.line()} may need the gradient of all rows at once: "
                "move it out of the function"
            )
    return None


def _with_shared_operands(
    graph: Graph, inputs: Collection[Var], order: int = 1
) -> Generator[tuple[Eqn, list[Var]], None, list[bool]]:
    """All operations and their custom derivatives', with the operands that only `inputs` decide.

    It returns which outputs are such.
    """
    common = set(inputs)
    for eqn in graph.eqns:
        shared = [var for var in eqn.operands if var.value is not None or var in common]
        if shared == eqn.operands:
            common.update(eqn.results)
        yield eqn, shared
        for inner, given in eqn.calls():
            passed = [var for var, outer in given.items() if outer in shared]
            ends = yield from _with_shared_operands(inner, passed, order)
            if len(ends) == len(eqn.results):  # A key may pass through it beside the rows.
                common.update(itertools.compress(eqn.results, ends))
        if order and (halves := derivatives.halves(eqn)):
            passed = [*itertools.compress(halves[0].inputs, map(shared.__contains__, eqn.operands))]
            ends = yield from _with_shared_operands(halves[0], passed, order - 1)
            saved = [*itertools.compress(halves[1].inputs, ends[len(eqn.results) :])]
            yield from _with_shared_operands(halves[1], saved, order - 1)
    return [var.value is not None or var in common for var in graph.outputs]


def _may_draw(eqn: Eqn, shared: Sequence[Var]) -> bool:
    """Whether an operation draws from its `shared` operands, or cannot be shown not to."""
    if eqn.name in DRAWS:
        return eqn.operands[0] in shared
    if eqn.name in RULES or eqn.name in _OF_EQUINOX:
        return bool(eqn.params.get("dropout_rate"))
    kernels = [Graph.of(program) for program in versions.inner_programs(eqn.traced)]
    if any(inner.name in DRAWS for kernel in kernels for inner in kernel.walk()):
        return True
    # A kernel shows what it does with an index or an offset. A callback may take it for a seed.
    words = jnp.unsignedinteger if kernels else jnp.integer
    seeds = [var for var in shared if var.is_of(words) and var.size <= _LARGEST_SEED]
    return bool(seeds) or any(var.is_of(jax.dtypes.prng_key) for var in shared)
