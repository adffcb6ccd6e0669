"""Reading from a traced function what it exchanges over named axes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree

_DATA = -1
_Sources = frozenset[int]


class Exchange(NamedTuple):
    """One operand of a collective operation."""

    kind: str
    """The primitive's name, such as `all_gather`."""
    axes: Axes
    weights: _Sources
    """The positions of the weights that it is made from. It is empty if the data has a part."""


def exchanges(
    function: Callable[[Sequence[Any], Tree], Any], weights: Sequence[Any], data: Tree
) -> list[Exchange]:
    """Traces `function(weights, data)`, and lists the exchanges that its result needs."""
    jaxpr = jax.make_jaxpr(function)(weights, data).jaxpr
    own = [frozenset([i if i < len(weights) else _DATA]) for i in range(len(jaxpr.invars))]
    jaxpr, _ = partial_eval.dce_jaxpr(
        partial_eval.convert_constvars_jaxpr(jaxpr), [True] * len(jaxpr.outvars), instantiate=True
    )
    found: list[Exchange] = []
    _follow(jaxpr, own, found)
    return found


def _follow(jaxpr: Any, given: Sequence[_Sources], found: list[Exchange]) -> list[_Sources]:
    """Returns the sources of a program's results, from those of its arguments."""
    # A `cond` and a `while` put operands of their own before those of their inner programs.
    sources = dict(zip(map(id, jaxpr.invars[::-1]), given[::-1], strict=False))
    for equation in jaxpr.eqns:
        operands = [sources.get(id(each), frozenset()) for each in equation.invars]
        name, options = equation.primitive.name, equation.params
        axes = options.get("axis_name", options.get("axes") if name.startswith("p") else None)
        if axes := tuple(axis for axis in jax.tree.leaves(axes) if isinstance(axis, str)):
            kept = [frozenset() if _DATA in each else each for each in operands]
            found += [Exchange(name, axes, each) for each in kept if name not in _CASTS]
        inner = [_follow(each, operands, found) for each in _programs(options)]
        results = [frozenset().union(*operands)] * len(equation.outvars)
        if len(inner) == 1 and len(inner[0]) == len(results):
            results = inner[0]
        sources.update(zip(map(id, equation.outvars), results, strict=True))
    return [sources.get(id(each), frozenset()) for each in jaxpr.outvars]


_CASTS = ("pvary", "pbroadcast")


def _programs(options: dict[str, Any]) -> Iterator[Any]:
    for value in options.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(program := getattr(each, "jaxpr", each), "eqns"):
                yield program
