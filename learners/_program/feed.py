"""Numbering the input's batches, and leaving out those that a rewind has named."""

from typing import Any, NamedTuple

from absl import logging
from paxml.train_states import TrainState
from praxis.base_input import BaseInput

from paxclip._run.history import History
from paxclip.learners._learner.reports import on_host
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout


def batches_used(state: TrainState) -> int:
    """How many of the input's batches a train state has been given."""
    stored = layout.entry_of(state.opt_states)
    entry = stored and layout.Entry.load(stored)
    return int(on_host(entry.ledger.sub_batches if entry and entry.tokens else state.step))


def warn_of_unmet(asked: History, resumed: History, used: int) -> None:
    """Says which of the batches that a rewind has named the run will not pass over."""
    number = asked.number(used)
    ahead = [last for _, last in (*asked.passed_over, *asked.to_pass_over) if last > number]
    if not all(map(resumed.passes_over, ahead)):
        logging.warning(
            "paxclip: The input does not go on as it did, so the numbers that a rewind has named "
            "would be other data. No batch is passed over."
        )
    elif any(first <= number for first, _ in asked.to_pass_over):
        logging.warning(
            "paxclip: The checkpoint has already been given the batches up to %d, so those "
            "cannot be passed over: rewind to an earlier --step to undo them.",
            number,
        )


class Drawn(NamedTuple):
    """This host's part of one batch, and its place in the input."""

    number: int
    batch: Tree


class Feed:
    """Stands in for the training input. `last` is the batch that has the `number`."""

    def __init__(self, source: BaseInput, history: History, used: int) -> None:
        self.source, self._history = source, history
        self.number, self.last = history.number(used), None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    @property
    def drawn(self) -> Drawn:
        """The last batch."""
        return Drawn(self.number, self.last)

    def get_next_padded(self) -> Tree:
        """The next batch that is not passed over."""
        while True:
            self.number, self.last = self.number + 1, self.source.get_next_padded()
            if not self._history.passes_over(self.number):
                return self.last
            if not self._history.passes_over(self.number - 1):
                logging.warning("paxclip: Passing over batches from %d on.", self.number)
