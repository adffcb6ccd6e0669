"""Calling a user's `loss_fn` and `combine`, and checking what they return."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import parts
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.parts import Parts
from paxclip.optimizers._window.two_passes import Objective


class Loss(NamedTuple):
    """The return type of the `loss_fn` of `accumulate_value_and_grad`. A bare scalar also works.

    Attributes:
        value: The sub-batch's mean loss.
        weight: The number that it is a mean over, such as the count of real tokens.
        aux: A tree of arrays, which are averaged by that weight.
        per_example: A tree of arrays with one row for each row of the sub-batch.
        mutable: The next mutable state, such as batch norm's statistics.
    """

    value: jax.Array
    weight: jax.Array | float = 1.0
    aux: Tree = None
    per_example: Tree = None
    mutable: Tree = None


class Outputs(NamedTuple):
    """What the loop stacks for each sub-batch."""

    weight: jax.Array
    aux: Tree
    per_example: Tree = None


@dataclasses.dataclass(frozen=True)
class Losses:
    """The two functions. `combine` is `None` for a loss that is a weighted mean."""

    loss_fn: Callable[..., Any]
    combine: Callable[[Tree, Parts], Any] | None

    def __post_init__(self) -> None:
        parts.check_combine(self.combine)

    def call(self, params: Tree, rows: Tree, key: jax.Array | None, mutable: Tree) -> Any:
        """Returns the `Parts` of these rows where there is a `combine`, and else their `Loss`."""
        given = {k: v for k, v in (("key", key), ("mutable", mutable)) if v is not None}
        result = self.loss_fn(params, rows, **given)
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
        return result._replace(mutable=mutable) if result.mutable is None else result

    def one_pass(self, params: Tree, rows: Tree, key: jax.Array | None, mutable: Tree) -> SubBatch:
        """Differentiates a sub-batch's own loss."""

        def value(params: Tree) -> tuple[jax.Array, Loss]:
            loss = self.call(params, rows, key, mutable)
            return loss.value, loss

        grads, loss = jax.grad(value, has_aux=True, allow_int=True)(params)
        weight = jnp.asarray(loss.weight, trees.norm_dtype(trees.gradients(params)))
        outputs = Outputs(weight, loss.aux, loss.per_example)
        return SubBatch(grads, weight, loss.value, outputs, loss.mutable)

    def parts_pass(
        self,
        params: Tree,
        rows: Tree,
        key: jax.Array | None,
        mutable: Tree,
        objective: Objective | None,
    ) -> tuple[Parts, SubBatch]:
        """Returns a sub-batch's parts, and the gradient of `objective` if there is one."""
        if objective is None:
            own = self.call(params, rows, key, mutable)
            return own, SubBatch(None, mutable=own.mutable)

        def value(params: Tree) -> tuple[jax.Array, Parts]:
            own = self.call(params, rows, key, mutable)
            return objective(own), own

        grads, own = jax.grad(value, has_aux=True, allow_int=True)(params)
        outputs = Outputs(jnp.asarray(own.weight, jnp.float32), own.aux)
        return own, SubBatch(grads, outputs=outputs, mutable=own.mutable)

    def combined(self, params: Tree, whole: Parts) -> tuple[jax.Array, Tree]:
        """Returns the loss of the whole batch, and the `aux` that came with it."""
        assert self.combine is not None
        result = self.combine(params, whole)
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
