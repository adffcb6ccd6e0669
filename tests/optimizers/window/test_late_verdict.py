"""A gradient may be added before its verdict is known. No result may show that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, count_sums, cpu_jaxpr, devices, feed, flat
from jax.experimental import checkify

from paxclip import optimizers
from paxclip.optimizers import Guard, Loss

# tests/optimizers/split/test_dropping.py has the same for a loss that is split.
accumulate_value_and_grad = functools.partial(optimizers.accumulate_value_and_grad, exact=False)
ROWS = np.float32([[1, 2], [3, 1], [2, 2], [1, 5]])


class WindowNorm(Guard):
    def init(self):
        return {"norm": jnp.zeros(())}

    def record_window(self, state, sample):
        return {"norm": sample.norm}


class Second(Guard):
    """Rejects the second sub-batch that it finds valid, so its verdicts depend on its state."""

    needs_window_norms = False

    def init(self):
        return {"valid": jnp.zeros((), jnp.int32), "seen": jnp.zeros((), jnp.int32)}

    def reject_sub_batch(self, state, sample):
        return state["valid"] == 1

    def record_sub_batch(self, state, sample):
        is_counted = (sample.cause == 0) | (sample.cause == optimizers.Cause.SPIKE)
        return {"valid": state["valid"] + is_counted, "seen": state["seen"] + 1}


def skipping(**options):
    return optimizers.accumulate(
        optax.sgd(1.0),
        num_sub_batches=2,
        on_anomaly="skip_window",
        max_sub_batch_norm=99,
        **options,
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38, 100])
def test_a_given_up_window_leaves_a_finite_state_and_no_trace_in_the_next(bad):
    assert np.isfinite(flat(feed(skipping(), [[1, 2], [bad, 1]])[1].buffer)).all()
    steps, _ = feed(skipping(), [[bad, 1], [1, 2], [4, 0], [0, 4]], weights=[1, 1, 1, 3])
    close(np.array(steps), [[0, 0], [0, 0], [0, 0], [1, 3]])


def test_a_guard_that_reads_a_given_up_window_sees_its_kept_sub_batches():
    _, state = feed(skipping(guard=WindowNorm()), [[3, 4], [100, 0]])
    assert optimizers.metrics(state)["guard/norm"] == 5


def test_a_window_is_measured_only_for_the_guards_that_need_it():
    def sums(guard):
        tx, grads = skipping(guard=guard), jnp.ones((5, 7))
        return count_sums(cpu_jaxpr(tx.update, grads, tx.init(grads)), (5, 7), skip=())

    usual = [optimizers.skip_spikes(), optimizers.stop_after(5), optimizers.name_culprit()]
    assert sums(usual) == sums(None) < sums(optimizers.skip_spikes(level="window"))


def loss_fn(w, x, mutable):
    return Loss(jnp.sum(w * x), weight=x[0, 1], aux={"x": x[0, 1]}, mutable=mutable + x[0, 1])


@pytest.mark.parametrize("policy", ["drop", "skip_window"])
@pytest.mark.parametrize("bad", [np.nan, 1e30])
def test_a_window_that_is_run_again_counts_everything_once(bad, policy):
    rows = jnp.asarray(ROWS).at[0, 0].set(bad)
    grad_fn = accumulate_value_and_grad(
        loss_fn, num_sub_batches=4, max_sub_batch_norm=99, guard=Second(), on_anomaly=policy
    )
    given = {"state": grad_fn.init(jnp.ones(2)), "mutable": jnp.zeros(())}
    result = jax.jit(grad_fn)(jnp.ones(2), rows, **given)
    found = optimizers.metrics(result.state)
    assert (found["guard/seen"], found["sub_batches/sub_batches"], result.mutable) == (4, 4, 6)
    assert (found["sub_batches/skipped_sub_batches"], found["sub_batches/anomalies/spike"]) == (
        2,
        1,
    )
    close(result.grads, (ROWS[1] + 5 * ROWS[3]) / 6 * (policy == "drop"))
    with jax.disable_jit():  # Here each sub-batch is judged before it is added.
        close(result, grad_fn(jnp.ones(2), rows, **given), equal_nan=True)  # The largest norm.


def passes(rows, callback, **options):
    calls = []

    def counted(x):
        calls.append(x)
        return x

    def loss_fn(w, x):
        return jnp.sum(w * callback(counted, x))

    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, **options)
    grads = jax.block_until_ready(jax.jit(grad_fn)(jnp.ones(2), rows)).grads
    jax.effects_barrier()
    return len(calls), grads


def pure(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_only_a_window_with_an_anomaly_is_run_again_and_only_once():
    bad = np.where([[True], [False], [True], [False]], np.nan, ROWS).astype(np.float32)
    assert passes(ROWS, pure)[0] == passes(bad, pure, on_anomaly="skip_window")[0] == 4
    count, grads = passes(bad, pure)
    assert count == 8
    close(grads, [2, 3])


def test_a_loss_with_side_effects_is_never_run_again():
    def logged(function, x):
        jax.debug.callback(function, x)
        return x

    count, grads = passes(jnp.asarray(ROWS).at[0, 0].set(np.nan), logged)
    assert count == 4
    close(grads, ROWS[1:].mean(0))


def test_a_fault_that_does_not_repeat_stays_rejected_and_a_new_one_is_found():
    faulty = iter([True, False, False, False, False, True])

    def flaky(function, x):
        return pure(lambda x: function(x) * np.float32(np.nan if next(faulty, False) else 1), x)

    count, grads = passes(ROWS, flaky)
    assert count == 12
    close(grads, ROWS[2:].mean(0))


def test_the_gradient_can_be_differentiated_again():
    def loss_fn(params, x):
        return jnp.mean(jnp.sin(x @ params["w"]) * x[:, 0])

    params, rows = {"w": jnp.ones(2), "unused": jnp.ones(2)}, jnp.asarray(ROWS).at[2].mul(1e3)
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, max_sub_batch_norm=99)
    found = jax.jit(jax.jacrev(lambda p: grad_fn(p, rows).grads["w"]))(params)
    close(found, jax.jacrev(lambda p: jax.grad(loss_fn)(p, ROWS[[0, 1, 3]])["w"])(params), 1e-5)


def test_a_scalar_whose_gradient_is_a_constant_zero_is_no_anomaly():
    grad_fn = accumulate_value_and_grad(lambda p, x: jnp.sum(p[0] * x), num_sub_batches=4)
    result = jax.jit(grad_fn)([jnp.ones(2), jnp.ones(())], ROWS)
    close(result.grads[0], ROWS.mean(0))


def test_a_derivative_by_the_weights_leaves_the_data_alone():
    def loss_fn(w, x):
        return jnp.mean(w.sum() ** 2 * jnp.linalg.norm(pure(np.asarray, x), axis=-1))

    grad_fn, rows = (
        accumulate_value_and_grad(loss_fn, num_sub_batches=2),
        ROWS * [[1], [0], [1], [1]],
    )
    found = jax.jit(jax.jacfwd(lambda w, x: grad_fn(w, x).grads))(jnp.ones(2), np.float32(rows))
    close(found, np.full((2, 2), 2 * np.linalg.norm(rows, axis=-1).mean()))


@pytest.mark.parametrize(
    "exchange", [jax.lax.psum, lambda x, axis: jax.lax.all_gather(x, axis).sum(0)]
)
def test_replicas_that_judge_alone_still_meet_in_their_loss_s_exchanges(exchange):
    def loss_fn(w, x):
        return jnp.sum(w * x) / exchange(jnp.sum(x != 0) / 4, "i")

    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2)
    rows = jnp.asarray(ROWS).at[0, 0].set(np.nan).reshape(2, 2, 2)
    grads = jax.pmap(lambda x: grad_fn(jnp.ones(2), x).grads, "i", devices=devices(2))(rows)
    close(grads, [ROWS[1], ROWS[2:].mean(0)])


def test_members_of_a_vmap_have_their_own_verdicts_under_checkify():
    grad_fn = accumulate_value_and_grad(lambda w, x: jnp.sum(w * x), num_sub_batches=2)
    mapped = jax.vmap(lambda x: grad_fn(jnp.ones(2), x).grads)
    rows = jnp.asarray(ROWS).at[0, 0].set(np.nan).reshape(2, 2, 2)
    _, grads = jax.jit(checkify.checkify(mapped, checkify.index_checks))(rows)
    close(grads, [ROWS[1], ROWS[2:].mean(0)])
