"""`sub_batched` is the function that it wraps, wherever that is used."""

import flax.linen as nn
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
    equations,
    explicit_mesh,
    mesh,
    shard_map,
)
from jax.experimental import checkify, io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from operations import called_back, clipped
from splitting import assert_same, integers, joins, normal
from usual_losses import BATCH, CASES, PARAMS, scores, token_mean

from paxclip import optimizers
from paxclip.optimizers import accumulate_value_and_grad, explain, sub_batched

W, X, Y = normal(0, 8, 8) / 3, normal(1, 16, 8), normal(2, 16, 8)


def regression(w, x, y):
    return jnp.square(jnp.tanh(x @ w) - y).sum() / (y > 0).sum()


def split(function, **options):
    return sub_batched(function, **{"num_sub_batches": 4} | options)


def test_without_jit_without_a_gradient_and_with_one_sub_batch():
    for length in (1, 4):
        close(split(regression, num_sub_batches=length)(W, np.asarray(X), y=Y), regression(W, X, Y))
    assert distance(jax.grad(split(regression))(W, X, Y), jax.grad(regression)(W, X, Y)) < 1e-5
    assert split(regression).__name__ == "regression"


@pytest.mark.parametrize(("rows", "wanted"), [(15, 5), (14, 7), (13, 5), (3, 3), (1, 1)])
def test_k_need_not_divide_the_rows(rows, wanted):
    assert explain(regression, W, X[:rows], Y[:rows], num_sub_batches=4).num_sub_batches == wanted
    assert_same(regression, W, X[:rows], Y[:rows])


def test_around_a_head_alone_the_logits_are_never_whole():
    def head(out, h, labels):
        return optax.softmax_cross_entropy_with_integer_labels(h @ out, labels).mean()

    def loss_fn(params, head):
        return head(params[1], jnp.tanh(X @ params[0]), integers(3, 99, 16))

    params = (W, normal(4, 8, 99))
    ours = jax.grad(lambda params: loss_fn(params, split(head)))
    assert distance(ours(params), jax.grad(loss_fn)(params, head)) < 1e-5
    shapes = {
        x.aval.shape for each in equations(jax.make_jaxpr(ours)(params)) for x in each.outvars
    }
    assert shapes & {(4, 99), (16, 99)} == {(4, 99)}


def test_what_the_loss_closes_over_is_differentiated_and_never_goes_stale():
    def outer(w, wrap):
        return wrap(lambda x, y: regression(w, x, y))(X, Y)

    def wrap(function):
        return split(function, batch_argnums=(0, -1))

    assert distance(jax.grad(outer)(W, wrap), jax.grad(outer)(W, lambda f: f)) < 1e-5
    gain = [1.0]
    scaled = split(lambda w, x: gain[0] * jnp.sum(w * x))
    first = scaled(1.0, X)
    gain[0] = 2.0
    close(scaled(1.0, X), 2 * first)


def test_aux_and_outputs_with_rows_can_be_differentiated():
    def loss_fn(w, x):
        y = jnp.tanh(x @ w)
        return y.mean(), {"rows": y - y.mean(0), "name": "text", "count": (y > 0).sum()}

    def outer(w, function):
        loss, aux = function(w, X)
        assert aux["name"] == "text"
        return 3 * loss + (aux["rows"] * Y).sum() / aux["count"]

    assert (
        distance(jax.grad(outer)(W, split(loss_fn, has_aux=True)), jax.grad(outer)(W, loss_fn))
        < 1e-5
    )
    rows = split(lambda w, x: loss_fn(w, x)[1]["rows"][:, 0])
    assert distance(jax.jacrev(rows)(W, X), jax.jacrev(rows.__wrapped__)(W, X)) < 1e-5


def test_a_trainer_s_loss_scale_comes_in_time():
    def half(w, x):
        return jnp.mean(jnp.float32(jnp.float16(w) * jnp.float16(x))) * 1e-8

    assert jax.grad(half)(1.0, jnp.ones(16)) == 0
    close(jax.grad(lambda w: 2**20 * split(half)(w, jnp.ones(16)))(1.0), 2**20 * 1e-8, 1e-3)


def test_a_custom_derivative_sees_the_cotangent_that_it_would():
    def loss_fn(w, x):
        return jnp.square(clipped(x @ w)).mean()

    found, wanted = (jax.grad(lambda w, f=f: 9 * f(w, X))(W) for f in (split(loss_fn), loss_fn))
    assert distance(found, wanted) < 1e-5
    assert (
        distance(
            accumulate_value_and_grad(lambda w, x: 9 * loss_fn(w, x), num_sub_batches=4)(
                W, X
            ).grads,
            wanted,
        )
        < 1e-5
    )


def test_fp8_scales_get_the_whole_batch_s_maxima():
    dense = nn.Dense(8, dot_general_cls=getattr(nn, "Fp8DirectDotGeneralOp", nn.Fp8DotGeneralOp))
    variables = dense.init(jax.random.key(0), X)

    def loss_fn(variables, x):
        return jnp.square(dense.apply(variables, x)).sum()

    assert joins(loss_fn, variables, X) == set()
    found, wanted = (
        jax.jit(jax.grad(lambda v, f=f: f(v, X) / 3))(variables) for f in (split(loss_fn), loss_fn)
    )
    close(found["_overwrite_with_gradient"], wanted["_overwrite_with_gradient"])
    assert distance(found["params"], wanted["params"]) < 1e-5


def test_second_derivatives_and_vmap():
    def loss_fn(w, x):
        return jnp.var(jax.nn.softplus(x @ w))

    assert distance(jax.hessian(split(loss_fn))(W[0], X), jax.hessian(loss_fn)(W[0], X)) < 1e-5
    found, wanted = (jax.vmap(jax.grad(f), (0, None))(W, X) for f in (split(loss_fn), loss_fn))
    assert distance(found, wanted) < 1e-5


def test_a_nan_comes_out_as_a_nan():
    loss, grads = jax.value_and_grad(split(regression))(W, X.at[3].set(np.nan), Y)
    assert np.isnan(loss)
    assert np.isnan(grads).all()


@pytest.mark.parametrize("explicit", [False, True] if NEW_JAX else [False])
def test_on_a_mesh_rows_stay_on_their_devices(explicit):
    def loss_fn(w, x, y):
        h = jnp.tanh(x @ w)
        options = {"out_sharding": P("x")} if explicit else {}
        noise = jax.random.normal(jax.random.key(0), h.shape, **options)
        return jnp.square(h - h.mean(0) + noise - y).mean()

    on = (explicit_mesh if explicit else mesh)((2, 2), ("x", "y"))
    given = [
        jax.device_put(x, NamedSharding(on, s))
        for x, s in [(W, P(None, "y")), (X, P("x")), (Y, P("x"))]
    ]
    with jax.set_mesh(on) if NEW_JAX else on, jax.threefry_partitionable(True):
        compiled = jax.jit(jax.grad(split(loss_fn), (0, 1))).lower(*given).compile()
        assert distance(compiled(*given), jax.jit(jax.grad(loss_fn, (0, 1)))(*given)) < 1e-5
        result = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))(*given)
        assert distance(result.grads, compiled(*given)[0]) < 1e-5
    assert {kind for kind, size, _ in collectives(compiled.as_text()) if size > 1} == {"all-reduce"}


def test_under_shard_map():
    def loss_fn(params, batch):
        return jax.lax.psum(scores(params, batch).sum(), "x") / jax.lax.psum(
            batch["mask"].sum(), "x"
        )

    def gradient(function):
        mapped = shard_map(
            function, mesh=mesh((2,), "x"), in_specs=(P(), P("x")), out_specs=P(), **UNCHECKED
        )
        return jax.jit(jax.grad(mapped))(PARAMS, BATCH)

    assert (
        distance(gradient(split(loss_fn)), jax.grad(lambda p: -token_mean(p, BATCH))(PARAMS)) < 1e-5
    )


def test_other_arrays_may_have_as_many_rows_by_chance_or_outnumber_the_batch_s():
    def loss_fn(w, batch, reference, class_weights):
        return jnp.mean(
            jnp.square(batch["x"] @ w - jnp.tanh(batch["x"] @ reference)) * class_weights
        )

    assert joins(loss_fn, W, {"x": X[:8]}, W.T, Y[0]) == set()
    assert explain(loss_fn, W, {"x": X, "unused": X[:3]}, W.T, Y[0], num_sub_batches=4).rows == 16
    assert_same(loss_fn, W, {"x": X[:8]}, W.T, Y[0], argnums=(0, 2, 3))


def deep(w, x):
    for _ in range(5):
        x = jnp.tanh(x @ w - (x @ w).mean(0))
    return (x * Y).mean()


@pytest.mark.parametrize("wrap", [sub_batched, accumulate_value_and_grad])
def test_too_many_passes_are_refused_with_the_line_and_the_ways_on(wrap):
    line = f"{__file__}:{deep.__code__.co_firstlineno + 2}"
    with pytest.raises(
        ValueError, match=f"needs 6 passes.*{line}.*max_passes=6.*group norm.*exact=False"
    ):
        jax.eval_shape(wrap(deep, num_sub_batches=4), W, X)
    jax.eval_shape(wrap(deep, num_sub_batches=4, max_passes=6), W, X)


def test_with_more_passes_it_is_exact():
    assert_same(deep, W, X, max_passes=6)


def test_statistics_side_by_side_share_a_pass_and_those_of_the_data_need_none():
    def loss_fn(w, x):
        first, second = (each @ w for each in (x, jax.nn.standardize(x, 0)))
        return jnp.mean((first - first.mean(0)) * (second - second.mean(0)))

    assert explain(loss_fn, W, X, num_sub_batches=4).passes == 2


def test_a_join_that_saves_nothing_warns_and_row_wise_mends_it():
    def loss_fn(w, x, kernel):
        h = kernel(x @ w) * (x @ w)
        for _ in range(4):
            h = jnp.tanh(h @ w)
        return h.mean()

    line = rf"operations.py:{called_back.__code__.co_firstlineno + 1}"
    with pytest.warns(UserWarning, match=f"result is right.*pure_callback at .*{line}.*row_wise"):
        found = jax.grad(split(loss_fn))(W, X, called_back)
    wanted = jax.grad(loss_fn)(W, X, called_back)
    assert distance(found, wanted) < 1e-5
    assert distance(jax.grad(split(loss_fn))(W, X, optimizers.row_wise(called_back)), wanted) < 1e-5


def test_prints_and_checks_see_the_whole_batch_once():
    seen = []

    def loss_fn(w, x):
        def layer(h, _):
            jax.debug.callback(seen.append, h.mean())
            return jnp.tanh(h @ w), None

        checkify.debug_check(jnp.all(x < 99), "too large")
        return jax.lax.scan(layer, x, None, 2)[0].mean()

    jax.block_until_ready(jax.jit(jax.grad(split(loss_fn)))(W, X))
    jax.effects_barrier()
    close(sorted(seen), sorted([X.mean(), jnp.tanh(X @ W).mean()]), 1e-5)
    assert "too large" in checkify.checkify(split(loss_fn))(W, X + 99)[0].get()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split(regression, num_sub_batches=0), "num_sub_batches=0 is not valid"),
        (lambda: split(regression, max_passes=1.5), "max_passes=1.5 is not valid"),
        (lambda: split(regression, batch_argnums=3)(W, X, Y), "batch_argnums=3 is not valid"),
        (lambda: split(regression, has_aux=True)(W, X, Y), "has_aux=True: return a pair"),
        (lambda: split(lambda w: w.sum())(W), "no array with rows"),
        (lambda: split(lambda w, x: None)(W, X), "returned None"),
        (
            lambda: split(lambda w, x: io_callback(np.sin, x, x).sum())(W, X),
            r"side effect.*test_sub_batched.py:\d+.*row_wise",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_explain_names_the_user_s_lines_from_shapes_alone():
    shapes = jax.eval_shape(lambda: (PARAMS, BATCH))
    text = str(explain(CASES["batch norm"].loss, *shapes, num_sub_batches=4))
    first = CASES["batch norm"].loss.__code__.co_firstlineno
    assert "16 rows run as 4 sub-batches.\nThe loss takes 2 passes" in text
    assert f"usual_losses.py:{first + 3}: a total by reduce_sum, known after pass 1" in text


def test_a_line_inside_one_of_jax_s_cached_functions_is_the_caller_s():
    def elsewhere(w, x):
        return jnp.var(w * x)

    def loss_fn(w, x):
        return jnp.var(w * x)

    explain(elsewhere, W[0], X, num_sub_batches=4)
    lines = {each.line for each in explain(loss_fn, W[0], X, num_sub_batches=4).crossings}
    assert lines == {f"{__file__}:{loss_fn.__code__.co_firstlineno + 1}"}
