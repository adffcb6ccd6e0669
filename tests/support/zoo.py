"""Runs the zoo beside stock Pax on the big batch. As a script, it prints the table for the docs.

Give names on the command line to run only the entries that contain one of them.
"""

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
from paxclip._cli import compare

K, WINDOWS, TOLERANCE = 4, 2, 1e-5
DRAWS, RANDOM = 256, ("dropout", "random masking")
MODES = ("across_steps", "in_step")


class Result(NamedTuple):
    distance: float | None
    """From the big batch's step, in the worse window. `None` where the run is refused."""
    causes: set[str]
    """What the learner warned of."""
    state: dict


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


def with_paxclip(config, mode):
    experiment = pax_fiddle.Config(configs.Experiment, task=config.clone())
    configs.adopt(experiment, num_sub_batches=K, mode=mode)
    return experiment.task


def run(entry, contenders=(*MODES, "praxis")):
    """The result of each contender, and of "big batch"."""
    config = compare.stepping_by_sgd(entry.task())
    batches = [entry.batch(seed) for seed in range(WINDOWS)]
    big = compare.Runner(compare.with_more_groups(config, K), batches[0])

    def step(runner, calls):
        """Each window has its own random keys, so a random model's step is a mean over many."""
        draws = [runner.window(calls)[0] for _ in range(DRAWS if entry.cause in RANDOM else 1)]
        return [np.mean(each, axis=0) for each in zip(*draws, strict=True)]

    steps = [step(big, [batch]) for batch in batches]
    assert all(np.linalg.norm(np.concatenate(each, axis=None)) > 0 for each in steps)

    def contend(name):
        def calls(batch):
            split = [jax.tree.map(lambda x, i=i: x[i::K], batch) for i in range(K)]
            return [batch] if name == "in_step" else split

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                own = with_praxis_accumulator(config) if name == "praxis" else None
                own = own or with_paxclip(config, name)
            except ValueError as error:
                assert entry.cause in str(error)  # noqa: PT017
                return Result(None, {entry.cause}, {})
            runner = compare.Runner(own, calls(batches[0])[0], big.start)
            found = [step(runner, calls(batch)) for batch in batches]
        said = [str(each.message).split(": ") for each in caught]
        causes = {words[1] for words in said if words[0] == "paxclip"}
        return Result(max(map(compare.distance, found, steps)), causes, state_of(runner))

    return {name: contend(name) for name in contenders} | {"big batch": state_of(big)}


def state_of(runner):
    return jax.device_get(runner.state.mdl_vars.get("non_trainable", {}))


def faults(entry, results):
    """What is wrong with an entry's results."""
    for mode in MODES:
        ours, stock = results[mode], results.get("praxis")
        cause = entry.cause_in(mode)
        if ours.causes != {cause} - {None}:
            yield f"{mode} warns of {ours.causes or 'nothing'}, and should of {cause}"
        if ours.distance is None or ours.distance <= TOLERANCE:
            continue
        if not ours.causes or cause != entry.cause:
            yield f"{mode} is off by {ours.distance:.1e}, and does not say so"
        if stock and stock.distance < ours.distance - TOLERANCE:
            yield f"{mode} is further off than Praxis's accumulator"


def main(wanted):
    flags.FLAGS.mark_as_parsed()
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    print("| Experiment | Across steps | Inside one step | Praxis's accumulator | Warning |")
    print("|---|---|---|---|---|")
    failed = False
    for name, entry in ZOO.items():
        if wanted and not any(part in name for part in wanted):
            continue
        results = run(entry)
        distances = [results[column].distance for column in (*MODES, "praxis")]
        cells = ["refused" if each is None else f"{each:.1e}" for each in distances]
        across, inside = (", ".join(sorted(results[mode].causes)) for mode in MODES)
        warned = across if across == inside else f"{across}; inside one step, {inside or 'none'}"
        print("|", " | ".join([name, *cells, warned]), "|", flush=True)
        for fault in faults(entry, results):
            failed = True
            print(f"FAILED: {name}: {fault}", file=sys.stderr)
        jax.clear_caches()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
