"""Finding a sub-batch's weight, which is the number that its loss was divided by."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from paxml import base_metrics
from praxis import base_layer, layers

from paxclip.learners._survey import Survey
from paxclip.learners._train_step import Outputs, num_replicas
from paxclip.optimizers._pax import trees

EQUAL = "equal"
CROSS_ENTROPY = ("avg_xent", "log_pplx")
# Praxis's models divide all of these by one number, but for a mixture of experts' balance loss.
_PRAXIS_LOSSES = {*CROSS_ENTROPY, "total_loss", "aux_loss"}
_COUNTS = ("num_predictions", "num_tokens")
# A bfloat16 count is off by 0.4% at most, and by a few times that once replicas have added theirs.
_ROUNDING = 0.02


@dataclasses.dataclass(frozen=True)
class Weighing:
    """The Learner's `loss_name` and `weigh_by`."""

    loss_name: str | None = None
    weigh_by: str | None = None
    aggregator: Any = None

    def __post_init__(self) -> None:
        name = self.weigh_by
        if name not in (None, EQUAL) and not str(name).endswith((".weight", ".value")):
            raise ValueError(
                f"weigh_by={name!r} is not valid: a model's scalar is a pair, so write "
                f"'{name}.value' or '{name}.weight'. {EQUAL!r} weighs sub-batches equally."
            )

    def loss_keys(self) -> Sequence[str]:
        """The names of the scalars whose sum is optimized, as far as they are known."""
        one = self.loss_name or getattr(self.aggregator, "loss_key", None)
        return getattr(self.aggregator, "loss_keys", None) or ([one] if one else [])

    def under(self, task: Any) -> "Weighing":
        """Returns a copy that knows the task's loss aggregator. `task` may be `None`."""
        return dataclasses.replace(self, aggregator=task and task.loss_aggregator_inst)

    def praxis_model(self, survey: Survey) -> type | None:
        """The Praxis model whose own loss is optimized, unchanged, if there is one."""
        keys = set(self.loss_keys())
        is_unchanged = keys and keys <= _PRAXIS_LOSSES.intersection(survey.praxis_scalars)
        return survey.praxis_model if is_unchanged else None

    def divides_by_positions(self, survey: Survey) -> bool:
        """Whether Praxis divides the loss by rows times length, but reports a count of tokens."""
        # The DPO model takes the softmax's sums, and divides them by its rows.
        others = (None, layers.LanguageModelDPO)
        return survey.positions is not None and self.praxis_model(survey) not in others

    def weight(self, aux: Any, survey: Survey) -> jax.Array | None:
        """The weight over all replicas, or `None` where the loss has no single one."""
        if self.weigh_by == EQUAL:
            return jnp.ones(())
        if self.weigh_by is not None:
            return named(self.weigh_by, scalars_of(aux))
        if self.praxis_model(survey) is layers.ClassificationMLPModel:
            return jnp.ones(())  # It reports its accuracy in the weight's place.
        scalars, keys = scalars_of(aux), self.loss_keys()
        if self.divides_by_positions(survey):
            return jnp.asarray(survey.positions * num_replicas(), jnp.float32)
        if aux.loss_weight is None:  # The task adds several scalars up.
            if self.praxis_model(survey) and "avg_xent" in scalars:
                return unrounded(scalars["avg_xent"][1], scalars, num_replicas())
            return None
        weight = aux.loss_weight
        if base_layer.is_running_under_pmap():  # There `loss_weight` is the replica's part of 1.
            if not keys or keys[0] not in scalars:
                return None
            weight = scalars[keys[0]][1]
        return unrounded(weight, scalars, num_replicas())


def scalars_of(aux: Any) -> dict[str, tuple[Any, Any]]:
    """The `pairs` in the outputs of Pax's loss function."""
    outputs = Outputs(*aux.aux_info[: len(Outputs._fields)])
    return pairs(outputs.scalars, outputs.clu_metrics)


def pairs(scalars: Any, clu_metrics: Any) -> dict[str, tuple[Any, Any]]:
    """The model's `(value, weight)` pairs by name, in either of the forms that Pax accepts."""
    return dict(scalars) | {
        name: (metric.compute(), metric.weight)
        for name, metric in (clu_metrics or {}).items()
        if isinstance(metric, base_metrics.WeightedScalarCluMetric)
    }


def named(weigh_by: str, scalars: dict[str, tuple[Any, Any]]) -> jax.Array:
    """The weight that `weigh_by` names."""
    name, _, half = weigh_by.rpartition(".")
    if name not in scalars:
        raise ValueError(
            f"weigh_by={weigh_by!r} names no scalar of the model: use one of "
            f"{trees.listing(sorted(scalars))}."
        )
    value, weight = scalars[name]
    if half == "weight":
        return trees.widen(weight).sum()
    total: jax.Array = trees.widen(value).sum() * num_replicas()  # Pax averages over replicas.
    return total


def unrounded(weight: Any, scalars: dict[str, tuple[Any, Any]], replicas: int) -> jax.Array:
    """The exact count, where the model reports one and `weight` is that count in half precision.

    `scalars` are the means over `replicas`.
    """
    wide = trees.widen(weight).sum()
    if jnp.result_type(weight).itemsize >= 4:
        return wide
    for name in _COUNTS:
        if name in scalars and jnp.result_type(scalars[name][0]).itemsize >= 4:
            count = jnp.sum(scalars[name][0]) * replicas
            return jnp.where(jnp.abs(count - wide) <= _ROUNDING * count, count, wide)
    return wide
