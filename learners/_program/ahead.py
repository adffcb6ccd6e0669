"""Drawing an input's batches before they are needed."""

import collections

import jax
import numpy as np
from praxis.base_input import BaseInput
from tensorflow import errors  # type: ignore[import-untyped]

from paxclip.optimizers._base.trees import Tree

_KEY = "_paxclip_ahead"
_ENDS = (StopIteration, errors.OutOfRangeError)


def is_on_host(leaf: object) -> bool:
    """Whether NumPy reads it without waiting for an accelerator or for another host."""
    return not isinstance(leaf, jax.Array) or (
        leaf.is_fully_addressable and jax.default_backend() == "cpu"
    )


class Ahead:
    """The batches that an input has given, and that nobody has taken yet.

    It takes over the input's own methods, so that any train program and any executor find these
    batches first. They stay in the host's memory.
    """

    def __init__(self, source: BaseInput) -> None:
        self.batches = collections.deque[Tree]()
        self._error: Exception | None = None
        self._can_be_saved = True
        self._next_of_source, self._peek_of_source = source.get_next_padded, source.peek_padded
        vars(source).update({_KEY: self, "get_next_padded": self._take, "peek_padded": self._peek})

    @classmethod
    def of(cls, source: BaseInput) -> "Ahead":
        """The only one of this input."""
        return vars(source).get(_KEY) or cls(source)

    def fill(self, count: int) -> None:
        """Draws until it holds this many. The input's error waits for whoever needs that batch."""
        while len(self.batches) < count and self._can_be_saved and self._error is None:
            try:
                self.batches.append(self._draw())
            except Exception as error:
                self._error = error

    def _draw(self) -> Tree:
        batch = self._next_of_source()
        self._can_be_saved = all(
            is_on_host(x) and not np.asarray(x).dtype.hasobject for x in jax.tree.leaves(batch)
        )
        # An input may write its next batch into the same arrays.
        return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)

    def _take(self) -> Tree:
        if self.batches:
            return self.batches.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return self._draw()

    def _peek(self) -> Tree:
        return self.batches[0] if self.batches else self._peek_of_source()


def untaken(source: BaseInput) -> list[Tree]:
    """The batches that nobody has taken, though the position that the input saves is past them.

    Evaluating on the training data peeks at one. Only some inputs note their position before that.

    Raises:
        Exception: The input's own, which was waiting. The input may have moved past the batch that
            it failed to give, so a run that went on from its position would lose that batch.
    """
    if ahead := vars(source).get(_KEY):
        if ahead._error is not None and not isinstance(ahead._error, _ENDS):
            raise ahead._error
        if ahead.batches:
            return list(ahead.batches)
    is_past = getattr(source, "_peek", None) is not None and source._state_before_peek is None
    return [source._peek] if is_past else []
