"""The `paxclip` command. Each subcommand's module is imported only when it runs."""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import paxclip
from paxclip._requirements import require_pax

ERROR = 2
"""The exit status for bad input. `check` keeps 1 for a mismatch."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(ERROR, f"paxclip: error: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: use an integer of 1 or more")
    return int(text)


def _ramp(text: str) -> int | dict[int, int]:
    if ":" not in text:
        return _count(text)
    points = [point.strip().partition(":") for point in text.split(",")]
    if not all(start.isdecimal() for start, _, _ in points):
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: write a ramp as 0:2,1000:8")
    return {int(start): _count(count) for start, _, count in points}


def _span(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    if (span := (_count(first), _count(last if dash else first)))[0] > span[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: put the smaller number first")
    return span


def _threshold(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not valid: use a positive number, or 0 for off")


def _add_changes(parser: argparse.ArgumentParser, of: str, prefix: str = "--") -> None:
    add = functools.partial(parser.add_argument, action="append", default=[])
    add(f"{prefix}fiddler", metavar="CALL", help=f"apply a fiddler to {of}")
    example = "task.train.random_seed=7"
    add(f"{prefix}set", metavar="PATH=VALUE", help=f"override a field of {of}, such as {example}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="paxclip", description=paxclip.__doc__)
    parser.add_argument("--version", action="version", version=f"paxclip {paxclip.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Train under the Pax launcher, or resume, with a progress bar.")
    train.add_argument(
        "text_files", nargs="*", metavar="TEXT", help="default: Python's help topics"
    )
    train.add_argument("--log-dir", default="runs/byte_lm", help="default: %(default)s")
    train.add_argument("--steps", type=_count, help="optimizer steps")
    size = train.add_mutually_exclusive_group()
    size.add_argument(
        "--sub-batches", type=_ramp, help="sub-batches in each optimizer step, or STEP:COUNT,..."
    )
    size.add_argument(
        "--global-batch", type=_ramp, help="rows in each optimizer step, or STEP:COUNT,..."
    )
    train.add_argument("--threshold", type=_threshold, help="clip the whole batch to this norm")
    train.add_argument(
        "--mode", choices=("whole_windows", "across_steps", "in_step"), help="where to accumulate"
    )
    train.add_argument(
        "--rewinds",
        type=_count,
        default=0,
        metavar="N",
        help="rewind and resume a stopped run, up to N times",
    )
    train.epilog = "Flags that follow a lone -- go to the launcher."
    train.add_argument(
        "--stop-after",
        type=int,
        default=100,
        metavar="N",
        help="stop after N anomalies in a row; 0 for never; default: %(default)s",
    )
    train.add_argument(
        "--skip-spikes", action="store_true", help="reject sub-batches whose norms stand out"
    )
    train.add_argument("--config", help="another Fiddle config, which is converted to paxclip")
    _add_changes(train, "the config")

    check = command("check", "Say whether an experiment's accumulation equals the big batch.")
    check.add_argument("config", metavar="CONFIG", help="a Fiddle config or an experiment class")
    _add_changes(check, "the config")
    check.add_argument("--windows", type=_count, default=3, help="default: %(default)s")
    check.add_argument(
        "--run",
        choices=("auto", "always", "never"),
        default="auto",
        help="compare by running; auto does where the model is small",
    )
    check.add_argument("--without-dropout", action="store_true", help="compare with dropout off")
    check.add_argument(
        "--verbose", action="store_true", help="also list the variables, and the whole plan"
    )
    check.add_argument("--json", action="store_true", help="print the findings as JSON")

    report = command("report", "Summarize runs from their TensorBoard events, and draw them.")
    report.add_argument("log_dirs", nargs="+", metavar="LOG_DIR")
    report.add_argument("--output", help="the picture; default: report.png in the first folder")

    migrate = command("migrate", "Fit a checkpoint to another config, in a new folder.")
    migrate.add_argument("source", metavar="LOG_DIR", help="is only read")
    migrate.add_argument("destination", metavar="NEW_LOG_DIR")
    migrate.add_argument(
        "--from", dest="source_config", required=True, metavar="CONFIG", help="wrote the checkpoint"
    )
    _add_changes(migrate, "--from", prefix="--from-")
    migrate.add_argument("--to", metavar="CONFIG", help="the target; default: the bare --from")
    _add_changes(migrate, "the target")
    migrate.add_argument("--step", type=int, help="default: the latest")

    rewind = command("rewind", "Go back to before the anomalies, and pass over their batches.")
    rewind.add_argument("log_dir", metavar="LOG_DIR")
    rewind.add_argument("--step", type=int, help="default: the last checkpoint before the trouble")
    rewind.add_argument(
        "--pass-over",
        type=_span,
        action="append",
        default=[],
        metavar="FIRST-LAST",
        help="further batches to leave out, by their numbers",
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """A lone `--` may also come before a file whose name starts with a dash."""
    end = argv.index("--") if argv[:1] == ["train"] and "--" in argv else len(argv)
    end = end if "".join(argv[end + 1 : end + 2]).startswith("--") else len(argv)
    return _parser().parse_args(argv[:end], argparse.Namespace(launcher_flags=argv[end + 1 :]))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. PAXCLIP_TRACEBACK=1 shows errors in full."""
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
