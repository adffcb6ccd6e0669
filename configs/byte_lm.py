"""A small byte-level language model, for any number of local devices.

python -m paxml.main --fdl_config=paxclip.configs.byte_lm.experiment --job_log_dir=runs/demo
"""

from collections.abc import Mapping, Sequence

import jax
from praxis import layers, pax_fiddle

from paxclip.configs import _language_model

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
    config = _language_model.experiment(
        _language_model.model(width=width, depth=depth, head_size=16),
        text_files=text_files,
        steps=steps,
        num_sub_batches=num_sub_batches,
        sub_batch_size=sub_batch_size,
        sequence_length=sequence_length,
        mode=mode,
        clip_norm=clip_norm,
        learning_rate=1e-2,
        mesh_shape=None if pmap else mesh_shape or (jax.device_count(), 1, 1),
        seed=seed,
        stop_after=stop_after,
        save_interval=50,
        summary_interval=1,
    )
    # A model this small has no need to trade time for memory.
    policy = layers.AutodiffCheckpointType.SAVE_EVERYTHING
    config.task.model.lm_tpl.stacked_transformer_tpl.checkpoint_policy = policy
    return config
