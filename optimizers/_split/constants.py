"""Working out the arrays of positions that no input decides, such as `arange(rows)`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paxclip.optimizers._base import trees
from paxclip.optimizers._split.graph import Eqn, Var

_DEPTH = 32


def column(var: Var, at: int) -> Any:
    """One column along the last dimension of `var`, with NaN for what is not known."""
    return _value(var, _DEPTH, {})[..., at]


def _value(var: Var, depth: int, known: dict[Var, Any]) -> Any:
    if var not in known:
        eqn = var.source
        value: Any = np.nan
        if var.value is not None and not trees.is_traced(var.value):
            value = np.asarray(var.value, np.float64)
        elif (
            eqn and depth and eqn.name in _OPERATIONS and not any(x.is_float for x in eqn.operands)
        ):
            operands = [_value(each, depth - 1, known) for each in eqn.operands]
            value = _OPERATIONS[eqn.name](eqn, *operands)
        known[var] = np.broadcast_to(value, var.shape)
    return known[var]


def _placed(values: Any, dims: Any, shape: tuple[int, ...]) -> Any:
    return np.expand_dims(values, [dim for dim in range(len(shape)) if dim not in dims])


def _iota(eqn: Eqn) -> Any:
    dim, shape = eqn.params["dimension"], eqn.results[0].shape
    return _placed(np.arange(shape[dim], dtype=np.float64), [dim], shape)


def _reshape(eqn: Eqn, x: Any) -> Any:
    order = eqn.params["dimensions"] if eqn.name == "reshape" else None
    return (x.transpose(order) if order else x).reshape(eqn.results[0].shape)


def _select(eqn: Eqn, which: Any, *cases: Any) -> Any:
    return np.select([which == at for at in range(len(cases))], cases, np.nan)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda eqn, x, y: x + y,
    "broadcast_in_dim": lambda eqn, x: _placed(
        x, eqn.params["broadcast_dimensions"], eqn.results[0].shape
    ),
    "concatenate": lambda eqn, *xs: np.concatenate(xs, eqn.params["dimension"]),
    "convert_element_type": lambda eqn, x: x if eqn.results[0].aval.dtype.itemsize > 1 else np.nan,
    "iota": _iota,
    "lt": lambda eqn, x, y: np.where(np.isnan(x - y), np.nan, x < y),
    "mul": lambda eqn, x, y: x * y,
    "pvary": lambda eqn, *xs: xs[0] if len(xs) == 1 else np.nan,
    "reshape": _reshape,
    "select_n": _select,
    "squeeze": _reshape,
    "stack": lambda eqn, *xs: np.stack(xs, eqn.params["axis"]),
    "sub": lambda eqn, x, y: x - y,
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
}
