"""Usual losses, unchanged, against the big batch."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from helpers import NEW_JAX, anomalies, close, distance, equations
from splitting import assert_same
from usual_losses import (
    BATCH,
    CASES,
    PARAMS,
    assert_big_batch,
    scores,
    spoiled,
    token_mean,
    two_terms,
    without,
)

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate_value_and_grad, sub_batched

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


# Fewer rows would draw other numbers, or need other tiles.
NEED_ALL_ROWS = ("dropout", "dropout from the batch's key", "diffusion", "tiles")


@pytest.mark.sample(
    "two terms",
    "weight decay",
    "fancy",
    "adjacent pairs",
    "halves",
    "groups of",
    "PPO",
    "CLIP",
    "balance",
    "dropout",
    "diffusion",
    "tiles",
)
@pytest.mark.parametrize("name", CASES)
def test_both_entry_points_give_the_big_batch_and_a_dropped_sub_batch_never_happened(name):
    case = CASES[name]
    assert_same(case.loss, PARAMS, case.batch)
    step = jax.jit(accumulate_value_and_grad(case.loss, num_sub_batches=4))
    assert_big_batch(step(PARAMS, case.batch), case.loss, case.batch)
    if not case.joins and name not in NEED_ALL_ROWS:
        result = step(PARAMS, spoiled([case.group_size], batch=case.batch))
        kept = without(1, group_size=case.group_size, batch=case.batch)
        assert_big_batch(result, case.loss, kept)
        assert anomalies(result) == {"nan": 1}


@each_case
def test_the_plan(case):
    """A plan that joins everything is exact too."""
    plan = optimizers.explain(case.loss, PARAMS, case.batch, num_sub_batches=4)
    has_joins = any(each.is_join for each in plan.crossings)
    assert (plan.passes, has_joins, plan.group_size) == case[1:4]
    assert bool(plan.cannot_drop) == case.joins
    assert plan.whole_share < (0.45 if case.joins else 0.05)


@pytest.mark.sample("two terms", "CLIP", "batch norm")
@pytest.mark.slow
@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 reports no temporaries on CPU.")
@each_case
def test_memory_shrinks_with_the_sub_batches(case):
    rows = len(case.batch["x"])
    if case.joins:  # So many sub-batches promise more than a join allows.
        warnings.filterwarnings("ignore", "paxclip: the result is right")

    def described(x, times=1):
        """The array of a wider model, with more rows."""
        shape = [256 if n == 8 else n for n in x.shape]
        if x.ndim and times > 1 and len(x) in (rows, rows // 2):
            shape[0] = len(x) * times
        return jax.ShapeDtypeStruct(shape, x.dtype)

    def deep(params, batch):
        x = batch["x"]
        for _ in range(24 * (case is not CASES["mixup"])):
            x = jnp.tanh(x @ params["hidden"])
        return case.loss(params, batch | {"x": x})

    params = jax.tree.map(described, PARAMS)
    batch = jax.tree.map(lambda x: described(x, 144), case.batch)
    if case is CASES["mixup"]:  # It mixes the model's inputs, and then has one layer.
        params["hidden"], params["out"] = jnp.zeros((256, 2048)), jnp.zeros((2048, 11))

    def temporaries(function):
        return jax.jit(function).lower(params, batch).compile().memory_analysis().temp_size_in_bytes

    most = temporaries(jax.grad(deep)) * (0.6 if case.joins else 0.15)
    assert temporaries(jax.grad(sub_batched(deep, num_sub_batches=36))) < most
    assert temporaries(accumulate_value_and_grad(deep, num_sub_batches=36)) < most


@pytest.mark.parametrize(
    "loss_fn", [token_mean, two_terms, CASES["PPO"].loss, CASES["dropout"].loss]
)
def test_a_sum_of_means_has_the_big_batch_s_matrix_products(loss_fn):
    def products(function):
        found = equations(jax.make_jaxpr(function)(PARAMS, BATCH))
        return sum(each.primitive.name == "dot_general" for each in found)

    wanted = products(jax.value_and_grad(loss_fn))
    assert products(jax.value_and_grad(sub_batched(loss_fn, num_sub_batches=4))) == wanted
    assert products(accumulate_value_and_grad(loss_fn, num_sub_batches=4)) == wanted


def test_a_clamped_divisor_with_empty_sub_batches():
    def clamped(params, batch):
        divisor = jnp.maximum(batch["mask"].sum(), 1)
        return Loss(-scores(params, batch).sum() / divisor, weight=divisor)

    step = jax.jit(accumulate_value_and_grad(clamped, num_sub_batches=4))
    batch = BATCH | {"mask": BATCH["mask"].at[::2].set(0)}
    result = step(PARAMS, batch)
    assert distance(result.grads, jax.grad(token_mean)(PARAMS, batch)) < 1e-5
    assert result.weight == batch["mask"].sum()
    assert step(PARAMS, BATCH | {"mask": 0 * BATCH["mask"]}).weight == 0


def test_several_arguments_keywords_and_a_metric_with_its_own_divisor():
    def loss_fn(params, x, ids, *, mask, labels, power=1):
        each = scores(params, {"x": x, "ids": ids, "mask": mask, "labels": labels})
        is_long = mask.sum(1) > 3
        metrics = {"long": (each * is_long).sum() / is_long.sum(), "rows": len(x), "each": each}
        return -(each**power).sum() / mask.sum(), metrics | {"spread": each.std()}

    args, kwargs = (PARAMS, BATCH["x"], BATCH["ids"]), {k: BATCH[k] for k in ("mask", "labels")}
    (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(*args, **kwargs, power=3)
    split = sub_batched(loss_fn, num_sub_batches=4, has_aux=True, max_passes=1)
    found = jax.value_and_grad(split, has_aux=True)(*args, **kwargs, power=3)
    result = accumulate_value_and_grad(loss_fn, num_sub_batches=4, max_passes=1)(
        *args, **kwargs, power=3
    )
    for own_values, own_grads in (found, ((result.loss, result.aux), result.grads)):
        close(own_values, (loss, aux), 1e-5)
        assert distance(own_grads, grads) < 1e-5


def test_a_batch_of_keywords_alone():
    result = accumulate_value_and_grad(lambda p, **b: token_mean(p, b), num_sub_batches=4)(
        PARAMS, **BATCH
    )
    assert distance(result.grads, jax.grad(token_mean)(PARAMS, BATCH)) < 1e-5


def test_a_loss_may_leave_rows_unread():
    def first_half(w, x):
        return jnp.sum(w * x[: len(x) // 2])

    assert accumulate_value_and_grad(first_half, num_sub_batches=4)(1.0, jnp.arange(8.0)).grads == 6


def test_an_error_of_the_loss_s_own_stays_as_it_is():
    with pytest.raises(KeyError, match="missing"):
        accumulate_value_and_grad(lambda w, b: b["missing"], num_sub_batches=4)(1.0, BATCH)
