"""The loss scale, and leaves whose gradient is their next value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from helpers import close, devices, distance, feed, same_bits

from paxclip import optimizers
from paxclip.optimizers import accumulate, accumulate_value_and_grad, metrics

pytestmark = pytest.mark.slow
W = jnp.ones(2)


def half(w, x):
    """The gradient is the mean of `x`, and is rounded to float16. XLA may drop a cast."""
    return jnp.mean(jax.lax.reduce_precision(w.astype(jnp.float32), 5, 10) * x, 0).sum()


def rows(*values):
    return jnp.array(values, jnp.float32)[:, None] * jnp.ones(2)


def run(grad_fn, batch, windows):
    def body(state, _):
        result = grad_fn(W, batch, state=state)
        return result.state, (result.grads[0], result.weight, metrics(result.state))

    return jax.lax.scan(body, grad_fn.init(W), None, length=windows)


def scaled(function=half, **options):
    options = {"num_sub_batches": 2, "loss_scale": "dynamic"} | options
    return accumulate_value_and_grad(function, **options)


@pytest.mark.parametrize("loss_scale", ["dynamic", 2**14])
def test_a_scale_saves_a_gradient_from_underflow_and_nothing_sees_it(loss_scale):
    batch = rows(1e-8, 2e-8)
    assert not scaled(loss_scale=None)(W, batch).grads.any()
    _, (grads, _, found) = run(scaled(loss_scale=loss_scale, max_sub_batch_norm=1e-7), batch, 1)
    close([grads, found["sub_batches/sub_batch_norm"]], [[1.5e-8], [2e-8 * 2**0.5]], rtol=1e-3)


def test_float16_weights_get_a_float32_gradient():
    result = scaled(loss_scale=2**14)(W.astype(jnp.float16), rows(1e-8, 2e-8))
    close(result.grads, [1.5e-8] * 2, rtol=1e-3)


def test_the_scale_settles_with_no_anomaly_and_no_partial_window():
    guards = [optimizers.stop_after(2), optimizers.name_culprit()]
    state, (grads, weights, found) = run(scaled(guard=guards), rows(1, 100), 1100)
    # 100 times 2^9 is the largest product that float16 holds. Each rise overflows once.
    assert np.flatnonzero(weights == 0).tolist() == [0, 1, 2, 3, 4, 5, 506, 1007]
    assert set(np.asarray(grads).tolist()) == {0, 50.5}
    last = metrics(state)
    assert (last["loss_scale/scale"], last["loss_scale/overflows"]) == (2**9, 8)
    assert (found["loss_scale/overflowed"] == (weights == 0)).all()
    assert not any(v for k, v in last.items() if "anomalies" in k or "skipped_sub" in k)
    assert optimizers.last_anomaly(state) is None
    optimizers.raise_if_stopped(state)


def test_the_scale_has_a_ceiling_and_an_overflow_restarts_its_wait():
    state, _ = run(scaled(), rows(0, 0), 5400)
    assert metrics(state)["loss_scale/scale"] == 2**24
    for batch in (rows(1, 1), *[rows(0, 0)] * 150):
        state = jax.jit(scaled_once)(batch, state)
    assert metrics(state)["loss_scale/scale"] == 2**23


def scaled_once(batch, state):
    return scaled()(W, batch, state=state).state


def test_a_bad_loss_is_an_anomaly_and_leaves_the_scale():
    state, (grads, _, _) = run(scaled(), rows(1, np.nan), 1)
    found = metrics(state)
    assert (grads, found["sub_batches/anomalies/nan"], found["loss_scale/scale"]) == (1, 1, 2**15)


@pytest.mark.parametrize(("loss_scale", "settling"), [("dynamic", 15), (8.0, 0)])
def test_a_scale_that_cannot_fall_stops_the_run(loss_scale, settling):
    grad_fn = scaled(loss_scale=loss_scale, guard=optimizers.stop_after(3))
    state, (_, weights, found) = run(grad_fn, rows(1, 1e6), 20)
    assert (np.argmax(found["stop/alarms"] > 0), weights.any()) == (settling + 2, False)
    with pytest.raises(optimizers.DeadRunError, match="overflow"):
        optimizers.raise_if_stopped(state)


def test_an_overflow_on_one_replica_reaches_all():
    grad_fn = scaled(axis_name="x")
    step = jax.pmap(lambda x: grad_fn(W, x, state=grad_fn.init(W)), "x", devices=devices(2))
    result = step(jnp.stack([rows(1, 1), rows(1, 100)]))
    assert not result.weight.any()
    close(metrics(result.state)["loss_scale/scale"], [2**14] * 2)


def test_the_recipe_across_steps():
    grad_fn = scaled(num_sub_batches=1)
    tx = accumulate(optax.sgd(1.0), num_sub_batches=2, guard=optimizers.stop_after(2))

    def step(states, x):
        result = grad_fn(W, x[None], state=states[0])
        overflow = metrics(result.state)["loss_scale/overflowed"]
        updates, state = tx.update(
            result.grads, states[1], W, loss_weight=result.weight, overflow=overflow
        )
        return (result.state, state), updates[0]

    states, steps = jax.lax.scan(step, (grad_fn.init(W), tx.init(W)), rows(*[1, 100] * 8))
    assert steps.tolist() == [0] * 13 + [-50.5, 0, -50.5]
    assert metrics(states)["accumulate/skipped_windows"] == 6
    optimizers.raise_if_stopped(states)


def test_an_overflow_under_a_scale_of_ones_own_is_no_anomaly():
    tx = accumulate(optax.sgd(1.0), num_sub_batches=2)
    _, state = feed(tx, [5.0])
    _, state = tx.update(jnp.inf, state, overflow=True)
    steps, state = feed(tx, [1.0, 3.0], state=state)
    assert (steps, metrics(state)["accumulate/anomalies/inf"]) == ([0, 2], 0)


@pytest.mark.parametrize("value", [0, -1.0, np.inf, "auto", True])
def test_a_scale_that_is_not_valid(value):
    with pytest.raises(ValueError, match=f"loss_scale={value!r}"):
        scaled(loss_scale=value)


def test_a_dynamic_scale_needs_its_own_state():
    with pytest.raises(ValueError, match="needs its state"):
        scaled()(W, rows(1, 1))
    with pytest.raises(ValueError, match="made without loss_scale"):
        scaled()(W, rows(1, 1), state=scaled(loss_scale=None).init(W))


FP8 = "_overwrite_with_gradient"
DENSE = nn.Dense(2, dot_general_cls=getattr(nn, "Fp8DirectDotGeneralOp", nn.Fp8DotGeneralOp))


def fp8_loss(variables, x):
    return DENSE.apply(variables, x).mean() / 100


@pytest.fixture(scope="module")
def variables():
    return DENSE.init(jax.random.key(0), rows(1))


def largest_input(tree):
    (layer,) = tree[FP8].values()
    return layer["input_amax_history"].max(-1)


@pytest.mark.parametrize("options", [{}, {"loss_scale": 4.0}, {"axis_name": "x"}])
def test_fp8_takes_the_maximum_outside_the_norm(variables, options):
    grad_fn = accumulate_value_and_grad(
        fp8_loss, num_sub_batches=2, max_sub_batch_norm=1.0, **options
    )
    batch = jnp.stack([rows(8, 2), rows(1, 1)]) if "axis_name" in options else rows(8, 2)[None]
    step = jax.pmap(lambda x: grad_fn(variables, x), "x", devices=devices(len(batch)))
    result = jax.tree.map(lambda x: x[-1], step(batch))
    assert largest_input(result.grads) == 8
    whole = jax.grad(fp8_loss)(variables, batch.reshape(-1, 2))
    assert distance(result.grads["params"], whole["params"]) < 0.1
    close(optimizers.global_norm(result.grads), optimizers.global_norm(result.grads["params"]))


def test_fp8_scales_survive_a_skip_in_both_modes(variables):
    grad_fn = accumulate_value_and_grad(fp8_loss, num_sub_batches=2, on_anomaly="skip_window")
    same_bits(grad_fn(variables, rows(8, np.nan)).grads[FP8], variables[FP8])
    tx = accumulate(optax.sgd(1.0), num_sub_batches=3)
    state = train_state.TrainState.create(apply_fn=None, params=variables, tx=tx)
    for value in (8, np.nan, np.inf):
        state = optimizers.update_train_state(state, jax.grad(fp8_loss)(state.params, rows(value)))
    assert largest_input(optimizers.flush(state).params) == 8


def test_next_values_by_pattern_across_steps():
    inner = optax.chain(optax.identity(), optax.scale(-1.0), optimizers.clip_by_global_norm(1.0))
    tx = accumulate(inner, num_sub_batches=2, overwritten=["amax"], max_sub_batch_norm=5.0)
    given = [(2.0, -80.0), (1.0, np.nan), (6.0, 900.0), (4.0, -20.0)]
    steps, state = feed(tx, [{"w": jnp.array(w), "amax": jnp.array(a)} for w, a in given])
    close(steps[-1], {"amax": -20, "w": 1})
    assert metrics(state)["clip/norm"] == 3
    with pytest.raises(ValueError, match="'amax', which matches nothing"):
        tx.init({"w": W})
