"""Split losses beside a bare scan, on a transformer with dropout. Arguments name the sections."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Contender, K, race, require_agreement, show

from paxclip import optimizers

WIDTH, LAYERS, LENGTH, ROWS = 128, 4, 128, 2
KEY = jax.random.key(0)


class Transformer(nn.Module):
    """0.9M weights. `normalizes` puts one batch norm in its middle."""

    normalizes: bool = False

    @nn.compact
    def __call__(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, dropout = nn.Embed(256, WIDTH)(ids), nn.Dropout(0.1, deterministic=False)
        for layer in range(LAYERS):
            if self.normalizes and layer == LAYERS // 2:
                x = jax.nn.standardize(x, (0, 1))
            mask = nn.make_causal_mask(ids)
            x += dropout(nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=mask))
            x += dropout(nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))))
        x = nn.LayerNorm()(x)
        return nn.Dense(256)(x), x[:, -1]


def loss_of(kind: str, params: Any, rows: jax.Array, key: jax.Array = KEY) -> jax.Array:
    """A mean over tokens, with one more term or layer."""
    model = Transformer(normalizes=kind == "batch norm")
    logits, last = model.apply(params, rows[:, :-1], rngs={"dropout": key})
    xent = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])
    return xent.mean(where=rows[:, 1:] != 0) + TERMS[kind](last)


TERMS: dict[str, Callable[[jax.Array], Any]] = {
    "one mean": lambda last: 0,
    "two means": lambda last: jnp.square(last[:, 0]).mean(),
    "balance": lambda last: jnp.square(jax.nn.softmax(last).mean(0)).sum(),
    "contrastive": lambda last: jax.nn.logsumexp(last @ last.T / WIDTH, 1).mean(),
    "batch norm": lambda last: 0,
}


def bare_scan(params: Any, rows: jax.Array) -> Any:
    """The mean of the sub-batches' gradients, which is not the big batch's."""

    def add(total: Any, each: Any) -> Any:
        grads = jax.grad(functools.partial(loss_of, "one mean"))(params, *each)
        return jax.tree.map(jnp.add, total, grads), None

    folded = rows.reshape(-1, ROWS, LENGTH + 1)
    zeros = jax.tree.map(jnp.zeros_like, params)
    total, _ = jax.lax.scan(add, zeros, (folded, jax.random.split(KEY, len(folded))))
    return jax.tree.map(lambda x: x / len(folded), total)


def gradients(kind: str, length: int) -> dict[str, Callable[[Any, jax.Array], Any]]:
    """The ways to one loss's gradient."""
    loss_fn = functools.partial(loss_of, kind)
    judging = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=length)
    return {
        "big batch": jax.grad(loss_fn),
        "sub_batched": jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=length)),
        "accumulate_value_and_grad": lambda params, rows: judging(params, rows).grads,
    }


def contender(gradient: Callable[[Any, jax.Array], Any], length: int) -> Contender:
    """Compiles a gradient, for a batch with uneven padding."""
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 256, (length * ROWS, LENGTH + 1), np.int32)
    rows = jnp.asarray(ids * (np.arange(LENGTH + 1) < generator.integers(8, LENGTH, (len(ids), 1))))
    params = _weights()
    return Contender(lambda state, x: (gradient(state[1], x), state[1]), (params,) * 2, [rows])


@functools.cache
def _weights() -> Any:
    return jax.jit(Transformer().init)(KEY, jnp.ones((1, LENGTH), jnp.int32))


def speed() -> None:
    """Each loss, once it is known to give the big batch's gradient."""
    peer = contender(bare_scan, K)
    for kind in TERMS:
        own = {name: contender(each, K) for name, each in gradients(kind, K).items()}

        def agree(own: dict[str, Contender] = own) -> None:
            require_agreement(*(each.state[0] for each in own.values()))

        title = f"{kind}: K={K}, sub-batches of {ROWS * LENGTH} tokens"
        time = race(title, {"bare scan": peer, **own}, agree, rounds=15)
        for name, each in list(own.items())[1:]:
            show(f"{name} / bare scan", time[name] / time["bare scan"])
            show("  compile time", each.compile_seconds / peer.compile_seconds)


def memory(length: int = 32) -> None:
    """Temporaries, which the compiler counts."""
    peer = contender(bare_scan, length).temporary_bytes
    print(f"\nTemporaries at K={length}, against a bare scan's {peer / 1e6:.1f} MB")
    for kind in TERMS:
        for name, each in gradients(kind, length).items():
            most = 1.1 if kind == "one mean" and name != "big batch" else None
            show(f"{kind}, {name}", contender(each, length).temporary_bytes / peer, most=most)


if __name__ == "__main__":
    with jax.default_matmul_precision("float32"):
        harness.main([speed, memory], sys.argv[1:])
