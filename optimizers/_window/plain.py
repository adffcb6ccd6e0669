"""The window of `exact=False`: the weighted mean of the sub-batches' own gradients.

The core and Pax both come here. They differ in how they take one sub-batch's gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import dtypes, exchange, kernels, memory, placement, trees
from paxclip.optimizers._base.in_place import Layer
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._window.accumulator import empty_buffer
from paxclip.optimizers._window.loop import Loop, Measured, Summed
from paxclip.optimizers._window.reducers import Reducer

_Carry = tuple[Arrays, StageState, Tree]
"""XLA combines all-reduces in this order. With the mean first, gradients share one, as do norms."""


class Pass(NamedTuple):
    """One replica's rows of one sub-batch, taken for a batch of their own."""

    loss: jax.Array
    weight: jax.Array
    outputs: Tree
    mutable: Tree
    gradient: Callable[[jax.Array | None], Tree]
    """Returns the gradient of the loss times a factor, or for `None` that of the loss itself.

    The loss is scaled and not its gradient, because the backward pass of a loss that gathers its
    weights, or averages over the replicas, mixes the replicas' terms.
    """


class Added(NamedTuple):
    """A window that has not been closed."""

    summed: Summed
    weights: jax.Array
    """This replica's, for each sub-batch."""
    outputs: Tree
    """Those of the passes, stacked in the same way."""
    next_values: list[jax.Array]
    """Those of the overwritten leaves."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainWindow:
    """`weights` gives the gradient its shapes, and `scale` is the loss scale, if there is one."""

    loop: Loop
    weights: Tree
    overwritten: Overwritten
    axes: Axes
    """Those over which the replicas are still to be weighed, and need keys of their own."""
    scale: jax.Array | None = None
    moved_on: Callable[[jax.Array, Tree, Tree], Tree] = dtypes.select
    """Maps whether a pass is kept, and the mutable state after and before it, to the next one."""

    def __call__(
        self,
        run: Callable[[Tree, jax.Array | None, Tree], Pass],
        batch: Arrays,
        *,
        state: StageState,
        key: jax.Array | None,
        mutable: Tree,
        dims: Sequence[int],
    ) -> Added:
        """Adds up `run(rows, key, mutable)`. Each pass sees the state of the last kept one.

        It adds each gradient without waiting for its verdict, so that no whole gradient is in
        memory beside the mean. Verdicts do not depend on the mean, so two attempts are the most.
        """
        loop = self.loop

        def one_pass(index: jax.Array, mutable: Tree) -> Pass:
            folded = None if key is None else jax.random.fold_in(key, index)
            rows = loop.sub_batch(batch, index, dims)
            return run(rows, exchange.own_key(folded, self.axes), mutable)

        def culprits(summed: Summed) -> jax.Array:
            return jnp.where(summed.was_added & ~summed.kept, summed.causes, 0)

        attempt = functools.partial(self._attempt, one_pass, state, mutable)
        runs_once = loop.length == 1 or jax.config.values["jax_disable_jit"]
        if runs_once or (program := loop.traced(attempt)).has_effects:
            summed = attempt(None)  # An effect must not happen twice.
        else:
            summed = loop.settled(program, None if loop.discards_anomalous_windows else culprits)
        weights, outputs, next_values = summed.outputs
        reducer = Reducer(summed.kept, self.axes)
        return Added(summed, weights, outputs, [reducer.by("max", x, weights) for x in next_values])

    def _attempt(
        self,
        one_pass: Callable[[jax.Array, Tree], Pass],
        state: StageState,
        mutable: Tree,
        rejected: jax.Array | None,
    ) -> Summed:
        """Adds the sub-batches while it measures them, but for those that `rejected` gives a cause.

        Without `rejected`, each is judged first.
        """
        loop, accumulator, is_hopeful = self.loop, self.loop.accumulator, rejected is not None
        known = jnp.zeros(loop.length, jnp.int32) if rejected is None else rejected
        state, is_repeated = loop.reopened(state)
        describer, first_number = loop.describer(self.weights), loop.number(state)

        def turn(carry: _Carry, index: jax.Array) -> tuple[_Carry, Tree]:
            mean, state, before = carry
            done = one_pass(index, before)
            grads, next_values, weight, loss = self._weighed(done)
            terms = dict(enumerate(trees.gradients(grads)))
            layer = Layer(dict.fromkeys(terms, ()))
            norms = describer.norms([describer(terms, layer, first_number + index)])
            measured = Measured(norms, jnp.asarray(weight), jnp.asarray(loss))
            state, verdict = loop.admit(
                state, grads, measured, known[index], is_repeated[index], is_own_loss=True
            )
            mean = trees.gradients(accumulator.blend(mean, grads, verdict, hopeful=is_hopeful))
            after = dtypes.fit(self.moved_on(verdict.share.kept, done.mutable, before), before)
            outputs = (done.weight, done.outputs, next_values)
            return (mean, state, after), kernels.for_stacking((measured, verdict, outputs), index)

        buffer = accumulator.constrain(empty_buffer(memory.on_device(self.weights)))
        zeros = placement.make_varying(trees.gradients(buffer), loop.axes)

        def scan(first: Tree) -> Summed:
            last, stacked = jax.lax.scan(turn, (zeros, state, first), jnp.arange(loop.length))
            (mean, judged, mutable), (measured, verdicts, outputs) = last, stacked
            summed = loop.summed(judged, mean, known, measured, verdicts)
            return summed._replace(mutable=mutable, outputs=outputs)

        return dtypes.widening(scan, placement.make_varying(mutable, loop.axes))

    def _weighed(self, done: Pass) -> tuple[Tree, Arrays, jax.Array, jax.Array]:
        """This replica's partial gradient and next values, and all replicas' weight and loss."""
        loss, weight, factor = done.loss, done.weight, self.scale
        if self.axes:
            weight = exchange.total_weight(done.weight, self.axes)
            fraction = exchange.fraction(done.weight, weight, self.axes)
            loss = exchange.averaged(loss, fraction, self.axes)
            factor = fraction if factor is None else factor * fraction
        grads = done.gradient(factor)
        next_values, grads = self.overwritten.picked(grads), self.overwritten.hidden(grads)
        if self.scale is not None:
            leaves = [trees.widen(leaf) / self.scale for leaf in trees.gradients(grads)]
            grads = trees.with_gradients(grads, leaves)
        if self.axes:
            grads = exchange.without_empty(grads, done.weight == 0)
        return grads, next_values, weight, loss
