"""Byte-level language models sized for TPU slices and pods."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from praxis import layers, pax_fiddle

from paxclip.configs import _learner_configs, byte_lm
from paxclip.optimizers._base import checks

__all__ = ["pod_13b", "slice_1b"]


def slice_1b(
    *,
    text_files: Sequence[str] = (),
    steps: int = 20_000,
    num_sub_batches: int | Mapping[int, int] = 8,
    mode: str | None = None,
    num_slices: int = 1,
) -> pax_fiddle.Config:
    """Configures a model of 1.0B weights, sharded over 16 chips, with sub-batches of 64 rows.

    Args:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        steps: The number of optimizer steps.
        num_sub_batches: The number of sub-batches in each optimizer step, or a ramp as in `adopt`.
        mode: `"whole_windows"`, which is the default, `"across_steps"` or `"in_step"`.
        num_slices: How many such slices train together. Each holds a copy of the weights, and adds
            as many rows to a sub-batch. They exchange the gradient once a window.

    Returns:
        The config of a `paxclip.configs.Experiment`.

    Raises:
        ValueError: An argument is not valid, or the rows do not divide among the devices.
    """
    run = {"text_files": text_files, "steps": steps, "num_sub_batches": num_sub_batches}
    size = {"width": 2048, "depth": 20}
    return _experiment(3e-4, rows=64, chips=16, num_slices=num_slices, mode=mode, **run, **size)


def pod_13b(
    *,
    text_files: Sequence[str] = (),
    steps: int = 100_000,
    num_sub_batches: int | Mapping[int, int] = 8,
    mode: str | None = None,
    num_slices: int = 1,
) -> pax_fiddle.Config:
    """Configures a model of 12.6B weights, sharded over 256 chips, with sub-batches of 256 rows.

    Args:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        steps: The number of optimizer steps.
        num_sub_batches: The number of sub-batches in each optimizer step, or a ramp as in `adopt`.
        mode: `"whole_windows"`, which is the default, `"across_steps"` or `"in_step"`.
        num_slices: How many such slices train together. Each holds a copy of the weights, and adds
            as many rows to a sub-batch. They exchange the gradient once a window.

    Returns:
        The config of a `paxclip.configs.Experiment`.

    Raises:
        ValueError: An argument is not valid, or the rows do not divide among the devices.
    """
    run = {"text_files": text_files, "steps": steps, "num_sub_batches": num_sub_batches}
    size = {"width": 5120, "depth": 40}
    return _experiment(1e-4, rows=256, chips=256, num_slices=num_slices, mode=mode, **run, **size)


def _experiment(
    learning_rate: float, rows: int, chips: int, num_slices: int, **settings: Any
) -> pax_fiddle.Config:
    """The small experiment, with the settings that suit a large model. `rows` are a slice's."""
    checks.count("num_slices", num_slices)
    settings |= {"sub_batch_size": rows * num_slices, "mesh_shape": (1, chips, 1)}
    config = byte_lm.experiment(sequence_length=2048, **settings)
    model, train = config.task.model, config.task.train
    if num_slices > 1:
        model.dcn_mesh_shape = [num_slices, 1, 1]
    model.fprop_dtype = jnp.bfloat16
    stack = model.lm_tpl.stacked_transformer_tpl
    stack.checkpoint_policy = layers.AutodiffCheckpointType.SAVE_NOTHING
    stack.block.num_heads = stack.block.model_dims // 128
    adam = getattr(train.learner.optimizer, "optimizer_tpl", train.learner.optimizer)
    adam.learning_rate = learning_rate
    window = _learner_configs.mode_of(train.learner).steps_per_window
    train.save_interval_steps = train.eval_interval_steps = 250 * window
    train.summary_interval_steps = 10 * window
    return config
