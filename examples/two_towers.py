"""A two-tower text embedder, in which each query is contrasted with the whole batch.

It learns to find a function of Python's standard library from its docstring. The other functions in
the batch are a query's negatives. paxclip keeps them all in a sub-batch's memory. For comparison,
`exact=False` leaves a query only those of its own sub-batch, as plain accumulation does.
"""

import argparse
import ast
import pathlib
import re
import sysconfig
import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from paxclip import optimizers

VOCABULARY, WORDS, WIDTH = 8192, 48, 64
ROWS, HELD_OUT = 256, 1000


class Towers(nn.Module):
    """The towers share their word vectors. Each learns which words matter to it."""

    @nn.compact
    def __call__(self, pairs):
        vectors, embeddings = nn.Embed(VOCABULARY, WIDTH), []
        for words in (pairs[:, 0], pairs[:, 1]):
            x = vectors(words)
            scores = nn.Dense(1)(nn.relu(nn.Dense(WIDTH)(x)))[..., 0]
            x = jnp.einsum("rw,rwd->rd", nn.softmax(jnp.where(words != 0, scores, -1e9)), x)
            embeddings.append(x / jnp.linalg.norm(x, axis=-1, keepdims=True))
        return embeddings


def loss_fn(params, pairs):
    """InfoNCE, with a learned temperature."""
    queries, functions = Towers().apply(params["towers"], pairs)
    logits = jnp.exp(params["log_scale"]) * queries @ functions.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def word_ids(text):
    words = dict.fromkeys(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text))
    ids = [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words]
    return (ids + [0] * WORDS)[:WORDS]


def documented_functions():
    """Pairs of a docstring and its code. The held-out ones come from files of their own."""
    root, pairs = pathlib.Path(sysconfig.get_path("stdlib")), {}
    paths = [path.relative_to(root) for path in root.rglob("*.py")]
    for path in sorted(paths, key=lambda path: zlib.crc32(path.as_posix().encode())):
        if re.search(r"test|-packages|lib2to3", str(path)):
            continue
        for node in ast.walk(ast.parse((root / path).read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                node.body = node.body[1:]
                pairs.setdefault(text, (word_ids(text), word_ids(ast.unparse(node)), path))
    last_file = list(pairs.values())[HELD_OUT - 1][2]
    train = [pair[:2] for pair in list(pairs.values())[HELD_OUT:] if pair[2] != last_file]
    return np.int32(train), np.int32([pair[:2] for pair in list(pairs.values())[:HELD_OUT]])


def train(pairs, *, steps, seed, exact, sub_batch_size):
    """Returns the trained weights, and the bytes of temporary memory that a step takes."""
    towers = jax.jit(Towers().init)(jax.random.key(seed), pairs[:1])
    params = {"towers": towers, "log_scale": jnp.log(10.0)}
    rate = optax.cosine_decay_schedule(1e-2, steps)
    inner = optax.chain(optimizers.clip_by_global_norm(1.0), optax.adam(rate))
    tx = optimizers.accumulate(inner, num_sub_batches=1)  # Makes no step where the weight is 0.
    grad_fn = optimizers.accumulate_value_and_grad(
        loss_fn, num_sub_batches=ROWS // sub_batch_size, exact=exact
    )

    def train_step(params, state, batch):
        result = grad_fn(params, batch)
        return optimizers.apply_gradients(
            tx, result.grads, state, params, loss_weight=result.weight
        )

    generator, state = np.random.default_rng(seed), tx.init(params)
    step = jax.jit(train_step).lower(params, state, pairs[:ROWS]).compile()
    for _ in range(steps):
        params, state = step(params, state, generator.choice(pairs, ROWS, replace=False))
    return params, step.memory_analysis().temp_size_in_bytes


def retrieval(params, pairs):
    """How often the right function comes first, and the mean reciprocal of its rank."""
    queries, functions = jax.jit(Towers().apply)(params["towers"], pairs)
    scores = np.asarray(queries @ functions.T)
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    return np.mean(ranks == 1), np.mean(1 / ranks)


def main(steps, seeds):
    pairs, held_out = documented_functions()
    print(f"{len(pairs)} pairs to train on, and {len(held_out)} held out")
    for exact, size in ((False, 8), (False, 16), (True, 8)):
        name = f"{'exact' if exact else 'plain'}, sub-batches of {size}"
        for seed in range(seeds):
            params, memory = train(pairs, steps=steps, seed=seed, exact=exact, sub_batch_size=size)
            first, reciprocal = retrieval(params, held_out)
            print(
                f"{name}, seed {seed}: first {first:.1%}, mean reciprocal rank {reciprocal:.3f}, "
                f"temporaries {memory / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=1)
    main(**vars(parser.parse_args()))
