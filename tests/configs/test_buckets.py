"""Training, resuming, rewinding and migrating in a bucket, stopped at every write."""

import collections
import functools
import shutil
import sys
import types

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from bucket import Bucket, objects
from helpers import close, same_bits
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from launching import restore, run, weights
from training import big_batches

from paxclip import optimizers
from paxclip._cli import main, rewind
from paxclip._run import anomalies, files
from paxclip._run.history import History
from paxclip.configs._checkpoints import seams
from paxclip.learners._learner.reports import on_host
from paxclip.learners._program import journal

pytestmark = pytest.mark.slow
OPTIONS = "adopt={'num_sub_batches': 2}, learner={'save_bad_batches': 2}"
CONFIG = f"experiments.sgd(steps=4, save=2, bad=[1, 6], {OPTIONS})"
SEEDS = [(0, 2), (3, 4), (5, 7), (8, 9)]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WRITE_SECONDS", 0)
    return Bucket(tmp_path / "bucket", monkeypatch)


def test_a_run_that_stops_at_any_write_resumes_as_if_unbroken(bucket, some):
    with bucket.stopped_at_every_write(folder := bucket.root / "run") as stopped:
        run(folder, CONFIG)

    def what_a_resume_reads(each):
        own = {k: x for k, x in objects(each).items() if k.startswith(("anom", "bad", "paxclip"))}
        steps = (files.checkpoints(each, finished=flag) for flag in (True, False))
        return *map(tuple, steps), tuple(sorted(own.items()))

    distinct = {what_a_resume_reads(each): each for each in stopped}
    assert len(distinct) > 8
    for each in some([*distinct.values(), folder], 3):
        close(weights(run(each, CONFIG), CONFIG), big_batches(SEEDS)[0], 1e-5)
        assert [line.batch for line in anomalies.read(each)] == [2, 7]
        saved = sorted((each / "bad_batches").iterdir())
        assert [np.isnan(np.load(file)["x"]).sum() for file in saved] == [3, 3]


def test_a_rewind_that_stops_at_any_write_loses_nothing(bucket, some):
    folder = run(bucket.root / "run", CONFIG)
    before = objects(folder / "checkpoints")
    with bucket.stopped_at_every_write(folder) as stopped:
        assert main(["rewind", str(folder), "--step", "0"]) == 0
    assert objects(folder / "checkpoints") | objects(folder / "rewound/1/checkpoints") == before
    assert len(stopped) > len(before)
    with pytest.raises(ValueError, match="`paxclip rewind` has not finished"):
        run(stopped[len(stopped) // 2], CONFIG)
    for each in some(stopped[:-1], 6):
        for step, path in files.checkpoints(each, finished=False).items():
            if step not in files.checkpoints(each):  # Orbax does this when any job starts.
                shutil.rmtree(path)
        assert main(["rewind", str(each), "--step", "0"]) == 0
        for part in ("checkpoints", "rewound", "paxclip_history.json", "anomalies.jsonl"):
            assert objects(each / part) == objects(folder / part)
    close(weights(run(folder, CONFIG), CONFIG), big_batches(SEEDS)[0], 1e-5)
    assert anomalies.read(folder) == []


def test_a_migration_that_stops_at_any_write_shows_no_partial_checkpoint(bucket, some):
    old, new = run(bucket.root / "old", CONFIG), bucket.root / "new"
    with bucket.stopped_at_every_write(new) as stopped:
        assert main(["migrate", str(old), str(new), "--from", CONFIG]) == 0
    whole = objects(new / "checkpoints")
    for each in stopped:
        assert objects(each / "checkpoints") == whole or not files.checkpoints(each)
    with pytest.raises(ValueError, match="`paxclip migrate` has not finished"):
        run(stopped[0], CONFIG)
    phases = {
        (bool(objects(x / "checkpoints")), bool(files.checkpoints(x)), len(objects(x)) // 16): x
        for x in stopped
    }
    for each in some(phases.values(), 3):
        assert main(["migrate", str(old), str(each), "--from", CONFIG]) == 0
        assert objects(each / "checkpoints").keys() == whole.keys()
        assert not (each / "checkpoints.partial").exists()
        same_bits(restore(each, CONFIG), restore(new, CONFIG))


def test_many_anomalies_write_no_object_more_than_once_a_second(bucket, monkeypatch):
    clock, writes, put = [0.0], collections.defaultdict(list), bucket._put
    fake = {"monotonic": lambda: clock[0], "sleep": lambda x: clock.__setitem__(0, clock[0] + x)}
    for module in (files, journal):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(**fake))
    monkeypatch.setattr(files, "_WRITE_SECONDS", 1)
    monkeypatch.setattr(bucket, "_put", lambda x, y: (writes[x].append(clock[0]), put(x, y)))
    folder = run(bucket.root / "run", f"experiments.sgd(steps=30, bad={list(range(0, 99, 2))})")
    assert len(anomalies.read(folder)) == 50
    times = writes[str(folder / anomalies.FILE)]
    assert len(times) <= 3
    assert min(np.diff(times)) >= 1


def fake_checkpoints(folder, steps, mark=True):
    for step in steps:
        path = folder / "checkpoints" / f"checkpoint_{step:08d}"
        (path / "metadata").mkdir(parents=True)
        (path / "metadata" / "metadata").write_text('{"version": 1.1}')
        (path / "state").mkdir()
        (path / "train_input").mkdir()
        (path / "train_input" / "process_0-of-1").write_text("0")
        if mark:
            (path / "commit_success.txt").touch()


def test_a_bucket_of_another_kind_has_no_marks(bucket, monkeypatch):
    fake_checkpoints(bucket.root, [1, 2], mark=False)
    assert files.checkpoints(bucket.root) == {}
    monkeypatch.setattr(files, "_MARKED", "gs://")
    assert [*files.checkpoints(bucket.root)] == [1, 2]


def test_a_rewind_past_very_many_batches_says_little(tmp_path):
    fake_checkpoints(tmp_path, [0])
    said = rewind.rewind(tmp_path, 0, [(number, number) for number in range(1, 200_000, 2)])
    assert "1, 3, 5, 7, 9, 11, 13, 15 and 99,992 more" in said[1]
    assert max(map(len, said)) < 300
    history = History.read(tmp_path).resumed(0)
    assert list(filter(history.passes_over, range(300_000))) == list(range(1, 200_000, 2))


def test_a_job_that_evaluates_goes_back_with_a_rewind(tmp_path, monkeypatch):
    fake_checkpoints(tmp_path, [0, 2, 4])
    events = iter(
        [lambda: rewind.rewind(tmp_path, 0), lambda: None, lambda: fake_checkpoints(tmp_path, [2])]
    )
    monkeypatch.setattr(seams, "time", types.SimpleNamespace(sleep=lambda _: next(events)()))
    names = {"step_prefix": "checkpoint", "step_format_fixed_length": 8}
    monkeypatch.setitem(globals(), "__package__", "paxml")  # This frame stands for Pax's job.
    seams.cover(sys._getframe())
    wait = functools.partial(
        ocp.checkpoint_utils.wait_for_new_checkpoint, files.path(tmp_path / "checkpoints"), **names
    )
    for until_step, expected in ((0, 4), (5, 2)):
        with wait(until_step=until_step) as step:
            assert step == expected


def test_an_input_that_saves_as_seqio_does_loses_no_batch_and_keeps_its_numbers(tmp_path):
    """Evaluating on the training data takes a batch ahead, just before each checkpoint."""
    adopt = {"num_sub_batches": 1, "stop_after": 2}
    config = f"experiments.like_seqio(steps=8, save=2, bad=[5, 6], adopt={adopt})"
    with pytest.raises(optimizers.DeadRunError):
        run(tmp_path, config)
    assert list(tmp_path.glob("checkpoints/*4/train_input/*.index"))
    assert main(["rewind", str(tmp_path)]) == 0
    assert main(["migrate", str(tmp_path), str(tmp_path.with_name("moved")), "--from", config]) == 0
    wanted = big_batches([[seed] for seed in (0, 1, 2, 3, 4, 7, 8, 9)])[0]
    for folder in (tmp_path, tmp_path.with_name("moved")):
        close(weights(run(folder, config), config), wanted, 1e-5)


@pytest.mark.parametrize(("spec", "shape"), [((), (1, 3)), (("x",), (3,))])
def test_on_one_device_only_pmap_s_axis_is_dropped(spec, shape):
    """Recent JAX keeps that axis in a shard, and names it in the sharding."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:1]), ["x"]), PartitionSpec(*spec))
    assert on_host(jax.device_put(np.ones((1, 3)), sharding)).shape == shape
