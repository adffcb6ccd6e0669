"""The one hand-over for all that Pax's train step does not pass on.

Pax calls `grad_fn`, `update_states` and `apply_gradient`, and connects them by the gradient and the
updates alone. Whatever else one of them works out waits for the next in the Learner's `Handover`.
Nor does Pax show `grad_fn` the optimizer's state, which `train_step` reads from the call stack.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from flax.core import tracers
from paxml import executors, programs, trainer_lib
from paxml.tasks_lib import SingleTask
from praxis import base_layer

from paxclip.learners._stock.forward_state import ForwardState, placed
from paxclip.learners._stock.train_step import Outputs
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import call_stack, roles
from paxclip.optimizers._window.loop import Summed

_ARGUMENTS = ("jax_task", "states", "var_weight_hparams")
T = TypeVar("T")


class Mailbox(Generic[T]):
    """Holds a value until it is read once, and only within the trace that posted it."""

    def __init__(self) -> None:
        self._letter: tuple[object, T] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Mailbox, ()

    def post(self, value: T) -> None:
        """Replaces what is held."""
        self._letter = (tracers.current_trace(), value)

    def is_stale(self) -> bool:
        """Whether it holds a value from another trace."""
        return self._letter is not None and not _is_current(self._letter[0])

    def take(self) -> T | None:
        """The value, unless there is none or it is left over from another trace."""
        letter, self._letter = self._letter, None
        return letter[1] if letter and _is_current(letter[0]) else None


def _is_current(trace: Any) -> bool:
    current = tracers.current_trace()
    # On JAX 0.4.26 the traces of two jits compare equal, so only their identity tells them apart.
    return bool(trace.main is current.main if hasattr(trace, "main") else trace == current)


class Forward(NamedTuple):
    """What `grad_fn` leaves for `update_states`."""

    outputs: Outputs | None = None
    """Their `updated_vars` is the train step's own dictionary."""
    state: ForwardState | None = None
    """The variables that the forward pass updates, as they were before it."""
    weight: jax.Array | None = None
    summed: Summed | None = None
    """The window, where `grad_fn` has added all its sub-batches."""
    knew_variables: bool = True
    """False where `grad_fn` could not tell FP8 scales from weights."""
    parts: Sequence[tuple[str, int | None]] = ()
    """The variable and the layer of each of that window's part norms."""

    def fp8(self, grads: Tree, hparams: Tree) -> Tree:
        """The next FP8 scales, which Pax passes among the gradients."""
        scales = roles.only_fp8(grads, hparams)
        if jax.tree.leaves(scales) and not self.knew_variables:
            raise ValueError(
                "This train step hides which variables are FP8 scales, so SubBatchGradient has "
                "averaged them: use paxml.trainer_lib.train_step_single_learner."
            )
        return scales

    def settle(self, variables: Tree, is_kept: jax.Array, stepped: jax.Array, calls: int) -> Tree:
        """Makes the train step store the settled values. Returns `variables` as the EMA needs them.

        This works because the step reads its dictionary only after `update_states`. Pax offers no
        other way to take back the statistics of a skipped sub-batch.
        """
        if not (self.state and self.outputs and self.outputs.updated_vars):
            return variables
        values = self.state.settle(self.outputs.updated_vars, is_kept, stepped, calls)
        self.outputs.updated_vars.update(values)
        return placed({k: v for k, v in values.items() if k == base_layer.NON_TRAINABLE}, variables)


class NewWeights(NamedTuple):
    """The result of `apply_gradient`, which `update_states` has worked out already."""

    arguments: Tree
    """The variables and the updates for which it holds."""
    weights: Tree
    old_norm: jax.Array
    """The norm of the trained weights before this step."""

    def is_for(self, *arguments: Tree) -> bool:
        """Whether the caller has passed those very arrays on."""
        held, given = (list(map(id, jax.tree.leaves(tree))) for tree in (self.arguments, arguments))
        return held == given


class Handover:
    """A Learner's mailboxes, in the order in which one step fills them."""

    def __init__(self) -> None:
        self.forward: Mailbox[Forward] = Mailbox()
        self.new_weights: Mailbox[NewWeights] = Mailbox()
        self.report: Mailbox[Any] = Mailbox()
        self.is_report_wanted = False
        """Whether paxclip's train program runs the step, and takes the report."""

    def take_forward(self, *, is_needed: bool) -> Forward:
        """Returns what `grad_fn` left. Where it `is_needed` and missing, this raises."""
        is_stale, forward = self.forward.is_stale(), self.forward.take()
        if is_needed and is_stale:
            raise ValueError(
                "grad_fn and update_states are compiled apart, so update_states does not learn the "
                "loss weight or of dropped sub-batches: call both in one jit. To weigh all "
                "gradients equally, give exact=False."
            )
        if is_needed and forward is None and train_step() is not None:
            raise ValueError(
                "This train step does not call learner.stochastic_gradient.grad_fn, so its "
                "gradient is neither weighted nor split into sub-batches: call it from your "
                "grad_fn. To take the gradient as it is, give exact=False."
            )
        return forward or Forward()


class TrainStep(NamedTuple):
    """The arguments of the train step that is running."""

    task: SingleTask
    opt_state: Tree
    hparams: Tree
    """Pax's description of every variable."""
    program: programs.Program | None
    """The launcher's train program, or `None` outside the launcher."""


def train_step() -> TrainStep | None:
    """Finds Pax's train step among the callers, or a user's that names its arguments alike."""
    paxs = getattr(inspect.unwrap(trainer_lib.train_step_single_learner), "__code__", None)
    for frame in call_stack.frames():
        code = frame.f_code
        if set(_ARGUMENTS) <= {*code.co_varnames, *code.co_cellvars}:
            task, states, hparams = map(frame.f_locals.get, _ARGUMENTS)
            if states is not None and hasattr(states, "opt_states"):
                # Auto-sharding traces the step while the executor is set up.
                executor = call_stack.caller(executors.DefaultExecutor)
                waiting = getattr(executor, "_train_program", None)
                program = call_stack.caller(programs.Program) or waiting
                return TrainStep(task, states.opt_states[0], hparams, program)
        if code is paxs:
            raise RuntimeError(
                f"This Pax's train_step_single_learner lacks one of the arguments {_ARGUMENTS}, "
                "which paxclip reads: use Pax 1.4.0."
            )
    return None
