"""Losses that are no weighted mean of the sub-batches' losses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

generator = np.random.default_rng(0)
ROWS, LENGTH, EXPERTS = 32, 5, 4
PARAMS = {
    "w": jnp.float32(generator.normal(size=(6, 8))),
    "router": jnp.float32(generator.normal(size=(8, EXPERTS))),
    "log_scale": jnp.float32(0.7),
}
BATCH = {
    "x": np.float32(generator.normal(size=(ROWS, LENGTH, 6)) + generator.normal(size=(ROWS, 1, 6))),
    "mask": np.float32(np.arange(LENGTH) < generator.integers(1, LENGTH + 1, (ROWS, 1))),
}


def hidden(params, batch):
    return jnp.tanh(batch["x"] @ params["w"])


def errors(params, batch):
    return jnp.square(hidden(params, batch) - 1).mean(-1) * batch["mask"]


def two_means(params, batch):
    first = jnp.sin(hidden(params, batch)[:, 0]).sum(-1)
    return errors(params, batch).sum() / batch["mask"].sum() + first.mean()


def routed(params, batch):
    gates = jax.nn.softmax(hidden(params, batch) @ params["router"])
    chosen = gates == gates.max(-1, keepdims=True)
    return gates * batch["mask"][..., None], chosen * batch["mask"][..., None]


def balance(params, batch):
    gates, chosen = (x.sum((0, 1)) / batch["mask"].sum() for x in routed(params, batch))
    return EXPERTS * jnp.sum(gates * chosen)


def towers(params, batch):
    both = hidden(params, batch)[:, :2]
    both = both / jnp.linalg.norm(both, axis=-1, keepdims=True)
    return both[:, 0], both[:, 1]


def info_nce_of(params, queries, keys):
    logits = jnp.exp(params["log_scale"]) * queries @ _unsharded(keys).T
    return optax.softmax_cross_entropy(logits, jnp.eye(len(logits))).mean()


def _unsharded(x):
    """On an explicit mesh, only one side of the product may be split by rows."""
    if hasattr(jax, "typeof") and any(jax.typeof(x).sharding.spec):
        return jax.sharding.reshard(x, jax.sharding.PartitionSpec())
    return x


def overlap(params, batch):
    predicted = jax.nn.sigmoid(3 * hidden(params, batch)[..., 0]) ** 4
    return jnp.sum(predicted * batch["mask"]), jnp.sum(predicted + batch["mask"])


def dice(params, batch):
    both, either = overlap(params, batch)
    return 1 - 2 * both / either


CASES = {
    "two means": two_means,
    "load balancing": balance,
    "InfoNCE": lambda params, batch: info_nce_of(params, *towers(params, batch)),
    "ratio of sums": dice,
}


def pairs(params, batch):
    """Row 2i is preferred to row 2i + 1."""
    scores = errors(params, batch).sum(-1)
    return -jax.nn.log_sigmoid(scores[::2] - scores[1::2]).mean()


def spoiled(rows, value=np.nan, field="x"):
    """The batch with these rows multiplied by `value`."""
    batch = {name: array.copy() for name, array in BATCH.items()}
    batch[field][rows] *= value
    return batch


def without(*sub_batches, length=4):
    kept = ~np.isin(np.arange(ROWS) % length, sub_batches)
    return {name: array[kept] for name, array in BATCH.items()}
