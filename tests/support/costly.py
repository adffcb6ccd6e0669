"""Losses that are large enough for their memory to matter, with joins that no rule can prove."""

import jax
import jax.numpy as jnp
import optax

ROWS, LENGTH, WIDTH, EXPERTS = 64, 64, 64, 4


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


W, X = shaped(WIDTH, WIDTH), shaped(ROWS, LENGTH, WIDTH)


def layers(w, h, count):
    for _ in range(count):
        h = h + jnp.tanh(h @ w)
    return h


def called_back(h):
    """No rule can look inside a callback."""
    gain = jax.pure_callback(abs, shaped(*h.shape), jax.lax.stop_gradient(h))
    return h * gain


def permuted(tokens, choices):
    order = jnp.argsort(choices)
    return tokens[order], order


def sorted_experts(w, h):
    tokens = h.reshape(-1, h.shape[-1])
    grouped, order = permuted(tokens, (tokens @ w[:, :EXPERTS]).argmax(1))
    return jnp.zeros_like(tokens).at[order].set(layers(w, grouped, 2)).reshape(h.shape)


def shared_capacity(w, h):
    """All rows' tokens compete for the places of one buffer."""
    tokens = h.reshape(-1, h.shape[-1])
    places = jnp.int32(jnp.abs(tokens[:, 0]) * 999) % len(tokens)
    return layers(w, jnp.zeros_like(tokens).at[places].add(tokens), 2)[places].reshape(h.shape)


def solved(w, h):
    """It runs until all rows are done."""

    def solve(w, h):
        return jax.lax.while_loop(lambda z: abs(z).max() < 9, lambda z: layers(w, z, 2), h)

    return h * solve(*jax.lax.stop_gradient((w, h)))


def contrastive(w, x):
    h = layers(w, x, 2)
    logits = h @ (h @ w).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(x))).mean()


def recurrent(w, x):
    def step(h, inputs):
        h = jnp.tanh(layers(w, h, 1) + inputs @ w)
        return h, h

    return jax.lax.scan(step, jnp.zeros_like(x[0]), x)[1]


def checkpointed(w, h, count):
    return jax.lax.scan(jax.checkpoint(lambda h, _: (layers(w, h, 4), None)), h, None, count)[0]


def adapted(w, x):
    return layers(w - jax.grad(lambda w: layers(w, x, 1).mean())(w), x, 1).mean()


def distilled(w, x, teacher):
    return jnp.square(x @ w - x.astype(jnp.bfloat16) @ teacher.astype(jnp.bfloat16)).mean()


def mixed_up(w, x):
    return layers(w, x + x[jax.random.permutation(jax.random.key(0), len(x))], 8).mean()


def adversarial(w, x, key=None):
    """Most of the work is on noise, which meets no data."""
    made = layers(w, jax.random.normal(jax.random.key(0) if key is None else key, x.shape), 5)
    return layers(w, x, 1).mean() - jax.nn.softplus(made.mean((1, 2))).mean()


def around(middle, before, after):
    return lambda w, x: jnp.square(layers(w, middle(w, layers(w, x, before)), after)).mean()


def back(w, h):
    return called_back(h)


WIDE = shaped(1024, 1024), shaped(ROWS, 1024)
COSTLY = {
    "sorted experts": (around(sorted_experts, 1, 1), W, X),
    "sorted experts, late": (around(sorted_experts, 4, 0), W, X),
    "a shared capacity": (around(shared_capacity, 2, 0), W, X),
    "a callback": (around(back, 1, 2), W, X),
    "a solve": (around(solved, 1, 1), W, X),
    "a head after checkpoints": (lambda w, x: around(back, 0, 6)(w, checkpointed(w, x, 24)), W, X),
    "a contrastive loss of many rows": (contrastive, W, shaped(1024, WIDTH)),
    "time first": (lambda w, x: jnp.square(recurrent(w, x)).mean(), W, X),
}
CHEAP = {
    "layers": (around(lambda w, h: h, 2, 2), W, X),
    "checkpoints": (lambda w, x: jnp.square(checkpointed(w, x, 6)).mean(), W, X),
    "a late callback": (lambda w, x: called_back(layers(w, x, 3).mean(1)).mean(), W, X),
    "a contrastive loss of long rows": (lambda w, x: contrastive(w, layers(w, x, 3)[:, 0]), W, X),
    "a generator": (adversarial, W, X),
    "a shuffle": (mixed_up, W, X),
    "time second": (lambda w, x: jnp.square(recurrent(w, x.swapaxes(0, 1))).mean(), W, X),
    "large weights": (around(lambda w, h: h, 1, 1), *WIDE),
    "large weights that adapt": (adapted, *WIDE),
    "a large teacher": (distilled, *WIDE, WIDE[0]),
}
