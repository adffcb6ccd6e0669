"""A call of a user's function, with its modules and trees, as a function of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.frameworks import graphs
from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._base.overwritten import FLAX_COLLECTION
from paxclip.optimizers._split import plan as plans
from paxclip.optimizers._split.cuts import Cut, Layout
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Problem, Traced
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._window import batches

_GUESSES = 3


class Call:
    """One call of a function, as a function from arrays to arrays."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        has_aux: bool,
        batch_argnums: int | Sequence[int] | None,
    ) -> None:
        self._function, self._has_aux, self._keywords = function, has_aux, list(kwargs)
        given = [*args, *kwargs.values()]
        self._numbers: Sequence[int] = range(1, len(given))
        if batch_argnums is not None:
            self._numbers = arguments.positions(batch_argnums, len(args))
        self._is_told = batch_argnums is not None
        self._rows = arguments.likely_rows([given[at] for at in self._numbers])
        named, self._structure = jax.tree_util.tree_flatten_with_path(given, graphs.is_shared)
        self._leaves = [leaf for _, leaf in named]
        self._modules = graphs.InPlace(list(filter(graphs.is_shared, self._leaves)))
        self._positions = [at for at, x in enumerate(self._leaves) if _is_input(x, self._rows[0])]
        self._paths = [named[at][0] for at in self._positions]
        self.arrays = [self._leaves[at] for at in self._positions] + self._modules.arrays
        self.traced: Traced
        """The trace of the last `plan`."""

    def plan(self, least: int, kept: Plans | None = None) -> Plan:
        """Splits the rows into `least` sub-batches, or else the next number that divides them.

        Where the arrays disagree on the number of rows, the first that saves memory is taken.
        """
        made = {}
        for problem in filter(lambda each: each.batch, map(self._problem, self._rows[:_GUESSES])):
            aval = problem.types[problem.batch[0]]
            fitting = [n for n in range(1, problem.rows + 1) if Cut(0, 1).fits(aval, n)]
            length = next((n for n in fitting if n >= least), fitting[-1])
            traced = problem.trace(length)
            make = functools.partial(plans.make, problem, traced, Layout(length))
            plan = kept.get(problem, traced, length, make) if kept else make()
            made[plan] = traced
            if plan.memory.whole_share < 0.1 and length >= least:
                break
        plan = min(
            made, key=lambda each: each.memory.whole + each.memory.pieces / each.layout.count
        )
        self.traced = made[plan]
        return plan

    def _problem(self, rows: int) -> Problem:
        owners = [path[0].idx for path in self._paths]
        data = [at for at, owner in enumerate(owners) if owner in self._numbers]
        with_rows = [at for at in data if batches.first_dimension(self.arrays[at]) == rows]
        batch = [at for at in with_rows if self._is_told or owners[at] == owners[with_rows[0]]]
        # A matrix among the other arrays may be a second model's.
        plain = {at for at in data if at in with_rows or self.arrays[at].ndim < 2}
        names = [trees.path_name(path).split("/") for path in self._paths] + self._modules.names
        return Problem(
            function=self.flat,
            types=versions.types_of(self.arrays),
            batch=batch,
            maybe_batched=[at for at in with_rows if at not in batch],
            unbatched_data=[at for at in data if at not in with_rows],
            weights=[at for at in range(len(self.arrays)) if at not in plain],
            overwritten=[at for at, name in enumerate(names) if FLAX_COLLECTION in name],
        )

    def flat(self, *arrays: Any) -> Any:
        """Calls the function with these in place of `arrays`, for its results and its changes."""
        own = dict(zip(self._positions, arrays, strict=False))
        opened = self._modules.opened(arrays[len(own) :])
        modules = iter(opened)
        leaves = [
            next(modules) if graphs.is_shared(leaf) else own.get(at, leaf)
            for at, leaf in enumerate(self._leaves)
        ]
        given = jax.tree.unflatten(self._structure, leaves)
        count = len(given) - len(self._keywords)
        result = self._function(
            *given[:count], **dict(zip(self._keywords, given[count:], strict=True))
        )
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"loss_fn returned a {type(result).__name__}, and has_aux=True: return a pair of "
                "the loss and the rest."
            )
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            raise TypeError(f"loss_fn returned {result!r}: return the loss as an array of JAX's.")
        return result, self._modules.changes(opened)

    def result(self, arrays: Sequence[Any]) -> Any:
        """Returns what the function would, and updates its modules as it would."""
        result, changes = self.traced.results.filled(arrays)
        self._modules.write(changes)
        return result


def _is_input(leaf: Any, rows: int) -> bool:
    """A flag or a count that is not traced stays as it is, so that the function can read it."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or trees.is_traced(leaf):
        return True
    if not batches.is_array(leaf) or arguments.is_static(leaf, rows):
        return False
    return bool(leaf.shape) or (isinstance(leaf, jax.Array) and trees.is_gradient(leaf))
