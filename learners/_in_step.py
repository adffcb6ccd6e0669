"""Running the accumulator's loop over Pax's loss function, inside one train step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from paxml import sgf
from praxis import base_layer

from paxclip.learners import (
    _forward_state,
    _merge,
    _mismatches,
    _outline,
    _sharding,
    _summaries,
    _terms,
    _train_step,
)
from paxclip.learners._forward_state import ForwardState, Merged
from paxclip.learners._handover import Forward
from paxclip.learners._train_step import GradCall
from paxclip.learners._weighing import Weighing
from paxclip.optimizers._pax import (
    Accumulator,
    Loop,
    Objective,
    Parts,
    StageState,
    SubBatch,
    Summed,
    Tree,
    TwoPasses,
    batches,
    replicas,
    roles,
    trees,
)

_Values = dict[str, jax.Array]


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
        under_pmap, mesh = base_layer.is_running_under_pmap(), _sharding.current_mesh()
        self._on_each_replica = gradient.sum_locally and not under_pmap and not mesh.empty
        apart = mesh.shape.get(gradient.replica_axis, 1) if self._on_each_replica else 1
        self._outline = _outline.of(gradient, call, weighing, apart)

    def run(self, state: StageState | None) -> tuple[Any, Forward]:
        """Returns Pax's `((loss, aux), grads)`, and the window for `update_states` to close."""
        state = self._accumulator.init(self._weights) if state is None else state
        if self._gradient.num_sub_batches > 1:
            outline, variables = self._outline, self._forward_state.variables
            found = _mismatches.of_pass(
                outline.survey,
                variables,
                self._weighing,
                has_weight=outline.has_weight,
                outline=outline,
            )
            _mismatches.warn(found)
        if self._on_each_replica:
            summed, exact = self._sum_on_each_replica(state)
        else:  # Under pmap, Pax sums the replicas' gradients itself.
            under_pmap = base_layer.is_running_under_pmap()
            axis = base_layer.PMAP_PARALLEL_AXIS_NAME if under_pmap else None
            summed, exact = self._sum(self._call.inputs, state, axis)
        forward = Forward(
            state=ForwardState.of(self._call),
            updated_vars=summed.mutable,
            summed=summed,
            knew_variables=self._hparams is not None,
        )
        return self._as_pax_result(summed, exact, state), forward

    def _loop(self, axis: str | None) -> Loop:
        return Loop(
            accumulator=self._accumulator,
            axis_name=axis,
            sum_locally=self._gradient.sum_locally,
            group_size=self._outline.group_size,
            shows_skipped=True,
        )

    def _sum(self, inputs: Tree, state: StageState, axis: str | None) -> tuple[Summed, _Values]:
        """Returns the window, and the values of the scalars that are no weighted means."""
        loop, key, loss = self._loop(axis), self._call.key, self._outline.loss
        merged = Merged(self._forward_state.start, kept=jnp.zeros((), jnp.int32))
        if loss is None:
            # Under pmap, Pax has scaled each replica's loss to a partial one already.
            pass_fn = replicas.as_partial(self._pass, axis) if axis == replicas.AXIS else self._pass
            summed = loop(
                pass_fn, inputs, params=self._weights, state=state, key=key, mutable=merged
            )
            return summed._replace(mutable=summed.mutable.values), {}

        def combine(weights: Tree, whole: Parts) -> tuple[jax.Array, _Values]:
            call = self._call._replace(with_grad=trees.merge(weights, self._call.with_grad))
            return loss.combine(call.variables(base_layer.PARAMS), whole)

        summed, _, exact = TwoPasses(
            loop=loop,
            parts_fn=functools.partial(self._parts_pass, loss.parts),
            combine=combine,
            params=self._weights,
            batch=inputs,
            key=key,
        )(state, merged)
        return summed._replace(mutable=summed.mutable.values), exact

    def _pass(self, inputs: Tree, key: jax.Array | None, merged: Merged) -> SubBatch:
        """Differentiates a sub-batch's own loss."""
        call = self._sub_call(inputs, key, merged)
        if self._gradient.num_sub_batches > 1:
            call = _mismatches.watching_weight(call, self._weighing)
        aux, grads, weight = self._differentiate(call)
        return self._sub_batch(aux, _train_step.without_empty_replica(aux, grads), weight, merged)

    def _parts_pass(
        self,
        parts_of: Callable[[_terms.Returned], Parts],
        inputs: Tree,
        key: jax.Array | None,
        merged: Merged,
        objective: Objective | None,
    ) -> tuple[Parts, SubBatch]:
        """Returns a sub-batch's parts, and the gradient of `objective` if there is one."""

        def loss_fn(*args: Any) -> tuple[Any, Any]:
            with _terms.capturing() as returned:
                _, aux = self._call.loss_fn(*args)
            own = parts_of(returned)
            return objective and objective(own), aux.replace(aux_info=(*aux.aux_info, own))

        call = self._sub_call(inputs, key, merged)._replace(loss_fn=loss_fn)
        if objective is None:
            aux, grads, weight = call.forward()[1], self._call.with_grad, jnp.ones(())
        else:
            aux, grads, weight = self._differentiate(call)
        return aux.aux_info[-1], self._sub_batch(aux, grads, weight, merged)

    def _sub_call(self, inputs: Tree, key: jax.Array | None, merged: Merged) -> GradCall:
        no_grad = _forward_state.placed(self._forward_state.seen(merged), self._call.no_grad)
        return self._call._replace(no_grad=no_grad, inputs=inputs, key=key)

    def _differentiate(self, call: GradCall) -> tuple[Any, Tree, jax.Array]:
        """Returns the outputs of Pax's loss function, the gradient, and the loss's own weight."""
        gradient = self._gradient.per_sub_batch or sgf.StandardGradient()
        (_, aux), grads = call.run(gradient.grad_fn)
        weight = self._weighing.weight(aux, self._outline.survey)
        return aux, grads, jnp.ones(()) if weight is None else weight

    def _sub_batch(self, aux: Any, grads: Tree, weight: jax.Array, merged: Merged) -> SubBatch:
        outputs = _train_step.outputs_of(aux)
        assert outputs is not None  # The outline has refused any other loss function.
        fp8 = self._own_hparams and roles.only_fp8(grads, self._own_hparams)
        return SubBatch(
            grads=roles.without_fp8(grads, self._own_hparams),
            weight=weight,
            loss=outputs.loss,
            outputs=_merge.PassOutputs(weight, outputs._replace(updated_vars={}), fp8),
            mutable=self._forward_state.merge(merged, outputs.updated_vars),
        )

    def _sum_on_each_replica(self, state: StageState) -> tuple[Summed, _Values]:
        """Sums on each replica of a mesh, and all-reduces the gradient once at the end."""

        def one_replica(inputs: Tree) -> tuple[Any, Any]:
            summed, exact = self._sum(inputs, state, replicas.AXIS)
            mean = jax.lax.psum(summed.mean, replicas.AXIS)
            own = (summed.mutable, summed.outputs)
            return (summed._replace(mean=mean, mutable=None, outputs=None), exact), own

        with _sharding.replicas_apart(self._gradient.replica_axis) as mesh:
            (summed, exact), (values, outputs) = replicas.over_replicas(
                one_replica, self._call.inputs, mesh, replicas.AXIS, self._loop(replicas.AXIS)
            )
        hparams = self._hparams and {name: self._hparams[name] for name in values}
        values = _merge.replica_states(values, self._forward_state.start, hparams)
        return Summed(*summed)._replace(mutable=values, outputs=outputs), exact

    def _as_pax_result(self, summed: Summed, exact: _Values, before: StageState) -> Any:
        # Under pmap, Pax has gathered all replicas' per-example outputs.
        rows = batches.check_rows(self._call.inputs, 1) * _train_step.num_replicas()
        group_size = self._outline.group_size
        outputs, fp8 = _merge.reduced(summed.outputs, summed.kept, rows, group_size, self._gradient)
        for key in exact.keys() & outputs.scalars.keys():
            outputs.scalars[key] = (exact[key], outputs.scalars[key][1])
        old, new = map(self._accumulator.rules.ledger, (before, summed.state))
        dropped = _summaries.dropped(new.skipped_sub_batches - old.skipped_sub_batches)
        outputs = outputs._replace(
            loss=summed.loss, updated_vars=summed.mutable, summaries=outputs.summaries | dropped
        )
        others = self._call.with_grad if fp8 is None else trees.merge(fp8, self._call.with_grad)
        grads = trees.merge(trees.with_gradients(self._weights, summed.mean), others)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=summed.weight)
        return (summed.loss, aux), grads
