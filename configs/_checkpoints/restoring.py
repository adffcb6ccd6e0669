"""Restoring a checkpoint whose optimizer state has another tree than the config's.

There are two such kinds. Format 2 has a buffer that whole windows no longer keep. And the external
checkpoint from which a run starts may be stock Pax's, which has no entry of paxclip's.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec
from paxml.checkpoints import TrainingCheckpointer
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState
from paxml.trainer_lib import TrainStateMetadata as Metadata
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._checkpoints import contents
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

_Restore = Callable[..., tuple[Tree, ...]]
"""A checkpointer's `get_model_states`. The train state comes first."""
_TREES = {
    "unpadded_global_shapes": "create_train_state_unpadded_shapes",
    "padded_global_shapes": "create_train_state_padded_shapes",
    "partition_specs": "create_train_state_partition_specs",
}
"""The fields of Pax's metadata that describe a train state, and the task's methods for them."""


def fit_layout(checkpointer: TrainingCheckpointer, task: SingleTask, folder: epath.Path) -> None:
    """Makes the checkpointer read the tree that `folder` holds, and return the task's."""
    learner = task.learners[0]
    saved = contents.of(folder) or contents.of(folder.parent)
    if not (saved and isinstance(learner, learners.Learner)):
        return
    settings, restore = learner._settings, checkpointer.get_model_states
    if settings.mode.draws_batches and saved.is_format_2:
        checkpointer.get_model_states = functools.partial(_from_format_2, restore, task)
    elif settings.keeps_state and not settings.mode.spans_steps and not saved.holds(layout.KEY):
        checkpointer.get_model_states = functools.partial(_from_stock, restore, task)


def across_steps(task: SingleTask) -> SingleTask:
    """A copy of a task of whole windows that has their old buffer, because it sums across steps."""
    config = task.hparams.clone()
    config.train.learner.optimizer.set(
        whole_windows=False, global_batch_size=None, num_sub_batches=2
    )
    return pax_fiddle.build(config)


def with_buffer(state: TrainState, across: TrainState) -> TrainState:
    """Returns a description of a train state with the buffer of another."""
    buffer = {layout.BUFFER_KEY: layout.load(across.opt_states[0])[1].buffer}
    return _with_entry(state, lambda entry: entry | buffer)


def _with_entry(state: TrainState, change: Callable[[Record], Record | None]) -> TrainState:
    base, entry = layout.detach(state.opt_states[0])
    entry = entry and change(entry)
    return state.replace(opt_states=[base if entry is None else layout.attach(base, entry)])


def _described(metadata: Metadata, change: Callable[[TrainState, str], TrainState]) -> Metadata:
    fields = {name: getattr(metadata, name) for name in _TREES}
    changed = {name: change(x, _TREES[name]) for name, x in fields.items() if x is not None}
    return dataclasses.replace(metadata, **changed)


def _from_format_2(
    restore: _Restore, task: SingleTask, partitioner: Partitioner, metadata: Metadata, *rest: Tree
) -> tuple[Tree, ...]:
    across, hparams = across_steps(task), metadata.var_weight_hparams
    saved = _described(metadata, lambda x, method: with_buffer(x, getattr(across, method)(hparams)))
    state, *others = restore(partitioner, saved, *rest)
    kept = _with_entry(state, lambda x: {key: x[key] for key in x if key != layout.BUFFER_KEY})
    return kept, *others


def _from_stock(
    restore: _Restore, task: SingleTask, partitioner: Partitioner, metadata: Metadata, *rest: Tree
) -> tuple[Tree, ...]:
    saved = _described(metadata, lambda state, _: _with_entry(state, lambda entry: None))
    state, *others = restore(partitioner, saved, *rest)
    steps = int(jax.jit(layout.count_steps)(state.opt_states[0], state.step))

    def first_entry() -> Tree:
        """The compiler prunes the variables and the base optimizer's state."""
        shapes = metadata.unpadded_global_shapes.mdl_vars
        variables = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        entry = layout.load(task.create_opt_states(variables, metadata.var_weight_hparams)[0])[1]
        ledger = entry.ledger.replace(optimizer_steps=jnp.int32(steps))
        return layout.with_ledger(entry.stored(), ledger)

    if mesh := partitioner.global_mesh:
        entry = jax.jit(first_entry, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    else:
        entry = jax.device_put_replicated(jax.jit(first_entry)(), jax.local_devices())
    return state.replace(opt_states=[layout.attach(state.opt_states[0], entry)]), *others
