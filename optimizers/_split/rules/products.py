"""Matrix products, convolutions, attention kernels and batched linear algebra."""

from collections.abc import Hashable

import jax

from paxclip.optimizers._base import trees
from paxclip.optimizers._split.context import Labels, Match, RuleContext, rows_first, table
from paxclip.optimizers._split.steps import Recipe, Sum


def _product(match: Match | None) -> Recipe | None:
    """A product over the cut dimension is a sum of the sub-batches' products."""
    if not match or match.results[0]:
        return match.bound() if match else None
    result = match.eqn.results[0]
    if not result.is_float:
        is_sum = result.aval.dtype != bool
        return match.summed(lambda piece, xs: piece.bind(match.eqn, xs)[0]) if is_sum else None
    dtype = jax.dtypes.canonicalize_dtype(trees.wide_dtype(result.aval.dtype))
    return match.summed(
        lambda piece, xs: piece.bind(
            match.eqn, [x.astype(dtype) for x in xs], preferred_element_type=dtype
        )[0]
    )


def _dot(ctx: RuleContext) -> Recipe | None:
    contracted, batched = ctx.params["dimension_numbers"]
    sides: list[list[Hashable]] = []
    free: list[Hashable] = []
    for side, shape in enumerate(ctx.shapes):
        shared = {dim: ("summed", at) for at, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", at) for at, dim in enumerate(batched[side])}
        sides.append([shared.get(dim, (side, dim)) for dim in range(len(shape))])
        free += [(side, dim) for dim in range(len(shape)) if dim not in shared]
    return _product(ctx.match(sides, [[("batch", at) for at in range(len(batched[0]))] + free]))


def _convolution(ctx: RuleContext) -> Recipe | None:
    """In the gradient of a kernel, which a loss may hold, the rows stand as input features."""
    if ctx.params["batch_group_count"] != 1:
        return None
    is_dense = ctx.params["feature_group_count"] == 1
    inputs, outputs = ("inputs", "outputs") if is_dense else (None, None)
    names = (("rows", inputs), (outputs, inputs), ("rows", outputs))
    image, kernel, result = (
        [dict(zip(spec, roles, strict=False)).get(dim) for dim in range(len(spec))]
        for spec, roles in zip(ctx.params["dimension_numbers"], names, strict=True)
    )
    return _product(ctx.match([image, kernel], [result]))


def _attention(ctx: RuleContext) -> Recipe | None:
    """The cuDNN kernels, unless they pack or page sequences, or would repeat their own dropout."""
    # The offsets and page tables follow the six usual operands. An unused one is empty.
    is_packed = any(len(shape) < 3 and all(shape) for shape in ctx.shapes[6:])
    if is_packed or ctx.params["dropout_rate"] or ctx.params.get("score_mod"):
        return None

    def labels(shape: tuple[int, ...]) -> Labels:
        return rows_first(shape, has_rows=shape[:1] == ctx.shapes[0][:1])

    results = [labels(var.shape) for var in ctx.eqn.results]
    if not (match := ctx.match(list(map(labels, ctx.shapes)), results)):
        return None
    # The gradient of a bias that all rows share is their sum.
    crossings = {at: Sum(ctx.eqn) for at, cut in enumerate(match.results) if not cut}
    return match.running(
        lambda piece, xs: piece.summed(crossings, piece.bind(ctx.eqn, xs)),
        crossings=list(crossings.values()),
    )


def _matrices(ctx: RuleContext) -> Recipe | None:
    """An operation on the last dimensions of each array, for any number of leading ones."""
    core_ranks = {"fft": len(ctx.params.get("fft_lengths", ())), "lu_pivots_to_permutation": 1}
    rank = len(ctx.shapes[0])
    return ctx.mixing(range(rank - core_ranks.get(ctx.eqn.name, 2), rank))


RULES = table(
    ("dot_general", _dot),
    ("conv_general_dilated", _convolution),
    ("dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper", _attention),
    ("cholesky eigh fft lu lu_pivots_to_permutation qr svd triangular_solve", _matrices),
)
