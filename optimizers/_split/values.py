"""What the analysis knows about a value, and how that passes through an operation."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn


class Degree(enum.IntEnum):
    """How a value depends on the sums over sub-batches.

    Where it is linear in them, each sub-batch may use its own term and the results may be added.
    """

    ZERO = 0
    FIXED = 1
    LINEAR = 2
    OTHER = 3

    def plus(self, other: "Degree") -> "Degree":
        """The degree of a sum. `FIXED` and `LINEAR` make `OTHER`."""
        return Degree(self | other)


PROPORTIONAL = (Degree.ZERO, Degree.LINEAR)


class Level(NamedTuple):
    """How many passes must have run before a value is known."""

    model: int = 0
    """Those that run the model."""
    data: int = 0
    """Those after the last of them, which read only the batch."""


class ValueInfo(NamedTuple):
    """The two sets have a bit for each input of the loss and each crossing: see `Setting.bits`."""

    cut: Cut | None = None
    level: Level = Level()
    depends_on: int = 0
    """What it depends on."""
    perturbed_by: int = 0
    """What it has a derivative by."""
    degree: Degree = Degree.FIXED
    is_joined: bool = False
    """Whether it holds joined rows that the model made. Cutting it again would cost a pass."""
    is_exposed: bool = False
    """Whether it is whole, and comes from an operation on pieces with a derivative that is not
    linear or gives a next value. Only pieces may read it, as they do FP8's scales."""
    needs_scale: bool = False
    """Whether a custom derivative on its way is not linear, so that its gradient cannot be scaled
    later. Only the outputs of a finished `Body` say so."""

    def meet(self, other: "ValueInfo") -> "ValueInfo":
        """What holds for a value that may be either, or their sum."""
        return ValueInfo(
            self.cut or other.cut,
            max(self.level, other.level),
            self.depends_on | other.depends_on,
            self.perturbed_by | other.perturbed_by,
            self.degree.plus(other.degree),
            self.is_joined or other.is_joined,
            self.is_exposed or other.is_exposed,
        )

    def opaque(self) -> "ValueInfo":
        """What holds for any function of this value."""
        return self._replace(degree=Degree.OTHER if self.degree > Degree.FIXED else Degree.FIXED)


def met(infos: Iterable[ValueInfo]) -> ValueInfo:
    """What holds for a whole value that depends on all of these."""
    return functools.reduce(ValueInfo.meet, infos, ValueInfo(degree=Degree.ZERO))._replace(cut=None)


SUMS = frozenset(
    """add add_any all_gather all_to_all broadcast_in_dim concatenate conj convert_element_type copy
    cumsum device_put dynamic_slice dynamic_update_slice gather name neg optimization_barrier pad
    ppermute psum psum2 psum_invariant pvary real reduce_scatter reduce_sum reshape reshard rev
    scatter scatter-add select_n sharding_constraint slice split squeeze stack sub tile transpose
    unstack xla_metadata_value""".split()
)
_PRODUCTS = frozenset(
    """conv_general_dilated div dot_general dot_product_attention_bwd_wrapper mul
    ragged_dot_general triangular_solve""".split()
)
_DIVISORS = {"div": 1, "triangular_solve": 0}
"""The operand in which such a product is not linear."""


def degree_of(eqn: Eqn, operands: Sequence[ValueInfo]) -> Degree:
    """The degree of an operation's results."""
    if any(var.is_zero for var in eqn.results):
        return Degree.ZERO
    degrees = [info.degree for info in operands]
    floats = [degree for degree, var in zip(degrees, eqn.operands, strict=True) if var.is_float]
    varying = [at for at, degree in enumerate(degrees) if degree > Degree.FIXED]
    # Rounding to eight bits is too coarse to pass for linear.
    is_coarse = not all(var.is_float and var.itemsize > 1 for var in eqn.results)
    if varying and (is_coarse or not all(eqn.operands[at].is_float for at in varying)):
        return Degree.OTHER
    if floats and eqn.name in SUMS:
        return functools.reduce(Degree.plus, floats)
    is_divisor = eqn.name in _DIVISORS and degrees[_DIVISORS[eqn.name]] != Degree.FIXED
    if floats and eqn.name in _PRODUCTS and len(varying) < 2 and not is_divisor:
        return Degree.ZERO if Degree.ZERO in degrees[:2] else max(degrees)
    return Degree.OTHER if varying else Degree.FIXED
