"""Finding how a loss's scalars follow the number of rows, from its traces for fewer of them.

A mean has the number of rows baked in. To leave a sub-batch out, that constant must shrink, while
the constants of a sum or a count must not. The loss is traced without one sub-batch, which is the
case that happens, and with the fewest. Between the two, each scalar must follow one simple law.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.sizes import numbering
from paxclip.optimizers._split.sizes.numbering import Numbering
from paxclip.optimizers._split.sizes.twins import Difference, Twins, at_ratio, change

_POWERS = (1, -1, 2, -2, 0.5, -0.5)
_MOVES = "broadcast_in_dim dynamic_slice gather reshape slice squeeze transpose".split()
Share: TypeAlias = float | jax.Array


class Law(NamedTuple):
    """How a scalar follows the share of the rows that are kept."""

    constant: Var
    formula: Callable[[Share], Share]
    power: float | None = None
    """That of the rows, if the scalar is a multiple of one."""

    def at(self, share: jax.Array) -> jax.Array:
        """The scalar's value for this share."""
        value, dtype = self.formula(share), self.constant.aval.dtype
        value = jnp.asarray(value if self.constant.is_float else jnp.round(value))
        traced = np.asarray(self.constant.value, dtype)
        return jnp.asarray(jnp.where(share == 1, traced, value.astype(dtype)))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sizes:
    """What a loss's traces at other sizes show."""

    fewest: int
    """Down to so many sub-batches, the loss differs only in its shapes and by the `laws`."""
    why_no_fewer: str | None = None
    """What the loss does with fewer, as the rest of a sentence about it."""
    laws: Mapping[Var, Law] = dataclasses.field(default_factory=dict)
    matching: Sequence[Twins] = ()
    """The traces that bear this out."""
    twins: Twins | None = None
    """One with the same operations, which shows the dimensions that grow with the rows."""

    def grows(self, var: Var) -> tuple[int, ...]:
        """Those dimensions, as far as they are known."""
        return self.twins.grows(var) if self.twins else ()

    @functools.cached_property
    def numberings(self) -> dict[Twins, Numbering]:
        """What follows from the rows' numbers, by each of the traces."""
        traces = self.matching or filter(None, [self.twins])
        return {twins: numbering.of(twins) for twins in traces}

    @functools.cached_property
    def numbered(self) -> set[Var]:
        """The arrays that follow from those alone."""
        numbers = self.twins and self.numberings[self.twins]
        return numbers.numbered & numbers.constants if numbers else set()

    def pinned(self, graph: Graph) -> set[Var]:
        """The constants that go into those. Rows keep their numbers, so these stay as they are."""
        makers = [eqn for eqn in graph.walk() if self.numbered.intersection(eqn.results)]
        return {var for eqn in makers for var in eqn.operands}


def read(problem: Problem, dims: Mapping[int, int], length: int, trusted: Collection[Eqn]) -> Sizes:
    """Traces a loss of `length` sub-batches with other numbers of them.

    `dims` has the dimension of each input's rows. The `trusted` operations may differ.
    """
    sizes, alone = Sizes(fewest=length), None
    for kept in (length - 1, 1, 2, 2 * length):
        needs_all = sizes.fewest == length and sizes.why_no_fewer
        may_prove_more = 0 < kept < sizes.fewest and not needs_all
        # More rows prove no dropping, and still show what grows.
        if not (may_prove_more or (kept > length and sizes.twins is None)):
            continue
        twins = at_ratio(problem, dims, Fraction(kept, length))
        sizes = _extended(sizes, twins, min(kept, length), trusted)
        if kept == 1 and isinstance(twins, Difference):
            alone = problem.resized(dims, Fraction(1, length)).trace().graph
        if alone and sizes.matching and _is_only_simpler(alone, sizes, length):
            return dataclasses.replace(sizes, fewest=1, why_no_fewer=None)
    return sizes


def _is_only_simpler(alone: Graph, sizes: Sizes, length: int) -> bool:
    """JAX moves and indexes a dimension of size 1 in other ways, and keeps the arithmetic."""
    twins = sizes.matching[0]
    (names, ours), (own_names, theirs) = _arithmetic(twins.graph), _arithmetic(alone)
    has_one = any(var.shape[dim] == length for var in twins.vars for dim in twins.grows(var))
    unchecked = set(sizes.laws) - set(ours) - sizes.pinned(twins.graph)
    if not has_one or unchecked or (names, len(ours)) != (own_names, len(theirs)):
        return False
    return all(
        _fits(sizes.laws[var], {1 / length: _number(other)})
        if var in sizes.laws
        else np.array_equal(_number(var), _number(other), equal_nan=True)
        for var, other in zip(ours, theirs, strict=True)
    )


def _arithmetic(graph: Graph) -> tuple[list[str], list[Var]]:
    """The names of the operations that compute floats, and their operands and the outputs."""
    eqns = [eqn for eqn in graph.walk() if any(var.is_float for var in eqn.results)]
    eqns = [eqn for eqn in eqns if eqn.name not in _MOVES]
    return [eqn.name for eqn in eqns], [x for eqn in eqns for x in eqn.operands] + graph.outputs


def _extended(
    sizes: Sizes, twins: Twins | Difference | Failure, kept: int, trusted: Collection[Eqn]
) -> Sizes:
    """Takes in the trace for `kept` sub-batches."""
    if isinstance(twins, Failure):
        why = f"takes no other number of rows ({twins.error})"
    elif isinstance(twins, Difference):
        why = str(twins)
    else:
        sizes = dataclasses.replace(sizes, twins=sizes.twins or twins)
        matching = (*sizes.matching, twins)
        laws = change(twins, trusted) or _laws(matching)
        if not isinstance(laws, Difference):
            return dataclasses.replace(sizes, fewest=kept, laws=laws, matching=matching)
        why = str(laws)
    return dataclasses.replace(sizes, why_no_fewer=sizes.why_no_fewer or why)


def _laws(matching: Sequence[Twins]) -> dict[Var, Law] | Difference:
    """For each scalar that differs, the first law that gives its value in all these traces."""
    laws = {}
    for var, eqn in {x: eqn for twins in matching for x, eqn in twins.changed_scalars()}.items():
        values = {float(twins.ratio): _number(twins.vars[var]) for twins in matching}
        fitting = (law for law in _candidates(var, values) if _fits(law, values))
        if (law := next(fitting, None)) is None:
            return Difference(eqn)
        laws[var] = law
    return laws


def _number(constant: Var) -> float:
    """A scalar's value, or NaN if it is no real number that is known now."""
    if constant.shape or not constant.is_concrete:
        return math.nan
    number = complex(np.asarray(constant.value))
    return math.nan if number.imag or math.isinf(number.real) else number.real


def _candidates(var: Var, values: Mapping[float, float]) -> Iterator[Law]:
    whole, (share, value) = _number(var), min(values.items())
    for power in _POWERS:
        yield Law(var, functools.partial(_scaled, whole, power), power)
    # In half precision, rounding would let these pass for other curves.
    is_coarse = var.is_float and var.itemsize < 4
    if 1 < whole <= 2 and share > 1 - 1 / whole and not is_coarse:  # Bessel's n / (n - 1).
        yield Law(var, lambda share: share / (share - 1 + 1 / whole))
    # A line gives any scalar its traced value for one sub-batch fewer. It must keep a large integer
    # exact in float32.
    rate = (whole - value) / (1 - share)
    is_exact = var.is_float or max(abs(whole), abs(value)) < 2**20
    if is_exact and (len(values) == 1 or not is_coarse):
        yield Law(var, lambda share: whole + rate * (share - 1))


def _scaled(whole: float, power: float, share: Share) -> Share:
    scaled: Share = whole * share**power
    return scaled


def _fits(law: Law, values: Mapping[float, float]) -> bool:
    var = law.constant
    epsilon = float(jnp.finfo(var.aval.dtype).eps) if var.is_float else 1e-9
    # A law that is no power magnifies the rounding of the constant as the share falls.
    return all(
        math.isclose(law.formula(share), value, rel_tol=epsilon * (2 if law.power else 4 / share))
        for share, value in values.items()
    )
