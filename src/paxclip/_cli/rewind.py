"""`paxclip rewind`: going back to a checkpoint from before the trouble. It deletes nothing."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from paxclip._run import anomalies, files, history, lock
from paxclip._run.anomalies import Line
from paxclip._run.history import History, Spans

SET_ASIDE = "rewound"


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


def _choose(log_dir: Any, steps: list[int], lines: Sequence[Line], step: int | None) -> int:
    if not steps:
        raise ValueError(f"{log_dir} holds no checkpoint: name the launcher's --job_log_dir.")
    if step is None:
        if not lines or lines[-1].step < steps[-1] - 1:
            raise ValueError(
                f"{log_dir} shows no anomaly since its last checkpoint: to go back all the same, "
                f"give one of {steps} as --step."
            )
        start = _start_of_trouble(lines, steps[-1])
        return max((each for each in steps if each <= start), default=steps[0])
    if step not in steps:
        raise ValueError(f"{log_dir} has no checkpoint of step {step}: use one of {steps}.")
    return step


def _set_aside(folder: Any, step: int) -> Any:
    """Moves what came after `step` into a new folder, and returns that."""
    names = (folder / SET_ASIDE / str(number) for number in itertools.count(1))
    aside = next(each for each in names if not each.exists())
    aside.mkdir(parents=True)
    if (folder / anomalies.FILE).exists():
        (folder / anomalies.FILE).copy(aside / anomalies.FILE)
    later = [path for own, path in files.checkpoints(folder).items() if own > step][::-1]
    # Pax would not evaluate a step again for which it finds these outputs.
    for path in folder.glob("*_out/*/*_out_*_shard_*"):
        if (found := re.search(r"_out_(\d+)_shard_", path.name)) and int(found[1]) > step:
            later.append(path)
    for path in later:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside


def _cautions(checkpoint: Any, step: int, lines: Sequence[Line], more: Spans) -> Iterator[str]:
    if lines and _start_of_trouble(lines, step) < step <= lines[-1].step:
        yield "That checkpoint was saved after the anomalies had begun."
    if more:
        yield "A batch that it has already trained on stays in its weights. The run warns of those."
    if step and not (checkpoint / "train_input").exists():
        yield (
            "It holds no position of the input. Unless the input is deterministic SeqIO, it starts "
            "anew and these numbers name other batches: set train.enable_input_checkpointing."
        )


def rewind(log_dir: Any, step: int | None = None, more: Spans = ()) -> list[str]:
    """Rewinds a run whose launcher has ended, and returns what it did."""
    folder = files.path(log_dir)
    past, lines, saved = History.read(folder), anomalies.read(folder), files.checkpoints(folder)
    steps = list(saved)
    step = _choose(log_dir, steps, lines, step)
    cautions = [*_cautions(saved[step], step, lines, more)]
    with lock.held(folder, lock.COMMAND), lock.held(folder, lock.LAUNCHER):
        aside = _set_aside(folder, step)
        spans = history.merged([*more, *(line.span for line in lines if line.step >= step)])
        pending = history.merged([*past.to_pass_over, *spans])
        dataclasses.replace(past, to_pass_over=pending, rewinds=[*past.rewinds, step]).write(folder)
        anomalies.cut_back(folder, step)
    named = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)
    return [
        f"The run now resumes from step {step}. Its last checkpoint was of step {steps[-1]}.",
        f"It passes over these batches: {named}." if spans else "It passes over no further batch.",
        f"The anomaly log and {sum(s > step for s in steps)} later checkpoints are in {aside}.",
        *cautions,
    ]


def run(arguments: argparse.Namespace) -> int:
    """Rewinds, and says what it did."""
    print(*rewind(arguments.log_dir, arguments.step, arguments.pass_over), sep="\n")
    return 0
