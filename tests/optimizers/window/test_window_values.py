"""The window's loss, weight and outputs, and what the inner optimizer gets of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, devices, feed

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate, accumulate_value_and_grad, metrics


def taking(update):
    """An optimizer whose step is what `update` makes of its keywords."""
    return optax.GradientTransformationExtraArgs(
        lambda _: (),
        lambda grads, state, params=None, **given: (update(**given) + 0 * grads, state),
    )


def steps(tx, *calls):
    state, found = tx.init(0.0), []
    for gradient, weight, given in calls:
        update, state = tx.update(jnp.float32(gradient), state, 0.0, loss_weight=weight, **given)
        found.append(float(update))
    return found, state


def test_the_loss_and_the_weight_stay_until_the_next_window_opens():
    def own(state):
        return [metrics(state)["accumulate/loss"], metrics(state)["accumulate/weight"]]

    tx = accumulate(optax.sgd(1.0), num_sub_batches=2)
    _, state = feed(tx, [1.0, np.nan, 1.0], [10, 5, 30], [4, 100, 1])
    assert own(state) == own(optimizers.flush(tx, state, 0.0)[1]) == [1.75, 40]
    assert own(feed(tx, [1.0], [3], [7], state=state)[1]) == [7, 3]
    assert own(feed(tx, [np.nan], [3], [7], state=state)[1]) == [0, 0]


@pytest.mark.parametrize("name", ["loss", "value"])
def test_the_inner_optimizer_gets_the_kept_sub_batches_mean(name):
    tx = accumulate(taking(lambda **given: given[name]), num_sub_batches=3, on_anomaly="drop")
    calls = [(1, 10, {name: 4.0}), (1, 30, {name: 1.0}), (np.nan, 5, {name: np.nan})]
    assert steps(tx, *calls)[0] == [0, 0, 1.75]
    assert optimizers.flush(tx, steps(tx, *calls[:2])[1], 0.0)[0] == 1.75


def test_an_optimizer_that_takes_no_loss_gets_none():
    tx = accumulate(optax.chain(taking(lambda rate: rate)), num_sub_batches=1)
    assert steps(tx, (1, 1, {"loss": 4.0, "rate": 2.0}))[0] == [2]


def test_an_error_in_the_use_of_the_loss_is_not_taken_for_a_refusal_of_it():
    tx = accumulate(taking(lambda loss=(): len(loss)), num_sub_batches=1)
    with pytest.raises(TypeError, match="unsized"):
        steps(tx, (1, 1, {"loss": 4.0}))


def test_a_value_that_is_not_the_loss_warns():
    tx = accumulate(taking(lambda value, **_: value), num_sub_batches=2)
    same = [(1, 10, dict.fromkeys(("loss", "value"), 4.0)), (1, 30, {"loss": 1.0, "value": 1})]
    assert steps(tx, same[0], (1, 30, dict.fromkeys(("loss", "value"), 1.0)))[0] == [0, 1.75]
    with pytest.warns(UserWarning, match="only loss= is averaged"):
        assert steps(tx, *same)[0] == [0, 1.75]
    with pytest.warns(UserWarning, match="only loss= is averaged"):
        assert steps(tx, same[0], (1, 30, {"loss": 1.0, "value": 9.0}))[0] == [0, 9]


def counting(w, batch):
    tokens = batch["tokens"].sum()
    sizes = {"longest": batch["tokens"].max(), "shortest": batch["tokens"].min()}
    return Loss(w * batch["x"].mean(), tokens, {"tokens": tokens, "x": batch["x"][0], "of": sizes})


@pytest.mark.parametrize("replicas", [1, 2])
def test_reduce(replicas):
    tokens = np.array([2**24, 9, 0, 7, 1, 8, 0, 10], np.int32)
    batch = {"tokens": tokens, "x": np.float32([1, 1, 1, np.nan] * 2)}
    reduce = {"tokens": "sum", "of": "max", "of/shortest": "min"}
    axis = {"axis_name": "x"} if replicas > 1 else {}
    grad_fn = accumulate_value_and_grad(counting, num_sub_batches=4, reduce=reduce, **axis)
    step = jax.pmap(lambda batch: grad_fn(1.0, batch).aux, "x", devices=devices(replicas))
    aux = jax.tree.map(
        lambda x: x[-1].item(), step(jax.tree.map(lambda x: x.reshape(replicas, -1), batch))
    )
    close(aux.pop("x"), 1)
    assert aux == {"tokens": 2**24 + 18, "of": {"longest": 2**24, "shortest": 1}}


@pytest.mark.parametrize(
    ("reduce", "message"),
    [("total", "not valid"), ({"x": "avg"}, "not valid"), ({"token": "sum"}, "'token'.*tokens")],
)
def test_a_way_or_a_name_that_does_not_exist(reduce, message):
    batch = {"tokens": np.ones(2), "x": np.ones(2)}
    with pytest.raises(ValueError, match=message):
        accumulate_value_and_grad(counting, num_sub_batches=2, reduce=reduce)(1.0, batch)
