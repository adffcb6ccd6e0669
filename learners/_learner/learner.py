"""The Learner, which connects the accumulator to Pax's train step."""

import copy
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
from paxclip.learners._modes.separately import Separately
from paxclip.learners._stock import handover, sharding, train_step
from paxclip.learners._stock.handover import Handover, NewWeights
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
        self.clipper = settings.read_clipper(self.clipper)
        self._settings = Settings(self)
        self._handover = Handover()
        self._summary_shapes: dict[Hashable, Shapes] = {}
        # A wrapper would not do, because the train step tests the class to find DP-SGD's summaries.
        gradient = copy.copy(self.stochastic_gradient or sgf.StandardGradient())
        gradient.grad_fn = functools.partial(self._grad_fn, gradient)
        self.stochastic_gradient: sgf.BaseStochasticGradient = gradient
        for where, optimizer in self._optimizers().items():
            fields.limit_of(optimizer, where)
        if self.clipper is not None:
            settings.warn_of_thresholds(self._optimizers(), "clipper is set")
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
        norm = measuring.measure(trees.gradients(raw_grads)).total
        return norm, self._is_valid(norm, optimizer_name)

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
            valid = self._is_valid(norms.total, optimizer_name)
        else:
            _, valid = self.get_grad_norm_valid_step(raw_grads, optimizer_name)
        clipped, record = limit.apply(leaves, norms, limit.init(norms.total.dtype))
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
        if not mode.spans_steps:  # The step's batch is the window, and shares its fate.
            added = added._replace(weight=jnp.where(closed.step, added.weight, 0))
        if mail.is_report_wanted:
            before = entry.ledger
            if not options.keeps_state:
                before = before.replace(optimizer_steps=layout.count_steps(base, jnp.int32(0)))
            mail.report.post(reports.of_step(options.rules, before, closed, added))

        # A skipped sub-batch leaves the counters, statistics and FP8 scales as they were.
        variables, fp8 = old_vars, forward.fp8(grads, var_weight_hparams)
        if not options.is_plain:
            is_kept, old_fp8 = added.weight != 0, roles.only_fp8(old_vars, var_weight_hparams)
            variables = forward.settle(old_vars, is_kept, closed.step, mode.steps_per_window)
            fp8 = dtypes.select(is_kept, fp8, old_fp8)
            if self.exact and mode.spans_steps:  # Such a loss does not read the scales.
                is_open = (entry.ledger.position > 0) & (entry.ledger.weight != 0)
                largest = jax.tree.map(jnp.maximum, trees.like_structure(old_fp8, fp8), fp8)
                fp8 = dtypes.select(is_open, largest, fp8)
        # Without a stored last window, the summaries describe this one even if it is skipped.
        arguments = (closed, base, entry, optimized(grads), optimized(variables))
        done = step.apply(*arguments, clip_always=not options.keeps_state)
        updates = trees.merge(done.updates, trees.merge(fp8, old_vars))
        if done.weights is not None:
            given = (old_vars, updates)
            mail.new_weights.post(NewWeights(given, done.weights, entry.last.weight_norm))

        if base_layer.JaxContext.has_context():
            step.base.write(done.entry.summaries, optimized(old_vars), base)
            summaries.step(self, step, done, added, plot_rate=super().plot_learning_rate)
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
        rules, inputs, gradient = self._settings.rules, job.call.inputs, job.gradient
        accumulator = self._accumulator(job.hparams) if job.hparams else Accumulator(rules=rules)
        trained = job.hparams and self._trained(job.hparams)(job.hparams)
        axes = self._replica_axes(task, job.hparams, trained, sharding.current_mesh().shape)
        replicas = sharding.replicas(axes, trained)
        # Auto-sharding traces one batch.
        batches = inputs.each if isinstance(inputs, train_step.Batches) else (inputs,)
        is_split = self.exact and (len(batches) > 1 or rules.length != 1)
        kind = InOneStep if is_split else Separately
        if isinstance(gradient, SubBatchGradient):
            job = job._replace(gradient=gradient.per_sub_batch or sgf.StandardGradient())
            return kind(job, accumulator, replicas, (), gradient.counts, gradient.group_size)
        job = job._replace(call=job.call._replace(inputs=batches[0]))
        return kind(job, accumulator.of_length(len(batches)), replicas, batches)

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

    def _is_valid(self, norm: jax.Array, optimizer_name: str | None) -> jax.Array:
        rules = self._settings.rules
        valid = (norm < (rules.max_norm or jnp.inf)) | (not rules.judge)
        summaries.sub_batch(self, norm, valid, optimizer_name)
        return valid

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
            clipper=self.clipper or self._default_clipper(trained(hparams)),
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

    def _base_tx(self, hparams: Tree) -> GeneralGradientTransformation:
        """Pax's masked and vectorized optimizer."""
        # Pax picks its kind of chain by the optimizer's class, so show it the wrapped one.
        plain = self._with(optimizer=settings.unwrapped(self.optimizer))
        return super(Learner, plain).get_grad_tx(hparams)

    # `MultiOptimizerLearner` overrides the methods from here on.

    def _optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by the field that holds each."""
        return {"optimizer": self.optimizer}

    def _groups(self, trained_hparams: Tree) -> dict[str, str] | None:
        """The optimizer's name for each variable, where each optimizer has a norm of its own."""
        return None

    def _default_clipper(self, trained_hparams: Tree) -> optax.GradientTransformation:
        return of_whole(fields.limit_of(self.optimizer), "clip")
