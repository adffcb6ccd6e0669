"""Carrying out a plan, in passes over the sub-batches.

Forward passes gather the totals that something waits for. The end of the loss is then
differentiated by the totals, which gives each a cotangent. Where a total goes back into the model,
as a batch's mean does, one more pass adds to its cotangent. The last pass pulls the cotangents back
through each sub-batch's partials. By the chain rule, those gradients add up to the big batch's.

A sum of means has cotangents that depend on counts alone, so only its last pass runs the model.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxclip.optimizers._base import exchange, in_place, kernels, memory, placement, trees, versions
from paxclip.optimizers._base.in_place import Layer, Leaves
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.replicas import AXIS
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import next_values
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.plan import bits
from paxclip.optimizers._split.report import Tiles
from paxclip.optimizers._split.run import loops
from paxclip.optimizers._split.run.pieces import ByCrossing, PieceProgram, State
from paxclip.optimizers._split.steps import Crossing, Stack, Sum
from paxclip.optimizers._split.values import met


class Pulled(NamedTuple):
    """One sub-batch's way forward, and a function for its way back."""

    partials: ByCrossing
    outputs: Arrays
    """Those that the plan keeps apart."""
    back: Callable[[jax.Array | None], Arrays]
    """Maps any factor for the cotangents to the gradients of the pieces that move."""


Back = Callable[[jax.Array, Pulled], tuple[Arrays, Tree, Tree]]
"""Takes a sub-batch's index and its way forward. It returns the sub-batch's gradient, the context
for `Terms`, and whatever else it has measured."""


class Partials(NamedTuple):
    """What one replica's sub-batches have handed to some crossings."""

    sums: Arrays
    stacks: Arrays


class LastPass(NamedTuple):
    """The gradient, and what the sub-batches have left behind, stacked on a first axis."""

    grads: Arrays
    """The sum of the kept sub-batches' terms, for each input that moves and is not cut."""
    stacked_grads: dict[int, jax.Array]
    """All terms of the inputs that are cut or overwritten, by position."""
    partials: Partials
    kept_sums: Arrays
    """The same as `partials.sums`, over the kept sub-batches alone."""
    outputs: Arrays
    """Those that the plan keeps apart."""
    measured: Tree
    described: list[Tree]
    """What each call of `terms` has said of them, added over the layers."""


class Passes:
    """The passes that differentiate the outputs `of` by the inputs at the positions `moving`.

    Where a method takes `kept`, that has a flag for each sub-batch, and `None` keeps all.
    """

    def __init__(
        self, piece_program: PieceProgram, moving: Sequence[int], of: Sequence[int] = (0,)
    ) -> None:
        self.piece_program, self.moving, self.of = piece_program, moving, of
        self.plan, self.layout = piece_program.plan, piece_program.layout
        candidates = self.plan.crossings_of(met(self.plan.body.infos[at] for at in of).perturbed_by)
        floats = [x for x in candidates if trees.is_gradient(piece_program.totals[x])]
        self.active = [x for x in floats if x.partial.perturbed_by & bits(moving)]
        """The crossings that have a cotangent."""
        self._tiling = self.plan.problem.tiling and self.plan.problem.tiling.for_pieces(self.plan)

    def end_cotangents(
        self, state: State, of_outputs: Sequence[ArrayLike], index: ArrayLike = 0
    ) -> ByCrossing:
        """Pulls the outputs' cotangents back through the end of the loss, to the active totals."""

        def end(totals: Arrays) -> Arrays:
            return self.piece_program.end(state.with_totals(self.active, totals), self.of, index)

        def cotangents() -> Arrays:
            return _pull_back(end, self.piece_program.known(state, self.active), of_outputs)

        return dict(zip(self.active, Program.of(cotangents)() if self.active else (), strict=True))

    @functools.cached_property
    def read(self) -> set[Crossing]:
        """The totals that `end_cotangents` depends on."""
        graph, types = self.plan.traced.graph, self.piece_program.totals

        def cotangents(totals: Arrays, of_outputs: Arrays, inputs: Arrays) -> Arrays:
            state = State(inputs, dict(zip(types, totals, strict=True)))
            return list(self.end_cotangents(state, of_outputs).values())

        outputs = [versions.within_shard(graph.outputs[at].aval) for at in self.of]
        program = Program.of(cotangents, list(types.values()), outputs, self.plan.input_types())
        return set(itertools.compress(types, program.reads))

    def count(self, read: Collection[Crossing]) -> int:
        """How often the model runs forward for the loss, if the cotangents `read` these totals."""
        depth = max(self.plan.body.infos[at].level.model for at in self.of)
        return max([1, depth, *(crossing.total.level.model + 1 for crossing in read)])

    def early(self, read: Collection[Crossing]) -> list[Crossing]:
        """The totals to gather before the last pass: these, and those that go back into a piece."""
        crossings, infos = self.piece_program.crossings, self.plan.body.infos
        in_pieces = [x.partial for x in crossings] + [infos[at] for at in self.piece_program.apart]
        fed_back = met(in_pieces).depends_on
        return [x for x in crossings if x in read or x.bit & fed_back]

    def gathered(
        self, state: State, crossings: Sequence[Crossing], kept: jax.Array | None = None
    ) -> State:
        """Adds the totals of these crossings to `state`, in one pass for each level."""
        for level in by_level(crossings):
            state = state._replace(totals=state.totals | self._totals(state, level, kept))
        return state

    def _totals(self, state: State, level: list[Crossing], kept: jax.Array | None) -> ByCrossing:
        def forward(program: PieceProgram, index: jax.Array) -> tuple[Arrays, Arrays]:
            sums, stacks = _by_kind(self._partials(program, state, index, level, has_rule=False))
            return loops.if_kept(sums, kept, index), stacks

        return self.merged(level, Partials(*loops.summed(self.piece_program, forward)), kept)

    def _partials(
        self,
        program: PieceProgram,
        state: State,
        index: jax.Array,
        crossings: list[Crossing],
        *,
        has_rule: bool = True,
    ) -> ByCrossing:
        def partials() -> Arrays:
            return list(program.run(state, index, crossings=crossings)[1].values())

        tiling = self._tiling and dataclasses.replace(self._tiling, has_rule=has_rule)
        made = tiling(partials) if tiling else partials()
        return dict(zip(crossings, made, strict=True))

    def merged(
        self, crossings: Sequence[Crossing], partials: Partials, kept: jax.Array | None = None
    ) -> ByCrossing:
        """The totals over all replicas. The sums must hold only what is `kept` already."""
        axes, totals = self.layout.axes, {}
        sums, stacks = iter(self.of_all_replicas(partials.sums)), iter(partials.stacks)
        for crossing in crossings:
            if not isinstance(crossing, Stack):
                totals[crossing] = next(sums)
                continue
            stack = jnp.moveaxis(next(stacks), 0, -1)
            stack = stack if kept is None else crossing.without(stack, kept)
            if axes:
                stack = jax.lax.all_gather(stack, axes, axis=stack.ndim - 1, tiled=True)
            totals[crossing] = stack
        return totals

    def of_all_replicas(self, terms: Arrays) -> Arrays:
        """Sums arrays over the replicas that share the batch."""
        return list(self.layout.local(exchange.total(terms, self.layout.axes)))

    def cotangents(
        self, state: State, at_end: ByCrossing, kept: jax.Array | None = None
    ) -> tuple[ByCrossing, Arrays]:
        """Completes the cotangents of the totals that go back into the model, from the last on.

        The second result has, for each of those passes, the size of each sub-batch's terms.
        """
        cotangents = dict(zip(at_end, self.of_all_replicas(list(at_end.values())), strict=True))
        fed_back, sizes = met(crossing.partial for crossing in self.active).perturbed_by, []
        for level in reversed(by_level([x for x in self.active if x.bit & fed_back])):
            terms, size = self._cotangent_terms(state, cotangents, level, kept)
            for crossing, term in zip(level, self.of_all_replicas(terms), strict=True):
                cotangents[crossing] += term.astype(cotangents[crossing].dtype)
            sizes.append(size)
        return cotangents, sizes

    def _cotangent_terms(
        self, state: State, cotangents: ByCrossing, level: list[Crossing], kept: jax.Array | None
    ) -> tuple[Arrays, jax.Array]:
        """What the sub-batches add to the cotangents of one level, through all later levels."""
        later = [x for x in self.active if x.total.level > level[0].total.level]

        def backward(program: PieceProgram, index: jax.Array) -> tuple[Arrays, jax.Array]:
            def partials(totals: Arrays) -> Arrays:
                moved = state.with_totals(level, totals)
                return list(self._partials(program, moved, index, later).values())

            seeds = _of_partials(program.layout, cotangents, later, index)
            terms = _pull_back(partials, [state.totals[crossing] for crossing in level], seeds)
            size = jnp.asarray(sum(jnp.abs(term).max(initial=0) for term in terms))
            return loops.if_kept(terms, kept, index), loops.unmerged(size, None, program.layout)

        return loops.summed(self.piece_program, backward)

    def last(
        self,
        state: State,
        cotangents: ByCrossing,
        back: Back = lambda _, pulled: (pulled.back(None), None, None),
        terms: in_place.Terms = in_place.as_they_are,
        kept: jax.Array | None = None,
        constrain: Callable[[Arrays], Arrays] = trees.unchanged,
        whole: Collection[int] = (),
    ) -> LastPass:
        """Runs the last pass, which adds up the gradient. It judges nothing.

        `constrain` holds the sum to its shardings. The leaves at the positions `whole` are not
        taken layer by layer.
        """
        cuts, overwritten = self.plan.body.operands, self.plan.problem.overwritten
        next_values.check(self.plan.traced.graph, set(overwritten).intersection(self.moving))
        is_cut = [bool(cuts[at]) for at in self.moving]
        apart = {n: at for n, at in enumerate(self.moving) if is_cut[n] or at in overwritten}

        def one(program: PieceProgram, index: jax.Array) -> tuple[Arrays, Tree, Tree]:
            pulled = self._pull(program, state, cotangents, index)
            grads, context, measured = back(index, pulled)
            sums, stacks = _by_kind(pulled.partials)
            added = (loops.if_kept(sums, kept, index), sums)
            return grads, (context, index), (added, (stacks, pulled.outputs, measured))

        def kept_terms(
            layout: Layout, given: Tree, grads: Leaves, layer: Layer
        ) -> tuple[Leaves, Tree]:
            context, index = given
            made, description = terms(context, grads, layer)
            select = functools.partial(loops.if_kept, kept=kept, index=index)
            orders = {} if kept is None else layer.orders
            summed = {
                n: kernels.before_transpose(select, term, orders.get(n, ()))
                for n, term in made.items()
                if not is_cut[n]
            }
            stacked = {
                at: loops.unmerged(made[n], cuts[at], layout)
                for n, at in apart.items()
                if n in made
            }
            return summed, (description, stacked)

        def constrained(grads: Leaves) -> Leaves:
            return dict(zip(sorted(grads), constrain(jax.tree.leaves(grads)), strict=True))

        def make(program: PieceProgram) -> tuple[loops.Turn[Tree, Tree], Tree]:
            of_width = functools.partial(kept_terms, program.layout)
            run, has_replicas = functools.partial(one, program), AXIS in program.layout.axes
            adder = in_place.Adder(run, of_width, {*whole, *apart}, has_replicas=has_replicas)

            # XLA combines all-reduces in the carry's order. So the gradients share one.
            def turn(carry: tuple[Leaves, Tree], index: jax.Array) -> tuple[Tree, Tree]:
                grads, descriptions, (added, stacked) = adder(carry[0], index)
                carry = constrained(grads), jax.tree.map(in_place.added, carry[1], added)
                return carry, kernels.for_stacking((descriptions, stacked), index)

            grads, others = loops.empty((adder.term_types, adder.other_types[0]))
            return turn, (constrained(grads), others)

        (grads, (kept_sums, sums)), stacked = loops.scan(self.piece_program, make)
        descriptions, (stacks, outputs, measured) = stacked
        return LastPass(
            grads=jax.tree.leaves(grads),
            stacked_grads={at: x for _, some in descriptions for at, x in some.items()},
            partials=Partials(sums, stacks),
            kept_sums=kept_sums,
            outputs=outputs,
            measured=measured,
            described=[description for description, _ in descriptions],
        )

    def _forward(
        self, program: PieceProgram, state: State, index: jax.Array, seeds: Arrays
    ) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        """What the last pass differentiates, and the outputs and partials. `state` has pieces.

        Tiles take their gradient on the way forward, so they need one sum with known `seeds`.
        """
        crossings = program.crossings
        outputs, partials = program.run(state, index, program.apart, crossings, is_cut=True)
        active = [partials[x] for x in self.active]
        return [_dot(active, seeds)] if seeds else active, (outputs, list(partials.values()))

    def _pull(
        self, program: PieceProgram, state: State, cotangents: ByCrossing, index: jax.Array
    ) -> Pulled:
        pieces = program.pieces(state.inputs, index, range(len(state.inputs)))
        seeds = _of_partials(program.layout, cotangents, self.active, index)
        tiling = self._tiling if seeds else None

        def forward(moved: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            cut = state._replace(inputs=_placed(pieces, self.moving, moved))
            run = functools.partial(self._forward, program, cut, index)
            return tiling(functools.partial(run, seeds)) if tiling else run([])

        moved = [pieces[at] for at in self.moving]
        values, pullback, aux = jax.vjp(forward, moved, has_aux=True)
        outputs, partials = aux

        def back(factor: jax.Array | None) -> Arrays:
            given = [placement.zeros_like(values[0]) + 1] if tiling else seeds
            (grads,) = pullback(
                [x if factor is None else x * factor.astype(x.dtype) for x in given]
            )
            return list(memory.on_device(grads))

        return Pulled(dict(zip(program.crossings, partials, strict=True)), outputs, back)

    def tiles(self) -> list[Tiles]:
        """What the last pass runs in tiles."""
        program = self.piece_program

        def forward(*inputs: jax.Array) -> Tree:
            pieces, index = program.pieces(inputs, 0, range(len(inputs))), jnp.int32(0)
            zeros = dict(zip(self.active, program.known(State([], {}), self.active), strict=True))
            seeds = _of_partials(self.layout, zeros, self.active, index)
            return self._forward(program, State(pieces, {}), index, seeds)

        return self._tiling.found(forward, self.plan.input_types()) if self._tiling else []

    def direct(
        self, state: State, of_outputs: Sequence[ArrayLike], index: ArrayLike = 0
    ) -> dict[int, jax.Array]:
        """The gradient that passes through no total, for the inputs that have one."""
        cuts, read = self.plan.body.operands, set(self.piece_program.reads(self.of).inputs)
        used = [at for at in self.moving if at in read and not cuts[at]]

        def end(moved: Arrays) -> Arrays:
            inputs = _placed(state.inputs, used, moved)
            return self.piece_program.end(state._replace(inputs=inputs), self.of, index)

        grads = _pull_back(end, [state.inputs[at] for at in used], of_outputs) if used else []
        return dict(zip(used, memory.on_device(grads), strict=True))


def _of_partials(
    layout: Layout, cotangents: ByCrossing, crossings: Sequence[Crossing], index: jax.Array
) -> Arrays:
    """The cotangents of one sub-batch's partials, from those of the totals."""

    def sliced(stack: jax.Array) -> jax.Array:
        own = jax.lax.dynamic_slice_in_dim(
            stack, layout.number(index), layout.width, stack.ndim - 1
        )
        return own if layout.width > 1 else own.squeeze(-1)

    return [cotangents[x] if isinstance(x, Sum) else sliced(cotangents[x]) for x in crossings]


def _dot(partials: Arrays, seeds: Arrays) -> jax.Array:
    """A scalar from which each partial gets its seed as its cotangent."""
    terms = [jnp.sum(x * seed).real for x, seed in zip(partials, seeds, strict=True)]
    axes = {axis for term in terms for axis in placement.varying_axes(term)}
    # A term that the devices of a `shard_map` have in common gets a cotangent from each.
    common = [tuple(axes.difference(placement.varying_axes(term))) for term in terms]
    shares = [x / exchange.count(on) if on else x for x, on in zip(terms, common, strict=True)]
    return functools.reduce(jnp.add, shares)


def by_level(crossings: Sequence[Crossing]) -> list[list[Crossing]]:
    """The crossings whose totals each pass gathers, from the first pass on."""
    levels = sorted({crossing.total.level for crossing in crossings})
    return [[x for x in crossings if x.total.level == level] for level in levels]


def _by_kind(partials: ByCrossing) -> Partials:
    return Partials(
        sums=[partial for crossing, partial in partials.items() if isinstance(crossing, Sum)],
        stacks=[partial for crossing, partial in partials.items() if isinstance(crossing, Stack)],
    )


def _placed(values: Sequence[jax.Array], positions: Sequence[int], new: Arrays) -> Arrays:
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(at, value) for at, value in enumerate(values)]


def _pull_back(
    function: Callable[[Arrays], Arrays], primals: Arrays, cotangents: Sequence[ArrayLike]
) -> Arrays:
    outputs, pullback = jax.vjp(function, primals)
    typed = [
        placement.make_varying(jnp.asarray(cotangent, x.dtype), placement.varying_axes(x))
        for cotangent, x in zip(cotangents, outputs, strict=True)
    ]
    return list(pullback(typed)[0])
