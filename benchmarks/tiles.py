"""Long rows with a large vocabulary, beside a bare scan. Arguments name the sections.

The section `peers` runs only where it is named. It needs the packages tokamax and marin-levanter.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import optax
import split_losses
import steps
from harness import Contender, K, show
from split_losses import OURS

from paxclip import optimizers

LARGE = models.long_rows(1152, 26, 262_144, 8192)


def _ways(loss: Callable[..., jax.Array], tx: Any = None) -> dict[str, steps.Step]:
    ways = steps.inside_one_step(loss, tx)
    return {name: ways[name] for name in ("bare scan", *OURS)}


def memory(compiler: ModuleType = harness, target: float = 0.25) -> None:
    """Temporaries under SGD. Nothing runs."""
    gemma = functools.partial(models.long_rows, 1152, words=262_144)
    for title, model, rows, most in (
        ("4 layers, and 4 rows of 2,048 tokens", gemma(4, length=2048), 4, target),
        ("4 layers, and a row of 8,192", gemma(4, length=8192), 1, target),
        ("26 layers, and a row of 8,192", LARGE, 1, target),
        ("Width 3,072 and 32,000 words", models.long_rows(3072, 4, 32_000, 4096), 1, 1),
        ("distilgpt2's sizes, without remat", models.transformer(768, 6, 50_257, 1024), 1, 1.05),
    ):
        params, batch = models.weights(model.shapes), _batch(model, K * rows)
        plan = optimizers.explain(model.loss, params, batch, num_sub_batches=K)
        held = {
            name: compiler.compiled(step.function, jax.eval_shape(step.init, params), batch)
            .memory_analysis()
            .temp_size_in_bytes
            for name, step in _ways(model.loss, optax.sgd(1.0)).items()
        }
        tiles, scan = sum(each.count for each in plan.tiles), held.pop("bare scan")
        print(f"\n{title}, in {tiles or 'no'} tiles: against a bare scan's {scan / 1e9:.1f} GB")
        for name, each in held.items():
            show(name, each / scan, most=most)
        if tiles:
            show("the layers and the sum alone", _without_logits(compiler, model, batch) / scan)


def _without_logits(compiler: ModuleType, model: models.Model, batch: Any) -> int:
    """The temporaries of `sub_batched` for a loss with no head. No tiles can take fewer."""

    def loss(params: Any, ids: jax.Array, key: Any = None) -> jax.Array:
        return jnp.cos(models.stacked_features(params, ids[:, :-1])).mean()

    step = steps.split(loss, optax.sgd(1.0))
    state = jax.eval_shape(step.init, models.weights(model.shapes))
    return compiler.compiled(step.function, state, batch).memory_analysis().temp_size_in_bytes


def _batch(model: models.Model, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *model.row.shape), model.row.dtype)


def _logs(params: Any, ids: jax.Array) -> jax.Array:
    """The log probability of each next token, from logits that are shifted afterwards."""
    logits = models.stacked_features(params, ids) @ params["tokens"].T
    return -optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])


def _dpo(params: Any, ids: jax.Array, key: Any = None) -> jax.Array:
    scores = _logs(params, ids).sum(1)
    return -jax.nn.log_sigmoid(1e-3 * (scores[::2] - scores[1::2])).mean()


def _grpo(params: Any, ids: jax.Array, key: Any = None) -> jax.Array:
    ratio, advantage = jnp.exp(_logs(params, ids) / 100), jnp.cos(ids[:, :1])
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()


def products() -> None:
    """The arithmetic of the products with the vocabulary, in the traced step."""

    def counted(jaxpr: Any) -> int:
        total = 0
        for eqn in jaxpr.eqns:
            inner = jax.tree.leaves(eqn.params, lambda x: hasattr(x, "eqns"))
            total += eqn.params.get("length", 1) * sum(
                counted(x) for x in inner if hasattr(x, "eqns")
            )
            shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
            if eqn.primitive.name == "dot_general" and any(262_144 in shape for shape in shapes):
                total += math.isqrt(math.prod(map(math.prod, shapes)))
        return total

    params, batch = models.weights(LARGE.shapes), _batch(LARGE, 2 * K)
    for title, loss, most in (
        ("A mean", LARGE.loss, 1),
        ("DPO", _dpo, 1.34),
        ("GRPO", _grpo, 1.34),
    ):
        found = {
            name: counted(jax.make_jaxpr(step.function)(jax.eval_shape(step.init, params), batch))
            for name, step in _ways(loss).items()
        }
        print(f"\n{title}: products with the vocabulary, against a bare scan's")
        for name in OURS:
            show(name, found[name] / found["bare scan"], most=most)


def step_time() -> None:
    """Two sizes at which the default takes tiles. The second has 2,047 tokens."""
    for model in (models.long_rows(128, 2, 32_768, 1024), models.long_rows(256, 1, 16_384, 2047)):
        params, batch = split_losses.problem(model, 1)
        (tiles,) = optimizers.explain(model.loss, params, batch, num_sub_batches=K).tiles
        contenders = {name: step.on(params, [batch]) for name, step in _ways(model.loss).items()}
        agree = split_losses.same_gradient(*map(contenders.get, OURS))
        seconds = harness.race(str(tiles), dict(contenders), agree, rounds=3)
        for name in OURS:
            show(f"{name} / bare scan", seconds[name] / seconds["bare scan"], most=1.05)
            held = contenders[name].temporary_bytes / contenders["bare scan"].temporary_bytes
            show("  temporaries", held)


def peers() -> None:
    """A head alone, on 2,048 tokens of width 128, with 32,768 words."""
    import tokamax
    from levanter.kernels.pallas import fused_cross_entropy_loss

    def plain(head: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ head, labels).mean()

    def of_tokamax(head: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        options = {"reduction": "mean", "implementation": "chunked_xla"}
        return tokamax.linear_softmax_cross_entropy_loss(x, labels, head, **options)

    def of_levanter(head: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        fused = fused_cross_entropy_loss.fused_cross_entropy_loss_and_logsumexp_penalty
        return fused(x, labels, head, reduction="mean", implementation="xla")

    ours = functools.partial(optimizers.sub_batched, plain, num_sub_batches=1)
    losses = {"plain": plain, "Tokamax": of_tokamax, "Levanter": of_levanter}
    losses |= {"paxclip": ours(), "with 64 tiles": ours(num_tiles=64)}
    given = harness.random_tree({"head": (128, 32_768), "x": (2048, 128)}, 0, 0.1)
    labels = jax.random.randint(jax.random.key(0), [2048], 0, 32_768)
    contenders = {
        name: Contender(
            lambda _, xs, loss=loss: jax.grad(loss, (0, 1))(*xs),
            tuple(given.values()),
            [(*given.values(), labels)],
        )
        for name, loss in losses.items()
    }

    def agree() -> None:
        harness.require_agreement(*(each.state for each in contenders.values()))

    seconds = harness.race("A head alone", dict(contenders), agree, rounds=7)
    for name, each in contenders.items():
        print(f"  {name}: {each.temporary_bytes / 1e6:.0f} MB of temporaries")
        show("  time / the plain head's", seconds[name] / seconds["plain"])


if __name__ == "__main__":
    sections = [memory, products, step_time]
    harness.main([*sections, peers], sys.argv[1:] or [each.__name__ for each in sections])
