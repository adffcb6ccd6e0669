"""Adding up a whole window inside one train step: a batch's sub-batches, or several batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes import loss, merge, one_batch
from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import forward_state, sharding, train_step
from paxclip.learners._stock.forward_state import ForwardState, Merged
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradCall, Outputs
from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import roles
from paxclip.optimizers._window import replicas, whole_loss
from paxclip.optimizers._window.accumulator import Accumulator, SubBatch
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.reducers import Reducer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """The fields of `SubBatchGradient`. `gradient` takes one sub-batch's."""

    gradient: Any
    sum_locally: bool = False
    replica_axis: str = "replica"
    counts: Sequence[str] = ("(^|/)num_",)
    group_size: int = 1


class _Done(NamedTuple):
    summed: Summed
    outputs: Outputs
    grads: Tree
    """With the next values of the FP8 scales in their places."""
    parts: Sequence[Any]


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
        self._weights = roles.without_fp8(call.with_grad, self._own_hparams)
        is_on_mesh = not train_step.replica_axis() and not sharding.current_mesh().empty
        self._is_folded = split.sum_locally and is_on_mesh

    def run(self, state: StageState | None) -> tuple[Any, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        state = self._accumulator.init(self._weights) if state is None else state
        is_split = self._weighing.exact and self._accumulator.rules.length != 1
        summed, outputs, grads, parts = self._exact(state) if is_split else self._inexact(state)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=summed.weight)
        aux = self._split.gradient.process_aux_info(aux) if is_split else aux
        forward = Forward(
            state=ForwardState.of(self._call),
            updated_vars=train_step.required_outputs(aux).updated_vars,
            summed=summed,
            knew_variables=self._hparams is not None,
            parts=parts,
        )
        return ((summed.loss, aux), grads), forward

    def planned(self, inputs: Tree = None) -> tuple[whole_loss.WholeLoss, Any]:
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
            is_folded=self._is_folded,
        )
        return whole, whole.plan()

    def _loop(self, *, has_spares: bool = False) -> Loop:
        loop = Loop(
            accumulator=self._accumulator,
            # Under pmap, Pax sums the replicas' gradients itself.
            axes=placement.as_axes(replicas.AXIS if self._is_folded else train_step.replica_axis()),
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

    def _on_replicas(self, function: Callable[[Tree], tuple[Summed, Tree]]) -> tuple[Summed, Tree]:
        """Sums on each replica of a mesh, and all-reduces the gradient once at the end.

        The second result of `function` gains a first axis, for the replicas.
        """

        def one_replica(inputs: Tree) -> tuple[Summed, Tree]:
            summed, own = function(inputs)
            mean = jax.lax.psum(summed.mean, replicas.AXIS)
            return summed._replace(mean=mean, mutable=None, outputs=None, sums=None), own

        with sharding.replicas_apart(self._split.replica_axis) as mesh:
            inputs, loop = self._call.inputs, self._loop()
            summed, own = replicas.over_replicas(one_replica, inputs, mesh, replicas.AXIS, loop)
        return summed, own

    def _exact(self, state: StageState) -> _Done:
        """The big batch's gradient and outputs, from the loss's plan."""
        parts: list[Any] = []

        def add_up(inputs: Tree) -> tuple[Summed, Tree]:
            whole, plan = self.planned(inputs)
            done = whole.window(plan, self._weighing.max_passes)(state)
            summed, found = done.summed, whole.own_outputs(plan, done)
            if found.aux is None:
                raise ValueError(train_step.NOT_PAXS_LOSS)
            parts.extend(whole.loop.accumulator.meter.blank(whole.weights).parts)
            fp8 = done.next_values
            if train_step.replica_axis():  # Pax adds the replicas' own maxima up.
                fp8 = list(map(Reducer(summed.was_added).maximum, summed.outputs.next_values))
            return summed, (found.aux._replace(updated_vars=found.mutable), fp8)

        if self._is_folded:
            summed, own = self._on_replicas(add_up)
            outputs, fp8 = jax.tree.map(lambda x: x[0], own)
        else:
            summed, (outputs, fp8) = add_up(self._call.inputs)
        grads = trees.with_gradients(self._call.with_grad, summed.mean)
        if fp8:
            scales = trees.with_gradients(roles.only_fp8(grads, self._own_hparams), fp8)
            grads = trees.merge(scales, grads)
        return _Done(summed, outputs, grads, parts)

    def _inexact(self, state: StageState) -> _Done:
        """The weighted mean of the sub-batches' own gradients and outputs."""
        call, loop, hparams = self._call, self._loop(), self._own_hparams
        variables = (
            ForwardState.classified(call, self._hparams)
            if loop.length > 1
            else ForwardState.of(call)
        )

        def one_pass(inputs: Tree, key: jax.Array | None, merged: Merged) -> SubBatch:
            no_grad = forward_state.placed(variables.seen(merged), call.no_grad)
            own = call._replace(no_grad=no_grad, inputs=self._as_batch(inputs), key=key)
            mean = one_batch.mean_of(own, self._weighing, self._hparams, loop.length)
            gradient = self._split.gradient
            (_, aux), grads, weight = one_batch.weighed(gradient, own, self._weighing, mean)
            outputs = train_step.required_outputs(aux)
            fp8 = hparams and roles.only_fp8(grads, hparams)
            return SubBatch(
                grads=roles.without_fp8(grads, hparams),
                weight=weight,
                loss=outputs.loss,
                outputs=merge.PassOutputs(weight, outputs._replace(updated_vars={}), fp8),
                mutable=variables.merge(merged, outputs.updated_vars),
            )

        def add_up(inputs: Tree) -> tuple[Summed, Tree]:
            # Under pmap, Pax has scaled each replica's loss to a partial one already.
            pass_fn = replicas.as_partial(one_pass, loop.axes) if self._is_folded else one_pass
            merged = Merged(variables.start, kept=jnp.zeros((), jnp.int32))
            summed = loop(
                pass_fn, inputs, params=self._weights, state=state, key=call.key, mutable=merged
            )
            return summed, (summed.mutable.values, summed.outputs)

        to_cut, rows = self._to_cut()
        if self._is_folded:
            summed, (values, stacked) = self._on_replicas(add_up)
            flags = self._hparams and {name: self._hparams[name] for name in values}
            values = merge.replica_states(values, variables.start, flags)
        else:
            summed, (values, stacked) = add_up(to_cut)
        rows *= train_step.num_replicas()  # Pax has gathered all replicas' per-example outputs.
        outputs, fp8 = merge.reduced(stacked, summed.kept, rows, loop, self._split.counts)
        others = call.with_grad if fp8 is None else trees.merge(fp8, call.with_grad)
        return _Done(
            summed,
            outputs._replace(loss=summed.loss, updated_vars=values),
            trees.merge(trees.with_gradients(self._weights, summed.mean), others),
            self._accumulator.meter.blank(self._weights).parts,
        )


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

    def planned(self, inputs: Tree = None) -> tuple[whole_loss.WholeLoss, Any]:
        loop, rows = self._loop(), train_step.rows_of(self._call.inputs)
        given = (self._call, self._weighing, self._own_hparams)

        def in_runs(batch: list[Any], size: int) -> whole_loss.WholeLoss:
            own = dataclasses.replace(loop, group_size=size)
            return loss.whole(*given, sub_batch_rows=rows, run=size, loop=own, batch=batch)

        return whole_loss.stacked(list(map(loss.with_rows, self._batches)), in_runs)

    def _loop(self, *, has_spares: bool = True) -> Loop:
        return super()._loop(has_spares=has_spares)

    def _to_cut(self) -> tuple[Tree, int]:
        """Each batch stands as one row, so that its arrays may have any shapes."""
        rows = train_step.rows_of(self._call.inputs) * len(self._batches)
        return jax.tree.map(lambda *x: jnp.stack(x), *self._batches), rows

    def _as_batch(self, piece: Tree) -> Tree:
        return jax.tree.map(lambda x: x[0], piece)
