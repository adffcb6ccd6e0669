"""Accumulation inside one compiled step, for any loss function."""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax.sharding import Mesh

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.grad_fn import GradFn
from paxclip.optimizers._api.losses import Loss
from paxclip.optimizers._base import checks
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Guard
from paxclip.optimizers._split.tiles.tiling import Tiling
from paxclip.optimizers._window import reducers
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.meter import Meter, stacked_by
from paxclip.optimizers._window.scaling import Scaler
from paxclip.optimizers._window.verdicts import Rules


def accumulate_value_and_grad(
    loss_fn: Callable[..., jax.Array | tuple[jax.Array, Tree] | Loss],
    *,
    num_sub_batches: int,
    batch_axis: Tree = 0,
    num_tiles: int | None = None,
    exact: bool = True,
    max_passes: int = 4,
    group_size: int = 1,
    wrt: Tree = None,
    reduce: str | Mapping[str, Tree] = "mean",
    loss_scale: float | str | None = None,
    overwritten: Sequence[str] = (),
    on_anomaly: str = "drop",
    max_sub_batch_norm: float | None = None,
    guard: Guard | Sequence[Guard] | None = None,
    stacked: Sequence[str] = (),
    axis_name: str | tuple[str, ...] | None = None,
    sharded_over: Tree = None,
    mesh: Mesh | None = None,
    name: str = "sub_batches",
) -> GradFn:
    """Turns a loss into a function that takes a batch's gradient one sub-batch at a time.

    It splits the loss as `sub_batched` does, and also judges each sub-batch. The result is the big
    batch's, without the rows of the sub-batches that are anomalies.

    >>> def loss_fn(w, x):
    ...     return jnp.mean(w * x)
    >>> grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=2)
    >>> float(grad_fn(1.0, jnp.array([1.0, jnp.nan, 3.0, 0.0])).grads)
    2.0

    With K sub-batches, sub-batch i holds rows i, i + K, i + 2K and so on. Adjacent rows that the
    loss couples, such as pairs, stay together.

    Args:
        loss_fn: Takes the weights, and then what `grad_fn` is given, except `state`. Returns the
            loss, a pair of the loss and its `aux`, or a `Loss`.
        num_sub_batches: K, which must divide the number of rows.
        batch_axis: As in `sub_batched`. Each array of `Loss.per_example` keeps its rows where the
            loss has put them.
        num_tiles: As in `sub_batched`. Verdicts still go by sub-batch.
        exact: False takes each sub-batch for a batch of its own, as ghost batch norm does. The
            result is then the mean of their losses, by the weights that they declare. Only the
            argument after the weights is split. Each sub-batch gets a `key` of its own, and the
            mutable state that the last kept one left.
        max_passes: As in `sub_batched`.
        group_size: The least number of adjacent rows that stay in one sub-batch. Sub-batch i then
            holds groups i, i + K, i + 2K and so on.
        wrt: Picks the weights that are trained. The others have no gradient, no buffer and no part
            in a norm. For an NNX module it is one of NNX's filters, such as `nnx.LoRAParam`, and
            the gradient is then an `nnx.State`. For any other tree it is a function of a leaf, or
            a prefix tree of booleans, and the gradient has `None` for the other leaves. The
            default is every float, except a module's statistics, caches and intermediates.
        reduce: Asks for an entry of `aux` from each sub-batch by itself, reduced by `"mean"`,
            `"sum"`, `"max"` or `"min"`. A dictionary gives the way for each entry that it names.
            The other entries are the whole batch's, or under `exact=False` a weighted mean.
        loss_scale: A factor for the loss during the backward pass, for float16: a number, or
            `"dynamic"` to follow the gradient's size. The gradient is unscaled before anything
            sees it, and is returned in float32 or wider. A window that overflows makes no step.
        overwritten: Regular expressions for the leaves whose gradient is their next value, beyond
            Flax's FP8 collection. They are in no norm. The result's `grads` holds their maximum
            over the kept sub-batches, or their old value where the window makes no step.
        on_anomaly: `"drop"` or `"skip_window"`, as in `accumulate`.
        max_sub_batch_norm: As in `accumulate`.
        guard: As in `accumulate`.
        stacked: As in `accumulate`.
        axis_name: The data-parallel axis of `pmap` or `shard_map`, or of the mesh, or a tuple of
            such axes. The results are then those of all replicas together, and the gradient is
            all-reduced once a window. Under `jit` it is as in `sub_batched`, with the same default.
        sharded_over: Which weights are shards, as in `global_norm`. It is needed where neither
            JAX's types nor the loss's own gathering of a weight shows that.
        mesh: Under `jit`, the mesh that has `axis_name`. The default is the one that
            `jax.set_mesh` has set.
        name: The prefix of this stage's metrics.

    Returns:
        A function `grad_fn(params, batch, *more, key=None, mutable=None, state=None, **keywords)`
        that returns a `WindowResult`. `params` is a tree of weights, an Equinox module, or an NNX
        module, whose random streams and statistics are updated in place. The batch is the arrays in
        all its further arguments that have the usual number of rows. Guards and a dynamic loss
        scale need `state`, and `grad_fn.init(params)` gives the first one.

    Raises:
        ValueError: An argument is not valid. `grad_fn` also raises it where the rows do not divide
            into K sub-batches, where `state` is missing, where the loss needs more than
            `max_passes`, or where it cannot tell which weights are shards.
        TypeError: `loss_fn` is no function, or `guard` is no guard. `grad_fn` also raises it where
            `loss_fn` returns the wrong kind of value.
    """
    arguments.require_function(loss_fn)
    arguments.check_batch_axis(batch_axis)
    arguments.check_mesh(axis_name, mesh)
    rules = Rules(
        length=num_sub_batches,
        on_anomaly=on_anomaly,
        max_norm=max_sub_batch_norm,
        guards=guard,
        name=name,
    )
    checks.flag("exact", exact)
    checks.count("max_passes", max_passes)
    meter = Meter(layer_rank=stacked_by(stacked), sharded_over=sharded_over)
    loop = Loop(
        accumulator=Accumulator(rules=rules, meter=meter),
        group_size=group_size,
        tiling=Tiling(num_tiles),
        is_scaled=loss_scale is not None,
    )
    scale_name = "loss_scale" if name == "sub_batches" else f"{name}_loss_scale"
    return GradFn(
        loss_fn=loss_fn,
        batch_axis=batch_axis,
        wrt=wrt,
        ways=reducers.checked_ways(reduce),
        scaler=None if loss_scale is None else Scaler(loss_scale, scale_name),
        overwritten=Overwritten(overwritten),
        loop=loop,
        axis_name=axis_name,
        mesh=mesh,
        exact=exact,
        max_passes=max_passes,
    )
