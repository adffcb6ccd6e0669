"""The losses of Tunix and Keras, unchanged. They need an environment of their own."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import close, distance
from splitting import integers, normal
from tunix.models.llama3 import model as llama
from tunix.rl import algo_core, common
from tunix.rl.grpo import grpo_learner
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

from paxclip.optimizers import accumulate_value_and_grad, explain, sub_batched

os.environ["KERAS_BACKEND"] = "jax"
IDS = 2 + integers(0, 30, 16, 8)
MASK = jnp.arange(8) < 3 + integers(1, 6, 16, 1)
TEXT = {
    "positions": utils.build_positions_from_mask(MASK),
    "attention_mask": utils.make_causal_attn_mask(MASK),
}


def model():
    sizes = {"num_layers": 2, "vocab_size": 32, "embed_dim": 16, "hidden_dim": 32, "num_heads": 2}
    config = llama.ModelConfig(**sizes, head_dim=8, num_kv_heads=1, rope_theta=100, norm_eps=1e-5)
    return llama.Llama3(config, rngs=nnx.Rngs(0))


def sft():
    return peft_trainer._default_loss_fn, (), {"input_tokens": IDS, "input_mask": MASK, **TEXT}


def dpo():
    example = dpo_trainer.TrainExample(
        input_ids=IDS,
        ref_chosen_logps=normal(2, 8),
        ref_rejected_logps=normal(3, 8),
        completion_mask=MASK[:, 2:],
        logits_to_keep=6,
        **TEXT,
    )
    return dpo_trainer.dpo_loss_fn, (example,), {}


def grpo(mode):
    example = common.TrainExample(
        prompt_ids=IDS[:, :2],
        prompt_mask=MASK[:, :2],
        completion_ids=IDS[:, 2:] * MASK[:, 2:],
        completion_mask=MASK[:, 2:],
        advantages=normal(4, 16),
        ref_per_token_logps=normal(5, 16, 6) / 9 - 3.4,
        old_per_token_logps=normal(6, 16, 6) / 9 - 3.4,
    )
    config = grpo_learner.GRPOConfig(loss_agg_mode=mode)
    config.temperature = 1.0
    return lambda *given: algo_core.grpo_loss_fn(*given, config, 0, 1), (example,), {}


CASES = {
    "SFT": sft,
    "DPO": dpo,
    "GRPO by tokens": lambda: grpo("token-mean"),
    "GRPO by sequences": lambda: grpo("sequence-mean-token-mean"),
}


def computed(function):
    """This is what Tunix's trainer does with a loss's result."""

    @functools.wraps(function)
    def loss_fn(*args, **kwargs):
        result = function(*args, **kwargs)
        return result.primary_loss.compute(), result.aux_metrics

    return loss_fn


@pytest.mark.sample("DPO", "GRPO by tokens")
@pytest.mark.parametrize("name", CASES)
def test_tunix(name):
    theirs, args, kwargs = CASES[name]()

    def gradient(loss_fn):
        return nnx.jit(nnx.value_and_grad(loss_fn, has_aux=True))(model(), *args, **kwargs)

    plan = explain(computed(theirs), model(), *args, num_sub_batches=4, **kwargs)
    assert (plan.passes, plan.cannot_drop, plan.whole_share < 0.01) == (1, None, True)
    grad_fn = accumulate_value_and_grad(computed(theirs), num_sub_batches=4, wrt=nnx.Param)
    wanted, result = gradient(computed(theirs)), nnx.jit(grad_fn)(model(), *args, **kwargs)
    found = [
        ((result.loss, result.aux), result.grads),
        gradient(sub_batched(computed(theirs), num_sub_batches=4, has_aux=True)),
        gradient(computed(sub_batched(theirs, num_sub_batches=4))),
    ]
    for values, grads in found:
        print(name, distance(grads, wanted[1]))
        assert distance(grads, wanted[1]) < 1e-5
        close(values, wanted[0], 1e-5, 1e-6)


@pytest.mark.sample("SFT", "DPO")
@pytest.mark.parametrize("name", CASES)
def test_tunix_in_tiles(name):
    theirs, args, kwargs = CASES[name]()
    options = {"num_sub_batches": 2, "num_tiles": 4}
    (tiles,) = explain(computed(theirs), model(), *args, **options, **kwargs).tiles
    assert tiles.count >= 4
    found, wanted = (
        nnx.jit(nnx.value_and_grad(loss_fn, has_aux=True))(model(), *args, **kwargs)
        for loss_fn in (computed(sub_batched(theirs, **options)), computed(theirs))
    )
    print(name, tiles, distance(found[1], wanted[1]))
    assert distance(found[1], wanted[1]) < 1e-5
    close(found[0], wanted[0], 1e-5, 1e-6)


def test_inside_the_trainer_of_tunix():
    def trained(loss_fn):
        own, config = model(), peft_trainer.TrainingConfig(eval_every_n_steps=9, max_steps=2)
        trainer = peft_trainer.PeftTrainer(own, optax.sgd(0.1), config).with_loss_fn(loss_fn)
        trainer.with_gen_model_input_fn(lambda batch: batch).train([sft()[2]] * 2)
        return jax.tree.map(jnp.subtract, nnx.state(own), nnx.state(model()))

    assert distance(trained(sub_batched(sft()[0], num_sub_batches=4)), trained(sft()[0])) < 1e-5


def test_inside_the_trainer_of_keras():
    import keras

    def trained(wrap):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        net = keras.Sequential(
            [
                layers.Input((6, 4)),
                layers.Conv1D(8, 3),
                layers.BatchNormalization(),
                layers.ReLU(),
                layers.Dropout(0.3),
                layers.LSTM(4),
                layers.Dense(3),
            ]
        )
        net.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(True))
        net.compute_loss_and_updates = wrap(net.compute_loss_and_updates)
        before = net.get_weights()
        x, y, weights = map(
            np.asarray, (normal(0, 16, 6, 4), integers(1, 3, 16), normal(2, 16) ** 2)
        )
        net.fit(x, y, sample_weight=weights, batch_size=16, shuffle=False, verbose=0)
        return list(map(np.subtract, net.get_weights(), before))

    def split(function):
        return sub_batched(function, num_sub_batches=4, has_aux=True, batch_argnums=(3, 4, 5))

    found = distance(trained(split), trained(lambda function: function))
    print("Keras", found)
    assert found < 1e-5
