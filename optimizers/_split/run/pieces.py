"""A plan's steps as one traced program, of which each pass runs the part that it needs."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.steps import Body, Crossing, PieceContext
from paxclip.optimizers._split.values import met

ByCrossing = dict[Crossing, Any]
"""An array for each of some crossings. Here and in lists, crossings stand in the plan's order."""


class State(NamedTuple):
    """All that a sweep reads, except the number of its sub-batch."""

    inputs: Sequence[Any]
    totals: ByCrossing
    share: Any = 1.0
    """The share of the rows that the totals hold."""


class Reads(NamedTuple):
    """What a part of a sweep reads."""

    share: bool
    inputs: list[int]
    crossings: list[Crossing]


class PieceProgram:
    """The traced steps. They return the outputs, and then the partials."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.layout, body = plan, plan.layout, plan.body
        self.apart = [at for at, cut in enumerate(body.results) if cut]
        """The outputs that are in pieces."""
        self.crossings = plan.crossings_of(-1 if plan.has_effects else met(body.infos).depends_on)
        """Those whose totals something needs."""
        pieces = [self._piece_type(var.aval, cut) for var, cut in body.inputs]
        number, share = versions.types_of([jnp.int32(0), jnp.ones(())])
        self._types = (self._local_type(number), share, pieces)
        self.totals: ByCrossing = dict(zip(body.crossings, self._total_types(), strict=True))
        """The types of all totals."""
        self._part = functools.cache(self._traced(is_loud=False).only)

    def _piece_type(self, aval: Any, cut: Any) -> Any:
        if cut is None:
            return aval
        return self._local_type(
            versions.reshaped_type(aval, cut.piece(aval.shape, self.layout.count))
        )

    def _local_type(self, aval: Any) -> Any:
        return jax.make_jaxpr(self.layout.local)(aval).out_avals[0] if self.layout.axes else aval

    def _total_types(self) -> list[Any]:
        """Traces the steps that have crossings, and none of the model between them."""
        steps = [step for step in self.plan.body.steps if step.recipe.crossings]
        slots = [slot for step in steps for slot in step.operands if slot[0].value is None]

        def alone(number: Any, operands: list[Any]) -> list[Any]:
            piece = PieceContext(self.layout, number)
            Body(slots, steps, [], []).run(piece, operands)
            return [s.alone(piece.partials[s], self.layout.count) for s in self.plan.body.crossings]

        types = [self._piece_type(var.aval, cut) for var, cut in slots]
        return list(jax.make_jaxpr(alone)(self._types[0], types).out_avals)

    def _traced(self, *, is_loud: bool) -> Program[list[Any]]:
        crossings = self.plan.body.crossings

        def run(number: Any, share: Any, pieces: list[Any], totals: list[Any]) -> list[Any]:
            piece = PieceContext(
                self.layout, number, dict(zip(crossings, totals, strict=True)), share, is_loud
            )
            return self.plan.body.run(piece, pieces) + [
                piece.partials[crossing] for crossing in crossings
            ]

        return Program.of(run, *self._types, list(self.totals.values()))

    def known(self, state: State, crossings: Sequence[Crossing]) -> list[Any]:
        """These totals, with zeros for those that have not been gathered."""
        types = self.totals
        return [
            state.totals[s] if s in state.totals else ad.zeros_like_aval(types[s])
            for s in crossings
        ]

    def pieces(self, inputs: Sequence[Any], index: Any, read: Collection[int]) -> list[Any]:
        """The inputs, of which those that are `read` are in the form that the steps take."""
        pieces, layout = list(inputs), self.layout
        for at, cut in enumerate(self.plan.body.operands):
            if cut and at in read:
                own = inputs[at]
                if at not in self.plan.local:
                    own = layout.of_replica(own, cut, layout.number(index))
                pieces[at] = layout.local(layout.take_local(own, cut, index))
        return pieces

    def _of(self, outputs: Collection[int], crossings: Collection[Crossing]) -> Program[list[Any]]:
        numbered = enumerate(self.plan.body.crossings, len(self.plan.body.outputs))
        return self._part((*sorted(set(outputs)), *(at for at, s in numbered if s in crossings)))

    def _reads(self, part: Program[Any]) -> Reads:
        _, share, *rest = part.reads
        count = len(self.plan.body.inputs)
        inputs = [at for at in range(count) if rest[at]]
        return Reads(
            share, inputs, list(itertools.compress(self.plan.body.crossings, rest[count:]))
        )

    def reads(self, outputs: Collection[int], crossings: Collection[Crossing] = ()) -> Reads:
        """What some outputs and partials read themselves, and not through a total."""
        return self._reads(self._of(outputs, crossings))

    def _call(self, part: Program[Any], state: State, index: Any, *, is_cut: bool) -> list[Any]:
        reads = self._reads(part)
        pieces = self.pieces(state.inputs, index, () if is_cut else set(reads.inputs))
        totals = dict(zip(reads.crossings, self.known(state, reads.crossings), strict=True))
        unread = [totals.get(crossing, 0) for crossing in self.plan.body.crossings]
        share = jnp.asarray(state.share, jnp.result_type(float))
        results: list[Any] = part(self.layout.number(index), share, pieces, unread)
        return results

    def run(
        self,
        state: State,
        index: Any,
        outputs: Sequence[int] = (),
        crossings: Sequence[Crossing] = (),
        *,
        is_cut: bool = False,
    ) -> tuple[list[Any], ByCrossing]:
        """Some outputs and partials of one sub-batch. `is_cut` says that `state` has its pieces."""
        found, order = (
            self._call(self._of(outputs, crossings), state, index, is_cut=is_cut),
            sorted(set(outputs)),
        )
        partials = dict(zip(crossings, found[len(order) :], strict=True))
        return [found[order.index(at)] for at in outputs], partials

    def end(self, state: State, outputs: Sequence[int], index: Any = 0) -> list[Any]:
        """Some whole outputs, from the totals. `index` is that of any sound sub-batch."""
        return self.run(state, index, outputs)[0]

    def side_effects(self, state: State) -> None:
        """Runs the loss's prints and checks, once, on the whole batch's values."""
        if self.plan.has_effects:
            self._call(self._traced(is_loud=True).only(()), state, 0, is_cut=False)
