"""The two modes in which `grad_fn` adds up a whole window."""

import jax

from paxclip.learners._modes.in_one_step import InOneStep, OfBatches, Split
from paxclip.learners._modes.mode import Added, Job, Judged, Mode
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import Batches, GradResult
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.accumulator import Accumulator, Window


class Looping(Mode):
    """What those two share."""

    def loop(self, job: Job) -> InOneStep:
        """The loop over the window's sub-batches."""
        raise NotImplementedError

    def gradient(self, job: Job) -> tuple[GradResult, Forward]:
        state = job.state()
        return self.loop(job).run(state)

    def add(
        self, accumulator: Accumulator, entry: layout.Entry, grads: Tree, forward: Forward
    ) -> Added:
        if not (summed := forward.summed):  # The train step has taken the gradient by itself.
            return super().add(accumulator, entry, grads, forward)
        window = Window(summed.state, grads, True, accumulator.meter.read(grads))
        judged = Judged(summed.causes, summed.norms, summed.losses, summed.part_norms)
        return Added(window, summed.weight, judged, summed.group_norms, forward.parts)


class InStep(Looping):
    """Each batch is split into sub-batches."""

    NAME = "in_step"

    @property
    def sub_batches_per_step(self) -> int:
        return self.length

    def loop(self, job: Job) -> InOneStep:
        split = job.gradient._split()
        return InOneStep(split, job.accumulator(), job.weighing, job.call, job.hparams)

    def summaries(self, before: layout.Entry, after: layout.Entry) -> dict[str, jax.Array]:
        dropped = after.ledger.skipped_sub_batches - before.ledger.skipped_sub_batches
        return {"dropped_sub_batches": dropped}


class WholeWindows(Looping):
    """The train program gives each step several batches, and so decides the window's length."""

    NAME = "whole_windows"
    DRAWS_BATCHES = True
    ON_ANOMALY = "replace"
    STORES = (layout.WHOLE_KEY,)

    @property
    def accumulates(self) -> bool:
        return True

    def loop(self, job: Job) -> InOneStep:
        call = job.call
        if not isinstance(call.inputs, Batches):  # Auto-sharding traces one batch.
            call = call._replace(inputs=Batches((call.inputs,)))
        accumulator = job.accumulator().of_length(len(call.inputs.each))
        return OfBatches(Split(gradient=job.gradient), accumulator, job.weighing, call, job.hparams)

    def summaries(self, before: layout.Entry, after: layout.Entry) -> dict[str, jax.Array]:
        assert after.tokens
        return {"tokens_seen": after.tokens.millions * 1e6 + after.tokens.rest}
