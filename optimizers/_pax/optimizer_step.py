"""What runs once a window in Pax: the clip, the base optimizer, and the update of the weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Clipper
from paxclip.optimizers._norms import known_norms, measuring
from paxclip.optimizers._norms.known_norms import Known
from paxclip.optimizers._pax.base_optimizer import BaseOptimizer
from paxclip.optimizers._pax.layout import BUFFER_KEY, WHOLE_KEY, Entry, LastWindow, Tokens
from paxclip.optimizers._pax.roles import Trained
from paxclip.optimizers._window.accumulator import Accumulator, Closed, empty_buffer, refilled


class Stepped(NamedTuple):
    """What one of Pax's steps leaves, whether the optimizer ran or not."""

    updates: Tree
    base: Tree
    """The base optimizer's state."""
    entry: Entry
    weights: Tree
    """The trained weights with the updates in them, where there is an `add_updates`."""


class _Carried(NamedTuple):
    """All that only an optimizer step changes."""

    base: Tree
    clip: Tree
    last: LastWindow
    summaries: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerStep:
    """The update that the accumulator's `apply` runs for one Pax model."""

    accumulator: Accumulator
    clipper: optax.GradientTransformation
    base: BaseOptimizer
    trained: Trained
    norm_summaries: bool = True
    common_dtype: bool = False
    """Pax's global clip leaves all gradients in the widest dtype among them. True does so too."""
    add_updates: Callable[[Tree, Tree], Tree] | None = None
    """Adds updates to the trained weights. Done here, that costs nothing between windows."""
    stores: str | None = None
    """The key of the entry's optional part, if it has one."""

    def first_entry(self, variables: Tree, base: Tree) -> Entry:
        """Returns paxclip's entry before any gradient."""
        trained = self.trained(variables)
        last = LastWindow(
            raw_norm=jnp.zeros(()),
            clipped_norm=jnp.zeros(()),
            applied_norm=jnp.zeros(()),
            weight_norm=_norm(trained if self.add_updates else ()).astype(jnp.zeros(()).dtype),
            variable_norms=jnp.zeros(len(trees.gradients(trained))),
        )
        size = sum(map(math.prod, self.base.summary_shapes(variables, base).values()))
        return Entry(
            state=self.accumulator.init(trained),
            buffer=empty_buffer(trained) if self.stores == BUFFER_KEY else (),
            clip=self.clipper.init(trained),
            last=last,
            summaries=jnp.zeros(max(size, 1), jnp.float32),  # A checkpoint holds no empty array.
            tokens=Tokens(jnp.int32(0), jnp.float32(0)) if self.stores == WHOLE_KEY else None,
        )

    def apply(
        self,
        closed: Closed,
        base: Tree,
        entry: Entry,
        grads: Tree,
        variables: Tree,
        *,
        clip_always: bool = False,
    ) -> Stepped:
        """Steps if `closed` says so. `grads` is this call's gradient, which lends its dtypes.

        `clip_always` runs the clip even where there is no step, so that the entry describes a
        skipped gradient too. It is only right for a clipper that remembers nothing.
        """
        trained = self.trained(variables)
        carried = _Carried(base, entry.clip, entry.last, entry.summaries)
        like = trees.like_structure(self.trained(grads), trained)
        if clip_always:
            _, carried = self._clip(closed.mean, closed.known, carried, trained)

        def update(mean: Tree, carried: _Carried, weights: Tree) -> tuple[Tree, _Carried]:
            clipped, recorded = self._clip(mean, closed.known, carried, weights)
            carried = carried if clip_always else recorded
            return self._optimize(clipped, carried, trees.merge(weights, variables))

        def advance(mean: Tree, inner: tuple[Tree, _Carried], weights: Tree) -> tuple[Tree, Tree]:
            assert self.add_updates is not None
            updates, carried = update(mean, inner[1], weights)
            weights = self.add_updates(weights, updates)
            last = carried.last._replace(weight_norm=_norm(weights))
            return (updates, carried._replace(last=last)), weights

        accumulator, weights = self.accumulator, None
        if self.add_updates is None:
            updates, after, kept = accumulator.apply(closed, update, carried, trained, like=like)
        else:  # The weights change inside the gate. XLA prunes the updates if nothing reads them.
            inner = (accumulator.no_updates(trained, like=like), carried)
            inner, weights = accumulator.advance(closed, advance, inner, trained, like=like)
            (updates, after), kept = inner, trees.gradients(closed.mean)
        weight = jnp.where(closed.step, accumulator.rules.ledger(closed.state).weight, 0)
        tokens = entry.tokens and entry.tokens.plus(weight)
        buffer = refilled(entry.buffer, kept)
        entry = Entry(closed.state, buffer, after.clip, after.last, after.summaries, tokens)
        return Stepped(self.trained.padded(updates, variables), after.base, entry, weights)

    def _clip(
        self, mean: Tree, known: Known, carried: _Carried, weights: Tree
    ) -> tuple[Tree, _Carried]:
        leaves, clipper = trees.gradients(mean), Clipper.behind(self.clipper)
        norms = known.norms or measuring.measure(leaves)
        with known_norms.offering(known_norms.Offer(leaves, known._replace(norms=norms))):
            clipped, state = self.clipper.update(mean, carried.clip, weights)
        last = carried.last._replace(raw_norm=norms.total, variable_norms=norms.parts)
        if self.norm_summaries:
            if clipper and all(limit.norm_type == 2 for limit in clipper.groups.values()):
                last = last._replace(clipped_norm=state.stages[clipper.name]["clipped_norm"])
            else:
                last = last._replace(clipped_norm=_norm(clipped))
        return clipped, carried._replace(clip=state, last=last)

    def _optimize(self, clipped: Tree, carried: _Carried, variables: Tree) -> tuple[Tree, _Carried]:
        constrain, leaves = self.accumulator.constrain, trees.gradients(clipped)
        if self.common_dtype and leaves:
            dtype = jnp.result_type(*leaves)
            clipped = trees.with_gradients(clipped, [leaf.astype(dtype) for leaf in leaves])
        grads = constrain(self.trained.padded(clipped, variables))
        updates, base, summaries = self.base.update(grads, carried.base, variables)
        updates = constrain(trees.like_structure(self.trained(updates), clipped))

        last = carried.last
        if self.norm_summaries:
            last = last._replace(applied_norm=_norm(updates))
        summaries = carried.summaries.at[: summaries.size].set(summaries)
        return updates, carried._replace(base=base, last=last, summaries=summaries)


def _norm(tree: Tree) -> jax.Array:
    return measuring.measure(trees.gradients(tree)).total
