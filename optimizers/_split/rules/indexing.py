"""Reading and writing at positions that arrays give."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import versions
from paxclip.optimizers._split import constants
from paxclip.optimizers._split.context import RuleContext, every, table, where_equal
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.rules.reductions import neutral
from paxclip.optimizers._split.steps import PieceContext, Recipe, Stack, Sum, widened
from paxclip.optimizers._split.values import met

_SUMS = {"scatter-add": jax.lax.add, "scatter-sub": jax.lax.sub}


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
    positions: list[int | None]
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
            [*rows, None],
            [dim if dim in rows or dim in labels.values() else None for dim in every(entries)],
            {dim: at for at, dim in enumerate(indexed) if sizes.get(dim, 1) == 1},
        )

    def own_rows(self, ctx: RuleContext) -> tuple[Cut, Cut, Cut] | None:
        """The cuts of the three arrays, where each row only looks at its own group.

        That is `x[arange(rows), labels]`, and on old JAX any strided slice or mapped lookup. A
        whole table is cut by the rows' groups, if the positions are.
        """
        shape, pairs = ctx.shapes[0], zip(ctx.shapes, ctx.cuts, strict=True)
        groups = next((sizes[cut.dim] // cut.run for sizes, cut in pairs if cut), 0)
        for table_dim, number in self.columns.items() if groups else ():
            cut = Cut(table_dim, shape[table_dim] // groups)
            if not cut.run or shape[table_dim] % groups or ctx.cuts[0] not in (None, cut):
                continue
            if (column := constants.column(ctx.eqn.operands[1], number)) is None:
                continue
            read = constants.compact(column).astype(np.int64) // cut.run
            for dim, size in enumerate(column.shape):
                run, at = size // groups, self.positions[dim]
                # Cutting a batching dimension would cut the table a second time.
                if not run or size % groups or at is None or at in self.table:
                    continue
                if (np.moveaxis(read, dim, -1) == np.arange(size) // run).all():
                    return cut, Cut(dim, run), Cut(at, run)
        return None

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
    if cuts := lookup.own_rows(ctx):
        return lookup.locally(ctx, cuts[:2], cuts[2])
    if not (match := ctx.match([lookup.table, lookup.positions], [lookup.entries])):
        return None
    sizes, cut = ctx.params["slice_sizes"], match.operands[0]
    if not cut or match.operands[1]:
        return match.bound()
    return match.sized(lambda parts: {"slice_sizes": cut.piece(sizes, parts)})


def _scatter(ctx: RuleContext) -> Recipe | None:
    lookup = _Lookup.of(ctx, ctx.shapes[2])
    if cuts := lookup.own_rows(ctx):
        return lookup.locally(ctx, cuts, cuts[0])
    match = ctx.match([lookup.table, lookup.positions, lookup.entries], [lookup.table])
    if not match or match.results[0]:
        return match.bound() if match else None
    eqn, dtype = ctx.eqn, ctx.eqn.results[0].aval.dtype
    is_sum = eqn.name in _SUMS and dtype != np.bool_
    is_extreme = eqn.name in ("scatter-max", "scatter-min") and not met(ctx.infos).perturbed_by
    fill = neutral(eqn.name.replace("scatter-", "reduce_"), dtype) if is_extreme else 0
    if fill is None or not (is_sum or is_extreme):
        return None
    crossing = Sum(eqn) if is_sum else Stack(eqn, fill)

    def run(piece: PieceContext, xs: list[jax.Array]) -> list[jax.Array]:
        """Each sub-batch writes into an empty table, as in a histogram."""
        old, positions, updates = xs
        updates, changes = widened(updates) if is_sum else updates, {}
        if updates.dtype != dtype:
            zero = np.zeros((), updates.dtype)
            changes["update_jaxpr"] = jax.make_jaxpr(_SUMS[eqn.name])(zero, zero).jaxpr
        empty = jnp.full_like(old, fill, updates.dtype)
        total = piece.total(crossing, piece.bind(eqn, [empty, positions, updates], **changes)[0])
        if is_sum:
            return [(widened(old) + total).astype(dtype)]
        is_max = eqn.name == "scatter-max"
        return [jnp.maximum(old, total.max(-1)) if is_max else jnp.minimum(old, total.min(-1))]

    return match.running(run, crossings=[crossing], late=[0])


RULES = table(
    ("dynamic_slice", _dynamic_slice),
    ("dynamic_update_slice", _dynamic_update),
    ("gather", _gather),
    ("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scatter),
)
