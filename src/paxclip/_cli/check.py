"""`paxclip check`: is this experiment's accumulation right?"""

import argparse
import dataclasses
import json
import math
from typing import Any

import jax
import tqdm
from paxml.parameterized_experiment import ParameterizedExperiment

from paxclip import learners, optimizers
from paxclip._cli import causes, compare, describe, loading, mixin, trials
from paxclip._cli.probe import Probe
from paxclip.configs import _convert, _guards, _learner_configs
from paxclip.learners._mismatches import Mismatch
from paxclip.learners._train_step import DP_GRADIENTS
from paxclip.optimizers._pax import Tree

# Above these, a comparison on one device takes too much memory or many minutes.
_MOST_WEIGHTS = 1e8
_MOST_WEIGHTS_TIMES_INPUTS = 5e11
_RANDOM = ("dropout", "random masking", "randomness")
_FIDDLER_IGNORED = (
    "The launcher ignores --fiddler under --exp, so it would run this class unchanged. These "
    "findings hold for the class with the mixin below."
)
_ALIKE = (
    "All sub-batches hold the same data, so the comparison cannot show a wrong weight or a layer "
    "that mixes examples. Give the experiment an input with varied, unevenly padded rows."
)
_ADD_GUARD = (
    "A clip bounds a step's length, but one huge sub-batch would still set its direction. Add "
    "the spike guard, with adopt(skip_spikes=True) or PAXCLIP_SKIP_SPIKES = True."
)
_OTHER_LOSS = Mismatch(
    "combine",
    "its gradient is not that of the model's own loss on the big batch",
    "make the two compute the same loss, from means with their true weights and from rows",
)
_UNEXPLAINED = Mismatch(
    "the learner",
    "the raw gradients agree, so the difference arises in the learner or in the model's state",
    "compare again without a custom learner, stochastic_gradient or clipper",
)


def _explain(
    compared: compare.Compared, shown: list[Mismatch]
) -> tuple[list[Mismatch], dict[str, float]]:
    """The causes of a difference that a run found, given those that the config has `shown`."""
    runner, found = compared.runner, [each for each in shown if each.is_fault]
    learner = runner.task.learners[0]
    if isinstance(learner.stochastic_gradient, DP_GRADIENTS):
        return found, {}
    is_stock = not isinstance(learner, learners.Learner)
    probe = Probe(runner.task, runner.hparams)
    cause, tried = trials.cause(probe, runner.start, compared.sub_batches, weighs_equally=is_stock)
    # The trials weigh each sub-batch by one number, and inside one step each term has its own.
    in_step = isinstance(learner.stochastic_gradient, learners.SubBatchGradient)
    unsure = ("mixed examples", "several terms") if in_step else ("mixed examples",)
    # Where the config names the layer behind what a trial found, that says more.
    if cause == trials.RANDOM:
        found += [each for each in shown if each.name in _RANDOM] or [cause]
        found += [trials.UNEVEN_PADDING] * (is_stock and compared.comparison.uneven_weights)
    elif cause is None:
        found += [each for each in shown if each.name in ("step counters", "unflagged counter")]
        found += [each for each in shown if each.name == "randomness" and runner.task.vn.vn_scale]
    elif getattr(learner.stochastic_gradient, "combine", None):
        found = found or [_OTHER_LOSS]
    elif not (found and cause.name in unsure):
        found.append(cause)
    return found, tried


def _fits(description: describe.Description, batch: Tree) -> bool:
    weights = sum(optimizer.num_weights for optimizer in description.optimizers)
    per_row = max(math.prod(leaf.shape[1:2]) for leaf in jax.tree.leaves(batch))
    inputs = per_row * description.effective_batch_rows
    return weights <= _MOST_WEIGHTS and weights * inputs <= _MOST_WEIGHTS_TIMES_INPUTS


def _lacks_guard(config: Any, learner: Any) -> bool:
    """Whether paxclip's learner has neither a skip threshold nor the spike guard."""
    if not isinstance(learner, learners.Learner) or learner._plan.rules.max_norm is not None:
        return False
    return not _guards.has(config.train.learner, optimizers.skip_spikes())


def findings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Everything that `check` reports, as `--json` prints it."""
    with loading.quiet() as notes:
        experiment = loading.load(arguments.config, arguments.fiddler, arguments.overrides)
        config = experiment.task()
        task = loading.build_task(config)
        batch = loading.input_shapes(experiment, task)
        if is_whole := _learner_configs.has_whole_windows(config.train.learner):
            source = loading.train_input(experiment)  # Both modes run the same compiled step.
            config = _convert.as_across_steps(config, source.cls.get_global_batch_size(source))
            task = loading.build_task(config)
        hparams = task.model.abstract_init_with_metadata(batch)
        task.create_train_state_unpadded_shapes(hparams)  # Raises what the launcher would.
        description = describe.describe(config, task, hparams, batch, is_whole=is_whole)
    accumulates = description.num_sub_batches > 1
    faults = list(causes.of_stock_optimizer(config.train.learner))
    found, result = [], None
    tried: dict[str, float] = {}
    wanted = arguments.run == "always" or (arguments.run == "auto" and _fits(description, batch))
    with loading.quiet(), jax.default_matmul_precision("float32"):
        shown = list(causes.of_model(config, task, hparams, batch)) if accumulates else []
        if wanted and accumulates:
            options = {"windows": arguments.windows, "without_dropout": arguments.without_dropout}
            try:
                compared = compare.compare(experiment, config, **options)
                result = compared.comparison
                description.warnings.extend([_ALIKE] * compared.has_equal_sub_batches())
            except compare.NothingToCompareError as error:
                notes.append(str(error))
        if arguments.without_dropout:
            shown = [each for each in shown if each.name != "dropout"]
        if result is None:
            found = [each for each in shown if each.is_fault]
        elif not result.matches:
            found, tried = _explain(compared, shown)
            found = found or [_UNEXPLAINED] * (not faults)

    found = faults + found
    names = {each.name for each in found}
    warnings = description.warnings + [str(each) for each in shown if each.name not in names]
    is_class = not isinstance(experiment, ParameterizedExperiment)
    fiddler_ignored = is_class and bool(arguments.fiddler)
    is_converted = isinstance(task.learners[0], learners.Learner) and not fiddler_ignored
    unproven = "not compared" if accumulates else "no accumulation"
    return dataclasses.asdict(description) | {
        "notes": [note for note in notes if note not in map(str, shown)],
        "warnings": warnings + [_FIDDLER_IGNORED] * fiddler_ignored,
        "advice": [_ADD_GUARD] * (accumulates and _lacks_guard(config, task.learners[0])),
        "comparison": result and dataclasses.asdict(result),
        "trials": tried,
        "causes": {each.name: each.why for each in found},
        "remedies": {each.name: each.remedy for each in found},
        "mixin": mixin.source(experiment, accumulates=accumulates)
        if is_class and not is_converted
        else None,
        "verdict": "mismatch" if found else "match" if result else unproven,
    }


def _text(found: dict[str, Any], run: str) -> str:
    size = tqdm.tqdm.format_sizeof(found["accumulator_bytes_per_device"], "B")
    lines = [
        f"Learner: {found['learner']}",
        f"Accumulation: {found['mode']}, for {found['optimizer_steps']:,} optimizer steps",
        f"Effective batch: {found['effective_batch_rows']} rows = {found['num_sub_batches']} x "
        f"{found['sub_batch_rows']}, as the input is configured on this machine",
        f"Accumulator: {size} per device",
    ]
    for kind, key in (("Optimizer", "optimizers"), ("Clip group", "clip_groups")):
        for each in found[key]:
            lines.append(
                f"{kind} {each['name']}: {each['setting']}, {each['num_weights']:,} weights"
            )
            twins = [o for o in found["optimizers"] if o["variables"] == each["variables"]]
            if key == "clip_groups" and twins:
                lines.append(f"  the variables of optimizer {twins[0]['name']}")
            else:
                lines += [f"  {name}" for name in each["variables"]]
    lines += [f"Note: {note}" for note in found["notes"]]
    lines += [f"Warning: {warning}" for warning in found["warnings"]]
    lines += [f"Advice: {advice}" for advice in found["advice"]]
    if result := found["comparison"]:
        lines.append(
            f"Over {result['windows']} windows the step differs from the big batch's by at most "
            f"{result['difference']:.1e} of its norm (rounding allows {result['tolerance']:.1e}), "
            f"most in {result['variable']}"
        )
    elif found["num_sub_batches"] > 1:
        advice = "" if run == "always" else " --run always runs it beside the big batch."
        lines.append(f"Judged from the config alone.{advice}")
    lines += [f"Trial, {trial}: off by {by:.1e}" for trial, by in found["trials"].items()]
    for cause, why in found["causes"].items():
        lines += [f"Cause, {cause}: {why}", f"  Remedy: {found['remedies'][cause]}"]
    if found["mixin"]:
        lines += ["To convert this class, paste this into a module and name it in --exp:", ""]
        lines.append(found["mixin"])
    condition = ", with the mixin" * (_FIDDLER_IGNORED in found["warnings"])
    return "\n".join([*lines, f"Verdict: {found['verdict']}{condition}"])


def run(arguments: argparse.Namespace) -> int:
    """Prints the findings. The status is 1 on a mismatch."""
    found = findings(arguments)
    print(json.dumps(found, indent=2) if arguments.json else _text(found, arguments.run))
    return int(found["verdict"] == "mismatch")
