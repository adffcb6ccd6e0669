"""Keeping a log folder to one writer. The system frees a lock when its process dies."""

import contextlib
from collections.abc import Iterator

import filelock
from etils import epath

from paxclip._run import files

LAUNCHER, COMMAND = ".launcher.lock", ".command.lock"
"""One lock is the launcher's, and one that of the `paxclip` command that may have started it."""


@contextlib.contextmanager
def held(log_dir: epath.PathLike, name: str) -> Iterator[None]:
    """Holds a lock, or refuses at once. A process may hold it twice. A bucket has no locks."""
    with contextlib.ExitStack() as stack:
        if files.is_local(log_dir):
            lock = filelock.FileLock(files.path(log_dir) / name, timeout=0, is_singleton=True)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise ValueError(
                    f"Another process is writing to {log_dir}: wait for it to end, or use another "
                    "log folder."
                ) from None
        yield
