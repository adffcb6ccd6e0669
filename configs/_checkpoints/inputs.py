"""Saving the training input's position with a checkpoint, and going on from it."""

import functools
import io
import os
import re
import zlib
from collections.abc import Mapping, Set

import fiddle as fdl
import jax
import numpy as np
from absl import logging
from etils import epath
from jax.experimental import multihost_utils
from numpy.typing import NDArray
from praxis import base_hyperparams, pax_fiddle
from praxis.base_input import BaseInput

from paxclip._run import damage, files, positions
from paxclip.configs._input import TextInput
from paxclip.learners._program import ahead
from paxclip.learners._stock import versions
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree

_FLAG = "task.train.enable_input_checkpointing"
_DAMAGED = -1
_HARMLESS = (
    "batch_padding_size",
    "custom_device_order",
    "deterministic_input_start_index",
    "eval_loop_num_batches",
    "input_checkpointing_enabled",
    "name",
    "reset_for_eval",
    "tf_data_service_address",
)
"""These settings change no batch's rows. Pax sets some of them anew for each job."""


class Position:
    """The position of a host's training input.

    With `is_required`, which is Pax's `enable_input_checkpointing`, a position that cannot be saved
    or restored is an error. Without it, the input may start anew, as it does in Pax.
    """

    def __init__(self, source: BaseInput, config: pax_fiddle.Config, *, is_required: bool) -> None:
        self._source, self._is_required, self._has_warned = source, is_required, False
        self.goes_by_number = (
            hasattr(source, "deterministic_input_start_index")
            and getattr(source, "deterministic_input", True)
            and not is_required
        )
        """Deterministic SeqIO saves nothing, and is told how many batches lie behind it."""
        settings = fdl.ordered_arguments(config, include_defaults=True) | {"cls": config.cls}
        self._settings = {
            k: zlib.crc32(ascii(_text(x)).encode())
            for k, x in settings.items()
            if k not in _HARMLESS
        }

    @property
    def is_kept(self) -> bool:
        """Whether checkpoints get a position. Praxis lets an input save in any of three ways."""

        def has(*methods: str) -> bool:
            return any(getattr(type(self._source), x) is not getattr(BaseInput, x) for x in methods)

        saves = has("save", "get_state", "_get_state_internal")
        restores = has("restore", "set_state", "_set_state_internal")
        return self._is_required or self.goes_by_number or (saves and restores)

    def untaken(self) -> list[Tree]:
        """The batches to save with the position. It raises an input's error that was waiting."""
        return [] if self.goes_by_number else ahead.untaken(self._source)

    def save(self, path: epath.Path) -> None:
        """Pax's handler calls this, as it would the input's own method.

        It also keeps the batches that the input has moved past, and that the run has not yet used.
        A resumed run would lose them, and all later batches would have other numbers.
        """
        source, batches = self._source, self.untaken()
        try:
            if not self.goes_by_number:
                versions.call_input(source, "save", path)
            if batches:
                arrays = jax.tree.leaves(batches)
                files.write_arrays(_peeked(path), *arrays, padding=source.batch_padding_size)
        except Exception as error:  # Only the input knows what it cannot save.
            if self._is_required:
                raise
            message = "paxclip: The input has failed to save its position (%r), so a resume will "
            message += f"start it anew. If it needs {_FLAG} for that, set it."
            if not self._has_warned:
                logging.warning(message, error)
            self._has_warned = True
            positions.record_failure(path)
        else:
            positions.record(path, self._settings)

    def resume(self, step_dir: epath.Path) -> bool:
        """Moves the input to a checkpoint's position. All hosts must call this together.

        Returns whether it goes on with the batches that the run which saved it would have drawn.
        """
        hosts = positions.count_hosts(step_dir)
        path = positions.path(step_dir, jax.process_index() % max(hosts, 1), hosts)
        if self.goes_by_number:
            return not (hosts and self._changes(path))
        is_moved = hosts != jax.process_count()
        if not self.is_kept:
            why = "it cannot save its position: give it _get_state_internal and _set_state_internal"
        elif not hosts:
            why = f"{step_dir} holds no position of it"
        elif is_moved and not isinstance(self._source, TextInput):
            why = f"{step_dir} holds the input's position on {hosts} hosts, and this job has "
            why += str(jax.process_count())
            if self._is_required:
                raise ValueError(f"{why}: use {hosts}, or set {_FLAG}=False to start it anew.")
        elif (changed := self._changes(path)) and not self._is_required:
            why = f"it has changed ({trees.listing(changed, 4)}). With {_FLAG} it would go on"
        else:
            has_changed = bool(changed) or is_moved
            return self._restore(path, has_changed=has_changed) and not has_changed
        logging.warning("paxclip: The input starts anew, because %s.", why)
        return False

    def _changes(self, path: epath.Path) -> list[str]:
        """Checks the files, and names the settings that differ. All hosts come to one verdict."""
        step_dir, count = path.parent.parent, _DAMAGED
        try:
            saved = positions.check(path) or self._settings
            changed = sorted({name for name, _ in saved.items() ^ self._settings.items()})
            count = len(changed)
        finally:  # The other hosts wait for this one's count.
            counts = np.ravel(multihost_utils.process_allgather(np.int32(count))).tolist()
        if _DAMAGED in counts:
            damaged = positions.path(step_dir, counts.index(_DAMAGED), len(counts))
            damage.refuse(damaged, step_dir, "damaged")
        return changed or (["on another host"] if any(counts) else [])

    def _restore(self, path: epath.Path, *, has_changed: bool) -> bool:
        """Returns whether no batch is lost."""
        source, file = self._source, _peeked(path)
        likes, structure = jax.tree.flatten(source.get_next_padded() if file.exists() else None)
        try:
            versions.call_input(source, "restore", path)
        except Exception as error:
            raise ValueError(
                f"The input cannot go on from {path} ({error}): to start it anew, move the folder "
                f"{path.parent} away."
            ) from error
        if not likes:
            return True
        with damage.parsing(file, path.parent.parent):
            saved = dict(np.load(io.BytesIO(file.read_bytes())))
        # Pax pads a small batch to the host's number of devices, which may have changed.
        padding = source.batch_padding_size
        was_padded = int(saved.pop("padding", padding))
        arrays = [_repadded(x, was_padded, padding) for x in saved.values()]
        batches = [arrays[at : at + len(likes)] for at in range(0, len(arrays), len(likes))]
        if has_changed and isinstance(source, TextInput):  # It draws them again, for these hosts.
            source._step -= len(batches)
            return True
        shapes = list(map(np.shape, likes))
        is_other = has_changed and any(list(map(np.shape, x)) != shapes for x in batches)
        if is_other or len(arrays) % len(likes):
            logging.warning("paxclip: The batches in %s have other shapes, and are left out.", file)
            return False
        for batch in batches:
            # NumPy's archive keeps the bytes of bfloat16, and not its name.
            pairs = zip(batch, likes, strict=True)
            leaves = [x.view(like.dtype) if x.dtype.kind == "V" else x for x, like in pairs]
            ahead.Ahead.of(source).batches.append(structure.unflatten(leaves))
        return True


def _repadded(array: NDArray[np.generic], old: int, new: int) -> NDArray[np.generic]:
    if old == new:
        return array
    zeros = np.zeros((new, *array.shape[1:]), array.dtype)
    return np.concatenate([array[: len(array) - old], zeros])


def _text(setting: object) -> str:
    """The same in every process. Praxis's own text gives only the type of some of these."""
    if isinstance(setting, functools.partial):
        return _text([setting.func, setting.args, setting.keywords])
    if isinstance(setting, fdl.Buildable):
        return _text([fdl.get_callable(setting), fdl.ordered_arguments(setting)])
    if isinstance(setting, Mapping | Set):
        return str(sorted(map(_text, setting.items() if isinstance(setting, Mapping) else setting)))
    if isinstance(setting, list | tuple):
        return str([*map(_text, setting)])
    if isinstance(setting, os.PathLike):
        return os.fsdecode(setting)
    return re.sub(r" at 0x\w+", "", base_hyperparams.nested_struct_to_text(setting))


def _peeked(path: epath.Path) -> epath.Path:
    return path.parent / f"peeked_{path.name}.npz"
