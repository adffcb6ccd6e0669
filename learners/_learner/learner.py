"""The Learner, which connects the accumulator to Pax's train step."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from paxml import learners, sgf, tasks_lib
from praxis import base_layer
from praxis.optimizers import BaseOptimizer as Optimizer
from praxis.optimizers import GeneralGradientTransformation

from paxclip.learners._learner import reports, settings, summaries, surroundings
from paxclip.learners._learner.settings import Settings
from paxclip.learners._learner.sub_batch_gradient import SubBatchGradient
from paxclip.learners._modes.in_one_step import InOneStep
from paxclip.learners._modes.job import Job
from paxclip.learners._stock import forward_state, handover, sharding, train_step
from paxclip.learners._stock.forward_state import Fate
from paxclip.learners._stock.handover import Forward, Handover, NewWeights
from paxclip.optimizers._base import dtypes, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import of_whole
from paxclip.optimizers._norms import measuring
from paxclip.optimizers._pax import fields, layout, roles
from paxclip.optimizers._pax.base_optimizer import BaseOptimizer, Shapes
from paxclip.optimizers._pax.optimizer_step import OptimizerStep
from paxclip.optimizers._pax.transformation import transformation
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Summed
from paxclip.optimizers._window.meter import Meter


class Learner(learners.Learner):
    """Pax's Learner, with one clip on the whole batch's gradient.

    A sub-batch's norm only detects anomalies. Accumulate across steps with
    `paxclip.optimizers.ShardedStaticAccumulator` as the `optimizer`, or within one step with
    `SubBatchGradient` as the `stochastic_gradient`.

    The result is the big batch's, or the loss is refused when it is first traced. With whole
    windows and within one step, any loss is exact. Across steps, its terms must be divided by one
    count, and random draws agree with the big batch's in distribution.

    Attributes:
        on_anomaly: `"replace"`, `"drop"` or `"skip_window"`. `None` means `"replace"`, or `"drop"`
            under `SubBatchGradient`.
        guard: A `paxclip.optimizers.Guard`, or a list of them.
        clipper: A transformation, or a list of them, in place of the optimizers' thresholds.
        exact: False takes each sub-batch for a batch of its own, as ghost batch norm does. The
            gradient is then the weighted mean of theirs.
        max_passes: How often each sub-batch may run forward through the model, as in
            `paxclip.optimizers.sub_batched`.
        weigh_by: Under `exact=False`, a sub-batch's weight. Name one half of a scalar's pair, as
            `"avg_xent.weight"` or `"num_tokens.value"`, or write `"equal"`. `None` takes the one
            count that divides the loss, or else the weight that the model returns with it.
        save_bad_batches: How many of the run's first anomalous batches `TrainProgram` saves in the
            log folder, under `bad_batches`.
        replica_axis: The mesh axis, or axes, whose replicas each sum their own rows and exchange
            the gradient once a window. `None` takes every axis that splits the batch and no trained
            variable. An axis that does split variables gathers them once a window, and each device
            then holds a sum of that size. `()` exchanges each sub-batch's gradient, which makes its
            norm exact. Under pmap there is always one exchange.
        num_tiles: Into how many tiles of tokens each sub-batch's logits are cut, so that they are
            never held whole. `None` chooses where the Learner accumulates, and 1 is off.

    Raises:
        ValueError: The fields cannot work together. The message names them and the fix.
        TypeError: `guard` or `clipper` is of the wrong kind.
    """

    on_anomaly: str | None = None
    guard: Any = None
    clipper: Any = None
    weigh_by: str | None = None
    save_bad_batches: int = 0
    exact: bool = True
    max_passes: int = 4
    replica_axis: str | Sequence[str] | None = None
    num_tiles: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._get_grad_tx = settings.unwrapped(self.optimizer).get_grad_transformation
        self._settings = Settings.read(self)
        self.clipper = self._settings.clipper
        self._handover = Handover()
        self._summary_shapes: dict[Hashable, Shapes] = {}
        self.stochastic_gradient: sgf.BaseStochasticGradient = train_step.with_grad_fn(
            self.stochastic_gradient or sgf.StandardGradient(), self._grad_fn
        )
        self._check_optimizers()
        self._scales_its_own_way = settings.check_overrides(type(self), self._settings)

    def get_grad_tx(self, var_weight_hparams: Tree) -> GeneralGradientTransformation:
        """Returns Pax's own transformation, with paxclip's state beside its own if there is any."""
        if not self._settings.keeps_state:
            return self._base_tx(var_weight_hparams)
        return transformation(self._optimizer_step(var_weight_hparams, None), var_weight_hparams)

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
        if self._settings.mode.spans_steps and overrides_step:
            raise ValueError(
                f"{type(self).__name__} has its own update_states, in which scale_gradients would "
                "clip each sub-batch: call super().update_states, and put the rest in clipper."
            )
        given = (clip_gradient_norm_to_value, clip_gradient_single_norm_to_value)
        thresholds = dict(zip(fields.CLIP_FIELDS, given, strict=True))
        limit = fields.limit_of(self.optimizer, "scale_gradients", **thresholds)
        leaves = trees.gradients(raw_grads)
        norms = measuring.measure(leaves)
        if type(self).get_grad_norm_valid_step is Learner.get_grad_norm_valid_step:
            valid = self._is_valid(raw_grads, norms, optimizer_name)
        else:
            _, valid = self.get_grad_norm_valid_step(raw_grads, optimizer_name)
        clipped, record = limit.apply(leaves, norms, limit.init(norms.total.dtype))
        if base_layer.JaxContext.has_context():
            values = summaries.clip_record(
                record, per_tensor=limit.per_tensor, norms=self.grad_norm_summary, rate=False
            )
            summaries.learning(values, optimizer_name)
            summaries.gradients(self, raw_grads, norms.parts, [optimizer_name] * len(leaves))
        return trees.with_gradients(raw_grads, clipped), valid

    def update_states(
        self, grads: Tree, states: Tree, old_vars: Tree, var_weight_hparams: Tree
    ) -> tuple[Tree, Tree]:
        """Takes one Pax step's gradient, and returns the updates and the next optimizer state."""
        options, mode, mail = self._settings, self._settings.mode, self._handover
        forward = mail.take_forward(is_needed=self.exact and mode.accumulates)
        if self._scales_its_own_way:
            updates, states = super().update_states(grads, states, old_vars, var_weight_hparams)
            return updates, states

        step = self._optimizer_step(var_weight_hparams, forward.summed)
        optimized = functools.partial(roles.without_fp8, hparams=var_weight_hparams)
        if options.keeps_state:
            base, entry = layout.load(states)
        else:  # Pax's state tree has no room for the entry, and a whole window needs none kept.
            base, entry = states, step.first_entry(optimized(old_vars), states)

        added = reports.Added.of(step.accumulator, entry, step.trained(optimized(grads)), forward)
        closed = step.accumulator.close(added.window, clippers=entry.clip)
        # Where the step's batch is the window, it shares the window's fate.
        weight = added.weight if mode.spans_steps else jnp.where(closed.step, added.weight, 0)
        fate = Fate(weight, closed.step, calls=mode.steps_per_window)
        if mail.is_report_wanted:
            before = entry.ledger
            if not options.keeps_state:
                before = before.replace(optimizer_steps=layout.count_steps(base, jnp.int32(0)))
            mail.report.post(reports.of_step(options.rules, before, closed, added))

        variables, fp8 = self._untrained(forward, old_vars, grads, var_weight_hparams, fate)
        if self.exact and mode.spans_steps:  # Such a loss does not read the scales.
            old = trees.like_structure(roles.only_fp8(old_vars, var_weight_hparams), fp8)
            is_open = (entry.ledger.position > 0) & (entry.ledger.weight != 0)
            fp8 = dtypes.select(is_open, jax.tree.map(jnp.maximum, old, fp8), fp8)
        # Without a stored last window, the summaries describe this one even if it is skipped.
        arguments = (closed, base, entry, optimized(grads), optimized(variables))
        done = step.apply(*arguments, clip_always=not options.keeps_state)
        updates = trees.merge(done.updates, trees.merge(fp8, old_vars))
        if done.weights is not None:
            given = (old_vars, updates)
            mail.new_weights.post(NewWeights(given, done.weights, entry.last.weight_norm))

        if base_layer.JaxContext.has_context():
            step.base.write(done.entry.summaries, optimized(old_vars), base)
            summaries.step(
                self,
                options,
                step,
                done,
                before=entry.ledger,
                weight=weight,
                group_norms=added.group_norms,
                plot_rate=super().plot_learning_rate,
            )
        if options.keeps_state:
            return updates, layout.attach(done.base, done.entry.stored())
        return updates, done.base

    def apply_gradient(
        self, old_vars: Tree, transformed_grads: Tree, var_weight_hparams: Tree
    ) -> Tree:
        """Adds the updates to the weights, as Pax does, but costs nothing between windows."""
        known = self._handover.new_weights.take()
        if known is None or not known.is_for(old_vars, transformed_grads):
            summaries.weights(self, old_vars, None)
            return self._add_updates(old_vars, transformed_grads, var_weight_hparams)
        summaries.weights(self, old_vars, known)
        fp8 = roles.only_fp8(transformed_grads, var_weight_hparams)
        return trees.merge(known.weights, trees.merge(fp8, old_vars))

    def plot_learning_rate(self, step: jax.Array) -> None:
        """Logs the rate, as Pax does. When accumulating, `update_states` logs it instead."""
        if self._settings.is_plain:
            super().plot_learning_rate(step)

    def _grad_fn(
        self,
        gradient: sgf.BaseStochasticGradient,
        loss_fn: train_step.LossFn,
        mdl_vars_grad: Tree,
        mdl_vars_nograd_and_inputs: tuple[Tree, Tree],
        prng_key: jax.Array,
    ) -> train_step.GradResult:
        """Takes the place of `gradient.grad_fn`, and hands its findings to `update_states`."""
        options, (no_grad, inputs) = self._settings, mdl_vars_nograd_and_inputs
        call = train_step.GradCall(loss_fn, mdl_vars_grad, no_grad, inputs, prng_key)
        if step := handover.train_step():
            surroundings.check(options, step, is_window=isinstance(inputs, train_step.Batches))
        job = Job(gradient, call, options.weighing.under(step and step.task), step and step.hparams)
        if options.mode.is_paxs:
            result, forward = job.as_in_pax()
        elif options.mode.spans_steps:
            result, forward = job.across_steps(options.mode.length)
        elif not options.keeps_state:
            result, forward = self._loop(job, step and step.task).run(None)
        elif step:
            result, forward = self._loop(job, step.task).run(layout.load(step.opt_state)[1].state)
        else:
            raise ValueError(
                "With whole windows, a guard or a clipper, grad_fn needs the optimizer's "
                "state: call it through paxml.trainer_lib.train_step_single_learner."
            )
        self._handover.forward.post(forward)
        return result

    def _loop(self, job: Job, task: tasks_lib.SingleTask | None) -> InOneStep:
        """The loop over a window's sub-batches, in the two modes where `grad_fn` runs it."""
        rules, inputs = self._settings.rules, job.call.inputs
        accumulator = self._accumulator(job.hparams) if job.hparams else Accumulator(rules=rules)
        trained = job.hparams and self._trained(job.hparams)(job.hparams)
        axes = self._replica_axes(task, job.hparams, trained, sharding.current_mesh().shape)
        replicas = sharding.replicas(axes, trained)
        if isinstance(job.gradient, SubBatchGradient):
            return job.gradient._loop(job, accumulator, replicas)
        # Auto-sharding traces one batch.
        batches = inputs.each if isinstance(inputs, train_step.Batches) else (inputs,)
        job = job._replace(call=job.call._replace(inputs=batches[0]))
        return InOneStep(job, accumulator.of_length(len(batches)), replicas, batches)

    def _replica_axes(
        self,
        task: tasks_lib.SingleTask | None,
        hparams: Tree,
        trained: Tree,
        sizes: Mapping[str, int],
    ) -> Axes:
        """Those of a mesh of these sizes over which the gradient is to be exchanged once."""
        if (named := self._settings.replica_axis) is not None:
            return sharding.named_axes(named, sizes)
        if not (task and trained and sizes) or sharding.is_automatic():
            return ()
        taken = sharding.axes_of_variables(trained, sizes)
        return tuple(x for x in sharding.axes_of_rows(task, sizes, hparams) if x not in taken)

    def _untrained(
        self, forward: Forward, old_vars: Tree, grads: Tree, hparams: Tree, fate: Fate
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
        if self._settings.is_plain:
            return old_vars, fp8
        exposed = {k: v for k, v in forward.settle(fate).items() if k == base_layer.NON_TRAINABLE}
        fp8 = dtypes.select(fate.weight != 0, fp8, roles.only_fp8(old_vars, hparams))
        return forward_state.placed(exposed, old_vars), fp8

    def _is_valid(
        self, grads: Tree, norms: measuring.Norms, optimizer_name: str | None
    ) -> jax.Array:
        rules = dataclasses.replace(self._settings.rules, guards=())
        reading = Meter().reading(grads, norms)
        _, verdict = rules.admit(rules.init(norms.total.dtype), reading, weight=1, loss=None)
        if base_layer.JaxContext.has_context():
            summaries.sub_batch(self, norms.total, verdict.valid, optimizer_name)
        return verdict.valid

    def _trained(self, hparams: Tree) -> roles.Trained:
        return roles.Trained.of(hparams, tasks_lib.get_excluded_var_mask_for_grad(hparams, self))

    def _accumulator(self, hparams: Tree) -> Accumulator:
        """The accumulator for a model with these variables."""
        trained = self._trained(hparams)(hparams)
        ranks = {name: len(h.repeat_prefix or ()) for name, h in trees.by_name(trained).items()}
        sizes = sharding.current_mesh().shape
        meter = Meter(
            layer_rank=lambda name: ranks.get(name, 0),
            groups=self._groups(trained),
            shards={name: sharding.shards(x, sizes) for name, x in trees.by_name(trained).items()},
        )
        constrain = sharding.constraint(hparams)
        return Accumulator(rules=self._settings.rules, meter=meter, constrain=constrain)

    def _optimizer_step(self, var_weight_hparams: Tree, summed: Summed | None) -> OptimizerStep:
        """The clip and the optimizer for a model. `summed` is there if `grad_fn` ran the loop."""
        options, hparams = self._settings, roles.without_fp8(var_weight_hparams, var_weight_hparams)
        trained = self._trained(hparams)
        # Where every call makes a step, adding the updates early would only copy the weights.
        add_updates = None
        if options.mode.spans_steps and type(self).apply_gradient is Learner.apply_gradient:
            add_updates = functools.partial(self._add_updates, hparams=trained(hparams))
        get_tx = self._base_tx if options.keeps_state else self.get_grad_tx
        length = len(summed.kept) if summed else options.mode.steps_per_window
        return OptimizerStep(
            accumulator=self._accumulator(hparams).of_length(length),
            clipper=options.clipper or self._default_clipper(trained(hparams)),
            base=BaseOptimizer(get_tx(hparams), self._summary_shapes),
            trained=trained,
            norm_summaries=self.grad_norm_summary,
            common_dtype=any(o.clip_gradient_norm_to_value for o in self._optimizers().values()),
            add_updates=add_updates,
            stores=options.mode.stores,
        )

    def _with(self, **changes: object) -> "Learner":
        """Returns a shallow copy, to call one of Pax's methods with other settings."""
        other = copy.copy(self)
        other.__dict__.update(changes)
        return other

    def _add_updates(self, variables: Tree, updates: Tree, hparams: Tree) -> Tree:
        """Runs Pax's `apply_gradient`, without its summaries."""
        quiet = self._with(var_norm_summary=False, var_norm_individual_vars=False)
        return learners.Learner.apply_gradient(quiet, variables, updates, hparams)

    # `MultiOptimizerLearner` overrides the methods from here on.

    def _base_tx(self, hparams: Tree) -> GeneralGradientTransformation:
        """Pax's masked and vectorized optimizer."""
        return learners.Learner.get_grad_tx(self, hparams)

    def _optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by the field that holds each."""
        return {"optimizer": self.optimizer}

    def _check_optimizers(self) -> None:
        for where, optimizer in self._optimizers().items():
            fields.limit_of(optimizer, where)
        if self.clipper is not None:
            settings.warn_of_thresholds(self._optimizers(), "clipper is set")

    def _groups(self, trained_hparams: Tree) -> dict[str, str] | None:
        """The optimizer's name for each variable, where each optimizer has a norm of its own."""
        return None

    def _default_clipper(self, trained_hparams: Tree) -> optax.GradientTransformation:
        return of_whole(fields.limit_of(self.optimizer), "clip")
