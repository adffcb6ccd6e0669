"""`custom_partitioning`, which is split where its function shows that it treats rows by themselves.

Its sharding rule proves nothing, as the function for a shard may exchange what it likes.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.context import Match, RuleContext
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Graph, Var
from paxclip.optimizers._split.rules.shapes import regroups
from paxclip.optimizers._split.steps import PieceContext, Recipe
from paxclip.optimizers._split.values import ValueInfo

NAME = "custom_partitioning"


def rule(ctx: RuleContext) -> Recipe | None:
    """A sharding rule that states sizes would not fit a piece."""
    is_sized = getattr(ctx.params.get("sharding_rule"), "factor_sizes", None)
    if is_sized or not ctx.params["decode_shardings"]:
        return None
    graph = Graph.of(ctx.params["call"])
    body = ctx.setting.body(graph, list(map(ValueInfo, ctx.cuts)))
    match = Match(ctx.eqn, body.operands, body.results)
    if not all(match.results) or regroups(ctx, body) or not (call := _on_pieces(ctx, match, graph)):
        return None
    return match.bound(call=call, partition=functools.partial(_partition, ctx, match, call))


def _on_pieces(ctx: RuleContext, match: Match, graph: Graph) -> "versions.ClosedJaxpr | None":
    """A graph's program for a piece, if that is the same for all and reads no other."""
    cuts = [*match.operands, *match.results]
    slots = list(zip([*graph.inputs, *graph.outputs], cuts, strict=True))
    if not all(cut.fits(var.aval, ctx.count) for var, cut in slots if cut):
        return None
    body = ctx.setting.body(graph, list(map(ValueInfo, match.operands)), match.results)
    if body.crossings or any(eqn.has_effects for eqn in graph.eqns):
        return None
    types = [
        versions.reshaped_type(var.aval, cut.piece(var.shape, ctx.count)) if cut else var.aval
        for var, cut in slots[: len(graph.inputs)]
    ]

    def run(number: jax.Array, *xs: jax.Array) -> Arrays:
        return body.run(PieceContext(Layout(ctx.count), number), xs, match.operands)

    program = Program.of(run, jnp.int32(0), *types)
    call = jax.make_jaxpr(functools.partial(program, 0))(*types)
    return None if program.reads[0] or call.consts else call


def _partition(ctx: RuleContext, match: Match, call: "versions.ClosedJaxpr", *args: Tree) -> Tree:
    """The user's function may count the rows. So it gets the big batch's shapes, and is split too.

    Where that cannot be done, each device computes the whole piece.
    """
    *leading, operands, results = args
    big = _like(operands, ctx.eqn.operands), _like(results, ctx.eqn.results)
    mesh, lower, *shardings = ctx.params["partition"](*leading, *big)
    types = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(sharding.shard_shape(x.shape), x.dtype),
        big[0],
        shardings[1],
    )
    with versions.named_axes(mesh.shape):
        shard = _on_pieces(ctx, match, Graph.of(jax.make_jaxpr(lower)(*types)))
    if shard is None:
        shardings = jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec()), shardings)

    def run(*xs: Tree) -> Tree:
        outputs = jax.core.eval_jaxpr((shard or call).jaxpr, (), *jax.tree.leaves(xs))
        return ctx.params["out_tree"].unflatten(outputs)

    return mesh, run, *shardings


def _like(types: Tree, variables: Sequence[Var]) -> Tree:
    """The same types and shardings, with the shapes of these variables."""
    leaves, structure = jax.tree.flatten(types)
    return structure.unflatten(
        jax.ShapeDtypeStruct(var.shape, x.dtype, sharding=x.sharding)
        for x, var in zip(leaves, variables, strict=True)
    )
