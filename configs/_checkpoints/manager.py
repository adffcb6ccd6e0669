"""Pax's checkpoint manager, with digests of what it saves and checks of what it reads."""

import contextlib
from collections.abc import Callable
from unittest import mock

import orbax.checkpoint as ocp
from absl import logging
from etils import epath
from paxml import checkpoint_managers, checkpoint_paths, checkpoints
from paxml.checkpoint_types import CheckpointType
from paxml.train_states import TrainState
from praxis.base_input import BaseInput

from paxclip._run import damage, files
from paxclip.configs._checkpoints import contents, restoring, verifying
from paxclip.configs._checkpoints.inputs import Position
from paxclip.learners._stock import versions
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

_any_step: Callable[[object], int | None] = checkpoint_managers._CheckpointManagerImpl.any_step


class Manager(checkpoint_managers.OrbaxCheckpointManager):
    """Pax's checkpoint manager, which refuses a damaged checkpoint.

    Attributes:
        position: What to save of the training input, in place of the input that Pax passes.
        before_saving: Is called before each checkpoint.
    """

    position: Position | None = None
    before_saving: Callable[[], None] | None = None

    def __init__(
        self,
        directory: epath.Path,
        checkpointer: ocp.AbstractCheckpointer,
        train_input_checkpointer: ocp.Checkpointer | None = None,
        *args: object,
        aux_checkpointers: Tree = None,
        **kwargs: object,
    ) -> None:
        ours = {damage.DIGESTS: ocp.Checkpointer(ocp.JsonCheckpointHandler())}
        kwargs["aux_checkpointers"] = (aux_checkpointers or {}) | ours
        of_input = train_input_checkpointer or ocp.Checkpointer(
            checkpoints.BaseInputCheckpointHandler()
        )
        inner = checkpoint_managers._CheckpointManagerImpl
        with mock.patch.object(inner, "any_step", _last_with_version):
            super().__init__(directory, checkpointer, of_input, *args, **kwargs)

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
        if self.before_saving:
            self.before_saving()
        in_folders = not (
            self._tensorstore_use_ocdbt or self._checkpoint_type == CheckpointType.FLAX
        )
        ours = {damage.DIGESTS: verifying.record_of(train_state, in_folders=in_folders)}
        position = self.position
        if position is None and train_input_pipeline is not None:
            position = _position_of(train_input_pipeline)
        # An input's error must come after the last checkpoint is done, and before this one begins.
        if position:
            self.wait_until_finished()
            position.untaken()
        given = (train_state, train_state_unpadded_shape_dtype_struct, position)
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
        """Leaves paxclip's entry out where the checkpoint has another, or none.

        A job that evaluates needs no entry, and reads checkpoints from before a change of config.
        """
        step_dir = checkpoint_paths.make_checkpoint_step_dir(
            self.directory, step, self._checkpoint_type
        )
        unread = () if train_state.opt_states else ("opt_states",)
        damage.check(step_dir, unread)
        record = {k: x for k, x in verifying.read(step_dir).items() if not k.startswith(unread)}
        is_transformed = (restore_kwargs or {}).get("transforms") is not None
        has_items, entry = bool(kwargs.get("aux_items")), layout.entry_of(train_state.opt_states)
        may_differ = entry and not (is_transformed or has_items)
        saved = contents.of(step_dir) if may_differ else None
        if is_other := saved and entry and restoring.differs(saved, entry):
            logging.warning("paxclip: %s has other guards or clippers. None is read.", step_dir)
            train_state = restoring.with_entry(train_state, saved.placeholders(train_state))
        if saved and entry and restore_kwargs and (specs := restore_kwargs.get("specs")):
            if is_other:
                restore_kwargs = restore_kwargs | {"specs": restoring.with_entry(specs, None)}
            # OCDBT wants the very tree that was saved, empty records too, unless it may transform.
            if damage.is_ocdbt(step_dir) and (is_other or not all(entry["ledger"].stages.values())):
                restore_kwargs = restore_kwargs | {"transforms": {}}
        given = (train_state, train_state_unpadded_shape_dtype_struct)
        try:
            with damage.naming(step_dir), versions.restoring():
                restored = super().restore(step, *given, restore_kwargs=restore_kwargs, **kwargs)
        except Exception:  # These may know the cause, and otherwise the config is at fault.
            damage.check_parts(step_dir, unread)
            if (saved := contents.of(step_dir)) and not is_transformed:
                saved.require_arrays(train_state)
            raise
        if is_other:
            restored = restoring.with_entry(restored, None)
        if is_transformed:
            verifying.check_stored(step_dir, record)
        elif record:
            verifying.check_restored(step_dir, record, restored["state"] if has_items else restored)
        if train_input_pipeline is not None:
            _position_of(train_input_pipeline).resume(step_dir)
        return restored


def _position_of(source: BaseInput) -> Position:
    """For an executor that is not paxclip's, and so passes the input as Pax does."""
    return Position(source, source.hparams.clone(), is_required=True)


def _last_with_version(manager: ocp.CheckpointManager) -> int | None:
    """Pax reads its format's version from any one checkpoint, even one that is half deleted."""
    saved = files.by_step(manager.directory)
    for step in sorted(saved, reverse=True):
        with contextlib.suppress(files.DamageError):
            if damage.has_metadata(saved[step]):
                return step
    is_damaged = any((step_dir / "metadata").exists() for step_dir in saved.values())
    return None if is_damaged else _any_step(manager)
