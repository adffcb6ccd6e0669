"""Passing values between the three calls of one Pax train step, which Pax does not connect.

`update_states` needs the loss weight, which only `grad_fn` sees. It also works out the new weights,
which `apply_gradient` must return. Each value waits in a `Mailbox` on the Learner.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from flax.core import tracers

from paxclip.learners._stock.forward_state import ForwardState
from paxclip.optimizers._pax import Summed, Tree, call_stack

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Holds a value until it is read once, and only within the trace that posted it."""

    def __init__(self) -> None:
        self._letter: tuple[Any, T] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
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

    weight: jax.Array | None = None
    loss: jax.Array | None = None
    state: ForwardState | None = None
    """The variables that the forward pass updates, as they were before it."""
    updated_vars: dict[str, Tree] | None = None
    """The train step's own dictionary of their new values."""
    summed: Summed | None = None
    """The window, where `grad_fn` has added all its sub-batches."""
    knew_variables: bool = True
    """False where `grad_fn` could not tell FP8 scales from weights."""
    parts: Sequence[tuple[str, int | None]] = ()
    """The variable and the layer of each of that window's part norms."""

    def settled(self, **verdict: Any) -> dict[str, Tree]:
        """The values that these variables should get. `verdict` is as in `ForwardState.settle`."""
        if self.state is None or not self.updated_vars:
            return {}
        return self.state.settle(self.updated_vars, **verdict)

    def store(self, values: dict[str, Tree]) -> None:
        """Makes the train step store these values in place of those from the forward pass.

        This works because the step reads its dictionary only after `update_states`. Pax offers no
        other way to take back the statistics of a skipped sub-batch.
        """
        if self.updated_vars:
            self.updated_vars.update(values)


def take_forward(mailbox: Mailbox[Forward], *, is_needed: bool) -> Forward:
    """Returns what `grad_fn` left. Where it `is_needed` and missing, this raises."""
    is_stale, forward = mailbox.is_stale(), mailbox.take()
    if is_needed and is_stale:
        raise ValueError(
            "grad_fn and update_states are compiled apart, so update_states does not learn the "
            "loss weight or of dropped sub-batches: call both in one jit. To weigh all gradients "
            "equally, give exact=False."
        )
    if is_needed and forward is None and call_stack.train_step() is not None:
        raise ValueError(
            "This train step does not call learner.stochastic_gradient.grad_fn, so its gradient "
            "is neither weighted nor split into sub-batches: call it from your grad_fn. To take "
            "the gradient as it is, give exact=False."
        )
    return forward or Forward()


class NewWeights(NamedTuple):
    """The result of `apply_gradient`, which `update_states` has worked out already."""

    arguments: Tree
    """The variables and the updates for which it holds."""
    weights: Tree
    old_norm: jax.Array
    """The norm of the trained weights before this step."""

    def is_for(self, *arguments: Tree) -> bool:
        """Whether the caller has passed those very arrays on."""
        own, given = (list(map(id, jax.tree.leaves(each))) for each in (self.arguments, arguments))
        return own == given
