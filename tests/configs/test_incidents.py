"""The anomaly log, rewinding, damaged checkpoints, and a log folder's one writer."""

import re
import shutil

import experiments
import numpy as np
import pytest
from helpers import close
from launching import launch, run, weights
from paxml import executors, train
from paxml.parameterized_experiment import ParameterizedExperiment
from praxis import pax_fiddle
from training import big_batches

from paxclip import configs, optimizers
from paxclip._cli import events, main
from paxclip._run import anomalies, files, lock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "length", "expected"),
    [
        ("across_steps", 2, [(1, 0, 2, None), (4, 1, 5, None)]),
        ("across_steps", 1, [(1, 1, 2, None), (4, 3, 5, None)]),
        ("in_step", 2, [(1, 1, 2, 1), (4, 4, 5, 1)]),
    ],
)
def test_every_mode_logs_its_skips_and_saves_the_first_batch(tmp_path, mode, length, expected):
    options = f"adopt={{'num_sub_batches': {length}}}, learner={{'save_bad_batches': 1}}"
    found = events.read_run(run(tmp_path, f"experiments.sgd({mode!r}, bad=[1, 4], {options})"))
    assert [(x.step, x.optimizer_step, x.batch, x.sub_batch) for x in found.skips] == expected
    # The third is the FP8 maximum. Across steps XLA takes it over the devices, and loses the NaN.
    flaws = {(x.cause, x.norm, x.loss, x.num_nonfinite) for x in found.skips}
    assert flaws == {("nan", "nan", "nan", 3 if mode == "in_step" else 2)}
    (saved,) = (tmp_path / "bad_batches").iterdir()
    assert (saved.name, np.isnan(np.load(saved)["x"]).sum()) == ("2.host_0.npz", 3)
    if (mode, length) == ("across_steps", 2):
        losses = big_batches([(0, 2), (3, 5), (6, 7), (8, 9), (10, 11)])[1]
        close(found.loss().values, losses, 1e-5)


class RejectsSecondWindow(optimizers.Guard):
    def reject_window(self, state, sample):
        return sample.sub_batches == 4


class RejectsEveryOther(optimizers.Guard):
    def reject_sub_batch(self, state, sample):
        return sample.sub_batches % 2 == 0


def test_a_run_whose_guard_keeps_rejecting_says_so(tmp_path, caplog, capsys):
    config = experiments.sgd("across_steps", 40, adopt={"num_sub_batches": 2})
    config.task.train.learner.set(guard=RejectsEveryOther())
    train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)
    assert "keep rejecting: 40 of the last 80 sub-batches, which is 50.0%" in caplog.text
    assert main(["report", str(tmp_path)]) == 0
    assert re.search(r"keep rejecting: 32 of the last 6\d sub-batches", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:paxclip.*(fewer rows than the 8 devices|8 replicas cannot)")
def test_the_log_names_a_culprit_and_a_rejected_window(tmp_path):
    config = experiments.sgd("across_steps", 2, adopt={"num_sub_batches": 2})
    config.task.train.learner.set(guard=RejectsSecondWindow())
    train.train_and_evaluate(pax_fiddle.build(config), tmp_path / "a", False, False)
    (line,) = anomalies.read(tmp_path / "a")
    assert (line.cause, line.span) == ("spike", (3, 4))
    close(line.loss, big_batches([(0, 1), (2, 3)])[1][1], 1e-5)
    run(
        tmp_path / "b",
        "experiments.sgd('in_step', 1, learner={'skip_step_gradient_norm_value': 1e-3})",
    )
    lines = anomalies.read(tmp_path / "b")
    assert [(x.cause, x.culprit, x.norm > 0.1) for x in lines] == [
        ("threshold", "params/w", True)
    ] * 4


def test_a_rewind_across_steps_goes_before_the_burst_and_deletes_nothing(tmp_path, capsys):
    adopt = {"num_sub_batches": 2, "stop_after": 5}
    config = f"experiments.sgd('across_steps', 8, save=2, bad={list(range(6, 14))}, adopt={adopt})"
    with pytest.raises(optimizers.DeadRunError, match=f"paxclip rewind {tmp_path}"):
        run(tmp_path, config)
    assert main(["rewind", str(tmp_path), "--pass-over", "1", "--pass-over", "13-14"]) == 0
    assert "resumes from step 4" in capsys.readouterr().out
    aside = tmp_path / "rewound" / "1"
    assert ([*files.checkpoints(tmp_path)], [*files.checkpoints(aside)]) == ([0, 4], [8])
    assert (len(anomalies.read(aside)), anomalies.read(tmp_path)) == (6, [])
    assert main(["rewind", str(tmp_path)]) == 2
    run(tmp_path, config, overrides=["task.train.num_train_steps=10"])
    seeds = np.reshape([*range(6), *range(14, 24)], (8, 2))
    close(weights(run(tmp_path, config), config), big_batches(seeds)[0], 1e-5)


def remove(path):
    (shutil.rmtree if path.is_dir() else type(path).unlink)(path)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("config", "damage", "part"),
    [
        ("ours(steps=1)", remove, "state/mdl_vars.params.w/0"),
        ("ours(steps=1)", remove, "state/mdl_vars.params.w/.zarray"),
        ("ours(steps=1)", remove, "state/mdl_vars.params.w"),
        ("ours(steps=1)", cut, "state/mdl_vars.params.w/0"),
        ("ours(steps=1)", cut, "train_input/process_0-of-1"),
        ("linear(steps=3, pmap=True)", cut, "state/checkpoint"),
    ],
)
def test_damage_is_named_on_resume_and_in_migrate(
    tmp_path, finished_run, capsys, config, damage, part
):
    config = f"experiments.{config}"
    folder = shutil.copytree(finished_run(config), tmp_path / "run")
    damage(folder / "checkpoints" / [*files.checkpoints(folder).values()][-1].name / part)
    assert main(["migrate", str(folder), str(tmp_path / "new"), "--from", config]) == 2
    with pytest.raises(ValueError, match=r"paxclip rewind .* --step 0") as raised:
        run(folder, config, "paxclip.configs.adopt")
    for message in (capsys.readouterr().err, str(raised.value)):
        assert part.removeprefix("state/") in message
    assert not (tmp_path / "new" / "checkpoints").exists()


def test_the_launcher_names_cut_metadata_and_refuses_a_second_writer(tmp_path, finished_run):
    folder = shutil.copytree(finished_run("experiments.ours(steps=1)"), tmp_path / "run")
    unfinished = folder / "checkpoints" / "checkpoint_00000009.orbax-checkpoint-tmp-1"
    unfinished.mkdir()
    with lock.held(folder, lock.LAUNCHER):
        assert "Another process is" in launch(folder, "--fdl_config=experiments.ours", status=1)
    assert unfinished.exists()
    cut(file := folder / "checkpoints" / "checkpoint_00000001" / "metadata" / "metadata")
    assert f"{file} is damaged" in launch(folder, "--fdl_config=experiments.ours", status=1)


def test_a_run_that_is_clipped_to_nothing_stops_and_is_not_sent_to_rewind(tmp_path):
    config = "experiments.sgd(adopt={'num_sub_batches': 2, 'clip_norm': 1e-9, 'stop_after': 3})"
    with pytest.raises(optimizers.DeadRunError, match="3 steps in a row were clipped") as raised:
        run(tmp_path, config)
    assert "rewind" not in str(raised.value)


def test_a_resume_in_mid_window_logs_what_an_unbroken_run_does(tmp_path):
    options = "mode='across_steps', bad=[4], learner={'on_anomaly': 'skip_window'}"
    config = f"experiments.sgd(steps=3, {options}, source={{'empty': (8, 9, 10, 11)}})"
    for steps in (6, 10, 12):
        run(tmp_path, config, overrides=[f"task.train.num_train_steps={steps}"])
    lines = anomalies.read(tmp_path)
    assert [(line.cause, line.span) for line in lines] == [("nan", (5, 5)), ("empty", (9, 12))]


@pytest.fixture
def saved(tmp_path, finished_run):
    """A run of whole windows, with checkpoints at steps 0, 2, 4 and 6."""
    return shutil.copytree(finished_run("experiments.sgd(save=2)"), tmp_path / "run")


def test_an_executor_of_one_s_own_and_a_warm_start_refuse_damage_too(tmp_path, saved):
    (saved / "checkpoints/checkpoint_00000006/state/mdl_vars.params.w/0").unlink()

    class Own(ParameterizedExperiment):
        def executor(self):
            return executors.DefaultExecutor()

    custom, warm = experiments.sgd(), experiments.sgd()
    pax_fiddle.update_callable(custom, Own)
    configs.adopt(custom)
    experiments.warm_from(saved / "checkpoints", custom, warm)
    for config, folder in ((custom, saved), (warm, tmp_path / "warm")):
        with pytest.raises(ValueError, match=r"params\.w/0 is missing"):
            train.train_and_evaluate(pax_fiddle.build(config), folder, False, False)


def test_pax_s_learner_may_not_drop_the_accumulator(saved):
    config = experiments.sgd()
    config.task.train.learner = experiments.linear().task.train.learner
    with pytest.raises(ValueError, match="is of a run of whole windows"):
        train.train_and_evaluate(pax_fiddle.build(config), saved, False, False)


def test_migrate_names_a_lost_position(tmp_path, saved, capsys):
    (saved / "checkpoints/checkpoint_00000006/train_input/process_0-of-1").unlink()
    assert main(["migrate", str(saved), str(tmp_path / "new"), "--from", "experiments.sgd"]) == 2
    assert "process_0-of-1 is missing" in capsys.readouterr().err


def test_a_rewind_says_what_it_cannot_pass_over(saved, capsys, caplog):
    assert main(["rewind", str(saved), "--step", "4", "--pass-over", "10-14"]) == 0
    output = capsys.readouterr().out
    assert "stays in its weights" in output
    assert "no position" not in output
    run(saved, "experiments.sgd(save=2)")
    assert "already been given the batches up to 16" in caplog.text
