"""A task that can warm-start from a run with another way of accumulating."""

import jax
import numpy as np
from absl import logging
from paxml import tasks_lib
from paxml.train_states import TrainState
from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs import _learner_configs
from paxclip.configs._checkpoints import fitting, stock_state
from paxclip.learners._learner.reports import on_host
from paxclip.learners._learner.surroundings import RescalesStep
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout


class FitsWarmStarts(RescalesStep):
    """What `Task` adds. It is no dataclass, so a user's task keeps its own defaults under it."""

    def apply_init_checkpoint_rules(
        self,
        train_state: TrainState,
        train_state_provenance: object,
        *args: object,
        **kwargs: object,
    ) -> tuple[Tree, ...]:
        """Runs Pax's warm start, and fits the loaded step and optimizer state to this task."""
        train = self.train  # type: ignore[attr-defined]
        all_rules = list((train.init_from_checkpoint_rules or {}).values())
        whole = [r for r in all_rules if r.load_opt_states and not r.partial_load_opt_states]
        partial = [r for r in all_rules if r.partial_load_opt_states]
        has_state = bool(train_state.opt_states)
        base, entry = layout.detach(train_state.opt_states[0] if has_state else None)
        # Pax deletes the arrays that it means to load, so hide those that a source may lack.
        alike = [_stages(_source(r)) == _stages(train.learner) for r in partial]
        hides = entry is not None and not (alike and all(alike) and not whole)
        if hides:
            train_state = train_state.replace(opt_states=[base])
        state, *others = super().apply_init_checkpoint_rules(  # type: ignore[misc]
            train_state, train_state_provenance, *args, **kwargs
        )

        if whole and has_state:
            state = state.replace(opt_states=[_fit(state.opt_states[0], _source(whole[0]), entry)])
        elif hides and entry:
            state = state.replace(opt_states=[layout.attach(state.opt_states[0], entry)])
        if rules := next((r for r in all_rules if r.load_step), None):
            state = state.replace(step=_rescaled_step(state, rules, train.learner))
        return state, *others


class Task(FitsWarmStarts, tasks_lib.SingleTask):
    """Pax's `SingleTask`, whose `init_from_checkpoint_rules` count in optimizer steps.

    With `load_step`, the run goes on after as many optimizer steps as the source made. With
    `load_opt_states`, the source may have no accumulator, Praxis's or paxclip's.

    Attributes:
        optimizer_steps: The run's length in optimizer steps, which `adopt` notes here. While
            `num_train_steps` agrees with it, a resume that would end elsewhere is refused.
    """

    optimizer_steps: int | None = None


def _source(rules: tasks_lib.CheckpointLoadingRules) -> pax_fiddle.Config:
    return rules.task_p.train.learner


def _stages(learner: pax_fiddle.Config) -> tuple[object, ...] | None:
    """The settings that decide which arrays paxclip's entry has, if there is one."""
    if not _learner_configs.is_a(learner, learners.Learner):
        return None
    stages = (_learner_configs.mode_of(learner).stores, learner.guard, learner.clipper)
    return stages if any(stages) else None


def _rescaled_step(
    state: TrainState, rules: tasks_lib.CheckpointLoadingRules, learner: pax_fiddle.Config
) -> jax.Array:
    """Turns the source's count of Pax's steps into this task's."""
    before = _learner_configs.mode_of(_source(rules)).steps_per_window
    after = _learner_configs.mode_of(learner).steps_per_window
    base, entry = layout.detach(next(iter(state.opt_states), None))
    held = 0 if entry is None else int(np.max(on_host(layout.Entry.load(entry).ledger.position)))
    old = int(np.max(on_host(state.step)))
    steps = old // before
    loads_all = rules.load_opt_states and not rules.partial_load_opt_states
    if before > 1 and base is not None and loads_all:
        steps = int(jax.jit(layout.count_steps)(base, steps))  # Pax's step has counted skips too.
    # A window that is too long for this task ends with its next sub-batch.
    new = steps * after + min(held, after - 1)
    if new != old:
        logging.warning("paxclip: The loaded step goes from %d to %d.", old, new)
    return _filled(state.step, new)


def _filled(like: jax.Array, value: int) -> jax.Array:
    """`value` on the devices of `like`, which may belong to several hosts."""
    filled: jax.Array = jax.jit(lambda x: x * 0 + value)(like)
    return filled


def _fit(loaded: Tree, source: pax_fiddle.Config, entry: Record | None) -> Tree:
    """Returns the loaded optimizer state in this task's layout."""
    loaded, loaded_entry = layout.detach(loaded)
    loaded, _ = stock_state.without_accumulator(loaded, source)
    if entry is None:
        return loaded
    old, new = trees.by_name(loaded_entry), trees.by_name(entry)
    keeps_window = layout.BUFFER_KEY in entry and layout.BUFFER_KEY in (loaded_entry or ())
    kept, notes = fitting.carry_over(old, new, keeps_window=keeps_window)
    if old and notes:
        logging.warning("paxclip: The source has other guards or clippers. %s", " ".join(notes))
    if (steps := layout.ledger_path("optimizer_steps")) not in kept:
        kept[steps] = _filled(new[steps], int(jax.jit(layout.count_steps)(loaded, new[steps])))
    return layout.attach(loaded, trees.like_structure([*(new | kept).values()], entry))
