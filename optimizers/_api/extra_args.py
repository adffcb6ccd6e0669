"""Giving the inner optimizer the window's values where a call brings a sub-batch's."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree

_FUNCTIONS = {"value_fn", "grad_fn", "obj_fn"}
_LOSSES = ("loss", "value")
_REFUSED = {
    optax.LookaheadState: "optax.lookahead keeps two sets of weights for one gradient: put it "
    "outside, with sync_period times num_sub_batches as its period",
    optax.contrib.DifferentiallyPrivateAggregateState: "DP-SGD needs each example's gradient, and "
    "a window keeps only their mean: use optax.microbatch, or another way to clip each example",
}


def check_inner(state: Tree) -> None:
    """Refuses the optimizers that cannot work on a window's mean, which their states show."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _REFUSED):
        if reason := _REFUSED.get(type(node)):
            raise ValueError(f"accumulate() cannot wrap this optimizer. {reason}.")


def warn(given: dict[str, Tree]) -> None:
    """Tells of keywords that may not do what the user expects in a window of several calls."""
    if functions := _FUNCTIONS.intersection(given):
        warnings.warn(
            f"paxclip: the inner optimizer calls {min(functions)}= only in the call that ends a "
            "window, so it must cover all of the window's data: if it sees one sub-batch, use "
            "accumulate_value_and_grad, and give a function of the whole batch.",
            stacklevel=5,
        )
    if len({id(given[name]) for name in _LOSSES if name in given}) > 1:
        warnings.warn(
            "paxclip: only loss= is averaged over the window, and a value= that differs from it "
            "comes from the window's last call: give just one of the two, unless that is meant.",
            stacklevel=5,
        )


class _Untouchable:
    """Stands in for a keyword's value. An optimizer that uses it fails."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError

    __hash__ = object.__hash__


def require_use(update: Callable[..., Tree], given: dict[str, Tree]) -> None:
    """Refuses an array or a number that `update` ignores. It may be meant as `loss_weight`."""
    for name, value in given.items():
        if name in _LOSSES or not trees.is_numeric(value):
            continue
        try:
            jax.eval_shape(functools.partial(update, **given | {name: _Untouchable()}))
        except Exception:  # Any failure shows that it was read.
            continue
        raise ValueError(
            f"No inner optimizer reads {name}=, and without loss_weight= all sub-batches weigh "
            "equally: write loss_weight= to weigh them, or add loss_weight=1 if that is meant."
        )


def loss_in(given: dict[str, Tree]) -> Tree:
    """The sub-batch's loss, which optax's optimizers call `value`."""
    value: Tree = given.get("value")
    return given.get("loss", value if trees.is_numeric(value) and not jnp.ndim(value) else None)


def of_window(given: dict[str, Tree], grads: Tree, loss: jax.Array, mean: Tree) -> dict[str, Tree]:
    """Puts the window's `loss` and `mean` in place of the sub-batch's loss and `grads`."""
    keywords, sub_batch_loss = dict(given), loss_in(given)
    for name in _LOSSES:
        value: Tree = given.get(name)
        if value is not None and value is sub_batch_loss:
            keywords[name] = loss
        elif trees.is_numeric(value) and not jnp.ndim(value):
            is_same = (value == sub_batch_loss) | (jnp.isnan(value) & jnp.isnan(sub_batch_loss))
            keywords[name] = jnp.where(is_same, loss, value)
    if "grad" in given and jax.tree.structure(given["grad"]) == jax.tree.structure(grads):
        pairs = list(zip(trees.gradients(given["grad"]), trees.gradients(grads), strict=True))
        is_same = all(a is b for a, b in pairs) or jnp.all(
            jnp.stack([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs])
        )
        keywords["grad"] = mean if is_same is True else trees.select(is_same, mean, given["grad"])
    return keywords


def call(update: Callable[..., Tree], given: dict[str, Tree], offered: dict[str, Tree]) -> Tree:
    """Calls `update` with the `given` keywords, and with those of `offered` that it takes.

    A chain takes any keyword and passes it on, so only a call shows whether a member refuses one.
    """
    try:
        return update(**offered, **given)
    except TypeError as error:
        is_named = any(f"keyword argument {name!r}" in str(error) for name in offered)
        stand_ins = dict.fromkeys(offered, _Untouchable())
        if not (is_named or (offered and _fails_alike(error, update, stand_ins | given))):
            raise
        for count in reversed(range(len(offered))):
            for names in itertools.combinations(offered, count):
                with contextlib.suppress(TypeError):
                    return update(**{name: offered[name] for name in names}, **given)
        raise


def _fails_alike(error: TypeError, update: Callable[..., Tree], keywords: dict[str, Tree]) -> bool:
    """An error that other values cause too is not about the values."""
    try:
        update(**keywords)
    except Exception as other:
        return other.args == error.args
    return False
