"""However a loss uses its number of rows, dropping gives the smaller batch or no step."""

import math

import counting_programs as programs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counting_programs import loss_of, verdicts

from paxclip import optimizers

pytestmark = pytest.mark.slow


def fewest(loss_fn, rows=16, length=4):
    batch = {"x": jnp.ones((rows, 3)), "r": jnp.ones(rows), "mask": jnp.ones(rows)}
    batch["ids"] = jnp.zeros(rows, jnp.int32)
    return optimizers.explain(loss_fn, jnp.ones((3, 3)), batch, num_sub_batches=length).fewest


def test_usual_losses_may_drop_all_sub_batches_but_one():
    losses = {name: loss_of([name]) for name in programs.USUAL_STAGES}
    losses |= {name: loss_of([], end=name) for name in programs.USUAL_ENDS}
    losses |= {name: loss_of([], metric=name) for name in programs.USUAL_METRICS}
    assert [name for name, loss_fn in losses.items() if fewest(loss_fn) > 1] == []


# These are proved for some numbers of sub-batches, and compared below. The others never drop.
PROVED = {
    "first half": 1,
    "clamped entry": 1,
    "a real power": 1,
    "rounded": 1,
    "a while by size": 1,
    "a leading slice": 1,
    "neighbours": 1,
    "halves": 1,
    "real and fake": 1,
    "by the labels' mean": 1,
    "by NumPy's mean": 1,
    "capped": 2,
    "floored": 2,
    "logarithm": 3,
    "if large": 3,
    "swapped if large": 3,
    "an axis if large": 3,
}


def test_other_losses_drop_only_as_far_as_is_proved():
    found = {name: fewest(loss_of([name])) for name in programs.ODD_STAGES}
    assert {name: count for name, count in found.items() if count < 4} == PROVED
    assert fewest(loss_of(["first half"]), rows=12) == 4
    assert fewest(loss_of([], end="power")) == 4
    for metric in ("retrieval", "first four", "named by size"):
        assert fewest(loss_of([], metric=metric)) == 4
    assert fewest(loss_of([], metric="by keys")) == 3


@pytest.mark.sample("first half", "capped", "logarithm", "labels")
@pytest.mark.parametrize("name", PROVED)
def test_what_is_proved_is_the_smaller_batch(name):
    stepped = verdicts(loss_of([name]), 16, 4, [[1], [0, 2], [0, 1, 3]])
    assert stepped == [kept >= PROVED[name] for kept in (3, 2, 1)]


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: jnp.mean(w * x * jnp.where(jnp.arange(len(x)) < len(x) // 2, 1, -1)),
        lambda w, x: jnp.square(jax.ops.segment_sum(w * x, jnp.int32(x > 1), len(x))).mean(),
        lambda w, x: ((w * x).mean(), ((x[:, None] * x).argmax(1) == 3).mean()),
    ],
    ids=["labels by place", "as many segments as rows", "a metric that joins"],
)
def test_what_is_not_proved_costs_the_step(loss_fn):
    x = jnp.arange(4.0).at[1].set(np.nan)
    assert optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4)(1.0, x).weight == 0


@pytest.mark.parametrize("length", [2, 4])
def test_sub_batches_of_one_row_drop_down_to_the_last(length):
    loss_fn = loss_of(["taken along", "own entry", "by the rows"])
    assert verdicts(loss_fn, length, length, [range(1, length)]) == [True]


@pytest.mark.parametrize(
    "factor", [lambda ids: 1 / max(len(ids), 2), lambda ids: ids < max(len(ids), 2)]
)
def test_a_number_that_breaks_its_law_at_one_row_needs_two(factor):
    def loss_fn(w, b):
        picked = jnp.take_along_axis(b["x"] @ w, b["ids"][:, None], 1)
        return (picked[:, 0] * factor(b["ids"])).sum()

    assert fewest(loss_fn, 4, 4) == 2


def test_a_curve_in_half_precision_is_not_taken_for_a_line():
    x = jnp.ones(256, jnp.bfloat16)

    def loss_fn(w, x):
        return (w * x).sum() / math.log(len(x))

    assert optimizers.explain(loss_fn, x[0], x, num_sub_batches=16).fewest == 15


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, n: jax.random.beta(key, 2, 2, (n,)),
        lambda key, n: jax.vmap(jax.random.uniform)(jax.random.split(key, n + 1)[1:]),
    ],
)
def test_draws_that_are_made_whole_allow_dropping(draw):
    assert fewest(lambda w, b: (b["x"] @ w).sum(1) @ draw(jax.random.PRNGKey(0), len(b["x"]))) == 1


@pytest.mark.sample("0", "1", "2", "3")
@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    programs.run(seed)
