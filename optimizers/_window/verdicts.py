"""The rules of a window: which sub-batches count, how much they weigh, and when there is a step.

Only scalars go in and come out. The accumulator applies the results to the gradient.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from paxclip.optimizers._base import checks, kernels, placement, trees
from paxclip.optimizers._base.stages import StageState, counted
from paxclip.optimizers._guards.protocol import Cause, Sample, as_guards, check_record
from paxclip.optimizers._guards.stop import Stop
from paxclip.optimizers._window.ledger import Ledger
from paxclip.optimizers._window.meter import Reading

POLICIES = ("replace", "drop", "skip_window")
_Flaws = Sequence[tuple[ArrayLike, Cause]]


class Share(NamedTuple):
    """A sub-batch's share in its window."""

    kept: jax.Array
    """Whether it enters the mean. A valid sub-batch of weight 0 does not."""
    weight: jax.Array
    """Its weight, or 0 unless it is kept."""
    is_first: jax.Array
    """Whether the window had no weight before it."""
    old_fraction: jax.Array
    new_fraction: jax.Array

    @classmethod
    def of(cls, kept: jax.Array, weight: jax.Array, earlier_weight: jax.Array) -> "Share":
        """The share of a sub-batch of this weight, in a window that had `earlier_weight`."""
        weight = jnp.where(kept, weight, 0)
        total = jnp.where(kept, earlier_weight + weight, 1)
        old_fraction = jnp.where(kept, earlier_weight / total, 1)
        return cls(kept, weight, earlier_weight == 0, old_fraction, weight / total)

    def largest(self, so_far: jax.Array, value: jax.Array) -> jax.Array:
        """Returns the window's maximum with this sub-batch's `value` in it."""
        new = jnp.where(self.is_first, value, jnp.maximum(so_far, value))
        return jnp.where(self.kept, new, so_far).astype(so_far.dtype)

    @jax.jit  # So that variables of one shape share a trace.
    def blend(self, mean: jax.Array, value: jax.Array) -> jax.Array:
        """Returns the window's weighted mean with this sub-batch's `value` in it.

        A running mean cannot overflow where a weighted sum could. Both terms are selected, so
        a rejected NaN leaves no trace, nor does whatever the buffer held before this window.
        """
        old = jnp.where(self.is_first, 0, mean * self.old_fraction)
        new = jnp.where(self.kept, trees.widen(value) * self.new_fraction, 0)
        return (old + new).astype(mean.dtype)


class Verdict(NamedTuple):
    """What becomes of one sub-batch."""

    cause: jax.Array
    """Why it is an anomaly, or `Cause.NONE`."""
    share: Share
    presumed: Share
    """Its share if its norms show no anomaly. This is known before they are."""
    group_norms: dict[str, jax.Array]

    @property
    def valid(self) -> jax.Array:
        return self.cause == Cause.NONE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings of a window. The state that they work on holds a ledger and guards' records."""

    length: int | Callable[[jax.Array], jax.Array | int]
    on_anomaly: str
    max_norm: float | None = None
    guards: Any = ()
    """A `guard` argument, which is kept as a tuple."""
    name: str = "accumulate"
    judge: bool = True
    """False finds no anomalies. It stands for Pax's `check_valid_step`."""
    skip: bool = True
    """False counts anomalies and sums them all the same. Pax has a switch for this too."""
    judges_loss: bool = True
    """False goes by the gradient alone, as Pax does."""
    shows_skipped: bool = False
    """Whether the caller reads the mean even of a window that an anomaly has cost its step."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "guards", as_guards(self.guards))
        if not callable(self.length):
            checks.count("num_sub_batches", self.length)
            object.__setattr__(self, "length", int(self.length))
        if self.on_anomaly not in POLICIES:
            raise ValueError(f"on_anomaly={self.on_anomaly!r} is not valid: use one of {POLICIES}.")
        checks.threshold("max_sub_batch_norm", self.max_norm)
        names = [self.name, *(guard.name for guard in self.guards)]
        for name in names:
            checks.name(name)
        checks.distinct("stages", names)

    @property
    def needs_window_norms(self) -> bool:
        """Whether a guard looks at the norms of a finished window."""
        return any(guard.needs_window_norms for guard in self.guards)

    @property
    def stop_limits(self) -> list[int]:
        """The limit of each `stop_after` among the guards."""
        return [guard.limit for guard in self.guards if isinstance(guard, Stop)]

    @property
    def skips(self) -> bool:
        """Whether an anomaly stays out of the mean."""
        return self.judge and self.skip

    @property
    def discards_anomalous_windows(self) -> bool:
        """Whether nothing reads the mean of a window that holds an anomaly."""
        is_read = self.needs_window_norms or self.shows_skipped
        return self.on_anomaly == "skip_window" and self.skips and not is_read

    def init(self, dtype: DTypeLike) -> StageState:
        """Returns the state before any sub-batch. `dtype` is that of norms."""
        guards = {guard.name: guard.init() for guard in self.guards}
        return StageState({self.name: Ledger.empty(dtype).stored()} | guards)

    def ledger(self, state: StageState) -> Ledger:
        return Ledger.of(state, self.name)

    def entered(self, state: StageState, **fields: jax.Array) -> StageState:
        """Returns `state` with these fields of its ledger changed."""
        return self.ledger(state).replace(**fields).into(state, self.name)

    def admit(
        self,
        state: StageState,
        reading: Reading,
        *,
        weight: ArrayLike | None,
        loss: ArrayLike | None,
        flush: ArrayLike = False,
        known: ArrayLike = 0,
        overflowed: ArrayLike = False,
        is_repeated: ArrayLike = False,
        is_own_loss: bool = True,
    ) -> tuple[StageState, Verdict]:
        """Judges a sub-batch by its norms, and enters it in the ledger.

        `known` is a `Cause` that the caller has found in something other than the gradient. A
        sub-batch that has `overflowed` under a loss scale is no anomaly, and guards do not see it.
        The caller must give up its window. One that `is_repeated` has been counted already, and
        guards see it again only if it has now turned out to be an anomaly. A `loss` that is not
        the sub-batch's own only describes its share in the window's, and is not judged.
        """
        old = self.ledger(state)
        weight = _scalar("loss_weight", 1 if weight is None else weight, old.weight.dtype)
        loss = None if loss is None else _scalar("loss", loss, old.loss.dtype)
        filled = weight != 0
        present = filled | jnp.logical_not(flush)  # A flush without weight brings no sub-batch.
        old = old.emptied_if(present & (old.position == 0), ("weight", "loss"))
        is_new = jnp.logical_not(is_repeated)
        ledger = old.replace(sub_batches=old.sub_batches + (present & is_new))

        is_too_heavy = jnp.isfinite(weight) & jnp.isposinf(old.weight + weight)
        length = self.length_at(state)
        # A schedule that gives NaN would never end the window, and 0 has no place to fill.
        known = jnp.where(is_too_heavy | jnp.logical_not(length > 0), int(Cause.WEIGHT), known)
        flaws = self._flaws(reading, loss if is_own_loss and self.judges_loss else None)
        cause = jnp.where(overflowed, int(Cause.NONE), self._cause(flaws, weight, known))
        sample = _sample(ledger, reading, weight, loss)._replace(cause=cause)
        seen = filled & jnp.logical_not(overflowed) & (is_new | (cause != Cause.NONE))
        new_state, cause = self._consult(state, sample, is_window=False, may_reject=seen, seen=seen)
        is_idle = present & is_new & ~filled & (old.weight == 0)
        new_state = self._idled(new_state, sample, length, is_idle)
        valid = cause == Cause.NONE
        skipped = ~valid & self.skip
        share = Share.of(filled & ~skipped, weight, old.weight)
        presumed = self._presumed(*kernels.apart((weight, old.weight, known)))
        verdict = Verdict(cause, share, presumed, reading.group_norms)

        # A window whose weight is full could never take a replacement.
        is_replaced = skipped & (self.on_anomaly == "replace") & ~is_too_heavy
        ledger = ledger.counting(cause).replace(
            position=old.position + (present & ~is_replaced),
            skipped_sub_batches=counted(old.skipped_sub_batches, skipped),
            sub_batch_norm=jnp.where(present, reading.norms.total, old.sub_batch_norm),
            is_valid=jnp.where(present, valid, old.is_valid),
            weight=old.weight + share.weight,
            loss=old.loss if loss is None else share.blend(old.loss, loss),
            spoiled=old.spoiled | (skipped & (self.on_anomaly == "skip_window")),
        )
        return trees.like(ledger.into(new_state, self.name), state), verdict

    def with_window_loss(self, state: StageState, loss: jax.Array, cause: jax.Array) -> StageState:
        """Enters a loss that only the whole window has. An anomaly in it costs the step."""
        old = self.ledger(state)
        is_judged = self.judge & self.ends(state) & (old.weight != 0) & ~old.spoiled
        cause = jnp.where(is_judged, cause, int(Cause.NONE))
        spoiled = old.spoiled | ((cause != Cause.NONE) & self.skip)
        ledger = old.counting(cause).replace(loss=loss, spoiled=spoiled)
        return trees.like(ledger.into(state, self.name), state)

    def given_up(
        self, state: StageState, flag: jax.Array, *, alarming: ArrayLike = False
    ) -> StageState:
        """Takes away the window's step where `flag` holds. Guards see that only if `alarming`."""
        old = self.ledger(state)
        spoiled = old.spoiled | (flag & alarming)
        return self.entered(state, weight=jnp.where(flag, 0, old.weight), spoiled=spoiled)

    def length_at(self, state: StageState) -> jax.Array | int:
        """The length of the open window."""
        steps = self.ledger(state).optimizer_steps
        return self.length(steps) if callable(self.length) else self.length

    def ends(self, state: StageState, flush: ArrayLike = False) -> jax.Array:
        """Whether the window is complete."""
        ledger, length = self.ledger(state), self.length_at(state)
        # A restored window may be longer than a new length. It ends too.
        ends: jax.Array = (ledger.position > 0) & ((ledger.position >= length) | flush)
        return ends

    def close(
        self,
        state: StageState,
        ends: jax.Array,
        reading: Reading,
        *,
        has_loss: bool,
        clipped_away: jax.Array | bool = False,
    ) -> StageState:
        """Decides whether a window that `ends` makes a step. Guards need its `reading`."""
        old, new_state = self.ledger(state), state
        step = ends & (old.weight != 0) & ~old.spoiled
        cause = jnp.zeros((), jnp.int32)
        if self.guards:
            sample = _sample(old, reading, old.weight, old.loss if has_loss else None)
            sample = sample._replace(spoiled=old.spoiled, clipped_away=clipped_away)
            seen = step | (ends & old.spoiled)
            new_state, cause = self._consult(
                state, sample, is_window=True, may_reject=step, seen=seen
            )
            step &= (cause == Cause.NONE) | (not self.skip)
        ledger = old.counting(cause).replace(
            optimizer_steps=counted(old.optimizer_steps, step),
            skipped_windows=counted(old.skipped_windows, ends & ~step),
            stepped=step,
        )
        ledger = ledger.emptied_if(ends, ("position", "spoiled"))
        return trees.like(ledger.into(new_state, self.name), state)

    def _presumed(self, weight: jax.Array, earlier_weight: jax.Array, known: jax.Array) -> Share:
        is_skipped = (self._cause((), weight, known) != Cause.NONE) & self.skip
        return Share.of((weight != 0) & ~is_skipped, weight, earlier_weight)

    def _flaws(self, reading: Reading, loss: jax.Array | None) -> _Flaws:
        norm = reading.norms.total
        largest = functools.reduce(jnp.maximum, list(reading.group_norms.values()) or [norm])
        return [
            (largest >= (self.max_norm or math.inf), Cause.THRESHOLD),
            (loss is not None and jnp.isinf(loss), Cause.INF),
            (loss is not None and jnp.isnan(loss), Cause.NAN),
            (jnp.isinf(norm), Cause.INF),
            (jnp.isnan(norm), Cause.NAN),
        ]

    def _cause(self, flaws: _Flaws, weight: jax.Array, known: jax.Array) -> jax.Array:
        cause = jnp.zeros((), jnp.int32)
        if not self.judge:
            return cause
        for holds, kind in (  # A later line outranks an earlier one.
            *flaws,
            (known != 0, known),
            ((weight < 0) | ~jnp.isfinite(weight), Cause.WEIGHT),
            (weight == 0, Cause.NONE),
        ):
            cause = jnp.where(holds, jnp.asarray(kind, jnp.int32), cause)
        return cause

    def _idled(
        self, state: StageState, sample: Sample, length: jax.Array | int, flag: jax.Array
    ) -> StageState:
        """Tells `stop_after` of a sub-batch of weight 0, in a window that has no weight yet."""
        records = dict(state.stages)
        for guard in self.guards if self.judge else ():
            if isinstance(guard, Stop):
                record = guard.record_idle(records[guard.name], sample, length)
                records[guard.name] = trees.select(flag, record, records[guard.name])
        return StageState(records)

    def _consult(
        self,
        state: StageState,
        sample: Sample,
        *,
        is_window: bool,
        may_reject: jax.Array,
        seen: jax.Array,
    ) -> tuple[StageState, jax.Array]:
        """Asks the guards. Returns the state with their next records, and the final cause."""
        cause, records = sample.cause, dict(state.stages)
        guards = self.guards if self.judge else ()
        for guard in guards:
            reject = guard.reject_window if is_window else guard.reject_sub_batch
            rejected = reject(records[guard.name], sample)
            cause = jnp.where(may_reject & rejected & (cause == 0), int(Cause.SPIKE), cause)
        for guard in guards:
            update = guard.record_window if is_window else guard.record_sub_batch
            record = update(records[guard.name], sample._replace(cause=cause))
            check_record(guard, records[guard.name], record)
            records[guard.name] = trees.select(seen, record, records[guard.name])
        return StageState(records), cause


def _sample(ledger: Ledger, reading: Reading, weight: jax.Array, loss: jax.Array | None) -> Sample:
    return Sample(
        norm=reading.norms.total,
        weight=weight,
        loss=loss,
        cause=jnp.zeros((), jnp.int32),
        spoiled=False,
        sub_batches=ledger.sub_batches,
        optimizer_steps=ledger.optimizer_steps,
        parts=reading.parts,
        part_norms=reading.norms.parts,
    )


def _scalar(field: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    if jnp.ndim(value):
        raise ValueError(
            f"{field} has shape {jnp.shape(value)}: give one scalar for the whole sub-batch."
        )
    return placement.detach(jnp.asarray(value, dtype))
