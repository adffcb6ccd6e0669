"""Remembering the last anomaly, and which variable was most to blame."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.stages import Record, TypedRecord
from paxclip.optimizers._guards.protocol import Cause, Guard, Sample

# The name is kept as bytes, so that a checkpoint explains itself without the model.
_NAME_BYTES = 192
WORDS = {
    Cause.NAN: "NaN",
    Cause.INF: "Inf",
    Cause.THRESHOLD: "a norm over the threshold",
    Cause.SPIKE: "a spike",
    Cause.WEIGHT: "a negative or non-finite loss weight, or a window's length that is not positive",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Anomaly:
    """A description of an anomaly. `str()` gives it as one line.

    Attributes:
        sub_batch: Which sub-batch, counted from 1 over the whole run.
        optimizer_step: How many optimizer steps came before it.
        cause: What was wrong.
        variable: The only non-finite variable, or else the one with the largest norm. `None`
            where several were not finite, or the gradient was not at fault.
        layer: The layer of a stacked variable, where one stands out.
        num_nonfinite: How many variables held a NaN or an infinity.
        loss_finite: Whether the loss was finite, or `None` where no loss was given.
    """

    sub_batch: int
    optimizer_step: int
    cause: Cause
    variable: str | None
    layer: int | None
    num_nonfinite: int
    loss_finite: bool | None

    def __str__(self) -> str:
        return described(self, by_count)


def by_count(count: int) -> str:
    """Names a sub-batch by its count over the run."""
    return f"sub-batch {count}"


def described(anomaly: Anomaly, place: Callable[[int], str]) -> str:
    """One line about an anomaly, in which `place` names its sub-batch."""
    text = f"{WORDS[anomaly.cause]} at {place(anomaly.sub_batch)}"
    text += f" (after {anomaly.optimizer_step} optimizer steps)"
    if anomaly.variable is not None:
        text += f", {'in' if anomaly.num_nonfinite else 'mostly from'} {anomaly.variable}"
        text += "" if anomaly.layer is None else f", layer {anomaly.layer}"
    elif anomaly.num_nonfinite:
        text += f", in {anomaly.num_nonfinite} variables"
    if anomaly.loss_finite is False or (anomaly.num_nonfinite and anomaly.loss_finite):
        text += f"; the loss was {'finite' if anomaly.loss_finite else 'not finite'}"
    return text


@dataclasses.dataclass(frozen=True)
class _Blame(TypedRecord):
    """An `Anomaly` as arrays. -1 stands for `None`, and a name is its bytes."""

    MEMORY = ("variable", "layer", "loss_finite")

    sub_batch: jax.Array
    optimizer_step: jax.Array
    cause: jax.Array
    num_nonfinite: jax.Array
    variable: jax.Array
    layer: jax.Array
    loss_finite: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Culprit(Guard):
    name: str
    needs_window_norms: bool = False
    """A guard that rejects a window has its norms measured."""

    def init(self) -> Record:
        zeros = _Blame(*(jnp.zeros((), jnp.int32) for _ in dataclasses.fields(_Blame)))
        return zeros.replace(variable=jnp.zeros(_NAME_BYTES, jnp.uint8)).stored()

    def record_sub_batch(self, state: Record, sample: Sample) -> Record:
        if not sample.parts:
            return state
        return trees.select(sample.cause != Cause.NONE, _blame(sample).stored(), state)

    record_window = record_sub_batch


def _blame(sample: Sample) -> _Blame:
    variables = {name: i for i, name in enumerate(dict.fromkeys(p.variable for p in sample.parts))}
    owners = jnp.array([variables[part.variable] for part in sample.parts])
    layers = jnp.array([-1 if part.layer is None else part.layer for part in sample.parts])
    spelled = np.array([name.encode()[-_NAME_BYTES:] for name in variables], f"S{_NAME_BYTES}")
    names = jnp.asarray(spelled.view(np.uint8).reshape(-1, _NAME_BYTES))

    bad = ~jnp.isfinite(sample.part_norms)
    # A variable's parts are adjacent. JAX 0.6 has no scatter on an explicit mesh to count them by.
    latest = jax.lax.cummax(jnp.where(bad, owners, -1))
    num_bad = jnp.sum(jnp.diff(latest, prepend=-1) > 0, dtype=jnp.int32)
    worst = jax.lax.argmax(jnp.where(bad, jnp.inf, sample.part_norms), 0, jnp.int32)
    # Backpropagation spreads a NaN, so the first of many is no more to blame than the others.
    is_large = (sample.cause == Cause.THRESHOLD) | (sample.cause == Cause.SPIKE)
    blamed = is_large | ((num_bad == 1) & (sample.cause != Cause.WEIGHT))
    return _Blame(
        sub_batch=sample.sub_batches,
        optimizer_step=sample.optimizer_steps,
        cause=sample.cause,
        num_nonfinite=num_bad,
        variable=jnp.where(blamed, names[owners[worst]], 0),
        layer=jnp.where(blamed & (bad.sum() <= 1), layers[worst], -1),
        loss_finite=jnp.asarray(-1) if sample.loss is None else jnp.isfinite(sample.loss),
    )


def name_culprit(*, name: str = "culprit") -> Guard:
    """Makes a guard that rejects nothing, and remembers the last anomaly for `last_anomaly`.

    Args:
        name: The prefix of this stage's metrics.

    Returns:
        A guard.
    """
    return _Culprit(name=name)


def last_anomaly(state: optax.OptState) -> Anomaly | None:
    """Reads the last anomaly that `name_culprit` saw. Call this outside `jit`.

    Args:
        state: An optimizer's state.

    Returns:
        The anomaly, or `None` if there was none or the state has no `name_culprit` guard.
    """
    for blame in _Blame.find(state).values():
        # Under pmap every replica holds the same record, so the first will do.
        host = _Blame.load({k: np.ravel(v) for k, v in jax.device_get(blame.stored()).items()})
        if host.cause[0]:
            spelled = host.variable[:_NAME_BYTES].tobytes().rstrip(b"\0")
            return Anomaly(
                sub_batch=int(host.sub_batch[0]),
                optimizer_step=int(host.optimizer_step[0]),
                cause=Cause(int(host.cause[0])),
                variable=spelled.decode(errors="replace") or None,
                layer=None if host.layer[0] < 0 else int(host.layer[0]),
                num_nonfinite=int(host.num_nonfinite[0]),
                loss_finite=None if host.loss_finite[0] < 0 else bool(host.loss_finite[0]),
            )
    return None
