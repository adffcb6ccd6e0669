"""How the weights are spread over the replicas, and so which gradients must still be summed.

A weight that every replica holds whole gets a partial gradient on each, and those are summed. A
weight that is sharded over the replicas gets its shard's whole gradient from the backward pass.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from paxclip.optimizers._base import placement, trees
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.traffic import Traffic

_SAY = (
    "give sharded_over=, with the weights' in_specs or a tree of axis names, or with "
    "PartitionSpec() if every replica holds them whole"
)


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

    def is_shard(self, position: int) -> bool:
        """Whether the leaf at this position is sharded over the replicas."""
        return bool(self.shards and self.shards[position])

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


def decided(
    weights: Tree, axes: Axes, sharded_over: Tree, trace: Callable[[], Traffic]
) -> WeightSharding:
    """Finds the shards from `sharded_over`, or else from the types and what the loss exchanges."""
    names, is_typed = trees.names(weights), placement.is_typed(axes)
    varying = [_among(placement.varying_axes(leaf), axes) for leaf in trees.gradients(weights)]
    if sharded_over is not None:
        shards = [_among(told, axes) for told in placement.shard_axes(weights, sharded_over)]
        pairs = zip(names, shards, varying, strict=True)
        if is_typed and (whole := [name for name, told, typed in pairs if {*told} - {*typed}]):
            raise ValueError(
                f"sharded_over calls {trees.listing(whole, 3)} a shard, and shard_map gives it "
                "whole to every replica: give the same specs to both."
            )
        return WeightSharding(axes, shards)
    if is_typed and not any(varying):
        return WeightSharding(axes)

    exchanges, visited = trace()
    gathers = [exchange for exchange in exchanges if exchange.kind.startswith("all_gather")]
    gathered = [
        _among([axis for gather in gathers if at in gather.weights for axis in gather.axes], axes)
        for at in range(len(names))
    ]
    if is_typed:
        pairs = zip(names, varying, gathered, strict=True)
        unknown = [name for name, typed, known in pairs if {*typed} - {*known}]
        doubt = f"may differ over {axes}, and is not gathered"
    elif exchanged := {at for exchange in exchanges for at in exchange.weights}:
        unknown, doubt = [names[at] for at in sorted(exchanged)], f"is exchanged over {axes}"
    else:
        unknown, doubt = [names[at] for at in sorted(visited)], f"meets rows from across {axes}"
    if unknown:
        raise ValueError(
            f"{trees.listing(unknown, 3)} {doubt}, so it may be a shard or a copy: {_SAY}."
        )
    return WeightSharding(axes, list(map(_among, gathered, varying)))


def _among(names: Sequence[str], axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in names)
