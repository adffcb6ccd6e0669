"""The loss scale, which lifts a float16 gradient's small elements into that type's range."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import StageState, counted

_FIRST, _LOWEST, _HIGHEST = 2.0**15, 1.0, 2.0**24
# At the edge of the range every rise overflows, so this loses one step in 500.
_STEPS_TO_RISE = 500


@dataclasses.dataclass(frozen=True)
class Scaler:
    """A stage that keeps the scale. `setting` is a number, or `"dynamic"`."""

    setting: float | str
    name: str

    def __post_init__(self) -> None:
        if not self.is_dynamic and not (
            checks.is_number(self.setting) and 0 < float(self.setting) < math.inf
        ):
            raise ValueError(
                f"loss_scale={self.setting!r} is not valid: use 'dynamic', a positive number, or "
                "None to turn it off."
            )

    @property
    def is_dynamic(self) -> bool:
        """Whether the scale follows the gradient."""
        return isinstance(self.setting, str) and self.setting == "dynamic"

    def added_to(self, state: StageState) -> StageState:
        """Returns `state` with this stage's first record."""
        checks.distinct("stages", [*state.stages, self.name])
        scale = jnp.asarray(_FIRST if self.is_dynamic else self.setting, jnp.float32)
        counts = {key: jnp.zeros((), jnp.int32) for key in ("overflows", "_steps")}
        record = {"scale": scale, "overflowed": jnp.zeros((), bool)} | counts
        return StageState(state.stages | {self.name: record})

    def scale(self, state: StageState) -> jax.Array:
        """The factor for the next window's loss."""
        if self.name not in state.stages:
            raise ValueError(
                "The state was made without loss_scale: start from this function's init(params)."
            )
        stored: jax.Array = state.stages[self.name]["scale"]
        return stored if self.is_dynamic else jnp.asarray(self.setting, jnp.float32)

    def can_fall(self, state: StageState) -> jax.Array:
        """Whether an overflow would lower the scale. If not, the next window may overflow too."""
        return (self.scale(state) > _LOWEST) & self.is_dynamic

    def after(self, state: StageState, *, overflowed: jax.Array, stepped: jax.Array) -> StageState:
        """Returns the state after a window."""
        old, scale = state.stages[self.name], self.scale(state)
        steps = counted(old["_steps"], stepped)  # Those made at this scale.
        rises = steps >= _STEPS_TO_RISE
        if self.is_dynamic:
            factor = jnp.where(overflowed, 0.5, jnp.where(rises, 2.0, 1.0))
            scale = jnp.clip(scale * factor, _LOWEST, _HIGHEST)
        record = {"scale": scale, "_steps": jnp.where(overflowed | rises, 0, steps)}
        record |= {"overflowed": overflowed, "overflows": counted(old["overflows"], overflowed)}
        return trees.like(StageState(state.stages | {self.name: record}), state)
