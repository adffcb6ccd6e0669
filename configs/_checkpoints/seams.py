"""The two places at which paxclip steps into all of Pax's jobs.

Pax lets an experiment choose its executor for training, and nothing like it for evaluating or
decoding. All of them save and restore through one class, which Pax looks up by name each time, and
wait for checkpoints through one function. `install` replaces both, for the whole process.
"""

import contextlib
import functools
import io
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import logging
from etils import epath
from paxml import checkpoint_managers, checkpoint_paths
from paxml.checkpoint_types import CheckpointType
from paxml.train_states import TrainState
from praxis.base_input import BaseInput

from paxclip._run import files
from paxclip._run.history import History
from paxclip.configs._checkpoints import contents, damage, verifying
from paxclip.optimizers._base.trees import Tree

_wait_for_checkpoint = ocp.checkpoint_utils.wait_for_new_checkpoint


def install() -> None:
    """From now on, every checkpoint is saved with digests and checked when it is read."""
    checkpoint_managers.OrbaxCheckpointManager = Manager
    ocp.checkpoint_utils.wait_for_new_checkpoint = _waiting_across_rewinds


class Manager(checkpoint_managers.OrbaxCheckpointManager):
    """Pax's checkpoint manager, which refuses a damaged checkpoint."""

    def __init__(self, *args: object, aux_checkpointers: Tree = None, **kwargs: object) -> None:
        ours = {damage.DIGESTS: ocp.Checkpointer(ocp.JsonCheckpointHandler())}
        super().__init__(*args, aux_checkpointers=(aux_checkpointers or {}) | ours, **kwargs)

    def save(
        self,
        step: int,
        train_state: TrainState,
        train_state_unpadded_shape_dtype_struct: TrainState | None = None,
        train_input_pipeline: BaseInput | None = None,
        *args: object,
        aux_items: dict[str, Tree] | None = None,
        **kwargs: object,
    ) -> object:
        """The digests are an item of the checkpoint, so they are committed with it."""
        in_folders = not (
            self._tensorstore_use_ocdbt or self._checkpoint_type == CheckpointType.FLAX
        )
        ours = {damage.DIGESTS: verifying.record_of(train_state, in_folders=in_folders)}
        given = (train_state, train_state_unpadded_shape_dtype_struct, _with(train_input_pipeline))
        return super().save(step, *given, *args, aux_items=(aux_items or {}) | ours, **kwargs)

    def restore(
        self,
        step: int,
        train_state: TrainState,
        train_state_unpadded_shape_dtype_struct: TrainState | None = None,
        train_input_pipeline: BaseInput | None = None,
        restore_kwargs: dict[str, Tree] | None = None,
        **kwargs: object,
    ) -> Tree:
        step_dir = checkpoint_paths.make_checkpoint_step_dir(
            self.directory, step, self._checkpoint_type
        )
        damage.check(step_dir)
        record = verifying.read(step_dir)
        given = (train_state, train_state_unpadded_shape_dtype_struct, _with(train_input_pipeline))
        try:
            with damage.naming(step_dir):
                restored = super().restore(step, *given, restore_kwargs=restore_kwargs, **kwargs)
        except Exception:  # These may know the cause, and otherwise the config is at fault.
            damage.check_parts(step_dir)
            contents.of(step_dir)
            raise
        if (restore_kwargs or {}).get("transforms") is not None:
            verifying.check_stored(step_dir, record)
        elif record:
            state = restored["state"] if kwargs.get("aux_items") else restored
            verifying.check_restored(step_dir, record, state)
        return restored


def _with(source: BaseInput | None) -> "_WithPeeked | None":
    return source and _WithPeeked(source)


class _WithPeeked:
    """Saves an input with the batch that evaluating on the training data has taken ahead.

    An input that saves as SeqIO's does has moved past that batch. A resumed run would lose it, and
    all later batches would have other numbers.
    """

    def __init__(self, source: BaseInput) -> None:
        self._source = source

    def save(self, path: epath.Path) -> None:
        source = self._source
        source.save(path)
        if getattr(source, "_peek", None) is not None and source._state_before_peek is None:
            files.write_arrays(_beside(path), *jax.tree.leaves(source._peek))

    def restore(self, path: epath.Path) -> None:
        if not (file := _beside(path)).exists():
            self._source.restore(path)
            return
        likes, structure = jax.tree.flatten(self._source.peek_padded())
        self._source.restore(path)
        with damage.parsing(file, path.parent.parent):
            arrays = list(np.load(io.BytesIO(file.read_bytes())).values())
        if list(map(np.shape, arrays)) != list(map(np.shape, likes)):
            logging.warning("paxclip: The batch in %s has other shapes, and is left out.", file)
            return
        # NumPy's archive keeps the bytes of bfloat16, and not its name.
        pairs = zip(arrays, likes, strict=True)
        arrays = [x.view(like.dtype) if x.dtype.kind == "V" else x for x, like in pairs]
        self._source._peek = structure.unflatten(arrays)


def _beside(path: epath.Path) -> epath.Path:
    return path.parent / f"peeked_{path.name}.npz"


@functools.cache
def _rewinds_seen(folder: str) -> list[int]:
    return list(History.read(files.path(folder).parent).rewinds)


@contextlib.contextmanager
def _waiting_across_rewinds(
    folder: epath.PathLike, *, until_step: int | None = None, **options: Any
) -> Iterator[int]:
    """A job that has evaluated later steps must go back with the run. The first host decides."""
    folder, seen = files.path(folder), _rewinds_seen(str(folder))
    while until_step is not None and options.get("timeout") is None and jax.process_index() == 0:
        history = History.read(folder.parent)
        until_step = min([until_step, *(step + 1 for step in history.rewinds[len(seen) :])])
        seen[:] = history.rewinds
        steps = ocp.utils.checkpoint_steps(folder) if folder.exists() else ()
        if not history.rewinding and max(steps, default=-1) >= until_step:
            break
        time.sleep(options.get("seconds_to_sleep", 1))
    with _wait_for_checkpoint(folder, until_step=until_step, **options) as step:
        yield step
