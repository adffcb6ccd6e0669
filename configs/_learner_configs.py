"""Reading a learner's config, whether it is stock Pax's or paxclip's."""

from typing import Any

import fiddle as fdl
from praxis import optimizers as praxis_optimizers

from paxclip import learners
from paxclip.optimizers._pax.fields import SHARED_FIELDS
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator


def is_a(config: Any, cls: Any) -> bool:
    """Whether `config` builds an instance of `cls`."""
    target = fdl.get_callable(config) if isinstance(config, fdl.Buildable) else None
    return isinstance(target, type) and issubclass(target, cls)


def is_accumulator(optimizer: Any) -> bool:
    """Whether this config builds Praxis's accumulator or paxclip's."""
    return is_a(optimizer, praxis_optimizers.ShardedStaticAccumulator)


def is_stock_accumulator(optimizer: Any) -> bool:
    """Whether this config builds an accumulator that is not paxclip's."""
    return is_accumulator(optimizer) and not is_a(optimizer, ShardedStaticAccumulator)


def steps_per_window(learner: Any) -> int:
    """How many of Pax's steps make one of the optimizer's."""
    is_across = is_accumulator(learner.optimizer) and not has_whole_windows(learner)
    return int(learner.optimizer.num_sub_batches) if is_across else 1


def has_whole_windows(learner: Any) -> bool:
    """Whether each of Pax's steps takes a whole window of batches."""
    return is_a(learner.optimizer, ShardedStaticAccumulator) and learner.optimizer.whole_windows


def has_buffer(learner: Any) -> bool:
    """Whether a window spans several of Pax's steps, so that its sum is stored."""
    return steps_per_window(learner) > 1


def sub_batches_per_step(learner: Any) -> int:
    """How many sub-batches one of Pax's steps takes."""
    gradient = learner.stochastic_gradient
    return int(gradient.num_sub_batches) if is_a(gradient, learners.SubBatchGradient) else 1


def without_accumulator(optimizer: Any) -> Any:
    """The wrapped optimizer's config, with the fields that were set on the accumulator."""
    if not is_accumulator(optimizer):
        return optimizer
    plain = optimizer.optimizer_tpl.clone()
    for field, default in SHARED_FIELDS.items():
        if (value := getattr(optimizer, field)) != default:
            setattr(plain, field, value)
    return plain


def ignored_by_praxis(optimizer: Any) -> list[str]:
    """Fields on the wrapped optimizer that Praxis's own accumulator leaves without effect."""
    if not is_stock_accumulator(optimizer):
        return []
    return [
        field
        for field, default in SHARED_FIELDS.items()
        if getattr(optimizer, field) == default != getattr(optimizer.optimizer_tpl, field)
    ]


def keeps_state(learner: Any) -> bool:
    """Whether the learner stores paxclip's entry in the optimizer's state."""
    return is_a(learner, learners.Learner) and bool(
        has_buffer(learner) or has_whole_windows(learner) or learner.guard or learner.clipper
    )
