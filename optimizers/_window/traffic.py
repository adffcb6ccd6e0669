"""Reading from a traced loss what it exchanges over named axes, and which weights take part."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.interpreters import partial_eval

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.graph import Eqn, Graph

_DATA, _OF_OTHERS = -1, -2
"""Sources that are no weights: the data, and rows of it that have come from other devices."""
_Sources = frozenset[int]
_REDUCTIONS = ("psum", "pmax", "pmin")


class Exchange(NamedTuple):
    """One operand of a collective operation."""

    kind: str
    """The primitive's name, such as `all_gather`."""
    axes: Axes
    weights: _Sources
    """The positions of the weights that it is made from. It is empty if the data has a part."""


class Traffic(NamedTuple):
    """What a function exchanges over some axes."""

    exchanges: list[Exchange]
    visited: set[int]
    """The positions of the weights, other than scalars, that meet rows of other devices."""


def of(
    function: Callable[[list[jax.Array], Tree], Tree],
    weights: list[jax.Array],
    data: Tree,
    over: Axes,
) -> Traffic:
    """Traces `function(weights, data)`, and finds the exchanges that its result needs."""
    jaxpr = jax.make_jaxpr(function)(weights, data).jaxpr
    sources = [frozenset([at if at < len(weights) else _DATA]) for at in range(len(jaxpr.invars))]
    # Unlike the graph, this also prunes the inside of loops.
    jaxpr, _ = partial_eval.dce_jaxpr(
        versions.with_constants_first(jaxpr), [True] * len(jaxpr.outvars), instantiate=True
    )
    _, (exchanges, visited) = _follow(Graph.of(jaxpr), sources, over)
    return Traffic(exchanges, {at for at in visited if weights[at].size > 1})


def _follow(graph: Graph, given: Sequence[_Sources], over: Axes) -> tuple[list[_Sources], Traffic]:
    """Returns the sources of a graph's outputs from those of its inputs, and its traffic."""
    # A `cond` and a `while` put operands of their own before those of their inner programs.
    sources = dict(zip(graph.inputs[::-1], given[::-1], strict=False))
    traffic = Traffic([], set())
    for eqn in graph.eqns:
        operands = [sources.get(var, frozenset()) for var in eqn.operands]
        joined = frozenset().union(*operands)
        weights = [frozenset() if _DATA in operand else operand for operand in operands]
        if axes := _axes(eqn, over):
            traffic.exchanges.extend(Exchange(eqn.name, axes, operand) for operand in weights)
            if _DATA in joined and not eqn.name.startswith(_REDUCTIONS):
                joined |= {_OF_OTHERS}
        if _OF_OTHERS in joined and not eqn.graphs:
            traffic.visited.update(*weights)
        results = [joined] * len(eqn.results)
        for inner in eqn.graphs:
            outputs, inside = _follow(inner, operands, over)
            traffic.exchanges.extend(inside.exchanges)
            traffic.visited.update(inside.visited)
            is_call = len(eqn.graphs) == 1 and len(outputs) == len(results)
            results = outputs if is_call else [result.union(*outputs) for result in results]
        sources.update(zip(eqn.results, results, strict=True))
    return [sources.get(var, frozenset()) for var in graph.outputs], traffic


def _axes(eqn: Eqn, over: Axes) -> Axes:
    """Those over which it exchanges arrays. One that hides a program may do so over any it uses."""
    if eqn.graphs or eqn.name == "pvary":
        return ()
    named = jax.tree.leaves([eqn.params.get(key) for key in ("axes", "axis_name")])
    named += [getattr(effect, "name", None) for effect in eqn.traced.effects]
    return tuple(axis for axis in over if axis in named)
