"""A call of a user's function, with its modules and trees, as a function of arrays.

Every entry point that takes a loss comes here to find the batch and to take models apart.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.arguments import is_array, rows_along
from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base import flags, garbage, trees, versions
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split import report
from paxclip.optimizers._split.cuts import Layout
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem, Traced
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.sizes import dropping
from paxclip.optimizers._split.tiles.tiling import Tiling
from paxclip.optimizers._window.whole_loss import Roles

C = TypeVar("C", bound="Call")
_GUESSES = 3
"""So many sizes are tried for the number of rows."""


class Planned(NamedTuple):
    """A plan, which may be an earlier call's, and all that is this call's own."""

    plan: Plan
    problem: Problem
    traced: Traced
    """Its results are a pair, as from `Call.run`."""
    arrays: list[jax.Array]

    def cost(self, asked: int) -> str | None:
        return report.cost(self.plan, asked, self.arrays[self.problem.batch[0]])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """A function, and its arguments as a list of leaves. Keywords count as the last arguments."""

    function: Callable[..., Tree]
    modules: graphs.Modules
    leaves: Sequence[Tree]
    """Those of the `modules`, and then those of the arguments, in which each module is one."""
    names: Sequence[str]
    owners: Sequence[int | None]
    """For each leaf, the number of its argument. One of the `modules` has none."""
    structure: PyTreeDef
    keywords: Sequence[str]
    batch_argnums: Sequence[int] | None
    """`None` looks for the batch in all arguments after the first."""
    dims: Sequence[int | None]
    """For each leaf, the dimension that would count its rows, or `None` if it has none."""

    @classmethod
    def of(
        cls,
        function: Callable[..., Tree],
        args: Sequence[Tree],
        kwargs: Mapping[str, Tree],
        batch_argnums: int | Sequence[int] | None = None,
        batch_axis: Tree = 0,
    ) -> "Call":
        given = [*args, *kwargs.values()]
        named, structure = jax.tree_util.tree_flatten_with_path(given, graphs.is_shared)
        modules = graphs.Modules([leaf for _, leaf in named if graphs.is_shared(leaf)])
        if batch_argnums is not None:
            batch_argnums = arguments.positions(batch_argnums, len(args))
        numbers = range(1, len(given)) if batch_argnums is None else batch_argnums
        positional = sum(number < len(args) for number in numbers)
        owners = [*(None for _ in modules.leaves), *(path[0].idx for path, _ in named)]
        searched = [at for number in numbers for at, owner in enumerate(owners) if owner == number]
        of_batch = arguments.row_dims(batch_axis, [given[at] for at in numbers], positional)
        dims = dict(zip(searched, of_batch, strict=True))
        return cls(
            function=function,
            modules=modules,
            leaves=[*modules.leaves, *(leaf for _, leaf in named)],
            names=[*modules.names, *(trees.path_name(path) for path, _ in named)],
            owners=owners,
            structure=structure,
            keywords=list(kwargs),
            batch_argnums=batch_argnums,
            dims=[dims.get(at, 0) for at in range(len(owners))],
        )

    @property
    def arguments(self) -> list[Tree]:
        """The arguments, with the user's own modules in them."""
        return list(self.structure.unflatten(self.leaves[len(self.modules.leaves) :]))

    def replaced(self: C, leaves: Mapping[int, Tree]) -> C:
        """The same with other leaves at these positions."""
        return dataclasses.replace(self, leaves=[leaves.get(*x) for x in enumerate(self.leaves)])

    def with_leaves(self: C, positions: Sequence[int], leaves: Sequence[Tree]) -> C:
        return self.replaced(dict(zip(positions, leaves, strict=True)))

    def opened(self) -> tuple[list[Tree], list[object]]:
        """The arguments with new modules in them, and those modules."""
        count = len(self.modules.leaves)
        modules = self.modules.opened(self.leaves[:count])
        remaining = iter(modules)
        nodes = [next(remaining) if graphs.is_shared(x) else x for x in self.leaves[count:]]
        return self.structure.unflatten(nodes), modules

    def run(self, **more: Tree) -> tuple[Tree, Tree]:
        """Returns the function's result, and its changes to the modules, which it leaves alone."""
        given, modules = self.opened()
        count = len(given) - len(self.keywords)
        keywords = dict(zip(self.keywords, given[count:], strict=True))
        with flags.callers():
            result = self.function(*given[:count], **keywords, **more)
        return result, self.modules.changes(modules, self.leaves[: len(self.modules.leaves)])

    def inputs(self, rows: int = 0) -> list[int]:
        """The positions of the leaves that are traced, for a batch of so many rows."""
        return [
            at
            for at, (leaf, owner) in enumerate(zip(self.leaves, self.owners, strict=True))
            if _is_input(leaf, rows, self.dims[at] or 0)
            or (owner is None and isinstance(leaf, jax.Array))
        ]

    def size(self, position: int) -> int:
        """The number of rows that a leaf would have."""
        return rows_along(self.leaves[position], self.dims[position])

    def row_dims(self, positions: Sequence[int]) -> list[int]:
        return [self.dims[at] or 0 for at in positions]

    def with_rows_in(self, number: int) -> list[int]:
        """The positions of an argument's leaves that may have rows."""
        return [at for at, owner in enumerate(self.owners) if owner == number and self.size(at)]

    def guesses(self, unit: int = 1) -> list[int]:
        """The sizes that may count the rows, from the likeliest on.

        Each argument has one vote, which its arrays share. A vector, which may hold a weight for
        each class, counts half. A size that only modules have comes last, and one that `unit`
        divides first. A tie goes to the earlier argument, and then to the larger arrays.
        """
        of_data, of_all, elements = (collections.defaultdict[int, float](float) for _ in range(3))
        earliest: dict[int, int] = {}
        for place, (number, argument) in enumerate(self._searched.items()):
            positions = self.with_rows_in(number)
            for at in positions:
                shape, rows = self.leaves[at].shape, self.size(at)
                vote = min(len(shape), 2) / 2 / len(positions)
                of_data[rows] += 0 if models.is_equinox(argument) else vote
                of_all[rows] += vote
                elements[rows] += math.prod(shape)
                earliest.setdefault(rows, place)
        if not of_all:
            raise ValueError(
                "The batch holds no array with rows: pass it after the weights, and not in a "
                "closure."
            )

        def likelihood(rows: int) -> tuple[float, ...]:
            votes = round(of_data[rows], 6), round(of_all[rows], 6)
            return of_data[rows] > 0, rows % unit == 0, *votes, -earliest[rows], elements[rows]

        return sorted(of_all, key=likelihood, reverse=True)[:_GUESSES]

    def batch_owners(self, rows: int) -> Sequence[int]:
        """The arguments whose arrays with so many rows are certain to be the batch."""
        if self.batch_argnums is not None:
            return self.batch_argnums
        owners = {owner for at, owner in enumerate(self.owners) if self.size(at) == rows}
        with_rows = [number for number in self._searched if number in owners]
        return [min(with_rows, key=lambda number: models.is_equinox(self._searched[number]))]

    def roles(self, inputs: Sequence[int], rows: int) -> Roles:
        """The roles of the leaves at the positions `inputs`, by their places in that list."""
        leaves, owners = [self.leaves[at] for at in inputs], [self.owners[at] for at in inputs]
        data = {at for at, owner in enumerate(owners) if owner in self._searched}
        with_rows = {at for at in data if self.size(inputs[at]) == rows}
        batch_owners = self.batch_owners(rows)
        batch = {at for at in with_rows if owners[at] in batch_owners}
        # A matrix among the other arrays may be a second model's.
        no_weights = with_rows | {at for at in data if leaves[at].ndim < 2}
        return Roles(
            batch=sorted(batch),
            maybe_batched=sorted(with_rows - batch),
            unbatched_data=sorted(data - with_rows),
            weights=[at for at in range(len(inputs)) if at not in no_weights],
            row_dims=self.row_dims(inputs),
        )

    @garbage.uncollected()
    def planned(
        self,
        least: int,
        kept: Plans | None = None,
        guesses: Sequence[int] = (),
        tiling: Tiling | None = None,
    ) -> Planned:
        """Splits the rows into about `least` sub-batches.

        Of the `guesses` at the number of rows, the first that splits the model is taken.
        """
        tried = []
        for rows in guesses or self.guesses():
            tried.append(planned := self._planned(rows, least, kept, tiling))
            memory = planned.plan.memory
            is_split = memory.whole_share < 0.1 and not memory.unsplit
            if is_split and planned.plan.layout.length >= least:
                return planned
        return min(tried, key=lambda planned: _cost(planned.plan))

    def in_tiles(self, tiling: Tiling, kept: Plans) -> Callable[[], tuple[Tree, Tree]] | None:
        """What stands for `run`, if the function has tiles where its rows are not split."""
        inputs = self.inputs()
        arrays = [self.leaves[at] for at in inputs]
        return tiling.applied(lambda *xs: self.with_leaves(inputs, xs).run(), arrays, kept)

    @functools.cached_property
    def _searched(self) -> dict[int, Tree]:
        """The arguments that may hold the batch, by their numbers."""
        given = self.arguments
        numbers = range(1, len(given)) if self.batch_argnums is None else self.batch_argnums
        return {number: given[number] for number in numbers}

    def _planned(self, rows: int, least: int, kept: Plans | None, tiling: Tiling | None) -> Planned:
        inputs = self.inputs(rows)
        arrays = [self.leaves[at] for at in inputs]

        def function(*arrays: jax.Array) -> tuple[Tree, Tree]:
            results = self.with_leaves(inputs, arrays).run()
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results)):
                raise TypeError(
                    f"loss_fn returned {results[0]!r}: return the loss as an array of JAX's."
                )
            return results

        names = [self.names[at].split("/") for at in inputs]
        problem = Problem(
            function=function,
            types=versions.types_of(arrays),
            **self.roles(inputs, rows)._asdict(),
            overwritten=[at for at, name in enumerate(names) if FLAX_COLLECTION in name],
            tiling=tiling,
        )
        layout = Layout.about(least, [n for n in range(1, rows + 1) if problem.divides(n)])
        traced = problem.trace()
        with_rows = [at for at in problem.data if self.size(inputs[at])]
        make = functools.partial(_plan, problem, traced, layout, with_rows)
        plan = kept.get(problem, layout, make) if kept else make()
        return Planned(plan, problem, traced, arrays)


def _plan(problem: Problem, traced: Traced, layout: Layout, with_rows: Sequence[int]) -> Plan:
    """Only traces at other sizes prove the rows of noise that meets no data, as a GAN's."""
    plan, data = plans.make(problem, traced, layout), plans.bits(with_rows)
    of_noise = sum(size for inputs, size in plan.memory.sources.items() if not inputs & data)
    if of_noise <= plan.memory.pieces / layout.parts:
        return plan
    return min(plan, dropping.finished(plan), key=lambda each: each.memory.whole)


def _cost(plan: Plan) -> tuple[bool, float]:
    """The batch is what goes through the model. A queue may be larger, and meets no weight."""
    return plan.memory.unsplit is not None, plan.memory.peak(float(plan.layout.parts))


def _is_input(leaf: Tree, rows: int, dim: int) -> bool:
    """A flag or a count that is not traced stays as it is, so that the function can read it."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or trees.is_traced(leaf):
        return True
    if not is_array(leaf):
        return False
    if isinstance(leaf, np.ndarray) and not trees.is_gradient(leaf):
        return leaf.ndim > 0 and rows_along(leaf, dim) == rows  # Others may index, or give shapes.
    return bool(leaf.shape) or (isinstance(leaf, jax.Array) and trees.is_gradient(leaf))
