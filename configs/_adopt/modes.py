"""Putting a learner's config into one of the three modes. Each function says what it changed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import fiddle as fdl
from paxml import sgf
from praxis import optimizers as praxis_optimizers
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._learner_configs import (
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


class Size(NamedTuple):
    """A window's `num_sub_batches` or its `global_batch_size`. Either may be a ramp."""

    length: Count | None
    rows: Count | None

    @property
    def is_fixed(self) -> bool:
        """Whether it is one number of sub-batches."""
        return self.rows is None and not isinstance(self.length, Mapping)

    def fixed(self, mode: str) -> int:
        """That number, for a mode that can follow nothing else."""
        if not self.is_fixed:
            raise ValueError(
                f"mode={mode!r} cannot follow a ramp or a global_batch_size: use "
                "mode='whole_windows', or give one number as num_sub_batches."
            )
        checks.count("num_sub_batches", self.length)
        return int(self.length)  # type: ignore[arg-type]


def enter(
    learner: pax_fiddle.Config, mode: str | None, size: Size, draws_windows: Callable[[], bool]
) -> list[str]:
    """Where `mode` or `size` is not given, the learner keeps its own."""
    old = mode_of(learner)
    if size == (None, None):
        size = Size(old.length, None)
        if old.DRAWS_BATCHES:
            size = Size(learner.optimizer.num_sub_batches, learner.optimizer.global_batch_size)
    if mode is None:
        is_new = old.IS_PAXS and not is_accumulator(learner.optimizer) and size.length != 1
        if not size.is_fixed or (is_new and draws_windows()):
            mode = "whole_windows"
        else:
            mode = "across_steps" if old.IS_PAXS else old.NAME
    if mode not in _MODES:
        raise ValueError(f"mode={mode!r} is not valid: use one of {tuple(_MODES)}.")
    return _one_accumulator(learner) + _MODES[mode](learner, size)


def _across_steps(learner: pax_fiddle.Config, size: Size) -> list[str]:
    length, old = size.fixed("across_steps"), mode_of(learner)
    if length == 1:
        return _unwrap(learner) + _unsplit(learner) + _takes(1, old.steps_per_window)
    notes = ["The auxiliary optimizers share the main one's window."] if _auxiliary(learner) else []
    if not (is_a(learner.optimizer, ShardedStaticAccumulator) and old.steps_per_window == length):
        if old.DRAWS_BATCHES:
            learner.optimizer.set(whole_windows=False, global_batch_size=None)
        _wrap(learner).num_sub_batches = length
        notes.append(f"paxclip's ShardedStaticAccumulator now sums {length} sub-batches.")
    return notes + _unsplit(learner) + _takes(length, old.steps_per_window)


def _in_step(learner: pax_fiddle.Config, size: Size) -> list[str]:
    length, before = size.fixed("in_step"), mode_of(learner).steps_per_window
    return _unwrap(learner) + _split(learner, length) + _takes(1, before)


def _whole_windows(learner: pax_fiddle.Config, size: Size) -> list[str]:
    if is_stock_accumulator(learner.optimizer):
        _unwrap(learner)
    length = 1 if size.length is None else size.length
    _wrap(learner).set(whole_windows=True, num_sub_batches=length, global_batch_size=size.rows)
    taken = f"{length} of the input's batches" if size.rows is None else f"{size.rows} rows"
    return [*_unsplit(learner), f"Each of Pax's steps is now an optimizer step on {taken}."]


_MODES = {"across_steps": _across_steps, "in_step": _in_step, "whole_windows": _whole_windows}


def _takes(batches: int, before: int) -> list[str]:
    note = f"An optimizer step now takes {batches} of the input's batches, not {before}."
    return [] if batches == before else [note]


def _auxiliary(learner: pax_fiddle.Config) -> list[pax_fiddle.Config]:
    return list(getattr(learner, "auxiliary_optimizers", ()))


def _one_accumulator(learner: pax_fiddle.Config) -> list[str]:
    """Makes the auxiliary optimizers plain, because they will share the main one's window."""
    auxiliary, length, notes = _auxiliary(learner), mode_of(learner).steps_per_window, []
    for optimizer in filter(is_accumulator, [learner.optimizer, *auxiliary]):
        cls = fdl.get_callable(optimizer)
        is_derived = cls is not praxis_optimizers.ShardedStaticAccumulator
        if is_derived and is_stock_accumulator(optimizer):
            raise ValueError(
                f"The accumulator is {cls.__module__}.{cls.__qualname__}, whose own behaviour "
                "would be lost: derive it from paxclip.optimizers.ShardedStaticAccumulator."
            )
        for field in ignored_by_praxis(optimizer):
            if field != "lr_schedule":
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
    return ["SubBatchGradient is removed."]


def _split(learner: pax_fiddle.Config, length: int) -> list[str]:
    gradient = learner.stochastic_gradient
    in_step = is_a(gradient, learners.SubBatchGradient)
    if in_step and gradient.num_sub_batches == length:
        return []
    if not in_step:
        standard = gradient is None or fdl.get_callable(gradient) is sgf.StandardGradient
        custom = None if standard else gradient
        gradient = pax_fiddle.Config(learners.SubBatchGradient, per_sub_batch=custom)
    learner.stochastic_gradient = gradient.set(num_sub_batches=length)
    notes = [f"Each batch is now split into {length} sub-batches within the step."]
    if learner.on_anomaly == "replace":
        learner.on_anomaly = "drop"
        notes.append("on_anomaly is now 'drop', because one step has no spare sub-batch.")
    return notes
