"""The input's position, under Pax's default of saving none, and what a rewind passes over."""

import functools
import pathlib
import re
import shutil

import experiments
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close
from launching import evaluate, last, launch, run, two_hosts, weights
from training import big_batches

from paxclip import optimizers
from paxclip._cli import main
from paxclip._run import anomalies, files
from paxclip.configs._checkpoints import inputs

pytestmark = pytest.mark.slow
ADOPT = {"num_sub_batches": 2, "stop_after": 3}


def sgd(**options):
    given = {"position": False, "save": 2, "adopt": ADOPT} | options
    return f"experiments.sgd({', '.join(f'{k}={v!r}' for k, v in given.items())})"


def is_trained_on(folder, config, seeds):
    close(weights(folder, config), big_batches(np.reshape(seeds, (-1, 2)))[0], 1e-5)


def test_two_bursts_under_pax_s_default_cost_only_their_batches(tmp_path, capsys):
    folder, bad = tmp_path / "run", [5, 6, 7, 10, 11, 12]
    config = sgd(bad=bad)
    assert "up to batch 8." in launch(folder, f"--fdl_config={config}", status=1)
    assert main(["rewind", str(folder)]) == 0
    with pytest.raises(optimizers.DeadRunError, match=r"up to batch 13\. .* NaN at batch 13 "):
        run(folder, config)
    assert [line.batch for line in anomalies.read(folder)] == [11, 12, 13]
    assert main(["report", str(folder)]) == 0
    output = capsys.readouterr().out
    assert "skipped 3 sub-batches (nan 3)" in output
    assert "Training stopped: 3 anomalies in a row, up to batch 13" in output
    assert main(["rewind", str(folder)]) == main(["report", str(folder)]) == 0
    output = capsys.readouterr().out
    assert "\n  step 2, " in output
    assert "Training stopped" not in output
    is_trained_on(run(folder, config), config, [n for n in range(18) if n not in bad])


def test_a_run_that_dies_before_its_first_summary_is_reported(tmp_path, capsys):
    with pytest.raises(optimizers.DeadRunError):
        run(tmp_path, sgd(bad=[0, 1, 2]))
    assert main(["report", str(tmp_path)]) == 0
    assert "skipped 3 sub-batches (nan 3)\n  Training stopped" in capsys.readouterr().out


def test_inside_one_step_a_batch_whose_rest_has_trained_is_not_passed_over(tmp_path, capsys):
    config = sgd(mode="in_step", save=6, bad=[1], source={"all_bad": (3, 4)})
    with pytest.raises(optimizers.DeadRunError, match="up to batch 5, sub-batch 1"):
        run(tmp_path, config)
    assert [line.batch for line in anomalies.read(tmp_path)] == [2, 4, 4, 5, 5]
    assert main(["rewind", str(tmp_path)]) == 0
    assert "these batches: 4-5." in capsys.readouterr().out


@pytest.mark.sample("Unplaced", "Failing")
@pytest.mark.parametrize("kind", ["Unplaced", "Failing"])
def test_without_a_position_no_batch_is_dropped_by_its_number(tmp_path, capsys, caplog, kind):
    with pytest.raises(optimizers.DeadRunError):
        run(tmp_path, sgd(kind=kind, bad=[5, 6, 7]))
    assert ("has failed to save its position" in caplog.text) == (kind == "Failing")
    assert main(["rewind", str(tmp_path), "--pass-over", "9"]) == 2
    assert "would name other data" in capsys.readouterr().err
    assert main(["rewind", str(tmp_path)]) == 0
    assert re.search("only if the same data.*take the bad data out", capsys.readouterr().out)
    is_trained_on(run(tmp_path, sgd(kind=kind)), sgd(), [*range(4), *range(8)])
    assert "The input starts anew" in caplog.text


def test_data_that_was_mended_is_not_passed_over(tmp_path, monkeypatch, caplog):
    config = sgd(bad=[5, 6, 7])
    with pytest.raises(optimizers.DeadRunError):
        run(tmp_path, config)
    assert main(["rewind", str(tmp_path)]) == 0
    draw = experiments.Rows.get_next

    def mended(self):
        self.bad = (6,)
        return jax.tree.map(jnp.asarray, draw(self))

    monkeypatch.setattr(experiments.Rows, "get_next", mended)
    run(tmp_path, config, overrides=["task.train.num_train_steps=4"])
    assert "Batch 6 is not the data that was logged" in caplog.text
    is_trained_on(run(tmp_path, config), config, [*range(6), *range(7, 13)])
    assert (last(tmp_path, "learning/batches_seen"), anomalies.read(tmp_path)) == (13, [])


def test_an_input_that_has_changed_starts_anew_and_its_own_burst_is_passed_over(tmp_path, caplog):
    run(tmp_path, sgd(steps=2))
    assert main(["rewind", str(tmp_path), "--step", "2", "--pass-over", "5"]) == 0
    with pytest.raises(optimizers.DeadRunError, match="up to batch 8"):
        run(tmp_path, config := sgd(bad=[1, 2, 3]))
    assert "starts anew, because it has changed (bad)" in caplog.text
    assert "No batch is passed over by its number alone" in caplog.text
    assert main(["rewind", str(tmp_path)]) == 0
    is_trained_on(run(tmp_path, config), config, [*range(4), 0, *range(4, 11)])


def test_under_pax_s_flag_an_input_that_has_changed_goes_on_and_trusts_no_number(tmp_path):
    run(tmp_path, sgd(steps=2, position=True))
    assert main(["rewind", str(tmp_path), "--step", "2", "--pass-over", "5"]) == 0
    config = sgd(bad=[99], position=True)
    is_trained_on(run(tmp_path, config), config, range(12))


def test_a_setting_is_told_by_its_contents_in_every_process():
    same, other = ([functools.partial(print, {"file": pathlib.Path(x)}), {0, 8}] for x in "ab")
    reordered = {8} | {0}
    assert list(reordered) != list(same[1])
    assert inputs._text(same) == inputs._text([same[0], reordered]) != inputs._text(other)


def test_two_hosts_pass_over_the_same_batches(tmp_path):
    two_hosts(folder := tmp_path / "run", config := sgd(steps=3, bad=[3, 4, 5]), status=1)
    assert main(["rewind", str(folder)]) == 0
    for log in two_hosts(folder, config):
        assert "Passing over batches from 4 on" in log
    is_trained_on(folder, config, [0, 1, 2, 6, 7, 8])


def test_a_changed_digit_in_the_position_stops_only_the_job_that_trains(tmp_path, finished_run):
    folder = shutil.copytree(finished_run(config := sgd(steps=2)), tmp_path / "run")
    file = files.checkpoints(folder)[2] / "train_input" / "process_0-of-1"
    assert file.read_text() == "4"
    file.write_text("5")
    with pytest.raises(ValueError, match=r"process_0-of-1 is not what was saved.*--step 0"):
        run(folder, config)
    evaluate(config, folder)


def test_another_number_of_hosts_is_no_damage(tmp_path, caplog):
    two_hosts(folder := tmp_path / "run", sgd(steps=2))
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    (files.checkpoints(damaged)[2] / "train_input" / "process_1-of-2").write_text("5")
    for log in two_hosts(damaged, sgd(), status=1):
        assert "process_1-of-2 is " in log
    with pytest.raises(ValueError, match="on 2 hosts, and this job has 1: use 2, or set"):
        run(folder, sgd(position=True))
    is_trained_on(run(folder, sgd()), sgd(), [*range(4), *range(8)])
    assert re.search("starts anew, because .* on 2 hosts, and this job has 1", caplog.text)


def test_the_shipped_input_goes_on_with_another_number_of_hosts(tmp_path):
    config = "experiments.tiny_lm(num_sub_batches=2, pmap=True, steps=1)"
    run(tmp_path / "run", config, sgd := "experiments.with_sgd")
    folder = files.checkpoints(tmp_path / "run")[1] / "train_input"
    for file in list(folder.iterdir()):
        file.unlink()
    for host in range(2):
        (folder / f"process_{host}-of-2").write_text("[2]")
    run(tmp_path / "run", config, sgd, overrides=["task.train.num_train_steps=2"])
    position = files.checkpoints(tmp_path / "run")[2] / "train_input" / "process_0-of-1"
    assert position.read_text() == "[4]"
