"""The gradient noise scale: McCandlish et al., arXiv 1812.06162, appendix A.1."""

import dataclasses

import jax.numpy as jnp

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._guards.protocol import Cause, Guard, Sample

OPEN_WINDOW = ("_weighted_squares", "_count")
"""The keys of the guard's record that sum over the open window."""
KEYS = ("critical_batch", "noise", "signal", "_mass", *OPEN_WINDOW)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoiseScale(Guard):
    name: str
    decay: float

    def init(self) -> Record:
        return {key: jnp.zeros((), jnp.float32) for key in KEYS}

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        squares = state["_weighted_squares"] + sample.weight * jnp.square(sample.norm)
        entered = state | {"_weighted_squares": squares, "_count": state["_count"] + 1}
        return trees.select(sample.cause == Cause.NONE, entered, state)

    def record_window(self, state: Record, sample: Sample) -> Record:
        square, count = jnp.square(sample.norm), state["_count"]
        noise = (state["_weighted_squares"] - sample.weight * square) / jnp.maximum(count - 1, 1)
        signal = square - noise / sample.weight
        usable = (count > 1) & jnp.isfinite(signal) & (sample.cause == Cause.NONE)

        # Each estimate is unbiased and their ratio is not, so smooth first and then divide.
        mass = self.decay * state["_mass"] + 1
        noise = state["noise"] + (noise - state["noise"]) / mass
        signal = state["signal"] + (signal - state["signal"]) / mass
        ratio = jnp.where(signal > 0, jnp.maximum(noise, 0) / signal, 0)
        smoothed = {"noise": noise, "signal": signal, "critical_batch": ratio, "_mass": mass}
        emptied = state | {key: jnp.zeros_like(count) for key in OPEN_WINDOW}
        return trees.select(usable, emptied | smoothed, emptied)


def noise_scale(*, decay: float = 0.99, name: str = "noise_scale") -> Guard:
    """Makes a guard that rejects nothing, and estimates the critical batch size.

    `<name>/critical_batch` is in units of the loss weight: tokens, say, or sub-batches where no
    weight is given. It needs two sub-batches a window, and is 0 while there is no estimate.

    Args:
        decay: The decay of the moving averages, per window. 1 averages the whole run.
        name: The prefix of this stage's metrics.

    Returns:
        A guard.

    Raises:
        ValueError: `decay` is not between 0 and 1.
    """
    checks.between("decay", decay, 0, 1)
    return _NoiseScale(name=name, decay=decay)
