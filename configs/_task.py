"""A task that can warm-start from a run with another way of accumulating."""

from typing import Any

import jax
import numpy as np
from absl import logging
from paxml import tasks_lib

from paxclip.configs import _learner_configs, _stock_state
from paxclip.learners import _config, _step
from paxclip.optimizers import _pipeline, _trees
from paxclip.optimizers._trees import Tree


class Task(tasks_lib.SingleTask):
    """Pax's `SingleTask`, whose `init_from_checkpoint_rules` count in optimizer steps.

    With `load_step`, the run goes on after as many optimizer steps as the source made. With
    `load_opt_states`, the source may have no accumulator, Praxis's or paxclip's.
    """

    def apply_init_checkpoint_rules(
        self, train_state: Any, train_state_provenance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Pax's warm start, with the loaded step and optimizer state fitted to this task."""
        all_rules = list((self.train.init_from_checkpoint_rules or {}).values())
        whole = [r for r in all_rules if r.load_opt_states and not r.partial_load_opt_states]
        partial = [r for r in all_rules if r.partial_load_opt_states]
        base, entry = _pipeline.detach(next(iter(train_state.opt_states), None))
        # Pax deletes the arrays that it means to load, so hide those that the source may lack.
        hides = entry is not None and not any(map(_has_entry, partial))
        if hides:
            train_state = train_state.replace(opt_states=[base])
        state, *others = super().apply_init_checkpoint_rules(
            train_state, train_state_provenance, *args, **kwargs
        )

        held = None
        if whole and train_state.opt_states:
            opt_state, held = _fit(state.opt_states[0], _source(whole[0]), entry)
            state = state.replace(opt_states=[opt_state])
        elif hides:
            state = state.replace(opt_states=[_pipeline.attach(state.opt_states[0], entry)])
        if rules := next((r for r in all_rules if r.load_step), None):
            state = state.replace(step=self._rescaled(state.step, _source(rules), held))
        return state, *others

    def _rescaled(self, step: jax.Array, source: Any, held: int | None) -> jax.Array:
        """Pax's step in this task. `held` counts the sub-batches of a window that was loaded."""
        before = _learner_configs.steps_per_window(source)
        after, old = _config.window_length(self.learners[0].optimizer), int(np.max(step))
        if before == after and (after == 1 or held is not None):
            return step
        new = (old - min(held or 0, old)) // before * after + (held or 0)
        logging.warning("paxclip: The loaded step goes from %d to %d.", old, new)
        return _filled(step, new)


def _source(rules: Any) -> Any:
    return rules.task_p.train.learner


def _has_entry(rules: Any) -> bool:
    return _learner_configs.keeps_state(_source(rules))


def _filled(like: jax.Array, value: Any) -> jax.Array:
    """`value` on the devices of `like`, which may belong to several hosts."""
    filled: jax.Array = jax.jit(lambda x: x * 0 + value)(like)
    return filled


def _shapes(tree: Tree) -> dict[str, Any]:
    return {name: leaf.shape for name, leaf in _trees.by_name(tree).items()}


def _fit(loaded: Tree, source: Any, entry: Any) -> tuple[Tree, int | None]:
    """The loaded state in this task's layout, and the position of the window if that is kept."""
    loaded, loaded_entry = _pipeline.detach(loaded)
    if _learner_configs.is_stock_accumulator(source.optimizer):
        length = _learner_configs.steps_per_window(source)
        loaded, _ = _stock_state.without_accumulator(loaded, length)
    if entry is None:
        return loaded, None
    if loaded_entry is not None and _shapes(loaded_entry) == _shapes(entry):
        position = loaded_entry["ledger"].stages["accumulate"]["position"]
        return _pipeline.attach(loaded, loaded_entry), int(np.max(position))
    if loaded_entry is not None:
        logging.warning(
            "paxclip: The source has other guards, clippers or accumulation, so these start anew. "
            "`paxclip migrate` keeps those that both have."
        )
    record = entry["ledger"].stages["accumulate"]
    steps = int(jax.jit(_step.count_steps)(loaded, record["optimizer_steps"]))
    record["optimizer_steps"] = _filled(record["optimizer_steps"], steps)
    return _pipeline.attach(loaded, entry), None
