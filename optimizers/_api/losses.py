"""Calling a user's `loss_fn` and `combine`, and checking what they return."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from paxclip.optimizers._api.models import Model
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import parts
from paxclip.optimizers._window.parts import Parts


class Loss(NamedTuple):
    """The return type of the `loss_fn` of `accumulate_value_and_grad`. A bare scalar also works.

    Attributes:
        value: The sub-batch's mean loss.
        weight: The number that it is a mean over, such as the count of real tokens.
        aux: A tree of arrays, which are averaged by that weight unless `reduce` says otherwise.
        per_example: A tree of arrays with one row for each row of the sub-batch.
        mutable: The next mutable state, such as batch norm's statistics.
    """

    value: jax.Array
    weight: jax.Array | float = 1.0
    aux: Tree = None
    per_example: Tree = None
    mutable: Tree = None


class Mutable(NamedTuple):
    """All the state that a pass may change."""

    given: Tree
    """The user's `mutable`."""
    in_modules: Tree


@dataclasses.dataclass(frozen=True)
class Losses:
    """The two functions, and their model. `combine` is `None` for a loss that is a mean."""

    loss_fn: Callable[..., Any]
    combine: Callable[[Tree, Parts], Any] | None
    model: Model

    def call(
        self, weights: Tree, rows: Tree, key: jax.Array | None, mutable: Mutable, axes: Axes = ()
    ) -> Any:
        """Returns the `Parts` of these rows where there is a `combine`, and else their `Loss`."""
        given = {k: v for k, v in (("key", key), ("mutable", mutable.given)) if v is not None}
        result, in_modules = self.model.call(
            lambda params, *unsplit: self.loss_fn(params, rows, *unsplit, **given),
            weights,
            mutable.in_modules,
            axes,
        )
        kind = type(result).__name__ if isinstance(result, tuple | dict) else "value"
        if self.combine is not None and not isinstance(result, Parts):
            raise TypeError(
                f"loss_fn returned a {kind}, and combine needs parts: return Parts(sums=..., "
                "rows=...), or leave combine out."
            )
        if self.combine is None and isinstance(result, Parts):
            raise TypeError("loss_fn returned Parts: give combine=, which makes a loss of them.")
        if not isinstance(result, Parts | Loss | jax.Array):
            raise TypeError(
                f"loss_fn returned a {type(result).__name__}: return a scalar, or "
                "Loss(value, weight, aux=...)."
            )
        result = Loss(result) if isinstance(result, jax.Array) else result
        changed = mutable.given if result.mutable is None else result.mutable
        return result._replace(mutable=Mutable(changed, in_modules))

    def combined(self, weights: Tree, whole: Parts) -> tuple[jax.Array, Tree]:
        """Returns the loss of the whole batch, and the `aux` that came with it."""
        combine = self.combine
        assert combine is not None
        result, _ = self.model.call(
            lambda params, *_: combine(params, whole), weights, self.model.carried()
        )
        loss = result if isinstance(result, Loss) else Loss(result)
        return parts.checked_loss(loss.value), loss.aux


def joined_aux(of_parts: Tree, of_combine: Tree) -> Tree:
    """Returns the result's `aux`, from that of the sub-batches and that of `combine`."""
    if of_parts is None or of_combine is None:
        return of_combine if of_parts is None else of_parts
    are_dicts = isinstance(of_parts, dict) and isinstance(of_combine, dict)
    if not are_dicts or of_parts.keys() & of_combine.keys():
        raise ValueError(
            "Both loss_fn and combine return an aux, and the result has room for one: make them "
            "dictionaries with different keys, which are then merged."
        )
    return of_parts | of_combine
