"""The loops over a plan's sub-batches. Merged pieces take two, as the last run may be shorter."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from paxclip.optimizers._base import in_place, joining, trees
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.run.pieces import PieceProgram

S = TypeVar("S")
T = TypeVar("T")
Turn = Callable[[S, jax.Array], tuple[S, T]]
"""Takes the carry and a sub-batch's index. What it stacks must be `unmerged`."""


def scan(
    program: PieceProgram, make: Callable[[PieceProgram], tuple[Turn[S, T], S]]
) -> tuple[S, T]:
    """Returns the last carry, and stacks with a first axis for the pieces.

    `make` takes the program for one width, and returns its turn and the first carry.
    """
    carries, stacks = list[S](), []
    for own, indices in program.loops():
        turn, start = make(own)
        carry, stacked = jax.lax.scan(turn, carries[-1] if carries else start, indices)
        carries.append(carry)
        stacks.append(jax.tree.map(_by_piece, stacked) if own.layout.width > 1 else stacked)
    return carries[-1], jax.tree.map(lambda *x: joining.concatenate(x), *stacks)


def _by_piece(stack: jax.Array) -> jax.Array:
    return jax.lax.collapse(jnp.moveaxis(stack, -1, 1), 0, 2)


def summed(
    program: PieceProgram, function: Callable[[PieceProgram, jax.Array], tuple[S, T]]
) -> tuple[S, T]:
    """Sums a function's first result over the sub-batches, and stacks its second."""

    def make(own: PieceProgram) -> tuple[Turn[S, T], S]:
        # Under `jit` it is one operation, which the scan need not trace again.
        one = Program.of(jax.jit(functools.partial(function, own)), jnp.int32(0))

        def turn(sums: S, index: jax.Array) -> tuple[S, T]:
            terms, stacked = one(index)
            return jax.tree.map(in_place.added, sums, terms), stacked

        return turn, empty(one.types[0])

    return scan(program, make)


def unmerged(value: jax.Array, cut: Cut | None, layout: Layout) -> jax.Array:
    """Where pieces are merged, a value for each on a last axis. They share one that has no cut."""
    if layout.width == 1:
        return value
    return layout.unmerged(value, cut) if cut else jnp.repeat(value[..., None], layout.width, -1)


def empty(types: Tree) -> Tree:
    """The sums of no terms of these types, in float32 or wider."""
    zeros = jax.tree.map(ad.zeros_like_aval, types)
    return trees.with_gradients(zeros, list(map(trees.widen, trees.gradients(zeros))))


def if_kept(terms: T, kept: jax.Array | None, index: jax.Array) -> T:
    if kept is None:
        return terms
    # The flag serves as the zero. XLA would store constant zeros, to share them with the empty
    # table of an embedding's gradient.
    is_kept = kept[index]
    selected: T = jax.tree.map(lambda x: jnp.where(is_kept, x, is_kept.astype(x.dtype)), terms)
    return selected
