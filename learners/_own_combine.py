"""Serving the `combine` field of `SubBatchGradient` from what a Pax model returns."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.learners import _terms
from paxclip.learners._terms import Returned
from paxclip.optimizers._pax import Parts, Program, Tree, parts, trees


def offered(returned: Returned, sizes: Collection[int]) -> Parts:
    """All that `combine` may read. The rows are the per-example outputs of one of `sizes`."""
    sums = {name: _terms.as_sum(*pair) for name, pair in returned.scalars.items()}
    rows = jax.tree.map(
        lambda x: x if jnp.ndim(x) and len(x) in sizes else None, returned.per_example
    )
    return Parts(sums, rows, jnp.ones(()))


@dataclasses.dataclass(frozen=True)
class OwnCombine:
    """A user's `combine`, which gets only the parts that it reads.

    The others would cost memory and a forward pass, and a NaN in one of them would cost the step.
    """

    function: Callable[[Tree, Parts], Any]
    keys: Sequence[str]
    """The scalars that Pax takes for the loss."""
    sizes: Collection[int]
    shapes: Parts
    """Those of all that is offered, for the whole batch."""
    is_read: Parts

    @classmethod
    def of(
        cls, function: Any, keys: Sequence[str], sizes: Collection[int], params: Tree, shapes: Parts
    ) -> "OwnCombine":
        """Traces `function` to see what it reads."""
        program = Program.of(lambda whole: parts.checked_loss(function(params, whole)), shapes)
        is_read = trees.like_structure(list(program.reads), shapes)
        if not any(jax.tree.leaves((is_read.sums, is_read.rows))):
            raise ValueError(
                "combine reads nothing that the model returns, so the data would have no effect: "
                f"use parts.sums, which holds {trees.listing(sorted(shapes.sums))}, or parts.rows."
            )
        pairs = {name: (any(pair),) * 2 for name, pair in is_read.sums.items()}
        return cls(function, keys, sizes, shapes, is_read._replace(sums=pairs, weight=True))

    def parts(self, returned: Returned) -> Parts:
        """Returns one sub-batch's parts."""
        own: Parts = jax.tree.map(
            lambda leaf, read: leaf if read else None, offered(returned, self.sizes), self.is_read
        )
        return own if jax.tree.leaves(own.rows) else own._replace(weight=_terms.presence(own.sums))

    def combine(self, params: Tree, whole: Parts) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the whole batch's loss, which is also the value of Pax's scalar for it."""
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.shapes)
        loss = self.function(params, trees.merge(whole, zeros))
        return loss, dict.fromkeys(self.keys if len(self.keys) == 1 else (), loss)
