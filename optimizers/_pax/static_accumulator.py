"""`ShardedStaticAccumulator`, which accumulates across Pax's steps."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import optax
from praxis import optimizers, pax_fiddle

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import of_whole
from paxclip.optimizers._pax import call_stack, layout, roles
from paxclip.optimizers._pax.base_optimizer import BaseOptimizer
from paxclip.optimizers._pax.fields import SHARED_FIELDS, limit_of, warn
from paxclip.optimizers._pax.optimizer_step import OptimizerStep
from paxclip.optimizers._pax.ramp import Ramp
from paxclip.optimizers._pax.transformation import transformation
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.verdicts import Rules


class ShardedStaticAccumulator(optimizers.ShardedStaticAccumulator):
    """Sums sub-batches, clips their mean once, and runs the wrapped optimizer once a window.

    The learning rate, schedule, clipping, decay and EMA fields may stand here or on
    `optimizer_tpl`. Use it with `paxclip.learners.Learner`, which also weighs the sub-batches.

    Attributes:
        optimizer_tpl: The config of any Praxis optimizer, or of an `OptaxOptimizer`.
        num_sub_batches: The window's length. With `whole_windows` it may be a ramp, which is a
            dictionary from optimizer steps to the length from there on, as `{0: 2, 1000: 8}`.
        accumulation_use_cond_op: Accepted for Pax's sake. It changes nothing.
        whole_windows: Makes each of Pax's steps one optimizer step, which takes as many of the
            input's batches as it needs. This needs `paxclip.learners.TrainProgram`.
        global_batch_size: With `whole_windows`, the rows of a window over all hosts, or a ramp of
            them. It takes the place of `num_sub_batches`.

    Raises:
        ValueError: `optimizer_tpl` is missing or is an accumulator, there is no `lr_schedule`, or
            both kinds of clipping are set. Using it with Pax's own Learner raises it too.
    """

    whole_windows: bool = False
    global_batch_size: Any = None

    def __post_init__(self) -> None:
        self._check_length()
        if not isinstance(self.optimizer_tpl, pax_fiddle.Config):
            raise ValueError(
                f"optimizer_tpl={self.optimizer_tpl!r} is not valid: give an optimizer's config, "
                "such as pax_fiddle.Config(praxis.optimizers.Adam)."
            )
        wrapped = self.optimizer_tpl.clone()
        if issubclass(wrapped.cls, optimizers.ShardedStaticAccumulator):
            raise ValueError(
                "optimizer_tpl is an accumulator too: use one, and multiply the num_sub_batches."
            )
        self._warn_of_misplaced_fields(wrapped)
        for field, default in SHARED_FIELDS.items():
            outer, inner = getattr(self, field), getattr(wrapped, field)
            if outer != default and inner not in (default, outer):
                warn(
                    f"{field} is {outer!r} on the accumulator and {inner!r} on optimizer_tpl. The "
                    "accumulator's is used: set only one."
                )
            value = inner if outer == default else outer
            setattr(self, field, value)
            setattr(wrapped, field, value)
        if wrapped.lr_schedule is None:
            raise ValueError(
                "lr_schedule is set neither on the accumulator nor on optimizer_tpl: set it, for "
                "one to pax_fiddle.Config(praxis.schedules.Constant)."
            )
        limit_of(self)
        optimizers.BaseOptimizer.__post_init__(self)
        self.base_optimizer = pax_fiddle.build(wrapped)

    def _check_length(self) -> None:
        has_target = self.global_batch_size is not None
        if not self.whole_windows and (has_target or isinstance(self.num_sub_batches, Mapping)):
            raise ValueError(
                "A ramp or a global_batch_size needs Pax's steps to be optimizer steps: use "
                "mode='whole_windows', or set whole_windows=True on the accumulator."
            )
        self._lengths(rows=1)
        if has_target and self.num_sub_batches != 1:
            raise ValueError(
                f"num_sub_batches={self.num_sub_batches} and global_batch_size="
                f"{self.global_batch_size} both set the window's length: give one of them."
            )

    def _warn_of_misplaced_fields(self, wrapped: pax_fiddle.Config) -> None:
        if wrapped.ema_decay and not self.ema_decay:
            warn(
                "ema_decay is set on optimizer_tpl only. The average is kept, but Pax evaluates "
                "and warm-starts from it only if ema_decay is set on the accumulator."
            )
        if issubclass(wrapped.cls, optimizers.OptaxOptimizer) and self.learning_rate:
            warn(
                "learning_rate on the accumulator sets the decay's rate and the logged one, but "
                "an OptaxOptimizer steps at the rate inside its grad_tx."
            )

    def _lengths(self, rows: int) -> Ramp:
        """Returns the window's length at each optimizer step, for batches of this many rows."""
        if self.global_batch_size is None:
            return Ramp("num_sub_batches", self.num_sub_batches)
        return Ramp("global_batch_size", self.global_batch_size, rows)

    def get_learning_rate(self, step_count: jax.Array) -> Any:
        """Returns the rate after `step_count` optimizer steps."""
        return self.base_optimizer.get_learning_rate(step_count)

    def get_grad_transformation(
        self, var_weight_hparams: Tree = None, include_ema: bool = True
    ) -> optimizers.GeneralGradientTransformation:
        """Returns a transformation that judges, sums, clips and steps, with equal weights."""
        stock = sys.modules.get("paxml.learners")
        if stock and call_stack.caller(stock.Learner) is not None:
            raise ValueError(
                "paxclip's ShardedStaticAccumulator is used by Pax's own Learner, which clips each "
                "sub-batch: use paxclip.learners.Learner or MultiOptimizerLearner, or derive your "
                "Learner from one of them."
            )
        if self.whole_windows:
            raise ValueError("whole_windows=True needs paxclip.learners.Learner: use that.")
        hparams = roles.without_fp8(var_weight_hparams, var_weight_hparams)
        step = OptimizerStep(
            accumulator=Accumulator(rules=Rules(length=self.num_sub_batches, on_anomaly="replace")),
            clipper=of_whole(limit_of(self), "clip"),
            base=BaseOptimizer(self.base_optimizer.get_grad_transformation(hparams, include_ema)),
            trained=roles.Trained.of(hparams),
            common_dtype=bool(self.clip_gradient_norm_to_value),
            stores=layout.BUFFER_KEY if self.num_sub_batches > 1 else None,
        )
        return transformation(step, var_weight_hparams)

    def _get_raw_grad_transformation(
        self, lr: optax.Schedule
    ) -> optimizers.GeneralGradientTransformation:
        raise ValueError(
            "paxclip's ShardedStaticAccumulator is wrapped in another optimizer, which would "
            "repeat decay and EMA on each sub-batch: make it the outermost one."
        )
