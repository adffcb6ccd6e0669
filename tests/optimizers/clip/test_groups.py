import math

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import close, count_sums, cpu_jaxpr, feed

from paxclip import optimizers
from paxclip.optimizers import ClipGroup

GRADS = {"body": {"layers": [jnp.array([3.0]), jnp.array([4.0])]}, "head": jnp.array([12.0])}
BODY = ClipGroup(name="body", patterns=["layers/[01]"], max_norm=1.0)
HEAD = ClipGroup(name="head", patterns="^head$", max_norm=6.0)


def run(tx, *gradients):
    steps, state = feed(optax.chain(tx, optax.sgd(1.0)), gradients or [GRADS])
    return [float(x[0]) for x in jax.tree.leaves(steps[-1])], optimizers.metrics(state)


def test_each_group_has_its_own_norm_and_metrics():
    small = jax.tree.map(lambda x: x / 4, GRADS)
    clipped, metrics = run(optimizers.clip_by_group([BODY, HEAD], per_variable=True), small, GRADS)
    close(clipped, [0.6, 0.8, 6])
    expected = {
        "norm": 13,
        "clipped_norm": math.sqrt(37),
        "scale": 0.2,
        "body/norm": 5,
        "body/clipped_norm": 1,
        "body/clip_rate": 1,
        "head/scale": 0.5,
        "head/clip_rate": 0.5,
        "variables/body/layers/1": 4,
    }
    close({key: metrics[f"groups/{key}"] for key in expected}, expected)


@pytest.mark.parametrize(
    ("groups", "rest", "head"),
    [
        ([BODY], "other", 12),
        ([BODY], ClipGroup(name="other", max_norm=3.0), 3),
        ([BODY, ClipGroup(name="other", max_norm=3.0)], "other", 3),
    ],
)
def test_rest(groups, rest, head):
    clipped, metrics = run(optimizers.clip_by_group(groups, rest=rest))
    close(clipped, [0.6, 0.8, head])
    assert metrics["groups/other/norm"] == 12


def test_norm_types_may_differ():
    body = ClipGroup(name="body", patterns=["body"], max_norm=3.5, norm_type=1)
    clipped, metrics = run(optimizers.clip_by_group([body, HEAD]))
    close(clipped, [1.5, 2, 6])
    assert "groups/norm" not in metrics


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([BODY], "in no clip group: head"),
        ([BODY, HEAD, ClipGroup(name="x", patterns=["/1"])], r"body/layers/1 \(body and x\)"),
        ([BODY, HEAD, ClipGroup(name="x", patterns=["nope"])], "match nothing: x.*body/layers/0"),
    ],
)
def test_bad_cover_fails_at_init(groups, message):
    with pytest.raises(ValueError, match=message):
        optimizers.clip_by_group(groups).init(GRADS)


def test_bad_groups_fail_when_made():
    with pytest.raises(ValueError, match=r"'\*x'.*not a regular expression"):
        ClipGroup(name="a", patterns=["*x"])
    with pytest.raises(ValueError, match="Two clip groups are named 'body'"):
        optimizers.clip_by_group([BODY, BODY])
    with pytest.raises(ValueError, match="'norm' is the name of a metric"):
        optimizers.clip_by_group([BODY], rest="norm")


def test_two_clippers_keep_their_own_metrics():
    first = optimizers.clip_by_global_norm(6.5)
    _, metrics = run(optax.chain(first, optimizers.measure_global_norm(name="after")))
    close([metrics["clip/norm"], metrics["after/norm"]], [13, 6.5])
    assert run(optax.chain(first, first))[1]["clip_2/norm"] == pytest.approx(6.5)


def test_a_tiny_group_is_exact_beside_an_ordinary_one():
    grads = {"body": jnp.ones((5, 7)), "head": jnp.array([3e-30, 4e-30])}
    groups = optimizers.clip_by_group(
        [ClipGroup(name="h", patterns="head", max_norm=1e-30)], rest="r"
    )
    tx = optimizers.accumulate(optax.chain(groups, optax.sgd(1.0)), num_sub_batches=1)
    close(feed(tx, [grads])[0][0]["head"], [6e-31, 8e-31])
    assert count_sums(cpu_jaxpr(tx.update, grads, tx.init(grads)), (5, 7)) == 1
