"""Argument checks whose errors name the value and the fix."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from paxclip.optimizers._base.trees import is_traced


def is_number(value: object) -> bool:
    """Whether `value` is a real scalar."""
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def count(field: str, value: object, *, least: int = 1, most: int = 2**31 - 1) -> None:
    """Requires a whole number. By default it must fit the int32 that a state counts in."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{field}={value!r} is not valid: use an integer of {least} or more.")
    if int(value) > most:
        raise ValueError(f"{field}={value!r} is too large: use at most {most}.")


def flag(field: str, value: object) -> None:
    """Requires a boolean. Text such as "no" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{field}={value!r} is not valid: use True or False.")


def threshold(field: str, value: Any, *, off: str = "None") -> None:
    """Requires `None` or a positive number. Pax's fields write `off` as 0, and may hold that."""
    if value is None or is_traced(value):
        return
    # A JAX array may be one value of a schedule, under `optax.inject_hyperparams`.
    may_be_zero = off != "None" or isinstance(value, jax.Array)
    if not (is_number(value) and (value >= 0 if may_be_zero else value > 0)):
        raise ValueError(
            f"{field}={value!r} is not valid: use a positive number, or {off} to turn it off."
        )


def between(field: str, value: Any, low: float, high: float = math.inf) -> None:
    """Requires a number from `low` to `high`, both included."""
    if not (is_number(value) and low <= value <= high):
        raise ValueError(f"{field}={value!r} is not valid: use a number from {low} to {high}.")


def norm_type(value: Any) -> Any:
    """Requires 0, a positive number or infinity, which torch also spells "inf"."""
    if isinstance(value, str) and value == "inf":
        return math.inf
    if is_traced(value):
        return value  # `optax.inject_hyperparams` traces every number, even a default.
    if not (is_number(value) and value >= 0):
        raise ValueError(f"norm_type={value!r} is not valid: use 0, a positive number or math.inf.")
    return float(value)


def name(value: object, field: str = "name") -> None:
    """Requires a name that is safe in metric keys and checkpoint paths."""
    if not isinstance(value, str) or not re.fullmatch(r"[^\W_][\w-]*", value):
        raise ValueError(
            f"{field}={value!r} is not valid: use letters, digits, '_' and '-', and start with a "
            "letter or a digit."
        )


def distinct(kind: str, values: Sequence[str]) -> None:
    """Requires that no name is used twice."""
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"Two {kind} are named {value!r}: give each its own name=.")


def patterns(field: str, values: str | Sequence[str]) -> tuple[str, ...]:
    """Requires regular expressions. A lone string is one pattern."""
    values = (values,) if isinstance(values, str) else tuple(values)
    for value in values:
        try:
            re.compile(value)
        except (re.error, TypeError) as error:
            raise ValueError(
                f"{field} holds {value!r}, which is not a regular expression ({error}): "
                "write '.*' for any text, and use re.escape for literal text."
            ) from None
    return values
