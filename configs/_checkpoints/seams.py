"""The two places at which paxclip steps into Pax's jobs.

Pax lets an experiment choose its executor for training, and nothing like it for evaluating or
decoding. All of them save and restore through one class, which Pax looks up by name each time, and
wait for checkpoints through one function. Both are replaced while a job of paxclip's runs.

A job is the call of a function of Pax, which tells nobody when it ends. So the replacement is tied
to that call's frame: it serves only what is called from there, and is undone when that is freed.
"""

import contextlib
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from paxml import checkpoint_managers

from paxclip._run import files
from paxclip._run.history import History
from paxclip.configs._checkpoints.manager import Manager
from paxclip.learners._stock import versions
from paxclip.optimizers._pax import call_stack

_PaxsManager = checkpoint_managers.OrbaxCheckpointManager
_wait_for_checkpoint = ocp.checkpoint_utils.wait_for_new_checkpoint


class _Job:
    """Lies among the locals of a job's frame."""

    rewinds_seen: int | None = None


_jobs = weakref.WeakValueDictionary[int, _Job]()
"""By the id of the frame."""


def cover(frame: types.FrameType) -> None:
    """If this is a call of Pax's, its checkpoints are saved with digests, and checked when read."""
    if frame.f_globals.get("__package__") != "paxml" or id(frame) in _jobs:
        return
    frame.f_locals["paxclip job"] = _jobs[id(frame)] = job = _Job()
    weakref.finalize(job, _replace)
    _replace()


def uncover() -> None:
    """Ends the calling job's replacement, without waiting for its frame to be freed."""
    for frame in call_stack.frames():
        _jobs.pop(id(frame), None)
    _replace()


def _replace() -> None:
    is_needed = any(_jobs.values())
    checkpoint_managers.OrbaxCheckpointManager = _EitherManager if is_needed else _PaxsManager
    ocp.checkpoint_utils.wait_for_new_checkpoint = _waiting if is_needed else _wait_for_checkpoint
    versions.mend_outputs(is_on=is_needed)


def _calling_job() -> _Job | None:
    """Another thread may run a stock job, and a traceback may keep a finished job's frame."""
    return next(filter(None, (_jobs.get(id(frame)) for frame in call_stack.frames())), None)


class _EitherManager(_PaxsManager):  # type: ignore[misc, valid-type]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return (Manager if _calling_job() else _PaxsManager)(*args, **kwargs)


@contextlib.contextmanager
def _waiting(
    folder: epath.PathLike, *, until_step: int | None = None, **options: Any
) -> Iterator[int]:
    """A job that has evaluated later steps must go back with the run. The first host decides."""
    job, folder = _calling_job(), files.path(folder)
    while job and until_step is not None and jax.process_index() == 0:
        history = History.read(folder.parent)
        unseen = () if job.rewinds_seen is None else history.rewinds[job.rewinds_seen :]
        until_step = min([until_step, *(step + 1 for step in unseen)])
        job.rewinds_seen = len(history.rewinds)
        is_there = not history.rewinding and max(files.by_step(folder), default=-1) >= until_step
        if is_there or options.get("timeout") is not None:
            break
        time.sleep(options.get("seconds_to_sleep", 1))
    with _wait_for_checkpoint(folder, until_step=until_step, **options) as step:
        yield step
