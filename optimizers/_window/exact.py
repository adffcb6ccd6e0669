"""A window whose gradient is that of a split loss, on the rows of its sound sub-batches.

Each attempt runs the plan's passes, the last of them in the accumulator's loop. If that rejects a
sub-batch, the window is run again without it. Every attempt starts from the same state, so guards
and counters see each sub-batch once.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, placement, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Cause
from paxclip.optimizers._split import report
from paxclip.optimizers._split.cuts import interleaved
from paxclip.optimizers._split.run.passes import Passes
from paxclip.optimizers._split.run.pieces import State
from paxclip.optimizers._split.steps import Join
from paxclip.optimizers._window import blame, replicas
from paxclip.optimizers._window.accumulator import SubBatch, Term
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.reducers import Reducer
from paxclip.optimizers._window.sizing import LOSS, Sizing


class Stacked(NamedTuple):
    """What each sub-batch leaves behind."""

    weight: jax.Array
    """This replica's own."""
    own: list[jax.Array]
    """The outputs that were asked for, as the sub-batch alone gives them."""
    pieces: list[jax.Array]
    partials: list[jax.Array]
    """Those that are not summed."""
    next_values: list[jax.Array]
    flaws: jax.Array
    """The anomaly in its results of each pass, in the order of the passes."""


class Finished(NamedTuple):
    """A window that holds the big batch's gradient, and has not been closed."""

    summed: Summed
    outputs: list[Any]
    """All of the loss's. One that the plan keeps apart has this replica's rows."""
    fraction: Any
    """How much this replica's outputs count for."""
    next_values: list[jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactWindow:
    """The first of the `inputs` are the leaves of `weights`, as this replica sees them."""

    loop: Loop
    passes: Passes
    sizing: Sizing
    inputs: Sequence[Any]
    weights: Tree
    overwritten: Overwritten
    scale: jax.Array | None
    common: Sequence[Any]
    """The inputs on which the replicas must agree."""
    by_sub_batch: Sequence[int]
    """The outputs that are also wanted for each sub-batch alone."""

    def __call__(self, state: StageState) -> Finished:
        """Adds up the sub-batches' terms, and the gradient that passes through no total."""
        loop, rules = self.loop, self.loop.accumulator.rules
        if self.passes.plan.obstacle and rules.on_anomaly == "drop":
            loop = loop.with_rules(on_anomaly="skip_window")
        # Where no verdict depends on another, a window that is given up needs no second look.
        is_final = self.sizing.is_plain and loop.discards_anomalous_windows

        def culprits(done: tuple[Summed, Any]) -> Any:
            causes = blame.culprits(done[0], done[0].outputs.flaws, done[1], self.sizing.is_plain)
            return causes * ((causes != 0) & ((causes != done[0].causes) | (not is_final))).any()

        program = loop.traced(lambda rejected: self._attempt(loop, state, rejected))
        return self._finish(loop.settled(program, culprits if rules.skips else None)[0])

    def explanation(self) -> report.Explanation:
        """The plan in words."""
        return report.explanation(self.passes.plan, self.passes.count(self.sizing.read))

    @property
    def _axes(self) -> placement.Axes:
        return self.loop.axes

    @property
    def _has_direct_terms(self) -> bool:
        """Where rows are joined, much of the model may run whole. Guards must see its gradient."""
        return bool(self.passes.plan.joins())

    def _attempt(self, loop: Loop, state: StageState, rejected: jax.Array) -> tuple[Summed, Any]:
        """Returns the window, and whether its loss is finite."""
        passes, piece_program, kept = self.passes, self.passes.piece_program, rejected == 0
        count, sound = kept.sum() * 1.0, jnp.argmax(kept)
        read = self.sizing.early.union(
            piece_program.reads([LOSS]).crossings if self._has_direct_terms else ()
        )
        start = State(self.inputs, {}, count / loop.length)
        known = passes.gathered(start, passes.early(read), kept)
        fraction, scale = self.sizing.fraction(known, sound), self._scale
        before, after = self._cotangent(fraction)
        at_end = passes.end_cotangents(known, [before], sound)
        at_end = {s: replicas.without_empty(x * after, fraction == 0) for s, x in at_end.items()}
        slopes, sizes = passes.cotangents(known, at_end, kept)
        # Under a loss scale, what goes wrong on the way back is an overflow.
        sizes = sizes if self.scale is None else []
        of_end = passes.of_all_replicas([each / scale for each in at_end.values()])
        direct = self._direct(known, fraction, sound) if self._has_direct_terms else {}

        def one_pass(index: jax.Array, _: Tree) -> SubBatch:
            pulled = passes.pull(known, index)
            window = dict(zip(at_end, of_end, strict=True))
            own = self.sizing.own(known, index, pulled.partials, window, count)
            # A loss scale is meant for a gradient of the sub-batch's own size.
            gain = None if self.scale is None else self.scale * own.factor
            scaled = {s: x * own.factor.astype(x.dtype) for s, x in slopes.items()}
            found = enumerate(pulled.back(slopes if gain is None else scaled))
            leaves = [self._term(at, each, gain) for at, each in found]
            for at, whole in direct.items():
                leaves[at] = leaves[at] + jnp.where(self._is_next[at], whole, whole / count).astype(
                    whole.dtype
                )
            grads = trees.with_gradients(self.weights, leaves)
            if self.sizing.apart:
                grads = replicas.without_empty(grads, own.replica_weight == 0)
            sums, stacks = passes.by_kind(pulled.partials)
            alone = self.sizing.alone(known, pulled.partials, 1)
            outputs = Stacked(
                weight=own.replica_weight,
                own=piece_program.end(alone, self.by_sub_batch, index),
                pieces=pulled.outputs,
                partials=stacks,
                next_values=self.overwritten.picked(grads),
                flaws=blame.flaws(
                    passes.plan, pulled.partials, [x[index] for x in sizes], self._axes
                ),
            )
            return SubBatch(
                grads=self.overwritten.hidden(grads),
                weight=own.weight,
                loss=own.loss,
                outputs=outputs,
                sums=sums,
                term=Term(kept[index], own.factor),
            )

        sums, _ = passes.by_kind(
            dict(
                zip(
                    piece_program.crossings,
                    piece_program.known(start, piece_program.crossings),
                    strict=True,
                )
            )
        )
        summed = loop.attempt(one_pass, rejected, params=self.weights, state=state, sums=sums)
        return summed, jnp.isfinite(self._ended(summed)[2]) | (summed.weight == 0)

    @functools.cached_property
    def _is_next(self) -> list[bool]:
        return self.overwritten.flags(self.weights)

    @property
    def _scale(self) -> Any:
        return 1 if self.scale is None else self.scale

    def _cotangent(self, fraction: Any) -> tuple[Any, Any]:
        """That of the loss, and a factor for what comes back from its end.

        Replicas that share a batch all run the same end, where a custom derivative may clip.
        """
        return (fraction * self._scale, 1) if self.sizing.apart else (self._scale, fraction)

    def _term(self, at: int, grad: Any, scale: Any) -> Any:
        """This replica's unscaled term of one leaf's gradient."""
        term = self.loop.placed.term(at, grad)
        return term if scale is None or self._is_next[at] else trees.widen(term) / scale

    def _direct(self, state: State, fraction: Any, index: Any) -> dict[int, Any]:
        before, after = self._cotangent(fraction)
        found = self.passes.direct(state, [before], index)
        terms = [self._term(at, each, self.scale) for at, each in found.items()]
        terms = [x if self._is_next[at] else x * after for at, x in zip(found, terms, strict=True)]
        return dict(zip(found, replicas.without_empty(terms, fraction == 0), strict=True))

    def _ended(self, summed: Summed) -> tuple[State, Any, jax.Array]:
        """The state with all totals, this replica's fraction, and the loss.

        Where there will be no step, the totals hold all sub-batches, so that a NaN shows.
        """
        passes, ledger = self.passes, self.loop.accumulator.rules.ledger(summed.state)
        kept = summed.was_added | (ledger.weight == 0) | ledger.spoiled
        crossings, stacks = passes.piece_program.crossings, summed.outputs.partials
        totals = passes.merged(crossings, summed.sums, stacks, kept)
        totals |= {
            s: x
            for s, x in passes.merged(crossings, summed.sums, stacks).items()
            if isinstance(s, Join)
        }
        state = State(self.inputs, totals, kept.sum() / self.loop.length)
        fraction = self.sizing.fraction(state, jnp.argmax(kept))
        loss = trees.widen(passes.piece_program.end(state, [LOSS], jnp.argmax(kept))[0])
        return state, fraction, self.averaged(loss, fraction)

    def averaged(self, value: jax.Array, fraction: Any) -> jax.Array:
        """The replicas' mean of a float."""
        if not self._axes:
            return value
        term = jnp.where(fraction != 0, trees.widen(value) * fraction, 0)
        total: jax.Array = exchange.total(term, self._axes)
        return total.astype(value.dtype)

    def _finish(self, summed: Summed) -> Finished:
        piece_program, rules, stacked = (
            self.passes.piece_program,
            self.loop.accumulator.rules,
            summed.outputs,
        )
        (state, fraction, loss), sound = self._ended(summed), jnp.argmax(summed.was_added)
        piece_program.side_effects(state)
        body = piece_program.plan.body
        whole = [at for at, cut in enumerate(body.results) if not cut]
        outputs = dict(zip(whole, piece_program.end(state, whole, sound), strict=True))
        cuts = filter(None, body.results)
        for at, cut, stack in zip(piece_program.apart, cuts, stacked.pieces, strict=True):
            outputs[at] = interleaved(jnp.moveaxis(stack, 0, -1), cut)

        reducer, mean = Reducer(summed.was_added, self._axes), list(summed.mean)
        ones = jnp.ones(self.loop.length)
        next_values = [reducer.by("max", each, ones) for each in stacked.next_values]
        direct = {} if self._has_direct_terms else self._direct(state, fraction, sound)
        direct = {at: each for at, each in direct.items() if not self._is_next[at]}
        for at, each in direct.items():
            mean[at] += each
        of_loss, of_direct = (
            blame.cause_in([loss]),
            blame.cause_in(list(direct.values()), self._axes),
        )
        overflowed = summed.overflowed
        if self.scale is not None:
            overflowed |= (of_loss == 0) & (of_direct != 0)
        cause = jnp.where((of_loss != 0) | overflowed, of_loss, of_direct)
        if piece_program.plan.obstacle:  # Even a sub-batch of weight 0 cannot be left out then.
            cause = jnp.where((cause == 0) & ~summed.was_added.all(), int(Cause.NAN), cause)
        cause = jnp.where(blame.differ(self.common, self._axes), int(Cause.WEIGHT), cause)

        weight = self.sizing.total(state, sound, summed.weight).astype(summed.weight.dtype)
        weight = jnp.where((summed.weight != 0) & (weight > 0), weight, summed.weight)
        ledger = rules.ledger(summed.state).replace(weight=weight)
        closed = rules.with_window_loss(ledger.into(summed.state, rules.name), loss, cause)
        summed = summed._replace(
            state=closed, mean=mean, loss=loss, weight=weight, overflowed=overflowed
        )
        return Finished(
            summed, [jnp.asarray(outputs[at]) for at in sorted(outputs)], fraction, next_values
        )
