"""The causes of a mismatch that a config and its shapes show, at any size of model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from paxml import sgf
from praxis import pax_fiddle

from paxclip._cli.check.probe import Reading
from paxclip.configs import _learner_configs
from paxclip.optimizers._pax.fields import CLIP_FIELDS

_CONVERT = "convert the experiment to paxclip"
_DECAY = (
    "decoupled_weight_decay",
    "l1_regularizer_weight",
    "l2_regularizer_weight",
    "ewc_regularizer_weight",
)


class Mismatch(NamedTuple):
    """A cause of a difference from the big batch, and what to do about it."""

    name: str
    why: str
    remedy: str = _CONVERT


UNEVEN_PADDING = Mismatch("uneven padding", "sub-batches with different token counts weigh equally")
UNEXPLAINED = Mismatch(
    "the learner",
    "the plan shows no cause, so the difference arises in the learner or in a row_wise function",
    "compare again without row_wise, and without a custom learner, stochastic_gradient or clipper",
)


def of_stock_optimizer(learner: pax_fiddle.Config) -> Iterator[Mismatch]:
    """What makes Praxis's accumulator differ from the big batch, now or later in the run."""
    optimizer, length = learner.optimizer, _learner_configs.mode_of(learner).steps_per_window
    for auxiliary in _learner_configs.auxiliary_optimizers(learner):
        its_length = auxiliary.num_sub_batches if _learner_configs.is_accumulator(auxiliary) else 1
        if its_length != length:
            why = f"an auxiliary optimizer's is {its_length}, the main one's {length}"
            yield Mismatch("unequal windows", why, f"make them equal, and {_CONVERT}")
    if length == 1:
        return
    if any(getattr(optimizer, field) for field in CLIP_FIELDS):
        yield Mismatch("sub-batch clipping", "each sub-batch is clipped, and their mean is not")
    if decays := [field for field in _DECAY if getattr(optimizer, field)]:
        yield Mismatch("repeated decay", f"{decays[0]} is applied on each of {length} sub-batches")
    if optimizer.ema_decay:
        yield Mismatch("repeated EMA", f"the average is updated {length} times a window")
    if ignored := _learner_configs.ignored_by_praxis(optimizer):
        why = f"Praxis does not read {', '.join(ignored)} on optimizer_tpl"
        yield Mismatch("ignored fields", why)


def of_loss(reading: Reading, *, is_stock: bool) -> Iterator[Mismatch]:
    """What the loss's plan shows."""
    if reading.refusal:
        yield Mismatch("refused", reading.refusal.rstrip("."), "take one of the ways that it names")
    if reading.flaw:
        remedy = _CONVERT if is_stock else "leave exact=False out"
        yield Mismatch("the loss", reading.flaw, f"{remedy}, with mode='whole_windows'")
    if is_stock and reading.has_count:
        yield UNEVEN_PADDING
    if is_stock and reading.clocks:
        why = f"the loss reads {reading.clocks[0]}, which counts sub-batches if it counts steps"
        yield Mismatch("step counters", why)


def of_privacy(gradient: sgf.BaseStochasticGradient, length: int) -> Iterator[Mismatch]:
    """What Praxis's accumulator does to DP-SGD. paxclip's Learner refuses the pair."""
    factor = f"{math.sqrt(length):.3g}"
    if isinstance(gradient, sgf.DpSgdStochasticGradient) and gradient.noise_multiplier:
        yield Mismatch(
            "DP-SGD",
            f"each of the {length} sub-batches gets noise of its own, so a step has {factor} times "
            "the big batch's noise, and privacy must be accounted for each sub-batch",
            "remove the accumulator, feed the whole batch, and set the gradient's inner_batch_size",
        )
    elif isinstance(gradient, sgf.PercoreClippedDpSgdGradient):
        noise = f", and a step has the big batch's noise divided by {factor}"
        yield Mismatch(
            "DP-SGD",
            "each core's part of each sub-batch is clipped by itself"
            + (noise if gradient.noise_multiplier else ""),
            "remove the accumulator, or use DpSgdStochasticGradient with its inner_batch_size",
        )
