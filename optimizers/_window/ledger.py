"""The ledger, which is the accumulator's record of scalars: the open window, and running counts."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from paxclip.optimizers._base.stages import StageState, TypedRecord, counted
from paxclip.optimizers._guards.protocol import Cause

CAUSES = {cause.name.lower(): cause for cause in Cause if cause}
OPEN_WINDOW = ("position", "weight", "loss", "spoiled")
"""The fields that describe the open window. Its weight and loss stay until the next one opens."""


@dataclasses.dataclass(frozen=True)
class Ledger(TypedRecord):
    """A typed view of the record. Checkpoints hold its keys, so no field may be renamed."""

    MEMORY = ("weight", "loss", "spoiled")

    position: jax.Array
    """How many places of the open window are filled."""
    weight: jax.Array
    """The total weight of its kept sub-batches."""
    loss: jax.Array
    """Their weighted mean loss."""
    spoiled: jax.Array
    """Whether an anomaly has cost it its step, under `"skip_window"`."""
    sub_batch_norm: jax.Array
    is_valid: jax.Array
    """Whether the last sub-batch was no anomaly."""
    stepped: jax.Array
    """Whether the last call made an optimizer step."""
    sub_batches: jax.Array
    """This alone wraps round at the end of int32, because random keys are drawn from it."""
    optimizer_steps: jax.Array
    skipped_sub_batches: jax.Array
    skipped_windows: jax.Array
    anomalies: dict[str, jax.Array]
    """A count for each of `CAUSES`."""

    @classmethod
    def empty(cls, dtype: DTypeLike) -> "Ledger":
        """The ledger before any sub-batch. `dtype` is that of norms."""
        kinds = dict.fromkeys(("weight", "loss", "sub_batch_norm"), dtype)
        kinds |= dict.fromkeys(("spoiled", "is_valid", "stepped"), bool)
        keys = cls.stored_keys().items()
        zeros = {key: jnp.zeros((), kinds.get(name, jnp.int32)) for name, key in keys}
        return cls.load(zeros | {"anomalies": {key: jnp.zeros((), jnp.int32) for key in CAUSES}})

    @classmethod
    def of(cls, state: StageState, name: str) -> "Ledger":
        """Reads the ledger of the accumulator `name`. The rest of its state is its guards'."""
        return cls.load(state.stages[name])

    def into(self, state: StageState, name: str) -> StageState:
        """Returns `state` with this ledger in it."""
        return StageState(state.stages | {name: self.stored()})

    def counting(self, cause: jax.Array) -> "Ledger":
        """Counts one anomaly of this cause, or none for `Cause.NONE`."""
        counts = {
            key: counted(self.anomalies[key], cause == int(kind)) for key, kind in CAUSES.items()
        }
        return self.replace(anomalies=counts)

    def emptied_if(self, flag: jax.Array, fields: tuple[str, ...]) -> "Ledger":
        """Sets these fields to zero where `flag` holds."""
        old = {name: getattr(self, name) for name in fields}
        return self.replace(**{k: jnp.where(flag, jnp.zeros_like(v), v) for k, v in old.items()})
