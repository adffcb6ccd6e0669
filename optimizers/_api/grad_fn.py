"""The function that `accumulate_value_and_grad` returns."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from paxclip.optimizers._api.frameworks.models import Model
from paxclip.optimizers._api.losses import Given, Losses, Mutable
from paxclip.optimizers._api.weighted import WeightedWindow
from paxclip.optimizers._base import (
    collectives,
    exchange,
    kernels,
    kinds,
    placement,
    trees,
    versions,
)
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._window import batches, replicas, sharding
from paxclip.optimizers._window.accumulator import Window
from paxclip.optimizers._window.loop import Loop, Summed, moved_on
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


class _Shared(NamedTuple):
    """The arguments of a call that are the same on all replicas."""

    weights: Tree
    mutable: Mutable
    state: StageState


class _Open(NamedTuple):
    """A window that has not been closed, as all replicas have it."""

    result: WindowResult
    next_values: list[jax.Array]
    overflowed: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GradFn:
    """Takes a batch's gradient one sub-batch at a time."""

    loss_fn: Callable[..., Any]
    wrt: Any
    ways: Mapping[str, str]
    scaler: Scaler | None
    overwritten: Overwritten
    loop: Loop
    mesh: Mesh | None
    exact: bool
    max_passes: int
    plans: Plans = dataclasses.field(default_factory=Plans, init=False, repr=False)

    def init(self, params: Tree) -> StageState:
        """Returns the first state."""
        state = self.loop.accumulator.init(Model(params, wrt=self.wrt).weights)
        return self.scaler.added_to(state) if self.scaler else state

    def __call__(
        self,
        params: Tree,
        batch: Tree = _NO_BATCH,
        *args: Any,
        key: jax.Array | None = None,
        mutable: Tree = None,
        state: StageState | None = None,
        **keywords: Any,
    ) -> WindowResult:
        is_dynamic = self.scaler is not None and self.scaler.is_dynamic
        if state is None and (self.loop.accumulator.rules.guards or is_dynamic):
            raise ValueError(
                f"A {'dynamic loss scale' if is_dynamic else 'guard'} needs its state: pass "
                "state=grad_fn.init(params), and then each result's."
            )
        given = Given(args if batch is _NO_BATCH else (batch, *args), keywords)
        losses, batch = self.taken_apart(params, given, key)
        model = losses.model
        result = self.window(
            losses,
            batch,
            Mutable(mutable, model.carried()),
            self.init(params) if state is None else state,
        )
        model.write(result.mutable.in_modules)
        return result._replace(grads=model.as_gradient(result.grads), mutable=result.mutable.given)

    def taken_apart(self, params: Tree, given: Given, key: jax.Array | None) -> tuple[Losses, Tree]:
        """Returns the loss with all that stays whole, and the batch."""
        if self.exact:
            unit = self.loop.length * self.loop.group_size
            losses, batch = Losses.of_call(self.loss_fn, params, given, wrt=self.wrt, unit=unit)
            return dataclasses.replace(losses, key=key), batch
        if not given.args:
            raise TypeError("Under exact=False, the batch is the argument after the weights.")
        if key is None and any(map(_is_key, [*given.args[1:], *given.keywords.values()])):
            warnings.warn(
                "paxclip: a random key after the batch goes to every sub-batch unchanged, so all "
                "draw the same numbers: pass it as key=.",
                stacklevel=3,
            )

        def loss_fn(params: Tree, rows: Tree, args: Any, keywords: Any, **more: Any) -> Any:
            return self.loss_fn(params, rows, *args, **keywords, **more)

        model = Model(params, (given.args[1:], given.keywords), self.wrt)
        return Losses(loss_fn, model, key), given.args[0]

    def window(
        self, losses: Losses, batch: Tree, mutable: Mutable, state: StageState
    ) -> WindowResult:
        """Runs a window on a model that has been taken apart. This changes nothing in place."""
        weights = losses.model.weights
        kinds.check_gradient(weights)
        placement.require_support(versions.types_of(trees.gradients((weights, batch))))
        self.overwritten.check(weights)
        reduced = [placement.typed_axes(leaf, "reduced") for leaf in trees.gradients(weights)]
        shared = _Shared(placement.plain(weights), mutable, state)
        opened, per_example = self._on_replicas(losses, batch, shared, reduced)
        return self._close(opened, shared)._replace(per_example=per_example)

    def _on_replicas(
        self, losses: Losses, batch: Tree, shared: _Shared, reduced: list[Axes]
    ) -> tuple[_Open, Tree]:
        """Sums the window in the way that the placement calls for."""
        loop, axes = self.loop, self.loop.axes
        mesh: Any = self.mesh or getattr(jax.sharding, "get_abstract_mesh", lambda: None)()
        is_explicit = replicas.are_explicit(mesh, axes)
        if any(reduced) and (is_explicit or not axes):
            return self._sum(self._for_reduced(shared.weights, reduced), losses, batch, shared)
        if is_explicit and not loop.sum_locally:
            raise ValueError(
                f"axis_name={axes!r} only serves sum_locally=True under jit: leave out both or "
                "none."
            )
        if is_explicit or self.mesh is not None:
            return self._shared_out(mesh, losses, batch, shared)
        if axes:
            loop = dataclasses.replace(loop, spread=self._spread(losses, batch, shared, axes))
        return self._sum(loop, losses, batch, shared)

    def _shared_out(
        self, mesh: Mesh, losses: Losses, batch: Tree, shared: _Shared
    ) -> tuple[_Open, Tree]:
        """Under `jit`, gives each replica of the mesh its rows, so that it can sum them locally."""

        def one_replica(loop: Loop, rows: Tree, given: Any) -> tuple[_Open, Tree]:
            shared, key, arrays = given
            own = dataclasses.replace(losses, model=losses.model.with_arrays(arrays), key=key)
            return self._sum(loop, own, rows, shared, is_folded=True)

        given = (shared, losses.key, losses.model.arrays())
        opened, rows = replicas.shared_out(one_replica, self.loop, batch, given, mesh)
        if replicas.are_explicit(mesh, self.loop.axes):
            grads = jax.tree.map(placement.sharded_like, opened.result.grads, shared.weights)
            opened = opened._replace(result=opened.result._replace(grads=grads))
        return opened, rows

    def _for_reduced(self, weights: Tree, reduced: list[Axes]) -> Loop:
        """The loop for weights that are typed `reduced`, which asks for one all-reduce a window."""
        if needy := self.loop.in_need_of_norms():
            raise ValueError(
                f"Weights typed reduced never form a sub-batch's gradient, and {needy[0]} needs "
                "its norm: remove it, or leave the weights' types plain."
            )
        pairs = zip(reduced, self.overwritten.flags(weights), strict=True)
        reduced = [() if is_overwritten else own for own, is_overwritten in pairs]
        return dataclasses.replace(
            self.loop, axes=(), sum_locally=True, spread=WeightSharding(reduced=reduced)
        )

    def _spread(self, losses: Losses, batch: Tree, shared: _Shared, axes: Axes) -> WeightSharding:
        """Finds out which weights are sharded over the replicas."""

        def forward(leaves: Any, data: tuple[Tree, Any, Mutable]) -> Any:
            weights = trees.with_gradients(shared.weights, leaves)
            return losses.call(weights, *data, axes)[:2]

        def trace() -> collectives.Traffic:
            length = 1 if self.exact else self.loop.length
            rows = batches.take(batches.split(batch, length, self.loop.group_size), 0)
            data = (rows, losses.key, shared.mutable)
            return collectives.traffic(forward, trees.gradients(shared.weights), data, axes)

        return sharding.decided(
            shared.weights, axes, self.loop.accumulator.meter.sharded_over, trace
        )

    def _sum(
        self, loop: Loop, losses: Losses, batch: Tree, shared: _Shared, *, is_folded: bool = False
    ) -> tuple[_Open, Tree]:
        """Returns the open window, and this replica's per-example outputs."""
        scale = self.scaler.scale(shared.state) if self.scaler else None
        fields: Any = {"loop": loop, "weights": shared.weights, "overwritten": self.overwritten}
        if self.exact:
            whole = losses.whole(shared.mutable, batch=batch, is_folded=is_folded, **fields)
            plan = whole.plan(self.plans)
            if not whole.is_needless(plan):
                window = whole.window(plan, self.max_passes, self.ways, scale)
                done = window(shared.state)
                return _opened(
                    done.summed, whole.outputs(window, done), done.next_values, loop, shared
                )
        weighted = WeightedWindow(losses=losses, scale=scale, is_exact=self.exact, **fields)
        return _opened(*weighted(batch, shared.mutable, shared.state, self.ways), loop, shared)

    def _close(self, opened: _Open, shared: _Shared) -> WindowResult:
        """Decides whether the window makes a step."""
        (result, next_values, overflowed), scaler, weights = opened, self.scaler, shared.weights
        accumulator, state = self.loop.accumulator, opened.result.state
        if scaler:
            state = accumulator.rules.given_up(state, overflowed, alarming=~scaler.can_fall(state))
        state, mean, step, _ = accumulator.close(Window(state, result.grads, has_loss=True))
        if scaler:
            state = scaler.after(state, overflowed=overflowed, stepped=step)
        # In float16 the unscaled gradient would underflow after all.
        dtype = trees.wide_dtype if scaler else jnp.result_type
        leaves = kernels.zeros_unless(step, trees.gradients(mean))
        pairs = zip(leaves, trees.gradients(weights), strict=True)
        leaves = [leaf.astype(dtype(weight)) for leaf, weight in pairs]
        values = trees.select(step, next_values, self.overwritten.picked(weights))
        grads = self.overwritten.placed(trees.with_gradients(mean, leaves), values)
        if self.exact:
            result = result._replace(mutable=moved_on(step, result.mutable, shared.mutable))
        return result._replace(grads=grads, weight=jnp.where(step, result.weight, 0), state=state)


def _opened(
    summed: Summed, outputs: Outputs, next_values: list[jax.Array], loop: Loop, shared: _Shared
) -> tuple[_Open, Tree]:
    """Makes the gradient and the mutable state those of all replicas."""
    zeros = jax.tree.map(lambda x: x if trees.is_gradient(x) else jnp.zeros_like(x), shared.weights)
    mutable = trees.like_structure(outputs.mutable, shared.mutable)
    result = WindowResult(
        loss=summed.loss,
        grads=trees.with_gradients(zeros, loop.placed.total(summed.mean)),
        weight=summed.weight,
        aux=outputs.aux,
        per_example=None,
        mutable=jax.tree.map(functools.partial(_agreed, loop.placed), mutable, shared.mutable),
        state=summed.state,
    )
    return _Open(result, next_values, summed.overflowed), outputs.per_example


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _agreed(placed: WeightSharding, state: jax.Array, before: Any) -> Any:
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
