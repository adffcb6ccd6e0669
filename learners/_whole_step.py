"""Taking the gradient of one Pax step's whole batch, which across steps is one sub-batch."""

import functools
from typing import Any

from paxclip.learners import _mismatches, _survey, _train_step
from paxclip.learners._forward_state import ForwardState
from paxclip.learners._handover import Forward
from paxclip.learners._plan import Mode, Plan
from paxclip.learners._train_step import GradCall
from paxclip.optimizers._pax import TrainStep


def run(
    gradient: Any, call: GradCall, plan: Plan, step: TrainStep | None
) -> tuple[Any, Forward | None]:
    """Runs the `grad_fn` of `gradient`'s class, and finds the weight of its result.

    Returns Pax's `((loss, aux), grads)`, and what `update_states` needs to know. There is nothing
    to know where the loss function is not Pax's.
    """
    weighing, watched = plan.weighing.under(step and step.task), call
    if plan.mode is Mode.ACROSS_STEPS:
        watched = _mismatches.watching_weight(call, weighing)
    with _survey.watching() as survey:
        (loss, aux), grads = watched.run(functools.partial(type(gradient).grad_fn, gradient))
    if (outputs := _train_step.outputs_of(aux)) is None:
        return ((loss, aux), grads), None
    # Weighing by the data would void DP-SGD's bound on what one example can change.
    is_private = isinstance(gradient, _train_step.DP_GRADIENTS)
    weight = None if is_private else weighing.weight(aux, survey)
    state = ForwardState.of(call)
    if plan.mode is Mode.ACROSS_STEPS:
        grads = _train_step.without_empty_replica(aux, grads)
        state = ForwardState.classified(call, step and step.hparams)
        found = _mismatches.of_pass(
            survey,
            state.variables,
            weighing,
            has_weight=weight is not None,
            variational_noise=bool(step and step.task.vn.vn_scale),
        )
        _mismatches.warn(found)
    forward = Forward(weight, outputs.loss, state, outputs.updated_vars)
    return ((loss, aux), grads), forward._replace(summary_keys=tuple(outputs.summaries))
