"""Estimating a plan's activations at their peak, from its steps alone.

An array is taken to be in memory if an operation that XLA cannot fuse reads or writes it. It stays
there for the way back, except inside a checkpoint or the like, of which one is alive at a time.
"""

import collections
import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import jax

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._split.context import Setting
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph, Var
from paxclip.optimizers._split.rules import elementwise
from paxclip.optimizers._split.rules.randomness import DRAWS
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.steps import Body, Slot, Step

_FUSED = frozenset(
    """abs add add_any and broadcast_in_dim convert_element_type copy div eq ge gt integer_pow iota
    is_finite le lt max min mul name ne neg not or pvary reduce_and reduce_max reduce_min reduce_or
    reduce_sum reshape reshard select_n sharding_constraint sign slice split square squeeze
    stop_gradient sub transpose""".split()
) | {"custom_jvp_call", ROW_WISE}
_PASSING = ("remat2", "while", *versions.CUSTOM_VJPS)
"""The operations that do not keep their inner arrays for the way back."""
_LAYERS = ("conv_general_dilated", "dot_general")


class Memory(NamedTuple):
    """The bytes of the activations, as the big batch would have them."""

    whole: int
    pieces: int
    unsplit: Eqn | None
    """The first layer of the model that runs on the whole batch, if one does."""
    sources: Mapping[int, int]
    """The whole arrays' bytes, by the sets of what they depend on."""

    @property
    def whole_share(self) -> float:
        return self.whole / (self.whole + self.pieces or 1)

    def peak(self, count: float) -> float:
        """What is left of them with so many pieces.

        Whole arrays and pieces peak at different times, except for those that pass between them.
        """
        smaller, larger = sorted([self.whole, self.pieces / count])
        return larger + smaller / 2


class _Bytes(NamedTuple):
    whole: int = 0
    pieces: int = 0

    def plus(self, other: "_Bytes", times: int = 1) -> "_Bytes":
        return _Bytes(self.whole + times * other.whole, self.pieces + times * other.pieces)

    def at_least(self, other: "_Bytes", times: int = 1) -> "_Bytes":
        return _Bytes(max(self.whole, times * other.whole), max(self.pieces, times * other.pieces))


def of(body: Body, setting: Setting, *, data: int, read: int, weights: Collection[Var]) -> Memory:
    """`data` is the set of the batch's arrays, and `read` that of all that the outputs need."""
    joins = _union(join.bit for join in body.joins)
    # A weight's cast, or a gradient that the loss takes, has no rows. Layers may be stacked.
    shapes = [var.shape[first:] for var in weights for first in (0, 1)]
    of_weights = {math.prod(shape) for shape in shapes if len(shape) > 1}
    sources, layers = collections.Counter[int](), list[Eqn]()

    def has_rows(var: Var, inputs: int) -> bool:
        """A model may also run on noise, of which only the shape shows the rows."""
        if inputs & data:
            return var.size not in of_weights
        is_like_batch = inputs & setting.weights and var.shape[:1] == (setting.rows,)
        return bool(is_like_batch) and var.size > max(of_weights, default=0)

    def is_unsplit_layer(step: Step) -> bool:
        from_data = {bool(inputs & data) for inputs in step.depends_on}
        is_layer = step.eqn and step.eqn.name in _LAYERS and from_data == {True, False}
        return bool(is_layer) and not any(step.recipe.operands)

    def of_body(body: Body, repeats: int) -> tuple[_Bytes, _Bytes]:
        """What it keeps for the way back, and the most that it holds beside that."""
        kept, passing, held = _Bytes(), _Bytes(), dict[Slot, int]()
        for step in body.steps:
            eqn, recipe = step.eqn, step.recipe
            reads = _union([*step.depends_on, *(x.bit for x in recipe.crossings)])
            # A call that gives a total may still list joins for rows which now come from elsewhere.
            if reads & joins & ~read and not recipe.bodies:
                continue
            if not (eqn or recipe.crossings):  # A piece is taken, so the whole has rows.
                held[step.operands[0]] = held.get(step.operands[0], data)
            elif is_unsplit_layer(step):
                layers.extend(filter(None, [eqn]))
                held[step.results[0]] = reads
            name = eqn.name if eqn else ""
            operands = zip(step.operands, step.depends_on, strict=False)
            slots = list(operands) if _stores_operands(name) else []
            if name not in _FUSED or (recipe.crossings and not recipe.bodies):
                slots += [(slot, reads) for slot in step.results]
            for (var, cut), inputs in slots:
                if cut or inputs & joins or has_rows(var, inputs):
                    held[var, cut] = inputs
            if not (eqn and eqn.graphs):
                continue
            passing = passing.at_least(_Bytes(whole=sum(x.nbytes for x in whole_draws(step))))
            times = _devices(eqn) * recipe.repeats
            inner = [of_body(x, repeats * times) for x in recipe.bodies]
            if not inner and any(recipe.operands):
                size = _inside(eqn, of_weights) * (setting.count if eqn.name == ON_TRUST else 1)
                inner, times = [(_Bytes(pieces=size), _Bytes())], 1
            elif not inner and reads & data:
                inner, times = [(_Bytes(whole=_inside(eqn, of_weights)), _Bytes())], 1
                sources[reads] += repeats * inner[0][0].whole
            for its_kept, its_passing in inner:
                if eqn.name in _PASSING:
                    passing = passing.at_least(its_kept.plus(its_passing))
                else:
                    kept = kept.plus(its_kept, times)
                    passing = passing.at_least(its_passing, _devices(eqn))
        for (var, cut), inputs in held.items():
            if var.source or ((var, cut) not in body.inputs and var.value is None):
                kept = kept.plus(_Bytes(pieces=var.nbytes) if cut else _Bytes(whole=var.nbytes))
                sources[inputs] += 0 if cut else repeats * var.nbytes
        return kept, passing

    whole, pieces = _Bytes.plus(*of_body(body, 1))
    return Memory(whole, pieces, next(iter(layers), None), sources)


def whole_draws(step: Step) -> list[Var]:
    """What its custom derivative draws for all rows, so as to read one sub-batch's numbers."""
    steps = (inner for body in step.recipe.derivative for inner, _ in body.walk())
    taken = (inner.operands[0][0] for inner in steps if not (inner.eqn or inner.recipe.crossings))
    return [var for var in taken if var.source and var.source.name in DRAWS]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _stores_operands(name: str) -> bool:
    """Of an operation such as `exp`, only the result is kept."""
    return name not in _FUSED and name not in elementwise.RULES


def _devices(eqn: Eqn) -> int:
    """How many devices each have the arrays inside an operation."""
    if eqn.name != "shard_map":
        return 1
    mapped = versions.Mapped.of(eqn.traced)
    return placement.size(mapped.mesh, mapped.axes)


def _inside(eqn: Eqn, of_weights: Collection[int]) -> int:
    """The bytes inside an operation that runs as it was traced, or inside its derivative."""

    def of_graph(graph: Graph) -> int:
        held = {var for x in graph.eqns if x.name not in _FUSED for var in x.results}
        held |= {var for x in graph.eqns if _stores_operands(x.name) for var in x.operands}
        stored = sum(var.nbytes for var in held if var.source and var.size not in of_weights)
        return stored + sum(_inside(x, of_weights) for x in graph.eqns if x.graphs)

    turns: int = eqn.params["length"] if eqn.name == "scan" else 1
    return turns * _devices(eqn) * max(map(of_graph, eqn.graphs + jax.tree.leaves(eqn.memo)))
