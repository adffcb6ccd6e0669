"""Summaries under Pax's own summary options, and the model's counts."""

import jax.numpy as jnp
import numpy as np
import pytest
import zoo_models
from experiments import ours
from helpers import close, mesh, put
from launching import run
from paxml import parameterized_experiment, train
from praxis import layers, pax_fiddle
from praxis.base_layer import WeightHParams
from praxis.optimizers import ShardedAdafactor
from praxis.py_utils import NestedMap
from training import (
    Config,
    Direct,
    Regression,
    Trainer,
    accumulating,
    optimizer,
    rows,
    stock_learner,
)

from paxclip._cli import events

MODES = ["across_steps", "in_step"]


@pytest.mark.parametrize("mode", MODES)
def test_skips_are_seen_at_verbosity_zero(mode):
    batch = rows(32)
    batch.x[3] = np.nan
    config = accumulating(mode, 4, optimizer())
    trainer = Trainer(config, Config(Regression), batch, summary_verbosity=0)
    summaries = trainer.windows(mode, 4, batch).summaries
    skips = "skipped_sub_batches" if mode == "across_steps" else "dropped_sub_batches"
    assert (summaries[f"learning/{skips}"], summaries["learning/is_valid_step"]) == (1, 0)
    assert "learning/raw_grad_norm" not in summaries


def test_an_optimizer_s_summaries_of_sharded_layers_are_stock_pax_s():
    stack = put(np.random.default_rng(0).normal(size=(4, 8, 8)), mesh((2, 2), ("x", "y")), "x")
    sharded = {"repeat_prefix_split_dims_mapping": ["x"], "tensor_split_dims_mapping": [None, None]}
    hparams = WeightHParams([8, 8], repeat_prefix=[4], mesh_shape=[2, 2], **sharded)
    options = {"decay_method": "adam", "decay_adam": 0.99, "per_var_learning_summary": True}
    adafactor, w = optimizer(ShardedAdafactor, **options), NestedMap(w=stack)
    found = Direct(accumulating("across_steps", 2, adafactor), w, NestedMap(w=hparams)).feed(w, w)
    stock = Direct(stock_learner(adafactor), w, NestedMap(w=hparams)).feed(w)
    keys = [key for key in stock.summaries if key.startswith("sharded_adafactor_learning/")]
    assert keys
    close(*([run.summaries[key] for key in keys] for run in (found, stock)), 1e-5)


@pytest.mark.sample("2")
@pytest.mark.slow
@pytest.mark.parametrize(("mode", "layout"), [("in_step", None), ("in_step", 2)])
def test_a_language_model_s_scalars_and_summaries_are_the_big_batch_s(mode, layout):
    model = Config(layers.LanguageModel, lm_tpl=zoo_models.lm(), fprop_dtype=jnp.float32)
    model.lm_tpl.softmax_tpl.z_loss_weight = 0.1
    model.lm_tpl.softmax_tpl.z_loss_weight *= layout is None  # It is 0 / 0 on an empty replica.
    batch = zoo_models.text(0)
    batch.weights[1::4], batch.paddings[1::4] = 0, 1  # One sub-batch is all padding.
    found, whole = (
        Trainer(config, model, batch, layout).feed(batch)
        for config in (accumulating(mode, 4, optimizer()), stock_learner(optimizer()))
    )
    assert found.output.weighted_scalars.num_predictions[0] == batch.weights.sum() / (layout or 1)
    if layout:  # Pax averages this over replicas equally, though they hold unequal token counts.
        del found.output.weighted_scalars["aux_loss"], whole.output.weighted_scalars["aux_loss"]
    close(found.output.weighted_scalars, whole.output.weighted_scalars, 1e-5)
    tokens = [key for key in whole.summaries if "unpadded_tokens" in key]
    assert len(tokens) == 2
    close(*([each.summaries[key] for key in tokens] for each in (found, whole)), 1e-5)


def scalars(folder, config, interval):
    settings = [f"summary_interval_steps={interval}", "summary_accumulate_interval_steps=1"]
    run(
        folder,
        config,
        overrides=[f"task.train.{setting}" for setting in settings],
        enable_checkpoint_saving=False,
    )
    return {key: series.values for key, series in events.read_run(folder).scalars.items()}


@pytest.mark.slow
def test_an_interval_leaves_a_nan_out_and_keeps_counts_whole(tmp_path):
    config = "experiments.ours(4, steps=10, bad=[1])"
    each, merged = (scalars(tmp_path / str(n), config, n) for n in (1, 5))
    kept = [0, 2, 3, 4]
    assert np.isnan(each["loss"][1])
    loss = np.average(each["loss"][kept], weights=each["learning/loss_weight"][kept])
    close([merged[key][0] for key in ("loss", "Metrics/total_loss")], [loss, loss], 1e-5)
    close(merged["learning/optimizer_steps"], [1, 2])
    close(merged["learning/skipped_sub_batches"], [1, 1])
    close(merged["learning/is_valid_step"], [0.8, 1])
    close(merged["learning/raw_grad_norm"], each["learning/raw_grad_norm"][[4, 9]])
    assert all(np.isfinite(values).all() for values in merged.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:paxclip.*(fewer rows than the 8 devices|8 replicas cannot)")
def test_an_interval_inside_one_step(tmp_path):
    merged = scalars(tmp_path, "experiments.ours(mode='in_step', steps=4, bad=[0, 2])", 4)
    assert (merged["learning/dropped_sub_batches"], merged["learning/optimizer_steps"]) == (2, 4)


@pytest.mark.slow
def test_pax_s_own_program_warns_that_it_cannot_merge_an_interval(tmp_path):
    config = ours(steps=1)
    pax_fiddle.update_callable(config, parameterized_experiment.ParameterizedExperiment)
    config.task.train.summary_accumulate_interval_steps = 1
    with pytest.warns(UserWarning, match="averages running counts"):
        train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)
