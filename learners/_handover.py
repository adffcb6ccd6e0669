"""What the parts of one Pax train step must share, though Pax passes it to none of them.

`update_states` is not given the loss weight, nor `grad_fn` the optimizer state. Everything that
works around that is in this module.
"""

import copy
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax.core import tracers
from paxml import sgf, train_states
from praxis import base_layer

from paxclip.learners._forward_state import Variable
from paxclip.optimizers import _praxis, _trees
from paxclip.optimizers._state import StageState
from paxclip.optimizers._trees import Tree

T = TypeVar("T")
DP_GRADIENTS = (sgf.DpSgdStochasticGradient, sgf.PercoreClippedDpSgdGradient)


class Mailbox(Generic[T]):
    """Holds a value until it is read once, and only within the trace that posted it."""

    def __init__(self) -> None:
        self._letter: tuple[Any, T] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, ()

    def post(self, value: T) -> None:
        """Replaces what is held."""
        self._letter = (_current_trace(), value)

    def is_stale(self) -> bool:
        """Whether it holds a value from another trace."""
        return self._letter is not None and not _is_current(self._letter[0])

    def take(self) -> T | None:
        """The value, unless there is none or it is left over from another trace."""
        letter, self._letter = self._letter, None
        return letter[1] if letter and _is_current(letter[0]) else None


def _current_trace() -> Any:
    return tracers.current_trace()


def _is_current(trace: Any) -> bool:
    current = _current_trace()
    # On JAX 0.4.26 the traces of two jits compare equal, so only their identity tells them apart.
    return bool(trace.main is current.main if hasattr(trace, "main") else trace == current)


class Forward(NamedTuple):
    """What `grad_fn` leaves for `update_states`."""

    weight: jax.Array | None = None
    loss: jax.Array | None = None
    updated_vars: dict[str, Tree] | None = None
    """The trainer stores this dictionary's values after `update_states`, which may replace them."""
    old_vars: dict[str, Tree] | None = None
    variables: dict[str, Variable] | None = None
    """The role of each of `old_vars`."""
    ledger: StageState | None = None
    """Set where the sub-batches were judged and summed within `grad_fn`."""
    section_norms: dict[str, jax.Array] | None = None


class TrainStep(NamedTuple):
    """Arguments of the running `train_step_single_learner`."""

    task: Any
    opt_state: Tree
    var_weight_hparams: Tree


def enclosing_step() -> TrainStep | None:
    """The train step among the callers, if there is one."""
    for frame in _praxis.callers():
        if {"jax_task", "states", "var_weight_hparams"} <= set(frame.f_code.co_varnames):
            found = frame.f_locals
            if isinstance(states := found.get("states"), train_states.TrainState):
                return TrainStep(
                    found["jax_task"], states.opt_states[0], found["var_weight_hparams"]
                )
    return None


def _runs_other_program() -> bool:
    programs = [modules for modules in _praxis.calling_classes() if "paxml.programs" in modules]
    return bool(programs) and not any("paxclip.learners._program" in each for each in programs)


def warn_unless_supervised() -> None:
    """Warns where a train program is running that will never look at `stop_after`'s alarm."""
    if _runs_other_program():
        _praxis.warn(
            "stop_after cannot stop this run, because its train program is not "
            "paxclip.learners.TrainProgram: use paxclip.configs.Experiment, or the adopt fiddler."
        )


def warn_of_bypass() -> None:
    """Warns where a train step took its gradient without the learner's `stochastic_gradient`."""
    if enclosing_step() is not None:
        _praxis.warn(
            "this train step does not call learner.stochastic_gradient.grad_fn, so its gradient "
            "is neither weighted nor split into sub-batches: call it from your grad_fn."
        )


def warn_of_two_traces() -> None:
    """Warns that what `grad_fn` left cannot reach `update_states`."""
    _praxis.warn(
        "grad_fn and update_states are compiled apart, so update_states does not learn the loss "
        "weight or of dropped sub-batches, and weighs all gradients equally: call both in one jit."
    )


def warn_unless_summaries_are_merged() -> None:
    """Warns where Pax's own train program will average summaries over skipped sub-batches."""
    step = enclosing_step()
    if step and step.task.train.summary_accumulate_interval_steps and _runs_other_program():
        _praxis.warn(
            "with summary_accumulate_interval_steps, this train program averages running counts "
            "and the losses of skipped sub-batches: use paxclip.configs.Experiment, adopt or "
            "PaxclipMixin, or return paxclip.learners.TrainProgram from train_programs()."
        )


def warn_unless_warm_start_is_fitted(length: int) -> None:
    """Warns where Pax's own task loads the step of a run whose steps counted something else."""
    step = enclosing_step()
    if step is None or "paxclip.configs._task" in {c.__module__ for c in type(step.task).__mro__}:
        return
    for rules in (step.task.train.init_from_checkpoint_rules or {}).values():
        source = getattr(rules.task_p.train.learner.optimizer, "num_sub_batches", 1)
        if rules.load_step and source != length:
            _praxis.warn(
                f"load_step takes the step of a run with {source} of Pax's steps in an optimizer "
                f"step, and this one has {length}: use paxclip.configs.Task, which rescales it."
            )


def with_grad_fn(gradient: Any, grad_fn: Callable[..., Any]) -> Any:
    """A copy of `gradient`, and not a wrapper, because the trainer tests its class."""
    gradient = copy.copy(gradient)
    gradient.grad_fn = _Bound(grad_fn, gradient)
    return gradient


class _Bound(NamedTuple):
    function: Callable[..., Any]
    gradient: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.gradient, *args, **kwargs)


def has_trainer_layout(aux: Any) -> bool:
    """Whether `aux` comes from Pax's own loss function, as opposed to a custom trainer's."""
    info = getattr(aux, "aux_info", None)
    return isinstance(info, tuple) and len(info) >= 6 and isinstance(info[2], dict)


def without_empty_replica(aux: Any, grads: Tree) -> Tree:
    """Under pmap, zeroes the gradient of a replica that holds only padding. It may be 0 / 0."""
    if not base_layer.is_running_under_pmap() or aux.loss_weight is None:
        return grads
    kept = [jnp.where(aux.loss_weight == 0, 0, leaf) for leaf in _trees.gradients(grads)]
    return _trees.with_gradients(grads, kept)
