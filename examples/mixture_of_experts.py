"""A mixture-of-experts language model, whose balance loss spans the whole batch.

It learns the bytes of Python's reference manual, in paragraphs of uneven length. The balance loss
multiplies two means over tokens, so it is no mean of the sub-batches' losses. Each sub-batch
therefore returns its sums, and `combine` makes the loss from their totals.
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


def parts_fn(params, rows):
    logits, gates, chosen = Model().apply(params, rows[:, :-1])
    real = jnp.float32(rows[:, 1:] != 0)
    xent = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])
    sums = {
        "xent": jnp.sum(xent * real),
        "gates": jnp.einsum("lrte,rt->le", gates, real),
        "chosen": jnp.einsum("lrte,rt->le", chosen, real) / CHOSEN,
    }
    return optimizers.Parts(sums=sums, weight=real.sum())


def combine(params, parts):
    xent, gates, load = (parts.sums[name] / parts.weight for name in ("xent", "gates", "chosen"))
    balance = EXPERTS * jnp.sum(gates * load) / LAYERS  # It is 1 where the load is even.
    aux = {"xent": xent, "busiest": load.max()}
    return optimizers.Loss(xent + BALANCE_WEIGHT * balance, aux=aux)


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
    inner = optax.chain(optimizers.clip_by_global_norm(1.0), optax.adamw(rate))
    tx = optimizers.accumulate(inner, num_sub_batches=1)  # Makes no step where the weight is 0.
    grad_fn = optimizers.accumulate_value_and_grad(
        parts_fn, num_sub_batches=NUM_SUB_BATCHES, combine=combine
    )

    @jax.jit
    def train_step(params, state, rows):
        result = grad_fn(params, rows)
        new = optimizers.apply_gradients(tx, result.grads, state, params, loss_weight=result.weight)
        return *new, result.aux

    generator, state = np.random.default_rng(1), tx.init(params)
    for step in range(steps):
        params, state, aux = train_step(params, state, generator.choice(train, ROWS))
        if step % 50 == 0:
            print(f"step {step}: loss {aux['xent']:.3f}, busiest expert {aux['busiest']:.0%}")
    aux = jax.jit(lambda p: combine(p, parts_fn(p, held_out)).aux)(params)
    print(f"held out: loss {aux['xent']:.3f}, busiest expert {aux['busiest']:.0%}")
    return float(aux["xent"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    main(parser.parse_args().steps)
