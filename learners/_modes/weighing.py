"""The Learner's fields that say how a window's loss is made, and the weights that a model names."""

import dataclasses

import jax
import jax.numpy as jnp
from paxml import base_metrics, sgf
from paxml.tasks_lib import SingleTask

from paxclip.learners._stock import train_step
from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._split.sizes import means
from paxclip.optimizers._split.tiles.tiling import Tiling

EQUAL = "equal"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighing:
    """The Learner's fields of these names."""

    loss_name: str | None = None
    weigh_by: str | None = None
    exact: bool = True
    max_passes: int = 4
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    """That of the field `num_tiles`."""

    def __post_init__(self) -> None:
        checks.flag("exact", self.exact)
        checks.count("max_passes", self.max_passes)
        name = self.weigh_by
        if name not in (None, EQUAL) and not str(name).endswith((".weight", ".value")):
            raise ValueError(
                f"weigh_by={name!r} is not valid: a model's scalar is a pair, so write "
                f"'{name}.value' or '{name}.weight'. {EQUAL!r} weighs sub-batches equally."
            )

    def under(self, task: SingleTask | None) -> "Weighing":
        """Returns a copy whose `loss_name` is that of the scalar which has the loss's weight."""
        aggregator = task and task.loss_aggregator_inst
        one = self.loss_name or getattr(aggregator, "loss_key", None)
        first, *_ = getattr(aggregator, "loss_keys", None) or [one]
        return dataclasses.replace(self, loss_name=first)

    def declared(self, aux: sgf.GradAuxInfo) -> jax.Array | None:
        """The weight that comes with the loss, over all replicas. A sum of scalars has none."""
        weight = getattr(aux, "loss_weight", None)
        if weight is not None and train_step.replica_axis():  # It is the replica's part of 1.
            _, weight = _scalars(aux).get(str(self.loss_name), (None, None))
        return None if weight is None else trees.widen(weight * 1.0).sum()

    def weight(self, mean: means.Mean, aux: sgf.GradAuxInfo) -> jax.Array:
        """That of the batch whose loss is this mean and has returned `aux`, over all replicas."""
        if self.weigh_by is not None and not self.exact:
            return jnp.ones(()) if self.weigh_by == EQUAL else _named(self.weigh_by, aux)
        weight = self.declared(aux)
        if mean.count is not None:
            weight, axis = jnp.asarray(mean.count, jnp.float32), train_step.replica_axis()
            if self.exact:  # No weight is right for such a batch, so it is an anomaly.
                weight = jnp.where(mean.is_floored, jnp.nan, weight)
            weight = jax.lax.psum(weight, axis) if axis else weight
        return jnp.ones(()) if weight is None else weight


def _named(weigh_by: str, aux: sgf.GradAuxInfo) -> jax.Array:
    scalars, (name, _, half) = _scalars(aux), weigh_by.rpartition(".")
    if name not in scalars:
        raise ValueError(
            f"weigh_by={weigh_by!r} names no scalar of the model: use one of "
            f"{trees.listing(sorted(scalars))}."
        )
    value, weight = (trees.widen(part).sum() for part in scalars[name])
    return weight if half == "weight" else value * train_step.num_replicas()  # It was a mean.


def _scalars(aux: sgf.GradAuxInfo) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The model's `(value, weight)` pairs by name, in either of the forms that Pax accepts."""
    if (outputs := train_step.outputs_of(aux)) is None:
        return {}
    return dict(outputs.scalars) | {
        name: (metric.compute(), metric.weight)
        for name, metric in (outputs.clu_metrics or {}).items()
        if isinstance(metric, base_metrics.WeightedScalarCluMetric)
    }
