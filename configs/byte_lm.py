"""A small byte-level language model, for any number of local devices.

python -m paxml.main --fdl_config=paxclip.configs.byte_lm.experiment --job_log_dir=runs/demo
"""

import math
from collections.abc import Mapping, Sequence

import jax
from paxml import tasks_lib
from praxis import layers, pax_fiddle

from paxclip import configs, learners, optimizers
from paxclip.configs import _language_model, _learner_configs
from paxclip.configs._adopt.convert import Options, convert
from paxclip.optimizers._base import checks

__all__ = ["experiment"]


def experiment(
    *,
    text_files: Sequence[str] = (),
    steps: int = 200,
    num_sub_batches: int | Mapping[int, int] = 4,
    clip_norm: float = 1.0,
    mode: str | None = None,
    sub_batch_size: int = 8,
    sequence_length: int = 128,
    width: int = 96,
    depth: int = 2,
    mesh_shape: Sequence[int] | None = None,
    pmap: bool = False,
    seed: int = 0,
    stop_after: int = 100,
) -> pax_fiddle.Config:
    """Configures a small transformer that predicts the bytes of a text.

    Args:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        steps: The number of optimizer steps. The learning rate decays over as many.
        num_sub_batches: The number of sub-batches in each optimizer step, or a ramp as in `adopt`.
        clip_norm: The threshold for the whole batch's norm. 0 turns clipping off.
        mode: `"whole_windows"`, which is the default, `"across_steps"` or `"in_step"`.
        sub_batch_size: Rows in a sub-batch, over all devices.
        sequence_length: Bytes in a row.
        width: The model's width, a multiple of 16.
        depth: Its number of layers.
        mesh_shape: The numbers of replicas, weight shards and tensor shards. By default every
            device is a replica.
        pmap: Run under pmap, with no mesh.
        seed: The seed for the weights and the batches.
        stop_after: How many anomalies in a row stop the run. With 0, nothing does.

    Returns:
        The config of a `paxclip.configs.Experiment`.

    Raises:
        ValueError: An argument is not valid, or the rows do not divide among the devices.
    """
    if pmap and mesh_shape is not None:
        raise ValueError(f"pmap=True cannot go with mesh_shape={mesh_shape}: give one of them.")
    checks.count("steps", steps)
    checks.count("sub_batch_size", sub_batch_size)
    model = _language_model.model(width=width, depth=depth, head_size=16)
    # A model this small has no need to trade time for memory.
    policy = layers.AutodiffCheckpointType.SAVE_EVERYTHING
    model.lm_tpl.stacked_transformer_tpl.checkpoint_policy = policy
    task = pax_fiddle.Config(tasks_lib.SingleTask, name="task", model=model)
    task.train.set(
        learner=pax_fiddle.Config(
            learners.Learner,
            loss_name="total_loss",
            optimizer=_language_model.adamw(steps),
            guard=[pax_fiddle.Config(optimizers.noise_scale)],
        ),
        num_train_steps=steps,
        save_interval_steps=50,
        save_max_to_keep=3,
        eval_interval_steps=50,
        eval_skip_train=True,
        summary_interval_steps=1,
        variable_norm_summary=False,
        enable_input_checkpointing=True,
        random_seed=seed,
    )
    limit = stop_after or None
    convert(task, Options(num_sub_batches, mode=mode, clip_norm=clip_norm, stop_after=limit))
    mesh_shape = mesh_shape or (jax.device_count(), 1, 1)
    if not pmap:
        _language_model.shard(task, mesh_shape)
    devices = math.prod(mesh_shape[:2])
    if sub_batch_size % devices:
        raise ValueError(
            f"sub_batch_size={sub_batch_size} does not divide among {devices} devices: use "
            f"{math.ceil(sub_batch_size / devices) * devices}."
        )
    rows = sub_batch_size // jax.process_count()
    batch_size = rows * _learner_configs.mode_of(task.train.learner).sub_batches_per_step
    files = [text_files] if isinstance(text_files, str) else list(text_files)
    text = pax_fiddle.Config(
        configs.TextInput, text_files=files, sequence_length=sequence_length, input_random_seed=seed
    )
    return pax_fiddle.Config(
        configs.Experiment,
        task=task,
        train_datasets=[text.clone().set(name="train", is_training=True, batch_size=batch_size)],
        eval_datasets=[text.clone().set(name="held_out", reset_for_eval=True, batch_size=rows)],
    )
