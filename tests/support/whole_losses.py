"""Losses that are no weighted mean of the sub-batches' losses, each written in two ways.

`whole` is the loss as its authors would write it for the big batch. `parts` and `combine` are the
same loss for paxclip.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paxclip.optimizers import Parts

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


class Case(NamedTuple):
    whole: Callable
    parts: Callable
    combine: Callable


def hidden(params, batch):
    return jnp.tanh(batch["x"] @ params["w"])


def errors(params, batch):
    return jnp.square(hidden(params, batch) - 1).mean(-1) * batch["mask"]


def two_means(params, batch):
    first = jnp.sin(hidden(params, batch)[:, 0]).sum(-1)
    return errors(params, batch).sum() / batch["mask"].sum() + first.mean()


def two_means_parts(params, batch):
    first = jnp.sin(hidden(params, batch)[:, 0]).sum(-1)
    tokens = {"error": errors(params, batch).sum(), "tokens": batch["mask"].sum()}
    return Parts(sums=tokens | {"first": first.sum(), "rows": len(first)})


def two_means_combine(params, parts):
    sums = parts.sums
    return sums["error"] / sums["tokens"] + sums["first"] / sums["rows"]


def routed(params, batch):
    gates = jax.nn.softmax(hidden(params, batch) @ params["router"])
    chosen = gates == gates.max(-1, keepdims=True)
    return gates * batch["mask"][..., None], chosen * batch["mask"][..., None]


def balance(params, batch):
    gates, chosen = (x.sum((0, 1)) / batch["mask"].sum() for x in routed(params, batch))
    return EXPERTS * jnp.sum(gates * chosen)


def balance_parts(params, batch):
    gates, chosen = routed(params, batch)
    sums = {"gates": gates.sum((0, 1)), "chosen": chosen.sum((0, 1))}
    return Parts(sums=sums, weight=batch["mask"].sum())


def balance_combine(params, parts):
    return EXPERTS * jnp.sum(parts.sums["gates"] * parts.sums["chosen"]) / parts.weight**2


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
    "two means": Case(two_means, two_means_parts, two_means_combine),
    "load balancing": Case(balance, balance_parts, balance_combine),
    "InfoNCE": Case(
        lambda params, batch: info_nce_of(params, *towers(params, batch)),
        lambda params, batch: Parts(rows=towers(params, batch)),
        lambda params, parts: info_nce_of(params, *parts.rows),
    ),
    "ratio of sums": Case(
        dice,
        lambda params, batch: Parts(sums=overlap(params, batch)),
        lambda params, parts: 1 - 2 * parts.sums[0] / parts.sums[1],
    ),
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
