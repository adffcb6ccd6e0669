"""What the host does for a whole window, before its step."""

from collections.abc import Sequence

import jax
import numpy as np
from absl import logging
from jax.typing import ArrayLike
from paxml.train_states import TrainState

from paxclip.learners._learner.reports import on_host
from paxclip.learners._program.feed import Drawn
from paxclip.learners._stock import train_step
from paxclip.optimizers._base import trees
from paxclip.optimizers._pax import layout


def check(window: Sequence[Drawn], *, exact: bool) -> None:
    """Refuses batches that make no big batch together."""
    first, *others = window
    leaves, have_rows = jax.tree.leaves(first.batch), train_step.have_rows(first.batch)
    for other in others:
        pairs = zip(leaves, jax.tree.leaves(other.batch), strict=True)
        for at, (ours, theirs) in enumerate(pairs):
            if np.shape(ours) != np.shape(theirs):
                flaw = f"has the shapes {np.shape(ours)} and {np.shape(theirs)}"
                fix = "pad all batches to one shape, or use mode='across_steps'"
            elif exact and not have_rows[at] and not _are_equal(ours, theirs):
                flaw = "has no row for each example, and has different values"
                fix = "repeat it for each row, use mode='in_step', or give exact=False"
            else:
                continue
            raise ValueError(
                f"The input's {trees.all_names(first.batch)[at]} {flaw} in the batches "
                f"{first.number} and {other.number}, so they make no big batch together: {fix}."
            )


def _are_equal(first: ArrayLike, second: ArrayLike) -> bool:
    return np.array_equal(first, second, equal_nan=trees.is_gradient(first))


def without_open_window(state: TrainState) -> TrainState:
    """Empties a part-filled window, which a migration to format 2 may have left in a checkpoint."""
    base, entry = layout.detach(state.opt_states[0])
    assert entry is not None
    if not (held := int(on_host(layout.Entry.load(entry).ledger.position))):
        return state
    logging.warning("paxclip: Discarded the checkpoint's part-filled window of %d batches.", held)
    arrays = trees.by_name(entry)
    emptied = layout.of_open_window(arrays)
    leaves = [np.zeros(x.shape, x.dtype) if name in emptied else x for name, x in arrays.items()]
    return state.replace(opt_states=[layout.attach(base, trees.like_structure(leaves, entry))])
