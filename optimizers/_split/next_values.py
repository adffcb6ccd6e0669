"""Refusing a leaf whose gradient is its next value, where JAX adds several terms up to get it.

A sum of each use's maximum over all rows cannot be made from the sub-batches' sums, and it is no
scale that the layer could use. So this counts the terms of each gradient, from the loss backwards.
A count is 0, 1, or 2 for any more.
"""

import collections
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.gradients import SIDE_BY_SIDE, has_tangent
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var, needed
from paxclip.optimizers._split.rules import derivatives

_Terms = list[tuple[range, ...]]
"""For each term, the indices in each dimension of the elements that get it. `()` is all."""


def check(graph: Graph, positions: Collection[int]) -> None:
    """Requires that the loss's inputs at these positions get one next value each."""
    terms = _terms(graph, [1]) if positions else {}
    for leaf in (graph.inputs[at] for at in positions):
        if _count(leaf, terms[leaf]) > 1:
            line = next(eqn for eqn in graph.eqns if leaf in eqn.operands).line()
            raise ValueError(
                f"The FP8 scales that {line} reads may be used more than once, as in a shared "
                "layer, a pipeline or a vmap, and JAX adds up their next values. Call the layer "
                "outside any vmap, and convert them to flax.linen.fp8_ops.fm32 once, at the top of "
                "the loss, which takes their maximum. Or give accumulate_value_and_grad or the "
                "Learner exact=False."
            )


def _terms(graph: Graph, of_outputs: Sequence[int]) -> dict[Var, _Terms]:
    """The terms of a graph's arrays, from the counts of its first outputs."""
    terms = collections.defaultdict[Var, _Terms](list)
    for var, count in zip(graph.outputs, of_outputs, strict=False):
        terms[var] += [()] * count
    for eqn in reversed(graph.eqns):
        counts = [_count(var, terms[var]) * has_tangent(eqn, var) for var in eqn.results]
        for var, passed in _passed_back(eqn, counts) if any(counts) else ():
            terms[var] += passed
    return terms


def _count(var: Var, terms: _Terms) -> int:
    def overlap(first: tuple[range, ...], second: tuple[range, ...]) -> bool:
        return all(any(at in b for at in a) for a, b in zip(first, second, strict=False))

    if var.is_fm32 or not any(itertools.starmap(overlap, itertools.combinations(terms, 2))):
        return min(len(terms), 1)
    return 2


def _passed_back(eqn: Eqn, counts: list[int]) -> Iterator[tuple[Var, _Terms]]:
    """The terms that an operation gives to its operands, from the counts of its results."""
    if eqn.name == "slice":
        steps = eqn.params["strides"] or itertools.repeat(1)
        part = tuple(map(range, eqn.params["start_indices"], eqn.params["limit_indices"], steps))
        yield eqn.operands[0], [part] * counts[0]
    elif eqn.name in ("remat2", ROW_WISE):
        ((graph, passed),) = eqn.calls()
        inside = _terms(graph, counts)
        yield from ((passed[x], inside[x]) for x in passed)
    else:
        for var, count in _counts(eqn, counts):
            yield var, [()] * count


def _counts(eqn: Eqn, counts: list[int]) -> Iterable[tuple[Var, int]]:
    """How many terms they are, where each is taken to reach all of the operand."""
    if eqn.name == "scan":
        return _by_scan(eqn, counts)
    if eqn.name in versions.CUSTOM_VJPS:
        # A rule around other rules may differentiate them, as a hand-written checkpoint does.
        wraps = any(x.name in versions.CUSTOM_VJPS for graph in eqn.graphs for x in graph.walk())
        if wraps:
            return (_by_rule(eqn, [1] * len(counts)) | _by_graphs(eqn, counts)).items()
        return _by_rule(eqn, counts).items()
    if eqn.graphs and all(len(graph.outputs) == len(counts) for graph in eqn.graphs):
        return _by_graphs(eqn, counts).items()
    if eqn.name in SIDE_BY_SIDE:
        return zip(eqn.operands, counts, strict=True)
    return ((var, 2 if _may_repeat(eqn) else max(counts)) for var in eqn.operands)


def _by_graphs(eqn: Eqn, counts: list[int]) -> collections.Counter[Var]:
    most = collections.Counter[Var]()  # Only one of the branches runs.
    for graph, passed in eqn.calls():
        inside = _terms(graph, counts)
        most |= collections.Counter(passed[x] for x in passed for _ in range(_count(x, inside[x])))
    return most


def _by_scan(eqn: Eqn, counts: list[int]) -> list[tuple[Var, int]]:
    (shared, carried), (body,) = versions.scan_arity(eqn.traced), eqn.graphs
    terms = _terms(body, counts)
    found = [_count(var, terms[var]) for var in body.inputs]
    # Old JAX differentiates a carry that the loss does not read.
    changed = map(operator.is_not, body.outputs, body.inputs[shared:])
    earlier = [*map(max, counts[:carried], found[shared:], changed), *counts[carried:]]
    if earlier != counts:  # A turn passes its terms on to the turn before it.
        return _by_scan(eqn, earlier)
    turns = [min(eqn.params["length"], 2)] * shared + [1] * (len(found) - shared)
    return [(var, n * count) for var, n, count in zip(eqn.operands, turns, found, strict=True)]


def _by_rule(eqn: Eqn, counts: list[int]) -> collections.Counter[Var]:
    """A maximum makes one term of its own. Without one, a rule passes its cotangents' terms on."""
    call, found = derivatives.Call.of(eqn), collections.Counter[Var]()
    for half in derivatives.halves(eqn)[1:]:
        cotangents = dict(zip(half.inputs[::-1], call.floats[::-1], strict=False))
        eqns = [x for x in half.eqns if x.name not in ("reduce_max", "reduce_min")]
        for at, grad in zip(call.moving, map(_before_barriers, half.outputs), strict=True):
            if not all(x.is_zero for x in (grad.source.operands if grad.source else [grad])):
                read = {grad}.union(*(x.operands for x in needed(eqns, [grad], effects=False)))
                is_mapped = grad.source and grad.source.name == "reduce_sum"  # As `vmap` does.
                passed = (counts[cotangents[x]] for x in read if x in cotangents)
                found[eqn.operands[at]] += 2 if is_mapped else max([1, *passed])
    return found


def _before_barriers(var: Var) -> Var:
    while var.source and var.source.name in SIDE_BY_SIDE:
        var = var.source.operands[var.source.results.index(var)]
    return var


def _may_repeat(eqn: Eqn) -> bool:
    """Whether an element of the operand may stand twice in the result."""
    if eqn.name == "gather":
        return len(eqn.operands[1].shape) > 1
    return eqn.name in ("broadcast_in_dim", "tile") and eqn.results[0].size > eqn.operands[0].size
