"""Losses that are written in `compute_loss` as for any Pax model, and experiments that run them."""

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


def examples(count, seed=0):
    generator = np.random.default_rng(seed)
    return NestedMap(
        x=np.float32(generator.normal(size=(count, 5, 3))),
        mask=np.float32(np.arange(5) < generator.integers(1, 6, (count, 1))),
        label=np.int32(generator.integers(0, 2, count)),
        is_labelled=np.float32(generator.random(count) < 0.6),
        partner=np.int32(generator.permutation(count)),
    )


def contrastive(left, right, labels):
    scores = jax.nn.log_softmax(left @ right.T)
    return -scores[jnp.arange(len(left)), labels].mean()


class Own(base_model.BaseModel):
    terms: tuple = ("tokens",)

    def setup(self):
        self.create_variable("w", WeightHParams([3, 8], WeightInit.Gaussian(1.0)))
        self.create_variable("head", WeightHParams([8, 4], WeightInit.Gaussian(1.0)))

    def compute_predictions(self, batch):
        return jnp.tanh(batch.x @ self.theta.w)

    def compute_loss(self, hidden, batch):
        tokens, rows, pooled = batch.mask.sum(), len(hidden), hidden.mean(1)
        errors, places = jnp.square(hidden[..., 0] - 1) * batch.mask, jnp.arange(rows)
        logits, gates = pooled @ self.theta.head, jax.nn.softmax(hidden @ self.theta.head)
        xent = -jax.nn.log_softmax(logits)[places, batch.label]
        ids = batch.label
        load = jax.nn.one_hot(gates.argmax(-1), 4).mean((0, 1))
        terms = {
            "tokens": lambda: errors.sum() / tokens,
            "labelled": lambda: xent @ batch.is_labelled / jnp.maximum(batch.is_labelled.sum(), 1),
            "contrastive": lambda: contrastive(pooled[:, :4], pooled[:, 4:], places),
            "balance": lambda: 4 * jnp.sum(load * gates.mean((0, 1))),
            # These are one mean, whatever weight comes with them.
            "rows": lambda: xent.mean(),
            "floored rows": lambda: xent.sum() / jnp.maximum(rows, 1),
            "positions": lambda: errors.mean(),
            "ones": lambda: xent.sum() / jnp.ones_like(xent).sum(),
            "shared out": lambda: jnp.sum(
                hidden[..., 1] * (batch.mask / (batch.mask.sum() + 1e-8))
            ),
            "halved": lambda: jnp.sum(hidden[..., 2] * batch.mask) / (2 * batch.mask.sum(0)).sum(),
            "ignored": lambda: jnp.where(ids == 0, 0, xent).sum() / ((ids != 0).sum() + 1e-8),
            "by scales": lambda: jnp.sum(errors.sum(0) / (tokens * np.arange(1.0, 6) + 1e-8)),
            "tested": lambda: jnp.where(
                tokens > 0, errors.sum() / jnp.where(tokens == 0, 1, tokens), 0
            ),
            "decay": lambda: 0.1 * jnp.square(self.theta.w).sum(),
            "neighbours": lambda: jax.nn.softplus(logits[::2, 0] - logits[1::2, 0]).mean(),
            "halves": lambda: jax.nn.softplus(jnp.subtract(*jnp.split(logits[:, 0], 2))).mean(),
            # These are not.
            "sum": lambda: errors.sum(),
            "root": lambda: jnp.sqrt(errors.sum() / tokens),
            "centred": lambda: jnp.abs(pooled - pooled.mean(0)).mean(),
            "largest": lambda: logits.max(),
            "learned": lambda: jnp.sum(gates[..., 0] * errors) / gates[..., 0].sum(),
            "smoothed": lambda: errors.sum() / (tokens + 1),
            "floored": lambda: errors.sum() / jnp.maximum(tokens, 100),
            "by column": lambda: jnp.sum(errors.sum(0) / jnp.maximum(batch.mask.sum(0), 1)),
            "gated": lambda: errors.sum() / tokens * (batch.is_labelled.sum() > 0),
            "less one": lambda: xent.sum() / (rows - 1),
            "balanced": lambda: xent.mean() * jax.lax.stop_gradient(errors.mean() / xent.mean()),
            "focal": lambda: xent.sum() / jnp.maximum(batch.is_labelled.sum(), 1),
            "decay by rows": lambda: jnp.square(self.theta.w).sum() / rows,
            "dice": lambda: jnp.divide(*jnp.stack([xent, xent + batch.label], 1).sum(0)),
            "integers": lambda: xent.mean() / jnp.maximum(rows - 1, 1),
            "in a branch": lambda: jax.lax.cond(True, lambda: xent / rows, lambda: xent).mean(),
            "unmasked": lambda: xent.sum() / (batch.is_labelled.sum() + 1e-8),
            "unless alone": lambda: xent.mean() + (jnp.sin(xent).mean() if rows > 1 else 0),
            "relabelled": lambda: logits[places, jnp.int32(xent > xent.mean())].mean(),
            "table if alone": lambda: jnp.mean(logits * (np.arange(4.0) * min(rows, 2))),
            "capped": lambda: xent.sum() / min(rows, 64),
            "only if large": lambda: xent.mean() + (errors.mean() if rows > 32 else 0),
            # These pair rows in ways that no slice shows.
            "hidden neighbours": lambda: contrastive(
                pooled, logits @ self.theta.head.T, places ^ 1
            ),
            "hidden halves": lambda: contrastive(
                pooled, logits @ self.theta.head.T, (places + rows // 2) % rows
            ),
            "signs": lambda: jnp.mean(jnp.where(places % 2, xent, -xent)),
            "fours": lambda: jnp.mean(
                xent * jax.ops.segment_sum(batch.x[:, 0, 0], places // 4, rows // 4)[places // 4]
            ),
            "hidden fours": lambda: jnp.mean(
                jax.nn.log_softmax(pooled @ pooled.T) * (places[:, None] // 4 == places // 4)
            ),
            "table": lambda: jnp.mean(xent * np.tile(np.float32([1, 2, -3]), rows // 3)),
            "tiled": lambda: jnp.mean(xent * jnp.tile(jnp.float32([1, 2, -3]), rows // 3)),
            "flat": lambda: logits.reshape(-1)[places * 4 + batch.label].mean(),
            "hardest": lambda: jnp.mean(pooled * pooled[jnp.argmin(pooled @ pooled.T, 1)]),
            # No order of several batches keeps what these mean.
            "mirrored": lambda: jnp.square(pooled - pooled[::-1]).mean(),
            "next": lambda: jnp.square(xent - jnp.roll(xent, -1)).mean(),
            "first four": lambda: xent[:4].mean() + errors[4:].mean(),
            "ramp": lambda: jnp.mean(xent * places),
            "ramp in a rule": lambda: jnp.mean(xent * jax.nn.relu(places - 3.0)),
            "ramp of a table": lambda: jnp.mean(xent * np.linspace(0, 1, rows, dtype="float32")),
            "wrapped partners": lambda: jnp.square(pooled - pooled[batch.partner % rows]).mean(),
            "float partners": lambda: jnp.mean(pooled[jnp.int32(batch.x[:, 0, 0])] * pooled),
            "partners": lambda: jnp.square(pooled - pooled[batch.partner]).mean(),
            "least partners": lambda: pooled[jnp.sort(batch.partner[:, None]).min(1)].var(),
            "named positives": lambda: contrastive(pooled, pooled, batch.partner),
            "one-hot positives": lambda: jnp.mean(
                jax.nn.one_hot(batch.partner, rows) * (pooled @ pooled.T)
            ),
        }
        loss = sum(terms[name]() for name in self.terms)
        scalars = {"total_loss": (loss, tokens), "error": (errors.sum() / tokens, tokens)}
        return scalars | {"num_tokens": (tokens, jnp.ones(()))}, NestedMap(logits=logits)


def model(*terms):
    return Config(Own, terms=terms)


class Examples(base_input.BaseInput):
    """All hosts' rows together are one host's. In a batch, `times` smaller ones take turns."""

    times: int = 1
    text: bool = False

    def __post_init__(self):
        super().__post_init__()
        self._step = 0

    def get_next(self):
        seeds, self._step = range(self._step, self._step + self.times), self._step + self.times
        if self.text:
            return zoo_models.text(self._step)
        rows = self.batch_size * self.num_infeed_hosts
        parts = [examples(rows // self.times, seed) for seed in seeds]
        batch = jax.tree.map(lambda *x: np.stack(x, 1).reshape(rows, *x[0].shape[1:]), *parts)
        return jax.tree.map(
            lambda x: np.split(x, self.num_infeed_hosts)[self.infeed_host_index], batch
        )


def experiment(*terms, mode=None, pmap=False, **options):
    """Three steps on 32 rows each. Without a mode, this is stock Pax on the big batch."""
    task = Config(tasks_lib.SingleTask, name="task", model=model(*terms).set(name="model"))
    if not pmap:
        task.model.set(ici_mesh_shape=[jax.device_count()], mesh_axis_names=["replica"])
    learner = stock_learner(optimizer(learning_rate=0.3, clip_gradient_norm_to_value=1.0))
    task.train.set(learner=learner, num_train_steps=3, eval_skip_train=True)
    times = 4 if mode in (None, "in_step") else 1
    return _adopted(task, mode, options, batch_size=8 * times // jax.process_count(), times=times)


def from_zoo(name, mode="whole_windows"):
    return _adopted(zoo_models.ZOO[name].task(), mode, {}, batch_size=8, text=True)


def _adopted(task, mode, options, **data):
    config = Config(
        parameterized_experiment.ParameterizedExperiment,
        task=task,
        train_datasets=[Config(Examples, is_training=True, **data)],
    )
    if mode:
        configs.adopt(config, num_sub_batches=4, mode=mode, **options)
    return config
