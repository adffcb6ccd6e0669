"""Adding guards to a learner's config."""

from typing import Any

import fiddle as fdl
from praxis import pax_fiddle

from paxclip import optimizers
from paxclip.optimizers._guards.stop import Stop


def add_stop(learner: pax_fiddle.Config, limit: int) -> list[str]:
    """Adds `stop_after` and `name_culprit`, and returns what changed."""
    if not _skips(learner):
        return ["The run is not stopped on anomalies, because the learner does not skip them."]
    stop = pax_fiddle.Config(optimizers.stop_after, limit=limit)
    return _add(learner, stop) + _add(learner, pax_fiddle.Config(optimizers.name_culprit))


def add_spikes(learner: pax_fiddle.Config) -> list[str]:
    """Adds `skip_spikes`, and returns what changed."""
    if not _skips(learner):
        raise ValueError(
            "skip_spikes=True would have no effect, because the learner does not skip anomalies: "
            "set its check_valid_step and enable_skip_step_on_gradient_anomalies."
        )
    # A lasting change must be accepted well before it stops the run.
    limits = [guard.limit for guard in _built(learner) if isinstance(guard, Stop)]
    default: Any = optimizers.skip_spikes()
    accept_after = max(min([default.accept_after, *(limit // 2 for limit in limits)]), 1)
    return _add(learner, pax_fiddle.Config(optimizers.skip_spikes, accept_after=accept_after))


def _skips(learner: pax_fiddle.Config) -> bool:
    return bool(learner.check_valid_step and learner.enable_skip_step_on_gradient_anomalies)


def _listed(learner: pax_fiddle.Config) -> list[pax_fiddle.Config | optimizers.Guard]:
    guard = learner.guard
    return [g for g in (guard if isinstance(guard, list | tuple) else [guard]) if g is not None]


def _built(learner: pax_fiddle.Config) -> list[optimizers.Guard]:
    return list(pax_fiddle.build(_listed(learner)))


def _add(learner: pax_fiddle.Config, guard: pax_fiddle.Config) -> list[str]:
    if type(fdl.build(guard)) in map(type, _built(learner)):
        return []
    learner.guard = [*_listed(learner), guard]
    return [f"The guard {fdl.get_callable(guard).__name__} is added."]
