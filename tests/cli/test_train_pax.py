import contextlib
import inspect
import os
import pathlib
import shlex
import signal
import subprocess
import sys
import time
import types

import jax
import pytest
from forking import Forked
from launching import environment, last, run

from paxclip._cli import _parser, main, train
from paxclip._cli.train import resuming
from paxclip._cli.train.progress import Progress
from paxclip._run.history import History
from paxclip.configs import byte_lm


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    jax.devices()  # This process must not take its own number of devices from the launcher's.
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
    arguments += ["--mode", "across_steps"]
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
    text.write_text("Other.\n\nText.")
    assert main(arguments) == 2
    assert "text files had other contents" in capsys.readouterr().err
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
    assert parameters["num_sub_batches"].default == train._DEFAULT_LENGTH
    assert byte_lm.experiment().task.train.learner.optimizer.whole_windows
    spelled = ["--sub-batches", "4", "--mode", "whole_windows"]
    bare, full = (_parser().parse_args(["train", *flags]) for flags in ([], spelled))
    assert train._fixed_settings(bare) == train._fixed_settings(full)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "Cannot read 'missing.txt'"),
        (["."], "Is a directory"),
        (["--set", "steps"], "write PATH=VALUE"),
        (["--", "--job_log_dir=x"], "give --log-dir"),
        (["--sub-batches", "0:2,5:4", "--mode", "in_step"], "cannot follow a ramp"),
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
    assert main([*arguments, "--sub-batches", "2", "--skip-spikes"]) == 0
    output, notes = capsys.readouterr()
    assert "resumed from step 3" in output
    assert "so they start anew" in notes


@pytest.mark.slow
@pytest.mark.usefixtures("_forked")
def test_a_run_rewinds_by_itself_a_bounded_number_of_times(tmp_path, capsys):
    config = f"experiments.linear(bad={list(range(4, 13))}, save=2, pmap=True)"
    arguments = ["train", "--config", config, "--log-dir", "run", "--global-batch", "0:32,4:48"]
    arguments += ["--steps", "5", "--stop-after", "4", "--rewinds", "1"]
    arguments += ["--", "--tensorstore_use_ocdbt"]
    assert main(arguments) == 2
    assert capsys.readouterr().err.count("Training stopped") == 2
    assert main(arguments) == 0
    assert "after 5 optimizer steps" in capsys.readouterr().out
    assert last(tmp_path / "run", "learning/batches_seen") == 4 * 2 + 3 + 9
    assert list(tmp_path.glob("run/checkpoints/*5/state/manifest.ocdbt"))


@pytest.mark.sample("SIGKILL")
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda x: x.name)
def test_the_launcher_ends_with_the_command_and_a_second_is_refused(tmp_path, number, capsys):
    command = [sys.executable, "-m", "paxclip", "train", "--log-dir", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as front:
        children = pathlib.Path(f"/proc/{front.pid}/task/{front.pid}/children")
        while front.poll() is None and not (tmp_path / "run" / "paxclip_train.json").exists():
            time.sleep(0.1)
        (launcher,) = children.read_text().split()
        record = (tmp_path / "run" / "paxclip_train.json").read_text()
        assert main(["train", "--log-dir", "run", "--sub-batches", "3"]) == 2
        assert "Another process is writing to run" in capsys.readouterr().err
        assert (tmp_path / "run" / "paxclip_train.json").read_text() == record
        if number == signal.SIGKILL:  # Stopped, it cannot end on finding that nobody reads its log.
            os.kill(int(launcher), signal.SIGSTOP)
        front.send_signal(number)
        assert ("resumes from step 0" in front.stderr.read()) == (number == signal.SIGTERM)
    assert front.returncode == (130 if number == signal.SIGTERM else -number)
    deadline = time.monotonic() + 60
    while (goes_on := is_alive(launcher)) and time.monotonic() < deadline:
        time.sleep(0.1)
    if goes_on:
        os.kill(int(launcher), signal.SIGKILL)
    assert not goes_on


def is_alive(process):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "(zombie)" not in pathlib.Path(f"/proc/{process}/status").read_text()
    return False


def as_host(monkeypatch, tmp_path, index, body):
    """Puts a small program in the launcher's place, which logs as that does."""
    script = tmp_path / "launcher.py"
    first = f"print('I1 setup_jax.py:77] JAX process: {index} / 2', flush=True)"
    script.write_text(f"import os, pathlib, signal, sys, time\n{first}\n{body}\n")
    monkeypatch.setattr(train, "launcher_command", lambda _: [sys.executable, str(script)])


@pytest.mark.slow
@pytest.mark.usefixtures("_forked")
def test_a_termination_of_the_command_saves_a_checkpoint(tmp_path, monkeypatch, capsys):
    read = Progress._take

    def terminating(self, *summary):
        if self.step == 8 and not terminated:
            terminated.append(os.kill(os.getpid(), signal.SIGTERM))
        read(self, *summary)

    terminated = []
    monkeypatch.setattr(Progress, "_take", terminating)
    config = "experiments.stock_sgd(steps=99999, save=99999, position=False)"
    assert main(["train", "--log-dir", "run", "--config", config, "--sub-batches", "2"]) == 130
    assert 8 <= (step := resuming.saved_step("run")) < 99999
    assert f"resumes from step {step}." in capsys.readouterr().err


def test_another_host_writes_nothing_and_waits_for_the_rewind(tmp_path, monkeypatch, capsys):
    body = """
if not os.path.exists("run/paxclip_history.json"):
    sys.exit("DeadRunError: Training stopped: see paxclip rewind")"""
    as_host(monkeypatch, tmp_path, 1, body)
    histories = iter([History(rewinds=[0], rewinding="rewound/1"), History(rewinds=[0])])
    clock = {"monotonic": time.monotonic, "sleep": lambda _: next(histories).write("run")}
    monkeypatch.setattr(train, "time", types.SimpleNamespace(**clock))
    assert main(["train", "--log-dir", "run", "--rewinds", "1"]) == 0
    assert next(histories, None) is None
    assert "Waiting for the first host" in capsys.readouterr().err
    assert not (tmp_path / "run" / "paxclip_train.json").exists()


@pytest.mark.parametrize("start", [0, 48])
def test_only_settings_that_have_trained_bind_a_folder(tmp_path, start):
    def save(name):
        (tmp_path / "checkpoints" / f"checkpoint_{name}").mkdir(parents=True)

    save(start)
    resuming.require_same_run(tmp_path, {"--sub-batches": 3})()
    save("00000050.orbax-checkpoint-tmp-1")
    resuming.require_same_run(tmp_path, {"--sub-batches": 4})()
    save("00000050")
    resuming.require_same_run(tmp_path, {"--sub-batches": 4})()
    with pytest.raises(ValueError, match="started with --sub-batches 4"):
        resuming.require_same_run(tmp_path, {"--sub-batches": 3})


@pytest.mark.parametrize("text", ["", "[]", '{"start": 0'])
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / "paxclip_train.json").write_text(text)
    with pytest.raises(ValueError, match=r"paxclip_train\.json is damaged"):
        resuming.require_same_run(tmp_path, {})
