"""Inside one step, with weights that are sharded, replicated or typed `reduced`."""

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
    distance,
    explicit_mesh,
    mesh,
    put,
    shard_map,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate_value_and_grad

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
PARAMS = {
    "w": np.float32(RANDOM.normal(size=(2, 8, 8)) / 3),
    "b": np.float32(RANDOM.normal(size=8)),
}
BATCH = {
    "x": np.float32(RANDOM.normal(size=(16, 8))),
    "mask": np.float32(RANDOM.integers(1, 9, 16)),
}
BATCH["mask"][:4] = 0  # One of four replicas holds only padding.
new_jax = pytest.mark.skipif(not NEW_JAX, reason="This JAX has no types for placement.")


def loss_fn(params, batch, gather=lambda w: w):
    y, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ gather(w)), None), batch["x"], params["w"])
    count = batch["mask"].sum()
    errors = jnp.square(y + params["b"]).sum(1)
    return Loss(jnp.sum(errors * batch["mask"]) / jnp.maximum(count, 1), count, per_example=errors)


def whole(batch=BATCH):
    return jax.grad(lambda params: loss_fn(params, batch).value)(PARAMS)


def mapped(function, specs, axes, batch=BATCH, unchecked=UNCHECKED, **options):
    grad_fn = accumulate_value_and_grad(function, num_sub_batches=2, axis_name=axes, **options)

    def step(params, batch):
        result = grad_fn(params, batch)
        return result.grads, optimizers.metrics(result.state)

    layout = {"in_specs": (specs, P(axes)), "out_specs": (specs, P())} | unchecked
    return jax.jit(shard_map(step, mesh=mesh((2, 2), ("x", "y")), **layout))(PARAMS, batch)


def gathering(axes):
    return lambda *given: loss_fn(*given, lambda w: jax.lax.all_gather(w, axes, tiled=True))


@pytest.mark.sample
@pytest.mark.parametrize("how", ["plain", "weighted"])
@pytest.mark.parametrize(("rows", "shards"), [("x", "x"), (("x", "y"), "y"), (("x", "y"),) * 2])
def test_any_mix_of_shards_and_copies(rows, shards, how):
    specs = {"w": P(None, shards), "b": P()}
    told = {} if NEW_JAX else {"sharded_over": specs}
    options = told | {"exact": how != "weighted"}
    grads, found = mapped(gathering(shards), specs, rows, **options)
    assert distance(grads, whole()) < 1e-5
    each = [whole(jax.tree.map(lambda x, i=i: x[i::2], BATCH)) for i in range(2)]
    close(found["sub_batches/sub_batch_norm"], max(map(optimizers.global_norm, each)), 1e-5)


@new_jax
def test_a_tensor_parallel_model_drops_one_sub_batch_everywhere():
    def wide(params, batch, total=lambda y: jax.lax.psum(y, "y")):
        y = total(jnp.tanh(batch["x"] @ params["w"][0]).sum(1)) + params["b"].sum()
        return jnp.square(y).mean()

    specs, batch = {"w": P(None, None, "y"), "b": P()}, BATCH | {"x": BATCH["x"].copy()}
    batch["x"][1] = np.nan
    grads, _ = mapped(wide, specs, "x", batch)
    assert distance(grads, jax.grad(wide)(PARAMS, {"x": batch["x"][::2]}, lambda y: y)) < 1e-5


def test_a_loss_that_averages_over_the_replicas_itself():
    def averaged(params, batch):
        return jax.lax.pmean(loss_fn(params, batch).per_example.mean(), "x")

    wanted = jax.grad(lambda params: loss_fn(params, BATCH).per_example.mean())(PARAMS)
    assert distance(mapped(averaged, P(), "x")[0], wanted) < 1e-5


SHARDS = {"w": P(None, "x"), "b": P()}


def test_without_types_a_gathered_weight_must_be_named():
    unchecked = UNCHECKED or {"check_vma": False}
    with pytest.raises(ValueError, match=r"w is exchanged over.*sharded_over="):
        mapped(gathering("x"), SHARDS, "x", unchecked=unchecked)
    grads, _ = mapped(gathering("x"), SHARDS, "x", unchecked=unchecked, sharded_over=SHARDS)
    assert distance(grads, whole()) < 1e-5


@new_jax
def test_placements_that_cannot_be_decided():
    def own(params, batch):
        return params["w"].sum() * batch["x"].mean()

    with pytest.raises(ValueError, match=r"w may differ over .* a shard or a copy"):
        mapped(lambda *given: jax.lax.psum(own(*given), "x"), SHARDS, "x")
    with pytest.raises(ValueError, match=r"w may differ over .* a shard or a copy"):
        mapped(own, SHARDS, "x")
    with pytest.raises(ValueError, match="calls b a shard"):
        mapped(gathering("x"), SHARDS, "x", sharded_over="x")
    with pytest.raises(ValueError, match="may differ over the axis 'y'"):
        mapped(own, {"w": P(None, "y"), "b": P()}, "x")


def large_collectives(step, *given):
    found = collectives(step.lower(*given).compile().as_text())
    return {(kind, in_loop) for kind, size, in_loop in found if size >= 64}


@new_jax
@pytest.mark.parametrize("spec", [(), (None, "x")])
def test_one_all_reduce_on_an_explicit_mesh(spec):
    on = explicit_mesh((4, 2), ("x", "y"))
    params = {"w": put(PARAMS["w"], on, *spec), "b": put(PARAMS["b"], on, "y")}
    batch = jax.tree.map(lambda x: put(x, on, "x"), BATCH)
    options = {"num_sub_batches": 2, "axis_name": "x"}
    step = jax.jit(accumulate_value_and_grad(loss_fn, **options))
    with jax.set_mesh(on):
        result, found = step(params, batch), large_collectives(step, params, batch)
    assert distance(result.grads, whole()) < 1e-5
    close(result.per_example, loss_fn(PARAMS, BATCH).per_example, 1e-5)
    assert result.grads["w"].sharding.is_equivalent_to(params["w"].sharding, 3)
    assert found - {("all-gather", False)} == {("all-reduce", False)}


@new_jax
def test_weights_typed_reduced():
    def unrolled(params, batch):
        y = jnp.tanh(jnp.tanh(batch["x"] @ params["w"][0]) @ params["w"][1]) + params["b"]
        count = batch["mask"].sum()
        return Loss(jnp.sum(jnp.square(y).sum(1) * batch["mask"]) / count, count)

    on = explicit_mesh((4,), ("x",))
    typed = jax.device_put(PARAMS["w"], NamedSharding(on, P(reduced={"x"})))
    params = {"w": typed, "b": put(PARAMS["b"], on)}
    step = jax.jit(accumulate_value_and_grad(unrolled, num_sub_batches=2))
    bad = BATCH | {"x": np.where(np.arange(16)[:, None] == 5, np.nan, BATCH["x"])}
    batch, bad = jax.tree.map(lambda x: put(x, on, "x"), (BATCH, bad))
    with jax.set_mesh(on):
        grads, rest = step(params, batch).grads, step(params, bad).grads
        assert large_collectives(step, params, batch) == {("all-reduce", False)}
        with pytest.raises(TypeError, match="w is unreduced"):
            jax.jit(lambda w: optimizers.global_norm(jax.grad(lambda w: unrolled(w, batch)[0])(w)))(
                params
            )
    assert distance(grads, whole()) < 1e-5
    assert distance(rest, whole(jax.tree.map(lambda x: x[::2], BATCH))) < 1e-5
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1)
    with jax.set_mesh(on):
        moved = jax.jit(lambda w, g: optax.apply_updates(w, tx.update(g, tx.init(w), w)[0]))
        close(moved(params, grads), jax.tree.map(np.subtract, PARAMS, whole()), 1e-4, 1e-6)


@new_jax
def test_a_use_of_a_reduced_weight_that_meets_no_rows_counts_once():
    def penalised(w, x):
        return (x @ w).sum() + w.sum()

    on = explicit_mesh((4,), ("x",))
    typed = jax.device_put(PARAMS["w"][0], NamedSharding(on, P(reduced={"x"})))
    with jax.set_mesh(on):
        result = jax.jit(accumulate_value_and_grad(penalised, num_sub_batches=2))(
            typed, put(BATCH["x"], on, "x")
        )
    close(result.grads, np.ones((8, 8)) + BATCH["x"].sum(0)[:, None], 1e-5, 1e-5)


def test_a_replica_of_padding_may_divide_by_zero():
    def bare(params, batch):
        errors, count = loss_fn(params, batch).per_example, batch["mask"].sum()
        return Loss(errors @ batch["mask"] / count, count)

    assert distance(mapped(bare, P(), ("x", "y"))[0], whole()) < 1e-5


def unchecked_gradient(function, specs=SHARDS, **options):
    unchecked = UNCHECKED or {"check_vma": False}
    grads, _ = mapped(
        lambda w, rows: function(w["w"], rows["x"]).mean(), specs, "x", BATCH, unchecked, **options
    )
    return grads["w"]


def ragged(x):
    offsets, sizes = jnp.array([0, 4]), jnp.array([4, 4])
    return jax.lax.ragged_all_to_all(x, 0 * x, offsets, sizes, offsets, sizes, axis_name="x")


@pytest.mark.parametrize(
    "move",
    [
        lambda x: jax.lax.all_to_all(x, "x", 1, 1, tiled=True),
        lambda x: jax.lax.all_gather(x, "x", tiled=True),
        jax.jit(lambda x: jax.lax.ppermute(x, "x", [(0, 1), (1, 0)])),
        pytest.param(ragged, marks=new_jax),
    ],
)
def test_without_types_a_weight_that_other_devices_rows_visit_must_be_named(move):
    with pytest.raises(ValueError, match=r"w meets rows from across .* a shard or a copy"):
        unchecked_gradient(lambda w, x: jax.nn.relu(move(x)) @ w[0].T)


def test_without_types_weights_that_see_their_own_rows_alone_are_copies():
    def contrastive(w, x, gather=lambda y: jax.lax.all_gather(y, "x", tiled=True)):
        return jnp.square((x @ w[0]) @ gather(x @ w[1]).T)

    wanted = jax.grad(lambda w: contrastive(w, BATCH["x"], lambda y: y).mean())(PARAMS["w"])
    assert distance(unchecked_gradient(contrastive, P()), wanted) < 1e-5
    with pytest.raises(ValueError, match="w is exchanged over"):
        unchecked_gradient(lambda w, x: jax.lax.psum(w, "x").sum() * x)


@pytest.mark.parametrize("exact", [True, False])
def test_local_sums_where_the_model_constrains_its_rows_to_the_data_axis(exact):
    on = mesh((4, 2), ("x", "y"))

    @jax.checkpoint
    def layer(x, w):
        y = jnp.tanh(x @ w)
        return jax.lax.with_sharding_constraint(y, NamedSharding(on, P("x", "y"))), None

    def constrained(params, batch):
        return jnp.square(jax.lax.scan(layer, batch["x"], params["w"])[0] + params["b"]).mean()

    options = {"axis_name": "x", "mesh": on, "exact": exact}
    step = jax.jit(accumulate_value_and_grad(constrained, num_sub_batches=2, **options))
    params = jax.tree.map(lambda x: put(x, on), PARAMS)
    batch = {"x": put(BATCH["x"], on, "x")}
    assert distance(step(params, batch).grads, jax.jit(jax.grad(constrained))(params, batch)) < 1e-5
    moved = collectives(step.lower(params, batch).compile().as_text())
    assert "all-to-all" not in [kind for kind, *_ in moved]


@new_jax
def test_a_statistic_that_is_sharded_like_the_weights_stays_so():
    def counting(params, batch, mutable):
        return gathering("x")(params, batch)._replace(mutable=mutable + 1)

    grad_fn = accumulate_value_and_grad(counting, num_sub_batches=2, axis_name="x")
    specs = {"in_specs": (SHARDS, P("x"), P("x")), "out_specs": P("x")}
    step = shard_map(
        lambda w, x, s: grad_fn(w, x, mutable=s).mutable, mesh=mesh((2,), "x"), **specs
    )
    close(jax.jit(step)(PARAMS, BATCH, jnp.arange(4.0)), [1, 2, 3, 4])
    plain = accumulate_value_and_grad(
        lambda w, x, mutable: loss_fn(w, x)._replace(mutable=mutable + 1),
        num_sub_batches=2,
        axis_name="x",
    )
    specs["in_specs"] = (P(), P("x"), P("x"))
    step = shard_map(lambda w, x, s: plain(w, x, mutable=s).mutable, mesh=mesh((2,), "x"), **specs)
    with pytest.raises(ValueError, match=r"mutable state .* a shard or a copy"):
        jax.jit(step)(PARAMS, BATCH, jnp.arange(4.0))
