"""What paxclip assumes of Pax's train step. `tests/learners/test_assumptions.py` checks it.

The step calls `stochastic_gradient.grad_fn`, then `update_states`, then `apply_gradient`, all in
one trace. Under pmap it sums the replicas' gradients between the first two.
"""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from paxml import sgf
from praxis import base_layer

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Arrays, Tree

LossFn = Callable[..., tuple[jax.Array, sgf.GradAuxInfo]]
GradResult = tuple[tuple[jax.Array, sgf.GradAuxInfo], Tree]
"""What `grad_fn` returns: `((loss, aux), grads)`."""
DP_GRADIENTS = (sgf.DpSgdStochasticGradient, sgf.PercoreClippedDpSgdGradient)
NOT_PAXS_LOSS = (
    "Accumulating inside one step needs the outputs of Pax's own loss function: for another, use "
    "paxclip.optimizers.accumulate_value_and_grad."
)


class Batches(NamedTuple):
    """A whole window's batches. Pax's train step passes them on to `grad_fn` as its inputs."""

    each: tuple[Tree, ...]


def rows_of(batch: Tree) -> int:
    """The first dimension that most of a batch's arrays have, or 0 if all are scalars."""
    sizes = collections.Counter(jnp.shape(x)[0] for x in jax.tree.leaves(batch) if jnp.ndim(x))
    return max(sizes, key=sizes.__getitem__, default=0)


def have_rows(batch: Tree) -> list[bool]:
    """Whether each leaf has that first dimension."""
    rows = rows_of(batch)
    return [jnp.shape(x)[:1] == (rows,) for x in jax.tree.leaves(batch)]


def arrays_with_rows(batch: Tree) -> Arrays:
    """The leaves that do."""
    return list(itertools.compress(jax.tree.leaves(batch), have_rows(batch)))


class GradCall(NamedTuple):
    """The arguments of `grad_fn`."""

    loss_fn: LossFn
    with_grad: Tree
    """The model's variables that get a gradient, with empty nodes in place of the others."""
    no_grad: Tree
    """The other variables, in the same way."""
    inputs: Tree
    key: jax.Array | None

    def run(self, gradient: sgf.BaseStochasticGradient) -> GradResult:
        """Calls the `grad_fn` of a gradient's class, whatever the Learner has put on the object."""
        arguments = (self.loss_fn, self.with_grad, (self.no_grad, self.inputs), self.key)
        result: GradResult = type(gradient).grad_fn(gradient, *arguments)
        return result

    def with_rows(self, arrays: Iterable[jax.Array]) -> "GradCall":
        """Returns a copy with these in place of the inputs' `arrays_with_rows`."""
        remaining = iter(arrays)
        pairs = zip(jax.tree.leaves(self.inputs), have_rows(self.inputs), strict=True)
        leaves = [next(remaining) if has_rows else leaf for leaf, has_rows in pairs]
        return self._replace(inputs=trees.like_structure(leaves, self.inputs))

    def variables(self, collection: str) -> Tree:
        """Returns one collection of the model's variables, with and without a gradient."""
        return jax.tree.map(
            lambda a, b: a if jax.tree.leaves(a) else b,
            self.with_grad[collection],
            self.no_grad[collection],
            is_leaf=lambda node: not jax.tree.leaves(node),
        )

    def forward(self) -> tuple[jax.Array, sgf.GradAuxInfo]:
        """Calls the loss function, for Pax's `(loss, aux)`."""
        return self.loss_fn(self.with_grad, (self.no_grad, self.inputs), self.key)


class Outputs(NamedTuple):
    """What Pax's loss function returns beside the loss, as its `aux.aux_info`.

    Under pmap, all but `updated_vars` are those of all replicas together.
    """

    loss: jax.Array
    scalars: dict[str, tuple[jax.Array, jax.Array]]
    """The model's `(value, weight)` pairs."""
    updated_vars: dict[str, Tree]
    """The collections of variables that the forward pass updated."""
    summaries: dict[str, jax.Array]
    per_example: Tree
    clu_metrics: dict[str, Any] | None


def outputs_of(aux: sgf.GradAuxInfo) -> Outputs | None:
    """Reads `aux`. Returns `None` where it comes from a loss function that is not Pax's."""
    info, size = getattr(aux, "aux_info", None), len(Outputs._fields)
    is_paxs = isinstance(info, tuple) and len(info) >= size and isinstance(info[2], dict)
    return Outputs(*info[:size]) if is_paxs else None  # type: ignore[index]


def is_standard(gradient: sgf.BaseStochasticGradient) -> bool:
    """Whether its `grad_fn` is the loss's plain derivative."""
    return type(gradient).grad_fn is sgf.StandardGradient.grad_fn


def replica_axis() -> str | None:
    """The name of pmap's axis, where the step runs under pmap."""
    return base_layer.PMAP_PARALLEL_AXIS_NAME if base_layer.is_running_under_pmap() else None


def num_replicas() -> int:
    """How many replicas pmap runs, or 1 without it."""
    return int(jax.lax.psum(1, axis)) if (axis := replica_axis()) else 1


def without_empty_replica(
    value: jax.Array, aux: sgf.GradAuxInfo, grads: Tree
) -> tuple[sgf.GradAuxInfo, Tree]:
    """Under pmap, leaves out a replica that holds only padding. Its loss may be 0 / 0.

    `value` is this replica's term of the loss. The results are the new `aux` and `grads`.
    """
    if not base_layer.is_running_under_pmap() or getattr(aux, "loss_weight", None) is None:
        return aux, grads
    term, *kept = (jnp.where(aux.loss_weight == 0, 0, x) for x in (value, *trees.gradients(grads)))
    if outputs := outputs_of(aux):
        loss = jax.lax.psum(term, replica_axis()).astype(outputs.loss.dtype)
        loss = jnp.where(jnp.isnan(outputs.loss), loss, outputs.loss)
        aux = aux.replace(aux_info=tuple(outputs._replace(loss=loss)))
    return aux, trees.with_gradients(grads, kept)


def refuse_private(gradient: sgf.BaseStochasticGradient | None, what: str, fix: str) -> None:
    """Refuses to accumulate DP-SGD's gradients."""
    if isinstance(gradient, DP_GRADIENTS):
        raise ValueError(
            f"{what} cannot be paired with DP-SGD, because a step would not have the noise that "
            f"its privacy bound assumes: {fix}, feed the whole batch, and set the "
            "inner_batch_size of DpSgdStochasticGradient, which saves the same memory."
        )
