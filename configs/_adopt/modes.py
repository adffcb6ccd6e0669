"""Putting a learner's config into one of the three modes."""

from collections.abc import Callable, Mapping

import fiddle as fdl
from paxml import sgf
from praxis import optimizers as praxis_optimizers
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._learner_configs import (
    auxiliary_optimizers,
    ignored_by_praxis,
    is_a,
    is_accumulator,
    is_stock_accumulator,
    mode_of,
    without_accumulator,
)
from paxclip.optimizers._base import checks
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator

Count = int | Mapping[int, int]
"""A number, or a ramp of numbers by optimizer step."""
_MODES = ("across_steps", "in_step", "whole_windows")


def enter(
    learner: pax_fiddle.Config,
    mode: str | None,
    length: Count | None,
    rows: Count | None,
    draws_windows: Callable[[], bool],
) -> list[str]:
    """Returns what changed. Without `mode`, or `length` and `rows`, the learner keeps its own."""
    old, optimizer = mode_of(learner), learner.optimizer
    if length is None and rows is None and old.draws_batches:
        length, rows = optimizer.num_sub_batches, optimizer.global_batch_size
    elif length is None:
        length = old.length if rows is None else 1
    is_fixed = rows is None and not isinstance(length, Mapping)
    if mode is None:
        is_new = old.is_paxs and not is_accumulator(optimizer) and length != 1
        if not is_fixed or (is_new and draws_windows()):
            mode = "whole_windows"
        else:
            mode = "across_steps" if old.is_paxs else old.name
    if mode not in _MODES:
        raise ValueError(f"mode={mode!r} is not valid: use one of {_MODES}.")
    notes, was_stock = _one_accumulator(learner), is_stock_accumulator(optimizer)
    if mode == "whole_windows":
        learner.optimizer = without_accumulator(optimizer) if was_stock else optimizer
        _wrap(learner).set(whole_windows=True, num_sub_batches=length, global_batch_size=rows)
        _unsplit(learner)
        taken = f"{length} of the input's batches" if rows is None else f"{rows} rows"
        return [*notes, f"Each of Pax's steps is now an optimizer step on {taken}."]
    if rows is not None or isinstance(length, Mapping):
        raise ValueError(
            f"mode={mode!r} cannot follow a ramp or a global_batch_size: use "
            "mode='whole_windows', or give one number as num_sub_batches."
        )
    checks.count("num_sub_batches", length)
    if mode == "in_step" or length == 1:
        learner.optimizer = without_accumulator(optimizer)
    else:
        _wrap(learner).num_sub_batches = int(length)
        if old.draws_batches:
            learner.optimizer.set(whole_windows=False, global_batch_size=None)
    if mode == "in_step":
        return notes + _split(learner, int(length))
    _unsplit(learner)
    if was_stock or mode_of(learner) != old:
        notes.append(f"An optimizer step now takes {length} of Pax's steps, of one batch each.")
    return notes


def _one_accumulator(learner: pax_fiddle.Config) -> list[str]:
    """Makes the auxiliary optimizers plain, because they will share the main one's window."""
    auxiliary, notes = auxiliary_optimizers(learner), []
    length = mode_of(learner).steps_per_window
    for optimizer in filter(is_accumulator, [learner.optimizer, *auxiliary]):
        cls = fdl.get_callable(optimizer)
        is_derived = cls is not praxis_optimizers.ShardedStaticAccumulator
        if is_derived and is_stock_accumulator(optimizer):
            raise ValueError(
                f"The accumulator is {cls.__module__}.{cls.__qualname__}, whose own behaviour "
                "would be lost: derive it from paxclip.optimizers.ShardedStaticAccumulator."
            )
        for field in ignored_by_praxis(optimizer):
            notes.append(f"optimizer_tpl.{field}, which Praxis ignored, now takes effect.")
    for optimizer in filter(is_accumulator, auxiliary):
        if optimizer.num_sub_batches != length:
            raise ValueError(
                f"An auxiliary optimizer has num_sub_batches={optimizer.num_sub_batches} and the "
                f"main one {length}, but all share one window: make them equal."
            )
    if auxiliary:
        learner.auxiliary_optimizers = list(map(without_accumulator, auxiliary))
        notes.append("The auxiliary optimizers share the main one's window.")
    return notes


def _wrap(learner: pax_fiddle.Config) -> pax_fiddle.Config:
    """Makes the learner's optimizer paxclip's accumulator, and returns it."""
    optimizer = learner.optimizer
    if not is_accumulator(optimizer):
        optimizer = pax_fiddle.Config(ShardedStaticAccumulator, optimizer_tpl=optimizer)
    elif not is_a(optimizer, ShardedStaticAccumulator):
        pax_fiddle.update_callable(optimizer, ShardedStaticAccumulator)
    if not optimizer.ema_decay:  # Pax looks for it on the outer config alone.
        optimizer.ema_decay = optimizer.optimizer_tpl.ema_decay
    learner.optimizer = optimizer
    return learner.optimizer


def _unsplit(learner: pax_fiddle.Config) -> None:
    if is_a(gradient := learner.stochastic_gradient, learners.SubBatchGradient):
        learner.stochastic_gradient = gradient.per_sub_batch
        if learner.replica_axis is None and gradient.replica_axis is not None:
            learner.replica_axis = gradient.replica_axis


def _split(learner: pax_fiddle.Config, length: int) -> list[str]:
    gradient = learner.stochastic_gradient
    if not is_a(gradient, learners.SubBatchGradient):
        is_standard = gradient is None or fdl.get_callable(gradient) is sgf.StandardGradient
        custom = None if is_standard else gradient
        gradient = pax_fiddle.Config(learners.SubBatchGradient, per_sub_batch=custom)
    elif gradient.num_sub_batches == length:
        return []
    learner.stochastic_gradient = gradient.set(num_sub_batches=length)
    notes = [f"Each batch is now split into {length} sub-batches, and makes one optimizer step."]
    if learner.on_anomaly == "replace":
        learner.on_anomaly = "drop"
        notes.append("on_anomaly is now 'drop', because one step has no spare sub-batch.")
    return notes
