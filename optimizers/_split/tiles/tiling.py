"""Deciding on tiles, and running a function with them.

The head's region is a loss like any other, whose rows are the tokens. So it gets a plan of its own,
and runs as `sub_batched` would run it, inside one sub-batch of the whole loss.
"""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax

from paxclip.optimizers._base import checks, flags, versions
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split import advice, hints, peak
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.graph import Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem, Traced
from paxclip.optimizers._split.report import Tiles
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.run import differentiable
from paxclip.optimizers._split.steps import Stack
from paxclip.optimizers._split.tiles import heads, slices
from paxclip.optimizers._split.tiles.heads import Function, Head, Region
from paxclip.optimizers._split.tiles.meshes import Copies, Shards
from paxclip.optimizers._split.values import met

R = TypeVar("R")
_LEAST = 2**24
"""Logits with fewer elements are not worth the time to compile a loop."""
_TOKENS = 512
"""The fewest in a tile on each device. Each tile reads the head and adds to its gradient, which
costs a tenth of the head's time at half as many."""


class Tiled(NamedTuple):
    """A graph as a function, and what runs in tiles in it."""

    function: Function
    tiles: list[Tiles]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The argument `num_tiles`, and what is known of the place where it applies."""

    count: int | None = None
    taken: Axes = ()
    """The axes of the mesh over which replicas have shared the rows out."""
    least: float = 0
    """A smaller product is not the loss's head, even if it ends the part that a pass runs."""
    has_rule: bool = True
    """Whether the gradient is taken in tiles too. Without that, JAX can take a forward one."""

    def __post_init__(self) -> None:
        if self.count is not None:
            checks.count("num_tiles", self.count)

    def for_pieces(self, plan: Plan) -> "Tiling | None":
        """That for a plan's sub-batches, or `None` if they are sure to have no tiles."""
        parts, replicas = float(plan.layout.parts), plan.setting.replicas
        if not (found := self._with_checkpointed(plan.traced.graph, parts)):
            return None
        least = min(head.logits.size for head in found) / plan.layout.count
        return Tiling(self.count, replicas.axes if replicas else (), least)

    def misses_hints(self, problem: Problem, traced: Traced) -> bool:
        """Whether tiles would not reach a head that is wrapped by hand, which then keeps its split.

        That is so in a loop or a call, beside a larger head, and where logits are not a row's own.
        """
        graph = traced.graph
        if any(hints.tiles(x) for eqn in graph.eqns if not hints.tiles(eqn) for x in eqn.walk()):
            return True
        if not (products := {x for x in graph.eqns if x.name == "dot_general" and hints.tiles(x)}):
            return False
        largest = itertools.takewhile(_hinted, heads.of(graph, 0))
        if not products <= {eqn for head in largest for eqn in head.work}:
            return True
        if not problem.batch or problem.rows == 1:
            return False
        count = next(n for n in range(2, problem.rows + 1) if problem.rows % n == 0)
        body = plans.in_groups(problem, traced, Layout(count), 1).body
        is_whole = any(x.eqn in products and not any(x.recipe.operands) for x in body.steps)
        return is_whole or any(join.eqn in products for join in body.joins)

    def __call__(self, function: Callable[..., R], *arrays: jax.Array) -> R:
        """Calls a function whose first result is the loss."""
        return (self.applied(function, arrays) or functools.partial(function, *arrays))()

    def applied(
        self, function: Callable[..., R], arrays: Sequence[jax.Array], kept: Plans | None = None
    ) -> Callable[[], R] | None:
        """That call, or `None` if it has no tiles. `kept` saves compiling it again."""
        problem = self._problem(function, versions.types_of(arrays))
        if jax.config.values["jax_disable_jit"] or isinstance(traced := problem.attempt(), Failure):
            return None
        if not self._with_checkpointed(traced.graph):
            return None
        memo = kept.memo(problem) if kept else {}
        if Tiled not in memo:
            memo[Tiled] = self._of_graph(traced.graph)
        if not (tiled := memo[Tiled]):
            return None
        return lambda: traced.results.filled(tiled.function([*arrays, *traced.closure]))

    def found(self, function: Callable[..., object], types: Sequence[versions.Aval]) -> list[Tiles]:
        """What such a call would run in tiles."""
        tiled = self._of_graph(self._problem(function, types).trace().graph)
        return tiled.tiles if tiled else []

    def _problem(self, function: Callable[..., object], types: Sequence[versions.Aval]) -> Problem:
        return Problem(function=function, types=types, batch=(), tiling=self)

    def _asked(self, head: Head) -> int:
        """The number of tiles that the user has given, or 0."""
        return max(self.count or 0, _hinted(head))

    def _heads(self, graph: Graph, parts: float = 1) -> list[Head]:
        """Those that may get tiles, in a graph that runs in so many parts."""
        is_asked = (self.count or 0) > 1 or any(map(hints.tiles, graph.eqns))
        if self.count == 1 and not is_asked:
            return []
        found = heads.of(graph, 0 if is_asked else _LEAST * parts)
        found = [x for x in found if x.logits.size >= self.least or _hinted(x)]
        large = (x for x in found if 8 * x.logits.size > found[0].logits.size or _hinted(x))
        return [x for x in large if self._asked(x) > 1 or x.logits.size >= _LEAST * parts]

    def _with_checkpointed(self, graph: Graph, parts: float = 1) -> list[Head]:
        graphs = [graph, *(call.graphs[0] for call in heads.checkpoints(graph))]
        return [head for graph in graphs for head in self._heads(graph, parts)]

    @flags.standard()
    def _of_graph(self, graph: Graph) -> Tiled | None:
        """It tiles the largest head, and reads the result again for any other."""
        if calls := [call for call in heads.checkpoints(graph) if self._heads(call.graphs[0])]:
            tiled = self._again(graph, Tiled(heads.inlined(graph, calls), []))
            return tiled if tiled.tiles else None
        if not (found := self._heads(graph := heads.untransposed(graph))):
            return None
        head, *others = found
        shards = Shards.of(graph, head, self.taken)
        count = self._count(graph, head, shards or Shards())
        if count < 2:
            return None
        if why := _adds_traffic(head, shards):
            if not self._asked(head):
                _warn(head, why)
                return None
            shards = None
        if function := slices.moved_ahead(graph, head):
            return dataclasses.replace(self, least=0)._again(graph, Tiled(function, []))
        split = _best(graph, head, shards or Shards(), count)
        if isinstance(split, str):
            _warn(head, split)
            return None
        tiles = Tiles(
            line=head.products[0].line(), shape=head.logits.shape, count=split.plan.layout.runs
        )
        call = functools.partial(split.call, has_rule=self.has_rule)
        tiled = Tiled(split.region.replaced(call), [tiles])
        rest = dataclasses.replace(self, least=head.logits.size / 8)
        return rest._again(graph, tiled) if others else tiled

    def _again(self, graph: Graph, done: Tiled) -> Tiled:
        """Adds the tiles that are found in a graph that has been changed."""
        types = [var.aval for var in graph.inputs]
        traced = self._problem(lambda *arrays: done.function(list(arrays)), types).trace()
        if not (more := self._of_graph(traced.graph)):
            return done
        return Tiled(lambda xs: more.function([*xs, *traced.closure]), done.tiles + more.tiles)

    def _count(self, graph: Graph, head: Head, shards: Shards) -> int:
        """How many tiles a head is to have."""
        if self.count and self.count > 1:
            return self.count
        product, logits = head.products[0], head.logits
        dims = [dim for dim in range(len(logits.shape)) if dim != _vocabulary(head)]
        tokens = math.prod(logits.shape[dim] for dim in dims) // shards.count(*dims)
        width = math.isqrt(math.prod(var.size for var in product.operands) // logits.size)
        count = tokens // max(_TOKENS, width // 2) if self.count is None else 1
        if self._asked(head) or count < 2:
            return max(count, self._asked(head))
        # Two wide arrays go, and the head's gradient is held twice on each shard of the tokens.
        of_heads = shards.count(*dims) * max(var.size for var in product.operands)
        saved = 2 * 4 * len(head.products) * (logits.size * (1 - 1 / count) - of_heads)
        return count if saved > _memory(graph) / 5 else 1


def _hinted(head: Head) -> int:
    """The number of sub-batches in which the user has wrapped it, or 0."""
    return max(map(hints.tiles, head.products))


def _vocabulary(head: Head) -> int:
    """The largest of the logits' dimensions that have an operand to themselves."""
    sides, shape = [side for side, _ in heads.sources(head.products[0])], head.logits.shape
    return max(range(len(shape)), key=lambda dim: (sides.count(sides[dim]) == 1, shape[dim], dim))


def _adds_traffic(head: Head, shards: Shards | None) -> str | None:
    """Why the compiler might exchange the head for each tile, as the rest of a sentence."""
    if shards is None:
        return "no type shows how they are sharded. Give them a sharding constraint"
    for dim, size in enumerate(head.logits.shape):
        if dim != _vocabulary(head) and size % (count := shards.count(dim)):
            return (
                f"{count} devices cannot share {size} tokens evenly. Shift the labels and mask the "
                "last one, in place of slicing the logits"
            )
    return None


def _memory(graph: Graph) -> int:
    """The likely bytes of a graph's weights and activations."""
    weights = [var for var in graph.inputs if var.is_float]
    body, setting = plans.of_any_graph(graph, 1)
    memory = peak.of(body, setting, data=-1, read=-1, weights=weights)
    return memory.whole + sum(var.nbytes for var in weights)


def _warn(head: Head, why: str) -> None:
    warnings.warn(
        f"paxclip: the result is right, but the logits of shape {head.logits.shape} at "
        f"{head.products[0].line()} are held whole and not in tiles, because {why}. To accept "
        "that, give num_tiles=1.",
        stacklevel=2,
    )


class _Split(NamedTuple):
    """A region's plan. Its last inputs are the `copies`."""

    region: Region
    plan: Plan
    copies: Sequence[Copies]

    @classmethod
    def of(cls, region: Region, head: Head, shards: Shards, dim: int, count: int) -> "_Split":
        """The plan that cuts this dimension of the logits."""
        inputs, sources = region.graph.inputs, {x: heads.sources(x)[dim] for x in head.products}
        copies = [x for eqn, (side, _) in sources.items() if (x := Copies(eqn, side, shards)).dims]
        more = {x.product: Var(jax.make_jaxpr(x.of)(x.weights.aval).out_avals[0]) for x in copies}
        function = region.function({x.product: x.multiplied for x in copies}, more)
        rows = {inputs.index(eqn.operands[side]): at for eqn, (side, at) in sources.items()}
        variables = [*inputs, *more.values()]
        problem = Problem(
            function=lambda *arrays: function(list(arrays)),
            types=[var.aval for var in variables],
            batch=list(rows),
            weights=range(len(variables)),
            row_dims=[rows.get(at, 0) for at in range(len(variables))],
        )
        size = head.logits.shape[dim] // shards.count(dim)
        layout = Layout.about(count, [n for n in range(1, size + 1) if size % n == 0])
        plan = plans.in_groups(problem, problem.trace(), layout, 1)
        return cls(region, plan, copies)

    @flags.standard()
    def call(self, arrays: Arrays, *, has_rule: bool) -> Arrays:
        """Runs the region."""
        given = dict(zip(self.region.graph.inputs, arrays, strict=True))
        inputs = [*arrays, *(jax.jit(x.of)(given[x.weights]) for x in self.copies)]
        moved = met(self.plan.body.infos).perturbed_by
        inputs = [x if moved >> at & 1 else jax.lax.stop_gradient(x) for at, x in enumerate(inputs)]
        run = differentiable.call if has_rule else differentiable.values
        with jax.named_scope(heads.TILED):
            return run(self.plan, [*inputs, *self.plan.traced.closure])

    def obstacle(self, head: Head) -> str | None:
        """Why the plan is of no use, as the rest of a sentence on the logits."""
        plan = self.plan
        for join in plan.body.joins:
            if head.is_wide(join.var):
                if not join.eqn or join.var in plan.traced.graph.outputs:
                    return "the loss returns them"
                return f"{join.eqn.name} needs all of them"
        for step, _ in plan.body.walk():
            stacks = [advice.array_of(x) for x in step.recipe.crossings if type(x) is Stack]
            is_large = any(x.size * plan.layout.count > head.logits.size / 2 for x in stacks)
            wholes = [
                var for var, cut in step.results if not cut and var.shape == head.logits.shape
            ]
            if step.eqn and (is_large or wholes or step.recipe.is_fresh):
                return f"{step.eqn.name} cannot run on a part of them"
        if plan.layout.width > 1 and not plans.can_merge(plan.traced.graph):
            return "a kernel needs tiles of one size. Give a num_tiles that divides the tokens"
        if differentiable.passes(plan) > 2:
            return "each tile would have to make them more than twice"
        return None


def _splits(region: Region, head: Head, shards: Shards, count: int) -> Iterator[_Split]:
    """One for each dimension of tokens, from the longest on."""
    sizes = {dim: n // shards.count(dim) for dim, n in enumerate(head.logits.shape)}
    sides = [side for side, _ in heads.sources(head.products[0])]
    is_flat = len(sides) == 2  # The vocabulary may then be the shorter one.
    dims = [dim for dim in sizes if is_flat or dim != _vocabulary(head)]
    for dim in sorted(dims, key=lambda dim: (dim == _vocabulary(head), -sizes[dim])):
        if sizes[dim] > 1:
            yield _Split.of(region, head, shards, dim, count)


def _best(graph: Graph, head: Head, shards: Shards, count: int) -> _Split | str:
    """The plan with enough tiles and the fewest passes, or why there is none."""
    why = "a side effect reads them"
    for region in heads.regions(graph, head):
        usable, obstacles = [], []
        for split in _splits(region, head, shards, count):
            obstacles.append(split.obstacle(head))
            usable += [] if obstacles[-1] else [split]
            if usable and _cost(usable[-1].plan, count) == (0, 1):
                break
        if usable:
            return min(usable, key=lambda split: _cost(split.plan, count))
        why = next(filter(None, obstacles), "they have only one token")
    return why


def _cost(plan: Plan, count: int) -> tuple[int, int]:
    return max(count - plan.layout.runs, 0), differentiable.passes(plan)
