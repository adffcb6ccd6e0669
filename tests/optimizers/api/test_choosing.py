"""`choose_num_sub_batches` against a compile of every candidate."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from helpers import NEW_JAX

from paxclip.optimizers import accumulate_value_and_grad, choose_num_sub_batches, sub_batched

# Only shapes are given, so nothing can run.
W, X = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(16, 16), (24, 256, 16)])
DIVISORS = (1, 2, 3, 4, 6, 8, 12, 24)
measured = pytest.mark.skipif(not NEW_JAX, reason="Old JAX reports no memory on a CPU.")


def loss_fn(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w).mean()


@functools.cache
def make_step(k):
    grad = jax.grad(sub_batched(loss_fn, num_sub_batches=k))
    return jax.jit(lambda w, x: w - grad(w, x), donate_argnums=0)


def needs(k):
    temporaries = make_step(k).lower(W, X).compile().memory_analysis().temp_size_in_bytes
    return temporaries + 4 * (W.size + X.size)


@measured
@pytest.mark.parametrize("k", DIVISORS)
def test_it_finds_the_smallest_that_fits_from_a_few_candidates(k):
    tried = []

    def recorded(k):
        tried.append(k)
        return make_step(k)

    assert choose_num_sub_batches(recorded, W, X, memory_limit=needs(k)) == k
    assert len(tried) <= 4


@measured
def test_where_nothing_fits_it_names_the_least():
    with pytest.raises(ValueError, match=f"at least {needs(24):,} bytes, at num_sub_batches=24"):
        choose_num_sub_batches(make_step, W, X, memory_limit=needs(24) - 1)


@measured
def test_the_default_limit_is_the_device_s(monkeypatch):
    assert choose_num_sub_batches(make_step, W, X) == 1
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": needs(3), "SC_PAGE_SIZE": 1}.get)
    assert choose_num_sub_batches(make_step, W, X) == (3 if jax.default_backend() == "cpu" else 1)


@measured
def test_it_passes_over_numbers_that_the_step_refuses_and_takes_the_batch_s_position():
    def in_groups(k):
        grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=k, group_size=4)
        return jax.jit(lambda x, w: w - grad_fn(w, x).grads, donate_argnums=1)

    assert (
        choose_num_sub_batches(in_groups, X, W, memory_limit=needs(4) + 9999, batch_argnums=0) == 6
    )


@measured
def test_a_vector_after_the_batch_is_not_taken_for_it():
    def weighted(k):
        return jax.jit(lambda w, x, _: make_step(k)(w, x), donate_argnums=0)

    assert choose_num_sub_batches(weighted, W, X, jnp.ones(5), memory_limit=needs(2) + 99) == 2


@measured
def test_with_equinox_s_jit():
    import equinox as eqx

    def filtered(k):
        return eqx.filter_jit(eqx.filter_grad(sub_batched(loss_fn, num_sub_batches=k)))

    given = [jnp.zeros(each.shape) for each in (W, X)]
    assert choose_num_sub_batches(filtered, *given, memory_limit=needs(4) + 9999) == 4


def test_refusals():
    with pytest.raises(TypeError, match="not jitted"):
        choose_num_sub_batches(lambda k: loss_fn, W, X)
    with pytest.raises(ValueError, match="memory_limit='8GB' is not valid"):
        choose_num_sub_batches(make_step, W, X, memory_limit="8GB")
    if not NEW_JAX:
        with pytest.raises(ValueError, match="does not report a step's memory"):
            choose_num_sub_batches(make_step, W, X)
