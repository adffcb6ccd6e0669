"""Experiments on one window, which tell why its gradient differs from the big batch's.

Each trial removes one possible cause and compares again. None needs a new compilation.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree

TOLERANCE = 1e-5
_MASK = re.compile(r"weight|mask(?!ed_ids)|pad|segment")
# A fit of K weights proves nothing unless the gradient has many more than K elements.
_ELEMENTS_PER_WEIGHT = 4


class Finding(NamedTuple):
    """A cause that the trials have found. Each caller has its own remedy for it."""

    name: str
    why: str


RANDOM = Finding("randomness", "the same batch gives another gradient under another key")
SUMMED = Finding("summed loss", "the loss is a sum over examples, and sub-batches are averaged")
UNKNOWN_WEIGHT = Finding(
    "wrong weight", "other weights give the big batch, and the model reports none of them"
)
SEVERAL_TERMS = Finding(
    "several terms", "no one weight fits the loss, and the difference goes with the uneven padding"
)
BY_SIZE = Finding(
    "mixed examples",
    "an example's loss depends on the size of its batch, as with in-batch negatives",
)
BY_OTHERS = Finding(
    "mixed examples", "an example's loss depends on the others in its batch, whatever their padding"
)


class Gradient(NamedTuple):
    """One batch's raw gradient, as one vector."""

    values: Any
    weight: float
    """The weight that the batch gets."""
    candidates: Mapping[str, float]
    """Other weights that it could be given, by name."""


class Trials:
    """Runs the trials that a window calls for.

    `gradient` takes a batch and a random seed. `join` makes the big batch from sub-batches.
    """

    def __init__(
        self,
        gradient: Callable[[Tree, int], Gradient],
        join: Callable[[Sequence[Tree]], Tree],
    ) -> None:
        self._gradient, self._join = gradient, join
        self.results: dict[str, float] = {}
        """How far each trial's gradient was from the big batch's, as a share of its norm."""
        self.better_weight: str | None = None
        """The candidate that gave the big batch, if one did."""

    def cause(self, sub_batches: Sequence[Tree]) -> Finding | None:
        """Why the raw gradients differ, or `None` where they do not."""
        parts, whole = self._gradients(sub_batches)
        again = self._gradient(self._join(sub_batches), 1)
        if not self._agree("another random key", again.values, whole):
            return RANDOM
        if self._agree("before clipping and decay", weighted_mean(parts), whole):
            return None
        for name, mean in self._other_means(parts):
            if distance(mean, whole) <= TOLERANCE:
                self._agree(
                    "equal weights" if name == "equal" else f"weights from {name}", mean, whole
                )
                self.better_weight = name
                why = "the loss is divided by another number than the weight that sub-batches get"
                return Finding("wrong weight", why)

        fullest = max(range(len(parts)), key=lambda index: parts[index].weight)
        first, one = sub_batches[fullest], parts[fullest].values
        _, repeated = self._gradients([first] * len(parts))
        if not self._agree("the same batch in every sub-batch", one, repeated):
            return SUMMED if distance(one * len(parts), repeated) <= TOLERANCE else BY_SIZE
        if len(whole) > _ELEMENTS_PER_WEIGHT * len(parts) and self._agree(
            "the best possible weights", _best_fit(parts, whole), whole
        ):
            return UNKNOWN_WEIGHT
        parts, whole = self._gradients([_padded_like(first, each) for each in sub_batches])
        if self._agree("the same padding in every sub-batch", weighted_mean(parts), whole):
            return SEVERAL_TERMS
        return BY_OTHERS

    def _other_means(self, parts: list[Gradient]) -> Iterator[tuple[str, Any]]:
        for name in parts[0].candidates:
            yield name, weighted_mean(parts, [part.candidates[name] for part in parts])

    def _gradients(self, sub_batches: Sequence[Tree]) -> tuple[list[Gradient], Any]:
        parts = [self._gradient(each, 0) for each in sub_batches]
        return parts, self._gradient(self._join(sub_batches), 0).values

    def _agree(self, trial: str, found: Any, expected: Any) -> bool:
        self.results[trial] = distance(found, expected)
        return self.results[trial] <= TOLERANCE


def weighted_mean(parts: Sequence[Gradient], weights: Sequence[float] = ()) -> Any:
    """The mean by these weights, or else by the gradients' own. One of weight 0 may be NaN."""
    weights = weights or [part.weight for part in parts]
    total = sum(weights) or 1.0
    terms = (part.values * (w / total) for part, w in zip(parts, weights, strict=True) if w)
    return sum(terms, np.zeros_like(parts[0].values))


def distance(found: Any, expected: Any) -> float:
    """The norm of the difference, as a share of the norm of `expected`."""
    found, expected = (
        np.asarray(x).astype(np.result_type(x, np.float64)) for x in (found, expected)
    )
    with np.errstate(invalid="ignore"):
        error = np.linalg.norm(np.where(found == expected, 0, found - expected))
    scale = np.linalg.norm(expected[np.isfinite(expected)])
    return float(np.nan_to_num(error / scale, nan=1.0)) if scale else float(error != 0)


def _best_fit(parts: list[Gradient], whole: Any) -> Any:
    columns = np.nan_to_num(np.stack([part.values for part in parts], axis=1))
    return columns @ np.linalg.lstsq(columns, whole, rcond=None)[0]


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
