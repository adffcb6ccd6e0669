"""The adaptive stages on long, seeded sequences of norms."""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, feed

from paxclip import optimizers
from paxclip.optimizers import autoclip, skip_spikes, zclip

pytestmark = pytest.mark.slow
SCALES = [1e-25, 1e-8, 1.0, 1e20]
LAST = 2**31 - 1


def stage(clip=None, guard=None, length=1, **options):
    guards = [optimizers.stop_after(100), *filter(None, [guard])]
    inner = optax.chain(clip or optax.identity(), optax.scale(1.0))
    return optimizers.accumulate(inner, num_sub_batches=length, guard=guards, **options)


STAGES = {
    "spikes": stage(guard=skip_spikes()),
    "window": stage(guard=skip_spikes(level="window")),
    "zclip": stage(zclip()),
    "autoclip": stage(autoclip(history=200)),
}
every_stage = pytest.mark.parametrize("tx", STAGES.values(), ids=STAGES)


@functools.partial(jax.jit, static_argnums=0)
def _scan(tx, state, norms, weights):
    def call(state, each):
        update, state = tx.update(each[0], state, loss_weight=each[1])
        return state, update

    return jax.lax.scan(call, state, (norms, weights))


def passed(tx, norms, state=None, weights=1):
    """The share of each gradient that gets through, and the last state."""
    norms = np.asarray(norms, np.float32)
    state, updates = _scan(tx, state or tx.init(jnp.zeros(())), norms, np.full_like(norms, weights))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((state, updates)))
    return np.where(norms > 0, np.asarray(updates) / np.where(norms > 0, norms, 1), 1), state


def noisy(count=2000, seed=0):
    return np.random.default_rng(seed).lognormal(0, 0.1, count)


STRICT = stage(guard=skip_spikes(strict=True))
STRICT_AND_QUICK = stage(guard=skip_spikes(strict=True, accept_after=13))


@pytest.mark.sample
@pytest.mark.parametrize("tx", [STRICT, stage(guard=skip_spikes(strict=True, level="window"))])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("rate", [0.0, 0.02, 0.05, 0.1])
def test_faults_are_caught_and_good_norms_are_not(tx, scale, rate):
    generator = np.random.default_rng([SCALES.index(scale), int(100 * rate)])
    for factor in (5, 8, 1000, 5 * 10 ** generator.uniform(0, 3, 2000)):
        bad = generator.random(2000) < rate
        norms = noisy(seed=generator.integers(99)) * np.where(bad, factor, 1) * scale
        kept, bad = passed(tx, norms)[0][64:] > 0, bad[64:]
        assert kept[bad].sum() <= 0.02 * bad.sum()
        assert (~kept[~bad]).mean() < 0.005


@pytest.mark.parametrize("power", [0, -0.25, -0.5])
def test_uneven_weights_do_not_blind_the_guard(power):
    generator = np.random.default_rng(2)
    for weights in (generator.choice([64, 512], 2000), generator.lognormal(5, 1, 2000)):
        bad = generator.random(2000) < 0.05
        norms = noisy() * weights**power * np.where(bad, 5, 1)
        kept, bad = passed(STRICT, norms, weights=weights)[0][64:] > 0, bad[64:]
        assert kept[bad].mean() < 0.02
        assert (~kept[~bad]).mean() < 0.005


@pytest.mark.parametrize("burst", [5, 14, 40])
def test_a_burst_does_not_hide_the_lone_faults_after_it(burst):
    norms, lone = noisy(), [200 + burst + gap for gap in (1, 5, 20, 50)]
    norms[200 : 200 + burst] *= 1000
    norms[lone] *= [1000, 8, 5, 1000]
    rejected = np.flatnonzero(passed(STRICT_AND_QUICK, norms)[0] == 0)
    assert list(rejected) == [*range(200, 200 + min(burst, 13)), *lone]


@pytest.mark.sample
@pytest.mark.parametrize(
    ("tx", "delay"),
    [
        (stage(guard=skip_spikes(accept_after=7)), 7),
        (stage(guard=skip_spikes(strict=True, history=1024)), 48),
        (STRICT, 48),
        (STAGES["zclip"], 25),
        (stage(zclip(accept_after=7)), 7),
        (STAGES["autoclip"], 24),  # Its last norm is the one that it judges.
        (stage(autoclip(accept_after=7)), 6),
    ],
)
@pytest.mark.parametrize("factor", [20, 1e6])
def test_a_lasting_rise_is_accepted_when_the_user_says(tx, delay, factor):
    norms = noisy() * np.where(np.arange(2000) < 300, 1, factor)
    norms[300 + delay + 10] *= 100  # The new level is guarded too.
    shares, state = passed(tx, norms)
    assert list(np.flatnonzero(shares < 0.5)) == [*range(300, 300 + delay), 310 + delay]
    optimizers.raise_if_stopped(state)


@pytest.mark.sample
@every_stage
@pytest.mark.parametrize("factor", [1.5, 2, 3])
def test_a_small_rise_is_accepted_too(tx, factor):
    shares = passed(tx, noisy() * np.where(np.arange(2000) < 300, 1, factor))[0]
    assert shares[400:].min() > 0.25  # AutoClip follows a small rise only as its history turns.
    assert shares[500:].min() > 0.5
    assert shares[500:].mean() > 0.85


def stretch(generator, level):
    """Some norms of one of the kinds that real runs bring, and the level that they end at."""
    count = generator.integers(1, 150)
    norms, jump = level * generator.lognormal(0, 0.1, count), 10 ** generator.uniform(-3, 3)
    some = generator.random(count) < generator.uniform(0.05, 0.6)
    return [
        (norms * jump, level * jump),
        (norms * np.geomspace(1, jump, count), level * jump),
        (norms * 0, level),
        (np.where(some, 0, norms), level),
        (np.where(some, 1e-6, 1) * norms, level),
        (norms * 1000, level),
        (norms * (1 + np.abs(generator.standard_cauchy(count))), level),
        (np.full(count, level), level),
    ][generator.integers(8)]


@pytest.mark.sample("0-spikes", "5-window", "10-zclip", "15-autoclip")
@every_stage
@pytest.mark.parametrize("first_seed", range(0, 40, 5))
def test_a_stage_recovers_from_anything_at_any_scale(tx, first_seed):
    for seed in range(first_seed, first_seed + 5):
        generator, level, parts = np.random.default_rng(seed), 1.0, []
        for _ in range(4):
            norms, level = stretch(generator, level)
            parts.append(norms)
        norms = np.concatenate([*parts, level * noisy(seed=seed)])[:2000]
        norms[-1] *= 100
        shares, state = passed(tx, norms)
        calm = shares[sum(map(len, parts)) + 100 : -1]
        assert calm.min() > 0.5, seed
        assert shares[-1] < 0.05, seed
        optimizers.raise_if_stopped(state)
        # A power of two changes no rounding.
        for scale in (2.0**-50, 2.0**60):
            close(passed(tx, norms * scale)[0], at_scale(tx, shares, norms * scale), 1e-3)


def at_scale(tx, shares, norms):
    """The one thing that goes by the scale: a spike guard's fixed limit on its first norms."""
    is_guard = any(tx is STAGES[name] for name in ("spikes", "window"))
    return np.where(is_guard & (np.cumsum(norms > 0) <= 16) & (norms > 1e10), 0, shares)


@pytest.mark.sample
@every_stage
@pytest.mark.parametrize("scale", [1e-30, *SCALES, 1e35])
def test_the_scale_does_not_matter(tx, scale):
    norms = noisy() * np.where(np.arange(2000) % 97 == 96, np.linspace(8, 200, 2000), 1)
    shares = passed(tx, norms * scale)[0]
    close(shares, at_scale(tx, passed(tx, norms)[0], norms * scale), 1e-3)
    assert shares[96::97].max() < 0.25


@pytest.mark.sample
@every_stage
@pytest.mark.parametrize("low", [0.0, 1e-12])
@pytest.mark.parametrize("where", [np.arange(2000) < 25, np.arange(2000) % 5 == 0])
def test_vanishing_gradients_do_not_take_the_others_with_them(tx, low, where):
    shares = passed(tx, np.where(where, low, 1) * noisy())[0]
    assert shares[~where][30 if low else 0 :].min() > 0.5


@pytest.mark.sample
@every_stage
@pytest.mark.parametrize(("period", "high"), [(2, 1), (3, 1), (5, 2), (20, 19)])
def test_a_lasting_mixture_of_two_levels_trains(tx, period, high):
    steps = np.arange(2000)
    # To the guard, enormous norms are faults while they are far fewer than the others.
    low = 0.05 if tx in (STAGES["spikes"], STAGES["window"]) and 2 * high < period else 1e-6
    norms = noisy() * np.where((steps >= 100) & (steps % period < high), 1, low)
    # A rise with dips breaks the guard's streak, so there it takes half of the history.
    assert passed(tx, norms)[0][168 if high == 19 else 350 :].min() > 0.3


def test_zclip_takes_its_deviation_along_to_a_new_level():
    norms = noisy() * np.where(np.arange(2000) < 300, 1, 1e4)
    norms[324:326] = [1e4, 1.1e4]
    assert passed(STAGES["zclip"], norms)[0][325] == 1


@pytest.mark.sample
@pytest.mark.parametrize(
    ("clip", "norms"),
    [
        (zclip(published_rule=True), np.where(np.arange(2000) < 25, 0, noisy())),
        (zclip(published_rule=True), np.where(np.arange(2000) < 25, 1, 1e4) * noisy()),
        (autoclip(published_rule=True), np.where(np.arange(2000) < 25, 0, noisy())),
        (optimizers.clip_by_rule(lambda m, n: (1e-4 * n, m), init=tuple, name="own"), noisy()),
        (optimizers.clip_by_global_norm(1e-7), noisy()),
    ],
)
@pytest.mark.parametrize("length", [1, 2])
def test_steps_that_are_clipped_to_nothing_set_the_alarm(clip, norms, length):
    state = passed(stage(clip, length=length), np.repeat(norms[:130], length))[1]
    with pytest.raises(optimizers.DeadRunError, match="steps in a row were clipped to almost"):
        optimizers.raise_if_stopped(state)


@pytest.mark.parametrize("clip", [optimizers.clip_by_global_norm(1.0), zclip(max_norm=1.0)])
def test_a_fixed_threshold_may_normalize_every_step(clip):
    state = passed(stage(clip), 1e5 * noisy())[1]
    assert optimizers.metrics(state)["stop/alarms"] == 0


def test_the_published_autoclip_counts_zeros():
    shares = passed(stage(autoclip(published_rule=True)), [0, 1, 2, 3, 4, 100])[0]
    close(shares[-1] * 100, 0.5)


@pytest.mark.sample("spikes", "autoclip")
@every_stage
def test_counters_at_the_end_of_int32(tx):
    def near_the_end(path, leaf):
        name = jax.tree_util.keystr(path)
        if "count" in name and "spikes" in name:  # Its high bits are the spent budget.
            return leaf + (2**27 - 1 - leaf % 2**27) // 128 * 128
        if "count" in name:  # A ring of 200 keeps its place.
            return leaf if "zclip" in name else leaf + (LAST - leaf) // 3200 * 3200
        return leaf * 0 + LAST - 1 if "steps" in name or "skipped" in name else leaf

    norms, state = noisy(4000) * np.where(np.arange(4000) % 97 == 96, 80, 1), passed(tx, noisy())[1]
    shares, last = passed(tx, norms, jax.tree_util.tree_map_with_path(near_the_end, state))
    close(shares, passed(tx, norms, state)[0])
    assert optimizers.metrics(last)["accumulate/optimizer_steps"] == LAST
    assert min(optimizers.metrics(last).values()) >= 0


def test_weights_whose_sum_would_overflow_are_anomalies():
    guards = [skip_spikes(history=4), optimizers.noise_scale()]
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=4, guard=guards)
    steps, state = feed(tx, [1, 2, 3, 4] * 3, weights=[2e38] * 12)
    close(steps, [0, 0, 0, 1] * 3)
    assert optimizers.metrics(state)["accumulate/anomalies/weight"] == 9
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("past", ["noisy", "zeros"])
def test_a_state_of_the_first_release_goes_on(name, past):
    """It has seen `noisy(300)`, or as many zeros, which had locked the clippers."""
    file = pathlib.Path(__file__).parents[2] / "checkpoints/optax/adaptive_stages.json"
    saved, tx = json.loads(file.read_text())[f"{name} {past}"], STAGES[name]
    state = jax.tree_util.tree_map_with_path(
        lambda path, leaf: jnp.asarray(saved.pop(jax.tree_util.keystr(path)), leaf.dtype),
        tx.init(jnp.zeros(())),
    )
    assert not saved
    norms, fault = noisy(seed=1), 0 if past == "noisy" else 100
    norms[fault] *= 50
    assert list(np.flatnonzero(passed(tx, norms, state)[0] < 0.5)) == [fault]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: skip_spikes(accept_after=65), "raise history to 130"),
        (lambda: skip_spikes(accept_after=0), "accept_after=0"),
        (lambda: skip_spikes(strict="no"), "strict='no'"),
        (lambda: optimizers.stop_after(2**31), "limit=2147483648 is too large"),
        (lambda: stage(length=2**31), "num_sub_batches=2147483648 is too large"),
        (lambda: optimizers.clip_by_global_norm(0.0), "max_norm=0.0 .* None"),
        (lambda: optimizers.ClipGroup(name="a", patterns="a", max_norm=0), "max_norm=0 .* None"),
        (lambda: zclip(accept_after=0), "accept_after=0"),
        (lambda: autoclip(accept_after=1.5), "accept_after=1.5"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
