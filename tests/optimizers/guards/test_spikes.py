"""The spike guard skips what is rare or enormous, and trains on what keeps coming."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from paxclip import optimizers

pytestmark = pytest.mark.slow
COUNT, UNDER_WAY = 24_000, 4000


def guarded(**options):
    guard = optimizers.skip_spikes(**options)
    return optimizers.accumulate(optax.scale(1.0), num_sub_batches=1, guard=guard)


DEFAULT, STRICT, BY_WINDOW = guarded(), guarded(strict=True), guarded(level="window")


@functools.partial(jax.jit, static_argnums=0)
def _skipped(tx, norms, weights):
    def call(state, each):
        state = tx.update(each[0], state, loss_weight=each[1])[1]
        return state, ~optimizers.has_stepped(state)

    return jax.lax.scan(call, tx.init(jnp.zeros(())), (norms, weights))[1]


def skipped(factors, tx=DEFAULT, weights=1, noise=0.1):
    norms = np.float32(factors * np.random.default_rng(7).lognormal(0, noise, len(factors)))
    return np.asarray(_skipped(tx, norms, np.full_like(norms, weights)))


def some(share, block=1):
    """Marks a share of the places, in runs of `block`."""
    blocks = COUNT // block
    marks = np.random.default_rng(block).permutation(blocks) < round(share * blocks)
    return np.repeat(marks, block)


@pytest.mark.sample("0.1-100", "0.01-1-10-tx6")
@pytest.mark.parametrize(
    ("share", "block", "factor", "tx"),
    [
        (0.01, 1, 10, DEFAULT),
        (0.01, 20, 4, DEFAULT),
        (0.1, 1, 5, DEFAULT),
        (0.1, 100, 10, DEFAULT),
        (0.3, 1, 10, DEFAULT),
        (0.3, 8, 10, DEFAULT),
        (0.01, 1, 10, BY_WINDOW),
    ],
)
def test_a_second_source_is_not_shut_out(share, block, factor, tx):
    other = some(share, block)
    lost = skipped(np.where(other, factor, 1), tx)
    assert lost[UNDER_WAY:][other[UNDER_WAY:]].mean() < 0.1
    assert lost[other].sum() >= 8
    assert not lost[~other].any()


def test_a_second_source_of_longer_sub_batches_is_not_shut_out():
    other = some(0.01)
    weights = np.where(other, 4096, np.random.default_rng(0).integers(120, 129, COUNT))
    assert (
        skipped(np.where(other, 10, 1), weights=weights)[UNDER_WAY:][other[UNDER_WAY:]].mean() < 0.1
    )


def test_a_second_source_hides_no_enormous_fault():
    draws = np.random.default_rng(0).random(COUNT)
    lost = skipped(np.select([draws < 0.25, draws < 0.55], [110, 10], 1))
    assert lost[draws < 0.25].mean() > 0.98
    assert lost[draws >= 0.25].mean() < 0.01


def test_the_strict_rule_goes_on_skipping():
    junk = some(0.05)
    assert skipped(np.where(junk, 2.5, 1), STRICT)[16:][junk[16:]].mean() > 0.98
    assert not skipped(np.where(junk, 2, 1)).any()


TOKENS = {
    "uniform": lambda draw: draw.integers(1, 4097, COUNT),
    "over six decades": lambda draw: np.floor(10 ** draw.uniform(0, 6, COUNT)),
    "rarely almost none": lambda draw: np.where(draw.random(COUNT) < 0.01, 2, 65536),
}


@pytest.mark.sample("256-over six", "1000000.0-rarely")
@pytest.mark.parametrize("tokens", TOKENS.values(), ids=TOKENS)
@pytest.mark.parametrize("noise_batch", [256, 1e6])
def test_one_source_is_kept_at_any_token_counts(tokens, noise_batch):
    tokens = tokens(np.random.default_rng(0))
    lost = skipped(np.sqrt(1 + noise_batch / tokens), weights=tokens)
    assert lost.mean() < 0.001
    assert lost[tokens <= np.quantile(tokens, 0.005)].mean() < 0.01


@pytest.mark.sample("bad1-100-tx0", "bad3-1000000.0-tx1")
@pytest.mark.parametrize("tx", [DEFAULT, STRICT])
@pytest.mark.parametrize(
    ("bad", "factor"),
    [(some(0.01), 100), (some(0.3), 100), (some(0.3), 1e6), (np.arange(COUNT) % 4 == 0, 1e6)],
)
def test_enormous_faults_are_skipped_however_often_they_come(tx, bad, factor):
    lost = skipped(np.where(bad, factor, 1), tx, noise=0.2)[16:]
    assert lost[bad[16:]].mean() > 0.98
    assert lost[~bad[16:]].mean() < 0.001


def test_rare_faults_of_moderate_size_are_skipped_beside_enormous_ones():
    rare, enormous = some(1 / 2000), some(0.2, block=2)
    assert skipped(np.where(rare, 10, np.where(enormous, 1e4, 1)))[rare].all()


def test_a_calm_stretch_saves_up_no_more_than_the_budget():
    late = (np.arange(COUNT) >= COUNT - 1400) & some(0.1)
    assert skipped(np.where(late, 10, 1)).sum() in (8, 9)


@pytest.mark.parametrize(("tx", "is_learned"), [(DEFAULT, True), (STRICT, False)])
def test_a_source_that_lags_is_still_learned(tx, is_learned):
    """Two linear sources, 90 to 10, each with weights of its own. Their norms start equal."""

    def step(carry, key):
        (weights, state), (pick, noise) = carry, jax.random.split(key)
        own = jax.nn.one_hot(jax.random.bernoulli(pick, 0.1) * 1, 2)[:, None]
        grads = own * (weights - 1 + 0.05 * jax.random.normal(noise, weights.shape))
        updates, state = tx.update(grads, state)
        return (weights - 0.01 * updates, state), None

    start = jnp.zeros((2, 64))
    keys = jax.random.split(jax.random.PRNGKey(0), 6000)
    (weights, _), _ = jax.lax.scan(step, (start, tx.init(start)), keys)
    common, rare = np.abs(weights - 1).mean(1)
    assert common < 0.01
    assert (rare < 0.01) == is_learned


@pytest.mark.parametrize("tx", [DEFAULT, BY_WINDOW])
def test_an_enormous_fault_is_skipped_from_the_first_norm_on(tx):
    early = [[0], [0, 1, 2, 3], [0, 2, 15], [*range(1, 13)]]
    for places, factor in [*((places, 1e12) for places in early), ([5], 100)]:
        factors = np.ones(64)
        factors[places] = factor
        assert np.flatnonzero(skipped(factors, tx)).tolist() == places


def test_large_norms_that_last_cost_only_the_warm_up():
    assert np.flatnonzero(skipped(np.full(64, 1e12))).tolist() == [*range(16)]
    assert skipped(np.where(np.arange(64) == 0, 1e-6, 1)).sum() == 1
    assert not skipped(np.where(np.arange(64) == 3, 1e-6, 1)).any()
