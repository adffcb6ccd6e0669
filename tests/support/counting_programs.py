"""Seeded random losses that use their number of rows, each run with NaNs in some sub-batches.

The result must be that of the batch without those rows, or else no step. To try many, in float64:

    python tests/support/counting_programs.py FIRST_SEED LAST_SEED
"""

import collections
import math
import random
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paxclip import optimizers


def places(y):
    return jnp.arange(len(y))


def column(values):
    return values[:, None]


def by_rule(y, forward, backward):
    """An identity times `forward`, whose derivative is `backward`."""
    function = jax.custom_jvp(lambda y: y * forward)
    function.defjvp(lambda xs, ts: (function(*xs), ts[0] * backward))
    return function(y)


def on_the_way_back(y, factor):
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, None), lambda _, g: (g * factor(g),))
    return function(y)


def looped(y, turns):
    return lax.while_loop(lambda c: c[0] < turns, lambda c: (c[0] + 1, c[1] + 0.1), (0, 0.0))[1] * y


def batch_norm(y):
    return (y - y.mean(0)) / jnp.sqrt(y.var(0) + 0.1)


# Each stage maps an array of (rows, 3) and the batch to another such array.
# These must not keep a sub-batch from being dropped.
USUAL_STAGES = {
    "plain": lambda y, b: jnp.sin(y),
    "centred": lambda y, b: y - y.mean(0),
    "batch norm": lambda y, b: batch_norm(y),
    "advantages": lambda y, b: y * column((b["r"] - b["r"].mean()) / (b["r"].std(ddof=1) + 0.1)),
    "by the rows": lambda y, b: y / len(y),
    "by their root": lambda y, b: y * len(y) ** -0.5,
    "by one less": lambda y, b: y / (len(y) - 0.5),
    "by the size": lambda y, b: y * (9 / y.size),
    "by ones": lambda y, b: y / jnp.ones(len(y)).sum(),
    "by NumPy's ones": lambda y, b: y * column(np.ones(len(y))),
    "by the count": lambda y, b: y * column(b["mask"]) / jnp.maximum(b["mask"].sum(), 1),
    "own entry": lambda y, b: y * column(y[places(y), b["ids"]]),
    "taken along": lambda y, b: y + jnp.take_along_axis(y, column(b["ids"]), 1),
    "written": lambda y, b: y.at[places(y), b["ids"]].set(0.5),
    "by class": lambda y, b: y + jax.ops.segment_sum(y, b["ids"], 3)[b["ids"]] / len(y),
    "two views": lambda y, b: y + jnp.concatenate([y, y**2]).mean(0),
    "the largest": lambda y, b: y - y.max(0) / 2,
    "mapped": lambda y, b: lax.map(jnp.cos, y),
    "scanned": lambda y, b: lax.scan(lambda h, _: (jnp.sin(h), h.mean()), y, None, 2)[1].sum() + y,
    "branch": lambda y, b: lax.cond(b["r"].mean() > 0, lambda: y - y.mean(), lambda: y / len(y)),
    "remat": lambda y, b: jax.checkpoint(lambda y: jnp.sin(y) * y.mean())(y),
    "jitted": lambda y, b: jax.jit(lambda y: y / len(y) + y.mean())(y),
    "inner gradient": lambda y, b: jax.grad(lambda z: jnp.square(jnp.sin(z)).mean())(y) + y,
    "tiled": lambda y, b: y * jnp.tile(y.mean(0), (len(y), 1)),
    "a fixed rule": lambda y, b: by_rule(jax.nn.relu(y) + y, 2.0, 3.0),
}
ODD_STAGES = {
    "first half": lambda y, b: y * column(places(y) < len(y) // 2),
    "first four": lambda y, b: y * column(places(y) < 4),
    "ramp": lambda y, b: y * column(places(y) / len(y)),
    "NumPy's ramp": lambda y, b: y * column(np.linspace(0, 1, len(y))),
    "a ramp in a rule": lambda y, b: y * column(jax.nn.relu(places(y) - 3.0)),
    "a ramp in a branch": lambda y, b: y * column(lax.cond(True, *[lambda: places(y)] * 2)),
    "a tiled pair": lambda y, b: y * column(jnp.tile(y.mean(0)[:2], len(y))[: len(y)]),
    "by the labels' mean": lambda y, b: y / jnp.repeat(jnp.arange(2.0), len(y)).mean(),
    "by NumPy's mean": lambda y, b: y / jnp.mean(np.ones(len(y))),
    "signs": lambda y, b: y * column(1 - 2 * (places(y) % 2)),
    "thirds": lambda y, b: y * column(y[places(y), places(y) % 3]),
    "clamped entry": lambda y, b: y * column(y[jnp.minimum(places(y), len(y) - 1), b["ids"]]),
    "shifted entry": lambda y, b: y * column(y[places(y), (b["ids"] + places(y)) % 3]),
    "segments": lambda y, b: y + jax.ops.segment_sum(y, b["ids"], len(y)).mean(0),
    "summed segments": lambda y, b: y + jnp.cos(jax.ops.segment_sum(y, b["ids"], len(y))).sum(0),
    "pairs": lambda y, b: y + jax.ops.segment_sum(y, places(y) // 2, len(y))[places(y) // 2],
    "one-hot": lambda y, b: y * column(jax.nn.one_hot(b["ids"], len(y)).mean(1)),
    "a power": lambda y, b: (1 + y / 9) ** len(y),
    "a real power": lambda y, b: (1 + jnp.tanh(y) / 9) ** float(len(y)),
    "logarithm": lambda y, b: y / math.log(len(y) + 1),
    "capped": lambda y, b: y / min(len(y), 8),
    "floored": lambda y, b: y / max(len(y), 8),
    "rounded": lambda y, b: y / (1 + len(y) // 5),
    "if large": lambda y, b: jnp.sin(y) if len(y) > 9 else jnp.cos(y),
    "swapped if large": lambda y, b: jnp.subtract(*[y, y**2][:: 1 if len(y) > 9 else -1]),
    "an axis if large": lambda y, b: (y[:, None] * y[..., None] ** 2).sum(1 + (len(y) > 9)),
    "a column by size": lambda y, b: y * y[:, len(y) % 3 :][:, :1],
    "a padding by size": lambda y, b: jnp.pad(y, ((0, 0), (len(y) % 3, 3 - len(y) % 3)))[:, :3],
    "a table by size": lambda y, b: y * np.cos(np.arange(3) + len(y)),
    "a sum by size": lambda y, b: y * jnp.arange(len(y)).sum() / 50,
    "a loop by size": lambda y, b: lax.fori_loop(0, len(y), lambda _, h: h * 0.9, y),
    "a while by size": lambda y, b: looped(y, len(y)),
    "a size in a map": lambda y, b: lax.map(lambda row: row / len(y), y),
    "ones in a map": lambda y, b: lax.map(lambda row: row / jnp.ones(len(y)).sum(), y),
    "a size in a function": lambda y, b: by_rule(y, 1 / len(y), 1.0),
    "a size in a rule": lambda y, b: by_rule(y, 1.0, 1 / len(y)),
    "a size on the way back": lambda y, b: on_the_way_back(y, lambda g: 1 / len(g)),
    "ones on the way back": lambda y, b: on_the_way_back(y, lambda g: 1 / jnp.ones(len(g)).sum()),
    "places on the way back": lambda y, b: on_the_way_back(y, lambda g: column(places(g))),
    "a size in a total's rule": lambda y, b: y * by_rule(y.sum(), 0.1, 1 / len(y)),
    "identity": lambda y, b: y / jnp.eye(len(y)).sum(),
    "the first row": lambda y, b: y * y[0],
    "the next row": lambda y, b: y * jnp.roll(y, 1, 0),
    "a leading slice": lambda y, b: y + y[: len(y) // 2].mean(0),
    "a later slice": lambda y, b: y + y[4 : 4 + len(y) // 2].sum(0),
    "neighbours": lambda y, b: y + (y[: len(y) // 2 * 2 : 2] * y[1::2]).sum(0),
    "halves": lambda y, b: y + (y[: len(y) // 2] * y[len(y) - len(y) // 2 :]).sum(0),
    "padded": lambda y, b: y + jnp.cos(jnp.pad(y, ((4, 0), (0, 0)))).mean(0),
    "real and fake": lambda y, b: (
        y + (jnp.concatenate([y, -y]) * column(jnp.repeat(jnp.arange(2), len(y)))).mean(0)
    ),
    "running sum": lambda y, b: y.cumsum(0) / 9,
    "running ones": lambda y, b: y / column(jnp.ones(len(y)).cumsum()),
    "median": lambda y, b: y - jnp.median(y, 0),
}
USUAL_ENDS = {
    "mean": lambda y, b: y.mean(),
    "sum": lambda y, b: y.sum(),
    "count": lambda y, b: (y.sum(1) * b["mask"]).sum() / b["mask"].sum(),
    "two terms": lambda y, b: y[:, 0].mean(where=b["mask"] > 0) + y[:, 1].mean(),
    "variance": lambda y, b: y.var(ddof=1),
    "product": lambda y, b: y[:, 0].mean() * y[:, 1].sum(),
}
ODD_ENDS = {
    "power": lambda y, b: (1 + y.mean() / 9) ** len(y),
    "size added": lambda y, b: (y.sum() + len(y)) ** 2,
    "compared": lambda y, b: jnp.where(b["mask"].sum() > len(y) * 0.6, y.sum(), y.mean()),
}
USUAL_METRICS = {
    "rows": lambda y, b: len(y),
    "accuracy": lambda y, b: (y.argmax(1) == b["ids"]).mean(dtype=float),
    "spread": lambda y, b: y.std(),
}
ODD_METRICS = {
    "retrieval": lambda y, b: ((y @ y.T).argmax(1) == places(y)).mean(),
    "best": lambda y, b: lax.top_k(y[:, 0], min(len(y), 5))[0].sum(),
    "first four": lambda y, b: (places(y) < 4).sum(),
    "named by size": lambda y, b: {f"sum of {len(y)}": y.sum()},
    "by keys": lambda y, b: {f"top{k}": y.sum() / k for k in (1, 7, 10) if k <= len(y)},
}
STAGES, ENDS = USUAL_STAGES | ODD_STAGES, USUAL_ENDS | ODD_ENDS
METRICS = USUAL_METRICS | ODD_METRICS


def loss_of(stages, end="mean", metric="rows"):
    def loss_fn(w, batch):
        y = jnp.tanh(batch["x"] @ w)
        for name in stages:
            y = STAGES[name](y, batch)
        y = jnp.sin(y + batch["x"])
        return ENDS[end](y, batch), METRICS[metric](y, batch)

    return loss_fn


def verdicts(loss_fn, rows, length, bad_sets, *, trusts_explain=False):
    """For each set of bad sub-batches, whether there was a step. A wrong step fails."""
    generator, dtype = np.random.default_rng(rows), jnp.result_type(float)
    w = generator.normal(size=(3, 3)).astype(dtype)
    batch = {
        "x": generator.normal(size=(rows, 3)).astype(dtype),
        "r": generator.normal(size=rows).astype(dtype),
        "mask": (np.arange(rows) % 5 != 4).astype(dtype),
        "ids": np.int32(generator.integers(0, 3, rows)),
    }
    plan = optimizers.explain(loss_fn, w, batch, num_sub_batches=length)
    if plan.cannot_drop and trusts_explain:
        return [False] * len(bad_sets)
    step = jax.jit(
        optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=length, max_passes=99)
    )
    stepped, tolerance = [], 1e-9 if dtype == np.float64 else 1e-5
    for bad in bad_sets:
        is_bad = np.isin(np.arange(rows) // plan.group_size % length, bad)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "paxclip: the result is right")
            result = step(w, batch | {"x": np.where(column(is_bad), np.nan, batch["x"])})
        stepped.append(bool(result.weight))
        assert stepped[-1] == (length - len(bad) >= plan.fewest), f"{bad}: {plan}"
        if stepped[-1]:
            rest = {name: jnp.asarray(array[~is_bad]) for name, array in batch.items()}
            plain = jax.value_and_grad(loss_fn, has_aux=True)
            (loss, aux), grads = jax.jit(plain)(w, rest)
            if not np.isfinite(grads).all():  # Under jit, JAX may not find a maximum again.
                (loss, aux), grads = plain(w, rest)
            assert jax.tree.structure(result.aux) == jax.tree.structure(aux)
            found = jax.tree.leaves((result.loss, result.grads, result.aux))
            for ours, theirs in zip(found, jax.tree.leaves((loss, grads, aux)), strict=True):
                bound = tolerance * max(np.linalg.norm(theirs), 1)
                assert np.linalg.norm(ours - theirs) < bound, f"{bad}: {ours}, not {theirs}"
    return stepped


def run(seed):
    """Tries one random loss. Returns whether it has dropped a sub-batch."""
    draw = random.Random(seed)
    odd = draw.choice(["none", "stage", "stage", "stage", "end", "metric"])
    stages = draw.choices(list(USUAL_STAGES), k=draw.randint(0, 2))
    stages.insert(
        draw.randint(0, 2), draw.choice(list(ODD_STAGES if odd == "stage" else USUAL_STAGES))
    )
    end = draw.choice(list(ODD_ENDS if odd == "end" else USUAL_ENDS))
    metric = draw.choice(list(ODD_METRICS if odd == "metric" else USUAL_METRICS))
    rows, length = draw.choice([(8, 2), (8, 4), (12, 3), (12, 6), (16, 4), (16, 4), (16, 8)])
    bad = draw.sample(range(length), draw.choice([1, 1, draw.randrange(1, length)]))
    try:
        # Most losses that cannot drop need no compiling to show it.
        options = {"trusts_explain": draw.random() < 0.9}
        (stepped,) = verdicts(loss_of(stages, end, metric), rows, length, [bad], **options)
        assert stepped or odd != "none"
    except Exception as error:
        raise AssertionError(f"seed {seed}: {stages}, {end}, {metric}, {rows}/{length}") from error
    return stepped


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            counts["dropped" if run(seed) else "no step"] += 1
        except AssertionError as failure:
            counts["failed"] += 1
            print(f"{failure}: {str(failure.__cause__)[:300]!r}", flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
            print(seed + 1, dict(counts), flush=True)
    print(dict(counts))
    sys.exit(bool(counts["failed"]))
