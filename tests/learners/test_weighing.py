"""Across steps, a batch weighs what its loss was divided by, or the loss is refused."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import own_losses
import pytest
import zoo_models
from helpers import close, distance
from own_losses import examples
from paxml import base_metrics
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

BATCH, ACROSS = examples(32), accumulating("across_steps", 4, optimizer())


def off(config, model, mode="across_steps", batch=BATCH, layout=None):
    ours = Trainer(config, model, batch, layout).windows(mode, 4, batch)
    whole = Trainer(stock_learner(optimizer()), model, batch, layout).feed(batch)
    return distance(ours.change, whole.change)


@pytest.mark.parametrize(
    "terms",
    [
        ("rows", "floored rows", "positions", "ones", "decay", "halves"),
        ("tokens", "shared out", "halved", "tested", "by scales", "decay"),
        ("ignored",),
        ("labelled",),
    ],
)
def test_terms_that_one_count_divides_are_exact_whatever_weight_comes_with_them(terms):
    assert off(ACROSS, own_losses.model(*terms)) < 1e-5


@pytest.mark.parametrize("term", ["tokens", "labelled", "rows"])
def test_a_batch_of_one_row(term):
    assert off(ACROSS, own_losses.model(term), batch=examples(4, seed=3)) < 1e-5


@pytest.mark.parametrize("term", ["unless alone", "table if alone"])
def test_a_loss_that_differs_for_one_row_is_refused(term):
    with pytest.raises(ValueError, match="changes with the number of rows"):
        traced_warnings(ACROSS, own_losses.model(term), examples(1))


def test_weights_by_place_that_repeat_in_each_batch_are_exact():
    model, parts = own_losses.model("signs"), [slice(at, at + 8) for at in range(0, 32, 8)]
    batches = [jax.tree.map(lambda x, rows=rows: x[rows], BATCH) for rows in parts]
    whole = Trainer(stock_learner(optimizer()), model, BATCH).feed(BATCH)
    assert distance(Trainer(ACROSS, model, BATCH).feed(*batches).change, whole.change) < 1e-5


def line_of(term):
    lines, first = inspect.getsourcelines(own_losses.Own)
    return first + next(at for at, line in enumerate(lines) if f'"{term}": lambda' in line)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        (("tokens", "labelled"), "divided by different numbers"),
        (("tokens", "rows"), "divided by different numbers"),
        (("contrastive",), "joins rows"),
        (("balance",), "is no sum over rows divided by one count"),
        (("sum",), "is not divided by a count"),
        (("root",), "a result of the whole batch"),
        (("centred",), "a result of the whole batch"),
        (("largest",), "a result of the whole batch"),
        (("learned",), "a result of the whole batch"),
        (("relabelled",), "a result of the whole batch"),
        (("dice",), "a result of the whole batch"),
        (("integers",), "a result of the whole batch"),
        (("in a branch",), "a result of the whole batch"),
        (("unmasked",), "is not multiplied by the mask that its divisor counts"),
        (("ramp in a rule",), "depends on its rows' places"),
        (("smoothed",), "a result of the whole batch"),
        (("floored",), "a result of the whole batch"),
        (("by column",), "a result of the whole batch"),
        (("gated",), "tests the count"),
        (("less one",), "is no sum over rows divided by one count"),
        (("balanced",), "a result of the whole batch"),
        (("focal",), "is not multiplied by the mask that its divisor counts"),
        (("rows", "decay by rows"), "is no sum over rows divided by one count"),
        (("capped",), "changes with the number of rows"),
        (("only if large",), "changes with the number of rows"),
        (("ramp",), "depends on its rows' places"),
        (("ramp of a table",), "depends on its rows' places"),
    ],
)
def test_any_other_loss_is_refused_with_its_line_and_the_ways_on(terms, cause):
    model = own_losses.model(*terms)
    with pytest.raises(ValueError, match=f"{cause}.*whole_windows.*exact=False") as raised:
        traced_warnings(ACROSS, model, BATCH)
    lines = set(map(int, re.findall(r"own_losses\.py:(\d+)", str(raised.value))))
    assert lines
    is_elsewhere = terms[-1] in ("contrastive", "balance", "only if large")
    assert is_elsewhere or line_of(terms[-1]) in lines
    assert traced_warnings(ACROSS.clone().set(exact=False), model, BATCH) == []


def test_a_number_of_rows_that_bfloat16_rounds_is_still_one():
    class Halved(Regression):
        def compute_loss(self, predictions, batch):
            loss = predictions.astype(jnp.bfloat16).sum() * (1 / len(predictions))
            return {"total_loss": (loss.astype(jnp.float32), 1.0)}, {}

    config = accumulating("across_steps", 3, optimizer())
    assert traced_warnings(config, Config(Halved), rows(10)) == []


def test_one_row_less_is_told_from_the_rows_in_a_batch_of_any_size():
    with pytest.raises(ValueError, match="no sum over rows divided by one count"):
        traced_warnings(ACROSS, own_losses.model("less one"), examples(1024))


@pytest.mark.parametrize(
    ("term", "scale", "anomalies"),
    [("labelled", 1, 0), ("labelled", 0, 0), ("labelled", 0.01, 1), ("shared out", 1e-8, 1)],
)
def test_a_count_below_its_floor_does_not_pass_for_sound(term, scale, anomalies):
    batch = examples(8)
    batch.is_labelled *= scale
    batch.mask *= scale if term == "shared out" else 1
    run = Trainer(ACROSS, own_losses.model(term), batch).feed(batch)
    assert run.summaries["learning/anomalies/weight"] == anomalies


def test_under_pmap_the_weight_that_pax_gives_the_replicas_must_be_the_count():
    assert off(ACROSS, own_losses.model("tokens"), layout=2) < 1e-5
    with pytest.raises(ValueError, match="must be the weight that comes with the loss"):
        traced_warnings(ACROSS, own_losses.model("rows"), BATCH, 2)


class Unweighted(own_losses.Own):
    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        return scalars | {"total_loss": (scalars["total_loss"][0], jnp.ones(()))}, outputs


def test_under_pmap_a_count_of_each_replica_s_own_is_refused():
    with pytest.raises(ValueError, match="each replica's own"):
        traced_warnings(ACROSS, Config(Unweighted), BATCH, 2)
    assert off(ACROSS, Config(Unweighted, terms=("rows",)), layout=2) < 1e-5


@pytest.mark.parametrize("mode", ["across_steps", "in_step", "whole_windows"])
def test_exact_false_weighs_by_weigh_by_or_the_count_or_the_declared_weight(mode):
    def weight(model, **fields):
        config = accumulating(mode, 2, optimizer(), exact=False, **fields)
        run = Trainer(config, model, BATCH).windows(mode, 2, BATCH)
        return run.summaries["learning/loss_weight"]

    own = slice(1, None, 2) if mode == "across_steps" else slice(None)
    labelled, tokens = own_losses.model("labelled"), BATCH.mask[own].sum()
    assert weight(labelled) == BATCH.is_labelled[own].sum()
    assert weight(labelled, weigh_by="num_tokens.value") == tokens
    assert weight(own_losses.model("tokens", "labelled")) == tokens


class WeightedSum(base_metrics.MultiLossAggregator):
    def aggregate(self, metrics):
        weight = metrics["total_loss"][1]
        share = weight / jax.lax.psum(weight, "batch")
        return *super().aggregate(metrics)[:2], share


def test_under_pmap_a_sum_of_losses_keeps_the_weight_that_its_aggregator_gives():
    config = accumulating("in_step", 2, optimizer(), exact=False, loss_name=None)
    aggregator = Config(WeightedSum, loss_keys=["total_loss"])
    model = own_losses.model("tokens", "labelled")
    run = Trainer(config, model, BATCH, 2, loss_aggregator=aggregator).windows("in_step", 2, BATCH)
    assert run.summaries["learning/loss_weight"] == BATCH.mask.sum()


def test_a_weigh_by_that_names_nothing_or_does_nothing():
    with pytest.raises(ValueError, match=r"write 'tokens\.value' or 'tokens\.weight'"):
        pax_fiddle.build(learner(accumulator(2), weigh_by="tokens"))
    with pytest.warns(UserWarning, match="weigh_by has no effect"):
        pax_fiddle.build(learner(accumulator(2), weigh_by="equal"))
    config = learner(accumulator(2), weigh_by="token.value", exact=False)
    with pytest.raises(ValueError, match="use one of total_loss, x"):
        traced_warnings(config, Config(Regression), rows(8))


@pytest.mark.parametrize("layout", [None, 2])
def test_a_count_that_bfloat16_rounds_stays_exact(layout):
    batch = rows(32)
    batch.mask = np.float32([256] + [1] * 31)
    assert float(jnp.bfloat16(287)) != 287
    run = Trainer(ACROSS, Config(Regression, fprop_dtype=jnp.bfloat16), batch, layout).feed(batch)
    close(run.summaries["learning/loss_weight"], 287)


def test_a_random_count_is_that_of_the_loss_s_own_draw():
    class Masking(Regression):
        def compute_loss(self, predictions, batch):
            mask = jax.random.bernoulli(self.next_prng_key(), 0.5, predictions.shape)
            return {"total_loss": (predictions @ mask / mask.sum(), 1.0)}, {"mask": mask}

    run = Trainer(ACROSS, Config(Masking), rows(64)).feed(rows(64))
    assert run.summaries["learning/loss_weight"] == run.output.per_example_out["mask"].sum()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("FP8", "FP8 scales"),
        ("Quantized activations, one scale", "a result of the whole batch"),
    ],
)
def test_layers_are_refused_only_when_accumulating(name, cause):
    model, batch = zoo_models.ZOO[name].task().model, zoo_models.text(0)
    with pytest.raises(ValueError, match=cause):
        traced_warnings(ACROSS, model, batch)
    assert traced_warnings(learner(optimizer()), model, batch) == []


def test_gshard_s_softmax_weighs_by_positions():
    lm = zoo_models.lm(softmax_tpl=Config(layers.GShardSharedEmbeddingSoftmax))
    model, batch = Config(layers.LanguageModel, lm_tpl=lm), zoo_models.text(0)
    run = Trainer(ACROSS, model.set(fprop_dtype=jnp.float32), batch).feed(batch)
    assert run.summaries["learning/loss_weight"] == batch.weights.size
