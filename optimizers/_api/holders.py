"""Making steps through the objects that hold an optimizer: `nnx.Optimizer` and `TrainState`."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._api import graphs, models
from paxclip.optimizers._base import dtypes, trees
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.ledger import Ledger

T = TypeVar("T")


def update_train_state(train_state: T, grads: Tree, **extra_args: Any) -> T:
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
    tx = optax.with_extra_args_support(old.tx)
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, **extra_args))
    new = old.replace(tx=bound).apply_gradients(grads=grads).replace(tx=old.tx)
    weight = extra_args.get("loss_weight")
    kept = jnp.logical_not(extra_args.get("overflow", False)) & (weight is None or weight != 0)
    for ledger in Ledger.find(new.opt_state).values():
        kept &= ledger.is_valid
    if FLAX_COLLECTION in grads:
        # FP8 saturates, so an infinite input may show in the scales alone.
        scales = [each.params[FLAX_COLLECTION] for each in (new, old)]
        is_finite = jnp.all(jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(scales[0])]))
        fp8 = {FLAX_COLLECTION: trees.select(kept & is_finite, *scales)}
        new = new.replace(params=new.params | fp8)
    result: T = new.replace(**dtypes.select(kept, fields, {n: getattr(old, n) for n in names}))
    return result


def flush(tx: Any, state: Tree = None, params: Tree = None, **extra_args: Any) -> Any:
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
    if nnx and any(isinstance(node, nnx.OptState) for node in _boxes(state)):
        params = nnx.state(params, nnx.Param) if graphs.is_module(params) else params
        bare = _unboxed(params)
        updates, new_state = tx.update(_zeros(bare), _unboxed(state), bare, **extra_args)
        return trees.like_structure(updates, params), trees.like_structure(new_state, state)
    return tx.update(_zeros(models.weights_of(params)), state, params, **extra_args)


def _is_train_state(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("tx", "params", "apply_gradients", "replace"))


def _zeros(params: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, params)


def _is_box(node: Any) -> bool:
    return isinstance(node, graphs.nnx().Variable)


def _boxes(tree: Tree) -> Any:
    return jax.tree.leaves(tree, is_leaf=_is_box)


def _unboxed(tree: Tree) -> Tree:
    """`nnx.Optimizer` keeps each array in a variable, and gives its `tx` the bare arrays."""
    return jax.tree.map(lambda x: x[...] if _is_box(x) else x, tree, is_leaf=_is_box)
