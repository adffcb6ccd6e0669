"""Small cases with known answers, through `update_states` and `apply_gradient`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, count_sums, cpu_jaxpr, equations, same_bits
from paxml import tasks_lib, train_states
from praxis import base_layer, pax_fiddle, schedules
from praxis import optimizers as praxis
from praxis.py_utils import NestedMap
from training import (
    Config,
    Direct,
    accumulating,
    accumulator,
    hparams_of,
    learner,
    moved,
    optimizer,
    stock_accumulator,
    stock_learner,
    tree,
)

from paxclip import optimizers
from paxclip.optimizers import ClipGroup

NAN = math.nan
CLIP = {"clip_gradient_norm_to_value": 1.0}
OUTLIER = (tree(w=[10, 0]), tree(w=[0, 1]))


@pytest.mark.parametrize(
    "config",
    [
        accumulator(2, **CLIP),
        accumulator(2, optimizer(**CLIP)),
        accumulator(2, accumulation_use_cond_op=True, **CLIP),
    ],
)
def test_the_whole_batch_is_clipped(config):
    expected = np.array([10, 1]) / math.sqrt(101)
    close(moved(learner(config), *OUTLIER).w, expected)
    tx = pax_fiddle.build(config).get_grad_transformation(hparams_of(OUTLIER[0]))
    _, state = tx.update(OUTLIER[0], tx.init(OUTLIER[0]), OUTLIER[0])
    close(tx.update(OUTLIER[1], state, OUTLIER[0])[0].w, -expected)


def test_stock_pax_clips_each_sub_batch():
    close(moved(stock_learner(stock_accumulator(2, **CLIP)), *OUTLIER).w, [0.5, 0.5])


def test_the_mean_is_clipped_and_not_the_sum():
    config = learner(accumulator(2, clip_gradient_norm_to_value=4.0))
    close(moved(config, tree(w=[6, 0]), tree(w=[-3, 4])).w, [1.5, 2])


@pytest.mark.parametrize(
    ("config", "weight"),
    [
        (learner(accumulator(4, decoupled_weight_decay=0.1)), 0.9),
        (learner(accumulator(4, optimizer(decoupled_weight_decay=0.1))), 0.9),
        (stock_learner(stock_accumulator(4, decoupled_weight_decay=0.1)), 0.9**4),
    ],
)
def test_decay_runs_once_a_window(config, weight):
    close(Direct(config, tree(w=1)).feed(*[tree(w=0)] * 4).variables.w, weight)


@pytest.mark.parametrize("name", ["w", "stack"])
def test_ema_runs_once_a_window_and_pax_finds_it(name):
    run = Direct(learner(accumulator(4, ema_decay=0.5)), tree(**{name: [0, 0]}))
    run.feed(*[tree(**{name: [1, 1]})] * 8)
    state = train_states.TrainState(0, run.variables, [run.state], ())
    # The second update averages 0 and -1 with a decay of 2/11.
    close(tasks_lib.extract_ema(state).mdl_vars[name], [-9 / 11] * 2)


def test_the_schedule_counts_optimizer_steps_and_the_logged_rate_is_the_applied_one():
    ramp = Config(schedules.Linear, start=(0, 1.0), limit=(10, 11.0))
    run = Direct(learner(accumulator(4, optimizer(learning_rate=0.1, lr_schedule=ramp))), tree(w=0))
    rates = [run.feed(tree(w=g)).summaries["learning/lr"] for g in [1, 1, NAN] + [1] * 7]
    close(run.variables.w, -0.3)
    close(rates, [0.1] * 8 + [0.2] * 2)


@pytest.mark.parametrize("length", [1, 2])
def test_a_bfloat16_weight_takes_small_steps(length):
    ones = NestedMap(w=jnp.ones(1, jnp.bfloat16))
    adam = optimizer(praxis.Adam, learning_rate=1e-4)
    run = Direct(learner(accumulator(length, adam)), ones).feed(*[ones] * length * 1000)
    close(run.variables.w, [0.9], 1e-3)


@pytest.mark.sample
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize(
    "main",
    [
        optimizer(praxis.Adam, ema_decay=0.9),
        optimizer(praxis.Sgd, momentum=0.9),
        optimizer(praxis.Sgd, momentum=0.9, **CLIP),
        optimizer(praxis.ShardedAdafactor, decay_method="adam", decay_adam=0.9, beta1=0.9),
    ],
)
def test_weights_and_moments_reach_stock_pax_s_dtypes(main, length):
    mixed = NestedMap(v=jnp.ones(2), w=jnp.ones(2, jnp.bfloat16))
    ours = Direct(learner(accumulator(length, main, ema_decay=main.ema_decay)), mixed)
    theirs = Direct(stock_learner(main), mixed)
    for _ in range(3):  # A gradient has its weight's dtype.
        ours.feed(*[ours.variables] * length)
        theirs.feed(theirs.variables)
    base = ours.state[: len(theirs.state)]
    found, expected = (
        [leaf.dtype for leaf in jax.tree.leaves(each)]
        for each in ((ours.variables, base), (theirs.variables, theirs.state))
    )
    assert found == expected


def test_stacked_layers_share_one_norm():
    grads = tree(w=[5], stack=[[5], [5], [5]])
    close(moved(learner(accumulator(2, **CLIP)), grads, grads), tree(w=[0.5], stack=[[0.5]] * 3))


@pytest.mark.parametrize("length", [1, 2])
def test_joint_and_separate_clipping(length):
    gradients = [tree(w=[3], aux=[4])] * length
    main, auxiliary = accumulator(length, **CLIP), optimizer(**CLIP)
    with pytest.warns(UserWarning, match="apply_separate_scaling is False"):
        close(moved(learner(main, auxiliary), *gradients), tree(w=[0.6], aux=[0.8]))
    for each in (auxiliary, accumulator(length, auxiliary)):
        config = learner(main, each, apply_separate_scaling=True)
        close(moved(config, *gradients), tree(w=[1], aux=[1]))


def test_optimizers_share_one_verdict_and_each_has_its_own_norm():
    config = learner(
        accumulator(2), optimizer(), apply_separate_scaling=True, skip_step_gradient_norm_value=4.5
    )
    run = Direct(config, tree(w=0, aux=0)).feed(tree(w=3, aux=4), tree(w=1, aux=NAN))
    assert [run.summaries[f"learning/{n}/is_valid_step"] for n in ("main", "aux")] == [1, 0]
    close(run.feed(tree(w=5, aux=0), tree(w=1, aux=0)).variables, tree(w=-2, aux=-2))


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("frozen", [1200, NAN])
def test_frozen_variables_cause_no_clip_and_no_skip(frozen, length):
    config = learner(accumulator(length, **CLIP), bprop_variable_exclusion=["frozen"])
    gradients = [tree(w=[0.3, 0.4], frozen=[frozen])] * length
    close(moved(config, *gradients), tree(w=[0.3, 0.4], frozen=[0]))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([300, 400], jnp.float16), ([3e19, 4e19], jnp.float32), ([1.8e38, 2.4e38], jnp.float32)],
)
def test_large_gradients(values, dtype):
    step = moved(learner(optimizer(**CLIP)), NestedMap(w=jnp.array(values, dtype))).w
    close(step, [0.6, 0.8], 4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("fields", "step", "valid"),
    [
        ({}, 3, 0),
        ({"on_anomaly": "drop"}, 2, 0),
        ({"on_anomaly": "skip_window"}, 0, 0),
        ({"enable_skip_step_on_gradient_anomalies": False}, 51, 0),
        ({"check_valid_step": False, "skip_step_gradient_norm_value": 0.0}, 51, None),
    ],
)
def test_policies_and_switches(fields, step, valid):
    config = learner(accumulator(2), **{"skip_step_gradient_norm_value": 100.0} | fields)
    run = Direct(config, tree(w=0), jit=False).feed(tree(w=2), tree(w=100))
    assert run.summaries.get("learning/is_valid_step") == valid
    close(run.feed(tree(w=4)).variables.w, -step)


def test_nothing_moves_between_windows_or_on_a_skip():
    adam = optimizer(praxis.Adam, decoupled_weight_decay=0.1)
    run = Direct(
        learner(accumulator(2, adam, ema_decay=0.9), on_anomaly="skip_window"), tree(w=[1])
    )
    run.feed(tree(w=[1]), tree(w=[2]))
    before = (run.variables, run.state[:-1])
    for value in (1, NAN, 3):
        run.feed(tree(w=[value]))
        same_bits((run.variables, run.state[:-1]), before)


def test_summaries_describe_the_last_window_and_this_sub_batch():
    config = learner(accumulator(2, **CLIP), grad_norm_individual_vars=True)
    gradients = [tree(a=6, b=0), tree(a=NAN, b=0), tree(a=0, b=8), tree(a=0, b=7)]
    summaries = Direct(config, tree(a=0, b=0)).feed(*gradients).summaries
    expected = {
        "learning/raw_grad_norm": 5,
        "learning/clipped_grad_norm": 1,
        "learning/grad_scale": 0.2,
        "learning/applied_grad_norm": 1,
        "learning/var_norm": 1,
        "learning/sub_batch_grad_norm": 7,
        "learning/is_valid_step": 1,
        "learning/optimizer_steps": 1,
        "learning/skipped_sub_batches": 1,
        "learning/anomalies/nan": 1,
        "per_var_grad_norm/b": 4,
    }
    close({key: summaries[key] for key in expected}, expected)


def test_the_norms_of_a_step():
    run = Direct(learner(accumulator(4, **CLIP)), tree(w=np.ones((5, 7))))
    jaxpr = cpu_jaxpr(run.step, run.variables, run.state, run.variables, 0)
    assert count_sums(jaxpr, (5, 7), skip=("cond", "while")) == 1
    # Once a window come those of its gradient, its update and the weights.
    assert count_sums(jaxpr, (5, 7)) == 4


def test_the_two_halves():
    instance = pax_fiddle.build(learner(accumulator(2, **CLIP), skip_step_gradient_norm_value=5.0))
    assert instance.get_grad_norm_valid_step(tree(w=[3, 4])) == (5, False)
    with base_layer.JaxContext.new_context():
        assert instance.get_grad_norm_valid_step(tree(w=[0, 4]), "x") == (4, True)
        assert "learning/x/is_valid_step_aggregate_scalar" in base_layer.all_global_summaries()
    close(instance.scale_gradients(tree(w=[3, 4]))[0].w, [0.6, 0.8])
    close(instance.scale_gradients(tree(w=[3, 4]), None, 2.5)[0].w, [1.5, 2])
    close(instance.scale_gradients(tree(a=3, b=4), None, 0.0, 3.5)[0], tree(a=3, b=3.5))


@pytest.mark.parametrize("factor", [None, 2])
def test_the_updates_that_apply_gradient_is_given_are_the_ones_applied(factor):
    run = Direct(learner(accumulator(2)), tree(w=0)).feed(tree(w=1))
    with base_layer.JaxContext.new_context():
        updates, _ = run.learner.update_states(tree(w=1), run.state, run.variables, run.hparams)
        if factor:
            updates = jax.tree.map(lambda x: factor * x, updates)
        assert run.learner.apply_gradient(run.variables, updates, run.hparams).w == -(factor or 1)


def test_weights_are_not_added_to_between_windows():
    run = Direct(learner(accumulator(4)), tree(w=np.ones((5, 7))))
    jaxpr = jax.make_jaxpr(run.step)(run.variables, run.state, run.variables, 0)
    outside = [e for e in equations(jaxpr, skip=("cond", "while")) if e.primitive.name == "add"]
    assert [e.outvars[0].aval.shape for e in outside].count((5, 7)) == 1  # That is the buffer's.


def test_clip_groups_combine_with_auxiliary_and_frozen_variables():
    groups = [Config(ClipGroup, name="pair", patterns=["^w$", "aux"], max_norm=1.0)]
    config = learner(
        accumulator(2),
        optimizer(learning_rate=10.0),
        clipper=Config(optimizers.clip_by_group, groups=groups, rest="other"),
        bprop_variable_exclusion=["frozen"],
    )
    grads = tree(w=3, aux=4, stack=[[5], [12]], frozen=NAN)
    run = Direct(config, jax.tree.map(jnp.zeros_like, grads)).feed(grads, grads)
    close(run.variables, tree(w=-0.6, aux=-8, stack=[[-5], [-12]], frozen=0))
    close([run.summaries[f"learning/{n}/raw_grad_norm"] for n in ("pair", "other")], [5, 13])


@pytest.mark.parametrize(
    ("clipper", "step"),
    [
        (Config(optimizers.autoclip, percentile=0), 2),
        (Config(optimizers.clip_by_global_norm, max_norm=1.0, norm_type=1), 1),
        (Config(optax.clip, max_delta=0.5), 0.5),
    ],
)
def test_any_transformation_is_a_clipper(clipper, step):
    run = Direct(learner(optimizer(), clipper=clipper), tree(w=0)).feed(tree(w=2), tree(w=9))
    close(run.variables.w, -2 * step)
    close(run.summaries["learning/clipped_grad_norm"], step)


def test_the_culprit_has_its_layer():
    config = learner(accumulator(2), guard=Config(optimizers.name_culprit))
    run = Direct(config, tree(w=0, stack=[[0], [0]])).feed(tree(w=1, stack=[[1], [NAN]]))
    assert "in stack, layer 1" in str(optimizers.last_anomaly(run.state))


@pytest.mark.parametrize("guard", [None, Config(optimizers.name_culprit)])
def test_a_whole_gradient_trains_where_sub_batch_gradient_was_not_called(guard):
    config = accumulating("in_step", 4, optimizer(), guard=guard)
    assert moved(config, tree(w=1), tree(w=2), tree(w=3)).w == 6


def test_a_clipper_sees_the_weights():
    config = learner(accumulator(2), clipper=Config(optax.adaptive_grad_clip, clipping=0.1))
    close(Direct(config, tree(w=[5])).feed(tree(w=[9]), tree(w=[9])).variables.w, [4.5])


def test_an_auxiliary_optimizer_may_have_a_metric_s_name():
    fields = {"auxiliary_names": ["norm"], "apply_separate_scaling": True}
    run = Direct(learner(optimizer(), optimizer(**CLIP), **fields), tree(w=0, aux=0))
    close(run.feed(tree(w=3, aux=4)).summaries["learning/norm/grad_scale"], 0.25)
