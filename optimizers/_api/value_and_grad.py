"""Accumulation inside one compiled step, for any loss function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from paxclip.optimizers._api.losses import Loss, Losses, joined_aux
from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Guard, as_guards
from paxclip.optimizers._window import batches, replicas
from paxclip.optimizers._window.accumulator import Accumulator, Window
from paxclip.optimizers._window.loop import Loop, PassFn
from paxclip.optimizers._window.meter import Meter, stacked_by
from paxclip.optimizers._window.parts import Parts
from paxclip.optimizers._window.reducers import Reducer
from paxclip.optimizers._window.rules import Rules
from paxclip.optimizers._window.two_passes import TwoPasses


class WindowResult(NamedTuple):
    """The full batch's loss, gradients and state. Dropped sub-batches count for nothing in it.

    Attributes:
        loss: The weighted mean loss. If no sub-batch was kept, it is the plain mean of all, so a
            NaN shows. With `combine`, it is that function's result.
        grads: The weighted mean gradient, or zeros where the window must make no step.
        weight: The total weight, or 0 where the window must make no step. Pass it to the optimizer
            as `loss_weight`.
        aux: The weighted mean of each `Loss.aux` or `Parts.aux`, and the `aux` of `combine`.
        per_example: The rows of each `Loss.per_example` or `Parts.rows` in the batch's order, even
            if dropped.
        mutable: The mutable state after the last kept sub-batch.
        state: The counters and the guards' records, for `metrics` and for the next call.
    """

    loss: jax.Array
    grads: Tree
    weight: jax.Array
    aux: Tree
    per_example: Tree
    mutable: Tree
    state: StageState


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _ValueAndGrad:
    losses: Losses
    loop: Loop
    mesh: Mesh | None
    mesh_axis: str | None

    def init(self, params: Tree) -> StageState:
        """Returns the first state."""
        return self.loop.accumulator.init(params)

    def __call__(
        self,
        params: Tree,
        batch: Tree,
        *,
        key: jax.Array | None = None,
        mutable: Tree = None,
        state: StageState | None = None,
    ) -> WindowResult:
        accumulator = self.loop.accumulator
        if state is None and accumulator.rules.guards:
            raise ValueError(
                "A guard needs its state: pass state=grad_fn.init(params), and then each result's."
            )
        first_state = self.init(params) if state is None else state

        def run(rows: Tree) -> tuple[WindowResult, Tree]:
            return self._sum(params, rows, key, mutable, first_state)

        if self.mesh is None or self.mesh_axis is None:
            result, per_example = run(batch)
        else:
            layout = (self.mesh, self.mesh_axis, self.loop)
            result, own = replicas.over_replicas(run, batch, *layout)
            per_example = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), own)

        closed = accumulator.close(Window(result.state, result.grads, has_loss=True))
        grads = [
            jnp.where(closed.step, mean, 0).astype(jnp.result_type(param))
            for mean, param in zip(*map(trees.gradients, (closed.mean, params)), strict=True)
        ]
        return result._replace(
            grads=trees.with_gradients(result.grads, grads),
            weight=jnp.where(closed.step, result.weight, 0),
            per_example=per_example,
            state=closed.state,
        )

    def _sum(
        self, params: Tree, batch: Tree, key: jax.Array | None, mutable: Tree, state: StageState
    ) -> tuple[WindowResult, Tree]:
        """Returns the result before the window closes, and this replica's per-example outputs."""
        axis, losses = self.loop.axis_name, self.losses
        local = params if axis is None else placement.make_varying(params, axis)
        if losses.combine is None:
            pass_fn: PassFn = functools.partial(losses.one_pass, local)
            pass_fn = pass_fn if axis is None else replicas.as_partial(pass_fn, axis)
            summed = self.loop(pass_fn, batch, params=local, state=state, key=key, mutable=mutable)
            per_example, reported = self._in_row_order(summed.outputs.per_example, batch), None
        else:
            summed, per_example, reported = TwoPasses(
                loop=self.loop,
                parts_fn=functools.partial(losses.parts_pass, local),
                combine=losses.combined,
                params=params,
                batch=batch,
                key=key,
            )(state, mutable)
        mean, mutable = summed.mean, summed.mutable
        if axis is not None:
            mean = jax.lax.psum(mean, axis)
            mutable = jax.tree.map(lambda x: _agreed(x, axis), mutable)
        zeros = jax.tree.map(lambda x: x if trees.is_gradient(x) else jnp.zeros_like(x), params)
        reducer, outputs = Reducer(summed.kept, axis), summed.outputs
        aux = jax.tree.map(lambda values: reducer.mean(values, outputs.weight), outputs.aux)
        result = WindowResult(
            loss=summed.loss,
            grads=trees.with_gradients(zeros, mean),
            weight=summed.weight,
            aux=joined_aux(aux, reported),
            per_example=None,
            mutable=mutable,
            state=summed.state,
        )
        return result, per_example

    def _in_row_order(self, stacked: Tree, batch: Tree) -> Tree:
        """Orders outputs that have a row for each of a sub-batch's rows, or for each group."""
        rows, size = batches.check_rows(batch, 1) // self.loop.length, self.loop.group_size
        return jax.tree.map(
            lambda x: batches.in_row_order(x, size if x.shape[1] == rows else 1), stacked
        )


def _agreed(state: jax.Array, axis: str) -> Any:
    """Returns the replicas' mean of a float, and their largest value of a counter."""
    return jax.lax.pmean(state, axis) if trees.is_gradient(state) else jax.lax.pmax(state, axis)


def accumulate_value_and_grad(
    loss_fn: Callable[..., jax.Array | Loss | Parts],
    *,
    num_sub_batches: int,
    combine: Callable[[Tree, Parts], jax.Array | Loss] | None = None,
    group_size: int = 1,
    on_anomaly: str = "drop",
    max_sub_batch_norm: float | None = None,
    guard: Guard | Sequence[Guard] | None = None,
    stacked: Sequence[str] = (),
    axis_name: str | None = None,
    sum_locally: bool = False,
    mesh: Mesh | None = None,
    name: str = "sub_batches",
) -> _ValueAndGrad:
    """Turns a loss into a function that takes a batch's gradient one sub-batch at a time.

    >>> def loss_fn(w, x):
    ...     return jnp.mean(w * x)
    >>> grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2)
    >>> float(grad_fn(1.0, jnp.array([1.0, jnp.nan, 3.0, 0.0])).grads)
    2.0

    With K sub-batches, sub-batch i holds rows i, i + K, i + 2K and so on of every array in the
    batch. Each gets a random key of its own, and the mutable state that the last kept one left.

    A loss that is no weighted mean of the sub-batches' losses needs `combine`:

    >>> def parts_fn(w, x):
    ...     return Parts(sums=jnp.sum(w * x))
    >>> grad_fn = accumulate_value_and_grad(
    ...     parts_fn, num_sub_batches=2, combine=lambda w, parts: parts.sums**2
    ... )
    >>> float(grad_fn(1.0, jnp.array([1.0, 2.0])).grads)
    18.0

    Args:
        loss_fn: Takes `(params, sub_batch)`, and the keywords `key` and `mutable` where
            `grad_fn` is given them. Returns the mean loss or a `Loss`, or `Parts` for `combine`.
        num_sub_batches: K, which must divide the number of rows.
        combine: Takes `(params, parts)`, where `parts` are those of the whole batch. Returns the
            loss, or `Loss(value, aux=...)`. Unless its derivatives depend on counts alone, each
            sub-batch runs forward twice. After an anomaly, the window is run again without that
            sub-batch, or makes no step if the parts have rows.
        group_size: How many adjacent rows stay in one sub-batch, such as 2 for preference pairs.
            Sub-batch i then holds groups i, i + K, i + 2K and so on.
        on_anomaly: `"drop"` or `"skip_window"`, as in `accumulate`.
        max_sub_batch_norm: As in `accumulate`.
        guard: As in `accumulate`.
        stacked: As in `accumulate`.
        axis_name: The data-parallel axis of `pmap` or `shard_map`, or of `mesh`. The results
            are then those of all replicas together.
        sum_locally: All-reduce the gradient over `axis_name` once, and not for each sub-batch.
            Each replica then holds a sum of the model's full size. A sub-batch's norm is never
            known, so only NaN and infinity can be detected.
        mesh: The mesh, for `sum_locally` under `jit`.
        name: The prefix of this stage's metrics.

    Returns:
        A function `grad_fn(params, batch, *, key=None, mutable=None, state=None)` that returns a
        `WindowResult`. Guards need `state`, and `grad_fn.init(params)` gives the first one.

    Raises:
        ValueError: An argument is not valid, or `sum_locally` is paired with a threshold or a guard
            that needs sub-batch norms. `grad_fn` also raises it where the rows do not divide into
            K sub-batches, where a guard has no `state`, or where parts have the wrong shape.
        TypeError: `guard` is no guard, or `combine` is no function. `grad_fn` also raises it where
            `loss_fn` or `combine` returns the wrong kind of value.
    """
    if sum_locally and axis_name is None:
        raise ValueError("sum_locally=True needs the replica axis: give axis_name=.")
    if mesh is not None and not sum_locally:
        raise ValueError("mesh= only serves sum_locally=True: under jit, leave out both or none.")
    rules = Rules(
        length=num_sub_batches,
        on_anomaly=on_anomaly,
        max_norm=max_sub_batch_norm,
        guards=as_guards(guard),
        name=name,
    )
    accumulator = Accumulator(
        rules=rules,
        meter=Meter(layer_rank=stacked_by(stacked)),
        constrain=trees.unchanged if mesh is None else replicas.kept_on_replica(mesh),
    )
    inner_axis = axis_name if mesh is None else replicas.AXIS
    loop = Loop(
        accumulator=accumulator,
        axis_name=inner_axis,
        sum_locally=sum_locally,
        group_size=group_size,
    )
    return _ValueAndGrad(losses=Losses(loss_fn, combine), loop=loop, mesh=mesh, mesh_axis=axis_name)
