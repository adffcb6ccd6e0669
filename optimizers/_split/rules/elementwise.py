"""Operations that treat each element by itself."""

from paxclip.optimizers._split.context import RuleContext, every, table, where_equal
from paxclip.optimizers._split.steps import Recipe

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stop_gradient sub tan tanh tanpi xor zeta
"""
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_PLACING = "layout_constraint reshard sharding_constraint xla_metadata_value"


def elementwise(ctx: RuleContext) -> Recipe | None:
    """Each element of the results depends on the same element of the operands."""
    operands = [where_equal(shape, ctx.shape) for shape in ctx.shapes]
    return ctx.along(operands, [every(ctx.shape)] * len(ctx.eqn.results))


def leading(ctx: RuleContext) -> Recipe | None:
    """The result has the operand's dimensions, give or take some at the end."""
    return ctx.mixing(range(*sorted([len(ctx.shapes[0]), len(ctx.shape)])))


def side_by_side(ctx: RuleContext) -> Recipe | None:
    """Each result comes from the operand at its own position."""
    cuts = [given or wanted for given, wanted in zip(ctx.cuts, ctx.wanted, strict=True)]
    match = ctx.checked(cuts, cuts)
    return match.bound() if match else None


RULES = table(
    (_ELEMENTWISE, elementwise),
    (_PLACING, elementwise),
    ("bitcast_convert_type", leading),
    ("device_put optimization_barrier", side_by_side),
)
