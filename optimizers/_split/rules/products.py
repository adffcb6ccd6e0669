"""Matrix products, convolutions, attention kernels and batched linear algebra."""

from collections.abc import Hashable

import jax
from jax.sharding import PartitionSpec

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._split.context import Labels, Match, RuleContext, rows_first, table
from paxclip.optimizers._split.graph import Eqn, Var
from paxclip.optimizers._split.steps import Largest, Recipe, Sum

_FP8_ATTENTION = "dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd_wrapper"


def _product(match: Match | None, *, is_scaled: bool = False) -> Recipe | None:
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
            match.eqn,
            xs if is_scaled else [x.astype(dtype) for x in xs],
            preferred_element_type=dtype,
        )[0]
    )


def _dot_labels(ctx: RuleContext, numbers: jax.lax.DotDimensionNumbers) -> list[Labels]:
    """Those of a product's two factors, and of its result."""
    contracted, batched = numbers
    sides: list[Labels] = []
    free: list[Hashable] = []
    for side, shape in enumerate(ctx.shapes[:2]):
        shared = {dim: ("summed", at) for at, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", at) for at, dim in enumerate(batched[side])}
        sides.append([shared.get(dim, (side, dim)) for dim in range(len(shape))])
        free += [(side, dim) for dim in range(len(shape)) if dim not in shared]
    return [*sides, [("batch", at) for at in range(len(batched[0]))] + free]


def _dot(ctx: RuleContext) -> Recipe | None:
    *factors, result = _dot_labels(ctx, ctx.params["dimension_numbers"])
    return _product(ctx.match(factors, [result]))


def _scaled_dot(ctx: RuleContext) -> Recipe | None:
    """Each factor has a scale for each block of its terms, so a piece must hold whole blocks."""
    numbers = ctx.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    *factors, result = _dot_labels(ctx, numbers)
    return _product(ctx.match(factors * 2, [result], in_proportion=True), is_scaled=True)


def _convolution(ctx: RuleContext) -> Recipe | None:
    """In the gradient of a kernel, which a loss may hold, the rows stand as input features.

    Under `vmap`, rows that each have a kernel of their own become groups.
    """

    def labels(*names: tuple[str | None, str | None]) -> list[Labels]:
        """From the names of the two dimensions that are not spatial."""
        return [
            [dict(zip(spec, roles, strict=False)).get(dim) for dim in range(len(spec))]
            for spec, roles in zip(ctx.params["dimension_numbers"], names, strict=True)
        ]

    of_features = ctx.params["feature_group_count"] > 1
    key = "feature_group_count" if of_features else "batch_group_count"
    groups, inputs = ctx.params[key], None if of_features else "inputs"
    *factors, result = labels(("rows", inputs), ("outputs", inputs), ("rows", "outputs"))
    if match := ctx.match(factors, [result]):
        cut = match.results[0]
        parts = groups if cut and result[cut.dim] == "outputs" else 1
        if not cut or ctx.setting.fits(cut, ctx.eqn.results[0], parts):
            return _on_own_device(ctx, _product(match))  # Each group has a share of each piece.
    image = (None, "groups") if of_features else ("groups", None)
    *factors, result = labels(image, ("groups", None), (None, "groups"))
    match = ctx.match(factors, [result], in_proportion=True)
    if not match or groups % (ctx.shape[match.cut.dim] // match.cut.run):
        return None
    return match.sized(lambda parts: {key: groups // parts})


def _on_own_device(ctx: RuleContext, recipe: Recipe | None) -> Recipe | None:
    """Under the replicas' `vmap`, XLA would gather all rows for the gradient of a kernel."""
    replicas = ctx.setting.replicas
    if not (recipe and replicas and replicas.are_devices) or recipe.crossings:
        return recipe
    whole, mesh = [PartitionSpec()], replicas.mesh
    mapped = versions.Mapped(mesh, whole * 2, whole, mesh.axis_names, is_typed=False)
    return recipe._replace(
        run=lambda piece, xs: replicas.nested(mapped, lambda own: [*recipe.run(piece, own)], xs)
    )


def _attention(ctx: RuleContext) -> Recipe | None:
    """The cuDNN kernels, unless they pack or page sequences, or would repeat their own dropout."""
    # The offsets and page tables follow the six usual operands. An unused one is empty.
    is_packed = any(len(shape) < 3 and all(shape) for shape in ctx.shapes[6:])
    if is_packed or ctx.params.get("dropout_rate") or ctx.params.get("score_mod"):
        return None

    def labels(shape: tuple[int, ...]) -> Labels:
        return rows_first(shape, has_rows=shape[:1] == ctx.shapes[0][:1])

    results = [labels(var.shape) for var in ctx.eqn.results]
    if not (match := ctx.match(list(map(labels, ctx.shapes)), results)):
        return None
    # Whole results are totals: the gradient of a bias that all rows share, or FP8's maxima.
    eqn = ctx.eqn
    totals = {at: total_of(eqn, eqn.results[at]) for at, cut in enumerate(match.results) if not cut}
    return match.running(
        lambda piece, xs: piece.merged(totals, piece.bind(eqn, xs)), crossings=[*totals.values()]
    )


def total_of(eqn: Eqn, result: Var) -> Sum | Largest:
    """The crossing for a whole result that a kernel makes from all rows."""
    is_largest = result.source and result.source.name in _FP8_ATTENTION.split()
    return Largest(eqn, fill=0) if is_largest else Sum(eqn)


def _matrices(ctx: RuleContext) -> Recipe | None:
    """An operation on the last dimensions of each array, for any number of leading ones."""
    core_ranks = {
        "fft": len(ctx.params.get("fft_lengths", ())),
        "lu_pivots_to_permutation": 1,
        "tridiagonal_solve": 1,
    }
    rank = len(ctx.shapes[0])
    return ctx.mixing(range(rank - core_ranks.get(ctx.eqn.name, 2), rank + 1))


def _triangular_solve(ctx: RuleContext) -> Recipe | None:
    """It solves for each right-hand side by itself. Under `vmap`, those may be the rows."""
    leading = list(range(len(ctx.shape) - 2))
    sides: Labels = [*leading, *((None, "sides") if ctx.params["left_side"] else ("sides", None))]
    return ctx.along([[*leading, None, None], sides], [sides])


RULES = table(
    ("dot_general", _dot),
    ("scaled_dot scaled_matmul_wrapper", _scaled_dot),
    ("conv_general_dilated", _convolution),
    ("dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper", _attention),
    (_FP8_ATTENTION, _attention),
    ("cholesky eig eigh fft geqp3 geqrf hessenberg householder_product lu", _matrices),
    ("lu_pivots_to_permutation ormqr qr schur svd symmetric_product", _matrices),
    ("tridiagonal tridiagonal_solve", _matrices),
    ("triangular_solve", _triangular_solve),
)
