"""A step's judged sub-batches, and what it tells the train program of them and their window."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from numpy.typing import NDArray
from paxml import trainer_lib

from paxclip.learners._stock.handover import Forward
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards import stop
from paxclip.optimizers._pax.layout import Entry
from paxclip.optimizers._window.accumulator import Accumulator, Closed, SubBatch, Window
from paxclip.optimizers._window.ledger import CAUSES, Ledger
from paxclip.optimizers._window.verdicts import Rules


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

    @classmethod
    def of(cls, accumulator: Accumulator, entry: Entry, grads: Tree, forward: Forward) -> "Added":
        """Takes the window that `grad_fn` has added up, or else adds `grads` as one sub-batch."""
        if summed := forward.summed:
            window = Window(summed.state, grads, True, accumulator.meter.read(grads))
            judged = Judged(summed.causes, summed.norms, summed.losses, summed.part_norms)
            return cls(window, summed.weight, judged, summed.group_norms, forward.parts)
        loss = forward.outputs.loss if forward.outputs else None
        sub_batch = SubBatch(accumulator.constrain(grads), forward.weight, loss)
        reading = accumulator.meter.read(sub_batch.grads)
        window = Window(entry.state, entry.buffer)
        window, verdict = accumulator.add(window, sub_batch, reading=reading)
        norms = reading.norms
        measured = (verdict.cause, norms.total, jnp.nan if loss is None else loss, norms.parts)
        judged = Judged(*(jnp.asarray(value)[None] for value in measured))
        return cls(window, verdict.share.weight, judged, verdict.group_norms, reading.parts)


class Status(NamedTuple):
    """The integers of a report. They travel as one array, because the host reads them all."""

    ended: int
    stepped: int
    optimizer_step: int
    """How many came before this step."""
    alarms: int
    num_anomalies: int
    window_cause: int


@struct.dataclass
class Report:
    """The host reads `judged` only after an anomaly, and `window` only when a window ends."""

    status: jax.Array
    judged: Judged
    window: jax.Array
    """Its norm and its loss."""
    parts: Sequence[tuple[str, int | None]] = struct.field(pytree_node=False)
    """The variable and the layer of each of the part norms."""

    def read_status(self) -> Status:
        """Waits for the step."""
        return Status(*on_host(self.status).tolist())


@struct.dataclass
class Outputs(trainer_lib.StepFnOutput):
    """Pax's outputs of a step, with the Learner's report."""

    report: Report | None = None


def on_host(tree: Tree) -> Tree:
    """Fetches arrays that are the same on all devices.

    Praxis's helper for this takes any first dimension for pmap's, where a host has one device.
    """

    def fetched(x: ArrayLike) -> NDArray[np.generic]:
        if not isinstance(x, jax.Array):
            return np.asarray(x)
        shard = np.asarray(x.addressable_data(0))
        has_pmap_axis = any(getattr(x.sharding, "spec", ())[:1]) and len(shard) == 1
        return shard[0, ...] if has_pmap_axis else shard

    return jax.tree.map(fetched, tree)


def of_step(rules: Rules, before: Ledger, closed: Closed, added: Added) -> Report:
    """Describes a step that began with the ledger `before`."""
    after, norms, judged = rules.ledger(closed.state), closed.known.norms, added.judged
    of_window = [  # An anomaly that no sub-batch accounts for is the window's.
        cause * (after.anomalies[key] - before.anomalies[key] - (judged.causes == cause).sum())
        for key, cause in zip(CAUSES, map(int, CAUSES.values()), strict=True)
    ]
    status = {
        "ended": closed.step | (after.skipped_windows != before.skipped_windows),
        "stepped": closed.step,
        "optimizer_step": before.optimizer_steps,
        "alarms": sum(stop.alarms(closed.state)),
        "num_anomalies": jnp.count_nonzero(judged.causes),
        "window_cause": sum(of_window),
    }
    window = [jnp.nan if norms is None else norms.total, after.loss]
    packed = jnp.array([status[field] for field in Status._fields], jnp.int32)
    return Report(packed, judged, jnp.array(window, jnp.float32), tuple(added.parts))
