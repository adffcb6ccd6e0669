"""The loop that adds all of a batch's sub-batches inside one compiled step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, dtypes, kernels, placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._norms.measuring import Norms
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import Accumulator, SubBatch, Window, empty_buffer
from paxclip.optimizers._window.meter import Reading
from paxclip.optimizers._window.sharding import WeightSharding

R = TypeVar("R")
PassFn = Callable[[Tree, jax.Array | None, Tree], SubBatch]
"""One forward and backward pass. It takes a sub-batch's rows, its key and the mutable state."""


class Counters(NamedTuple):
    """A part of the mutable state that moves on even where its sub-batch is dropped."""

    values: Tree


def moved_on(kept: jax.Array, new: Tree, old: Tree) -> Tree:
    """Returns the `new` mutable state where `kept` holds. Its counters move on in any case."""

    def is_counters(node: Any) -> bool:
        return isinstance(node, Counters)

    return jax.tree.map(
        lambda selected, own: own if is_counters(own) else selected,
        dtypes.select(kept, new, old),
        trees.like_structure(new, old),
        is_leaf=is_counters,
    )


class Summed(NamedTuple):
    """A window that holds all its sub-batches, and has not been closed."""

    state: StageState
    """Its `sub_batch_norm` is the largest norm, and its `is_valid` says that all were valid."""
    mean: list[jax.Array]
    """The leaves of the mean gradient. Over replicas, the caller must still sum them."""
    weight: jax.Array
    loss: jax.Array
    """The kept sub-batches' mean loss. If none was kept it is that of all, so that a NaN shows."""
    mutable: Tree
    outputs: Tree
    """Each pass's outputs, stacked on a new first axis as `kept` is."""
    kept: jax.Array
    causes: jax.Array
    losses: jax.Array
    norms: jax.Array
    part_norms: jax.Array
    group_norms: dict[str, jax.Array]
    """The largest among the sub-batches."""
    sums: Tree
    """The total of the kept passes' sums. Where there will be no step, it is that of all."""
    overflowed: jax.Array
    """Whether a gradient overflowed under the loss scale. The caller must give the window up."""
    was_added: jax.Array
    """Which gradients `mean` holds. It is wrong if one of them has turned out to be an anomaly."""
    is_finite: jax.Array
    """Which gradients are finite, even among those of weight 0."""


class _Carry(NamedTuple):
    mean: Tree
    """XLA combines all-reduces in this order. So the gradients' share one, and their norms' too."""
    state: StageState
    mutable: Tree
    sums: tuple[Tree, Tree]
    """Those of the kept passes, and those of all."""


class _Pass(NamedTuple):
    """What the loop stacks."""

    outputs: Tree
    kept: jax.Array
    loss: Any
    cause: jax.Array
    norms: tuple[Norms, dict[str, jax.Array]]
    overflowed: Any
    was_added: jax.Array
    is_finite: jax.Array


OnePass = Callable[[jax.Array, Tree], SubBatch]
"""A pass that takes its sub-batch's index and the mutable state."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """Calls the accumulator's `add` for each sub-batch of a batch."""

    accumulator: Accumulator
    axes: Axes = ()
    """Those of the replicas. Each pass must then return its replica's partial gradient."""
    sum_locally: bool = False
    group_size: int = 1
    """How many adjacent rows stay in one sub-batch."""
    spread: WeightSharding | None = None
    """Where the weights lie. The default is that every replica holds them whole."""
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
        if self.sum_locally and (needy := self.in_need_of_norms()):
            raise ValueError(
                f"sum_locally=True never forms a sub-batch's gradient, and {needy[0]} needs its "
                "norm: remove one of the two."
            )

    @property
    def length(self) -> int:
        """The number of sub-batches."""
        assert isinstance(self.accumulator.rules.length, int)
        return self.accumulator.rules.length

    @property
    def placed(self) -> WeightSharding:
        """`spread`, or its default."""
        return self.spread or WeightSharding(self.axes)

    @property
    def discards_anomalous_windows(self) -> bool:
        """Whether nothing reads the mean of a window that holds an anomaly."""
        rules = self.accumulator.rules
        is_run_again = rules.on_anomaly == "replace" and rules.skips
        return is_run_again or rules.discards_anomalous_windows

    def in_need_of_norms(self) -> list[str]:
        """Names the settings that cannot do without each sub-batch's norm."""
        rules = self.accumulator.rules
        needy = [f"the guard {g.name!r}" for g in rules.guards if g.needs_sub_batch_norms]
        return needy + ["a threshold on sub-batch norms"] * (rules.max_norm is not None)

    def rows_of(self, batch: Tree) -> int:
        """How many rows each of a batch's sub-batches has. It refuses rows that do not divide."""
        return batches.check_rows(batch, self.length, group_size=self.group_size) // self.length

    def in_row_order(self, stacked: jax.Array, rows: int) -> jax.Array:
        """Joins outputs that have a row for each of a sub-batch's `rows`, or for each group."""
        return batches.in_row_order(stacked, self.group_size if stacked.shape[1] == rows else 1)

    def with_rules(self, **changes: Any) -> "Loop":
        """Returns a copy whose rules have these fields changed."""
        rules = dataclasses.replace(self.accumulator.rules, **changes)
        accumulator = dataclasses.replace(self.accumulator, rules=rules)
        return dataclasses.replace(self, accumulator=accumulator)

    def __call__(
        self,
        pass_fn: PassFn,
        batch: Tree,
        *,
        params: Tree,
        state: StageState,
        key: jax.Array | None,
        mutable: Tree,
    ) -> Summed:
        """Runs the passes and adds them up. `params` gives the mean its shapes.

        It adds each gradient without waiting for its verdict, so that no whole gradient is in
        memory beside the mean. Verdicts do not depend on the mean, so two attempts are the most.
        """
        arranged = batches.split(batch, self.length, self.group_size)

        def one_pass(index: jax.Array, mutable: Tree) -> SubBatch:
            return pass_fn(batches.take(arranged, index), batches.fold_in(key, index), mutable)

        def attempt(rejected: jax.Array | None) -> Summed:
            return self.attempt(one_pass, rejected, params=params, state=state, mutable=mutable)

        if self.length == 1 or jax.config.values["jax_disable_jit"]:
            return attempt(None)
        if (program := self.traced(attempt)).has_effects:  # They must not happen twice.
            return attempt(None)

        def culprits(done: Summed) -> jax.Array:
            return done.causes * (done.was_added & ~done.kept)

        return self.settled(program, None if self.discards_anomalous_windows else culprits)

    def traced(self, attempt: Callable[[jax.Array], R]) -> Program[R]:
        """Traces an attempt at the window, as a function of the causes of the known anomalies."""
        return Program.of(attempt, jnp.zeros(self.length, jnp.int32))

    def settled(self, attempt: Program[R], culprits: Callable[[R], jax.Array] | None) -> R:
        """Repeats an attempt, each time without the sub-batches to which `culprits` gives a cause.

        All attempts start from the same state, so nothing counts twice.
        """

        def revise(rejected: jax.Array, done: R) -> tuple[jax.Array, jax.Array]:
            assert culprits is not None
            causes = culprits(done)
            return causes.any(), jnp.where(causes != 0, causes, rejected)

        none = jnp.zeros(self.length, jnp.int32)
        return attempt(none) if culprits is None else attempt.repeated(none, revise)

    def attempt(
        self,
        one_pass: OnePass,
        rejected: jax.Array | None,
        *,
        params: Tree,
        state: StageState,
        mutable: Tree = None,
        sums: Tree = None,
    ) -> Summed:
        """Scans the sub-batches. `params` gives the mean its shapes, and `sums` holds zeros.

        `rejected` has the cause of each known anomaly, and the others are added while they are
        measured. Without it, each is judged first.
        """
        accumulator, is_hopeful = self.accumulator, rejected is not None
        if self.has_spares:
            ledger = accumulator.rules.ledger(state)
            state = ledger.replace(position=0 * ledger.position).into(state, accumulator.rules.name)

        def body(carry: _Carry, index: jax.Array) -> tuple[_Carry, _Pass]:
            mean, state, mutable, (of_kept, of_all) = carry
            done = one_pass(index, mutable)
            if self.has_spares:
                done = done._replace(is_repeated=index < ledger.position)
            if rejected is not None:
                done = done._replace(cause=rejected[index])
            reading = self._read(jax.lax.stop_gradient(done.grads), streaming=is_hopeful)
            reading = reading.times(done.term.factor) if done.term else reading
            if self.is_scaled:
                done = done._replace(overflowed=_has_overflowed(done, reading))
            window, verdict = accumulator.add(
                Window(state, mean), done, reading=reading, hopeful=is_hopeful
            )
            kept = verdict.share.kept
            mutable = dtypes.fit(moved_on(kept, done.mutable, mutable), mutable)
            more, of_all = (jax.tree.map(jnp.add, each, done.sums) for each in (of_kept, of_all))
            was_added = done.term.is_added if done.term else verdict.presumed.kept
            sums = (trees.select(was_added, more, of_kept), of_all)
            norms = (reading.norms, reading.group_norms)
            stacked = _Pass(
                outputs=done.outputs,
                kept=kept,
                loss=jnp.nan if done.loss is None else done.loss,
                cause=verdict.cause,
                norms=jax.tree.map(lambda norm: jnp.where(done.weight != 0, norm, 0), norms),
                overflowed=done.overflowed,
                was_added=was_added,
                is_finite=jnp.isfinite(reading.norms.total),
            )
            stacked = kernels.for_stacking(stacked, accumulator.rules.ledger(state).position >= 0)
            return _Carry(trees.gradients(window.mean), window.state, mutable, sums), stacked

        zeros = self.placed.zeros(trees.gradients(accumulator.constrain(empty_buffer(params))))

        def scan(mutable: Tree) -> tuple[_Carry, _Pass]:
            first = _Carry(zeros, state, mutable, (sums, sums))
            return jax.lax.scan(body, first, jnp.arange(self.length))

        return self._summed(
            *dtypes.widening(scan, placement.make_varying(mutable, self.placed.axes))
        )

    def _summed(self, last: _Carry, stacked: _Pass) -> Summed:
        rules, (norms, group_norms) = self.accumulator.rules, stacked.norms
        ledger = rules.ledger(last.state)
        ledger = ledger.replace(is_valid=~stacked.cause.any(), sub_batch_norm=norms.total.max())
        return Summed(
            state=ledger.into(last.state, rules.name),
            mean=last.mean,
            weight=ledger.weight,
            loss=jnp.where(ledger.weight != 0, ledger.loss, stacked.loss.mean()),
            mutable=last.mutable,
            outputs=stacked.outputs,
            kept=stacked.kept,
            causes=stacked.cause,
            losses=stacked.loss,
            norms=norms.total,
            part_norms=norms.parts,
            group_norms=jax.tree.map(jnp.max, group_norms),
            sums=trees.select((ledger.weight != 0) & ~ledger.spoiled, *last.sums),
            overflowed=stacked.overflowed.any(),
            was_added=stacked.was_added,
            is_finite=stacked.is_finite,
        )

    def _read(self, grads: Tree, *, streaming: bool) -> Reading:
        """Measures a sub-batch so that all replicas reach one verdict."""
        meter, spread = self.accumulator.meter, self.placed
        if self.sum_locally and (spread.axes or spread.reduced):
            # Each replica holds only a partial gradient, so only finiteness can be checked.
            local = meter.read(grads, p=1, also_over=spread.axes).norms
            return meter.reading(grads, Norms(*(jnp.where(jnp.isfinite(x), 0, x) for x in local)))
        if not spread.axes:
            return meter.read(grads, streaming=streaming)
        whole = spread.total(list(map(trees.widen, trees.gradients(grads))))
        return meter.read(trees.with_gradients(grads, whole), streaming=streaming)


def _has_overflowed(done: SubBatch, reading: Reading) -> jax.Array:
    """A loss scale acts on the backward pass alone, so it cannot explain a bad loss or weight."""
    is_sound = (done.weight > 0) & jnp.isfinite(done.weight) & (done.cause == 0)
    is_sound &= done.loss is None or jnp.isfinite(done.loss)
    overflowed: jax.Array = is_sound & ~jnp.isfinite(reading.norms.total)
    return overflowed
