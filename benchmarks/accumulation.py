"""How far accumulation leads from the big batch. The argument is the text's folder.

Prints a table, and draws docs/images/accumulation.png.
"""

import pathlib
import sys
from typing import Any

import jax
import numpy as np
import pax_runs
import trainings
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure
from trainings import SEEDS

from paxclip import configs

ROWS, STEPS, EVERY, LENGTHS = 128, 150, 10, (4, 16, 64)
TEXT = pathlib.Path(sys.argv[1])
BIG, STOCK, OURS = "The big batch", "Stock Pax", "paxclip"
REPEATED = "Stock Pax, decay repeated"
"""Its accumulator applies `decoupled_weight_decay` on every sub-batch, but Adam's own only once."""
REVERSED = "The big batch, rows reversed"
"""The same sums in another order, which shows what rounding alone does to a run."""
COLORS = {REPEATED: "C1", STOCK: "C3", OURS: "C0"}


def train(job: tuple[str, int]) -> dict[str, Any]:
    """The weights and the held-out loss of each seed, at the start and every few steps."""
    method, length = job
    config = trainings.experiment(STEPS)
    config.task.train.learner.optimizer.set(
        clip_gradient_norm_to_value=0.25, decoupled_weight_decay=0.1
    )
    if method == STOCK:
        config.task.train.learner.optimizer.set(decoupled_weight_decay=None, weight_decay=0.1)
    if method == OURS:
        configs.adopt(config, num_sub_batches=length, mode="across_steps")
    task = config.task if method == OURS else pax_runs.with_stock_learner(config.task, length)
    held_out = trainings.rows(TEXT, 1024, None)
    trainer, found = trainings.Trainer(task, held_out), []
    for seed in SEEDS:
        state, data = trainer.init(seed), trainings.rows(TEXT, STEPS * ROWS, seed)
        if method == REVERSED:
            order = np.arange(STEPS * ROWS).reshape(STEPS, ROWS)[:, ::-1].ravel()
            data = jax.tree.map(lambda x, order=order: x[order], data)
        data, first = trainings.in_batches(data, STEPS // EVERY, EVERY * length), state.mdl_vars
        for part in range(STEPS // EVERY):
            state, seen = trainer.train(state, jax.tree.map(lambda x, part=part: x[part], data))
            moved = ravel_pytree(state.mdl_vars)[0] - ravel_pytree(first)[0]
            found.append((moved, trainer.loss(state, held_out), np.mean(seen["grad_scale"] < 1)))
    columns = (np.array(each) for each in zip(*found, strict=True))
    by_seed = (each.reshape(len(SEEDS), -1, *each.shape[1:]) for each in columns)
    return dict(zip(("moved", "loss", "clipped"), by_seed, strict=True))


def _distance(run: dict[str, Any], big: dict[str, Any]) -> Any:
    """From the big batch's weights, as a share of the way that those have come."""
    apart = np.linalg.norm(run["moved"] - big["moved"], axis=-1)
    return apart / np.linalg.norm(big["moved"], axis=-1)


def draw(runs: dict[tuple[str, int], dict[str, Any]]) -> None:
    """Lines are means over the seeds, and bands reach from the least to the most."""
    figure, big = Figure(figsize=(11, 3.8), layout="constrained"), runs[BIG, 1]
    left, right = figure.subplots(1, 2)
    steps = np.arange(EVERY, STEPS + 1, EVERY)
    for method, color in COLORS.items():
        for length, dashes in zip(LENGTHS, (":", "--", "-"), strict=True):
            run, label = runs[method, length], f"{method}, K={length}"
            for axes, values in ((left, _distance(run, big)), (right, run["loss"])):
                axes.plot(steps, values.mean(0), dashes, color=color, label=label)
                axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.08)
    left.plot(steps, _distance(runs[REVERSED, 1], big).mean(0), "k.", label=REVERSED)
    left.legend(handles=left.lines[-1:], fontsize=9, loc="lower right")
    right.plot(steps, big["loss"].mean(0), "k.", label=BIG)
    left.set(title="Distance from the big batch's weights", yscale="log", xlabel="optimizer step")
    left.set_ylabel("share of the way that they have come")
    right.set(title="Held-out loss", xlabel="optimizer step", ylabel="nats per byte")
    right.legend(fontsize=8, ncols=2)
    figure.savefig(trainings.IMAGES / "accumulation.png", dpi=110)


def main() -> None:
    """Trains every method on the same rows."""
    jobs = [(method, length) for length in LENGTHS[::-1] for method in COLORS]
    runs = trainings.on_all_cores(train, [*jobs, (BIG, 1), (REVERSED, 1)])
    print("| Run | Distance | Held-out loss | Against the big batch |")
    big = runs[BIG, 1]
    for (method, length), run in sorted(runs.items()):
        losses, distance = run["loss"][:, -1], _distance(run, big)[:, -1].mean()
        gap = trainings.spread(losses - big["loss"][:, -1])
        print(f"| {method}, K={length} | {distance:.2g} | {trainings.spread(losses)} | {gap} |")
    print(f"The big batch was clipped in {big['clipped'].mean():.0%} of its steps.")
    draw(runs)


if __name__ == "__main__":
    main()
