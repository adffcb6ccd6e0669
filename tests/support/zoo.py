"""Runs the zoo beside stock Pax on the big batch. As a script, it prints the table for the docs.

Give names on the command line to run only the entries that contain one of them.
"""

import functools
import os
import sys
import warnings
from typing import NamedTuple

if __name__ == "__main__":
    os.environ |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}

import fiddle as fdl
import jax
import numpy as np
from absl import flags, logging
from praxis import optimizers as praxis
from praxis import pax_fiddle
from zoo_models import ZOO

from paxclip import configs
from paxclip._cli import loading
from paxclip._cli.check import compare, probe
from paxclip.learners._stock.train_step import Batches

K, WINDOWS, TOLERANCE, DRAWS = 4, 2, 1e-5, 256
MODES = ("whole_windows", "in_step", "across_steps")


class Result(NamedTuple):
    distance: float | None
    """From the big batch's step, in the worse window. `None` where the run is refused."""
    said: list[str]
    """The refusal, or the warnings."""
    tolerance: float = TOLERANCE


def with_praxis_accumulator(config):
    config = config.clone()
    plain = config.train.learner.optimizer
    config.train.learner.optimizer = pax_fiddle.Config(
        praxis.ShardedStaticAccumulator,
        optimizer_tpl=pax_fiddle.Config(praxis.ShardedSgd),
        num_sub_batches=K,
        **fdl.ordered_arguments(plain),
    )
    return config


def with_paxclip(config, mode, **options):
    experiment = pax_fiddle.Config(configs.Experiment, task=config.clone())
    configs.adopt(experiment, num_sub_batches=K, mode=mode, **options)
    return experiment.task


def run(entry, contenders=(*MODES, "praxis"), **options):
    """The result of each contender.

    The entry's task describes one batch. Inside one step that is the big batch, as in stock Pax.
    """
    config = compare.stepping_by_sgd(entry.task())
    whole = compare.for_more_rows(config, K)
    data = [entry.batch(seed) for seed in range(WINDOWS)]
    big = compare.Runner(whole, data[0])
    first = big.state

    def steps(runner, windows, draws):
        """Each window's steps, of which a random model makes many, each with its own key."""
        return [np.array([flat(runner.window(x)[0]) for _ in range(draws)]) for x in windows]

    @functools.cache
    def expected(draws):
        big.state = first
        found = steps(big, [[batch] for batch in data], draws)
        assert all(each.any() for each in found)
        return found, state_of(big)

    def contend(name):
        own = with_praxis_accumulator(config) if name == "praxis" else None
        own = own or with_paxclip(whole if name == "in_step" else config, name, **options)
        size = entry.group_size
        parts = [[dealt(batch, size, i) for i in range(K)] for batch in data]
        windows = {
            "in_step": [[x] for x in data],
            "whole_windows": [[Batches(tuple(x))] for x in parts],
        }
        if name == "whole_windows":
            task = loading.build_task(own)
            reading = probe.read(own, task, big.hparams, parts[0][0], K)
            assert reading.refusal or reading.group_size == size, reading
        runner = compare.Runner(own, data[0] if name == "in_step" else parts[0][0], big.start)
        draws = DRAWS if entry.is_random and name not in windows else 1
        found, (wanted, state) = steps(runner, windows.get(name, parts), draws), expected(draws)
        pairs = list(zip(found, wanted, strict=True))
        distance = max(compare.distance([a.mean(0)], [b.mean(0)]) for a, b in pairs)
        if name != "praxis" and draws == 1 and flat(state).size:
            np.testing.assert_allclose(flat(state_of(runner)), flat(state), rtol=1e-4, atol=1e-6)
        # Two means of independent draws are this far apart on average.
        noise = max(
            np.sqrt(2 * b.var(0).sum() / draws) / np.linalg.norm(b.mean(0)) for _, b in pairs
        )
        return distance, TOLERANCE + 1.25 * noise

    def result(name):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                distance, tolerance = contend(name)
            except ValueError as error:
                return Result(None, [str(error)])
        said = [str(each.message) for each in caught]
        return Result(distance, [each for each in said if each.startswith("paxclip")], tolerance)

    return {name: result(name) for name in contenders}


def dealt(batch, group_size, index):
    """One of K batches that take turns to make up this one."""
    return jax.tree.map(lambda x: x[np.arange(len(x)) // group_size % K == index], batch)


def flat(tree):
    return np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(tree))])


def state_of(runner):
    return jax.device_get(runner.state.mdl_vars.get("non_trainable", {}))


def faults(entry, results):
    """What is wrong with an entry's results."""
    for mode in results.keys() & MODES:
        distance, said, tolerance = results[mode]
        if refusal := entry.refusal(mode):
            if distance is not None or refusal not in said[0]:
                yield f"{mode} is not refused for {refusal!r}: {said}"
        elif said:
            yield f"{mode} says {said}"
        elif not distance <= tolerance:
            yield f"{mode} is off by {distance:.1e}, where {tolerance:.1e} is allowed"


def main(wanted):
    flags.FLAGS.mark_as_parsed()
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    print("| Experiment | Whole windows | Inside one step | Across steps | Praxis's accumulator |")
    print("|---|---|---|---|---|")
    failed = False
    for name, entry in ZOO.items():
        if wanted and not any(part in name for part in wanted):
            continue
        results = run(entry, **entry.options)
        distances = [results[column].distance for column in (*MODES, "praxis")]
        cells = ["refused" if each is None else f"{each:.1e}" for each in distances]
        print("|", " | ".join([name, *cells]), "|", flush=True)
        for fault in faults(entry, results):
            failed = True
            print(f"FAILED: {name}: {fault}", file=sys.stderr)
        jax.clear_caches()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
