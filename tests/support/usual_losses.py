"""Losses as their authors write them, with no thought of sub-batches."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import close, distance
from splitting import integers, normal

ROWS, LENGTH, WORDS, WIDTH = 16, 6, 11, 8
PARAMS = {
    "embed": normal(0, WORDS, WIDTH),
    "hidden": normal(1, WIDTH, WIDTH) / 2,
    "out": normal(2, WIDTH, WORDS) / 2,
    "scale": jnp.float32(1.3),
}
BATCH = {
    "ids": integers(3, WORDS, ROWS, LENGTH),
    "labels": integers(4, WORDS, ROWS, LENGTH),
    "mask": jnp.float32(jnp.arange(LENGTH) <= integers(5, LENGTH, ROWS, 1)),
    "x": normal(6, ROWS, WIDTH) + normal(7, ROWS, 1),
    "reward": normal(8, ROWS),
}
KEY = jax.random.key(9)


class Case(NamedTuple):
    loss: Callable
    passes: int = 1
    joins: bool = False
    group_size: int = 1
    batch: dict = BATCH


def hidden(p, b):
    return jnp.tanh(p["embed"][b["ids"]] @ p["hidden"] + b["x"][:, None])


def log_probs(p, b, h=None):
    logits = (hidden(p, b) if h is None else h) @ p["out"]
    return -optax.softmax_cross_entropy_with_integer_labels(logits, b["labels"])


def scores(p, b):
    return (log_probs(p, b) * b["mask"]).sum(1)


def token_mean(p, b):
    return -scores(p, b).sum() / b["mask"].sum()


def token_sum(p, b):
    return -scores(p, b).sum()


def row_mean(p, b):
    return -jnp.mean(scores(p, b) / b["mask"].sum(1))


def two_terms(p, b):
    return token_mean(p, b) + jnp.square(hidden(p, b)[:, 0, 0] - b["reward"]).mean()


def with_decay(p, b):
    return token_mean(p, b) + 0.01 * optax.global_norm(p) ** 2


def divided_first(p, b):
    return -jnp.sum(log_probs(p, b) * (b["mask"] / b["mask"].sum()))


def fancy_indexing(p, b):
    logits = jax.nn.log_softmax(hidden(p, b)[:, 0] @ p["out"])
    return -logits[jnp.arange(len(logits)), b["labels"][:, 0]].mean()


def adjacent_pairs(p, b):
    both = scores(p, b)
    return -jax.nn.log_sigmoid(both[::2] - both[1::2]).mean()


def halves(p, b):
    chosen, rejected = jnp.split(scores(p, b), 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected - b.get("reference", 0))).mean()


def groups_of_answers(p, b):
    rewards = b["reward"].reshape(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, keepdims=True)
    ratio = jnp.exp(log_probs(p, b) / 4)
    return -(ratio * advantages.reshape(-1, 1) * b["mask"]).sum() / b["mask"].sum()


def ppo(p, b):
    advantages = (b["reward"] - b["reward"].mean()) / (b["reward"].std(ddof=1) + 1e-8)
    ratio = jnp.exp(scores(p, b) / 40 + 0.3)
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages).mean()


def similarities(p, b):
    both = hidden(p, b)[:, :2]
    both = both / jnp.linalg.norm(both, axis=-1, keepdims=True)
    return p["scale"] * both[:, 0] @ both[:, 1].T


def clip(p, b):
    logits = similarities(p, b)
    labels, xent = jnp.arange(len(logits)), optax.softmax_cross_entropy_with_integer_labels
    return (xent(logits, labels) + xent(logits.T, labels)).mean() / 2


def siglip(p, b):
    logits = similarities(p, b)
    return -jax.nn.log_sigmoid((2 * jnp.eye(len(logits)) - 1) * logits).sum() / len(logits)


def balance(p, b):
    gates = jax.nn.softmax(hidden(p, b) @ p["hidden"]).reshape(-1, WIDTH)
    load = jnp.bincount(gates.argmax(-1), length=WIDTH) / len(gates)
    return token_mean(p, b) + WIDTH * jnp.sum(load * gates.mean(0))


def dropout(p, b):
    h = nn.Dropout(0.3, deterministic=False).apply({}, hidden(p, b), rng=b.get("key", KEY))
    return -(log_probs(p, b, h) * b["mask"]).sum() / b["mask"].sum()


def keys_in_rows(p, b):
    noise = jax.vmap(lambda key: jax.random.normal(key, (LENGTH, len(p["out"]))))(b["keys"])
    return -log_probs(p, b, hidden(p, b) + noise).mean()


def diffusion(p, b):
    first, second = jax.random.split(KEY)
    t = jax.random.randint(first, (len(b["x"]), 1), 1, 100) / 100
    noise = jax.random.normal(second, b["x"].shape)
    time = jax.nn.relu(t * p["embed"][0]) @ p["hidden"]
    return jnp.square(jnp.tanh((b["x"] * (1 - t) + noise * t) @ p["hidden"] + time) - noise).mean()


def batch_norm(p, b):
    layer = nn.BatchNorm(use_running_average=False, use_scale=False, use_bias=False)
    state = {"batch_stats": {"mean": 0 * p["embed"][0], "var": 1 + 0 * p["embed"][0]}}
    h, _ = layer.apply(state, hidden(p, b), mutable=["batch_stats"])
    return -log_probs(p, b, h).mean()


def mixup(p, b):
    other = jax.random.permutation(KEY, len(b["x"]))
    x, y = (0.7 * each + 0.3 * each[other] for each in (b["x"], b["reward"]))
    return jnp.square((jax.nn.relu(x @ p["hidden"]) @ p["out"]).mean(1) - y).mean()


def tiles(p, b):
    own = jnp.tanh(b["tiles"][b["tile_ids"]] @ p["hidden"]).mean(1)
    return -log_probs(p, b, hidden(p, b) + own[:, None]).mean()


def worst_row(p, b):
    each = -scores(p, b) / 9
    return each.max() + jnp.log(jnp.exp(each - each.max()).sum())


def _with_tiles(count):
    return BATCH | {"tiles": normal(10, count, WIDTH), "tile_ids": integers(11, count, ROWS, 3)}


CASES = {
    "a mean over tokens": Case(token_mean),
    "a sum over tokens": Case(token_sum),
    "a mean over rows": Case(row_mean),
    "two terms": Case(two_terms),
    "weight decay": Case(with_decay),
    "divided before the sum": Case(divided_first),
    "fancy indexing": Case(fancy_indexing),
    "adjacent pairs": Case(adjacent_pairs, group_size=2),
    "halves": Case(halves, batch=BATCH | {"reference": normal(12, ROWS // 2)}),
    "halves of 3 rows": Case(halves, 2, True, batch=jax.tree.map(lambda x: x[:12], BATCH)),
    "groups of answers": Case(groups_of_answers, group_size=4),
    "PPO": Case(ppo),
    "CLIP": Case(clip, 2, True),
    "SigLIP": Case(siglip, 2, True),
    "balance": Case(balance, 2),
    "dropout": Case(dropout),
    "dropout from the batch's key": Case(dropout, batch=BATCH | {"key": jax.random.PRNGKey(1)}),
    "a key for each row": Case(keys_in_rows, batch=BATCH | {"keys": jax.random.split(KEY, ROWS)}),
    "diffusion": Case(diffusion),
    "batch norm": Case(batch_norm, 2),
    "mixup": Case(mixup, joins=True),
    "tiles": Case(tiles, batch=_with_tiles(21)),
    "as many tiles as rows": Case(tiles, joins=True, batch=_with_tiles(ROWS)),
    "the worst row": Case(worst_row, 3),
}


def spoiled(rows, field="x", value=np.nan, batch=BATCH):
    return batch | {field: batch[field].at[np.array(rows)].multiply(value)}


def without(*sub_batches, group_size=1, batch=BATCH):
    return {
        k: x[~np.isin(np.arange(len(x)) // group_size % 4, sub_batches)] for k, x in batch.items()
    }


def assert_big_batch(result, loss_fn, batch):
    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(PARAMS, batch)
    assert distance(result.grads, grads) < 1e-5
    close(result.loss, loss, 1e-5)
