"""What paxclip assumes of Pax's train step. If one of these fails, Pax has changed."""

import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from helpers import close
from paxml import learners as stock
from paxml import sgf, trainer_lib
from training import Config, Regression, Trainer, accumulating, optimizer, rows

BATCH = rows(8)
calls = []


class Gradient(sgf.StandardGradient):
    def grad_fn(self, loss_fn, with_grad, no_grad_and_inputs, key):
        (loss, aux), grads = super().grad_fn(loss_fn, with_grad, no_grad_and_inputs, key)
        calls.append(("grad_fn", aux))
        return (loss, aux), grads


class Recording(stock.Learner):
    def update_states(self, grads, states, old_vars, var_weight_hparams):
        updates, states = super().update_states(grads, states, old_vars, var_weight_hparams)
        updated_vars = calls[-1][1].aux_info[2]
        updated_vars["non_trainable"] = updated_vars["non_trainable"] | {"mean": jnp.float32(42)}
        calls.append(("update_states", (old_vars, updates)))
        return updates, states

    def apply_gradient(self, old_vars, transformed_grads, var_weight_hparams):
        calls.append(("apply_gradient", (old_vars, transformed_grads)))
        return super().apply_gradient(old_vars, transformed_grads, var_weight_hparams)


def recorded(layout=None):
    calls.clear()
    fields = {"loss_name": "total_loss", "stochastic_gradient": Config(Gradient)}
    config = Config(Recording, optimizer=optimizer(), **fields)
    return Trainer(config, Config(Regression), BATCH, layout).feed(BATCH)


def test_the_three_calls_come_in_order_and_pass_the_same_arrays_on():
    recorded()
    assert [name for name, _ in calls] == ["grad_fn", "update_states", "apply_gradient"]
    left, given = (jax.tree.leaves(arguments) for _, arguments in calls[1:])
    assert all(a is b for a, b in zip(left, given, strict=True))


@pytest.mark.parametrize("layout", [None, 2])
def test_updated_variables_are_read_after_update_states(layout):
    assert recorded(layout).variables["non_trainable"]["mean"] == 42


def test_the_order_of_the_loss_function_s_outputs():
    recorded()
    loss, scalars, updated, summaries, per_example, clu_metrics = calls[0][1].aux_info
    assert (loss.shape, set(scalars), set(updated)) == ((), {"total_loss", "x"}, {"non_trainable"})
    assert (set(summaries), set(per_example)) == ({"error_scalar"}, {"errors", "noise"})
    assert not clu_metrics


def test_under_pmap_the_scalars_hold_the_weight_of_all_replicas():
    close(recorded(2).output.weighted_scalars["total_loss"][1], BATCH.mask.sum())


def test_the_train_step_has_the_arguments_that_are_read_from_the_call_stack():
    arguments = inspect.signature(trainer_lib.train_step_single_learner).parameters
    assert {"jax_task", "states", "var_weight_hparams"} <= set(arguments)


@pytest.mark.parametrize(
    ("name", "expectation"),
    [
        ("train_step_single_learner", pytest.raises(RuntimeError, match="var_weight_hparams")),
        ("my_train_step", pytest.raises(ValueError, match="FP8 scales")),
    ],
)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_a_renamed_argument_fails_loudly(monkeypatch, name, expectation):
    source = inspect.getsource(trainer_lib.train_step_single_learner)
    source = source.replace("train_step_single_learner", name)
    source = source.replace("var_weight_hparams", "renamed").replace(
        " renamed=", " var_weight_hparams="
    )
    module = dict(vars(trainer_lib))
    exec("from __future__ import annotations\n" + source, module)
    step = functools.partial(module[name]) if name == "my_train_step" else module[name]
    monkeypatch.setattr(trainer_lib, "train_step_single_learner", step)
    with expectation:
        Trainer(accumulating("in_step", 2, optimizer()), Config(Regression), BATCH).feed(BATCH)
