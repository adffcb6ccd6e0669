"""Models in plain JAX, as shapes and a loss, for the benchmarks that time or count steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Shapes = dict[str, tuple[int, ...]]


class Model(NamedTuple):
    """A mean loss, the shapes of its weights, and the shape and dtype of one row of its batch."""

    loss: Callable[..., jax.Array]
    shapes: Shapes
    row: jax.ShapeDtypeStruct

    @property
    def weights(self) -> int:
        """How many there are."""
        return sum(map(math.prod, self.shapes.values()))


def weights(shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    """Float32 shapes."""
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def matrices(count: int, side: int) -> Shapes:
    """The shapes of `count` square variables."""
    return {f"w{index}": (side, side) for index in range(count)}


def mlp(width: int, depth: int) -> Model:
    """Square layers without biases."""

    def loss(params: Any, x: jax.Array, key: Any = None) -> jax.Array:
        for weight in params.values():
            x = jnp.tanh(x @ weight)
        return jnp.mean(x**2)

    return Model(loss, matrices(depth, width), jax.ShapeDtypeStruct((width,), jnp.float32))


def stacked(width: int, depth: int) -> Model:
    """A scan over residual blocks under remat, whose weights are stacked."""

    @jax.checkpoint
    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"], None

    def loss(params: Any, x: jax.Array, key: Any = None) -> jax.Array:
        return jnp.mean(jax.lax.scan(block, x, params)[0] ** 2)

    shapes: Shapes = {"up": (depth, width, 4 * width), "down": (depth, 4 * width, width)}
    return Model(loss, shapes, jax.ShapeDtypeStruct((width,), jnp.float32))


def long_rows(width: int, depth: int, words: int, length: int, heads: int = 4) -> Model:
    """A language model of stacked layers under remat, with plain attention and a tied head."""
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 6), "down": (6, 1)}
    shapes: Shapes = {name: (depth, a * width, b * width) for name, (a, b) in sides.items()}

    def loss(params: Any, ids: jax.Array, key: Any = None) -> jax.Array:
        return token_mean(
            params["tokens"], stacked_features(params, ids[:, :-1], heads), ids[:, 1:]
        )

    row = jax.ShapeDtypeStruct((length + 1,), jnp.int32)
    return Model(loss, shapes | {"tokens": (words, width)}, row)


def stacked_features(params: Any, ids: jax.Array, heads: int = 4) -> jax.Array:
    """That model up to its head."""

    @jax.checkpoint
    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"], None

    layers = {name: stack for name, stack in params.items() if name != "tokens"}
    return jax.nn.standardize(jax.lax.scan(block, params["tokens"][ids], layers)[0])


def table(rows: int, width: int) -> Model:
    """An embedding table, of which each row of the batch looks up 16 entries."""

    def loss(params: Any, ids: jax.Array, key: Any = None) -> jax.Array:
        return jnp.mean(jnp.tanh(params["table"][ids].sum(1)) ** 2)

    return Model(loss, {"table": (rows, width)}, jax.ShapeDtypeStruct((16,), jnp.int32))


def transformer(width: int, depth: int, vocabulary: int, length: int) -> Model:
    """A language model with GPT-2's variables, none of them stacked. A key turns dropout on."""
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes: Shapes = {"tokens": (vocabulary, width), "positions": (length, width)}
    for name in ("last", *(f"h{i}_{part}" for i in range(depth) for part in ("first", "second"))):
        shapes |= {f"{name}_scale": (width,), f"{name}_bias": (width,)}
    for i in range(depth):
        for part, (rows, columns) in sides.items():
            shapes[f"h{i}_{part}_kernel"] = (rows * width, columns * width)
            shapes[f"h{i}_{part}_bias"] = (columns * width,)

    def loss(params: Any, ids: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return token_mean(params["tokens"], features(params, ids[:, :-1], key), ids[:, 1:])

    return Model(loss, shapes, jax.ShapeDtypeStruct((length + 1,), jnp.int32))


def features(params: Any, ids: jax.Array, key: Any, middle: Any = lambda x: x) -> jax.Array:
    """The transformer up to its head. `middle` is a further layer at half its depth."""
    depth = sum(name.endswith("qkv_kernel") for name in params)

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * (1 + params[f"{name}_scale"]) + params[f"{name}_bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}_kernel"] + params[f"{name}_bias"]

    def dropout(number: int, x: jax.Array) -> jax.Array:
        if key is None:
            return x
        kept = jax.random.bernoulli(jax.random.fold_in(key, number), 0.9, x.shape)
        return jnp.where(kept, x / 0.9, 0)

    sharding = jax.typeof(ids).sharding
    named = {"out_sharding": sharding.spec} if any(sharding.spec) else {}  # On an explicit mesh.
    x = params["tokens"].at[ids].get(**named) + params["positions"]
    for i in range(depth):
        x = middle(x) if i == depth // 2 else x
        heads = dense(f"h{i}_qkv", norm(f"h{i}_first", x)).reshape(*x.shape[:2], -1, 64)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        x += dropout(2 * i, dense(f"h{i}_out", attended.reshape(x.shape)))
        wide = jax.nn.gelu(dense(f"h{i}_up", norm(f"h{i}_second", x)))
        x += dropout(2 * i + 1, dense(f"h{i}_down", wide))
    return norm("last", x)


def token_mean(table: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
    """The head, and the mean of its loss over the real tokens. The label 0 is padding."""
    xent = optax.softmax_cross_entropy_with_integer_labels(x @ table.T, labels)
    return xent.mean(where=labels != 0)


GPT2 = transformer(768, 12, 50257, 1024)
