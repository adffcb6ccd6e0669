"""Adding gradients to their sums, without making those of stacked layers whole.

The way back through scanned layers is a scan that stacks their gradients. Here that scan carries
the sums instead, and each turn adds its own layer. The program is otherwise the one that JAX has
derived, so every term is the same.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from paxclip.optimizers._base import kernels, stacks, versions
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stacks import Stack
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._base.versions import Aval, Jaxpr, JaxprEqn

R = TypeVar("R")
Leaves: TypeAlias = dict[int, jax.Array]
"""Arrays for some leaves of a gradient, by position."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """Which part of each leaf some gradients are. They keep the leaf's rank."""

    dims: dict[int, tuple[int, ...]]
    """For each leaf, the dimensions that count layers. A whole leaf has none."""
    index: tuple[jax.Array, ...] = ()
    """The layer's number along each of those."""
    orders: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    """The order in which a CPU computes a leaf's dimensions, and reads them fastest."""

    def of(self, position: int, whole: jax.Array) -> jax.Array:
        """The same part of an array that has the shape of the leaf at this position."""
        for dim, number in zip(self.dims[position], self.index, strict=True):
            whole = jax.lax.dynamic_slice_in_dim(whole, number, 1, dim)
        return whole


Terms: TypeAlias = Callable[[Tree, Leaves, Layer], tuple[Leaves, Tree]]
"""Maps a context and some gradients to the terms to add, and to a small description of them.

The descriptions of a stack's layers are added up too.
"""


def as_they_are(context: Tree, grads: Leaves, layer: Layer) -> tuple[Leaves, None]:
    """The `Terms` of a plain sum."""
    return grads, None


def added(total: jax.Array, term: jax.Array) -> jax.Array:
    """Adds in the sum's own dtype."""
    with jax.named_scope("paxclip_accumulate"):
        return total + term.astype(total.dtype)


def _added_at(sums: Leaves, terms: Leaves, layer: Layer) -> Leaves:
    """Adds one layer's terms.

    A GPU fuses a slice's update with the work before it. Elsewhere a scatter is as fast, and where
    the layers are sharded it does not gather the sum, as reading a slice would.
    """

    def sliced(at: int) -> jax.Array:
        numbers = dict(zip(layer.dims[at], layer.index, strict=True))
        start = [numbers.get(dim, jnp.int32(0)) for dim in range(sums[at].ndim)]
        return jax.lax.dynamic_update_slice(sums[at], layer.of(at, sums[at]) + terms[at], start)

    def scattered(at: int) -> jax.Array:
        dims, term = layer.dims[at], jax.lax.squeeze(terms[at], layer.dims[at])
        form = jax.lax.ScatterDimensionNumbers(tuple(range(term.ndim)), tuple(sorted(dims)), dims)
        options: Tree = {"unique_indices": True, "mode": "promise_in_bounds"}
        return jax.lax.scatter_add(sums[at], jnp.stack(layer.index), term, form, **options)

    with jax.named_scope("paxclip_accumulate"):
        terms = {at: term.astype(sums[at].dtype) for at, term in terms.items()}
        return kernels.on_gpu(
            lambda: {at: sliced(at) for at in terms}, lambda: {at: scattered(at) for at in terms}
        )


class Adder(Generic[R]):
    """Runs `function(index)`, which returns gradients, the context for `terms`, and other results.

    The leaves at the positions `whole` are never taken layer by layer. `has_replicas` says that it
    runs under the `vmap` over replicas, which changes a `Layer`'s orders.
    """

    def __init__(
        self,
        function: Callable[[jax.Array], tuple[Arrays, Tree, R]],
        terms: Terms,
        whole: Collection[int],
        *,
        has_replicas: bool = False,
    ) -> None:
        # Under `jit` each is one operation, which a scan need not trace again.
        self._program = Program.of(jax.jit(function), jnp.int32(0))
        grads, context, self.other_types = self._program.types
        self._call = _Call.of(self._program, whole, has_replicas)
        found, orders = (self._call.stacks, self._call.orders) if self._call else ([], {})
        self._groups = [_Group.of(stack, terms, context, orders) for stack in found]
        rest = {at: x for at, x in enumerate(grads) if all(at not in y.dims for y in found)}
        layer = Layer(dict.fromkeys(rest, ()), (), orders)
        of_rest = jax.jit(lambda context, grads: terms(context, grads, layer))
        self._rest = Program.of(of_rest, context, rest) if rest or not found else None

    @property
    def term_types(self) -> dict[int, Aval]:
        """Those of whole leaves' terms."""
        types = dict(self._rest.types[0]) if self._rest else {}
        for stack, terms in self._groups:
            for at, aval in terms.types[0].items():
                sizes = dict(zip(stack.dims[at], stack.shape, strict=True))
                shape = [sizes.get(dim, size) for dim, size in enumerate(aval.shape)]
                types[at] = versions.reshaped_type(aval, shape)
        return types

    def __call__(self, sums: Leaves, index: jax.Array) -> tuple[Leaves, list[Tree], R]:
        """Returns the new sums, a description from each call of `terms`, and the other results."""
        totals = {
            key: _Total(
                {at: sums[at] for at in stack.dims},
                jax.tree.map(ad.zeros_like_aval, terms.types[1]),
            )
            for key, (stack, terms) in enumerate(self._groups)
        }
        if self._call and self._groups:
            results, totals = _Run(self._call, self._groups).program(self._program, index, totals)
            grads, context, others = self._program.unflattened(results)
        else:
            grads, context, others = self._program(index)
        parts = list(totals.values())
        if self._rest:
            terms, description = self._rest(context, [x for x in grads if x is not None])
            parts.append(_Total({at: added(sums[at], x) for at, x in terms.items()}, description))
        sums = {at: total for part in parts for at, total in part.sums.items()}
        return sums, [part.description for part in parts], others


class _Total(NamedTuple):
    sums: Leaves
    description: Tree


_Totals: TypeAlias = dict[int, _Total]
"""By the numbers of the groups."""


class _Group(NamedTuple):
    stack: Stack
    terms: Program[tuple[Leaves, Tree]]
    """It takes the context, what a turn has made, and the layer's index."""

    @staticmethod
    def of(stack: Stack, terms: Terms, context: Tree, orders: dict[int, list[int]]) -> "_Group":
        def of_turn(context: Tree, made: Leaves, index: Arrays) -> tuple[Leaves, Tree]:
            return terms(context, stack.as_blocks(made), Layer(stack.dims, tuple(index), orders))

        index = [jnp.int32(0)] * len(stack.shape)
        return _Group(stack, Program.of(jax.jit(of_turn), context, stack.types, index))

    def added(self, total: _Total, context: Tree, made: Leaves, number: jax.Array) -> _Total:
        index = [number]
        for size in reversed(self.stack.shape[1:]):
            index[:1] = jnp.divmod(index[0], size)
        terms, description = self.terms(context, made, index)
        sums = _added_at(total.sums, terms, Layer(self.stack.dims, tuple(index)))
        return _Total(sums, jax.tree.map(added, total.description, description))


class _Call(NamedTuple):
    """A program's one call, opened."""

    jaxpr: Jaxpr
    """What the context needs comes first in it."""
    results: list[Tree]
    context: Tree
    stacks: list[Stack]
    orders: dict[int, list[int]]

    @staticmethod
    def of(program: Program[Tree], whole: Collection[int], has_replicas: bool) -> "_Call | None":
        """It is `None` where the program has effects, or is no call."""
        if [versions.name_of(eqn) for eqn in program.jaxpr.eqns] != ["jit"] or program.has_effects:
            return None
        (call,) = program.jaxpr.eqns
        jaxpr, _ = versions.opened(call.params["jaxpr"])
        inner = dict(zip(map(id, call.outvars), jaxpr.outvars, strict=True))
        results = [inner.get(id(var), var) for var in program.jaxpr.outvars]
        grads, context, _ = program.unflattened(results)
        uses = collections.Counter(map(id, results))
        single = {at: x for at, x in enumerate(grads) if at not in whole and uses[id(x)] == 1}
        needed, early = set(map(id, jax.tree.leaves(context))), set()
        for eqn in reversed(jaxpr.eqns):
            if not needed.isdisjoint(map(id, eqn.outvars)):
                needed.update(map(id, eqn.invars))
                early.add(id(eqn))
        found = [x for x in stacks.find(jaxpr, single) if id(x.route[0]) not in early]
        eqns = sorted(jaxpr.eqns, key=lambda eqn: id(eqn) not in early)
        orders = stacks.orders(jaxpr, single, has_replicas=has_replicas)
        return _Call(jaxpr.replace(eqns=eqns), results, context, found, orders)


class _Place(NamedTuple):
    depth: int
    """How many calls and scans are open."""
    number: jax.Array | None
    """It counts the turns of those scans together."""


class _Values(dict[int, Tree]):
    """Those of a jaxpr's variables, by their identities."""

    def read(self, var: Tree) -> Tree:
        return var.val if versions.is_literal(var) else self[id(var)]

    def write(self, variables: Sequence[Tree], values: Sequence[Tree]) -> None:
        self.update(zip(map(id, variables), values, strict=True))


class _Run:
    """Evaluates a program, with `None` for each stack. A method gets the totals of those inside."""

    def __init__(self, call: _Call, groups: Sequence[_Group]) -> None:
        self._opened, self._groups, self._outermost = call, groups, _Values()

    def program(
        self, program: Program[Tree], index: jax.Array, totals: _Totals
    ) -> tuple[Arrays, _Totals]:
        (call,), jaxpr, values = program.jaxpr.eqns, self._opened.jaxpr, self._outermost
        values.write(program.jaxpr.invars, program.operands(index))
        values.write(jaxpr.constvars, versions.opened(call.params["jaxpr"])[1])
        values.write(jaxpr.invars, list(map(values.read, call.invars)))
        totals = self._equations(jaxpr, values, totals, _Place(0, None))
        return list(map(values.read, self._opened.results)), totals

    def _equations(self, jaxpr: Jaxpr, values: _Values, totals: _Totals, place: _Place) -> _Totals:
        entries = {key: self._groups[key].stack.route[place.depth] for key in totals}
        for eqn in jaxpr.eqns:
            operands = list(map(values.read, eqn.invars))
            with versions.as_traced(eqn, eqn.source_info.name_stack):
                if inside := {key: totals[key] for key, x in entries.items() if x is eqn}:
                    enter = self._scan if eqn.primitive.name == "scan" else self._call
                    results, inside = enter(eqn, operands, inside, place)
                    totals = totals | inside
                elif any(operand is None for operand in operands):  # The turns have done this.
                    results = operands
                else:
                    results = versions.bind(eqn, operands, {})
            values.write(eqn.outvars, results)
        return totals

    def _call(
        self, eqn: JaxprEqn, operands: Arrays, totals: _Totals, place: _Place
    ) -> tuple[Arrays, _Totals]:
        if versions.name_of(eqn) == "remat2":  # Its barrier keeps XLA from reusing the way forward.
            nothing = jax.make_jaxpr(lambda *xs: xs)(*operands).jaxpr
            operands = versions.bind(eqn, operands, {"jaxpr": nothing})
        jaxpr, constants = versions.opened(versions.inner_programs(eqn)[0])
        values = _Values()
        values.write([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands])
        totals = self._equations(jaxpr, values, totals, place._replace(depth=place.depth + 1))
        return list(map(values.read, jaxpr.outvars)), totals

    def _scan(
        self, eqn: JaxprEqn, operands: Arrays, totals: _Totals, place: _Place
    ) -> tuple[Arrays, _Totals]:
        fixed, carried = versions.scan_arity(eqn)
        context = jax.tree.map(self._outermost.read, self._opened.context)
        ending = [key for key in totals if len(self._groups[key].stack.route) == place.depth + 1]

        def turn(state: tuple[Arrays, _Totals], sliced: tuple[Arrays, jax.Array]) -> Tree:
            (carry, totals), (xs, number) = state, sliced
            deeper = {key: total for key, total in totals.items() if key not in ending}
            arrays = [*operands[:fixed], *carry, *xs]
            results, new = self._call(eqn, arrays, deeper, place._replace(number=number))
            ys = dict(enumerate(results))
            for key in ending:
                group = self._groups[key]
                made = {at: ys.pop(path[-1].result) for at, path in group.stack.paths.items()}
                new[key] = group.added(totals[key], context, made, number)
            return (results[:carried], new), [ys.get(at) for at in range(carried, len(results))]

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        numbers = jnp.arange(options["length"], dtype=jnp.int32)
        if place.number is not None:
            numbers += place.number * options["length"]
        start, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
        (carry, totals), ys = jax.lax.scan(turn, (start, totals), (scanned, numbers), **options)
        return [*carry, *ys], totals
