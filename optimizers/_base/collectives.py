"""Reading from a traced function what it exchanges over named axes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree

_DATA, _OF_OTHERS = -1, -2
"""Sources that are no weights: the data, and rows of it that have come from other devices."""
_Sources = frozenset[int]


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


def traffic(
    function: Callable[[Sequence[Any], Tree], Any], weights: Sequence[Any], data: Tree, over: Axes
) -> Traffic:
    """Traces `function(weights, data)`, and finds the exchanges that its result needs."""
    jaxpr = jax.make_jaxpr(function)(weights, data).jaxpr
    own = [frozenset([i if i < len(weights) else _DATA]) for i in range(len(jaxpr.invars))]
    jaxpr, _ = partial_eval.dce_jaxpr(
        versions.with_constants_first(jaxpr), [True] * len(jaxpr.outvars), instantiate=True
    )
    found = Traffic([], set())
    _follow(jaxpr, own, over, found)
    return found._replace(visited={at for at in found.visited if weights[at].size > 1})


def _follow(jaxpr: Any, given: Sequence[_Sources], over: Axes, found: Traffic) -> list[_Sources]:
    """Returns the sources of a program's results, from those of its arguments."""
    # A `cond` and a `while` put operands of their own before those of their inner programs.
    sources = dict(zip(map(id, jaxpr.invars[::-1]), given[::-1], strict=False))
    for equation in jaxpr.eqns:
        operands = [sources.get(id(each), frozenset()) for each in equation.invars]
        joined = frozenset().union(*operands)
        weights = [frozenset() if _DATA in each else each for each in operands]
        name, options = equation.primitive.name, equation.params
        axes = options.get("axis_name", options.get("axes") if name.startswith("p") else None)
        axes = tuple(axis for axis in jax.tree.leaves(axes) if axis in over)
        if axes and name not in _CASTS:
            found.exchanges.extend(Exchange(name, axes, each) for each in weights)
            if _DATA in joined and not name.startswith(_REDUCTIONS):
                joined |= {_OF_OTHERS}
        inner = [_follow(each, operands, over, found) for each in _programs(options)]
        results = [joined.union(*itertools.chain(*inner))] * len(equation.outvars)
        if len(inner) == 1 and len(inner[0]) == len(results):
            results = inner[0]
        if _OF_OTHERS in joined and not inner:
            found.visited.update(*weights)
        sources.update(zip(map(id, equation.outvars), results, strict=True))
    return [sources.get(id(each), frozenset()) for each in jaxpr.outvars]


_CASTS = ("pvary", "pbroadcast")
_REDUCTIONS = ("psum", "pmax", "pmin")


def _programs(options: dict[str, Any]) -> Iterator[Any]:
    for value in options.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(program := getattr(each, "jaxpr", each), "eqns"):
                yield program
