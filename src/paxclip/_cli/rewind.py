"""`paxclip rewind`: going back to a checkpoint from before the trouble. It deletes nothing."""

import argparse
import contextlib
import dataclasses
import itertools
import re
import time
from collections.abc import Sequence

from etils import epath

from paxclip._run import anomalies, damage, files, history, lock, positions
from paxclip._run.anomalies import Line
from paxclip._run.history import History, Spans

SET_ASIDE = "rewound"
_MOST_SPANS = 8
_TRAINED_ON = "A batch that it has already trained on stays in its weights. The run warns of those."
_BY_HAND = (
    "take the bad data out of the input yourself. The Learner's save_bad_batches shows it. Where "
    "the input can save its position, as with _get_state_internal, new checkpoints hold it."
)


def _start_of_trouble(lines: Sequence[Line], latest: int) -> int:
    """The step at which the first burst began that the latest checkpoint does not lie behind.

    A burst is anomalies in adjacent batches, or with no optimizer step between them.
    """
    index = next((i for i, line in enumerate(lines) if line.step >= latest), len(lines) - 1)
    for earlier in reversed(lines[:index]):
        line = lines[index]
        if earlier.batch < line.span[0] - 1 and earlier.optimizer_step < line.optimizer_step:
            break
        index -= 1
    return lines[index].step


def _before_trouble(log_dir: epath.PathLike, lines: Sequence[Line]) -> int:
    """The last sound checkpoint from before the trouble, or else the first after it."""
    saved = files.checkpoints(log_dir)
    steps = list(saved)
    if not lines or lines[-1].step < steps[-1] - 1:
        raise ValueError(
            f"{log_dir} shows no anomaly since its last checkpoint: to go back all the same, "
            f"give one of {steps} as --step."
        )
    start = _start_of_trouble(lines, steps[-1])
    choices = [x for x in reversed(steps) if x <= start] + [x for x in steps if x > start]
    for step in choices:
        with contextlib.suppress(files.DamageError):
            _check(saved[step])
            return step
    return choices[0]


def _check(checkpoint: epath.Path) -> None:
    """A kill may have left a checkpoint half deleted, and no run could resume from that."""
    if not damage.has_metadata(checkpoint) and not any(checkpoint.glob("[cms]*")):
        damage.refuse(checkpoint / "state", checkpoint)
    damage.check(checkpoint)
    damage.check_parts(checkpoint)
    positions.check_all(checkpoint)


def _finish(folder: epath.Path, past: History) -> epath.Path:
    """Moves what came after the step of the last rewind aside. Any part of this may be repeated."""
    step, aside = past.rewinds[-1], folder / past.rewinding
    log = folder / anomalies.FILE
    if log.exists() and not (aside / log.name).exists():
        files.replace(aside / log.name, log.read_bytes())
    saved = files.checkpoints(folder, finished=False)
    later = [path for number, path in reversed(saved.items()) if number > step]
    # Pax would not evaluate a step again for which it finds these outputs.
    for path in folder.glob("*_out/*/*_out_*_shard_*"):
        if (match := re.search(r"_out_(\d+)_shard_", path.name)) and int(match[1]) > step:
            later.append(path)
    for path in later:
        files.move(path, aside / path.relative_to(folder))
    anomalies.cut_back(folder, step)
    dataclasses.replace(past, rewinding=None).write(folder)
    return aside


def _listed(spans: Spans) -> str:
    first = (f"{start}-{end}" if end > start else str(start) for start, end in spans[:_MOST_SPANS])
    rest = sum(end - start + 1 for start, end in spans[_MOST_SPANS:])
    return ", ".join(first) + (f" and {rest:,} more, which {history.FILE} lists" if rest else "")


def rewind(log_dir: epath.PathLike, step: int | None = None, more: Spans = ()) -> list[str]:
    """Rewinds a run whose launcher has ended, and returns what it did."""
    folder = files.path(log_dir)
    if not folder.exists():
        raise ValueError(f"{log_dir} holds no checkpoint: name the launcher's --job_log_dir.")
    with lock.held(folder, lock.COMMAND), lock.held(folder, lock.LAUNCHER):
        if not (past := History.read(folder)).rewinding:
            return _rewind(folder, past, step, more)
        aside, begun = _finish(folder, past), past.rewinds[-1]
        done = [f"Finished the rewind to step {begun}. What came after that is in {aside}."]
        pending = history.merged(past.to_pass_over)
        if step in (None, begun) and history.merged([*pending, *more]) == pending:
            return done
        return done + _rewind(folder, History.read(folder), begun if step is None else step, more)


def _rewind(folder: epath.Path, past: History, step: int | None, more: Spans) -> list[str]:
    lines, saved = anomalies.read(folder), files.require_checkpoints(folder, step)
    steps = list(saved)
    step = _before_trouble(folder, lines) if step is None else step
    _check(saved[step])
    bad = [line for line in lines if line.step >= step and not line.rest_trained]
    checksums = {key: x for line in bad for key, x in (line.checksums or {}).items()}
    trusted = history.merged([*more, *(line.span for line in bad if line.checksums is None)])
    cautions = [_TRAINED_ON] if more else []
    if lines and _start_of_trouble(lines, step) < step <= lines[-1].step:
        cautions.append("That checkpoint was saved after the anomalies had begun.")
    if (bad or more) and not positions.count_hosts(saved[step]):
        why = f"The checkpoint of step {step} holds no position of the input, which starts anew"
        if more:
            raise ValueError(f"{why}, so --pass-over would name other data: {_BY_HAND}")
        trusted = []
        cautions.append(
            f"{why}. A batch is passed over only if the same data comes under its number, so the "
            f"run may meet the bad data again: {_BY_HAND}"
        )
    spans = history.merged([*trusted, *([int(key)] * 2 for key in checksums)])
    is_trusted = History(passed_over=trusted).passes_over
    known = {**past.checksums, **checksums}
    checksums = {key: checksum for key, checksum in known.items() if not is_trusted(int(key))}
    passing = f"these batches: {_listed(spans)}." if spans else "no further batch."
    names = (f"{SET_ASIDE}/{number}" for number in itertools.count(1))
    past = dataclasses.replace(
        past,
        to_pass_over=history.merged([*past.to_pass_over, *spans]),
        rewinds=[*past.rewinds, step],
        checksums=checksums,
        rewound_at=time.time(),
        stopped=None,
        rewinding=next(name for name in names if not (folder / name).exists()),
    )
    past.write(folder)  # From here on, no run starts until a call has finished this.
    aside = _finish(folder, past)
    return [
        f"The run now resumes from step {step}. Its last checkpoint was of step {steps[-1]}.",
        f"It passes over {passing}",
        f"The anomaly log and {sum(s > step for s in steps)} later checkpoints are in {aside}.",
        *cautions,
    ]


def run(arguments: argparse.Namespace) -> int:
    """Rewinds, and says what it did."""
    print(*rewind(arguments.log_dir, arguments.step, arguments.pass_over), sep="\n")
    return 0
