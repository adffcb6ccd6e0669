"""What `combine` costs beside plain accumulation, on a transformer. Arguments name the sections."""

import sys
from typing import Any

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Contender, K, race, require_agreement, show, size

from paxclip import optimizers

WIDTH, LAYERS, LENGTH, ROWS = 256, 4, 128, 4


class Transformer(nn.Module):
    """3.3M weights."""

    @nn.compact
    def __call__(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = nn.Embed(256, WIDTH)(ids)
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x)
        return nn.Dense(256)(x), x[:, -1]


def sums_of(params: Any, rows: jax.Array) -> tuple[dict[str, Any], jax.Array]:
    """A total over tokens and one over rows, with their counts, and an embedding of each row."""
    logits, embeddings = Transformer().apply(params, rows[:, :-1])
    real = rows[:, 1:] != 0
    xent = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]) * real
    size = jnp.square(embeddings[:, 0]).sum()
    return {"xent": xent.sum(), "tokens": real.sum(), "size": size, "rows": len(rows)}, embeddings


def two_means(params: Any, parts: optimizers.Parts) -> Any:
    """Its slopes depend on counts alone."""
    return parts.sums["xent"] / parts.sums["tokens"] + parts.sums["size"] / parts.sums["rows"]


def ratio(params: Any, parts: optimizers.Parts) -> Any:
    """Its slopes depend on the model."""
    return parts.sums["xent"] / (parts.sums["size"] + parts.sums["tokens"])


def contrastive(params: Any, parts: optimizers.Parts) -> Any:
    """It reads rows."""
    return two_means(params, parts) + jax.nn.logsumexp(parts.rows @ parts.rows.T / WIDTH, 1).mean()


def parts_fn(combine: Any) -> Any:
    """The `loss_fn` that goes with `combine`."""

    def parts(params: Any, rows: jax.Array) -> optimizers.Parts:
        sums, embeddings = sums_of(params, rows)
        return optimizers.Parts(sums, embeddings if combine is contrastive else None)

    return parts


def plain(params: Any, rows: jax.Array) -> optimizers.Loss:
    """The two means of one sub-batch, weighted by its tokens."""
    sums, _ = sums_of(params, rows)
    return optimizers.Loss(two_means(params, optimizers.Parts(sums)), sums["tokens"])


def problem(length: int) -> tuple[Any, jax.Array]:
    """The weights, and a batch with uneven padding."""
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 256, (length * ROWS, LENGTH + 1), np.int32)
    rows = jnp.asarray(ids * (np.arange(LENGTH + 1) < generator.integers(8, LENGTH, (len(ids), 1))))
    return jax.jit(Transformer().init)(jax.random.key(0), rows[:1, :-1]), rows


def contender(combine: Any, length: int) -> Contender:
    """A window's gradient. Without `combine` it is that of plain accumulation."""
    params, rows = problem(length)
    grad_fn = optimizers.accumulate_value_and_grad(
        parts_fn(combine) if combine else plain, num_sub_batches=length, combine=combine
    )
    return Contender(lambda state, x: (grad_fn(state[1], x).grads, state[1]), (params,) * 2, [rows])


LOSSES = {"two means": (two_means, 1.05), "ratio": (ratio, 1.4), "contrastive": (contrastive, 1.4)}


def speed() -> None:
    """Each loss, once it is known to give the big batch's gradient."""
    contenders = {"plain": contender(None, K)}
    contenders |= {name: contender(combine, K) for name, (combine, _) in LOSSES.items()}

    def agree() -> None:
        params, rows = problem(K)
        for name, (combine, _) in LOSSES.items():
            whole = jax.jit(jax.grad(lambda p, c=combine: c(p, parts_fn(c)(p, rows))))(params)
            require_agreement(whole, contenders[name].state[0])

    title = f"A transformer's gradient: K={K}, sub-batches of {ROWS * LENGTH} tokens"
    time = race(title, dict(contenders), agree, rounds=21)
    for name, (_, most) in LOSSES.items():
        own, peer = contenders[name], contenders["plain"]
        show(f"{name} / plain", time[name] / time["plain"], most=most)
        show("  temporaries / plain's", own.temporary_bytes / peer.temporary_bytes)
        show("  compile time / plain's", own.compile_seconds / peer.compile_seconds)


def memory() -> None:
    """Sixteen times the sub-batches."""
    print("\nTemporaries at K=64 / at K=4")
    for name, (combine, _) in LOSSES.items():
        few, many = (contender(combine, length).temporary_bytes for length in (4, 64))
        parts = size(jax.jit(parts_fn(combine))(*problem(1)).rows) * 64
        show(f"{name}, with {parts / few:.1%} for rows", many / few)


if __name__ == "__main__":
    with jax.default_matmul_precision("float32"):
        harness.main([speed, memory], sys.argv[1:])
