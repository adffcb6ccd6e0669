"""Reading a learner's config, whether it is stock Pax's or paxclip's."""

import fiddle as fdl
from praxis import optimizers as praxis_optimizers
from praxis import pax_fiddle

from paxclip import learners
from paxclip.learners._modes.mode import Mode
from paxclip.optimizers._pax.fields import SHARED_FIELDS
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator


def is_a(config: object, *classes: type) -> bool:
    """Whether `config` builds an instance of one of these."""
    target = fdl.get_callable(config) if isinstance(config, fdl.Buildable) else None
    return isinstance(target, type) and issubclass(target, classes)


def is_accumulator(optimizer: pax_fiddle.Config) -> bool:
    """Whether this config builds Praxis's accumulator or paxclip's."""
    return is_a(optimizer, praxis_optimizers.ShardedStaticAccumulator)


def is_stock_accumulator(optimizer: pax_fiddle.Config) -> bool:
    """Whether this config builds an accumulator that is not paxclip's."""
    return is_accumulator(optimizer) and not is_a(optimizer, ShardedStaticAccumulator)


def mode_of(learner: pax_fiddle.Config) -> Mode:
    """Where the learner accumulates. Praxis's accumulator does so across steps."""
    optimizer, gradient = learner.optimizer, learner.stochastic_gradient
    return Mode.of(
        optimizer if is_accumulator(optimizer) else None,
        gradient if is_a(gradient, learners.SubBatchGradient) else None,
    )


def auxiliary_optimizers(learner: pax_fiddle.Config) -> list[pax_fiddle.Config]:
    """A learner with one optimizer lacks this field."""
    return list(getattr(learner, "auxiliary_optimizers", ()))


def without_accumulator(optimizer: pax_fiddle.Config) -> pax_fiddle.Config:
    """The wrapped optimizer's config, with the fields that were set on the accumulator."""
    if not is_accumulator(optimizer):
        return optimizer
    plain = optimizer.optimizer_tpl.clone()
    for field, default in SHARED_FIELDS.items():
        if (value := getattr(optimizer, field)) != default:
            setattr(plain, field, value)
    return plain


def ignored_by_praxis(optimizer: pax_fiddle.Config) -> list[str]:
    """Fields on the wrapped optimizer that Praxis's own accumulator leaves without effect."""
    fields = SHARED_FIELDS if is_stock_accumulator(optimizer) else {}
    return [
        field
        for field, default in fields.items()
        if field != "lr_schedule"
        and getattr(optimizer, field) == default != getattr(optimizer.optimizer_tpl, field)
    ]
