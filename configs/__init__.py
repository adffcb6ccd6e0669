"""Fiddle experiments, and ways to convert your own."""

from paxclip._requirements import require_pax

require_pax()

from paxclip.configs._adopt.fiddler import adopt  # noqa: E402
from paxclip.configs._adopt.mixin import PaxclipMixin  # noqa: E402
from paxclip.configs._experiment import Experiment  # noqa: E402
from paxclip.configs._input import TextInput  # noqa: E402
from paxclip.configs._task import Task  # noqa: E402

__all__ = ["Experiment", "PaxclipMixin", "Task", "TextInput", "adopt"]
