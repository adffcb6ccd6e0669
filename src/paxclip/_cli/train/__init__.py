"""`paxclip train`: the stock launcher, with a progress bar in place of its log."""

import argparse
import contextlib
import ctypes
import hashlib
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from paxclip._cli import rewind
from paxclip._cli.train import resuming
from paxclip._cli.train.progress import Progress
from paxclip._run import files, lock, text
from paxclip._run.history import History

_ADOPT, _DEFAULT_CONFIG = "paxclip.configs.adopt", "paxclip.configs.byte_lm.experiment"
_DEFAULT_LENGTH = 4  # That config takes long to import.
_PR_SET_PDEATHSIG = 1
_LONGEST_REWIND_SECONDS = 3600


def launcher_command(arguments: argparse.Namespace) -> list[str]:
    """The command line for `paxml.main`. Users' values enter it as Python literals."""
    if arguments.config and arguments.text_files:
        raise ValueError("Text files go to the default config alone: name them inside --config.")
    if bare := [override for override in arguments.set if "=" not in override]:
        raise ValueError(f"--set {bare[0]!r} has no value: write PATH=VALUE.")
    if any(flag.startswith("--job_log_dir") for flag in arguments.launcher_flags):
        raise ValueError("--job_log_dir cannot go to the launcher: give --log-dir.")
    settings = {
        "steps": arguments.steps,
        "num_sub_batches": arguments.sub_batches,
        "clip_norm": arguments.threshold,
        "mode": _mode(arguments),
    }
    of_adopt = {
        "global_batch_size": arguments.global_batch,
        "skip_spikes": arguments.skip_spikes or None,
    }
    if (config := arguments.config) is not None:
        settings |= of_adopt | {"stop_after": arguments.stop_after or None}
        fiddlers = [*arguments.fiddler, _call(_ADOPT, settings)]
    else:
        paths = [os.path.abspath(path) for path in arguments.text_files]
        settings |= {"text_files": paths or None, "stop_after": arguments.stop_after}
        config = _call(_DEFAULT_CONFIG, settings)
        fiddlers = [_call(_ADOPT, of_adopt)] if any(of_adopt.values()) else []
        fiddlers += arguments.fiddler
    log_dir = files.path(arguments.log_dir)
    # Under pmap, Pax cannot open a checkpoint of its Flax format with the flag set.
    is_flax = any(map(files.has_flax_name, files.checkpoints(log_dir).values()))
    return [
        *(sys.executable, "-m", "paxml.main", f"--fdl_config={config}"),
        *(f"--fiddler={fiddler}" for fiddler in fiddlers),
        *(f"--fdl.{override}" for override in arguments.set),
        *(f"--job_log_dir={log_dir}", "--eval_on_test", "--exit_after_ondemand_checkpoint"),
        *([] if is_flax else ["--pmap_use_tensorstore"]),
        *arguments.launcher_flags,
    ]


def _mode(arguments: argparse.Namespace) -> str | None:
    """A ramp and a global batch imply whole windows."""
    is_implied = arguments.global_batch or isinstance(arguments.sub_batches, dict)
    if is_implied and arguments.mode not in (None, "whole_windows"):
        raise ValueError(
            f"--mode {arguments.mode} cannot follow a ramp or --global-batch: use whole_windows."
        )
    return "whole_windows" if is_implied else arguments.mode


def _call(function: str, settings: Mapping[str, object]) -> str:
    given = ", ".join(f"{key}={value!r}" for key, value in settings.items() if value is not None)
    return f"{function}({given})" if given else function


def _fixed_settings(arguments: argparse.Namespace) -> dict[str, object]:
    """What must not change on resuming: the data, and what Pax's steps count."""
    mode, count = _mode(arguments), arguments.sub_batches
    if not arguments.config:
        count = count or _DEFAULT_LENGTH
        mode = mode or ("across_steps" if count == 1 else "whole_windows")
    length = {"--sub-batches": count}
    paths = [os.path.abspath(path) for path in arguments.text_files]
    return {"text files": paths, "--mode": mode} | ({} if mode == "whole_windows" else length)


def _launch(command: list[str], log_path: pathlib.Path, progress: Progress) -> str | None:
    """Runs the launcher, which does not outlive this process, and returns why it failed."""
    terminations, parent = list[int](), os.getpid()

    def pass_on(number: int, _: object) -> None:
        """A preemption announces itself so, and the launcher saves. A second does not wait."""
        if terminations:
            raise KeyboardInterrupt
        terminations.append(number)
        launcher.send_signal(number)

    def end_with_parent() -> None:
        """Asks Linux to kill the new process when this one dies, even by SIGKILL."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(log_path.open("a", encoding="utf-8", buffering=1))
        pipe, merged = subprocess.PIPE, subprocess.STDOUT
        launcher = subprocess.Popen(
            command, stdout=pipe, stderr=merged, errors="replace", preexec_fn=end_with_parent
        )
        stack.enter_context(launcher)
        stack.callback(launcher.kill)  # Checkpoints appear atomically, so the last one is whole.
        stack.callback(lambda: progress.close(finished=launcher.returncode == 0))
        handlers = {signal.SIGTERM: pass_on, signal.SIGHUP: signal.default_int_handler}
        for number, handler in handlers.items():
            if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, a hang-up stays ignored.
                signal.signal(number, handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        for line in launcher.stdout or ():
            log.write(line)
            progress.read(line.rstrip())
        if not launcher.wait():
            return None
    if terminations:
        raise KeyboardInterrupt
    reason = progress.error or f"The launcher ended with status {launcher.returncode}."
    return f"{reason} (log: {log_path})"


def _await_rewind(log_dir: str, earlier: int) -> None:
    print("Waiting for the first host to rewind.", file=sys.stderr)
    deadline = time.monotonic() + _LONGEST_REWIND_SECONDS
    while len((past := History.read(log_dir)).rewinds) <= earlier or past.rewinding:
        if time.monotonic() > deadline:
            raise ValueError("The first host has not rewound the run: see what it has printed.")
        time.sleep(2)


def run(arguments: argparse.Namespace) -> int:
    """Trains, and prints a summary."""
    command, settings = launcher_command(arguments), _fixed_settings(arguments)
    if arguments.text_files:  # Fails at once, where the launcher would take half a minute.
        documents = text.documents(arguments.text_files, max_bytes=128)
        text.split(documents)
        settings[resuming.TEXT] = hashlib.sha256(b"\0".join(documents)).hexdigest()
    folder = arguments.log_dir
    log_path = pathlib.Path(folder if files.is_local(folder) else ".") / "launcher.log"
    with lock.held(folder, lock.COMMAND):
        with lock.held(folder, lock.LAUNCHER):
            record = resuming.require_same_run(folder, settings)
        print(f"Starting {shlex.join(command)}\nIts log goes to {log_path}", file=sys.stderr)
        started = time.monotonic()
        try:
            for rewinds_left in range(arguments.rewinds, -1, -1):
                progress, earlier = Progress(record), len(History.read(folder).rewinds)
                if not (error := _launch(command, log_path, progress)):
                    break
                if not (rewinds_left and re.match("Training stopped.*paxclip rewind", error)):
                    raise ValueError(error)
                print(error, file=sys.stderr)
                if progress.host == 0:  # Only the first host writes.
                    print(*rewind.rewind(folder), sep="\n", file=sys.stderr)
                else:
                    _await_rewind(folder, earlier)
        except KeyboardInterrupt:
            step = resuming.saved_step(folder)
            print(f"The same command resumes from step {step}.", file=sys.stderr)
            raise
    _print_progress(progress, time.monotonic() - started, arguments.steps)
    from paxclip._cli import events  # TensorBoard is slow to load.

    for name, series in events.held_out_losses(files.path(folder)).items():
        print(f"Loss on {name}: {series.values[-1]:.3f}")
    print(f"Launcher command: {shlex.join(command)}")
    return 0


def _print_progress(progress: Progress, seconds: float, wanted_steps: int | None) -> None:
    if progress.total is not None and progress.start >= progress.total:
        print("Nothing to do: this run is finished. Raise --steps, or use another --log-dir.")
    else:
        resumed = f", resumed from step {progress.start}" if progress.start else ""
        print(f"Reached step {progress.total} in {seconds:.0f} s{resumed}.")
    if progress.values:
        steps = progress.values.get("optimizer_steps", progress.step)
        print(f"At step {progress.step}, after {steps:.0f} optimizer steps: {progress.status()}")
        if wanted_steps and steps < wanted_steps and progress.step == progress.total:
            print(f"Skips used up {wanted_steps - steps:.0f} of the steps: raise --steps for more.")
