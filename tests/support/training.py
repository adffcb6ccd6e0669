"""Helpers for the tests that need Pax."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from helpers import mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from paxml import learners as stock
from paxml import tasks_lib, trainer_lib
from praxis import base_layer, base_model, pax_fiddle, schedules
from praxis import optimizers as praxis
from praxis.base_layer import WeightHParams, WeightInit
from praxis.base_layer import WeightHParamsCollection as Collection
from praxis.py_utils import NestedMap

from paxclip import learners, optimizers
from paxclip.configs import _language_model
from paxclip.learners._stock.train_step import Batches

Config = pax_fiddle.Config


def optimizer(cls=praxis.ShardedSgd, **fields):
    return Config(cls, **{"learning_rate": 1.0, "lr_schedule": Config(schedules.Constant)} | fields)


def accumulator(length, wrapped=None, cls=optimizers.ShardedStaticAccumulator, **fields):
    return Config(cls, optimizer_tpl=wrapped or optimizer(), num_sub_batches=length, **fields)


def stock_accumulator(length, **fields):
    outer = {"learning_rate": 1.0, "lr_schedule": Config(schedules.Constant)} | fields
    return accumulator(length, cls=praxis.ShardedStaticAccumulator, **outer)


def learner(main, auxiliary=None, pattern=".*aux", module=learners, **fields):
    fields = {"name": "learner", "loss_name": "total_loss", "optimizer": main} | fields
    if auxiliary is None:
        return Config(module.Learner, **fields)
    extra = {"auxiliary_regex": [pattern], "auxiliary_names": ["aux"]} | fields
    return Config(module.MultiOptimizerLearner, auxiliary_optimizers=[auxiliary], **extra)


stock_learner = functools.partial(learner, module=stock)


def accumulating(mode, length, main, *args, **fields):
    if mode in ("across_steps", "whole_windows"):
        is_whole = mode == "whole_windows"
        wrapped = accumulator(length, main, ema_decay=main.ema_decay, whole_windows=is_whole)
        return learner(wrapped, *args, **fields)
    gradient = Config(learners.SubBatchGradient, num_sub_batches=length)
    return learner(main, *args, stochastic_gradient=gradient, **fields)


def tree(**leaves):
    return NestedMap({name: jnp.asarray(value, jnp.float32) for name, value in leaves.items()})


def hparams_of(variables):
    """A variable whose name starts with "stack" has one leading dimension of layers."""
    return NestedMap(
        {
            name: WeightHParams(x.shape[1:], dtype=x.dtype, repeat_prefix=[len(x)])
            if name.startswith("stack")
            else WeightHParams(x.shape, dtype=x.dtype)
            for name, x in variables.items()
        }
    )


def plain_keys(summaries):
    trim = base_layer.trim_summary_type_from_key
    return {trim(key): np.asarray(value) for key, value in summaries.items()}


class Direct:
    """Calls a learner's methods as the trainer does, with given gradients."""

    def __init__(self, config, variables, hparams=None, jit=True):
        self.learner, self.variables = pax_fiddle.build(config), variables
        self.hparams = hparams or hparams_of(variables)
        self.state = self.learner.get_grad_tx(self.hparams).init(variables)
        self.step, self.count = jax.jit(self._step) if jit else self._step, 0

    def _step(self, grads, state, variables, count):
        with base_layer.JaxContext.new_context():
            self.learner.plot_learning_rate(count)
            updates, state = self.learner.update_states(grads, state, variables, self.hparams)
            variables = self.learner.apply_gradient(variables, updates, self.hparams)
            return variables, state, base_layer.all_global_summaries()

    def feed(self, *gradients):
        for grads in gradients:
            result = self.step(grads, self.state, self.variables, jnp.int32(self.count))
            self.variables, self.state, self.count = *result[:2], self.count + 1
            self.summaries = plain_keys(result[2])
        return self


def moved(config, *gradients):
    """How far these gradients move weights that start at zero."""
    zeros = jax.tree.map(jnp.zeros_like, gradients[0])
    return jax.tree.map(jnp.negative, Direct(config, zeros).feed(*gradients).variables)


@jax.custom_vjp
def record_amax(x, amax):
    return x


record_amax.defvjp(lambda x, amax: (x, jnp.abs(x).max()), lambda amax, g: (g, amax))


class Regression(base_model.BaseModel):
    """A linear model with a running statistic, a counter, and an FP8-style variable."""

    noise: float = 0.0
    is_running: bool = False
    """Whether the statistic reads the batch. Across steps, that needs `exact=False`."""

    def setup(self):
        self.create_variable("w", WeightHParams([3], WeightInit.Constant(0.5)))
        self.create_variable("aux", WeightHParams([], WeightInit.Constant(0.1)))
        zero = functools.partial(WeightHParams, [], WeightInit.Constant(0))
        self.create_variable("amax", zero(collections=[Collection.OVERWRITE_WITH_GRADIENT]))
        mean, rows = ([c] for c in (Collection.REQUIRES_MEAN_SYNC, Collection.REQUIRES_SUM_SYNC))
        self.create_variable("mean", zero(collections=mean), trainable=False)
        self.create_variable("rows", zero(dtype=jnp.int32, collections=rows), trainable=False)

    def compute_predictions(self, batch):
        seen = batch.x.mean() if self.is_running else 1
        self.update_var("mean", (self.get_var("mean") + seen) / 2)
        self.update_var("rows", self.get_var("rows") + len(batch.x))
        return record_amax(batch.x, self.theta.amax) @ self.theta.w + self.theta.aux

    def compute_loss(self, predictions, batch):
        noise = jnp.zeros_like(predictions)
        if self.noise:
            noise = self.noise * jax.random.uniform(self.next_prng_key(), predictions.shape)
        errors, weight = jnp.square(predictions + noise), batch.mask.sum()
        loss = jnp.sum(errors * batch.mask) / jnp.maximum(weight, 1e-6)
        self.add_summary("error", loss)
        scalars = {"total_loss": (loss, weight), "x": (batch.x.mean(), jnp.float32(len(errors)))}
        return scalars, NestedMap(errors=errors, noise=noise)


def rows(count, seed=0):
    generator = np.random.default_rng(seed)
    mask = np.float32(generator.integers(0, 5, count) ** 2)
    return NestedMap(x=np.float32(generator.normal(size=(count, 3))), mask=mask)


def big_batches(windows, size=16):
    """`Regression` in NumPy, at rate 0.1 and clipped to 0.5. Returns the weights and the losses."""
    weights, losses = np.array([0.5, 0.5, 0.5, 0.1]), []
    for seeds in windows:
        batches = [rows(size, seed) for seed in seeds]
        x, mask = (np.float64(np.concatenate([b[k] for b in batches])) for k in ("x", "mask"))
        x = np.pad(x, [(0, 0), (0, 1)], constant_values=1)
        losses.append(np.average((x @ weights) ** 2, weights=mask))
        gradient = 2 * (x @ weights * mask) @ x / mask.sum()
        weights = weights - 0.1 * gradient / max(1, np.linalg.norm(gradient) / 0.5)
    return weights, losses


def transformer():
    return _language_model.model(width=16, depth=2, head_size=2)


def tokens(count, seed=0):
    generator = np.random.default_rng(seed)
    ids = generator.integers(1, 256, (count, 9), np.int32)
    weights = np.float32(np.arange(8) < generator.integers(0, 9, (count, 1)))
    return NestedMap(ids=ids[:, :-1], labels=ids[:, 1:], weights=weights, paddings=1 - weights)


def split(batch, length):
    """The sub-batches that `SubBatchGradient` takes."""
    return [jax.tree.map(lambda x, i=i: x[i::length], batch) for i in range(length)]


def traced_warnings(config, model, batch, replicas=None):
    """What paxclip says when Pax's train step is traced, from shapes alone."""
    task = Config(tasks_lib.SingleTask, name="task", model=model.clone().set(name="model"))
    task.train.learner = config
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        task = pax_fiddle.build(task)
        hparams = task.model.abstract_init_with_metadata(batch)
        if getattr(config.optimizer, "whole_windows", False):
            batch = Batches((batch,) * config.optimizer.num_sub_batches)

        def step(state):
            key = jax.random.PRNGKey(0)
            return trainer_lib.train_step_single_learner(
                task, state, key, batch, jnp.float32, hparams
            )

        axes = [(base_layer.PMAP_PARALLEL_AXIS_NAME, replicas)] if replicas else None
        jax.make_jaxpr(step, axis_env=axes)(task.create_train_state_unpadded_shapes(hparams))
    return [str(each.message) for each in caught if str(each.message).startswith("paxclip")]


_initial = {}


class Trainer:
    """Pax's own train step, on one device, under pmap (a count), or on a mesh (a shape)."""

    def __init__(self, config, model, batch, layout=None, **task_fields):
        task = Config(tasks_lib.SingleTask, name="task", model=model.clone().set(name="model"))
        task.set(**task_fields).train.set(learner=config, variable_norm_summary=False)
        self.mesh, self.replicas = None, layout if isinstance(layout, int) else None
        if isinstance(layout, tuple):
            self.mesh = mesh(layout, ("replica", "data", "mdl"))
            if hasattr(model, "lm_tpl"):
                _language_model.shard(task, layout)
            else:
                task.model.set(ici_mesh_shape=layout, mesh_axis_names=self.mesh.axis_names)
        self.task = pax_fiddle.build(task)
        self.hparams = self.task.model.abstract_init_with_metadata(batch)
        shapes = tuple(tuple(x.full_shape) for x in jax.tree.leaves(self.hparams))
        known = (model.cls, jax.tree.structure(self.hparams), shapes)
        if known not in _initial:
            state, _ = trainer_lib.initialize_model_state(
                self.task, jax.random.PRNGKey(0), batch, True
            )
            _initial[known] = jax.device_get(state.mdl_vars)
        self.start = _initial[known]
        self.state = jax.jit(lambda v: self.task.create_train_state(v, self.hparams))(self.start)

        def step(state, batch):
            key, dtype = jax.random.PRNGKey(1), model.fprop_dtype or jnp.float32
            return trainer_lib.train_step_single_learner(
                self.task, state, key, batch, dtype, self.hparams
            )

        self.step = jax.jit(step)
        if self.replicas:
            self.step = jax.pmap(step, base_layer.PMAP_PARALLEL_AXIS_NAME)
            self.state = jax.pmap(lambda _, state: state, in_axes=(0, None))(
                np.arange(self.replicas), self.state
            )
        elif self.mesh:
            specs = self.task.create_train_state_partition_specs(self.hparams)
            shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)
            inputs = NamedSharding(self.mesh, P(("replica", "data")))
            self.shardings = shardings, inputs
            self.step = jax.jit(step, in_shardings=self.shardings, out_shardings=(shardings, None))

    def _shared_out(self, batch):
        if not self.replicas:
            return batch
        return jax.tree.map(lambda x: x.reshape(self.replicas, -1, *x.shape[1:]), batch)

    def compile(self, batch):
        """Makes `step` the compiled program for such batches."""
        with self.mesh or contextlib.nullcontext():
            self.step = self.step.lower(self.state, self._shared_out(batch)).compile()
        return self

    def feed(self, *batches):
        for batch in map(self._shared_out, batches):
            with self.mesh or contextlib.nullcontext():
                self.state, output = jax.block_until_ready(self.step(self.state, batch))
            self.output = self.on_host(output)
            self.summaries = plain_keys(self.output.summary_tensors)
        return self

    def windows(self, mode, length, *batches):
        for batch in batches:
            parts = split(batch, length)
            calls = {"across_steps": parts, "whole_windows": [Batches(tuple(parts))]}
            self.feed(*calls.get(mode, [batch]))
        return self

    def on_host(self, value):
        return jax.tree.map(lambda x: np.asarray(x)[-1 if self.replicas else ...], value)

    @property
    def variables(self):
        return self.on_host(self.state.mdl_vars)

    @property
    def change(self):
        change = jax.tree.map(np.subtract, self.variables["params"], self.start["params"])
        return {name: value for name, value in change.items() if name != "amax"}
