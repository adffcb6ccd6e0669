"""Runs in which one of Pax's steps is one optimizer step, against big batches in NumPy."""

import contextlib
import itertools
import re
import shlex
import signal

import experiments
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import own_losses
import pytest
from etils import epath
from helpers import close
from launching import last, launch, restore, run, weights
from paxml import checkpoints, programs, seqio_input, train
from praxis import pax_fiddle
from training import Regression, big_batches, rows

from paxclip import configs, optimizers
from paxclip._cli import events, main
from paxclip._run import anomalies
from paxclip.learners._stock import versions

pytestmark = pytest.mark.slow


def sgd(**options):
    return f"experiments.sgd({', '.join(f'{k}={v!r}' for k, v in options.items())})"


def windows(lengths, without=()):
    seeds = (seed for seed in itertools.count() if seed not in without)
    return [list(itertools.islice(seeds, length)) for length in lengths]


def test_the_drill(tmp_path):
    """A ramp, NaN batches, a SIGKILL, another device count, a burst, and a rewind."""
    folder, bad = tmp_path / "it's a run", [2, 9, 16, *range(30, 38)]
    adopt = {"num_sub_batches": {0: 2, 3: 4}, "stop_after": 5}
    config, killed = (sgd(steps=14, save=3, bad=bad, adopt=adopt, kill_at=n) for n in (None, 18))
    launch(folder, f"--fdl_config={killed}", devices=4, status=-signal.SIGKILL)
    log = launch(folder, f"--fdl_config={config}", devices=2, status=1)
    assert "initial global_step=3" in log
    assert [line.batch for line in anomalies.read(folder)][:5] == [3, 10, 17, 31, 32]
    assert main(shlex.split(log.rsplit(": paxclip ", 1)[1].splitlines()[0])) == 0
    log = launch(folder, f"--fdl_config={config}", devices=2)
    assert log.count("Passing over batches from 31 on") == 1

    state = restore(folder, config)
    assert (state.step, optimizers.metrics(state)["accumulate/optimizer_steps"]) == (14, 14)
    kept = windows([2] * 3 + [4] * 11, bad)
    expected, losses = big_batches(kept)
    close(weights(folder, config), expected, 1e-5, 1e-7)
    close(events.read_run(folder).loss().values, losses, 1e-5)
    assert last(folder, "learning/batches_seen") == kept[-1][-1] + 1
    tokens = sum(rows(16, seed).mask.sum() for window in kept for seed in window)
    assert last(folder, "learning/tokens_seen") == tokens


@pytest.mark.sample("True")
@pytest.mark.parametrize("pmap", [False, True])
def test_skips_cost_no_step_and_leave_no_trace_in_the_metrics(tmp_path, pmap, caplog):
    config = sgd(steps=10, bad=[1, 6, 7], pmap=pmap, adopt={"num_sub_batches": {0: 4, 8: 1}})
    with jax.log_compiles():
        found = events.read_run(run(tmp_path, config))
    # Newer JAX gives every function under pmap the second name. Pax's others take only keys.
    compiled = re.findall(r"Compiling (jit\()?(_wrapped_step_fn|_fun\).*float32)", caplog.text)
    # Two lengths, and evaluation. On the main branch, stock Pax compiles its first step twice too.
    assert len(compiled) == (4 if pmap and versions.IS_MAIN else 3)
    kept = windows([4] * 8 + [1] * 2, [1, 6, 7])
    expected, losses = big_batches(kept)
    close(weights(tmp_path, config), expected, 1e-5, 1e-7)
    for key in ("loss", "Metrics/total_loss", "error")[: 2 if pmap else 3]:
        close(found.scalars[key].values, losses, 1e-5)
    means = [np.mean([rows(16, seed).x for seed in window]) for window in kept]
    close(found.scalars["Metrics/x"].values, means, 1e-4, 1e-6)
    assert list(found.get("is_valid_step").values) == [0, 0] + [1] * 8
    lines = anomalies.read(tmp_path)
    assert [(line.step, line.batch, line.cause) for line in lines] == [
        (0, 2, "nan"),
        (1, 7, "nan"),
        (1, 8, "nan"),
    ]


class Counting(optimizers.Guard):
    name = "counting"

    def init(self):
        return {"seen": jnp.int32(0), "weight": jnp.float32(0)}

    def record_sub_batch(self, state, sample):
        return {"seen": state["seen"] + 1, "weight": state["weight"] + sample.weight}


@pytest.mark.parametrize("exact", [True, False])
def test_guards_and_counters_see_each_batch_once_though_its_window_runs_again(tmp_path, exact):
    config = experiments.sgd(steps=2, bad=[1, 4, 5], learner={"exact": exact})
    config.task.train.learner.set(guard=Counting(), save_bad_batches=1)
    train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)
    keys = ("counting/seen", "skipped_sub_batches", "skipped_windows", "batches_seen")
    assert [last(tmp_path, f"learning/{key}") for key in keys] == [11, 3, 0, 11]
    assert last(tmp_path, "learning/counting/weight") == sum(
        rows(16, n).mask.sum() for n in range(11)
    )
    assert [(x.batch, x.sub_batch) for x in anomalies.read(tmp_path)] == [
        (2, None),
        (5, None),
        (6, None),
    ]
    assert np.isnan(np.load(tmp_path / "bad_batches" / "2.host_0.npz")["x"]).any()
    close(events.read_run(tmp_path).loss().values, big_batches(windows([4, 4], [1, 4, 5]))[1], 1e-5)


def test_a_bad_batch_is_replaced_where_the_loss_joins_rows(tmp_path, monkeypatch):
    def weights_after(folder, seeds):
        def drawn(count, seed, examples=own_losses.examples):
            batch = examples(count, seeds[seed])
            batch.x *= np.nan if seeds[seed] == 99 else 1
            return batch

        config = "own_losses.experiment('contrastive', mode='whole_windows')"
        with monkeypatch.context() as patch:
            patch.setattr(own_losses, "examples", drawn)
            return restore(run(tmp_path / folder, config), config).mdl_vars

    close(weights_after("bad", [0, 99, *range(1, 20)]), weights_after("good", range(20)), 1e-6)


class Varying(experiments.Rows):
    kind: str = "table"

    def get_next(self):
        batch = super().get_next()
        size = {"constant": 8, "table": 8, "shape": 8 + 8 * (self._step % 2)}[self.kind]
        batch.table = np.full(size, self._step * (self.kind == "table"), "f")
        return batch


@pytest.mark.parametrize(
    ("kind", "message"),
    [("table", "no row for each example"), ("shape", "pad all batches"), ("constant", None)],
)
def test_batches_that_make_no_big_batch_are_refused(tmp_path, kind, message):
    config = experiments.sgd(steps=1, pmap=True)
    pax_fiddle.update_callable(config.train_datasets[0], Varying)
    config.train_datasets[0].kind, config.task.train.enforce_input_specs = kind, False
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)
    if not message:
        close(last(tmp_path, "loss"), big_batches([range(4)])[1][0], 1e-5)


@pytest.mark.skipif(versions.IS_MAIN, reason="Auto-sharding fails in Pax's own padding there.")
def test_auto_sharding_with_a_global_batch(tmp_path):
    config = sgd(steps=2, adopt={"global_batch_size": 32})
    launch(tmp_path / "run", f"--fdl_config={config}", "--enable_auto_sharding", devices=2)
    close(events.read_run(tmp_path / "run").loss().values, big_batches(windows([2, 2]))[1], 1e-5)


class StockHandler(ocp.CheckpointHandler):
    """Reads an external checkpoint as Pax reads its own."""

    def save(self, *args, **kwargs):
        raise NotImplementedError

    def restore(self, directory, item, partitioner, **_):
        placed = {"global_mesh": partitioner.global_mesh, "state_specs": item.partition_specs}
        kind = (
            checkpoints.CheckpointType.GDA
            if partitioner.global_mesh
            else checkpoints.CheckpointType.FLAX
        )
        shapes = item.padded_global_shapes or item.unpadded_global_shapes
        return checkpoints.restore_checkpoint(
            shapes, directory.parent, checkpoint_type=kind, **placed
        )


@pytest.mark.sample("False")
@pytest.mark.parametrize("pmap", [False, True])
def test_a_stock_checkpoint_loads_as_the_external_one(tmp_path, pmap):
    stock = sgd(mode=None, steps=2, pmap=pmap, adopt={"num_sub_batches": 1})
    (source,) = run(tmp_path / "stock", stock).glob("checkpoints/*2")
    config = experiments.sgd(steps=3, pmap=pmap, adopt={"num_sub_batches": 2, "stop_after": 9})
    config.task.train.set(
        external_checkpoint_path=epath.Path(source), external_checkpoint_handler=StockHandler()
    )
    train.train_and_evaluate(pax_fiddle.build(config), tmp_path / "ours", False, False)
    close(last(tmp_path / "ours", "loss"), big_batches([[0], [1], [0, 1]])[1][2], 1e-5)
    assert last(tmp_path / "ours", "learning/optimizer_steps") == 3


def test_a_window_that_is_given_up_is_drawn_again(tmp_path):
    options = {"learner": {"on_anomaly": "skip_window"}, "source": {"empty": (8, 9, 10, 11)}}
    config = sgd(steps=2, bad=[1], **options)
    found = events.read_run(run(tmp_path, config))
    expected, losses = big_batches([range(4, 8), range(12, 16)])
    close(weights(tmp_path, config), expected, 1e-5)
    close(found.scalars["Metrics/total_loss"].values, losses, 1e-5)
    assert [(line.cause, line.span) for line in found.skips] == [
        ("nan", (2, 2)),
        ("empty", (9, 12)),
    ]


@pytest.mark.sample("empty")
@pytest.mark.parametrize("kind", ["bad", "empty"])
def test_a_stream_of_nothing_useful_ends(tmp_path, kind):
    config = sgd(source={kind: tuple(range(200))}, adopt={"num_sub_batches": 1})
    with pytest.raises(optimizers.DeadRunError, match="100 batches in a row have made no"):
        run(tmp_path, config)
    assert main(["rewind", str(tmp_path), "--pass-over", "101-200"]) == 0
    close(
        weights(run(tmp_path, config), config), big_batches(windows([1] * 6, range(200)))[0], 1e-5
    )


def test_a_global_batch_is_kept_when_the_input_s_batch_changes(tmp_path):
    adopt = {"global_batch_size": 64}
    run(tmp_path, sgd(steps=1, adopt=adopt))
    run(tmp_path, sgd(steps=2, adopt=adopt, source={"batch_size": 8}))
    assert list(events.read_run(tmp_path).get("batches_seen").values) == [4, 12]
    with pytest.raises(ValueError, match=r"no multiple of the 24 rows.*use 72"):
        run(tmp_path, sgd(adopt=adopt, source={"batch_size": 24}))


KEYS, DRAWN = [], []


class Keyed(Regression):
    def compute_predictions(self, batch):
        if not self.do_eval:
            jax.debug.callback(lambda key: KEYS.append(tuple(key.tolist())), self.next_prng_key())
        return super().compute_predictions(batch)


class Placed(experiments.Rows):
    """Takes its place as deterministic SeqIO does, which Pax's release does not implement."""

    deterministic_input_start_index: pax_fiddle.Config = pax_fiddle.template_field(
        seqio_input.SeqIOInput.DeterministicInput
    )

    def __post_init__(self):
        super().__post_init__()
        self._step = self.deterministic_input_start_index._latest_model_step

    def get_next(self):
        DRAWN.append(self._step)
        return super().get_next()


@pytest.fixture
def keyed(monkeypatch):
    def config(mode, length, steps):
        own = experiments.sgd(mode, steps, bad=[2], adopt={"num_sub_batches": length})
        pax_fiddle.update_callable(own.task.model, Keyed)
        pax_fiddle.update_callable(own.train_datasets[0], Placed)
        own.task.train.enable_input_checkpointing = False
        own.task.train.learner.replica_axis = ()  # A callback rules one exchange out.
        return own

    # JAX 0.4.26 can hang if it frees an array while a callback waits for the interpreter.
    step = programs.SingleTaskTrainProgram.train_step
    monkeypatch.setattr(
        programs.SingleTaskTrainProgram, "train_step", lambda *a: jax.block_until_ready(step(*a))
    )
    monkeypatch.setattr(experiments, "keyed", config, raising=False)
    return lambda *arguments: f"experiments.keyed{arguments}"


def test_no_key_and_no_batch_repeats_across_resumes_and_migrations(tmp_path, keyed):
    stages = [("across_steps", 4, 3), ("across_steps", 2, 5), ("whole_windows", 3, 7)]
    KEYS.clear()
    run(tmp_path / "0", keyed(*stages[0]))
    jax.effects_barrier()
    del KEYS[0]  # The model has also run to make its first weights.
    assert len(KEYS) == 12
    with pytest.raises(ValueError, match=r"does not fit num_sub_batches=2.*after 2 optimizer"):
        run(tmp_path / "0", keyed(*stages[1]))
    with pytest.raises(ValueError, match="counts sub-batches as steps"):
        run(tmp_path / "0", keyed(*stages[2]))
    for index, (old, new) in enumerate(itertools.pairwise(stages)):
        folders = [str(tmp_path / str(index + each)) for each in (0, 1)]
        assert main(["migrate", *folders, "--from", keyed(*old), "--to", keyed(*new)]) == 0
        run(tmp_path / str(index + 1), keyed(*new))
    run(tmp_path / "2", keyed("whole_windows", 2, 9))
    jax.effects_barrier()
    assert len(set(KEYS)) == len(KEYS) == 12 + 5 + 2 + 2  # A whole window has one key.
    assert last(tmp_path / "2", "learning/batches_seen") == DRAWN[-1] + 1 == 27


def test_pax_s_own_program_is_refused(tmp_path):
    config = experiments.sgd()
    config.cls = config.cls.__bases__[1]
    with pytest.raises(ValueError, match="would count each batch as a step"):
        train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sub_batches": {5: 2}}, "add the key 0"),
        ({"num_sub_batches": {0: 2, 5: 0}}, "num_sub_batches=0"),
        ({"num_sub_batches": {0: 2}, "mode": "in_step"}, "cannot follow a ramp"),
        ({"num_sub_batches": 2, "global_batch_size": 32}, "give one of them"),
    ],
)
def test_lengths_that_are_not_valid(options, message):
    with pytest.raises(ValueError, match=message):
        configs.adopt(experiments.linear(), **options)


def test_adopt_scales_no_step_count_and_undoes_the_scaling_of_the_other_mode():
    config = experiments.linear(steps=12)
    configs.adopt(config, num_sub_batches=4, mode="across_steps")
    for mode, steps in (("whole_windows", 12), (None, 12), ("across_steps", 48)):
        configs.adopt(config, mode=mode)
        own = config.task.train
        assert (own.num_train_steps, own.learner.optimizer.num_sub_batches) == (steps, 4)


def test_check_compares_the_ramp_s_last_length(capsys):
    assert main(["check", sgd(adopt={"global_batch_size": {0: 16, 2: 48}})]) == 0
    output = capsys.readouterr().out
    assert "whole_windows, for 6 optimizer steps" in output
    assert "48 rows = 3 x 16" in output
    assert "Verdict: match" in output
