"""How an array is cut into pieces, and how to take one piece or to join them all."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._base.versions import Aval


class Cut(NamedTuple):
    """Along `dim`, each `run` adjacent elements belong to one piece, and the pieces take turns.

    Taking turns keeps each device's rows on that device. It also keeps the two halves of a batch
    paired, and survives a reshape that merges the dimension with its neighbours.
    """

    dim: int
    run: int

    def moved(self, by: int) -> "Cut":
        """The same cut of an array that has `by` more leading dimensions."""
        return Cut(self.dim + by, self.run)

    def fits(self, aval: Aval, count: int, but: Axes = ()) -> bool:
        """Whether it makes `count` equal pieces that keep the array's sharding, `but` for some."""
        size, shards = aval.shape[self.dim], versions.shards(aval, self.dim, but)
        return bool(size and size % (self.run * count * shards) == 0)

    def piece(self, shape: Sequence[int], count: int | Fraction) -> tuple[int, ...]:
        """The shape of one of `count` pieces."""
        return tuple(n // count if dim == self.dim else n for dim, n in enumerate(shape))


Cuts = Sequence[Cut | None]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which piece belongs to whom. Sub-batch i of replica r has the number `r * length + i`."""

    length: int
    """The number of sub-batches."""
    replicas: int = 1
    """The number of replicas that share the batch."""
    axes: Axes = ()
    """Their named axes."""
    block: int | None = None
    """How many adjacent runs belong to one replica. By default each has one block of an array."""
    width: int = 1
    """How many neighbouring pieces are merged, and run as one. It goes by its first one's number.

    The last run takes those that are left. So pieces are equal, and yet K need not divide the rows.
    """

    @classmethod
    def about(cls, wanted: int, fitting: Sequence[int]) -> "Layout":
        """Makes about as many runs as `wanted`, of one of the `fitting` numbers of pieces."""
        length = next((n for n in fitting if n >= wanted), fitting[-1])
        width = math.ceil(length / wanted)
        is_too_wide = width * wanted > 1.1 * length
        return cls(length, width=max(length // wanted, 1) if is_too_wide else width)

    @property
    def runs(self) -> int:
        """How many sub-batches run."""
        return math.ceil(self.length / self.width)

    def loops(self) -> list[tuple["Layout", range]]:
        """The layout of each width, and the indices with which it runs."""
        rest = self.length % self.width
        end = self.length - rest
        last = [(dataclasses.replace(self, width=rest), range(end, end + 1))] if rest else []
        return [(self, range(0, end, self.width)), *last]

    @property
    def parts(self) -> Fraction:
        """How many times one run's share goes into the batch."""
        return Fraction(self.count, self.width)

    def unmerged(self, merged: jax.Array, cut: Cut) -> jax.Array:
        """The pieces that are merged in an array, stacked on a last axis."""
        before, after = merged.shape[: cut.dim], merged.shape[cut.dim + 1 :]
        turns = merged.shape[cut.dim] // (self.width * cut.run)
        runs = merged.reshape(*before, turns, self.width, cut.run, *after)
        runs = jnp.moveaxis(runs, cut.dim + 1, -1)
        return runs.reshape(*before, turns * cut.run, *after, self.width)

    @property
    def count(self) -> int:
        """The number of pieces."""
        return self.length * self.replicas

    def number(self, index: ArrayLike) -> jax.Array:
        """The number of this replica's sub-batch `index`."""
        index = jnp.asarray(index, jnp.int32)
        return jax.lax.axis_index(self.axes) * self.length + index if self.axes else index

    def _parts(self, number: jax.Array) -> tuple[int | jax.Array, int | jax.Array]:
        """The replica and the index that make up a sub-batch's number."""
        if self.replicas == 1:
            return 0, number
        return number // self.length, number % self.length

    def local(self, tree: Tree) -> Tree:
        """Marks arrays as differing between the replicas."""
        return placement.make_varying(tree, self.axes)

    def share(self, tree: Tree) -> Tree:
        """One replica's share of what all of them have, and will add up."""
        return tree if self.replicas == 1 else jax.tree.map(lambda x: x / self.replicas, tree)

    def take(self, whole: jax.Array, cut: Cut, number: jax.Array) -> jax.Array:
        """One piece of the whole batch's array."""
        return self.take_local(self.of_replica(whole, cut, number), cut, self._parts(number)[1])

    def of_replica(self, whole: jax.Array, cut: Cut, number: jax.Array) -> jax.Array:
        """All of one replica's pieces."""
        turn = Cut(cut.dim, self._turn(whole.shape[cut.dim], cut))
        return _pick(whole, turn, self.replicas, self._parts(number)[0])

    def take_local(self, local: jax.Array, cut: Cut, index: ArrayLike) -> jax.Array:
        """One piece of an array that holds only this replica's rows."""
        return _pick(local, cut, self.length, jnp.asarray(index), self.width)

    def join(self, stack: jax.Array, cut: Cut) -> jax.Array:
        """The whole array, from all pieces stacked on a last axis."""
        if self.replicas == 1:
            return interleaved(stack, cut)
        by_replica = interleaved(stack.reshape(*stack.shape[:-1], self.replicas, -1), cut)
        size = by_replica.shape[cut.dim] * self.replicas
        return interleaved(by_replica, Cut(cut.dim, self._turn(size, cut)))

    def in_whole(self, positions: jax.Array, size: int, cut: Cut, number: jax.Array) -> jax.Array:
        """Maps positions along a piece's cut dimension to those in the whole, which has `size`."""
        replica, index = self._parts(number.astype(positions.dtype))
        for run, count, turn, width in (
            (cut.run, self.length, index, self.width),
            (self._turn(size, cut), self.replicas, replica, 1),
        ):
            span = run * width
            if count > 1 and span == 1:  # Divisions are dear to compile, and dropout repeats them.
                positions = positions * count + turn
            elif count > 1:
                positions = (positions // span * count + turn) * run + positions % span
        return positions

    def _turn(self, size: int, cut: Cut) -> int:
        """How many adjacent elements belong to one replica."""
        return cut.run * self.block if self.block else size // self.replicas


def interleaved(stack: jax.Array, cut: Cut) -> jax.Array:
    """Lets the arrays that are stacked on the last axis take turns along the cut."""
    before, after = stack.shape[: cut.dim], stack.shape[cut.dim + 1 :]
    turns = stack.shape[cut.dim] // cut.run
    runs = jnp.moveaxis(stack.reshape(*before, turns, cut.run, *after), -1, cut.dim + 1)
    return runs.reshape(*before, turns * after[-1] * cut.run, *after[:-1])


def _pick(
    array: jax.Array, cut: Cut, count: int, turn: int | jax.Array, width: int = 1
) -> jax.Array:
    if count == 1:
        return array
    before, after = array.shape[: cut.dim], array.shape[cut.dim + 1 :]
    turns = array.shape[cut.dim] // (count * cut.run)
    runs = array.reshape(*before, turns, count, cut.run, *after)
    picked = jax.lax.dynamic_slice_in_dim(runs, turn, width, cut.dim + 1)
    return picked.reshape(*before, turns * width * cut.run, *after)
