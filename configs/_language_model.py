"""The parts of the shipped experiments: a transformer, its shardings and its optimizer."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from praxis import layers, pax_fiddle, py_utils, schedules
from praxis import optimizers as praxis_optimizers
from praxis.base_layer import WeightInit

from paxclip.configs._input import VOCABULARY

_AXES = ("replica", "data", "mdl")


def model(*, width: int, depth: int, head_size: int) -> pax_fiddle.Config:
    """A byte-level decoder with stacked layers and rotary positions."""
    if width % head_size:
        raise ValueError(f"width={width} is not valid: use a multiple of {head_size}.")
    block = pax_fiddle.Config(
        layers.StackedTransformer,
        num_layers=1,
        model_dims=width,
        hidden_dims=4 * width,
        num_heads=width // head_size,
    )
    block.transformer_layer_params_tpl.tr_atten_tpl.use_rotary_position_emb = True
    stack = pax_fiddle.Config(layers.StackedTransformerRepeated, block=block, x_times=depth)
    lm = pax_fiddle.Config(
        layers.TransformerLm,
        model_dims=width,
        vocab_size=VOCABULARY,
        position_emb_tpl=None,
        stacked_transformer_tpl=stack,
    )
    lm.softmax_tpl.set(
        scale_sqrt_depth=True, params_init=WeightInit.Gaussian(0.5 / math.sqrt(width))
    )
    return pax_fiddle.Config(layers.LanguageModel, name="lm", lm_tpl=lm, fprop_dtype=jnp.float32)


def shard(task: pax_fiddle.Config, mesh_shape: Sequence[int]) -> None:
    """Puts the task on a mesh of replicas, weight shards and tensor shards."""
    if len(mesh_shape) != len(_AXES):
        raise ValueError(f"mesh_shape={mesh_shape} is not valid: give the sizes of {_AXES}.")
    replica, data, mdl = _AXES
    mesh = {"ici_mesh_shape": list(mesh_shape), "mesh_axis_names": list(_AXES)}
    task.model.set(**mesh)
    task.model.lm_tpl = layers.TransformerLm.set_sharding_params_v1(
        task.model.lm_tpl,
        replica_axis=replica,
        data_axis=data,
        mdl_axis=mdl,
        training_optimized=True,
        **mesh,
    )
    task.train.inputs_split_mapping = py_utils.NestedMap(
        map_1d=((replica, data),), map_2d=((replica, data), None)
    )


def adamw(steps: int) -> pax_fiddle.Config:
    """AdamW with warm-up and cosine decay over this many optimizer steps."""
    warmup = steps // 20
    schedule = pax_fiddle.Config(
        schedules.LinearRampupCosineDecay,
        warmup_steps=warmup,
        decay_start=warmup,
        decay_end=steps,
        min_ratio=0.1,
        max=1.0,
    )
    return pax_fiddle.Config(
        praxis_optimizers.Adam,
        beta2=0.98,
        learning_rate=1e-2,
        lr_schedule=schedule,
        decoupled_weight_decay=0.01,
    )
