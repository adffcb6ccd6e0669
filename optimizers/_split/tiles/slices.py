"""Moving a slice of the logits' tokens, as in `logits[:, :-1]`, ahead of their product.

Such a slice is one piece, with some width, of a cut that makes a piece of each token. So the rules
can make it from the same part of the features.
"""

import jax.numpy as jnp

from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.graph import Eqn, Graph, needed
from paxclip.optimizers._split.steps import PieceContext
from paxclip.optimizers._split.tiles import heads
from paxclip.optimizers._split.tiles.heads import Function, Head


def moved_ahead(graph: Graph, head: Head) -> Function | None:
    """The graph as a function that makes only the slice, if no more of some logits is read."""
    spans = {eqn: span for eqn in graph.eqns if eqn in head.work and (span := _span(eqn))}
    if not spans:
        return None
    span = dim, start, width, size = next(iter(spans.values()))
    slices = [eqn for eqn in spans if spans[eqn] == span]
    own = heads.between(graph, head, (eqn.results[0] for eqn in slices))
    region = heads.region(graph, head, own, [eqn.results[0] for eqn in slices])
    if len(region.graph.outputs) > len(slices) or any(eqn.has_effects for eqn in own):
        return None
    sliced = [eqn.operands[0] for eqn in slices]
    inner = Graph(region.graph.inputs, needed(region.graph.eqns, sliced), sliced)
    body = plans.of_any_graph(inner, size, [Cut(dim, 1)] * len(slices))[0]
    is_exact = not any(step.recipe.is_fresh or step.recipe.crossings for step in body.steps)

    def call(arrays: Arrays) -> Arrays:
        piece = PieceContext(Layout(size, width=width), jnp.int32(start))
        made = zip(slices, body.run(piece, arrays, [None] * len(arrays)), strict=True)
        return [x[..., _words(eqn)] for eqn, x in made]

    return region.replaced(call) if is_exact and plans.can_merge(inner) else None


def _span(eqn: Eqn) -> tuple[int, int, int, int] | None:
    """The dimension, the start, the width and the whole size of a slice. It may also drop words."""
    if eqn.name != "slice" or set(eqn.params["strides"] or [1]) != {1}:
        return None
    before, after = eqn.operands[0].shape, eqn.results[0].shape
    dims = [dim for dim in range(len(before) - 1) if before[dim] != after[dim]]
    if len(dims) != 1 or not after[dim := dims[0]]:
        return None
    return dim, eqn.params["start_indices"][dim], after[dim], before[dim]


def _words(eqn: Eqn) -> slice:
    """What a slice keeps of the last dimension."""
    return slice(eqn.params["start_indices"][-1], eqn.params["limit_indices"][-1])
