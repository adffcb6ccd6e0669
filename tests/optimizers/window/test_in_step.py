import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    NEW_JAX,
    UNCHECKED,
    close,
    collectives,
    devices,
    distance,
    explicit_mesh,
    mesh,
    put,
    shard_map,
)
from jax.sharding import PartitionSpec as P

from paxclip import optimizers

generator = np.random.default_rng(0)
PARAMS = {"w": jnp.float32(generator.normal(size=(6, 40)))}
X = np.float32(generator.normal(size=(32, 6)))
# Uneven, and empty for one sub-batch on the first of four replicas.
MASK = np.float32((generator.random(32) < 0.7) & ~np.isin(np.arange(32), [0, 4]))


def loss_fn(params, batch):
    x, mask = batch
    rows = jnp.sum(jnp.tanh(x @ params["w"]) ** 2, axis=-1)
    loss = jnp.sum(rows * mask) / jnp.sum(mask)
    return optimizers.Loss(loss, mask.sum(), aux={"double": 2 * loss}, per_example=rows)


def assert_whole_batch(result, mask=MASK):
    loss, grads = jax.value_and_grad(lambda p: loss_fn(p, (X, mask)).value)(PARAMS)
    assert distance(result.grads, grads) < 1e-6
    close([result.loss, result.aux["double"], result.weight], [loss, 2 * loss, mask.sum()])


def poisoned():
    """Row 9, which lies in sub-batch 1 of 4, is bad. The mask is that of the other three."""
    return (np.where(np.arange(32)[:, None] == 9, np.nan, X), MASK), MASK * (np.arange(32) % 4 != 1)


@pytest.fixture(params=[True, False], ids=["exact", "weighted"])
def accumulated(request):
    return functools.partial(optimizers.accumulate_value_and_grad, exact=request.param)


@pytest.mark.sample
@pytest.mark.parametrize("length", [1, 4, 32])
def test_uneven_padding_gives_the_whole_batch(accumulated, length):
    result = jax.jit(accumulated(loss_fn, num_sub_batches=length))(PARAMS, (X, MASK))
    assert_whole_batch(result)
    close(result.per_example, loss_fn(PARAMS, (X, MASK)).per_example)


def test_equal_weights_would_differ():
    unweighted = optimizers.accumulate_value_and_grad(
        lambda p, b: loss_fn(p, b).value, num_sub_batches=4, exact=False
    )
    whole = jax.grad(lambda p: loss_fn(p, (X, MASK)).value)(PARAMS)
    assert distance(unweighted(PARAMS, (X, MASK)).grads, whole) > 1e-2


def test_skip_window_makes_no_step(accumulated):
    grad_fn = accumulated(
        loss_fn, num_sub_batches=4, on_anomaly="skip_window", guard=optimizers.name_culprit()
    )
    result = grad_fn(PARAMS, poisoned()[0], state=grad_fn.init(PARAMS))
    assert optimizers.last_anomaly(result.state).sub_batch == 2
    assert not result.grads["w"].any()
    tx = optimizers.accumulate(optax.adamw(1.0), num_sub_batches=1)
    updates, state = tx.update(result.grads, tx.init(PARAMS), PARAMS, loss_weight=result.weight)
    assert not optimizers.has_stepped(state)
    assert not updates["w"].any()


def test_a_dead_batch_shows_in_the_loss(accumulated):
    result = accumulated(loss_fn, num_sub_batches=2)(PARAMS, (X * np.nan, MASK))
    assert (math.isnan(result.loss), result.weight) == (True, 0)


def test_keys_differ_and_mutable_state_skips_bad_sub_batches():
    def counting(params, x, key, mutable):
        noise = jax.random.uniform(key, x.shape)
        return optimizers.Loss(
            jnp.mean(params["w"] * x), per_example=noise, mutable=mutable + x.sum()
        )

    grad_fn = optimizers.accumulate_value_and_grad(counting, num_sub_batches=3, exact=False)
    params = {"w": jnp.ones(()), "count": jnp.int32(7)}
    result = grad_fn(
        params, jnp.array([1, np.inf, 4]), key=jax.random.key(0), mutable=jnp.zeros(())
    )
    assert (len(set(result.per_example.tolist())), result.mutable) == (3, 5)
    assert (result.grads["w"], result.grads["count"]) == (2.5, 0)


@pytest.mark.sample
@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_replicas_share_one_verdict(accumulated, how):
    grad_fn = accumulated(loss_fn, num_sub_batches=4, axis_name="x")
    batch, mask = poisoned()
    if how == "pmap":
        split = jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), batch)
        result = jax.pmap(grad_fn, "x", in_axes=(None, 0), devices=devices(4))(PARAMS, split)
        result = jax.tree.map(lambda x: np.asarray(x)[3], result)
    else:
        specs = optimizers.WindowResult(P(), P(), P(), P(), P("x"), P(), P())
        on = mesh((4,), ("x",))
        mapped = shard_map(grad_fn, mesh=on, in_specs=(P(), P("x")), out_specs=specs, **UNCHECKED)
        result = jax.jit(mapped)(PARAMS, batch)
    assert_whole_batch(result, mask)
    assert optimizers.metrics(result.state)["sub_batches/anomalies/nan"] == 1


@pytest.mark.sample
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("explicit", [False, True] if NEW_JAX else [False])
def test_on_a_mesh_rows_stay_and_local_sums_reduce_once(accumulated, explicit, is_named):
    on = (explicit_mesh if explicit else mesh)((4, 2), ("x", "y"))
    local = {"axis_name": "x", "mesh": on} if is_named else {"axis_name": ()}
    grad_fn = accumulated(loss_fn, num_sub_batches=4, **local)
    params = {"w": put(PARAMS["w"], on, None, "y")}
    batch, mask = poisoned()
    batch = tuple(put(x, on, "x") for x in batch)
    with jax.set_mesh(on) if NEW_JAX else on:
        compiled = jax.jit(grad_fn).lower(params, batch).compile()
        result = compiled(params, batch)
    assert result.grads["w"].sharding.is_equivalent_to(params["w"].sharding, 2)
    assert_whole_batch(jax.device_get(result), mask)
    close(np.delete(result.per_example, 9), np.delete(loss_fn(PARAMS, (X, MASK)).per_example, 9))
    found = collectives(compiled.as_text())
    # So small a gradient is its own fingerprint, which the plain loop exchanges in each turn.
    is_apart = is_named and accumulated.keywords["exact"]
    assert any(in_loop for _, size, in_loop in found if size >= 6 * 20) == (not is_apart)
    if is_apart and not NEW_JAX:
        assert {size for kind, size, _ in found if kind != "all-reduce"} == {4}
        pytest.xfail("Old XLA shards the four sub-batches' verdicts, and gathers them again.")
    assert {kind for kind, size, _ in found if size > 1} == {"all-reduce"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_anomaly": "replace"}, "no spare"),
        ({"num_sub_batches": lambda _: 2}, "cannot be a schedule"),
        (
            {"num_sub_batches": 5},
            r"use 30 or 35 rows, or num_sub_batches from \[1, 2, 4, 8, 16, 32\]",
        ),
        ({"axis_name": "x"}, "no mesh is set"),
        ({"guard": optimizers.skip_spikes()}, "needs its state"),
        ({"exact": "no"}, "exact='no' is not valid"),
        ({"max_passes": 0}, "max_passes=0 is not valid"),
    ],
)
def test_refusals(options, message):
    options = {"num_sub_batches": 4} | options
    with pytest.raises(ValueError, match=message):
        optimizers.accumulate_value_and_grad(loss_fn, **options)(PARAMS, (X, MASK))


def test_mutable_state_may_be_a_key():
    def loss_fn(w, x, mutable):
        return optimizers.Loss(jnp.mean(w * x), mutable=jax.random.fold_in(mutable, 1))

    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=2, exact=False)
    after = grad_fn(1.0, jnp.ones(4), mutable=(key := jax.random.key(0))).mutable
    assert after == jax.random.fold_in(jax.random.fold_in(key, 1), 1)


def test_mutable_state_widens_as_it_would_outside_the_loop():
    def loss_fn(w, x, mutable):
        return optimizers.Loss(jnp.mean(w * x), mutable=mutable + jnp.float32(1e-3))

    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4, exact=False)
    close(grad_fn(1.0, jnp.ones(4), mutable=jnp.ones((), jnp.bfloat16)).mutable, 1.004)


def test_an_empty_sub_batch_s_norm_is_not_the_largest(accumulated):
    mask = MASK * (np.arange(32) % 4 != 1)  # Its loss is 0 / 0.
    result = accumulated(loss_fn, num_sub_batches=4)(PARAMS, (X, mask))
    grad_fn = jax.grad(lambda params, at: loss_fn(params, (X[at::4], mask[at::4])).value)
    largest = max(np.linalg.norm(grad_fn(PARAMS, at)["w"]) for at in (0, 2, 3))
    close(optimizers.metrics(result.state)["sub_batches/sub_batch_norm"], largest, 1e-5)


def test_replicas_have_their_own_keys_and_a_negative_weight_on_one_is_an_anomaly(accumulated):
    def weighted(w, weights, key):
        noise = jax.random.uniform(key, weights.shape)
        return optimizers.Loss(w * 1.0, weights.sum(), per_example=noise)

    grad_fn = accumulated(weighted, num_sub_batches=2, axis_name="x")
    result = jax.pmap(
        lambda weights: grad_fn(jnp.ones(()), weights, key=jax.random.key(0)),
        "x",
        devices=devices(2),
    )(jnp.array([[5.0, 1.0], [-1.0, 2.0]]))
    assert len(set(np.ravel(result.per_example))) == 4
    close(result.weight, [3, 3])
