"""A loss that runs in sub-batches, and is otherwise the same function, and its description."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax.numpy as jnp
from jax.sharding import Mesh

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.calls import Call, Planned
from paxclip.optimizers._base import checks, flags, garbage
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split import hints, report
from paxclip.optimizers._split.report import Explanation
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.run import differentiable, local_sums
from paxclip.optimizers._split.sizes import dropping
from paxclip.optimizers._split.tiles import heads
from paxclip.optimizers._split.tiles.tiling import Tiling

P = ParamSpec("P")
R = TypeVar("R")


def sub_batched(
    loss_fn: Callable[P, R],
    *,
    num_sub_batches: int,
    has_aux: bool = False,
    batch_argnums: int | Sequence[int] | None = None,
    batch_axis: Tree = 0,
    num_tiles: int | None = None,
    max_passes: int = 4,
    axis_name: str | tuple[str, ...] | None = None,
    mesh: Mesh | None = None,
) -> Callable[P, R]:
    """Makes a loss run one sub-batch at a time, with the value and derivative that it had.

    >>> def loss_fn(w, x):
    ...     return jnp.sum(w * x) ** 2 / jnp.sum(x > 0)
    >>> loss = sub_batched(loss_fn, num_sub_batches=2)
    >>> float(jax.grad(loss)(1.0, jnp.array([1.0, 2.0, 3.0, 0.0])))
    24.0

    Write the loss for the whole batch. It judges nothing, so a NaN comes out as a NaN. To drop bad
    sub-batches, use `accumulate_value_and_grad`.

    Args:
        loss_fn: Any function that JAX can trace. Its arguments may hold NNX modules, which are
            updated in place, and Equinox modules.
        num_sub_batches: K. Where it does not divide the rows, there may be a few more sub-batches,
            and the last may be shorter. A callback under `row_wise`, or `custom_partitioning`,
            runs at one size only, and raises K to a divisor of the rows.
        has_aux: Whether `loss_fn` returns a pair of the loss and anything else, such as metrics or
            updated state. Those are the whole batch's too.
        batch_argnums: The positions of the arguments that hold the batch. The default is all after
            the first, and all keywords. Modules, scalars, single keys and arrays with another
            number of rows stay whole, and are cut where they meet rows.
        batch_axis: The dimension that counts the rows, such as 1 for `[time, rows, features]`. An
            array that lacks it takes the nearest, as labels of shape `[rows]` do. Like `in_axes` of
            `jax.vmap`, it may be a tuple with an entry for each of the batch's positional
            arguments, and an entry may be a tree prefix, with `None` for no rows. Any other tree
            is the entry of the first of them, and the rest have their rows first.
        num_tiles: Into how many tiles of tokens each sub-batch's logits are cut, so that they are
            never held whole. The default chooses, and cuts only where that saves a fifth of the
            memory. 1 is off.
        max_passes: How often each sub-batch may run forward through the model. A sum of means
            takes 1, a contrastive loss 2, and each layer of batch norm one more.
        axis_name: Under `jit`, the axis of the mesh that splits the rows, or a tuple of such axes.
            Each replica along it then sums its own rows, and the gradient is all-reduced once. The
            default is the explicit axes that shard the rows and no weight, and `()` is off. Weights
            that a named axis shards are gathered once, and each replica holds a sum of their full
            size. Inside `pmap` or `shard_map` it is not needed, and is refused.
        mesh: The mesh that has `axis_name`. The default is the one that `jax.set_mesh` has set.

    Returns:
        A function with the arguments and the results of `loss_fn`. It has reverse derivatives, as
        `jax.grad` takes, by any argument and by what `loss_fn` closes over.

    Raises:
        ValueError: An argument is not valid. The function also raises it where the batch has no
            rows, or where the loss needs more than `max_passes`.
        TypeError: `loss_fn` is no function. The function also raises it where `has_aux` is set and
            `loss_fn` returns no pair.
    """
    arguments.require_function(loss_fn)
    checks.count("num_sub_batches", num_sub_batches)
    arguments.check_batch_axis(batch_axis)
    checks.count("max_passes", max_passes)
    arguments.check_mesh(axis_name, mesh)
    kept, tiling = Plans(), Tiling(num_tiles)

    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        result = loss_fn(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"loss_fn returned a {type(result).__name__}, and has_aux=True: return a pair of "
                "the loss and the rest."
            )
        return result

    @functools.wraps(loss_fn, updated=())
    def split(*args: P.args, **kwargs: P.kwargs) -> R:
        replicas = Replicas.named(axis_name, mesh)
        if axis_name and not replicas:
            raise ValueError(
                f"axis_name={axis_name!r} belongs to a pmap or a shard_map around this call, where "
                "the loss is one replica's and its gradient is all-reduced once in any case: leave "
                "axis_name out. For the loss of all replicas' rows, give axis_name to "
                "accumulate_value_and_grad."
            )
        if num_sub_batches == num_tiles == 1:
            return loss_fn(*args, **kwargs)
        with flags.standard():
            call = Call.of(checked, args, kwargs, batch_argnums, batch_axis)
            planned = num_sub_batches > 1 and call.planned(num_sub_batches, kept, tiling=tiling)
        if planned and hints.are_welcome() and heads.is_all_head(planned.traced.graph):
            with hints.asking(max(num_sub_batches, num_tiles or 1)):
                return loss_fn(*args, **kwargs)
        report.warn(planned.cost(num_sub_batches) if planned else None)
        result: R
        if planned and planned.plan.layout.count > 1:
            result, changes = _run(planned, max_passes, replicas)
        elif in_tiles := call.in_tiles(tiling, kept):
            result, changes = in_tiles()
        else:
            return loss_fn(*args, **kwargs)
        call.modules.write(changes)
        return result

    return split


@flags.standard()
@garbage.uncollected()
def explain(
    loss_fn: Callable[..., Tree],
    /,
    *args: Tree,
    num_sub_batches: int,
    batch_argnums: int | Sequence[int] | None = None,
    batch_axis: Tree = 0,
    num_tiles: int | None = None,
    **kwargs: Tree,
) -> Explanation:
    """Tells how a loss is split: its passes, its tiles, and what crosses rows, by file and line.

    >>> def loss_fn(w, x):
    ...     return jnp.var(w * x)
    >>> explain(loss_fn, jnp.ones(()), jnp.ones(8), num_sub_batches=4).passes
    2

    It runs nothing, and refuses no number of passes.

    Args:
        loss_fn: As in `sub_batched`. The first array that it returns is taken for the loss.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        num_sub_batches: As in `sub_batched`.
        batch_argnums: As in `sub_batched`.
        batch_axis: As in `sub_batched`.
        num_tiles: As in `sub_batched`.
        **kwargs: Its keywords.

    Returns:
        An `Explanation`.

    Raises:
        ValueError: An argument is not valid, or the batch has no rows.
        TypeError: `loss_fn` is no function.
    """
    arguments.require_function(loss_fn)
    checks.count("num_sub_batches", num_sub_batches)
    call = Call.of(loss_fn, args, kwargs, batch_argnums, batch_axis)
    planned = call.planned(num_sub_batches, tiling=(tiling := Tiling(num_tiles)))
    plan = dropping.finished(planned.plan)
    cost = planned._replace(plan=plan).cost(num_sub_batches)
    if plan.layout.count > 1:
        tiles = differentiable.tiles(plan)
    else:
        tiles = tiling.found(planned.problem.function, planned.problem.types)
    return report.explanation(plan, differentiable.passes(plan), cost, tiles)


def _run(planned: Planned, max_passes: int, replicas: Replicas | None) -> Tree:
    """Returns what `Call.run` would."""
    plan, problem, traced, arrays = planned
    plan = local_sums.shared_out(plan, problem, replicas)
    with plan.flags():
        inexact = "use accumulate_value_and_grad with exact=False"
        report.check(plan, differentiable.passes(plan), max_passes, inexact)
        inputs = [*map(jnp.asarray, arrays), *traced.closure]
        outputs = None if replicas else local_sums.in_shard_map(plan, problem, inputs)
        outputs = outputs or differentiable.call(plan, inputs)
    return traced.results.filled(outputs)
