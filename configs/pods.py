"""Byte-level language models sized for TPU slices and pods."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from praxis import pax_fiddle

from paxclip.configs import _language_model

__all__ = ["pod_13b", "slice_1b"]


def slice_1b(
    *,
    text_files: Sequence[str] = (),
    steps: int = 20_000,
    num_sub_batches: int | Mapping[int, int] = 8,
    mode: str | None = None,
) -> pax_fiddle.Config:
    """Configures a model of 1.0B weights, sharded over 16 chips, with sub-batches of 64 rows.

    Args:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        steps: The number of optimizer steps.
        num_sub_batches: The number of sub-batches in each optimizer step, or a ramp as in `adopt`.
        mode: `"whole_windows"`, which is the default, `"across_steps"` or `"in_step"`.

    Returns:
        The config of a `paxclip.configs.Experiment`.

    Raises:
        ValueError: An argument is not valid, or the rows do not divide among the devices.
    """
    return _experiment(
        _language_model.model(width=2048, depth=20, head_size=128),
        mesh_shape=(1, 16, 1),
        sub_batch_size=64,
        learning_rate=3e-4,
        text_files=text_files,
        steps=steps,
        num_sub_batches=num_sub_batches,
        mode=mode,
    )


def pod_13b(
    *,
    text_files: Sequence[str] = (),
    steps: int = 100_000,
    num_sub_batches: int | Mapping[int, int] = 8,
    mode: str | None = None,
) -> pax_fiddle.Config:
    """Configures a model of 12.6B weights, sharded over 256 chips, with sub-batches of 256 rows.

    Args:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        steps: The number of optimizer steps.
        num_sub_batches: The number of sub-batches in each optimizer step, or a ramp as in `adopt`.
        mode: `"whole_windows"`, which is the default, `"across_steps"` or `"in_step"`.

    Returns:
        The config of a `paxclip.configs.Experiment`.

    Raises:
        ValueError: An argument is not valid, or the rows do not divide among the devices.
    """
    return _experiment(
        _language_model.model(width=5120, depth=40, head_size=128),
        mesh_shape=(1, 256, 1),
        sub_batch_size=256,
        learning_rate=1e-4,
        text_files=text_files,
        steps=steps,
        num_sub_batches=num_sub_batches,
        mode=mode,
    )


def _experiment(model: pax_fiddle.Config, **settings: Any) -> pax_fiddle.Config:
    return _language_model.experiment(
        model.set(fprop_dtype=jnp.bfloat16),
        sequence_length=2048,
        clip_norm=1.0,
        seed=0,
        save_interval=250,
        summary_interval=10,
        **settings,
    )
