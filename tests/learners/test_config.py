import dataclasses
import inspect
import math

import jax
import optax
import pytest
from helpers import close
from paxml import learners as stock
from paxml import sgf
from praxis import optimizers as praxis
from praxis import pax_fiddle
from training import (
    Config,
    Direct,
    Regression,
    Trainer,
    accumulator,
    learner,
    moved,
    optimizer,
    rows,
    stock_accumulator,
    stock_learner,
    tree,
)

from paxclip import learners, optimizers

GLOBAL, SINGLE = {"clip_gradient_norm_to_value": 1.0}, {"clip_gradient_single_norm_to_value": 1.0}
SPIKES = Config(optimizers.skip_spikes)
ZERO_GROUP = [Config(optimizers.ClipGroup, name="g", patterns=["w"], max_norm=0)]


def in_step(main=None, gradient=(), **fields):
    gradient = Config(learners.SubBatchGradient, **{"num_sub_batches": 2} | dict(gradient))
    return learner(main or optimizer(), stochastic_gradient=gradient, **fields)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (learner(optimizer(**GLOBAL, **SINGLE)), "set one of them to 0.0"),
        (learner(accumulator(2, optimizer(**GLOBAL), **SINGLE)), "set one of them to 0.0"),
        (learner(optimizer(clip_gradient_norm_to_value=-1.0)), "clip_gradient_norm_to_value=-1.0"),
        (learner(optimizer(), optimizer(clip_gradient_norm_to_value=math.nan)), r"optimizers\[0\]"),
        (learner(optimizer(), skip_step_gradient_norm_value=math.nan), "norm_value=nan"),
        (learner(accumulator(0)), "num_sub_batches=0"),
        (learner(accumulator(2.0)), "num_sub_batches=2.0"),
        (learner(accumulator(2, accumulator(2))), "an accumulator too"),
        (learner(accumulator(2, Config(praxis.Sgd))), "lr_schedule is set neither"),
        (learner(Config(optimizers.ShardedStaticAccumulator)), "optimizer_tpl=None"),
        (learner(accumulator(2), on_anomaly="skip"), "on_anomaly='skip'"),
        (learner(optimizer(), optimizer(), pattern="(x"), r"auxiliary_regex holds '\(x'"),
        (learner(optimizer(), optimizer(), auxiliary_names=[]), "auxiliary_names has 0"),
        (learner(accumulator(2), accumulator(3)), "set it to 2"),
        (learner(optimizer(), accumulator(3)), "set it to 1"),
        (learner(stock_accumulator(2)), "use paxclip.optimizers.ShardedStaticAccumulator"),
        (learner(optimizer(), clipper=1.0), "clipper=1.0"),
        (
            learner(optimizer(), clipper=Config(optimizers.clip_by_group, ZERO_GROUP)),
            "max_norm=0 .* None",
        ),
        (in_step(accumulator(2)), "keep one of the two"),
        (in_step(gradient={"num_sub_batches": -1}), "num_sub_batches=-1"),
        (in_step(gradient={"per_sub_batch": Config(sgf.DpSgdStochasticGradient)}), "DP-SGD"),
        (in_step(on_anomaly="replace"), "no spare"),
        (in_step(replica_axis=False), "replica_axis=False is not valid"),
        (in_step(gradient={"replica_axis": ["x", "x"]}), "distinct"),
        (in_step(gradient={"replica_axis": "x"}, replica_axis=()), "set only one of them"),
    ],
)
def test_bad_configs_fail_when_built(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pax_fiddle.build(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (accumulator(2, learning_rate=0.5), "learning_rate is 0.5 on the accumulator and 1.0"),
        (accumulator(2, optimizer(ema_decay=0.9)), "ema_decay is set on optimizer_tpl only"),
        (learner(optimizer(), optimizer(ema_decay=0.9)), "ema_decay has no effect"),
        (learner(optimizer(), guard=SPIKES, check_valid_step=False), "guard has no effect"),
        (learner(optimizer(), on_anomaly="drop"), "on_anomaly has no effect"),
        (learner(accumulator(2), replica_axis="x"), "replica_axis has no effect across steps"),
        (
            learner(optimizer(), guard=SPIKES, enable_skip_step_on_gradient_anomalies=False),
            "applied",
        ),
        (learner(optimizer(**GLOBAL), clipper=Config(optimizers.zclip)), "because clipper is set"),
    ],
)
def test_fields_without_effect_warn(config, message):
    with pytest.warns(UserWarning, match=message):
        pax_fiddle.build(config)


def test_the_accumulator_s_field_wins():
    with pytest.warns(UserWarning, match="The accumulator's is used"):
        assert moved(learner(accumulator(1, learning_rate=0.5)), tree(w=1)).w == 0.5


def test_patterns_are_checked_against_the_variables():
    with pytest.warns(UserWarning, match="'bias' matches no trained variable.*: my_bias, w"):
        Direct(learner(accumulator(2), optimizer(), pattern="bias"), tree(w=0, my_bias=0))
    config = learner(
        optimizer(), optimizer(), auxiliary_regex=["w", ".*"], auxiliary_names=["a", "b"]
    )
    config.auxiliary_optimizers *= 2
    with pytest.raises(ValueError, match="match the same variable, w"):
        Direct(config, tree(w=0))


@pytest.mark.parametrize("auxiliary", [None, optimizer()])
def test_pax_s_learner_refuses_our_accumulator(auxiliary):
    with pytest.raises(ValueError, match=r"use paxclip\.learners\.Learner"):
        Direct(stock_learner(accumulator(2), auxiliary), tree(w=0, aux=0))


def test_pax_s_learner_refuses_our_gradient():
    gradient = Config(learners.SubBatchGradient, num_sub_batches=2)
    trainer = Trainer(
        stock_learner(optimizer(), stochastic_gradient=gradient), Config(Regression), rows(4)
    )
    with pytest.raises(ValueError, match=r"use paxclip\.learners\.Learner"):
        trainer.feed(rows(4))


class OwnStep(learners.Learner):
    def update_states(self, grads, states, old_vars, var_weight_hparams):
        grads, _ = self.scale_gradients(grads)
        return self.get_grad_tx(var_weight_hparams).update(grads, states, old_vars)


def test_a_subclass_s_update_states_may_not_clip_sub_batches():
    with pytest.raises(ValueError, match="would clip each sub-batch"):
        moved(Config(OwnStep, name="x", optimizer=accumulator(2)), tree(w=1))


class Halving(learners.Learner):
    def scale_gradients(self, raw_grads, **options):
        return super().scale_gradients(jax.tree.map(lambda x: x / 2, raw_grads), **options)


def test_a_subclass_s_scale_gradients_is_used_or_refused():
    close(moved(Config(Halving, name="x", optimizer=optimizer()), tree(w=1)).w, 0.5)
    with pytest.raises(ValueError, match="Halving overrides scale_gradients"):
        pax_fiddle.build(Config(Halving, name="x", optimizer=accumulator(2)))


class Frozen(stock.Learner):
    def get_grad_tx(self, var_weight_hparams):
        return optax.chain(optax.set_to_zero())


class Mixed(learners.Learner, Frozen):
    pass


@pytest.mark.parametrize("main", [optimizer(), accumulator(2)])
def test_the_get_grad_tx_of_a_second_base_class_is_not_bypassed(main):
    assert moved(Config(Mixed, name="x", optimizer=main), tree(w=1), tree(w=1)).w == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (learners.Learner, stock.Learner),
        (learners.MultiOptimizerLearner, stock.MultiOptimizerLearner),
        (optimizers.ShardedStaticAccumulator, praxis.ShardedStaticAccumulator),
    ],
)
def test_every_field_and_argument_of_pax_s_is_kept(ours, theirs):
    def fields(cls):
        return {(field.name, repr(field.default)) for field in dataclasses.fields(cls)}

    assert issubclass(ours, theirs)
    assert fields(theirs) <= fields(ours)
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if not name.startswith("_"):
            signatures = map(inspect.signature, (getattr(ours, name), method))
            assert len({tuple(signature.parameters) for signature in signatures}) == 1
