"""The transformer experiment that the shipped configs size up and down."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from paxml import tasks_lib
from praxis import layers, pax_fiddle, py_utils, schedules
from praxis import optimizers as praxis_optimizers
from praxis.base_layer import WeightInit

from paxclip import learners, optimizers
from paxclip.configs import _learner_configs
from paxclip.configs._adopt import convert
from paxclip.configs._adopt.modes import Count
from paxclip.configs._experiment import Experiment
from paxclip.configs._input import VOCABULARY, TextInput
from paxclip.optimizers._base import checks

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


def experiment(
    model_config: pax_fiddle.Config,
    *,
    text_files: Sequence[str],
    steps: int,
    num_sub_batches: Count,
    sub_batch_size: int,
    sequence_length: int,
    mode: str | None,
    clip_norm: float,
    learning_rate: float,
    mesh_shape: Sequence[int] | None,
    seed: int,
    save_interval: int,
    summary_interval: int,
    stop_after: int = 100,
) -> pax_fiddle.Config:
    """AdamW with warm-up and cosine decay. All step counts are the optimizer's."""
    checks.count("steps", steps)
    warmup = steps // 20
    schedule = pax_fiddle.Config(
        schedules.LinearRampupCosineDecay,
        warmup_steps=warmup,
        decay_start=warmup,
        decay_end=steps,
        min_ratio=0.1,
        max=1.0,
    )
    adam = pax_fiddle.Config(
        praxis_optimizers.Adam,
        beta2=0.98,
        learning_rate=learning_rate,
        lr_schedule=schedule,
        decoupled_weight_decay=0.01,
    )
    task = pax_fiddle.Config(tasks_lib.SingleTask, name="task", model=model_config)
    task.train.set(
        learner=pax_fiddle.Config(
            learners.Learner,
            loss_name="total_loss",
            optimizer=adam,
            guard=[pax_fiddle.Config(optimizers.noise_scale)],
        ),
        num_train_steps=steps,
        save_interval_steps=save_interval,
        save_max_to_keep=3,
        eval_interval_steps=save_interval,
        eval_skip_train=True,
        variable_norm_summary=False,
        enable_input_checkpointing=True,
        random_seed=seed,
    )
    convert.convert(
        task,
        num_sub_batches=num_sub_batches,
        mode=mode,
        clip_norm=clip_norm,
        stop_after=stop_after or None,
    )
    learner = task.train.learner
    task.train.summary_interval_steps = (
        summary_interval * _learner_configs.mode_of(learner).steps_per_window
    )
    if mesh_shape is not None:
        shard(task, mesh_shape)

    devices = math.prod(mesh_shape[:2]) if mesh_shape else jax.device_count()
    checks.count("sub_batch_size", sub_batch_size)
    if sub_batch_size % devices:
        raise ValueError(
            f"sub_batch_size={sub_batch_size} does not divide among {devices} devices: use "
            f"{math.ceil(sub_batch_size / devices) * devices}."
        )
    rows = sub_batch_size // jax.process_count()
    files = [text_files] if isinstance(text_files, str) else list(text_files)
    text = pax_fiddle.Config(
        TextInput, text_files=files, sequence_length=sequence_length, input_random_seed=seed
    )
    batch_size = rows * _learner_configs.mode_of(learner).sub_batches_per_step
    return pax_fiddle.Config(
        Experiment,
        task=task,
        train_datasets=[text.clone().set(name="train", is_training=True, batch_size=batch_size)],
        eval_datasets=[text.clone().set(name="held_out", reset_for_eval=True, batch_size=rows)],
    )
