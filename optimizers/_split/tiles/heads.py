"""Finding a loss's head, and the part of the program that may run in tiles.

A head is a matrix product whose result, the logits, goes into no further layer. The arrays of about
that size that follow from it are called wide.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Eqn, Graph, Var, needed
from paxclip.optimizers._split.rules import elementwise, randomness, shapes
from paxclip.optimizers._split.rules.remat import as_traced
from paxclip.optimizers._split.steps import Body, PieceContext, Recipe, Step

Function = Callable[[Arrays], Sequence[jax.Array]]
TILED = "paxclip_in_tiles"
"""The scope of a region that runs in tiles."""
_LAYERS = ("conv_general_dilated", "dot_general", "pallas_call", "ragged_dot_general")
_CHEAP = {*elementwise.RULES, *randomness.RULES, *shapes.RULES}
"""A tile makes its own part of what these give, such as one-hot labels."""


class Head(NamedTuple):
    """Products whose logits have one shape, as a student's and a teacher's have."""

    products: list[Eqn]
    work: set[Eqn]
    """Those, and the operations that read a wide array."""

    @property
    def logits(self) -> Var:
        return self.products[0].results[0]

    def is_wide(self, var: Var) -> bool:
        """That takes in a half, as of chosen and rejected answers."""
        return 4 * var.size > self.logits.size


class Region(NamedTuple):
    """A part of a graph that can be run as one call. Both graphs have the same variables."""

    outer: Graph
    graph: Graph
    own: Collection[Eqn]
    """The operations that the call replaces. It repeats any others that it has."""

    def replaced(self, call: Function) -> Function:
        """The outer graph as a function, with `call` in the region's place."""
        later = _following(self.outer, self.own)
        rest = [eqn for eqn in self.outer.eqns if eqn in later and eqn not in self.own]
        read = [*self.graph.inputs, *self.outer.outputs, *(x for eqn in rest for x in eqn.operands)]
        before = needed([eqn for eqn in self.outer.eqns if eqn not in later], read)
        body = as_traced(Graph(self.outer.inputs, before + rest, self.outer.outputs))
        inner = as_traced(self.graph)
        body.steps.insert(len(before), Step(None, _calling(call), inner.inputs, inner.outputs))
        return _function(body)

    def function(self, changed: Mapping[Eqn, Function], more: Mapping[Eqn, Var]) -> Function:
        """The region as a function of its inputs and of `more`, which the `changed` ones read."""
        body = as_traced(self.graph)
        body.inputs += [(var, None) for var in more.values()]
        for at, step in enumerate(body.steps):
            if step.eqn and (call := changed.get(step.eqn)):
                operands = [*step.operands, (more[step.eqn], None)]
                body.steps[at] = step._replace(recipe=_calling(call), operands=operands)
        return _function(body)


def _calling(function: Function) -> Recipe:
    return Recipe((), (), lambda _, arrays: function(arrays))


def _function(body: Body) -> Function:
    def run(arrays: Arrays) -> Arrays:
        piece = PieceContext(Layout(1), jnp.int32(0), is_loud=True)
        return list(map(jnp.asarray, body.run(piece, arrays)))

    return run


def of(graph: Graph, least: float) -> list[Head]:
    """The heads whose logits have at least so many elements, from the largest on."""
    products = [eqn for eqn in graph.eqns if _is_product(eqn) and eqn.results[0].size >= least]
    heads: dict[tuple[int, ...], Head] = {}
    for product in sorted(products, key=lambda eqn: -eqn.results[0].size):
        if work := _work(graph, product):
            head = heads.setdefault(product.results[0].shape, Head([], set()))
            head.products.append(product)
            head.work.update(work)
    return list(heads.values())


def untransposed(graph: Graph) -> Graph:
    """The graph with products that read a matrix, where they read its transpose, as tied heads do.

    Ahead of a loop, the compiler would store the transpose.
    """

    def changed(eqn: Eqn) -> Eqn:
        if not _is_product(eqn):
            return eqn
        operands, (summed, batched) = list(eqn.operands), eqn.params["dimension_numbers"]
        summed = list(summed)
        for side, var in enumerate(eqn.operands):
            if var.source and var.source.name == "transpose" and len(var.shape) == 2:
                order = var.source.params["permutation"]
                operands[side] = var.source.operands[0]
                summed[side] = tuple(order[dim] for dim in summed[side])
        is_plain = len(summed[0]) == 1  # With none, the logits' dimensions would change places.
        traced = eqn.traced.replace(
            params=eqn.params | {"dimension_numbers": (tuple(summed), batched)}
        )
        return dataclasses.replace(eqn, operands=operands, traced=traced) if is_plain else eqn

    return Graph(graph.inputs, needed(list(map(changed, graph.eqns)), graph.outputs), graph.outputs)


def checkpoints(graph: Graph) -> list[Eqn]:
    """The calls of `jax.checkpoint` that hold a head and no other layer. Tiles do their job."""
    calls = (eqn for eqn in graph.eqns if eqn.name == "remat2" and is_all_head(eqn.graphs[0]))
    later = {call: _following(graph, [call]) - {call} for call in calls}
    return [
        call
        for call, eqns in later.items()
        if not any(_has_layer(eqn, of(call.graphs[0], 0)[0].products[0]) for eqn in eqns)
    ]


def inlined(graph: Graph, calls: Collection[Eqn]) -> Function:
    """The graph as a function, with the operations of these calls in their places."""
    body = as_traced(graph)
    for at, step in enumerate(body.steps):
        if step.eqn and step.eqn in calls:
            body.steps[at] = step._replace(
                recipe=_calling(_function(as_traced(step.eqn.graphs[0])))
            )
    return _function(body)


def is_all_head(graph: Graph) -> bool:
    """Whether a function has a head, and no other layer."""
    work = {inner for head in of(graph, 0) for eqn in head.work for inner in eqn.walk()}
    return bool(work) and all(eqn in work for eqn in graph.walk() if eqn.name in _LAYERS)


def _is_product(eqn: Eqn) -> bool:
    """It leaves out those of attention, which have a batch of matrices on both sides."""
    if eqn.name != "dot_general" or any(eqn.params["dimension_numbers"][1]):
        return False
    return eqn.results[0].is_float and len({side for side, _ in sources(eqn)}) == 2


def sources(product: Eqn) -> list[tuple[int, int]]:
    """For each dimension of the logits, the operand that has it, and its place there."""
    summed, operands = product.params["dimension_numbers"][0], enumerate(product.operands)
    dims = ((side, dim) for side, var in operands for dim in range(len(var.shape)))
    return [(side, dim) for side, dim in dims if dim not in summed[side]]


def _work(graph: Graph, product: Eqn) -> set[Eqn] | None:
    """See `Head.work`. There is none for a hidden layer."""
    head, wide, made = Head([product], {product}), set(product.results), set(product.results)
    for eqn in graph.eqns[graph.eqns.index(product) :]:
        if made.isdisjoint(eqn.operands):
            continue
        reads_wide = not wide.isdisjoint(eqn.operands)
        if _has_layer(eqn, product) and (reads_wide or not _is_other_head(eqn)):
            return None
        made.update(eqn.results)
        if reads_wide:
            head.work.add(eqn)
            wide.update(filter(head.is_wide, eqn.results))
    return head.work


def _is_other_head(eqn: Eqn) -> bool:
    """Whether it may be a head that is fused or in tiles already, and ends the same loss."""
    return eqn.name in versions.CUSTOM_VJPS or any(x.name == TILED for x in eqn.scopes.stack)


def _has_layer(eqn: Eqn, product: Eqn) -> bool:
    """A product that only sums over the vocabulary has a result far smaller than the features."""
    least = min(var.size for var in (*product.operands, *product.results)) / 2
    return any(x.name in _LAYERS and x.results[0].size > least for x in eqn.walk())


def _following(graph: Graph, first: Collection[Eqn]) -> set[Eqn]:
    """These operations, and all that must come after them. Side effects keep their order."""
    made, found, after_effect = set[Var](), set[Eqn](), False
    for eqn in graph.eqns:
        if eqn in first or not made.isdisjoint(eqn.operands) or (after_effect and eqn.has_effects):
            after_effect = after_effect or eqn.has_effects
            found.add(eqn)
            made.update(eqn.results)
    return found


def between(graph: Graph, head: Head, ends: Iterable[Var]) -> list[Eqn]:
    """The operations on the way from the head's products to these variables."""
    later, live, found = _following(graph, head.products), set(ends), []
    for eqn in reversed(graph.eqns):
        if eqn in later and not live.isdisjoint(eqn.results):
            found.append(eqn)
            live.update(eqn.operands)
    return found[::-1]


def regions(graph: Graph, head: Head) -> Iterator[Region]:
    """The regions that hold all wide arrays, from the best on.

    One that ends in a scalar has a known cotangent, so a tile can take its gradient at once. One
    that ends in values for each token must make its logits again on the way back.
    """
    own = {*head.work, *between(graph, head, (x for eqn in head.work for x in eqn.results))}
    if any(eqn.has_effects for eqn in own):
        return
    if scalar := _bottleneck(graph, head):
        end = set(between(graph, head, [scalar])) - own
        if all(map(_is_light, end)):
            yield region(graph, head, own | end, [scalar])
    yield region(graph, head, own, [])


def _bottleneck(graph: Graph, head: Head) -> Var | None:
    """The first scalar through which alone the loss depends on the wide arrays."""
    path = between(graph, head, graph.outputs[:1])
    last_read = {var: at for at, eqn in enumerate(path) for var in eqn.operands}
    last_read[graph.outputs[0]] = len(path)
    last_wide = max((at for at, eqn in enumerate(path) if eqn in head.work), default=len(path))
    live = list[Var]()
    for at, eqn in enumerate(path):
        live = [x for x in (*live, *eqn.results) if x.is_float and last_read.get(x, 0) > at]
        if at >= last_wide and [var.shape for var in live] == [()]:
            return live[0]
    return None


def _is_light(eqn: Eqn) -> bool:
    """Whether it is no loop or layer, and does nothing but compute."""
    is_call = bool(eqn.graphs) and eqn.name != "custom_jvp_call"
    return not (is_call or eqn.name in _LAYERS or eqn.has_effects or eqn.named_axes)


def region(graph: Graph, head: Head, own: Collection[Eqn], first: Sequence[Var]) -> Region:
    """That of the operations `own`. It returns the variables `first`, and all else that is read."""
    read = {*graph.outputs, *(x for eqn in graph.eqns if eqn not in own for x in eqn.operands)}
    results = [var for eqn in graph.eqns if eqn in own for var in eqn.results if var in read]
    factors = {var for product in head.products for var in product.operands}
    eqns, wanted = [], set[Var]()
    for eqn in reversed(graph.eqns):
        is_cheap = eqn.name in _CHEAP and factors.isdisjoint(eqn.results)
        # The rules must see how positions are made. Some generators' draws cannot be cut.
        is_index = eqn.name not in randomness.RULES and not any(x.is_float for x in eqn.results)
        is_remade = is_cheap and (is_index or all(map(head.is_wide, eqn.results)))
        if eqn in own or (is_remade and not wanted.isdisjoint(eqn.results)):
            eqns.append(eqn)
            wanted.update(eqn.operands)
    made = {var for eqn in eqns for var in eqn.results}
    given = (var for eqn in eqns for var in eqn.operands if var.value is None or var in factors)
    inputs = [var for var in dict.fromkeys(given) if var not in made]
    return Region(graph, Graph(inputs, eqns[::-1], list(dict.fromkeys([*first, *results]))), own)
