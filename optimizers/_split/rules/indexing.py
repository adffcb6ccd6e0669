"""Reading and writing at positions that arrays give."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.versions import Jaxpr
from paxclip.optimizers._split import constants
from paxclip.optimizers._split.context import Match, RuleContext, every, table, where_equal
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn
from paxclip.optimizers._split.rules.reductions import neutral
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack, Sum, widened


def _dynamic_slice(ctx: RuleContext) -> Recipe | None:
    """Where a slice has its operand's full size, any start is clamped to 0."""
    labels = where_equal(ctx.shapes[0], ctx.shape)
    match = ctx.match([labels] + [[]] * len(labels), [labels])
    return match.shaped("slice_sizes") if match else None


def _dynamic_update(ctx: RuleContext) -> Recipe | None:
    labels = where_equal(*ctx.shapes[:2])
    return ctx.along([labels] * 2 + [[]] * len(labels), [labels])


class _Lookup(NamedTuple):
    """A gather or a scatter. Its operands start with a table and the positions in it.

    The entries are the result of a gather, and the updates of a scatter.
    """

    table: list[Hashable]
    rows: list[int]
    """The dimension of the entries for each of the positions, whose last holds their columns."""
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
            rows,
            [dim if dim in rows or dim in labels.values() else None for dim in every(entries)],
            {dim: at for at, dim in enumerate(indexed) if sizes.get(dim, 1) == 1},
        )

    @property
    def positions(self) -> list[Hashable]:
        return [*self.rows, None]

    def own_rows(self, ctx: RuleContext, cut: Cut | None) -> tuple[Cut, Cut] | None:
        """The cuts of the positions and the entries, where each row only looks at its own group.

        That is `x[arange(rows), labels]`, and on old JAX any strided slice or mapped lookup.
        """
        if cut is None or cut.dim not in self.columns:
            return None
        if (column := constants.column(ctx.eqn.operands[1], self.columns[cut.dim])) is None:
            return None
        read = constants.compact(column).astype(np.int64) // cut.run
        groups = ctx.shapes[0][cut.dim] // cut.run
        for dim, size in enumerate(column.shape):
            run, at = size // groups, self.rows[dim]
            # Cutting a batching dimension would cut the table a second time.
            if not run or size % groups or at in self.table:
                continue
            if (np.moveaxis(read, dim, -1) == np.arange(size) // run).all():
                return Cut(dim, run), Cut(at, run)
        return None

    def table_cut(self, ctx: RuleContext) -> Cut | None:
        """The table's cut. A whole one is cut by the rows' groups, if the positions are."""
        if ctx.cuts[0] or not any(ctx.cuts):
            return ctx.cuts[0]
        pairs = zip(ctx.shapes, ctx.cuts, strict=True)
        groups = next(shape[cut.dim] // cut.run for shape, cut in pairs if cut)
        sizes = {dim: ctx.shapes[0][dim] for dim in self.columns}
        cuts = [Cut(dim, size // groups) for dim, size in sizes.items() if size % groups == 0]
        return next((cut for cut in cuts if cut.run and self.own_rows(ctx, cut)), None)

    def locally(self, ctx: RuleContext, operands: Sequence[Cut], result: Cut) -> Recipe | None:
        """The recipe for `own_rows`."""
        pairs = zip([*ctx.cuts, *ctx.wanted], [*operands, result], strict=True)
        match = ctx.checked(operands, [result])
        if not match or any(given and given != cut for given, cut in pairs):
            return None
        (table, cut, *_), at = operands, self.columns[operands[0].dim]
        column = constants.column(ctx.eqn.operands[1], at)
        assert column is not None
        places = np.moveaxis(constants.compact(column), cut.dim, -1)
        is_arange = cut.run == table.run and (places == np.arange(places.shape[-1])).all()

        def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
            """An `arange` stays one, so that tiles can prove the same of a piece."""
            columns = [jax.lax.index_in_dim(xs[1], n, -1) for n in range(xs[1].shape[-1])]
            own = jax.lax.broadcasted_iota(xs[1].dtype, columns[at].shape, cut.dim)
            if not is_arange:
                own = own // cut.run * table.run + columns[at] % table.run
            columns[at] = versions.typed_like(own, versions.types_of(xs[1:2])[0])
            return piece.bind(ctx.eqn, [xs[0], jnp.concatenate(columns, -1), *xs[2:]])

        return match.running(run)


def _gather(ctx: RuleContext) -> Recipe | None:
    lookup = _Lookup.of(ctx, ctx.shape)
    cut = lookup.table_cut(ctx)
    if cut and (cuts := lookup.own_rows(ctx, cut)):
        return lookup.locally(ctx, [cut, cuts[0]], cuts[1])
    if not (match := ctx.match([lookup.table, lookup.positions], [lookup.entries])):
        return None
    sizes, cut = ctx.params["slice_sizes"], match.operands[0]
    if not cut or match.operands[1]:
        return match.bound()
    return match.sized(lambda parts: {"slice_sizes": cut.piece(sizes, parts)})


def _scatter(ctx: RuleContext) -> Recipe | None:
    lookup = _Lookup.of(ctx, ctx.shapes[2])
    cut = lookup.table_cut(ctx)
    if cut and (cuts := lookup.own_rows(ctx, cut)):
        return lookup.locally(ctx, [cut, *cuts], cut)
    match = ctx.match([lookup.table, lookup.positions, lookup.entries], [lookup.table])
    if not match or match.results[0]:
        return match.bound() if match else None
    name, dtype = ctx.eqn.name, ctx.eqn.results[0].aval.dtype
    if name in ("scatter-add", "scatter-sub") and dtype != np.bool_:
        return _into_one_table(match, None, lambda old, total: widened(old) + total)
    if name not in ("scatter-max", "scatter-min") or any(x.perturbed_by for x in ctx.infos):
        return None
    if (fill := neutral(name.replace("scatter-", "reduce_"), dtype)) is None:
        return None
    pair, over = (jnp.maximum, jnp.max) if name == "scatter-max" else (jnp.minimum, jnp.min)
    return _into_one_table(match, fill, lambda old, stack: pair(old, over(stack, axis=-1)))


def _into_one_table(
    match: Match, fill: float | None, merge: Callable[[jax.Array, jax.Array], jax.Array]
) -> Recipe:
    """Each sub-batch writes into an empty table, as in a histogram, and `merge` ends the job."""
    eqn, crossing = match.eqn, Sum(match.eqn) if fill is None else Stack(match.eqn, fill)

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        old, positions, updates = xs
        updates = widened(updates) if fill is None else updates
        empty = jnp.full_like(old, 0 if fill is None else fill, updates.dtype)
        (partial,) = piece.bind(eqn, [empty, positions, updates], **_retyped(eqn, updates.dtype))
        return [merge(old, piece.total(crossing, partial)).astype(old.dtype)]

    return match.running(run, crossings=[crossing], late=[0])


def _retyped(eqn: Eqn, dtype: DTypeLike) -> dict[str, Jaxpr]:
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
