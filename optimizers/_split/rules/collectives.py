"""`shard_map`, and the operations that exchange arrays over a named axis."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.context import RuleContext, at_least, table
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.rules.elementwise import side_by_side
from paxclip.optimizers._split.rules.shapes import stacking
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe, Run


def _over_devices(ctx: RuleContext) -> Recipe | None:
    """Under `vmap`, a `psum` may also name dimensions of its operands."""
    has_dimensions = any(isinstance(axis, int) for axis in ctx.params.get("axes", ()))
    return None if has_dimensions else side_by_side(ctx)


def _gather_or_scatter(ctx: RuleContext) -> Recipe | None:
    """A tiled one along the cut is a concatenation or a split, of whole turns."""
    if len(ctx.shape) > len(ctx.shapes[0]):
        return stacking(ctx, ctx.params["all_gather_dimension"])
    is_tiled = len(ctx.shape) == len(ctx.shapes[0])
    return ctx.removing([] if is_tiled else [ctx.params["scatter_dimension"]])


def _all_to_all(ctx: RuleContext) -> Recipe | None:
    is_tiled = ctx.params.get("tiled", True) and len(ctx.shapes[0]) == len(ctx.shape)
    split, concat = ctx.params["split_axis"], ctx.params["concat_axis"]
    return ctx.mixing([split] if split == concat else []) if is_tiled else None


def _shard_map(ctx: RuleContext) -> Recipe | None:
    """A shard that holds whole turns of all pieces has the cut of its array."""
    (graph,), mapped = ctx.eqn.graphs, versions.Mapped.of(ctx.eqn.traced)
    pairs = zip([*graph.inputs, *graph.outputs], [*ctx.cuts, *ctx.wanted], strict=True)
    setting = ctx.setting
    if replicas := setting.replicas:  # A shard has one replica's pieces.
        setting = dataclasses.replace(setting, count=ctx.count // replicas.count, replicas=None)
    if not all(setting.fits(cut, var) for var, cut in pairs if cut):
        return None
    # Tracing a custom derivative needs the axes.
    body = mapped.inside(lambda: setting.body(graph, ctx.infos, at_least(ctx.wanted)))
    run = _on_replica(ctx, replicas, mapped, body) if replicas else _on_shards(mapped, body)
    match = ctx.checked(body.operands, body.results)
    return match.running(run, infos=body.infos).around(body) if match and run else None


def _on_shards(mapped: versions.Mapped, body: Body) -> Run:
    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        # Each device has partials and totals of its own, which stand on a new first dimension.
        specs = [PartitionSpec(mapped.axes)] * len(body.crossings)

        def call(
            number: jax.Array, share: jax.Array, arrays: Arrays, totals: Arrays | None
        ) -> tuple[Arrays, Arrays]:
            inner = dataclasses.replace(piece, number=number, share=share)
            outputs, partials = body.run_inside(inner, totals and [x[0] for x in totals], arrays)
            if mapped.is_typed:
                varying = [placement.varying_axes(partial) for partial in partials]
                specs[:] = [PartitionSpec(tuple(a for a in mapped.axes if a in v)) for v in varying]
            return outputs, [partial[None] for partial in partials]

        def apply(totals: Arrays | None) -> Tree:
            of_totals = None if totals is None else [*specs]
            in_specs = (PartitionSpec(), PartitionSpec(), list(mapped.in_specs), of_totals)
            out_specs = (list(mapped.out_specs), [*specs])
            return mapped.call(call, in_specs, out_specs, piece.number, piece.share, xs, totals)

        if mapped.is_typed and body.crossings:
            jax.eval_shape(lambda: apply(None))  # This finds out over which axes they vary.
        outputs, partials = apply(piece.given(body.crossings))
        piece.partials.update(zip(body.crossings, partials, strict=True))
        return list(outputs)

    return run


def _on_replica(
    ctx: RuleContext, replicas: Replicas, mapped: versions.Mapped, body: Body
) -> Run | None:
    """Each replica runs its own shards, if those hold just its rows and need no others."""
    groups, count = ctx.setting.rows // ctx.setting.group_size, len(replicas.axes)
    specs = [*mapped.in_specs, *mapped.out_specs]
    for var, cut, spec in zip(ctx.eqn.arrays, body.operands + body.results, specs, strict=True):
        if cut is None and not set(replicas.axes).isdisjoint(placement.as_axes(tuple(spec))):
            return None
        axes = cut and placement.as_axes(tuple(spec)[cut.dim : cut.dim + 1])[:count]
        if cut and (axes != replicas.axes or var.shape[cut.dim] != groups * cut.run):
            return None
    inside = list(ctx.eqn.graphs[0].walk_with_derivatives())
    # It runs without types, which the operations of a typed one may rely on.
    barred = set(mapped.axes if mapped.is_typed else replicas.axes)
    if body.crossings or not all(body.results) or any(eqn.named_axes & barred for eqn in inside):
        return None
    # Without types, each device along another axis gets only a share of a common cotangent.
    has_copies = any(mapped.mesh.shape[axis] > 1 for axis in barred.difference(replicas.axes))
    if has_copies and any(info.needs_scale for info in body.infos):
        return None

    def run(piece: PieceContext, xs: Arrays) -> Arrays:
        layout = Layout(piece.layout.length, width=piece.layout.width)

        def call(arrays: Arrays) -> Arrays:
            number, share, *operands = arrays
            inner = PieceContext(layout, number % layout.length, share=share, laws=piece.laws)
            return body.run(inner, operands)

        share = jnp.ones(()) if piece.share is None else piece.share
        in_specs = [PartitionSpec(), PartitionSpec(), *mapped.in_specs]
        return replicas.nested(mapped._replace(in_specs=in_specs), call, [piece.number, share, *xs])

    return run


RULES = table(
    ("pmax pmin ppermute psum psum2 psum_invariant", _over_devices),
    ("all_gather all_gather_invariant reduce_scatter", _gather_or_scatter),
    ("all_to_all", _all_to_all),
    ("pvary", side_by_side),
    ("shard_map", _shard_map),
)
