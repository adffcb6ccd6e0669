"""Stock Pax on the whole batch is the oracle."""

import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, distance
from paxml import learners_test
from praxis import optimizers as praxis
from training import (
    Config,
    Direct,
    accumulator,
    learner,
    optimizer,
    stock_accumulator,
    stock_learner,
    tree,
)

from paxclip import learners

K = 3
GLOBAL, SINGLE = {"clip_gradient_norm_to_value": 2.0}, {"clip_gradient_single_norm_to_value": 1.0}
small = functools.partial(optimizer, learning_rate=0.1)
ADAFACTOR = {"decay_method": "adam", "decay_adam": 0.99, "beta1": 0.9}
OPTIMIZERS = {
    "sgd": small(praxis.Sgd, momentum=0.9, l2_regularizer_weight=0.1, **GLOBAL),
    "sharded_sgd": small(momentum=0.9, l1_regularizer_weight=0.1, **SINGLE),
    "adam": small(praxis.Adam, decoupled_weight_decay=0.1, ema_decay=0.9, **GLOBAL),
    "lion": small(praxis.Lion, ewc_regularizer_weight=0.1, **SINGLE),
    "lamb": small(praxis.Lamb, **GLOBAL),
    "lars": small(praxis.Lars, **GLOBAL),
    "adagrad": small(praxis.Adagrad, **GLOBAL),
    "sharded_adagrad": small(praxis.ShardedAdagrad, **GLOBAL),
    "adafactor": small(praxis.Adafactor, **GLOBAL),
    "sharded_adafactor": small(
        praxis.ShardedAdafactor, per_var_learning_summary=True, **ADAFACTOR, **GLOBAL
    ),
    "optax": small(praxis.OptaxOptimizer, grad_tx=Config(optax.adam, 0.1), ema_decay=0.9, **GLOBAL),
}


def draw(generator, scale=1.0):
    shapes = {"w": (4, 3), "aux": (5,), "stack": (2, 3, 3), "stack_aux": (2, 3)}
    return tree(**{name: scale * generator.normal(size=shape) for name, shape in shapes.items()})


def both(config, reference, length=K):
    """Three windows, each with an outlier, and their means."""
    generator = np.random.default_rng(0)
    start = draw(generator)
    ours, theirs = Direct(config, start), Direct(reference, start)
    for _ in range(3):
        window = [draw(generator, 10 if index == 0 else 1) for index in range(length)]
        ours.feed(*window)
        theirs.feed(jax.tree.map(lambda *g: jnp.mean(jnp.stack(g), 0), *window))
    return ours, theirs, [jax.tree.map(jnp.subtract, r.variables, start) for r in (ours, theirs)]


def assert_same_run(ours, theirs, changes):
    assert distance(*changes) < 1e-5
    base = {key: value for key, value in ours.state.items() if key != "paxclip"}
    assert distance(base, dict(theirs.state)) < 1e-5
    close({key: ours.summaries[key] for key in theirs.summaries}, theirs.summaries, 1e-4, 1e-6)


@pytest.mark.sample("sgd", "adam", "lion", "sharded_adafactor", "optax")
@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_window_equals_the_whole_batch(name):
    main, fields = OPTIMIZERS[name], {"grad_norm_individual_vars": True}
    config = learner(accumulator(K, main, ema_decay=main.ema_decay), **fields)
    ours, theirs, changes = both(config, stock_learner(main, **fields))
    assert_same_run(ours, theirs, changes)
    ours.feed(ours.variables)  # In mid-window the base optimizer's summaries stay.
    own = {key: value for key, value in theirs.summaries.items() if "adafactor" in key}
    assert bool(own) == (name == "sharded_adafactor")
    close({key: ours.summaries[key] for key in own}, own, 1e-4, 1e-6)


@pytest.mark.sample
@pytest.mark.slow
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("length", [1, K])
def test_auxiliary_optimizers(length, separate):
    main, auxiliary = OPTIMIZERS["adam"], small(momentum=0.5, **(SINGLE if separate else {}))
    fields = {"apply_separate_scaling": separate, "var_norm_individual_vars": True}
    config = learner(accumulator(length, main, ema_decay=0.9), auxiliary, **fields)
    assert_same_run(*both(config, stock_learner(main, auxiliary, **fields), length))


def test_optax_optimizers_as_main_and_auxiliary():
    main, auxiliary = (
        OPTIMIZERS["optax"],
        small(praxis.OptaxOptimizer, grad_tx=Config(optax.sgd, 1.0)),
    )
    config = learner(accumulator(K, main, ema_decay=0.9), auxiliary)
    assert_same_run(*both(config, stock_learner(main, auxiliary)))


def test_the_stock_accumulator_differs():
    *_, changes = both(
        stock_learner(stock_accumulator(K, **GLOBAL)), stock_learner(optimizer(**GLOBAL))
    )
    assert distance(*changes) > 0.1


@pytest.mark.parametrize("name", ["adam", "sharded_sgd", "sharded_adafactor"])
def test_without_accumulation_state_and_results_are_pax_s(name):
    fields = {"skip_step_gradient_norm_value": 500.0, "scale_update_by_var_norm": False}
    ours, theirs, changes = both(
        *(f(OPTIMIZERS[name], **fields) for f in (learner, stock_learner)), 1
    )
    assert jax.tree.structure(ours.state) == jax.tree.structure(theirs.state)
    assert_same_run(ours, theirs, changes)
    if name != "sharded_adafactor":
        huge = draw(np.random.default_rng(1), 1000)
        assert_same_run(ours.feed(huge), theirs.feed(huge), [ours.variables, theirs.variables])


@pytest.mark.slow
def test_pax_s_own_tests_pass_with_our_classes(monkeypatch):
    monkeypatch.setattr(learners_test, "learners", learners)
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(learners_test).run(result)
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun >= 28
