"""Running the core's trials on a Pax task, and giving Pax's remedy for what they find."""

from collections.abc import Sequence

from paxclip._cli import compare
from paxclip._cli.probe import Probe
from paxclip.learners import _mismatches
from paxclip.learners._mismatches import Mismatch
from paxclip.optimizers._pax import Tree, trials

RANDOM = Mismatch(*trials.RANDOM, "turn the draws off")
UNEVEN_PADDING = Mismatch(
    "uneven padding",
    "sub-batches with different token counts weigh equally",
    "convert the experiment to paxclip",
)
_PAXCLIP = "paxclip's Learner"
_REMEDIES = {
    "randomness": RANDOM.remedy,
    "summed loss": "divide the loss by the weight that it reports",
    "wrong weight": "return the number that the loss is divided by as the loss's weight",
    "several terms": _mismatches.several_terms("").remedy,
    "mixed examples": "if the loss looks at other examples, accumulate inside one step and give "
    "SubBatchGradient a combine or a group_size; if a layer does, replace it",
}


def cause(
    probe: Probe, variables: Tree, sub_batches: Sequence[Tree], *, weighs_equally: bool
) -> tuple[Mismatch | None, dict[str, float]]:
    """Returns why the raw gradients differ, if they do, and how far off each trial was."""

    def gradient(batch: Tree, seed: int) -> trials.Gradient:
        own = probe.gradient(variables, batch, seed)
        if weighs_equally:
            return trials.Gradient(own.values, 1.0, {_PAXCLIP: own.weight, **own.candidates})
        return own

    run = trials.Trials(gradient, compare.joined)
    if (found := run.cause(sub_batches)) is None:
        return None, run.results
    if run.better_weight == _PAXCLIP:
        return UNEVEN_PADDING, run.results
    named = run.better_weight and f"set weigh_by={run.better_weight!r} on paxclip's Learner"
    return Mismatch(*found, named or _REMEDIES[found.name]), run.results
