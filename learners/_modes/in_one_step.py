"""Adding up a whole window inside one train step: a batch's sub-batches, or several batches."""

import dataclasses
from collections.abc import Sequence

from paxml import sgf

from paxclip.learners._modes.job import Job
from paxclip.learners._stock import train_step
from paxclip.learners._stock.forward_state import ForwardState
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradResult
from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._window import whole_loss
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.reducers import Reducer


@dataclasses.dataclass
class InOneStep:
    """One window. The fields after `batches` are those of `SubBatchGradient`."""

    job: Job
    """Its `gradient` takes one sub-batch's, and its inputs are one of the input's batches."""
    accumulator: Accumulator
    replicas: Replicas | None
    """Those of a mesh, which exchange the gradient once where the loss allows it."""
    batches: Sequence[Tree] = ()
    """The sub-batches of a whole window. Without them, the job's batch is split."""
    counts: Sequence[str] = ("(^|/)num_",)
    group_size: int = 1

    def __post_init__(self) -> None:
        self._loop = Loop(
            accumulator=self.accumulator,
            # Under pmap, Pax sums the replicas' gradients itself.
            axes=placement.as_axes(train_step.replica_axis()),
            group_size=self.group_size,
            tiling=self.job.weighing.tiling,
            has_spares=bool(self.batches),
        ).with_rules(shows_skipped=not self.batches)

    def run(self, state: StageState | None) -> tuple[GradResult, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        job, weights = self.job, self.job.call.with_grad
        summed, aux, fp8 = self._add(self.accumulator.init(weights) if state is None else state)
        forward = Forward(
            outputs=train_step.outputs_of(aux),
            state=ForwardState.of(job.call),
            summed=summed,
            knew_variables=job.hparams is not None,
            parts=self.accumulator.meter.blank(weights).parts,
        )
        grads = job.fp8().placed(trees.with_gradients(weights, summed.mean), fp8)
        return ((summed.loss, aux), grads), forward

    def planned(self) -> tuple[whole_loss.WholeLoss, Plan]:
        """The big batch's loss, and its plan."""

        def in_runs(batch: Arrays, size: int) -> whole_loss.WholeLoss:
            in_groups = dataclasses.replace(self._loop, group_size=size)
            return self.job.whole_loss(in_groups, batch, self.replicas, run=size)

        if self.batches:
            return whole_loss.stacked(list(map(train_step.arrays_with_rows, self.batches)), in_runs)
        batch = train_step.arrays_with_rows(self.job.call.inputs)
        whole = self.job.whole_loss(self._loop, batch, self.replicas)
        return whole, whole.plan()

    def _add(self, state: StageState) -> tuple[Summed, sgf.GradAuxInfo, Arrays]:
        """The big batch's gradient, outputs and next FP8 scales, from the loss's plan."""
        whole, plan = self.planned()
        done = whole.window(plan, self.job.weighing.max_passes)(state)
        summed, outputs = done.summed, whole.own_outputs(plan, done)
        if outputs.aux is None:
            raise ValueError(train_step.NOT_PAXS_LOSS)
        fp8 = done.next_values
        if train_step.replica_axis():  # Pax adds the replicas' own maxima up.
            fp8 = list(map(Reducer(summed.was_added).maximum, summed.outputs.next_values))
        paxs = outputs.aux._replace(updated_vars=outputs.mutable, per_example=outputs.per_example)
        aux = sgf.GradAuxInfo(aux_info=tuple(paxs), loss_weight=summed.weight)
        return summed, self.job.gradient.process_aux_info(aux), fp8
