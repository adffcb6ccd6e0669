import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NEW_JAX, close, count_sums, cpu_jaxpr, equations, kernels_for, same_bits
from jax.experimental import checkify

from paxclip import optimizers


def clip(tree, max_norm, jit=True, **options):
    tx = optimizers.clip_by_global_norm(max_norm, **options)
    clipped, state = (jax.jit(tx.update) if jit else tx.update)(tree, tx.init(tree))
    return clipped, optimizers.metrics(state)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("values", "dtype", "rtol"),
    [
        ([300, 400], jnp.float16, 1e-3),
        ([3e30, 4e30], jnp.bfloat16, 1e-2),
        ([3e19, 4e19], jnp.float32, 1e-6),
        ([1.8e38, 2.4e38], jnp.float32, 1e-6),
    ],
)
def test_large_values_clip_rightly(values, dtype, rtol, jit):
    clipped, metrics = clip(jnp.array(values, dtype), 1.0, jit)
    assert clipped.dtype == dtype
    close(clipped, [0.6, 0.8], rtol)
    close(metrics["clip/norm"], math.hypot(*values), rtol)
    assert metrics["clip/clipped_steps"] == 1


def test_optax_fails_where_the_square_overflows():
    tx, grads = optax.clip_by_global_norm(1.0), jnp.array([3e19, 4e19])
    close(tx.update(grads, tx.init(grads))[0], [0, 0])


@pytest.mark.parametrize("scale", [1e-37, 1e-25, 1.0, 1e25, 4e37])
@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 40, math.inf])
def test_norms_across_the_float_range(p, scale):
    tree = {"a": jnp.array([3 * scale, 0]), "b": jnp.array(-4 * scale, jnp.float32)}
    expected = np.linalg.norm([3, 4], p) * scale
    close(optimizers.global_norm(tree, norm_type=p), expected)
    close(clip(tree, expected / 2, jit=False, norm_type=p)[0]["b"], -2 * scale)


@pytest.mark.parametrize("max_norm", [jnp.zeros(()), 1e-30, 1.0])
@pytest.mark.parametrize("p", [0, 0.5, 1, 2, math.inf])
def test_zeros_stay_zeros(p, max_norm):
    clipped, metrics = clip(jnp.zeros(3), max_norm, jit=False, norm_type=p)
    close(clipped, [0, 0, 0])
    assert (metrics["clip/norm"], metrics["clip/scale"]) == (0, 1)


def test_zeros_that_the_compiler_can_see_are_no_anomaly():
    """The compiler of JAX 0.10 has shown this fault."""
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=4)
    state = jax.jit(lambda state: tx.update(jnp.zeros((16, 16)), state)[1])(
        tx.init(jnp.zeros((16, 16)))
    )
    assert optimizers.metrics(state)["accumulate/sub_batch_norm"] == 0


def test_type_zero_counts_tensors_and_scaling_keeps_the_count():
    tree = [jnp.array([3.0, 0, 2]), jnp.array([0, -6.0]), jnp.zeros(1)]
    clipped, metrics = clip(tree, 1.0, norm_type=0)
    close(clipped[1], [0, -3])
    assert (metrics["clip/norm"], metrics["clip/clipped_norm"]) == (2, 2)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("p", [0.5, 1, 2, "inf"])
def test_non_finite_values_show_in_the_norm(p, bad):
    close(
        optimizers.global_norm([jnp.array([1, bad]), jnp.ones(2)], norm_type=p), bad, equal_nan=True
    )


@pytest.mark.parametrize("scale", [1, 1e30])
def test_complex(scale):
    close(clip(jnp.array([3 + 4j], jnp.complex64) * scale, 1.0)[0], [0.6 + 0.8j])


def test_x64():
    enable = jax.enable_x64 if NEW_JAX else jax.experimental.enable_x64
    with enable(True):
        tree = [jnp.array([3e200, 4e200]), jnp.ones(1, jnp.float32)]
        clipped, metrics = clip(tree, 1.0)
        close(clipped[0], [0.6, 0.8], 1e-14)
        close(metrics["clip/norm"], 5e200, 1e-14)
        assert [x.dtype for x in clipped] == [jnp.float64, jnp.float32]
        close(optimizers.global_norm(jnp.array([3e-200, 4e-200])), 5e-200, 1e-14)
        assert optimizers.global_norm(jnp.ones(2, jnp.float32)).dtype == jnp.float32


@pytest.mark.parametrize("p", [0, 1, 2, 3, math.inf])
def test_what_is_no_gradient_passes_through(p):
    odd = {
        "none": None,
        "masked": optax.MaskedNode(),
        "empty": jnp.zeros((0, 3)),
        "float0": np.zeros(2, jax.dtypes.float0),
        "integer": jnp.array([100]),
    }
    clipped, _ = clip(odd | {"w": jnp.array([2.0])}, 0.5, jit=False, norm_type=p)
    close(clipped.pop("w"), [1.0 if p == 0 else 0.5])
    same_bits(clipped, odd)
    assert jax.tree.structure(clipped) == jax.tree.structure(odd)
    assert clip({}, 1.0, norm_type=p)[1]["clip/norm"] == 0


@pytest.mark.parametrize(
    "tx",
    [
        optimizers.clip_by_global_norm(None, name="n"),
        optimizers.clip_by_global_norm(math.inf, name="n"),
        optimizers.measure_global_norm(name="n"),
    ],
)
def test_measuring_changes_no_bit(tx):
    for values, norm in (([3, -0.0, 4, 1e-42], 5), ([math.inf, 1], math.inf)):
        grads = jnp.array(values, jnp.float32)
        updates, state = jax.jit(tx.update)(grads, tx.init(grads))
        same_bits(updates, grads)
        close(optimizers.metrics(state)["n/norm"], norm)


def test_the_factor_is_one_up_to_the_threshold():
    grads = jnp.array([3.0, 4.0])
    clipped, metrics = clip(grads, 5.0)
    same_bits(clipped, grads)
    assert metrics["clip/clipped_steps"] == 0


def test_per_tensor():
    tx = optimizers.clip_by_tensor_norm(1.0)
    grads = [jnp.array([3e19, 4e19]), jnp.array([0.5])]
    clipped, state = tx.update(grads, tx.init(grads))
    close(clipped, [np.array([0.6, 0.8]), np.array([0.5])])
    close(optimizers.metrics(state)["clip/clipped_norm"], math.hypot(1, 0.5))


def test_error_if_nonfinite():
    tx = optimizers.clip_by_global_norm(1.0, error_if_nonfinite=True)
    good, bad = jnp.ones(2), jnp.array([1, math.nan])
    with pytest.raises(FloatingPointError, match="norm of 'clip' is nan"):
        tx.update(bad, tx.init(bad))
    checked = jax.jit(checkify.checkify(tx.update))
    assert checked(good, tx.init(good))[0].get() is None
    assert "norm of 'clip' is nan" in checked(bad, tx.init(bad))[0].get()
    with pytest.raises(ValueError, match="checkify"):
        jax.jit(tx.update)(good, tx.init(good))


@pytest.mark.parametrize("scale", [1, 1e30])
def test_the_row_sums_for_one_old_cpu_device(scale):
    values = np.float32(np.random.default_rng(0).random((3, 7, 8191)) * scale)
    with kernels_for("cpu"):
        close(optimizers.global_norm(values), np.linalg.norm(np.float64(values)))


def test_the_norm_has_a_gradient():
    close(jax.grad(optimizers.global_norm)(jnp.array([3.0, 4.0])), [0.6, 0.8])


def test_clipping_and_its_metrics_take_one_pass():
    grads = jnp.ones((5, 7))
    tx = optimizers.clip_by_global_norm(1.0, per_variable=True)
    jaxpr = cpu_jaxpr(lambda g: optimizers.metrics(tx.update(g, tx.init(g))[1]), grads)
    assert count_sums(jaxpr, (5, 7)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": -1.0}, "max_norm=-1.0"),
        ({"max_norm": math.nan}, "max_norm=nan"),
        ({"max_norm": "1"}, "max_norm='1'"),
        ({"max_norm": 1, "norm_type": -2}, "norm_type=-2"),
        ({"max_norm": 1, "name": "a/b"}, "name='a/b'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        optimizers.clip_by_global_norm(**options)


def test_the_core_loads_neither_tensorflow_nor_pax():
    code = (
        "import sys; from paxclip.optimizers import *;"
        "print({'tensorflow', 'paxml', 'praxis', 'flax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_overflow_pass_stands_in_a_branch_that_gpus_do_not_flatten():
    """XLA's GPU compiler runs both sides of a two-way branch, and leaves a three-way one alone."""
    jaxpr = cpu_jaxpr(optimizers.global_norm, jnp.ones((5, 7)))
    branches = [e.params["branches"] for e in equations(jaxpr) if e.primitive.name == "cond"]
    assert [[count_sums(branch, (5, 7)) for branch in each] for each in branches] == [[0, 0, 1]]
