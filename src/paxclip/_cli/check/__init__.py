"""`paxclip check`: is this experiment's accumulation right?"""

import argparse
import contextlib
import dataclasses
import json
import math
import re
from typing import Any

import jax
import tqdm
from paxml.base_experiment import BaseExperiment
from paxml.parameterized_experiment import ParameterizedExperiment
from praxis import layers, pax_fiddle

from paxclip import learners, optimizers
from paxclip._cli import loading
from paxclip._cli.check import causes, compare, describe, mixin, probe
from paxclip.configs._learner_configs import is_a
from paxclip.learners._stock import sharding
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
_MORE_GROUPS = (
    r"\1 replicas cannot share. The experts' groups grow with the batch, so make the number of "
    r"groups in a sub-batch a multiple of \1, with num_groups"
)


def _fits(description: describe.Description, batch: Tree) -> bool:
    weights = sum(optimizer.num_weights for optimizer in description.optimizers)
    per_row = max(math.prod(leaf.shape[1:2]) for leaf in jax.tree.leaves(batch))
    inputs = per_row * description.effective_batch_rows
    return weights <= _MOST_WEIGHTS and weights * inputs <= _MOST_WEIGHTS_TIMES_INPUTS


def _lacks_guard(learner: learners.Learner) -> bool:
    """Whether it has neither a skip threshold nor the spike guard."""
    rules = learner._settings.rules
    return rules.max_norm is None and type(optimizers.skip_spikes()) not in map(type, rules.guards)


def _for_experts(warning: str, model: pax_fiddle.Config) -> str:
    """The plan sees only rows that stay together, and so asks for more rows."""
    stacks = (x for x in compare.configs_in(model) if is_a(x, layers.StackedTransformer))
    if not any(x.num_experts and x.moe_layers and not x.min_group_size for x in stacks):
        return warning
    return re.sub(r"(\d+) replicas cannot share\. Give each [^.]*", _MORE_GROUPS, warning)


def _joins(plan: optimizers.Explanation) -> list[str]:
    """Each place where rows are joined, once for all layers and operands."""
    places = (
        f"for {x.operation} at {x.line}{'' if x.is_needed else ', for outputs only'}"
        for x in plan.crossings
        if x.is_join and (x.is_needed or x.operation != "return")  # Outputs keep their rows anyway.
    )
    return list(dict.fromkeys(places))


def _findings(
    experiment: BaseExperiment, arguments: argparse.Namespace, said: list[str]
) -> dict[str, Any]:
    """Everything that `check` reports, as `--json` prints it. `said` gathers paxclip's warnings."""
    config, task, batch, hparams = built = loading.build(experiment)
    built.shapes()  # Raises what the launcher would.
    source = loading.train_input(experiment)
    description = describe.describe(built, source.cls.get_global_batch_size(source))
    learner, length = task.learners[0], description.batches_per_window
    accumulates = description.num_sub_batches > 1
    is_stock = not isinstance(learner, learners.Learner)
    notes, reading, result = list(said), probe.Reading(), None
    said.clear()
    if accumulates:
        reading = probe.read(config, task, hparams, batch, length, description.replica_axes)
    warnings = description.warnings + [_for_experts(warning, config.model) for warning in said]
    if any("and not once" in warning for warning in said):
        description = dataclasses.replace(description, replica_axes=())

    private = list(causes.of_privacy(learner.stochastic_gradient, length)) if length > 1 else []
    mismatches = list(causes.of_stock_optimizer(config.train.learner)) if is_stock else []
    mismatches += [*private, *causes.of_loss(reading, is_stock=is_stock)]
    wanted = arguments.run == "always" or (arguments.run == "auto" and _fits(description, batch))
    if wanted and accumulates and not (private or reading.refusal):
        by_sgd = compare.stepping_by_sgd(config, without_dropout=arguments.without_dropout)
        result = compare.compare(experiment, by_sgd, arguments.windows, length, reading.group_size)
    if isinstance(result, str):
        notes, result = [*notes, result], None
    elif result:
        if result.equal_sub_batches:
            warnings.append(_ALIKE)
        if result.matches and not result.uneven_weights:
            mismatches = [cause for cause in mismatches if cause is not causes.UNEVEN_PADDING]
        elif not result.matches and result.random:
            notes.append(_RANDOM)
        elif not result.matches:
            mismatches = mismatches or [causes.UNEXPLAINED]

    is_class = not isinstance(experiment, ParameterizedExperiment)
    fiddler_ignored = is_class and bool(arguments.fiddler)
    needs_mixin = fiddler_ignored or (is_class and is_stock)
    return dataclasses.asdict(description) | {
        "notes": notes,
        "warnings": [*warnings, _FIDDLER_IGNORED] if fiddler_ignored else warnings,
        "advice": [_ADD_GUARD] if accumulates and not is_stock and _lacks_guard(learner) else [],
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
            name, setting, weights = group["name"], group["setting"], group["num_weights"]
            lines.append(f"{kind} {name}: {setting}, {weights:,} weights")
            twins = [o for o in report["optimizers"] if o["variables"] == group["variables"]]
            if key == "clip_groups" and twins:
                lines.append(f"  the variables of optimizer {twins[0]['name']}")
            else:
                lines += [f"  {variable}" for variable in group["variables"]]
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
    with loading.quiet() as said, jax.default_matmul_precision("float32"):
        experiment = loading.load(arguments.config, arguments.fiddler, arguments.set)
        axes = sharding.mesh_sizes(loading.build_task(experiment.task()).model)
        # A layer may need the mesh's axes. Their sizes do not change what the model computes.
        with probe.mesh_of(dict.fromkeys(axes, 1)) if axes else contextlib.nullcontext():
            report = _findings(experiment, arguments, said)
    text = _text(report, arguments.run, is_verbose=arguments.verbose)
    print(json.dumps(report, indent=2) if arguments.json else text)
    return 1 if report["verdict"] == "mismatch" else 0
