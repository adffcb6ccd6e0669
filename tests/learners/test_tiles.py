"""Praxis's softmax layers run in tiles of tokens, in every mode."""

import functools

import jax
import pytest
import traffic
from heads import with_words
from helpers import close, distance
from praxis import layers
from training import (
    Batches,
    Config,
    Trainer,
    accumulating,
    learner,
    optimizer,
    split,
    stock_learner,
    tokens,
    transformer,
)

SGD, BATCH, WORDS = optimizer(), tokens(8), 262
SOFTMAXES = {
    "shared": Config(layers.SharedEmbeddingSoftmax, soft_cap_logits=3.0, z_loss_weight=0.1),
    "smoothed": Config(layers.SharedEmbeddingSoftmax, label_smoothing_prob=0.1),
    "gshard": Config(layers.GShardSharedEmbeddingSoftmax, z_loss_weight=0.1, logits_abs_max=5.0),
}


def model(name="shared"):
    config = transformer()
    config.lm_tpl.set(vocab_size=WORDS, softmax_tpl=SOFTMAXES[name].clone())
    return config


@functools.cache
def big_batch(name):
    return Trainer(stock_learner(SGD), model(name), BATCH).feed(BATCH)


def given(mode):
    parts = split(BATCH, 2)
    return {"whole_windows": Batches(tuple(parts)), "across_steps": parts[0]}.get(mode, BATCH)


def most_and_products(run, mode):
    return with_words(run.step, run.state, given(mode), words=WORDS, width=16)


@pytest.mark.sample("whole_windows-True-shared", "across_steps-True-smoothed", "none-True-gshard")
@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize(
    ("mode", "exact"),
    [
        *((x, True) for x in ("whole_windows", "in_step", "across_steps", "none")),
        ("in_step", False),
    ],
)
def test_the_step_is_the_big_batch_s(mode, exact, name):
    fields = {"num_tiles": 4, "exact": exact}
    config = learner(SGD, **fields) if mode == "none" else accumulating(mode, 2, SGD, **fields)
    run = Trainer(config, model(name), BATCH)
    most, products = most_and_products(run, mode)
    count = 32 if mode == "across_steps" else 64
    if name == "gshard":  # It looks its inputs up by a product with one-hot rows.
        assert " length=4" in str(jax.make_jaxpr(run.step)(run.state, given(mode)))
        assert products == 5 * count
    else:
        assert (most, products) == (16 if mode == "none" else 8, 3 * count)
    assert distance(run.windows(mode, 2, BATCH).change, big_batch(name).change) < 1e-5
    if mode != "across_steps":
        close(run.output.per_example_out, big_batch(name).output.per_example_out, 1e-5, 1e-5)


def test_a_learner_that_does_not_accumulate_stays_as_pax_s(monkeypatch):
    monkeypatch.setattr("paxclip.optimizers._split.tiles.tiling.Tiling._count", lambda *_: 4)
    monkeypatch.setattr("paxclip.optimizers._split.tiles.tiling._LEAST", 0)
    assert most_and_products(Trainer(learner(SGD), model(), BATCH), "none")[0] == 64
    in_step = Trainer(accumulating("in_step", 2, SGD), model(), BATCH)
    assert most_and_products(in_step, "in_step")[0] == 8


@pytest.mark.sample("slices")
@pytest.mark.parametrize(
    "layout", [(2, 2, 1), (1, 2, 2), (4, 1, 1), 2], ids=["slices", "tensors", "replicas", "pmap"]
)
def test_on_several_devices_tiles_add_no_traffic(layout):
    tiled, whole = (
        Trainer(accumulating("in_step", 2, SGD, num_tiles=count), model(), BATCH, layout)
        .compile(BATCH)
        .feed(BATCH)
        for count in (4, 1)
    )
    assert distance(tiled.change, whole.change) < 1e-5
    assert tiled.step.as_text().count(" while(") > whole.step.as_text().count(" while(")
    assert traffic.sent(tiled.step.as_text()) < 1.02 * traffic.sent(whole.step.as_text())
