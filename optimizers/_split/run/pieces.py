"""A plan's steps as one traced program, of which each pass runs the part that it needs."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.typing import ArrayLike

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._base.versions import Aval
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.steps import Body, Crossing, PieceContext
from paxclip.optimizers._split.values import met

ByCrossing = dict[Crossing, jax.Array]
"""An array for each of some crossings. Here and in lists, crossings stand in the plan's order."""


class State(NamedTuple):
    """All that the steps read, except the number of their sub-batch."""

    inputs: Sequence[jax.Array]
    totals: ByCrossing
    share: ArrayLike = 1.0
    """The share of the rows that the totals hold."""

    def with_totals(self, crossings: Sequence[Crossing], totals: Arrays) -> "State":
        """A copy in which these crossings have these totals."""
        return self._replace(totals=self.totals | dict(zip(crossings, totals, strict=True)))


class Reads(NamedTuple):
    """What a part of the program reads."""

    share: bool
    inputs: list[int]
    crossings: list[Crossing]


class PieceProgram:
    """The traced steps. They return the outputs, and then the partials."""

    def __init__(self, plan: Plan, layout: Layout | None = None) -> None:
        self.plan, self.layout, body = plan, layout or plan.layout, plan.body
        self.apart = [at for at, cut in enumerate(body.results) if cut]
        """The outputs that are in pieces."""
        self.crossings = plan.crossings_of(-1 if plan.has_effects else met(body.infos).depends_on)
        """Those whose totals something needs."""
        pieces = [self._piece_type(var.aval, cut, self.layout) for var, cut in body.inputs]
        number, share = versions.types_of([jnp.int32(0), jnp.ones(())])
        self._types = (self._local_type(number), share, pieces)
        self.totals = dict(zip(body.crossings, self._total_types(), strict=True))
        """The types of all totals."""
        self._pruned = functools.cache(self._traced(is_loud=False).only)

    @functools.cached_property
    def _others(self) -> list["PieceProgram"]:
        return [PieceProgram(self.plan, layout) for layout, _ in self.layout.loops()[1:]]

    def loops(self) -> list[tuple["PieceProgram", jax.Array]]:
        """The program for each width of sub-batch, and the indices with which it runs."""
        pairs = zip([self, *self._others], self.layout.loops(), strict=True)
        return [(x, jnp.arange(at.start, at.stop, at.step, jnp.int32)) for x, (_, at) in pairs]

    def _piece_type(self, aval: Aval, cut: Cut | None, layout: Layout) -> Aval:
        if cut is None:
            return versions.within_shard(aval)
        shape = cut.piece(aval.shape, layout.parts)
        return self._local_type(versions.reshaped_type(aval, shape))

    def _local_type(self, aval: Aval) -> Aval:
        return jax.make_jaxpr(self.layout.local)(aval).out_avals[0] if self.layout.axes else aval

    def _total_types(self) -> list[Aval]:
        """Traces the steps that have crossings, and none of the model between them."""
        steps = [step for step in self.plan.body.steps if step.recipe.crossings]
        slots = [slot for step in steps for slot in step.operands if slot[0].value is None]
        layout = dataclasses.replace(self.layout, width=1)

        def alone(number: jax.Array, operands: Arrays) -> Arrays:
            piece = PieceContext(layout, number)
            Body(slots, steps, [], []).run(piece, operands)
            return [x.alone(piece.partials[x], self.layout.count) for x in self.plan.body.crossings]

        types = [self._piece_type(var.aval, cut, layout) for var, cut in slots]
        return list(jax.make_jaxpr(alone)(self._types[0], types).out_avals)

    def _traced(self, *, is_loud: bool) -> Program[Arrays]:
        crossings = self.plan.body.crossings

        def run(number: jax.Array, share: jax.Array, pieces: Arrays, totals: Arrays) -> Arrays:
            by_crossing = dict(zip(crossings, totals, strict=True))
            piece = PieceContext(self.layout, number, by_crossing, share, is_loud, self.plan.laws)
            outputs = self.plan.body.run(piece, pieces)
            return outputs + [piece.partials[crossing] for crossing in crossings]

        return Program.of(run, *self._types, list(self.totals.values()))

    def known(self, state: State, crossings: Sequence[Crossing]) -> Arrays:
        """These totals, with zeros for those that have not been gathered."""
        return [
            state.totals[x] if x in state.totals else ad.zeros_like_aval(self.totals[x])
            for x in crossings
        ]

    def pieces(
        self, inputs: Sequence[jax.Array], index: ArrayLike, read: Collection[int]
    ) -> Arrays:
        """The inputs, of which those that are `read` are in the form that the steps take."""
        pieces, layout = list(inputs), self.layout
        for at, cut in enumerate(self.plan.body.operands):
            if cut and at in read:
                rows = inputs[at]
                if at not in self.plan.local:
                    rows = layout.of_replica(rows, cut, layout.number(index))
                pieces[at] = layout.local(layout.take_local(rows, cut, index))
        return pieces

    def _part(self, outputs: Collection[int], crossings: Collection[Crossing]) -> Program[Arrays]:
        numbered = enumerate(self.plan.body.crossings, len(self.plan.body.outputs))
        return self._pruned((*sorted(set(outputs)), *(at for at, x in numbered if x in crossings)))

    def _reads(self, part: Program[Arrays]) -> Reads:
        _, share, *rest = part.reads
        count = len(self.plan.body.inputs)
        crossings = itertools.compress(self.plan.body.crossings, rest[count:])
        return Reads(share, [at for at in range(count) if rest[at]], list(crossings))

    def reads(self, outputs: Collection[int], crossings: Collection[Crossing] = ()) -> Reads:
        """What some outputs and partials read themselves, and not through a total."""
        return self._reads(self._part(outputs, crossings))

    def _call(
        self, part: Program[Arrays], state: State, index: ArrayLike, *, is_cut: bool
    ) -> Arrays:
        reads = self._reads(part)
        pieces = self.pieces(state.inputs, index, () if is_cut else set(reads.inputs))
        known = dict(zip(reads.crossings, self.known(state, reads.crossings), strict=True))
        totals = [known.get(crossing, 0) for crossing in self.plan.body.crossings]
        share = jnp.asarray(state.share, jnp.result_type(float))
        return part(self.layout.number(index), share, pieces, totals)

    def run(
        self,
        state: State,
        index: ArrayLike,
        outputs: Sequence[int] = (),
        crossings: Sequence[Crossing] = (),
        *,
        is_cut: bool = False,
    ) -> tuple[Arrays, ByCrossing]:
        """Some outputs and partials of one sub-batch. `is_cut` says that `state` has its pieces."""
        results = self._call(self._part(outputs, crossings), state, index, is_cut=is_cut)
        order = sorted(set(outputs))
        partials = dict(zip(crossings, results[len(order) :], strict=True))
        return [results[order.index(at)] for at in outputs], partials

    def end(self, state: State, outputs: Sequence[int], index: ArrayLike = 0) -> Arrays:
        """Some whole outputs, from the totals. `index` is that of any sound sub-batch."""
        return self.run(state, index, outputs)[0]

    def side_effects(self, state: State) -> None:
        """Runs the loss's prints and checks, once, on the whole batch's values."""
        if self.plan.has_effects:
            self._call(self._traced(is_loud=True).only(()), state, 0, is_cut=False)
