"""What a guard sees and what it may do."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.stages import Record


class Cause(enum.IntEnum):
    """Why a gradient is an anomaly. Checkpoints hold these numbers.

    Attributes:
        NONE: It is no anomaly.
        NAN: It or its loss holds a NaN.
        INF: It or its loss holds an infinity.
        THRESHOLD: Its norm is at or above the skip threshold.
        SPIKE: A guard rejected it. Every guard's rejections count under this cause.
        WEIGHT: Its loss weight is negative or not finite, or would make its window's infinite.
            A schedule that gives no positive length for the window counts here too.
    """

    NONE = 0
    NAN = 1
    INF = 2
    THRESHOLD = 3
    SPIKE = 4
    WEIGHT = 5


class Part(NamedTuple):
    """A variable, or one layer of a stacked variable."""

    variable: str
    layer: int | None


class Sample(NamedTuple):
    """A sub-batch or a finished window, as a guard sees it.

    Attributes:
        norm: The 2-norm of its gradient, before any clipping.
        weight: Its loss weight. For a window, this is the sum over the kept sub-batches.
        loss: Its loss, or `None` where `update` was given no `loss=`. Pax's train step and
            `accumulate_value_and_grad` give one, but a sub-batch has none where the loss is no
            sum of means, as a contrastive loss is not.
        cause: A `Cause`, as an array. The `reject_` methods see the result of the built-in
            checks. The `record_` methods see the final verdict, after all guards.
        spoiled: Whether this is a window that `on_anomaly="skip_window"` gave up on.
        sub_batches: How many sub-batches the run has seen, this one included.
        optimizer_steps: How many optimizer steps came before this one.
        parts: A `(variable, layer)` pair for each variable, or for each layer of a stacked
            one. `layer` is `None` for a variable that is not stacked.
        part_norms: The norm of each of `parts`.
        clipped_away: For a window, whether one of paxclip's clippers scaled the last optimizer
            step's gradient to almost nothing.
    """

    norm: jax.Array
    weight: jax.Array
    loss: jax.Array | None
    cause: jax.Array
    spoiled: jax.Array | bool
    sub_batches: jax.Array
    optimizer_steps: jax.Array
    parts: Sequence[Part]
    part_norms: jax.Array
    clipped_away: jax.Array | bool = False


class Guard:
    """The base class of guards. A guard watches gradient norms, and may reject what it sees.

    A subclass sets `name` and overrides the methods that it needs. They run inside `jit`, so they
    must choose with `jnp.where` and not with `if`.

    A guard's state is a dictionary of arrays whose keys, shapes and dtypes never change. Keys that
    start with `_` are private memory. The others must be scalars, and `metrics` reports them as
    `<name>/<key>`. Sub-batches of weight 0 never reach a guard. Non-finite ones do.

    Attributes:
        name: The guard's name in metrics and checkpoints.
        needs_window_norms: Set this to False if the guard rejects no window, and reads no norm of
            one. Where no guard needs them, a window's norms are not measured, and show as 0.
    """

    name: str = "guard"
    needs_window_norms: bool = True

    def init(self) -> Record:
        """Returns the guard's first state. The default is empty."""
        return {}

    def reject_sub_batch(self, state: Record, sample: Sample) -> jax.Array | bool:
        """Returns whether this sub-batch is an anomaly. The default is False."""
        return False

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        """Returns the state after this sub-batch. It runs after the verdict, for bad ones too."""
        return state

    def reject_window(self, state: Record, sample: Sample) -> jax.Array | bool:
        """Returns whether this finished window should make no step. The default is False."""
        return False

    def record_window(self, state: Record, sample: Sample) -> Record:
        """Returns the state after this window. It runs for every window that is not empty."""
        return state


def check_record(guard: Guard, old: Record, new: Record) -> None:
    """Refuses a next state that has other keys or shapes, or a float where an integer was."""
    if not isinstance(new, Mapping) or new.keys() != old.keys():
        given = sorted(new) if isinstance(new, Mapping) else new
        raise ValueError(
            f"The guard {guard.name!r} returned {given!r} for a state with the keys {sorted(old)}: "
            "return a dictionary with all of them, as in `state | {key: value}`."
        )
    for key in old:
        for before, after in zip(*map(jax.tree.leaves, (old[key], new[key])), strict=False):
            was, has = jnp.asarray(before), jnp.asarray(after)
            is_rounded = trees.is_gradient(has) and not trees.is_gradient(was)
            if is_rounded or has.shape not in ((), was.shape):
                raise ValueError(
                    f"The guard {guard.name!r} returned {has.dtype}{list(has.shape)} for {key!r}, "
                    f"which was {was.dtype}{list(was.shape)}: make `init` return that type."
                )


def as_guards(guard: Guard | Sequence[Guard] | None) -> tuple[Guard, ...]:
    """Reads a `guard` argument."""
    guards = () if guard is None else tuple(guard) if isinstance(guard, Sequence) else (guard,)
    if not all(isinstance(member, Guard) for member in guards):
        raise TypeError(
            f"guard={guard!r} is not valid: give a Guard or a list of them, such as "
            "[skip_spikes(), stop_after(100)]."
        )
    return guards
