"""Two models in plain JAX, as shapes and a loss, for the benchmarks that time or count steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Shapes = dict[str, tuple[int, ...]]


class Model(NamedTuple):
    """A mean loss, the shapes of its weights, and the shape and dtype of one row of its batch."""

    loss: Callable[[Any, jax.Array], jax.Array]
    shapes: Shapes
    row: jax.ShapeDtypeStruct

    @property
    def weights(self) -> int:
        """How many there are."""
        return sum(map(math.prod, self.shapes.values()))


def matrices(count: int, side: int) -> Shapes:
    """The shapes of `count` square variables."""
    return {f"w{index}": (side, side) for index in range(count)}


def mlp(width: int, depth: int) -> Model:
    """Square layers without biases."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for weight in params.values():
            x = jnp.tanh(x @ weight)
        return jnp.mean(x**2)

    return Model(loss, matrices(depth, width), jax.ShapeDtypeStruct((width,), jnp.float32))


def transformer(width: int, depth: int, vocabulary: int, length: int) -> Model:
    """A language model with GPT-2's variables, none of them stacked."""
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes: Shapes = {"tokens": (vocabulary, width), "positions": (length, width)}
    for name in ("last", *(f"h{i}_{part}" for i in range(depth) for part in ("first", "second"))):
        shapes |= {f"{name}_scale": (width,), f"{name}_bias": (width,)}
    for i in range(depth):
        for part, (rows, columns) in sides.items():
            shapes[f"h{i}_{part}_kernel"] = (rows * width, columns * width)
            shapes[f"h{i}_{part}_bias"] = (columns * width,)

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            return jax.nn.standardize(x) * (1 + params[f"{name}_scale"]) + params[f"{name}_bias"]

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ params[f"{name}_kernel"] + params[f"{name}_bias"]

        x = params["tokens"][ids[:, :-1]] + params["positions"]
        for i in range(depth):
            heads = dense(f"h{i}_qkv", norm(f"h{i}_first", x)).reshape(*x.shape[:2], -1, 64)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            x += dense(f"h{i}_out", attended.reshape(x.shape))
            x += dense(f"h{i}_down", jax.nn.gelu(dense(f"h{i}_up", norm(f"h{i}_second", x))))
        logits = norm("last", x) @ params["tokens"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    return Model(loss, shapes, jax.ShapeDtypeStruct((length + 1,), jnp.int32))


GPT2 = transformer(768, 12, 50257, 1024)
