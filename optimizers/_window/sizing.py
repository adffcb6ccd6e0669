"""The loss, the weight and the size that a sub-batch of a split loss would have by itself.

The window's gradient needs none of them. Guards, thresholds and logs do.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._split.run.passes import Passes
from paxclip.optimizers._split.run.pieces import ByCrossing, State
from paxclip.optimizers._split.sizes.means import Count, Kind, OneMean, OneSum
from paxclip.optimizers._split.steps import Crossing, Sum
from paxclip.optimizers._window import blame

LOSS, WEIGHT = 0, 1
"""The positions of these two among a split loss's outputs."""


class Size(NamedTuple):
    """That of one sub-batch, over all replicas."""

    weight: jax.Array
    loss: jax.Array | None
    factor: jax.Array
    """Its own gradient, as a multiple of its term of the window's."""
    replica_weight: jax.Array


class Sizing:
    """`axes` are the replicas'. They share one batch, unless the plan's layout leaves them out.

    `is_one_batch` says that their losses must even then average to that of all their rows.
    `is_shared_out` says that the user has given one batch, so that no replica is judged by itself.
    """

    def __init__(
        self,
        passes: Passes,
        kind: Kind,
        axes: Axes,
        *,
        has_weight: bool,
        is_one_batch: bool,
        is_shared_out: bool,
    ) -> None:
        self.passes, self._kind, self._has_weight = passes, kind, has_weight
        self._axes, self._is_one_batch, self._is_shared_out = axes, is_one_batch, is_shared_out
        self.apart = () if passes.layout.axes else axes
        """The axes over which each replica has a loss of its own."""
        self.is_plain = isinstance(kind, OneMean | OneSum) and not self.apart
        """Whether each sub-batch's term is a multiple of the gradient of its own loss."""
        reads = passes.piece_program.reads([WEIGHT] if has_weight else [])
        totals = [self._sum_of(kind.count)] if kind.count and not has_weight else reads.crossings
        self._is_fixed = not (totals or reads.share)
        """Whether the weight is the same for any rows."""
        costs_a_pass = any(total.total.level.model for total in set(totals) - passes.read)
        self._is_known = bool(self.apart) or not costs_a_pass
        """Whether the window's weight is known before the last pass."""
        self.early = passes.read.union(totals if self._is_known else ())
        """The totals to gather before the last pass."""

    def _sum_of(self, count: Count) -> Crossing:
        """One that is gathered in any case."""
        return max(count.crossings, key=self.passes.read.__contains__)

    def _count(self, state: State) -> jax.Array:
        if self._kind.count is None:
            return jnp.ones(())
        return jnp.abs(state.totals[self._sum_of(self._kind.count)].sum()).astype(jnp.float32)

    def _weight(self, state: State, index: ArrayLike) -> jax.Array:
        if not self._has_weight:
            return self._count(state)
        return jax.lax.stop_gradient(self.passes.piece_program.end(state, [WEIGHT], index)[0])

    def fraction(self, state: State, index: ArrayLike) -> jax.Array | float:
        """How much this replica's end of the loss counts for."""
        if not self.apart:
            return 1 / self.passes.layout.replicas
        weight = self._count(state) if self._is_one_batch else self._weight(state, index)
        if self._is_one_batch and self._kind.count and self._kind.count.floors:
            # No weight is right for a count below its floor, so that must not pass for sound.
            least = max(floor.least for floor in self._kind.count.floors)
            weight = jnp.where((weight > 0) & (weight < least), jnp.nan, weight)
        return exchange.fraction(weight, exchange.total_weight(weight, self.apart), self.apart)

    def total(self, state: State, index: ArrayLike, of_kept: jax.Array) -> jax.Array:
        """The weight of the kept rows. `of_kept` is the sum of the kept sub-batches' own."""
        return of_kept if self._is_fixed else self._agreed(self._weight(state, index))

    def _agreed(self, weight: jax.Array) -> jax.Array:
        if not self._axes or self._is_shared_out:
            return weight
        return exchange.total_weight(weight, self._axes) / self.passes.layout.replicas

    def alone(self, state: State, partials: ByCrossing, replicas: int) -> State:
        """The state of a batch that holds only these partials, which are those of `replicas`."""
        layout = self.passes.layout
        if self._is_shared_out:
            totals = {
                crossing: crossing.of_sub_batch(x, layout) for crossing, x in partials.items()
            }
            return State(state.inputs, totals, 1 / layout.length)
        totals = {crossing: crossing.alone(x, layout.count) for crossing, x in partials.items()}
        return State(state.inputs, totals, replicas / layout.count)

    def of_sub_batch(
        self,
        state: State,
        index: ArrayLike,
        partials: ByCrossing,
        cotangents: ByCrossing,
        kept: jax.Array,
    ) -> Size:
        """`cotangents` are the window's, from the loss's end alone. `kept` counts sub-batches."""
        passes = self.passes
        partials = {crossing: jax.lax.stop_gradient(x) for crossing, x in partials.items()}
        sums = {crossing: x for crossing, x in partials.items() if isinstance(crossing, Sum)}
        alone = self.alone(state, partials, 1)
        replica_weight = self._weight(alone, index)
        if not self._is_shared_out:
            together = dict(zip(sums, passes.of_all_replicas(list(sums.values())), strict=True))
            alone = self.alone(state, partials | together, passes.layout.replicas)
        weight = self._agreed(self._weight(alone, index))

        if self.is_plain:
            if_alone = passes.end_cotangents(alone, [1.0], index)
            factor = self._mean(_magnitude(if_alone) / _magnitude(cotangents))
            loss = self._mean(passes.piece_program.end(alone, [LOSS], index)[0])
        else:
            is_weighed = self._is_known and not self._is_fixed
            factor = self._agreed(self._weight(state, index)) / weight if is_weighed else kept
            loss = None
        factor = jnp.where(jnp.isfinite(factor) & (factor > 0), factor, kept)
        is_linear = not passes.plan.joins() and passes.read.isdisjoint(passes.active)
        if is_linear and not self.is_plain:
            term = sum(jnp.sum(cotangents[x] * alone.totals[x]).real for x in passes.active)
            loss = factor * self._mean(jnp.asarray(term, jnp.float32))
            loss *= exchange.count(self.apart)
        weight = self._as_judged(weight, replica_weight, partials)
        return Size(weight, loss, jax.lax.stop_gradient(factor), replica_weight)

    def _as_judged(
        self, weight: jax.Array, replica_weight: jax.Array, partials: ByCrossing
    ) -> jax.Array:
        """Padding alone weighs 0. Rows without tokens may still count in a mean over rows."""
        terms = [jnp.isfinite(partials[x]) & (partials[x] != 0) for x in self.passes.active]
        counts = [partials[self._sum_of(count)] != 0 for count in self._kind.counts]
        flags = [blame.any_of(terms), blame.any_of(counts or [jnp.array(True)]), replica_weight < 0]
        has_terms, has_counts, is_negative = exchange.anywhere(flags, self._axes)
        weight = jnp.where(has_terms | has_counts | ~jnp.isfinite(weight), weight, 0)
        weight = jnp.where(has_terms & (weight == 0), 1, weight)
        return jnp.where(is_negative, jnp.nan, weight)  # It must not hide in the replicas' sum.

    def _mean(self, value: ArrayLike) -> jax.Array:
        return jnp.asarray(
            exchange.agreed(trees.widen(value), () if self._is_shared_out else self._axes)
        )


def _magnitude(cotangents: ByCrossing) -> jax.Array:
    return sum((jnp.abs(x).sum() for x in cotangents.values()), jnp.zeros(()))
