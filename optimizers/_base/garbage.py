"""Keeping Python's collector of cycles out of the way while programs are traced and read."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """A block, or a decorator, after which the collector catches up. Other garbage goes at once.

    A trace makes millions of objects that stay alive. The collector would search them again and
    again, which takes as long as the work itself, and longer for each layer as the model grows.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
