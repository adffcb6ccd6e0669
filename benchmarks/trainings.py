"""Whole training runs of a small byte-level model on Debian's collection of quotations."""

import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pax_runs
from paxml import trainer_lib
from praxis import pax_fiddle

from paxclip.configs import TextInput, byte_lm

SEEDS, LENGTH = (0, 1, 2), 64
IMAGES = pathlib.Path(__file__).parents[1] / "docs" / "images"


def experiment(steps: int) -> Any:
    """The model with AdamW and a clip at 1, and without accumulation or guards."""
    config = byte_lm.experiment(steps=steps, num_sub_batches=1, width=48, pmap=True)
    config.task.train.learner.guard = None
    return config


@functools.cache
def _source(folder: pathlib.Path, is_training: bool) -> Any:
    """Each quotation is a paragraph, which the input cuts into rows."""
    texts = (file.read_text() for file in sorted(folder.glob("*.u8")) if file.stem != "ascii-art")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as joined:
        joined.write("\n\n".join(texts).replace("\n%\n", "\n\n"))
        joined.flush()
        settings = {"sequence_length": LENGTH, "is_training": is_training, "batch_size": 1024}
        return pax_fiddle.build(
            pax_fiddle.Config(TextInput, name="text", text_files=[joined.name], **settings)
        )


def rows(folder: pathlib.Path, count: int, seed: int | None) -> Any:
    """Rows to train on, or without a seed, held-out ones."""
    source = _source(folder, seed is not None)
    source.reset()
    source.input_random_seed, source.batch_size = seed, count
    return source.get_next()


def in_batches(batch: Any, *shape: int) -> Any:
    """Gives the rows leading axes of this shape."""
    return jax.tree.map(lambda x: x.reshape(*shape, -1, *x.shape[1:]), batch)


class Trainer:
    """Pax's own train and evaluation steps for one task."""

    def __init__(self, task: Any, batch: Any) -> None:
        self.run = pax_runs.Run(task, batch)
        self.init = jax.jit(self.run.init)

    @functools.partial(jax.jit, static_argnums=0)
    def train(self, state: Any, batches: Any) -> tuple[Any, dict[str, Any]]:
        """Makes one of Pax's steps for each batch, and returns some of their summaries."""

        def step(state: Any, batch: Any) -> Any:
            state, output = self.run.step(state, batch)
            keys = ("is_valid_step", "skipped_windows", "optimizer_steps", "grad_scale")
            found = output.summary_tensors
            return state, {k: found.get(f"learning/{k}_aggregate_scalar", 0) for k in keys}

        return jax.lax.scan(step, state, batches)

    @functools.partial(jax.jit, static_argnums=0)
    def loss(self, state: Any, batch: Any) -> Any:
        """The loss on held-out rows."""
        arguments = (state.to_eval_state(), jax.random.PRNGKey(0), batch)
        return trainer_lib.eval_step_single_learner(self.run.task, *arguments)[1].loss


def _take_a_core(cores: Any) -> None:
    os.sched_setaffinity(0, [cores.get()])


def on_all_cores(function: Callable[[Any], Any], jobs: Iterable[Any]) -> dict[Any, Any]:
    """Each job's result. A model this small trains fastest with one process on each core."""
    context, jobs = multiprocessing.get_context("spawn"), list(jobs)
    cores, free = context.Queue(), os.sched_getaffinity(0)
    for core in free:
        cores.put(core)
    with concurrent.futures.ProcessPoolExecutor(len(free), context, _take_a_core, (cores,)) as pool:
        return dict(zip(jobs, pool.map(function, jobs), strict=True))


def spread(values: Any) -> str:
    """The mean and the standard deviation over seeds."""
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"
