"""The gradients of scanned layers are added layer by layer, and are the same for that."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from helpers import (
    NEW_JAX,
    UNCHECKED,
    devices,
    distance,
    explicit_mesh,
    flat,
    kernels_for,
    mesh,
    put,
    shard_map,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from stacks import STACKS, Stack, each, scanned, watched

from paxclip.optimizers import accumulate_value_and_grad, metrics, sub_batched
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.in_place import Adder

X = np.random.default_rng(1).normal(size=(16, 4)).astype("float32")
PLAIN = STACKS["scan"]
needs_new_jax = pytest.mark.skipif(not NEW_JAX, reason="It needs a recent JAX.")


def split(loss, **options):
    return jax.grad(sub_batched(lambda w, x: loss(w, x), num_sub_batches=2, **options))


def scaled(loss):
    function = sub_batched(loss, num_sub_batches=2)
    return jax.grad(lambda w, x: function(w, x) * x[0, 0])


def judged(loss, **options):
    grad_fn = accumulate_value_and_grad(lambda w, x: loss(w, x), num_sub_batches=2, **options)
    return lambda w, x: grad_fn(w, x).grads


def added_to_weights(loss, w, error=1e-5):
    """Adds 3 times the gradient. Also returns the gradient as the calls of `terms` have seen it."""
    leaves, dims = jax.tree.leaves(w), {}

    def terms(factor, grads, layer):
        dims.update(layer.dims)
        seen = {}
        for at, grad in grads.items():
            numbers = dict(zip(layer.dims[at], layer.index, strict=True))
            start = [numbers.get(dim, jnp.int32(0)) for dim in range(grad.ndim)]
            seen[at] = jax.lax.dynamic_update_slice(jnp.zeros_like(leaves[at]), grad, start)
        return {at: factor * grad for at, grad in grads.items()}, seen

    @jax.jit
    def run(w):
        # The context is made after the gradient, and must be there before it.
        adder = Adder(lambda n: (jax.tree.leaves(jax.grad(loss)(w, X)), n + 1.0, ()), terms, ())
        sums, described, _ = adder(dict(enumerate(jax.tree.leaves(w))), jnp.int32(2))
        return sums, {at: x for seen in described for at, x in seen.items()}, jax.grad(loss)(w, X)

    sums, seen, expected = run(w)
    assert distance(seen, expected) < error
    assert distance(flat(sums) - flat(w), 3 * flat(expected)) < error
    return [dims[at] for at in range(len(leaves))]


@pytest.mark.sample("remat of all", "nested by a reshape", "second axis", "towers", "heads")
@pytest.mark.parametrize("name", STACKS)
def test_each_layer_is_added_and_described_in_its_place(name):
    stack = STACKS[name]
    error = 2**-8 if "bfloat16" in name else 1e-5  # XLA may leave a rounding out.
    assert added_to_weights(stack.loss, stack.weights(), error) == [stack.dims] * 3


def test_a_gpu_adds_the_same():
    stack = STACKS["nested across"]
    with kernels_for("cuda"):
        assert added_to_weights(stack.loss, stack.weights()) == [(1, 0)] * 3


def test_stacks_that_share_one_traced_function_are_kept_apart():
    model, w = jax.jit(scanned), PLAIN.weights()

    def loss(w, x):
        first, second = w
        return model(second, model(first, x)).mean() + jnp.square(second["up"]).sum()

    assert added_to_weights(loss, (w, each(jnp.negative, w))) == [(0,)] * 5 + [()]


def test_a_gradient_that_two_leaves_share_comes_whole():
    def loss(w, x):
        return PLAIN.loss(w[0] | {"bias": w[0]["bias"] + w[1]}, x)

    w = PLAIN.weights()
    assert added_to_weights(loss, (w, w["bias"])) == [(), (0,), (0,), ()]


def test_a_context_that_needs_the_scan_gets_whole_leaves():
    w = PLAIN.weights()

    def function(_):
        grads, of_x = jax.grad(PLAIN.loss, (0, 1))(w, X)
        return jax.tree.leaves(grads), of_x.sum(), ()

    adder = Adder(function, lambda factor, grads, _: (each(lambda g: g * factor, grads), ()), ())
    sums, _, _ = adder(dict(enumerate(jax.tree.leaves(each(jnp.zeros_like, w)))), jnp.int32(0))
    grads, factor, _ = function(0)
    assert distance(sums, each(lambda g: g * factor, grads)) < 1e-5


def test_a_remat_around_the_scan_keeps_its_barrier():
    def barriers(name):
        text = jax.jit(split(STACKS[name].loss)).lower(PLAIN.weights(), X).as_text()
        return text.count("optimization_barrier")

    assert barriers("remat of all") > barriers("scan")


class Linen(nn.Module):
    """As MaxText's decoder, which counts layers in the second dimension."""

    @nn.compact
    def __call__(self, x):
        def block(_, x):
            return x + jnp.tanh(nn.Dense(4)(nn.LayerNorm()(x))), None

        rngs = {"params": True}
        layers = nn.scan(nn.remat(block), variable_axes={"params": 1}, split_rngs=rngs, length=3)
        return layers(self, x)[0]


def linen():
    return Linen().apply, Linen().init(jax.random.key(0), X), (1,)


def nnx():
    nnx = pytest.importorskip("flax.nnx")
    layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
    graph, w = nnx.split(layers(jax.random.split(jax.random.key(0), 3)))
    block = nnx.remat(lambda x, linear: x + jnp.tanh(linear(x)))
    scan = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return lambda w, x: scan(x, nnx.merge(graph, w)), w, (0,)


def equinox():
    eqx = pytest.importorskip("equinox")
    w = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(
        jax.random.split(jax.random.key(0), 3)
    )
    block = eqx.filter_checkpoint(lambda x, linear: (x + jnp.tanh(linear(x)), None))
    return jax.vmap(eqx.filter_jit(lambda w, x: jax.lax.scan(block, x, w)[0]), (None, 0)), w, (0,)


@pytest.mark.sample("linen")
@pytest.mark.parametrize("make", [linen, nnx, equinox])
def test_the_frameworks_scans_are_added_in_place(make):
    model, w, dims = make()
    loss = Stack(model).loss
    with watched() as found:
        grads = jax.jit(split(loss))(w, X)
    assert found == dict.fromkeys(range(len(jax.tree.leaves(w))), dims)
    assert distance(grads, jax.jit(jax.grad(loss))(w, X)) < 1e-5


WIDE = np.tile(X, 16)
"""On replicas, the judged loop takes leaves whole that are smaller than a fingerprint."""


def constrained(way, w):
    on = mesh((2, 2), ("data", "model"))

    def last_split(a):
        spec = P(*[None] * (a.ndim - 1), "model")
        return jax.lax.with_sharding_constraint(a, NamedSharding(on, spec))

    return jax.jit(way(lambda w, x: PLAIN.loss(each(last_split, w), x)))(w, put(WIDE, on, "data"))


def named(way, w):
    on = mesh((2, 2), ("data", "model"))
    return jax.jit(way(PLAIN.loss, axis_name="data", mesh=on))(w, put(WIDE, on, "data"))


def each_replica(way):
    gradient = way(PLAIN.loss, **({"axis_name": "data"} if way is judged else {}))
    return lambda w, x: jax.lax.pmean(gradient(w, x), "data")


def under_pmap(way, w):
    mapped = jax.pmap(each_replica(way), "data", in_axes=(None, 0), devices=devices(2))
    return each(lambda a: np.asarray(a)[0], mapped(w, WIDE.reshape(2, -1, 64)))


def under_vmap(way, w):
    mapped = jax.vmap(each_replica(way), (None, 0), None, axis_name="data")
    return jax.jit(mapped)(w, WIDE.reshape(2, -1, 64))


def under_shard_map(way, w):
    def mean(w, x):
        return jax.lax.pmean(PLAIN.loss(w, x), "data")

    function = split(mean) if NEW_JAX and way is split else each_replica(way)
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.jit(shard_map(function, mesh=mesh((2,), ("data",)), **specs, **UNCHECKED))(w, WIDE)


def explicit(way, w, **spec):
    if not NEW_JAX:
        pytest.skip("It needs a recent JAX.")
    on = explicit_mesh((2, 2), ("data", "model"))
    specs = {"bias": (None, "model"), "down": (None, "model", None), "up": (None, None, "model")}

    @jax.checkpoint
    def block(x, w):
        wide = jnp.tanh(x @ w["up"] + jnp.ones_like(x[:, :1]) @ w["bias"][None])
        return x + jnp.dot(wide, w["down"], out_sharding=P("data")), None

    w = {k: jax.device_put(w[k], NamedSharding(on, P(*specs[k], **spec))) for k in w}
    with jax.set_mesh(on):
        gradient = way(Stack(lambda w, x: jax.lax.scan(block, x, w)[0]).loss)
        whole = jax.jit(lambda w, x: jax.reshard(gradient(w, x), P()))
        return whole(w, put(WIDE, on, "data"))


def reduced(way, w):
    return explicit(way, w, reduced={"data"})


@pytest.mark.sample("constrained-split", "reduced-judged", "named-judged")
@pytest.mark.parametrize("way", [split, judged])
@pytest.mark.parametrize(
    "run", [constrained, named, under_pmap, under_vmap, under_shard_map, explicit, reduced]
)
def test_it_holds_on_several_devices(run, way):
    w = PLAIN.weights(64)
    with watched() as found:
        grads = run(way, w)
    assert distance(grads, jax.grad(PLAIN.loss)(w, WIDE)) < 1e-5
    if run is not reduced or jax.__version_info__ >= (0, 12):
        assert found[1] == found[2] == (0,)


def test_a_sum_whose_layers_are_sharded_is_not_gathered_for_each():
    on = mesh((2,), ("data",))
    w, x = each(lambda a: put(a, on, "data"), PLAIN.weights()), put(X, on, "data")

    def sent(function):
        step = jax.jit(function, out_shardings=each(lambda a: a.sharding, w))
        return traffic.sent(step.lower(w, x).compile().as_text())

    assert sent(split(PLAIN.loss)) <= 2 * sent(jax.grad(PLAIN.loss))


def test_a_scaled_gradient_has_a_derivative():
    def product(gradient):
        square = jax.value_and_grad(lambda w, x: jnp.square(gradient(w, x)["up"]).sum(), (0, 1))
        return jax.jit(square)(PLAIN.weights(), X)

    expected = product(jax.grad(lambda w, x: PLAIN.loss(w, x) * x[0, 0]))
    assert distance(product(scaled(PLAIN.loss)), expected) < 1e-5


def test_the_gradient_is_scaled_for_each_member_of_a_vmap():
    function, w = sub_batched(PLAIN.loss, num_sub_batches=2), PLAIN.weights()

    def times(factor):
        return jax.grad(lambda w: function(w, X) * factor)(w)

    grads, expected = jax.jit(jax.vmap(times))(jnp.array([1.0, 3.0])), jax.grad(PLAIN.loss)(w, X)
    assert distance(grads, each(lambda g: jnp.stack([g, 3 * g]), expected)) < 1e-5


def test_no_tracer_leaks():
    with jax.checking_leaks(), watched() as found:
        jax.eval_shape(split(STACKS["nested by a reshape"].loss), PLAIN.weights(), X)
    assert found


@needs_new_jax
@pytest.mark.parametrize("way", [split, scaled, judged])
def test_no_second_gradient_exists(way):
    w, x = jax.eval_shape(lambda: PLAIN.weights(128, 24)), np.zeros((4, 128), "float32")

    def copies(loss):
        def step(w, x):
            grads = way(lambda w, x: loss(w, x))(w, x)
            rate = 1 / sum(jnp.square(grad).sum() for grad in grads.values())
            return jax.tree.map(lambda w, g: w - rate * g, w, grads)

        compiled = jax.jit(step, donate_argnums=0).lower(w, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (4 * sum(a.size for a in w.values()))

    assert copies(PLAIN.loss) < 1.3
    assert way is not split or copies(STACKS["by index"].loss) > 2


def unstacked(w, x):
    for matrix in w:
        x = jnp.tanh(x @ matrix)
    return jnp.square(x).mean()


@needs_new_jax
def test_large_layers_that_are_not_stacked_wait_in_memory_two_at_a_time():
    """A layer counts as large if it is over a sixteenth of the weights."""
    w, x = [jax.ShapeDtypeStruct((1024, 1024), "float32")] * 12, np.zeros((32, 1024), "float32")

    def step(w, x):
        return jax.tree.map(jnp.subtract, w, judged(unstacked)(w, x))

    with kernels_for("cpu"):
        compiled = jax.jit(step, donate_argnums=0).lower(w, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (12 + 2.5) * 4 * 1024**2


@pytest.mark.sample("1e-25", "1e+25")
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_a_large_leaf_is_measured_at_any_scale(scale):
    w, x = [np.eye(1024, dtype="float32")], np.tile(X[:1], (2, 256))
    grad_fn = accumulate_value_and_grad(lambda w, x: scale * unstacked(w, x), num_sub_batches=2)
    with kernels_for("cpu"):
        norm = metrics(jax.jit(grad_fn)(w, x).state)["sub_batches/sub_batch_norm"]
    expected = np.linalg.norm(np.float64(jax.grad(unstacked)(w, x)[0]))
    assert distance(np.float64(norm) / scale, expected) < 1e-5


@pytest.mark.parametrize(
    ("platform", "has_replicas", "shape", "is_turned"),
    [
        ("cpu", True, (256, 128), True),
        ("cpu", False, (256, 128), False),
        ("cpu", False, (256, 2, 64), True),
        ("cuda", True, (256, 128), False),
    ],
)
def test_a_gradient_is_read_as_its_product_is_made(platform, has_replicas, shape, is_turned):
    def loss(w, x):
        return jnp.tanh(jnp.tensordot(x, w, 1)).mean()

    options = {"axis_name": "data", "mesh": mesh((2,), ("data",))} if has_replicas else {}
    w, x = np.zeros(shape, "float32"), np.zeros((4, 256), "float32")
    with kernels_for(platform, 2), mock.patch.object(trees, "widen", wraps=trees.widen) as widen:
        jax.eval_shape(judged(loss, **options), w, x)
    shapes = {jnp.shape(call.args[0]) for call in widen.call_args_list}
    assert ((*shape[1:], 256) in shapes) == is_turned


@pytest.mark.sample("split-False", "judged-True")
@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("way", [split, judged])
@needs_new_jax
def test_replicas_exchange_a_large_stack_in_place(way, is_explicit):
    on = (explicit_mesh if is_explicit else mesh)((2,), ("data",))
    w, x = PLAIN.weights(256, 24), np.tile(X[:4], 64)
    size, gradient = sum(a.nbytes for a in w.values()), way(PLAIN.loss, axis_name="data", mesh=on)
    step = jax.jit(lambda w, x: jax.tree.map(jnp.subtract, w, gradient(w, x)), donate_argnums=0)
    given = each(lambda a: put(a, on), w), put(x, on, "data")
    with jax.set_mesh(on):
        compiled = step.lower(*given).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.3 * size
    assert traffic.sent(compiled.as_text()) < 1.05 * size
    start, expected = flat(w), jax.grad(PLAIN.loss)(w, x)
    assert distance(start - flat(compiled(*given)), expected) < 1e-5


def with_l2(w, x):
    """Joined rows make the term that passes through no total a part of each sub-batch's."""
    return jnp.sort(scanned(w, x)[:, 0])[2:].mean() + 0.01 * jnp.square(w["up"]).sum()


@pytest.mark.sample("second axis")
@pytest.mark.parametrize("name", ["second axis", "nested by a reshape", "two towers"])
def test_the_judged_loop_drops_a_nan_and_measures_the_rest_under_a_loss_scale(name):
    stack, x = STACKS[name], np.where(np.arange(16)[:, None] == 5, np.nan, X)
    w, grad_fn = (
        stack.weights(),
        accumulate_value_and_grad(stack.loss, num_sub_batches=2, loss_scale=8.0),
    )
    with watched() as found:
        result = (step := jax.jit(grad_fn))(w, x)
    expected = jax.jit(jax.grad(stack.loss))(w, X[::2])
    assert set(found.values()) == {stack.dims} - {()}
    assert distance(result.grads, expected) < 1e-5
    norm = metrics(step(w, np.repeat(X[::2], 2, 0)).state)["sub_batches/sub_batch_norm"]
    assert distance(norm, np.linalg.norm(flat(expected))) < 1e-5


def test_each_layer_gets_its_part_of_a_direct_term():
    w = PLAIN.weights()
    with watched() as found:
        grads = jax.jit(judged(with_l2))(w, X)
    assert len(found) == 3
    assert distance(grads, jax.jit(jax.grad(with_l2))(w, X)) < 1e-5
