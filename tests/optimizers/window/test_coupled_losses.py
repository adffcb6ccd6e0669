"""Windows of losses that couple their rows, through totals or by joining them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    NEW_JAX,
    UNCHECKED,
    anomalies,
    assert_no_step,
    close,
    devices,
    distance,
    equations,
    explicit_mesh,
    mesh,
    put,
    shard_map,
)
from jax.sharding import PartitionSpec as P
from whole_losses import BATCH, CASES, PARAMS, errors, info_nce_of, pairs, spoiled, towers, without

from paxclip import optimizers
from paxclip.optimizers import Loss

pytestmark = pytest.mark.slow
accumulate = optimizers.accumulate_value_and_grad


def accumulated(name, **options):
    return accumulate(CASES[name], **({"num_sub_batches": 4} | options))


def assert_big_batch(result, whole, batch=BATCH):
    loss, grads = jax.jit(jax.value_and_grad(whole))(PARAMS, batch)
    assert distance(result.grads, grads) < 1e-5
    close(result.loss, loss, 1e-5)


@pytest.mark.sample("two means", "InfoNCE")
@pytest.mark.parametrize("name", CASES)
def test_it_is_the_big_batch_where_weighting_is_not(name):
    assert_big_batch(jax.jit(accumulated(name))(PARAMS, BATCH), CASES[name])

    def whole(params, batch):
        return Loss(CASES[name](params, batch), batch["mask"].sum())

    weighted = accumulate(whole, num_sub_batches=4, exact=False)
    big = jax.grad(CASES[name])(PARAMS, BATCH)
    assert distance(jax.jit(weighted)(PARAMS, BATCH).grads, big) > 1e-2


def on_replicas(how, grad_fn, batch):
    if how == "pmap":
        split = jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), batch)
        result = jax.pmap(grad_fn, "x", in_axes=(None, 0), devices=devices(4))(PARAMS, split)
        return jax.tree.map(lambda x: np.asarray(x)[3], result)
    specs = optimizers.WindowResult(P(), P(), P(), P(), P("x"), P(), P())
    on = mesh((4,), ("x",))
    mapped = shard_map(grad_fn, mesh=on, in_specs=(P(), P("x")), out_specs=specs, **UNCHECKED)
    return jax.jit(mapped)(PARAMS, batch)


def run_on(layout, name, batch):
    def loss_fn(params, batch):
        return Loss(CASES[name](params, batch), per_example=towers(params, batch))

    if layout in ("pmap", "shard_map"):
        return on_replicas(layout, accumulate(loss_fn, num_sub_batches=4, axis_name="x"), batch)
    on = (explicit_mesh if layout == "explicit" else mesh)((4, 2), ("x", "y"))
    local = {"axis_name": "x", "mesh": on} if "locally" in layout else {}
    params = {key: put(value, on) for key, value in PARAMS.items()}
    if layout != "explicit":
        params["w"] = put(PARAMS["w"], on, None, "y")
    batch = {key: put(value, on, "x") for key, value in batch.items()}
    step = jax.jit(accumulate(loss_fn, num_sub_batches=4, **local))
    with jax.set_mesh(on) if NEW_JAX else on:
        return jax.device_get(step(params, batch))


@pytest.mark.sample("pmap", "locally")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("two means", "pmap"),
        ("InfoNCE", "shard_map"),
        ("load balancing", "shard_map"),
        ("ratio of sums", "automatic"),
        ("InfoNCE", "automatic, locally"),
    ]
    + [("InfoNCE", "explicit")] * NEW_JAX,
)
def test_on_several_devices(name, layout):
    if name == "InfoNCE":
        result = run_on(layout, name, BATCH)
        assert_big_batch(result, CASES[name])
        close(result.per_example, towers(PARAMS, BATCH), 1e-5, 1e-6)
    else:  # One replica alone sees the NaN.
        assert_big_batch(run_on(layout, name, spoiled([9])), CASES[name], without(1))


@pytest.mark.parametrize("name", ["InfoNCE", "ratio of sums"])
def test_one_sub_batch(name):
    assert_big_batch(jax.jit(accumulated(name, num_sub_batches=1))(PARAMS, BATCH), CASES[name])


def test_ghost_batch_norm_under_a_loss_of_the_whole_batch_takes_two_passes():
    def loss_fn(params, batch):
        def ghost(x):
            return jax.nn.standardize(jnp.tanh(jax.nn.standardize(x, 0) @ params["w"]), 0)

        y = jax.vmap(ghost)(batch["x"].reshape(-1, 4, 5, 6)).reshape(-1, 5, 8)
        return info_nce_of(params, y[:, 0], y[:, 1])

    result = jax.jit(accumulate(loss_fn, num_sub_batches=4, max_passes=2))(PARAMS, BATCH)
    assert_big_batch(result, loss_fn)
    assert optimizers.explain(loss_fn, PARAMS, BATCH, num_sub_batches=4).group_size == 4


@pytest.mark.parametrize(("name", "passes"), [("two means", 1), ("ratio of sums", 2)])
@pytest.mark.parametrize("on_anomaly", ["drop", "skip_window"])
def test_cotangents_that_depend_on_counts_need_no_second_forward_pass(name, passes, on_anomaly):
    def products(function):
        found = equations(jax.make_jaxpr(function)(PARAMS, BATCH))
        return sum(each.primitive.name == "tanh" for each in found)

    assert products(accumulated(name, on_anomaly=on_anomaly)) == passes * products(CASES[name])


def test_a_weight_that_scales_the_totals_costs_no_forward_pass_and_counts_once():
    def loss_fn(params, batch):
        return CASES["two means"](params, batch) * jnp.exp(params["log_scale"])

    grad_fn = accumulate(loss_fn, num_sub_batches=4)
    assert_big_batch(grad_fn(PARAMS, BATCH), loss_fn)
    assert str(jax.make_jaxpr(grad_fn)(PARAMS, BATCH)).count("tanh") == 2


@pytest.mark.parametrize("name", ["two means", "load balancing", "ratio of sums"])
def test_with_sums_a_rejected_sub_batch_never_happened(name):
    guards = [optimizers.stop_after(9), optimizers.name_culprit()]
    grad_fn = accumulated(name, guard=guards)
    step = jax.jit(lambda batch: grad_fn(PARAMS, batch, state=grad_fn.init(PARAMS)))
    result = step(spoiled([1, 6]))
    assert_big_batch(result, CASES[name], without(1, 2))
    assert anomalies(result) == {"nan": 2}
    assert optimizers.metrics(result.state)["sub_batches/sub_batches"] == 4
    assert optimizers.last_anomaly(result.state).sub_batch == 3
    dead = step(spoiled([0, 1, 2, 3]))
    assert_no_step(dead)
    assert np.isnan(dead.loss)
    assert anomalies(dead) == {"nan": 4}


def squared_mean(**options):
    return accumulate(lambda w, x: Loss(jnp.mean(w * x) ** 2, len(x)), num_sub_batches=4, **options)


def test_an_outlier_that_distorts_the_cotangents_takes_no_good_sub_batch_with_it():
    """With the outlier in the mean, all four norms are above the threshold."""
    result = squared_mean(max_sub_batch_norm=50)(1.0, jnp.array([1.0, 2.0, 1e4, 3.0]))
    close([result.loss, result.grads, result.weight], [4, 8, 3])
    assert anomalies(result) == {"threshold": 1}


def test_a_sub_batch_stays_rejected_though_it_would_pass_without_itself():
    result = squared_mean(max_sub_batch_norm=50)(1.0, jnp.array([1.0, 1.0, 10.0, 1.0]))
    close([result.loss, result.grads], [1, 2])


def test_a_term_that_is_not_finite_is_an_anomaly_though_its_gradient_is():
    grad_fn = accumulate(lambda w, x: jnp.sum(w + x), num_sub_batches=3)
    result = grad_fn(1.0, jnp.array([1.0, np.inf, 2.0]))
    close([result.loss, result.grads], [5, 2])
    assert anomalies(result) == {"inf": 1}


@pytest.mark.parametrize(
    ("name", "options"), [("InfoNCE", {}), ("ratio of sums", {"on_anomaly": "skip_window"})]
)
def test_with_rows_or_on_request_an_anomaly_costs_the_step_and_only_it_is_counted(name, options):
    result = jax.jit(accumulated(name, **options))(PARAMS, spoiled([6]))
    assert_no_step(result)
    assert np.isnan(result.loss)
    assert anomalies(result) == {"nan": 1}


def test_a_nan_in_a_gradient_that_passes_through_no_rows_costs_the_step():
    def loss_fn(params, batch):
        return CASES["two means"](params, batch) + jnp.sqrt(0 * params["log_scale"])

    result = accumulate(loss_fn, num_sub_batches=4)(PARAMS, BATCH)
    assert_no_step(result)
    assert anomalies(result) == {"nan": 1}


def test_a_sub_batch_of_weight_zero_adds_nothing_whatever_it_holds():
    batch = spoiled(slice(1, None, 4))
    batch["mask"][1::4] = 0

    def loss_fn(params, batch):
        return Loss(CASES["load balancing"](params, batch), batch["mask"].sum())

    result = accumulate(loss_fn, num_sub_batches=4)(PARAMS, batch)
    assert_big_batch(result, CASES["load balancing"], without(1))
    assert anomalies(result) == {}


def test_rows_that_are_masked_after_a_join_are_an_anomaly_only_if_they_spoil_the_big_batch():
    def loss_fn(w, x, real):
        return Loss(jnp.sort(jnp.where(real, w * x, -jnp.inf))[1:].mean(), real.sum())

    grad_fn = accumulate(loss_fn, num_sub_batches=3)
    real = jnp.array([True, False, True])
    result = grad_fn(1.0, jnp.array([2.0, 5.0, 2.0]), real)
    assert anomalies(result) == {}
    close(result.grads, 2)
    spoiled = grad_fn(1.0, jnp.array([2.0, np.nan, 2.0]), real)
    assert_no_step(spoiled)


def test_counts_stay_exact_and_half_precision_sums_are_added_in_float32():
    def loss_fn(w, x):
        return (w * x).sum(), {"count": jnp.sum(100 * (x > 0)), "mean": x.mean()}

    grad_fn = accumulate(loss_fn, num_sub_batches=512)
    result = grad_fn(jnp.bfloat16(1), jnp.ones(512, jnp.bfloat16))
    assert (result.loss, result.grads, result.aux) == (512, 512, {"count": 51200, "mean": 1})


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 reports no temporaries on CPU.")
def test_sums_are_not_kept_for_each_sub_batch():
    def temporaries(length):
        grad_fn = accumulate(lambda w, x: jnp.square((x * w).T @ x).sum(), num_sub_batches=length)
        compiled = jax.jit(grad_fn).lower(1.0, jnp.ones((length, 256))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(64) < 1.1 * temporaries(4)


@pytest.mark.parametrize("axis_name", [None, "x"])
def test_groups_stay_together(axis_name):
    def loss_fn(params, batch):
        scores = errors(params, batch).sum(-1)
        return Loss(pairs(params, batch), per_example=(scores, scores[::2] - scores[1::2]))

    def run(**options):
        on = {"mesh": mesh((2,), ("x",))} if axis_name else {}
        options |= {"num_sub_batches": 4, "exact": False, "axis_name": axis_name}
        grad_fn = accumulate(loss_fn, **on, **options)
        return jax.jit(grad_fn)(PARAMS, BATCH)

    assert_big_batch(result := run(group_size=2), pairs)
    close(result.per_example, loss_fn(PARAMS, BATCH).per_example, 1e-5, 1e-6)
    assert distance(run().grads, result.grads) > 0.5


def test_rows_are_joined_in_order_with_one_for_each_row_or_for_each_group():
    def loss_fn(params, batch):
        scores = errors(params, batch).sum(-1)
        return sum(jnp.square(jnp.cumsum(x)).sum() for x in (scores, scores[::2] * scores[1::2]))

    assert_big_batch(accumulate(loss_fn, num_sub_batches=4, group_size=2)(PARAMS, BATCH), loss_fn)


@pytest.mark.parametrize(
    ("returned", "options", "message"),
    [
        (lambda y: {"loss": y.sum()}, {}, "loss_fn returned a dict"),
        (lambda y: Loss(y.sum(), weight=y), {}, r"weight has shape \(8,\)"),
        (lambda y: y, {}, r"returned a float32 array of shape \(8,\)"),
        (lambda y: jnp.sum(y > 0), {}, "returned a int32 array"),
        (lambda y: y.sum(), {"group_size": 0}, "group_size=0 is not valid"),
        (lambda y: y.sum(), {"group_size": 3}, "group_size=3: use 6 or 12 rows"),
    ],
)
def test_refusals(returned, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        accumulate(lambda w, x: returned(w * x), num_sub_batches=2, **options)(1.0, jnp.ones(8))


def test_terms_that_ruin_the_cotangents_cost_only_their_sub_batch():
    def deviation(w, x):
        return jnp.sqrt(jnp.square(w * x).mean() - (w * x).mean() ** 2)

    result = accumulate(deviation, num_sub_batches=4)(1.0, jnp.arange(8.0).at[1].set(1e20))
    close(result.grads, np.std([0, 2, 3, 4, 6, 7]), rtol=1e-5)
    assert optimizers.metrics(result.state)["sub_batches/skipped_sub_batches"] == 1


def test_a_weight_that_has_a_gradient_warns():
    def ratio(w, x):
        return optimizers.Loss(jnp.sum(w * x) / jnp.exp(w * x).sum(), jnp.exp(w * x).sum())

    with pytest.warns(UserWarning, match="the loss is a ratio"):
        accumulate(ratio, num_sub_batches=2, exact=False)(1.0, jnp.arange(4.0))
