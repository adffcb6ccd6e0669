"""A local folder that follows a bucket's rules, as far as Pax's path library and Orbax see it.

An object is written whole when it is closed. It cannot seek, and appending overwrites it. A folder
is renamed or deleted object by object. There are no locks. TensorStore writes its chunks directly.
"""

import contextlib
import io
import itertools
import os
import pathlib
import shutil
import threading
import types

import orbax.checkpoint as ocp
from etils.epath import backend, gpath

from paxclip._run import files
from paxclip.learners._stock import versions


class _Upload(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation("An upload cannot seek.")


class Bucket(type(backend.os_backend)):
    def __init__(self, root, monkeypatch):
        self.root, self.calls = root, 0
        self._watched, self._numbers, self._lock = None, itertools.count(), threading.RLock()
        root.mkdir()
        monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, None, self)
        if versions.IS_MAIN:  # Only how it commits. Its other code for buckets calls the cloud.
            from orbax.checkpoint._src.path import atomicity_defaults

            ours = types.SimpleNamespace(is_gcs_path=self._holds)
            monkeypatch.setattr(atomicity_defaults, "gcs_utils", ours)
        else:
            monkeypatch.setattr(ocp.utils, "_GCS_PATH_PREFIX", str(root))
        monkeypatch.setattr(files, "_MARKED", str(root))
        monkeypatch.setattr(files, "is_local", lambda path: not self._holds(path))

    def _holds(self, path):
        return os.fspath(path).startswith(str(self.root))

    @contextlib.contextmanager
    def stopped_at_every_write(self, folder):
        """Yields a list. It gains a copy of `folder` for each write, as a kill would leave it."""
        self._watched = folder, []
        yield self._watched[1]
        self._watched = None

    def _written(self):
        with self._lock:
            if self._watched and self._watched[0].exists():
                copy = self.root / f"stopped_{next(self._numbers)}"
                with contextlib.suppress(shutil.Error):  # TensorStore's own files come and go.
                    shutil.copytree(self._watched[0], copy)
                self._watched[1].append(copy)

    def exists(self, path):
        self.calls += 1
        return super().exists(path)

    @contextlib.contextmanager
    def open(self, path, mode):
        if "r" in mode or not self._holds(path):
            with super().open(path, mode) as file:
                yield file
            return
        upload = _Upload()
        file = upload if "b" in mode else io.TextIOWrapper(upload, "utf-8", write_through=True)
        yield file
        self._put(path, upload.getvalue())

    def _put(self, path, data):
        with self._lock:
            pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(path).write_bytes(data)
            self._written()

    def copy(self, path, dst, overwrite):
        assert overwrite or not os.path.exists(dst)
        self._put(dst, pathlib.Path(path).read_bytes())

    def remove(self, path):
        with self._lock:
            super().remove(path)
            self._written()

    def rename(self, path, dst):
        if not self._holds(path):
            return super().rename(path, dst)
        for each in _objects(path):
            self._put(pathlib.Path(dst) / each.relative_to(path), each.read_bytes())
            self.remove(each)
        return shutil.rmtree(path, ignore_errors=True)

    replace = rename

    def rmtree(self, path):
        for each in _objects(path):
            self.remove(each)
        super().rmtree(path)


def _objects(path):
    path = pathlib.Path(path)
    return [path] if path.is_file() else sorted(x for x in path.rglob("*") if x.is_file())


def objects(folder):
    """The contents of a folder's files, by their names within it."""
    return {str(each.relative_to(folder)): each.read_bytes() for each in _objects(folder)}
