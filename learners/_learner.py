"""The Learner: it configures the core's stages, and connects them to Pax's train step."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from paxml import learners, sgf, tasks_lib
from praxis import base_layer

from paxclip.learners import (
    _config,
    _forward_state,
    _handover,
    _mismatches,
    _sharding,
    _step,
    _summaries,
    _survey,
)
from paxclip.learners._handover import Forward, Mailbox
from paxclip.learners._sub_batch_gradient import StepRun, SubBatchGradient
from paxclip.learners._weighing import Weighing
from paxclip.optimizers import _dtypes, _norms, _pipeline, _praxis, _trees
from paxclip.optimizers._clipping import WholeClipper
from paxclip.optimizers._pipeline import Pipeline
from paxclip.optimizers._state import Record
from paxclip.optimizers._stop import Stop
from paxclip.optimizers._trees import Tree
from paxclip.optimizers._window import Window


class Learner(learners.Learner):
    """Pax's Learner, with one clip on the whole batch's gradient.

    A sub-batch's norm only detects anomalies. Accumulate across steps with
    `paxclip.optimizers.ShardedStaticAccumulator` as the `optimizer`, or within one step with
    `SubBatchGradient` as the `stochastic_gradient`.

    The result equals the big batch's unless the loss couples examples, as batch norm and
    contrastive losses do, or sums terms of different weights. Under dropout it does so in
    distribution. The learner warns of those causes that it can see when it is first traced.

    Attributes:
        on_anomaly: `"replace"`, `"drop"` or `"skip_window"`. `None` means `"replace"` across
            steps and `"drop"` within one.
        guard: A `paxclip.optimizers.Guard`, or a list of them.
        clipper: A transformation, or a list of them, in place of the optimizers' thresholds.
        weigh_by: What a sub-batch's loss was divided by, for a model that reports another weight
            with it. Name one half of a scalar's pair, as `"avg_xent.weight"` or
            `"num_tokens.value"`, or write `"equal"`. `None` is right for all of Praxis's models,
            and takes the loss's own weight for others.
    """

    on_anomaly: str | None = None
    guard: Any = None
    clipper: Any = None
    weigh_by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._get_grad_tx = _config.unwrapped(self.optimizer).get_grad_transformation
        self._window = _config.read_window(self)
        self.clipper = _config.read_clipper(self.clipper)
        self._buffered = _config.window_length(self.optimizer) > 1
        self._stateful = self._buffered or bool(self._window.guards) or self.clipper is not None
        # Without these, a skipped step does to non-trainable variables what it does in Pax.
        self._extended = self._stateful or isinstance(self.stochastic_gradient, SubBatchGradient)
        self._weighing = Weighing(self.loss_name, self.weigh_by)
        self._forward: Mailbox[Forward] = Mailbox()
        self._applied: Mailbox[_step.Applied] = Mailbox()
        self.stochastic_gradient: Any = _handover.with_grad_fn(
            self.stochastic_gradient or sgf.StandardGradient(), self._grad_fn
        )
        self._check_optimizers()
        if self._buffered:
            length = _config.window_length(self.optimizer)
            _mismatches.warn(_mismatches.of_privacy(self.stochastic_gradient, length))
        self._scales_its_own_way = _config.check_overrides(
            type(self), extended=self._extended, stateful=self._stateful
        )

    def get_grad_tx(self, var_weight_hparams: Tree) -> Any:
        """Pax's own transformation, inside the stages where they have state to keep."""
        if not self._stateful:
            return self._base_tx(var_weight_hparams)
        keep = _step.without_fp8(var_weight_hparams)
        base_tx = self._base_tx(keep(var_weight_hparams))
        pipeline = self._pipeline(keep(var_weight_hparams), _praxis.SummaryRelay(base_tx))
        return _praxis.transformation(pipeline, base_tx, keep)

    def get_grad_norm_valid_step(
        self, raw_grads: Tree, optimizer_name: str | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """A sub-batch's norm, and whether it is finite and below the skip threshold.

        Guards are not asked, because they need the optimizer's state.
        """
        window = dataclasses.replace(self._window, guards=())
        norms = window.measure(raw_grads)
        verdict, _ = window.admit(window.init(raw_grads), raw_grads, norms)
        if base_layer.JaxContext.has_context():
            _summaries.sub_batch(self, norms.total, verdict.valid, optimizer_name)
        return norms.total, verdict.valid

    def scale_gradients(
        self,
        raw_grads: Tree,
        optimizer_name: str | None = None,
        clip_gradient_norm_to_value: float | None = None,
        clip_gradient_single_norm_to_value: float | None = None,
    ) -> tuple[Tree, jax.Array]:
        """Clips a whole batch's gradient, and says whether it is valid.

        A threshold of `None` is the optimizer's.
        """
        if self._buffered and type(self).update_states is not Learner.update_states:
            raise ValueError(
                f"{type(self).__name__} has its own update_states, in which scale_gradients would "
                "clip each sub-batch: call super().update_states, and put the rest in clipper."
            )
        given = (clip_gradient_norm_to_value, clip_gradient_single_norm_to_value)
        global_norm, single_norm = (
            getattr(self.optimizer, field) if value is None else value
            for field, value in zip(_praxis.CLIP_FIELDS, given, strict=True)
        )
        limit = _praxis.read_limit(global_norm, single_norm, "scale_gradients")
        leaves = _trees.gradients(raw_grads)
        norms = _norms.measure(leaves)
        with _norms.reusing(leaves, norms):
            _, valid = self.get_grad_norm_valid_step(raw_grads, optimizer_name)
        clipped, record = limit.apply(leaves, norms, limit.init(norms.total.dtype))
        if base_layer.JaxContext.has_context():
            values = _summaries.clip_record(
                record, per_tensor=limit.per_tensor, norms=self.grad_norm_summary, rate=False
            )
            _summaries.learning(values, optimizer_name)
            _summaries.gradients(self, raw_grads, norms.parts, [optimizer_name] * len(leaves))
        return _trees.with_gradients(raw_grads, clipped), valid

    def update_states(
        self, grads: Tree, states: Tree, old_vars: Tree, var_weight_hparams: Tree
    ) -> tuple[Tree, Tree]:
        """Takes one Pax step's gradient, and returns the updates and the next optimizer state."""
        is_stale, forward = self._forward.is_stale(), self._forward.take() or Forward()
        if self._window.length != 1 and forward.old_vars is None:
            _handover.warn_of_two_traces() if is_stale else _handover.warn_of_bypass()
        if self._scales_its_own_way:
            updates, states = super().update_states(grads, states, old_vars, var_weight_hparams)
            return updates, states

        keep = _step.without_fp8(var_weight_hparams)
        hparams, own_grads = keep(var_weight_hparams), keep(grads)
        relay = _praxis.SummaryRelay(
            (self._base_tx if self._stateful else self.get_grad_tx)(hparams)
        )
        pipeline = self._pipeline(hparams, relay, summed=forward.ledger is not None)
        if self._stateful:
            base, entry = _pipeline.require_entry(states)
        else:  # Pax's state tree has no room for the window, and one of length 1 needs none.
            base, entry = states, pipeline.new_entry(keep(old_vars), states)

        admitted = _step.admit(pipeline, entry, own_grads, forward)
        fp8, seen = _step.only_fp8(grads, var_weight_hparams), old_vars
        settle = functools.partial(
            _step.forward_values, forward, calls=_config.window_length(self.optimizer)
        )
        if self._extended:  # The optimizer runs only if there is a step.
            seen = _step.with_forward_values(old_vars, settle(kept=admitted.kept, stepped=True))
        step = pipeline.step(base, entry, admitted.pending, own_grads, keep(seen))
        if self._extended:
            stepped = step.entry["ledger"].stages[self._window.name]["stepped"]
            admitted = admitted if self._buffered else admitted._replace(kept=stepped)
            for name, values in settle(kept=admitted.kept, stepped=stepped).items():
                forward.updated_vars[name] = values  # type: ignore[index]
            fp8 = _dtypes.select(admitted.kept, fp8, _step.only_fp8(old_vars, var_weight_hparams))
        # An FP8 variable's "gradient", and so its "update", is its next value.
        updates = _trees.merge(step.updates, _trees.merge(fp8, old_vars))
        if step.weights is not None:
            norm = entry["last"]["weight_norm"]
            self._applied.post(_step.Applied((old_vars, updates), step.weights, norm))

        if base_layer.JaxContext.has_context():
            relay.write(step.entry["summaries"], keep(old_vars), base)
            self._log_step(pipeline, admitted, step.entry, step.base)
        return updates, _pipeline.attach(step.base, step.entry) if self._stateful else step.base

    def apply_gradient(
        self, old_vars: Tree, transformed_grads: Tree, var_weight_hparams: Tree
    ) -> Tree:
        """Adds the updates, as Pax does, but costs nothing between windows."""
        applied = self._applied.take()
        if applied is None or not applied.is_for(old_vars, transformed_grads):
            _summaries.weights(self, old_vars, None)
            return self._add(old_vars, transformed_grads, var_weight_hparams)
        _summaries.weights(self, old_vars, applied)
        fp8 = _step.only_fp8(transformed_grads, var_weight_hparams)
        return _trees.merge(applied.weights, _trees.merge(fp8, old_vars))

    def plot_learning_rate(self, step: Any) -> None:
        """As in Pax. When accumulating, `update_states` logs the rate that it applied."""
        if not self._extended:
            super().plot_learning_rate(step)

    def _grad_fn(
        self,
        gradient: Any,
        loss_fn: Any,
        mdl_vars_grad: Tree,
        mdl_vars_nograd_and_inputs: Any,
        prng_key: jax.Array,
    ) -> Any:
        """Runs `gradient`'s own `grad_fn`, and leaves word for `update_states`."""
        if any(isinstance(guard, Stop) for guard in self._window.guards):
            _handover.warn_unless_supervised()
        if self._extended:
            _handover.warn_unless_summaries_are_merged()
        _handover.warn_unless_warm_start_is_fitted(_config.window_length(self.optimizer))
        arguments = (loss_fn, mdl_vars_grad, mdl_vars_nograd_and_inputs, prng_key)
        if isinstance(gradient, SubBatchGradient):
            result, forward = self._sum_in_step(gradient, *arguments)
            self._forward.post(forward)
            return result
        with _survey.watching() as survey:
            (loss, aux), grads = type(gradient).grad_fn(gradient, *arguments)
        if not _handover.has_trainer_layout(aux):
            return (loss, aux), grads
        private = isinstance(gradient, _handover.DP_GRADIENTS)
        weight = None if private else self._weighing.weight(aux, survey)
        old_vars, variables = _forward_state.gather(mdl_vars_grad, arguments[2][0]), None
        if self._buffered:
            grads = grads if private else _handover.without_empty_replica(aux, grads)
            step = _handover.enclosing_step()
            variables = _forward_state.classify(*arguments, step and step.var_weight_hparams)
            found = _mismatches.of_pass(
                survey,
                variables,
                self._weighing,
                has_weight=private or weight is not None,
                across_steps=True,
                variational_noise=bool(step and step.task.vn.vn_scale),
            )
            _mismatches.warn(found)
        self._forward.post(Forward(weight, aux.aux_info[0], aux.aux_info[2], old_vars, variables))
        return (loss, aux), grads

    def _sum_in_step(self, gradient: SubBatchGradient, *arguments: Any) -> tuple[Any, Any]:
        step, window, ledger = _handover.enclosing_step(), self._window, None
        if step is not None:
            window = self._window_for(self._trained(step.var_weight_hparams))
        if self._stateful:
            if step is None:
                raise ValueError(
                    "SubBatchGradient with a guard or a clipper needs the optimizer's state: "
                    "call it through paxml.trainer_lib.train_step_single_learner."
                )
            ledger = _pipeline.require_entry(step.opt_state)[1]["ledger"]
        return StepRun(gradient, window, self._weighing, *arguments)(ledger)

    def _with(self, **fields: Any) -> "Learner":
        """A shallow copy, to call one of Pax's methods with other settings."""
        other = copy.copy(self)
        other.__dict__.update(fields)
        return other

    def _add(self, variables: Tree, updates: Tree, hparams: Tree) -> Tree:
        """Pax's `apply_gradient`, without its summaries."""
        quiet = self._with(var_norm_summary=False, var_norm_individual_vars=False)
        return learners.Learner.apply_gradient(quiet, variables, updates, hparams)

    def _base_tx(self, hparams: Tree) -> Any:
        """Pax's masked and vectorized optimizer."""
        return learners.Learner.get_grad_tx(self, hparams)

    def _optimizers(self) -> dict[str, Any]:
        """The optimizers, by the field that holds each."""
        return {"optimizer": self.optimizer}

    def _check_optimizers(self) -> None:
        for where, optimizer in self._optimizers().items():
            _praxis.limit_of(optimizer, where)
        if self.clipper is not None:
            _config.warn_of_thresholds(self._optimizers(), "clipper is set")

    def _untrained(self, hparams: Tree) -> Tree:
        frozen = tasks_lib.get_excluded_var_mask_for_grad(hparams, self)
        return jax.tree.map(lambda h, cold: cold or _praxis.is_untrained(h), hparams, frozen)

    def _trained(self, hparams: Tree) -> Tree:
        return _praxis.mask(hparams, self._untrained(hparams))

    def _window_for(self, trained_hparams: Tree) -> Window:
        ranks = {k: len(h.repeat_prefix or ()) for k, h in _trees.by_name(trained_hparams).items()}
        return dataclasses.replace(self._window, layer_rank=lambda name: ranks.get(name, 0))

    def _default_clipper(self, trained_hparams: Tree) -> Any:
        return WholeClipper(name="clip", limit=_praxis.limit_of(self.optimizer)).transformation()

    def _pipeline(
        self, hparams: Tree, relay: _praxis.SummaryRelay, summed: bool = False
    ) -> Pipeline:
        untrained = self._untrained(hparams)
        trained = _praxis.mask(hparams, untrained)
        # Where every call steps, the loop would only copy the weights.
        applies = self._buffered and type(self).apply_gradient is Learner.apply_gradient
        window = self._window_for(trained)
        if not (self._buffered or summed):  # A gradient that comes whole is a window by itself.
            window = dataclasses.replace(window, length=1)
        return Pipeline(
            window=window,
            buffered=self._buffered,
            clip=self.clipper or self._default_clipper(trained),
            base=relay.base(),
            trained=lambda tree: _praxis.mask(tree, untrained),
            norm_summaries=self.grad_norm_summary,
            common_dtype=any(o.clip_gradient_norm_to_value for o in self._optimizers().values()),
            pin=_sharding.pin(hparams),
            apply=functools.partial(self._add, hparams=trained) if applies else None,
        )

    def _log_step(
        self, pipeline: Pipeline, admitted: _step.Admitted, entry: Record, base: Tree
    ) -> None:
        _summaries.step(
            self, pipeline, admitted, entry, stateful=self._stateful, extended=self._extended
        )
        if self._extended:
            record = entry["ledger"].stages[self._window.name]
            steps = _step.count_steps(base, record["optimizer_steps"])
            super().plot_learning_rate(jnp.maximum(steps - 1, 0))
            weight = jnp.where(admitted.kept, admitted.weight, 0)
            own_count = {} if self._stateful else {"optimizer_steps": steps}
            _summaries.learning({"loss_weight": weight} | own_count, always=True)
