"""The function that `accumulate_value_and_grad` returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from paxclip.optimizers._api import arguments, losses, weighted
from paxclip.optimizers._api.losses import CallArrays, LossCall
from paxclip.optimizers._base import (
    exchange,
    flags,
    kernels,
    kinds,
    memory,
    placement,
    trees,
    versions,
)
from paxclip.optimizers._base.in_place import Leaves
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._window import traffic
from paxclip.optimizers._window.accumulator import Window
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.plain import PlainWindow
from paxclip.optimizers._window.scaling import Scaler
from paxclip.optimizers._window.whole_loss import Outputs

_NO_BATCH = object()


class WindowResult(NamedTuple):
    """The full batch's loss, gradients and state. Dropped sub-batches count for nothing in it.

    Attributes:
        loss: The loss of the kept rows. If none was kept, it is that of all, so a NaN shows.
        grads: Its gradient, or zeros where the window must make no step.
        weight: The weight of the kept rows, or 0 where the window must make no step. It is the
            weight that the loss declares, or else the one count that divides the loss, or else the
            number of kept sub-batches. Pass it to the optimizer as `loss_weight`.
        aux: The `aux` of `loss_fn` for the kept rows.
        per_example: `Loss.per_example`, in the batch's order, even where dropped.
        mutable: The next mutable state, from the kept rows. It is the old one where the window must
            make no step, except under `exact=False`.
        state: The counters, the guards' records and the loss scale, for `metrics` and for the next
            call.
    """

    loss: jax.Array
    grads: Tree
    weight: jax.Array
    aux: Tree
    per_example: Tree
    mutable: Tree
    state: StageState


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GradFn:
    """Takes a batch's gradient one sub-batch at a time."""

    loss_fn: Callable[..., Tree]
    batch_axis: Tree
    wrt: Tree
    ways: Mapping[str, str]
    scaler: Scaler | None
    overwritten: Overwritten
    loop: Loop
    axis_name: str | Axes | None
    mesh: Mesh | None
    exact: bool
    max_passes: int
    plans: Plans = dataclasses.field(default_factory=Plans, init=False, repr=False)

    @flags.standard()
    def init(self, params: Tree) -> StageState:
        """Returns the first state."""
        return self._first_state(self.call(params, (), {}, None, None))

    @flags.standard()
    def __call__(
        self,
        params: Tree,
        batch: Tree = _NO_BATCH,
        *args: Tree,
        key: jax.Array | None = None,
        mutable: Tree = None,
        state: StageState | None = None,
        **keywords: Tree,
    ) -> WindowResult:
        is_dynamic = self.scaler is not None and self.scaler.is_dynamic
        if state is None and (self.loop.accumulator.rules.guards or is_dynamic):
            raise ValueError(
                f"A {'dynamic loss scale' if is_dynamic else 'guard'} needs its state: pass "
                "state=grad_fn.init(params), and then each result's."
            )
        args = args if batch is _NO_BATCH else (batch, *args)
        loss = self.call(params, args, keywords, key, mutable)
        kinds.check_gradient(loss.weights)
        self.overwritten.check(loss.weights)
        is_eager = not any(map(trees.is_traced, jax.tree.leaves((loss.arrays, state))))
        if is_eager and not (self._is_mapped or jax.config.values["jax_disable_jit"]):
            # It is traced all the same, so that no array becomes a constant of the plan.
            def window(arrays: CallArrays, state: StageState | None) -> WindowResult:
                return self.window(self.with_batch(loss.with_arrays(arrays)), state, is_eager=True)

            result = Program.of(window, loss.arrays, state)(loss.arrays, state)
        else:
            result = self.window(self.with_batch(loss), state)
        loss.modules.write_judged(result.mutable)
        return result._replace(
            grads=loss.like_params(result.grads) if self.wrt is None else result.grads,
            aux=losses.unboxed(result.aux),
            per_example=losses.unboxed(result.per_example),
            mutable=trees.like_structure([result.mutable[at] for at in loss.mutable], mutable),
        )

    def call(
        self,
        params: Tree,
        args: Sequence[Tree],
        keywords: Mapping[str, Tree],
        key: jax.Array | None,
        mutable: Tree,
    ) -> LossCall:
        """Takes a call of the loss apart."""
        first, *others = arguments.entries(self.batch_axis, len(args))
        # Such a tuple may as well be meant for the parts of the first argument.
        has_parts = others and type(args[0]) in (tuple, list) and len(args[0]) == len(args)
        if not self.exact and (jax.tree.leaves(others) or (has_parts and isinstance(first, int))):
            raise ValueError(
                f"batch_axis={self.batch_axis!r} has an entry for each positional argument, and "
                "exact=False splits only the one after the weights: put all arrays with rows in "
                "that one, and give the axes of its parts and then None, as in ((1, 0), None)."
            )
        options = {"mutable": mutable, "wrt": self.wrt, "batch_axis": self.batch_axis}
        loss = LossCall.of_loss(self.loss_fn, params, args, keywords, **options)
        return dataclasses.replace(loss, key=key, keeps_numpy=not self.exact)

    def with_batch(self, loss: LossCall) -> LossCall:
        """Finds the arrays that are split."""
        if not self.exact:
            return loss.with_second_argument_as_batch()
        loss = loss.with_likeliest_batch(self.loop.length * self.loop.group_size, self.plans)
        rows = loss.size(loss.batch[0])
        with_rows = [at for at, owner in enumerate(loss.owners) if owner and loss.size(at) == rows]
        return dataclasses.replace(loss, growing=with_rows if self._is_mapped else ())

    @property
    def _replicas(self) -> Replicas | None:
        return Replicas.named(self.axis_name, self.mesh)

    @property
    def _is_mapped(self) -> bool:
        """Whether the call is one replica's, inside `pmap` or `shard_map`."""
        return bool(self.axis_name) and not self._replicas

    def window(
        self, loss: LossCall, state: StageState | None = None, *, is_eager: bool = False
    ) -> WindowResult:
        """Runs a window. This changes nothing in place, and `mutable` goes by `loss.state`."""
        state = self._first_state(loss) if state is None else state
        placement.require_support(versions.types_of(trees.gradients((loss.weights, loss.rows))))
        loss = loss.with_weights(placement.plain(loss.weights))
        loop = self._replica_loop(loss) if self._is_mapped else self.loop
        plan = loss.whole(loop, self.overwritten).plan(self.plans) if self.exact else None
        return (self._compiled if is_eager else self._run)(loop, loss, state, plan)

    def _first_state(self, loss: LossCall) -> StageState:
        state = self.loop.accumulator.init(loss.weights)
        return self.scaler.added_to(state) if self.scaler else state

    def _replica_loop(self, loss: LossCall) -> Loop:
        """The loop inside `pmap` or `shard_map`, which must know which weights are shards."""
        loop, axes, dims = self.loop, placement.as_axes(self.axis_name), loss.row_dims(loss.batch)

        def forward(weights: Tree, data: tuple[Arrays, jax.Array | None, Leaves]) -> Tree:
            batch, key, state = data
            rows = batch if self.exact else loop.sub_batch(batch, 0, dims)
            return loss.with_weights(weights).with_rows(rows).replaced(state).outputs(axes, key)[:2]

        data, sharded_over = (loss.rows, loss.key, loss.state), loop.accumulator.meter.sharded_over
        shards = traffic.weight_shards(forward, loss.weights, data, axes, sharded_over)
        return dataclasses.replace(loop, axes=axes, shards=shards)

    def _compiled(
        self, loop: Loop, loss: LossCall, state: StageState, plan: Plan | None
    ) -> WindowResult:
        """`_run` as a program that is kept for as long as the loss computes the same."""

        def window(arrays: CallArrays, closure: Arrays, state: StageState) -> WindowResult:
            closed = plan and dataclasses.replace(
                plan, traced=plan.traced._replace(closure=closure)
            )
            return self._run(loop, loss.with_arrays(arrays), state, closed)

        if plan:
            closure, memo = plan.traced.closure, plan.memo
        else:
            problem = loss.of_sub_batch(loop)
            closure, memo = problem.trace().closure, self.plans.memo(problem)
        args = (loss.arrays, closure, state)
        places = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(loss.arrays))}
        sources = tuple(places.get(id(leaf)) for leaf in closure)
        if None in sources and not (plan and plan.layout.count > 1):
            return window(*args)  # The loss itself may run, and it has a closure of its own.
        leaves, structure = jax.tree.flatten((args, loss.weights))
        key = (GradFn, self._replicas, sources, structure, *versions.types_of(leaves))
        if key not in memo:
            memo[key] = jax.jit(Program.of(window, *args).for_keeping().__call__)
        result: WindowResult = memo[key](*args)
        return result

    def _run(
        self, loop: Loop, loss: LossCall, state: StageState, plan: Plan | None
    ) -> WindowResult:
        """Adds the sub-batches up, and decides whether the window makes a step."""
        scaler, accumulator, weights = self.scaler, loop.accumulator, loss.weights
        summed, outputs, next_values = self._sum(loop, loss, state, plan)
        state, overflowed = summed.state, summed.overflowed
        if scaler:
            state = accumulator.rules.given_up(state, overflowed, alarming=~scaler.can_fall(state))
        zeros = jax.tree.map(lambda x: x if trees.is_gradient(x) else jnp.zeros_like(x), weights)
        mean = trees.with_gradients(zeros, loop.placed.total(summed.mean))
        state, _, step, _ = accumulator.close(Window(state, mean, has_loss=True))
        if scaler:
            state = scaler.after(state, overflowed=overflowed, stepped=step)

        # In float16 the unscaled gradient would underflow after all.
        dtype = trees.wide_dtype if scaler else jnp.result_type
        leaves = kernels.zeros_unless(step, trees.gradients(mean))
        pairs = zip(leaves, versions.types_of(trees.gradients(weights)), strict=True)
        leaves = [memory.in_memory_of(leaf.astype(dtype(aval.dtype)), aval) for leaf, aval in pairs]
        values = trees.select(step, next_values, self.overwritten.picked(weights))
        before = {at: loss.leaves[at] for at in outputs.mutable}
        after = {at: _agreed(loop, value, before[at]) for at, value in outputs.mutable.items()}
        return WindowResult(
            loss=summed.loss,
            grads=self.overwritten.placed(trees.with_gradients(mean, leaves), values),
            weight=jnp.where(step, summed.weight, 0),
            aux=outputs.aux,
            per_example=outputs.per_example,
            mutable=loss.moved_on(step, after, before) if self.exact else after,
            state=state,
        )

    def _sum(
        self, loop: Loop, loss: LossCall, state: StageState, plan: Plan | None
    ) -> tuple[Summed, Outputs, Arrays]:
        """The open window, its outputs, and the next values of the overwritten leaves."""
        scale = self.scaler.scale(state) if self.scaler else None
        if plan:
            whole = loss.whole(loop, self.overwritten, self._replicas)
            with plan.flags():
                if not whole.is_needless(plan):
                    window = whole.window(plan, self.max_passes, self.ways, scale)
                    done = window(state)
                    return done.summed, window.outputs(done), done.next_values
        if self.axis_name is None and loop.length > 1:
            weighted.warn_of_unnamed_axes(loss)
        plain = PlainWindow(
            loop=loop,
            weights=memory.on_device(loss.weights),
            overwritten=self.overwritten,
            axes=loop.axes,
            scale=scale,
            moved_on=loss.moved_on,
        )
        return weighted.add_up(plain, loss, state, self.ways, self._replicas, exact=self.exact)


def _agreed(loop: Loop, state: jax.Array, before: jax.Array) -> jax.Array:
    """Returns the replicas' mean of a float, and their largest value of a counter."""
    axes = loop.axes
    if differed := set(placement.varying_axes(before)) & set(axes):
        if not any(loop.shards):
            raise ValueError(
                f"The mutable state may differ over {sorted(differed)}, so it may be a shard or a "
                "copy: give every replica the whole of it, with PartitionSpec() in in_specs."
            )
        axes = tuple(axis for axis in axes if axis not in differed)  # It is a shard too.
    return exchange.agreed(state, axes)
