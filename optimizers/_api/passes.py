"""Differentiating one sub-batch's loss, on one replica."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._api.losses import Losses, Mutable
from paxclip.optimizers._base import placement, programs, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches, replicas
from paxclip.optimizers._window.accumulator import SubBatch
from paxclip.optimizers._window.parts import Parts
from paxclip.optimizers._window.spread import Spread
from paxclip.optimizers._window.two_passes import Objective


class Outputs(NamedTuple):
    """What the loop stacks for each sub-batch."""

    weight: jax.Array
    """This replica's own."""
    aux: Tree
    next_values: list[jax.Array]
    """Those of the overwritten leaves."""
    per_example: Tree = None


def _warn_of_ratio() -> None:
    warnings.warn(
        "paxclip: the loss's weight depends on the parameters, so the loss is a ratio, and its "
        "sub-batches' gradients do not average to the big batch's: leave exact=False out. "
        "If the loss takes the weight for a constant, use stop_gradient on it.",
        stacklevel=2,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Passes:
    """The passes of one window. `scale` is the loss scale, if there is one."""

    losses: Losses
    weights: Tree
    spread: Spread
    overwritten: Overwritten
    scale: jax.Array | None
    is_a_part: bool
    """Whether the rows of a pass are only a part of the batch."""

    def of_mean(self, rows: Tree, key: jax.Array | None, mutable: Mutable) -> SubBatch:
        """Returns this replica's partial gradient of a sub-batch's own loss."""
        axes, dtype = self.spread.axes, trees.norm_dtype(trees.gradients(self.weights))
        key = batches.fold_in(key, jax.lax.axis_index(axes)) if axes else key

        def value(weights: Tree) -> tuple[jax.Array, Any]:
            loss = self.losses.call(weights, rows, key, mutable, axes)
            self.spread.check_loss(loss.value)
            if self.is_a_part:
                programs.if_differentiated(loss.weight, _warn_of_ratio)
            own = jax.lax.stop_gradient(jnp.asarray(loss.weight, dtype))
            if not axes:
                return loss.value, (loss, own, own)
            # The loss is scaled and not the gradient, because the backward pass of a loss that
            # gathers its weights, or averages over the replicas, mixes the replicas' terms.
            own, total = replicas.weights(own, axes)
            share = replicas.partial(placement.make_varying(loss.value, axes), own, total)
            return share, (loss._replace(value=jax.lax.psum(share, axes)), own, total)

        grads, next_values, (loss, own, total) = self._differentiate(value)
        grads = replicas.without_empty(grads, own == 0) if axes else grads
        outputs = Outputs(own, loss.aux, next_values, loss.per_example)
        return SubBatch(grads, total, loss.value, outputs, loss.mutable)

    def of_parts(
        self, rows: Tree, key: jax.Array | None, mutable: Mutable, objective: Objective | None
    ) -> tuple[Parts, SubBatch]:
        """Returns a sub-batch's parts, and the gradient of `objective` if there is one."""

        def call(weights: Tree) -> Any:
            return self.losses.call(weights, rows, key, mutable, self.spread.axes)

        if objective is None:
            own = call(self.spread.local(self.weights))
            return own, SubBatch(None, mutable=own.mutable)

        def value(weights: Tree) -> tuple[jax.Array, Parts]:
            own = call(weights)
            return objective(own), own

        grads, next_values, own = self._differentiate(value)
        outputs = Outputs(jnp.asarray(own.weight, jnp.float32), own.aux, next_values)
        return own, SubBatch(grads, outputs=outputs, mutable=own.mutable)

    def _differentiate(self, function: Callable[[Tree], Any]) -> tuple[Tree, list[jax.Array], Any]:
        """Returns the unscaled gradient, the overwritten leaves' next values, and the `aux`."""

        def scaled(weights: Tree) -> Any:
            value, aux = function(weights)
            return value if self.scale is None else trees.widen(value) * self.scale, aux

        grads, aux = jax.grad(scaled, has_aux=True, allow_int=True)(self.spread.local(self.weights))
        grads = self.spread.terms(grads)
        next_values, grads = self.overwritten.picked(grads), self.overwritten.hidden(grads)
        if self.scale is not None:
            leaves = [trees.widen(leaf) / self.scale for leaf in trees.gradients(grads)]
            grads = trees.with_gradients(grads, leaves)
        return grads, next_values, aux
