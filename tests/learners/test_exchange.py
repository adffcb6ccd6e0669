"""Replicas exchange the gradient once a window, and still judge each sub-batch."""

import functools
import json

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import replicated
import traffic
from helpers import UNCHECKED, close, distance, shard_map
from jax.sharding import PartitionSpec as P
from launching import restore, two_hosts
from praxis import layers
from praxis.py_utils import NestedMap
from replicated import DEPTH, FLAWS, WIDTH, Deep, K, batch
from training import (
    Batches,
    Config,
    Regression,
    Trainer,
    accumulating,
    optimizer,
    rows,
    split,
    stock_learner,
)

from paxclip import optimizers
from paxclip._cli import loading, main
from paxclip._cli.check import describe
from paxclip._run import anomalies
from paxclip.learners._stock import sharding

MODES, SGD, ROWS = ["whole_windows", "in_step"], optimizer(learning_rate=0.01), 32
WINDOWS = [batch(ROWS, step, FLAWS.get(step)) for step in range(4)]
LAYOUTS = {"pmap": 4, "mesh": (4, 1, 1), "slices": (2, 2, 1), "tensors": (2, 1, 2)}
LARGE = Config(Deep, depth=128)
"""It is only compiled. Beside its 8M weights, the fingerprints are small."""


def guarded(mode, **fields):
    guards = [Config(optimizers.skip_spikes), Config(optimizers.name_culprit)]
    return accumulating(mode, K, SGD, on_anomaly="drop", guard=guards, **fields)


def compiled(config, layout, mode=None, model=LARGE):
    inputs = WINDOWS[0]
    run = Trainer(config, model, inputs, layout)
    return run.compile(Batches(tuple(split(inputs, K))) if mode == "whole_windows" else inputs)


def sent(run, slice_size=1):
    return traffic.sent(run.step.as_text(), slice_size)


@functools.cache
def big_batch(layout):
    return compiled(stock_learner(SGD), layout)


def sound(step):
    is_kept = (np.arange(ROWS) % K != K - 1) | (step not in FLAWS)
    return jax.tree.map(lambda x: x[is_kept], WINDOWS[step])


@functools.cache
def on_sound_rows():
    return Trainer(stock_learner(SGD), Config(Deep), WINDOWS[0]).feed(*map(sound, range(4)))


@pytest.mark.sample("whole_windows-mesh-True", "in_step-slices-False", "whole_windows-pmap-True")
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_a_window_sends_the_big_batch_s_bytes(mode, layout, exact):
    run = compiled(guarded(mode, exact=exact), LAYOUTS[layout], mode)
    slice_size = 1 if layout in ("pmap", "mesh") else 2
    assert 0 < sent(run, slice_size) <= 1.15 * sent(big_batch(LAYOUTS[layout]), slice_size)


@pytest.mark.sample("whole_windows-slices-True", "in_step-pmap-True", "in_step-mesh-False")
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_all_replicas_reach_one_verdict_on_the_flaws_of_one(mode, layout, exact):
    run = compiled(guarded(mode, exact=exact), LAYOUTS[layout], mode, Config(Deep))
    assert distance(run.windows(mode, K, *WINDOWS).change, on_sound_rows().change) < 1e-5
    close(run.output.loss, on_sound_rows().output.loss, 1e-5)
    if layout != "pmap" or exact:
        errors = run.output.per_example_out.errors[np.arange(ROWS) % K != K - 1]
        close(errors, on_sound_rows().output.per_example_out.errors, 1e-4, 1e-6)
    counts = optimizers.metrics(run.state.opt_states)
    for cause in FLAWS.values():
        assert set(np.ravel(counts[f"accumulate/anomalies/{cause}"])) == {1}
    for leaf in jax.tree.leaves(run.state):
        if layout == "pmap" or leaf.is_fully_replicated:
            first, *others = (np.asarray(x.data).tobytes() for x in leaf.addressable_shards)
            assert others == [first] * 3


@pytest.mark.sample("whole_windows-False")
@pytest.mark.slow
@pytest.mark.parametrize("pmap", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_two_hosts_reach_one_verdict_on_a_nan_and_a_spike_of_one(tmp_path, mode, pmap):
    config, folder = f"replicated.experiment({mode!r}, {pmap})", tmp_path / "run"
    for log in two_hosts(folder, config):
        assert "paxclip: anomaly: a spike" in log
        assert "the result is right" not in log
    assert [line.cause for line in anomalies.read(folder)] == ["nan", "spike"]
    start, end = (restore(folder, config, step=step).mdl_vars for step in (0, 4))
    big = Trainer(stock_learner(SGD), Config(Deep), WINDOWS[0])
    big.start, big.state = start, big.state.replace(mdl_vars=start)
    change = jax.tree.map(np.subtract, end["params"], start["params"])
    assert distance(change, big.feed(*map(sound, range(4))).change) < 1e-5


@pytest.mark.sample("whole_windows")
@pytest.mark.parametrize("mode", MODES)
def test_naming_an_axis_of_the_weights_gathers_them_once(mode):
    run = compiled(guarded(mode, replica_axis="data"), (1, 4, 1), mode)
    weights = sum(x.nbytes for x in jax.tree.leaves(run.start))
    # One gather and one all-reduce, round a ring of four.
    assert sent(run) <= 1.15 * 3 * weights * 3 / 4
    run = compiled(guarded(mode, replica_axis="data"), (1, 4, 1), mode, Config(Deep))
    assert distance(run.windows(mode, K, *WINDOWS).change, on_sound_rows().change) < 1e-5


@pytest.mark.sample("learner")
@pytest.mark.parametrize("owner", ["learner", "gradient"])
def test_an_empty_tuple_exchanges_each_sub_batch_s_gradient(owner):
    config = guarded("in_step")
    (config if owner == "learner" else config.stochastic_gradient).replica_axis = ()
    assert sent(compiled(config, (4, 1, 1))) > (K - 1) * sent(big_batch((4, 1, 1)))


@pytest.mark.parametrize(
    ("over", "fields", "expected"),
    [
        (("replica", "data"), {}, ("replica",)),
        (None, {}, ("replica",)),
        (None, {"bprop_variable_exclusion": [".*/w"]}, ("replica",)),
        (("data",), {}, ()),
        (("replica", "data"), {"bprop_variable_exclusion": [".*/w"]}, ("replica", "data")),
        (("replica",), {"bprop_variable_exclusion": [".*/w"]}, ("replica",)),
        (("replica", "data"), {"replica_axis": ["data", "replica"]}, ("replica", "data")),
        (("replica", "data"), {"replica_axis": ()}, ()),
    ],
)
def test_the_axes_split_the_rows_and_no_trained_variable(over, fields, expected):
    task = replicated.experiment("whole_windows", pmap=False).task
    task.model.ici_mesh_shape = [2, 4, 1]
    task.train.inputs_split_mapping = over and {"map_1d": None, "map_2d": (over, None)}
    task.train.learner.set(**fields)
    built = loading.build_task(task)
    hparams = built.model.abstract_init_with_metadata(WINDOWS[0])
    described = describe.describe(loading.Built(task, built, WINDOWS[0], hparams), ROWS)
    assert described.replica_axes == expected
    if "bprop_variable_exclusion" not in fields:
        stack = DEPTH * WIDTH**2 // (1 if "data" in expected else 4)
        assert described.accumulator_bytes_per_device == 4 * (stack + WIDTH)


class Convolved(Deep):
    def compute_predictions(self, batch):
        channels = self.stack(batch.x).swapaxes(1, 2)
        return jax.lax.conv(channels, self.theta.aux[None, :, None], [1], "SAME")[:, 0]


class Mapped(Deep):
    def compute_predictions(self, batch):
        specs = {"in_specs": P("replica"), "out_specs": P("replica"), **UNCHECKED}
        mapped = shard_map(jnp.tanh, mesh=sharding.current_mesh(), **specs)
        return mapped(super().compute_predictions(batch))


def on_slices(model, shards):
    config = replicated.experiment("in_step", pmap=False)
    fdl.update_callable(config.task.model, globals()[model])
    config.task.model.ici_mesh_shape = [2, shards, 1]
    return config


@pytest.mark.parametrize(
    ("model", "shards", "axes"),
    [("Convolved", 1, ["replica"]), ("Convolved", 2, []), ("Mapped", 2, ["replica"])],
)
def test_check_plans_for_the_mesh_of_the_config(capsys, model, shards, axes):
    config = f"{__name__}.on_slices({model!r}, {shards})"
    assert main(["check", config, "--json", "--run", "never"]) == 0
    assert json.loads(capsys.readouterr().out)["replica_axes"] == axes


def test_an_axis_that_the_mesh_lacks_is_refused():
    with pytest.raises(ValueError, match=r"'x' is no axis of the mesh: use one of \('replica'"):
        compiled(guarded("in_step", replica_axis="x"), (4, 1, 1))


class Coupled(Regression):
    """It draws, normalizes over its batch, records a maximum, and its loss is no mean."""

    def setup(self):
        super().setup()
        self.create_child("norm", Config(layers.BatchNorm, dim=3))

    def compute_predictions(self, batch):
        self.add_summary("spread", batch.x.std())
        return super().compute_predictions(NestedMap(x=self.norm(batch.x)))

    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        loss, weight = scalars["total_loss"]
        return scalars | {"total_loss": (jnp.sqrt(loss), weight)}, outputs


@pytest.mark.sample("whole_windows-True", "in_step-False")
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_nothing_but_rounding_shows_that_replicas_sum_apart(mode, exact):
    model, given = Config(Coupled, noise=1.0, is_running=True), rows(ROWS)
    given.mask[: ROWS // 4] = 0  # One replica has only padding.
    configs = (accumulating(mode, 2, SGD, exact=exact, replica_axis=x) for x in (None, ()))
    apart, together = (Trainer(x, model, given, (2, 2, 1)).windows(mode, 2, given) for x in configs)
    assert distance(apart.change, together.change) < 1e-5
    close(apart.variables, together.variables, 1e-5, 1e-7)
    close(vars(apart.output), vars(together.output), 1e-5, 1e-6)


def test_rows_that_do_not_divide_among_the_replicas_are_warned_of():
    model, given = Config(Regression), rows(24)
    with pytest.warns(UserWarning, match="the result is right, but .* for each"):
        run = Trainer(accumulating("in_step", 4, SGD), model, given, (4, 1, 1)).feed(given)
    assert distance(run.change, Trainer(stock_learner(SGD), model, given).feed(given).change) < 1e-5


@pytest.mark.sample("in_step-layout")
@pytest.mark.parametrize("layout", [None, (4, 1, 1)])
@pytest.mark.parametrize("mode", MODES)
def test_repeated_layers_hold_no_second_gradient(tmp_path, mode, layout):
    run = Trainer(guarded(mode), LARGE, WINDOWS[0], layout)
    inputs = Batches(tuple(split(WINDOWS[0], K))) if mode == "whole_windows" else WINDOWS[0]
    assert replicated.copies_beside_the_sum(run, inputs, tmp_path) <= 0.3
