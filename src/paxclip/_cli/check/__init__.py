"""`paxclip check`: is this experiment's accumulation right?"""

import argparse
import contextlib
import dataclasses
import json
import math
from typing import Any

import jax
import numpy as np
import tqdm
from paxml.base_experiment import BaseExperiment
from paxml.learners import Learner as PaxLearner
from paxml.parameterized_experiment import ParameterizedExperiment
from praxis.base_model import BaseModel

from paxclip import learners, optimizers
from paxclip._cli import loading
from paxclip._cli.check import causes, compare, describe, mixin, probe
from paxclip._cli.check.causes import Mismatch
from paxclip.optimizers._base.trees import Tree

# Above these, a comparison on one device takes too much memory or many minutes.
_MOST_WEIGHTS = 1e8
_MOST_WEIGHTS_TIMES_INPUTS = 5e11
_RANDOM = (
    "The model draws random numbers, and its sub-batches draw others than the big batch. The runs "
    "therefore agree only in distribution. --without-dropout turns dropout off."
)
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
_NO_ONE_EXCHANGE = "Exchange: for each sub-batch, over any axes that split its rows"
_NOT_ONCE = (
    "The gradient is exchanged over {} for each sub-batch, and not once, because the loss {}. To "
    "accept that, give replica_axis=()."
)
_UNEXPLAINED = Mismatch(
    "the learner",
    "the plan shows no cause, so the difference arises in the learner or in a row_wise function",
    "compare again without row_wise, and without a custom learner, stochastic_gradient or clipper",
)


def _after_running(mismatches: list[Mismatch], result: compare.Comparison) -> list[Mismatch]:
    """The causes, given those that the config and the plan show, and how the runs compare."""
    if not result.uneven_weights and result.matches:
        mismatches = [cause for cause in mismatches if cause is not causes.UNEVEN_PADDING]
    if mismatches or result.matches or result.random:
        return mismatches
    return [_UNEXPLAINED]


def _fits(description: describe.Description, batch: Tree) -> bool:
    weights = sum(optimizer.num_weights for optimizer in description.optimizers)
    per_row = max(math.prod(leaf.shape[1:2]) for leaf in jax.tree.leaves(batch))
    inputs = per_row * description.effective_batch_rows
    return weights <= _MOST_WEIGHTS and weights * inputs <= _MOST_WEIGHTS_TIMES_INPUTS


def _lacks_guard(learner: PaxLearner) -> bool:
    """Whether paxclip's learner has neither a skip threshold nor the spike guard."""
    if not isinstance(learner, learners.Learner):
        return False
    rules = learner._settings.rules
    return rules.max_norm is None and type(optimizers.skip_spikes()) not in map(type, rules.guards)


def _joins(plan: optimizers.Explanation) -> list[str]:
    """Each place where rows are joined, once for all layers and operands."""
    places = (
        f"for {x.operation} at {x.line}{'' if x.is_needed else ', for outputs only'}"
        for x in plan.crossings
        if x.is_join
    )
    return list(dict.fromkeys(places))


def findings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Everything that `check` reports, as `--json` prints it."""
    with loading.quiet() as notes:
        experiment = loading.load(arguments.config, arguments.fiddler, arguments.set)
        model = loading.build_task(experiment.task()).model
    with _mesh_of_one_device(model):
        return _findings(experiment, arguments, notes)


def _mesh_of_one_device(model: BaseModel) -> contextlib.AbstractContextManager[object]:
    """A layer may need the mesh's axes. Their sizes do not change what the model computes."""
    if model.mesh_shape is None:
        return contextlib.nullcontext()
    device = np.array(jax.local_devices()[0], ndmin=len(model.mesh_shape))
    return jax.sharding.Mesh(device, model.mesh_axis_names)


def _findings(
    experiment: BaseExperiment, arguments: argparse.Namespace, notes: list[str]
) -> dict[str, Any]:
    with loading.quiet() as of_building:
        config, task, batch, hparams = built = loading.build(experiment)
        built.shapes()  # Raises what the launcher would.
        source = loading.train_input(experiment)
        description = describe.describe(built, source.cls.get_global_batch_size(source))
    notes = list(dict.fromkeys(notes + of_building))
    learner, length = task.learners[0], description.batches_per_window
    accumulates = description.num_sub_batches > 1
    mismatches = list(causes.of_stock_optimizer(config.train.learner))
    private = list(causes.of_privacy(learner.stochastic_gradient, length)) if length > 1 else []
    reading, result = probe.Reading(), None
    wanted = arguments.run == "always" or (arguments.run == "auto" and _fits(description, batch))
    with loading.quiet() as said, jax.default_matmul_precision("float32"):
        if accumulates:
            reading = probe.read(config, task, hparams, batch, length, description.replica_axes)
        warnings = description.warnings + said
        if reading.why_not_once:
            warnings.append(_NOT_ONCE.format(description.replica_axes, reading.why_not_once))
            description = dataclasses.replace(description, replica_axes=())
        mismatches += private
        mismatches += causes.of_loss(reading, is_stock=not isinstance(learner, learners.Learner))
        if wanted and accumulates and not (private or reading.refusal):
            by_sgd = compare.stepping_by_sgd(config, without_dropout=arguments.without_dropout)
            sizes = {"windows": arguments.windows, "group_size": reading.group_size}
            try:
                result = compare.compare(experiment, by_sgd, length=length, **sizes)
            except compare.NothingToCompareError as error:
                notes.append(str(error))
    if result:
        mismatches = _after_running(mismatches, result)
        if result.equal_sub_batches:
            warnings.append(_ALIKE)
        if result.random and not result.matches:
            notes.append(_RANDOM)
    is_class = not isinstance(experiment, ParameterizedExperiment)
    fiddler_ignored = is_class and bool(arguments.fiddler)
    needs_mixin = fiddler_ignored or (is_class and not isinstance(learner, learners.Learner))
    return dataclasses.asdict(description) | {
        "notes": notes,
        "warnings": [*warnings, _FIDDLER_IGNORED] if fiddler_ignored else warnings,
        "advice": [_ADD_GUARD] if accumulates and _lacks_guard(learner) else [],
        "comparison": result and dataclasses.asdict(result),
        "plan": reading.plan and str(reading.plan),
        "tiles": list(map(str, reading.tiles)),
        "joins": reading.plan and _joins(reading.plan),
        "causes": {cause.name: cause.why for cause in mismatches},
        "remedies": {cause.name: cause.remedy for cause in mismatches},
        "mixin": mixin.source(experiment, accumulates=accumulates) if needs_mixin else None,
        "verdict": "mismatch" if mismatches else "match" if accumulates else "no accumulation",
    }


def _details(report: dict[str, Any]) -> list[str]:
    """The lists that grow with the model."""
    size = tqdm.tqdm.format_sizeof(report["accumulator_bytes_per_device"], "B")
    lines = [f"Accumulator: {size} per device"]
    for kind, key in (("Optimizer", "optimizers"), ("Clip group", "clip_groups")):
        for group in report[key]:
            lines.append(
                f"{kind} {group['name']}: {group['setting']}, {group['num_weights']:,} weights"
            )
            twins = [o for o in report["optimizers"] if o["variables"] == group["variables"]]
            if key == "clip_groups" and twins:
                lines.append(f"  the variables of optimizer {twins[0]['name']}")
            else:
                lines += [f"  {name}" for name in group["variables"]]
    return [*lines, f"Plan: {report['plan']}"] if report["plan"] else lines


def _text(report: dict[str, Any], run: str, *, is_verbose: bool) -> str:
    lines = [
        f"Learner: {report['learner']}",
        f"Accumulation: {report['mode']}, for {report['optimizer_steps']:,} optimizer steps",
        f"Effective batch: {report['effective_batch_rows']} rows = {report['num_sub_batches']} x "
        f"{report['sub_batch_rows']}, as the input is configured on this machine",
    ]
    if report["num_sub_batches"] > 1:
        axes = " and ".join(map(repr, report["replica_axes"]))
        lines.append(f"Exchange: once a window over {axes}" if axes else _NO_ONE_EXCHANGE)
    if is_verbose:
        lines += _details(report)
    elif report["plan"]:
        lines += [f"Rows are joined {join}" for join in report["joins"]] or ["No rows are joined."]
    lines += [] if is_verbose and report["plan"] else report["tiles"]
    lines += [f"Note: {note}" for note in report["notes"]]
    lines += [f"Warning: {warning}" for warning in report["warnings"]]
    lines += [f"Advice: {advice}" for advice in report["advice"]]
    if result := report["comparison"]:
        lines.append(
            f"Over {result['windows']} windows the step differs from the big batch's by at most "
            f"{result['difference']:.1e} of its norm (rounding allows {result['tolerance']:.1e}), "
            f"most in {result['variable']}"
        )
    elif report["num_sub_batches"] > 1:
        advice = "" if run == "always" else " --run always runs it beside the big batch."
        lines.append(f"Judged from the plan of the loss, without a run.{advice}")
    for cause, why in report["causes"].items():
        lines += [f"Cause, {cause}: {why}", f"  Remedy: {report['remedies'][cause]}"]
    if report["mixin"]:
        lines += ["To convert this class, paste this into a module and name it in --exp:", ""]
        lines.append(report["mixin"])
    condition = ", with the mixin" if _FIDDLER_IGNORED in report["warnings"] else ""
    return "\n".join([*lines, f"Verdict: {report['verdict']}{condition}"])


def run(arguments: argparse.Namespace) -> int:
    """Prints the findings. The status is 1 on a mismatch."""
    report = findings(arguments)
    text = _text(report, arguments.run, is_verbose=arguments.verbose)
    print(json.dumps(report, indent=2) if arguments.json else text)
    return 1 if report["verdict"] == "mismatch" else 0
