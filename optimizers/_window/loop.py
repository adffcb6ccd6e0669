"""The loop that adds all of a batch's sub-batches inside one compiled step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import checks, dtypes, placement, trees
from paxclip.optimizers._base.measuring import Norms
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.accumulator import Accumulator, SubBatch, Window, empty_buffer
from paxclip.optimizers._window.meter import Reading
from paxclip.optimizers._window.spread import Spread

PassFn = Callable[[Tree, jax.Array | None, Tree], SubBatch]
"""One forward and backward pass. It takes a sub-batch's rows, its key and the mutable state."""


class Counters(NamedTuple):
    """A part of the mutable state that moves on even where its sub-batch is dropped."""

    values: Tree


def next_mutable(kept: jax.Array, new: Tree, old: Tree) -> Tree:
    """Returns the mutable state after a pass, as the carry of a loop under `dtypes.widening`."""

    def is_counters(node: Any) -> bool:
        return isinstance(node, Counters)

    chosen = jax.tree.map(
        lambda selected, own: own if is_counters(own) else selected,
        dtypes.select(kept, new, old),
        trees.like_structure(new, old),
        is_leaf=is_counters,
    )
    return dtypes.fit(chosen, old)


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """Calls the accumulator's `add` for each sub-batch of a batch."""

    accumulator: Accumulator
    axis_name: str | Axes | None = None
    """The axis of the replicas. Each pass must then return its replica's partial gradient."""
    sum_locally: bool = False
    group_size: int = 1
    """How many adjacent rows stay in one sub-batch."""
    spread: Spread | None = None
    """Where the weights lie. The default is that every replica holds them whole."""
    is_scaled: bool = False
    """Whether the passes use a loss scale."""

    def __post_init__(self) -> None:
        checks.count("group_size", self.group_size)
        rules = self.accumulator.rules
        if callable(rules.length):
            raise ValueError(
                "num_sub_batches cannot be a schedule inside one step, because it sets array "
                "shapes: give an integer, or use accumulate()."
            )
        if rules.on_anomaly == "replace":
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
    def placed(self) -> Spread:
        """`spread`, or its default."""
        return self.spread or Spread(placement.as_axes(self.axis_name))

    def in_need_of_norms(self) -> list[str]:
        """Names the settings that cannot do without each sub-batch's norm."""
        rules = self.accumulator.rules
        needy = [f"the guard {g.name!r}" for g in rules.guards if g.needs_sub_batch_norms]
        return needy + ["a threshold on sub-batch norms"] * (rules.max_norm is not None)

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
        """Runs the passes and adds them up. `params` gives the mean its shapes."""
        arranged = batches.split(batch, self.length, self.group_size)

        def one_pass(index: jax.Array, mutable: Tree) -> SubBatch:
            return pass_fn(batches.take(arranged, index), batches.fold_in(key, index), mutable)

        return self.run(one_pass, params=params, state=state, mutable=mutable)

    def run(
        self,
        one_pass: Callable[[jax.Array, Tree], SubBatch],
        *,
        params: Tree,
        state: StageState,
        mutable: Tree,
        sums: Tree = None,
    ) -> Summed:
        """Adds up passes that take their sub-batch's index. `sums` holds zeros for their sums."""
        accumulator, rules = self.accumulator, self.accumulator.rules

        def body(carry: tuple[Any, ...], index: jax.Array) -> tuple[tuple[Any, ...], Any]:
            state, mean, mutable, (of_kept, of_all) = carry
            done = one_pass(index, mutable)
            reading = self._read(done.grads)
            if self.is_scaled:
                done = done._replace(overflowed=_has_overflowed(done, reading))
            window, verdict = accumulator.add(Window(state, mean), done, reading=reading)
            mutable = next_mutable(verdict.kept, done.mutable, mutable)
            more, of_all = (jax.tree.map(jnp.add, each, done.sums) for each in (of_kept, of_all))
            sums = (trees.select(verdict.kept, more, of_kept), of_all)
            norms = (reading.norms, reading.group_norms)
            norms = jax.tree.map(lambda norm: jnp.where(done.weight != 0, norm, 0), norms)
            loss = jnp.nan if done.loss is None else done.loss
            stacked = (done.outputs, verdict.kept, loss, verdict.cause, norms, done.overflowed)
            return (window.state, trees.gradients(window.mean), mutable, sums), stacked

        mean = self.placed.zeros(trees.gradients(accumulator.constrain(empty_buffer(params))))
        mutable = placement.make_varying(mutable, self.placed.axes)
        indices = jnp.arange(self.length)
        carry, stacked = dtypes.widening(
            lambda start: jax.lax.scan(body, (state, mean, start, (sums, sums)), indices), mutable
        )
        (state, mean, mutable, sums), (outputs, kept, losses, causes, norms, overflows) = (
            carry,
            stacked,
        )
        largest, group_norms = jax.tree.map(jnp.max, (norms[0].total, norms[1]))
        ledger = rules.ledger(state).replace(is_valid=~causes.any(), sub_batch_norm=largest)
        return Summed(
            state=ledger.into(state, rules.name),
            mean=mean,
            weight=ledger.weight,
            loss=jnp.where(ledger.weight != 0, ledger.loss, losses.mean()),
            mutable=mutable,
            outputs=outputs,
            kept=kept,
            causes=causes,
            losses=losses,
            norms=norms[0].total,
            part_norms=norms[0].parts,
            group_norms=group_norms,
            sums=trees.select((ledger.weight != 0) & ~ledger.spoiled, *sums),
            overflowed=overflows.any(),
        )

    def _read(self, grads: Tree) -> Reading:
        """Measures a sub-batch so that all replicas reach one verdict."""
        meter, spread = self.accumulator.meter, self.placed
        if self.sum_locally and (spread.axes or spread.reduced):
            # Each replica holds only a partial gradient, so only finiteness can be checked.
            local = meter.read(grads, p=1, also_over=spread.axes).norms
            return meter.reading(grads, Norms(*(jnp.where(jnp.isfinite(x), 0, x) for x in local)))
        if not spread.axes:
            return meter.read(grads)
        whole = spread.total(list(map(trees.widen, trees.gradients(grads))))
        return meter.read(trees.with_gradients(grads, whole))


def _has_overflowed(done: SubBatch, reading: Reading) -> jax.Array:
    """A loss scale acts on the backward pass alone, so it cannot explain a bad loss or weight."""
    is_sound = (done.weight > 0) & jnp.isfinite(done.weight) & (done.cause == 0)
    is_sound &= done.loss is None or jnp.isfinite(done.loss)
    overflowed: jax.Array = is_sound & ~jnp.isfinite(reading.norms.total)
    return overflowed
