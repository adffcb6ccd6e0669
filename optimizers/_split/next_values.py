"""Refusing a leaf whose gradient is its next value, where JAX adds several terms up to get it.

A sum of each use's maximum over all rows cannot be made from the sub-batches' sums, and it is no
scale that the layer could use. So this counts the terms of each gradient, from the loss backwards.
A count is 0, 1, or 2 for any more.
"""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.gradients import has_tangent
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import derivatives

_Part = tuple[tuple[int, int], ...]
"""The start and the limit, in each dimension, of the elements that get a term. `()` is all."""


def check(graph: Graph, positions: Collection[int]) -> None:
    """Requires that the loss's inputs at these positions get one next value each."""
    counts = _counts(graph, [1]) if positions else {}
    for leaf in (graph.inputs[at] for at in positions):
        if counts[leaf] > 1:
            line = next(eqn for eqn in graph.eqns if leaf in eqn.operands).line()
            raise ValueError(
                f"The FP8 scales that {line} reads may be used more than once, as in a shared "
                "layer or a pipeline, and JAX adds up their next values. Convert them to "
                "flax.linen.fp8_ops.fm32 once, at the top of the loss, which takes their maximum. "
                "Or give accumulate_value_and_grad or the Learner exact=False."
            )


def _counts(graph: Graph, of_outputs: Sequence[int]) -> dict[Var, int]:
    """The counts of a graph's inputs, from those of its first outputs."""
    terms = collections.defaultdict[Var, list[_Part]](list)
    for var, count in zip(graph.outputs, of_outputs, strict=False):
        terms[var] += [()] * count
    for eqn in reversed(graph.eqns):
        counts = [_count(var, terms[var]) * has_tangent(eqn, var) for var in eqn.results]
        bounds = (eqn.params.get(key) or () for key in ("start_indices", "limit_indices"))
        part = tuple(zip(*bounds, strict=True))
        for var, count in _passed_back(eqn, counts) if any(counts) else ():
            terms[var] += [part] * count
    return {var: _count(var, terms[var]) for var in graph.inputs}


def _count(var: Var, terms: Sequence[_Part]) -> int:
    def overlap(first: _Part, second: _Part) -> bool:
        return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=False))

    if var.is_fm32 or not any(itertools.starmap(overlap, itertools.combinations(terms, 2))):
        return min(len(terms), 1)
    return 2


def _passed_back(eqn: Eqn, counts: list[int]) -> Iterator[tuple[Var, int]]:
    """How many terms an operation gives to its operands, from the counts of its results."""
    if eqn.name in versions.CUSTOM_VJPS:
        grads = (grad for half in derivatives.halves(eqn)[1:] for grad in half.outputs)
        for at, grad in zip(derivatives.Call.of(eqn).moving, grads, strict=False):
            if not all(x.is_zero for x in (grad.source.operands if grad.source else [grad])):
                is_mapped = grad.source and grad.source.name == "reduce_sum"  # As `vmap` does.
                yield eqn.operands[at], 2 if is_mapped else 1
    elif eqn.name == "scan":
        shared, carried = versions.scan_arity(eqn.traced)
        counts = [max(count, at < carried) for at, count in enumerate(counts)]
        inside, turns = _counts(eqn.graphs[0], counts), min(eqn.params["length"], 2)
        for at, var in eqn.inputs_by_operand(0).items():
            yield eqn.operands[at], inside[var] * (turns if at < shared else 1)
    elif eqn.graphs and all(len(graph.outputs) == len(counts) for graph in eqn.graphs):
        most = collections.Counter[Var]()  # Only one of the branches runs.
        for graph, passed in eqn.calls():
            inside = _counts(graph, counts)
            most |= collections.Counter(passed[x] for x in passed for _ in range(inside[x]))
        yield from most.items()
    else:
        yield from ((var, 2 if _may_repeat(eqn) else max(counts)) for var in eqn.operands)


def _may_repeat(eqn: Eqn) -> bool:
    """Whether an element of the operand may stand twice in the result."""
    if eqn.name == "gather":
        return len(eqn.operands[1].shape) > 1
    return eqn.name in ("broadcast_in_dim", "tile") and eqn.results[0].size > eqn.operands[0].size
