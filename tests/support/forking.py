"""Running Python commands in processes that are forked from one that has imported Pax.

The import takes longer than most of the tests' runs. JAX has no backend yet when the server forks,
so each process can have its own number of devices.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import connection

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["paxml.main", "paxml.tasks.lm.params.lm_cloud", "paxclip.learners"]
)


def _run(arguments, output, cwd, env, gloo):
    import jax
    import thrift
    from absl import app
    from paxml import main

    thrift.begin()
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.update(env)
    if "jax_cpu_enable_gloo_collectives" in jax.config.values:  # Newer JAX has them by default.
        jax.config.update("jax_cpu_enable_gloo_collectives", gloo)
    if arguments[:2] != ["-m", "paxml.main"]:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
        return
    # A second import of the launcher would define its flags twice, so call it as it calls itself.
    sys.argv = arguments[1:]
    jax.config.config_with_absl()
    app.run(main.main, flags_parser=main.absl_flags.flags_parser)


class Forked:
    """As much of `subprocess.Popen` as the tests and `paxclip train` use, for Python commands."""

    def __init__(self, command, *, stdout, cwd=".", env=None, gloo=False, **_):
        self.stdout = None
        if stdout is subprocess.PIPE:
            read, descriptor = os.pipe()
            self.stdout = open(read, errors="replace")  # noqa: SIM115
        else:
            descriptor = os.dup(stdout.fileno())
        with connection.Connection(descriptor) as output:  # This kind of handle can be sent.
            arguments = (
                [*map(str, command[1:])],
                output,
                os.path.abspath(cwd),
                dict(env or os.environ),
                gloo,
            )
            self._process = _context.Process(target=_run, args=arguments)
            self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
