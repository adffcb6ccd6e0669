"""Under `paxml.main`: devices, hosts, kills, dead runs, evaluation and warm starts."""

import shutil
import signal

import numpy as np
import pytest
from experiments import ours
from helpers import close, distance, flat, same_bits
from launching import last, launch, restore, run, two_hosts
from paxml import tasks_lib, train
from praxis import pax_fiddle
from training import rows

from paxclip import optimizers
from paxclip._cli import events
from paxclip.learners._stock import versions

pytestmark = pytest.mark.slow


def test_the_main_job_resumes_in_mid_window_on_another_mesh(tmp_path):
    def config(mesh_shape=None):
        return (
            f"experiments.tiny_lm(num_sub_batches=3, mode='across_steps', mesh_shape={mesh_shape})"
        )

    whole, broken, sgd = tmp_path / "whole", tmp_path / "broken", "experiments.with_sgd"
    saving = "--fdl.task.train.save_interval_steps=4"
    launch(whole, f"--fdl_config={config()}", f"--fiddler={sgd}", saving, devices=4)
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("*00000008", "*00000009"))
    run(broken, config((2, 2, 2)), sgd)
    middle, expected, found = (
        restore(folder, config(), sgd, step=step)
        for folder, step in ((whole, 4), (whole, 9), (broken, 9))
    )
    assert optimizers.metrics(middle)["accumulate/position"] == 1
    changes = [flat(state.mdl_vars) - flat(middle.mdl_vars) for state in (found, expected)]
    assert distance(*changes) < 1e-5


def test_sigkill_in_mid_window_and_while_saving(tmp_path):
    def config(**options):
        options = {
            "steps": 18,
            "save": 5,
            "bad": [3],
            "everything": True,
            "stop_after": 9,
        } | options
        return f"experiments.ours({', '.join(f'{k}={v}' for k, v in options.items())})"

    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    launch(unbroken, f"--fdl_config={config()}")
    launch(killed, f"--fdl_config={config(kill_at=12)}", status=-signal.SIGKILL)
    dying = "--fiddler=experiments.die_while_saving(15)"
    launch(killed, f"--fdl_config={config()}", dying, status=-signal.SIGKILL)
    assert any("tmp" in path.name for path in (killed / "checkpoints").iterdir())
    assert "initial global_step=10" in launch(killed, f"--fdl_config={config()}")
    assert optimizers.metrics(restore(killed, config(), step=10))["accumulate/position"] == 1
    same_bits(restore(killed, config()), restore(unbroken, config()))


@pytest.mark.sample("whole_windows")
@pytest.mark.parametrize("mode", ["across_steps", "in_step", "whole_windows"])
@pytest.mark.filterwarnings("ignore:paxclip.*4 rows, which 8 replicas cannot share")
def test_two_hosts_match_one_and_skip_together(tmp_path, mode):
    config = f"experiments.ours(mode={mode!r}, bad=[2], stop_after=5)"
    for log in two_hosts(tmp_path / "two", config):
        assert "paxclip: anomaly: NaN at batch 3" in log
    found, expected = (
        restore(each, config) for each in (tmp_path / "two", run(tmp_path / "one", config))
    )
    close(found.mdl_vars, expected.mdl_vars, 1e-5, 1e-6)
    assert optimizers.metrics(found)["accumulate/skipped_sub_batches"] == 1
    assert [line.batch for line in events.read_run(tmp_path / "two").skips] == [3]


@pytest.mark.sample("pmap")
@pytest.mark.parametrize("layout", ["one device", "pmap", "mesh", "two hosts"])
def test_losses_of_one_s_own_give_stock_pax_s_big_batch(tmp_path, layout):
    def change(mode):
        terms = "'tokens', 'labelled', 'contrastive', 'balance'"
        config = f"own_losses.experiment({terms}, mode={mode!r}, pmap={layout == 'pmap'})"
        if layout == "two hosts" and mode:
            two_hosts(tmp_path / mode, config)
        else:
            devices = 2 if layout in ("pmap", "mesh") else 1
            launch(tmp_path / str(mode), f"--fdl_config={config}", devices=devices)
        first, end = (restore(tmp_path / str(mode), config, step=n).mdl_vars for n in (0, 3))
        return flat(end) - flat(first)

    whole = change(None)
    for mode in ("whole_windows", "in_step"):
        assert distance(change(mode), whole) < 1e-5


def test_a_dead_run_stops_on_every_host_and_resumes(tmp_path):
    dead = f"experiments.ours(steps=40, bad={list(range(11, 40))}, stop_after=3, save=5)"
    for log in two_hosts(tmp_path / "run", dead, status=1):
        assert "DeadRunError: Training stopped: 4 anomalies in a row, up to batch 15" in log
        assert "in 2 variables; the loss was not finite" in log
    state = restore(tmp_path / "run", dead)
    assert (state.step, np.isfinite(flat(state)).all()) == (10, True)
    two_hosts(tmp_path / "run", "experiments.ours(steps=16, stop_after=3)")
    assert last(tmp_path / "run", "learning/optimizer_steps") == 4


def test_under_pmap_a_dead_run_stops_too(tmp_path):
    with pytest.raises(optimizers.DeadRunError, match="NaN at batch 12"):
        run(tmp_path, "experiments.ours(pmap=True, bad=[10, 11], stop_after=2)")


def test_an_alarm_that_nothing_will_read_warns(tmp_path):
    config = ours(stop_after=2, steps=1)
    config.cls = config.cls.__bases__[1]
    with pytest.warns(UserWarning, match="stop_after cannot stop this run"):
        train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)


def test_another_window_length_on_resume(tmp_path):
    run(tmp_path, "experiments.ours(4, steps=7)")
    with pytest.raises(ValueError, match=r"holds an accumulator.*`paxclip migrate`"):
        run(tmp_path, "experiments.ours(1)")
    with pytest.raises(ValueError, match="would end after 2 optimizer steps"):
        run(tmp_path, "experiments.ours(2, steps=10)")


def test_another_window_length_is_refused_where_skips_make_the_counts_add_up(tmp_path):
    run(tmp_path, "experiments.ours(2, steps=7, bad=[0, 1, 2])")
    with pytest.raises(ValueError, match="does not fit num_sub_batches=3"):
        run(tmp_path, "experiments.ours(3)")


@pytest.mark.sample("False")
@pytest.mark.parametrize("pmap", [False, True])
def test_checkpoints_pass_both_ways_without_accumulation(tmp_path, finished_run, pmap):
    shutil.copytree(
        finished_run(f"experiments.linear(steps=3{', pmap=True' * pmap})"), tmp_path / "mixed"
    )
    run(tmp_path / "mixed", f"experiments.ours(1, steps=6, pmap={pmap})")
    config = f"experiments.linear(steps=9, pmap={pmap})"
    with versions.restoring():  # On its main branch, stock Pax cannot resume its own run without.
        found, expected = (restore(run(tmp_path / x, config), config) for x in ("mixed", "stock"))
    close(found.mdl_vars, expected.mdl_vars, 1e-5)


def test_evaluation_from_the_ema_and_warm_starts(tmp_path):
    source, config = tmp_path / "source", "experiments.ours(steps=14)"
    run(source, config, overrides=["task.train.eval_use_ema_states=True"])
    state = restore(source, config)
    average = tasks_lib.extract_ema(state).mdl_vars["params"]
    assert distance(average["w"], state.mdl_vars["params"]["w"]) > 0.01
    batch = rows(16)
    errors = np.square(batch.x @ average["w"] + average["aux"])
    close(
        events.read_run(source).held_out["held_out"].values[-1],
        np.average(errors, weights=batch.mask),
        1e-5,
    )

    warm, old = ours(steps=0), ours()
    rules = tasks_lib.CheckpointLoadingRules(
        task_p=old.task,
        load_rules=[("params/w", "ema/params/w"), ("params/aux", "params/aux")],
        input_specs_provider_p=pax_fiddle.build(old).get_input_specs_provider_params(),
    )
    warm.task.train.init_from_checkpoint_rules = {str(source / "checkpoints"): rules}
    train.train_and_evaluate(pax_fiddle.build(warm), tmp_path / "warm", False, False)
    started = restore(tmp_path / "warm", config).mdl_vars["params"]
    same_bits([started["w"], started["aux"]], [average["w"], state.mdl_vars["params"]["aux"]])
