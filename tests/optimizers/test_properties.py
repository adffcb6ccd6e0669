"""Seeded property tests against NumPy in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, feed, flat
from hypothesis import given, settings
from hypothesis import strategies as st

from paxclip import optimizers

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
layouts = st.lists(
    st.tuples(
        st.lists(st.integers(0, 4), max_size=3).map(tuple),
        st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
    ),
    min_size=1,
    max_size=4,
)
pytestmark = pytest.mark.slow


def draw(generator, layout, scale=1.0):
    def leaf(shape, dtype):
        size = 1.0 if dtype == jnp.float16 else scale
        return jnp.asarray(np.asarray(generator.uniform(0.5, 2, shape) * size).astype(dtype))

    return {f"v{i}": [leaf(*entry)] for i, entry in enumerate(layout)}


def oracle_norm(tree, p):
    if p == 0:
        return sum(bool(np.any(flat(leaf))) for leaf in jax.tree.leaves(tree))
    return np.linalg.norm(flat(tree), p) if flat(tree).size else 0.0


@seeded
@given(
    layouts,
    st.sampled_from([0, 0.5, 1, 2, 3.5, math.inf]),
    st.integers(-30, 30),
    st.integers(0, 99),
)
def test_norm_and_clip(layout, p, exponent, seed):
    tree = draw(np.random.default_rng(seed), layout, 10.0**exponent)
    norm = oracle_norm(tree, p)
    tx = optimizers.clip_by_global_norm(norm / 4 or 1.0, norm_type=p)
    clipped, state = jax.jit(tx.update)(tree, tx.init(tree))
    close(optimizers.metrics(state)["clip/norm"], norm, 2e-6)
    for found, raw in zip(*map(jax.tree.leaves, (clipped, tree)), strict=True):
        assert found.dtype == raw.dtype
        close(flat(found), flat(raw) / 4, 2e-6 + float(jnp.finfo(raw.dtype).eps))


def oracle_steps(gradients, weights, length, policy, max_norm):
    steps, window, places, spoiled = [], [], 0, False
    for gradient, weight in zip(map(flat, gradients), weights, strict=True):
        bad = weight != 0 and (weight < 0 or not np.isfinite(gradient).all())
        places += not (bad and policy == "replace")
        spoiled |= bad and policy == "skip_window"
        window += [(weight, gradient)] * (weight > 0 and not bad)
        steps.append(np.zeros_like(gradient))
        if places == length:
            if window and not spoiled:
                mean = sum(w * g for w, g in window) / sum(w for w, _ in window)
                steps[-1] = mean * max_norm / max(np.linalg.norm(mean), max_norm)
            window, places, spoiled = [], 0, False
    return steps


@seeded
@given(
    layouts,
    st.integers(1, 5),
    st.sampled_from(["replace", "drop", "skip_window"]),
    st.lists(
        st.tuples(
            st.sampled_from([1, 3, 250, 0.5, 0, -1]),
            st.sampled_from([1, 1, 1, 30, math.nan, math.inf]),
        ),
        min_size=8,
        max_size=16,
    ),
)
def test_accumulate(layout, length, policy, calls):
    generator = np.random.default_rng(0)
    weights, factors = zip(*calls, strict=True)
    gradients = [jax.tree.map(lambda x, f=f: x * f, draw(generator, layout)) for f in factors]
    params = jax.tree.map(lambda x: jnp.zeros(x.shape), gradients[0])
    inner = optax.chain(optimizers.clip_by_global_norm(3.0), optax.sgd(1.0))
    tx = optimizers.accumulate(inner, num_sub_batches=length, on_anomaly=policy)
    steps, _ = feed(tx, gradients, weights, params=params)
    close(list(map(flat, steps)), oracle_steps(gradients, weights, length, policy, 3.0), 2e-6)
