"""Accumulation across calls: one sub-batch a call, and one optimizer step a window."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import known_norms, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Guard, as_guards
from paxclip.optimizers._window.accumulator import (
    Accumulator,
    SubBatch,
    Window,
    empty_buffer,
    refilled,
)
from paxclip.optimizers._window.ledger import Ledger
from paxclip.optimizers._window.meter import Meter, stacked_by
from paxclip.optimizers._window.rules import Rules

_NEAR_LOSS_WEIGHT = {"weight", "weights", "loss_weights", "sample_weight"}


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    ledger: StageState
    """The accumulator's scalars and its guards' records."""
    buffer: Tree
    """The window's mean so far, or the last updates once it has ended. `()` where none is kept."""
    inner: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class _Adapter:
    """Gives the accumulator optax's `init` and `update`."""

    accumulator: Accumulator
    inner: optax.GradientTransformationExtraArgs

    def init(self, params: Tree) -> AccumulateState:
        buffer = () if self.accumulator.rules.length == 1 else empty_buffer(params)
        state = AccumulateState(self.accumulator.init(params), buffer, self.inner.init(params))
        if Ledger.find(state.inner):
            raise ValueError(
                "accumulate() is nested in accumulate(), which would lose the weights: use one, "
                "with the product of the lengths."
            )
        Ledger.find(state)  # This fails early where two stages have one name.
        return state

    def update(
        self,
        updates: Tree,
        state: AccumulateState,
        params: Tree = None,
        *,
        loss_weight: Any = None,
        loss: Any = None,
        flush: Any = False,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulateState]:
        if loss_weight is None and (near := _NEAR_LOSS_WEIGHT.intersection(extra_args)):
            warnings.warn(
                f"paxclip: {min(near)}= goes to the inner optimizer, and sub-batches weigh "
                "equally: write loss_weight= to weigh them, or add loss_weight=1 if this is meant.",
                stacklevel=2,
            )

        def run_inner(mean: Tree, inner: Tree, params: Tree) -> Any:
            with known_norms.offering(trees.gradients(mean), closed.known):
                return self.inner.update(mean, inner, params, **extra_args)

        window, sub_batch = Window(state.ledger, state.buffer), SubBatch(updates, loss_weight, loss)
        window, _ = self.accumulator.add(window, sub_batch, flush=flush)
        closed = self.accumulator.close(window, flush=flush)
        applied = self.accumulator.apply(closed, run_inner, state.inner, params, like=updates)
        buffer = refilled(state.buffer, applied)
        return applied.updates, AccumulateState(closed.state, buffer, applied.inner)


def accumulate(
    inner: optax.GradientTransformation,
    *,
    num_sub_batches: int | Callable[[jax.Array], Any],
    on_anomaly: str = "replace",
    max_sub_batch_norm: float | None = None,
    guard: Guard | Sequence[Guard] | None = None,
    stacked: Sequence[str] = (),
    sharded_over: Tree = None,
    name: str = "accumulate",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once a window, on the weighted mean of the window's gradients.

    >>> tx = accumulate(optax.sgd(1.0), num_sub_batches=2)
    >>> _, state = tx.update(jnp.array(8.0), tx.init(jnp.array(0.0)), loss_weight=1)
    >>> float(tx.update(jnp.array(0.0), state, loss_weight=3)[0])
    -2.0

    A window is the `num_sub_batches` sub-batches that make one optimizer step. The result's
    `update` takes the gradient of one sub-batch's mean loss, and returns zeros until the window
    ends. It takes three keywords. `loss_weight` is the number that the loss is a mean over, and
    defaults to 1. `loss` is the loss itself, for guards. `flush=True` ends the window with this
    sub-batch. Any other keyword goes to `inner`, from the call that ends the window.

    Args:
        inner: Any optax optimizer. The clip goes inside it.
        num_sub_batches: The window's length, or a function from optimizer steps to it. At the
            constant 1 nothing is summed, and anomalies are still skipped.
        on_anomaly: `"replace"` takes another sub-batch in a bad one's place, `"drop"` averages
            the rest, and `"skip_window"` gives up the window.
        max_sub_batch_norm: A norm at or above this is an anomaly, as NaN and infinity are.
        guard: A `Guard`, or a list of them.
        stacked: Regular expressions for the variables whose first dimension counts layers, so
            that guards can tell the layers apart.
        sharded_over: As in `global_norm`.
        name: The prefix of this stage's metrics.

    Returns:
        An optax transformation.

    Raises:
        TypeError: `inner` is no optimizer, or `guard` is no guard.
        ValueError: Another argument is not valid. `init` also raises it where `inner` holds an
            `accumulate`, or where two stages have one name.
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner={inner!r} is not valid: give an optimizer, such as optax.sgd(0.1).")
    rules = Rules(
        length=num_sub_batches,
        on_anomaly=on_anomaly,
        max_norm=max_sub_batch_norm,
        guards=as_guards(guard),
        name=name,
    )
    meter = Meter(layer_rank=stacked_by(stacked), sharded_over=sharded_over)
    adapter = _Adapter(Accumulator(rules=rules, meter=meter), optax.with_extra_args_support(inner))
    return optax.GradientTransformationExtraArgs(adapter.init, adapter.update)


def flush(
    tx: optax.GradientTransformationExtraArgs, state: Tree, params: Tree, **extra_args: Any
) -> tuple[Tree, optax.OptState]:
    """Makes an optimizer step on a part-filled window. An empty window is left as it is.

    Args:
        tx: The result of `accumulate`, or a chain that holds it.
        state: Its state.
        params: The weights.
        **extra_args: Keywords for the inner optimizer.

    Returns:
        The updates and the next state, as from `tx.update`.
    """
    nothing = jax.tree.map(jnp.zeros_like, params)
    updates, state = tx.update(nothing, state, params, loss_weight=0, flush=True, **extra_args)
    return updates, state


def has_stepped(state: optax.OptState, *, name: str = "accumulate") -> jax.Array:
    """Tells whether the last call of `update` made an optimizer step.

    Args:
        state: An optimizer's state, or any tree that holds one.
        name: The `name` that `accumulate` was given.

    Returns:
        A boolean scalar.

    Raises:
        ValueError: The state holds no accumulator of that name.
    """
    ledgers = Ledger.find(state)
    if name not in ledgers:
        raise ValueError(
            f"The state has no accumulate() stage named {name!r}: it has {list(ledgers)}."
        )
    return ledgers[name].stepped
