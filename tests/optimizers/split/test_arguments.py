"""Arguments that look like rows and are not, and totals that look like counts and are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, close, devices, distance, mesh, shard_map
from jax.sharding import PartitionSpec as P
from operations import clipped, with_vjp
from splitting import assert_same, integers, normal

from paxclip import optimizers
from paxclip.optimizers import accumulate_value_and_grad

pytestmark = pytest.mark.slow
W, X, Y = normal(0, 3, 16), normal(1, 16, 3), normal(2, 16)
BAD, KEPT = X.at[1].set(np.nan), np.arange(16) % 4 != 1


def scores(w, x):
    return jnp.square(jnp.tanh(x @ w)).sum(1)


def run(loss_fn, *args, w=W, length=4):
    return jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=length))(w, *args)


def assert_gradient(result, loss_fn, *args, w=W):
    assert distance(result.grads, jax.grad(loss_fn)(w, *args)) < 1e-5


def on_two(loss_fn, *args, whole=(), length=2):
    """Under pmap, with the arguments at the positions `whole` on both replicas."""
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=length, axis_name="x")
    axes = [None if at in whole else 0 for at in range(len(args))]
    args = [
        x if axis is None else x.reshape(2, -1, *x.shape[1:])
        for x, axis in zip(args, axes, strict=True)
    ]
    result = jax.pmap(lambda *own: grad_fn(W, *own), "x", in_axes=tuple(axes), devices=devices(2))(
        *args
    )
    return jax.tree.map(lambda x: np.asarray(x)[0], result)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x, y: scores(w, x).mean() * jnp.exp(-y.mean()),
        lambda w, x, y: jnp.average(scores(w, x), weights=y),
        lambda w, x, y: scores(w, x).sum() / (y - 9).sum(),
        lambda w, x, y: (
            scores(w, x).sum() / jnp.maximum((y > 9).sum(), 1) * 0 + (x @ (w - W)).mean()
        ),
    ],
)
def test_a_total_of_the_data_with_any_sign_is_no_anomaly(loss_fn):
    assert_gradient(run(loss_fn, X, Y), loss_fn, X, Y)


def test_only_a_divisor_serves_as_the_weight():
    assert run(lambda w, x, y: scores(w, x).mean() * jnp.square(y).sum(), X, Y).weight == 4


def test_one_array_of_the_rows_size_by_chance_leaves_the_others_rows():
    def loss_fn(w, x, lengths, teacher):
        return jnp.square(jnp.tanh(x @ w) @ teacher).sum() / lengths.sum()

    lengths, teacher = jnp.arange(16.0), normal(3, 16, 2)
    assert_gradient(run(loss_fn, BAD, lengths, teacher), loss_fn, X[KEPT], lengths[KEPT], teacher)


def test_class_weights_as_many_as_a_replica_s_rows():
    def loss_fn(w, x, labels, weights):
        return (scores(w, x) * (weights / weights.sum())[labels]).mean()

    given = (X, integers(4, 8, 16), jnp.arange(8.0))
    assert_gradient(on_two(loss_fn, *given, whole=[2]), loss_fn, *given)


def test_a_frozen_tower_s_embeddings_are_rows():
    def loss_fn(w, x, others):
        return -jnp.diag(jax.nn.log_softmax(x @ w[:, :3] @ others.T)).mean()

    assert_gradient(on_two(loss_fn, X, X[::-1]), loss_fn, X, X[::-1])


def test_the_batch_need_not_come_first():
    def loss_fn(w, weights, x):
        return (jnp.tanh(x @ w[:, :4]) * weights).mean()

    assert_gradient(run(loss_fn, Y[:4], BAD), loss_fn, Y[:4], X[KEPT])


def test_weights_with_one_row_for_each_example():
    def loss_fn(latents, x):
        return jnp.square(jnp.tanh(latents) - x).mean()

    assert_gradient(run(loss_fn, X, w=W.T), loss_fn, X, w=W.T)


def test_a_numpy_mask_stays_static():
    def loss_fn(w, x, columns):
        return jnp.tanh(x @ w[:, :8])[:, columns].mean()

    columns = np.arange(8) % 3 == 0
    wanted = jax.grad(loss_fn)(W, X, columns)
    assert (
        distance(accumulate_value_and_grad(loss_fn, num_sub_batches=4)(W, X, columns).grads, wanted)
        < 1e-5
    )
    assert (
        distance(
            jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=4))(W, X, columns), wanted
        )
        < 1e-5
    )


def test_a_bare_nnx_variable_is_updated():
    pytest.importorskip("equinox", reason="The core environment runs this.")
    from flax import nnx

    def loss_fn(w, x, mean):
        mean[...] += x.mean(0)
        return scores(w, x).mean()

    for wrap in (optimizers.sub_batched, accumulate_value_and_grad):
        wrap(loss_fn, num_sub_batches=4)(W, X, mean := nnx.BatchStat(jnp.ones(3)))
        close(mean[...], 1 + X.mean(0))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: (scores(w, x) * (jnp.arange(len(x)) < 99) / len(x)).sum(),
        lambda w, x: scores(w, x).var() * (len(x) / (len(x) - 1)),
        lambda w, x: jnp.abs(jnp.fft.fft(x @ w).mean(0)).sum(),
    ],
)
def test_constants_shrink_with_the_rows(loss_fn):
    assert_gradient(run(loss_fn, BAD), loss_fn, X[KEPT])


def test_in_double_precision_they_keep_their_digits():
    with (jax.enable_x64 if NEW_JAX else jax.experimental.enable_x64)(True):
        w, x = np.float64(W), np.float64(X[:12])
        result = run(
            lambda w, x: scores(w, x).sum() * (1 / len(x)),
            x * np.where(KEPT[:12, None], 1, np.nan),
            w=w,
        )
        close(result.loss, scores(w, x[KEPT[:12]]).mean(), 1e-13)


by_rows_on_the_way_back = with_vjp(lambda x: x, lambda x, g: (g / len(x),))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, b: scores(w, by_rows_on_the_way_back(b["x"] * w[0, 0])).sum(),
        lambda w, b: jnp.square(scores(w, b["x"])[2:] - scores(w, b["x"])[:-2]).mean(),
        lambda w, b: scores(w, b["x"]).sum() / b["pairs"].sum(),
    ],
)
def test_where_they_cannot_an_anomaly_costs_the_step(loss_fn):
    assert_gradient(run(loss_fn, batch := {"x": X, "pairs": Y[:8]}, length=2), loss_fn, batch)
    assert run(loss_fn, batch | {"x": BAD}, length=2).weight == 0


@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: scores(clipped(w), x).mean(),
        lambda w, x: jnp.square(clipped((x @ w).mean(0))).sum(),
    ],
)
def test_replicas_clip_the_whole_batch_s_cotangent(loss_fn):
    assert_same(loss_fn, W, X)
    assert_gradient(on_two(loss_fn, X), loss_fn, X)


def test_a_second_set_of_rows_on_replicas_is_refused():
    with pytest.raises(
        ValueError, match=r"test_arguments.py:\d+ .* second set of rows.*exact=False"
    ):
        on_two(lambda w, x, more: scores(w, x).sum() + scores(w, more).sum(), X, X[:6])


def test_a_replica_s_own_divisor_never_meets_the_total_of_all():
    grad_fn = accumulate_value_and_grad(
        lambda w, x, n: scores(w, x).sum() / n, num_sub_batches=2, axis_name="x"
    )

    def step(x):
        return grad_fn(W, x, (x > 0).sum()).state

    state = jax.pmap(step, "x", devices=devices(2))(jnp.abs(X).at[0].set(0).reshape(2, 8, 3))
    found = optimizers.metrics(jax.tree.map(lambda x: np.asarray(x)[0], state))
    assert (found["sub_batches/anomalies/weight"], found["sub_batches/stepped"]) == (1, False)
    if NEW_JAX:
        with pytest.raises(ValueError, match="compute it inside the loss"):
            shard_map(step, mesh=mesh((2,), "x"), in_specs=P("x"), out_specs=P())(X)


def test_a_collective_in_a_metric_alone():
    def loss_fn(w, x, y, more=0, mean=lambda x: jax.lax.pmean(x, "x")):
        loss = scores(w, x).mean(where=y > 0) + (more and scores(w, x).var())
        return loss, mean(loss)

    assert_gradient(on_two(loss_fn, X, Y), lambda *given: loss_fn(*given, mean=abs)[0], X, Y)
    with pytest.raises(ValueError, match="serves only a metric"):
        on_two(lambda *given: loss_fn(*given, more=1), X, Y)


def test_under_such_a_collective_replicas_weigh_by_the_divisor_alone():
    def loss_fn(w, x, y, floor=1, factor=None, total=lambda x: jax.lax.psum(x, "x")):
        count = factor * y.sum() if factor else y.sum()
        loss = (scores(w, x) * y).sum() / jnp.maximum(count, floor)
        return optimizers.Loss(loss, weight=len(x), aux=total(loss))

    mask = jnp.float32(Y > 0.3)
    assert_gradient(on_two(loss_fn, X, mask), lambda *x: loss_fn(*x, total=abs).value, X, mask)
    assert on_two(loss_fn, X, mask / 99).weight == 0
    with pytest.raises(ValueError, match=r"serves only a metric.*test_arguments.py:\d+"):
        on_two(lambda *given: loss_fn(*given, floor=100), X, mask)
    with pytest.raises(ValueError, match="a floor on a multiple of its count"):
        on_two(lambda *given: loss_fn(*given, factor=0.25), X, mask)


@pytest.mark.parametrize("length", [1, 2])
def test_replicas_with_a_batch_norm_of_their_own_weigh_by_the_loss_s_count(length):
    def loss_fn(w, x, y, mean=lambda x: jax.lax.pmean(x, "x")):
        h = x @ w
        return jnp.square(jnp.tanh(h - mean(h.mean(0)))).sum(1).mean(where=y > 0.3)

    result = on_two(loss_fn, X, Y, length=length)
    assert_gradient(result, lambda *given: loss_fn(*given, mean=lambda x: x), X, Y)
