"""`jax.checkpoint`, and the calls of functions that `row_wise` marks."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from paxclip.optimizers._base.placement import recent_jax
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split.context import Match, RuleContext, at_least, table
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe, Step

ON_TRUST = "row_wise_piece"
"""The name of the operation that runs part of a marked function as traced at a piece's size."""
RUN_ONCE = ("cond", "remat2", "shard_map")
"""An unread result of these, such as a balance loss, goes into no other, as a loop's carry may."""
_BY_RESULT = ("out_names", "out_specs")


def only_results(call: Eqn, kept: Sequence[int]) -> Eqn:
    """One of those with fewer results. It is for its rule, as JAX's own program still has all."""
    params = {k: [v[at] for at in kept] if k in _BY_RESULT else v for k, v in call.params.items()}
    return dataclasses.replace(
        call,
        results=[call.results[at] for at in kept],
        graphs=[Graph(x.inputs, x.eqns, [x.outputs[at] for at in kept]) for x in call.graphs],
        traced=call.traced.replace(params=params),
    )


def _remat(ctx: RuleContext) -> Recipe:
    body = ctx.setting.body(ctx.eqn.graphs[0], ctx.infos, at_least(ctx.wanted))
    policy, prevent_cse = ctx.params["policy"], any(jax.tree.leaves(ctx.params["prevent_cse"]))

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        call = functools.partial(body.run_inside, piece)
        checkpointed = recent_jax.checkpoint(call, prevent_cse=prevent_cse, policy=policy)
        outputs, partials = checkpointed(piece.given(body.crossings), xs)
        piece.partials.update(zip(body.crossings, partials, strict=True))
        return list(outputs)

    return Recipe(body.operands, body.results, run, infos=body.infos).around(body)


def _marked(ctx: RuleContext) -> Recipe | None:
    (graph,) = ctx.eqn.graphs
    body = ctx.setting.body(graph, ctx.infos, at_least(ctx.wanted))
    if uses_references(body):
        whole = Match(ctx.eqn, ctx.cuts, ctx.wanted).running(as_traced(graph).run)
        return None if any([*ctx.cuts, *ctx.wanted]) else whole
    return Recipe(body.operands, body.results, body.run, infos=body.infos).around(body)


def uses_references(body: Body) -> bool:
    """Whether values pass between steps in a way that the analysis cannot follow."""
    return any(step.eqn and step.eqn.uses_reference for step, _ in body.walk())


def _on_trust(ctx: RuleContext) -> Recipe | None:
    """Its parameters say how the operands and the results must be cut."""
    operands, results = ctx.params["operands"], ctx.params["results"]
    pairs = zip(ctx.cuts, operands, strict=True)
    if not any(ctx.cuts) or any(given and given != cut for given, cut in pairs):
        return None
    match = ctx.checked(operands, results)
    return match.running(as_traced(ctx.eqn.graphs[0]).run) if match else None


def as_traced(graph: Graph) -> Body:
    """Steps that run a graph at the size that it has."""
    steps = []
    for eqn in graph.eqns:
        whole = Match(eqn, [None] * len(eqn.operands), [None] * len(eqn.results))
        is_call = eqn.name == ROW_WISE
        recipe = whole.running(as_traced(eqn.graphs[0]).run) if is_call else whole.bound()
        steps.append(Step.of(eqn, recipe))
    return Body([(x, None) for x in graph.inputs], steps, [(x, None) for x in graph.outputs], [])


RULES = table(("remat2", _remat), (ROW_WISE, _marked), (ON_TRUST, _on_trust))
