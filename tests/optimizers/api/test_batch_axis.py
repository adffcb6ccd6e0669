"""Data whose rows are not first."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from costly import shaped
from helpers import (
    NEW_JAX,
    UNCHECKED,
    close,
    collectives,
    distance,
    explicit_mesh,
    mesh,
    shard_map,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import integers, normal

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate_value_and_grad, explain, sub_batched

new_jax = pytest.mark.skipif(not NEW_JAX, reason="Old JAX has no explicit meshes, and no memory.")
W = normal(0, 3, 3)
# The time is as long as a sub-batch's rows at K=4, and as a replica's sub-batch's at K=2.
X, LABELS = normal(1, 4, 16, 3), integers(2, 3, 16)
BY_TIME = P(None, "x")


def states(w, x):
    def step(h, inputs):
        h = jnp.tanh(jnp.tanh(h @ w) @ w + inputs @ w)
        return h, h

    return jax.lax.scan(step, 0 * x[0], x)[1]


def classified(w, x, labels):
    return optax.softmax_cross_entropy(states(w, x)[-1], jax.nn.one_hot(labels, len(w))).mean()


def of_pair(w, batch):
    return classified(w, *batch)


def with_outputs(w, x, labels):
    h = states(w, x)
    return Loss(classified(w, x, labels), per_example={"all": h, "last": h[-1], "labels": labels})


def assert_big_batch(result, x=X, labels=LABELS):
    assert distance(result.grads, jax.jit(jax.grad(classified))(W, x, labels)) < 1e-5


def assert_outputs(result):
    close(result.per_example, jax.jit(with_outputs)(W, X, LABELS).per_example, 1e-5)


def test_a_recurrent_net_has_the_big_batch_s_gradient_and_outputs():
    def loss_fn(w, x, labels):
        return classified(w, x, labels), states(w, x)

    split = sub_batched(loss_fn, num_sub_batches=8, batch_axis=1, has_aux=True)
    ours, theirs = (
        jax.jit(jax.grad(f, (0, 1), has_aux=True))(W, X, LABELS) for f in (split, loss_fn)
    )
    assert max(map(distance, jax.tree.leaves(ours), jax.tree.leaves(theirs))) < 1e-5


@new_jax
@pytest.mark.parametrize("entry", ["sub_batched", "judged", "inexact"])
def test_it_takes_the_memory_of_a_scan(entry):
    given = shaped(64, 64), (shaped(128, 128, 64), shaped(128, dtype=jnp.int32))

    def scan(w, batch):
        def add(total, at):
            rows = (jax.lax.dynamic_slice_in_dim(x, 16 * at, 16, x.ndim // 2) for x in batch)
            return total + jax.grad(classified)(w, *rows), None

        return jax.lax.scan(add, jnp.zeros_like(w), jnp.arange(8))[0]

    options = {"num_sub_batches": 8, "batch_axis": 1}
    step = accumulate_value_and_grad(of_pair, exact=entry == "judged", **options)
    step = jax.grad(sub_batched(of_pair, **options)) if entry == "sub_batched" else step
    ours, theirs = (jax.jit(f).lower(*given).compile().memory_analysis() for f in (step, scan))
    assert ours.temp_size_in_bytes <= 1.15 * theirs.temp_size_in_bytes


def test_without_it_the_warning_points_to_it():
    def loss_fn(w, x):
        return states(w, x).mean()

    with pytest.warns(UserWarning, match=r"joined for .*give batch_axis=1"):
        jax.eval_shape(sub_batched(loss_fn, num_sub_batches=4), W, X)
    assert explain(loss_fn, W, X, num_sub_batches=4, batch_axis=1).warning is None


@pytest.mark.parametrize(
    ("loss_fn", "args", "batch_axis"),
    [
        (classified, (X, LABELS), -2),
        (classified, (X, LABELS), (1, 0)),
        (lambda w, labels, x: classified(w, x, labels), (np.asarray(LABELS), np.asarray(X)), 1),
        (of_pair, ((X, LABELS),), (1, 0)),
        (of_pair, ((X, LABELS),), ((1, 0),)),
        (
            lambda w, b, y: classified(w, b["x"] + b["bias"], y),
            ({"x": X, "bias": X[0, 0]}, LABELS),
            {"x": 1, "bias": None},
        ),
        (lambda w, x, y: classified(w, x, y.argmax(1)), (X, jax.nn.one_hot(LABELS, 3)), 1),
    ],
)
def test_each_way_to_name_the_rows_splits_all_and_can_drop(loss_fn, args, batch_axis):
    plan = explain(loss_fn, W, *args, num_sub_batches=4, batch_axis=batch_axis)
    assert (plan.rows, plan.passes, plan.cannot_drop, plan.whole_share < 0.05) == (
        16,
        1,
        None,
        True,
    )


@pytest.mark.parametrize("exact", [True, False])
def test_a_bad_sub_batch_is_dropped_and_the_outputs_keep_their_places(exact):
    options = {"num_sub_batches": 4, "batch_axis": 1, "exact": exact}
    grad_fn = accumulate_value_and_grad(lambda w, batch: with_outputs(w, *batch), **options)
    assert_big_batch(result := grad_fn(W, (X, LABELS)))
    assert_outputs(result)
    kept = np.arange(16) % 4 != 1
    assert_big_batch(grad_fn(W, (X.at[2, 5].set(np.nan), LABELS)), X[:, kept], LABELS[kept])


@pytest.mark.parametrize(
    ("loss_fn", "args", "batch_axis"),
    [
        (classified, (X, LABELS), (1, 0)),
        (lambda w, pair, step: of_pair(w, pair[::-1]), ((LABELS, X), 7), (0, 1)),
    ],
)
def test_inexact_refuses_an_entry_for_an_argument_that_it_does_not_split(loss_fn, args, batch_axis):
    options = {"num_sub_batches": 16, "batch_axis": batch_axis, "exact": False}
    with pytest.raises(ValueError, match="splits only the one after the weights"):
        accumulate_value_and_grad(loss_fn, **options)(W, *args)


def test_inexact_refuses_a_tuple_that_fits_the_arguments_and_the_first_one_s_parts():
    options = {"num_sub_batches": 2, "batch_axis": (1, None), "exact": False}
    with pytest.raises(ValueError, match=r"as in \(\(1, 0\), None\)"):
        accumulate_value_and_grad(lambda w, batch, step: w.sum(), **options)(W, (X, LABELS), 3)


def test_a_loss_for_one_sub_batch_s_shape_has_outputs_where_their_shapes_show_the_rows():
    def run(length):
        def loss_fn(w, batch, zeros):
            return with_outputs(w, batch[0] + zeros, batch[1])

        options = {"num_sub_batches": length, "batch_axis": ((1, 0), None), "exact": False}
        zeros = jnp.zeros((16 // length, 3))
        return accumulate_value_and_grad(loss_fn, **options)(W, (X, LABELS), zeros)

    assert_outputs(run(2))
    with pytest.raises(ValueError, match=r"shape \(4, 4, 3\), which does not show"):
        run(4)


def test_under_shard_map():
    grad_fn = accumulate_value_and_grad(
        with_outputs, num_sub_batches=2, batch_axis=1, axis_name="x"
    )
    of_outputs = {"all": BY_TIME, "last": P("x"), "labels": P("x")}
    out_specs = optimizers.WindowResult(P(), P(), P(), P(), of_outputs, P(), P())
    specs = {"in_specs": (P(), BY_TIME, P("x")), "out_specs": out_specs, **UNCHECKED}
    result = jax.jit(shard_map(grad_fn, mesh=mesh((2,), "x"), **specs))(W, X, LABELS)
    assert_big_batch(result)
    assert_outputs(result)


def placed(on):
    specs = [NamedSharding(on, spec) for spec in (P(), BY_TIME, P("x"))]
    return jax.device_put([W, X, LABELS], specs)


@pytest.mark.sample("True")
@pytest.mark.parametrize("exact", [True, False])
def test_with_local_sums(exact):
    on = mesh((2,), "x")
    options = {"axis_name": "x", "mesh": on, "exact": exact, "batch_axis": 1}
    grad_fn = accumulate_value_and_grad(
        lambda w, batch: with_outputs(w, *batch), num_sub_batches=2, **options
    )
    w, *batch = placed(on)
    assert_big_batch(result := jax.jit(grad_fn)(w, batch))
    assert_outputs(result)


@new_jax
def test_on_an_explicit_mesh_the_gradient_is_all_reduced_once():
    with jax.set_mesh(on := explicit_mesh((2,), ("x",))):
        step = jax.jit(jax.grad(sub_batched(classified, num_sub_batches=2, batch_axis=1)))
        program = step.lower(*placed(on)).compile()
        grad = program(*placed(on))
    assert distance(grad, jax.jit(jax.grad(classified))(W, X, LABELS)) < 1e-5
    assert {inside for _, size, inside in collectives(program.as_text()) if size >= 9} == {False}


def test_check_accumulation_takes_it():
    check = optimizers.check_accumulation(classified, W, X, LABELS, num_sub_batches=4, batch_axis=1)
    assert check.matches
    assert check.dropped_distance < 1e-5


@new_jax
def test_choose_num_sub_batches_counts_its_rows():
    def make_step(k):
        return jax.jit(lambda w, x, y: x.sum() * k)

    with pytest.raises(ValueError, match="of its 3 rows"):
        optimizers.choose_num_sub_batches(make_step, W, X, W[0], memory_limit=1, batch_axis=(2, 0))


@pytest.mark.parametrize("wrap", [sub_batched, accumulate_value_and_grad])
@pytest.mark.parametrize(
    ("batch_axis", "message"),
    [
        (None, "use an integer, or a tree"),
        (True, "use an integer, or a tree"),
        ((1, "0"), "use an integer, or a tree"),
        (3, "use a number from 0 to 2"),
        (-4, "use a number from 0 to 2"),
        ((1, 1), "use a number from 0 to 0"),
        ((1, 0, 0), "does not fit the batch.*a tuple of 2"),
        ({"x": 1}, "does not fit the batch"),
    ],
)
def test_a_bad_value_is_refused(wrap, batch_axis, message):
    with pytest.raises(ValueError, match=f"batch_axis.*{message}"):
        wrap(classified, num_sub_batches=4, batch_axis=batch_axis)(W, X, LABELS)
