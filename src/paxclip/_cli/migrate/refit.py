"""Fitting a train state to another way of accumulating, guarding and clipping."""

import functools
import itertools
import math

import jax
import numpy as np
from numpy.typing import NDArray
from paxml.train_states import TrainState

from paxclip._cli.loading import Built
from paxclip.configs import _learner_configs
from paxclip.configs._checkpoints import fitting, stock_state
from paxclip.configs._checkpoints.fitting import Arrays
from paxclip.configs._checkpoints.lazy import Lazy
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout


def refit(state: TrainState, source: Built, target: Built) -> tuple[TrainState, list[str]]:
    """The state for `target`, and what was done."""
    shapes, length = target.shapes(), target.mode.steps_per_window
    if _learner_configs.is_stock_accumulator(target.config.train.learner.optimizer):
        raise ValueError(
            "The target uses Praxis's accumulator: add --fiddler paxclip.configs.adopt."
        )
    base_tree, entry_tree = layout.detach(state.opt_states[0])
    base_tree, held = stock_state.without_accumulator(base_tree, source.config.train.learner)
    base, entry = trees.by_name(base_tree), trees.by_name(entry_tree)
    new_base, new_entry = map(trees.by_name, layout.detach(shapes.opt_states[0]))
    variables = [trees.by_name(tree.mdl_vars) for tree in (state, shapes)]
    _require_room("The target", variables[0] | base, variables[1] | new_base)
    _require_room("The checkpoint", variables[1], variables[0])

    held = int(entry.get(layout.ledger_path("position"), held))
    keeps_window = bool(entry) and source.mode.spans_steps and target.mode.spans_steps
    steps, step = int(layout.count_steps(base_tree, state.step)), int(state.step)
    is_aligned = source.mode.steps_per_window == length and (keeps_window or not held)
    if keeps_window:
        ledger = layout.load(state.opt_states[0])[1].ledger
        is_aligned &= step in fitting.steps_that_fit(ledger, length)
    elif target.mode.stores:
        is_aligned = False  # The source's step has counted its skips, and nothing else has.
    new_step = step if is_aligned else steps * length
    if not is_aligned and keeps_window:  # A window that is too long ends with its next sub-batch.
        new_step += min(held, length - 1)
    kept, stage_notes = fitting.carry_over(entry, new_entry, keeps_window=keeps_window)
    kept.setdefault(layout.ledger_path("optimizer_steps"), steps)
    kept.setdefault(layout.ledger_path("sub_batches"), new_step * target.mode.sub_batches_per_step)

    mdl_vars = trees.like_structure(state.mdl_vars, shapes.mdl_vars)
    opt_states = [_assemble(target, mdl_vars, trees.by_name((base, kept)))]
    counter = np.asarray(new_step, state.step.dtype)
    state = state.replace(step=counter, mdl_vars=mdl_vars, opt_states=opt_states)
    notes = [f"Kept the weights and the optimizer's state after {steps} optimizer steps."]
    if fresh := sorted(new_base.keys() - base.keys()):
        notes.append(f"Started anew, as the source had none: {trees.listing(fresh, 4)}.")
    notes += [*stage_notes, _window_note(held, keeps_window, bool(entry))]
    if new_step == step:
        return state, [*notes, f"The step counter stays at {step}."]
    why = f"an optimizer step is {length} of Pax's steps"
    return state, [*notes, f"The step counter goes from {step} to {new_step}: {why}."]


def _require_room(owner: str, old: Arrays, new: Arrays) -> None:
    if lost := fitting.misfits(old, new):
        raise ValueError(
            f"{owner} has no place for {trees.listing(lost, 4)}: keep the model and the "
            "optimizer as they were, or warm-start with init_from_checkpoint_rules."
        )


def _assemble(target: Built, mdl_vars: Tree, known: Arrays) -> Tree:
    """The target's first optimizer state. `known` names arrays in the pair of base and entry."""
    shapes, weights = target.shapes().mdl_vars, jax.tree.leaves(mdl_vars)

    def start(variables: Tree) -> Tree:
        return layout.detach(target.task.create_opt_states(variables, target.hparams)[0])

    first, program = jax.eval_shape(start, shapes), Program.of(start, shapes)

    def make(index: int, name: str) -> NDArray[np.generic]:
        """Makes one array that the checkpoint lacks, from just the variables that it needs."""
        part = program.only([index])
        if name == f"1/{layout.WEIGHT_NORM}":  # This one needs them all, so they are read in turn.
            trained = itertools.compress(weights, part.reads)
            blocks = (block for weight in trained for _, block in Lazy.of(weight).blocks())
            return np.array(math.hypot(*(np.linalg.norm(x.astype(np.float32)) for x in blocks)))
        pairs = zip(weights, part.reads, strict=True)
        return np.asarray(part([np.asarray(x) if is_read else x for x, is_read in pairs])[0])

    leaves = []
    for index, (name, like) in enumerate(trees.by_name(first).items()):
        fresh = functools.partial(make, index, name)
        value = known.get(name, Lazy(like.shape, like.dtype, fresh, like.shape, like.shape))
        is_large = isinstance(value, Lazy) and like.shape
        leaves.append(value if is_large else np.asarray(value, like.dtype))
    base, entry = trees.like_structure(leaves, first)
    return base if entry is None else layout.attach(base, entry)


def _window_note(held: int, kept: bool, was_ours: bool) -> str:
    if not held:
        return "No window was part-filled."
    if kept:
        return f"Kept the part-filled window of {held} sub-batches."
    why = "the target stores no sum" if was_ours else "Praxis summed them clipped and unweighted"
    return f"Discarded the part-filled window of {held} sub-batches, because {why}."
