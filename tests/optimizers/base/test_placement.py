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
    explicit_mesh,
    mesh,
    put,
    shard_map,
)
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from paxclip import optimizers

NORMS = {0: 2, 1: 11, 2: 5, 3: 59 ** (1 / 3), math.inf: 3}
SPECS = {"sharded": P("x"), "whole": P()}
KINDS = ["auto", "explicit"] if NEW_JAX else ["auto"]


def four_devices(kind="auto"):
    return (mesh if kind == "auto" else explicit_mesh)((4,), ("x",))


def tree(on):
    return {"sharded": put([2, 2, 2, 2], on, "x"), "whole": put([3], on)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("p", NORMS)
def test_jit_on_a_mesh(p, kind):
    grads = tree(four_devices(kind))
    tx = optimizers.clip_by_global_norm(NORMS[p] / 2, norm_type=p)
    for update in (tx.update, jax.jit(tx.update)):
        clipped, state = update(grads, tx.init(grads))
        close(optimizers.metrics(state)["clip/norm"], NORMS[p])
        close(clipped["sharded"], [1, 1, 1, 1])
        assert clipped["sharded"].sharding.is_equivalent_to(grads["sharded"].sharding, 1)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("p", [2, math.inf])
def test_a_nan_on_any_shard_shows(p, position):
    values = put(np.where(np.arange(4) == position, np.nan, 1), four_devices(), "x")
    assert np.isnan(optimizers.global_norm(values, norm_type=p))


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("declared", [SPECS, None] if NEW_JAX else [SPECS])
def test_shard_map_counts_a_replicated_leaf_once(declared, p):
    def norm(grads):
        return optimizers.global_norm(grads, norm_type=p, sharded_over=declared)

    on = four_devices()
    mapped = shard_map(norm, mesh=on, in_specs=(SPECS,), out_specs=P(), **UNCHECKED)
    close(jax.jit(mapped)(tree(on)), NORMS[p])


@pytest.mark.parametrize("scale", [1, 1e30])
def test_pmap_counts_a_replicated_leaf_once(scale):
    def norm(sharded, whole):
        return optimizers.global_norm([sharded, whole], sharded_over=["x", None])

    mapped = jax.pmap(norm, "x", in_axes=(0, None), devices=devices(4))
    norms = mapped(jnp.full(4, 2.0 * scale), 3.0 * scale)
    close(norms, [5 * scale] * 4)


@pytest.mark.parametrize(("p", "norm"), [(0, 2), (1, 11), (2, 7), (math.inf, 6)])
def test_leaves_on_different_meshes(p, norm):
    a, b = mesh((3,), ("a",)), mesh((2,), ("b",), devices(6)[4:])
    grads = [put([3, 0, 2], a, "a"), put([0, -6], b, "b"), jnp.zeros(1)]
    grads.append(jax.device_put(jnp.zeros(2), devices(8)[7]))
    close(optimizers.global_norm(grads, norm_type=p), norm)
    tx = optimizers.clip_by_global_norm(norm / 2, norm_type=p)
    clipped, _ = tx.update(grads, tx.init(grads))
    close(clipped[:2], [np.array([1.5, 0, 1]), np.array([0, -3])])
    assert all(
        x.sharding.is_equivalent_to(g.sharding, 1) for x, g in zip(clipped, grads, strict=True)
    )


def test_groups_on_different_meshes():
    a, b = mesh((2,), ("a",)), mesh((2,), ("b",), devices(6)[4:])
    grads = {"a": put([3, 0], a, "a"), "b": put([0, 4], b, "b")}
    group = optimizers.ClipGroup(name="a", patterns=["a"], max_norm=1)
    tx = optimizers.clip_by_group([group], rest="b")
    clipped, state = tx.update(grads, tx.init(grads))
    close(clipped["a"], [1, 0])
    close(optimizers.metrics(state)["groups/norm"], 5)


def accumulating(**options):
    inner = optax.chain(optimizers.clip_by_global_norm(2.5, **options), optax.sgd(1.0))
    guards = [optimizers.skip_spikes(), optimizers.stop_after(5), optimizers.name_culprit()]
    return optimizers.accumulate(inner, num_sub_batches=2, guard=guards, **options)


def with_a_nan_on_one_shard(tx, grads):
    """Three calls, of which the first is bad on one shard alone."""
    state = tx.init(grads)
    bad = grads | {"sharded": jnp.where(grads["sharded"] > 2, jnp.nan, 2)}
    for each in (bad, *[grads | {"sharded": jnp.minimum(grads["sharded"], 2)}] * 2):
        updates, state = tx.update(each, state, grads)
    return updates, optimizers.metrics(state)["accumulate/skipped_sub_batches"]


@pytest.mark.parametrize("how", [*KINDS, "shard_map"])
def test_all_shards_skip_together(how):
    on = four_devices("auto" if how == "shard_map" else how)
    grads = tree(on) | {"sharded": put([2, 2, 9, 2], on, "x")}
    declared = {"sharded_over": SPECS} if how == "shard_map" and not NEW_JAX else {}

    def run(grads):
        return with_a_nan_on_one_shard(accumulating(**declared), grads)

    if how == "shard_map":
        run = shard_map(run, mesh=on, in_specs=(SPECS,), out_specs=(SPECS, P()), **UNCHECKED)
    updates, skipped = jax.jit(run)(grads)
    close(updates, {"sharded": np.full(4, -1), "whole": np.array([-1.5])})
    assert skipped == 1


def test_only_scalars_cross_devices_and_the_buffer_is_sharded_like_its_variable():
    on = mesh((4, 2), ("x", "y"))
    params = {"w": put(np.ones((16, 8)), on, "x", "y"), "whole": put(np.ones(8), on)}
    tx = accumulating()
    state = tx.init(params)
    compiled = jax.jit(tx.update).lower(params, state, params).compile()
    assert {(kind, size) for kind, size, _ in collectives(compiled.as_text())} == {
        ("all-reduce", 1)
    }
    for each in (state, compiled(params, state, params)[1]):
        assert each.buffer["w"].sharding.is_equivalent_to(params["w"].sharding, 2)


def test_error_if_nonfinite_does_not_hang_a_mesh():
    grads = put([1, 1, np.inf, 1], four_devices(), "x")
    inner = optimizers.clip_by_global_norm(1.0, error_if_nonfinite=True)
    error, _ = jax.jit(checkify.checkify(inner.update))(grads, inner.init(grads))
    assert "is inf" in error.get()


@pytest.mark.parametrize("guard", [None, optimizers.noise_scale()])
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize(("own", "step"), [(None, [-0.6, -0.8]), (P(), [-1, -1])])
def test_a_clip_inside_accumulate_spans_its_shards_unless_told_otherwise(own, step, length, guard):
    inner = optax.chain(optimizers.clip_by_global_norm(1.0, sharded_over=own), optax.sgd(1.0))
    tx = optimizers.accumulate(inner, num_sub_batches=length, guard=guard, sharded_over="x")

    def window(grads):
        state = tx.init(grads)
        for _ in range(length):
            updates, state = tx.update(grads, state)
        return updates

    close(jax.pmap(window, "x", devices=devices(2))(jnp.array([3.0, 4.0])), step)


@pytest.mark.parametrize(("platform", "sorts"), [("cpu", True), ("tpu", False)])
def test_only_a_program_for_cpus_holds_their_workaround(platform, sorts):
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=2)
    arguments = (jnp.ones(2), tx.init(jnp.ones(2)))
    if not NEW_JAX:
        pytest.skip("JAX 0.4.26 lowers every platform's branch, and leaves XLA to prune them.")
    lowered = jax.jit(tx.update).trace(*arguments).lower(lowering_platforms=(platform,))
    assert ("stablehlo.sort" in lowered.as_text()) == sorts
