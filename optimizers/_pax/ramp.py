"""A count that changes at given optimizer steps, such as a window's length."""

import bisect
from collections.abc import Mapping

from paxclip.optimizers._base import checks


class Ramp:
    """Each of `counts` holds from its optimizer step in `starts` until the next."""

    def __init__(self, field: str, value: int | Mapping[int, int], rows: int = 1) -> None:
        """Reads an integer, or a dictionary from optimizer steps to them, in units of `rows`."""
        points = value if isinstance(value, Mapping) else {0: value}
        for start, size in points.items():
            checks.count(f"A step of {field}", start, least=0)
            checks.count(field, size)
            if size % rows:
                raise ValueError(
                    f"{field}={size} is no multiple of the {rows} rows that the input gives over "
                    f"all hosts: use {(size // rows + 1) * rows}, or change the input's batch_size."
                )
        if 0 not in points:
            raise ValueError(f"{field}={value!r} has no value for the start: add the key 0.")
        self.starts = sorted(points)
        self.counts = [int(points[start]) // rows for start in self.starts]

    def __call__(self, step: int) -> int:
        return self.counts[bisect.bisect_right(self.starts, step) - 1]
