import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, feed

from paxclip import optimizers
from paxclip.optimizers import Cause

NAN = math.nan


def guarded(guard, length=1, **options):
    return optimizers.accumulate(optax.sgd(1.0), num_sub_batches=length, guard=guard, **options)


def scan(tx, gradients, weights=None, losses=None):
    """Every call's metrics."""
    gradients = jnp.asarray(gradients, jnp.float32)
    ones = np.ones(len(gradients))

    def call(state, each):
        _, state = tx.update(each[0], state, loss_weight=each[1], loss=each[2])
        return state, optimizers.metrics(state)

    inputs = (gradients, ones if weights is None else weights, ones if losses is None else losses)
    return jax.device_get(jax.lax.scan(call, tx.init(gradients[0]), inputs)[1])


def rejected(metrics):
    return list(np.flatnonzero(~metrics["accumulate/stepped"]))


def norms(count=400):
    return np.random.default_rng(0).normal(1, 0.1, count)


@pytest.mark.parametrize("level", ["sub_batch", "window"])
@pytest.mark.parametrize(("sigmas", "expected"), [(5.99, []), (6.01, [200])])
def test_sigma_skip_follows_the_published_rule(level, sigmas, expected):
    values = norms()
    values[63] = 3  # Still warming up.
    values[200] = values[72:200].mean() + sigmas * values[72:200].std(ddof=1)
    assert (
        rejected(scan(guarded(optimizers.skip_spikes(level=level, published_rule=True)), values))
        == expected
    )


def test_one_spike_does_not_hide_the_next():
    values = norms()
    values[[0, 30, 70, 71, 90, 150]] = [1e3, 5e3, 1e3, 20, 100, 4]
    assert rejected(scan(guarded(optimizers.skip_spikes()), values)) == [30, 70, 71, 90, 150]


def test_a_poisoned_sub_batch_goes_and_its_window_trains():
    tx = guarded(optimizers.skip_spikes(history=8), 3, on_anomaly="drop")
    close(feed(tx, [1, 2, 3, 1, 2, 3, 1, 1000, 2])[0][-1], 1.5)


@pytest.mark.parametrize("level", ["sub_batch", "window"])
def test_a_nan_never_enters_the_statistics(level):
    values, losses = norms(), norms()
    values[[100, 102]], losses[[50, 101]] = [NAN, 50], NAN
    tx = guarded(optimizers.skip_spikes(level=level))
    assert rejected(scan(tx, values, losses=losses)) == [50, 100, 101, 102]


@pytest.mark.parametrize("factor", [10, 1000])
@pytest.mark.parametrize("start", [norms(200), np.ones(200), np.zeros(200)])
def test_a_lasting_change_is_accepted(start, factor):
    skips = rejected(scan(guarded(optimizers.skip_spikes()), np.r_[start, norms() * factor]))
    assert all(200 <= index < 200 + (8 if factor == 10 else 48) for index in skips)
    assert bool(skips) == bool(start.any())


def test_the_strict_rule_accepts_a_source_that_is_common():
    values = np.r_[norms(200), norms(300) * np.tile([15, 1, 1], 100)]
    values[450] = 1000
    # A quarter of the history is 32 values, of which the source gives one in three.
    assert rejected(scan(guarded(optimizers.skip_spikes(strict=True)), values)) == [
        *range(200, 296, 3),
        450,
    ]


def test_short_sub_batches_are_not_rejected_for_their_noise():
    generator = np.random.default_rng(0)
    weights = np.where(generator.random(600) < 0.03, 4.0, 256.0)
    gradients = 0.02 + generator.normal(size=(600, 200)) / np.sqrt(weights)[:, None]
    tx = guarded(optimizers.skip_spikes())
    assert rejected(scan(tx, gradients, weights)) == []
    assert len(rejected(scan(tx, gradients))) > 1  # Without the weights they do stand out.


def test_the_window_level_watches_the_loss():
    losses = norms()
    losses[201] = 5
    metrics = scan(guarded(optimizers.skip_spikes(level="window"), 2), norms(), losses=losses)
    assert [i for i in rejected(metrics) if i % 2] == [201]
    assert metrics["accumulate/anomalies/spike"][-1] == 1


@pytest.mark.parametrize(("length", "first"), [(1, 100), (8, 100), (300, 301)])
def test_a_run_of_nothing_but_padding_sets_the_alarm(length, first):
    tx = guarded(optimizers.stop_after(100), length)
    metrics = scan(tx, np.ones(1000), np.zeros(1000))
    assert np.argmax(metrics["stop/alarms"] > 0) + 1 == first
    assert not metrics["accumulate/skipped_sub_batches"].any()
    mostly_padding = np.float32(np.arange(1000) % max(length, 50) == 0)
    assert not scan(tx, np.ones(1000), mostly_padding)["stop/alarms"].any()
    one_nan = scan(
        guarded(optimizers.stop_after(5), 8), [1, 1, 1, 1, NAN], np.float32([0] * 4 + [1])
    )
    assert not one_nan["stop/alarms"].any()
    state = feed(guarded(optimizers.stop_after(2)), [1, 1], weights=[0, 0])[1]
    with pytest.raises(optimizers.DeadRunError, match=r"2 sub-batches in a row.*weight of 0"):
        optimizers.raise_if_stopped(state)


@pytest.mark.parametrize("length", [NAN, 0])
def test_a_schedule_that_gives_no_length_sets_the_alarm(length):
    tx = guarded(optimizers.stop_after(3), lambda steps: jnp.where(steps < 1, 2, length))
    steps, state = feed(tx, [1] * 5)
    close(steps, [0, 1, 0, 0, 0])
    with pytest.raises(optimizers.DeadRunError, match="length that is not positive"):
        optimizers.raise_if_stopped(state)


@pytest.mark.parametrize(("loss", "cause"), [(NAN, "nan"), (math.inf, "inf")])
def test_a_loss_that_is_not_finite_is_an_anomaly_whatever_its_gradient(loss, cause):
    steps, state = feed(guarded(optimizers.name_culprit(), 2), [1, 9, 3], losses=[1, loss, 2])
    close(steps, [0, 0, 2])
    metrics, anomaly = optimizers.metrics(state), optimizers.last_anomaly(state)
    assert (metrics[f"accumulate/anomalies/{cause}"], metrics["accumulate/loss"]) == (1, 1.5)
    assert (anomaly.variable, str(anomaly).endswith("the loss was not finite")) == (None, True)


@pytest.mark.parametrize("exact", [True, False])
def test_a_nan_label_under_an_absolute_error_is_dropped_inside_one_step(exact):
    def loss_fn(w, batch):
        errors = w * batch["x"] - batch["y"]
        return jnp.where(errors > 0, errors, -errors).mean()

    batch = {"x": jnp.arange(1.0, 5), "y": jnp.array([0, NAN, 0, 0])}
    assert jnp.isfinite(jax.grad(loss_fn)(1.0, batch))
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=exact)
    result = grad_fn(jnp.ones(()), batch)
    assert (result.loss, result.grads) == (2, 2)


def test_stop_at_the_limit_and_never_apply_a_bad_gradient():
    tx = guarded([optimizers.stop_after(3), optimizers.name_culprit()])
    steps, state = feed(tx, [NAN, NAN, 1, NAN, NAN])
    optimizers.raise_if_stopped(state)
    more, state = feed(tx, [math.inf, 1], state=state)
    close(steps + more, [0, 0, 1, 0, 0, 0, 1])
    with pytest.raises(optimizers.DeadRunError, match=r"3 anomalies in a row.*Inf at sub-batch 6"):
        optimizers.raise_if_stopped(state)
    optimizers.raise_if_stopped(state, known_alarms=1)


def test_stop_counts_windows_that_were_given_up():
    _, state = feed(guarded(optimizers.stop_after(3), 2, on_anomaly="skip_window"), [NAN, 1] * 3)
    with pytest.raises(optimizers.DeadRunError, match=r"3 anomalies in a row.*NaN"):
        optimizers.raise_if_stopped(state)


@pytest.mark.parametrize(
    ("bias", "layers", "loss", "expected", "text"),
    [
        (1, [1, NAN, 1], 1, (Cause.NAN, "stack/w", 1), "in stack/w, layer 1; the loss was finite"),
        (math.inf, [1, 1, 1], 1, (Cause.INF, "bias", None), "Inf at sub-batch 2"),
        (1, [NAN, NAN, 1], 1, (Cause.NAN, "stack/w", None), "in stack/w;"),
        (90, [1, 1, 99], 1, (Cause.THRESHOLD, "stack/w", 2), "mostly from stack/w, layer 2"),
        (NAN, [1, NAN, 1], NAN, (Cause.NAN, None, None), "in 2 variables; the loss was not finite"),
        (3e30, [1, NAN, 1], 1, (Cause.NAN, "stack/w", 1), "layer 1"),
    ],
)
def test_the_culprit(bias, layers, loss, expected, text):
    def gradient(bias=1, layers=(1, 1, 1)):
        return {"bias": jnp.float32(bias), "stack": {"w": jnp.float32(layers)[:, None]}}

    tx = guarded(optimizers.name_culprit(), max_sub_batch_norm=100, stacked=["^stack/"])
    assert optimizers.last_anomaly(feed(tx, [gradient()], jit=False)[1]) is None
    _, state = feed(tx, [gradient(), gradient(bias, layers), gradient()], losses=[1, loss, 1])
    anomaly = optimizers.last_anomaly(state)
    assert (anomaly.cause, anomaly.variable, anomaly.layer) == expected
    assert (anomaly.sub_batch, anomaly.optimizer_step) == (2, 1)
    assert text in str(anomaly)


def test_the_culprit_of_a_window_spike():
    tx = guarded([optimizers.skip_spikes(level="window", history=4), optimizers.name_culprit()], 2)
    gradients = [{"a": jnp.ones(()), "b": jnp.float32(b)} for b in [1, 1, 2, 2, 1, 1, 90, 90]]
    anomaly = optimizers.last_anomaly(feed(tx, gradients)[1])
    assert (anomaly.cause, anomaly.variable, anomaly.sub_batch) == (Cause.SPIKE, "b", 8)


def test_noise_scale_check_value():
    metrics = scan(
        guarded(optimizers.noise_scale(), 2), [[4, 1], [NAN, 0], [0, 1]], np.full(3, 2.0)
    )
    keys = ("noise", "signal", "critical_batch")
    close([metrics[f"noise_scale/{key}"][-1] for key in keys], [16, 1, 16], 1e-5)


def test_noise_scale_of_a_known_problem():
    generator = np.random.default_rng(0)
    weights = generator.integers(4, 64, 4000).astype(float)
    # Each example's gradient is 0.25 plus noise of variance 4 in every dimension: 4 / 0.25**2.
    gradients = 0.25 + 2 * generator.normal(size=(4000, 50)) / np.sqrt(weights)[:, None]
    metrics = scan(guarded(optimizers.noise_scale(decay=1), 8), gradients, weights)
    close(metrics["noise_scale/critical_batch"][-1], 64, 0.03)


def test_zclip_check_value():
    tx = optax.chain(optimizers.zclip(warmup_steps=2), optax.sgd(1.0))
    steps, state = feed(tx, [0.9, 1.1, NAN, 2])
    close(steps[:2] + steps[3:], [0.9, 1.1, 1.0625], 1e-5)
    memory = state[0].stages["zclip"]["_memory"]
    close([memory["mean"], memory["variance"]], [1.001875, 0.00981026], 1e-5)


def test_zclip_against_numpy():
    values = norms(100) * np.where(np.arange(100) % 13 == 12, 3, 1)
    mean, variance, expected = values[:25].mean(), values[:25].var(), list(values[:25])
    for norm in values[25:]:
        z = (norm - mean) / (math.sqrt(variance) + 1e-6)
        expected.append(mean + 2.5**2 / z * math.sqrt(variance) if z > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * expected[-1]
        variance = 0.97 * variance + 0.03 * (expected[-1] - mean) ** 2
    close(scan(optimizers.zclip(), values)["zclip/clipped_norm"], expected, 1e-5)


def test_autoclip():
    clipped = scan(optimizers.autoclip(), [1, 2, 3, NAN, 4, 100])["autoclip/clipped_norm"]
    close(clipped[-1], 1.4)
    values = norms(30)
    bounded = scan(optimizers.autoclip(percentile=50, history=5), values)["autoclip/max_norm"]
    close(bounded, [np.median(values[max(i - 4, 0) : i + 1]) for i in range(30)])


class Lookalike(optimizers.Guard):
    name = "mine"

    def init(self):
        return {key: jnp.ones((), jnp.int32) for key in ("alarms", "stepped", "_variable")}


def test_a_user_s_guard_may_have_any_keys():
    guards = [Lookalike(), optimizers.stop_after(2)]
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1, guard=guards)
    _, state = feed(tx, [[1.0]])
    optimizers.raise_if_stopped(state)
    assert optimizers.last_anomaly(state) is None


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"count": 1}, r"\['count'\] for a state with the keys \['count', 'sum'\]"),
        (None, "None for a state"),
        ({"count": 0.5, "sum": 0.5}, r"float32\[\] for 'count', which was int32\[\]"),
        ({"count": 1, "sum": np.ones(2, "float32")}, r"float32\[2\] for 'sum'"),
    ],
)
def test_a_guard_whose_state_changes_its_form_is_named(record, cause):
    class Careless(optimizers.Guard):
        name = "careless"

        def init(self):
            return {"count": jnp.array(0), "sum": jnp.array(0.0)}

        def record_sub_batch(self, state, sample):
            return record

    with pytest.raises(ValueError, match=f"The guard 'careless' returned {cause}"):
        scan(guarded(Careless()), [1.0])
