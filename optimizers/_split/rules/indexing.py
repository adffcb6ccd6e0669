"""Reading and writing at positions that arrays give."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._split import constants
from paxclip.optimizers._split.context import Match, RuleContext, every, table
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn
from paxclip.optimizers._split.rules.reductions import neutral
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack, Sum, widened


def _dynamic_slice(ctx: RuleContext) -> Recipe | None:
    """Where a slice has its operand's full size, any start is clamped to 0."""
    labels = _where_equal(ctx.shapes[0], ctx.shape)
    found = ctx.match([labels] + [[]] * len(labels), [labels])
    return found.bound(slice_sizes=found.cut.piece(ctx.shape, ctx.count)) if found else None


def _dynamic_update(ctx: RuleContext) -> Recipe | None:
    labels = _where_equal(*ctx.shapes[:2])
    return ctx.along([labels] * 2 + [[]] * len(labels), [labels])


def _where_equal(first: Sequence[int], second: Sequence[int]) -> list[int | None]:
    return [dim if size == second[dim] else None for dim, size in enumerate(first)]


class _Lookup(NamedTuple):
    """A gather or a scatter. Its operands start with a table and the positions in it.

    The entries are the result of a gather, and the updates of a scatter.
    """

    table: list[Hashable]
    positions: list[Hashable]
    entries: list[Hashable]
    columns: dict[int, int]
    """The column of the positions for each dimension of the table that is read one at a time."""

    @classmethod
    def of(cls, ctx: RuleContext, entries: tuple[int, ...]) -> "_Lookup":
        """Labels the three arrays. Gathers and scatters list their dimensions in one order."""
        windows, single, indexed, *batching = ctx.params["dimension_numbers"]
        paired = dict(zip(*batching, strict=True))
        rows = [dim for dim in range(len(entries)) if dim not in windows]
        spanned = [dim for dim in range(len(ctx.shapes[0])) if dim not in (*single, *paired)]
        window = dict(zip(spanned, windows, strict=True))
        sizes = {dim: entries[at] for dim, at in window.items()}
        labels: dict[int, Hashable] = {dim: rows[at] for dim, at in paired.items()}
        labels |= {
            dim: at
            for dim, at in window.items()
            if sizes[dim] == ctx.shapes[0][dim] and dim not in indexed
        }
        return cls(
            [labels.get(dim) for dim in range(len(ctx.shapes[0]))],
            [*rows, None],
            [dim if dim in rows or dim in labels.values() else None for dim in every(entries)],
            {dim: at for at, dim in enumerate(indexed) if sizes.get(dim, 1) == 1},
        )

    def own_rows(self, ctx: RuleContext, cut: Cut | None) -> tuple[Cut, Cut] | None:
        """The cuts of the positions and the entries, where each row only looks at its own group.

        That is `x[arange(rows), labels]`, and on old JAX any strided slice or mapped lookup.
        """
        if cut is None or cut.dim not in self.columns:
            return None
        read = constants.column(ctx.eqn.operands[1], self.columns[cut.dim]) // cut.run
        groups = ctx.shapes[0][cut.dim] // cut.run
        for dim, size in enumerate(read.shape):
            run = size // groups
            if size % groups == 0 and (np.moveaxis(read, dim, -1) == np.arange(size) // run).all():
                at = self.positions[dim]
                assert isinstance(at, int)
                return Cut(dim, run), Cut(at, run)
        return None

    def table_cut(self, ctx: RuleContext) -> Cut | None:
        """The table's cut. A whole one is cut by the rows' groups, if the positions are."""
        cut = ctx.cuts[0]
        others = [(shape, own) for shape, own in zip(ctx.shapes, ctx.cuts, strict=True) if own]
        if cut or not others:
            return cut
        groups = others[0][0][others[0][1].dim] // others[0][1].run
        sizes = {dim: ctx.shapes[0][dim] for dim in self.columns}
        cuts = [Cut(dim, size // groups) for dim, size in sizes.items() if size % groups == 0]
        return next((each for each in cuts if self.own_rows(ctx, each)), None)

    def locally(self, ctx: RuleContext, operands: Sequence[Cut], result: Cut) -> Recipe | None:
        """The recipe for `own_rows`."""
        pairs = zip([*ctx.cuts, *ctx.wanted], [*operands, result], strict=True)
        found = ctx.checked(operands, [result])
        if not found or any(given and given != cut for given, cut in pairs):
            return None
        cut, column = operands[0], self.columns[operands[0].dim]

        def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
            own = piece.layout.in_piece(xs[1], ctx.shapes[0][cut.dim], cut)
            positions = jnp.where(np.arange(own.shape[-1]) == column, own, xs[1])
            return piece.bind(ctx.eqn, [xs[0], positions, *xs[2:]])

        return found.running(run)


def _gather(ctx: RuleContext) -> Recipe | None:
    lookup = _Lookup.of(ctx, ctx.shape)
    cut = lookup.table_cut(ctx)
    if cut and (own := lookup.own_rows(ctx, cut)):
        return lookup.locally(ctx, [cut, own[0]], own[1])
    if not (found := ctx.match([lookup.table, lookup.positions], [lookup.entries])):
        return None
    sizes, cut = ctx.params["slice_sizes"], found.operands[0]
    is_window = cut and not found.operands[1]
    return found.bound(slice_sizes=cut.piece(sizes, ctx.count) if cut and is_window else sizes)


def _scatter(ctx: RuleContext) -> Recipe | None:
    lookup = _Lookup.of(ctx, ctx.shapes[2])
    cut = lookup.table_cut(ctx)
    if cut and (own := lookup.own_rows(ctx, cut)):
        return lookup.locally(ctx, [cut, *own], cut)
    found = ctx.match([lookup.table, lookup.positions, lookup.entries], [lookup.table])
    if not found or found.results[0]:
        return found.bound() if found else None
    if ctx.eqn.name in ("scatter-add", "scatter-sub") and ctx.eqn.results[0].aval.dtype != bool:
        return _into_one_table(found, None, lambda old, total: widened(old) + total)
    if ctx.eqn.name in ("scatter-max", "scatter-min") and not any(
        x.perturbed_by for x in ctx.infos
    ):
        is_max = ctx.eqn.name == "scatter-max"
        fill = neutral("reduce_max" if is_max else "reduce_min", ctx.eqn.results[0].aval.dtype)
        pair, over = (jnp.maximum, jnp.max) if is_max else (jnp.minimum, jnp.min)
        return _into_one_table(found, fill, lambda old, stack: pair(old, over(stack, axis=-1)))
    return None


def _into_one_table(found: Match, fill: Any, merge: Callable[[Any, Any], Any]) -> Recipe:
    """Each sub-batch writes into an empty table, as in a histogram, and `merge` ends the job."""
    eqn, crossing = found.eqn, Sum(found.eqn) if fill is None else Stack(found.eqn, fill)

    def run(piece: PieceContext, xs: list[Any]) -> list[Any]:
        old, positions, updates = xs
        updates = widened(updates) if fill is None else updates
        empty = jnp.full_like(old, 0 if fill is None else fill, updates.dtype)
        (own,) = piece.bind(eqn, [empty, positions, updates], **_retyped(eqn, updates.dtype))
        return [merge(old, piece.total(crossing, own)).astype(old.dtype)]

    return found.running(run, crossings=[crossing], late=[0])


def _retyped(eqn: Eqn, dtype: Any) -> dict[str, Any]:
    """A scatter's parameters for updates that are wider than they were."""
    if dtype == eqn.results[0].aval.dtype:
        return {}
    combine = jax.lax.add if eqn.name == "scatter-add" else jax.lax.sub
    return {"update_jaxpr": jax.make_jaxpr(combine)(*[np.zeros((), dtype)] * 2).jaxpr}


RULES = table(
    ("dynamic_slice", _dynamic_slice),
    ("dynamic_update_slice", _dynamic_update),
    ("gather", _gather),
    ("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scatter),
)
