"""Reading the call stack, for what Pax passes to none of the objects that it calls."""

import inspect
import types
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def frames() -> Iterator[types.FrameType]:
    """Those of the callers, from the nearest on."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def caller(kind: type[T]) -> T | None:
    """The nearest object of this class whose method is running, if there is one."""
    methods = (frame for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))
    objects = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in objects if isinstance(owner, kind)), None)
