"""The Learner's fields that say how a window's loss is made, and the weights that a model names."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from paxml import base_metrics, sgf
from paxml.tasks_lib import SingleTask

from paxclip.learners._stock import train_step
from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._split.tiles.tiling import Tiling

EQUAL = "equal"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighing:
    """The Learner's fields of these names, and the task's loss aggregator where that is known."""

    loss_name: str | None = None
    weigh_by: str | None = None
    exact: bool = True
    max_passes: int = 4
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    """That of the field `num_tiles`."""
    aggregator: base_metrics.LossAggregator | None = None

    def __post_init__(self) -> None:
        checks.flag("exact", self.exact)
        checks.count("max_passes", self.max_passes)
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

    def under(self, task: SingleTask | None) -> "Weighing":
        """Returns a copy that knows the task's loss aggregator."""
        return dataclasses.replace(self, aggregator=task and task.loss_aggregator_inst)

    def declared(self, aux: sgf.GradAuxInfo) -> jax.Array | None:
        """The weight that comes with the loss, over all replicas. A sum of scalars has none."""
        weight = getattr(aux, "loss_weight", None)
        if weight is not None and train_step.replica_axis():  # It is the replica's part of 1.
            pairs = [pair for key, pair in scalars_of(aux).items() if key in self.loss_keys()]
            weight = pairs[0][1] if pairs else None
        return None if weight is None else trees.widen(weight * 1.0).sum()

    def named(self, aux: sgf.GradAuxInfo) -> jax.Array:
        """The weight that `weigh_by` names."""
        if self.weigh_by == EQUAL:
            return jnp.ones(())
        scalars, (name, _, half) = scalars_of(aux), str(self.weigh_by).rpartition(".")
        if name not in scalars:
            raise ValueError(
                f"weigh_by={self.weigh_by!r} names no scalar of the model: use one of "
                f"{trees.listing(sorted(scalars))}."
            )
        value, weight = scalars[name]
        if half == "weight":
            return trees.widen(weight).sum()
        total: jax.Array = trees.widen(value).sum() * train_step.num_replicas()  # It was a mean.
        return total


def scalars_of(aux: sgf.GradAuxInfo) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The model's `(value, weight)` pairs by name, in either of the forms that Pax accepts."""
    if (outputs := train_step.outputs_of(aux)) is None:
        return {}
    return dict(outputs.scalars) | {
        name: (metric.compute(), metric.weight)
        for name, metric in (outputs.clu_metrics or {}).items()
        if isinstance(metric, base_metrics.WeightedScalarCluMetric)
    }
