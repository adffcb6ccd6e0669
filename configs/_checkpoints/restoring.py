"""Restoring a checkpoint whose entry of paxclip's is not the config's.

A stock run's checkpoint has no entry. One from before a guard or a clipper was added lacks their
state. And format 2 has a buffer that whole windows no longer keep. Pax is asked for the tree that
the checkpoint holds, and what that lacks starts anew.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from absl import logging
from jax.sharding import NamedSharding, PartitionSpec
from paxml import trainer_lib
from paxml.checkpoints import TrainingCheckpointer
from paxml.partitioning import Partitioner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState
from paxml.trainer_lib import TrainStateMetadata as Metadata
from praxis import pax_fiddle

from paxclip._run import damage
from paxclip.configs._checkpoints import fitting
from paxclip.configs._checkpoints.contents import Contents
from paxclip.learners._learner.reports import on_host
from paxclip.optimizers._base import stages, trees
from paxclip.optimizers._base.stages import Record, StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

T = TypeVar("T")
_OTHER_STAGES = "holds a guard or a clipper that this config lacks, resizes or reorders"
_TREES = {
    "unpadded_global_shapes": "create_train_state_unpadded_shapes",
    "padded_global_shapes": "create_train_state_padded_shapes",
    "partition_specs": "create_train_state_partition_specs",
}
"""The fields of Pax's metadata that describe a train state, and the task's methods for them."""


class _Held(NamedTuple):
    """How much of a config's entry a checkpoint holds."""

    parts: Record | None
    """The shapes of its ledger and its clip, if it has an entry."""
    clippers: Sequence[int] = ()
    """The places of its clippers among the config's."""


def fit(
    checkpointer: TrainingCheckpointer, saved: Contents | None, task: SingleTask, *, is_own: bool
) -> None:
    """Makes the checkpointer read the tree that is saved, and return the task's, and no input.

    An external checkpoint goes to the user's handler, which may fit it in ways of its own.
    """
    read = checkpointer.get_model_states

    def restore(partitioner: Partitioner, metadata: Metadata, key: jax.Array, *_: object) -> Tree:
        held = saved and _held_by(saved, task, metadata)
        if saved and is_own:
            try:
                fitting.require_mode(saved, task.learners[0])
                if held is None:
                    fitting.refuse(saved, _OTHER_STAGES)
            except ValueError:  # An array that is lost would look like one that was never there.
                damage.check_parts(saved.step_dir)
                raise
        entry = layout.entry_of(metadata.unpadded_global_shapes.opt_states)
        if not (saved and held and entry and differs(saved, entry)):
            return read(partitioner, metadata, key)
        state, *others = read(partitioner, _described(saved, held, task, metadata), key)
        return _completed(state, held, task, metadata, partitioner), *others

    checkpointer.get_model_states = restore


def _held_by(saved: Contents, task: SingleTask, metadata: Metadata) -> _Held | None:
    """`None` if the checkpoint holds something that the task has no place for."""
    if not saved.holds(layout.KEY):
        return _Held(None)
    entry = layout.entry_of(metadata.unpadded_global_shapes.opt_states)
    if entry is None or (saved.is_whole and layout.WHOLE_KEY not in entry):
        return None
    records, clips = entry["ledger"].stages, _clips(task, entry)
    ledgers = (StageState({name: records[name] for name in names}) for names in _subsets(records))
    ledger = next((x for x in ledgers if saved.has_part("ledger", x)), None)
    for places in _subsets(range(len(clips))) if ledger else ():
        if places:
            clip = tuple(clips[at] for at in places) if len(places) > 1 else clips[places[0]]
        else:  # A first clipper has taken the place of the optimizers' thresholds.
            clip = _clip_by_thresholds(task, metadata)
        if saved.has_part("clip", clip):
            return _Held({"ledger": ledger, "clip": clip}, places)
    return None


def _clip_by_thresholds(task: SingleTask, metadata: Metadata) -> Tree:
    config = task.hparams.clone()
    config.train.learner.clipper = None
    state = pax_fiddle.build(config).create_train_state_unpadded_shapes(metadata.var_weight_hparams)
    return (layout.entry_of(state.opt_states) or {}).get("clip")


def _subsets(items: Sequence[T] | dict[T, Tree]) -> Iterator[tuple[T, ...]]:
    """From the largest down. A config has a handful of guards and clippers."""
    for size in range(len(items), -1, -1):
        yield from itertools.combinations(items, size)


def _clips(task: SingleTask, entry: Record) -> list[Tree]:
    """The state of each clipper. Several are chained."""
    clipper = task.hparams.train.learner.clipper
    is_chain = isinstance(clipper, list | tuple) and len(clipper) > 1
    return list(entry["clip"]) if is_chain else [entry["clip"]]


def differs(saved: Contents, entry: Record) -> bool:
    """Whether the checkpoint has another entry than this, though its step counts the same thing."""
    is_across_steps = layout.BUFFER_KEY in entry and layout.WHOLE_KEY not in entry
    return saved.is_across_steps == is_across_steps and not saved.has_entry(entry)


def _described(saved: Contents, held: _Held, task: SingleTask, metadata: Metadata) -> Metadata:
    """Pax's description of the train state that the checkpoint holds."""

    def as_saved(field: str, state: TrainState) -> TrainState:
        entry = layout.entry_of(state.opt_states)
        if held.parts is None or entry is None:
            return with_entry(state, None)
        is_spec = field == "partition_specs"
        entry = entry | jax.tree.map(lambda x: PartitionSpec() if is_spec else x, held.parts)
        if not saved.is_whole:
            entry.pop(layout.WHOLE_KEY, None)
        elif saved.has_buffer:
            entry |= old_buffer(task, metadata.var_weight_hparams, field)
        return with_entry(state, entry)

    states = {field: getattr(metadata, field) for field in _TREES}
    return dataclasses.replace(metadata, **{k: x and as_saved(k, x) for k, x in states.items()})


def _completed(
    state: TrainState, held: _Held, task: SingleTask, metadata: Metadata, partitioner: Partitioner
) -> TrainState:
    """A restored state with the task's entry, in which all that the checkpoint lacks is new."""
    base, old = layout.detach(state.opt_states[0])
    counts = {}
    if old is None:
        step = int(on_host(state.step))
        steps = int(on_host(jax.jit(layout.count_steps)(base, state.step)))
        per_step = fitting.mode_of(task.learners[0]).sub_batches_per_step
        counts = {"optimizer_steps": steps, "sub_batches": step * per_step}

    def first_entry() -> Record:
        """The compiler prunes the variables, the base optimizer's state and the buffer."""
        shapes = metadata.unpadded_global_shapes.mdl_vars
        variables = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        entry = layout.load(task.create_opt_states(variables, metadata.var_weight_hparams)[0])[1]
        ledger = entry.ledger.replace(**jax.tree.map(jnp.int32, counts))
        return layout.with_ledger(entry._replace(buffer=()).stored(), ledger)

    if mesh := partitioner.global_mesh:
        new = entry = jax.jit(first_entry, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    else:
        new = entry = trainer_lib.replicate_model_state(jax.jit(first_entry)())
    if old is not None:
        clips = _clips(task, new)
        kept = old["clip"] if len(held.clippers) > 1 else [old["clip"]]
        for place, clip in zip(held.clippers, kept, strict=False):
            clips[place] = clip
        entry = new | {key: old[key] for key in old if key != "format"}
        entry["ledger"] = StageState(new["ledger"].stages | old["ledger"].stages)
        entry["clip"] = tuple(clips) if len(clips) > 1 else clips[0]
        if layout.WHOLE_KEY in entry:
            entry.pop(layout.BUFFER_KEY, None)
    restored = _names(old)
    if lacking := [name for name in _names(entry) if name not in restored]:
        message = "paxclip: The checkpoint has no state for these, so they start anew: %s."
        logging.warning(message, ", ".join(lacking))
    return with_entry(state, entry)


def _names(entry: Record | None) -> list[str]:
    named = [name for name, record in stages.named_records(entry) if trees.by_name(record)]
    return named + ([layout.WHOLE_KEY] if entry and layout.WHOLE_KEY in entry else [])


def old_buffer(task: SingleTask, hparams: Tree, field: str = "unpadded_global_shapes") -> Record:
    """Describes format 2's buffer, which is the one that this task would have across steps."""
    config = task.hparams.clone()
    optimizer = config.train.learner.optimizer
    optimizer.set(whole_windows=False, global_batch_size=None, num_sub_batches=2)
    state = getattr(pax_fiddle.build(config), _TREES[field])(hparams)
    return {layout.BUFFER_KEY: layout.load(state.opt_states[0])[1].buffer}


def with_entry(state: TrainState, entry: Record | None) -> TrainState:
    """Returns a train state, or its description, with another entry or with none."""
    base, _ = layout.detach(state.opt_states[0])
    return state.replace(opt_states=[base if entry is None else layout.attach(base, entry)])
