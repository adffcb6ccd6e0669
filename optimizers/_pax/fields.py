"""Reading the fields of Praxis's optimizers."""

import dataclasses
import warnings

from praxis import optimizers

from paxclip.optimizers._base import checks
from paxclip.optimizers._clip.clipper import Limit

CLIP_FIELDS = ("clip_gradient_norm_to_value", "clip_gradient_single_norm_to_value")
SHARED_FIELDS = {
    field.name: field.default
    for field in dataclasses.fields(optimizers.BaseOptimizer)
    if field.init and field.name != "name"
}
"""The fields, with their defaults, that an accumulator and its wrapped optimizer both have."""


def warn(message: str) -> None:
    """Warns about a config. The prefix makes these easy to find in Pax's log."""
    warnings.warn(f"paxclip: {message}", stacklevel=2)


def limit_of(
    optimizer: optimizers.BaseOptimizer, where: str = "optimizer", **given: float | None
) -> Limit:
    """Translates an optimizer's two thresholds, or those `given` in their place.

    Pax writes 0.0 for off, where the core writes `None`.
    """
    global_norm, single_norm = (
        getattr(optimizer, field) if given.get(field) is None else given[field]
        for field in CLIP_FIELDS
    )
    for field, value in zip(CLIP_FIELDS, (global_norm, single_norm), strict=True):
        checks.threshold(f"{where}.{field}", value, off="0.0")
    if global_norm and single_norm:
        raise ValueError(
            f"{where} has both {CLIP_FIELDS[0]}={global_norm} and {CLIP_FIELDS[1]}={single_norm}: "
            "set one of them to 0.0."
        )
    return Limit(max_norm=global_norm or single_norm or None, per_tensor=bool(single_norm))
