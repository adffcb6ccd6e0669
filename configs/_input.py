"""Padded batches of bytes for a Praxis language model."""

import re
from collections.abc import Sequence

import numpy as np
from praxis import base_input, py_utils

from paxclip._run import text
from paxclip.optimizers._base import checks

VOCABULARY = 256
_START = 0  # Text files hold no zero byte.


class TextInput(base_input.BaseInput):
    """A Praxis input that gives one paragraph a row, as UTF-8 bytes padded to `sequence_length`.

    A batch depends only on `input_random_seed`, its number and the host. All hosts' batches
    together are the one that a single host would draw. Evaluation takes the held-out documents.

    Attributes:
        text_files: The files to read. An empty list means the English prose of `pydoc_data.topics`.
        sequence_length: The bytes in a row. Longer paragraphs are cut into several documents.

    Raises:
        ValueError: A file cannot be read, is binary or is empty, or there is only one paragraph.
    """

    text_files: Sequence[str] = ()
    sequence_length: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("batch_size", self.batch_size)
        checks.count("sequence_length", self.sequence_length)
        files = [self.text_files] if isinstance(self.text_files, str) else self.text_files
        training, held_out = text.split(text.documents(files, self.sequence_length))
        self._documents = training if self.is_training else held_out
        self._step = 0

    def get_next(self) -> py_utils.NestedMap:
        """The next batch."""
        rows, count = self.batch_size * self.num_infeed_hosts, len(self._documents)
        if self.is_training:
            generator = np.random.default_rng([self.input_random_seed or 0, self._step])
            chosen = generator.integers(count, size=rows)
        else:
            if self.reset_for_eval and self._step * rows >= count:
                raise StopIteration
            chosen = self._step * rows + np.arange(rows)
            chosen = chosen if self.reset_for_eval else chosen % count
        self._step += 1
        of_host = chosen.reshape(self.num_infeed_hosts, -1)[self.infeed_host_index]
        return self._batch([self._documents[i] if i < count else b"" for i in of_host])

    def reset(self) -> None:
        """Starts again from the first batch."""
        super().reset()
        self._step = 0

    def _batch(self, documents: list[bytes]) -> py_utils.NestedMap:
        padded = b"".join(document.ljust(self.sequence_length, b"\0") for document in documents)
        labels = np.frombuffer(padded, np.uint8).reshape(len(documents), -1).astype(np.int32)
        weights = (labels != 0).astype(np.float32)
        ids = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=_START)
        return py_utils.NestedMap(ids=ids, labels=labels, weights=weights, paddings=1 - weights)

    def _get_state_internal(self) -> bytes:
        return b"[%d]" % self._step  # A bare number that was cut short would still be a number.

    def _set_state_internal(self, state: bytes) -> None:
        if not re.fullmatch(rb"\[\d+\]|\d+", state.strip()):
            raise ValueError(
                f"The checkpoint's train_input holds {state[:40]!r}, which is no position: restore "
                "it from a copy, or go back to an earlier one with `paxclip rewind --step`."
            )
        self._step = int(state.strip().strip(b"[]"))
