"""Running Pax's launcher, and reading what it left."""

import functools
import os
import pathlib
import socket
import sys

import jax
import numpy as np
from forking import Forked
from paxml import eval_lib, train

from paxclip._cli import events, loading, migrate
from paxclip._run import files

SUPPORT = pathlib.Path(__file__).parent


def environment(devices):
    flags = f"--xla_force_host_platform_device_count={devices}"
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": path}


def start(log_dir, *flags, devices=1, gloo=False):
    """`python -m paxml.main` in a process of its own, outside the checkout.

    Two CPU processes need `gloo` to train together.
    """
    log = open(log_dir.parent / f"{log_dir.name}-{len(list(log_dir.parent.iterdir()))}.log", "w+")  # noqa: SIM115
    command = [sys.executable, "-m", "paxml.main", f"--job_log_dir={log_dir}", *flags]
    process = Forked(command, stdout=log, cwd=log_dir.parent, env=environment(devices), gloo=gloo)
    process.log = log
    return process


def finish(*processes, status=0):
    """Each one's log. A process that hangs is ended, and fails the test."""
    try:
        statuses = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [pathlib.Path(process.log.name).read_text() for process in processes]
    assert statuses == [status] * len(processes), logs[-1][-3000:]
    return logs


def launch(log_dir, *flags, status=0, **options):
    return finish(start(log_dir, *flags, **options), status=status)[0]


def two_hosts(log_dir, config, status=0):
    return finish(*on_two_hosts(log_dir, config), status=status)


def on_two_hosts(log_dir, config, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--server_addr=127.0.0.1:{probe.getsockname()[1]}"
    flags = (f"--fdl_config={config}", "--multiprocess_gpu", address, "--num_hosts=2", *flags)
    return [start(log_dir, *flags, f"--host_idx={i}", gloo=True) for i in range(2)]


def run(log_dir, config, *fiddlers, overrides=(), **options):
    """What the launcher does once it has parsed its flags, in this process."""
    experiment = loading.load(config, fiddlers, overrides)
    train.train_and_evaluate(experiment, log_dir, False, eval_on_test=True, **options)
    return log_dir


def evaluate(config, log_dir, *fiddlers, **options):
    """Pax's job that evaluates the last checkpoint."""
    overrides = ["task.train.num_train_steps=0"]  # It would wait for later ones.
    eval_lib.evaluate(
        loading.load(config, fiddlers, overrides), files.path(log_dir), False, **options
    )


@functools.cache
def _side(config, fiddlers):
    return loading.build(loading.load(config, fiddlers))


def restore(log_dir, config, *fiddlers, step=None):
    side = _side(config, fiddlers)
    return jax.tree.map(np.asarray, migrate.restore(migrate.find(str(log_dir), step), side))


def weights(log_dir, config):
    """Those of the linear model, as `training.big_batches` has them."""
    params = restore(log_dir, config).mdl_vars["params"]
    return np.append(params["w"], params["aux"])


def last(log_dir, key):
    return events.read_run(log_dir).scalars[key].values[-1]
