"""A language model whose attention is a Pallas kernel is split in every mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention import WIDTH, interpreting, shard_map, splash
from helpers import NEW_JAX, distance, mesh
from jax.sharding import PartitionSpec as P
from paxml import sgf
from praxis import layers
from praxis.py_utils import NestedMap
from training import Batches, Config, Trainer, accumulating, optimizer, split, stock_learner

from paxclip.configs import _language_model

K, LAYOUT, SGD = 8, (2, 1, 1), optimizer()
MODES = ["whole_windows", "in_step", "across_steps"]


class Splash(layers.DotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        devices, spec = mesh(LAYOUT, ("replica", "data", "mdl")), P(("replica", "data"), "mdl")
        attention = shard_map(splash, mesh=devices, in_specs=spec, out_specs=spec)
        heads_first = (x.swapaxes(1, 2) for x in (self._scale_query(query), key, value))
        return attention(*heads_first).swapaxes(1, 2), None


class Scan(sgf.StandardGradient):
    """The mean of the sub-batches' gradients, with no regard for their weights."""

    def grad_fn(self, loss_fn, mdl_vars_grad, mdl_vars_nograd_and_inputs, prng_key):
        others, batch = mdl_vars_nograd_and_inputs

        def add(total, rows):
            results, grads = sgf.StandardGradient.grad_fn(
                self, loss_fn, mdl_vars_grad, (others, rows), prng_key
            )
            return jax.tree.map(jnp.add, total, grads), results

        parts = jax.tree.map(lambda x: x.reshape(-1, K, *x.shape[1:]).swapaxes(0, 1), batch)
        total, results = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, mdl_vars_grad), parts)
        return jax.tree.map(lambda x: x[0], results), jax.tree.map(lambda x: x / K, total)


@pytest.fixture(autouse=True)
def _interpreting():
    with interpreting():
        yield


def model():
    config = _language_model.model(width=WIDTH, depth=2, head_size=WIDTH)
    block = config.lm_tpl.stacked_transformer_tpl.block
    block.transformer_layer_params_tpl.tr_atten_tpl = Config(Splash, use_rotary_position_emb=True)
    return config


def tokens(rows, length):
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 256, (rows, length + 1), np.int32)
    weights = np.float32(np.arange(length) < generator.integers(1, length, (rows, 1)))
    return NestedMap(ids=ids[:, :-1], labels=ids[:, 1:], weights=weights, paddings=1 - weights)


def trainer(config, batch):
    return Trainer(config, model(), jax.tree.map(lambda x: x[:2], batch), LAYOUT)


BATCH = tokens(16, WIDTH)
IS_BAD = np.arange(16) % K == 5


@functools.cache
def big_batch_s_change(has_nan):
    batch = jax.tree.map(lambda x: x[~IS_BAD], BATCH) if has_nan else BATCH
    return trainer(stock_learner(SGD), batch).feed(batch).change


@pytest.mark.sample("across_steps")
@pytest.mark.filterwarnings("error:paxclip")
@pytest.mark.parametrize(
    ("mode", "has_nan"), [*((mode, False) for mode in MODES), ("in_step", True)]
)
def test_it_gives_the_big_batch_less_any_bad_sub_batch(mode, has_nan):
    batch = BATCH.copy()
    batch.weights = np.where(IS_BAD[:, None] & has_nan, np.nan, BATCH.weights)
    ours = trainer(accumulating(mode, K, SGD), batch).windows(mode, K, batch)
    assert distance(ours.change, big_batch_s_change(has_nan)) < 1e-5


def temporaries(config, batch):
    run = trainer(config, BATCH)
    with run.mesh:
        return run.step.lower(run.state, batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 gives no figures for a CPU.")
def test_it_takes_a_scan_s_memory():
    batch = tokens(32, 4 * WIDTH)
    parts = split(batch, K)
    scan = temporaries(stock_learner(SGD, stochastic_gradient=Config(Scan)), batch)
    for mode, given in zip(MODES, (Batches(tuple(parts)), batch, parts[0]), strict=True):
        assert temporaries(accumulating(mode, K, SGD), given) < 1.15 * scan
