"""The `paxclip` command. Each subcommand's module is imported only when it runs."""

import argparse
import contextlib
import functools
import importlib
import os
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence
from typing import NoReturn

import paxclip
from paxclip._requirements import require_pax

ERROR = 2
"""The exit status for bad input. `check` keeps 1 for a mismatch."""
_CONFIG = "a Fiddle config as --fdl_config takes it, such as 'my.experiment(steps=10)'"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(ERROR, f"paxclip: error: {message} (see {self.prog} --help)\n")


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text!r} is not valid: use an integer of {least} or more")
    return int(text)


def _ramp(text: str) -> int | dict[int, int]:
    if ":" not in text:
        return _count(text)
    points = [point.strip().partition(":") for point in text.split(",")]
    if not all(start.isdecimal() for start, _, _ in points):
        raise ArgumentTypeError(f"{text!r} is not valid: write a ramp as 0:2,1000:8")
    return {int(start): _count(count) for start, _, count in points}


def _span(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    if (span := (_count(first), _count(last if dash else first)))[0] > span[1]:
        raise ArgumentTypeError(f"{text!r} is not valid: put the smaller number first")
    return span


def _threshold(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not valid: use a positive number, or 0 for off")


def _add_changes(parser: argparse.ArgumentParser, of: str, prefix: str = "--") -> None:
    add = functools.partial(parser.add_argument, action="append", default=[])
    text = f"apply a fiddler to {of}, such as 'paxclip.configs.adopt(clip_norm=1.0)'; repeatable"
    add(f"{prefix}fiddler", metavar="CALL", help=text)
    text = f"override a field of {of}, such as task.train.random_seed=7; repeatable"
    add(f"{prefix}set", metavar="PATH=VALUE", help=text)


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Flags that follow a lone -- go to the launcher. The same command in the same folder "
        "resumes from the last checkpoint. On SIGTERM the run saves and ends; a second SIGTERM "
        "ends it at once."
    )
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    text = "files for the default config, in any common encoding; default: Python's help topics"
    add("text_files", nargs="*", metavar="TEXT", help=text)
    text = "the folder or bucket for checkpoints, summaries and logs; default: %(default)s"
    add("--log-dir", default="runs/byte_lm", help=text)
    text = "the run's length in optimizer steps; across steps, skips use some of them up"
    add("--steps", type=_count, metavar="N", help=text)
    text = "sub-batches in an optimizer step; the ramp 0:2,1000:8 is 2, and 8 from step 1000 on"
    either("--sub-batches", type=_ramp, metavar="K", help=text)
    text = "rows in an optimizer step over all hosts, or a ramp; a multiple of the input's rows"
    either("--global-batch", type=_ramp, metavar="ROWS", help=text)
    text = "clip the whole batch's gradient to this norm; 0 turns clipping off"
    add("--threshold", type=_threshold, metavar="NORM", help=text)
    text = (
        "whole_windows makes each of Pax's steps an optimizer step on K batches, across_steps "
        "gives each batch a step, and in_step splits each batch; default: whole_windows, unless "
        "--config accumulates already or has a train program of its own"
    )
    add("--mode", choices=("whole_windows", "across_steps", "in_step"), help=text)
    text = "add the spike guard, which rejects sub-batches whose norms stand out"
    add("--skip-spikes", action="store_true", help=text)
    text = "stop after N anomalies in a row; 0 for never; default: %(default)s"
    add("--stop-after", type=lambda x: _count(x, least=0), default=100, metavar="N", help=text)
    text = "when anomalies stop the run, do as `paxclip rewind` does and resume, up to N times"
    add("--rewinds", type=_count, default=0, metavar="N", help=text)
    add("--config", help=f"train this, converted with adopt, and no byte-level model: {_CONFIG}")
    _add_changes(parser, "the config")


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The status is 0 for a match or no accumulation, and 1 for a mismatch."
    add = parser.add_argument
    add("config", metavar="CONFIG", help=f"an experiment class, or {_CONFIG}")
    _add_changes(parser, "the config")
    text = (
        "whether to run the experiment's data on one device, beside stock Pax on the joined batch; "
        "auto, the default, does where the model is small; the rest needs only shapes"
    )
    add("--run", choices=("auto", "always", "never"), default="auto", help=text)
    add("--windows", type=_count, default=3, help="how many to run; default: %(default)s")
    text = "run with dropout off, for sub-batches that draw other numbers than the big batch"
    add("--without-dropout", action="store_true", help=text)
    text = "add the whole plan, each optimizer's and clip group's variables, and the sum's memory"
    add("--verbose", action="store_true", help=text)
    add("--json", action="store_true", help="print all findings as JSON")


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log_dirs", nargs="+", metavar="LOG_DIR", help="of a live, ended or stock Pax run")
    text = "the picture, in the format of its suffix; default: report.png in the first folder"
    add("--output", metavar="FILE", help=text)


def _add_migrate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="LOG_DIR", help="the run's folder, which is only read")
    add("destination", metavar="NEW_LOG_DIR", help="the folder in which the run will go on")
    text = f"what wrote the checkpoint: an experiment class, or {_CONFIG}"
    add("--from", dest="source_config", required=True, metavar="CONFIG", help=text)
    _add_changes(parser, "--from", prefix="--from-")
    text = "the target; default: --from, without --from-fiddler and --from-set"
    add("--to", metavar="CONFIG", help=text)
    _add_changes(parser, "the target")
    add("--step", type=int, help="take the checkpoint of this step of Pax's; default: the latest")


def _add_rewind(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It moves later checkpoints to rewound/, and deletes nothing. Then start the job."
    )
    add = parser.add_argument
    add("log_dir", metavar="LOG_DIR", help="the folder of a run that is not training")
    text = (
        "go back to this checkpoint, as where the weights diverged before anything was skipped; "
        "default: the last sound one before the anomalies"
    )
    add("--step", type=int, help=text)
    text = (
        "leave out these batches too, counted from 1 as in anomalies.jsonl; it needs the input's "
        "position, and a --step from before any that have trained; repeatable"
    )
    add("--pass-over", type=_span, action="append", default=[], metavar="FIRST-LAST", help=text)


_COMMANDS = {
    "train": (_add_train, "Train under the Pax launcher, or resume, with a progress bar."),
    "check": (_add_check, "Say whether an experiment's accumulation equals the big batch."),
    "report": (_add_report, "Summarize runs from their TensorBoard events, and draw them."),
    "migrate": (_add_migrate, "Fit a checkpoint to another config, in a new folder."),
    "rewind": (_add_rewind, "Go back to before the anomalies, and pass over their batches."),
}


def _parser() -> argparse.ArgumentParser:
    epilog = "Bad input gets one line and status 2. PAXCLIP_TRACEBACK=1 shows the traceback."
    parser = _Parser(prog="paxclip", description=paxclip.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"paxclip {paxclip.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_flags, summary) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """A lone `--` may also come before a file whose name starts with a dash."""
    end = argv.index("--") if argv[:1] == ["train"] and "--" in argv else len(argv)
    end = end if "".join(argv[end + 1 : end + 2]).startswith("--") else len(argv)
    return _parser().parse_args(argv[:end], argparse.Namespace(launcher_flags=argv[end + 1 :]))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        if arguments.command != "report":
            require_pax()
        status: int = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        print("paxclip: interrupted", file=sys.stderr)
        return 130
    except Exception as error:  # A user's config is code, and can fail in any way.
        if os.environ.get("PAXCLIP_TRACEBACK"):
            raise
        print(f"paxclip: error: {one_line(error)}", file=sys.stderr)
        return ERROR
    return status


def one_line(error: Exception) -> str:
    """An error's first paragraph, which leaves out the context that Fiddle appends."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    is_plain = isinstance(error, ValueError | OSError | ImportError) and text
    return (text if is_plain else f"{type(error).__name__}: {text}")[:1000]
