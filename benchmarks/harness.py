"""Timing contenders side by side, and printing ratios beside their targets."""

import gc
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

K = 8
ROUNDS = 9
MISSED: list[str] = []
"""The figures that have missed their targets."""
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def compiled(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
    """Compiles `state = step(state, inputs)` for this machine, with the state donated."""
    return jax.jit(step, donate_argnums=0).lower(state, inputs).compile()


def collectives(program: Any) -> list[tuple[str, int]]:
    """The kind of each exchange between devices, and the elements in its largest array."""

    def largest(result: str) -> int:
        shapes = re.findall(r"\[([\d,]*)\]", result)
        return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)

    return [(kind, largest(result)) for result, kind in COLLECTIVE.findall(program.as_text())]


class Contender:
    """A step `state = step(state, input)`, compiled with its state donated."""

    def __init__(self, step: Callable[[Any, Any], Any], state: Any, inputs: Sequence[Any]) -> None:
        self.state, self._inputs = jax.tree.map(jnp.copy, state), inputs
        started = time.perf_counter()
        self._step = compiled(step, self.state, inputs[0])
        self.compile_seconds = time.perf_counter() - started

    def __call__(self) -> None:
        for each in self._inputs:
            self.state = self._step(self.state, each)
        jax.block_until_ready(self.state)

    @property
    def counts(self) -> dict[str, float]:
        """The compiler's, which takes each loop for one turn."""
        found = self._step.cost_analysis()
        return {"arithmetic": found["flops"], "bytes": found["bytes accessed"]}

    @property
    def temporary_bytes(self) -> int:
        return int(self._step.memory_analysis().temp_size_in_bytes)


def in_turn(*contenders: Contender) -> Callable[[], None]:
    """Runs each once."""

    def run() -> None:
        for contender in contenders:
            contender()

    return run


def random_tree(shapes: dict[str, tuple[int, ...]], seed: int, scale: float = 1.0) -> Any:
    """Float32 arrays of these shapes."""
    generator = np.random.default_rng(seed)
    return {k: jnp.asarray(scale * generator.random(s, np.float32)) for k, s in shapes.items()}


def problem(shapes: dict[str, tuple[int, ...]], scale: float = 1.0) -> tuple[Any, list[Any]]:
    """Weights at zero, and a window of two alternating gradients."""
    pair = [random_tree(shapes, seed, scale) for seed in range(2)]
    return jax.tree.map(jnp.zeros_like, pair[0]), pair * (K // 2)


def size(tree: Any) -> int:
    """Bytes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_agreement(*trees: Any, tolerance: float = 1e-5) -> None:
    """Stops the benchmark unless all trees are the first, to within a share of its norm."""
    first, *others = (np.concatenate(list(map(np.ravel, jax.tree.leaves(t)))) for t in trees)
    for other in others:
        difference = np.linalg.norm(np.float64(other - first)) / np.linalg.norm(np.float64(first))
        if not difference <= tolerance:
            raise SystemExit(f"Contenders that should agree differ by {difference:.1e}.")


def race(
    title: str,
    contenders: dict[str, Callable[[], None]],
    agree: Callable[[], None] = lambda: None,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """Runs each once and calls `agree`. Then returns median seconds over interleaved rounds."""
    for contender in contenders.values():
        contender()
    agree()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{title}\n  " + ", ".join(f"{k} {1e3 * v:.4g} ms" for k, v in medians.items()))
    return medians


def compile_race(
    title: str, makers: dict[str, Callable[[], Contender]], rounds: int
) -> dict[str, float]:
    """Median seconds to trace and compile, over interleaved rounds that start with empty caches."""
    times: dict[str, list[float]] = {name: [] for name in makers}
    for _ in range(rounds):
        for name, make in makers.items():
            jax.clear_caches()
            gc.collect()
            times[name].append(make().compile_seconds)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{title}\n  " + ", ".join(f"{k} {v:.3g} s" for k, v in medians.items()))
    return medians


def show(
    label: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    """Prints a ratio, and whether it meets its target."""
    verdict = ""
    if least is not None:
        verdict = f"  (at least {least:g}: {'met' if value >= least else 'MISSED'})"
    if most is not None:
        verdict = f"  (at most {most:g}: {'met' if value <= most else 'MISSED'})"
    print(f"  {label}: {value:.2f}{verdict}", flush=True)
    if "MISSED" in verdict:
        MISSED.append(f"{label} is {value:.2f}")


def main(sections: Sequence[Callable[[], None]], chosen: Sequence[str]) -> None:
    """Runs the sections that are named, or all."""
    if jax.default_backend() != "cpu":  # Products would be rounded, and contenders not agree.
        jax.config.update("jax_default_matmul_precision", "float32")
    print(
        f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}, "
        f"{platform.machine()}, {os.cpu_count()} cores"
    )
    if unknown := set(chosen) - {section.__name__ for section in sections}:
        raise SystemExit(f"No section {min(unknown)!r}: name {[s.__name__ for s in sections]}.")
    for section in sections:
        if not chosen or section.__name__ in chosen:
            section()
