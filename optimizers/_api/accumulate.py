"""Accumulation across calls: one sub-batch a call, and one optimizer step a window."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from paxclip.optimizers._api import extra_args
from paxclip.optimizers._api.frameworks import models
from paxclip.optimizers._base import flags, kinds, placement, stages, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Guard
from paxclip.optimizers._norms import known_norms
from paxclip.optimizers._window.accumulator import (
    Accumulator,
    Closed,
    SubBatch,
    Update,
    Window,
    empty_buffer,
    refilled,
)
from paxclip.optimizers._window.ledger import Ledger
from paxclip.optimizers._window.meter import Meter, stacked_by
from paxclip.optimizers._window.verdicts import Rules


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    ledger: StageState
    """The accumulator's scalars and its guards' records."""
    buffer: Tree
    """The window's mean so far, or `()` where none is kept. Between windows nothing reads it."""
    inner: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Gives the accumulator optax's `init` and `update`. The adapter itself is the `update`."""

    accumulator: Accumulator
    inner: optax.GradientTransformationExtraArgs
    overwritten: Overwritten

    __name__ = "update"

    def init(self, params: Tree) -> AccumulateState:
        params = placement.plain(models.weights_of(params))
        self.overwritten.check(params)
        buffer = () if self.accumulator.rules.length == 1 else empty_buffer(params)
        state = AccumulateState(self.accumulator.init(params), buffer, self.inner.init(params))
        extra_args.check_inner(state.inner)
        if Ledger.find(state.inner):
            raise ValueError(
                "accumulate() is nested in accumulate(), which would lose the weights: use one, "
                "with the product of the lengths."
            )
        Ledger.find(state)  # This fails early where two stages have one name.
        return state

    @flags.standard()
    def __call__(
        self, updates: Tree, state: AccumulateState, params: Tree = None, **extra_args: Tree
    ) -> tuple[Tree, AccumulateState]:
        typed = models.weights_of(params)
        closed, run_inner = self._enter(updates, state, **extra_args)
        applied = self.accumulator.apply(
            closed, run_inner, state.inner, placement.plain(typed), like=updates
        )
        buffer = refilled(state.buffer, applied.buffer)
        updates = placement.reduced_like(applied.updates, typed)
        return updates, AccumulateState(closed.state, buffer, applied.inner)

    def advance(
        self, grads: Tree, state: AccumulateState, weights: Tree, /, **extra_args: Tree
    ) -> tuple[Tree, AccumulateState]:
        """Like `update`, but returns the next weights."""
        closed, run_inner = self._enter(grads, state, **extra_args)

        def step(mean: Tree, inner: Tree, weights: Tree) -> tuple[Tree, Tree]:
            updates, inner = run_inner(mean, inner, weights)
            return inner, models.updated(weights, updates)

        inner, new = self.accumulator.advance(
            closed, step, state.inner, placement.plain(weights), like=grads
        )
        buffer = refilled(state.buffer, trees.gradients(closed.mean))
        return placement.reduced_like(new, weights), AccumulateState(closed.state, buffer, inner)

    def _enter(
        self,
        updates: Tree,
        state: AccumulateState,
        /,
        *,
        loss_weight: ArrayLike | None = None,
        loss: ArrayLike | None = None,
        flush: jax.Array | bool = False,
        overflow: jax.Array | bool = False,
        **given: Tree,
    ) -> tuple[Closed, Update]:
        """Adds a sub-batch. Returns the decision on its window, and the step to make if any."""
        accumulator, rules = self.accumulator, self.accumulator.rules
        kinds.check_gradient(updates)
        if loss is not None:
            given["loss"] = loss
        if rules.length != 1:
            extra_args.warn(given)

        sub_batch = SubBatch(updates, loss_weight, extra_args.loss_in(given))
        window = Window(state.ledger, state.buffer)
        window, _ = accumulator.add(window, sub_batch, flush=flush, overflowed=overflow)
        if overflow is not False:
            window = window._replace(state=rules.given_up(window.state, jnp.asarray(overflow)))
        closed = accumulator.close(window, flush=flush | overflow, clippers=state.inner)
        window_loss = rules.ledger(closed.state).loss
        is_bare_flush = flush is True and isinstance(loss_weight, int) and loss_weight == 0

        def run_inner(mean: Tree, inner: Tree, params: Tree) -> Tree:
            keywords = extra_args.of_window(given, updates, window_loss, mean)
            offered = {"loss": keywords.pop("loss")} if "loss" in keywords else {}
            if is_bare_flush:
                offered |= {name: window_loss for name in ("loss", "value") if name not in keywords}
            leaves, names = trees.gradients(mean), trees.names(mean)
            offer = known_norms.Offer(leaves, closed.known, names, self.overwritten)
            with known_norms.offering(offer):
                update = functools.partial(self.inner.update, mean, inner, params)
                if loss_weight is None:
                    extra_args.require_use(
                        lambda **tried: extra_args.call(update, tried, offered), keywords
                    )
                return extra_args.call(update, keywords, offered)

        return closed, run_inner


def accumulate(
    inner: optax.GradientTransformation,
    *,
    num_sub_batches: int | Callable[[jax.Array], jax.Array | int],
    on_anomaly: str = "replace",
    max_sub_batch_norm: float | None = None,
    guard: Guard | Sequence[Guard] | None = None,
    stacked: Sequence[str] = (),
    sharded_over: Tree = None,
    overwritten: Sequence[str] = (),
    name: str = "accumulate",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once a window, on the weighted mean of the window's gradients.

    >>> tx = accumulate(optax.sgd(1.0), num_sub_batches=2)
    >>> _, state = tx.update(jnp.array(8.0), tx.init(jnp.array(0.0)), loss_weight=1)
    >>> float(tx.update(jnp.array(0.0), state, loss_weight=3)[0])
    -2.0

    A window is the `num_sub_batches` sub-batches that make one optimizer step. The result's
    `update` takes the gradient of one sub-batch's mean loss, and returns zeros until the window
    ends. `apply_gradients` does the same faster, and returns the weights. Both take these keywords:

    - `loss_weight` is the number that the loss is a mean over, and defaults to 1.
    - `loss`, or `value` as optax calls it, is the loss itself. Guards see it, and `inner` gets the
      kept sub-batches' weighted mean under the same name.
    - `flush=True` ends the window with this sub-batch.
    - `overflow=True` says that the gradient overflowed under a loss scale. The window then ends at
      once, with no step and no anomaly.
    - Any other keyword goes to `inner`, from the call that ends the window. Without
      `loss_weight`, a number that `inner` does not read is refused as a misspelling of it.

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
        overwritten: Regular expressions for the leaves whose gradient is their next value, beyond
            Flax's FP8 collection. `inner` gets their maximum over the kept sub-batches. They are
            in no norm, and the clippers in `inner` leave them as they are.
        name: The prefix of this stage's metrics.

    Returns:
        An optax transformation.

    Raises:
        TypeError: `inner` is no optimizer, or `guard` is no guard. `update` also raises it where a
            leaf of the gradient is no dense array of numbers.
        ValueError: Another argument is not valid. `init` also raises it where `inner` holds an
            `accumulate`, `optax.lookahead` or DP-SGD, or where two stages that are no clippers
            have one name.
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner={inner!r} is not valid: give an optimizer, such as optax.sgd(0.1).")
    rules = Rules(
        length=num_sub_batches,
        on_anomaly=on_anomaly,
        max_norm=max_sub_batch_norm,
        guards=guard,
        name=name,
    )
    picked = Overwritten(overwritten)
    meter = Meter(layer_rank=stacked_by(stacked), sharded_over=sharded_over, overwritten=picked)
    accumulator = Accumulator(rules=rules, meter=meter)
    adapter = Adapter(accumulator, optax.with_extra_args_support(inner), picked)
    return optax.GradientTransformationExtraArgs(adapter.init, adapter)


def metrics(state: optax.OptState) -> dict[str, jax.Array]:
    """Reads what the clippers, guards and accumulators last measured.

    This reads the state and never the gradient. It works inside and outside `jit`. Where clippers
    share a name, the second is reported as `<name>_2`, and so on.

    Args:
        state: An optimizer's state, or any tree that holds one, such as an `nnx.Optimizer`.

    Returns:
        A dictionary from `"<stage name>/<metric>"` to a scalar.

    Raises:
        ValueError: Two stages that are no clippers have one name.
    """
    values = stages.metrics(state)
    for name, ledger in Ledger.find(state).items():
        values |= {f"{name}/loss": ledger.loss, f"{name}/weight": ledger.weight}
    return values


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
