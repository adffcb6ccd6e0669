"""A loss that plain JAX takes under some setting is split under it too."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NEW_JAX, distance
from splitting import normal

from paxclip import optimizers

W, X = normal(0, 6, 6), normal(1, 16, 6)


def sub_batched(loss_fn):
    return jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=4))


def accumulated(loss_fn, **options):
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4, **options)
    return lambda w, x: grad_fn(w, x, state=grad_fn.init(w)).grads


def inexact(loss_fn):
    return accumulated(loss_fn, exact=False)


def assert_as_in_plain_jax(entry, loss_fn, w=W):
    ours, theirs = (jax.jit(function)(w, X) for function in (entry(loss_fn), jax.grad(loss_fn)))
    assert (ours.dtype, ours.sharding.memory_kind) == (theirs.dtype, theirs.sharding.memory_kind)
    assert distance(ours, theirs) < 1e-5


@contextlib.contextmanager
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def mean_loss(w, x):
    return jnp.square(x @ w).mean()


def noisy_loss(w, x):
    """It reads each key in more than one pass."""
    for_rows, for_all = jax.random.split(jax.random.key(0))
    y = jnp.tanh(x @ w) * jax.random.uniform(for_rows, x.shape) + jax.random.uniform(
        for_all, (1, 6)
    )
    return jnp.square(y - y.mean(0, keepdims=True)).mean()


@pytest.mark.parametrize(
    ("entry", "loss_fn"),
    [(sub_batched, noisy_loss), (accumulated, noisy_loss), (inexact, mean_loss)],
)
def test_strict_promotion_and_the_check_on_keys(entry, loss_fn):
    with strict(), jax.debug_key_reuse(True):
        assert_as_in_plain_jax(entry, loss_fn)


@pytest.mark.parametrize("entry", [sub_batched, accumulated, inexact])
def test_the_loss_itself_is_still_held_to_the_flags(entry):
    with strict(), pytest.raises(ValueError, match="rank_promotion"):
        jax.eval_shape(entry(lambda w, x: (x + w[0]).mean()), W, X)


def test_strict_promotion_across_steps():
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1)
    with strict():
        updates, _ = jax.jit(tx.update)(W, tx.init(W), W)
    np.testing.assert_allclose(updates, -W)


@pytest.mark.skipif(not NEW_JAX, reason="Plain JAX 0.4.26 fails on it under jit.")
@pytest.mark.parametrize("entry", [sub_batched, accumulated])
def test_64_bits_inside_the_loss(entry):
    def loss_fn(w, x):
        y = x @ w
        with jax.enable_x64(True):  # A total in float32 would lose the variance.
            y = y.astype(jnp.float64) + 1e8
            return jnp.square(y - y.mean()).mean().astype(jnp.float32)

    assert_as_in_plain_jax(entry, loss_fn)


@pytest.mark.skipif(not NEW_JAX, reason="The CPU of JAX 0.4.26 has one kind of memory.")
@pytest.mark.parametrize("entry", [sub_batched, accumulated, inexact])
def test_weights_in_the_host_s_memory(entry):
    def loss_fn(w, x):
        w = jax.device_put(w, jax.memory.Space.Device)
        return mean_loss(w, x) + w.sum()

    on_host = jax.device_put(W, W.sharding.with_memory_kind("pinned_host"))
    assert_as_in_plain_jax(entry, loss_fn, on_host)
