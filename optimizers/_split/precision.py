"""A loss may turn types of 64 bits on for a part of itself. Its passes then need them too."""

import contextlib

from paxclip.optimizers._base import flags
from paxclip.optimizers._split.graph import Graph

_WIDE = ("complex128", "float64", "int64", "uint64")


def flags_for(graph: Graph) -> "contextlib._GeneratorContextManager[None]":
    """A block, or a decorator, for all that traces or runs the passes of a graph."""
    dtypes = {getattr(var.aval, "dtype", None) for eqn in graph.walk() for var in eqn.results}
    return flags.standard(x64=any(str(dtype) in _WIDE for dtype in dtypes))
