"""Adding up a whole window inside one train step: a batch's sub-batches, or several batches."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes import merge
from paxclip.learners._modes.job import Job
from paxclip.learners._stock import forward_state, sharding, train_step
from paxclip.learners._stock.forward_state import ForwardState, Merged
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradResult, Outputs
from paxclip.optimizers._base import exchange, placement, replicas, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._window import batches, whole_loss
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.plain import Pass, PlainWindow
from paxclip.optimizers._window.reducers import Reducer


@dataclasses.dataclass
class InOneStep:
    """One window. The fields after `batches` are those of `SubBatchGradient`."""

    job: Job
    """Its `gradient` takes one sub-batch's, and its inputs are one of the input's batches."""
    accumulator: Accumulator
    batches: Sequence[Tree] = ()
    """The sub-batches of a whole window. Without them, the job's batch is split."""
    sum_locally: bool = False
    replica_axis: str = "replica"
    counts: Sequence[str] = ("(^|/)num_",)
    group_size: int = 1

    def __post_init__(self) -> None:
        pmap_axis = train_step.replica_axis()
        is_on_mesh = not pmap_axis and not sharding.current_mesh().empty
        self._folded_axes = (replicas.AXIS,) if self.sum_locally and is_on_mesh else ()
        self._fp8 = self.job.fp8()
        self._loop = Loop(
            accumulator=self.accumulator,
            # Under pmap, Pax sums the replicas' gradients itself.
            axes=self._folded_axes or placement.as_axes(pmap_axis),
            group_size=self.group_size,
            has_spares=bool(self.batches),
        ).with_rules(shows_skipped=not self.batches)

    def run(self, state: StageState | None) -> tuple[GradResult, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        job, weights = self.job, self.job.call.with_grad
        state = self.accumulator.init(weights) if state is None else state
        is_split = job.weighing.exact and self._loop.length != 1
        summed, outputs, fp8 = self._exact(state) if is_split else self._plain(state)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=summed.weight)
        aux = job.gradient.process_aux_info(aux) if is_split else aux
        forward = Forward(
            state=ForwardState.of(job.call),
            updated_vars=train_step.required_outputs(aux).updated_vars,
            summed=summed,
            knew_variables=job.hparams is not None,
            parts=self.accumulator.meter.blank(weights).parts,
        )
        grads = self._fp8.placed(trees.with_gradients(weights, summed.mean), fp8)
        return ((summed.loss, aux), grads), forward

    def planned(self, inputs: Tree = None) -> tuple[whole_loss.WholeLoss, Plan]:
        """The big batch's loss, and its plan. `inputs` are one replica's, under `sum_locally`."""

        def in_runs(batch: Arrays, size: int) -> whole_loss.WholeLoss:
            in_groups = dataclasses.replace(self._loop, group_size=size)
            return self.job.whole_loss(in_groups, batch, run=size)

        if self.batches:
            return whole_loss.stacked(list(map(train_step.arrays_with_rows, self.batches)), in_runs)
        batch = train_step.arrays_with_rows(self.job.call.inputs if inputs is None else inputs)
        whole = self.job.whole_loss(self._loop, batch, is_folded=bool(self._folded_axes))
        return whole, whole.plan()

    def _on_replicas(
        self, function: Callable[[Tree], tuple[Summed, Tree]], inputs: Tree
    ) -> tuple[Summed, Tree]:
        """Under `sum_locally`, sums on each replica of the mesh, and all-reduces once at the end.

        The second result of `function` gains a first axis, for the replicas that summed apart.
        """

        def one_replica(inputs: Tree, _: None = None) -> tuple[Summed, Tree]:
            summed, local = function(inputs)
            mean = exchange.total(summed.mean, self._folded_axes)
            common = summed._replace(mean=mean, mutable=None, outputs=None)
            return common, jax.tree.map(lambda x: jnp.expand_dims(x, 0), local)

        if not self._folded_axes:
            return one_replica(inputs)
        with sharding.replicas_apart(self.replica_axis) as apart:
            batches.check_rows(inputs, self._loop.length, apart.count, self.group_size)
            return apart.run(one_replica, inputs)

    def _exact(self, state: StageState) -> tuple[Summed, Outputs, Arrays]:
        """The big batch's gradient, outputs and next FP8 scales, from the loss's plan."""

        def add_up(inputs: Tree) -> tuple[Summed, Tree]:
            whole, plan = self.planned(inputs)
            done = whole.window(plan, self.job.weighing.max_passes)(state)
            summed, outputs = done.summed, whole.own_outputs(plan, done)
            if outputs.aux is None:
                raise ValueError(train_step.NOT_PAXS_LOSS)
            fp8 = done.next_values
            if train_step.replica_axis():  # Pax adds the replicas' own maxima up.
                fp8 = list(map(Reducer(summed.was_added).maximum, summed.outputs.next_values))
            paxs = outputs.aux._replace(
                updated_vars=outputs.mutable, per_example=outputs.per_example
            )
            return summed, (paxs, fp8)

        summed, by_replica = self._on_replicas(add_up, self.job.call.inputs)
        outputs, fp8 = _first(by_replica)
        return summed, outputs, fp8

    def _plain(self, state: StageState) -> tuple[Summed, Outputs, Arrays]:
        """The same from the weighted mean of the sub-batches' own."""
        call, hparams, loop = self.job.call, self.job.hparams, self._loop
        variables = ForwardState.classified(call, hparams if loop.length > 1 else None)

        def run(piece: Tree, key: jax.Array | None, merged: Merged) -> Pass:
            no_grad = forward_state.placed(variables.seen(merged), call.no_grad)
            inputs = _first(piece) if self.batches else piece
            job = self.job._replace(call=call._replace(no_grad=no_grad, inputs=inputs, key=key))
            ((_, aux), grads), weight = job.weighed(job.mean(loop.length))
            outputs = train_step.required_outputs(aux)
            return Pass(
                loss=outputs.loss,
                weight=weight,
                outputs=outputs._replace(updated_vars={}),
                mutable=variables.merge(merged, outputs.updated_vars),
                gradient=lambda factor: grads if factor is None else self._scaled(grads, factor),
            )

        def add_up(inputs: Tree) -> tuple[Summed, Tree]:
            # Under pmap, Pax has weighed the replicas already.
            window = PlainWindow(
                loop=loop, weights=call.with_grad, overwritten=self._fp8, axes=self._folded_axes
            )
            start = Merged(variables.start, kept=jnp.zeros((), jnp.int32))
            summed, *stacked = window(run, inputs, state=state, key=call.key, mutable=start)
            return summed, (summed.mutable.values, *stacked)

        # Pax has gathered all replicas' per-example outputs.
        to_cut, rows = call.inputs, train_step.rows_of(call.inputs) * train_step.num_replicas()
        if self.batches:  # Each stands as one row, so that its arrays may have any shapes.
            to_cut, rows = jax.tree.map(lambda *x: jnp.stack(x), *self.batches), rows * loop.length
        summed, (values, weights, stacked, fp8) = self._on_replicas(add_up, to_cut)
        if self._folded_axes:
            flags = hparams and {name: hparams[name] for name in values}
            values = merge.replica_states(values, variables.start, flags)
        else:
            values = _first(values)
        outputs = merge.reduced(stacked, weights, summed.kept, rows, loop, self.counts)
        return summed, outputs._replace(loss=summed.loss, updated_vars=values), _first(fp8)

    def _scaled(self, grads: Tree, factor: jax.Array) -> Tree:
        """Pax's gradient function takes no cotangent, so its result is scaled."""
        leaves = [trees.widen(leaf) * factor for leaf in trees.gradients(grads)]
        return self._fp8.placed(trees.with_gradients(grads, leaves), self._fp8.picked(grads))


def _first(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], tree)
