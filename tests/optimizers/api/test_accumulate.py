import math
import pathlib
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, count_sums, cpu_jaxpr, equations, feed, same_bits

from paxclip import optimizers

NAN = math.nan


def sgd(length, max_norm=None, **options):
    inner = optax.chain(optimizers.clip_by_global_norm(max_norm), optax.sgd(1.0))
    return optimizers.accumulate(inner, num_sub_batches=length, **options)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("max_norm", "gradients", "step"),
    [
        (1, [[10, 0], [0, 1]], np.array([10, 1]) / math.sqrt(101)),
        (4, [[6, 0], [-3, 4]], [1.5, 2]),
    ],
)
def test_the_mean_is_clipped_once(max_norm, gradients, step, jit):
    steps, _ = feed(sgd(2, max_norm), gradients, jit=jit)
    close(steps[0], [0, 0])
    close(steps[1], step)


def test_weights():
    close(feed(sgd(2), [8, 0], [1, 3])[0], [0, 2])


def test_the_mean_does_not_overflow_where_the_sum_would():
    close(feed(sgd(2), [3e38, 3e38], [1e6, 1e6])[0], [0, 3e38])


def test_decay_schedule_and_average_run_once_a_window():
    decay = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1.0), optax.ema(0.5))
    tx = optimizers.accumulate(decay, num_sub_batches=4)
    steps, state = feed(tx, [0] * 4, params=jnp.array(1.0))
    close(steps, [0, 0, 0, 0.1])
    assert state.inner[2].count == 1
    scheduled = optimizers.accumulate(optax.sgd(lambda t: 0.1 * (t + 1)), num_sub_batches=4)
    close(sum(feed(scheduled, [1] * 8)[0]), 0.3)


@pytest.mark.parametrize(
    ("policy", "steps", "windows"),
    [
        ("replace", [0, 0, 3, 0, 7, 0], 0),
        ("drop", [0, 2, 0, 5, 0, 9], 0),
        ("skip_window", [0, 0, 0, 5, 0, 9], 1),
    ],
)
@pytest.mark.parametrize(
    ("bad", "weight", "cause"),
    [
        (NAN, 1, "nan"),
        (math.inf, 1, "inf"),
        (100, 1, "threshold"),
        (1, -1, "weight"),
        (1, NAN, "weight"),
    ],
)
def test_policies(policy, steps, windows, bad, weight, cause):
    tx = sgd(2, on_anomaly=policy, max_sub_batch_norm=100)
    found, state = feed(tx, [2, bad, 4, 6, 8, 10], [1, weight, 1, 1, 1, 1], jit=False)
    close(found, steps)
    metrics = optimizers.metrics(state)
    assert (
        metrics[f"accumulate/anomalies/{cause}"] == metrics["accumulate/skipped_sub_batches"] == 1
    )
    assert metrics["accumulate/skipped_windows"] == windows


def test_a_nan_is_forgotten_where_multisteps_keeps_it():
    gradients = [NAN, 1, 1, 1, 1]
    close(feed(sgd(2), gradients)[0], [0, 0, 1, 0, 1])
    assert np.isnan(feed(optax.MultiSteps(optax.sgd(1.0), 2), gradients)[0][3])


@pytest.mark.parametrize("length", [1, 2])
def test_a_skip_changes_no_bit(length):
    params = jnp.array([-0.0, 1.0])
    tx = optimizers.accumulate(optax.adamw(0.1), num_sub_batches=length, on_anomaly="skip_window")
    _, before = feed(tx, [[1, 2]] * length)
    state = before
    for _ in range(length):
        updates, state = jax.jit(tx.update)(jnp.array([NAN, 1]), state, params)
        same_bits(optax.apply_updates(params, updates), params)
    same_bits(state.inner, before.inner)


def test_weight_zero_fills_a_place_and_is_no_anomaly():
    steps, state = feed(sgd(2), [NAN, 4, NAN, 5], [0, 2, 0, 0])
    close(steps, [0, 4, 0, 0])
    metrics = optimizers.metrics(state)
    assert (metrics["accumulate/optimizer_steps"], metrics["accumulate/anomalies/nan"]) == (1, 0)


def test_flush():
    tx, params = optax.chain(sgd(4)), jnp.zeros(())
    _, state = feed(tx, [2, 4])
    assert not optimizers.has_stepped(state)
    updates, state = optimizers.flush(tx, state, params)
    assert (updates, optimizers.has_stepped(state)) == (-3, True)
    updates, state = jax.jit(optimizers.flush, static_argnums=0)(tx, state, params)
    assert (updates, optimizers.has_stepped(state)) == (0, False)
    metrics = optimizers.metrics(state)
    assert (metrics["accumulate/sub_batches"], metrics["accumulate/skipped_windows"]) == (2, 0)
    assert tx.update(jnp.array(7.0), state, flush=True)[0] == -7


def test_save_and_restore_in_mid_window():
    unbroken = feed(sgd(3), [3, 6, 9])
    saved = flax.serialization.to_bytes(feed(sgd(3), [3, 6])[1])
    restored = flax.serialization.from_bytes(sgd(3).init(jnp.zeros(())), saved)
    steps, state = feed(sgd(3), [9], state=restored)
    close(steps, [6])
    same_bits((steps[-1], state), (unbroken[0][-1], unbroken[1]))


@pytest.mark.parametrize(("length", "steps"), [(2, [4, 0, 2]), (5, [0, 3.4, 0])])
def test_a_restored_window_may_have_another_length(length, steps):
    close(feed(sgd(length), [7, 1, 3], state=feed(sgd(4), [1, 3, 5])[1])[0], steps)


def test_a_schedule_of_lengths():
    close(feed(sgd(lambda step: step + 1), [1, 2, 4, 3, 6, 9])[0], [1, 0, 3, 0, 0, 6])


def test_extra_arguments_reach_the_inner_optimizer():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda updates, state, params, *, gain: (updates * gain, state)
    )
    tx, one = optimizers.accumulate(inner, num_sub_batches=1), jnp.ones(())
    assert jax.jit(tx.update)(one, tx.init(one), gain=3.0, loss_weight=2)[0] == 3


@pytest.mark.parametrize("length", [1, 300])
def test_low_precision_sums_in_float32_and_keeps_dtypes(length):
    params = {"w": jnp.zeros(1, jnp.bfloat16)}
    inner = optax.chain(optax.trace(0.5), optax.scale_by_schedule(lambda _: jnp.float32(-1)))
    tx = optimizers.accumulate(inner, num_sub_batches=length)
    steps, state = feed(tx, [{"w": jnp.ones(1, jnp.bfloat16)}] * length, params=params)
    same_bits(steps[-1]["w"], jnp.ones(1, jnp.bfloat16))
    assert jax.tree.map(jnp.dtype, state) == jax.tree.map(jnp.dtype, tx.init(params))
    assert [x.dtype for x in jax.tree.leaves(state.buffer)] == [jnp.float32] * (length > 1)


def test_a_stage_before_the_clip_is_measured_anew():
    inner = optax.chain(optax.scale(10.0), optimizers.clip_by_global_norm(2.0), optax.sgd(1.0))
    close(feed(optimizers.accumulate(inner, num_sub_batches=1), [1])[0], [2])


def test_the_inner_optimizer_runs_once_a_window_and_nothing_recompiles():
    runs, traces = [], []

    def count(updates, state, params):
        jax.debug.callback(lambda: runs.append(1))
        return updates, state

    tx = optimizers.accumulate(optax.GradientTransformation(lambda _: (), count), num_sub_batches=4)

    @jax.jit
    def update(grads, state):
        traces.append(1)
        return tx.update(grads, state)[1]

    state = tx.init(jnp.ones(2))
    for _ in range(8):
        state = update(jnp.ones(2), state)
    jax.effects_barrier()
    assert (len(runs), len(traces)) == (2, 1)


@pytest.mark.parametrize("guard", [None, optimizers.noise_scale()])
def test_one_norm_a_call_and_one_more_a_window(guard):
    grads, tx = jnp.ones((5, 7)), sgd(4, 1.0, guard=guard)
    jaxpr = cpu_jaxpr(tx.update, grads, tx.init(grads))
    assert count_sums(jaxpr, (5, 7), skip=("cond", "while")) == 1
    # Each norm also holds a second pass, in a branch that ordinary gradients never take.
    assert count_sums(jaxpr, (5, 7), skip=()) == 2 * 2
    assert sum(e.primitive.name == "while" for e in equations(jaxpr)) == 1


def test_work_on_the_weights_alone_is_not_lifted_out_of_the_step():
    params = jnp.ones((64, 48))
    tx = optimizers.accumulate(optax.adamw(0.1), num_sub_batches=4)
    hlo = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    entry = hlo[hlo.index("ENTRY") :].splitlines()
    assert not [line for line in entry if "= f32[64,48]" in line and "while/body" in line]


def test_donated_buffers_are_reused():
    params = jnp.ones((64, 64))
    tx = optimizers.accumulate(optax.adam(0.1), num_sub_batches=2)
    update = jax.jit(lambda g, state: tx.update(g, state)[1], donate_argnums=1)
    state = tx.init(params)

    def addresses(state):
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state) if x.ndim}

    first = addresses(state)
    for _ in range(3):
        state = update(params, state)
        assert addresses(state) == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sub_batches": 0}, "num_sub_batches=0"),
        ({"num_sub_batches": 2.5}, "num_sub_batches=2.5"),
        ({"num_sub_batches": True}, "num_sub_batches=True"),
        ({"on_anomaly": "ignore"}, "on_anomaly='ignore'"),
        ({"max_sub_batch_norm": 0}, "None to turn it off"),
        ({"guard": optimizers.skip_spikes}, "give a Guard"),
        ({"guard": [optimizers.noise_scale()] * 2}, "Two stages are named 'noise_scale'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optimizers.accumulate(optax.sgd(1.0), **{"num_sub_batches": 2} | options)


def test_bad_calls():
    tx, one = sgd(2), jnp.ones(2)
    with pytest.raises(ValueError, match="nested"):
        optimizers.accumulate(tx, num_sub_batches=1, name="outer").init(one)
    with pytest.raises(ValueError, match=r"loss_weight has shape \(2,\)"):
        tx.update(one, tx.init(one), loss_weight=one)
    with pytest.raises(ValueError, match=r"shapes \(3,\), and the accumulator holds \(2,\)"):
        tx.update(jnp.ones(3), tx.init(one))


@pytest.mark.parametrize("keyword", ["weight", "loss_wieght", "tokens"])
def test_a_misspelled_weight_is_refused_unless_the_inner_optimizer_reads_it(keyword):
    def scaled(updates, state, params=None, **given):
        return updates * given[keyword], state

    grads, own = jnp.ones(2), optax.GradientTransformationExtraArgs(lambda _: (), scaled)
    tx = optimizers.accumulate(optax.chain(optax.adam(1.0)), num_sub_batches=2)
    with pytest.raises(ValueError, match=f"reads {keyword}=.*loss_weight="):
        jax.jit(tx.update)(grads, tx.init(grads), loss=1.0, **{keyword: 3})
    tx.update(grads, tx.init(grads), loss_weight=1, **{keyword: 3})
    tx = optimizers.accumulate(optax.chain(optax.sgd(1.0), own), num_sub_batches=1)
    close(tx.update(grads, tx.init(grads), **{keyword: 3})[0], [-3, -3])


def test_the_cpu_compiler_does_not_take_the_optimizer_step_for_small():
    tx = optimizers.accumulate(optax.adam(1.0), num_sub_batches=2)
    grads = jnp.ones((256, 256))
    compiled = jax.jit(tx.update).lower(grads, tx.init(grads)).compile()
    assert "xla_cpu_small_call" not in compiled.as_text()


def _float32_momentum():
    def update(grads, state, params=None):
        state = jax.tree.map(lambda g, m: m + jnp.float32(1e-3) * g.astype("f"), grads, state)
        return state, state

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.ones_like, params), update)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize(
    ("inner", "dtype"), [(optax.adam(1e-3), jnp.float32), (_float32_momentum(), jnp.bfloat16)]
)
def test_state_and_updates_widen_as_under_the_bare_optimizer(inner, dtype, length, jit):
    params, grads = {"w": jnp.ones(2, jnp.bfloat16)}, {"w": jnp.full(2, 0.3, dtype)}
    tx = optimizers.accumulate(inner, num_sub_batches=length)
    steps, state = feed(tx, [grads] * length * 3, params=params, jit=jit)
    expected_steps, expected = feed(inner, [grads] * 3, params=params, jit=jit)
    found, wanted = (steps[-1], state.inner), (expected_steps[-1], expected)
    assert jax.tree.map(lambda x: x.dtype, found) == jax.tree.map(lambda x: x.dtype, wanted)
    close(found, wanted, 1e-5)


def test_a_state_that_the_first_release_pickled_goes_on():
    guards = [optimizers.skip_spikes(history=4), optimizers.stop_after(3)]
    guards += [optimizers.name_culprit(), optimizers.noise_scale()]
    inner = optax.chain(optimizers.zclip(), optax.sgd(1.0))
    tx = optimizers.accumulate(inner, num_sub_batches=2, guard=guards)
    # It holds one sub-batch, [8, 0] at weight 1. Its arrays are lists, which any NumPy reads.
    saved = pickle.loads(
        (pathlib.Path(__file__).parents[2] / "checkpoints/optax/mid_window.pickle").read_bytes()
    )
    fresh = tx.init({"w": jnp.zeros(2)})
    saved = saved._replace(inner=(saved.inner[0], fresh.inner[1]))
    state = jax.tree.map(lambda new, old: jnp.asarray(old, new.dtype), fresh, saved)
    close(tx.update({"w": jnp.array([0.0, 4.0])}, state, loss_weight=3)[0]["w"], [-2, -3])


def test_a_step_that_is_not_finite_leaves_nothing_in_the_next_window():
    tx = optimizers.accumulate(optax.scale(-1e30), num_sub_batches=2)
    steps, _ = feed(tx, [1e30, 1e30, 1e-30, 3e-30])
    close([steps[1], steps[3]], [math.inf, 2])
