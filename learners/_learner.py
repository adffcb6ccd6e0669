"""The Learner, which connects the accumulator to Pax's train step."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from paxml import learners, sgf, tasks_lib
from praxis import base_layer

from paxclip.learners import (
    _forward_state,
    _handover,
    _plan,
    _reports,
    _sharding,
    _summaries,
    _surroundings,
    _train_step,
    _whole_step,
)
from paxclip.learners._handover import Forward, Mailbox, NewWeights
from paxclip.learners._in_step import InStep
from paxclip.learners._plan import Mode, Plan
from paxclip.optimizers._pax import (
    Accumulator,
    BaseOptimizer,
    Meter,
    OptimizerStep,
    SubBatch,
    Tree,
    WholeClipper,
    Window,
    call_stack,
    dtypes,
    fields,
    layout,
    measuring,
    roles,
    transformation,
    trees,
)


class Learner(learners.Learner):
    """Pax's Learner, with one clip on the whole batch's gradient.

    A sub-batch's norm only detects anomalies. Accumulate across steps with
    `paxclip.optimizers.ShardedStaticAccumulator` as the `optimizer`, or within one step with
    `SubBatchGradient` as the `stochastic_gradient`.

    The result equals the big batch's unless a layer mixes examples, as batch norm does. A loss
    that couples examples, or that adds terms with different divisors, needs `SubBatchGradient`.
    Under dropout the results are equal in distribution. The learner warns of those causes that it
    can see when it is first traced.

    Attributes:
        on_anomaly: `"replace"`, `"drop"` or `"skip_window"`. `None` means `"replace"` across
            steps and `"drop"` within one.
        guard: A `paxclip.optimizers.Guard`, or a list of them.
        clipper: A transformation, or a list of them, in place of the optimizers' thresholds.
        weigh_by: What a sub-batch's loss was divided by, for a model that reports another weight
            with it. Name one half of a scalar's pair, as `"avg_xent.weight"` or
            `"num_tokens.value"`, or write `"equal"`. `None` is right for all of Praxis's models,
            and takes the loss's own weight for others.
        save_bad_batches: How many of the run's first anomalous batches `TrainProgram` saves in the
            log folder, under `bad_batches`.

    Raises:
        ValueError: The fields cannot work together. The message names them and the fix.
        TypeError: `guard` or `clipper` is of the wrong kind.
    """

    on_anomaly: str | None = None
    guard: Any = None
    clipper: Any = None
    weigh_by: str | None = None
    save_bad_batches: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._get_grad_tx = _plan.unwrapped(self.optimizer).get_grad_transformation
        self._plan = plan = Plan.read(self)
        self.clipper = plan.clipper
        self._forward: Mailbox[Forward] = Mailbox()
        self._new_weights: Mailbox[NewWeights] = Mailbox()
        self._reports: Mailbox[_reports.Report] = Mailbox()
        self._has_program = False
        self._summary_sizes: dict[Any, int] = {}
        self.stochastic_gradient: Any = _train_step.with_grad_fn(
            self.stochastic_gradient or sgf.StandardGradient(), self._grad_fn
        )
        self._check_optimizers()
        self._scales_its_own_way = _plan.check_overrides(type(self), plan)

    def get_grad_tx(self, var_weight_hparams: Tree) -> Any:
        """Returns Pax's own transformation, with paxclip's state beside its own if there is any."""
        if not self._plan.keeps_state:
            return self._base_tx(var_weight_hparams)
        step = self._optimizer_step(var_weight_hparams, is_summed=False)
        has_buffer = self._plan.mode is Mode.ACROSS_STEPS
        return transformation(step, var_weight_hparams, has_buffer=has_buffer)

    def get_grad_norm_valid_step(
        self, raw_grads: Tree, optimizer_name: str | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Judges one sub-batch without its guards, which need the optimizer's state.

        Args:
            raw_grads: The sub-batch's gradient.
            optimizer_name: A prefix for the summaries, as in Pax.

        Returns:
            The gradient's norm, and whether that is finite and below the skip threshold.
        """
        norms = measuring.measure(trees.gradients(raw_grads))
        return norms.total, self._is_valid(raw_grads, norms, optimizer_name)

    def scale_gradients(
        self,
        raw_grads: Tree,
        optimizer_name: str | None = None,
        clip_gradient_norm_to_value: float | None = None,
        clip_gradient_single_norm_to_value: float | None = None,
    ) -> tuple[Tree, jax.Array]:
        """Clips a whole batch's gradient, as Pax's method of this name does.

        Args:
            raw_grads: The whole batch's gradient.
            optimizer_name: A prefix for the summaries, as in Pax.
            clip_gradient_norm_to_value: The threshold for the global norm. `None` takes the
                optimizer's.
            clip_gradient_single_norm_to_value: The threshold for each variable's norm. `None` takes
                the optimizer's.

        Returns:
            The clipped gradient, and whether the gradient was valid.

        Raises:
            ValueError: Both thresholds are set, or a subclass's own `update_states` calls this
                while accumulating across steps.
        """
        overrides_step = type(self).update_states is not Learner.update_states
        if self._plan.mode is Mode.ACROSS_STEPS and overrides_step:
            raise ValueError(
                f"{type(self).__name__} has its own update_states, in which scale_gradients would "
                "clip each sub-batch: call super().update_states, and put the rest in clipper."
            )
        given = (clip_gradient_norm_to_value, clip_gradient_single_norm_to_value)
        global_norm, single_norm = (
            getattr(self.optimizer, field) if value is None else value
            for field, value in zip(fields.CLIP_FIELDS, given, strict=True)
        )
        limit = fields.read_limit(global_norm, single_norm, "scale_gradients")
        leaves = trees.gradients(raw_grads)
        norms = measuring.measure(leaves)
        if type(self).get_grad_norm_valid_step is Learner.get_grad_norm_valid_step:
            valid = self._is_valid(raw_grads, norms, optimizer_name)
        else:
            _, valid = self.get_grad_norm_valid_step(raw_grads, optimizer_name)
        clipped, record = limit.apply(leaves, norms, limit.init(norms.total.dtype))
        if base_layer.JaxContext.has_context():
            values = _summaries.clip_record(
                record, per_tensor=limit.per_tensor, norms=self.grad_norm_summary, rate=False
            )
            _summaries.learning(values, optimizer_name)
            _summaries.gradients(self, raw_grads, norms.parts, [optimizer_name] * len(leaves))
        return trees.with_gradients(raw_grads, clipped), valid

    def update_states(
        self, grads: Tree, states: Tree, old_vars: Tree, var_weight_hparams: Tree
    ) -> tuple[Tree, Tree]:
        """Takes one Pax step's gradient, and returns the updates and the next optimizer state."""
        plan = self._plan
        forward = _handover.take_forward(self._forward, is_needed=plan.rules.length != 1)
        if self._scales_its_own_way:
            updates, states = super().update_states(grads, states, old_vars, var_weight_hparams)
            return updates, states

        step = self._optimizer_step(var_weight_hparams, is_summed=forward.summed is not None)
        optimized = functools.partial(roles.without_fp8, hparams=var_weight_hparams)
        if plan.keeps_state:
            base, entry = layout.load(states)
        else:  # Pax's state tree has no room for the entry, and a whole window needs none kept.
            base, entry = states, step.first_entry(optimized(old_vars), states, has_buffer=False)

        # Add this step's sub-batch, unless `grad_fn` has added all of them.
        accumulator, trained = step.accumulator, step.trained(optimized(grads))
        if summed := forward.summed:
            window = Window(summed.state, trained, True, accumulator.meter.read(trained))
            weight, group_norms = summed.weight, summed.group_norms
            judged = _reports.Judged(summed.causes, summed.norms, summed.losses, summed.part_norms)
            reading = window.reading
        else:
            sub_batch = SubBatch(accumulator.constrain(trained), forward.weight, forward.loss)
            reading = accumulator.meter.read(sub_batch.grads)
            window = Window(entry.state, entry.buffer)
            window, verdict = accumulator.add(window, sub_batch, reading=reading)
            loss = jnp.nan if forward.loss is None else forward.loss
            found = (verdict.cause, reading.norms.total, loss, reading.norms.parts)
            judged = _reports.Judged(*(jnp.asarray(each)[None] for each in found))
            weight, group_norms = verdict.share.weight, verdict.group_norms
        closed = accumulator.close(window, clippers=entry.clip)
        if plan.mode is not Mode.ACROSS_STEPS:  # This batch is the window, and shares its fate.
            weight = jnp.where(closed.step, weight, 0)

        if self._has_program and reading is not None:
            before = entry.ledger
            if not plan.keeps_state:
                before = before.replace(optimizer_steps=layout.count_steps(base, jnp.int32(0)))
            static = {"parts": tuple(reading.parts), "forward_keys": forward.summary_keys}
            report = _reports.of_step(
                plan.rules, before, closed, judged, kept=weight != 0, **static
            )
            self._reports.post(report)

        calls = plan.rules.length_at(entry.state) if plan.mode is Mode.ACROSS_STEPS else 1
        fate = {"kept": weight != 0, "stepped": closed.step, "calls": calls}
        variables, fp8 = self._untrained_variables(
            forward, old_vars, grads, var_weight_hparams, **fate
        )
        # Without a stored last window, the summaries describe this one even if it is skipped.
        arguments = (closed, base, entry, optimized(grads), optimized(variables))
        done = step.apply(*arguments, clip_always=not plan.keeps_state)
        updates = trees.merge(done.updates, trees.merge(fp8, old_vars))
        if done.weights is not None:
            given = (old_vars, updates)
            self._new_weights.post(NewWeights(given, done.weights, entry.last.weight_norm))

        if base_layer.JaxContext.has_context():
            step.base.write(done.entry.summaries, optimized(old_vars), base)
            _summaries.step(
                self,
                plan,
                step,
                done,
                weight=weight,
                group_norms=group_norms,
                plot_rate=super().plot_learning_rate,
            )
        if plan.keeps_state:
            return updates, layout.attach(done.base, done.entry.stored())
        return updates, done.base

    def apply_gradient(
        self, old_vars: Tree, transformed_grads: Tree, var_weight_hparams: Tree
    ) -> Tree:
        """Adds the updates to the weights, as Pax does, but costs nothing between windows."""
        known = self._new_weights.take()
        if known is None or not known.is_for(old_vars, transformed_grads):
            _summaries.weights(self, old_vars, None)
            return self._add_updates(old_vars, transformed_grads, var_weight_hparams)
        _summaries.weights(self, old_vars, known)
        fp8 = roles.only_fp8(transformed_grads, var_weight_hparams)
        return trees.merge(known.weights, trees.merge(fp8, old_vars))

    def plot_learning_rate(self, step: Any) -> None:
        """Logs the rate, as Pax does. When accumulating, `update_states` logs it instead."""
        if self._plan.is_plain:
            super().plot_learning_rate(step)

    def _join_program(self, rows: int) -> Plan:
        """Tells the learner that `TrainProgram` takes its reports, and the rows of a batch."""
        self._has_program = True
        if self._plan.whole_windows and self.optimizer.global_batch_size is not None:
            self._plan = Plan.read(self, rows)
        return self._plan

    def _grad_fn(
        self,
        gradient: Any,
        loss_fn: Any,
        mdl_vars_grad: Tree,
        mdl_vars_nograd_and_inputs: Any,
        prng_key: jax.Array,
    ) -> Any:
        """Takes the place of `gradient.grad_fn`, and hands its findings to `update_states`."""
        no_grad, inputs = mdl_vars_nograd_and_inputs
        call = _train_step.GradCall(loss_fn, mdl_vars_grad, no_grad, inputs, prng_key)
        plan, step = self._plan, call_stack.train_step()
        if step is not None:
            _surroundings.check(plan, step)
        if plan.mode is not Mode.IN_STEP:
            result, forward = _whole_step.run(gradient, call, plan, step)
        elif step is not None:
            accumulator = self._accumulator(step.hparams)
            run = InStep(gradient, accumulator, plan.weighing.under(step.task), call, step.hparams)
            state = layout.load(step.opt_state)[1].state if plan.keeps_state else None
            result, forward = run.run(state)
        elif plan.keeps_state:
            raise ValueError(
                "SubBatchGradient with a guard or a clipper needs the optimizer's state: "
                "call it through paxml.trainer_lib.train_step_single_learner."
            )
        else:
            run = InStep(gradient, Accumulator(rules=plan.rules), plan.weighing, call, None)
            result, forward = run.run(None)
        if forward is not None:
            self._forward.post(forward)
        return result

    def _untrained_variables(
        self, forward: Forward, old_vars: Tree, grads: Tree, hparams: Tree, **verdict: Any
    ) -> tuple[Tree, Tree]:
        """Takes back what a skipped sub-batch did to counters, statistics and FP8 scales.

        Returns the variables as the optimizer's EMA should see them, and the next FP8 scales.
        """
        fp8 = roles.only_fp8(grads, hparams)
        if jax.tree.leaves(fp8) and not forward.knew_variables:
            raise ValueError(
                "This train step hides which variables are FP8 scales, so SubBatchGradient has "
                "averaged them: use paxml.trainer_lib.train_step_single_learner."
            )
        if self._plan.is_plain:
            return old_vars, fp8
        values = forward.settled(**verdict)
        forward.store(values)
        exposed = {k: v for k, v in values.items() if k == base_layer.NON_TRAINABLE}
        fp8 = dtypes.select(verdict["kept"], fp8, roles.only_fp8(old_vars, hparams))
        return _forward_state.placed(exposed, old_vars), fp8

    def _is_valid(
        self, grads: Tree, norms: measuring.Norms, optimizer_name: str | None
    ) -> jax.Array:
        rules = dataclasses.replace(self._plan.rules, guards=())
        reading = Meter().reading(grads, norms)
        _, verdict = rules.admit(rules.init(norms.total.dtype), reading, weight=1, loss=None)
        if base_layer.JaxContext.has_context():
            _summaries.sub_batch(self, norms.total, verdict.valid, optimizer_name)
        return verdict.valid

    def _trained(self, hparams: Tree) -> roles.Trained:
        return roles.Trained.of(hparams, tasks_lib.get_excluded_var_mask_for_grad(hparams, self))

    def _accumulator(self, hparams: Tree) -> Accumulator:
        """The accumulator for a model with these variables."""
        trained = self._trained(hparams)(hparams)
        ranks = {name: len(h.repeat_prefix or ()) for name, h in trees.by_name(trained).items()}
        meter = Meter(layer_rank=lambda name: ranks.get(name, 0), groups=self._groups(trained))
        constrain = _sharding.constraint(hparams)
        return Accumulator(rules=self._plan.rules, meter=meter, constrain=constrain)

    def _optimizer_step(self, var_weight_hparams: Tree, *, is_summed: bool) -> OptimizerStep:
        """The clip and the optimizer for a model. `is_summed` says that `grad_fn` ran the loop."""
        plan, hparams = self._plan, roles.without_fp8(var_weight_hparams, var_weight_hparams)
        accumulator, trained = self._accumulator(hparams), self._trained(hparams)
        if plan.mode is Mode.IN_STEP and not is_summed:  # A whole gradient is a window by itself.
            rules = dataclasses.replace(plan.rules, length=1)
            accumulator = dataclasses.replace(accumulator, rules=rules)
        # Where every call makes a step, adding the updates early would only copy the weights.
        add_updates = None
        if plan.mode is Mode.ACROSS_STEPS and type(self).apply_gradient is Learner.apply_gradient:
            add_updates = functools.partial(self._add_updates, hparams=trained(hparams))
        get_tx = self._base_tx if plan.keeps_state else self.get_grad_tx
        return OptimizerStep(
            accumulator=accumulator,
            clipper=plan.clipper or self._default_clipper(trained(hparams)),
            base=BaseOptimizer(get_tx(hparams), self._summary_sizes),
            trained=trained,
            norm_summaries=self.grad_norm_summary,
            common_dtype=any(o.clip_gradient_norm_to_value for o in self._optimizers().values()),
            add_updates=add_updates,
            whole_windows=plan.whole_windows,
        )

    def _with(self, **settings: Any) -> "Learner":
        """Returns a shallow copy, to call one of Pax's methods with other settings."""
        other = copy.copy(self)
        other.__dict__.update(settings)
        return other

    def _add_updates(self, variables: Tree, updates: Tree, hparams: Tree) -> Tree:
        """Runs Pax's `apply_gradient`, without its summaries."""
        quiet = self._with(var_norm_summary=False, var_norm_individual_vars=False)
        return learners.Learner.apply_gradient(quiet, variables, updates, hparams)

    # `MultiOptimizerLearner` overrides the methods from here on.

    def _base_tx(self, hparams: Tree) -> Any:
        """Pax's masked and vectorized optimizer."""
        return learners.Learner.get_grad_tx(self, hparams)

    def _optimizers(self) -> dict[str, Any]:
        """The optimizers, by the field that holds each."""
        return {"optimizer": self.optimizer}

    def _check_optimizers(self) -> None:
        for where, optimizer in self._optimizers().items():
            fields.limit_of(optimizer, where)
        if self.clipper is not None:
            _plan.warn_of_thresholds(self._optimizers(), "clipper is set")

    def _groups(self, trained_hparams: Tree) -> dict[str, str] | None:
        """The optimizer's name for each variable, where each optimizer has a norm of its own."""
        return None

    def _default_clipper(self, trained_hparams: Tree) -> Any:
        return WholeClipper(name="clip", limit=fields.limit_of(self.optimizer)).transformation()
