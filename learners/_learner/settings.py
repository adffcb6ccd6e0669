"""A Learner's fields, read and checked once when it is built."""

from typing import Any

import optax
from paxml import learners, sgf
from praxis import optimizers as praxis_optimizers

from paxclip.learners._learner.sub_batch_gradient import SubBatchGradient
from paxclip.learners._modes.mode import Mode
from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock.sharding import read_axes
from paxclip.learners._stock.train_step import is_standard, refuse_private
from paxclip.optimizers._base import checks
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._pax import layout
from paxclip.optimizers._pax.fields import CLIP_FIELDS, warn
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator
from paxclip.optimizers._split.tiles.tiling import Tiling
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.verdicts import Rules


class Settings:
    """What a Learner's fields ask for. It refuses those that cannot work."""

    def __init__(self, learner: learners.Learner) -> None:
        self.mode = mode = _mode(learner)
        checks.count("save_bad_batches", learner.save_bad_batches, least=0)
        threshold = learner.skip_step_gradient_norm_value
        checks.threshold("skip_step_gradient_norm_value", threshold, off="0.0")
        has_spares = mode.spans_steps or mode.draws_batches
        self.rules = Rules(
            length=mode.length,  # With whole windows it is 1, because each step brings its own.
            on_anomaly=learner.on_anomaly or ("replace" if has_spares else "drop"),
            max_norm=threshold or None,
            guards=learner.guard,
            name=layout.ACCUMULATOR,
            judge=learner.check_valid_step,
            skip=learner.enable_skip_step_on_gradient_anomalies,
            judges_loss=not mode.is_paxs,
        )
        if mode.name == "in_step":  # This refuses the rules that one step cannot keep.
            Loop(accumulator=Accumulator(rules=self.rules))
        self.weighing = Weighing(
            loss_name=learner.loss_name,
            weigh_by=learner.weigh_by,
            exact=learner.exact,
            max_passes=learner.max_passes,
            tiling=Tiling(learner.num_tiles),
        )
        if learner.exact and not mode.is_paxs:
            _require_standard(learner.stochastic_gradient)
        _warn_of_idle_fields(learner, self.rules, mode)
        self.replica_axis = _replica_axis(learner)
        self.keeps_state = bool(mode.stores or self.rules.guards) or learner.clipper is not None
        """Whether the optimizer's state has paxclip's entry. Otherwise it is Pax's own tree."""
        self.is_plain = mode.is_paxs and not self.keeps_state
        """Whether it uses none of paxclip's options, and so must behave as Pax's Learner does."""


def _mode(learner: learners.Learner) -> Mode:
    """Reads the mode from the optimizer and the stochastic gradient, which must not both ask."""
    mode, gradient = mode_of(learner.optimizer), learner.stochastic_gradient
    is_split = isinstance(gradient, SubBatchGradient)
    if mode.is_paxs:
        return Mode.of(None, gradient if is_split else None)
    if is_split:
        raise ValueError(
            "SubBatchGradient is paired with an accumulator of num_sub_batches="
            f"{learner.optimizer.num_sub_batches}, and a window cannot hold windows: keep one of "
            "the two, and multiply the lengths."
        )
    refuse_private(gradient, "An accumulator", "remove the accumulator")
    return mode


def _replica_axis(learner: learners.Learner) -> Axes | None:
    """The axes that the Learner or its `SubBatchGradient` names."""
    axes, gradient = read_axes(learner.replica_axis), learner.stochastic_gradient
    others = gradient.replica_axis if isinstance(gradient, SubBatchGradient) else None
    if None not in (axes, others) and axes != others:
        raise ValueError(
            f"replica_axis is {axes} on the Learner and {others} on its SubBatchGradient: set "
            "only one of them."
        )
    return axes if others is None else tuple(others)


def _require_standard(gradient: sgf.BaseStochasticGradient | None) -> None:
    field = "stochastic_gradient"
    if isinstance(gradient, SubBatchGradient):
        field, gradient = "per_sub_batch", gradient.per_sub_batch
    if gradient is not None and not is_standard(gradient):
        raise ValueError(
            f"{field} is {type(gradient).__name__}, whose grad_fn would see one sub-batch at a "
            "time, and paxclip cannot tell what it does to the whole batch: leave it out, or give "
            "exact=False to average its results."
        )


def mode_of(optimizer: praxis_optimizers.BaseOptimizer, where: str = "optimizer") -> Mode:
    """The mode that an optimizer asks for."""
    is_accumulator = isinstance(optimizer, praxis_optimizers.ShardedStaticAccumulator)
    mode = Mode.of(optimizer if is_accumulator else None)
    if mode.accumulates and not isinstance(optimizer, ShardedStaticAccumulator):
        raise ValueError(
            f"{where} is Praxis's ShardedStaticAccumulator, which repeats decay and EMA and "
            "cannot clip the whole batch: use paxclip.optimizers.ShardedStaticAccumulator, "
            "which has the same fields."
        )
    return mode


def unwrapped(optimizer: praxis_optimizers.BaseOptimizer) -> praxis_optimizers.BaseOptimizer:
    """The optimizer that runs once a window."""
    is_accumulator = isinstance(optimizer, ShardedStaticAccumulator)
    return optimizer.base_optimizer if is_accumulator else optimizer


def _warn_of_idle_fields(learner: learners.Learner, rules: Rules, mode: Mode) -> None:
    if mode.spans_steps and learner.replica_axis:
        warn(
            "replica_axis has no effect across steps, where each batch's gradient is exchanged: "
            "use mode='whole_windows'."
        )
    if mode.accumulates and learner.weigh_by and learner.exact:
        warn("weigh_by has no effect, because the loss gives the weights unless exact=False.")
    judging = {"skip_step_gradient_norm_value": rules.max_norm, "guard": rules.guards}
    for field, value in (judging | {"on_anomaly": learner.on_anomaly}).items():
        if value and not rules.judge:
            warn(f"{field} has no effect, because check_valid_step is False.")
    if rules.judge and not rules.skip and (learner.on_anomaly or rules.guards):
        warn(
            "enable_skip_step_on_gradient_anomalies is False, so anomalies are reported and "
            "still applied, whatever on_anomaly and guard say."
        )
    elif rules.judge and learner.on_anomaly and not mode.accumulates:
        warn("on_anomaly has no effect without accumulation: an anomaly skips its step.")


def read_clipper(clipper: Any) -> optax.GradientTransformation | None:
    """The field `clipper` as one transformation, or `None` for the optimizers' thresholds."""
    stages = [] if clipper is None else clipper if type(clipper) in (list, tuple) else [clipper]
    for stage in stages:
        if not (hasattr(stage, "init") and hasattr(stage, "update")):
            raise TypeError(
                f"clipper={clipper!r} is not valid: give a transformation's config, such as "
                "pax_fiddle.Config(paxclip.optimizers.zclip), or a list of them."
            )
    return optax.chain(*stages) if len(stages) > 1 else next(iter(stages), None)


def warn_of_thresholds(optimizers: dict[str, praxis_optimizers.BaseOptimizer], reason: str) -> None:
    """Warns that these optimizers' clipping thresholds are not used."""
    for where, optimizer in optimizers.items():
        for field in CLIP_FIELDS:
            if value := getattr(optimizer, field):
                warn(f"{where}.{field}={value} has no effect, because {reason}.")


def check_overrides(cls: type, settings: Settings) -> bool:
    """Refuses a subclass whose methods would be bypassed. Returns whether it clips by itself."""

    def overrides(method: str) -> bool:
        owner = next((base for base in cls.__mro__ if method in vars(base)), learners.Learner)
        return not f"{owner.__module__}.".startswith((f"{learners.__name__}.", "paxclip.learners."))

    scaling = list(filter(overrides, ("scale_gradients", "scale_gradients_by_optimizer")))
    if scaling and not settings.is_plain:
        raise ValueError(
            f"{cls.__name__} overrides {scaling[0]}, which would see sub-batches or be bypassed: "
            "write that logic as an optax transformation, and set it as clipper."
        )
    if overrides("get_grad_tx") and settings.keeps_state:
        raise ValueError(
            f"{cls.__name__} overrides get_grad_tx, which would see sub-batches: move that logic "
            "into the optimizer's get_grad_transformation, or into clipper."
        )
    if overrides("get_grad_norm_valid_step") and not scaling:
        raise ValueError(
            f"{cls.__name__} overrides get_grad_norm_valid_step, which update_states does not "
            "call: write that logic as a paxclip.optimizers.Guard, and set it as guard."
        )
    return bool(scaling)
