"""Fitting a train state to another way of accumulating, guarding and clipping."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.configs import _learner_configs, _stock_state
from paxclip.optimizers._pax import Tree, layout, trees

Arrays = dict[str, Any]


class Side(NamedTuple):
    """A task, as a config and as built, with its variables' descriptions."""

    config: Any
    task: Any
    hparams: Tree

    @property
    def length(self) -> int:
        """How many of Pax's steps make one of the optimizer's."""
        return _learner_configs.steps_per_window(self.config.train.learner)

    def shapes(self) -> Any:
        """The train state's shapes."""
        return self.task.create_train_state_unpadded_shapes(self.hparams)


def refit(state: Any, source: Side, target: Side) -> tuple[Any, list[str]]:
    """The state for `target`, and what was done."""
    learner, shapes = target.config.train.learner, target.shapes()
    if _learner_configs.is_stock_accumulator(learner.optimizer):
        raise ValueError(
            "The target uses Praxis's accumulator: add --fiddler paxclip.configs.adopt."
        )
    base_tree, entry_tree = layout.detach(state.opt_states[0])
    held = 0
    if _learner_configs.is_stock_accumulator(source.config.train.learner.optimizer):
        base_tree, held = _stock_state.without_accumulator(base_tree, source.length)
    base, entry = trees.by_name(base_tree), trees.by_name(entry_tree)
    new_base, new_entry = map(trees.by_name, layout.detach(shapes.opt_states[0]))
    variables = [trees.by_name(each.mdl_vars) for each in (state, shapes)]
    _require_room("The target", variables[0] | base, variables[1] | new_base)
    _require_room("The checkpoint", variables[1], variables[0])

    held = int(entry.get(layout.ledger_path("position"), held))
    keeps_window = bool(entry) and source.length > 1 and target.length > 1
    steps, step = int(layout.count_steps(base_tree, state.step)), int(state.step)
    is_aligned = source.length == target.length and (keeps_window or not held)
    new_step = step if is_aligned else steps * target.length + held * keeps_window
    kept, stage_notes = _carry_over(entry, new_entry, keeps_window)
    kept.setdefault(layout.ledger_path("optimizer_steps"), steps)
    kept.setdefault(
        layout.ledger_path("sub_batches"), new_step * _learner_configs.sub_batches_per_step(learner)
    )

    mdl_vars = trees.like(state.mdl_vars, shapes.mdl_vars)
    state = state.replace(
        step=jnp.asarray(new_step, state.step.dtype),
        mdl_vars=mdl_vars,
        opt_states=[_assemble(target, mdl_vars, base, kept)],
    )
    notes = [f"Kept the weights and the optimizer's state after {steps} optimizer steps."]
    if fresh := sorted(new_base.keys() - base.keys()):
        notes.append(f"Started anew, as the source had none: {trees.listing(fresh, 4)}.")
    step_note = (
        f"The step counter goes from {step} to {new_step}: an optimizer step is {target.length} of "
        "Pax's steps."
        if new_step != step
        else f"The step counter stays at {step}."
    )
    return state, [*notes, *stage_notes, _window_note(held, keeps_window, bool(entry)), step_note]


def _misfits(old: Arrays, new: Arrays) -> list[str]:
    return [name for name in old if name not in new or old[name].shape != new[name].shape]


def _require_room(owner: str, old: Arrays, new: Arrays) -> None:
    if lost := _misfits(old, new):
        raise ValueError(
            f"{owner} has no place for {trees.listing(lost, 4)}: keep the model and the "
            "optimizer as they were, or warm-start with init_from_checkpoint_rules."
        )


def _stages(names: Any) -> set[str]:
    """The guards and clippers to which these arrays of the window's entry belong."""
    return set(filter(None, map(layout.stage_of, names)))


def _carry_over(old: Arrays, new: Arrays, keeps_window: bool) -> tuple[Arrays, list[str]]:
    """What the target keeps of the window's entry. A stage is kept whole or started anew."""
    dropped, started = _misfits(old, new), _misfits(new, old)
    changed = _stages(dropped + started)
    kept = {
        name: value
        for name, value in old.items()
        if name not in dropped
        and not _stages([name]) & changed
        and (keeps_window or not layout.is_of_open_window(name))
    }
    lists = {"Dropped": _stages(old) & changed, "Started": _stages(new) & changed}
    return kept, [f"{verb} the state of: {', '.join(sorted(s))}." for verb, s in lists.items() if s]


def _assemble(target: Side, mdl_vars: Tree, base: Arrays, entry: Arrays) -> Tree:
    """The target's first optimizer state, with these arrays in place of its own."""

    @jax.jit  # Compiled, so that only what the checkpoint lacks is ever made.
    def fill(mdl_vars: Tree, *known: Arrays) -> Tree:
        first = layout.detach(target.task.create_opt_states(mdl_vars, target.hparams)[0])
        base, entry = (
            trees.like([own.get(name, x) for name, x in trees.by_name(tree).items()], tree)
            for own, tree in zip(known, first, strict=True)
        )
        return base if entry is None else layout.attach(base, entry)

    return fill(mdl_vars, base, entry)


def _window_note(held: int, kept: bool, was_ours: bool) -> str:
    if not held:
        return "No window was part-filled."
    if kept:
        return f"Kept the part-filled window of {held} sub-batches."
    why = (
        "the target has no accumulator" if was_ours else "Praxis summed them clipped and unweighted"
    )
    return f"Discarded the part-filled window of {held} sub-batches, because {why}."
