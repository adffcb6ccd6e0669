"""Finding which weights are shards, from their types and from what a traced loss exchanges."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.interpreters import partial_eval

from paxclip.optimizers._base import placement, trees, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.graph import Eqn, Graph

_DATA, _OF_OTHERS = -1, -2
"""Sources that are no weights: the data, and rows of it that have come from other devices."""
_Sources = frozenset[int]
_REDUCTIONS = ("psum", "pmax", "pmin")


class _Traffic(NamedTuple):
    """What a loss does to its weights, by position, over the replicas' axes."""

    gathered: set[tuple[int, str]]
    """Each weight that it gathers, with the axis."""
    exchanged: set[int]
    """Those that reach a collective before they meet the data."""
    visited: set[int]
    """Those that meet rows of other devices."""


def weight_shards(
    loss: Callable[[Tree, Tree], Tree], weights: Tree, data: Tree, axes: Axes, sharded_over: Tree
) -> list[Axes]:
    """Those of `axes` over which each weight is a shard.

    It goes by `sharded_over`, or else by the types and by what `loss(weights, data)` exchanges.
    """
    names, leaves = trees.names(weights), trees.gradients(weights)
    is_typed = placement.is_typed(axes)
    varying = [_among(placement.varying_axes(leaf), axes) for leaf in leaves]
    if sharded_over is not None:
        shards = [_among(told, axes) for told in placement.shard_axes(weights, sharded_over)]
        pairs = zip(names, shards, varying, strict=True)
        if is_typed and (whole := [name for name, told, typed in pairs if {*told} - {*typed}]):
            raise ValueError(
                f"sharded_over calls {trees.listing(whole, 3)} a shard, and shard_map gives it "
                "whole to every replica: give the same specs to both."
            )
        return shards
    if is_typed and not any(varying):
        return varying

    traced = jax.make_jaxpr(lambda x, data: loss(trees.with_gradients(weights, x), data))
    jaxpr = traced(leaves, data).jaxpr
    sources = [frozenset([at if at < len(leaves) else _DATA]) for at in range(len(jaxpr.invars))]
    # Unlike the graph, this also prunes the inside of loops.
    jaxpr, _ = partial_eval.dce_jaxpr(
        versions.with_constants_first(jaxpr), [True] * len(jaxpr.outvars), instantiate=True
    )
    _, (gathered, exchanged, visited) = _follow(Graph.of(jaxpr), sources, axes)
    if is_typed:
        typed = {(at, axis) for at, of_leaf in enumerate(varying) for axis in of_leaf}
        unknown = {at for at, _ in typed - gathered}
        doubt = f"may differ over {axes}, and is not gathered"
    elif exchanged:
        unknown, doubt = exchanged, f"is exchanged over {axes}"
    else:
        unknown = {at for at in visited if leaves[at].size > 1}
        doubt = f"meets rows from across {axes}"
    if unknown:
        raise ValueError(
            f"{trees.listing([names[at] for at in sorted(unknown)], 3)} {doubt}, so it may be a "
            "shard or a copy: give sharded_over=, with the weights' in_specs or a tree of axis "
            "names, or with PartitionSpec() if every replica holds them whole."
        )
    return varying


def _follow(graph: Graph, given: Sequence[_Sources], over: Axes) -> tuple[list[_Sources], _Traffic]:
    """Returns the sources of a graph's outputs from those of its inputs, and its traffic."""
    # A `cond` and a `while` put operands of their own before those of their inner programs.
    sources = dict(zip(graph.inputs[::-1], given[::-1], strict=False))
    traffic = _Traffic(set(), set(), set())
    for eqn in graph.eqns:
        operands = [sources.get(var, frozenset()) for var in eqn.operands]
        joined = frozenset().union(*operands)
        weights = {at for operand in operands if _DATA not in operand for at in operand}
        if axes := _axes(eqn, over):
            traffic.exchanged.update(weights)
            if eqn.name.startswith("all_gather"):
                traffic.gathered.update(itertools.product(weights, axes))
            if _DATA in joined and not eqn.name.startswith(_REDUCTIONS):
                joined |= {_OF_OTHERS}
        if _OF_OTHERS in joined and not eqn.graphs:
            traffic.visited.update(weights)
        results = [joined] * len(eqn.results)
        for inner in eqn.graphs:
            outputs, inside = _follow(inner, operands, over)
            traffic = _Traffic(*map(operator.or_, traffic, inside))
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
    return _among(named, over)


def _among(names: Sequence[str], axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in names)
