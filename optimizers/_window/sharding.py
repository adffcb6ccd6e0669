"""How the weights are spread over the replicas, and so which gradients must still be summed.

A weight that every replica holds whole gets a partial gradient on each, and those are summed. A
weight that is sharded over the replicas gets its shard's whole gradient from the backward pass.
"""

import dataclasses
from collections.abc import Sequence

import jax

from paxclip.optimizers._base import placement
from paxclip.optimizers._base.placement import Axes


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    """Each sequence has an entry for each gradient leaf, or is empty where all would be."""

    axes: Axes = ()
    """The replicas' axes under `pmap` or `shard_map`."""
    shards: Sequence[Axes] = ()
    """Those of `axes` over which the leaf is a shard."""

    def check_loss(self, loss: jax.Array) -> None:
        """Requires a loss that differs between devices only as the replicas do."""
        if others := [axis for axis in placement.varying_axes(loss) if axis not in self.axes]:
            raise ValueError(
                f"The loss may differ over the axis {others[0]!r}, which axis_name does not name: "
                "name it if the batch's rows are split over it, and otherwise end the loss with "
                "a pmean over it."
            )

    def check_terms(self, types: Sequence[object]) -> None:
        """The same for what the loss adds up over its rows, by which a sub-batch is judged."""
        varying = {axis for aval in types for axis in placement.varying_axes_of(aval)}
        if others := sorted(varying.difference(self.axes)):
            raise ValueError(
                f"The loss adds up terms that differ over the axis {others[0]!r}, which axis_name "
                "does not name, so its devices could reach different verdicts: name it."
            )

    def total(self, terms: Sequence[jax.Array]) -> list[jax.Array]:
        """Sums the leaves of `terms` over the replicas."""
        result, shards = list(terms), self.shards or [()] * len(terms)
        for sharded in dict.fromkeys(shards):
            if over := tuple(axis for axis in self.axes if axis not in sharded):
                members = [at for at, axes in enumerate(shards) if axes == sharded]
                sums = jax.lax.psum([terms[at] for at in members], over)
                for at, total in zip(members, sums, strict=True):
                    result[at] = total
        return result
