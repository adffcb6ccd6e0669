"""A window inside one compiled step: its settings, its verdicts, and its attempts.

A split loss adds its sub-batches in the plan's last pass, and they are judged afterwards. The loop
of `plain.py` judges each in its turn, since the next one's mutable state depends on the verdict.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import checks
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._norms.measuring import Norms
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.tiles.tiling import Tiling
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.describing import Describer
from paxclip.optimizers._window.sharding import WeightSharding
from paxclip.optimizers._window.verdicts import Verdict

R = TypeVar("R")


class IndivisibleError(ValueError):
    """A batch's rows do not make the number of sub-batches that was asked for."""


class Summed(NamedTuple):
    """A window that holds all its sub-batches, and has not been closed."""

    state: StageState
    """Its `sub_batch_norm` is the largest norm, and its `is_valid` says that all were valid."""
    mean: Arrays
    """The leaves of the mean gradient. Over replicas, the caller must still sum them."""
    weight: jax.Array
    loss: jax.Array
    """The kept sub-batches' mean loss. If none was kept it is that of all, so that a NaN shows."""
    kept: jax.Array
    causes: jax.Array
    losses: jax.Array
    norms: jax.Array
    part_norms: jax.Array
    group_norms: dict[str, jax.Array]
    """The largest among the sub-batches."""
    overflowed: jax.Array
    """Whether a gradient overflowed under the loss scale. The caller must give the window up."""
    was_added: jax.Array
    """Which gradients `mean` holds. It is wrong if one of them has turned out to be an anomaly."""
    mutable: Tree = None
    outputs: Tree = None
    """Each pass's outputs, stacked on a new first axis as `kept` is."""


class Measured(NamedTuple):
    """What a sub-batch is judged by."""

    norms: Norms
    weight: jax.Array
    loss: jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """Judges the sub-batches of a batch."""

    accumulator: Accumulator
    axes: Axes = ()
    """Those of the replicas. Each pass must then return its replica's partial gradient."""
    group_size: int = 1
    """How many adjacent rows stay in one sub-batch."""
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    shards: Sequence[Axes] = ()
    """See `WeightSharding`. The default is that every replica holds the weights whole."""
    is_scaled: bool = False
    """Whether the passes use a loss scale."""
    has_spares: bool = False
    """Whether the caller runs the window again, with other sub-batches for those to be replaced.

    The sound ones must then come first. The ledger's position tells how many those are.
    """

    def __post_init__(self) -> None:
        checks.count("group_size", self.group_size)
        rules = self.accumulator.rules
        if callable(rules.length):
            raise ValueError(
                "num_sub_batches cannot be a schedule inside one step, because it sets array "
                "shapes: give an integer, or use accumulate()."
            )
        if rules.on_anomaly == "replace" and not self.has_spares:
            raise ValueError(
                "on_anomaly='replace' needs another sub-batch, and one step has no spare: use "
                "'drop' or 'skip_window'."
            )

    @property
    def length(self) -> int:
        """The number of sub-batches."""
        assert isinstance(self.accumulator.rules.length, int)
        return self.accumulator.rules.length

    @property
    def placed(self) -> WeightSharding:
        return WeightSharding(self.axes, self.shards)

    @property
    def discards_anomalous_windows(self) -> bool:
        """Whether nothing reads the mean of a window that holds an anomaly."""
        rules = self.accumulator.rules
        is_run_again = rules.on_anomaly == "replace" and rules.skips
        return is_run_again or rules.discards_anomalous_windows

    def rows_of(self, batch: Tree, dims: Sequence[int] = ()) -> int:
        """How many rows a sub-batch has, along each leaf's `dims`. They must be whole groups."""
        leaves, unit = jax.tree.leaves(batch), self.length * self.group_size
        pairs = zip(leaves, dims or [0] * len(leaves), strict=True)
        sizes = sorted({int(jnp.shape(leaf)[dim]) for leaf, dim in pairs if jnp.ndim(leaf)})
        if len(sizes) != 1:
            raise ValueError(
                f"The batch's arrays have first dimensions {sizes}, or those that batch_axis "
                "names: give them all one batch size, and close over arrays that are not split."
            )
        (rows,) = sizes
        if rows % unit or not rows:
            near = [n for n in (rows // unit * unit, (rows // unit + 1) * unit) if n]
            lengths = [k for k in range(1, rows + 1) if rows % (k * self.group_size) == 0]
            groups = f" of whole groups of group_size={self.group_size}"
            raise IndivisibleError(
                f"A batch of {rows} rows does not divide into num_sub_batches={self.length}"
                + (groups if self.group_size > 1 else "")
                + f": use {' or '.join(map(str, near))} rows"
                + (f", or num_sub_batches from {lengths}." if lengths else ".")
            )
        return rows // self.length

    def sub_batch(self, batch: Arrays, index: ArrayLike, dims: Sequence[int]) -> Arrays:
        """Takes groups i, i + K, i + 2K and so on, which keeps each device's rows on it."""
        self.rows_of(batch, dims)
        layout, pairs = Layout(self.length), zip(batch, dims, strict=True)
        return [layout.take_local(leaf, Cut(dim, self.group_size), index) for leaf, dim in pairs]

    def in_row_order(self, stacked: jax.Array, rows: int) -> jax.Array:
        """Joins outputs that have a row for each of a sub-batch's `rows`, or for each group."""
        length, count, *rest = stacked.shape
        size = self.group_size if count == rows else 1
        groups = stacked.reshape(length, count // size, size, *rest)
        return jnp.swapaxes(groups, 0, 1).reshape(length * count, *rest)

    def with_rules(self, **changes: Any) -> "Loop":
        rules = dataclasses.replace(self.accumulator.rules, **changes)
        accumulator = dataclasses.replace(self.accumulator, rules=rules)
        return dataclasses.replace(self, accumulator=accumulator)

    def traced(self, attempt: Callable[[jax.Array], R]) -> Program[R]:
        """Traces an attempt at the window, as a function of the causes of the known anomalies."""
        return Program.of(attempt, jnp.zeros(self.length, jnp.int32))

    def settled(self, attempt: Program[R], culprits: Callable[[R], jax.Array] | None) -> R:
        """Repeats an attempt, each time without the sub-batches to which `culprits` gives a cause.

        All attempts start from the same state, so nothing counts twice.
        """
        none = jnp.zeros(self.length, jnp.int32)
        if culprits is None:
            return attempt(none)

        def revise(rejected: jax.Array, results: R) -> tuple[jax.Array, jax.Array]:
            causes = culprits(results)
            return causes.any(), jnp.where(causes != 0, causes, rejected)

        with jax.named_scope("paxclip_attempts"):
            return attempt.repeated(none, revise)

    def describer(self, weights: Tree, overwritten: Overwritten | None = None) -> Describer:
        """Measures the sub-batches' gradients so that all replicas reach one verdict."""
        meter = dataclasses.replace(self.accumulator.meter, overwritten=overwritten)
        return Describer(meter, self.placed, weights)

    def number(self, state: StageState) -> jax.Array:
        """How many sub-batches the run has seen."""
        return self.accumulator.rules.ledger(state).sub_batches

    def reopened(self, state: StageState) -> tuple[StageState, jax.Array]:
        """The state at the window's start, and which sub-batches an earlier run has counted."""
        if not self.has_spares:
            return state, jnp.zeros(self.length, bool)
        position = self.accumulator.rules.ledger(state).position
        start = self.accumulator.rules.entered(state, position=jnp.zeros_like(position))
        return start, jnp.arange(self.length) < position

    def admit(
        self,
        state: StageState,
        like: Tree,
        measured: Measured,
        known: jax.Array,
        is_repeated: jax.Array,
        *,
        is_own_loss: bool,
    ) -> tuple[StageState, Verdict]:
        """Judges one sub-batch. `like` has the names and shapes of its gradient."""
        with jax.named_scope("paxclip_guard"):
            return self.accumulator.rules.admit(
                state,
                self.accumulator.meter.reading(like, measured.norms),
                weight=measured.weight,
                loss=measured.loss,
                known=known,
                overflowed=self._has_overflowed(measured, known),
                is_repeated=is_repeated,
                is_own_loss=is_own_loss,
            )

    def _has_overflowed(self, measured: Measured, known: jax.Array) -> jax.Array:
        """A loss scale acts on the backward pass alone, so it explains no bad loss or weight."""
        if not self.is_scaled:
            return jnp.array(False)
        is_sound = (measured.weight > 0) & jnp.isfinite(measured.weight) & (known == 0)
        if measured.loss is not None:
            is_sound &= jnp.isfinite(measured.loss)
        return is_sound & ~jnp.isfinite(measured.norms.total)

    def summed(
        self,
        state: StageState,
        mean: Arrays,
        known: jax.Array,
        measured: Measured,
        verdicts: Verdict,
    ) -> Summed:
        """The last three have a first axis for the sub-batches. One of weight 0 shows no norm."""
        rules, has_weight = self.accumulator.rules, measured.weight != 0
        norms = jnp.where(has_weight, measured.norms.total, 0)
        losses = jnp.full(self.length, jnp.nan) if measured.loss is None else measured.loss
        ledger = rules.ledger(state)
        return Summed(
            state=rules.entered(state, is_valid=verdicts.valid.all(), sub_batch_norm=norms.max()),
            mean=mean,
            weight=ledger.weight,
            loss=jnp.where(ledger.weight != 0, ledger.loss, losses.mean()),
            kept=verdicts.share.kept,
            causes=verdicts.cause,
            losses=losses,
            norms=norms,
            part_norms=jnp.where(has_weight[:, None], measured.norms.parts, 0),
            group_norms=jax.tree.map(
                lambda of_group: jnp.where(has_weight, of_group, 0).max(), verdicts.group_norms
            ),
            overflowed=self._has_overflowed(measured, known).any(),
            was_added=verdicts.presumed.kept,
        )
