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

RULES = elementwise.RULES | shapes.RULES | indexing.RULES | reductions.RULES | products.RULES
RULES |= randomness.RULES | collectives.RULES | squares.RULES
RULES |= control.RULES | remat.RULES | derivatives.RULES
