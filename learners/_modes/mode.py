"""What all modes have in common. A mode says where a Learner accumulates."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock.forward_state import Fate
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradCall, GradResult
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.accumulator import Accumulator, SubBatch, Window
from paxclip.optimizers._window.loop import Summed


class Job(NamedTuple):
    """One call of `grad_fn`, with all that the Learner knows of it."""

    gradient: sgf.BaseStochasticGradient
    """The Learner's `stochastic_gradient`."""
    call: GradCall
    weighing: Weighing
    hparams: Tree
    """Pax's description of the variables, where the train step shows it."""
    accumulator: Callable[[], Accumulator]
    state: Callable[[], StageState | None]
    """Reads the stored ledger and guards' records, if the Learner stores any."""


class Judged(NamedTuple):
    """The sub-batches of one step. Each array has a row for each."""

    causes: jax.Array
    norms: jax.Array
    losses: jax.Array
    part_norms: jax.Array


class Added(NamedTuple):
    """The open window, with this step's sub-batches in it."""

    window: Window
    weight: jax.Array
    """That of the kept ones among them."""
    judged: Judged
    group_norms: dict[str, jax.Array]
    parts: Sequence[tuple[str, int | None]]
    """The variable and the layer of each of the part norms."""


@dataclasses.dataclass(frozen=True)
class Mode:
    """By default, each of Pax's steps is a whole window, and nothing of it needs storing."""

    length: int = 1
    """The number of sub-batches in a window, where that is fixed."""

    NAME: ClassVar[str] = "none"
    """What `adopt` and `paxclip check` call it."""
    SPANS_STEPS: ClassVar[bool] = False
    """Whether a window takes several of Pax's steps, so that its sum must be stored."""
    DRAWS_BATCHES: ClassVar[bool] = False
    """Whether the train program must give each step a whole window's batches."""
    ON_ANOMALY: ClassVar[str] = "drop"
    """What the Learner's `on_anomaly=None` means."""
    IS_PAXS: ClassVar[bool] = False
    """Whether the gradient is taken as Pax takes it, and the loss is not judged."""
    STORES: ClassVar[tuple[str, ...]] = ()
    """The optional parts of paxclip's entry in the optimizer's state that this mode needs."""

    @property
    def accumulates(self) -> bool:
        """Whether a window may have several sub-batches."""
        return self.length > 1

    @property
    def steps_per_window(self) -> int:
        """How many of Pax's steps make one optimizer step."""
        return 1

    @property
    def sub_batches_per_step(self) -> int:
        """Into how many sub-batches each of the input's batches is split."""
        return 1

    def gradient(self, job: Job) -> tuple[GradResult, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and what `update_states` must know beside them."""
        raise NotImplementedError

    def sized(self, accumulator: Accumulator, summed: Summed | None) -> Accumulator:
        """The accumulator for this step. A whole gradient is a window by itself."""
        return accumulator.of_length(len(summed.kept) if summed else 1)

    def add(
        self, accumulator: Accumulator, entry: layout.Entry, grads: Tree, forward: Forward
    ) -> Added:
        """Adds this step's gradient as one sub-batch."""
        sub_batch = SubBatch(accumulator.constrain(grads), forward.weight, forward.loss)
        reading = accumulator.meter.read(sub_batch.grads)
        window = Window(entry.state, entry.buffer)
        window, verdict = accumulator.add(window, sub_batch, reading=reading)
        loss = jnp.nan if forward.loss is None else forward.loss
        measured = (verdict.cause, reading.norms.total, loss, reading.norms.parts)
        judged = Judged(*(jnp.asarray(value)[None] for value in measured))
        return Added(window, verdict.share.weight, judged, verdict.group_norms, reading.parts)

    def fate(self, weight: jax.Array, stepped: jax.Array) -> Fate:
        """What becomes of this step's batch. Here it is the window, and shares its fate."""
        return Fate(jnp.where(stepped, weight, 0), stepped, calls=1)

    def next_scales(self, entry: layout.Entry, old: Tree, new: Tree) -> Tree:
        """The FP8 scales to store, where the result must be the big batch's."""
        return new

    def summaries(self, before: layout.Entry, after: layout.Entry) -> dict[str, jax.Array]:
        """Those that only this mode has."""
        return {}
