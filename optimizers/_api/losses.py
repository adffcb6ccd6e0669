"""Calling a user's `loss_fn`, and checking what it returns."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._api.frameworks.models import Model
from paxclip.optimizers._base import exchange, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.whole_loss import Outputs, WholeLoss


class Loss(NamedTuple):
    """The return type of the `loss_fn` of `accumulate_value_and_grad`.

    A bare scalar also works, and so does a pair of the loss and its `aux`.

    Attributes:
        value: The loss.
        weight: How much data it stands for, such as the count of real tokens. Guards compare
            sub-batches by it. Under `exact=False`, it must be the number that the loss is a mean
            over.
        aux: A tree of arrays, such as metrics.
        per_example: A tree of arrays with one row for each row of the batch.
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


class Given(NamedTuple):
    """The arguments for `loss_fn` that follow the weights."""

    args: Sequence[Any]
    keywords: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Losses:
    """The loss function, and its model."""

    loss_fn: Callable[..., Any]
    model: Model
    key: jax.Array | None = None
    """The whole batch's key, for calls that are given none of their own."""
    in_batch: Collection[int] = ()
    """Those of the model's further arrays that came with the batch."""

    @classmethod
    def of_call(
        cls, function: Any, params: Tree, given: Given, *, wrt: Any, unit: int
    ) -> tuple["Losses", list[Any]]:
        """Takes a call apart into the batch's arrays with rows, and all else.

        `unit` is a number that divides the rows. The model's one further argument lists the other
        leaves.
        """
        each = [*given.args, *given.keywords.values()]
        rows = arguments.likely_rows(each, unit)[0]
        named, structure = jax.tree_util.tree_flatten_with_path(each, graphs.is_shared)
        leaves, owners = [leaf for _, leaf in named], [path[0].idx for path, _ in named]
        sizes = list(map(batches.first_dimension, leaves))
        candidates = [owner for owner, size in zip(owners, sizes, strict=True) if size == rows]
        first = min(candidates, key=lambda owner: arguments.is_model(each[owner]))
        in_batch = [at for at, owner in enumerate(owners) if owner == first and sizes[at]]
        batch = [at for at in in_batch if sizes[at] == rows]
        for at, leaf in enumerate(leaves):
            if sizes[at] and (at in in_batch or not arguments.is_static(leaf, rows)):
                leaves[at] = jnp.asarray(leaf)

        def loss_fn(params: Tree, own: Sequence[Any], rest: Sequence[Any], **more: Any) -> Any:
            placed = dict(zip(batch, own, strict=True))
            filled = jax.tree.unflatten(structure, [placed.get(*x) for x in enumerate(rest)])
            keywords = dict(zip(given.keywords, filled[len(given.args) :], strict=True))
            result = function(params, *filled[: len(given.args)], **keywords, **more)
            is_pair = type(result) is tuple and len(result) == 2
            return Loss(result[0], aux=result[1]) if is_pair else result

        rest = [None if at in batch else leaf for at, leaf in enumerate(leaves)]
        losses = cls(loss_fn, Model(params, [rest], wrt), in_batch=in_batch)
        return losses, [leaves[at] for at in batch]

    def call(
        self, weights: Tree, rows: Tree, key: jax.Array | None, mutable: Mutable, axes: Axes = ()
    ) -> Any:
        """Returns the `Loss` of these rows.

        Each replica over `axes` draws random numbers of its own.
        """
        key = exchange.own_key(self.key, axes) if key is None else key
        given = {k: v for k, v in (("key", key), ("mutable", mutable.given)) if v is not None}
        result, in_modules = self.model.call(
            lambda params, *unsplit: self.loss_fn(params, rows, *unsplit, **given),
            weights,
            mutable.in_modules,
            axes,
        )
        if not isinstance(result, Loss | jax.Array):
            raise TypeError(
                f"loss_fn returned a {type(result).__name__}: return a scalar, or "
                "Loss(value, weight, aux=...)."
            )
        result = Loss(result) if isinstance(result, jax.Array) else result
        changed = mutable.given if result.mutable is None else result.mutable
        return result._replace(mutable=Mutable(changed, in_modules))

    def whole(self, mutable: Mutable, **fields: Any) -> WholeLoss:
        """The loss of the whole batch, ready to be planned. `fields` are the others of that."""
        (rest,) = self.model.unsplit
        arrays = [at for at, x in enumerate(rest) if isinstance(x, jax.Array) and x.ndim]

        def loss_fn(weights: Tree, rows: Any, further: Sequence[Any], axes: Axes) -> Outputs:
            changed = dict(zip(arrays, further, strict=True))
            model = self.model.with_unsplit([[changed.get(*x) for x in enumerate(rest)]])
            own = dataclasses.replace(self, model=model)
            return own._outputs(own.call(weights, list(rows), None, mutable, axes))

        return WholeLoss(
            loss_fn=loss_fn,
            further=[rest[at] for at in arrays],
            in_batch=[index for index, at in enumerate(arrays) if at in self.in_batch],
            **fields,
        )

    def _outputs(self, own: Loss) -> Outputs:
        value = own.value
        if not isinstance(value, jax.Array | float):
            raise TypeError(f"loss_fn's loss is a {type(value).__name__}: give a real scalar.")
        if jnp.ndim(value) or not trees.is_gradient(value):
            raise TypeError(
                f"loss_fn returned a {jnp.result_type(value)} array of shape {jnp.shape(value)}: "
                "return the loss as a real scalar."
            )
        if jnp.ndim(own.weight):
            raise ValueError(
                f"The loss's weight has shape {jnp.shape(own.weight)}: give one scalar."
            )
        weight = None if isinstance(own.weight, float) and own.weight == 1 else own.weight
        return Outputs(value, weight, own.aux, own.mutable, own.per_example)
