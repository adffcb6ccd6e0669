import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import os
import pathlib

import pytest
import sampling
import thrift

thrift.take_own_processors()
# Set before JAX loads. Compiling without optimization halves the suite's time.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"  # Accelerators default to less.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Idle ones spin.

HAS_PAX = importlib.util.find_spec("paxml") is not None
# All processes share their compiled programs, and later runs find them too. Pax 1.4.0's JAX crashes
# on a stored program for several CPU devices.
if importlib.metadata.version("jax") != "0.4.26":
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(".jax_cache").resolve()))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES"] = "-1"

collect_ignore = [] if HAS_PAX else ["learners", "configs"]
collect_ignore += [] if importlib.util.find_spec("tunix") else ["trainers"]
collect_ignore_glob = [] if HAS_PAX else ["*_pax.py"]


def pytest_addoption(parser):
    parser.addoption("--require-pax", action="store_true", help="fail where Pax is missing")
    parser.addoption("--as-gpu", action="store_true", help="run the GPU's kernels on the CPU")
    parser.addoption(
        "--cases", choices=["all", "some", "one"], default="all", help="see sampling.py"
    )


def pytest_configure(config):
    if config.getoption("--require-pax") and not HAS_PAX:
        raise pytest.UsageError("Pax is not installed.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    kept = sampling.chosen(items, config.getoption("--cases"))
    config.hook.pytest_deselected(items=list(set(items).difference(kept)))
    items[:] = kept


def pytest_collection_finish():
    thrift.begin()


def pytest_terminal_summary(terminalreporter):
    if not HAS_PAX:
        terminalreporter.write_line("The Pax half of the tests did not run in this environment.")


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Spares the garbage collector all that JAX has cached for earlier files."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _parsed_flags():
    from absl import flags

    flags.FLAGS.mark_as_parsed()


@pytest.fixture(autouse=True, scope="session")
def _platform(request):
    from helpers import kernels_for

    with kernels_for("cuda") if request.config.getoption("--as-gpu") else contextlib.nullcontext():
        yield


@pytest.fixture
def some(request):
    """Thins a test's own list of cases out to so many, unless all cases are to run."""
    if request.config.getoption("--cases") == "all":
        return lambda cases, _: list(cases)
    return sampling.evenly


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Maps a config and its fiddlers to the folder of a finished run. Tests only read it."""
    from launching import run

    return functools.cache(lambda *config: run(tmp_path_factory.mktemp("run"), *config))
