"""What crosses between devices, and how often a window runs."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NEW_JAX, UNCHECKED, close, collectives, distance, explicit_mesh, mesh, shard_map
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from operations import clipped
from splitting import integers, normal

from paxclip.optimizers import accumulate_value_and_grad, row_wise, sub_batched

needs_types = pytest.mark.skipif(not NEW_JAX, reason="Old JAX's types name no axes.")
PARAMS = {"table": normal(0, 20, 12), "layers": normal(1, 2, 12, 12) / 3, "bias": normal(2, 12)}
IDS, KEY = integers(3, 20, 32, 5), jax.random.key(0)


def features(params, ids):
    def layer(h, w):
        return jax.nn.relu(h @ w + params["bias"]), None

    sharding = jax.typeof(ids).sharding
    named = {"out_sharding": sharding.spec} if any(sharding.spec) else {}
    return jax.lax.scan(layer, params["table"].at[ids].get(**named), params["layers"])[0]


def tokens(params, ids, h=None):
    logits = (features(params, ids) if h is None else h) @ params["table"].T
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids[:, ::-1], 20)) * (ids > 3)


def language_model(params, ids):
    h = features(params, ids) * jax.random.bernoulli(KEY, 0.8, (*ids.shape, 12))
    loss = tokens(params, ids, h).sum() / (ids > 3).sum() + jnp.square(params["bias"]).sum()
    return loss, {"count": (ids > 3).sum(), "largest": h.max()}


def batch_norm(params, ids):
    return tokens(params, ids, jax.nn.standardize(features(params, ids), (0, 1))).mean(), {}


def inner_derivative(params, ids):
    h = features(params, ids)
    return jax.grad(lambda gain: tokens(params, ids, gain * h).mean())(1.0) ** 2, {}


def halved(h):
    @jax.custom_vjp
    def halved_back(h):
        return h

    halved_back.defvjp(lambda h: (h, None), lambda _, cotangent: (cotangent / 2,))
    return halved_back(h)


def names_the_axis(params, ids):
    h = jax.sharding.reshard(features(params, ids), P("x", None, "y"))
    h = h * jax.random.normal(KEY, h.shape, out_sharding=P("x", None, "y"))
    h = jax.checkpoint(halved)(jax.sharding.reshard(h, P("x")))
    return tokens(params, ids, h).mean(), {}


def with_rows(params, ids):
    return tokens(params, ids).mean(), {"rows": tokens(params, ids)}


def clips_at_its_end(params, ids):
    return 9 * clipped(tokens(params, ids).mean()), {}


def custom_rule_on_a_weight(params, ids):
    return tokens(params | {"bias": jax.nn.relu(params["bias"])}, ids).mean(), {}


def sums_in_loop(program):
    """For each all-reduce of a gradient of the layers, whether it is inside a loop."""
    return {inside for _, size, inside in collectives(program.as_text()) if size % 144 == 0}


def warned():
    return pytest.warns(UserWarning, match=r"for each sub-batch.*test_costs.py:\d+")


def placed(on, spec=None):
    params = jax.device_put(PARAMS, NamedSharding(on, P()))
    params["layers"] = jax.device_put(PARAMS["layers"], NamedSharding(on, spec or P()))
    return params, jax.device_put(IDS, NamedSharding(on, P("x")))


@needs_types
@pytest.mark.parametrize(
    ("loss_fn", "is_once"),
    [
        (language_model, True),
        (batch_norm, True),
        (inner_derivative, True),
        (names_the_axis, True),
        (with_rows, True),
        (clips_at_its_end, False),
        (custom_rule_on_a_weight, True),
    ],
)
def test_on_an_explicit_mesh_the_gradient_is_all_reduced_once_where_that_is_right(loss_fn, is_once):
    on = explicit_mesh((2, 2), ("x", "y"))
    split = sub_batched(loss_fn, num_sub_batches=4, has_aux=True)
    with jax.set_mesh(on), contextlib.nullcontext() if is_once else warned():
        given = placed(on)
        ours, theirs = (jax.jit(jax.value_and_grad(f, has_aux=True)) for f in (split, loss_fn))
        program = ours.lower(*given).compile()
        found, wanted = program(*given), theirs(*given)
    close(found[0], wanted[0], 1e-5)
    assert distance(found[1], wanted[1]) < 1e-5
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, wanted)
    assert (sums_in_loop(program) == {False}) == is_once


@needs_types
def test_around_a_head_on_an_explicit_mesh_the_rows_get_their_gradient_too():
    def head(table, h, ids):
        return tokens({"table": table}, ids, h).mean()

    def gradient(head):
        return jax.jit(jax.grad(lambda p, ids: 3 * head(p["table"], features(p, ids), ids)))

    with jax.set_mesh(on := explicit_mesh((2,), ("x",))):
        program = gradient(sub_batched(head, num_sub_batches=4)).lower(*placed(on)).compile()
        assert distance(program(*placed(on)), gradient(head)(*placed(on))) < 1e-5
    assert not any(inside for _, size, inside in collectives(program.as_text()) if size == 20 * 12)


@needs_types
def test_a_derivative_that_the_loss_takes_is_not_added_up_over_the_replicas():
    grad_fn = accumulate_value_and_grad(inner_derivative, num_sub_batches=4, axis_name="x")
    with jax.set_mesh(on := explicit_mesh((2,), ("x",))):
        expected = jax.jit(jax.grad(inner_derivative, has_aux=True))(*placed(on))[0]
        assert distance(jax.jit(grad_fn)(*placed(on)).grads, expected) < 1e-5


def unevenly(function):
    """Each replica's loss counts for another share."""
    return lambda *args: jax.lax.psum(function(*args) * (1 + jax.lax.axis_index("x")), "x")


@pytest.mark.parametrize("checks", [UNCHECKED, {"check_vma": False}][: 1 + NEW_JAX])
def test_replicas_may_weigh_a_loss_unevenly_that_gathers_its_weights(checks):
    def loss_fn(shard, x):
        return jnp.tanh(x @ jax.lax.all_gather(shard, "x", tiled=True)).mean()

    def gradient(function):
        specs = {"mesh": mesh((2,), "x"), "in_specs": P("x"), "out_specs": P("x")}
        mapped = shard_map(jax.grad(unevenly(function)), **specs, **checks)
        return jax.jit(mapped)(normal(0, 6, 3), normal(1, 8, 6))

    assert distance(gradient(sub_batched(loss_fn, num_sub_batches=2)), gradient(loss_fn)) < 1e-5


def own_rows(params, ids):
    return jax.lax.pmean(tokens(params, ids).mean(), "x") + jnp.square(params["bias"]).sum()


def adapted(params, ids):
    """Its inner derivative is summed over the replicas only as long as the weights are common."""
    grad = jax.grad(lambda bias: tokens(params | {"bias": bias}, ids).mean())(params["bias"])
    return own_rows(params | {"bias": params["bias"] - grad}, ids)


def decayed(params, ids):
    return tokens(params, ids).mean() + 0.1 * (params["bias"] ** 2).sum()


def adapted_alone(params, ids):
    grad = jax.grad(lambda bias: tokens(params | {"bias": bias}, ids).mean())(params["bias"])
    return decayed(params | {"bias": params["bias"] - grad}, ids)


@needs_types
@pytest.mark.parametrize(
    ("loss_fn", "is_once"),
    [(own_rows, True), (decayed, True), (adapted, False), (adapted_alone, False)],
)
def test_under_shard_map_the_gradient_is_all_reduced_once_where_that_is_right(loss_fn, is_once):
    def gradient(function):
        specs = {"mesh": mesh((2,), "x"), "in_specs": (P(), P("x")), "out_specs": P()}
        return jax.jit(jax.shard_map(jax.value_and_grad(unevenly(function)), **specs))

    with contextlib.nullcontext() if is_once else warned():
        program = gradient(sub_batched(loss_fn, num_sub_batches=4)).lower(PARAMS, IDS).compile()
    for found, wanted in zip(program(PARAMS, IDS), gradient(loss_fn)(PARAMS, IDS), strict=True):
        assert distance(found, wanted) < 1e-5
    assert (sums_in_loop(program) == {False}) == is_once


@pytest.mark.skipif(not NEW_JAX, reason="The old CPU compiler combines no collectives.")
def test_with_sharded_weights_more_variables_take_no_more_collectives():
    def count(variables):
        on = mesh((4,), "x")
        params = [jax.device_put(normal(0, 80, 80), NamedSharding(on, P("x")))] * variables
        grad_fn = accumulate_value_and_grad(
            lambda params, x: sum(jnp.mean(x * jnp.sin(w * n)) for n, w in enumerate(params, 1)),
            num_sub_batches=2,
        )
        program = jax.jit(grad_fn).lower(params, np.ones((4, 1, 1), np.float32)).compile()
        return len(collectives(program.as_text()))

    assert 0 < count(6) <= count(2)


def test_a_jitted_layer_keeps_its_order_of_adding_gradients():
    """Only in that order do the two large terms cancel before they swallow the small one."""

    def loss_fn(w, x):
        h = w * x
        return jnp.sum(jax.jit(lambda h: 1e9 * h - 1e9 * h)(h) + h * 1.0)

    grad = jax.grad(sub_batched(loss_fn, num_sub_batches=2))(1.0, jnp.ones(4))
    assert grad == jax.grad(loss_fn)(1.0, jnp.ones(4)) == 4


@pytest.mark.parametrize("bad", [(), (1,), (0, 2), (0, 1, 3)])
@pytest.mark.parametrize("power", [1, 2])
def test_each_dropped_sub_batch_costs_at_most_one_more_attempt(bad, power):
    calls = []

    @row_wise
    def counted(x):
        return jax.pure_callback(lambda x: calls.append(0) or x, jax.eval_shape(lambda: x), x)

    def loss_fn(w, x):
        return jnp.mean(w * counted(x)) ** power

    grad_fn = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4, max_sub_batch_norm=9))
    rows = np.ones(4, np.float32)
    rows[list(bad)] = [np.nan, 1e8, 1e3][: len(bad)]
    result = jax.block_until_ready(grad_fn(1.0, rows))
    assert (result.weight, result.grads) == (4 - len(bad), pytest.approx(power))
    assert 4 * power * (1 + bool(bad)) <= len(calls) <= 4 * power * (1 + len(bad))
