"""The gradient of a loss that is a function of the whole batch's parts.

The first pass runs the sub-batches forward and gathers their parts. `combine` is differentiated
there, which gives a slope for each part: the derivative of the loss by that part. The second pass
differentiates each sub-batch's parts times their slopes. By the chain rule, those gradients add up
to the whole batch's.

Where the slopes depend only on counts, pruning removes the model from the first pass. For that to
work, the loss and all tests of finiteness must come from the second pass.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import dtypes, kernels, placement, trees
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches, blame, parts, replicas
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.loop import Loop, OnePass, Summed, next_mutable
from paxclip.optimizers._window.parts import Parts

Objective = Callable[[Parts], jax.Array]
PartsFn = Callable[[Tree, jax.Array | None, Tree, Objective | None], tuple[Parts, SubBatch]]
"""One pass over a sub-batch's rows, with its key and the mutable state.

The `SubBatch` holds the outputs, the next mutable state, and the gradient of the objective. Without
an objective, the pass only runs forward.
"""
Combine = Callable[[Tree, Parts], tuple[jax.Array, Tree]]
"""Maps the weights and the whole batch's parts to the loss, and to anything else to report."""


class Combined(NamedTuple):
    """A window that holds the gradient of `combine`, and has not been closed."""

    summed: Summed
    rows: Tree
    """This replica's rows, in the batch's order."""
    reported: Tree
    """What `combine` returned beside the loss."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoPasses:
    """One window's passes. `batch` is this replica's, and `params` are equal on all replicas."""

    loop: Loop
    parts_fn: PartsFn
    combine: Combine
    params: Tree
    batch: Tree
    key: jax.Array | None

    def __call__(self, state: StageState, mutable: Tree) -> Combined:
        """Adds up the sub-batches' gradients, and that of `combine`'s own use of the weights."""
        mutable = self._local(mutable)
        # Under `jit`, the model is traced once for this look at the shapes and for the first pass.
        forward = jax.jit(self._forward)
        zeros, _ = Program.of(forward, jnp.int32(0), mutable).zeros()
        loop = self.loop
        if jax.tree.leaves(zeros.rows):  # The other rows cannot do without a rejected one's.
            loop = loop.with_rules(on_anomaly="skip_window")

        def attempt(rejected: jax.Array) -> Summed:
            whole = self._first_pass(forward, zeros, mutable, rejected)
            return loop.attempt(
                self._second_pass(whole),
                rejected,
                params=self._local(self.params),
                state=state,
                mutable=mutable,
                sums=zeros._replace(rows=None),
            )

        none = jnp.zeros(loop.length, jnp.int32)
        program = Program.of(attempt, none)
        if loop.discards_anomalous_windows:
            return self._finish(program(none))

        def revise(rejected: jax.Array, summed: Summed) -> tuple[jax.Array, jax.Array]:
            is_new = (summed.causes != 0) & ~summed.kept & (rejected == 0)
            is_flawed = is_new & summed.outputs[-1]
            is_worst = jnp.where(is_flawed.any(), is_flawed, blame.worst(summed, is_new))
            return is_worst.any(), jnp.where(is_worst, summed.causes, rejected)

        return self._finish(program.repeated(none, revise))

    def _first_pass(
        self, forward: Callable[..., Any], zeros: Parts, mutable: Tree, rejected: jax.Array
    ) -> Parts:
        """Returns the parts of the whole batch, without the sub-batches known to be `rejected`."""
        rules = self.loop.accumulator.rules

        def body(carry: tuple[Parts, Tree], index: jax.Array) -> tuple[Any, Tree]:
            totals, mutable = carry
            own, changed = forward(index, mutable)
            weight = self._weight(own.weight)
            kept = (weight > 0) & jnp.isfinite(weight) & (rejected[index] == 0)
            own = parts.mended(own, rules.skips | (own.weight == 0))
            totals = jax.tree.map(jnp.add, totals, parts.addends(own, kept & (own.weight != 0)))
            mutable = next_mutable(kept, changed, mutable)
            return (totals, mutable), own.rows

        indices, nothing = jnp.arange(self.loop.length), zeros._replace(rows=None)
        (totals, _), rows = dtypes.widening(
            lambda start: jax.lax.scan(body, (nothing, start), indices), mutable
        )
        return self._whole(totals, rows)[0]

    def _second_pass(self, whole: Parts) -> OnePass:
        """Returns a function from a sub-batch's index and the mutable state to its gradient."""
        axis = self.loop.axis_name
        self._check_direct_use(whole)
        slopes = _gradient(lambda each: self.combine(self.params, each)[0], whole)
        by_sub_batch = jax.tree.map(
            lambda x: batches.split(x, self.loop.length, self._group_size(len(x))),
            parts.own_rows(slopes.rows, axis),
        )

        def one_pass(index: jax.Array, mutable: Tree) -> SubBatch:
            own_slopes = self._local(slopes._replace(rows=batches.take(by_sub_batch, index)))

            def objective(own: Parts) -> Any:
                own = self._checked(own)
                weight = self._weight(jax.lax.stop_gradient(own.weight))
                # The accumulator averages by weight. This factor undoes that, and gives the
                # gradient the size of a sub-batch's own, which is what guards expect.
                factor = jnp.where(weight > 0, whole.weight / weight, 1)
                counted = parts.addends(own, own.weight != 0)._replace(rows=own.rows)
                return factor * _dot(counted, own_slopes)

            own, done = self._run(index, mutable, objective)
            is_empty, cause = own.weight == 0, self._cause(own)
            leaves = enumerate(trees.gradients(done.grads))
            partial = [leaf for i, leaf in leaves if not self.loop.placed.is_shard(i)]
            is_needed = _is_needed(own, own_slopes, partial, self._local(jnp.array(False)))
            return done._replace(
                grads=done.grads if axis is None else replicas.without_empty(done.grads, is_empty),
                weight=self._weight(jnp.where(is_needed, jnp.nan, own.weight)),
                loss=None,
                outputs=(done.outputs, parts.mended(own, is_empty).rows, cause != 0),
                sums=parts.addends(own, ~is_empty),
                cause=cause,
            )

        return one_pass

    def _finish(self, summed: Summed) -> Combined:
        """Adds the loss, and the gradient that does not pass through the parts."""
        outputs, rows, _ = summed.outputs
        whole, rows = self._whole(summed.sums, rows)
        weights = trees.gradients(self.params)

        def combine(weights: list[jax.Array]) -> tuple[jax.Array, Tree]:
            return self.combine(trees.with_gradients(self.params, weights), whole)

        is_direct = Program.of(lambda each: combine(each)[0], weights).reads
        (loss, reported), direct = jax.value_and_grad(combine, has_aux=True)(weights)
        axis, rules = self.loop.axis_name, self.loop.accumulator.rules
        # The replicas' means will be summed, so only one of them takes this gradient.
        is_first = True if axis is None else jax.lax.axis_index(axis) == 0
        mean = [
            own + jnp.where(is_first, _as_terms(extra, own), 0) if is_used else own
            for own, extra, is_used in zip(summed.mean, direct, is_direct, strict=True)
        ]
        cause = blame.cause_in(list(itertools.compress(direct, is_direct)))
        state = rules.with_window_loss(summed.state, loss, cause)
        summed = summed._replace(
            state=state, mean=mean, loss=trees.widen(loss), outputs=outputs, sums=None
        )
        return Combined(summed, rows, reported)

    def _check_direct_use(self, whole: Parts) -> None:
        if not any(self.loop.placed.shards):
            return
        reads = Program.of(
            lambda each: self.combine(trees.with_gradients(self.params, each), whole)[0],
            trees.gradients(self.params),
        ).reads
        self.loop.placed.check_combine(self.params, {at for at, flag in enumerate(reads) if flag})

    def _run(
        self, index: jax.Array, mutable: Tree, objective: Objective | None
    ) -> tuple[Parts, SubBatch]:
        key, axis = batches.fold_in(self.key, index), self.loop.axis_name
        key = key if axis is None else batches.fold_in(key, jax.lax.axis_index(axis))
        own, done = self.parts_fn(batches.take(self._arranged, index), key, mutable, objective)
        return self._checked(own), done

    def _forward(self, index: jax.Array, mutable: Tree) -> tuple[Parts, Tree]:
        own, done = self._run(index, mutable, None)
        return own, done.mutable

    def _whole(self, totals: Parts, stacked_rows: Tree) -> tuple[Parts, Tree]:
        """Returns the parts of all replicas together, and this replica's rows."""
        rows = jax.tree.map(
            lambda x: batches.in_row_order(x, self._group_size(len(x) * x.shape[1])), stacked_rows
        )
        return parts.of_all_replicas(totals._replace(rows=rows), self.loop.axis_name), rows

    def _cause(self, own: Parts) -> jax.Array:
        """The anomaly that a sub-batch's parts show, on any replica."""
        pairs = zip(*map(jax.tree.leaves, (own, parts.flaws(own))), strict=True)
        flawed = [jnp.where(flaw & (own.weight != 0), leaf, 0) for leaf, flaw in pairs]
        return blame.cause_in(flawed, self.loop.placed.axes)

    def _weight(self, own: jax.Array) -> Any:
        """The weight over all replicas. A negative one must not hide in the sum."""
        return self._total(jnp.where(own < 0, jnp.nan, own))

    def _total(self, value: jax.Array) -> Any:
        axis = self.loop.axis_name
        return value if axis is None else jax.lax.psum(self._local(value), axis)

    def _local(self, tree: Tree) -> Any:
        axis = self.loop.axis_name
        return tree if axis is None else placement.make_varying(tree, axis)

    def _checked(self, own: Parts) -> Any:
        own = parts.checked(own)
        parts.check_sizes(own, self._rows // self.loop.length, self.loop.group_size)
        return self._local(own)

    def _group_size(self, rows: int) -> int:
        """How many rows a group has in an array of `rows`. It may have one for each group."""
        return self.loop.group_size if rows == self._rows else 1

    @functools.cached_property
    def _rows(self) -> int:
        return batches.check_rows(self.batch, self.loop.length, group_size=self.loop.group_size)

    @property
    def _arranged(self) -> Tree:
        return batches.split(self.batch, self.loop.length, self.loop.group_size)


def _as_terms(total: jax.Array, terms: jax.Array) -> jax.Array:
    """Shares out a gradient where the replicas' terms stand side by side, as `Spread` has it."""
    return total if total.ndim == terms.ndim else total[..., None] / terms.shape[-1]


def _gradient(function: Callable[[Parts], jax.Array], whole: Parts) -> Parts:
    """Differentiates by the real and complex parts. The others stand for themselves."""
    slopes = jax.grad(lambda leaves: function(trees.with_gradients(whole, leaves)))
    result: Parts = trees.with_gradients(whole, slopes(trees.gradients(whole)))
    return result


def _dot(own: Parts, slopes: Parts) -> Any:
    pairs = zip(trees.gradients(own), trees.gradients(slopes), strict=True)
    return sum(jnp.sum(trees.widen(part) * trees.widen(slope)).real for part, slope in pairs)


def _is_needed(own: Parts, slopes: Parts, grads: Tree, never: jax.Array) -> Any:
    """Whether the loss uses the rows of a sub-batch of weight 0, whose gradient is left out."""
    if not jax.tree.leaves(own.rows):
        return False

    def look() -> Any:
        flaws = zip(*map(jax.tree.leaves, (parts.flaws(own).rows, slopes.rows)), strict=True)
        found = [flaw & (slope != 0) for flaw, slope in flaws]
        found += [jnp.isfinite(leaf) & (leaf != 0) for leaf in trees.gradients(grads)]
        return functools.reduce(jnp.logical_or, map(jnp.any, found), never)

    return kernels.compute_if(jnp.equal(own.weight, 0), look, never)
