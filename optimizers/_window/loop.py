"""A window inside one compiled step: its settings, its verdicts, and its attempts.

A split loss adds its sub-batches in the plan's last pass, and they are judged afterwards. The plain
loop here judges each in its turn, since the next one's mutable state depends on the verdict.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, dtypes, kernels, memory, placement, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._norms.measuring import Norms
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import Accumulator, SubBatch, empty_buffer
from paxclip.optimizers._window.sharding import WeightSharding
from paxclip.optimizers._window.verdicts import Verdict

R = TypeVar("R")
PassFn = Callable[[Tree, jax.Array | None, Tree], SubBatch]
"""One forward and backward pass. It takes a sub-batch's rows, its key and the mutable state."""


class Counters(NamedTuple):
    """A part of the mutable state that moves on even where its sub-batch is dropped."""

    values: Tree


def moved_on(kept: jax.Array, new: Tree, old: Tree) -> Tree:
    """Returns the `new` mutable state where `kept` holds. Its counters move on in any case."""

    def is_counters(node: Tree) -> bool:
        return isinstance(node, Counters)

    return jax.tree.map(
        lambda selected, node: node if is_counters(node) else selected,
        dtypes.select(kept, new, old),
        trees.like_structure(new, old),
        is_leaf=is_counters,
    )


class Summed(NamedTuple):
    """A window that holds all its sub-batches, and has not been closed."""

    state: StageState
    """Its `sub_batch_norm` is the largest norm, and its `is_valid` says that all were valid."""
    mean: Arrays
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
    overflowed: jax.Array
    """Whether a gradient overflowed under the loss scale. The caller must give the window up."""
    was_added: jax.Array
    """Which gradients `mean` holds. It is wrong if one of them has turned out to be an anomaly."""


class Measured(NamedTuple):
    """What a sub-batch is judged by."""

    norms: Norms
    weight: jax.Array
    loss: jax.Array | None


class _Carry(NamedTuple):
    mean: Arrays
    """XLA combines all-reduces in this order. So the gradients share one, and their norms too."""
    state: StageState
    mutable: Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """Sums and judges all sub-batches of a batch."""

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
        return needy if rules.max_norm is None else [*needy, "a threshold on sub-batch norms"]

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

        attempt = functools.partial(self._attempt, one_pass, params, state, mutable)
        if self.length == 1 or jax.config.values["jax_disable_jit"]:
            return attempt(None)
        if (program := self.traced(attempt)).has_effects:  # They must not happen twice.
            return attempt(None)

        def culprits(summed: Summed) -> jax.Array:
            return jnp.where(summed.was_added & ~summed.kept, summed.causes, 0)

        return self.settled(program, None if self.discards_anomalous_windows else culprits)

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

        return attempt.repeated(none, revise)

    def norms(self, grads: Tree, *, streaming: bool) -> Norms:
        """Measures a sub-batch so that all replicas reach one verdict."""
        meter, placed, grads = self.accumulator.meter, self.placed, jax.lax.stop_gradient(grads)
        if self.sum_locally and (placed.axes or placed.reduced):
            # Each replica holds only a partial gradient, so only finiteness can be checked.
            local = meter.norms(grads, p=1, also_over=placed.axes)
            return Norms(*(jnp.where(jnp.isfinite(x), 0, x) for x in local))
        if placed.axes:
            whole = placed.total(list(map(trees.widen, trees.gradients(grads))))
            grads = trees.with_gradients(grads, whole)
        return meter.norms(grads, streaming=streaming)

    def judged(
        self, state: StageState, measured: Measured, rejected: jax.Array, mean: Tree
    ) -> Summed:
        """Gives the verdicts on sub-batches that are in `mean` already, unless they are `rejected`.

        `measured` has a first axis for them. Each loss in it only describes a share of the
        window's, and is not judged.
        """

        def turn(state: StageState, given: Tree) -> tuple[StageState, Verdict]:
            return self._admit(state, mean, *given, is_own_loss=False)

        state, is_repeated = self._reopened(state)
        state, verdicts = jax.lax.scan(turn, state, (measured, rejected, is_repeated))
        last = _Carry(trees.gradients(mean), state, None)
        return self._summed(last, rejected, measured, verdicts)._replace(was_added=rejected == 0)

    def _attempt(
        self,
        one_pass: Callable[[jax.Array, Tree], SubBatch],
        params: Tree,
        state: StageState,
        mutable: Tree,
        rejected: jax.Array | None,
    ) -> Summed:
        """The plain loop. `one_pass` takes a sub-batch's index and the mutable state.

        `rejected` has the cause of each known anomaly, and the others are added while they are
        measured. Without it, each is judged first.
        """
        accumulator, is_hopeful = self.accumulator, rejected is not None
        known = jnp.zeros(self.length, jnp.int32) if rejected is None else rejected
        state, is_repeated = self._reopened(state)

        def turn(carry: _Carry, index: jax.Array) -> tuple[_Carry, Tree]:
            grads, weight, loss, outputs, mutable, _ = one_pass(index, carry.mutable)
            norms = self.norms(grads, streaming=is_hopeful)
            measured = Measured(norms, jnp.asarray(weight), jnp.asarray(loss))
            state, verdict = self._admit(
                carry.state, grads, measured, known[index], is_repeated[index], is_own_loss=True
            )
            mean = accumulator.blend(carry.mean, grads, verdict, hopeful=is_hopeful)
            mutable = moved_on(verdict.share.kept, mutable, carry.mutable)
            stacked = kernels.for_stacking((measured, verdict, outputs), index)
            return _Carry(trees.gradients(mean), state, dtypes.fit(mutable, carry.mutable)), stacked

        buffer = accumulator.constrain(empty_buffer(memory.on_device(params)))
        zeros = self.placed.zeros(trees.gradients(buffer))

        def scan(mutable: Tree) -> Summed:
            first = _Carry(zeros, state, mutable)
            last, stacked = jax.lax.scan(turn, first, jnp.arange(self.length))
            return self._summed(last, known, *stacked)

        return dtypes.widening(scan, placement.make_varying(mutable, self.placed.axes))

    def _reopened(self, state: StageState) -> tuple[StageState, jax.Array]:
        """The state at the window's start, and which sub-batches an earlier run has counted."""
        if not self.has_spares:
            return state, jnp.zeros(self.length, bool)
        rules = self.accumulator.rules
        ledger = rules.ledger(state)
        start = ledger.replace(position=jnp.zeros_like(ledger.position))
        return start.into(state, rules.name), jnp.arange(self.length) < ledger.position

    def _admit(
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

    def _summed(
        self,
        last: _Carry,
        known: jax.Array,
        measured: Measured,
        verdicts: Verdict,
        outputs: Tree = None,
    ) -> Summed:
        """All but `last` have a first axis for the sub-batches. One of weight 0 shows no norm."""
        rules, has_weight = self.accumulator.rules, measured.weight != 0
        norms = jnp.where(has_weight, measured.norms.total, 0)
        losses = jnp.full(self.length, jnp.nan) if measured.loss is None else measured.loss
        ledger = rules.ledger(last.state)
        ledger = ledger.replace(is_valid=verdicts.valid.all(), sub_batch_norm=norms.max())
        return Summed(
            state=ledger.into(last.state, rules.name),
            mean=last.mean,
            weight=ledger.weight,
            loss=jnp.where(ledger.weight != 0, ledger.loss, losses.mean()),
            mutable=last.mutable,
            outputs=outputs,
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
