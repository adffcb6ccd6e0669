"""`SubBatchGradient`, which accumulates inside one of Pax's steps."""

from collections.abc import Sequence
from typing import Any, NoReturn

from paxml import sgf

from paxclip.learners._modes.in_one_step import InOneStep
from paxclip.learners._stock import sharding, train_step
from paxclip.optimizers._base import checks


class SubBatchGradient(sgf.BaseStochasticGradient):
    """Takes the batch's gradient one sub-batch at a time, within one compiled step.

    Pax's step is then the optimizer's step, and checkpoints hold no accumulator. Sub-batch i
    holds rows i, i + K, i + 2K and so on. Adjacent rows that the model couples, such as pairs or
    an expert's group, stay together. The Learner's fields say how each sub-batch is judged.

    Attributes:
        num_sub_batches: K. It must divide the batch; under pmap, each device's part of it.
        replica_axis: The Learner's field of this name, which may be set here instead.
        per_sub_batch: How one sub-batch's gradient is taken. `None` is Pax's standard way. Any
            other needs the Learner's `exact=False`.
        counts: Under `exact=False`, patterns for the names of the model's scalars and summaries
            that count something. Those are summed over the sub-batches, and all others averaged.
        group_size: The least number of adjacent rows that stay in one sub-batch. Sub-batch i then
            holds groups i, i + K, i + 2K and so on.

    Raises:
        ValueError: `num_sub_batches` or `group_size` is not a positive integer, or `per_sub_batch`
            is DP-SGD. The train step raises it where the rows do not divide into K sub-batches, or
            where the learner is Pax's own.
    """

    num_sub_batches: int = 1
    replica_axis: str | Sequence[str] | None = None
    per_sub_batch: Any = None
    counts: Sequence[str] = InOneStep.counts
    group_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("num_sub_batches", self.num_sub_batches)
        checks.count("group_size", self.group_size)
        self.replica_axis = sharding.read_axes(self.replica_axis)
        self.counts = checks.patterns("counts", self.counts)
        train_step.refuse_private(self.per_sub_batch, "SubBatchGradient", "leave it out")

    def grad_fn(self, *args: object, **kwargs: object) -> NoReturn:
        """paxclip's Learners put their own in its place, so only another learner comes here."""
        raise ValueError(
            "SubBatchGradient is used by a learner that cannot skip a window: use "
            "paxclip.learners.Learner or MultiOptimizerLearner."
        )
