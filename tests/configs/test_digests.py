"""No way into a checkpoint takes changed bits for weights."""

import shutil

import experiments
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import mesh, same_bits
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from launching import restore, run, two_hosts
from paxml import checkpoints, eval_lib, train
from paxml.train_states import TrainState
from praxis import pax_fiddle

from paxclip._cli import events, main, migrate
from paxclip._run import files
from paxclip.configs._checkpoints import digests, verifying
from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.learners._stock import versions

W = "mdl_vars.params.w"


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool, np.float64, np.uint32])
def test_a_digest_follows_the_bits_and_not_the_layout(dtype, monkeypatch):
    array = np.random.default_rng(0).normal(9, 9, (8, 6)).clip(0).astype(dtype)
    digest = digests.of_block(array)
    padded = Lazy((11, 7), dtype, lambda: array, array.shape, (3, 4))
    assert padded.digest() == (padded.digest_of(0, 2) + padded.digest_of(1, 2)) % 2**32 == digest
    changes = [array[::-1], array.T.reshape(8, 6)]
    for bit in range(8 * array.nbytes) if dtype is not bool else range(0, 8 * array.size, 8):
        changes.append(array.copy())
        changes[-1].view(np.uint8).flat[bit // 8] ^= 1 << bit % 8
    assert digest not in map(digests.of_block, changes)
    monkeypatch.setattr(digests, "_is_for_numpy", lambda _: False)
    sharding = NamedSharding(mesh((4, 2), ("x", "y")), PartitionSpec("x", "y"))
    placed = array if dtype is np.float64 else jax.device_put(array, sharding)
    assert digests.of_arrays([placed, placed[2, 3]]) == [digest, digests.of_block(array[2, 3])]


@pytest.mark.parametrize("ocdbt", [False, True])
def test_replicas_that_differ_in_their_last_bit_are_no_damage(tmp_path, monkeypatch, ocdbt):
    devices = Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ("x", "y"))
    values = np.arange(1, 25, dtype=np.float32).reshape(3, 8)

    def drifted(value, *spec):
        array = jax.device_put(value, NamedSharding(devices, PartitionSpec(*spec)))
        copies = [
            jax.device_put((x.data.view(np.int32) + x.replica_id).view(value.dtype), x.device)
            for x in array.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, copies)

    arrays = {"w": drifted(values), "odd": drifted(values[:, 0]), "cut": drifted(values, None, "y")}
    state = TrainState(drifted(np.int32(0)), {"params": arrays}, [], ())
    shapes, specs = jax.eval_shape(lambda: state), jax.tree.map(lambda x: x.sharding.spec, state)
    step_dir, kind = files.path(tmp_path / "checkpoint_00000000"), checkpoints.CheckpointType.GDA
    manager = migrate.Checkpoint(step_dir, 0, kind, ocdbt).manager()
    manager.save(0, state, shapes)
    loaded = manager.restore(0, shapes, shapes, restore_kwargs={"mesh": devices, "specs": specs})
    assert np.array_equal(loaded.mdl_vars["params"]["w"], values) != versions.IS_MAIN
    verifying.check_stored(step_dir, record := verifying.read(step_dir))
    monkeypatch.setattr(digests, "_is_for_numpy", lambda _: False)
    verifying.check_restored(step_dir, record, state)
    loaded.mdl_vars["params"]["w"] = drifted(np.nextafter(values, np.float32(0)))
    with pytest.raises(ValueError, match=f"because {W}"):
        verifying.check_restored(step_dir, record, loaded)


def test_two_changed_signs_do_not_cancel():
    assert digests.of_block(np.float32([1, 2, 3])) != digests.of_block(np.float32([-1, -2, 3]))


def flip(folder, config):
    """Flips one bit of the weights `w` in the last checkpoint, wherever they are stored."""
    values = restore(folder, config).mdl_vars["params"]["w"].tobytes()
    step_dir = [*files.checkpoints(folder).values()][-1]
    found = [x for x in (folder / "checkpoints" / step_dir.name).rglob("*") if x.is_file()]
    (file,) = [x for x in found if values in x.read_bytes() and "opt_states" not in str(x)]
    file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))
    return step_dir


class WholeState(ocp.CheckpointHandler):
    """A handler of the user's own, for `external_checkpoint_path`."""

    def save(self, *_):
        raise NotImplementedError

    def restore(self, directory, item, partitioner, transformations):
        given = (item.padded_global_shapes, item.partition_specs, partitioner.global_mesh)
        return checkpoints.PaxCheckpointHandler().restore(directory, *given, version=1.1)


def ways_in(folder, config, step_dir):
    def built(**fields):
        own = eval(config)
        own.task.train.set(**fields)
        own.decoder_datasets = own.eval_datasets
        return pax_fiddle.build(own)

    def train_anew(name, **fields):
        train.train_and_evaluate(built(**fields), folder.with_name(name), False, False)

    warm = experiments.warm_from(step_dir.parent, eval(config)).task.train
    handler = {"external_checkpoint_handler": WholeState()}
    log_dir = files.path(folder)
    return {
        "resume": lambda: run(folder, config),
        "evaluate": lambda: eval_lib.evaluate(built(), log_dir, False),
        "decode": lambda: eval_lib.decode(built(), log_dir, False, None, None, False),
        "warm start": lambda: train_anew(
            "warm", init_from_checkpoint_rules=warm.init_from_checkpoint_rules
        ),
        "external": lambda: train_anew(
            "external", external_checkpoint_path=step_dir / "state", **handler
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("config", ["experiments.sgd(save=2)", "experiments.sgd(pmap=True)"])
def test_every_way_in_refuses_one_flipped_bit(tmp_path, finished_run, capsys, config):
    folder = shutil.copytree(finished_run(config), tmp_path / "run")
    shutil.rmtree(folder / "summaries")
    for way in ways_in(folder, config, step_dir := flip(folder, config)).values():
        with pytest.raises(ValueError, match=f"{step_dir} is damaged, because {W} is not what"):
            way()
    assert not events.held_out_losses(files.path(folder))
    assert main(["migrate", str(folder), str(tmp_path / "new"), "--from", config]) == 2
    assert f"because {W} is not what was saved" in capsys.readouterr().err


@pytest.mark.sample("False")
@pytest.mark.slow
@pytest.mark.parametrize("has_digests", [True, False])
def test_every_way_in_names_a_missing_chunk(tmp_path, finished_run, has_digests):
    config = "experiments.sgd(save=2)"
    folder = shutil.copytree(finished_run(config), tmp_path / "run")
    step_dir = files.checkpoints(folder)[6]
    if not has_digests:
        (step_dir / "paxclip_digests").rmtree()
    ways = ways_in(folder, config, step_dir)
    ways["evaluate"]()
    (step_dir / "state" / W / "0").unlink()
    for way in ways.values():
        with pytest.raises(ValueError, match=f"{W}/0 is missing"):
            way()


@pytest.mark.slow
def test_a_run_that_has_switched_to_ocdbt_migrates_and_is_checked(tmp_path, capsys):
    old, config = run(tmp_path / "old", "experiments.sgd(steps=2)"), "experiments.sgd"
    run(old, config, tensorstore_use_ocdbt=True)
    assert main(["migrate", str(old), str(tmp_path / "new"), "--from", config]) == 0
    assert "--tensorstore_use_ocdbt" in capsys.readouterr().out
    state = restore(tmp_path / "new", config)
    same_bits(state.mdl_vars, restore(old, config).mdl_vars)
    record = verifying.read(step_dir := files.checkpoints(old)[6])
    assert len(record) == len(jax.tree.leaves(state))
    verifying.check_stored(step_dir, record)
    record[W]["digest"] ^= 1
    with pytest.raises(ValueError, match=f"because {W}"):
        verifying.check_stored(step_dir, record)


@pytest.mark.slow
def test_an_array_that_is_cast_or_cut_on_purpose_is_judged_by_its_files(tmp_path, finished_run):
    config = "experiments.sgd(save=2)"
    folder = shutil.copytree(finished_run(config), tmp_path / "run")
    state, record = restore(folder, config), verifying.read(files.checkpoints(folder)[6])
    cast = jax.tree.map(lambda x: x.astype(np.float16)[:1] if x.ndim else x, state)
    verifying.check_restored(files.checkpoints(folder)[6], record, cast)
    with pytest.raises(ValueError, match=f"because {W}"):
        verifying.check_restored(flip(folder, config), record, cast)


@pytest.mark.slow
def test_two_hosts_take_a_warm_start_s_step_and_save_digests_of_replicas_that_differ(tmp_path):
    source = run(tmp_path / "source", "drifting.experiment")
    logs = two_hosts(tmp_path / "warm", f"drifting.warm_from({str(source / 'checkpoints')!r})")
    assert all("The loaded step goes from 4 to 2" in log for log in logs)
    record = verifying.read(step_dir := files.checkpoints(tmp_path / "warm")[3])
    verifying.check_stored(step_dir, record)
    assert W in record
    state = restore(tmp_path / "warm", "drifting.experiment('whole_windows')")
    assert len(set(state.mdl_vars["params"]["even"])) == (2 if versions.IS_MAIN else 1)
