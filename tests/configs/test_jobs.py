"""How a job starts and ends: signals, locks, old checkpoints, and Pax left as it was."""

import errno
import fcntl
import gc
import shutil
import signal

import orbax.checkpoint as ocp
import pytest
from helpers import close, same_bits
from launching import evaluate, finish, launch, on_two_hosts, restore, run, weights
from paxml import checkpoint_managers
from training import big_batches

from paxclip import optimizers
from paxclip._cli import events, main
from paxclip._run import anomalies, files, lock
from paxclip.configs._checkpoints import seams
from paxclip.learners._stock import versions

pytestmark = pytest.mark.slow
SAVED = "experiments.sgd(save=2)"


def test_sigterm_saves_the_running_step_and_the_run_goes_on_from_it(tmp_path):
    folder, config = tmp_path / "run", "experiments.sgd(bad=[1], source={'term_at': 9})"
    launch(folder, f"--fdl_config={config}", status=-signal.SIGTERM)
    assert [*files.checkpoints(folder)] == [0, 2]  # The signal came from the third's batches.
    assert [line.batch for line in anomalies.read(folder)] == [2]
    seeds = [[0, 2, 3, 4], *(range(n, n + 4) for n in range(5, 25, 4))]
    close(weights(run(folder, config), config), big_batches(seeds)[0], 1e-5)


def test_sigterm_still_ends_a_worker_that_the_input_has_forked(tmp_path):
    config = "experiments.sgd(steps=1, kind='Forking', adopt={'num_sub_batches': 1})"
    launch(tmp_path / "run", f"--fdl_config={config}")
    assert [*files.checkpoints(tmp_path / "run")] == [0, 1]


@pytest.mark.sample("False")
@pytest.mark.parametrize("goes_on", [False, True])
def test_sigterm_to_one_of_two_hosts_makes_both_save_and_end(tmp_path, goes_on):
    config = "experiments.sgd(steps=9999, save=9999, bad=[1], source={'term_at': 9})"
    finish(*on_two_hosts(tmp_path / "run", config, "--exit_after_ondemand_checkpoint"), status=1)
    step = max(files.checkpoints(tmp_path / "run"))
    assert 2 <= step < 9999
    assert [line.batch for line in anomalies.read(tmp_path / "run")] == [2]
    assert len(list(files.checkpoints(tmp_path / "run")[step].glob("*/peeked_*"))) == 2
    if not goes_on:
        return
    longer = config.replace("steps=9999", f"steps={step + 2}")
    finish(*on_two_hosts(tmp_path / "run", longer))
    finish(*on_two_hosts(tmp_path / "unbroken", longer.replace("'term_at': 9", "")))
    same_bits(*(restore(tmp_path / name, longer) for name in ("run", "unbroken")))


@pytest.mark.sample("metadata/metadata")
@pytest.mark.parametrize("lost", ["metadata/metadata", "metadata", "state", "*"])
def test_old_checkpoints_that_are_half_deleted_stop_nothing(tmp_path, finished_run, capsys, lost):
    folder = shutil.copytree(finished_run(SAVED), tmp_path / "run")
    for step in (0, 2, 4):
        for part in list(files.checkpoints(folder)[step].glob(lost)):
            files.remove(part)
    assert main(["rewind", str(folder), "--step", "2"]) == 2
    assert "is missing" in capsys.readouterr().err
    assert main(["migrate", str(folder), str(tmp_path / "new"), "--from", SAVED]) == 0
    launch(folder, "--fdl_config=experiments.sgd(steps=7)")
    seeds = [range(n, n + 4) for n in range(0, 28, 4)]
    close(weights(folder, SAVED), big_batches(seeds)[0], 1e-5)


def test_a_job_that_evaluates_needs_no_optimizer_state(tmp_path, finished_run):
    config = "experiments.ours(steps=1, ema_decay=0.0)"
    folder = shutil.copytree(finished_run(config), tmp_path / "run")
    (step_dir := files.checkpoints(folder)[1]).joinpath("paxclip_digests").rmtree()
    next(step_dir.glob("state/opt_states*.m.params.w/0")).unlink()
    evaluate(config, folder)
    with pytest.raises(files.DamageError, match=r"m\.params\.w/0 is missing"):
        run(folder, config)


@pytest.mark.skipif(not versions.IS_MAIN, reason="Only Pax's main branch has this fault.")
def test_a_host_with_one_device_evaluates_while_it_trains(tmp_path):
    flags = ("--fdl_config=experiments.tiny_lm(steps=1)", "--fiddler=experiments.with_sgd")
    launch(tmp_path / "run", *flags, "--eval_on_test", devices=1)
    assert events.read_run(tmp_path / "run").held_out["held_out"].values[-1] > 0


def test_a_variable_that_the_checkpoint_never_had_is_no_damage(tmp_path, finished_run):
    folder = shutil.copytree(finished_run("experiments.linear(steps=3)"), tmp_path / "run")
    with pytest.raises(ValueError, match=r"holds no mdl_vars.params.table, .*: give the"):
        run(folder, "experiments.uneven", "paxclip.configs.adopt")


def test_pax_is_left_as_it_was_when_a_job_ends(tmp_path, monkeypatch):
    def parts():
        wait = ocp.checkpoint_utils.wait_for_new_checkpoint
        return [x.__module__[:5] for x in (checkpoint_managers.OrbaxCheckpointManager, wait)]

    seams._jobs.clear()  # The tracebacks of other tests' failed evaluations may be alive.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    stock = ["paxml", "orbax"]
    run(tmp_path / "ours", config := "experiments.sgd(steps=1)")
    assert parts() == stock
    evaluate(config, tmp_path / "ours")
    gc.collect()
    assert parts() == stock
    with pytest.raises(optimizers.DeadRunError):
        run(tmp_path / "dead", "experiments.ours(bad=[0, 1], stop_after=2, steps=2)")
    assert parts() == stock
    (files.checkpoints(tmp_path / "dead")[0] / "state").rmtree()
    with pytest.raises(files.DamageError) as raised:  # This keeps the job's frame.
        evaluate(config, tmp_path / "dead")
    run(tmp_path / "stock", "experiments.linear(steps=1)")
    assert raised.traceback
    has_digests = [any(x.rglob("paxclip_digests")) for x in sorted(tmp_path.iterdir())]
    assert has_digests == [True, True, False]


@pytest.mark.sample("37")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_keeps_no_run_from_starting(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / lock.LAUNCHER).write_text("left by a killed run")
    assert [*files.checkpoints(run(tmp_path, "experiments.sgd(steps=0)"))] == [0]
