"""Finding the results of a program that a scan stacks, one layer in each turn.

The gradient of scanned layers is such a result. A path leads from it back to the scan, through
operations that could as well be done on each layer alone.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._base.versions import Jaxpr, JaxprEqn

Dims = tuple[int, ...]
"""For each scan from the outermost on, the dimension that it fills. Neighbours may share one."""

_CALLS = ("closed_call", "eval_jaxpr", "jit", "remat2")
_ELEMENTWISE = ("convert_element_type", "copy", "name", "reduce_precision")
_ON_LAYERS = (*_ELEMENTWISE, "reshape", "reshard", "sharding_constraint", "transpose")
_SCATTERS_UNREDUCED = jax.__version_info__ >= (0, 12)


class Hop(NamedTuple):
    """An equation on a path, and which of its results the path comes from."""

    eqn: JaxprEqn
    result: int


Path = Sequence[Hop]
"""It starts at the result, and ends at the innermost scan."""


class Stack(NamedTuple):
    """Results that one scan stacks, and that count their layers alike."""

    route: Sequence[JaxprEqn]
    """The calls and scans that lead to it, from the outermost on, and that scan itself."""
    shape: tuple[int, ...]
    """The sizes of the dimensions that count layers."""
    dims: dict[int, Dims]
    """Those dimensions of each result."""
    paths: dict[int, Path]

    @property
    def types(self) -> dict[int, Tree]:
        """Those of what one turn makes for each result."""
        body, _ = versions.opened(self.route[-1].params["jaxpr"])
        return {key: body.outvars[path[-1].result].aval for key, path in self.paths.items()}

    def as_blocks(self, made: dict[int, jax.Array]) -> dict[int, jax.Array]:
        """Takes that along the paths. It arrives as a block of the result, with one layer."""
        return {key: _as_block(layer, self.paths[key]) for key, layer in made.items()}


def find(jaxpr: Jaxpr, results: dict[int, Tree]) -> list[Stack]:
    """The stacks among these variables. Nothing else reads what lies on their paths."""
    sources, found = _sources(jaxpr), dict[Hashable, Stack]()
    for key, var in results.items():
        path = list(_hops(sources, var))
        while path and (path[-1].eqn.primitive.name != "scan" or not _dims(path)):
            path.pop()
        if path:
            route = [eqn for eqn, _ in path if versions.inner_programs(eqn)]
            dims = tuple(dict.fromkeys(_dims(path)))
            shape = tuple(_shape(var)[dim] for dim in dims)
            stack = found.setdefault((*map(id, route), shape), Stack(route, shape, {}, {}))
            stack.dims[key], stack.paths[key] = dims, path
    return list(found.values())


def orders(jaxpr: Jaxpr, results: dict[int, Tree], *, has_replicas: bool) -> dict[int, list[int]]:
    """Each variable's dimensions, in the order that they had before the last transposes.

    Without replicas, matrices are left out: XLA swaps their product's operands, and transposes
    nothing. It does not do that under the `vmap` over replicas.
    """
    sources, found = _sources(jaxpr), {}
    for key, var in results.items():
        layers, dims = list[int](), list(range(len(_shape(var))))
        for eqn, _ in _hops(sources, var):
            if eqn.primitive.name == "reshape":
                break
            if eqn.primitive.name == "scan":
                layers.append(dims.pop(0))
            elif eqn.primitive.name == "transpose":
                dims = [dim for _, dim in sorted(zip(eqn.params["permutation"], dims, strict=True))]
        if has_replicas or len(dims) > 2:
            found[key] = layers + dims
    return found


def _sources(jaxpr: Jaxpr) -> dict[int, Hop]:
    """Where the variables that are read just once come from, by their identities."""
    read = itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))
    uses = collections.Counter(map(id, read))
    return {
        id(var): Hop(eqn, at)
        for eqn in jaxpr.eqns
        if versions.name_of(eqn) in (*_CALLS, *_ON_LAYERS, "scan")
        for at, var in enumerate(eqn.outvars)
        if uses[id(var)] == 1
    }


def _hops(sources: dict[int, Hop], var: Tree) -> Iterator[Hop]:
    while (hop := sources.get(id(var))) and _can_be_passed(hop):
        yield hop
        if programs := versions.inner_programs(hop.eqn):
            inner, _ = versions.opened(programs[0])
            sources, var = _sources(inner), inner.outvars[hop.result]
        else:
            var = hop.eqn.invars[0]


def _can_be_passed(hop: Hop) -> bool:
    eqn, params = hop.eqn, hop.eqn.params
    if eqn.primitive.name == "scan":
        result = eqn.outvars[hop.result]
        spec = getattr(getattr(result.aval, "sharding", None), "spec", None)
        if getattr(spec, "unreduced", ()) and not _SCATTERS_UNREDUCED:
            return False
        is_stacked = hop.result >= versions.scan_arity(eqn)[1]
        return is_stacked and params["length"] > 1 and 0 not in _shape(result)
    # A call on a path is inlined, which would lose its own shardings.
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return not any(isinstance(sharding, Sharding) for sharding in shardings)


def _shape(var: Tree) -> tuple[int, ...]:
    return tuple(var.aval.shape)


def _dims(path: Path) -> Dims:
    """Where the scans' turns lie in the result. It is empty if a layer is no block of that."""
    dims: Dims = ()
    for eqn, _ in reversed(path):
        if not (dims := _moved(eqn, dims)):
            break
    return dims


def _moved(eqn: JaxprEqn, dims: Dims) -> Dims:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return (0, *(dim + 1 for dim in dims))
    if name == "transpose":
        return tuple(params["permutation"].index(dim) for dim in dims)
    if name == "reshape":
        is_plain = params["dimensions"] is None
        return _reshaped(_shape(eqn.invars[0]), _shape(eqn.outvars[0]), dims) if is_plain else ()
    if name in ("reshard", "sharding_constraint"):
        sharding = params.get("dst_sharding", params.get("sharding"))
        sharding = getattr(sharding, "_original_sharding", sharding)
        if not isinstance(sharding, NamedSharding):
            return ()
        return () if any(placement.axes_of(sharding.spec, dim) for dim in dims) else dims
    return dims


def _reshaped(old: Sequence[int], new: Sequence[int], dims: Dims) -> Dims:
    """Dimensions of layers must stay whole. They may merge with each other, in their order."""
    ends = [math.prod(new[: dim + 1]) for dim in range(len(new))]
    moved = {dim: sum(end <= math.prod(old[:dim]) for end in ends) for dim in dims}
    for dim in moved.values():
        merged = [before for before, after in moved.items() if after == dim]
        is_in_order = len(merged) == 1 or list(dims) == sorted(dims)
        starts_alike = math.prod(old[: merged[0]]) == math.prod(new[:dim])
        is_filled = math.prod(old[: merged[-1] + 1]) == ends[dim]
        if not (is_in_order and starts_alike and is_filled):
            return ()
        if math.prod(old[before] for before in merged) != new[dim]:
            return ()
    return tuple(moved[dim] for dim in dims)


def _as_block(layer: jax.Array, path: Path) -> jax.Array:
    """Takes one turn's result along a path. It arrives with size 1 where the scans stack."""
    dims: Dims = ()
    for eqn, _ in reversed(path):
        name, dims = versions.name_of(eqn), _moved(eqn, dims)
        if name == "scan":
            layer = jax.lax.expand_dims(layer, [0])
        elif name in _ON_LAYERS:
            sizes = tuple(1 if dim in dims else n for dim, n in enumerate(_shape(eqn.outvars[0])))
            with versions.as_traced(eqn, eqn.source_info.name_stack):
                changes = {"new_sizes": sizes} if name == "reshape" else {}
                (layer,) = versions.bind(eqn, [layer], changes)
    return layer
