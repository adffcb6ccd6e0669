"""The function that `accumulate_value_and_grad` returns."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from paxclip.optimizers._api import arguments, losses, weighted
from paxclip.optimizers._api.losses import CallArrays, LossCall, Mutable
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
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import sharing
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._window import batches, traffic
from paxclip.optimizers._window.accumulator import Window
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.plain import PlainWindow
from paxclip.optimizers._window.scaling import Scaler
from paxclip.optimizers._window.sharding import WeightSharding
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


class _Open(NamedTuple):
    """A window that has not been closed, as all replicas have it."""

    result: WindowResult
    next_values: Arrays
    overflowed: jax.Array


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
        return self._first_state(LossCall.of_loss(self.loss_fn, params, (), {}, wrt=self.wrt))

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
        loss = dataclasses.replace(loss, keeps_numpy=not self.exact)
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
        loss.modules.write_judged(result.mutable.in_modules)
        return result._replace(
            grads=loss.like_params(result.grads) if self.wrt is None else result.grads,
            aux=losses.unboxed(result.aux),
            per_example=losses.unboxed(result.per_example),
            mutable=result.mutable.given,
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
        loss = LossCall.of_loss(
            self.loss_fn, params, args, keywords, wrt=self.wrt, batch_axis=self.batch_axis
        )
        return dataclasses.replace(loss, key=key, mutable=mutable)

    def with_batch(self, loss: LossCall) -> LossCall:
        """Finds the arrays that are split."""
        if not self.exact:
            return loss.with_second_argument_as_batch()
        unit = self.loop.length * self.loop.group_size
        rows = loss.likeliest_rows(unit, self.plans)
        loss = loss.with_batch_of(rows)
        with_rows = [at for at, owner in enumerate(loss.owners) if owner and loss.size(at) == rows]
        return dataclasses.replace(loss, growing=with_rows if self._is_mapped else ())

    @property
    def _is_mapped(self) -> bool:
        """Whether the call is one replica's, inside `pmap` or `shard_map`."""
        return bool(self.axis_name) and not Replicas.named(self.axis_name, self.mesh)

    def window(
        self, loss: LossCall, state: StageState | None = None, *, is_eager: bool = False
    ) -> WindowResult:
        """Runs a window in the way that the placement calls for. This changes nothing in place."""
        state = self._first_state(loss) if state is None else state
        placement.require_support(versions.types_of(trees.gradients((loss.weights, loss.rows))))
        replicas = Replicas.named(self.axis_name, self.mesh) or _of_reduced(loss.weights)
        loss, loop = loss.with_weights(placement.plain(loss.weights)), self.loop
        if self._is_mapped:
            loop = dataclasses.replace(loop, axes=placement.as_axes(self.axis_name))
            loop = dataclasses.replace(loop, spread=self._spread(loop, loss))
        plan = loss.whole(loop, self.overwritten).plan(self.plans) if self.exact else None
        if is_eager:
            return self._compiled(loop, loss, state, plan, replicas)
        return self._close(loss, *self._sum(loop, loss, state, plan, replicas))

    def _first_state(self, loss: LossCall) -> StageState:
        state = self.loop.accumulator.init(loss.weights)
        return self.scaler.added_to(state) if self.scaler else state

    def _compiled(
        self,
        loop: Loop,
        loss: LossCall,
        state: StageState,
        plan: Plan | None,
        replicas: Replicas | None,
    ) -> WindowResult:
        """Runs the window as a program that is kept for as long as the loss computes the same."""

        def window(
            arrays: CallArrays, rows: Arrays, closure: Arrays, state: StageState
        ) -> WindowResult:
            traced = loss.with_arrays(arrays).with_rows(rows)
            closed = plan and dataclasses.replace(
                plan, traced=plan.traced._replace(closure=closure)
            )
            return self._close(traced, *self._sum(loop, traced, state, closed, replicas))

        if plan:
            closure, memo = plan.traced.closure, plan.memo
        else:
            problem = loss.of_sub_batch(loop)
            closure, memo = problem.trace().closure, self.plans.memo(problem)
        args = (loss.arrays, loss.rows, closure, state)
        places = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(loss.arrays))}
        sources = tuple(places.get(id(leaf)) for leaf in closure)
        if None in sources and not (plan and plan.layout.count > 1):
            return window(*args)  # The loss itself may run, and it has a closure of its own.
        leaves, structure = jax.tree.flatten((args, loss.weights))
        key = (GradFn, replicas, sources, structure, *versions.types_of(leaves))
        if key not in memo:
            memo[key] = jax.jit(Program.of(window, *args).for_keeping().__call__)
        result: WindowResult = memo[key](*args)
        return result

    def _spread(self, loop: Loop, loss: LossCall) -> WeightSharding:
        """Finds out which weights are sharded over the replicas."""

        def forward(weights: Tree, data: tuple[Arrays, jax.Array | None, Mutable]) -> Tree:
            batch, key, mutable = data
            rows = batches.take(batch, 0, 1 if self.exact else loop.length, loop.group_size)
            traced = loss.with_weights(weights).with_rows(rows)
            return traced.with_state(mutable).outputs(loop.axes, key)[:2]

        data, sharded_over = (loss.rows, loss.key, loss.state), loop.accumulator.meter.sharded_over
        return traffic.weight_sharding(forward, loss.weights, data, loop.axes, sharded_over)

    def _sum(
        self,
        loop: Loop,
        loss: LossCall,
        state: StageState,
        plan: Plan | None,
        replicas: Replicas | None,
    ) -> tuple[_Open, Tree]:
        """Returns the open window, and this replica's per-example outputs."""
        scale = self.scaler.scale(state) if self.scaler else None
        if plan:
            whole = loss.whole(loop, self.overwritten, replicas)
            with plan.flags():
                if not whole.is_needless(plan):
                    window = whole.window(plan, self.max_passes, self.ways, scale)
                    done = window(state)
                    return _opened(loop, loss, done.summed, window.outputs(done), done.next_values)
        unnamed = placement.varying_axes(loss.rows[0]) if loss.rows and loop.length > 1 else ()
        held = {axis for x in trees.gradients(loss.weights) for axis in placement.varying_axes(x)}
        if (axes := tuple(x for x in unnamed if x not in held)) and self.axis_name is None:
            why = "is given one replica's rows, and no axis_name. Name the axis"
            sharing.warn(Replicas(placement.current_mesh(), axes), why)
        plain = PlainWindow(
            loop=loop,
            weights=memory.on_device(loss.weights),
            overwritten=self.overwritten,
            axes=loop.axes,
            scale=scale,
            moved_on=Mutable.moved_on,
        )
        added, outputs = weighted.add_up(plain, loss, state, self.ways, replicas, exact=self.exact)
        return _opened(loop, loss, added.summed, outputs, added.next_values)

    def _close(self, loss: LossCall, opened: _Open, per_example: Tree) -> WindowResult:
        """Decides whether the window makes a step."""
        (result, next_values, overflowed), scaler, weights = opened, self.scaler, loss.weights
        accumulator, state = self.loop.accumulator, opened.result.state
        if scaler:
            state = accumulator.rules.given_up(state, overflowed, alarming=~scaler.can_fall(state))
        state, mean, step, _ = accumulator.close(Window(state, result.grads, has_loss=True))
        if scaler:
            state = scaler.after(state, overflowed=overflowed, stepped=step)
        # In float16 the unscaled gradient would underflow after all.
        dtype = trees.wide_dtype if scaler else jnp.result_type
        leaves = kernels.zeros_unless(step, trees.gradients(mean))
        pairs = zip(leaves, versions.types_of(trees.gradients(weights)), strict=True)
        leaves = [memory.in_memory_of(leaf.astype(dtype(aval.dtype)), aval) for leaf, aval in pairs]
        values = trees.select(step, next_values, self.overwritten.picked(weights))
        mutable = result.mutable
        if self.exact:
            mutable = Mutable.moved_on(step, mutable, loss.state.only(mutable.in_modules))
        return result._replace(
            grads=self.overwritten.placed(trees.with_gradients(mean, leaves), values),
            weight=jnp.where(step, result.weight, 0),
            per_example=per_example,
            mutable=mutable,
            state=state,
        )


def _of_reduced(weights: Tree) -> Replicas | None:
    """The replicas over which weights are typed `reduced`, which asks for one all-reduce."""
    for leaf in trees.gradients(weights):
        if axes := placement.typed_axes(leaf, "reduced"):
            return Replicas(placement.recent_jax.typeof(leaf).sharding.mesh, axes)
    return None


def _opened(
    loop: Loop, loss: LossCall, summed: Summed, outputs: Outputs, next_values: Arrays
) -> tuple[_Open, Tree]:
    """Makes the gradient and the mutable state those of all replicas."""
    zeros = jax.tree.map(lambda x: x if trees.is_gradient(x) else jnp.zeros_like(x), loss.weights)
    before = loss.state.only(outputs.mutable.in_modules)
    after = trees.like_structure(outputs.mutable, before)
    result = WindowResult(
        loss=summed.loss,
        grads=trees.with_gradients(zeros, loop.placed.total(summed.mean)),
        weight=summed.weight,
        aux=outputs.aux,
        per_example=None,
        mutable=jax.tree.map(functools.partial(_agreed, loop.placed), after, before),
        state=summed.state,
    )
    return _Open(result, next_values, summed.overflowed), outputs.per_example


def _agreed(placed: WeightSharding, state: jax.Array, before: jax.Array) -> jax.Array:
    """Returns the replicas' mean of a float, and their largest value of a counter."""
    axes = placed.axes
    if differed := set(placement.varying_axes(before)) & set(axes):
        if not any(placed.shards):
            raise ValueError(
                f"The mutable state may differ over {sorted(differed)}, so it may be a shard or a "
                "copy: give every replica the whole of it, with PartitionSpec() in in_specs."
            )
        axes = tuple(axis for axis in axes if axis not in differed)  # It is a shard too.
    return exchange.agreed(state, axes)
