"""A Learner's fields, read and checked once when it is built."""

import dataclasses
import enum
from typing import Any

import optax
from praxis import optimizers as praxis_optimizers

from paxclip.learners._sub_batch_gradient import SubBatchGradient
from paxclip.learners._weighing import Weighing
from paxclip.optimizers._pax import (
    CLIP_FIELDS,
    Accumulator,
    Clipper,
    Loop,
    Rules,
    ShardedStaticAccumulator,
    as_guards,
    checks,
    layout,
    warn,
)


class Mode(enum.Enum):
    """Where a learner accumulates."""

    NONE = enum.auto()
    ACROSS_STEPS = enum.auto()
    IN_STEP = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What a Learner's fields ask for."""

    mode: Mode
    rules: Rules
    clipper: Any
    """The `clipper` field as one transformation, or `None` for the optimizers' thresholds."""
    weighing: Weighing
    steps_per_window: int
    """How many of Pax's steps make one optimizer step."""

    @classmethod
    def read(cls, learner: Any) -> "Plan":
        """Reads the fields, and refuses those that cannot work."""
        steps, gradient = window_length(learner.optimizer), learner.stochastic_gradient
        in_step = isinstance(gradient, SubBatchGradient)
        if in_step and steps > 1:
            raise ValueError(
                f"SubBatchGradient is paired with an accumulator of num_sub_batches={steps}, and a "
                "window cannot hold windows: keep one of the two, and multiply the lengths."
            )
        threshold = learner.skip_step_gradient_norm_value
        checks.threshold("skip_step_gradient_norm_value", threshold, off="0.0")
        rules = Rules(
            length=gradient.num_sub_batches if in_step else steps,
            on_anomaly=learner.on_anomaly or ("replace" if steps > 1 else "drop"),
            max_norm=threshold or None,
            guards=as_guards(learner.guard),
            name=layout.ACCUMULATOR,
            judge=learner.check_valid_step,
            skip=learner.enable_skip_step_on_gradient_anomalies,
        )
        if in_step:  # This refuses the rules that one step cannot keep.
            Loop(accumulator=Accumulator(rules=rules), sum_locally=gradient.sum_locally)
        _warn_of_idle_fields(learner, rules)
        return cls(
            mode=Mode.IN_STEP if in_step else Mode.ACROSS_STEPS if steps > 1 else Mode.NONE,
            rules=rules,
            clipper=_read_clipper(learner.clipper),
            weighing=Weighing(learner.loss_name, learner.weigh_by),
            steps_per_window=steps,
        )

    @property
    def keeps_state(self) -> bool:
        """Whether the optimizer's state has paxclip's entry. Otherwise it is Pax's own tree."""
        return self.mode is Mode.ACROSS_STEPS or bool(self.rules.guards) or self.clipper is not None

    @property
    def is_plain(self) -> bool:
        """Whether it uses none of paxclip's options, and so must behave as Pax's Learner does."""
        return self.mode is Mode.NONE and not self.keeps_state


def window_length(optimizer: Any, where: str = "optimizer") -> int:
    """How many Pax steps make one of this optimizer's."""
    if not isinstance(optimizer, praxis_optimizers.ShardedStaticAccumulator):
        return 1
    if optimizer.num_sub_batches > 1 and not isinstance(optimizer, ShardedStaticAccumulator):
        raise ValueError(
            f"{where} is Praxis's ShardedStaticAccumulator, which repeats decay and EMA and "
            "cannot clip the whole batch: use paxclip.optimizers.ShardedStaticAccumulator, "
            "which has the same fields."
        )
    return int(optimizer.num_sub_batches)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer that runs once a window."""
    is_accumulator = isinstance(optimizer, ShardedStaticAccumulator)
    return optimizer.base_optimizer if is_accumulator else optimizer


def _warn_of_idle_fields(learner: Any, rules: Rules) -> None:
    judging = {"skip_step_gradient_norm_value": rules.max_norm, "guard": rules.guards}
    for field, value in (judging | {"on_anomaly": learner.on_anomaly}).items():
        if value and not rules.judge:
            warn(f"{field} has no effect, because check_valid_step is False.")
    if rules.judge and not rules.skip and (learner.on_anomaly or rules.guards):
        warn(
            "enable_skip_step_on_gradient_anomalies is False, so anomalies are reported and "
            "still applied, whatever on_anomaly and guard say."
        )
    elif rules.judge and learner.on_anomaly and rules.length == 1:
        warn("on_anomaly has no effect without accumulation: an anomaly skips its step.")


def _read_clipper(clipper: Any) -> Any:
    stages = [] if clipper is None else clipper if type(clipper) in (list, tuple) else [clipper]
    for stage in stages:
        if not (hasattr(stage, "init") and hasattr(stage, "update")):
            raise TypeError(
                f"clipper={clipper!r} is not valid: give a transformation's config, such as "
                "pax_fiddle.Config(paxclip.optimizers.zclip), or a list of them."
            )
        known = Clipper.behind(stage)
        for name, limit in known.limits().items() if known else ():
            if limit.max_norm == 0:
                raise ValueError(
                    f"clipper: max_norm=0 on {name!r} would zero its gradient, where Pax reads 0 "
                    "as off: use max_norm=None to only measure."
                )
    return optax.chain(*stages) if len(stages) > 1 else next(iter(stages), None)


def warn_of_thresholds(optimizers: dict[str, Any], reason: str) -> None:
    """Warns that these optimizers' clipping thresholds are not used."""
    for where, optimizer in optimizers.items():
        for field in CLIP_FIELDS:
            if value := getattr(optimizer, field):
                warn(f"{where}.{field}={value} has no effect, because {reason}.")


def check_overrides(cls: type, plan: Plan) -> bool:
    """Refuses a subclass whose methods would be bypassed. Returns whether it clips by itself."""

    def overrides(method: str) -> bool:
        owner = next((each for each in cls.__mro__ if method in vars(each)), None)
        return owner is not None and not owner.__module__.startswith(("paxclip.", "paxml.learners"))

    scaling = list(filter(overrides, ("scale_gradients", "scale_gradients_by_optimizer")))
    if scaling and not plan.is_plain:
        raise ValueError(
            f"{cls.__name__} overrides {scaling[0]}, which would see sub-batches or be bypassed: "
            "write that logic as an optax transformation, and set it as clipper."
        )
    if overrides("get_grad_tx") and plan.keeps_state:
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
