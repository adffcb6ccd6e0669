"""Choosing the mode. A built Learner and a config of one both come here."""

from typing import Any

from paxclip.learners._modes.across_steps import AcrossSteps
from paxclip.learners._modes.looping import InStep, WholeWindows
from paxclip.learners._modes.mode import Mode
from paxclip.learners._modes.plain import Plain


def chosen(accumulator: Any, sub_batch_gradient: Any) -> Mode:
    """The mode that these two ask for. Each is an object or its config, or else `None`."""
    if getattr(accumulator, "whole_windows", False):
        return WholeWindows()
    if accumulator is not None and accumulator.num_sub_batches > 1:
        return AcrossSteps(int(accumulator.num_sub_batches))
    return Plain() if sub_batch_gradient is None else InStep(sub_batch_gradient.num_sub_batches)
