"""A mixture-of-experts language model, whose balance loss spans the whole batch.

It learns the bytes of Python's reference manual, in paragraphs of uneven length. The balance loss
multiplies two means over tokens, so it is no mean of the sub-batches' losses. It is written for the
whole batch, and `sub_batched` finds the totals that it needs.
"""

import argparse
from pydoc_data import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from paxclip import optimizers

LENGTH, WIDTH, LAYERS, EXPERTS, CHOSEN = 64, 64, 2, 8, 2
ROWS, NUM_SUB_BATCHES, BALANCE_WEIGHT = 64, 8, 0.02


class Experts(nn.Module):
    """Sends each token to its two best experts. They have no capacity, so no token is dropped."""

    @nn.compact
    def __call__(self, x):
        gates = nn.softmax(nn.Dense(EXPERTS, use_bias=False)(x))
        chosen = nn.one_hot(jax.lax.top_k(gates, CHOSEN)[1], EXPERTS).sum(-2)
        # At this size it is simplest to run all experts, and to mask those that were not chosen.
        hidden = nn.relu(nn.DenseGeneral((EXPERTS, WIDTH))(x)) * (gates * chosen)[..., None]
        return nn.DenseGeneral(WIDTH, axis=(-2, -1))(hidden), gates, chosen


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(256, WIDTH)(ids) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        routing = []
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            change, gates, chosen = Experts()(nn.LayerNorm()(x))
            x += change
            routing.append((gates, chosen))
        gates, chosen = (jnp.stack(each) for each in zip(*routing, strict=True))
        return nn.Dense(256)(nn.LayerNorm()(x)), gates, chosen


def loss_fn(params, rows):
    logits, gates, chosen = Model().apply(params, rows[:, :-1])
    real = rows[:, 1:] != 0
    xent = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean(where=real)
    gates, load = (x.mean((1, 2), where=real[..., None]) for x in (gates, chosen / CHOSEN))
    balance = EXPERTS * jnp.sum(gates * load) / LAYERS  # It is 1 where the load is even.
    return xent + BALANCE_WEIGHT * balance, {"xent": xent, "busiest": load.max()}


def paragraphs():
    """Rows of bytes, padded with zeros: those to train on, and those that are held out."""
    texts = {" ".join(p.split()) for text in topics.topics.values() for p in text.split("\n\n")}
    pieces = [
        data[start : start + LENGTH + 1].ljust(LENGTH + 1, b"\0")
        for data in (text.encode() for text in sorted(texts))
        for start in range(0, len(data) - 1, LENGTH)
    ]
    rows = np.random.default_rng(0).permutation(np.int32(list(map(list, pieces))))
    return rows[256:], rows[:256]


def main(steps):
    train, held_out = paragraphs()
    params = jax.jit(Model().init)(jax.random.key(0), train[:1, :-1])
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps)
    tx = optax.chain(optimizers.clip_by_global_norm(1.0), optax.adamw(rate))
    split = optimizers.sub_batched(loss_fn, num_sub_batches=NUM_SUB_BATCHES, has_aux=True)

    @jax.jit
    def train_step(params, state, rows):
        grads, aux = jax.grad(split, has_aux=True)(params, rows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, aux

    generator, state = np.random.default_rng(1), tx.init(params)
    for step in range(steps):
        params, state, aux = train_step(params, state, generator.choice(train, ROWS))
        if step % 50 == 0:
            print(f"step {step}: loss {aux['xent']:.3f}, busiest expert {aux['busiest']:.0%}")
    _, aux = jax.jit(split)(params, held_out)
    print(f"held out: loss {aux['xent']:.3f}, busiest expert {aux['busiest']:.0%}")
    return float(aux["xent"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    main(parser.parse_args().steps)
