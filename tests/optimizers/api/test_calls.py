"""What all entry points make of a loss's arguments and results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, distance
from splitting import normal

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate_value_and_grad, sub_batched

W, X, QUEUE = normal(0, 3, 8), normal(1, 16, 3), normal(2, 64, 8)
BAD, KEPT = X.at[1].set(np.nan), np.arange(16) % 4 != 1


def scores(w, x):
    return jnp.square(jnp.tanh(x @ w)).sum(1)


def against_queue(w, x, queue):
    return jax.nn.logsumexp(jnp.tanh(x @ w) @ queue.T, 1).mean()


@pytest.mark.parametrize("order", [1, -1], ids=["rows first", "queue first"])
def test_a_queue_that_is_longer_than_the_batch_is_not_taken_for_it(order):
    def loss_fn(w, *given):
        return against_queue(w, *given[::order])

    given = (BAD, QUEUE)[::order]
    result = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))(W, *given)
    assert distance(result.grads, jax.grad(against_queue)(W, X[KEPT], QUEUE)) < 1e-5
    assert optimizers.explain(loss_fn, W, *given, num_sub_batches=4).rows == 16


def test_aux_is_that_of_the_batch_s_own_size():
    def loss_fn(w, queries, passages):
        logits = (queries @ w) @ (passages @ w).T
        best = -jnp.sort(-logits, 1)
        tops = {f"top{k}": best[:, k - 1].mean() for k in (1, 5, 8, 10) if k <= len(queries)}
        return -jnp.diag(jax.nn.log_softmax(logits)).mean(), tops | {"rows": len(queries)}

    given = (W, X[:8], X[8:])
    wanted = loss_fn(*given)[1]
    split = jax.jit(sub_batched(loss_fn, num_sub_batches=4, has_aux=True))(*given)[1]
    judged = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))(*given).aux
    for aux in (split, judged):
        assert sorted(aux) == ["rows", "top1", "top5", "top8"]
        close(aux, wanted, 1e-5)


@pytest.mark.parametrize("exact", [True, False])
def test_a_pair_whose_aux_holds_a_string(exact):
    def loss_fn(w, x):
        return scores(w, x).mean(), {"name": "scores", "mean": x.mean()}

    result = accumulate_value_and_grad(loss_fn, num_sub_batches=4, exact=exact)(W, X)
    assert result.aux["name"] == "scores"
    close([result.loss, result.aux["mean"]], [scores(W, X).mean(), X.mean()], 1e-5)


@pytest.mark.parametrize(
    "entry",
    [
        lambda f: sub_batched(f, num_sub_batches=2),
        lambda f: accumulate_value_and_grad(f, num_sub_batches=2),
        lambda f: optimizers.explain(f, W, X, num_sub_batches=2),
        lambda f: optimizers.check_accumulation(f, W, X, num_sub_batches=2),
    ],
)
def test_a_loss_fn_that_is_no_function(entry):
    with pytest.raises(TypeError, match="loss_fn is a float, which is no function"):
        entry(1.0)


@pytest.mark.parametrize("options", [{}, {"num_sub_batches": 1}, {"exact": False}])
def test_a_second_call_outside_jit_compiles_nothing_and_reads_its_own_arguments(options, caplog):
    gains = [1.0]

    def loss_fn(params, x, shift, step, seed, key, mutable):
        noise = jax.random.uniform(key, (len(x),)) + step * jax.random.uniform(seed)
        loss = gains[-1] * jnp.mean(scores(params["w"] * params["frozen"], x + shift) * noise)
        return Loss(loss, len(x), mutable=mutable + x.sum())

    def call(grad_fn, given):
        *positional, key, mutable = given
        return grad_fn(*positional, key=key, mutable=mutable)

    def given(n):
        params = {"w": W + n, "frozen": jnp.full(8, n / 4)}
        scalars = jnp.float32(n / 8), jnp.int32(n), jax.random.key(10 + n)
        return params, X / n, *scalars, jax.random.key(n), jnp.float32(n)

    options = {"num_sub_batches": 4, "wrt": {"w": True, "frozen": False}} | options
    grad_fn, second = accumulate_value_and_grad(loss_fn, **options), given(2)
    call(grad_fn, given(1))
    with jax.log_compiles():
        result = call(grad_fn, second)
    assert "Compiling" not in caplog.text
    wanted = jax.jit(lambda given: call(grad_fn, given))(second)
    assert distance((result.grads, result.mutable), (wanted.grads, wanted.mutable)) < 1e-5
    gains.append(3.0)
    close(call(grad_fn, second).loss, 3 * wanted.loss, 1e-5)


def test_outside_jit_a_kept_plain_loop_notices_another_argument_and_another_number():
    choice = {"shift": 0, "number": 1}

    def loss_fn(w, x, *shifts):
        return jnp.mean(w * x) + shifts[choice["shift"]], choice["number"]

    def results():
        result = grad_fn(1.0, jnp.ones(2), jnp.float32(10), jnp.float32(20))
        return result.loss, result.aux

    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=False)
    assert results() == (11, 1)
    choice["shift"] = 1
    assert results() == (21, 1)
    choice["number"] = 2
    assert results() == (21, 2)


@pytest.mark.parametrize("exact", [True, False])
def test_outside_jit_a_wide_numpy_array_may_change_in_place(exact):
    closed_over, counts, floats = np.zeros(2), np.zeros(2, np.int64), np.zeros(2)

    def loss_fn(w, x, counts, floats):
        return jnp.mean(w * x * closed_over + 10 * x * counts + 100 * x * floats)

    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=exact)
    for array, wanted in ((closed_over, 1), (closed_over, 2), (counts, 12), (floats, 112)):
        array += 1
        assert grad_fn(1.0, jnp.ones((4, 2)), counts, floats).loss == wanted


def test_a_plain_loop_s_loss_may_give_a_further_array_to_numpy():
    def loss_fn(w, x, priors):
        return jnp.mean(w * x * np.sqrt(priors))

    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=False)
    assert grad_fn(1.0, np.ones((4, 2)), np.array([4.0, 16.0])).loss == 3


@pytest.mark.parametrize(("exact", "calls"), [(True, 1), (False, 2)])
def test_a_loss_may_update_its_state_in_place(exact, calls):
    def loss_fn(w, x, table, mutable):  # With two first dimensions, the rows must be chosen.
        mutable["calls"] += 1
        mutable["sum"] += x.sum()
        return Loss(jnp.mean(w * x[:, None] * table), mutable=mutable)

    before = {"calls": jnp.int32(0), "sum": jnp.float32(0)}
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=exact)
    result = grad_fn(1.0, jnp.arange(4.0), jnp.ones(6), mutable=before)
    assert result.mutable == {"calls": calls, "sum": 6}
    assert before == {"calls": 0, "sum": 0}


def test_outside_jit_a_pass_after_grad_fn_still_needs_the_statistics_from_before():
    pytest.importorskip("equinox", reason="The core environment runs this.")
    from flax import nnx

    def loss_fn(model, x):
        return jnp.tanh(model(x)).mean()

    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    tx = optimizers.accumulate(optax.sgd(0.1), num_sub_batches=1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = accumulate_value_and_grad(loss_fn, num_sub_batches=2, wrt=nnx.Param)(model, X).grads
    optimizers.apply_gradients(optimizer, grads, model)
    loss_fn(model, BAD)
    with pytest.raises(ValueError, match="make before"):
        optimizers.apply_gradients(optimizer, grads, model)


@pytest.mark.parametrize("exact", [True, False])
def test_a_next_state_without_a_first_one_is_refused(exact):
    def loss_fn(w, x):
        return Loss(scores(w, x).mean(), mutable=x.mean())

    with pytest.raises(ValueError, match="pass the state as mutable="):
        accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=exact)(W, X)
