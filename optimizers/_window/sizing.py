"""The loss, the weight and the size that a sub-batch of a split loss would have by itself.

The window's gradient needs none of them. Guards, thresholds and logs do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._split.run.passes import Passes
from paxclip.optimizers._split.run.pieces import ByCrossing, State
from paxclip.optimizers._split.steps import Crossing, Stack, Sum
from paxclip.optimizers._window import blame, replicas

LOSS, WEIGHT = 0, 1
"""The positions of these two among a split loss's outputs."""

_KEEPING_SIZE = (
    "add broadcast_in_dim clamp convert_element_type max mul pvary reshape select_n stop_gradient"
).split()


class Own(NamedTuple):
    """One sub-batch, over all replicas."""

    weight: jax.Array
    loss: jax.Array | None
    factor: jax.Array
    """Its own gradient, as a multiple of its term of the window's."""
    replica_weight: jax.Array


class Sizing:
    """`axes` are the replicas'. They share one batch, unless the plan's layout leaves them out."""

    def __init__(self, passes: Passes, axes: Axes, *, has_weight: bool) -> None:
        self.passes, self._axes, piece_program, plan = (
            passes,
            axes,
            passes.piece_program,
            passes.plan,
        )
        self.has_weight = has_weight
        self.apart = () if plan.layout.axes else axes
        """The axes over which each replica has a loss of its own."""
        each = passes.cotangents_read
        self.read = {crossing for crossings in each for crossing in crossings}
        """The totals that the slopes depend on."""
        self._is_linear = not plan.joins() and not self.read.intersection(passes.active)
        self.counts = [
            s for s in piece_program.crossings if s in self.read and _is_count(passes, s)
        ]
        at_end = piece_program.reads([LOSS])
        divisors = {
            tuple(own) for s, own in zip(passes.active, each, strict=True) if s in at_end.crossings
        }
        self.has_one_divisor = len(divisors) < 2 and len(self.read) == len(self.counts) < 2
        self._is_counted = all(set(own) & set(self.counts) for own in divisors) and bool(divisors)
        """Whether every term is divided by a count, so that there is no loss where all are 0."""
        is_one_term = (
            self._is_linear
            and self.has_one_divisor
            and not any(
                plan.crossings_of(crossing.partial.depends_on) for crossing in passes.active
            )
            and not piece_program.reads((), passes.active).share
        )
        self.is_one_mean = is_one_term and bool(self.counts or at_end.share)
        self.is_plain = is_one_term and plan.is_sized and not self.apart
        """Whether each sub-batch's term is a multiple of the gradient of its own loss."""
        is_counted = self._is_linear and self.has_one_divisor and not has_weight
        self.count = self.counts[0] if is_counted and self.counts else None
        """The one count that divides a loss which declares no weight. It serves as the weight."""
        reads = piece_program.reads([WEIGHT] * self.has_weight)
        self._is_fixed = not (self.count or reads.share or reads.crossings)
        self._crossings = [self.count] if self.count else reads.crossings
        is_free = not any(
            crossing.total.level.model for crossing in set(self._crossings) - self.read
        )
        self._is_known = is_free or bool(self.apart)
        self.early = self.read.union(self._crossings if self._is_known else ())
        """The totals to gather before the last pass."""

    def _weight(self, state: State, index: Any) -> Any:
        if self.count:
            return jnp.abs(state.totals[self.count].reshape(())).astype(jnp.float32)
        if not self.has_weight:
            return jnp.ones(())
        weight: jax.Array = self.passes.piece_program.end(state, [WEIGHT], index)[0]
        return jax.lax.stop_gradient(weight)

    def fraction(self, state: State, index: Any) -> Any:
        """How much this replica's end of the loss counts for."""
        if not self.apart:
            return 1 / self.passes.layout.replicas
        own, total = replicas.weights(self._weight(state, index), self.apart)
        return jnp.where(own != 0, own / total, 0)

    def total(self, state: State, index: Any, of_kept: jax.Array) -> jax.Array:
        """The weight of the kept rows. `of_kept` is the sum of the kept sub-batches' own."""
        if self._is_fixed:
            return of_kept
        return self._agreed(self._weight(state, index))

    def _agreed(self, weight: jax.Array) -> jax.Array:
        if not self._axes:
            return weight
        return replicas.weights(weight, self._axes)[1] / self.passes.layout.replicas

    def alone(self, state: State, partials: ByCrossing, replicas: int) -> State:
        """The state of a batch that holds only these partials, which are those of `replicas`."""
        layout = self.passes.layout
        totals = {
            crossing: crossing.alone(each, layout.count) for crossing, each in partials.items()
        }
        return State(state.inputs, totals, replicas / layout.count)

    def own(
        self, state: State, index: Any, partials: ByCrossing, slopes: ByCrossing, kept: Any
    ) -> Own:
        """`slopes` are the window's, from the end of the loss alone. `kept` counts sub-batches."""
        passes = self.passes
        partials = {crossing: jax.lax.stop_gradient(each) for crossing, each in partials.items()}
        sums = {crossing: each for crossing, each in partials.items() if isinstance(crossing, Sum)}
        together = dict(zip(sums, passes.of_all_replicas(list(sums.values())), strict=True))
        alone = self.alone(state, partials | together, passes.layout.replicas)
        replica_weight = self._weight(self.alone(state, partials, 1), index)
        weight = self._agreed(self._weight(alone, index))

        if self.is_plain:
            own_slopes = passes.end_cotangents(alone, [1.0], index)
            factor = self._mean(_size(own_slopes) / _size(slopes))
            loss = self._mean(passes.piece_program.end(alone, [LOSS], index)[0])
        else:
            is_weighed = self._is_known and not self._is_fixed
            factor = self._agreed(self._weight(state, index)) / weight if is_weighed else kept
            loss = None
        factor = jnp.where(jnp.isfinite(factor) & (factor > 0), factor, kept)
        if self._is_linear and not self.is_plain:
            term = sum(jnp.sum(slopes[s] * alone.totals[s]).real for s in passes.active)
            loss = factor * self._mean(jnp.asarray(term, jnp.float32))
            loss *= exchange.count(self.apart)

        terms = [
            jnp.isfinite(partials[crossing]) & (partials[crossing] != 0)
            for crossing in passes.active
        ]
        counts = [partials[crossing] != 0 for crossing in self.counts] + [not self._is_counted]
        flags = [blame.any_of(terms), blame.any_of(counts), jnp.any(replica_weight < 0)]
        has_terms, has_counts, is_negative = exchange.anywhere(flags, self._axes)
        # Padding alone is no sub-batch. One without tokens may still count in a mean over rows.
        weight = jnp.where(has_terms, jnp.where(weight == 0, 1, weight), weight * has_counts)
        weight = jnp.where(is_negative, jnp.nan, weight)  # It must not hide in the replicas' sum.
        return Own(weight, loss, jax.lax.stop_gradient(factor), replica_weight)

    def _mean(self, value: Any) -> Any:
        return exchange.agreed(trees.widen(value), self._axes)


def _is_count(passes: Passes, crossing: Crossing) -> bool:
    """Whether it is a scalar sum without a slope that the loss divides by, perhaps with a floor."""
    if (
        passes.piece_program.totals[crossing].size != 1
        or isinstance(crossing, Stack)
        or crossing in passes.active
    ):
        return False
    forms = set(crossing.eqn.results if crossing.eqn else ())
    for eqn in passes.plan.traced.graph.eqns:
        if eqn.name == "div" and eqn.operands[1] in forms:
            return True
        if eqn.name in _KEEPING_SIZE and forms.intersection(eqn.operands):
            forms.update(eqn.results)
    return False


def _size(slopes: ByCrossing) -> Any:
    return sum((jnp.abs(each).sum() for each in slopes.values()), jnp.zeros(()))
