"""Keeping a log folder to one writer. The system frees a lock when its process dies."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator

from etils import epath

from paxclip._run import files

LAUNCHER, COMMAND = ".launcher.lock", ".command.lock"
"""One lock is the launcher's, and one that of the `paxclip` command that may have started it."""
_TAKEN = (errno.EAGAIN, errno.EACCES)
_held: set[epath.Path] = set()


@contextlib.contextmanager
def held(log_dir: epath.PathLike, name: str) -> Iterator[None]:
    """Holds a lock, or refuses at once. A process may hold it twice.

    A bucket has no locks, and nor have some network file systems. There this does nothing, because
    a file that stood for the lock would outlive a killed run, and keep it from resuming.
    """
    path = files.path(log_dir) / name
    if path in _held or not files.is_local(path):
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                raise ValueError(
                    f"Another process is writing to {log_dir}: wait for it to end, or use another "
                    "log folder."
                ) from None
        _held.add(path)
        try:
            yield
        finally:
            _held.remove(path)
            with contextlib.suppress(OSError):  # A forked child would keep it past the closing.
                fcntl.flock(file, fcntl.LOCK_UN)
