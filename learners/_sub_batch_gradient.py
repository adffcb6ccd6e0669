"""Accumulation inside one Pax train step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from paxml import sgf
from praxis import base_layer

from paxclip.learners import (
    _forward_state,
    _handover,
    _merge,
    _mismatches,
    _sharding,
    _summaries,
    _survey,
)
from paxclip.learners._forward_state import Merged
from paxclip.learners._weighing import Weighing
from paxclip.optimizers import _checks, _praxis, _scan, _trees
from paxclip.optimizers._state import StageState
from paxclip.optimizers._trees import Tree
from paxclip.optimizers._window import Window


class SubBatchGradient(sgf.BaseStochasticGradient):
    """Takes the batch's gradient one sub-batch at a time, within one compiled step.

    Pax's step is then the optimizer's step, and checkpoints hold no accumulator. Sub-batch i
    holds rows i, i + K, i + 2K and so on. The Learner's fields say how each is judged.

    Attributes:
        num_sub_batches: K. It must divide the batch; under pmap, each device's part of it.
        sum_locally: All-reduce the gradient over the replica axis once a step, and not for each
            sub-batch. Only finiteness can then be judged.
        replica_axis: The mesh axis that `sum_locally` means. Under pmap it is pmap's.
        per_sub_batch: How one sub-batch's gradient is taken. `None` is Pax's standard way.
        counts: Patterns for the names of the model's scalars and summaries that count something.
            Those are summed over the sub-batches, where all others are averaged.
    """

    num_sub_batches: int = 1
    sum_locally: bool = False
    replica_axis: str = "replica"
    per_sub_batch: Any = None
    counts: Sequence[str] = ("(^|/)num_",)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.count("num_sub_batches", self.num_sub_batches)
        self.counts = _checks.patterns("counts", self.counts)
        if isinstance(self.per_sub_batch, _handover.DP_GRADIENTS):
            raise ValueError(
                "SubBatchGradient cannot be paired with DP-SGD, whose privacy bound weighting "
                "and dropping by the data would void: leave SubBatchGradient out, and set the "
                "DP gradient's inner_batch_size, which saves the same memory."
            )

    def grad_fn(
        self, loss_fn: Any, mdl_vars_grad: Tree, mdl_vars_nograd_and_inputs: Any, prng_key: Any
    ) -> Any:
        """The whole batch's loss, outputs and gradient. paxclip's Learner binds its own."""
        step = _handover.enclosing_step()
        if step is not None:
            raise ValueError(
                f"SubBatchGradient is used by {type(step.task.learners[0]).__qualname__}, which "
                "cannot skip a window: use paxclip.learners.Learner or MultiOptimizerLearner."
            )
        window = Window(length=self.num_sub_batches, on_anomaly="drop")
        arguments = (loss_fn, mdl_vars_grad, mdl_vars_nograd_and_inputs, prng_key)
        return StepRun(self, window, Weighing(), *arguments)(None)[0]


def make_scan(gradient: SubBatchGradient, window: Window, axis: str | None = None) -> _scan.Scan:
    """The loop for this window. Raises where one step cannot keep the window's rules."""
    return _scan.Scan(window=window, axis_name=axis, sum_locally=gradient.sum_locally)


class StepRun:
    """One step's pass over its sub-batches."""

    def __init__(
        self,
        gradient: SubBatchGradient,
        window: Window,
        weighing: Weighing,
        loss_fn: Callable[..., Any],
        with_grad: Tree,
        no_grad_and_inputs: tuple[Tree, Tree],
        key: jax.Array,
    ) -> None:
        self._gradient, self._window, self._weighing = gradient, window, weighing
        self._loss_fn, self._with_grad, self._key = loss_fn, with_grad, key
        self._no_grad, self._inputs = no_grad_and_inputs
        self._state = _forward_state.gather(with_grad, self._no_grad)
        step = _handover.enclosing_step()
        self._hparams = step and step.var_weight_hparams
        self._variables = _forward_state.classify(
            loss_fn, with_grad, no_grad_and_inputs, key, self._hparams
        )
        self._fp8 = jax.tree.map(lambda _: False, with_grad)
        if self._hparams:
            own_hparams = _trees.restrict(self._hparams, with_grad)
            self._fp8 = jax.tree.map(base_layer.var_overwrite_with_gradient, own_hparams)
        self._weights = _praxis.mask(with_grad, self._fp8)

    def __call__(self, ledger: StageState | None) -> tuple[Any, _handover.Forward]:
        """Pax's `((loss, aux), grads)`, and the still open window for `update_states`."""
        ledger = self._window.init(self._weights) if ledger is None else ledger
        mesh = _sharding.current_mesh()
        if base_layer.is_running_under_pmap():
            # Pax's loss is the replica's share already, and the trainer sums the gradients.
            done = self._loop(self._pass, self._inputs, ledger, base_layer.PMAP_PARALLEL_AXIS_NAME)
        elif self._gradient.sum_locally and not mesh.empty:
            done = self._loop_locally(ledger, mesh)
        else:
            done = self._loop(self._pass, self._inputs, ledger, None)
        return self._finish(done, ledger)

    def _loop(
        self, pass_fn: _scan.PassFn, inputs: Tree, ledger: StageState, axis: str | None
    ) -> _scan.Scanned:
        done = make_scan(self._gradient, self._window, axis)(
            pass_fn,
            inputs,
            weights=self._weights,
            ledger=ledger,
            key=self._key,
            mutable=Merged(self._state, kept=jnp.zeros((), jnp.int32)),
            pin=_sharding.pin(self._hparams),
        )
        return done._replace(mutable=done.mutable.values)

    def _pass(self, inputs: Tree, key: jax.Array | None, merged: Merged) -> _scan.Pass:
        seen = merged.seen(self._variables, self._state)
        rest = (_forward_state.placed(seen, self._no_grad), inputs)
        gradient = self._gradient.per_sub_batch or sgf.StandardGradient()
        with _survey.watching() as survey:
            (_, aux), grads = gradient.grad_fn(self._loss_fn, self._with_grad, rest, key)
        if not _handover.has_trainer_layout(aux):
            raise ValueError(
                "SubBatchGradient needs the outputs of Pax's own loss function: for another, use "
                "paxclip.optimizers.accumulate_value_and_grad."
            )
        grads = _handover.without_empty_replica(aux, grads)
        weight = self._weighing.weight(aux, survey)
        if self._gradient.num_sub_batches > 1:
            mode = {"has_weight": weight is not None, "across_steps": False}
            _mismatches.warn(_mismatches.of_pass(survey, self._variables, self._weighing, **mode))
        weight = jnp.ones(()) if weight is None else weight
        loss, scalars, _, summaries, per_example, clu_metrics = aux.aux_info[:6]
        fp8 = _praxis.mask(grads, jax.tree.map(lambda flag: not flag, self._fp8))
        outputs = _merge.Outputs(weight, scalars, summaries, per_example, clu_metrics, fp8)
        merged = merged.add(self._variables, seen, _forward_state.updated(seen, aux))
        return _scan.Pass(loss, weight, _praxis.mask(grads, self._fp8), merged, outputs)

    def _loop_locally(self, ledger: StageState, mesh: Mesh) -> _scan.Scanned:
        axis = self._gradient.replica_axis
        if axis not in mesh.shape:
            raise ValueError(
                f"replica_axis={axis!r} is no axis of the mesh: use one of {mesh.axis_names}."
            )

        def one_replica(inputs: Tree) -> tuple[Any, Any]:
            pass_fn = _scan.as_share(self._pass, _scan.REPLICAS)
            done = self._loop(pass_fn, inputs, ledger, _scan.REPLICAS)
            mean = jax.lax.psum(done.mean, _scan.REPLICAS)
            return done._replace(mean=mean, mutable=None, outputs=None), (
                done.mutable,
                done.outputs,
            )

        # The model's own constraints split rows over the replica axis. Within one replica that
        # axis must have size 1, so the devices get a second name along it.
        index = mesh.axis_names.index(axis)
        names = (*mesh.axis_names[:index], _scan.REPLICAS, *mesh.axis_names[index:])
        shape = (*mesh.devices.shape[: index + 1], 1, *mesh.devices.shape[index + 1 :])
        with Mesh(mesh.devices.reshape(shape), names) as split:
            done, (state, outputs) = _scan.over_replicas(
                one_replica, self._inputs, split, _scan.REPLICAS, self._gradient.num_sub_batches
            )
        hparams = self._hparams and {name: self._hparams[name] for name in state}
        state = _merge.replica_states(state, self._state, hparams)
        return _scan.Scanned(*done)._replace(mutable=state, outputs=outputs)

    def _finish(self, done: _scan.Scanned, before: StageState) -> tuple[Any, _handover.Forward]:
        rows = _scan.check_rows(self._inputs, 1)
        if base_layer.is_running_under_pmap():  # Pax has gathered the per-example outputs.
            rows *= jax.lax.psum(1, base_layer.PMAP_PARALLEL_AXIS_NAME)
        merged = _merge.outputs(done.outputs, done.kept, rows, self._gradient.counts)
        record, name = done.ledger.stages[self._window.name], self._window.name
        loss = jnp.where(record["_weight"] != 0, record["_loss"], done.losses.mean())
        skipped = record["skipped_sub_batches"] - before.stages[name]["skipped_sub_batches"]
        summaries = merged.summaries | _summaries.entry("learning/dropped_sub_batches", skipped)
        info = (
            loss,
            merged.scalars,
            done.mutable,
            summaries,
            merged.per_example,
            merged.clu_metrics,
        )
        mean = _trees.with_gradients(self._weights, done.mean)
        grads = _trees.merge(mean, _trees.merge(merged.fp8, self._with_grad))
        aux = sgf.GradAuxInfo(aux_info=info, loss_weight=record["_weight"])
        forward = _handover.Forward(
            updated_vars=done.mutable,
            old_vars=self._state,
            ledger=done.ledger,
            section_norms=done.section_norms,
        )
        return ((loss, aux), grads), forward
