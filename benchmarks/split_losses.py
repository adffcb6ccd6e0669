"""Whole train steps with a split loss, beside a bare scan's. Arguments name the sections."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import steps
from harness import Contender, K, race, require_agreement, show

from paxclip import optimizers

LENGTH = 128
MODEL = models.transformer(128, 12, 256, LENGTH)
OURS = ("sub_batched", "accumulate_value_and_grad")
LIMITS = {"time": (1.03, 1.05), "temporaries": (1.05, 1.1), "compiling": (1.2, 1.5)}


def problem(model: models.Model, rows: int) -> tuple[Any, jax.Array]:
    """Weights, and K sub-batches of so many rows, with uneven padding."""
    params = jax.tree.map(lambda x: x - 0.02, harness.random_tree(model.shapes, 0, 0.04))
    generator, (length,) = np.random.default_rng(0), model.row.shape
    ids = generator.integers(1, len(params["tokens"]), (K * rows, length), np.int32)
    return params, jnp.asarray(
        ids * (np.arange(length) < generator.integers(8, length, (K * rows, 1)))
    )


def limit(what: str, name: str) -> float | None:
    """The target for a ratio to the bare scan."""
    return dict(zip(OURS, LIMITS[what], strict=True)).get(name)


def same_gradient(*contenders: Contender) -> Callable[[], None]:
    """A check of Adam's first moment, which after one step is a tenth of the clipped gradient."""
    return lambda: require_agreement(
        *(optax.tree_utils.tree_get(each.state[1], "mu") for each in contenders)
    )


def big_batch(loss_fn: Any) -> steps.Step:
    """The step that splits nothing."""
    return steps.training(jax.value_and_grad(loss_fn), steps.adam(optax.clip_by_global_norm))


def train_step() -> None:
    """A transformer with dropout, and a mean over its real tokens."""
    for rows, rounds in ((1, 31), (8, 11)):
        params, batch = problem(MODEL, rows)
        contenders = {
            name: step.on(params, jnp.split(batch, step.calls))
            for name, step in steps.whole_steps(MODEL.loss).items()
        }
        (whole := big_batch(MODEL.loss).on(params, [batch]))()
        title = f"{len(params)} variables, {K} sub-batches of {rows * LENGTH} tokens"
        agree = same_gradient(whole, *map(contenders.get, OURS))
        found, scan = race(title, dict(contenders), agree, rounds), contenders.pop("bare scan")
        for name, each in contenders.items():
            show(f"{name} / bare scan", found[name] / found["bare scan"], most=limit("time", name))
            memory = each.temporary_bytes / scan.temporary_bytes
            show("  temporaries", memory, most=limit("temporaries", name))
            for what, count in each.counts.items() if name in (*OURS, "optax.microbatch") else ():
                show(f"  counted {what}", count / scan.counts[what])


def compiling() -> None:
    """The time to trace, plan and compile that step. Dropout adds as much to every contender."""
    params, batch = problem(MODEL, 1)

    def without_dropout(params: Any, ids: jax.Array, key: jax.Array) -> jax.Array:
        return MODEL.loss(params, ids)

    def make(name: str) -> Contender:
        return steps.inside_one_step(without_dropout)[name].on(params, [batch])

    makers = {name: functools.partial(make, name) for name in steps.inside_one_step(MODEL.loss)}
    title = f"Compiling for {len(params)} variables, without dropout"
    found = harness.compile_race(title, makers, rounds=5)
    for name in list(found)[1:]:
        show(f"{name} / bare scan", found[name] / found["bare scan"], most=limit("compiling", name))


def planning() -> None:
    """`explain` traces the loss at three sizes and plans it, from shapes alone."""
    print("\nPlanning")
    seconds = {}
    for name, model in {
        "warming up": models.transformer(128, 2, 256, LENGTH),
        "8 layers": models.transformer(128, 8, 256, LENGTH),
        "80 layers": models.transformer(128, 80, 256, LENGTH),
        "80 wide layers": models.transformer(8448, 80, 128_256, 4096),
    }.items():
        params = {k: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for k, shape in model.shapes.items()}
        batch, times = jax.ShapeDtypeStruct((1024, *model.row.shape), jnp.int32), []
        for _ in range(3):
            started = time.perf_counter()
            optimizers.explain(model.loss, params, batch, jax.random.key(0), num_sub_batches=K)
            times.append(time.perf_counter() - started)
        seconds[name] = np.median(times)
        print(f"  {name}, {model.weights:.1e} weights: {seconds[name]:.2f} s")
    show("80 layers / 8 layers", seconds["80 layers"] / seconds["8 layers"], most=11)
    show("70B weights / 16M", seconds["80 wide layers"] / seconds["80 layers"])


def head() -> None:
    """A language model with 32,000 words, of which only the head is split."""
    params, batch = problem(models.transformer(128, 4, 32_000, LENGTH), 4)

    def loss_of(head: Any, params: Any, ids: jax.Array, key: jax.Array) -> Any:
        return head(params["tokens"], models.features(params, ids[:, :-1], key), ids[:, 1:])

    heads = {
        f"K={k}": optimizers.sub_batched(models.token_mean, num_sub_batches=k) for k in (8, 16)
    }
    contenders = {
        name: big_batch(functools.partial(loss_of, each)).on(params, [batch])
        for name, each in {"plain": models.token_mean, **heads}.items()
    }
    title = f"A head of 32,000 words, on {len(batch) * LENGTH} tokens"
    found = race(title, dict(contenders), same_gradient(*contenders.values()), rounds=5)
    for name in heads:
        memory = contenders[name].temporary_bytes / contenders["plain"].temporary_bytes
        show(f"{name}: time / the plain step's", found[name] / found["plain"], most=1.1)
        show(f"{name}: temporaries / the plain step's", memory, most=1 / 3)


TERMS: dict[str, Callable[[jax.Array], Any]] = {
    "balance": lambda last: jnp.square(jax.nn.softmax(last).mean(0)).sum(),
    "contrastive": lambda last: jax.nn.logsumexp(last @ last.T / last.shape[1], 1).mean(),
    "batch norm": lambda last: 0,
}


def _with_term(kind: str, params: Any, ids: jax.Array, key: jax.Array) -> jax.Array:
    middle = functools.partial(jax.nn.standardize, axis=(0, 1)) if kind == "batch norm" else None
    x = models.features(params, ids[:, :-1], key, middle or (lambda x: x))
    return models.token_mean(params["tokens"], x, ids[:, 1:]) + TERMS[kind](x[:, 0])


def _extra_pass(kind: str, params: Any, batch: jax.Array) -> Contender:
    """The work that no method can spare, unless it keeps a whole batch's activations.

    A balance or a contrastive term needs all features before any gradient. A batch norm needs the
    first half's output, and then the gradient by its statistics from the second half.
    """

    def one(params: Any, ids: jax.Array, key: jax.Array) -> Any:
        if kind != "batch norm":
            return models.features(params, ids[:, :-1], key).sum()

        def shifted(shift: jax.Array) -> jax.Array:
            x = models.features(params, ids[:, :-1], key, lambda x: x + shift)
            return models.token_mean(params["tokens"], x, ids[:, 1:])

        halfway: list[jax.Array] = []
        models.features(params, ids[::-1, :-1], key, lambda x: halfway.append(x) or x)
        return halfway[0].sum() + jax.grad(shifted)(0.0)

    def step(state: Any, batch: jax.Array) -> Any:
        each = (batch.reshape(K, -1, LENGTH + 1), jax.random.split(jax.random.key(0), K))
        return state[0], jax.lax.map(lambda x: one(state[0], *x), each).sum()

    return Contender(step, (params, jnp.zeros(())), [batch])


def more_passes() -> None:
    """Losses that take two passes, against a bare scan and the least further work."""
    model = models.transformer(128, 4, 256, LENGTH)
    params, batch = problem(model, 2)
    scan = steps.inside_one_step(model.loss)["bare scan"].on(params, [batch])
    for kind in TERMS:
        loss_fn = functools.partial(_with_term, kind)
        own = {name: steps.inside_one_step(loss_fn)[name].on(params, [batch]) for name in OURS}
        (whole := big_batch(loss_fn).on(params, [batch]))()
        contenders = {"bare scan": scan, "extra": _extra_pass(kind, params, batch), **own}
        found = race(kind, dict(contenders), same_gradient(whole, *own.values()), rounds=21)
        least = found["bare scan"] + found["extra"]
        show("the least / bare scan", least / found["bare scan"])
        for name, each in own.items():
            show(f"{name} / the least", found[name] / least)
            show("  temporaries / bare scan's", each.temporary_bytes / scan.temporary_bytes)


if __name__ == "__main__":
    with jax.default_matmul_precision("float32"):
        harness.main([train_step, compiling, planning, head, more_passes], sys.argv[1:])
