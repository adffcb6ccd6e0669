"""Held-out loss under faults in the data, and near divergence. The argument is the text's folder.

Prints two tables, and draws docs/images/stability.png.
"""

import functools
import pathlib
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import pax_runs
import trainings
from matplotlib.figure import Figure
from praxis import layers, pax_fiddle
from trainings import SEEDS

from paxclip import configs, optimizers

K, ROWS, STEPS, RATE = 4, 8, 200, 0.05
ENGLISH = pathlib.Path(sys.argv[1])
RUSSIAN = ENGLISH / "ru"
STOCK, RECOMMENDED, UNREPLACED, WINDOW, *_ = METHODS = (
    "Stock Pax",
    "Recommended",
    "Without spares",
    "Window guard",
    "Clip alone",
    "ZClip",
    "AutoClip",
)
CLEAN, BYTE, JUNK, EMPTY, BURST, CHANGE, FACTOR, HOT = SCENARIOS = (
    "Clean",
    "Runs of one byte",
    "Binary junk",
    "Nearly empty",
    "Burst of Russian",
    "Change to Russian",
    "Multiplied loss",
    "High rate",
)
Config = pax_fiddle.Config


class Multiplied(layers.LanguageModel):
    """Multiplies its loss by the batch's `factor`."""

    def compute_loss(self, predictions: Any, input_batch: Any) -> Any:
        metrics, outputs = super().compute_loss(predictions, input_batch)
        loss, weight = metrics["total_loss"]
        metrics["total_loss"] = (loss * input_batch.factor[0], weight)
        return metrics, outputs


class Result(NamedTuple):
    """One run's outcome. The shares are of sub-batches."""

    loss: float
    loss_without_spares: float
    good_rejected: float
    faults_rejected: float


def _rows(folder: pathlib.Path, count: int, seed: int | None) -> Any:
    batch = trainings.rows(folder, count, seed)
    batch.factor = np.ones(count, np.float32)
    return batch


@functools.cache
def _trainer(method: str, rate: float) -> trainings.Trainer:
    config = trainings.experiment(STEPS)
    config.task.model.cls = Multiplied
    config.task.train.learner.optimizer.learning_rate = rate
    batch = _rows(ENGLISH, ROWS, None)
    if method == STOCK:
        return trainings.Trainer(pax_runs.with_stock_learner(config.task, K), batch)
    clipper = {"ZClip": optimizers.zclip, "AutoClip": optimizers.autoclip}.get(method)
    safe, clip_norm = method == RECOMMENDED, 0 if clipper else None
    configs.adopt(
        config, num_sub_batches=K, mode="across_steps", skip_spikes=safe, clip_norm=clip_norm
    )
    config.task.train.learner.clipper = clipper and Config(clipper)
    if method == WINDOW:
        config.task.train.learner.guard = Config(
            optimizers.skip_spikes, level="window", sigmas=4, warmup=16
        )
    return trainings.Trainer(config.task, batch)


def batches(scenario: str, seed: int) -> tuple[Any, np.ndarray]:
    """A run's sub-batches with as many to spare, and which of them are faulty."""
    count, change, generator = 2 * STEPS * K, STEPS * K // 2, np.random.default_rng(seed)
    data = trainings.in_batches(_rows(ENGLISH, count * ROWS, seed), count)
    bad, place = generator.random(count) < RATE, np.arange(count)
    if scenario in (BYTE, JUNK):
        shape = (bad.sum(), 1, 1) if scenario == BYTE else data.labels[bad].shape
        data.labels[bad], data.weights[bad] = generator.integers(1, 256, shape), 1
        data.ids[..., 1:] = data.labels[..., :-1]
    elif scenario == EMPTY:
        data.weights[bad, 1:], data.weights[bad, :, 2:] = 0, 0
    elif scenario == FACTOR:
        data.factor[bad] = generator.choice([np.nan, np.inf, 1000], (bad.sum(), 1))
    elif scenario in (BURST, CHANGE):
        bad = (place >= change) & ((place < change + 32) | (scenario == CHANGE))
        other = trainings.in_batches(_rows(RUSSIAN, count * ROWS, seed), count)
        data = jax.tree.map(lambda a, b: np.where(bad, b.T, a.T).T, data, other)
    data.paddings = 1 - data.weights
    return data, bad & (scenario not in (CLEAN, CHANGE, HOT))


def run(method: str, scenario: str, seed: int) -> Result:
    """Like whole windows, the recommended set-up draws spares until it has made all its steps."""
    trainer = _trainer(method, 0.1 if scenario == HOT else 0.01)
    held_out = _rows(RUSSIAN if scenario == CHANGE else ENGLISH, 1024, None)
    (data, bad), state, lost, skipped = batches(scenario, seed), trainer.init(seed), [], 0
    for start in range(0, len(bad), K):
        state, seen = trainer.train(state, jax.tree.map(lambda x, i=start: x[i : i + K], data))
        seen = jax.device_get(seen)
        for is_valid, count in zip(seen["is_valid_step"], seen["skipped_windows"], strict=True):
            lost.append(not is_valid)
            if count > skipped:
                skipped = count
                for index in np.flatnonzero(np.logical_not(lost))[-K:]:
                    lost[index] = True
        if len(lost) == STEPS * K:
            without_spares = float(trainer.loss(state, held_out))
        if len(lost) >= STEPS * K and (method != RECOMMENDED or STEPS in seen["optimizer_steps"]):
            break
    lost, bad = np.array(lost), bad[: len(lost)]
    caught = lost[bad].mean() if bad.any() else np.nan
    return Result(float(trainer.loss(state, held_out)), without_spares, lost[~bad].mean(), caught)


def train(method: str) -> dict[str, list[Result]]:
    """One run for each scenario and seed."""
    return {scenario: [run(method, scenario, seed) for seed in SEEDS] for scenario in SCENARIOS}


def draw(results: dict[str, dict[str, list[Result]]]) -> None:
    """A panel for each scenario, a row for each method, and a dot for each seed."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    for axes, scenario in zip(figure.subplots(2, 4, sharey=True).flat, SCENARIOS, strict=True):
        for row, method in enumerate(METHODS):
            losses = [run.loss for run in results[method][scenario]]
            color = {STOCK: "C3", RECOMMENDED: "C0"}.get(method, "gray")
            axes.plot(losses, [row] * len(losses), "o", color=color, alpha=0.5)
            axes.plot(np.mean(losses), row, "|", color=color, ms=16, mew=2)
        axes.set_yticks(range(len(METHODS)), METHODS)
        axes.set(title=scenario, ylim=(len(METHODS) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)
    figure.supxlabel("held-out loss, in nats per byte (dots: seeds; bar: mean)", fontsize=10)
    figure.savefig(trainings.IMAGES / "stability.png", dpi=100)


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def main() -> None:
    """Trains every method."""
    results = trainings.on_all_cores(train, [each for each in METHODS if each != UNREPLACED])
    results[UNREPLACED] = {
        scenario: [run._replace(loss=run.loss_without_spares) for run in runs]
        for scenario, runs in results[RECOMMENDED].items()
    }
    _print_row("Held-out loss", *METHODS)
    for scenario in SCENARIOS:
        runs = (results[method][scenario] for method in METHODS)
        _print_row(scenario, *(trainings.spread([run.loss for run in each]) for each in runs))
    guarded = (STOCK, RECOMMENDED, WINDOW)
    _print_row("Faults; good sub-batches rejected", *guarded)
    for scenario in SCENARIOS:
        means = (np.mean(results[method][scenario], axis=0) for method in guarded)
        cells = (f"{bad:.0%}; {good:.2%}".replace("nan%; ", "") for *_, good, bad in means)
        _print_row(scenario, *cells)
    draw(results)


if __name__ == "__main__":
    main()
