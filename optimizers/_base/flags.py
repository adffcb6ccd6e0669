"""JAX's flags that a user sets for the loss, and that paxclip's own arithmetic is not written for.

The strict kinds of promotion only add errors, so lifting them changes no result.
"""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator, Mapping

import jax

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.placement import recent_jax

_STANDARD = {"numpy_rank_promotion": "allow", "numpy_dtype_promotion": "standard"}
_CALLERS: contextvars.ContextVar[Mapping[str, object]] = contextvars.ContextVar("callers_flags")


@contextlib.contextmanager
def standard(*, x64: bool = False) -> Iterator[None]:
    """A block, or a decorator, for paxclip's own arithmetic. `x64` turns types of 64 bits on."""
    flags = _STANDARD | ({"enable_x64": True} if x64 else {})
    before = {name: getattr(jax.config, f"jax_{name}") for name in flags}
    with _set(flags, replaced=before | dict(_CALLERS.get({}))):
        yield


def callers() -> contextlib.AbstractContextManager[None]:
    """A block for the user's function, with the flags that `standard` has replaced."""
    return _set(_CALLERS.get({}), replaced={})


@contextlib.contextmanager
def _set(flags: Mapping[str, object], replaced: Mapping[str, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_CALLERS.reset, _CALLERS.set(replaced))
        for name, value in flags.items():
            if getattr(jax.config, f"jax_{name}") != value:
                module = jax if hasattr(jax, name) else importlib.import_module("jax.experimental")
                stack.enter_context(getattr(module, name)(value))
        yield


def unconsumed(operand: jax.Array) -> jax.Array:
    """A key that `jax_debug_key_reuse` takes for a new one, as each pass and piece reads it."""
    is_checked = recent_jax.config.jax_debug_key_reuse and trees.is_key(operand)
    return jax.random.clone(operand) if is_checked else operand
