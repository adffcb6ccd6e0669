"""Taking Praxis's accumulator out of a saved optimizer state."""

import jax
import numpy as np
from praxis import pax_fiddle

from paxclip.configs import _learner_configs
from paxclip.learners._learner.reports import on_host
from paxclip.optimizers._base.trees import Tree


def _is_stock_window(node: Tree) -> bool:
    return isinstance(node, dict) and "accumulated_update" in node


def _is_chain(node: Tree) -> bool:
    return type(node) is tuple and any(map(_is_stock_window, node))


def is_ema(node: Tree) -> bool:
    """Whether this is the EMA's state. Beside auxiliary optimizers it stands outside the chains."""
    return isinstance(node, dict) and "ema" in node


def without_accumulator(state: Tree, learner: pax_fiddle.Config) -> tuple[Tree, int]:
    """The learner's state without Praxis's accumulator, and how many sub-batches that held."""
    if not _learner_configs.is_stock_accumulator(learner.optimizer):
        return state, 0
    length, held = _learner_configs.mode_of(learner).steps_per_window, [0]

    def in_windows(link: Tree) -> Tree:  # Decay and EMA counted sub-batches.
        return type(link)({**link, "count": jax.jit(lambda count: count // length)(link["count"])})

    def convert(node: Tree) -> Tree:
        if not _is_chain(node):
            return in_windows(node) if is_ema(node) else node
        (window,) = filter(_is_stock_window, node)
        held.append(int(np.max(on_host(window["count"]))))
        if int(np.max(on_host(node[0]["count"]))) % length != held[-1]:
            raise ValueError(
                f"The checkpoint's counts do not fit num_sub_batches={length}: give the source's "
                "config as it was when the checkpoint was written."
            )
        return tuple(x["base_state"] if x is window else in_windows(x) for x in node)

    plain = jax.tree.map(convert, state, is_leaf=lambda node: _is_chain(node) or is_ema(node))
    return plain, max(held)
