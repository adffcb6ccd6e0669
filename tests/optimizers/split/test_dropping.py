"""A split loss without its bad sub-batches is the big batch without their rows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    NEW_JAX,
    UNCHECKED,
    anomalies,
    assert_no_step,
    close,
    devices,
    distance,
    mesh,
    same_bits,
    shard_map,
)
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from usual_losses import (
    BATCH,
    CASES,
    PARAMS,
    assert_big_batch,
    hidden,
    row_mean,
    scores,
    spoiled,
    token_mean,
    token_sum,
    without,
)

from paxclip import optimizers
from paxclip.optimizers import Guard, Loss, accumulate_value_and_grad

pytestmark = pytest.mark.slow


def run(loss_fn, batch, **options):
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, **options)
    return jax.jit(lambda batch: grad_fn(PARAMS, batch, state=grad_fn.init(PARAMS)))(batch)


def by_ones(p, b):
    return scores(p, b).sum() / jnp.ones(len(b["x"])).sum()


def by_python(p, b):
    rows = len(b["x"])
    return scores(p, b).sum() * (1 / rows) + jnp.sum(scores(p, b) / (rows - 1)) / rows**0.5


def in_a_scan(p, b):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ p["hidden"]), h.mean()), b["x"], None, 2)[
        1
    ].sum()


@pytest.mark.parametrize("loss_fn", [by_ones, by_python, in_a_scan])
def test_the_number_of_rows_shrinks_however_the_loss_comes_by_it(loss_fn):
    result = run(loss_fn, spoiled([1]))
    assert_big_batch(result, loss_fn, without(1))
    assert anomalies(result) == {"nan": 1}


@pytest.mark.parametrize(
    ("name", "field"), [("PPO", "reward"), ("a mean over tokens", "mask"), ("batch norm", "x")]
)
def test_a_nan_that_reaches_every_sub_batch_is_blamed_on_its_own(name, field):
    result = run(CASES[name].loss, spoiled([1, 6], field), guard=optimizers.name_culprit())
    assert_big_batch(result, CASES[name].loss, without(1, 2))
    assert sum(anomalies(result).values()) == 2
    assert optimizers.last_anomaly(result.state).sub_batch == 3


def test_a_nan_on_the_way_back_through_batch_norm_is_blamed_on_its_own():
    def loss_fn(p, b):
        h = hidden(p, b)
        return jnp.sqrt(jnp.square((h - h.mean(0)).sum((1, 2))) * b["reward"] ** 2).mean()

    result = run(loss_fn, spoiled([2], "reward", 0))
    assert_big_batch(result, loss_fn, without(2))
    assert anomalies(result) == {"nan": 1}


def test_an_outlier_is_dropped_by_its_norm():
    loss_fn = CASES["two terms"].loss
    result = run(loss_fn, spoiled([3], "reward", 1e5), max_sub_batch_norm=99)
    assert_big_batch(result, loss_fn, without(3))
    assert anomalies(result) == {"threshold": 1}


def test_rows_keep_their_draws():
    def loss_fn(p, b, kept=slice(None)):
        key, rows = jax.random.key(0), len(b["x"])
        by_number = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))
        weights = jax.vmap(jax.random.uniform)(jax.random.split(key, rows))
        weights += jax.random.uniform(key, (rows,)) + jax.vmap(jax.random.uniform)(by_number)
        return (scores(p, b) * weights)[kept].mean()

    assert_big_batch(
        run(loss_fn, spoiled([1])), lambda p, b: loss_fn(p, b, np.arange(16) % 4 != 1), BATCH
    )


def test_metrics_and_state_are_those_of_the_kept_rows_and_a_skip_leaves_the_state():
    def loss_fn(p, b, mutable):
        each = scores(p, b)
        aux = {"rows": len(each), "best": each.max(), "spread": each.std()}
        aux["squares"] = jnp.sum(jnp.square(each - each.mean()))
        return Loss(each.mean(), b["mask"].sum(), aux, each, 0.9 * mutable + b["x"].mean(0))

    def step(batch, **options):
        grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, **options)
        return jax.jit(grad_fn)(PARAMS, batch, mutable=jnp.ones(8))

    result, wanted = step(spoiled([1])), loss_fn(PARAMS, without(1), jnp.ones(8))
    close(
        (result.aux, result.mutable, result.weight),
        (wanted.aux, wanted.mutable, wanted.weight),
        1e-5,
    )
    close(np.delete(result.per_example, 1), np.delete(scores(PARAMS, BATCH), 1), 1e-5)
    skipped = step(spoiled([1]), on_anomaly="skip_window")
    assert_no_step(skipped)
    same_bits(skipped.mutable, jnp.ones(8))


def test_per_example_outputs_that_mix_rows_cost_the_step():
    def loss_fn(p, b):
        return Loss(row_mean(p, b), per_example=jnp.argsort(b["reward"]))

    assert_no_step(run(loss_fn, spoiled([1])))


@pytest.mark.parametrize(
    ("loss_fn", "why"),
    [
        (CASES["CLIP"].loss, "joins rows at .*usual_losses.py"),
        (lambda p, b: scores(p, b).reshape(16).mean(), "takes no other number of rows"),
        (lambda p, b: scores(p, b) @ jnp.arange(len(b["x"])), "numbers at .*test_dropping.py"),
        (lambda p, b: scores(p, b).sum() / jnp.eye(len(b["x"])).sum(), "counts on all rows"),
        (lambda p, b: (row_mean(p, b) / 3) ** len(b["x"]), "changes with the number of rows at"),
    ],
)
def test_where_rows_cannot_be_left_out_an_anomaly_costs_the_step(loss_fn, why):
    assert re.search(why, optimizers.explain(loss_fn, PARAMS, BATCH, num_sub_batches=4).cannot_drop)
    grad_fn = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))
    assert_big_batch(grad_fn(PARAMS, BATCH), loss_fn, BATCH)
    assert_no_step(result := grad_fn(PARAMS, spoiled([1])))
    assert (anomalies(result), np.isnan(result.loss)) == ({"nan": 1}, True)


def test_explain_says_how_many_sub_batches_a_step_needs():
    def loss_fn(p, b):
        return row_mean(p, b) + (token_mean(p, b) if len(b["x"]) > 9 else 0)

    plan = optimizers.explain(loss_fn, PARAMS, BATCH, num_sub_batches=4)
    assert (plan.cannot_drop, plan.fewest) == (None, 3)
    assert re.search("needs 3 sound ones, as the loss changes .*py:", str(plan))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "length"), [(2, 2), (6, 6), (21, 7), (3000, 3), (3000, 1000)])
def test_usual_constants_hold_on_fewer_rows(rows, length, dtype):
    def loss_fn(w, x):
        y, n = x * w, len(x)
        return y.mean() + y.var(ddof=1) + y.sum() * (1 / n) + y.sum() / n**0.5

    x = jnp.ones((rows, 3), dtype)
    assert not optimizers.explain(loss_fn, x[0], x, num_sub_batches=length).cannot_drop


def test_tiles_are_not_dropped_from_under_their_labels():
    def loss_fn(p, b):
        pooled = jax.ops.segment_sum(jnp.tanh(b["x"] @ p["hidden"]), b["owner"], 3)
        return jnp.square(pooled.sum(1) - b["labels"]).mean()

    batch = {"x": BATCH["x"], "owner": jnp.arange(16) % 3, "labels": jnp.arange(3.0)}
    assert_big_batch(run(loss_fn, batch), loss_fn, batch)
    assert_no_step(run(loss_fn, spoiled([1], batch=batch)))


def test_a_nan_that_the_loss_masks_after_a_join_is_no_anomaly():
    def loss_fn(p, b):
        labels = jnp.sort(b["reward"])
        return jnp.square(jnp.sort(scores(p, b)) - jnp.where(jnp.isnan(labels), 0, labels)).mean()

    assert_big_batch(run(loss_fn, batch := spoiled([1], "reward")), loss_fn, batch)


def test_padding_is_no_anomaly_whatever_it_holds_and_a_row_without_tokens_still_counts():
    empty = spoiled(range(1, 16, 4), "mask", 0)
    result = run(token_mean, spoiled([1], batch=empty))
    assert_big_batch(result, token_mean, without(1))
    assert (anomalies(result), result.weight) == ({}, empty["mask"].sum())
    both = CASES["two terms"].loss
    assert_big_batch(run(lambda p, b: Loss(both(p, b), b["mask"].sum()), empty), both, empty)
    result = run(token_mean, spoiled(range(16), "mask", 0))
    assert_no_step(result)
    assert anomalies(result) == {}


def test_padding_that_holds_a_nan_costs_the_step_where_rows_cannot_be_left_out():
    def loss_fn(p, b):
        return scores(p, b).reshape(16).sum() / b["mask"].sum()

    result = run(loss_fn, spoiled([1], batch=spoiled(range(1, 16, 4), "mask", 0)))
    assert_no_step(result)
    assert anomalies(result) == {"nan": 1}


class Log(Guard):
    def init(self):
        return {"_seen": jnp.zeros((4, 3)), "count": jnp.zeros((), jnp.int32)}

    def record_sub_batch(self, state, sample):
        seen = state["_seen"].at[state["count"]].set([sample.loss, sample.weight, sample.norm])
        return {"_seen": seen, "count": state["count"] + 1}


@pytest.mark.parametrize("loss_fn", [token_mean, token_sum, row_mean])
def test_guards_see_each_sub_batch_s_own_loss_weight_and_norm_once(loss_fn):
    seen = run(loss_fn, spoiled([3]), guard=Log()).state.stages["guard"]
    assert seen["count"] == 4
    for index in range(3):
        own = jax.tree.map(lambda x, index=index: x[index::4], BATCH)
        loss, grads = jax.value_and_grad(loss_fn)(PARAMS, own)
        weight = own["mask"].sum() if loss_fn is token_mean else 1
        close(seen["_seen"][index], [loss, weight, optimizers.global_norm(grads)], 1e-5)


def test_guards_see_a_share_scaled_to_the_window_where_there_are_two_divisors():
    loss_fn = CASES["two terms"].loss
    losses, weights, norms = run(loss_fn, BATCH, guard=Log()).state.stages["guard"]["_seen"].T
    loss, grads = jax.value_and_grad(loss_fn)(PARAMS, BATCH)
    close([losses.mean(), weights.sum()], [loss, 4], 1e-5)
    assert 1 < norms.mean() / optimizers.global_norm(grads) < 3


def test_guards_see_the_gradient_of_a_model_that_runs_whole():
    def loss_fn(p, b):
        return jnp.square(
            jnp.sort(jnp.tanh(b["x"][:, 0] * 0) + p["scale"] * 0) + 1e3 * p["scale"]
        ).mean()

    assert_no_step(run(loss_fn, BATCH, max_sub_batch_norm=99))


def test_one_sub_batch_weighs_by_the_count_and_takes_any_loss_in_one_pass():
    one = accumulate_value_and_grad(token_mean, num_sub_batches=1)(PARAMS, BATCH)
    assert one.weight == BATCH["mask"].sum()
    loss_fn = CASES["the worst row"].loss
    result = accumulate_value_and_grad(loss_fn, num_sub_batches=1, max_passes=1)(PARAMS, BATCH)
    assert_big_batch(result, loss_fn, BATCH)


def test_a_window_is_run_again_only_for_an_anomaly_and_a_print_happens_once():
    passes, printed = [], []

    @optimizers.row_wise
    def counted(x):
        return jax.pure_callback(
            lambda x: passes.append(0) or x, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )

    def loss_fn(p, b):
        loss = token_mean(p, b | {"x": counted(b["x"])})
        jax.debug.callback(printed.append, loss)
        return loss

    found = []
    for batch, policy in [
        (BATCH, "drop"),
        (spoiled([0, 2]), "skip_window"),
        (spoiled([0, 2]), "drop"),
    ]:
        result = jax.block_until_ready(run(loss_fn, batch, on_anomaly=policy))
        jax.effects_barrier()
        found.append(len(passes))
    assert (np.diff([0, *found]).tolist(), len(printed)) == ([4, 4, 8], 3)
    close(printed[-1], result.loss)


def test_the_gradient_can_be_differentiated_again():
    def loss_fn(w, x):
        return jnp.var(jax.nn.softplus(x @ w)) + jnp.mean(x[:, 0] * w.sum())

    w, x = jnp.ones(8) / 3, BATCH["x"].at[2, 0].set(1e3)
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, max_sub_batch_norm=99)
    found = jax.jit(jax.jacrev(lambda w: grad_fn(w, x).grads))(w)
    assert distance(found, jax.hessian(loss_fn)(w, without(2)["x"])) < 1e-5


def test_members_of_a_vmap_have_their_own_verdicts_under_checkify():
    grad_fn = accumulate_value_and_grad(lambda w, x: jnp.mean(w * x), num_sub_batches=2)
    mapped = jax.vmap(lambda x: grad_fn(1.0, x).grads)
    _, grads = jax.jit(checkify.checkify(mapped, checkify.index_checks))(
        jnp.array([[np.nan, 3], [1, 3]])
    )
    close(grads, [3, 2])


def on_replicas(layout, loss_fn, batch):
    """Two replicas, or two by two on a mesh."""
    if layout == "pmap":
        grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, axis_name="x")
        split = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
        result = jax.pmap(grad_fn, "x", in_axes=(None, 0), devices=devices(2))(PARAMS, split)
        return jax.tree.map(lambda x: np.asarray(x)[1], result)
    on = mesh((2, 2), ("x", "y"))
    options = {"axis_name": "x"} if layout == "shard_map" else {}
    options |= {"axis_name": "x", "mesh": on} if "locally" in layout else {}
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, **options)
    if layout == "shard_map":
        return jax.jit(
            shard_map(grad_fn, mesh=on, in_specs=(P(), P("x")), out_specs=P(), **UNCHECKED)
        )(PARAMS, batch)
    given = jax.device_put((PARAMS, batch), (NamedSharding(on, P()), NamedSharding(on, P("x"))))
    with jax.set_mesh(on) if NEW_JAX else on:
        return jax.device_get(jax.jit(grad_fn)(*given))


LAYOUTS = ["pmap", "shard_map", "automatic", "automatic, locally"]


@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["batch norm", "PPO", "adjacent pairs", "the worst row"])
def test_totals_span_the_replicas(name, layout):
    case = CASES[name]
    result = on_replicas(layout, case.loss, spoiled([8 + case.group_size]))
    assert_big_batch(result, case.loss, without(1, group_size=case.group_size))


@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["CLIP", "dropout", "mixup", "fancy indexing"])
def test_joins_and_draws_span_the_replicas(name, layout):
    assert_big_batch(on_replicas(layout, CASES[name].loss, BATCH), CASES[name].loss, BATCH)


@pytest.mark.parametrize("layout", ["pmap", "shard_map"])
def test_halves_stay_paired_on_each_replica(layout):
    case = CASES["halves"]

    def each_by_itself(p, b):
        halves = [jax.tree.map(lambda x, n=n: jnp.split(x, 2)[n], b) for n in range(2)]
        return sum(case.loss(p, half) for half in halves) / 2

    assert_big_batch(on_replicas(layout, case.loss, case.batch), each_by_itself, case.batch)


def two_views(p, b):
    both = jnp.concatenate([scores(p, b), hidden(p, b).sum((1, 2))])
    return jnp.square(both[1:] - both[:-1]).mean() + (both * jnp.arange(len(both))).mean()


@pytest.mark.sample("pmap")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_views_of_the_rows_keep_the_batch_s_order(layout):
    if layout == "automatic" and not NEW_JAX:
        pytest.skip("Old XLA gets this loss's concatenation wrong on this mesh, split or not.")
    assert_big_batch(on_replicas(layout, two_views, BATCH), two_views, BATCH)


def by_segments(p, b, count=None, merge=lambda sums: sums):
    sums = jax.ops.segment_sum(scores(p, b), b["ids"][:, 0] % 4, count or len(b["x"]))
    return jnp.square(merge(sums)).sum()


def by_gated_segments(p, b):
    return by_segments(p, b | {"ids": jnp.where(scores(p, b)[:, None] > 0, b["ids"], 0)}, 4)


def test_segments_span_the_replicas_where_a_collective_says_so_or_only_a_metric_reads_them():
    def summed(p, b):
        return by_segments(p, b, 4, lambda sums: jax.lax.psum(sums, "x"))

    assert_big_batch(on_replicas("pmap", summed, BATCH), by_segments, BATCH)
    result = on_replicas("pmap", lambda p, b: (row_mean(p, b), by_segments(p, b, 4)), BATCH)
    close(result.aux, by_segments(PARAMS, BATCH), 1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (by_segments, "for those of rows or segments"),
        (lambda p, b: by_segments(p, b, 4), "for those of rows or segments"),
        (by_gated_segments, "for those of rows or segments"),
        (lambda p, b: scores(p, b) @ (jnp.arange(len(b["x"])) < b["ids"][:, 0]), "those of rows"),
        (lambda p, b: Loss(row_mean(p, b), aux=by_segments(p, b)), "of rows or segments"),
        (lambda p, b: CASES["halves"].loss(p, b) + two_views(p, b), "cannot keep their order"),
        (lambda p, b: scores(p, b)[:8].mean(), "cannot keep their order"),
    ],
)
def test_a_loss_that_needs_an_order_which_replicas_lack_is_refused(loss_fn, message):
    with pytest.raises(ValueError, match=f"{message}.*exact=False") as raised:
        on_replicas("pmap", loss_fn, BATCH)
    assert re.search(r"\.py:\d+", str(raised.value))


@pytest.mark.parametrize("layout", ["pmap", "shard_map"])
def test_a_loss_with_its_own_collectives_keeps_them(layout):
    def loss_fn(p, b, mean=lambda x: jax.lax.pmean(x, "x")):
        h = hidden(p, b)
        total = jnp.square(h - mean(h.mean(0))).sum(2) * b["mask"]
        return mean(total.sum()) / mean(b["mask"].sum())

    result = on_replicas(layout, loss_fn, spoiled([9]))
    assert_big_batch(result, lambda p, b: loss_fn(p, b, lambda x: x), without(1))
