"""What the analysis makes of a program: steps that run on one sub-batch's pieces."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import exchange, flags, placement, trees, versions
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split import ties
from paxclip.optimizers._split.cuts import Cut, Cuts, Layout
from paxclip.optimizers._split.graph import Eqn, Var
from paxclip.optimizers._split.values import ValueInfo, met

Slot = tuple[Var, Cut | None]
"""A variable in one form: whole, or as the piece of a cut."""


def widened(array: jax.Array) -> jax.Array:
    """A float in float32 or wider. Integers wrap round as they would in one sum."""
    return trees.widen(array) if trees.is_gradient(array) else array


@dataclasses.dataclass(eq=False)
class Crossing:
    """A place where the loss crosses rows. Each sub-batch gives it a partial result."""

    eqn: Eqn | None
    """The operation that is the cause. There is none where an input is returned as it is."""
    _: dataclasses.KW_ONLY
    partial: ValueInfo = ValueInfo()  # noqa: RUF009
    total: ValueInfo = ValueInfo()  # noqa: RUF009
    bit: int = 0
    """Its member of the sets in `ValueInfo`."""

    def alone(self, partial: jax.Array, count: int) -> jax.Array:
        """The total of a batch that has no other sub-batch."""
        return jnp.broadcast_to(partial[..., None], (*partial.shape, count))

    def unmerged(self, partial: jax.Array, layout: Layout) -> jax.Array:
        """The partial of merged pieces. A stack needs one for each of them, on a last axis."""
        return partial

    def of_sub_batch(self, partial: jax.Array, layout: Layout) -> jax.Array:
        """What `alone` gives, for a sub-batch of which each replica has a partial."""
        stack = jax.lax.all_gather(
            self.alone(partial, layout.length), layout.axes, axis=partial.ndim
        )
        return jax.lax.collapse(stack, partial.ndim)


class Sum(Crossing):
    """A crossing whose total is the sum of the partials."""

    def alone(self, partial: jax.Array, count: int) -> jax.Array:
        return partial

    def of_sub_batch(self, partial: jax.Array, layout: Layout) -> jax.Array:
        return exchange.total(partial, layout.axes)


@dataclasses.dataclass(eq=False)
class Stack(Crossing):
    """A crossing whose total is the partials' stack on a last axis, as for a maximum."""

    fill: float
    """What stands in for a sub-batch that is left out."""

    def alone(self, partial: jax.Array, count: int) -> jax.Array:
        return self.without(super().alone(partial, count), jnp.arange(count) == 0)

    def unmerged(self, partial: jax.Array, layout: Layout) -> jax.Array:
        return self.alone(partial, layout.width)

    def without(self, stack: jax.Array, kept: jax.Array) -> jax.Array:
        """Leaves the sub-batches that are not `kept` out of a stack."""
        if jnp.issubdtype(stack.dtype, jax.dtypes.extended):
            return stack
        return jnp.where(kept, stack, jnp.asarray(self.fill, stack.dtype))


class Largest(Stack):
    """A stack of which only the maximum is read, and that has no derivative."""


@dataclasses.dataclass(eq=False)
class Join(Stack):
    """A stack of the pieces of `var`, from which the whole is put together."""

    var: Var
    cut: Cut

    def alone(self, partial: jax.Array, count: int) -> jax.Array:
        return Crossing.alone(self, partial, count)

    def unmerged(self, partial: jax.Array, layout: Layout) -> jax.Array:
        return layout.unmerged(partial, self.cut)


@dataclasses.dataclass(frozen=True)
class PieceContext:
    """One run of the steps, for one sub-batch."""

    layout: Layout
    number: jax.Array
    totals: dict[Crossing, jax.Array] | None = None
    """`None` takes the sub-batch for the only one."""
    share: jax.Array | None = None
    """The share of the rows that the totals hold. `None` means all."""
    is_loud: bool = False
    """Whether side effects such as prints happen. Only one run in a call is loud."""
    laws: Mapping[Var, Callable[[jax.Array], jax.Array]] = dataclasses.field(default_factory=dict)
    """The scalar constants that follow the `share`."""
    partials: dict[Crossing, jax.Array] = dataclasses.field(default_factory=dict)
    exchanges: bool = False
    """Whether, without `totals`, the sub-batch is that of all replicas."""

    def total(self, crossing: Crossing, partial: jax.Array) -> jax.Array:
        """Hands in this sub-batch's partial result, and returns the total of an earlier pass."""
        is_merged = self.layout.width > 1
        self.partials[crossing] = crossing.unmerged(partial, self.layout) if is_merged else partial
        if self.totals is not None:
            return self.totals[crossing]
        if self.exchanges:
            return crossing.of_sub_batch(partial, self.layout)
        if is_merged and isinstance(crossing, Stack):
            partial = self.partials[crossing][..., 0]
        return crossing.alone(partial, self.layout.count)

    def merged(self, crossings: Mapping[int, Sum | Largest], results: Arrays) -> Arrays:
        """Replaces the results at these positions by their totals, which are rounded once."""

        def merged(crossing: Sum | Largest, partial: jax.Array) -> jax.Array:
            if isinstance(crossing, Largest):
                return self.total(crossing, jax.lax.stop_gradient(partial)).max(-1)
            return self.total(crossing, widened(partial)).astype(partial.dtype)

        return [merged(crossings[at], x) if at in crossings else x for at, x in enumerate(results)]

    def take(self, whole: jax.Array, cut: Cut) -> jax.Array:
        """This sub-batch's piece."""
        return self.layout.take(whole, cut, self.number)

    def given(self, crossings: Sequence[Crossing]) -> Arrays | None:
        """The totals to pass into a loop or a call."""
        return None if self.totals is None else [self.totals[crossing] for crossing in crossings]

    def bind(self, eqn: Eqn, operands: Sequence[jax.Array], **changes: object) -> Arrays:
        """Runs an operation's primitive."""
        # A piece differs between replicas even where the traced array did not.
        axes = set(self.layout.axes)
        if axes and any(axes.intersection(placement.varying_axes(x)) for x in operands):
            operands = self.layout.local(list(operands))
        if ties.has_ties(eqn):
            return [ties.bind(eqn, *operands)]
        return versions.bind(eqn.traced, list(map(flags.unconsumed, operands)), changes)


Run = Callable[[PieceContext, Arrays], Sequence[jax.Array]]


class Recipe(NamedTuple):
    """How an operation runs for one sub-batch. `None` stands for a whole operand or result."""

    operands: Cuts
    results: Cuts
    run: Run
    crossings: Sequence[Crossing] = ()
    late: Sequence[int] = ()
    """The operands that no partial result reads."""
    infos: Sequence[ValueInfo] | None = None
    """Those of the results. The default is that each depends on all operands, and each whole one
    on the crossings."""
    bodies: Sequence["Body"] = ()
    repeats: int = 1
    """How often the bodies run."""
    is_fresh: bool = False
    """Whether it draws other random numbers than the whole operation would."""
    derivative: Sequence["Body"] = ()
    """The steps of its custom derivative, which no `walk` visits."""
    moving: tuple[int, ...] = ()
    """The operands by which that is taken."""

    def around(self, *bodies: "Body") -> "Recipe":
        """The same for an operation that runs these bodies, and passes their crossings on."""
        crossings = [crossing for body in bodies for crossing in body.crossings]
        is_fresh = any(step.recipe.is_fresh for body in bodies for step in body.steps)
        return self._replace(bodies=bodies, crossings=crossings, is_fresh=is_fresh)


class Step(NamedTuple):
    """A recipe, and the variables that it reads and writes."""

    eqn: Eqn | None
    recipe: Recipe
    operands: list[Slot]
    results: list[Slot]
    depends_on: Sequence[int] = ()
    """For each operand, the set of what it depends on."""

    @classmethod
    def of(cls, eqn: Eqn, recipe: Recipe) -> "Step":
        """The step that runs `eqn`."""
        operands = list(zip(eqn.operands, recipe.operands, strict=True))
        return cls(eqn, recipe, operands, list(zip(eqn.results, recipe.results, strict=True)))

    @classmethod
    def taking(cls, var: Var, cut: Cut) -> "Step":
        """The step that takes a piece out of a whole value."""
        recipe = Recipe([None], [cut], lambda piece, xs: [piece.take(xs[0], cut)])
        return cls(None, recipe, [(var, None)], [(var, cut)])


@dataclasses.dataclass(eq=False)
class Body:
    """The steps of one graph."""

    inputs: list[Slot]
    """A whole input of which only a piece is read is listed as that piece."""
    steps: list[Step]
    outputs: list[Slot]
    infos: list[ValueInfo]
    """Those of the outputs."""

    @property
    def operands(self) -> list[Cut | None]:
        return [cut for _, cut in self.inputs]

    @property
    def results(self) -> list[Cut | None]:
        return [cut for _, cut in self.outputs]

    @functools.cached_property
    def crossings(self) -> list[Crossing]:
        return [crossing for step in self.steps for crossing in step.recipe.crossings]

    @property
    def joins(self) -> list[Join]:
        return [crossing for crossing in self.crossings if isinstance(crossing, Join)]

    def walk(self, repeats: int = 1) -> Iterator[tuple[Step, int]]:
        """All steps, including those inside others, and how often each runs."""
        for step in self.steps:
            yield step, repeats
            for body in step.recipe.bodies:
                yield from body.walk(repeats * step.recipe.repeats)

    def run_inside(
        self,
        outer: PieceContext,
        totals: Arrays | None,
        arrays: Sequence[jax.Array],
        given: Cuts | None = None,
    ) -> tuple[Arrays, Arrays]:
        """Runs inside a loop or a branch, which passes the totals in and the partials out."""
        given_totals = None if totals is None else dict(zip(self.crossings, totals, strict=True))
        piece = dataclasses.replace(outer, totals=given_totals, partials={})
        outputs = self.run(piece, arrays, given)
        for crossing in self._flat:  # Old JAX pulls zeros back through all results of a branch.
            piece.partials[crossing] = jax.lax.stop_gradient(piece.partials[crossing])
        return outputs, [piece.partials[crossing] for crossing in self.crossings]

    @functools.cached_property
    def _flat(self) -> list[Crossing]:
        """The totals by which no output has a derivative of any order."""
        # A custom rule may ignore the tangent of a value that its own derivative depends on.
        calls = [x for x, _ in self.walk() if x.eqn and x.eqn.name in versions.CUSTOM_CALLS]
        of_calls = [info for step in calls for info in step.recipe.infos or ()]
        perturbed_by = met([*self.infos, *of_calls]).perturbed_by
        return [x for x in self.crossings if x.partial.perturbed_by and not x.bit & perturbed_by]

    @functools.cached_property
    def _shared_in_calls(self) -> set[tuple[Hashable, Slot]]:
        """The pieces that go into an inlined call and are read more than once there."""
        uses = collections.Counter(
            (step.eqn.call, (var, cut))
            for step in self.steps
            if step.eqn and step.eqn.call
            for var, cut in step.operands
            if cut and var.is_float and var.source and var.source.call != step.eqn.call
        )
        return {use for use, count in uses.items() if count > 1}

    def run(
        self, piece: PieceContext, arrays: Sequence[jax.Array], given: Cuts | None = None
    ) -> Arrays:
        """Runs the steps. `given` says how the arrays are cut, if not as `inputs` has them."""
        known: dict[Slot, jax.Array] = {}
        for slot, array, cut in zip(self.inputs, arrays, given or self.operands, strict=True):
            known[slot] = piece.take(array, slot[1]) if slot[1] and not cut else array

        def read(slot: Slot) -> jax.Array:
            var, cut = slot
            if var.value is None or slot in known:  # A constant may have been made an input.
                return piece.layout.local(known[slot]) if cut else known[slot]
            value = versions.constant_within_shard(var.value, var.aval)
            if var in piece.laws and piece.share is not None:
                value = piece.laws[var](piece.share)
            return piece.take(jnp.asarray(value), cut) if cut else value

        @functools.cache
        def read_in(call: Hashable, slot: Slot) -> jax.Array:
            """A call sums its gradients of an operand before they join the others. A copy keeps
            that order, without which XLA may fuse a deep model into far slower code."""
            copy: jax.Array = jax.lax.copy_p.bind(read(slot))
            return copy

        for eqn, recipe, operands, results, _ in self.steps:
            if eqn and not (results or eqn.graphs or piece.is_loud):
                continue
            with versions.as_traced(eqn.traced, eqn.scopes) if eqn else contextlib.nullcontext():
                uses = [(eqn and eqn.call, slot) for slot in operands]
                xs = [read_in(*x) if x in self._shared_in_calls else read(x[1]) for x in uses]
                made = recipe.run(piece, xs)
            known.update(zip(results, made, strict=True))
        return list(map(read, self.outputs))
