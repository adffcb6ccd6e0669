"""A solver that is mapped over the rows takes a sub-batch's memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, distance
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg
from splitting import normal

from paxclip import optimizers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 reports no temporaries on CPU."),
]
LENGTH = 8
WEIGHTS = np.float64(normal(0, 16, 64)) / 4, np.float64(normal(1, 64, 16)) / 8
BATCH = np.float64(normal(2, 256, 16))


@pytest.fixture(autouse=True)
def in_float64():
    """In float32, rounding steers the step sizes, and it varies with a product's number of rows."""
    with jax.enable_x64(True):
        yield


def field(weights, y):
    return jnp.tanh(y @ weights[0]) @ weights[1]


def matrix(weights, y):
    factor = weights[0] * jnp.tanh(y @ weights[0])
    return factor @ factor.T + jnp.eye(len(y))


def by_diffrax(weights, y):
    """With adaptive steps, and the default adjoint."""
    diffrax = pytest.importorskip("diffrax")
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, weights: field(weights, y)),
        diffrax.Tsit5(),
        t0=0.0,
        t1=1.0,
        dt0=0.1,
        y0=y,
        args=weights,
        saveat=diffrax.SaveAt(ts=jnp.array([0.5, 1.0])),
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-5),
    ).ys


def by_equinox(weights, y):
    """The loop that diffrax is built on. Each row takes its own number of steps."""
    internal = pytest.importorskip("equinox.internal")

    def step(carry):
        time, y = carry
        return time + 0.1 + jnp.abs(y[0]) / 4, y + field(weights, y) / 9

    options = {"max_steps": 16, "kind": "checkpointed"}
    return internal.while_loop(lambda carry: carry[0] < 1, step, (jnp.zeros(()), y), **options)[1]


SOLVERS = {
    "diffrax": by_diffrax,
    "equinox": by_equinox,
    "odeint": lambda w, y: odeint(lambda y, t, w: field(w, y), y, jnp.arange(2.0), w, rtol=1e-4),
    "cg": lambda w, y: cg(matrix(w, y), y)[0],
    "solve": lambda w, y: jnp.linalg.solve(matrix(w, y), y),
    "slogdet": lambda w, y: jnp.linalg.slogdet(matrix(w, y))[1],
}
MARKED = ("diffrax", "equinox")
"""Their loops run until the last row is done, and no rule shows that the others stay unchanged."""


def as_loss(solve):
    return lambda weights, x: jnp.square(jax.vmap(solve, (None, 0))(weights, x)).mean()


def test_the_warning_names_the_function_to_mark():
    explanation = optimizers.explain(as_loss(by_equinox), WEIGHTS, BATCH, num_sub_batches=LENGTH)
    assert re.search("by_equinox .* `@optimizers.row_wise`", explanation.warning)


@pytest.mark.sample("equinox")
@pytest.mark.parametrize("name", SOLVERS)
def test_it_gives_the_big_batch_s_gradient_in_a_scan_s_memory(name):
    loss_fn = as_loss(optimizers.row_wise(SOLVERS[name]) if name in MARKED else SOLVERS[name])

    def by_scan(weights, x):
        def add(total, rows):
            return jax.tree.map(jnp.add, total, jax.grad(loss_fn)(weights, rows)), None

        zeros = jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.scan(add, zeros, x.reshape(LENGTH, -1, x.shape[1]))[0]

    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=LENGTH)
    functions = (lambda *args: grad_fn(*args).grads, by_scan, jax.grad(loss_fn))
    split, _, big = programs = [jax.jit(x).lower(WEIGHTS, BATCH).compile() for x in functions]
    ours, of_scan, of_big = (x.memory_analysis().temp_size_in_bytes for x in programs)
    assert distance(split(WEIGHTS, BATCH), big(WEIGHTS, BATCH)) < 1e-5
    assert ours <= 1.15 * of_scan < of_big / 4
