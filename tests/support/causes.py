"""Experiments whose losses miss the big batch, each for one reason, for `paxclip check`."""

import jax
import jax.numpy as jnp
import numpy as np
import zoo_models
from paxml import parameterized_experiment, tasks_lib
from praxis import base_input, base_model
from praxis.base_layer import WeightHParams, WeightInit
from praxis.py_utils import NestedMap
from training import Config, optimizer, stock_learner

from paxclip import configs


class Batches(base_input.BaseInput):
    text: bool = False

    def __post_init__(self):
        super().__post_init__()
        self._step = 0

    def get_next(self):
        self._step += 1
        if self.text:
            return zoo_models.text(self._step)
        generator = np.random.default_rng(self._step)
        x = np.float32(generator.normal(size=(8, 40)))
        return NestedMap(x=x, mask=np.float32(generator.integers(0, 5, 8) ** 2))


class Faulty(base_model.BaseModel):
    fault: str = ""

    def setup(self):
        self.create_variable("w", WeightHParams([40], WeightInit.Constant(0.1)))

    def compute_predictions(self, batch):
        x = batch.x - batch.x.mean(0) if self.fault == "centred" else batch.x
        return x @ self.theta.w

    def compute_loss(self, y, batch):
        total, tokens, one = jnp.sum(y**2 * batch.mask), batch.mask.sum(), jnp.ones(())
        losses = {
            "by rows": (total / len(y), tokens),
            "by another scalar": (total / tokens, one),
            "by a secret": (total / jnp.square(batch.mask).sum(), tokens),
            "two means": (total / tokens + jnp.mean(y**4), tokens),
            "a sum": (total, one),
            "centred": (total / tokens, tokens),
            "contrastive": (
                -jnp.diag(jax.nn.log_softmax(jnp.outer(y, y) ** 2 / (1 + len(y)))).mean(),
                one,
            ),
        }
        scalars = {"total_loss": losses[self.fault]}
        if self.fault != "by a secret":
            scalars["num_tokens"] = (tokens, one)
        if self.fault == "two means":
            scalars["error"] = (total / tokens, tokens)
        return scalars, {"y": y}


def _experiment(task, mode, **data):
    config = Config(
        parameterized_experiment.ParameterizedExperiment,
        task=task,
        train_datasets=[Config(Batches, batch_size=8, is_training=True, **data)],
    )
    configs.adopt(config, num_sub_batches=2, mode=mode)
    return config


def faulty(fault, mode="across_steps"):
    task = Config(tasks_lib.SingleTask, name="task", model=Config(Faulty, name="m", fault=fault))
    task.train.learner = stock_learner(optimizer())
    return _experiment(task, mode)


def combined(power):
    def combine(params, parts):
        total, tokens = parts.sums["error"]
        return total / tokens + jnp.mean(parts.rows["y"] ** power)

    config = faulty("two means", "in_step")
    config.task.train.learner.stochastic_gradient.combine = combine
    return config


def from_zoo(name, mode="in_step"):
    return _experiment(zoo_models.ZOO[name].task(), mode, text=True)
