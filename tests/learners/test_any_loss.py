"""With whole windows and inside one step, any loss gives the big batch."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import own_losses
import pytest
import zoo_models
from helpers import close, distance, equations, same_bits
from own_losses import examples
from paxml import base_metrics, sgf
from praxis import base_layer, layers, pax_fiddle
from praxis.py_utils import NestedMap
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
    tokens,
    traced_warnings,
    transformer,
)

from paxclip import configs

BATCH, SGD = examples(32), optimizer()
MODES = ["whole_windows", "in_step"]
EVERYWHERE = [(mode, layout) for mode in MODES for layout in (None, 2, (2, 2, 1))]


def step(mode, model, batch=BATCH, layout=None, length=4, **fields):
    run = Trainer(accumulating(mode, length, SGD, **fields), model, batch, layout)
    return run.windows(mode, length, batch)


def big(model, batch=BATCH, layout=None):
    return Trainer(stock_learner(SGD), model, batch, layout).feed(batch)


@functools.cache
def big_of(terms, replicas):
    return big(own_losses.model(*terms), layout=replicas)


def poisoned(batch):
    """Row 5 lies in sub-batch 1 of 4. The second batch is without that sub-batch."""
    bad = batch.copy()
    bad.x = batch.x.copy()
    bad.x[5] = np.nan
    return bad, jax.tree.map(lambda x: x[np.arange(32) % 4 != 1], batch)


@pytest.mark.sample
@pytest.mark.parametrize(("mode", "layout"), EVERYWHERE)
@pytest.mark.parametrize("second", ["labelled", "contrastive", "balance"])
def test_a_second_term(second, mode, layout):
    whole = big_of(("tokens", second), layout if layout == 2 else None)
    ours = step(mode, own_losses.model("tokens", second), layout=layout)
    assert distance(ours.change, whole.change) < 1e-5
    for field in ("loss", "weighted_scalars"):
        close(getattr(ours.output, field), getattr(whole.output, field), 1e-5)
    close(ours.output.per_example_out, whole.output.per_example_out, 1e-5, 1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_taking_each_sub_batch_by_itself_differs(mode):
    ours = step(mode, own_losses.model("tokens", "labelled"), exact=False)
    assert distance(ours.change, big_of(("tokens", "labelled"), None).change) > 0.01


@pytest.mark.parametrize(
    ("mode", "layout"), [("whole_windows", None), ("in_step", 2), ("in_step", (2, 2, 1))]
)
def test_a_bad_sub_batch_is_dropped_from_every_term(mode, layout):
    model, (bad, rest) = own_losses.model("tokens", "rows", "balance"), poisoned(BATCH)
    ours = step(mode, model, bad, layout, on_anomaly="drop")
    whole = big(model, rest, layout if layout == 2 else None)
    assert distance(ours.change, whole.change) < 1e-5
    close(ours.output.weighted_scalars, whole.output.weighted_scalars, 1e-5)


def test_an_anomaly_costs_the_step_of_a_loss_that_joins_rows():
    ours = step("in_step", own_losses.model("contrastive"), poisoned(BATCH)[0])
    same_bits(ours.variables, ours.start)


@pytest.mark.parametrize("switch", ["check_valid_step", "enable_skip_step_on_gradient_anomalies"])
def test_pax_s_switches_let_an_anomaly_through(switch):
    ours = step("in_step", own_losses.model("tokens"), poisoned(BATCH)[0], **{switch: False})
    assert np.isnan(ours.change["w"]).all()


@pytest.mark.sample("neighbours", "hidden halves", "signs")
@pytest.mark.parametrize(
    "term", ["neighbours", "halves", "hidden neighbours", "hidden halves", "signs"]
)
def test_rows_that_a_batch_pairs_stay_paired(term):
    model, parts = own_losses.model(term), [examples(8, seed) for seed in range(4)]
    ours = Trainer(accumulating("whole_windows", 4, SGD), model, parts[0])
    halves = [jax.tree.map(lambda x, at=at: x[at : at + 4], x) for at in (0, 4) for x in parts]
    whole = big(model, jax.tree.map(lambda *x: np.concatenate(x), *halves))
    assert distance(ours.feed(Batches(tuple(parts))).change, whole.change) < 1e-5


@pytest.mark.sample("fours-12", "table", "hardest")
@pytest.mark.parametrize(
    ("term", "size"),
    [
        ("fours", 12),
        ("fours", 4),
        ("hidden fours", 12),
        ("table", 6),
        ("tiled", 12),
        ("flat", 8),
        ("hardest", 6),
    ],
)
def test_groups_of_adjacent_rows_stay_together(term, size):
    model, parts = own_losses.model(term), [examples(size, seed) for seed in range(4)]
    ours = Trainer(accumulating("whole_windows", 4, SGD), model, parts[0])
    whole = big(model, jax.tree.map(lambda *x: np.concatenate(x), *parts))
    assert distance(ours.feed(Batches(tuple(parts))).change, whole.change) < 1e-5


@pytest.mark.parametrize(
    ("term", "size", "message"),
    [
        ("partners", 8, "for row numbers"),
        ("named positives", 8, "for row numbers"),
        ("one-hot positives", 8, "for row numbers"),
        ("wrapped partners", 8, "for row numbers"),
        ("float partners", 8, "for row numbers"),
        ("least partners", 8, "for row numbers"),
        ("ramp in a rule", 8, "no order of a window's 4 batches"),
        ("mirrored", 8, "no order of a window's 4 batches"),
        ("next", 8, "no order of a window's 4 batches"),
        ("first four", 8, "no order of a window's 4 batches"),
        ("ramp", 8, "no order of a window's 4 batches"),
    ],
)
def test_what_joining_batches_would_change_is_refused(term, size, message):
    model, batch = own_losses.model(term), examples(size)
    with pytest.raises(ValueError, match=message) as raised:
        traced_warnings(accumulating("whole_windows", 4, SGD), model, batch)
    assert re.search(r"own_losses\.py:\d+.*in_step.*exact=False", str(raised.value))
    assert traced_warnings(accumulating("in_step", 2, SGD), model, batch) == []


@pytest.mark.parametrize("mode", MODES)
def test_an_array_without_rows_stays_whole(mode):
    class WithTable(own_losses.Own):
        def compute_predictions(self, batch):
            return super().compute_predictions(batch) * batch.table[batch.label][:, None, None]

    table = {"table": np.float32([1, 3])}
    batch, parts = NestedMap(BATCH | table), [NestedMap(x | table) for x in split(BATCH, 4)]
    ours = Trainer(accumulating(mode, 4, SGD), Config(WithTable), batch)
    ours.feed(batch if mode == "in_step" else Batches(tuple(parts)))
    assert distance(ours.change, big(Config(WithTable), batch).change) < 1e-5


def test_labels_are_no_row_numbers_in_a_batch_of_any_size():
    config = accumulating(
        "whole_windows", 2, SGD
    )  # The window has as many rows as there are logits.
    assert traced_warnings(config, own_losses.model("rows"), examples(2)) == []


class Mixup(own_losses.Own):
    def compute_loss(self, hidden, batch):
        shares = jax.random.beta(self.next_prng_key(), 2, 2, (len(hidden),))
        mixed = shares * hidden[:, 0, 0] + (1 - shares) * hidden[:, 1, 0]
        return {"total_loss": (mixed.mean(), jnp.float32(len(mixed)))}, NestedMap(shares=shares)


@pytest.mark.sample
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_mixup_draws_for_each_row_and_trains_on_those_draws(mode, generator):
    with jax.default_prng_impl(generator):
        ours = step(mode, Config(Mixup))
    shares = ours.output.per_example_out.shares
    assert len(set(shares)) == 32

    def loss(w):
        hidden = jnp.tanh(BATCH.x @ w)
        return jnp.mean(shares * hidden[:, 0, 0] + (1 - shares) * hidden[:, 1, 0])

    assert distance(ours.change["w"], -jax.grad(loss)(ours.start["params"]["w"])) < 1e-5


class TwoTasks(Regression):
    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        return scalars | {"rows": (jnp.sin(predictions).mean(), jnp.float32(len(batch.x)))}, outputs


@pytest.mark.parametrize("layout", [None, 2])
def test_each_key_of_an_aggregator_has_its_own_weight(layout):
    adding = Config(base_metrics.MultiLossAggregator, loss_keys=["total_loss", "rows"])
    batch = rows(32)
    batch.mask *= np.arange(32) % 4 != 2  # Its sub-batch 2 still counts in the mean over rows.
    ours, whole = (
        Trainer(x.set(loss_name=None), Config(TwoTasks), batch, layout, loss_aggregator=adding)
        for x in (accumulating("in_step", 4, SGD), stock_learner(SGD))
    )
    assert distance(ours.feed(batch).change, whole.feed(batch).change) < 1e-5
    close(ours.variables, whole.variables, 1e-5)


@pytest.mark.slow
def test_a_transformer_s_summaries_are_the_big_batch_s_and_cost_no_pass():
    batch = tokens(8)
    ours, whole = step("whole_windows", transformer(), batch), big(transformer(), batch)
    spreads = [key for key in whole.summaries if "xformer_input" in key]
    assert any("std" in key for key in spreads)
    close(*([each.summaries[key] for key in spreads] for each in (ours, whole)), 1e-5, 1e-6)
    texts = [
        run.step.lower(run.state, inputs).compile().as_text()
        for run, inputs in ((ours, Batches(tuple(split(batch, 4)))), (whole, batch))
    ]
    assert texts[0].count(" dot(") == texts[1].count(" dot(") > 0


def experts(num_groups, **fields):
    stack = zoo_models.stack(num_experts=4, num_groups=num_groups, moe_layers=[0], **fields)
    pax_fiddle.update_callable(stack.moe_layer_tpl, OwnExperts)
    stack.moe_layer_tpl.moe_load_balance_loss_weight = 1.0
    stack.unadjusted_expert_capacity_factor = 1.0  # So that some tokens find their expert full.
    lm = zoo_models.lm(stacked_transformer_tpl=stack)
    return Config(WithExperts, lm_tpl=lm, fprop_dtype=jnp.float32)


class OwnExperts(layers.TransformerFeedForwardMoe):
    def __call__(self, inputs, *args, **kwargs):
        return super().__call__(inputs, *args, **kwargs)


class WithExperts(layers.LanguageModel):
    pass


@pytest.mark.slow
def test_a_config_has_the_groups_of_the_batch_that_the_input_gives():
    """A group is two adjacent rows, which the usual split would pull apart."""
    batch = zoo_models.text(0)
    whole = big(experts(4), batch)
    parts = [jax.tree.map(lambda x, i=i: x[np.arange(8) // 2 % 2 == i], batch) for i in range(2)]
    joined = Trainer(accumulating("whole_windows", 2, SGD), experts(2), parts[0])
    for ours in (step("in_step", experts(4), batch, length=2), joined.feed(Batches(tuple(parts)))):
        assert distance(ours.change, whole.change) < 1e-5
        close(ours.output.weighted_scalars, whole.output.weighted_scalars, 1e-5)
        close(ours.output.per_example_out.scores, whole.output.per_example_out.scores, 1e-5)
    with pytest.raises(ValueError, match="in 2 groups, which do not divide among 4 sub-batches"):
        traced_warnings(accumulating("in_step", 4, SGD), experts(2), batch)


@pytest.mark.slow
@pytest.mark.sample("whole_windows-True")
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_replicas_that_sum_apart_keep_the_experts_groups(mode, exact):
    batch, model = zoo_models.text(0), experts(4 if mode == "in_step" and exact else 2)
    one, apart = (step(mode, model, batch, x, length=2, exact=exact) for x in (None, (2, 1, 1)))
    assert distance(apart.change, one.change) < 1e-5
    close(apart.output.weighted_scalars, one.output.weighted_scalars, 1e-5)


class Stage(base_layer.BaseLayer):
    """It mixes the rows of a microbatch, so that any other microbatches would show."""

    def setup(self):
        self.create_variable("w", base_layer.WeightHParams([3, 3]))

    def __call__(self, x):
        self.add_summary("size", jnp.square(x).mean())
        return jnp.tanh((x - x.mean(0) / 2) @ self.theta.w)


class Pipelined(Regression):
    microbatches: tuple = ()

    def setup(self):
        super().setup()
        stages = {"num_stages": 2, "single_stage_body": Config(Stage), **dict(self.microbatches)}
        self.create_child("pipeline", Config(layers.LayerwiseShardablePipelined, **stages))

    def compute_predictions(self, batch):
        return super().compute_predictions(batch) + self.pipeline(batch.x).sum(-1)


@pytest.mark.sample
@pytest.mark.parametrize("mode", [*MODES, "across_steps"])
@pytest.mark.parametrize(
    ("of_big_batch", "of_one"),
    [
        ({"microbatch_size": 4}, {"microbatch_size": 4}),
        ({"num_microbatches": 8, "stream_io": True}, {"num_microbatches": 2, "stream_io": True}),
    ],
)
def test_a_pipeline_keeps_its_microbatches_and_is_split(mode, of_big_batch, of_one):
    def model(fields):
        return Config(Pipelined, microbatches=tuple(fields.items()))

    batch = rows(32)
    ours = step(mode, model(of_big_batch if mode == "in_step" else of_one), batch)
    whole = big(model(of_big_batch), batch)
    assert distance(ours.change, whole.change) < 1e-5
    if mode == "in_step":
        sizes = [key for key in whole.summaries if "size" in key]
        close(*([each.summaries[key] for key in sizes] for each in (ours, whole)), 1e-5)
        found = equations(jax.make_jaxpr(ours.step)(ours.state, batch))
        assert {x.outvars[0].aval.size for x in found if x.primitive.name == "tanh"} == {2 * 4 * 3}


@pytest.mark.sample("whole_windows")
@pytest.mark.parametrize("mode", MODES)
def test_a_pipeline_s_microbatches_span_the_replicas(mode):
    model, batch = Config(Pipelined, microbatches=(("microbatch_size", 4),)), rows(32)
    with pytest.warns(UserWarning, match=r"for each sub-batch.*replica_axis=\(\)"):
        ours = step(mode, model, batch, (2, 1, 1))
    assert distance(ours.change, big(model, batch).change) < 1e-5


def test_a_pipeline_drops_its_microbatches():
    model = Config(Pipelined, microbatches=(("microbatch_size", 4),))
    bad, kept = poisoned(rows(32))
    assert distance(step("in_step", model, bad).change, big(model, kept).change) < 1e-5


class Normalized(own_losses.Own):
    def setup(self):
        super().setup()
        self.create_children("norms", [Config(layers.BatchNorm, dim=8)] * 2)

    def compute_predictions(self, batch):
        hidden = super().compute_predictions(batch)
        return self.norms[1](jnp.sin(self.norms[0](hidden)))


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_is_exact_within_max_passes(mode):
    with pytest.raises(ValueError, match=r"needs 5 passes.*own_losses|any_loss\.py.*exact=False"):
        step(mode, Config(Normalized))
    ours, whole = step(mode, Config(Normalized), max_passes=5), big(Config(Normalized))
    assert distance(ours.change, whole.change) < 1e-5
    close(ours.variables["non_trainable"], whole.variables["non_trainable"], 1e-5, 1e-8)


@pytest.mark.parametrize(
    ("mode", "layout"), [("in_step", None), ("in_step", 2), ("in_step", (2, 2, 1))]
)
def test_a_loss_may_mix_a_root_a_maximum_and_the_weights(mode, layout):
    terms = ("root", "largest", "decay")
    ours, whole = step(mode, own_losses.model(*terms), layout=layout), big_of(terms, layout)
    assert distance(ours.change, whole.change) < 1e-5
    losses = [ours.output.loss, ours.output.weighted_scalars["total_loss"][0]]
    close(losses, [whole.output.loss] * 2, 1e-5)


class Signs(sgf.StandardGradient):
    def grad_fn(self, *arguments):
        values, grads = super().grad_fn(*arguments)
        return values, jax.tree.map(jnp.sign, grads)


@pytest.mark.parametrize("mode", [*MODES, "across_steps"])
def test_a_gradient_of_one_s_own_needs_exact_false(mode):
    config = Config(configs.Experiment, task=zoo_models.task_of(own_losses.model("tokens")))
    config.task.train.learner = stock_learner(SGD, stochastic_gradient=Config(Signs))
    with pytest.raises(ValueError, match=r"is Signs.*exact=False"):
        configs.adopt(config, num_sub_batches=2, mode=mode)
    configs.adopt(config, num_sub_batches=2, mode=mode, exact=False)
    config.task.train.learner.weigh_by = "equal"
    run = Trainer(config.task.train.learner, config.task.model, BATCH).windows(mode, 2, BATCH)
    assert set(np.round(run.change["w"], 5).flat) == {-1, 0, 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (accumulating("in_step", 3, SGD), "use 30 or 33 rows"),
        (accumulating("in_step", 2, SGD, exact="no"), "exact='no'"),
        (accumulating("in_step", 2, SGD, max_passes=0), "max_passes=0"),
    ],
)
def test_refusals(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        traced_warnings(config, own_losses.model("tokens"), BATCH)


def test_a_config_that_sets_combine_is_told_of_the_field():
    gradient = accumulating("in_step", 4, SGD).stochastic_gradient
    with pytest.raises((AttributeError, TypeError), match="No parameter named 'combine'"):
        gradient.combine = print
