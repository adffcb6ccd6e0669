"""The earlier way to `Job.mean`, until `paxclip check` uses that."""

from typing import Any

from paxclip.learners._modes.job import Job
from paxclip.optimizers._split.sizes import means


def mean_of(call: Any, weighing: Any, hparams: Any, length: int) -> means.Mean:
    """See `Job.mean`."""
    return Job(None, call, weighing, hparams).mean(length)
