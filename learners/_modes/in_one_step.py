"""Adding up a whole window inside one train step: a batch's sub-batches, or several batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes import loss, merge, one_batch
from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import forward_state, sharding, train_step
from paxclip.learners._stock.forward_state import ForwardState, Merged
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradCall, GradResult, Outputs
from paxclip.optimizers._base import exchange, placement, replicas, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._window import batches, whole_loss
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.plain import Pass, PlainWindow
from paxclip.optimizers._window.reducers import Reducer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """The fields of `SubBatchGradient`. `gradient` takes one sub-batch's."""

    gradient: sgf.BaseStochasticGradient
    sum_locally: bool = False
    replica_axis: str = "replica"
    counts: Sequence[str] = ("(^|/)num_",)
    group_size: int = 1


class _Done(NamedTuple):
    summed: Summed
    outputs: Outputs
    next_values: Arrays
    """Those of the FP8 scales."""


class InOneStep:
    """One call of `grad_fn` on one batch. `hparams` describes the variables, if that is known."""

    def __init__(
        self,
        split: Split,
        accumulator: Accumulator,
        weighing: Weighing,
        call: GradCall,
        hparams: Tree,
    ) -> None:
        self._split, self._accumulator, self._weighing = split, accumulator, weighing
        self._call, self._hparams = call, hparams
        self._own_hparams = hparams and trees.restrict(hparams, call.with_grad)
        self._fp8 = loss.overwritten(call, self._own_hparams)
        is_on_mesh = not train_step.replica_axis() and not sharding.current_mesh().empty
        self._folded_axes = (replicas.AXIS,) if split.sum_locally and is_on_mesh else ()

    def run(self, state: StageState | None) -> tuple[GradResult, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        weights = self._call.with_grad
        state = self._accumulator.init(weights) if state is None else state
        is_split = self._weighing.exact and self._accumulator.rules.length != 1
        summed, outputs, fp8 = self._exact(state) if is_split else self._plain(state)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=summed.weight)
        aux = self._split.gradient.process_aux_info(aux) if is_split else aux
        forward = Forward(
            state=ForwardState.of(self._call),
            updated_vars=train_step.required_outputs(aux).updated_vars,
            summed=summed,
            knew_variables=self._hparams is not None,
            parts=self._accumulator.meter.blank(weights).parts,
        )
        grads = self._fp8.placed(trees.with_gradients(weights, summed.mean), fp8)
        return ((summed.loss, aux), grads), forward

    def planned(self, inputs: Tree = None) -> tuple[whole_loss.WholeLoss, Plan]:
        """The big batch's loss, and its plan. `inputs` are one replica's, under `sum_locally`."""
        loop = self._loop()
        batch = loss.with_rows(self._call.inputs if inputs is None else inputs)
        whole = loss.whole(
            self._call,
            self._weighing,
            self._own_hparams,
            sub_batch_rows=loop.rows_of(batch),
            loop=loop,
            batch=list(map(jnp.asarray, batch)),
            is_folded=bool(self._folded_axes),
        )
        return whole, whole.plan()

    def _loop(self, *, has_spares: bool = False) -> Loop:
        loop = Loop(
            accumulator=self._accumulator,
            # Under pmap, Pax sums the replicas' gradients itself.
            axes=self._folded_axes or placement.as_axes(train_step.replica_axis()),
            sum_locally=self._split.sum_locally,
            group_size=self._split.group_size,
            has_spares=has_spares,
        )
        return loop.with_rules(shows_skipped=not has_spares)

    def _to_cut(self) -> tuple[Tree, int]:
        """What the loop cuts into sub-batches under `exact=False`, and how many rows that holds."""
        return self._call.inputs, train_step.rows_of(self._call.inputs)

    def _as_batch(self, piece: Tree) -> Tree:
        """One piece of that, as the model takes it."""
        return piece

    def _on_replicas(
        self, function: Callable[[Tree], tuple[Summed, Tree]], inputs: Tree
    ) -> tuple[Summed, Tree]:
        """Under `sum_locally`, sums on each replica of the mesh, and all-reduces once at the end.

        The second result of `function` gains a first axis, for the replicas that summed apart.
        """

        def one_replica(inputs: Tree, _: None = None) -> tuple[Summed, Tree]:
            summed, own = function(inputs)
            mean = exchange.total(summed.mean, self._folded_axes)
            common = summed._replace(mean=mean, mutable=None, outputs=None)
            return common, jax.tree.map(lambda x: jnp.expand_dims(x, 0), own)

        if not self._folded_axes:
            return one_replica(inputs)
        with sharding.replicas_apart(self._split.replica_axis) as apart:
            loop = self._loop()
            batches.check_rows(inputs, loop.length, apart.count, loop.group_size)
            return apart.run(one_replica, inputs)

    def _exact(self, state: StageState) -> _Done:
        """The big batch's gradient and outputs, from the loss's plan."""

        def add_up(inputs: Tree) -> tuple[Summed, Tree]:
            whole, plan = self.planned(inputs)
            done = whole.window(plan, self._weighing.max_passes)(state)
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

        summed, by_replica = self._on_replicas(add_up, self._call.inputs)
        return _Done(summed, *jax.tree.map(lambda x: x[0], by_replica))

    def _plain(self, state: StageState) -> _Done:
        """The weighted mean of the sub-batches' own gradients and outputs."""
        call, loop = self._call, self._loop()
        variables = (
            ForwardState.classified(call, self._hparams)
            if loop.length > 1
            else ForwardState.of(call)
        )

        def run(inputs: Tree, key: jax.Array | None, merged: Merged) -> Pass:
            no_grad = forward_state.placed(variables.seen(merged), call.no_grad)
            own = call._replace(no_grad=no_grad, inputs=self._as_batch(inputs), key=key)
            mean = one_batch.mean_of(own, self._weighing, self._hparams, loop.length)
            gradient = self._split.gradient
            (_, aux), grads, weight = one_batch.weighed(gradient, own, self._weighing, mean)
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

        to_cut, rows = self._to_cut()
        summed, (values, weights, stacked, fp8) = self._on_replicas(add_up, to_cut)
        if self._folded_axes:
            flags = self._hparams and {name: self._hparams[name] for name in values}
            values = merge.replica_states(values, variables.start, flags)
        else:
            values = jax.tree.map(lambda x: x[0], values)
        rows *= train_step.num_replicas()  # Pax has gathered all replicas' per-example outputs.
        outputs = merge.reduced(stacked, weights, summed.kept, rows, loop, self._split.counts)
        outputs = outputs._replace(loss=summed.loss, updated_vars=values)
        return _Done(summed, outputs, [scale[0] for scale in fp8])

    def _scaled(self, grads: Tree, factor: jax.Array) -> Tree:
        """Pax's gradient function takes no cotangent, so its result is scaled."""
        leaves = [trees.widen(leaf) * factor for leaf in trees.gradients(grads)]
        return self._fp8.placed(trees.with_gradients(grads, leaves), self._fp8.picked(grads))


class OfBatches(InOneStep):
    """The same where the call's inputs are several batches, each of which is a sub-batch."""

    def __init__(
        self,
        split: Split,
        accumulator: Accumulator,
        weighing: Weighing,
        call: GradCall,
        hparams: Tree,
    ) -> None:
        self._batches = call.inputs.each
        super().__init__(
            split, accumulator, weighing, call._replace(inputs=self._batches[0]), hparams
        )

    def planned(self, inputs: Tree = None) -> tuple[whole_loss.WholeLoss, Plan]:
        loop, rows = self._loop(), train_step.rows_of(self._call.inputs)
        given = (self._call, self._weighing, self._own_hparams)

        def in_runs(batch: Arrays, size: int) -> whole_loss.WholeLoss:
            in_groups = dataclasses.replace(loop, group_size=size)
            return loss.whole(*given, sub_batch_rows=rows, run=size, loop=in_groups, batch=batch)

        return whole_loss.stacked(list(map(loss.with_rows, self._batches)), in_runs)

    def _loop(self, *, has_spares: bool = True) -> Loop:
        return super()._loop(has_spares=has_spares)

    def _to_cut(self) -> tuple[Tree, int]:
        """Each batch stands as one row, so that its arrays may have any shapes."""
        rows = train_step.rows_of(self._call.inputs) * len(self._batches)
        return jax.tree.map(lambda *x: jnp.stack(x), *self._batches), rows

    def _as_batch(self, piece: Tree) -> Tree:
        return jax.tree.map(lambda x: x[0], piece)
