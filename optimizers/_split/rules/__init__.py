"""The table of rules. A rule says how a primitive runs on pieces, or declines with `None`."""

from paxclip.optimizers._split.rules import (
    collectives,
    control,
    derivatives,
    elementwise,
    indexing,
    products,
    randomness,
    reductions,
    remat,
    shapes,
    squares,
)

_FAMILIES = (
    collectives,
    control,
    derivatives,
    elementwise,
    indexing,
    products,
    randomness,
    reductions,
    remat,
    shapes,
    squares,
)
RULES = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
