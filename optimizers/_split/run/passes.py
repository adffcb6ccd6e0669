"""Carrying out a plan, in passes over the sub-batches.

Forward passes gather the totals that something waits for. The end of the loss is then
differentiated by the totals, which gives each a slope. Where a total goes back into the model, as a
batch's mean does, one more pass adds to its slope. The last pass differentiates each sub-batch's
partials, times their slopes. By the chain rule, those gradients add up to the big batch's.

A sum of means has slopes that depend on counts alone, so only its last pass runs the model.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, placement, trees
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._split.plan import bits
from paxclip.optimizers._split.run.pieces import ByCrossing, PieceProgram, State
from paxclip.optimizers._split.steps import Crossing, Stack, Sum
from paxclip.optimizers._split.values import met


class Pulled(NamedTuple):
    """One sub-batch's way forward, and a function for its way back."""

    partials: ByCrossing
    outputs: list[Any]
    """Those that the plan keeps apart."""
    back: Callable[[ByCrossing], list[Any]]
    """Maps the slopes to the gradients of the inputs that move. A cut one gets its piece's."""


class Passes:
    """The passes that differentiate the outputs `of` by the inputs at the positions `moving`."""

    def __init__(
        self, piece_program: PieceProgram, moving: Sequence[int], of: Sequence[int] = (0,)
    ) -> None:
        self.piece_program, self.moving, self.of = piece_program, moving, of
        self.plan, self.layout = piece_program.plan, piece_program.layout
        candidates = self.plan.crossings_of(met(self.plan.body.infos[at] for at in of).perturbed_by)
        floats = [s for s in candidates if trees.is_gradient(piece_program.totals[s])]
        self.active = [
            crossing for crossing in floats if crossing.partial.perturbed_by & bits(moving)
        ]
        """The crossings that have a slope."""

    def end_cotangents(self, state: State, cotangents: Sequence[Any], index: Any = 0) -> ByCrossing:
        """The derivative of the end of the loss by each active total."""

        def end(totals: list[Any]) -> list[Any]:
            known = state.totals | dict(zip(self.active, totals, strict=True))
            return self.piece_program.end(state._replace(totals=known), self.of, index)

        def slopes() -> list[Any]:
            return _pulled(end, self.piece_program.known(state, self.active), cotangents)

        return dict(zip(self.active, Program.of(slopes)() if self.active else (), strict=True))

    @functools.cached_property
    def cotangents_read(self) -> list[list[Crossing]]:
        """For each active crossing, the totals that its `end_cotangents` depends on."""
        graph, types = self.plan.traced.graph, self.piece_program.totals

        def slopes(totals: list[Any], cotangents: list[Any], inputs: list[Any]) -> list[Any]:
            state = State(inputs, dict(zip(types, totals, strict=True)))
            return list(self.end_cotangents(state, cotangents).values())

        cotangents = [graph.outputs[at].aval for at in self.of]
        program = Program.of(slopes, list(types.values()), cotangents, self.plan.input_types())
        parts = [program.only([at]) for at in range(len(self.active))]
        return [list(itertools.compress(types, part.reads)) for part in parts]

    def early(self, read: Collection[Crossing]) -> list[Crossing]:
        """The totals to gather before the last pass: these, and those that go back into a sweep."""
        crossings, infos = self.piece_program.crossings, self.plan.body.infos
        fed_back = met(
            [crossing.partial for crossing in crossings]
            + [infos[at] for at in self.piece_program.apart]
        )
        return [
            crossing
            for crossing in crossings
            if crossing in read or crossing.bit & fed_back.depends_on
        ]

    def gathered(self, state: State, crossings: Sequence[Crossing], kept: Any = None) -> State:
        """Adds the totals of these crossings, over the sub-batches that are `kept`."""
        for level in sorted({crossing.total.level for crossing in crossings}):
            own = [crossing for crossing in crossings if crossing.total.level == level]

            def one(index: Any, state: State = state, own: list[Crossing] = own) -> Any:
                return self.by_kind(self.piece_program.run(state, index, crossings=own)[1])

            totals = self.merged(own, *over_sub_batches(one, self.layout.length, kept), kept)
            state = state._replace(totals=state.totals | totals)
        return state

    def by_kind(self, partials: ByCrossing) -> tuple[list[Any], list[Any]]:
        """The partials that are to be summed, and those that are to be stacked."""
        sums = [each for crossing, each in partials.items() if isinstance(crossing, Sum)]
        return sums, [each for crossing, each in partials.items() if isinstance(crossing, Stack)]

    def merged(
        self, crossings: Sequence[Crossing], sums: Any, stacks: Any, kept: Any = None
    ) -> ByCrossing:
        """The totals over all replicas, from this replica's sums and stacks."""
        layout, totals = self.layout, {}
        sums, stacks = iter(self.of_all_replicas(list(sums))), iter(stacks)
        for crossing in crossings:
            if not isinstance(crossing, Stack):
                totals[crossing] = next(sums)
                continue
            stack = jnp.moveaxis(next(stacks), 0, -1)
            stack = stack if kept is None else crossing.without(stack, kept)
            if layout.axes:
                stack = jax.lax.all_gather(stack, layout.axes, axis=stack.ndim - 1, tiled=True)
            totals[crossing] = stack
        return totals

    def of_all_replicas(self, terms: Any) -> Any:
        """Sums a tree over the replicas that share the batch."""
        return self.layout.local(exchange.total(terms, self.layout.axes))

    def cotangents(
        self, state: State, at_end: ByCrossing, kept: Any = None
    ) -> tuple[ByCrossing, list[Any]]:
        """Completes the slopes of the totals that go back into the model, from the last one on.

        The second result has, for each of those passes, the size of each sub-batch's terms.
        """
        slopes = dict(zip(at_end, self.of_all_replicas(list(at_end.values())), strict=True))
        fed_back = met(crossing.partial for crossing in self.active).perturbed_by
        inner, sizes = [crossing for crossing in self.active if crossing.bit & fed_back], []
        for level in sorted({crossing.total.level for crossing in inner}, reverse=True):
            own = [crossing for crossing in inner if crossing.total.level == level]
            one = functools.partial(self._slope_terms, state, slopes, own)
            terms, size = over_sub_batches(one, self.layout.length, kept)
            for crossing, term in zip(own, self.of_all_replicas(terms), strict=True):
                slopes[crossing] += term.astype(slopes[crossing].dtype)
            sizes.append(size)
        return slopes, sizes

    def _slope_terms(
        self, state: State, slopes: ByCrossing, crossings: list[Crossing], index: Any
    ) -> Any:
        """What one sub-batch adds to the slopes of one pass's totals, through all later ones."""
        later = [
            crossing for crossing in self.active if crossing.total.level > crossings[0].total.level
        ]

        def partials(totals: list[Any]) -> list[Any]:
            own = state._replace(totals=state.totals | dict(zip(crossings, totals, strict=True)))
            return list(self.piece_program.run(own, index, crossings=later)[1].values())

        point = [state.totals[crossing] for crossing in crossings]
        terms = _pulled(partials, point, self._own(slopes, later, index))
        return terms, sum(jnp.abs(term).max(initial=0) for term in terms)

    def _own(self, slopes: ByCrossing, crossings: Sequence[Crossing], index: Any) -> list[Any]:
        """The slopes of one sub-batch's partials."""
        number = self.layout.number(index)
        return [
            slopes[crossing]
            if isinstance(crossing, Sum)
            else jax.lax.dynamic_index_in_dim(
                slopes[crossing], number, slopes[crossing].ndim - 1, False
            )
            for crossing in crossings
        ]

    def pull(self, state: State, index: Any) -> Pulled:
        """Runs one sub-batch forward, in the last pass."""
        piece_program = self.piece_program
        pieces = piece_program.pieces(state.inputs, index, range(len(state.inputs)))

        def forward(moved: list[Any]) -> tuple[list[Any], Any]:
            own = state._replace(inputs=_placed(pieces, self.moving, moved))
            outputs, partials = piece_program.run(
                own, index, piece_program.apart, piece_program.crossings, is_cut=True
            )
            return [partials[crossing] for crossing in self.active], (
                outputs,
                list(partials.values()),
            )

        moved = [pieces[at] for at in self.moving]
        _, pullback, (outputs, partials) = jax.vjp(forward, moved, has_aux=True)
        return Pulled(
            dict(zip(piece_program.crossings, partials, strict=True)),
            outputs,
            lambda slopes: pullback(self._own(slopes, self.active, index))[0],
        )

    def direct(self, state: State, cotangents: Sequence[Any], index: Any = 0) -> Mapping[int, Any]:
        """The gradient that passes through no total, for the inputs that have one."""
        cuts, read = self.plan.body.operands, set(self.piece_program.reads(self.of).inputs)
        used = [at for at in self.moving if at in read and not cuts[at]]

        def end(moved: list[Any]) -> list[Any]:
            own = state._replace(inputs=_placed(state.inputs, used, moved))
            return self.piece_program.end(own, self.of, index)

        grads = _pulled(end, [state.inputs[at] for at in used], cotangents) if used else []
        return dict(zip(used, grads, strict=True))

    def count(self, read: Collection[Crossing]) -> int:
        """How often the model runs forward for the loss, if the slopes `read` these totals."""
        depth = max(self.plan.body.infos[at].level.model for at in self.of)
        return max([1, depth, *(crossing.total.level.model + 1 for crossing in read)])


def over_sub_batches(
    function: Callable[[Any], tuple[Any, Any]], length: int, kept: Any = None
) -> tuple[Any, Any]:
    """Sums a function's first result over the `kept` sub-batches, and stacks its second."""
    # Under `jit` it is one operation, which the scan need not trace again.
    program = Program.of(jax.jit(function), jnp.int32(0))

    def step(sums: Any, index: Any) -> tuple[Any, Any]:
        terms, stacked = program(index)
        added = jax.tree.map(lambda total, term: total + term.astype(total.dtype), sums, terms)
        return added if kept is None else trees.select(kept[index], added, sums), stacked

    zeros = jax.tree.map(
        lambda x: trees.widen(x) if trees.is_gradient(x) else x, program.zeros()[0]
    )
    sums, stacked = jax.lax.scan(step, zeros, jnp.arange(length, dtype=jnp.int32))
    return sums, stacked


def _placed(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(*each) for each in enumerate(values)]


def _pulled(function: Callable[..., list[Any]], point: list[Any], cotangents: Any) -> list[Any]:
    outputs, pullback = jax.vjp(function, point)
    typed = [
        placement.make_varying(jnp.asarray(each, x.dtype), placement.varying_axes(x))
        for each, x in zip(cotangents, outputs, strict=True)
    ]
    grads: list[Any] = pullback(typed)[0]
    return grads
