"""How the weights are spread over the replicas, and so which gradients must still be summed.

A weight that every replica holds whole gets a partial gradient on each, and those are summed. A
weight that is sharded over the replicas gets its shard's whole gradient from the backward pass.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.trees import Tree


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    """Each sequence has an entry for each gradient leaf, or is empty where all would be."""

    axes: Axes = ()
    """The replicas' axes under `pmap` or `shard_map`."""
    shards: Sequence[Axes] = ()
    """Those of `axes` over which the leaf is a shard."""
    reduced: Sequence[Axes] = ()
    """The explicit mesh axes over which the leaf is typed `reduced`.

    JAX allows few operations on its gradient, so the replicas' terms stand on a new last dimension.
    """

    def check_loss(self, loss: jax.Array) -> None:
        """Requires a loss that differs between devices only as the replicas do."""
        if others := [axis for axis in placement.varying_axes(loss) if axis not in self.axes]:
            raise ValueError(
                f"The loss may differ over the axis {others[0]!r}, which axis_name does not name: "
                "name it if the batch's rows are split over it, and otherwise end the loss with "
                "a pmean over it."
            )

    def local(self, weights: Tree) -> Tree:
        """Marks the weights so that the backward pass does not sum over the replicas."""
        if not self.reduced:
            return placement.make_varying(weights, self.axes)
        pairs = zip(trees.gradients(weights), self.reduced, strict=True)
        return trees.with_gradients(weights, [placement.typed_reduced(*pair) for pair in pairs])

    def terms(self, grads: Tree) -> Tree:
        """This replica's term of a gradient by the `local` weights, in ordinary arrays."""
        leaves = enumerate(trees.gradients(grads))
        return trees.with_gradients(grads, [self.term(at, leaf) for at, leaf in leaves])

    def term(self, position: int, grad: jax.Array) -> jax.Array:
        """The same for the leaf at this position."""
        return _side_by_side(grad, self.reduced[position]) if self.reduced else grad

    def zeros(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """Turns zeros like the weights into zeros like their `terms`."""
        if not self.reduced:
            return list(placement.make_varying(leaves, self.axes))
        return [_zero_terms(*pair) for pair in zip(leaves, self.reduced, strict=True)]

    def total(self, terms: Sequence[jax.Array]) -> list[jax.Array]:
        """Sums the leaves of `terms` over the replicas."""
        if self.reduced:
            return [x.sum(-1) if axes else x for x, axes in zip(terms, self.reduced, strict=True)]
        result, shards = list(terms), self.shards or [()] * len(terms)
        for sharded in dict.fromkeys(shards):
            if over := tuple(axis for axis in self.axes if axis not in sharded):
                members = [at for at, axes in enumerate(shards) if axes == sharded]
                sums = jax.lax.psum([terms[at] for at in members], over)
                for at, total in zip(members, sums, strict=True):
                    result[at] = total
        return result


def _side_by_side(grad: jax.Array, axes: Axes) -> jax.Array:
    if not axes:
        return grad
    terms: jax.Array = recent_jax.shard_map(
        lambda term: term[..., None],
        mesh=recent_jax.typeof(grad).sharding.mesh,
        in_specs=recent_jax.P(unreduced=set(axes)),
        out_specs=PartitionSpec(*[None] * grad.ndim, axes),
        axis_names=set(axes),
        check_vma=False,
    )(grad)
    return terms


def _zero_terms(zeros: jax.Array, axes: Axes) -> jax.Array:
    if not axes:
        return zeros
    sharding = recent_jax.typeof(zeros).sharding
    replicas = placement.size(sharding.mesh, axes)
    wider = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec, axes))
    shape = (*zeros.shape, replicas)
    terms: jax.Array = recent_jax.numpy.zeros(shape, zeros.dtype, out_sharding=wider)
    return terms
