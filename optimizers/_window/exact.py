"""A window whose gradient is that of a split loss, on the rows of its sound sub-batches.

Each attempt runs the plan's passes, of which the last adds and measures the sub-batches. The
verdicts come afterwards. If they reject a sub-batch, the window is run again without it. Every
attempt starts from the same state, so guards and counters see each sub-batch once.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.in_place import Layer, Leaves
from paxclip.optimizers._base.overwritten import Overwritten, either
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Scalar, Tree
from paxclip.optimizers._guards.protocol import Cause
from paxclip.optimizers._norms.measuring import Norms
from paxclip.optimizers._split.cuts import Cut, interleaved
from paxclip.optimizers._split.run.passes import LastPass, Partials, Passes, Pulled
from paxclip.optimizers._split.run.pieces import State
from paxclip.optimizers._split.steps import Join
from paxclip.optimizers._window import blame
from paxclip.optimizers._window.describing import Describer, Description
from paxclip.optimizers._window.loop import Loop, Measured, Summed
from paxclip.optimizers._window.reducers import Reducer
from paxclip.optimizers._window.sizing import LOSS, Sizing
from paxclip.optimizers._window.verdicts import Verdict


class Stacked(NamedTuple):
    """The `outputs` of the window, with a first axis for its sub-batches."""

    weight: jax.Array
    """This replica's own."""
    alone: Arrays
    """The outputs that were asked for, as the sub-batch alone gives them."""
    pieces: Arrays
    next_values: Arrays


class Finished(NamedTuple):
    """A window that holds the big batch's gradient, and has not been closed."""

    summed: Summed
    outputs: Arrays
    """All of the loss's. One that the plan keeps apart has this replica's rows."""
    fraction: Scalar
    """How much this replica's outputs count for."""
    next_values: Arrays


class _Attempt(NamedTuple):
    summed: Summed
    shown: jax.Array
    """The sub-batches that the outputs hold. Where there will be no step, all: so a NaN shows."""
    partials: Partials
    """The sums are over those sub-batches."""
    culprits: jax.Array
    """The cause of each sub-batch that the next attempt must leave out."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactWindow:
    """The first of the `inputs` are the leaves of `weights`, as this replica sees them."""

    loop: Loop
    passes: Passes
    sizing: Sizing
    inputs: Sequence[jax.Array]
    weights: Tree
    overwritten: Overwritten
    scale: jax.Array | None
    common: Sequence[jax.Array]
    """The inputs on which the replicas must agree."""
    ways: Mapping[int, str]
    """How to reduce the outputs at these positions from what each sub-batch alone gives."""

    def __call__(self, state: StageState) -> Finished:
        """Adds up the sub-batches' terms, and the gradient that passes through no total."""
        loop, rules = self.loop, self.loop.accumulator.rules
        if self.passes.plan.obstacle and rules.on_anomaly == "drop":
            loop = loop.with_rules(on_anomaly="skip_window")
        attempt = loop.traced(functools.partial(self._attempt, loop, state))
        return self._finish(loop.settled(attempt, (lambda x: x.culprits) if rules.skips else None))

    def outputs(self, done: Finished) -> Tree:
        """The loss's outputs, with this replica's rows, and all else the same on all replicas."""
        plan, axes, stacked = self.passes.plan, self.loop.axes, done.summed.outputs
        values, positions = list(done.outputs), plan.traced.results.positions
        alone = dict(zip(self.ways, stacked.alone, strict=True))
        for at in jax.tree.leaves(positions.aux):
            if at in alone:
                reducer = Reducer(done.summed.kept, axes)
                values[at] = reducer.by(self.ways[at], alone[at], stacked.weight)
            elif self.sizing.apart:
                values[at] = self._averaged(values[at] * 1.0, done.fraction)
            elif trees.is_gradient(values[at]):
                values[at] = self._averaged(values[at], done.fraction)
            else:
                values[at] = exchange.largest(values[at], axes)
        layout, groups = plan.layout, plan.problem.rows // plan.setting.group_size
        for at in jax.tree.leaves(positions.per_example):
            value = values[at]
            if not plan.body.results[at] and value.ndim and len(value) % layout.replicas == 0:
                cut = Cut(0, max(len(value) // groups, 1))
                values[at] = layout.local(layout.of_replica(value, cut, layout.number(0)))
        return plan.traced.results.filled(values)

    def _averaged(self, value: jax.Array, fraction: Scalar) -> jax.Array:
        axes = self.loop.axes
        return exchange.averaged(value, fraction, axes).astype(value.dtype) if axes else value

    @property
    def _has_direct_terms(self) -> bool:
        """Where rows are joined, much of the model may run whole. Guards must see its gradient."""
        return bool(self.passes.plan.joins())

    @functools.cached_property
    def _is_next_value(self) -> list[bool]:
        return self.overwritten.flags(self.weights)

    def _attempt(self, loop: Loop, state: StageState, rejected: jax.Array) -> _Attempt:
        """Runs the window without the sub-batches to which `rejected` gives a cause."""
        rules, kept = loop.accumulator.rules, rejected == 0
        describer = loop.describer(self.weights, self.overwritten)
        last = self._added(kept, describer, loop.number(state))
        weights, losses, factors, flaws, replica_weights, alone = last.measured

        def norms(described: list[Description], factor: jax.Array) -> Norms:
            return Norms(*(_times(norm, factor) for norm in describer.norms(described)))

        measured = Measured(jax.vmap(norms)(last.described, factors), weights, losses)
        mean = self.overwritten.hidden(trees.with_gradients(self.weights, last.grads))
        stacked = Stacked(replica_weights, alone, last.outputs, list(last.stacked_grads.values()))

        def turn(state: StageState, given: Tree) -> tuple[StageState, Verdict]:
            return loop.admit(state, mean, *given, is_own_loss=False)

        state, is_repeated = loop.reopened(state)
        state, verdicts = jax.lax.scan(turn, state, (measured, rejected, is_repeated))
        summed = loop.summed(state, trees.gradients(mean), rejected, measured, verdicts)
        summed = summed._replace(was_added=kept, outputs=stacked)

        ledger = rules.ledger(summed.state)
        if rules.on_anomaly == "drop" and rules.skips:
            is_lost = self._are_too_few(kept) & summed.causes.any()
            ledger = ledger.replace(spoiled=ledger.spoiled | is_lost)
            summed = summed._replace(state=ledger.into(summed.state, rules.name))
        has_no_step = (ledger.weight == 0) | ledger.spoiled
        sums = trees.select(has_no_step, last.partials.sums, last.kept_sums)
        shown, partials = kept | has_no_step, last.partials._replace(sums=sums)
        if not rules.skips:
            return _Attempt(summed, shown, partials, jnp.zeros_like(rejected))

        culprits = blame.culprits(
            summed,
            blame.on_any_replica(flaws, loop.axes),
            is_finite=jnp.isfinite(measured.norms.total),
            has_finite_loss=jnp.isfinite(self._end(shown, partials)[2]) | (summed.weight == 0),
            are_apart=self.sizing.is_plain,
        )
        if self.sizing.is_plain and loop.discards_anomalous_windows:
            # No verdict depends on another, so a window that is given up needs no second look.
            has_news = ((culprits != 0) & (culprits != summed.causes)).any()
            culprits = jnp.where(has_news, culprits, 0)
        return _Attempt(summed, shown, partials, culprits)

    def _are_too_few(self, kept: jax.Array) -> jax.Array:
        """Whether the plan's result on these sub-batches is not known to be the smaller batch's."""
        plan = self.passes.plan
        return ~kept.all() if plan.obstacle else kept.any() & (kept.sum() < plan.fewest)

    def _added(self, kept: jax.Array, describer: Describer, first_number: jax.Array) -> LastPass:
        """Runs the passes. The last one measures what the verdicts and the blame need."""
        passes, program, sizing = self.passes, self.passes.piece_program, self.sizing
        count, sound = kept.sum() * 1.0, blame.first_of(kept)
        # With too few rows the loss's constants could be anything, and put the blame on the rest.
        least = jnp.where(count > 0, passes.plan.fewest, 0)
        start = State(self.inputs, {}, jnp.maximum(count, least) / self.loop.length)
        read = sizing.early.union(program.reads([LOSS]).crossings if self._has_direct_terms else ())
        state = passes.gathered(start, passes.early(read), kept)

        fraction = sizing.fraction(state, sound)
        before, after = self._loss_cotangent(fraction)
        at_end = {
            crossing: exchange.without_empty(cotangent * after, fraction == 0)
            for crossing, cotangent in passes.end_cotangents(state, [before], sound).items()
        }
        cotangents, magnitudes = passes.cotangents(state, at_end, kept)
        unscaled = passes.of_all_replicas([x / self._scale for x in at_end.values()])
        of_window = dict(zip(at_end, unscaled, strict=True))
        direct = self._direct(state, fraction, sound) if self._has_direct_terms else {}

        def back(index: jax.Array, pulled: Pulled) -> tuple[Arrays, Tree, Tree]:
            size = sizing.of_sub_batch(state, index, pulled.partials, of_window, count)
            if self.scale is None:
                grads, gain = pulled.back(None), None
            elif passes.plan.loss.needs_scale or any(self._is_next_value):
                grads, gain = pulled.back(None), self.scale  # These see the cotangent's size.
            else:  # A loss scale is meant for a gradient of the sub-batch's own size.
                grads, gain = pulled.back(size.factor), self.scale * size.factor
            # Under a loss scale, what goes wrong on the way back is an overflow.
            backward = [of_pass[index] for of_pass in magnitudes] if self.scale is None else []
            flaws = blame.flaws(passes.plan, pulled.partials, backward)
            alone = program.end(sizing.alone(state, pulled.partials, 1), list(self.ways), index)
            measured = (size.weight, size.loss, size.factor, flaws, size.replica_weight, alone)
            return grads, (gain, first_number + index, size.replica_weight), measured

        def terms_of(context: Tree, grads: Leaves, layer: Layer) -> tuple[Leaves, Description]:
            gain, number, replica_weight = context
            terms = {at: self._unscaled(at, grad, gain) for at, grad in grads.items()}
            for at in terms.keys() & direct.keys():
                term, part = terms[at], layer.of(at, direct[at])
                terms[at] = either(term, part) if self._is_next_value[at] else term + part / count
            if sizing.apart:
                terms = exchange.without_empty(terms, replica_weight == 0)
            return terms, describer(terms, layer, number)

        return passes.last(
            state, cotangents, back, terms_of, kept, self._constrained, describer.whole
        )

    def _constrained(self, grads: Arrays) -> Arrays:
        constrain = self.loop.accumulator.constrain
        return trees.gradients(constrain(trees.with_gradients(self.weights, grads)))

    @property
    def _scale(self) -> Scalar:
        return 1 if self.scale is None else self.scale

    def _loss_cotangent(self, fraction: Scalar) -> tuple[Scalar, Scalar]:
        """That of the loss, and a factor for what comes back from its end.

        Replicas that share a batch all run the same end, where a custom derivative may clip.
        """
        return (fraction * self._scale, 1) if self.sizing.apart else (self._scale, fraction)

    def _unscaled(self, at: int, grad: jax.Array, scale: jax.Array | None) -> jax.Array:
        """This replica's term of one leaf's gradient."""
        return grad if scale is None or self._is_next_value[at] else trees.widen(grad) / scale

    def _direct(self, state: State, fraction: Scalar, index: jax.Array) -> dict[int, jax.Array]:
        """This replica's terms of the gradient that passes through no total."""
        before, after = self._loss_cotangent(fraction)
        terms = {}
        for at, grad in self.passes.direct(state, [before], index).items():
            term = self._unscaled(at, grad, self.scale)
            terms[at] = term if self._is_next_value[at] else term * after
        return dict(exchange.without_empty(terms, fraction == 0))

    def _end(self, shown: jax.Array, partials: Partials) -> tuple[State, Scalar, jax.Array]:
        """The state with all totals, this replica's fraction, and the loss."""
        passes, sound = self.passes, blame.first_of(shown)
        crossings = passes.piece_program.crossings
        totals, of_all = (passes.merged(crossings, partials, kept) for kept in (shown, None))
        totals |= {crossing: x for crossing, x in of_all.items() if isinstance(crossing, Join)}
        state = State(self.inputs, totals, shown.sum() / self.loop.length)
        fraction = self.sizing.fraction(state, sound)
        loss = trees.widen(passes.piece_program.end(state, [LOSS], sound)[0])
        return state, fraction, self._averaged(loss, fraction)

    def _finish(self, attempt: _Attempt) -> Finished:
        """Makes the outputs, and judges what only the whole window has."""
        summed, rules, axes = attempt.summed, self.loop.accumulator.rules, self.loop.axes
        state, fraction, loss = self._end(attempt.shown, attempt.partials)
        sound = blame.first_of(summed.was_added)
        self.passes.piece_program.side_effects(state)
        outputs = self._outputs(state, sound, summed.outputs.pieces)

        direct = {} if self._has_direct_terms else self._direct(state, fraction, sound)
        positions = [at for at, flag in enumerate(self._is_next_value) if flag]
        mean = list(summed.mean)
        stacks = dict(zip(positions, summed.outputs.next_values, strict=True))
        for at, term in direct.items():
            if at in stacks:
                stacks[at] = either(stacks[at], term)
            else:
                mean[at] += term
        reducer, ones = Reducer(summed.was_added, axes), jnp.ones(self.loop.length)
        next_values = [reducer.by("max", stack, ones) for stack in stacks.values()]
        summed = summed._replace(outputs=summed.outputs._replace(next_values=[*stacks.values()]))
        of_loss, of_direct = blame.cause_in([loss]), blame.cause_in(list(direct.values()), axes)
        overflowed = summed.overflowed
        if self.scale is not None:
            overflowed |= (of_loss == 0) & (of_direct != 0)
        cause = jnp.where((of_loss != 0) | overflowed, of_loss, of_direct)
        # A sub-batch of weight 0 that holds a NaN is left out without a verdict against it.
        cause = jnp.where((cause == 0) & self._are_too_few(summed.was_added), int(Cause.NAN), cause)
        cause = jnp.where(blame.differ(self.common, axes), int(Cause.WEIGHT), cause)

        weight = self.sizing.total(state, sound, summed.weight).astype(summed.weight.dtype)
        weight = jnp.where((summed.weight != 0) & (weight > 0), weight, summed.weight)
        judged = rules.with_window_loss(rules.entered(summed.state, weight=weight), loss, cause)
        summed = summed._replace(
            state=judged, mean=mean, loss=loss, weight=weight, overflowed=overflowed
        )
        return Finished(summed, outputs, fraction, next_values)

    def _outputs(self, state: State, index: jax.Array, pieces: Arrays) -> Arrays:
        program, cuts = self.passes.piece_program, self.passes.plan.body.results
        whole = iter(program.end(state, [at for at, cut in enumerate(cuts) if not cut], index))
        stacks = (jnp.moveaxis(stack, 0, -1) for stack in pieces)
        return [interleaved(next(stacks), cut) if cut else jnp.asarray(next(whole)) for cut in cuts]


def _times(array: jax.Array, factor: jax.Array) -> jax.Array:
    return array * factor.astype(array.dtype)
