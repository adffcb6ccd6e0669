"""Numbering the input's batches, and leaving out those that a rewind has named."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging
from jax.experimental import multihost_utils
from paxml.train_states import TrainState
from praxis.base_input import BaseInput

from paxclip._run.history import History
from paxclip.learners._learner.reports import on_host
from paxclip.learners._program.ahead import is_on_host
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

_SAMPLE = 2**16
"""About how many of an array's elements enter a batch's checksum."""


def batches_used(state: TrainState) -> int:
    """How many of the input's batches a train state has been given."""
    stored = layout.entry_of(state.opt_states)
    entry = stored and layout.Entry.load(stored)
    return int(on_host(entry.ledger.sub_batches if entry and entry.tokens else state.step))


def resumed(history: History, used: int, *, goes_on: bool = True) -> History:
    """`History.resumed`, with a word on the batches that the run will not pass over."""
    number, result = history.number(used), history.resumed(used, goes_on=goes_on)
    if result != history.resumed(used):
        logging.warning(
            "paxclip: The input has changed or starts anew, so a batch's number may name other "
            "data. No batch is passed over by its number alone."
        )
    if any(first <= number for first, _ in history.to_pass_over):
        logging.warning(
            "paxclip: The checkpoint has already been given the batches up to %d, so those "
            "cannot be passed over: rewind to an earlier --step to undo them.",
            number,
        )
    return result


class Drawn(NamedTuple):
    """This host's part of one batch, and its place in the input."""

    number: int
    batch: Tree
    checksum: int | None


def checksums(batches: Sequence[Drawn]) -> dict[str, int] | None:
    """Those of whole batches, by number. All hosts must call this together."""
    if any(batch.checksum is None for batch in batches):
        return None
    parts = np.array([batch.checksum for batch in batches], np.uint32)
    totals = multihost_utils.process_allgather(parts).reshape(-1, len(parts)).sum(0, np.uint32)
    return {str(batch.number): int(total) for batch, total in zip(batches, totals, strict=True)}


def _checksum(batch: Tree) -> int | None:
    """Every batch gets one, so it reads a sample of a large array, and waits for no accelerator."""
    checksum = jax.process_index()
    for leaf in jax.tree.leaves(batch):
        if not is_on_host(leaf):
            return None
        if not (array := np.asarray(leaf)).dtype.hasobject:
            sample = array.reshape(-1)[:: array.size // _SAMPLE | 1]
            checksum = zlib.crc32(sample.tobytes(), checksum)
    return checksum


class Feed:
    """Stands in for the training input.

    Attributes:
        drawn: The last batch.
        history: The run's, without the batches that have turned out to be other data.
    """

    def __init__(self, source: BaseInput, history: History, used: int) -> None:
        self.source, self.history = source, history
        self.drawn = Drawn(history.number(used), None, 0)
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def get_next_padded(self) -> Tree:
        """The next batch that is not passed over."""
        while True:
            number, batch = self.drawn.number + 1, self.source.get_next_padded()
            self.drawn = Drawn(number, batch, _checksum(batch))
            if not (self.history.passes_over(number) and self._is_as_logged()):
                return batch
            if not self.history.passes_over(number - 1):
                logging.warning("paxclip: Passing over batches from %d on.", number)

    def _is_as_logged(self) -> bool:
        """The data may have been mended since, or the input may not repeat itself."""
        number = self.drawn.number
        logged = self.history.checksums.get(str(number))
        if logged is None or checksums([self.drawn]) == {str(number): logged}:
            return True
        if not self._has_warned:
            logging.warning(
                "paxclip: Batch %d is not the data that was logged under its number, so it is not "
                "passed over. If the input only augments its records anew, name such batches with "
                "`paxclip rewind --pass-over`.",
                number,
            )
        self.history, self._has_warned = self.history.without(number), True
        return False
