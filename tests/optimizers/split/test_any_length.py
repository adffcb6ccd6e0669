"""Where K does not divide the rows, neighbouring pieces run as one, and the last run is shorter."""

import jax
import jax.numpy as jnp
import pytest
from helpers import NEW_JAX, distance, mesh, put
from operations import GAIN, JOINED, SPLIT, WITH_LOOPS, X, as_loss
from splitting import assert_same, merging, normal, plan_of
from traffic import sent

from paxclip.optimizers import choose_num_sub_batches, explain, row_wise, sub_batched

W = normal(0, 5, 3)


def loss_fn(w, x):
    """It has dropout, batch norm, a maximum and a join."""
    h = jax.nn.standardize(x @ w, 0) * jax.random.bernoulli(jax.random.key(0), 0.8, (len(x), 3))
    return jnp.tanh(h).mean() + h.max() + jnp.sort(h[:, 0])[3], {"rows": h, "least": h.min(0)}


@pytest.mark.parametrize(
    ("rows", "asked", "runs"),
    [(127, 8, 8), (8191, 16, 16), (34, 8, 9), (13, 8, 13), (20, 16, 20), (24, 5, 6), (3, 8, 3)],
)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_about_as_many_sub_batches_run_as_were_asked_for(rows, asked, runs):
    plan = explain(lambda w, x: (x @ w).mean(), W, normal(1, rows, 5), num_sub_batches=asked)
    assert plan.num_sub_batches == runs


@pytest.mark.parametrize(("rows", "asked"), [(127, 8), (34, 8), (13, 4)])
def test_the_result_is_the_big_batch_s(rows, asked):
    x = normal(1, rows, 5)
    assert plan_of(loss_fn, W, x, length=asked).layout.width > 1
    assert_same(loss_fn, W, x, length=asked, argnums=(0, 1), has_aux=True)


OPERATIONS = {name: x for name, x in (SPLIT | JOINED).items() if name not in WITH_LOOPS}


@pytest.mark.parametrize("at", range(0, len(OPERATIONS), 12), ids="from {} on".format)
@pytest.mark.sample("from 0 on", "from 48 on")
def test_every_rule_runs_on_merged_pieces(at):
    for operation in list(OPERATIONS.values())[at : at + 12]:
        with merging():
            given = as_loss(operation), GAIN, X
            assert_same(*given, argnums=(0, 1), max_passes=9)


def test_a_function_that_is_traced_at_a_piece_s_size_keeps_that_size():
    @row_wise
    def on_host(x):
        return jax.pure_callback(abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def loss(w, x):
        return jnp.tanh(on_host(x) @ w).mean()

    assert explain(loss, W, normal(1, 26, 5), num_sub_batches=4).num_sub_batches == 13
    assert_same(loss, W, normal(1, 26, 5))


def test_replicas_keep_their_rows_and_exchange_once():
    on, w = mesh((2,), ("x",)), normal(0, 5, 4096)
    x = put(normal(1, 26, 5), on, "x")

    def loss(w, x):
        return jnp.tanh(x @ w).mean()

    step = jax.jit(jax.grad(sub_batched(loss, num_sub_batches=4, axis_name="x", mesh=on)))
    assert distance(step(w, x), jax.grad(loss)(w, x)) < 1e-5
    assert sent(step.lower(w, x).compile().as_text()) < 1.01 * w.nbytes


@pytest.mark.skipif(not NEW_JAX, reason="Old JAX reports no temporaries on a CPU.")
def test_the_choice_of_k_is_not_held_to_divisors():
    def make_step(k):
        return jax.jit(
            jax.grad(sub_batched(lambda w, x: jnp.sort(x @ w)[:, 9].mean(), num_sub_batches=k))
        )

    w, x = normal(0, 5, 4096), normal(1, 127, 5)
    needs = make_step(1).lower(w, x).compile().memory_analysis().temp_size_in_bytes
    assert 4 <= choose_num_sub_batches(make_step, w, x, memory_limit=needs / 3) <= 12
