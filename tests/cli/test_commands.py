"""What the command line does without Pax."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib import image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

import paxclip
from paxclip._cli import _parser, events, main
from paxclip._cli.report import picture
from paxclip._run import anomalies, files
from paxclip._run.history import History


def write_events(log_dir, name, steps, **series):
    """`a__b` stands for the tag `learning/a/b`."""
    folder = log_dir / "summaries" / "train"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"events.out.tfevents.{name}").open("wb") as file:
        writer = RecordWriter(file)
        for key, values in series.items():
            tag = key if key == "loss" else f"learning/{key.replace('__', '/')}_scalar"
            for step, value in zip(steps, values, strict=True):
                summary = summary_pb2.Summary(value=[{"tag": tag, "simple_value": value}])
                writer.write(event_pb2.Event(step=step, summary=summary).SerializeToString())
    return folder / f"events.out.tfevents.{name}"


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_nothing_heavy(flag):
    command = [sys.executable, "-X", "importtime", "-m", "paxclip", flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("usage: paxclip" if flag == "--help" else paxclip.__version__) in result.stdout
    assert not any(name in result.stderr for name in ("jax", "numpy", "tensor"))


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["train", "--steps", "0"],
        ["train", "--threshold", "nan"],
        ["train", "--stop-after=-1"],
        ["migrate", "a", "b"],
    ],
)
def test_bad_arguments_get_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("command", ["train", "check", "report", "migrate", "rewind"])
def test_the_help_explains_every_flag(command, capsys):
    (commands,) = _parser()._subparsers._group_actions
    assert all(len(flag.help.split()) > 3 for flag in commands.choices[command]._actions)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: paxclip {command}" in capsys.readouterr().out


def test_the_report_counts_windows_that_made_no_step(tmp_path, capsys):
    write_events(
        tmp_path, 0, [1, 2], loss=[2, 1], skipped_sub_batches=[0, 0], skipped_windows=[1, 2]
    )
    assert main(["report", str(tmp_path)]) == 0
    assert "2 windows made no step, by step 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rejected", "skipped", "said"),
    [
        ([10, 50, 130], [10, 50, 130], "80 of the last 4000 sub-batches, which is 2.0%"),
        ([0, 0, 100], [0, 0, 0], "100 of the last 1000 windows, which is 10.0%"),
        ([8, 10, 12], [8, 10, 12], None),
    ],
)
def test_the_report_says_when_a_guard_keeps_rejecting(tmp_path, capsys, rejected, skipped, said):
    lost = np.subtract(rejected, skipped)
    series = {"sub_batches": [4000, 8000, 12000], "optimizer_steps": [1000, 2000, 3000] - lost}
    series |= {"anomalies__spike": rejected, "skipped_sub_batches": skipped}
    write_events(tmp_path, 0, [1, 2, 3], loss=[3, 2, 1], skipped_windows=lost, **series)
    assert main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert f"keep rejecting: {said}" in output if said else "keep rejecting" not in output


def test_without_pax_the_commands_say_what_they_need(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "paxml", None)
    assert main(["check", "x"]) == 2
    assert capsys.readouterr().err.startswith("paxclip: error: This needs Pax")


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_folder_without_events_gets_one_line(tmp_path, name, capsys):
    assert main(["report", str(tmp_path / name)]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_killed_and_resumed_run(tmp_path):
    killed = write_events(tmp_path, 1, range(1, 7), loss=[9.0] * 6)
    killed.write_bytes(killed.read_bytes()[:-5])
    assert list(events.read_run(tmp_path).scalars["loss"].steps) == [1, 2, 3, 4, 5]
    write_events(tmp_path, 2, [3, 4], loss=[1.0, 2.0])
    write_events(tmp_path, 3, [])
    assert list(events.read_run(tmp_path).scalars["loss"].values) == [9, 9, 1, 2]


def test_a_migrated_run_has_no_norm_until_its_first_window_ends(tmp_path):
    series = {"optimizer_steps": [6, 6, 7, 7, 8], "raw_grad_norm": [0, 0, 5, 5, 4]}
    write_events(tmp_path, 1, range(5), loss=[1.0] * 5, **series)
    assert list(events.read_run(tmp_path).window_norms()) == [5, 4]


def test_a_path_becomes_absolute_and_a_bucket_stays_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(files.path("run")) == str(tmp_path / "run")
    assert str(files.path("gs://bucket/run")) == "gs://bucket/run"


def test_the_report_overlays_our_run_and_a_stock_one(tmp_path, capsys):
    ours, stock = tmp_path / "ours $x^$", tmp_path / "stock"
    write_events(
        ours,
        1,
        range(1, 6),
        loss=[3, 2, np.nan, 2, 1],
        optimizer_steps=[0, 1, 1, 1, 2],
        raw_grad_norm=[0, 1, 1, 1, 3],
        sub_batch_grad_norm=[1, 2, np.inf, 4, 5],
        clip_rate=[0, 0, 0, 0, 0.5],
        skipped_sub_batches=[0, 0, 1, 1, 1],
        anomalies__inf=[0, 0, 1, 1, 1],
        anomalies__nan=[0] * 5,
        head__raw_grad_norm=[0, 1, 1, 1, 2],
        noise_scale__critical_batch=[0, 0, 0, 0, 1500],
    )
    write_events(stock, 1, [1, 2], loss=[3, 2], raw_grad_norm=[2, 4], clipped_grad_norm=[2, 3])
    assert main(["report", str(ours), str(stock)]) == 0
    output = capsys.readouterr().out
    for expected in (
        "full-batch norm: p10 1.2, p50 2, p90 2.8, p99 2.98, p100 3 (of 2 logged)",
        "clipped in 50.0% of optimizer steps",
        "skipped 1 sub-batches (inf 1)",
        "norm of head: p10 1.1, p50 1.5",
        "clipped in 50.0% of logged steps",
        "critical batch 1,500",
        "norm of each step: p10 2.2",
    ):
        assert expected in output
    assert image.imread(ours / "report.png").std() > 0.01
    figure = picture.draw([events.read_run(ours), events.read_run(stock)])
    assert [len(axes.lines) for axes in figure.axes] == [3, 3, 2, 1, 1, 1]


def test_the_picture_has_the_window_s_loss_by_optimizer_step_and_no_empty_panel(tmp_path):
    series = {"window_loss": [3, 2, 1], "optimizer_steps": [1, 2, 4]}
    write_events(tmp_path, 1, [4, 8, 17], loss=[9, np.nan, 9], **series)
    line = anomalies.Line(step=7, optimizer_step=1, batch=8, cause="nan", norm="nan", loss="nan")
    anomalies.append(tmp_path, [line])
    History(rewinds=[8]).write(tmp_path)
    (axes,) = picture.draw([events.read_run(tmp_path)]).axes
    assert [list(each.get_xdata()) for each in axes.lines] == [[1, 2, 4], [1], [2]]
    assert list(axes.lines[0].get_ydata()) == [3, 2, 1]


def test_a_damaged_event_file_is_named(tmp_path, capsys):
    path = write_events(tmp_path, 1, range(1, 7), loss=[9.0] * 6)
    events.read_run(tmp_path)
    assert not capsys.readouterr().err
    data = path.read_bytes()
    path.write_bytes(data[:100] + b"\xff" * 8 + data[108:])
    assert len(events.read_run(tmp_path).loss().steps) < 6
    assert f"{path} is damaged" in capsys.readouterr().err
