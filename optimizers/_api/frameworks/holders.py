"""Making steps on the weights, also where an `nnx.Optimizer` or a `TrainState` holds them."""

import dataclasses
import functools
import sys
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._api.accumulate import Adapter
from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base import dtypes, flags, trees
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.ledger import Ledger

T = TypeVar("T")


@flags.standard()
def apply_gradients(
    tx: Any, grads: Tree, state: Tree, params: Tree = None, **extra_args: Tree
) -> Any:
    """Gives an optimizer a gradient, and returns the next weights and the next state.

    >>> from paxclip.optimizers import accumulate
    >>> tx, params = accumulate(optax.sgd(1.0), num_sub_batches=2), jnp.array(0.0)
    >>> params, state = apply_gradients(tx, jnp.array(8.0), tx.init(params), params, loss_weight=1)
    >>> float(apply_gradients(tx, jnp.array(0.0), state, params, loss_weight=3)[0])
    -2.0

    The result is that of `tx.update` and `optax.apply_updates`. Where `tx` is the result of
    `accumulate` itself, and no chain that holds it, a call that makes no step does not touch the
    weights, which is faster. Donate `params` and `state` to `jit`, so that they are not copied.

    With Flax NNX, call `apply_gradients(optimizer, grads, model)` on an `nnx.Optimizer`. That
    updates both in place, and returns nothing. A pass has already moved the model's statistics,
    such as batch norm's. So make `before = nnx.clone(model)` ahead of it, and pass `before=before`.
    The statistics then go back where the sub-batch is skipped.

    Args:
        tx: Any optax optimizer.
        grads: The gradient. A leaf of `params` whose gradient is `None` stays as it is.
        state: The optimizer's state.
        params: The weights, or an Equinox module.
        **extra_args: Keywords for `tx.update`, such as `loss_weight`.

    Returns:
        The next `params` and the next state.

    Raises:
        TypeError: The arguments have neither of the two forms.
        ValueError: `grads` does not fit `params`, `loss_weight` is given to an optimizer without
            `accumulate`, or a model with statistics lacks `before`. A model that
            `accumulate_value_and_grad` has just been given needs none.
    """
    nnx = graphs.nnx()
    if nnx and isinstance(tx, nnx.Optimizer) and graphs.is_module(state) and params is None:
        return _update_nnx(tx, grads, state, extra_args)
    if params is None or not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            "apply_gradients lacks an argument or its optimizer: call apply_gradients(tx, grads, "
            "state, params), or apply_gradients(optimizer, grads, model) for an nnx.Optimizer."
        )
    weights = _with_gradient(params, grads)
    if isinstance(tx.update, Adapter):
        new, state = tx.update.advance(grads, state, weights, **extra_args)
    else:
        if "loss_weight" in extra_args and not Ledger.find(state):
            raise ValueError(
                "loss_weight= has no effect on an optimizer that holds no accumulate(), so a "
                "weight of 0 would still make a step: use accumulate(tx, num_sub_batches=1)."
            )
        update = optax.with_extra_args_support(tx).update
        updates, state = update(grads, state, weights, **extra_args)
        new = models.updated(weights, updates)
    return trees.merge(new, params), state


def _with_gradient(params: Tree, grads: Tree) -> Tree:
    """The leaves of `params` for which `grads` has one, with `None` for the others."""
    try:
        weights = trees.restrict(params, grads)
    except ValueError as error:
        cause = str(error)[:200]
    else:
        shapes = [list(map(jnp.shape, jax.tree.leaves(tree))) for tree in (weights, grads)]
        if shapes[0] == shapes[1]:
            return weights
        cause = "their shapes differ"
    raise ValueError(
        f"grads does not fit params ({cause}): give the gradient by these weights, in the order "
        "apply_gradients(tx, grads, state, params)."
    )


def _update_nnx(optimizer: Any, grads: Tree, model: Tree, extra_args: dict[str, Tree]) -> None:
    """Makes the step, and takes back what a skipped sub-batch did to the model's statistics."""
    nnx, before = graphs.nnx(), extra_args.pop("before", None)
    is_told = before is not None and before is not model
    if not is_told and Ledger.find(optimizer.opt_state) and (name := _moving_statistic(model)):
        raise ValueError(
            f"A skipped sub-batch would leave its NaN or its outlier in {name}: make before = "
            "nnx.clone(model) ahead of the pass, and give apply_gradients before=before."
        )
    _step_nnx(optimizer, grads, model, extra_args)
    if before is not None:
        new, old = (nnx.state(module, nnx.BatchStat) for module in (model, before))
        nnx.update(model, dtypes.select(_was_kept(optimizer.opt_state, extra_args), new, old))


def _moving_statistic(model: Tree) -> str | None:
    """The name of a statistic that a pass may have moved without a verdict, if there is one."""
    nnx = graphs.nnx()
    for path, node in nnx.iter_graph(model):
        if graphs.is_module(node) and not getattr(node, "use_running_average", False):
            for name, value in vars(node).items():
                if isinstance(value, nnx.BatchStat) and not graphs.is_judged(value):
                    return "/".join(map(str, (*path, name)))
    return None


def _was_kept(state: Tree, extra_args: dict[str, Tree]) -> jax.Array:
    """Whether the last call's sub-batch entered a window that has not been given up."""
    weight = extra_args.get("loss_weight")
    kept = jnp.logical_not(extra_args.get("overflow", False)) & (weight is None or weight != 0)
    for ledger in Ledger.find(state).values():
        kept &= ledger.is_valid & (ledger.stepped | (ledger.position > 0))
    return kept


def _step_nnx(optimizer: Any, grads: Tree, model: Tree, extra_args: dict[str, Tree]) -> None:
    nnx = graphs.nnx()
    if type(optimizer).update is not nnx.Optimizer.update:  # A subclass may do more.
        optimizer.update(model, grads, **extra_args)
        return
    params, grads = (_unboxed(nnx.state(tree, optimizer.wrt)) for tree in (model, grads))
    state = _unboxed(optimizer.opt_state)
    params, state = apply_gradients(optimizer.tx, grads, state, params, **_unboxed(extra_args))
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step[...] += 1


def update_train_state(train_state: T, grads: Tree, **extra_args: Tree) -> T:
    """Calls `apply_gradients` of a Flax `TrainState`, with keywords for its optimizer.

    Flax's own method cannot pass on `loss_weight`. It also stores FP8 scales and statistics
    whatever becomes of the sub-batch. This keeps the old ones after an anomaly or a weight of 0.

    Args:
        train_state: A `flax.training.train_state.TrainState`, or an instance of a subclass.
        grads: The gradient.
        **extra_args: Keywords for the optimizer's `update`, such as `loss_weight`. One that names a
            field of the train state, such as `batch_stats`, gives that field's next value.

    Returns:
        The next train state.

    Raises:
        TypeError: `train_state` is no `TrainState`.
    """
    old: Any = train_state
    if not _is_train_state(old):
        raise TypeError(f"train_state is a {type(old).__name__}: give a Flax TrainState.")
    names = [field.name for field in dataclasses.fields(old) if field.name in extra_args]
    fields = {name: extra_args.pop(name) for name in names}
    new = _stepped(old, grads, extra_args)
    kept = _was_kept(new.opt_state, extra_args)
    if FLAX_COLLECTION in grads:
        # FP8 saturates, so an infinite input may show in the scales alone.
        scales = [new.params[FLAX_COLLECTION], old.params[FLAX_COLLECTION]]
        is_finite = jnp.all(jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(scales[0])]))
        fp8 = {FLAX_COLLECTION: trees.select(kept & is_finite, *scales)}
        new = new.replace(params=new.params | fp8)
    result: T = new.replace(**dtypes.select(kept, fields, {n: getattr(old, n) for n in names}))
    return result


def _stepped(old: Any, grads: Tree, extra_args: dict[str, Tree]) -> Any:
    """What the train state's own `apply_gradients` gives. Flax's adds the updates and no more."""
    flaxs: Any = getattr(sys.modules.get("flax.training.train_state"), "TrainState", None)
    is_flaxs = flaxs and type(old).apply_gradients is flaxs.apply_gradients
    if is_flaxs and isinstance(old.tx.update, Adapter) and FLAX_COLLECTION not in grads:
        params, state = apply_gradients(old.tx, grads, old.opt_state, old.params, **extra_args)
        return old.replace(step=old.step + 1, params=params, opt_state=state)
    tx = optax.with_extra_args_support(old.tx)
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, **extra_args))
    return old.replace(tx=bound).apply_gradients(grads=grads).replace(tx=old.tx)


def flush(tx: Any, state: Tree = None, params: Tree = None, **extra_args: Tree) -> Any:
    """Makes an optimizer step on a part-filled window. An empty window is left as it is.

    With Flax, call `flush(optimizer, model)` on an `nnx.Optimizer`, which updates both in place, or
    `flush(train_state)` on a `TrainState`, which returns the next one.

    Args:
        tx: The result of `accumulate`, or a chain that holds it.
        state: Its state.
        params: The weights.
        **extra_args: Keywords for the inner optimizer. It gets the window's loss without any.

    Returns:
        The updates and the next state, as from `tx.update`.

    Raises:
        TypeError: The arguments have none of the three forms.
    """
    extra_args |= {"loss_weight": 0, "flush": True}
    nnx = graphs.nnx()
    if _is_train_state(tx):
        return update_train_state(tx, _zeros(tx.params), **extra_args)
    if nnx and isinstance(tx, nnx.Optimizer) and graphs.is_module(state):
        return tx.update(state, _zeros(nnx.state(state, tx.wrt)), **extra_args)
    if state is None or params is None:
        raise TypeError(
            "flush lacks an argument: call flush(tx, state, params), flush(train_state), or "
            "flush(optimizer, model) for an nnx.Optimizer."
        )
    if nnx and any(isinstance(x, nnx.OptState) for x in jax.tree.leaves(state, graphs.is_shared)):
        params = nnx.state(params, nnx.Param) if graphs.is_module(params) else params
        bare = _unboxed(params)
        updates, new_state = tx.update(_zeros(bare), _unboxed(state), bare, **extra_args)
        return trees.like_structure(updates, params), trees.like_structure(new_state, state)
    return tx.update(_zeros(models.weights_of(params)), state, params, **extra_args)


def _is_train_state(value: object) -> bool:
    return all(hasattr(value, name) for name in ("tx", "params", "apply_gradients", "replace"))


def _zeros(params: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, params)


def _unboxed(tree: Tree) -> Tree:
    """`nnx.Optimizer` keeps each array in a variable, and gives its `tx` the bare arrays."""
    nnx = graphs.nnx()
    return (getattr(nnx, "as_pure", None) or nnx.pure)(tree)  # The name depends on the release.
