"""Held-out loss under faults in the data, and near divergence. The argument is the text's folder.

Prints three tables, and draws docs/images/stability.png. With the further argument `replicas`, it
runs only the recommended set-up, on two replicas, whose guard goes by fingerprints.
"""

import functools
import os
import pathlib
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import pax_runs
import trainings
from matplotlib.figure import Figure
from praxis import base_layer, layers, pax_fiddle
from trainings import SEEDS

from paxclip import configs, optimizers
from paxclip.learners._stock.train_step import Batches

K, ROWS, STEPS, RATE = 4, 8, 200, 0.05
MIXTURES, MIXTURE_STEPS = (0.01, 0.1, 0.3), 1000
ENGLISH = pathlib.Path(sys.argv[1])
RUSSIAN = ENGLISH / "ru"
STOCK, RECOMMENDED, UNREPLACED, STRICT, WINDOW, UNGUARDED, *_ = METHODS = (
    "Stock Pax",
    "Recommended",
    "Without spares",
    "Strict",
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
ON_REPLICAS = "On replicas"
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
def _trainer(method: str, rate: float, steps: int) -> trainings.Trainer:
    config = trainings.experiment(steps)
    config.task.model.cls = Multiplied
    config.task.train.learner.optimizer.learning_rate = rate
    batch = _rows(ENGLISH, ROWS, None)
    if method == STOCK:
        return trainings.Trainer(pax_runs.with_stock_learner(config.task, K), batch)
    clipper = {"ZClip": optimizers.zclip, "AutoClip": optimizers.autoclip}.get(method)
    safe, clip_norm = method in (RECOMMENDED, ON_REPLICAS), 0 if clipper else None
    mode = "whole_windows" if method == ON_REPLICAS else "across_steps"
    # A fault's factor belongs to its sub-batch, so each is a batch of its own.
    options = {"mode": mode, "exact": False, "skip_spikes": safe, "clip_norm": clip_norm}
    configs.adopt(config, num_sub_batches=K, **options)
    config.task.train.learner.clipper = clipper and Config(clipper)
    if options := {WINDOW: {"level": "window"}, STRICT: {"strict": True}}.get(method):
        config.task.train.learner.guard = Config(optimizers.skip_spikes, **options)
    return trainings.Trainer(config.task, batch)


def batches(scenario: str | float, seed: int, steps: int) -> tuple[Any, np.ndarray]:
    """A run's sub-batches with as many to spare, and which of them are faulty, or are Russian."""
    count, change, generator = 2 * steps * K, steps * K // 2, np.random.default_rng(seed)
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
    elif scenario in (BURST, CHANGE, *MIXTURES):
        bad = (place >= change) & ((place < change + 32) | (scenario == CHANGE))
        bad = generator.random(count) < scenario if scenario in MIXTURES else bad
        other = trainings.in_batches(_rows(RUSSIAN, count * ROWS, seed), count)
        data = jax.tree.map(lambda a, b: np.where(bad, b.T, a.T).T, data, other)
    data.paddings = 1 - data.weights
    return data, bad & (scenario not in (CLEAN, CHANGE, HOT))


def _across_steps(
    trainer: trainings.Trainer, state: Any, data: Any, steps: int, *, has_spares: bool
) -> tuple[Any, Any, list[bool]]:
    """The last state, the state before any spare, and which sub-batches were lost."""
    lost, skipped = [], 0
    for start in range(0, len(data.ids), K):
        state, seen = trainer.train(state, jax.tree.map(lambda x, i=start: x[i : i + K], data))
        seen = jax.device_get(seen)
        for is_valid, count in zip(seen["is_valid_step"], seen["skipped_windows"], strict=True):
            lost.append(not is_valid)
            if count > skipped:
                skipped = count
                for index in np.flatnonzero(np.logical_not(lost))[-K:]:
                    lost[index] = True
        if len(lost) == steps * K:
            without_spares = state
        if len(lost) >= steps * K and (not has_spares or steps in seen["optimizer_steps"]):
            break
    return state, without_spares, lost


@functools.cache
def _window_step(trainer: trainings.Trainer) -> Any:
    """Maps the state and K batches to the next state, and to the Learner's report."""
    handover = trainer.run.task.learners[0]._handover
    handover.is_report_wanted = True

    def step(state: Any, window: Any) -> Any:
        return trainer.run.step(state, Batches(tuple(window)))[0], handover.report.take()

    return jax.pmap(step, base_layer.PMAP_PARALLEL_AXIS_NAME)


def _on_replicas(
    trainer: trainings.Trainer, state: Any, data: Any, steps: int
) -> tuple[Any, Any, list[bool]]:
    """The same for whole windows. As in the train program, a spare takes a bad batch's place."""
    state, window, lost = jax.device_put_replicated(state, jax.devices()), [], []
    while steps:
        for _ in range(K - len(window)):
            window.append(len(lost))
            lost.append(False)
        given = [trainings.in_batches(jax.tree.map(lambda x, i=i: x[i], data), 2) for i in window]
        state, report = _window_step(trainer)(state, given)
        for index in np.compress(np.asarray(report.judged.causes)[0], window):
            lost[index] = True
        status = report.read_status()
        window, steps = [i for i in window if not (lost[i] or status.ended)], steps - status.stepped
    state = jax.tree.map(lambda x: x[0], state)
    return state, state, lost


def run(method: str, scenario: str | float, seed: int) -> Result:
    """Like whole windows, the sub-batch guards draw spares until they have made all their steps."""
    steps = MIXTURE_STEPS if scenario in MIXTURES else STEPS
    trainer = _trainer(method, 0.1 if scenario == HOT else 0.01, steps)
    held_out = _rows(RUSSIAN if scenario in (CHANGE, *MIXTURES) else ENGLISH, 1024, None)
    data, bad = batches(scenario, seed, steps)
    across = functools.partial(_across_steps, has_spares=method in (RECOMMENDED, STRICT))
    training = _on_replicas if method == ON_REPLICAS else across
    *states, lost = training(trainer, trainer.init(seed), data, steps)
    lost, bad = np.array(lost), bad[: len(lost)]
    counted = bad & (np.arange(len(bad)) >= len(bad) // 2) if scenario in MIXTURES else bad
    caught = lost[counted].mean() if bad.any() else np.nan
    return Result(*(float(trainer.loss(x, held_out)) for x in states), lost[~bad].mean(), caught)


def train(job: tuple[str, tuple[Any, ...]]) -> dict[Any, list[Result]]:
    """One run of a method for each of some scenarios, and each seed."""
    return {scenario: [run(job[0], scenario, seed) for seed in SEEDS] for scenario in job[1]}


def draw(results: dict[str, dict[str, list[Result]]]) -> None:
    """A panel for each scenario, a row for each method, and a dot for each seed."""
    figure = Figure(figsize=(12, 5.5), layout="constrained")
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


def on_replicas() -> None:
    """Prints the recommended column of the three tables."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    jobs = [(ON_REPLICAS, (each,)) for each in (*MIXTURES, *SCENARIOS)]
    _print_row(ON_REPLICAS, "Held-out loss", "Faults or Russian rejected", "The rest rejected")
    for (_, (scenario,)), done in trainings.on_all_cores(train, jobs).items():
        *_, good, bad = np.mean(done[scenario], axis=0)
        losses = trainings.spread([run.loss for run in done[scenario]])
        _print_row(str(scenario), losses, f"{bad:.1%}".replace("nan%", ""), f"{good:.2%}")


def main() -> None:
    """Trains every method."""
    mixing = [(each, MIXTURES) for each in (STOCK, RECOMMENDED, STRICT, UNGUARDED)]
    faulty = [(each, SCENARIOS) for each in METHODS if each != UNREPLACED]
    done = trainings.on_all_cores(train, mixing + faulty)
    results = {job[0]: done[job] for job in faulty}
    results[UNREPLACED] = {
        scenario: [run._replace(loss=run.loss_without_spares) for run in runs]
        for scenario, runs in results[RECOMMENDED].items()
    }
    _print_row("Held-out loss", *METHODS)
    for scenario in SCENARIOS:
        runs = (results[method][scenario] for method in METHODS)
        _print_row(scenario, *(trainings.spread([run.loss for run in each]) for each in runs))
    guarded = (STOCK, RECOMMENDED, STRICT, WINDOW)
    _print_row("Faults; good sub-batches rejected", *guarded)
    for scenario in SCENARIOS:
        means = (np.mean(results[method][scenario], axis=0) for method in guarded)
        cells = (f"{bad:.0%}; {good:.2%}".replace("nan%; ", "") for *_, good, bad in means)
        _print_row(scenario, *cells)
    _print_row("Russian's held-out loss; its share rejected late", *(name for name, _ in mixing))
    for share in MIXTURES:
        losses = (trainings.spread([run.loss for run in done[job][share]]) for job in mixing)
        lost = (np.mean([run.faults_rejected for run in done[job][share]]) for job in mixing)
        _print_row(f"{share:.0%}", *map("{}; {:.1%}".format, losses, lost))
    draw(results)


if __name__ == "__main__":
    on_replicas() if sys.argv[2:] == ["replicas"] else main()
