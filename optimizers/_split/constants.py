"""Computing single variables of a graph, above all those that read no input, as `arange(rows)`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var

Known: TypeAlias = NDArray[np.generic]
CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2", ROW_WISE)
"""The operations that hand their operands to their graph as they are."""
_KEEPING_COLUMNS = ("broadcast_in_dim", "concatenate", "convert_element_type", "pvary")
_NOTHING: Mapping[Var, Var] = MappingProxyType({})


def passed_in(graph: Graph) -> dict[Var, Var]:
    """The outer variable behind each input of a call, and behind each constant of a scan."""
    outer: dict[Var, Var] = {}
    for eqn in graph.walk():
        count = versions.scan_arity(eqn.traced)[0] if eqn.name == "scan" else 0
        if eqn.graphs and (count or eqn.name in CALLS):
            pairs = zip(eqn.graphs[0].inputs, eqn.operands[: count or None], strict=False)
            outer |= {inner: outer.get(var, var) for inner, var in pairs}
    return outer


def is_pure(eqn: Eqn) -> bool:
    """Whether its operands alone decide it. Noise differs between rows, and means nothing."""
    has_axes = "axes" in eqn.params or "axis_name" in eqn.params
    is_collective = has_axes and not eqn.name.startswith(("reduce_", "arg", "pvary"))
    is_random = eqn.name.startswith(("random_", "rng_", "threefry"))
    return not (eqn.graphs or eqn.has_effects or is_collective or is_random)


def evaluate(
    var: Var, inputs: Mapping[Var, jax.Array], outer: Mapping[Var, Var] = _NOTHING
) -> ArrayLike | None:
    """A variable's value for these inputs of its graph, or `None` if it reads any other.

    Without inputs this runs at once and only pure operations, and gives a NumPy array.
    """
    known: dict[Var, ArrayLike] = dict(inputs)
    waiting = [outer.get(var, var)]
    order: dict[Eqn, None] = {}
    while waiting:
        last = waiting[-1]
        if last in known or last.source in order:
            waiting.pop()
        elif last.is_concrete or (inputs and last.value is not None):
            known[last] = last.value if inputs else np.asarray(last.value)
        elif last.source is None or not (inputs or is_pure(last.source)):
            return None
        else:
            operands = [outer.get(x, x) for x in last.source.operands]
            missing = [x for x in operands if x not in known and x.source not in order]
            waiting += missing
            order |= {} if missing else {last.source: None}
    for eqn in order:
        arrays = [known[outer.get(x, x)] for x in eqn.operands]
        results = versions.bind(eqn.traced, arrays, {}) if inputs else _at_once(eqn, arrays)
        known.update(zip(eqn.results, results, strict=True))
    return known[outer.get(var, var)]


def value(var: Var, outer: Mapping[Var, Var] = _NOTHING) -> Known | None:
    """The value of a variable that reads no input."""
    array = evaluate(var, {}, outer)
    return None if array is None else np.asarray(array)


def keeps_columns(eqn: Eqn) -> bool:
    """Whether `column` sees through an operation, as JAX uses it to put indices together."""
    if eqn.name not in _KEEPING_COLUMNS or len(eqn.results) > 1 or eqn.results[0].is_float:
        return False
    last = len(eqn.results[0].shape) - 1
    if eqn.name == "broadcast_in_dim":
        return tuple(eqn.params["broadcast_dimensions"][-1:]) == (last,)
    return bool(eqn.params.get("dimension", last) == last)


def column(var: Var, at: int, outer: Mapping[Var, Var] = _NOTHING) -> Known | None:
    """One column along the last dimension of an array of indices, unless it reads an input."""
    eqn = outer.get(var, var).source
    if eqn and eqn.name == "slice" and eqn.operands[0].shape[:-1] == var.shape[:-1]:
        stride = (eqn.params["strides"] or [1])[-1]
        return column(eqn.operands[0], eqn.params["start_indices"][-1] + at * stride, outer)
    if eqn is None or not keeps_columns(eqn):
        array = value(var, outer)
        return None if array is None else array[..., at]
    for operand in eqn.operands:
        if at < operand.shape[-1] or len(eqn.operands) == 1:
            break
        at -= operand.shape[-1]
    if (array := column(operand, at % operand.shape[-1], outer)) is None:
        return None
    if eqn.name == "broadcast_in_dim":
        array = _placed(array, eqn.params["broadcast_dimensions"][:-1], var.shape[:-1])
    return _as_type_of(var, array, array.shape)


def compact(array: Known) -> Known:
    """Undoes a broadcast, so that the work on `arange(rows)[:, None]` follows the rows alone."""
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])


def _as_type_of(var: Var, array: object, shape: tuple[int, ...]) -> Known:
    return np.broadcast_to(compact(np.asarray(array)).astype(var.aval.dtype, copy=False), shape)


def _at_once(eqn: Eqn, operands: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """NumPy runs the usual operations on indices, because JAX would compile each."""
    results: Sequence[ArrayLike]
    if eqn.name in _ELEMENTWISE and len(eqn.results) == 1:
        results = [_ELEMENTWISE[eqn.name](*(compact(np.asarray(x)) for x in operands))]
    elif eqn.name in _IN_NUMPY and len(eqn.results) == 1:
        results = [_IN_NUMPY[eqn.name](eqn, *operands)]
    else:
        with jax.ensure_compile_time_eval():
            results = versions.bind(eqn.traced, operands, {})
    pairs = zip(results, eqn.results, strict=True)
    return [_as_type_of(var, array, var.shape) for array, var in pairs]


def _placed(values: Known, dims: Sequence[int], shape: tuple[int, ...]) -> Known:
    added = [dim for dim in range(len(shape)) if dim not in dims]
    return np.broadcast_to(np.expand_dims(values, added), shape)


def _iota(eqn: Eqn) -> Known:
    dim, result = eqn.params["dimension"], eqn.results[0]
    return _placed(np.arange(result.shape[dim]).astype(result.aval.dtype), [dim], result.shape)


def _reshape(eqn: Eqn, x: Known) -> Known:
    order = eqn.params["dimensions"] if eqn.name == "reshape" else None
    return (x.transpose(order) if order else x).reshape(eqn.results[0].shape)


_ELEMENTWISE: dict[str, Callable[..., Known]] = {
    "add": np.add,
    "lt": np.less,
    "mul": np.multiply,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
    **dict.fromkeys("convert_element_type pvary reshard sharding_constraint".split(), np.asarray),
}
_IN_NUMPY: dict[str, Callable[..., Known]] = {
    "broadcast_in_dim": lambda eqn, x: _placed(
        x, eqn.params["broadcast_dimensions"], eqn.results[0].shape
    ),
    "concatenate": lambda eqn, *xs: np.concatenate(xs, eqn.params["dimension"]),
    "iota": _iota,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
}
