"""Each platform has its own way to measure a norm. All of them run here, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, equations, kernels_for

from paxclip import optimizers

# Small and large leaves, alone and alike, in no order. 65537 is prime, so it has no rows.
SHAPES = [(), (3, 5), (2, 40000), (0, 3), (65537,), (3, 5), (), (2, 40000), (65537,), (300, 300)]


@pytest.fixture(scope="module", autouse=True, params=["cpu", "cuda", "tpu"])
def platform(request):
    with kernels_for(request.param):
        yield request.param


class Parts(optimizers.Guard):
    def init(self):
        return {"_norms": jnp.zeros(len(SHAPES) + 6)}

    def record_sub_batch(self, state, sample):
        return {"_norms": sample.part_norms}


def test_each_layer_s_norm_across_the_float_range(platform):
    generator = np.random.default_rng(0)
    units = {f"v{i}": generator.uniform(1, 2, shape) * (-1) ** i for i, shape in enumerate(SHAPES)}
    if platform == "cuda":  # A GPU adds in a tree. A CPU adds its long sums exactly only for these.
        units = jax.tree.map(np.round, units)
    stacked = ["v1", "v2", "v5", "v7"]
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1, guard=Parts(), stacked=stacked)
    update = jax.jit(lambda grads: tx.update(grads, tx.init(grads))[1])
    for scale in 2.0 ** np.array([-123, -100, -63, -47, 0, 53, 63, 116]):
        grads = {name: np.float32(unit * scale) for name, unit in units.items()}
        layers = [x for k, v in grads.items() for x in (v if k in stacked else [v])]
        wanted, state = np.array([np.linalg.norm(np.float64(x)) for x in layers]), update(grads)
        close(state.ledger.stages["guard"]["_norms"], wanted, 3e-6)
        close(optimizers.metrics(state)["accumulate/sub_batch_norm"], np.linalg.norm(wanted), 3e-6)


def test_the_same_inside_one_step_where_each_variable_is_measured_as_it_comes():
    units = {f"v{i}": np.full(shape, 2.0**i) for i, shape in enumerate(SHAPES)}
    stacked, params = ["v1", "v2", "v5", "v7"], jax.tree.map(jnp.zeros_like, units)

    def loss_fn(params, scales):
        return sum(jnp.sum(params[name] * unit) for name, unit in units.items()) * scales.mean()

    options = {"num_sub_batches": 2, "guard": Parts(), "stacked": stacked}
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, exact=False, **options)
    step = jax.jit(lambda scales: grad_fn(params, scales, state=grad_fn.init(params)).state)
    layers = [x for name, unit in units.items() for x in (unit if name in stacked else [unit])]
    for scale in 2.0 ** np.array([-100, 0, 63, 105]):
        found = step(np.full(2, scale, np.float32)).stages["guard"]["_norms"]
        close(found, [np.linalg.norm(each) * scale for each in layers], 3e-6)


@pytest.mark.parametrize("shape", [(2,), (70000,)])
def test_many_alike_leaves_keep_their_order(shape):
    count = 34 if shape == (2,) else 10
    grads = {f"v{i:02}": jnp.zeros(shape).at[1].set(i) for i in range(count)}
    tx = optimizers.measure_global_norm(per_variable=True)
    found = optimizers.metrics(jax.jit(tx.update)(grads, tx.init(grads))[1])
    assert [found[f"measure/variables/{name}"] for name in grads] == list(range(count))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_element_shows(bad):
    close(
        optimizers.global_norm([jnp.array([1, bad]), jnp.full(2, 1e30)]), abs(bad), equal_nan=True
    )


@pytest.mark.parametrize("scale", [1, 1e15])
def test_the_derivative_of_a_norm(scale):
    tree = [jnp.array([3.0, -4.0]) * scale, jnp.array(0.0) + 0]
    close(jax.jit(jax.grad(optimizers.global_norm))(tree)[0], [0.6, -0.8])


@pytest.mark.parametrize("guard", [None, optimizers.noise_scale()])
def test_a_gpu_s_call_has_one_branch_and_no_loop(guard, platform):
    groups = optimizers.clip_by_group([optimizers.ClipGroup(name="a", patterns="a")], rest="b")
    tx = optimizers.accumulate(optax.chain(groups, optax.adam(1)), num_sub_batches=2, guard=guard)
    grads = {"a": jnp.ones(2), "b": jnp.ones(3)}
    jaxpr = jax.make_jaxpr(lambda g: optimizers.apply_gradients(tx, g, tx.init(g), g))(grads)
    control = [e.primitive.name for e in equations(jaxpr) if e.primitive.name in ("cond", "while")]
    assert control == ["cond"] if platform == "cuda" else control.count("while") == 1
