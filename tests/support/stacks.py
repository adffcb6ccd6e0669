"""Layers that are stacked and scanned, in the ways that people write them."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._base import stacks
from paxclip.optimizers._base.trees import Tree

LAYERS = 6
PLAIN_SHAPES = {"bias": (-1, 8), "down": (-1, 8, 4), "up": (-1, 4, 8)}
Model = Callable[[Tree, jax.Array], jax.Array]


@jax.checkpoint
def layer(x, w):
    return x + jnp.tanh(x @ w["up"] + w["bias"]) @ w["down"], None


def scanned(w, x, **options):
    return jax.lax.scan(layer, x, w, **options)[0]


def each(function, w):
    return jax.tree.map(function, w)


def in_bfloat16(w, x):
    return scanned(*each(lambda a: a.astype(jnp.bfloat16), (w, x))).astype(x.dtype)


def cast_inside(w, x):
    @jax.checkpoint
    def narrow(x, w):
        return layer(x, each(lambda a: a.astype(x.dtype), w))

    return jax.lax.scan(narrow, x.astype(jnp.bfloat16), w)[0].astype(x.dtype)


def nested(w, x):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (scanned(w, x), None)), x, w)[0]


def in_blocks(a):
    return a.reshape(2, len(a) // 2, *a.shape[1:])


def by_index(w, x):
    @jax.checkpoint
    def step(x, number):
        return layer(x, each(lambda a: a[number], w))

    return jax.lax.scan(step, x, jnp.arange(len(w["up"])))[0]


def by_heads(w, x):
    @jax.checkpoint
    def step(x, w):
        return layer(x, w | {"up": jax.lax.collapse(w["up"], 1)})

    return jax.lax.scan(step, x, w | {"up": w["up"].reshape(*w["up"].shape[:2], 2, -1)})[0]


class Stack(NamedTuple):
    """A model, and the dimensions along which its gradient comes layer by layer."""

    model: Model
    dims: tuple[int, ...] = (0,)
    stored: Callable[[jax.Array], jax.Array] = jnp.asarray
    """Maps a leaf whose first dimension counts layers to the form that the model takes."""

    def weights(self, width: int = 4, layers: int = LAYERS) -> Tree:
        generator = np.random.default_rng(0)
        shapes = {"bias": (2 * width,), "down": (2 * width, width), "up": (width, 2 * width)}
        return {
            name: self.stored(generator.normal(0, 0.5 / width**0.5, (layers, *x)).astype("float32"))
            for name, x in shapes.items()
        }

    def loss(self, w, x):
        return jnp.square(self.model(w, x)).mean()


STACKS = {
    "scan": Stack(scanned),
    "jit": Stack(jax.jit(scanned)),
    "remat of all": Stack(jax.checkpoint(scanned)),
    "reversed": Stack(lambda w, x: scanned(w, x, reverse=True)),
    "unrolled": Stack(lambda w, x: scanned(w, x, unroll=4)),
    "bfloat16": Stack(in_bfloat16),
    "bfloat16 inside": Stack(cast_inside),
    "second axis": Stack(
        lambda w, x: scanned(each(lambda a: jnp.moveaxis(a, 1, 0), w), x),
        (1,),
        lambda a: jnp.moveaxis(a, 0, 1),
    ),
    "nested": Stack(nested, (0, 1), in_blocks),
    "nested across": Stack(
        lambda w, x: nested(each(lambda a: a.swapaxes(0, 1), w), x), (1, 0), in_blocks
    ),
    "nested across a reshape": Stack(
        lambda w, x: nested(each(lambda a: in_blocks(a).swapaxes(0, 1), w), x), ()
    ),
    "layers side by side": Stack(
        lambda w, x: scanned({k: a.reshape(PLAIN_SHAPES[k]) for k, a in w.items()}, x),
        (),
        jnp.ravel,
    ),
    "nested by a reshape": Stack(lambda w, x: nested(each(in_blocks, w), x)),
    "heads": Stack(by_heads),
    "two towers": Stack(lambda w, x: scanned(w, x) * scanned(w, -x), ()),
    "flipped": Stack(lambda w, x: scanned(each(lambda a: a[::-1], w), x), ()),
    "by index": Stack(by_index, ()),
}


@contextlib.contextmanager
def watched():
    """Gives a dict, to which tracing adds the `dims` of each leaf that it adds in place."""
    dims, find = {}, stacks.find

    def noting(*args):
        found = find(*args)
        for stack in found:
            dims.update(stack.dims)
        return found

    with mock.patch.object(stacks, "find", noting):
        yield dims
