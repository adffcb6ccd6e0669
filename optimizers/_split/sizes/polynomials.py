"""Values as sums of products of totals, without their coefficients."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from paxclip.optimizers._split.graph import Eqn


class Floor(NamedTuple):
    """A maximum or an epsilon that keeps a count from 0."""

    eqn: Eqn
    position: int
    """The count's, among its operands."""
    least: float
    """It changes an operand that lies between 0 and this."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Factor:
    """A sum over rows, or a number that follows how many they are."""

    order: int = -1
    """Where it stands among the others, so that messages do not vary."""
    eqn: Eqn | None = None
    last: Eqn | None = None
    """For a count, the sum that gives this replica's as a scalar."""
    is_count: bool = False
    """Whether it is the number of rows, or a scalar sum over them that has no derivative."""
    is_shared: bool = False
    """Whether all replicas have the same."""
    is_odd: bool = False
    """Whether it follows the number of rows without being proportional to it."""
    bag: int = -1
    """For a count, the bag of what it sums."""
    masks: frozenset[int] = frozenset()
    """For a sum, those of what it sums."""
    floor: "Floor | None" = None
    """For the mark that a floor leaves on a count, that floor."""

    @property
    def line(self) -> str:
        """Where it is made."""
        return self.eqn.line() if self.eqn else "the loss's end"


ROWS = Factor(is_count=True, is_shared=True)
SCALE = Factor()
"""Stands for the inputs whose gradient is their next value."""
Term = frozenset[tuple[Factor, int]]
"""A product, as a set of factors with their powers."""
Terms = frozenset[Term]
"""A sum of products. Zero has none."""
ONE: Terms = frozenset([frozenset()])


def power(factor: Factor, exponent: int = 1) -> Terms:
    """The terms of one factor."""
    return frozenset([frozenset([(factor, exponent)])])


def product(left: Terms, right: Terms) -> Terms:
    """The product of two sums."""
    products = set()
    for first in map(dict, left):
        for second in right:
            powers = first | {factor: first.get(factor, 0) + n for factor, n in second}
            products.add(frozenset((factor, n) for factor, n in powers.items() if n))
    return frozenset(products)


class Polynomial(NamedTuple):
    """What is known of one array."""

    terms: Terms
    key: int = -1
    """Arrays with the same key are computed alike, and so are equal."""
    bag: int = -1
    """Arrays with the same bag have sums that are fixed multiples of each other."""
    flaw: Eqn | None = None
    """The first operation on its way that no sum of products describes."""
    value: float | None = None
    """The number that fills it, if one does."""
    rows: float = 0
    """The largest constant on its way that is proportional to the number of rows."""
    is_known: bool = False
    """Whether it can be computed outside of any loop."""
    is_test: bool = False
    """Whether it compares a count with 0."""
    marks: frozenset[Factor] = frozenset()
    """The counts that have been compared with 0 or a floor on its way, and any `SCALE`."""
    masks: frozenset[int] = frozenset()
    """The bags that make it 0 where they are all 0."""
    hidden: Terms = frozenset()
    """The terms that went into its flaws."""

    @classmethod
    def sum(cls, addends: Sequence["Polynomial"]) -> "Polynomial":
        """The sum of these."""
        return cls(
            frozenset().union(*(x.terms for x in addends)),
            flaw=next((x.flaw for x in addends if x.flaw), None),
            rows=max((x.rows for x in addends), default=0),
            is_known=all(x.is_known for x in addends),
            marks=frozenset().union(*(x.marks for x in addends)),
            hidden=frozenset().union(*(x.hidden for x in addends)),
        )

    @property
    def is_plain(self) -> bool:
        """Whether it holds no total, so that a row's value is the same in any batch."""
        return self.terms <= ONE

    @property
    def holds_only_counts(self) -> bool:
        """Whether none of its totals has a derivative."""
        return all(factor.is_count or factor.is_odd for term in self.terms for factor, _ in term)

    @property
    def as_count(self) -> Factor | None:
        """The count of which it is a multiple, if there is one."""
        factors = (factor for term in self.terms for factor, _ in term)
        return next((x for x in factors if x.is_count and self.terms == power(x)), None)

    def inverse(self) -> Terms | None:
        """The terms of its reciprocal, if it is a product of counts.

        Any other factor stands for a whole array, whose elements would seem to cancel.
        """
        if self.is_plain:
            return ONE
        if len(self.terms) > 1 or not self.holds_only_counts:
            return None
        return frozenset(frozenset((factor, -n) for factor, n in term) for term in self.terms)

    def flawed(self, eqn: Eqn) -> "Polynomial":
        """Notes that this operation uses a total in a way that is not linear."""
        hidden = self.hidden | self.terms
        return self._replace(terms=ONE, flaw=self.flaw or eqn, value=None, hidden=hidden)

    def with_terms_of(self, addends: Sequence["Polynomial"]) -> "Polynomial":
        """The same array, as a sum of these."""
        identity = {name: getattr(self, name) for name in ("key", "bag", "is_known", "masks")}
        return Polynomial.sum(addends)._replace(**identity)
