"""What whole windows, a slow input, digests and migrate cost. Arguments name the sections."""

import contextlib
import functools
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time as clock
from itertools import count
from typing import Any

import harness
import jax
import numpy as np
import pax_runs
from etils import epath
from harness import race, show
from jax.sharding import PartitionSpec
from paxml import checkpoint_managers, checkpoints, executors, train, train_states
from paxml.parameterized_experiment import ParameterizedExperiment
from praxis import pax_fiddle

from paxclip import configs
from paxclip._cli import loading
from paxclip.configs import byte_lm
from paxclip.configs._checkpoints import manager as managers
from paxclip.configs._executor import Executor
from paxclip.learners._stock.train_step import Batches

WINDOWS = 10


class _Paused(executors.DefaultExecutor):
    """Sets a run up as the launcher does, and leaves the stepping to `advance`."""

    def start(self) -> None:
        seeds = (self._train_prng_seed, self._eval_prng_seed)
        given = (self._task, self._train_input_pipeline, self._partitioner, self._job_log_dir)
        self._train_program.setup(*given, *seeds, 0)
        self.state, self._step = self._partitioned_train_state, 0

    def advance(self, steps: int) -> None:
        with self._partitioner.global_mesh:
            for _ in range(steps):
                output = self._train_program.run(self.state, self._step)
                self.state, self._step = output.state, output.new_train_step
        self.state.step.block_until_ready()


def _paused(folder: pathlib.Path, mode: str, settings: str, summaries: int) -> _Paused:
    config = f"paxclip.configs.byte_lm.experiment(mode={mode!r}, steps=9999, {settings})"
    experiment = loading.load(config, (), [f"task.train.summary_interval_steps={summaries}"])
    return _set_up(experiment, folder / mode)


def _set_up(experiment: Any, log_dir: pathlib.Path) -> _Paused:
    executor, is_ours = _Paused(), isinstance(experiment, configs.Experiment)
    experiment.executor = lambda: Executor(executor) if is_ours else executor
    train.train_and_evaluate(experiment, log_dir, False, False)
    return executor


class _Sleepy(configs.TextInput):
    """Takes its time as an input does that waits for a disk, and leaves the cores free."""

    seconds: float = 0.0

    def get_next(self) -> Any:
        clock.sleep(self.seconds)
        return super().get_next()


def _with_sleepy_input(folder: pathlib.Path, mode: str) -> _Paused:
    """The demo at K=8, with the spike guard, and summaries at every tenth optimizer step."""
    is_stock = mode == "stock Pax"
    settings = {"num_sub_batches": harness.K, "sequence_length": 64, "steps": 9999}
    config = byte_lm.experiment(mode="whole_windows" if is_stock else mode, **settings)
    pax_fiddle.update_callable(config.train_datasets[0], _Sleepy)
    if is_stock:
        config.task.train.learner.optimizer = config.task.train.learner.optimizer.optimizer_tpl
        config.task = pax_runs.with_stock_learner(config.task, harness.K)
        pax_fiddle.update_callable(config, ParameterizedExperiment)
    else:
        configs.adopt(config, skip_spikes=True)
    steps = _steps_per_window(mode)
    config.task.train.set(summary_interval_steps=10 * steps, save_interval_steps=9999)
    return _set_up(pax_fiddle.build(config), folder / mode)


def _steps_per_window(mode: str) -> int:
    return 1 if mode in ("whole_windows", "in_step") else harness.K


def _window_seconds(run: _Paused, steps: int, pause: float) -> float:
    """A difference of two times, because each call starts and ends with idle devices."""
    run._train_input_pipeline.seconds, times = pause, []
    for windows in (1, 1, 7):
        started = clock.perf_counter()
        run.advance(windows * steps)
        times.append(clock.perf_counter() - started)
    return (times[2] - times[1]) / 6


def slow_input() -> None:
    """Each mode with an input that takes 0.6 of its window's time, and with one that takes none."""
    if jax.device_count() < 2:  # On one CPU device this JAX waits for each step that it starts.
        flag = "--xla_force_host_platform_device_count=2"
        command = [sys.executable, __file__, "slow_input"]
        subprocess.run(command, env=os.environ | {"XLA_FLAGS": flag}, check=True)
        return
    for mode in ("stock Pax", "whole_windows", "in_step", "across_steps"):
        with tempfile.TemporaryDirectory() as scratch:
            run, steps = _with_sleepy_input(pathlib.Path(scratch), mode), _steps_per_window(mode)
            batches, rounds = 1 if mode == "in_step" else harness.K, []
            run.advance(2 * steps)
            for _ in range(3):
                fast = _window_seconds(run, steps, 0)
                rounds.append((fast, _window_seconds(run, steps, 0.6 * max(fast, 0) / batches)))
            run._train_program.shutdown()
        fast, slow = np.median(rounds, axis=0)
        print(f"\n{mode}\n  a window takes {1e3 * fast:.4g} ms, and then {1e3 * slow:.4g} ms")
        most = None if mode == "stock Pax" else 1.1
        show(f"{mode}: slow input / none, in time", slow / fast, most=most)


def speed() -> None:
    """The train program's own loop, with its input and its summaries."""
    for title, settings, interval in (
        ("The demo, with summaries at every optimizer step", "", 1),
        ("A model of 3.2M weights, with summaries at every tenth", "width=256, depth=4", 10),
    ):
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            runs, contenders = [], {}
            for mode, steps in (("across_steps", 4), ("whole_windows", 1)):
                runs.append(_paused(pathlib.Path(scratch), mode, settings, interval * steps))
                stack.callback(runs[-1]._train_program.shutdown)
                contenders[mode] = functools.partial(runs[-1].advance, WINDOWS * steps)

            def agree(runs: Any = runs) -> None:
                harness.require_agreement(*(each.state.mdl_vars for each in runs))

            time = race(title, contenders, agree, rounds=15 if interval == 1 else 3)
        ratio = time["across_steps"] / time["whole_windows"]
        show("whole_windows / across_steps, in tokens per second", ratio, least=1)


def step_memory() -> None:
    """What the compiled step holds beyond its batches: the state, the results and temporaries."""
    print("\nMemory of the compiled step, beyond its batches")
    for title, width, depth in (("the demo", 96, 2), ("3.2M weights", 256, 4)):
        found = {}
        for mode in ("across_steps", "whole_windows"):
            config = byte_lm.experiment(mode=mode, width=width, depth=depth, pmap=True)
            batch = pax_fiddle.build(config.train_datasets[0]).get_next()
            run = pax_runs.Run(config.task, batch)
            inputs = Batches((batch,) * 4) if mode == "whole_windows" else batch
            step = jax.jit(run.step, donate_argnums=0).lower(jax.eval_shape(run.init), inputs)
            found[mode] = _allocated_bytes(step) - harness.size(inputs)
        print("  " + ", ".join(f"{mode} {size / 1e6:.1f} MB" for mode, size in found.items()))
        ratio = found["whole_windows"] / found["across_steps"]
        show(f"{title}: whole_windows / across_steps", ratio, most=1.01)


def _allocated_bytes(lowered: Any) -> int:
    """Reads XLA's assignment of buffers. On a CPU, this JAX's `memory_analysis` gives zeros."""
    with tempfile.TemporaryDirectory() as scratch:
        lowered.compile({"xla_dump_to": scratch})
        (file,) = pathlib.Path(scratch).glob("*buffer-assignment.txt")
        return sum(map(int, re.findall(r"^allocation \d+: size (\d+)", file.read_text(), re.M)))


def digests() -> None:
    """Pax's checkpoint manager and paxclip's, on a state of the demo's size and on a large one."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ["x"])
    for rows, columns in ((96, 384), (2048, 4096)):
        variables = harness.random_tree({f"w{at}": (rows, columns) for at in range(24)}, 0)
        state = train_states.TrainState(jax.numpy.int32(0), variables, [], ())
        shapes = jax.eval_shape(lambda state=state: state)
        placed = {"mesh": mesh, "specs": jax.tree.map(lambda _: PartitionSpec(), shapes)}
        with tempfile.TemporaryDirectory() as scratch:
            kind, saving, loading_ = checkpoints.CheckpointType.GDA, {}, {}
            for name, cls in (("Pax", managers.Manager.__base__), ("paxclip", managers.Manager)):
                options = checkpoint_managers.CheckpointManagerOptions(max_to_keep=2, create=True)
                given = (epath.Path(scratch) / name, checkpoints.get_checkpointer(kind))
                manager = cls(*given, None, options, kind, tensorstore_use_ocdbt=False)
                steps = count()
                saving[name] = lambda m=manager, n=steps, x=(state, shapes): m.save(next(n), *x)
                loading_[name] = lambda m=manager, x=shapes, how=placed: jax.block_until_ready(
                    m.restore(m.latest_step(), x, x, restore_kwargs=how)
                )
            for verb, contenders in (("Saving", saving), ("Loading", loading_)):
                time = race(f"{verb} {harness.size(state) / 1e6:.0f} MB", contenders, rounds=9)
                show("paxclip / Pax, in time", time["paxclip"] / time["Pax"], most=1.1)


def _peak_bytes(*arguments: Any) -> int:
    command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read().decode()[-2000:])
    return usage.ru_maxrss * 1024


def memory() -> None:
    """Beside the launcher, which holds the whole state while it writes the first checkpoint."""
    print("\nPeak memory of migrate, from across_steps to whole_windows")
    peaks = []
    for width in (96, 320, 1024):
        config = f"paxclip.configs.byte_lm.experiment(width={width}, mode='across_steps')"
        with tempfile.TemporaryDirectory() as scratch:
            old, new = (pathlib.Path(scratch) / name for name in ("old", "new"))
            flags = (f"--fdl_config={config}", "--fdl.task.train.num_train_steps=0")
            launcher = _peak_bytes("paxml.main", f"--job_log_dir={old}", *flags)
            fiddler = "--fiddler=paxclip.configs.adopt(mode='whole_windows')"
            peaks.append(_peak_bytes("paxclip", "migrate", old, new, "--from", config, fiddler))
        state = 4 * 4 * (2 * 12 * width**2 + 256 * width)  # Weights, two moments and the buffer.
        print(
            f"  about {state / 1e6:.0f} MB of state: migrate {peaks[-1] / 1e6:.0f} MB, the "
            f"launcher {launcher / 1e6:.0f} MB"
        )
        show("  migrate's peak / its peak on the demo", peaks[-1] / peaks[0])


if __name__ == "__main__":
    harness.main([memory, step_memory, speed, slow_input, digests], sys.argv[1:])
