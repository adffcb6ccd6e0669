"""A model of repeated layers, whose gradient is most of what its replicas exchange."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from paxml import parameterized_experiment, tasks_lib, trainer_lib
from praxis import base_input, base_layer, base_model, layers
from praxis.py_utils import NestedMap
from training import Config, optimizer, stock_learner

from paxclip import configs

WIDTH, DEPTH, K = 256, 2, 8


class Dense(base_layer.BaseLayer):
    def setup(self):
        sharded = {"mesh_shape": self.mesh_shape, "tensor_split_dims_mapping": ["data", "mdl"]}
        init = base_layer.WeightInit.Gaussian(0.01)
        self.create_variable("w", base_layer.WeightHParams([WIDTH, WIDTH], init, **sharded))

    def __call__(self, x):
        x = x + jnp.tanh(x @ self.theta.w)
        return base_layer.maybe_shard(x, [("replica", "data"), None, "mdl"], self.mesh_axis_names)


class Deep(base_model.BaseModel):
    depth: int = DEPTH

    def setup(self):
        self.create_child("stack", Config(layers.Repeat, sub_tpl=Config(Dense), x_times=self.depth))
        init = base_layer.WeightInit.Constant(0.01)
        self.create_variable("aux", base_layer.WeightHParams([WIDTH], init))

    def compute_predictions(self, batch):
        return self.stack(batch.x) @ self.theta.aux

    def compute_loss(self, predictions, batch):
        errors, weight = jnp.square(predictions - batch.y), batch.mask.sum()
        loss = jnp.sum(errors * batch.mask) / weight
        return {"total_loss": (loss, weight)}, NestedMap(errors=errors)


def batch(rows, seed, flaw=None):
    """A flaw lies in the last row, which is the last replica's, in the last sub-batch."""
    generator = np.random.default_rng(seed)
    x, y = (np.float32(generator.normal(size=(rows, 4, *rest))) for rest in ([WIDTH], []))
    y[-1] *= {None: 1, "nan": np.nan, "spike": 1e5}[flaw]
    mask = np.float32(np.arange(4) < generator.integers(1, 5, (rows, 1)))
    return NestedMap(x=x, y=y, mask=mask)


FLAWS = {2: "nan", 3: "spike"}
"""By optimizer step. The guard has seen enough sub-batches by then."""


class Rows(base_input.BaseInput):
    """All hosts' rows together are one host's. Each `length` batches make a window."""

    length: int = 1

    def __post_init__(self):
        super().__post_init__()
        self._count = 0

    def get_next(self):
        step, index = divmod(self._count, self.length)
        self._count += 1
        rows = self.batch_size * self.num_infeed_hosts * self.length
        return jax.tree.map(
            lambda x: np.split(x[index :: self.length], self.num_infeed_hosts)[
                self.infeed_host_index
            ],
            batch(rows, step, FLAWS.get(step)),
        )


def experiment(mode, pmap):
    """Four windows of 32 rows, on one replica for each device."""
    task = Config(tasks_lib.SingleTask, name="task", model=Config(Deep, name="model"))
    if not pmap:
        mesh = {"mesh_axis_names": ["replica", "data", "mdl"]}
        task.model.set(ici_mesh_shape=[jax.device_count(), 1, 1], **mesh)
    learner = stock_learner(optimizer(learning_rate=0.01))
    task.train.set(learner=learner, num_train_steps=4, eval_skip_train=True)
    length = K if mode == "whole_windows" else 1
    rows = 32 // length // jax.process_count()
    config = Config(
        parameterized_experiment.ParameterizedExperiment,
        task=task,
        train_datasets=[Config(Rows, is_training=True, batch_size=rows, length=length)],
    )
    configs.adopt(config, num_sub_batches=K, mode=mode, skip_spikes=True, stop_after=20)
    config.task.train.learner.on_anomaly = "drop"
    return config


def copies_beside_the_sum(run, inputs, folder):
    """The temporaries of a step that ends with its gradient, in copies of the weights.

    JAX 0.4.26 gives no figures for a CPU, but its compiler's dump has them.
    """

    def gradient(state, inputs):
        masks, kept = trainer_lib.get_excluded_var_masks(run.hparams, run.task.learners[0]), []

        def grad_fn(**arguments):
            kept.extend(trainer_lib._get_default_grad_fn(*masks)(**arguments))
            return kept

        arguments = (jax.random.PRNGKey(0), inputs, run.task.model.fprop_dtype, run.hparams)
        trainer_lib.train_step_single_learner(run.task, state, *arguments, grad_fn=grad_fn)
        return kept[1]

    shardings = {"in_shardings": run.shardings} if run.mesh else {}
    with run.mesh or contextlib.nullcontext():
        jax.jit(gradient, **shardings).lower(run.state, inputs).compile(
            {"xla_dump_to": str(folder)}
        )
    (dump,) = folder.glob("*buffer-assignment.txt")
    sizes = re.findall(r"allocation \d+: size (\d+),.*preallocated-temp", dump.read_text())
    return sum(map(int, sizes)) / sum(x.nbytes for x in jax.tree.leaves(run.start))
