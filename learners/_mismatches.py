"""The reasons, known before anything runs, for which a window can differ from the big batch."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
from praxis import layers

from paxclip.learners import _terms, _train_step, _weighing
from paxclip.learners._forward_state import Role, Variable
from paxclip.learners._outline import Outline
from paxclip.learners._own_combine import OwnCombine
from paxclip.learners._survey import Mixing, Survey
from paxclip.learners._train_step import GradCall
from paxclip.optimizers._pax import programs, trees

_USE_IN_STEP = "accumulate inside one step (mode='in_step'), which is exact for it"


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A cause of a difference from the big batch, and what to do about it."""

    name: str
    why: str
    remedy: str
    is_fault: bool = True
    """False where the run may well be right: it is random, or the model must be asked."""

    def __str__(self) -> str:
        return f"{self.name}: {self.why}. {self.remedy[0].upper()}{self.remedy[1:]}."


class MismatchWarning(UserWarning):
    """Carries a `Mismatch`, so that `paxclip check` can report it."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(mismatch)
        self.mismatch = mismatch

    def __str__(self) -> str:
        return f"paxclip: {self.mismatch}"


def warn(mismatches: Iterable[Mismatch]) -> None:
    """Tells the user of each."""
    for mismatch in mismatches:
        warnings.warn(MismatchWarning(mismatch), stacklevel=2)


def _some(names: Iterable[str]) -> str:
    return trees.listing([name or "the model" for name in dict.fromkeys(names)], 2)


def several_terms(why: str, *, is_fault: bool = True) -> Mismatch:
    """A loss whose terms are divided by different numbers."""
    return Mismatch(
        "several terms",
        why,
        "accumulate inside one step (mode='in_step'), where each key of a MultiLossAggregator and "
        "each auxiliary loss of a Praxis language model has its own weight, and where "
        "SubBatchGradient's combine takes any other loss",
        is_fault,
    )


def of_weight(
    survey: Survey, weighing: _weighing.Weighing, *, has_weight: bool, outline: Outline | None
) -> Iterator[Mismatch]:
    """Why no one weight fits the loss. A user who has set `weigh_by` has answered these."""
    loss = outline and outline.loss
    if weighing.weigh_by is not None or isinstance(loss, OwnCombine):
        return
    if outline and outline.guessed:
        yield Mismatch(
            "several terms",
            f"{_some(outline.guessed)} weighs the same in every sub-batch, which is right only for "
            "a mean over a fixed number, such as the rows",
            "if it is a mean over tokens, give their count to add_aux_loss as the weight",
            is_fault=False,
        )
    if not (has_weight or loss):
        yield several_terms("the task's loss has no single weight, so sub-batches weigh equally")
        return
    by_positions = weighing.divides_by_positions(survey)
    # Across steps, the warning about a mixture of experts covers its balance loss.
    expected = _terms.LIKE_CROSS_ENTROPY + (_terms.BALANCE_LOSS,) * (by_positions or not outline)
    exact = outline.terms if outline else ()
    terms = [n for n in survey.aux_losses if not n.endswith(expected) and n not in exact]
    if by_positions and survey.has_entropy_loss and not loss:
        yield several_terms("the entropy loss is divided by tokens, and the rest by positions")
    elif terms and not set(_weighing.CROSS_ENTROPY).issuperset(weighing.loss_keys() or [""]):
        why = f"{_some(terms)} gets the loss's weight, which is wrong if it has another divisor"
        yield several_terms(why, is_fault=False)
    if survey.positions is not None and weighing.praxis_model(survey) is None:
        yield Mismatch(
            "wrong weight",
            "GShardSharedEmbeddingSoftmax divides by rows times length, and this model's own "
            "compute_loss may report its count of tokens as the weight",
            "set the Learner's weigh_by to what the loss is divided by, such as 'equal' or "
            "'total_loss.weight'",
            is_fault=False,
        )
    if by_positions and _train_step.num_replicas() > 1 and not loss:
        yield Mismatch(
            "wrong weight",
            "under pmap Pax weighs replicas by their tokens, though GShardSharedEmbeddingSoftmax "
            "divides by rows times length",
            "run on a mesh, or set use_tgt_labels_size_as_loss_denominator=False",
        )


_RATIO = Mismatch(
    "ratio",
    "the loss's weight depends on the trained variables, so the sub-batches' gradients do not "
    "average to the big batch's",
    "accumulate inside one step, and divide the two sums in SubBatchGradient's combine",
)


def watching_weight(call: GradCall, weighing: _weighing.Weighing) -> GradCall:
    """Returns a call that warns if the loss's weight turns out to have a gradient."""

    def loss_fn(*args: Any) -> Any:
        loss, aux = call.loss_fn(*args)
        if _train_step.outputs_of(aux) is not None and weighing.weigh_by is None:
            scalars = _weighing.scalars_of(aux)
            for key in scalars.keys() & set(weighing.loss_keys()):
                programs.if_differentiated(scalars[key][1], lambda: warn([_RATIO]))
        return loss, aux

    return call._replace(loss_fn=loss_fn)


_MIXING = {
    Mixing.BATCH_NORM: Mismatch(
        "batch norm",
        "{} normalizes by the statistics of a sub-batch",
        "use GroupNorm or LayerNorm, or keep sub-batches large enough for good statistics",
    ),
    Mixing.EXPERTS: Mismatch(
        "mixture of experts",
        "{} takes its experts' capacity and its balance loss over groups of a sub-batch's tokens, "
        "and that loss is a second term with a divisor of its own",
        "accumulate inside one step (mode='in_step'), which is exact for a layer that gets the "
        "sub-batch's own rows, as it does outside a pipeline",
    ),
    Mixing.ACTIVATION_SCALE: Mismatch(
        "quantized activations",
        "{} takes one scale for all the examples of a sub-batch",
        "set act_params.per_channel=True",
    ),
    Mixing.FP8: Mismatch(
        "FP8",
        "{} scales by maxima over sub-batches, so it can round differently, and across steps its "
        "history counts sub-batches",
        "expect differences of the size of FP8's rounding, and prefer mode='in_step'",
    ),
    Mixing.ONLINE_FIT: Mismatch(
        "mixed examples",
        "{} fits its components to one sub-batch at a time",
        "keep sub-batches large enough for a good fit",
    ),
}


def of_layers(survey: Survey, outline: Outline | None) -> Iterator[Mismatch]:
    """The layers in which one example's result depends on the others in its batch."""
    for mixing, paths in survey.mixing.items():
        if mixing is Mixing.EXPERTS and outline:
            paths = [path for path in paths if not survey.routing[path].rows_in_group(outline.rows)]
            yield from _of_groups(outline)
        if paths:
            yield dataclasses.replace(_MIXING[mixing], why=_MIXING[mixing].why.format(_some(paths)))


def _of_groups(outline: Outline) -> Iterator[Mismatch]:
    """Says which big batch is matched, where it is not that of the same config."""
    for path, routing in outline.survey.routing.items():
        own, whole = routing.group_tokens(), routing.group_tokens(outline.passes)
        if routing.rows_in_group(outline.rows) and own != whole:
            groups = math.prod(routing.shape) * outline.passes // own
            yield Mismatch(
                "expert groups",
                f"{path} routes groups of {own} tokens, so the run matches the big batch with "
                f"num_groups={groups}; with num_groups={routing.num_groups}, as configured, its "
                f"groups would have {whole} tokens, and another capacity",
                "nothing else differs; to give both the same groups, set a large num_groups, and "
                "the group's tokens as min_group_size",
                is_fault=False,
            )
            return


def of_randomness(survey: Survey, variational_noise: bool = False) -> Iterator[Mismatch]:
    """The random draws, which differ between a big batch and its sub-batches."""
    kinds = {
        "dropout": (layers.Dropout, layers.StochasticResidual, nn.Dropout),
        "random masking": layers.MaskedLmDataAugmenter,
        "randomness": nn.Module,
    }
    remedies = {
        "dropout": "run `paxclip check` with --without-dropout",
        "random masking": "supply masked_ids and masked_pos in the input, and leave "
        "force_mask_generation off",
        "randomness": "turn the draws off",
    }
    left = survey.random
    for name, kind in kinds.items():
        paths = [path for path in left if issubclass(survey.classes[path], kind)]
        left = [path for path in left if path not in paths]
        paths += ["the task's variational noise"] * (variational_noise and name == "randomness")
        if paths:
            yield Mismatch(
                name,
                f"{_some(paths)} draws anew for each sub-batch, so the run does not repeat the "
                "big batch's draws",
                f"training needs no change; to compare step by step, {remedies[name]}",
                is_fault=False,
            )


def of_state(
    variables: dict[str, Variable], survey: Survey, *, across_steps: bool
) -> Iterator[Mismatch]:
    """The non-trainable variables that do not move as they would under the big batch."""

    def names_of(*roles: Role, read: bool) -> list[str]:
        return [n for n, v in variables.items() if v.role in roles and v.feeds_loss == read]

    # Batch norm has a warning of its own, which covers its statistics.
    statistics = names_of(Role.AVERAGE, read=False) * (Mixing.BATCH_NORM not in survey.mixing)
    if names := names_of(Role.RUNNING, read=True):
        yield Mismatch(
            "moving state",
            f"the loss reads {_some(names)}, which every sub-batch changes",
            f"give it REQUIRES_MEAN_SYNC or REQUIRES_SUM_SYNC, and {_USE_IN_STEP}",
        )
    elif across_steps and (names := names_of(Role.TOTAL, Role.AVERAGE, read=True)):
        why = f"the loss reads {_some(names)}, which changes within a window"
        yield Mismatch("moving state", why, _USE_IN_STEP)
    elif across_steps and statistics:
        why = f"{_some(statistics)} follows the big batch's only roughly; the gradient is exact"
        yield Mismatch("running statistics", why, _USE_IN_STEP, is_fault=False)
    counters = {name: v for name, v in variables.items() if v.counts_up}
    if pipelined := [name for name in counters if _is_pipelined(name, survey)]:
        yield Mismatch(
            "pipelined counter",
            f"{_some(pipelined)} moves with each of the pipeline's microbatches, and those of a "
            "sub-batch are not those of the big batch",
            "keep the count outside the pipeline, and pass it in",
            is_fault=any(counters[name].feeds_loss for name in pipelined),
        )
    guesses = [n for n, v in counters.items() if not (v.has_flag or _is_stock(n, survey))]
    if guesses:
        yield Mismatch(
            "unflagged counter",
            f"{_some(guesses)} is taken to count steps, so it moves once per optimizer step",
            "give it REQUIRES_MEAN_SYNC if it does, or REQUIRES_SUM_SYNC if it counts examples",
            is_fault=False,
        )


def _is_pipelined(variable: str, survey: Survey) -> bool:
    path = variable.partition("/")[2]
    kinds = survey.classes.items()
    pipelines = [own for own, cls in kinds if issubclass(cls, layers.LayerwiseShardablePipelined)]
    return any(path.startswith(f"{pipeline}/") for pipeline in pipelines)


def _is_stock(variable: str, survey: Survey) -> bool:
    """Whether one of Praxis's own layers holds the variable. Their unflagged ones count steps."""
    owner = survey.classes.get("/".join(variable.split("/")[1:-1]), object)
    return owner.__module__.startswith("praxis.")


def of_pass(
    survey: Survey,
    variables: dict[str, Variable],
    weighing: _weighing.Weighing,
    *,
    has_weight: bool,
    outline: Outline | None = None,
    variational_noise: bool = False,
) -> Iterator[Mismatch]:
    """All that one traced forward pass shows. Inside one step there is an `outline`."""
    yield from of_weight(survey, weighing, has_weight=has_weight, outline=outline)
    yield from of_layers(survey, outline)
    yield from of_state(variables, survey, across_steps=outline is None)
    yield from of_randomness(survey, variational_noise)
