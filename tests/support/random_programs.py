"""Seeded random losses that nest branches, loops, inner gradients and custom derivatives.

To compare many of them with plain JAX in float64, give the first seed and the one after the last:

    PYTHONPATH=tests/support python tests/support/random_programs.py 0 2000

A program is a tree of blocks. Each block maps the rows `h` and a whole vector `v` to new ones, so
any block fits into any other. All are smooth in their inputs except at random points, and every
value reaches the loss, because what a rule makes of an unused cotangent differs between releases.
"""

import dataclasses
import gc
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import uncompiled
from helpers import distance
from jax import lax

from paxclip import optimizers

ROWS, WIDTH = 8, 3


def with_backward(backward, function=lambda x: x):
    """`backward` maps the arguments and the cotangent to the gradients."""
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: backward(*xs, g))
    return custom


def unit(g, axis=None):
    return g * lax.rsqrt(jnp.square(g).sum(axis, keepdims=True) + 0.01)


@jax.custom_jvp
def damped(x, by):
    return x * by


damped.defjvp(lambda xs, tangents: (damped(*xs), jnp.cos(xs[1]) * tangents[0]))
RULES = {
    "clipped": with_backward(lambda _, g: (jnp.clip(g, -0.1, 0.1),)),
    "normalized": with_backward(lambda _, g: (unit(g),)),
    "normalized by row": with_backward(lambda _, g: (unit(g, -1),)),
    "shifted": with_backward(lambda _, g: (g + 0.3,)),
    "reversed": with_backward(lambda x, g: (-g * jnp.cos(x),)),
}
PAIRS = {
    "linear": lambda h, v, g: (2 * g[0] * v, (g[0] * h).sum(0) + 3 * g[1]),
    "reversed": lambda h, v, g: (-g[0] * v, -g[1]),
    "shifted rows": lambda h, v, g: (g[0] * v + 0.2, (g[0] * h).sum(0) + g[1]),
    "shifted vector": lambda h, v, g: (g[0] * v, (g[0] * h).sum(0) + g[1] + 0.2),
    "clipped terms": lambda h, v, g: (g[0] * v, jnp.tanh(g[0] * h).sum(0) + g[1]),
    "clipped sum": lambda h, v, g: (g[0] * v, jnp.tanh((g[0] * h).sum(0)) + g[1]),
    "mixed": lambda h, v, g: (g[0] * v + g[1], jnp.tanh(g[1])),
}
PAIR_RESULTS = {
    "a whole value": lambda h, v: (h * v, jnp.sin(v)),
    "a sum": lambda h, v: (h * v, jnp.sin(h * v).mean(0)),
}
PLAIN = {
    "layer": lambda h, v: (jnp.tanh(h * v + h[:, ::-1]), v),
    "relu": lambda h, v: (jax.nn.relu(h + v) - h / 2, v),
    "vector": lambda h, v: (h, jnp.cos(v) + v / 2),
    "positions": lambda h, v: (h + jnp.arange(len(h))[:, None] / 9 * v, v),
    "rows from the vector": lambda h, v: (jnp.broadcast_to(v, h.shape), v + jnp.sin(h).mean(0)),
    "mean": lambda h, v: (h, v + jnp.sin(h).mean(0)),
    "product": lambda h, v: (h, v + jnp.tanh(h.T @ h)[0] / 2),
    "maximum": lambda h, v: (h, v + (h + jnp.arange(len(h))[:, None] / 7).max(0) / 2),
    "centred": lambda h, v: (h - h.mean(0) * v / 2, v),
    "stopped": lambda h, v: (h + lax.stop_gradient(jnp.sin(h.mean(0) + v)), v),
    "ceiling": lambda h, v: (h, v + jnp.ceil(jnp.sqrt(h - lax.stop_gradient(h)).mean() + 0.5) / 3),
    "custom_jvp": lambda h, v: (damped(h, jnp.cos(h.mean(0))) + v, damped(v, jnp.cos(v))),
    "placed together": lambda h, v: jax.device_put((h, v)),
    "cumsum": lambda h, v: (jnp.cumsum(h, 0) / 3, v),
    "roll": lambda h, v: (h + jnp.roll(h, 1, 0) * v / 2, v),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """A function of `h` and `v`, and how it was put together."""

    text: str
    function: Callable

    def __call__(self, h, v):
        return self.function(h, v)


def plain(draw, _):
    name = draw.choice(list(PLAIN))
    return Block(name, PLAIN[name])


def custom(draw, _):
    name = draw.choice(list(RULES))
    rule = RULES[name]
    places = {
        "rows": lambda h, v: (rule(h * v), v),
        "the vector": lambda h, v: (h, rule(v)),
        "a total": lambda h, v: (h, v + rule(jnp.sin(h).mean(0))),
        "the vector, for the rows": lambda h, v: (h + rule(v), v),
    }
    place = draw.choice(list(places))
    return Block(f"{name} on {place}", places[place])


def pair(draw, _):
    rule, result = draw.choice(list(PAIRS)), draw.choice(list(PAIR_RESULTS))
    return Block(f"rows and {result}, {rule}", with_backward(PAIRS[rule], PAIR_RESULTS[result]))


def chain(draw, depth):
    first, second = block(draw, depth), block(draw, depth)
    return Block(f"{first.text}; {second.text}", lambda h, v: second(*first(h, v)))


def branch(draw, depth):
    first, second = block(draw, depth), block(draw, depth)
    on_total, limit = draw.random() < 0.4, draw.uniform(-0.5, 0.5)

    def function(h, v):
        return lax.cond((h.mean() if on_total else v[0]) > limit, first, second, h, v)

    return Block(f"cond{' on a total' * on_total}({first.text} | {second.text})", function)


def scan(draw, depth):
    body, reverse = block(draw, depth), draw.random() < 0.3

    def function(h, v):
        def turn(carry, shift):
            h, v = body(carry[0], carry[1] + shift)
            return (h, v), jnp.sin(v)

        (h, v), stacked = lax.scan(turn, (h, v), jnp.array([0.1, -0.2]), reverse=reverse)
        return h, v + stacked[0] / 2 - stacked[1] / 3

    return Block(f"scan{' reversed' * reverse}({body.text})", function)


def fori(draw, depth):
    body = block(draw, depth)

    def function(h, v):
        return lax.fori_loop(0, 2, lambda _, carry: body(*carry), (h, v))

    return Block(f"fori({body.text})", function)


def while_loop(draw, depth):
    """JAX has no reverse derivative for it, so its results only scale the others."""
    body, on_total = block(draw, depth), draw.random() < 0.3

    def goes_on(carry):
        return carry[0] < (1 + (carry[1].mean() > 0.1) if on_total else 2)

    def function(h, v):
        start = (0, *lax.stop_gradient((h, v)))
        _, rows, whole = lax.while_loop(goes_on, lambda c: (c[0] + 1, *body(*c[1:])), start)
        return h * jnp.cos(rows / 3), v * jnp.cos(whole / 3)

    return Block(f"while{' on a total' * on_total}({body.text})", function)


def over_rows(draw, depth):
    """Each row is a batch of its own."""
    body, how = block(draw, depth), draw.choice(["map", "vmap", "summing scan"])

    def function(h, v):
        def one(row):
            rows, whole = body(row[None], v)
            return rows[0], whole

        def turn(total, row):
            row, whole = one(row)
            return total + whole / len(h), row

        if how == "summing scan":
            return lax.scan(turn, jnp.zeros_like(v), h)[::-1]
        rows, wholes = lax.map(one, h) if how == "map" else jax.vmap(one)(h)
        return rows, wholes.mean(0)

    return Block(f"{how}({body.text})", function)


def call(draw, depth):
    body, wrap = block(draw, depth), draw.choice([jax.checkpoint, jax.checkpoint, jax.jit])
    return Block(f"{wrap.__name__}({body.text})", lambda h, v: wrap(lambda *x: body(*x))(h, v))


def inner_gradient(draw, depth):
    body, by = block(draw, depth), draw.randrange(2)

    def function(*xs):
        def energy(*xs):
            h, v = body(*xs)
            return jnp.sin(h).mean() + jnp.sin(v).mean()

        step = jnp.tanh(jax.grad(energy, by)(*xs))
        return tuple(x - step if at == by else x for at, x in enumerate(xs))

    return Block(f"grad by {'hv'[by]}({body.text})", function)


LEAVES = [plain, plain, plain, custom, custom, pair]
NESTING = [chain, chain, branch, branch, scan, fori, while_loop, over_rows, call, inner_gradient]


def block(draw, depth):
    is_leaf = depth == 0 or draw.random() < 0.25
    return draw.choice(LEAVES if is_leaf else NESTING)(draw, depth - 1)


class Program(NamedTuple):
    """A loss of the weights and the rows, with its arguments."""

    text: str
    loss_fn: Callable
    weights: dict
    x: np.ndarray
    num_sub_batches: int


def program(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    first, body, last = block(draw, 0), draw.choice(NESTING)(draw, 2), block(draw, 0)
    pattern, end = numbers.normal(size=(ROWS, WIDTH)), draw.choice(["sum", "product", "clipped"])

    def loss_fn(weights, batch):
        x, pattern = batch[:, 0], batch[:, 1]
        h, v = last(*body(*first(x * weights["gain"], weights["v"])))
        of_rows, of_vector = (jnp.sin(h) * pattern).mean(), jnp.sin(v).sum()
        if end == "product":
            return jnp.exp(of_rows) * (4 + of_vector)
        return 4 + (RULES["clipped"] if end == "clipped" else jnp.positive)(of_rows + of_vector)

    weights = {"gain": 1 + numbers.normal(size=WIDTH) / 3, "v": numbers.normal(size=WIDTH)}
    batch = np.stack([numbers.normal(size=(ROWS, WIDTH)), pattern], 1)
    text = f"{first.text}; {body.text}; {last.text}; {end}"
    return Program(text, loss_fn, weights, batch, draw.choice([2, 4, 8]))


def errors(seed, call=uncompiled.call):
    """For each entry point, how far its value and gradient are from plain JAX's, as a share.

    It is empty where plain JAX has no answer, as for some custom derivatives under `vmap`.
    `call` runs the entry points alone, since under `jit` JAX's gradient of a maximum may be wrong.
    """
    _, loss_fn, weights, batch, length = program(seed)
    options = {"num_sub_batches": length, "max_passes": 999}
    try:
        expected = uncompiled.call(jax.value_and_grad(loss_fn), weights, batch)
    except ValueError as refusal:
        if "under vmap" not in str(refusal):
            raise
        return {}

    def by_window(*args):
        result = optimizers.accumulate_value_and_grad(loss_fn, **options)(*args)
        return result.loss, result.grads

    def error(function):
        pairs = zip(call(function, weights, batch), expected, strict=True)
        return np.max([distance(ours, theirs) for ours, theirs in pairs])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "paxclip: the result is right")
        split = jax.value_and_grad(optimizers.sub_batched(loss_fn, **options))
        return {"sub_batched": error(split), "accumulate_value_and_grad": error(by_window)}


def main(first, stop):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_enable_compilation_cache", False)
    gc.set_threshold(50_000)
    start, failed, unanswered = time.process_time(), 0, 0
    for seed in range(first, stop):
        try:
            by_entry_point = errors(seed)
            unanswered += not by_entry_point
            fault = {name: error for name, error in by_entry_point.items() if not error < 1e-9}
        except Exception:
            fault = traceback.format_exc(limit=-3)
        if fault:
            failed += 1
            print(f"Seed {seed}: {program(seed).text}\n  {fault}", flush=True)
    print(
        f"{failed} of {stop - first} programs failed, and plain JAX had no answer for "
        f"{unanswered}, in {time.process_time() - start:.0f} s of CPU on JAX {jax.__version__}."
    )
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
