"""A loss as a function of arrays, and its traces for each number of rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from paxclip.optimizers._base import placement, trees, versions
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._base.versions import Aval
from paxclip.optimizers._split import closures, hints
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import ROW_WISE, Graph
from paxclip.optimizers._split.rules import squares

if TYPE_CHECKING:
    from paxclip.optimizers._split.tiles.tiling import Tiling

_ARRAY = object()
_Size = tuple[Callable[..., Tree], tuple[Aval, ...]]


class Results(NamedTuple):
    """What a function returns, less its arrays."""

    structure: PyTreeDef
    leaves: tuple[object, ...]

    def filled(self, arrays: Iterable[object]) -> Tree:
        """The results, with these in the places of their arrays."""
        remaining = iter(arrays)
        leaves = [next(remaining) if x is _ARRAY else x for x in self.leaves]
        return self.structure.unflatten(leaves)

    @property
    def positions(self) -> Tree:
        """The results' tree, with each array's place among the arrays, and `None` for the rest."""
        blank = tuple(x if x is _ARRAY else None for x in self.leaves)
        return Results(self.structure, blank).filled(range(len(blank)))


class Traced(NamedTuple):
    """One trace of a function."""

    graph: Graph
    closure: list[jax.Array]
    """The graph's last inputs: the traced values and the keys that the function closes over."""
    results: Results


class Failure(NamedTuple):
    """The start of the error that a function has raised."""

    error: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A function of arrays. It returns any tree, whose first array is the loss."""

    function: Callable[..., Tree]
    types: Sequence[Aval]
    """Those of its inputs. The fields below hold positions among them."""
    batch: Sequence[int]
    """The inputs that have the rows."""
    maybe_batched: Sequence[int] = ()
    """Those that have a dimension of that size, which may be chance."""
    unbatched_data: Sequence[int] = ()
    """The rest of the batch's arrays."""
    weights: Sequence[int] = ()
    overwritten: Sequence[int] = ()
    whole: Sequence[int] = ()
    """Those that the steps must take whole, even if they read only pieces."""
    group_size: int = 1
    row_dims: Sequence[int] = ()
    """For each input, the dimension that would count its rows. The default is the first."""
    tiling: "Tiling | None" = None
    """How its sub-batches get tiles. A tile has none of its own."""
    traces: dict[_Size, Traced | Failure] = dataclasses.field(default_factory=dict, compare=False)
    """The traces so far. All copies of a problem share them, so no size is traced twice."""

    @property
    def data(self) -> list[int]:
        """The positions of all of the batch's arrays."""
        return [*self.batch, *self.maybe_batched, *self.unbatched_data]

    @property
    def rows(self) -> int:
        return int(self.types[self.batch[0]].shape[self.row_dim(self.batch[0])])

    def row_dim(self, position: int) -> int:
        return self.row_dims[position] if self.row_dims else 0

    def dims(self, positions: Iterable[int]) -> dict[int, int]:
        """The dimensions of these inputs' rows."""
        return {at: self.row_dim(at) for at in positions}

    def divides(self, count: int, run: int = 1) -> bool:
        """Whether the batch makes so many pieces, in runs of adjacent rows."""
        return Cut(self.row_dim(self.batch[0]), run).fits(self.types[self.batch[0]], count)

    def resized(self, dims: Mapping[int, int], ratio: Fraction | int) -> "Problem":
        """The same with `ratio` times the rows. `dims` has their dimension for each input."""
        types = list(self.types)
        for at, dim in dims.items():
            shape = [int(n * ratio) if d == dim else n for d, n in enumerate(types[at].shape)]
            types[at] = versions.reshaped_type(types[at], shape)
        return dataclasses.replace(self, types=types)

    def trace(self) -> Traced:
        """Traces the function."""
        key = (self.function, tuple(self.types))
        if not isinstance(traced := self.traces.get(key), Traced):
            placement.require_support(self.types)
            with hints.welcome() if self.tiling else contextlib.nullcontext():
                traced = self._closed()
            if self.tiling and self.tiling.misses_hints(self, traced):
                traced = self._closed()
            self.traces[key] = traced
        return traced

    def _closed(self) -> Traced:
        traced = _trace(self.function, self.types)
        if not closures.are_open(traced.graph):
            return traced
        with closures.closing():
            return _trace(self.function, self.types)

    def attempt(self) -> Traced | Failure:
        """The same at a size that the user has not asked for, where the function may fail."""
        key = (self.function, tuple(self.types))
        if key not in self.traces:
            try:
                self.trace()
            except Exception as error:
                first_line, _, _ = str(error).strip().partition("\n")
                self.traces[key] = Failure(f"{type(error).__name__}: {first_line[:200]}")
        return self.traces[key]


def _trace(function: Callable[..., Tree], types: Sequence[Aval]) -> Traced:
    outlines: list[Results] = []

    # This is a new function each time, because JAX's cache would not notice a changed closure.
    def arrays(*inputs: jax.Array) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function(*inputs))
        kept = tuple(_ARRAY if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        outlines.append(Results(structure, kept))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    program = jax.make_jaxpr(arrays)(*types)
    # A key is new on every call, and its value does not bear on the plan.
    lifted = [at for at, x in enumerate(program.consts) if trees.is_key(x) or trees.is_traced(x)]
    graph = Graph.of(program, lifted=lifted)
    squares.gather(graph, graph.outputs[:1])
    return Traced(graph, [program.consts[at] for at in lifted], outlines[0])


def check_repeatable(graph: Graph, *, allows_effects: bool = False) -> None:
    """Passes repeat operations and change their order, which only a pure one allows."""
    for eqn in graph.eqns:
        is_harmless = allows_effects or eqn.name == ROW_WISE or not eqn.has_effects
        for inner in eqn.graphs:
            check_repeatable(inner, allows_effects=is_harmless)
        if not (is_harmless or eqn.graphs) and (eqn.results or eqn.uses_reference):
            raise ValueError(
                f"The loss depends on a side effect ({eqn.name}) at {eqn.line()}, which cannot be "
                "repeated in each pass: move it out of the loss, mark it with row_wise if it may "
                "run more than once for a row, or give accumulate_value_and_grad exact=False."
            )
        if eqn.name == "rng_uniform":
            raise ValueError(
                f"The loss draws without a key (rng_uniform) at {eqn.line()}, so each pass would "
                "see other numbers: draw them with jax.random, draw them outside the loss and "
                "pass them in, or give accumulate_value_and_grad exact=False."
            )
