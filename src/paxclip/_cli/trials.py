"""Experiments on one window, which tell why its gradient differs from the big batch's.

Each trial removes one possible cause and compares again. None needs a new compilation.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from paxclip._cli import compare
from paxclip._cli.probe import Gradient, Probe
from paxclip.learners import _mismatches, _weighing
from paxclip.learners._mismatches import Mismatch
from paxclip.optimizers._pax import Tree, trees

RANDOM = Mismatch(
    "randomness", "the same batch gives another gradient under another key", "turn the draws off"
)
_MIXED_REMEDY = "replace the layer or the term that looks at other examples, or do not accumulate"
_MASK = re.compile(r"weight|mask(?!ed_ids)|pad|segment")
# A fit of K weights proves nothing unless the gradient has many more than K elements.
_ELEMENTS_PER_WEIGHT = 4


class Trials:
    """Runs the trials that a window calls for."""

    def __init__(self, probe: Probe, variables: Tree, *, weighs_equally: bool) -> None:
        self._probe, self._variables, self._weighs_equally = probe, variables, weighs_equally
        self.results: dict[str, float] = {}
        """How far each trial's gradient was from the big batch's, as a share of its norm."""

    def cause(self, sub_batches: Sequence[Tree]) -> Mismatch | None:
        """Why the raw gradients differ, or `None` where they do not."""
        parts, whole = self._gradients(sub_batches)
        again = self._probe.gradient(self._variables, compare.joined(sub_batches), seed=1)
        if not self._agree("another random key", again.values, whole):
            return RANDOM
        if self._agree("before clipping and decay", self._mean(parts), whole):
            return None
        if wrong_weight := self._reported_weight(parts, whole):
            return wrong_weight

        fullest = max(range(len(parts)), key=lambda index: parts[index].weight)
        first, one = sub_batches[fullest], parts[fullest].values
        _, repeated = self._gradients([first] * len(parts))
        if not self._agree("the same batch in every sub-batch", one, repeated):
            if _distance(one * len(parts), repeated) <= compare.TOLERANCE:
                why = "the loss is a sum over examples, and sub-batches are averaged"
                return Mismatch("summed loss", why, "divide the loss by the weight that it reports")
            why = "an example's loss depends on the size of its batch, as with in-batch negatives"
            return Mismatch("mixed examples", why, _MIXED_REMEDY)
        if len(whole) > _ELEMENTS_PER_WEIGHT * len(parts) and self._agree(
            "the best possible weights", _best_fit(parts, whole), whole
        ):
            return Mismatch(
                "wrong weight",
                "other weights give the big batch, and the model reports none of them",
                "return the number that the loss is divided by as the loss's weight",
            )
        parts, whole = self._gradients([_padded_like(first, each) for each in sub_batches])
        if self._agree("the same padding in every sub-batch", self._mean(parts), whole):
            why = "no one weight fits the loss, and the difference goes with the uneven padding"
            return _mismatches.several_terms(why)
        why = "an example's loss depends on the others in its batch, whatever their padding"
        return Mismatch("mixed examples", why, _MIXED_REMEDY)

    def _reported_weight(self, parts: list[Gradient], whole: Any) -> Mismatch | None:
        """Tries equal weights, and every number that the model reports."""
        if self._weighs_equally and self._agree(
            "paxclip's weights", _mean(parts, [part.weight for part in parts]), whole
        ):
            return UNEVEN_PADDING
        if self._agree("equal weights", _mean(parts, [1.0] * len(parts)), whole):
            return _weigh_by(_weighing.EQUAL)
        for name in parts[0].candidates:
            mean = _mean(parts, [part.candidates[name] for part in parts])
            if _distance(mean, whole) <= compare.TOLERANCE:
                self._agree(f"weights from {name}", mean, whole)
                return _weigh_by(name)
        return None

    def _gradients(self, sub_batches: Sequence[Tree]) -> tuple[list[Gradient], Any]:
        parts = [self._probe.gradient(self._variables, each) for each in sub_batches]
        return parts, self._probe.gradient(self._variables, compare.joined(sub_batches)).values

    def _mean(self, parts: list[Gradient]) -> Any:
        return _mean(parts, [1.0 if self._weighs_equally else part.weight for part in parts])

    def _agree(self, trial: str, found: Any, expected: Any) -> bool:
        self.results[trial] = _distance(found, expected)
        return self.results[trial] <= compare.TOLERANCE


UNEVEN_PADDING = Mismatch(
    "uneven padding",
    "sub-batches with different token counts weigh equally",
    "convert the experiment to paxclip",
)


def _weigh_by(name: str) -> Mismatch:
    why = "the loss is divided by another number than the weight that sub-batches get"
    return Mismatch("wrong weight", why, f"set weigh_by={name!r} on paxclip's Learner")


def _mean(parts: list[Gradient], weights: list[float]) -> Any:
    """The weighted mean. A gradient of weight 0 may hold anything."""
    total = sum(weights) or 1.0
    terms = (part.values * (w / total) for part, w in zip(parts, weights, strict=True) if w)
    return sum(terms, np.zeros_like(parts[0].values))


def _best_fit(parts: list[Gradient], whole: Any) -> Any:
    columns = np.nan_to_num(np.stack([part.values for part in parts], axis=1))
    return columns @ np.linalg.lstsq(columns, whole, rcond=None)[0]


def _distance(found: Any, expected: Any) -> float:
    error, scale = (np.linalg.norm(np.float64(x)) for x in (found - expected, expected))
    return float(np.nan_to_num(error / scale, nan=1.0)) if scale else float(error != 0)


def _padded_like(model: Tree, batch: Tree) -> Tree:
    """`batch` with the masks of `model`, and with its pad ids in the same places."""

    def copy(path: Any, padded: Any, own: Any) -> Any:
        padded, own = np.asarray(padded), np.asarray(own)
        if _MASK.search(trees.path_name(path)):
            return padded
        both = np.stack([padded, own])
        is_pad = both == 0 if trees.is_gradient(own) else both <= 0
        return np.where(is_pad.any(axis=0), padded, own)

    return jax.tree_util.tree_map_with_path(copy, model, batch)
