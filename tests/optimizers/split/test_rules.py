"""Each rule gives the whole batch's value and gradient, and declines where it must."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NEW_JAX, distance, equations
from jax import lax
from operations import JOINED, SPLIT, W, X
from splitting import assert_same, joins, normal, plan_of

from paxclip import optimizers
from paxclip.optimizers._split.rules.reductions import neutral


def as_loss(operation):
    """Gives each element of the result a weight of its own, so that any disorder shows."""

    def loss_fn(w, x):
        y = operation(x * w)
        return jnp.sum(jnp.sin(y) * normal(9, *y.shape)) + 99

    return loss_fn


GAIN = 1 + normal(8, 4, 6) / 9


@pytest.mark.parametrize("name", SPLIT)
def test_it_is_split(name):
    assert joins(as_loss(SPLIT[name]), GAIN, X) == set()
    assert_same(as_loss(SPLIT[name]), GAIN, X, argnums=(0, 1), max_passes=9)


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
