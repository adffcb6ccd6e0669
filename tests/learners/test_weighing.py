"""A sub-batch weighs what its loss was divided by, or the user is told."""

import jax.numpy as jnp
import numpy as np
import pytest
import zoo_models
from helpers import close, distance
from praxis import layers, pax_fiddle
from training import (
    Config,
    Regression,
    Trainer,
    accumulating,
    accumulator,
    learner,
    optimizer,
    rows,
    stock_learner,
    traced_warnings,
)

MODES = ["across_steps", "in_step"]
BATCH = rows(32)


class ByRows(Regression):
    """Divides by its rows, and reports its tokens."""

    def compute_loss(self, predictions, batch):
        loss = jnp.mean(jnp.square(predictions) * batch.mask)
        return {"total_loss": (loss, batch.mask.sum())}, {}


class Unweighted(Regression):
    """Divides by its tokens, and reports them elsewhere."""

    def compute_loss(self, predictions, batch):
        loss, tokens = super().compute_loss(predictions, batch)[0]["total_loss"]
        one = jnp.ones(())
        return {"total_loss": (loss, one), "tokens": (tokens, one), "x": (one, tokens)}, {}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("model", "weigh_by"),
    [(ByRows, "equal"), (Unweighted, "tokens.value"), (Unweighted, "x.weight")],
)
def test_weigh_by(mode, model, weigh_by):
    def change(**fields):
        run = Trainer(accumulating(mode, 4, optimizer(), **fields), Config(model), BATCH)
        return run.windows(mode, 4, BATCH).change

    whole = Trainer(stock_learner(optimizer()), Config(model), BATCH).feed(BATCH).change
    assert distance(change(weigh_by=weigh_by), whole) < 1e-5
    assert distance(change(), whole) > 0.01


def test_a_weigh_by_that_names_nothing_is_refused():
    with pytest.raises(ValueError, match=r"write 'tokens\.value' or 'tokens\.weight'"):
        pax_fiddle.build(learner(accumulator(2), weigh_by="tokens"))
    run = Trainer(learner(accumulator(2), weigh_by="token.value"), Config(Regression), BATCH)
    with pytest.raises(ValueError, match="use one of total_loss, x"):
        run.feed(BATCH)


class InHalfPrecision(Regression):
    def compute_loss(self, predictions, batch):
        loss, tokens = super().compute_loss(predictions, batch)[0]["total_loss"]
        count = (tokens, jnp.ones(()))
        return {"total_loss": (loss, tokens.astype(jnp.bfloat16)), "num_predictions": count}, {}


@pytest.mark.parametrize("layout", [None, 2])
def test_a_count_that_bfloat16_rounds_stays_exact(layout):
    batch = BATCH.copy()
    batch.mask = np.float32([257] + [1] * 30 + [0])
    assert float(jnp.bfloat16(287)) != 287
    run = Trainer(learner(accumulator(2)), Config(InHalfPrecision), batch, layout).feed(batch)
    close(run.summaries["learning/loss_weight"], 287)


class WithPenalty(Regression):
    def compute_predictions(self, batch):
        self.add_aux_loss("penalty", jnp.mean(batch.x))
        return super().compute_predictions(batch)


class OwnLoss(layers.LanguageModel):
    def compute_loss(self, predictions, batch):
        return {"total_loss": (predictions.total_loss, predictions.total_weight)}, {}


class PerToken(layers.LanguageModel):
    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        tokens = batch.weights.sum()
        scalars.total_loss = (predictions.total_xent / tokens, tokens)
        return scalars, outputs


def gshard(cls=layers.LanguageModel, **fields):
    softmax = Config(layers.GShardSharedEmbeddingSoftmax)
    return Config(cls, lm_tpl=zoo_models.lm(softmax_tpl=softmax, **fields), fprop_dtype=jnp.float32)


def test_a_subclass_that_replaces_praxis_s_loss_keeps_its_own_weight():
    batch = zoo_models.text(0)
    run = Trainer(learner(accumulator(2)), gshard(PerToken), batch)
    with pytest.warns(UserWarning, match="wrong weight"):
        assert run.feed(batch).summaries["learning/loss_weight"] == batch.weights.sum()


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        (Config(WithPenalty), None, "several terms: penalty gets the loss's weight"),
        (gshard(OwnLoss), None, "wrong weight: GShardSharedEmbeddingSoftmax"),
        (gshard(), 2, "wrong weight: under pmap"),
    ],
)
def test_a_weight_in_doubt_warns_until_the_user_names_one(model, layout, message):
    batch = zoo_models.text(0) if hasattr(model, "lm_tpl") else BATCH
    doubtful, named = (
        traced_warnings(accumulating("in_step", 2, optimizer(), **fields), model, batch, layout)
        for fields in ({}, {"weigh_by": "equal"})
    )
    assert [message in warning for warning in doubtful] == [True]
    assert named == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("FP8", "FP8: lm/transformer"),
        ("Quantized activations, one scale", "act_params.per_channel=True"),
        ("LmCloudTransformerAdam, dropout", "paxclip: dropout: "),
        ("BertSpmdL4H128, masked as it runs", "random masking: mlm_augmenter"),
    ],
)
def test_layers_warn_only_when_accumulating(name, cause):
    model, batch = zoo_models.ZOO[name].task().model, zoo_models.text(0)
    (warning,) = traced_warnings(learner(accumulator(2)), model, batch)
    assert cause in warning
    assert traced_warnings(learner(optimizer()), model, batch) == []
