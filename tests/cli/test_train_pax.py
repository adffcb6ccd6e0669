import inspect
import pathlib
import shlex
import subprocess
import sys
import time
import types

import pytest
from forking import Forked
from launching import environment, last, run

from paxclip._cli import _parser, main, train
from paxclip.configs import byte_lm


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in environment(devices=2).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def _forked(monkeypatch):
    """Spares the launcher its imports. The tests without this start it as users do."""
    monkeypatch.setattr(
        train, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": Forked})
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_forked")
def test_train_resume_and_report(tmp_path, capsys):
    text = tmp_path / 'it\'s "a" $(text), 100%=.txt'
    text.write_text("".join(f"Line number {i}.\n\n" for i in range(50)), "utf-16")
    arguments = ["train", text.name, "--log-dir", "run", "--sub-batches", "2", "--threshold", "0.1"]
    arguments += ["--fiddler", "experiments.with_sgd"]  # Adam's state takes long to save.
    assert main([*arguments, "--steps", "2"]) == 0
    assert main([*arguments, "--steps", "4", "--set", "task.train.random_seed=3"]) == 0
    output, progress = capsys.readouterr()
    assert "resumed from step 4" in output
    assert f"after 4 optimizer steps: loss {last(tmp_path / 'run', 'loss'):.3f}, norm" in output
    assert "Loss on held_out" in output
    assert "8/8" in progress
    assert "skips 0" in progress
    command = shlex.split(output.rsplit("Launcher command: ")[-1])
    assert repr(str(text)) in command[3]
    assert "PAX STATUS" in (tmp_path / "run" / "launcher.log").read_text()
    assert main([*arguments, "--sub-batches", "3"]) == 2
    assert "was started with --sub-batches 2" in capsys.readouterr().err
    assert main(["report", "run"]) == 0
    assert "clipped in 100.0% of optimizer steps" in capsys.readouterr().out


@pytest.mark.slow
def test_another_config_is_converted_and_a_dead_run_gets_one_line(capsys):
    config = f"experiments.linear(bad={list(range(200))}, save=50)"
    assert main(["train", "--config", config, "--sub-batches", "2", "--steps", "100"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert "The learner is now paxclip.learners.Learner." in lines
    assert lines[-1].startswith("paxclip: error: Training stopped: 100 anomalies in a row")


def test_a_default_that_is_spelled_out_is_the_same_run():
    parameters = inspect.signature(byte_lm.experiment).parameters
    assert {name: parameters[name].default for name in train._DEFAULTS} == train._DEFAULTS
    spelled = ["--sub-batches", "4", "--mode", "across_steps"]
    bare, full = (_parser().parse_args(["train", *flags]) for flags in ([], spelled))
    assert train._fixed_settings(bare) == train._fixed_settings(full)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "Cannot read 'missing.txt'"),
        (["."], "Is a directory"),
        (["--set", "steps"], "write PATH=VALUE"),
        (["a.txt", "--config", "x.y"], "default config alone"),
    ],
)
def test_bad_input_fails_before_the_launcher_starts(arguments, message, tmp_path, capsys):
    assert main(["train", *arguments]) == 2
    error = capsys.readouterr().err
    assert (message in error, error.count("\n")) == (True, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("_forked")
def test_a_stock_pmap_run_resumes(tmp_path, capsys):
    run(tmp_path / "run", "experiments.linear(steps=3, pmap=True)")
    arguments = ["train", "--log-dir", "run", "--config", "experiments.linear(pmap=True)"]
    assert main(arguments) == 2
    assert "with --stop-after 0" in capsys.readouterr().err
    assert main([*arguments, "--stop-after", "0"]) == 0
    assert "resumed from step 3" in capsys.readouterr().out


@pytest.mark.slow
def test_the_launcher_ends_with_the_command(tmp_path):
    command = [sys.executable, "-m", "paxclip", "train", "--log-dir", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as front:
        children = pathlib.Path(f"/proc/{front.pid}/task/{front.pid}/children")
        log = tmp_path / "run" / "launcher.log"
        while front.poll() is None and not (log.exists() and log.read_text()):
            time.sleep(0.1)
        (launcher,) = children.read_text().split()
        front.terminate()
        assert "resumes from step 0" in front.stderr.read()
    assert front.returncode == 130
    assert not pathlib.Path(f"/proc/{launcher}").exists()
