"""`init_from_checkpoint_rules` between runs that accumulate in different ways."""

import experiments
import fiddle as fdl
import numpy as np
import pytest
from helpers import by_name, same_bits
from launching import last, restore
from paxml import tasks_lib, train
from praxis import pax_fiddle

from paxclip import configs, optimizers
from paxclip._run import anomalies, files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(finished_run):
    return lambda call: finished_run(f"experiments.{call}")


def warm(call, source, source_call, declared=None, **rules):
    old, config = (eval(each, vars(experiments)) for each in (declared or source_call, call))
    provider = pax_fiddle.build(old).get_input_specs_provider_params()
    rules = tasks_lib.CheckpointLoadingRules(
        old.task, [("(.*)", "{}")], input_specs_provider_p=provider, **{"load_step": True} | rules
    )
    config.task.train.init_from_checkpoint_rules = {str(source(source_call) / "checkpoints"): rules}
    return config


def launch(config, folder):
    train.train_and_evaluate(pax_fiddle.build(config), folder, False, False)
    return folder


def moments(state):
    return [leaf for name, leaf in by_name(state.opt_states).items() if "m" in name.split("/")]


def test_load_step_leaves_the_optimizer_steps_that_remain(tmp_path, source):
    launch(warm("ours(4, steps=20)", source, "linear(steps=3)"), tmp_path)
    assert last(tmp_path, "learning/optimizer_steps") == 2


@pytest.mark.sample("partial_load_opt_states-12", "pmap", "load_opt_states-8-2", "in_step")
@pytest.mark.parametrize(
    ("old", "new", "options", "step", "position"),
    [
        ("linear(steps=3)", "ours(4, steps=12)", "load_opt_states", 12, 0),
        ("linear(steps=3)", "ours(4, steps=12)", "partial_load_opt_states", 12, 0),
        ("linear(4, steps=10, pmap=True)", "ours(2, steps=4, pmap=True)", "load_opt_states", 4, 0),
        ("ours(4, steps=10)", "ours(3, steps=8)", "load_opt_states", 8, 2),
        ("ours(4, steps=10)", "ours(4, steps=10)", "partial_load_opt_states", 10, 2),
        ("ours(4, steps=10)", "ours(4, steps=8, stop_after=5)", "partial_load_opt_states", 8, 0),
        ("ours(4, steps=10)", "ours(4, steps=10, stop_after=5)", "load_opt_states", 10, 2),
        ("ours(4, steps=10)", "ours(4, 'whole_windows', steps=2)", "load_opt_states", 2, 0),
        ("ours(4, steps=10, bad=[1, 2, 3])", "ours(2, steps=3)", "load_opt_states", 3, 3),
        ("ours(4, steps=10)", "ours(4, 'in_step', steps=2)", "load_opt_states", 2, None),
    ],
)
def test_the_optimizer_s_state_is_loaded(tmp_path, source, old, new, options, step, position):
    launch(warm(new, source, old, **{options: True}), tmp_path)
    before, after = (
        restore(source(old), f"experiments.{old}"),
        restore(tmp_path, f"experiments.{new}"),
    )
    assert after.step == step
    assert np.any(moments(before)[-1])
    same_bits((after.mdl_vars, moments(after)), (before.mdl_vars, moments(before)))
    assert optimizers.metrics(after).get("accumulate/position") == position


def test_pax_s_own_task_is_refused_where_the_step_needs_rescaling(tmp_path, source):
    config = warm("ours(4, steps=4)", source, "linear(steps=3)")
    fdl.update_callable(config.task, tasks_lib.SingleTask)
    with pytest.raises(ValueError, match=r"use paxclip\.configs\.Task"):
        launch(config, tmp_path)
    assert not files.checkpoints(tmp_path)


def test_a_warm_start_that_loads_no_step_resumes(tmp_path, source):
    for steps in (2, 4):
        loaded = {"load_opt_states": True, "load_step": False}
        config = warm(f"ours(2, steps={steps})", source, "linear(steps=3)", **loaded)
        launch(config, tmp_path)
    assert last(tmp_path, "learning/optimizer_steps") == 5


def test_a_warm_start_numbers_its_batches_from_1(tmp_path, source):
    launch(warm("ours(2, steps=8, bad=[1])", source, "linear(steps=3)"), tmp_path)
    assert [line.batch for line in anomalies.read(tmp_path)] == [2]


def test_a_source_whose_step_counts_something_else_than_its_rules_say_is_refused(tmp_path, source):
    whole = "ours(4, 'whole_windows')"
    config = warm(whole, source, "ours(4, steps=10)", declared=whole, load_opt_states=True)
    with pytest.raises(ValueError, match=r"holds no .*whole_windows"):
        launch(config, tmp_path)


class Quiet(tasks_lib.SingleTask):
    summary_verbosity: int = 1


def test_a_custom_task_keeps_its_defaults(source):
    config = warm("linear()", source, "linear(steps=3)")
    fdl.update_callable(config.task, Quiet)
    configs.adopt(config, num_sub_batches=2)
    task = pax_fiddle.build(config.task)
    assert task.summary_verbosity == 1
    assert type(task).apply_init_checkpoint_rules is configs.Task.apply_init_checkpoint_rules
