"""Inside one step, losses with several terms, experts or a `combine` give the big batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo_models
from helpers import close, distance, equations
from paxml import base_metrics
from praxis import base_model, layers, pax_fiddle
from praxis.base_layer import WeightHParams, WeightInit
from praxis.py_utils import NestedMap
from training import (
    Config,
    Regression,
    Trainer,
    accumulating,
    learner,
    optimizer,
    rows,
    stock_learner,
    traced_warnings,
)

from paxclip import configs, learners

BATCH = rows(32)
LAYOUTS = [(None, False), (2, False), ((2, 2, 1), False), ((2, 2, 1), True)]


def in_step(length=4, fields=(), **gradient):
    gradient = Config(learners.SubBatchGradient, num_sub_batches=length, **gradient)
    return learner(optimizer(), stochastic_gradient=gradient, **dict(fields))


def poisoned(batch):
    """Row 5 lies in sub-batch 1 of 4. The second batch is without that sub-batch."""
    bad = batch.copy()
    bad.x = np.where(np.arange(32)[:, None] == 5, np.nan, batch.x)
    return bad, jax.tree.map(lambda x: x[np.arange(32) % 4 != 1], batch)


class TwoTasks(Regression):
    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        return scalars | {"rows": (jnp.sin(predictions).mean(), jnp.float32(len(batch.x)))}, outputs


def two_tasks(config, layout=None):
    adding = Config(base_metrics.MultiLossAggregator, loss_keys=["total_loss", "rows"])
    config = config.set(loss_name=None)
    return Trainer(config, Config(TwoTasks), BATCH, layout, loss_aggregator=adding)


@pytest.mark.parametrize(("layout", "sum_locally"), LAYOUTS)
def test_each_key_of_an_aggregator_has_its_own_weight(layout, sum_locally):
    ours, whole = (
        two_tasks(in_step(sum_locally=sum_locally), layout),
        two_tasks(stock_learner(optimizer())),
    )
    bad, rest = poisoned(BATCH)
    no_tokens = BATCH.copy()  # Its sub-batch 2 still counts in the mean over rows.
    no_tokens.mask = BATCH.mask * (np.arange(32) % 4 != 2)
    for own, big in ((BATCH, BATCH), (bad, rest), (no_tokens, no_tokens)):
        assert distance(ours.feed(own).change, whole.feed(big).change) < 1e-5
        close(ours.output.loss, whole.output.loss, 1e-5)
        close(ours.output.weighted_scalars, whole.output.weighted_scalars, 1e-5)
    close(ours.variables["non_trainable"]["rows"], whole.variables["non_trainable"]["rows"])


def test_one_weight_for_both_keys_would_differ():
    one_weight = two_tasks(in_step(fields={"weigh_by": "total_loss.weight"})).feed(BATCH)
    assert (
        distance(one_weight.change, two_tasks(stock_learner(optimizer())).feed(BATCH).change) > 1e-3
    )


def test_several_terms_cost_no_second_forward_pass():
    run = two_tasks(in_step())
    found = equations(jax.make_jaxpr(run.step)(run.state, BATCH))
    assert sum(each.primitive.name == "sin" for each in found) == 1


def experts(num_groups, **fields):
    stack = zoo_models.stack(num_experts=4, num_groups=num_groups, moe_layers=[0], **fields)
    stack.moe_layer_tpl.moe_load_balance_loss_weight = 1.0
    stack.unadjusted_expert_capacity_factor = 1.0  # So that some tokens find their expert full.
    lm = zoo_models.lm(stacked_transformer_tpl=stack)
    return Config(WithExperts, lm_tpl=lm, fprop_dtype=jnp.float32)


class WithExperts(layers.LanguageModel):
    pass


@functools.cache
def with_four_groups():
    batch = zoo_models.text(0)
    return Trainer(stock_learner(optimizer()), experts(4), batch).feed(batch)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "num_groups"), [(None, 2), (2, 1)])
def test_experts_match_the_big_batch_with_groups_of_the_same_size(layout, num_groups):
    """A group is two adjacent rows, which the usual split would pull apart."""
    batch, whole = zoo_models.text(0), with_four_groups()
    with pytest.warns(UserWarning, match=f"groups of 32 tokens.* num_groups={2 * num_groups};"):
        ours = Trainer(in_step(2), experts(num_groups), batch, layout).feed(batch)
    assert distance(ours.change, whole.change) < 1e-5
    for key in ("total_loss", "aux_loss", "avg_xent"):
        close(ours.output.weighted_scalars[key][0], whole.output.weighted_scalars[key][0], 1e-5)
    close(ours.output.per_example_out.scores, whole.output.per_example_out.scores, 1e-5)


def test_experts_with_a_fixed_group_size_warn_only_across_steps():
    model, batch = experts(1024, min_group_size=32), zoo_models.text(0)
    assert traced_warnings(in_step(2), model, batch) == []
    (warning,) = traced_warnings(accumulating("across_steps", 2, optimizer()), model, batch)
    assert "mixture of experts" in warning
    assert "mode='in_step'" in warning


class Penalized(layers.TransformerLm):
    by_tokens: bool = False

    def compute_loss(self, activations, labels=None, input_ids=None):
        size, real = jnp.tanh(activations[..., 0]), labels.class_weights * (labels.class_ids % 2)
        if self.by_tokens:
            self.add_aux_loss("odd", jnp.sum(size * real) / real.sum(), real.sum())
        else:
            self.add_aux_loss("all", size.mean())
        return super().compute_loss(activations, labels, input_ids)


class WithPenalty(layers.LanguageModel):
    pass


def penalized(**fields):
    lm = zoo_models.lm()
    pax_fiddle.update_callable(lm, Penalized)
    return Config(WithPenalty, lm_tpl=lm.set(**fields), fprop_dtype=jnp.float32)


@pytest.mark.slow
def test_an_auxiliary_loss_of_a_language_model_has_the_weight_that_it_was_added_with():
    model, batch = penalized(by_tokens=True), zoo_models.text(0)
    ours, whole = (
        Trainer(c, model, batch).feed(batch) for c in (in_step(2), stock_learner(optimizer()))
    )
    assert distance(ours.change, whole.change) < 1e-5
    (warning,) = traced_warnings(in_step(2), penalized(), batch)
    assert "lm/all weighs the same in every sub-batch" in warning


def test_across_steps_several_terms_point_to_the_other_mode():
    softmax = Config(layers.GShardSharedEmbeddingSoftmax)
    lm = zoo_models.lm(softmax_tpl=softmax, entropy_loss_weight=0.1)
    model, batch = Config(layers.LanguageModel, lm_tpl=lm), zoo_models.text(0)
    (warning,) = traced_warnings(accumulating("across_steps", 2, optimizer()), model, batch)
    assert "several terms: the entropy loss" in warning
    assert "mode='in_step'" in warning
    assert traced_warnings(in_step(2), model, batch) == []


def contrastive(params, parts):
    logits = jnp.exp(params["scale"]) * parts.rows.left @ parts.rows.right.T
    return optax.softmax_cross_entropy(logits, jnp.eye(len(logits))).mean()


def root_mean_square(params, parts):
    total, weight = parts.sums["square"]
    return jnp.sqrt(total / weight)


class Coupled(base_model.BaseModel):
    loss: str = "contrastive"

    def setup(self):
        self.create_variable("w", WeightHParams([3, 8], WeightInit.Gaussian(1.0)))
        self.create_variable("scale", WeightHParams([], WeightInit.Constant(0.3)))

    def compute_predictions(self, batch):
        return jnp.tanh(batch.x @ self.theta.w)

    def compute_loss(self, hidden, batch):
        left, right, tokens = hidden[:, :4], hidden[:, 4:], batch.mask.sum()
        logits = jnp.exp(self.theta.scale) * left @ right.T
        square = jnp.sum(hidden[:, 0] ** 2 * batch.mask) / jnp.maximum(tokens, 1)
        margins = hidden[::2, 0] - hidden[1::2, 0]
        losses = {
            "contrastive": -jnp.diag(jax.nn.log_softmax(logits)).mean(),
            "root": jnp.sqrt(square),
            "pairs": -jax.nn.log_sigmoid(margins).mean(),
        }
        one = jnp.ones(())
        scalars = {"total_loss": (losses[self.loss], one), "square": (square, tokens)}
        outputs = NestedMap(left=left, right=right, margins=margins)
        return scalars | {"unread": (jnp.nan * one, one)}, outputs


@pytest.mark.parametrize(("layout", "sum_locally"), LAYOUTS)
def test_combine_gives_a_model_s_own_coupled_loss(layout, sum_locally):
    config = in_step(combine=contrastive, sum_locally=sum_locally)
    ours = Trainer(config, Config(Coupled), BATCH, layout).feed(BATCH)
    whole = Trainer(stock_learner(optimizer()), Config(Coupled), BATCH).feed(BATCH)
    assert distance(ours.change, whole.change) < 1e-5
    close(
        [ours.output.loss, ours.output.weighted_scalars["total_loss"][0]],
        [whole.output.loss] * 2,
        1e-5,
    )
    before = ours.change
    close(ours.feed(poisoned(BATCH)[0]).change, before, 0)


def test_a_combine_that_reads_no_rows_drops_a_bad_sub_batch():
    model, (bad, rest) = Config(Coupled, loss="root"), poisoned(BATCH)
    ours = Trainer(in_step(combine=root_mean_square), model, BATCH).feed(bad)
    whole = Trainer(stock_learner(optimizer()), model, BATCH).feed(rest)
    assert distance(ours.change, whole.change) < 1e-5


class Gated(Coupled):
    """Its loss is a mean whose weights are learned."""

    def compute_loss(self, hidden, batch):
        gates = jax.nn.sigmoid(3 * hidden[:, 1])
        return {"total_loss": (gates @ hidden[:, 0] ** 2 / gates.sum(), gates.sum())}, {}


def test_a_weight_that_is_learned_is_exact_with_combine_and_warned_of_without():
    config = in_step(combine=lambda _, parts: jnp.divide(*parts.sums["total_loss"]))
    ours, whole = (
        Trainer(each, Config(Gated), BATCH).feed(BATCH)
        for each in (config, stock_learner(optimizer()))
    )
    assert distance(ours.change, whole.change) < 1e-5
    for config in (in_step(), accumulating("across_steps", 2, optimizer())):
        (warning,) = traced_warnings(config, Config(Gated), BATCH)
        assert "weight depends on the trained variables" in warning


def test_pairs_stay_together():
    model = Config(Coupled, loss="pairs")
    configs_ = (in_step(group_size=2), in_step(), stock_learner(optimizer()))
    ours, apart, whole = (Trainer(each, model, BATCH).feed(BATCH) for each in configs_)
    assert distance(ours.change, whole.change) < 1e-5 < 0.1 < distance(apart.change, whole.change)
    close(ours.output.per_example_out, whole.output.per_example_out, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"combine": "contrastive"}, "give a function"),
        ({"combine": lambda params, parts: parts.rows.left}, r"shape \(32, 4\)"),
        ({"combine": lambda params, parts: params["scale"] * 2}, "holds square, total_loss"),
        ({"group_size": 3}, "whole groups of group_size=3"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        traced_warnings(in_step(**fields), Config(Coupled), BATCH)


def test_adopt_does_not_lose_a_combine():
    task = zoo_models.task_of(Config(Coupled))
    task.train.learner = in_step(combine=contrastive)
    config = Config(configs.Experiment, task=task)
    configs.adopt(config, num_sub_batches=8)
    assert config.task.train.learner.stochastic_gradient.combine is contrastive
    with pytest.raises(ValueError, match="only works inside one step"):
        configs.adopt(config, mode="across_steps")
