"""Small stand-ins for the layers that tests/trainers/test_experts.py takes from libraries."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, UNCHECKED, close, distance, equations, mesh, shard_map
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import assert_same, joins, normal, plan_of

from paxclip.optimizers import accumulate_value_and_grad, explain, row_wise, sub_batched

EXPERTS, CHOSEN = 4, 2


def grouped_product(tokens, experts, sizes):
    if hasattr(lax, "ragged_dot") and NEW_JAX:
        return lax.ragged_dot(tokens, experts, sizes)
    owner = jnp.repeat(jnp.arange(EXPERTS), sizes, total_repeat_length=len(tokens))
    return jnp.einsum("ti,tij->tj", tokens, experts[owner])


def sorted_experts(params, x):
    """Returns the tokens, a loss that balances the experts, and how many tokens each has had."""
    scores = jax.nn.softmax(x @ params["router"])
    gates, chosen = lax.top_k(scores, CHOSEN)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
    # Megablox too hands the tokens' numbers to a call.
    places = jax.checkpoint(jnp.take)(jnp.arange(chosen.size) // CHOSEN, order)
    tokens = jnp.take(x.reshape(-1, x.shape[-1]), places, axis=0)
    hidden = jnp.tanh(grouped_product(tokens, params["up"], sizes))
    y = jnp.take(grouped_product(hidden, params["down"], sizes), jnp.argsort(order), axis=0)
    balance = EXPERTS * jnp.sum(sizes / chosen.size * scores.mean((0, 1)))
    return jnp.einsum("btkd,btk->btd", y.reshape(*gates.shape, -1), gates), balance, sizes


def on_each_device(params, x):
    """Each device sorts its own tokens, as in MaxText."""

    def local(params, x):
        y, balance, sizes = sorted_experts(params, x)
        return y, lax.pmean(balance, "x"), lax.psum(sizes, "x")

    specs = {"in_specs": (P(), P("x")), "out_specs": (P("x"), P(), P())}
    return shard_map(local, mesh=mesh((1,), "x"), **specs, **UNCHECKED)(params, x)


def in_a_branch(params, x):
    def halved(params, x):
        return jax.checkpoint(sorted_experts)(params, x / 2)

    return lax.cond(params["router"][0, 0] > 0, sorted_experts, halved, params, x)


def experts_loss(params, x, experts=sorted_experts):
    def layer(h, weights):
        y, balance, sizes = row_wise(experts)(weights, h)
        return h + y, (balance, sizes)

    y, (balance, sizes) = lax.scan(jax.checkpoint(layer), x, params)
    return jnp.square(y).mean() + balance.sum(), sizes


ROUTED = {
    "router": normal(2, 2, 6, EXPERTS),
    "up": normal(3, 2, EXPERTS, 6, 7) / 3,
    "down": normal(4, 2, EXPERTS, 7, 6) / 3,
}
TOKENS = normal(5, 8, 5, 6)


@pytest.mark.parametrize("length", [8, 4], ids=["one row", "two rows"])
def test_sorted_experts_keep_the_whole_batch_s_balance_loss_and_counts(length):
    assert joins(experts_loss, ROUTED, TOKENS, length=length) == set()
    (_, sizes), _ = assert_same(experts_loss, ROUTED, TOKENS, length=length, has_aux=True)
    assert sizes.sum(1).tolist() == [8 * 5 * CHOSEN] * 2
    split = sub_batched(experts_loss, num_sub_batches=length, has_aux=True)
    program = jax.make_jaxpr(jax.grad(split, has_aux=True))(ROUTED, TOKENS)
    shapes = {var.aval.shape for eqn in equations(program) for var in eqn.outvars}
    assert shapes & {(80 // length, 7), (80, 7)} == {(80 // length, 7)}


def test_as_many_experts_as_rows_are_not_taken_for_rows():
    plan = plan_of(experts_loss, ROUTED, TOKENS[:EXPERTS])
    assert (len(plan.body.joins), plan.why_marks_join()) == (0, None)


@pytest.mark.sample("sorted_experts", "on_each_device")
@pytest.mark.parametrize("experts", [sorted_experts, on_each_device, in_a_branch])
def test_sorted_experts_can_do_without_a_sub_batch(experts):
    loss_fn = functools.partial(experts_loss, experts=experts)
    assert explain(loss_fn, ROUTED, TOKENS, num_sub_batches=4).cannot_drop is None
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4)
    result = jax.jit(grad_fn)(ROUTED, TOKENS.at[1, 0, 0].set(np.nan))
    rest = np.delete(TOKENS, [1, 5], axis=0)
    (loss, sizes), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(ROUTED, rest)
    close(result.loss, loss, 1e-5)
    close(result.aux, sizes)
    assert distance(result.grads, grads) < 1e-5


def test_experts_with_a_capacity_for_each_row_need_no_mark():
    def loss_fn(params, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ params["router"][0]), CHOSEN)
        rows = jnp.arange(len(x))[:, None, None]
        rows = lax.with_sharding_constraint(rows, NamedSharding(mesh((2,), "x"), P("x")))
        places = rows, jnp.arange(x.shape[1])[:, None], chosen
        gates = jnp.zeros((*x.shape[:2], EXPERTS)).at[places].set(gates)
        slots = jax.nn.one_hot(jnp.cumsum(gates > 0, axis=1) - 1, 2) * (gates > 0)[..., None]
        hidden = jnp.tanh(jnp.einsum("btes,btd,edh->besh", slots, x, params["up"][0]))
        return jnp.square(jnp.einsum("btes,bte,besh->bth", slots, gates, hidden)).mean()

    plan = explain(loss_fn, ROUTED, TOKENS, num_sub_batches=4)
    assert (plan.whole_share, plan.cannot_drop) == (0, None)
    assert_same(loss_fn, ROUTED, TOKENS)


@pytest.mark.parametrize(
    "indexed",
    [
        lambda x, rows, ids: x[rows, ids],
        lambda x, rows, ids: x.at[rows, ids].add(x),
        lambda x, rows, ids: x[..., None][rows, jnp.arange(x.shape[1]), ids * 0],
    ],
    ids=["gather", "scatter", "two ranges"],
)
def test_planning_makes_no_array_of_all_positions(indexed):
    def loss_fn(w, x, ids):
        return indexed(w * x, jnp.arange(len(x))[:, None], ids).mean()

    x, ids = (jax.ShapeDtypeStruct((10_000, 2_048), dtype) for dtype in (jnp.float32, jnp.int32))
    tracemalloc.start()
    try:
        plan = explain(loss_fn, 1.0, x, ids, num_sub_batches=8)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (plan.whole_share, plan.cannot_drop) == (0, None)
    assert peak < ids.size


def rounded(x, axis):
    """To the 255 levels of int8, with one scale along `axis`."""
    scale = jnp.abs(x).max(axis, keepdims=True) / 127
    return jnp.round(x / scale) * scale


def int8_product(scales):
    """It also returns the rounded weight. That one's gradient has so many scales over the rows."""

    def backward(saved, cotangents):
        x, w = saved
        x, g = (jnp.reshape(y, (scales, -1, y.shape[-1])) for y in (x, cotangents[0]))
        of_weight = jnp.einsum("sri,sro->io", rounded(x, 1), rounded(g, 1))
        return rounded(cotangents[0], -1) @ w.T, of_weight

    product = jax.custom_vjp(lambda x, w: (rounded(x, -1) @ rounded(w, 0), rounded(w, 0)))
    product.defvjp(lambda x, w: (product(x, w), (x, w)), backward)
    return product


@pytest.mark.parametrize(
    ("scales", "reads_weight", "is_split"), [(4, False, True), (4, True, False), (1, False, False)]
)
def test_int8_is_split_where_each_sub_batch_has_its_own_scales(scales, reads_weight, is_split):
    def loss_fn(w, x):
        y, in_int8 = int8_product(scales)(jnp.tanh(x * w[:, 0]), w)
        return jnp.sin(y).mean() + (in_int8.sum() if reads_weight else 0)

    w, x = ROUTED["up"][0, 0], TOKENS[:, 0]
    assert (joins(loss_fn, w, x) == set()) == is_split
    assert_same(loss_fn, w, x)


@pytest.mark.parametrize(
    "call", [jax.checkpoint, lambda f: lambda w: lax.cond(w[0, 0] > 0, f, f, w)]
)
def test_a_call_whose_unread_result_joins_rows_keeps_the_gradient_of_its_total(call):
    def loss_fn(w, x):
        def with_weight(w):
            y, in_int8 = int8_product(4)(jnp.tanh(x), w)
            return jnp.sin(y).mean(), in_int8

        return call(with_weight)(w)[0]

    assert_same(loss_fn, ROUTED["up"][0, 0], TOKENS[:, 0])
