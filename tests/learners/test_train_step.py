"""Through Pax's real train step, on a linear model."""

import contextlib
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, distance, same_bits
from jax.experimental import pjit
from optax_shampoo import distributed_shampoo
from paxml import base_metrics, sgf, tasks_lib
from praxis import layers, pax_fiddle
from praxis import optimizers as praxis
from praxis.layers.injection import fp8_nvidia_gpu
from praxis.py_utils import NestedMap
from training import (
    Config,
    Regression,
    Trainer,
    accumulating,
    accumulator,
    hparams_of,
    learner,
    optimizer,
    record_amax,
    rows,
    split,
    stock_accumulator,
    stock_learner,
    tree,
)

from paxclip import optimizers
from paxclip.learners._stock import versions

MODEL = Config(Regression)
MODES = ["across_steps", "in_step", "whole_windows"]
SGD = optimizer(learning_rate=0.3, clip_gradient_norm_to_value=0.5, decoupled_weight_decay=0.1)
BATCHES = [rows(32, seed) for seed in range(3)]
EMPTY = NestedMap(x=BATCHES[0].x, mask=0 * BATCHES[0].mask)
EVERYWHERE = [(mode, layout) for mode in MODES for layout in (None, 4, (2, 2, 1))]


def train(config, layout=None, model=MODEL, **task_fields):
    return Trainer(config, model, BATCHES[0], layout, **task_fields)


def poisoned(batch, row=7):
    """Row 7 lies in the last of four sub-batches."""
    return NestedMap(x=np.where(np.arange(32)[:, None] == row, np.nan, batch.x), mask=batch.mask)


@pytest.fixture(scope="module")
def whole():
    return train(stock_learner(SGD)).feed(*BATCHES)


@pytest.mark.parametrize(
    ("mode", "layout", "exact"),
    [(*each, True) for each in EVERYWHERE]
    + [
        ("in_step", 4, False),
        ("whole_windows", None, False),
        ("in_step", (2, 2, 1), False),
    ],
)
def test_uneven_weights_give_the_whole_batch(whole, mode, layout, exact):
    run = train(accumulating(mode, 4, SGD, exact=exact), layout).windows(mode, 4, *BATCHES)
    assert distance(run.change, whole.change) < 1e-5
    assert run.variables["non_trainable"]["rows"] == 96
    close(run.summaries["learning/raw_grad_norm"], whole.summaries["learning/raw_grad_norm"], 1e-5)
    if mode != "across_steps":
        for field in ("loss", "weighted_scalars", "per_example_out"):
            close(getattr(run.output, field), getattr(whole.output, field), 1e-5, 1e-7)
        if layout != 4:  # Under pmap, Pax averages summaries equally.
            close(run.summaries["error"], whole.summaries["error"], 1e-5)
    if layout != 4:  # There it sums FP8 variables.
        assert run.variables["params"]["amax"] == np.abs(BATCHES[-1].x).max()


def test_the_stock_accumulator_ignores_the_weights():
    whole = train(stock_learner(optimizer())).feed(BATCHES[0])
    run = train(stock_learner(stock_accumulator(4))).feed(*split(BATCHES[0], 4))
    assert distance(run.change, whole.change) > 0.05


@pytest.mark.sample("across_steps-4", "in_step-None", "whole_windows-layout", "in_step-4")
@pytest.mark.parametrize(("mode", "layout"), EVERYWHERE)
def test_a_nan_on_one_device_leaves_no_trace(mode, layout):
    guards = [Config(optimizers.name_culprit), Config(optimizers.stop_after, 5)]
    main = SGD.clone().set(ema_decay=0.9)
    config = accumulating(mode, 4, main, on_anomaly="drop", guard=guards)
    config.exact = mode != "across_steps"
    run = Trainer(config, Config(Regression, is_running=True), BATCHES[0], layout)
    run.windows(mode, 4, poisoned(BATCHES[0]))
    good = jax.tree.map(lambda x: x[np.arange(32) % 4 != 3], BATCHES[0])
    assert distance(run.change, train(stock_learner(SGD)).feed(good).change) < 1e-5

    mean = good.x.mean() / 2
    if mode == "across_steps":  # Each kept sub-batch moves it by a quarter of its own change.
        mean = 0
        for sub_batch in split(BATCHES[0], 4)[:3]:
            mean += ((mean + sub_batch.x.mean()) / 2 - mean) / 4
    close(run.variables["non_trainable"], {"mean": mean, "rows": 24}, 1e-5)
    average = tasks_lib.extract_ema(run.on_host(run.state)).mdl_vars
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((run.variables, average)))
    skips = optimizers.metrics(run.state.opt_states)["accumulate/skipped_sub_batches"]
    assert set(np.ravel(skips)) == {1}
    anomaly = optimizers.last_anomaly(run.state.opt_states)
    assert (anomaly.sub_batch, anomaly.variable, anomaly.loss_finite) == (4, None, False)


@pytest.mark.parametrize("mode", MODES)
def test_skip_window(mode):
    run = train(accumulating(mode, 4, SGD, on_anomaly="skip_window"))
    run.windows(mode, 4, poisoned(BATCHES[0]))
    same_bits(run.variables["params"]["w"], run.start["params"]["w"])
    assert run.summaries["learning/optimizer_steps"] == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_window_of_weight_zero_makes_no_step(mode):
    run = train(accumulating(mode, 4, SGD)).windows(mode, 4, EMPTY)
    same_bits(run.variables["params"]["w"], run.start["params"]["w"])
    assert run.summaries["learning/is_valid_step"] == 1


def test_without_accumulation_a_batch_of_weight_zero_steps_as_in_pax():
    ours, theirs = (train(make(SGD)).feed(EMPTY) for make in (learner, stock_learner))
    assert distance(ours.change, theirs.change) < 1e-6


@pytest.mark.parametrize("mode", MODES)
def test_frozen_fp8_and_auxiliary_variables_together(mode):
    adam = optimizer(praxis.Adam, learning_rate=0.1, ema_decay=0.5)
    fields = {"bprop_variable_exclusion": ["params/w"], "apply_separate_scaling": True}
    run = train(accumulating(mode, 4, adam, SGD, **fields)).windows(mode, 4, *BATCHES)
    expected = train(stock_learner(SGD, bprop_variable_exclusion=["params/w"])).feed(*BATCHES)
    assert distance(run.change, expected.change) < 1e-5
    assert run.variables["params"]["amax"] > 1


@pytest.mark.sample("2")
@pytest.mark.parametrize("layout", [None, 2])
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_an_fp8_layer_after_a_total_gets_stock_pax_s_scale(layout):
    class Pooled(Regression):
        def compute_predictions(self, batch):
            return record_amax(batch.x.mean(0), self.theta.amax) @ self.theta.w

        def compute_loss(self, predictions, batch):
            return {"total_loss": (jnp.square(predictions), 1.0)}, {}

    ours, theirs = (
        train(config, layout, Config(Pooled)).feed(BATCHES[0]).variables["params"]["amax"]
        for config in (accumulating("in_step", 4, SGD), stock_learner(SGD))
    )
    assert theirs > 0.1
    close(ours, theirs, 1e-5)


@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_fp8_in_a_pipeline_is_right_or_refused():
    class Piped(Regression):
        def setup(self):
            einsum = Config(fp8_nvidia_gpu.Fp8EinsumOp, amax_history_length=2)
            stage = Config(layers.Linear, input_dims=3, output_dims=3, einsum_tpl=einsum)
            sizes = {"num_stages": 2, "num_microbatches": 4}
            pipeline = Config(layers.LayerwiseShardablePipelined, single_stage_body=stage, **sizes)
            self.create_child("pipeline", pipeline)

        def compute_predictions(self, batch):
            return self.pipeline(batch.x)[:, 0]

    def variables(config):
        return train(config, model=Config(Piped)).feed(BATCHES[0]).variables

    if versions.IS_MAIN:
        close(variables(accumulating("in_step", 4, SGD)), variables(stock_learner(SGD)), 1e-5)
    else:  # Its pipeline adds the microbatches' scales up.
        with pytest.raises(ValueError, match=r"more than once.*exact=False"):
            variables(accumulating("in_step", 4, SGD))


@pytest.mark.parametrize("length", [1, 2])
def test_grad_fn_and_update_states_in_two_jits(length):
    instance = pax_fiddle.build(learner(accumulator(length) if length > 1 else optimizer()))
    weights = tree(w=0)
    hparams = hparams_of(weights)

    def loss_fn(weights, rest, key):
        return weights.w, sgf.GradAuxInfo((0.0, {}, {}, {}, {}, {}), loss_weight=rest[1])

    gradient = jax.jit(
        lambda x: instance.stochastic_gradient.grad_fn(loss_fn, weights, ({}, x), None)
    )
    update = jax.jit(lambda grads, state: instance.update_states(grads, state, weights, hparams))
    state = instance.get_grad_tx(hparams).init(weights)
    with pytest.raises(ValueError, match="in one jit") if length > 1 else contextlib.nullcontext():
        assert update(gradient(3.0)[1], state)[0].w == -1


@pytest.mark.parametrize("exact", [True, False])
def test_in_step_keeps_pax_s_state_and_gives_each_row_its_own_draw(whole, exact):
    noisy = Config(Regression, noise=1.0)
    run = train(accumulating("in_step", 4, SGD, exact=exact), model=noisy)
    assert jax.tree.structure(run.state) == jax.tree.structure(whole.state)
    assert len(set(run.feed(BATCHES[0]).output.per_example_out.noise)) == 32
    theirs = train(stock_learner(SGD), model=noisy).feed(BATCHES[0])
    assert (distance(run.change, theirs.change) < 1e-5) == exact
    with pytest.raises(ValueError, match="use 28 or 32 rows"):
        run.feed(rows(30))


@pytest.mark.parametrize("mode", MODES)
def test_guards_and_clippers_keep_their_state_between_steps(mode):
    guards = [Config(optimizers.skip_spikes, history=8), Config(optimizers.noise_scale)]
    fields = {"guard": guards, "clipper": Config(optimizers.zclip), "on_anomaly": "drop"}
    run = train(accumulating(mode, 4, optimizer(learning_rate=0.01), **fields))
    spike = BATCHES[2].copy()
    spike.x = spike.x * np.where(np.arange(32)[:, None] % 4 == 1, 100, 1).astype("f")
    summaries = run.windows(mode, 4, *BATCHES[:2], spike).summaries
    assert (summaries["learning/anomalies/spike"], summaries["learning/optimizer_steps"]) == (1, 3)
    assert summaries["learning/noise_scale/noise"] > 0


@pytest.mark.parametrize("layout", [None, 4])
def test_the_weight_is_found_through_a_loss_aggregator(whole, layout):
    aggregator = Config(base_metrics.LossAggregator, loss_key="total_loss")
    run = train(
        accumulating("across_steps", 4, SGD, loss_name=None), layout, loss_aggregator=aggregator
    )
    assert distance(run.windows("across_steps", 4, *BATCHES).change, whole.change) < 1e-5


def test_under_exact_false_a_loss_without_a_single_weight_weighs_equally():
    mode, fields = "across_steps", {"loss_name": None, "exact": False}
    aggregator = Config(base_metrics.MultiLossAggregator, loss_keys=["total_loss", "x"])
    run = train(accumulating(mode, 4, optimizer(), **fields), loss_aggregator=aggregator)
    run.windows(mode, 4, BATCHES[0])
    equal = train(stock_learner(stock_accumulator(4))).feed(*split(BATCHES[0], 4))
    assert distance(run.change, equal.change) < 1e-5


class WithCluLoss(Regression):
    def compute_loss(self, predictions, batch):
        loss = base_metrics.WeightedScalarCluMetric.create(jnp.square(predictions), batch.mask)
        return {"total_loss": loss}, {}


@pytest.mark.sample
@pytest.mark.parametrize("layout", [None, 4])
@pytest.mark.parametrize("mode", MODES)
def test_a_clu_loss_that_is_zero_over_zero_on_one_replica(mode, layout):
    batch = BATCHES[0].copy()
    batch.mask = np.where(np.isin(np.arange(32), [0, 4]), 0, batch.mask + 1).astype("f")
    whole = train(stock_learner(SGD), model=Config(WithCluLoss)).feed(batch)
    run = train(accumulating(mode, 4, SGD), layout, Config(WithCluLoss)).windows(mode, 4, batch)
    assert distance(run.change, whole.change) < 1e-5
    if mode == "in_step" and layout is None:
        close(*(each.output.clu_metrics["total_loss"].compute() for each in (run, whole)))


def test_in_step_summaries_show_an_anomaly_in_any_sub_batch():
    config = accumulating("in_step", 4, SGD, optimizer(), apply_separate_scaling=True)
    summaries = train(config).feed(poisoned(BATCHES[0], row=0)).summaries
    assert summaries["learning/is_valid_step"] == summaries["learning/aux/is_valid_step"] == 0
    assert np.isnan(summaries["learning/sub_batch_grad_norm"])


def test_dp_sgd_with_its_own_inner_batches_is_pax_s_and_keeps_its_summaries():
    private = Config(sgf.DpSgdStochasticGradient, l2_norm_clip=1.0, inner_batch_size=4)
    fields = {"stochastic_gradient": private, "bprop_variable_exclusion": ["params/amax"]}
    ours, theirs = (
        train(make(optimizer(), **fields)).feed(BATCHES[0]) for make in (learner, stock_learner)
    )
    assert distance(ours.change, theirs.change) < 1e-5
    assert "dp_metrics/frac_clipped" in ours.summaries


@pytest.mark.parametrize("cls", [praxis.OptaxOptimizer, praxis.Adam])
def test_partition_specs_fit_the_state(cls):
    fields = {"grad_tx": Config(optax.adam, 0.1)} if cls is praxis.OptaxOptimizer else {}
    main = optimizer(cls, learning_rate=0.1, **fields)
    config = accumulating("across_steps", 4, main, main, guard=Config(optimizers.skip_spikes))
    on_mesh, alone = (train(config, each).feed(*split(BATCHES[0], 4)) for each in ((2, 2, 1), None))
    assert distance(on_mesh.change, alone.change) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_shampoo(sharded, monkeypatch):
    # Shampoo fails in Praxis 1.4.0 under any learner: it gets arguments that the pinned
    # optax-shampoo lacks, which in turn uses moved names and starts a float as `True`.
    loop = jax.lax.while_loop

    def typed_loop(condition, body, start):
        is_root_iteration = len(start) == 6 and start[-1] is True
        return loop(condition, body, (*start[:-1], 1.0) if is_root_iteration else start)

    lax = types.SimpleNamespace(**vars(jax.lax) | {"while_loop": typed_loop})
    monkeypatch.setattr(distributed_shampoo, "lax", lax)
    monkeypatch.setattr(pjit, "PartitionSpec", jax.sharding.PartitionSpec, raising=False)
    monkeypatch.setattr(pjit, "with_sharding_constraint", jax.lax.with_sharding_constraint, False)
    for name in ("tree_map", "tree_flatten", "tree_unflatten"):
        monkeypatch.setattr(jax, name, getattr(jax.tree_util, name), raising=False)
    make = praxis.distributed_shampoo_optimizer
    known = inspect.signature(make).parameters
    monkeypatch.setattr(
        praxis,
        "distributed_shampoo_optimizer",
        lambda **options: make(**{key: options[key] for key in options.keys() & known}),
    )
    fields = {"learning_rate": 0.1, "start_preconditioning_step": 1, "block_size": 8}
    fields |= {"skip_preconditioning_rank_lt": 0, "batch_axis_name": None if sharded else "batch"}
    if sharded:
        fields |= {
            "mesh_axis_names": ["replica", "data", "mdl"],
            "tensor_split_dims_mapping": [0, -1, -1],
            "tensor_split_dims_mapping_for_inverse_pth_root": [0, -1, -1],
            "num_devices_for_pjit": 2,
        }
    cls = praxis.ShardedDistributedShampoo if sharded else praxis.DistributedShampoo
    main, layout = optimizer(cls, matrix_epsilon=1e-2, **fields), (2, 1, 1) if sharded else 2
    frozen = {"bprop_variable_exclusion": ["params/aux"]}
    theirs = train(stock_learner(main, **frozen), layout).feed(*BATCHES)
    with theirs.mesh or contextlib.nullcontext():
        ours = train(accumulating("across_steps", 4, main, **frozen), layout)
    assert distance(ours.windows("across_steps", 4, *BATCHES).change, theirs.change) < 1e-4
    assert set(theirs.summaries) <= set(ours.summaries)
