"""Writing the class that converts a class-based experiment, for the user to paste."""

from paxml.base_experiment import BaseExperiment

from paxclip import configs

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
    suggested = {} if accumulates else {"num_sub_batches": _SUGGESTED_LENGTH}
    options = getattr(cls, "adopted_with", suggested)
    attributes = {f"PAXCLIP_{name.upper()}": value for name, value in options.items()}
    lines = [
        f"    {name} = {value!r}"
        for name, value in attributes.items()
        if value != getattr(configs.PaxclipMixin, name)
    ]
    has_mixin = issubclass(cls, configs.PaxclipMixin)
    bases = cls.__name__ if has_mixin else f"configs.PaxclipMixin, {cls.__name__}"
    body = "\n".join(lines) or "    pass"
    return _TEMPLATE.format(module=cls.__module__, name=cls.__name__, bases=bases, body=body)
