"""A count that changes at given optimizer steps, such as a window's length."""

import bisect
import dataclasses
from collections.abc import Mapping

from paxclip.optimizers._base import checks


@dataclasses.dataclass(frozen=True)
class Ramp:
    """Each of `counts` holds from its optimizer step in `starts` until the next."""

    starts: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def read(cls, field: str, value: int | Mapping[int, int]) -> "Ramp":
        """Reads an integer, or a dictionary from optimizer steps to integers."""
        points = value if isinstance(value, Mapping) else {0: value}
        for start, count in points.items():
            checks.count(f"A step of {field}", start, least=0)
            checks.count(field, count)
        if 0 not in points:
            raise ValueError(f"{field}={value!r} has no value for the start: add the key 0.")
        return cls(tuple(sorted(points)), tuple(int(points[start]) for start in sorted(points)))

    def __call__(self, step: int) -> int:
        return self.counts[bisect.bisect_right(self.starts, step) - 1]

    def in_batches(self, rows: int) -> "Ramp":
        """Turns a `global_batch_size` into the number of the input's batches that make it up."""
        for size in self.counts:
            if size % rows:
                raise ValueError(
                    f"global_batch_size={size} is no multiple of the {rows} rows that the input "
                    f"gives over all hosts: use {(size // rows + 1) * rows}, or change the input's "
                    "batch_size."
                )
        return Ramp(self.starts, tuple(size // rows for size in self.counts))
