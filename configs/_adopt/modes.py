"""Putting a learner's config into one of the three modes. Each function says what it changed."""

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
    """Without `mode`, or without a window's `length` and `rows`, the learner keeps its own."""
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
    notes = _one_accumulator(learner)
    if mode == "whole_windows":
        return notes + _whole_windows(learner, length, rows)
    if rows is not None or isinstance(length, Mapping):
        raise ValueError(
            f"mode={mode!r} cannot follow a ramp or a global_batch_size: use "
            "mode='whole_windows', or give one number as num_sub_batches."
        )
    checks.count("num_sub_batches", length)
    notes += (_in_step if mode == "in_step" else _across_steps)(learner, int(length))
    before, after = old.steps_per_window, mode_of(learner).steps_per_window
    if after != before:
        notes.append(f"An optimizer step now takes {after} of the input's batches, not {before}.")
    return notes


def _across_steps(learner: pax_fiddle.Config, length: int) -> list[str]:
    if length == 1:
        return _unwrap(learner) + _unsplit(learner)
    old, notes = mode_of(learner), []
    if auxiliary_optimizers(learner):
        notes.append("The auxiliary optimizers share the main one's window.")
    if not (is_a(learner.optimizer, ShardedStaticAccumulator) and old.steps_per_window == length):
        if old.draws_batches:
            learner.optimizer.set(whole_windows=False, global_batch_size=None)
        _wrap(learner).num_sub_batches = length
        notes.append(f"paxclip's ShardedStaticAccumulator now sums {length} sub-batches.")
    return notes + _unsplit(learner)


def _whole_windows(learner: pax_fiddle.Config, length: Count, rows: Count | None) -> list[str]:
    if is_stock_accumulator(learner.optimizer):
        _unwrap(learner)
    _wrap(learner).set(whole_windows=True, num_sub_batches=length, global_batch_size=rows)
    taken = f"{length} of the input's batches" if rows is None else f"{rows} rows"
    return [*_unsplit(learner), f"Each of Pax's steps is now an optimizer step on {taken}."]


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


def _unwrap(learner: pax_fiddle.Config) -> list[str]:
    if not is_accumulator(learner.optimizer):
        return []
    learner.optimizer = without_accumulator(learner.optimizer)
    return ["The accumulator is removed."]


def _unsplit(learner: pax_fiddle.Config) -> list[str]:
    gradient = learner.stochastic_gradient
    if not is_a(gradient, learners.SubBatchGradient):
        return []
    learner.stochastic_gradient = gradient.per_sub_batch
    if learner.replica_axis is None and gradient.replica_axis is not None:
        learner.replica_axis = gradient.replica_axis
    return ["SubBatchGradient is removed."]


def _in_step(learner: pax_fiddle.Config, length: int) -> list[str]:
    notes, gradient = _unwrap(learner), learner.stochastic_gradient
    if not is_a(gradient, learners.SubBatchGradient):
        is_standard = gradient is None or fdl.get_callable(gradient) is sgf.StandardGradient
        custom = None if is_standard else gradient
        gradient = pax_fiddle.Config(learners.SubBatchGradient, per_sub_batch=custom)
    elif gradient.num_sub_batches == length:
        return notes
    learner.stochastic_gradient = gradient.set(num_sub_batches=length)
    notes.append(f"Each batch is now split into {length} sub-batches within the step.")
    if learner.on_anomaly == "replace":
        learner.on_anomaly = "drop"
        notes.append("on_anomaly is now 'drop', because one step has no spare sub-batch.")
    return notes
