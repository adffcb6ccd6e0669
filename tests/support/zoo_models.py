"""Pax's own experiments and Praxis's own models, shrunk, with local inputs.

Only each experiment's task is used. Its data sets name cloud storage, and are never built.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from paxml import base_metrics, sgf, tasks_lib
from paxml.tasks.lm import model_params
from paxml.tasks.lm.params import bert, c4, c4_multislice, lm_cloud, nvidia, optimal_scaling
from paxml.tasks.vision.params import imagenet_resnets, mnist
from praxis import layers, pax_fiddle
from praxis.layers import glam, quantization
from praxis.layers.injection import fp8_nvidia_gpu
from praxis.layers.quantization import quantization_hparams as quantized
from praxis.layers.quantization.sparsity import sparsity_hparams, sparsity_modes
from praxis.py_utils import NestedMap

Config = pax_fiddle.Config
ROWS, LENGTH, VOCABULARY, WIDTH = 8, 16, 64, 16
SMALL = {
    "NUM_LAYERS": 2,
    "NUM_HEADS": 2,
    "NUM_KV_HEADS": 1,
    "DIMS_PER_HEAD": WIDTH // 2,
    "MODEL_DIMS": WIDTH,
    "HIDDEN_DIMS": 2 * WIDTH,
    "VOCAB_SIZE": VOCABULARY,
    "MAX_SEQ_LEN": LENGTH,
    "TRAINABLE_PE_MAX_SEQ_LEN": LENGTH,
    "NUM_EXPERTS": 4,
    "NUM_GROUPS": 2,
    "ICI_MESH_SHAPE": [1, 1, 1],
    "DCN_MESH_SHAPE": None,
}
PIPELINE = {
    "NUM_STAGES": 2,
    "MICROBATCH_SIZE": 1,
    "NUM_MICROBATCHES": None,
    "ICI_MESH_SHAPE": [2, 1, 1, 1],
    "DCN_MESH_SHAPE": [1, 1, 1, 1],
}


def small(experiment, **attributes):
    return type(experiment.__name__, (experiment,), SMALL | attributes)().task()


def text(seed, even=False):
    """Rows of two packed documents, and then padding."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(1, VOCABULARY, (ROWS, LENGTH + 1), np.int32)
    lengths = np.full((ROWS, 1), 12) if even else generator.integers(2, LENGTH + 1, (ROWS, 1))
    positions = np.arange(LENGTH)
    real, second = positions < lengths, positions >= lengths // 2
    return NestedMap(
        ids=np.int32(ids[:, :-1] * real),
        labels=np.int32(ids[:, 1:] * real),
        weights=np.float32(real),
        paddings=np.float32(~real),
        segment_ids=np.int32((1 + second) * real),
        segment_pos=np.int32((positions - second * (lengths // 2)) * real),
    )


def masked_text(seed):
    batch = text(seed)
    hidden = (np.random.default_rng(seed + 99).random((ROWS, LENGTH)) < 0.4) * batch.weights
    batch.masked_pos, batch.masked_ids = hidden, np.int32(batch.labels * (1 - hidden))
    return batch


def pairs(seed):
    return NestedMap(src=text(seed + 50), tgt=text(seed))


def preferences(seed):
    names = {"inputs": "ids", "labels/ids": "labels", "labels/weights": "weights"}
    names |= {name: name for name in ("paddings", "segment_ids", "segment_pos")}
    names |= {"inputs_indicator": "segment_ids"}
    halves = {"y_w": text(seed), "y_l": text(seed + 50)}
    return {f"{k}/{name}": half[own] for k, half in halves.items() for name, own in names.items()}


def images(seed):
    generator = np.random.default_rng(seed)
    return NestedMap(
        image=np.float32(generator.normal(size=(ROWS, 16, 16, 3))),
        label_probs=np.eye(10, dtype="f")[generator.integers(10, size=ROWS)],
        weight=np.float32(np.arange(ROWS) < ROWS - 3),
    )


def digits(seed):
    batch = images(seed)
    return NestedMap(
        inputs=batch.image[:, :8, :8, :1], labels=np.int32(batch.label_probs.argmax(1))
    )


def task_of(model):
    task = Config(tasks_lib.SingleTask, name="task", model=model.set(name="model"))
    model_params.set_default_adam(task, 1e-3, 1e-3)
    return task


def stack(**fields):
    sizes = {"model_dims": WIDTH, "hidden_dims": 2 * WIDTH, "num_heads": 2, "num_layers": 1}
    return Config(layers.StackedTransformer, **sizes | fields)


def lm(**fields):
    sizes = {"model_dims": WIDTH, "vocab_size": VOCABULARY, "packed_input": True}
    return Config(layers.TransformerLm, **sizes | {"stacked_transformer_tpl": stack()} | fields)


def language_model(**fields):
    return task_of(Config(layers.LanguageModel, lm_tpl=lm(**fields), count_tokens=True))


def with_linear(linear):
    """A language model whose feed-forward blocks use this layer."""
    block = stack()
    block.transformer_layer_params_tpl.tr_fflayer_tpl.fflayer_tpl.linear_tpl = linear
    return language_model(stacked_transformer_tpl=block)


def dense_glam():
    task = small(nvidia.GLaM64B64EProxy)
    task.model.lm_tpl = glam.GlamUniTransformerLmHParams(
        name="glam_lm",
        vocab_size=VOCABULARY,
        num_transformer_layers=2,
        moe=False,
        model_dim=WIDTH,
        ff_dim=2 * WIDTH,
        attention_num_heads=2,
        attention_key_value_dim=WIDTH // 2,
        z_loss_weight=1e-4,
    )
    task.model.set(ici_mesh_shape=None, mesh_axis_names=None)
    task.train.learner.optimizer.clip_gradient_norm_to_value = 0.0
    return task


def with_fixed_groups():
    """`MoELarge`, with groups whose size does not depend on the batch's."""
    task = small(nvidia.MoELarge, NUM_GROUPS=1024)
    task.model.lm_tpl.stacked_transformer_tpl.block.min_group_size = LENGTH
    return task


def with_entropy():
    softmax = Config(layers.GShardSharedEmbeddingSoftmax)
    return language_model(softmax_tpl=softmax, entropy_loss_weight=1.0)


def bert_with_gshard_softmax():
    task = small(bert.BertAdamL4H128, NUM_LAYERS=1)
    task.model.lm_tpl.softmax_tpl = Config(layers.GShardSharedEmbeddingSoftmax)
    return task


def resnet(frozen_statistics=False):
    task = imagenet_resnets.ResNet50Pjit().task()
    network = task.model.network_tpl.set(strides=[1, 2], channels=[8, 16], blocks=[1, 1])
    network.set(kernels=[3, 3]).block_params.zero_init_residual = False
    for convolution in (network.conv_params, network.block_params.conv_params):
        convolution.batch_norm_tpl.force_eval_mode = frozen_statistics
    task.model.softmax_tpl.set(input_dims=16, num_classes=10)
    return task


def encoder_decoder():
    model = Config(
        layers.TransformerEncoderDecoder,
        model_dims=WIDTH,
        packed_input=True,
        encoder_stacked_transformer_tpl=stack(),
        decoder_stacked_transformer_tpl=stack(mask_self_attention=True),
    )
    model.softmax_tpl.set(input_dims=WIDTH, num_classes=VOCABULARY, z_loss_weight=1e-2)
    return task_of(Config(layers.SequenceModel, model_tpl=model))


def lora():
    task = with_linear(Config(quantization.LinearLoRA, lora_rank=2, init_method="output_dim"))
    task.train.learner.bprop_variable_inclusion = [".*/w_left", ".*/w_right"]
    return task


def dpo():
    task = task_of(Config(layers.LanguageModelDPO, mdl=lm(), ref_mdl=lm()))
    task.train.learner.bprop_variable_exclusion = [".*ref_mdl.*"]
    return task


def bi_tempered():
    task = language_model()
    loss = Config(layers.BiTemperedLoss, t1=0.5, t2=1.5, start_step=0, end_step=4)
    task.model.lm_tpl.softmax_tpl.bi_tempered_loss_tpl = loss
    return task


def quantized_lm(**activations):
    settings = quantized.QuantizationParams(
        quantization_type=quantized.QuantizationType.FQ,
        mode=quantized.QuantizationMode.TRAINING,
        act_params=quantized.ActQuantizationParams(**activations) if activations else None,
        weight_params=quantized.WeightQuantizationParams(use_step_count=True),
    )
    return with_linear(Config(quantization.Linear, quantization=settings))


def sparse_lm():
    sparsity = sparsity_hparams.SparsityHParams(
        weight_params=sparsity_hparams.WeightSparsityParams(prune_rate=(2, 4)),
        mode=sparsity_modes.OneShotMode(target_step=1),
    )
    return with_linear(Config(quantization.Linear, sparsity=sparsity, quantization=None))


def fp8_lm():
    return with_linear(Config(layers.Linear, einsum_tpl=Config(fp8_nvidia_gpu.Fp8EinsumOp)))


class WithRowLoss(layers.LanguageModel):
    def compute_loss(self, predictions, batch):
        scalars, outputs = super().compute_loss(predictions, batch)
        first = predictions.per_example_xent[:, 0]
        return scalars | {"first_token": (first.mean(), np.float32(len(first)))}, outputs


def two_losses(second):
    task = task_of(Config(WithRowLoss, lm_tpl=lm()))
    task.model.lm_tpl.softmax_tpl.z_loss_weight = 0.1
    task.train.learner.loss_name = None
    keys = ["avg_xent", second]
    return task.set(loss_aggregator=Config(base_metrics.MultiLossAggregator, loss_keys=keys))


def mlp():
    """Its loss is its accuracy, whose gradient is zero, so only decay can move its weights."""
    sizes = {"INPUT_DIM": VOCABULARY, "OUTPUT_DIM": VOCABULARY, "HIDDEN_DIM": WIDTH}
    task = small(lm_cloud.SmallMlp, NUM_LAYER=2, **sizes)
    task.train.learner.optimizer.decoupled_weight_decay = 0.1
    return task


def private():
    task = small(lm_cloud.LmCloudTransformerAdam, NUM_LAYERS=1)
    noisy = Config(sgf.DpSgdStochasticGradient, l2_norm_clip=1.0, noise_multiplier=0.01)
    task.train.learner.stochastic_gradient = noisy
    return task


@dataclasses.dataclass(frozen=True)
class Entry:
    task: Callable
    batch: Callable = text
    refused: str | None = None
    """A part of the message that must refuse it in every mode."""
    across: str | None = None
    """The same across steps alone. Wherever it is not refused, it must match and say nothing."""
    is_random: bool = False
    group_size: int = 1
    """How many adjacent rows of the big batch come from one of the window's batches."""
    options: dict = dataclasses.field(default_factory=dict)

    def refusal(self, mode):
        return (mode == "across_steps" and self.across) or self.refused


def shipped(experiment, batch=text, entry=(), **attributes):
    return Entry(functools.partial(small, experiment, **attributes), batch, **dict(entry))


RANDOM, TERMS = {"is_random": True}, "are divided by different numbers"
WHOLE_BATCH = "a result of the whole batch"
ZOO = {
    "LmCloudTransformerAdam": shipped(lm_cloud.LmCloudTransformerAdam),
    "LmCloudTransformerAdam, dropout": shipped(
        lm_cloud.LmCloudTransformerAdam, entry=RANDOM, NUM_LAYERS=1, DROPOUT_PROB=0.1
    ),
    "LmCloudTransformerAdam, DP-SGD": Entry(private, refused="inner_batch_size"),
    "LmCloudSpmd2B": shipped(lm_cloud.LmCloudSpmd2B),
    "LmCloudSpmdPipeline9B": shipped(lm_cloud.LmCloudSpmdPipeline9B, **PIPELINE),
    "OptimalScaling2x2x1": shipped(
        optimal_scaling.OptimalScaling2x2x1, NUM_HEADS=None, DIMS_PER_HEAD=64
    ),
    "C4SpmdGpt3AdamOrgHP": shipped(c4.C4SpmdGpt3AdamOrgHP),
    "C4SpmdPipelineGpt3SmallAdam8Replicas": shipped(
        c4.C4SpmdPipelineGpt3SmallAdam8Replicas, **PIPELINE
    ),
    "C4Spmd22BAdam1xv4_128": shipped(c4_multislice.C4Spmd22BAdam1xv4_128),
    "NVIDIA1_3B": shipped(nvidia.NVIDIA1_3B),
    "NVIDIA5B": shipped(nvidia.NVIDIA5B, **PIPELINE),
    "Llama2_70B": shipped(nvidia.Llama2_70B),
    "GLaM64B64EProxy": shipped(nvidia.GLaM64B64EProxy),
    "GLaM without experts or clip": Entry(dense_glam),
    "MoELarge": shipped(nvidia.MoELarge, entry={"across": TERMS}),
    "MoELarge, groups of a fixed size": Entry(with_fixed_groups, across=TERMS),
    "GShard softmax, entropy loss": Entry(with_entropy, across=TERMS),
    "BertAdamL4H128": shipped(bert.BertAdamL4H128, masked_text),
    "BertSpmdL4H128": shipped(bert.BertSpmdL4H128, masked_text),
    "BertSpmdL4H128, masked as it runs": shipped(bert.BertSpmdL4H128, entry=RANDOM),
    "BERT, GShard softmax": Entry(bert_with_gshard_softmax, masked_text),
    "ResNet50Pjit": Entry(resnet, images, refused="max_passes=4", across=WHOLE_BATCH),
    "ResNet50Pjit, max_passes=15": Entry(
        resnet, images, across=WHOLE_BATCH, options={"max_passes": 15}
    ),
    "ResNet50Pjit, frozen batch norm": Entry(functools.partial(resnet, True), images),
    "MnistExperiment": shipped(mnist.MnistExperiment, digits, HEIGHT=8, WIDTH=8),
    "SmallMlp": Entry(mlp),
    "Encoder-decoder, z-loss": Entry(encoder_decoder, pairs),
    "LoRA": Entry(lora),
    "DPO": Entry(dpo, preferences),
    "BiTemperedLoss with a schedule": Entry(bi_tempered),
    "Quantized weights": Entry(quantized_lm),
    "Quantized activations, one scale": Entry(
        functools.partial(quantized_lm, per_channel=False), across=WHOLE_BATCH
    ),
    "Pruning at step 1": Entry(sparse_lm),
    "FP8": Entry(fp8_lm, across="FP8 scales"),
    "MultiLossAggregator, one divisor": Entry(functools.partial(two_losses, "aux_loss")),
    "MultiLossAggregator, two divisors": Entry(
        functools.partial(two_losses, "first_token"), across=TERMS
    ),
}
