"""Fiddle experiments, and ways to convert your own."""

import importlib
from typing import TYPE_CHECKING

from paxclip._requirements import require_pax

if TYPE_CHECKING:
    from paxclip.configs._adopt.fiddler import adopt
    from paxclip.configs._adopt.mixin import PaxclipMixin
    from paxclip.configs._experiment import Experiment
    from paxclip.configs._input import TextInput
    from paxclip.configs._task import Task

__all__ = ["Experiment", "PaxclipMixin", "Task", "TextInput", "adopt"]

# Loaded on first use, so that the command line can read text files without waiting for Pax.
_MODULES = {
    "Experiment": "_experiment",
    "PaxclipMixin": "_adopt.mixin",
    "Task": "_task",
    "TextInput": "_input",
    "adopt": "_adopt.fiddler",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_pax()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
