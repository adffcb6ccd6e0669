"""Each rule gives the whole batch's value and gradient, and declines where it must."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NEW_JAX, distance, equations, mesh, put
from jax import lax
from jax.interpreters import mlir
from operations import GAIN, JOINED, SPLIT, WITH_LOOPS, W, X, as_loss
from splitting import assert_same, joins, normal, plan_of

from paxclip import optimizers
from paxclip.optimizers._split.rules.reductions import neutral


@pytest.mark.parametrize("name", [name for name in SPLIT if name not in WITH_LOOPS])
def test_it_is_split(name):
    assert joins(as_loss(SPLIT[name]), GAIN, X) == set()
    assert_same(as_loss(SPLIT[name]), GAIN, X, argnums=(0, 1), max_passes=9)


@pytest.mark.sample("conjugate")
@pytest.mark.parametrize("name", WITH_LOOPS)
def test_a_solver_or_a_sampler_is_split(name):
    test_it_is_split(name)


@pytest.mark.parametrize("name", JOINED)
def test_it_is_joined(name):
    assert joins(as_loss(JOINED[name]), GAIN, X)
    assert_same(as_loss(JOINED[name]), GAIN, X, argnums=(0, 1), max_passes=9)


@pytest.fixture
def optimized():
    """Compiles as a user does."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: x * w + jnp.tanh(x * w).mean(),
        lambda w, x: jax.nn.standardize(x * w, axis=0) * w + w,
    ],
    ids=["shifted", "normalized"],
)
def test_the_gradient_of_a_maximum_does_not_depend_on_how_xla_fuses(layer, axis, optimized):
    def loss_fn(w, x):
        return layer(w, x).max(axis).mean()

    x = X.at[:, 1].set(X[:, 0]).at[4].set(X[0])  # Ties, along both axes.
    assert_same(loss_fn, GAIN.at[1].set(GAIN[0]), x, is_reference_eager=True)


def test_a_softmax_stores_no_copy_for_its_maximum():
    def loss_fn(w, x):
        return jnp.square(jax.nn.softmax(x @ w)).mean()

    split = jax.jit(jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=4)))
    assert not re.search("optimization_barrier|stablehlo.case", split.lower(W, X).as_text())


def test_a_metric_s_squares_around_a_mean_cost_no_pass():
    def loss_fn(w, x):
        y = jnp.tanh(x * w) + jnp.arange(len(x))[:, None, None]
        return y.mean(), jnp.square((y - y.mean()) * (x > 0)).sum()

    (_, squares), _ = assert_same(loss_fn, GAIN, X, has_aux=True)
    np.testing.assert_allclose(squares, loss_fn(GAIN, X)[1], rtol=1e-5)
    split = optimizers.sub_batched(loss_fn, num_sub_batches=4, has_aux=True)
    found = equations(jax.make_jaxpr(split)(GAIN, X))
    assert sum(each.primitive.name == "scan" for each in found) == 1


@pytest.mark.parametrize(
    "name", ["iota along the rows", "a whole reshape", "uniform", "scan of noise", "custom_jvp"]
)
def test_what_needs_no_data_is_made_at_a_piece_s_size(name):
    split = optimizers.sub_batched(lambda w, x: SPLIT[name](x * w).sum(), num_sub_batches=4)
    found = equations(jax.make_jaxpr(jax.grad(split))(GAIN, X))
    # Old JAX makes zeros for the gradient of the batch, which nothing reads.
    made = [x for x in found if len(x.outvars) == 1 and type(x.outvars[0]).__name__ != "DropVar"]
    assert not [each for each in made if {16, 384} & set(each.outvars[0].aval.shape)]


def test_each_query_may_look_up_its_own_group_of_passages():
    def loss_fn(w, queries, passages):
        logits, labels = (queries @ w) @ (passages @ w).T, 4 * jnp.arange(32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    batch = normal(0, 32, 6), normal(1, 128, 6)
    result = jax.jit(optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4))(W, *batch)
    assert distance(result.grads, jax.jit(jax.grad(loss_fn))(W, *batch)) < 1e-5
    # With the queries whole, only the passages are cut, in groups of four.
    assert_same(lambda w, passages: loss_fn(w, batch[0], passages), W, batch[1])


def test_shuffled_data_is_cut_again():
    def loss_fn(w, x):
        y = x[::-1]
        for _ in range(9):
            y = jnp.tanh(y @ w)
        return y.mean()

    assert plan_of(loss_fn, W, X).memory.whole_share < 0.2


def test_a_maximum_of_eight_bits_has_a_neutral_value_without_infinity():
    assert jnp.asarray(neutral("reduce_max", jnp.float8_e4m3fn), jnp.float8_e4m3fn) == -448


def test_half_precision_sums_are_added_in_float32_and_rounded_once():
    def sums(w, x):
        histogram = jnp.zeros(2, x.dtype).at[jnp.int32(x)].add(x)
        return lax.reduce(w * x, np.zeros((), x.dtype), lax.add, (0,)), x @ x, histogram[1]

    # Each sub-batch's sum is 257, which bfloat16 would round to 256.
    ones = jnp.ones(3 * 257, jnp.bfloat16)
    found = optimizers.sub_batched(sums, num_sub_batches=3)(jnp.bfloat16(1), ones)
    assert [(each.dtype, each) for each in found] == [(jnp.bfloat16, 772)] * 3


def test_remat_its_policy_names_constraints_and_scopes_are_kept():
    policy = jax.checkpoint_policies.save_only_these_names("saved")

    def loss_fn(w, x):
        with jax.named_scope("my_layer"):
            layer = jax.checkpoint(
                lambda x: SPLIT["constraint"](SPLIT["name"](x @ w)), policy=policy
            )
            return jnp.sin(layer(x)).mean()

    found = list(
        equations(jax.make_jaxpr(optimizers.sub_batched(loss_fn, num_sub_batches=4))(W, X))
    )
    by_name = {each.primitive.name: each for each in found}
    remat = by_name.get("remat2") or by_name["checkpoint"]
    assert (remat.params["policy"], by_name["name"].params["name"]) == (policy, "saved")
    assert by_name["sharding_constraint"].outvars[0].aval.shape == (4, 4, 6)
    assert "my_layer" in str(remat.source_info.name_stack)
    assert __file__ in {frame.file_name for frame in by_name["sin"].source_info.traceback.frames}


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no such attention.")
@pytest.mark.parametrize("bias", [None, (1, 2, 128, 128), (8, 2, 128, 128)])
def test_cudnn_attention_is_split_without_a_word_from_the_user(monkeypatch, bias):
    """This is traced and not run, as the kernel needs a GPU."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda *_: True)

    def loss_fn(w, x):
        options = {"bias": bias and jnp.zeros(bias, x.dtype), "implementation": "cudnn"}
        return jax.nn.dot_product_attention(x * w, x, x, is_causal=True, **options).mean()

    w, x = jnp.ones(64, jnp.bfloat16), jnp.ones((8, 128, 2, 64), jnp.bfloat16)
    found = equations(
        jax.make_jaxpr(jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=4)))(w, x)
    )
    kernels = [each for each in found if "dot_product_attention" in each.primitive.name]
    assert [each.invars[0].aval.shape[0] for each in kernels] == [2, 2]


@pytest.fixture
def fp8_attention(monkeypatch):
    """JAX's function, with plain arithmetic in place of the two kernels, which need a GPU."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def largest(*arrays):
        return [jnp.abs(x).max(keepdims=True) for x in arrays]

    def forward(q, k, v, descale, *scales, is_training, **_):
        logits = jnp.einsum("btnh,bsnh->bnts", q * descale, k)
        result = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), v)
        return [result, *largest(logits, result), *([logits.max(-1)] if is_training else [])]

    def backward(q, k, v, result, cotangent, statistics, descale, *scales, **_):
        _, pullback = jax.vjp(lambda *xs: forward(*xs, descale, is_training=False)[0], q, k, v)
        grads = pullback(cotangent)
        return [*grads, *largest(*grads, cotangent)]

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    for check in ("check_layout", "check_is_flash_attention_fp8"):
        monkeypatch.setattr(cudnn, check, lambda *_, **__: None)
    for half, kernel in (("fwd", forward), ("bwd", backward)):
        primitive = getattr(cudnn, f"_dot_product_attention_fp8_{half}_p_wrapper")
        mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")
    scales = dict.fromkeys(cudnn.fp8_params_keys, jnp.full((1, 1, 1, 1), 0.5))
    return lambda x, **given: cudnn.dot_product_attention(
        x, x, x, fp8_params=scales | given, use_fp8=True
    )


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no such attention.")
def test_fp8_attention_is_split_and_reports_the_whole_batch_s_maxima(fp8_attention):
    def loss_fn(w, x):
        result, *maxima = fp8_attention((x * w).reshape(16, 4, 2, 3))
        return jnp.sin(result).mean() * maxima[1].sum(), maxima

    def across_rows(w, x):
        return jnp.sin(fp8_attention((x * w).reshape(1, 16, 4, 6))[0]).mean()

    assert not joins(loss_fn, GAIN, X)
    assert_same(loss_fn, GAIN, X, has_aux=True)
    assert joins(across_rows, GAIN, X)


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no such attention.")
def test_fp8_attention_is_joined_where_a_maximum_would_be_summed_as_a_gradient(fp8_attention):
    def loss_fn(weights, x):
        result = fp8_attention((x * weights[0]).reshape(16, 4, 2, 3), amax_dQ=weights[1])[0]
        return jnp.sin(result).mean()

    weights = GAIN, jnp.ones((1, 1, 1, 1))
    assert joins(loss_fn, weights, X)
    assert_same(loss_fn, weights, X)


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has neither call.")
def test_a_call_keeps_what_it_tells_the_compiler():
    def loss_fn(w, x):
        return SPLIT["on the host"](SPLIT["metadata"](x @ w)).mean()

    split = optimizers.sub_batched(loss_fn, num_sub_batches=4)
    calls = {x.primitive.name: x for x in equations(jax.make_jaxpr(split)(W, X))}
    assert calls["compute_on"].params["compute_type"] == "device_host"
    assert dict(calls["xla_metadata_call"].params["xla_metadata"]) == {"group": "one"}
    for name in ("compute_on", "xla_metadata_call"):
        assert (4, 4, 6) in [var.aval.shape for var in calls[name].invars]


DROPPING = [
    "convolutions with each row's kernel",
    "solves with one matrix",
    "conjugate gradients",
    "softmax over the rows",
    *(["a lean forward rule", "metadata", "on the host"] if NEW_JAX else []),
]


@pytest.mark.sample("solves")
@pytest.mark.parametrize("name", DROPPING)
def test_without_a_bad_sub_batch_it_gives_the_smaller_batch_s_gradient(name):
    def loss_fn(w, x):
        return jnp.sin(SPLIT[name](x * w)).mean()

    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4)
    result = jax.jit(grad_fn)(GAIN, X.at[5].set(jnp.nan))
    expected = jax.jit(jax.grad(loss_fn))(GAIN, X[np.arange(16) % 4 != 1])
    assert distance(result.grads, expected) < 1e-5


@pytest.mark.sample("solves")
@pytest.mark.parametrize("name", [*DROPPING, *(["poisson"] if NEW_JAX else [])])
def test_it_runs_on_replicas(name):
    def loss_fn(w, x):
        return jnp.sin(SPLIT[name](x * w)).mean()

    on = mesh((2,), ("x",))
    options = {"num_sub_batches": 2, "axis_name": "x", "mesh": on}
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, **options)
    result = jax.jit(grad_fn)(GAIN, put(X, on, "x"))
    assert distance(result.grads, jax.jit(jax.grad(loss_fn))(GAIN, X)) < 1e-5


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 spells them out.")
@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.logsumexp])
def test_a_softmax_over_the_rows_takes_no_more_passes_than_a_join(function):
    def loss_fn(w, x):
        return jnp.sin(function(x * w, 0)).mean()

    assert optimizers.explain(loss_fn, GAIN, X, num_sub_batches=4).passes == 2


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 draws it in a loop over all rows.")
def test_a_poisson_draw_that_does_not_go_by_position_is_joined():
    with jax.threefry_partitionable(False):
        assert "random_poisson" in joins(as_loss(SPLIT["poisson"]), GAIN, X)
