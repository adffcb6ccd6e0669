"""Running the accumulator's loop over Pax's loss function, inside one train step."""

from typing import Any

import jax
import jax.numpy as jnp
from paxml import sgf
from praxis import base_layer

from paxclip.learners import (
    _forward_state,
    _merge,
    _mismatches,
    _sharding,
    _summaries,
    _survey,
    _train_step,
)
from paxclip.learners._forward_state import ForwardState, Merged
from paxclip.learners._handover import Forward
from paxclip.learners._train_step import GradCall
from paxclip.learners._weighing import Weighing
from paxclip.optimizers._pax import (
    Accumulator,
    Loop,
    PassFn,
    StageState,
    SubBatch,
    Summed,
    Tree,
    batches,
    replicas,
    roles,
    trees,
)


class InStep:
    """One call of `SubBatchGradient`. `hparams` describes the variables, where that is known."""

    def __init__(
        self,
        gradient: Any,
        accumulator: Accumulator,
        weighing: Weighing,
        call: GradCall,
        hparams: Tree,
    ) -> None:
        self._gradient, self._accumulator, self._weighing = gradient, accumulator, weighing
        self._call, self._hparams = call, hparams
        self._forward_state = ForwardState.classified(call, hparams)
        self._own_hparams = hparams and trees.restrict(hparams, call.with_grad)
        self._weights = roles.without_fp8(call.with_grad, self._own_hparams)

    def run(self, state: StageState | None) -> tuple[Any, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        state = self._accumulator.init(self._weights) if state is None else state
        inputs = self._call.inputs
        if base_layer.is_running_under_pmap():
            # Pax has scaled each replica's loss to a partial one, and sums the gradients itself.
            summed = self._loop(self._pass, inputs, state, base_layer.PMAP_PARALLEL_AXIS_NAME)
        elif self._gradient.sum_locally and not _sharding.current_mesh().empty:
            summed = self._loop_on_each_replica(state)
        else:
            summed = self._loop(self._pass, inputs, state, None)
        forward = Forward(
            state=ForwardState.of(self._call),
            updated_vars=summed.mutable,
            summed=summed,
            knew_variables=self._hparams is not None,
        )
        return self._as_pax_result(summed, state), forward

    def _loop(self, pass_fn: PassFn, inputs: Tree, state: StageState, axis: str | None) -> Summed:
        loop = Loop(
            accumulator=self._accumulator, axis_name=axis, sum_locally=self._gradient.sum_locally
        )
        merged = Merged(self._forward_state.start, kept=jnp.zeros((), jnp.int32))
        summed = loop(
            pass_fn, inputs, params=self._weights, state=state, key=self._call.key, mutable=merged
        )
        return summed._replace(mutable=summed.mutable.values)

    def _pass(self, inputs: Tree, key: jax.Array | None, merged: Merged) -> SubBatch:
        no_grad = _forward_state.placed(self._forward_state.seen(merged), self._call.no_grad)
        call = self._call._replace(no_grad=no_grad, inputs=inputs, key=key)
        gradient = self._gradient.per_sub_batch or sgf.StandardGradient()
        with _survey.watching() as survey:
            (_, aux), grads = call.run(gradient.grad_fn)
        if (outputs := _train_step.outputs_of(aux)) is None:
            raise ValueError(
                "SubBatchGradient needs the outputs of Pax's own loss function: for another, use "
                "paxclip.optimizers.accumulate_value_and_grad."
            )
        grads = _train_step.without_empty_replica(aux, grads)
        weight = self._weighing.weight(aux, survey)
        if self._gradient.num_sub_batches > 1:
            found = _mismatches.of_pass(
                survey,
                self._forward_state.variables,
                self._weighing,
                has_weight=weight is not None,
                across_steps=False,
            )
            _mismatches.warn(found)
        weight = jnp.ones(()) if weight is None else weight
        fp8 = self._own_hparams and roles.only_fp8(grads, self._own_hparams)
        return SubBatch(
            grads=roles.without_fp8(grads, self._own_hparams),
            weight=weight,
            loss=outputs.loss,
            outputs=_merge.PassOutputs(weight, outputs._replace(updated_vars={}), fp8),
            mutable=self._forward_state.merge(merged, outputs.updated_vars),
        )

    def _loop_on_each_replica(self, state: StageState) -> Summed:
        """Sums on each replica of a mesh, and all-reduces the gradient once at the end."""

        def one_replica(inputs: Tree) -> tuple[Any, Any]:
            pass_fn = replicas.as_partial(self._pass, replicas.AXIS)
            summed = self._loop(pass_fn, inputs, state, replicas.AXIS)
            mean = jax.lax.psum(summed.mean, replicas.AXIS)
            own = (summed.mutable, summed.outputs)
            return summed._replace(mean=mean, mutable=None, outputs=None), own

        with _sharding.replicas_apart(self._gradient.replica_axis) as mesh:
            summed, (values, outputs) = replicas.over_replicas(
                one_replica, self._call.inputs, mesh, replicas.AXIS, self._gradient.num_sub_batches
            )
        hparams = self._hparams and {name: self._hparams[name] for name in values}
        values = _merge.replica_states(values, self._forward_state.start, hparams)
        return Summed(*summed)._replace(mutable=values, outputs=outputs)

    def _as_pax_result(self, summed: Summed, before: StageState) -> Any:
        # Under pmap, Pax has gathered all replicas' per-example outputs.
        rows = batches.check_rows(self._call.inputs, 1) * _train_step.num_replicas()
        outputs, fp8 = _merge.reduced(summed.outputs, summed.kept, rows, self._gradient.counts)
        old, new = map(self._accumulator.rules.ledger, (before, summed.state))
        dropped = _summaries.dropped(new.skipped_sub_batches - old.skipped_sub_batches)
        outputs = outputs._replace(
            loss=summed.loss, updated_vars=summed.mutable, summaries=outputs.summaries | dropped
        )
        others = self._call.with_grad if fp8 is None else trees.merge(fp8, self._call.with_grad)
        grads = trees.merge(trees.with_gradients(self._weights, summed.mean), others)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=summed.weight)
        return (summed.loss, aux), grads
