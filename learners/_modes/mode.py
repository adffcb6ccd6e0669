"""Where a Learner accumulates. A built Learner and a config of one both come here."""

import dataclasses
from typing import Any

from paxclip.optimizers._pax import layout


@dataclasses.dataclass(frozen=True)
class Mode:
    """`name` is what `adopt` and `paxclip check` call it."""

    name: str
    length: int = 1
    """The number of sub-batches in a window, where that is fixed."""

    @classmethod
    def of(cls, accumulator: Any, sub_batch_gradient: Any = None) -> "Mode":
        """The mode that these two ask for. Each is an object or its config, or else `None`."""
        if getattr(accumulator, "whole_windows", False):
            return cls("whole_windows")
        if accumulator is not None and accumulator.num_sub_batches > 1:
            return cls("across_steps", int(accumulator.num_sub_batches))
        if sub_batch_gradient is not None:
            return cls("in_step", sub_batch_gradient.num_sub_batches)
        return cls("none")

    @property
    def is_paxs(self) -> bool:
        """Whether the gradient is taken as Pax takes it, and the loss is not judged."""
        return self.name == "none"

    @property
    def spans_steps(self) -> bool:
        """Whether a window takes several of Pax's steps, so that its sum must be stored."""
        return self.name == "across_steps"

    @property
    def draws_batches(self) -> bool:
        """Whether the train program gives each step a whole window's batches."""
        return self.name == "whole_windows"

    @property
    def accumulates(self) -> bool:
        """Whether a window may have several sub-batches."""
        return self.length > 1 or self.draws_batches

    @property
    def steps_per_window(self) -> int:
        """How many of Pax's steps make one optimizer step."""
        return self.length if self.spans_steps else 1

    @property
    def sub_batches_per_step(self) -> int:
        """Into how many sub-batches each of the input's batches is split."""
        return 1 if self.spans_steps else self.length

    @property
    def stores(self) -> str | None:
        """The optional part of paxclip's entry in the optimizer's state that this mode needs."""
        return {"across_steps": layout.BUFFER_KEY, "whole_windows": layout.WHOLE_KEY}.get(self.name)
