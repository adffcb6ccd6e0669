"""What a rule is told about an operation, and the helpers with which most rules answer."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from fractions import Fraction
from types import EllipsisType
from typing import Any

import jax

from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._split.cuts import Cut, Cuts
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.steps import Body, Crossing, Join, PieceContext, Recipe, Run, Sum
from paxclip.optimizers._split.values import Degree, Level, ValueInfo

Wanted = Sequence[Cut | EllipsisType | None]
"""For each output, a cut, `None` for whole, or `...` for the form that it happens to have."""
Labels = Sequence[Hashable]
"""A name for each dimension of an array, as in einsum. One named `None` cannot be cut."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """What holds for the whole of one analysis."""

    count: int
    """The number of pieces."""
    rows: int
    group_size: int = 1
    weights: int
    """The set of inputs that make up the model."""
    overwritten: int = 0
    """The set of inputs whose gradient is their next value."""
    whole: Collection[Var]
    """The inputs that the steps must take whole."""
    bits: dict[Hashable, int]
    """The member of those sets that stands for each input and each crossing."""
    analyse: Callable[["Setting", Graph, Sequence[ValueInfo], Wanted | None], Body]
    floor: ValueInfo = ValueInfo()  # noqa: RUF009
    """What every value depends on, as all values in a branch do on its condition."""
    grows: Callable[[Var], tuple[int, ...]] = lambda var: ()
    """The dimensions of a variable that follow the number of rows, where that is known."""
    in_derivative: bool = False
    """Whether the graph is a custom derivative, which may call the function that it belongs to."""
    is_trusting: bool = False
    """Whether an operation that has no rule is taken to be linear, as `row_wise` allows."""
    joins_exposed: bool = False
    """Whether an operation is joined where its result would have `ValueInfo.is_exposed`."""
    whole_draws: frozenset[Eqn] = frozenset()
    """The draws that may not give each piece fresh numbers."""
    replicas: Replicas | None = None
    """Those of the mesh on which the graph was traced, if each piece is on one of them alone."""

    def fits(self, cut: Cut, var: Var, parts: int = 1) -> bool:
        """Whether a cut makes equal pieces, each of which has so many parts."""
        return cut.fits(var.aval, self.count * parts, self.replicas.axes if self.replicas else ())

    def body(self, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None = None) -> Body:
        """Analyses a graph, so that its outputs come in the `wanted` forms."""
        return self.analyse(self, graph, inputs, wanted)

    def settle(
        self, crossing: Crossing, key: Hashable, partial: ValueInfo, total: ValueInfo
    ) -> ValueInfo:
        """Completes a crossing with what is known of its two sides, and returns its total's."""
        model, data = partial.level
        is_model = bool(partial.depends_on & self.weights)
        is_linear = isinstance(crossing, Sum) and partial.degree <= Degree.FIXED
        crossing.bit = self.bits.setdefault(key, 1 << len(self.bits))
        crossing.partial = partial
        crossing.total = total._replace(
            cut=None,
            level=max(total.level, Level(model + 1, 0) if is_model else Level(model, data + 1)),
            depends_on=total.depends_on | crossing.bit,
            perturbed_by=total.perturbed_by | (crossing.bit if partial.perturbed_by else 0),
            degree=Degree.LINEAR if is_linear else Degree.OTHER,
            is_joined=isinstance(crossing, Join) and is_model,
        )
        return crossing.total


@dataclasses.dataclass(frozen=True)
class RuleContext:
    """Can `eqn` run on pieces, given these operands, or so as to give the `wanted` results?"""

    eqn: Eqn
    infos: Sequence[ValueInfo]
    wanted: Cuts
    setting: Setting
    culprits: list[Eqn] = dataclasses.field(default_factory=list)
    """A rule that declines may note here which operation inside `eqn` is the cause."""

    @property
    def cuts(self) -> list[Cut | None]:
        """Those of the operands."""
        return [info.cut for info in self.infos]

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def count(self) -> int:
        return self.setting.count

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the operands."""
        return [var.shape for var in self.eqn.operands]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return self.eqn.results[0].shape

    def match(
        self, operands: Sequence[Labels], results: Sequence[Labels], *, in_proportion: bool = False
    ) -> "Match | None":
        """Cuts all dimensions that have the label of those which are cut or wanted already.

        Their runs have one length. `in_proportion`, they have one number of runs instead, as
        values and their scales do.
        """
        arrays = list(zip(self.eqn.arrays, [*operands, *results], strict=True))
        (label, shared), *others = {
            (labels[cut.dim], var.shape[cut.dim] // cut.run if in_proportion else cut.run)
            for (var, labels), cut in zip(arrays, [*self.cuts, *self.wanted], strict=True)
            if cut
        }
        if label is None or others:
            return None
        cuts: list[Cut | None] = [None] * len(arrays)
        for at, (var, labels) in enumerate(arrays):
            if label in labels:
                dim = labels.index(label)
                if var.shape[dim] % shared:
                    return None
                cuts[at] = Cut(dim, var.shape[dim] // shared if in_proportion else shared)
        return self.checked(cuts[: len(operands)], cuts[len(operands) :])

    def checked(self, operands: Cuts, results: Cuts) -> "Match | None":
        """These cuts, if they fit."""
        pairs = zip(self.eqn.arrays, [*operands, *results], strict=True)
        fits = all(self.setting.fits(cut, var) for var, cut in pairs if cut)
        return Match(self.eqn, operands, results) if fits else None

    def along(self, operands: Sequence[Labels], results: Sequence[Labels]) -> Recipe | None:
        """The recipe of an operation that works on smaller arrays as it is."""
        match = self.match(operands, results)
        return match.bound() if match and all(match.results) else None

    def mixing(self, dims: Collection[int]) -> Recipe | None:
        """The same for one that may mix the elements along `dims`, and leaves the rest in place."""
        results = [every(var.shape, but=dims) for var in self.eqn.results]
        return self.along([every(shape, but=dims) for shape in self.shapes], results)

    def removing(self, dims: Collection[int]) -> Recipe | None:
        """The same for one whose results lack these dimensions of the operands."""
        operands = [every(shape, but=dims) for shape in self.shapes]
        result = [dim for dim in operands[0] if dim is not None]
        return self.along(operands, [result] * len(self.eqn.results))

    def blame(self, *bodies: Body) -> None:
        """Notes the bodies' crossings as the cause of declining, and a join before any other."""
        crossings = [crossing for body in bodies for crossing in body.crossings]
        crossings.sort(key=lambda crossing: not isinstance(crossing, Join))
        self.culprits.extend(crossing.eqn for crossing in crossings if crossing.eqn)


@dataclasses.dataclass(frozen=True)
class Match:
    """The cuts of an operation's operands and results."""

    eqn: Eqn
    operands: Cuts
    results: Cuts

    def shaped(self, name: str) -> Recipe:
        """The recipe of a primitive that has its result's shape as a parameter."""
        return self.sized(lambda parts: {name: self.cut.piece(self.eqn.results[0].shape, parts)})

    @property
    def cut(self) -> Cut:
        """That of the first result."""
        assert self.results[0]
        return self.results[0]

    def running(self, run: Run, **fields: Any) -> Recipe:
        """The recipe that calls `run`."""
        return Recipe(self.operands, self.results, run, **fields)

    def bound(self, **changes: object) -> Recipe:
        """The recipe that runs the primitive itself, with these parameters changed."""
        return self.running(lambda piece, xs: piece.bind(self.eqn, xs, **changes))

    def sized(self, changes: Callable[[Fraction], Mapping[str, object]]) -> Recipe:
        """The same for parameters that follow a piece's size. `changes` takes `Layout.parts`."""
        return self.running(
            lambda piece, xs: piece.bind(self.eqn, xs, **changes(piece.layout.parts))
        )

    def summed(self, partial: Callable[[PieceContext, list[jax.Array]], jax.Array]) -> Recipe:
        """The recipe whose one result is the sum of the partials, rounded once."""
        crossing, dtype = Sum(self.eqn), self.eqn.results[0].aval.dtype
        return self.running(
            lambda piece, xs: [piece.total(crossing, partial(piece, xs)).astype(dtype)],
            crossings=[crossing],
        )


def at_least(cuts: Cuts) -> Wanted:
    """Asks for these cuts, and leaves the other outputs as they come."""
    return [cut or ... for cut in cuts]


Rule = Callable[[RuleContext], Recipe | None]


def table(*entries: tuple[str, Rule]) -> dict[str, Rule]:
    """Makes a table of rules from pairs of the primitives' names and their rule."""
    return {name: rule for names, rule in entries for name in names.split()}


def every(shape: Sequence[int], but: Collection[int] = ()) -> list[int | None]:
    """Labels each dimension by its number, except those that cannot be cut."""
    return [None if dim in but else dim for dim in range(len(shape))]


def where_equal(shape: Sequence[int], other: Sequence[int]) -> list[int | None]:
    """Labels the dimensions whose size `other` has too. The rest are broadcast or sliced."""
    return [dim if size == other[dim] else None for dim, size in enumerate(shape)]


def rows_first(shape: Sequence[int], *, has_rows: bool) -> list[int | None]:
    """Labels an array that can be cut only along its first dimension, if it `has_rows`."""
    return [dim if has_rows and dim == 0 else None for dim in range(len(shape))]
