"""Telling whether a run's guards keep rejecting, from its counters at two times."""

from typing import NamedTuple

ENOUGH = 32
"""A share is taken over at least this many rejections. The spike guard's budget is far less."""
_ALARMING = 0.01


class Counts(NamedTuple):
    """Running counts of a ledger."""

    rejected: float
    """Sub-batches and windows that a guard has rejected."""
    skipped_sub_batches: float
    sub_batches: float
    windows: float

    def alarm_since(self, earlier: "Counts") -> str | None:
        """The sentence to show, if the guards have rejected much since then."""
        new = Counts(*(now - then for now, then in zip(self, earlier, strict=True)))
        is_by_window = new.rejected > 2 * new.skipped_sub_batches
        seen, unit = (new.windows, "windows") if is_by_window else (new.sub_batches, "sub-batches")
        if new.rejected < ENOUGH or seen <= 0 or new.rejected / seen < _ALARMING:
            return None
        return (
            f"The guards keep rejecting: {new.rejected:.0f} of the last {seen:.0f} {unit}, which "
            f"is {new.rejected / seen:.1%}. The model learns nothing from those. If they are no "
            "faults, loosen the guard; anomalies.jsonl names them."
        )
