"""Settings that save the tests' time, and change no result."""

import contextlib
import gc
import importlib.util
import os
import pathlib
import sys
import threading
import time


def take_own_processors():
    """Gives each of xdist's workers its share, so that one's idle threads do not slow another."""
    if (name := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        count, processors = int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), os.sched_getaffinity(0)
        own = sorted(processors)[int(name.removeprefix("gw")) % count :: count]
        os.sched_setaffinity(0, own or processors)


def begin():
    """Call this in each process, once its imports are done."""
    gc.freeze()
    gc.unfreeze = lambda: None  # After Pax has called it, each run would scan all of the imports.
    gc.set_threshold(50_000)
    if history := sys.modules.get("fiddle._src.history"):
        history.set_tracking(enabled=False)
    if importlib.util.find_spec("paxml"):
        threading.Thread(target=_demote_spinning_threads, daemon=True).start()


def _demote_spinning_threads():
    """The TensorStore that Pax pins keeps a thread spinning for a while after each use.

    That takes half the processors' time from the tests. Unlike the working threads of XLA and
    TensorStore, this one has no name of its own.
    """
    tasks, seen = pathlib.Path("/proc/self/task"), set()
    name = pathlib.Path("/proc/self/comm").read_text()
    while True:
        new = set(map(int, os.listdir(tasks))) - seen
        time.sleep(0.1)  # A new thread needs a moment to name itself.
        for thread in new - {each.native_id for each in threading.enumerate()}:
            with contextlib.suppress(OSError):  # It may have ended.
                if (tasks / str(thread) / "comm").read_text() == name:
                    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        seen |= new
