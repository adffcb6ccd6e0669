"""Reading the call stack, for what Pax passes to none of the objects that it calls."""

import inspect
import types
from collections.abc import Iterator
from typing import Any


def frames() -> Iterator[types.FrameType]:
    """Those of the callers, from the nearest on."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def caller(kind: Any) -> Any:
    """The nearest object of this class whose method is running, if there is one."""
    methods = (frame for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))
    objects = (frame.f_locals.get("self") for frame in methods)
    return next((each for each in objects if isinstance(each, kind)), None)
