"""Writing the class that converts a class-based experiment, for the user to paste."""

from paxml.base_experiment import BaseExperiment

from paxclip import configs
from paxclip.configs._adopt.convert import Options

_TEMPLATE = """\
from paxml import experiment_registry
from {module} import {name}

from paxclip import configs


@experiment_registry.register
class Accumulated{name}({bases}):
{body}
"""
_SUGGESTED_LENGTH = 8


def source(experiment: BaseExperiment, *, accumulates: bool) -> str:
    """The mixin that does what `adopt` did to the experiment, or else one that converts it."""
    cls = type(experiment)
    suggested = Options(num_sub_batches=None if accumulates else _SUGGESTED_LENGTH)
    lines = [
        f"    PAXCLIP_{name.upper()} = {value!r}"
        for name, value in getattr(cls, "adopted_with", suggested)._asdict().items()
        if value != Options._field_defaults[name]
    ]
    has_mixin = issubclass(cls, configs.PaxclipMixin)
    bases = cls.__name__ if has_mixin else f"configs.PaxclipMixin, {cls.__name__}"
    body = "\n".join(lines) or "    pass"
    return _TEMPLATE.format(module=cls.__module__, name=cls.__name__, bases=bases, body=body)
