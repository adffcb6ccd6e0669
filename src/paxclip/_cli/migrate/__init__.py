"""`paxclip migrate`: reading a checkpoint, and writing the refitted one."""

import argparse
import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, PartitionSpec
from paxml import checkpoint_paths, checkpoints
from paxml.checkpoint_types import CheckpointType
from paxml.train_states import TrainState

from paxclip import learners
from paxclip._cli import loading, one_line
from paxclip._cli.loading import Built
from paxclip._cli.migrate import arrays, refit
from paxclip._run import damage, files, lock, positions
from paxclip._run.history import MIGRATING, History, require_finished
from paxclip.configs._checkpoints import contents, fitting, restoring
from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.configs._checkpoints.manager import Manager
from paxclip.learners._program import feed
from paxclip.optimizers._base import trees
from paxclip.optimizers._pax import layout


class Checkpoint(NamedTuple):
    """One step's folder, and its format. `kind` says how the folder is named."""

    path: epath.Path
    step: int
    kind: CheckpointType
    ocdbt: bool

    @property
    def has_tensorstore(self) -> bool:
        """Whether each array is stored by itself. Flax's format is one file."""
        return self.ocdbt or self.kind == CheckpointType.GDA

    def manager(self) -> Manager:
        """Pax's checkpoint manager, as the launcher sets it up for this format."""
        kind = CheckpointType.GDA if self.has_tensorstore else self.kind
        return Manager(
            self.path.parent,
            checkpoints.get_checkpointer(kind, tensorstore_use_ocdbt=self.ocdbt),
            checkpoint_type=self.kind,
            tensorstore_use_ocdbt=self.ocdbt,
        )


def find(log_dir: str, step: int | None = None) -> Checkpoint:
    """A job's latest checkpoint, or that of `step`."""
    saved = files.require_checkpoints(log_dir, step)
    step = max(saved) if step is None else step
    path = saved[step]
    damage.check(path)
    positions.check_all(path)
    kind = CheckpointType.FLAX if files.has_flax_name(path) else CheckpointType.GDA
    return Checkpoint(path, step, kind, damage.is_ocdbt(path))


def _host_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices(backend="cpu")[:1]), ("host",))


def restore(checkpoint: Checkpoint, of: Built) -> TrainState:
    """The train state. Its large arrays stay on disk until they are read."""
    damage.check_parts(checkpoint.path)
    shapes, saved = of.shapes(), contents.of(checkpoint.path)
    entry = layout.entry_of(shapes.opt_states)
    if saved and entry and saved.has_buffer and of.mode.draws_batches:
        if saved.is_across_steps:
            raise ValueError(
                f"{checkpoint.path} counts sub-batches as steps, and --from has whole windows: in "
                f"--from, {fitting.ACROSS_STEPS}. Adding --from-fiddler "
                "\"paxclip.configs.adopt(mode='across_steps')\" does the same."
            )
        entry |= restoring.old_buffer(of.task, of.hparams)
        shapes = restoring.with_entry(shapes, entry)
    placed = {"mesh": _host_mesh(), "specs": jax.tree.map(lambda _: PartitionSpec(), shapes)}
    try:
        if saved and saved.num_arrays != (wanted := len(jax.tree.leaves(shapes))):
            raise ValueError(f"it holds {saved.num_arrays} arrays, and the config has {wanted}")
        if saved and entry and not saved.has_entry(entry):
            raise ValueError("it holds other guards or clippers")
        manager, options = checkpoint.manager(), placed if checkpoint.has_tensorstore else None
        with arrays.lazily():
            return manager.restore(checkpoint.step, shapes, shapes, restore_kwargs=options)
    except files.DamageError:
        raise
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise ValueError(
            f"{checkpoint.path} does not fit --from ({one_line(error)[:120]}): give the config, "
            "--from-fiddler and --from-set with which it was written."
        ) from error


def _write(state: TrainState, of: Built, source: Checkpoint, log_dir: epath.Path) -> Checkpoint:
    """Writes beside the destination first, so that a checkpoint appears whole or not at all."""
    partial, step = log_dir / MIGRATING, int(state.step)
    has_mesh = of.task.model.mesh_shape is not None
    kind = CheckpointType.GDA if has_mesh else source.kind
    path = checkpoint_paths.make_checkpoint_step_dir(partial, step, kind)
    earlier = files.checkpoints(log_dir, finished=False)
    if earlier.keys() - {step}:
        raise ValueError(f"{log_dir} holds checkpoints of other steps: name a new folder.")
    for leftover in (*earlier.values(), partial):  # An attempt that stopped halfway has left these.
        if leftover.exists():
            files.remove(leftover)
    partial.mkdir(parents=True)
    new = Checkpoint(path, step, kind, source.ocdbt)
    # Pax pads a variable that its mesh does not divide, and may insist on finding it so.
    padded = of.task.create_train_state_padded_shapes(of.hparams) if has_mesh else of.shapes()
    pairs = zip(*map(jax.tree.leaves, (state, padded)), strict=True)
    leaves = [Lazy.of(value).like(shape) for value, shape in pairs]
    state = trees.like_structure(
        leaves if new.has_tensorstore else [*map(np.asarray, leaves)], state
    )
    # Under pmap, Pax may restore without naming devices, which only NumPy's arrays allow.
    is_numpy = new.ocdbt and kind == CheckpointType.FLAX
    with arrays.lazily(np.ndarray if is_numpy else jax.Array):
        manager = new.manager()
        manager.save(step, state, of.shapes())
        manager.wait_until_finished()
    if (position := source.path / positions.FOLDER).exists():
        files.copy(position, path / position.name)
    return new


def run(arguments: argparse.Namespace) -> int:
    """Migrates, and says what it did."""
    source, destination = map(files.path, (arguments.source, arguments.destination))
    is_taken = files.checkpoints(destination) and not (destination / MIGRATING).exists()
    if destination.is_relative_to(source) or is_taken:
        raise ValueError(
            f"{arguments.destination!r} lies in the source or holds checkpoints: name a new folder."
        )
    require_finished(source)
    checkpoint, history = find(arguments.source, arguments.step), History.read(source)
    with (
        loading.quiet() as notes,
        jax.default_device(_host_mesh().devices.item()),
        damage.naming(checkpoint.path),
    ):
        former = loading.load(arguments.source_config, arguments.from_fiddler, arguments.from_set)
        old = loading.build(former)
        notes.clear()
        config = arguments.to or arguments.source_config
        experiment = loading.load(config, arguments.fiddler, arguments.set)
        new, before = loading.build(experiment), restore(checkpoint, old)
        state, done = refit.refit(before, old, new)
        is_other_kind = old.mode.draws_batches != new.mode.draws_batches
        new_keys = int(state.step) != checkpoint.step or is_other_kind
        history = history.migrated(*map(feed.batches_used, (before, state)), new_keys=new_keys)
        history = dataclasses.replace(history, steps_per_window=new.mode.steps_per_window)
        with lock.held(destination, lock.LAUNCHER):
            written = _write(state, new, checkpoint, destination)
            history.write(destination)
            files.move(written.path, destination / "checkpoints" / written.path.name)
            files.remove(written.path.parent)
    flags = " --tensorstore_use_ocdbt" if checkpoint.ocdbt else ""
    if written.kind == CheckpointType.GDA and new.task.model.mesh_shape is None:
        flags += " --pmap_use_tensorstore"
    is_ours = isinstance(experiment.train_programs()[0], learners.TrainProgram)
    if history.key_generation and not is_ours:
        seed = new.config.train.random_seed + history.key_generation
        done.append(
            "Pax's own train program draws its random keys from the step, and would repeat old "
            f"ones: set task.train.random_seed={seed}, or another seed that the run has not had."
        )
    print(*(f"Target config: {note}" for note in notes), *done, sep="\n")
    print(f"Resume with the target config and --job_log_dir={destination}{flags}")
    return 0
