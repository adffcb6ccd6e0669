"""A call of the `loss_fn` of a window: what is trained in it, its batch, and its state."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from paxclip.optimizers._api.calls import Call
from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base import dtypes, exchange, trees, versions
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split.graph import Var
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.rules.randomness import folded
from paxclip.optimizers._window import batches
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.whole_loss import Outputs, WholeLoss


class Loss(NamedTuple):
    """The return type of the `loss_fn` of `accumulate_value_and_grad`.

    A bare scalar also works, and so does a pair of the loss and its `aux`.

    Attributes:
        value: The loss.
        weight: How much data it stands for, such as the count of real tokens. Guards compare
            sub-batches by it. Under `exact=False`, it must be the number that the loss is a mean
            over.
        aux: A tree of arrays, such as metrics. A leaf that is no number comes back as it is.
        per_example: A tree of arrays with one row for each row of the batch.
        mutable: The next mutable state, such as batch norm's statistics.
    """

    value: jax.Array
    weight: jax.Array | float = 1.0
    aux: Tree = None
    per_example: Tree = None
    mutable: Tree = None


class Mutable(NamedTuple):
    """The state that a pass may change. That of modules goes by position among a call's leaves."""

    given: Tree
    """The user's `mutable`."""
    statistics: dict[int, jax.Array]
    streams: dict[int, jax.Array]
    """The counts of random streams."""

    @property
    def in_modules(self) -> dict[int, jax.Array]:
        return self.statistics | self.streams

    def holding(self, in_modules: Mapping[int, jax.Array]) -> "Mutable":
        """The same with these values for the modules, and without those that are not among them."""
        statistics, streams = (
            {at: in_modules[at] for at in positions if at in in_modules}
            for positions in (self.statistics, self.streams)
        )
        return Mutable(self.given, statistics, streams)

    def only(self, positions: Collection[int]) -> "Mutable":
        """The same with the modules' values at these positions alone."""
        return self.holding({at: x for at, x in self.in_modules.items() if at in positions})

    @staticmethod
    def moved_on(kept: jax.Array, new: "Mutable", old: "Mutable") -> "Mutable":
        """The `new` state where `kept` holds. Random streams advance in any case."""
        return dtypes.select(kept, new, old)._replace(streams=new.streams)


class CallArrays(NamedTuple):
    """The arrays of a `LossCall`, for a transformation that cannot close over them."""

    leaves: dict[int, jax.Array]
    key: jax.Array | None
    mutable: Tree


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LossCall(Call):
    """A call whose first argument holds the weights. It changes nothing in place."""

    of_params: PyTreeDef
    """The structure of the first argument, in which each NNX module is a leaf."""
    trained: Sequence[Tree]
    """See `models.trained`."""
    key: jax.Array | None = None
    mutable: Tree = None
    batch: Sequence[int] = ()
    """The positions of the leaves that are split, once they have been found."""
    keeps_numpy: bool = False
    """Whether the loss gets NumPy's arrays as they are, in the arguments after the second."""
    growing: Sequence[int] = ()
    """The leaves that have rows, if the per-example outputs must be given theirs first."""

    @classmethod
    def of_loss(
        cls,
        loss_fn: Callable[..., Tree],
        params: Tree,
        args: Sequence[Tree],
        kwargs: Mapping[str, Tree],
        *,
        wrt: Tree,
        batch_axis: Tree = 0,
    ) -> "LossCall":
        """Takes `loss_fn(params, *args, **kwargs)` apart."""
        # A bare variable among the weights is a tree like any other, and is not updated in place.
        nodes, structure = jax.tree.flatten(params, graphs.is_module)

        def function(nodes: list[Tree], /, *args: Tree, **kwargs: Tree) -> Loss:
            return _as_loss(loss_fn(structure.unflatten(nodes), *args, **kwargs))

        call = Call.of(function, (nodes, *args), kwargs, batch_axis=batch_axis)
        trained = models.trained(params, wrt, call.modules)
        loss = cls(**vars(call), of_params=structure, trained=trained)
        is_filtered = wrt is not None or any(map(graphs.is_module, nodes))
        if is_filtered and not trees.gradients(loss.weights):
            raise ValueError(
                f"wrt={wrt!r} picks no weight, so nothing would be trained: pick among "
                f"{trees.listing(trees.names(params))}."
            )
        return loss

    @property
    def weights(self) -> Tree:
        """`params`, with `None` for a leaf that is not trained and a state for an NNX module."""
        return self.of_params.unflatten(jax.tree.map(self.leaves.__getitem__, self.trained))

    @property
    def rows(self) -> list[jax.Array]:
        """The batch's arrays, with their rows first."""
        return [_moved(self.leaves[at], self.dims[at] or 0, 0) for at in self.batch]

    @property
    def state(self) -> Mutable:
        """All that a pass may change."""
        trained = set(jax.tree.leaves(self.trained))
        statistics = self._in_modules(models.is_statistic)
        streams = self._in_modules(lambda variable: graphs.is_a(variable.node, "RngCount"))
        untrained = {at: x for at, x in statistics.items() if at not in trained}
        return Mutable(self.mutable, untrained, streams)

    @property
    def arrays(self) -> CallArrays:
        """All arrays but the batch."""
        positions = {*self.inputs(), *self._differentiated, *self.state.in_modules}
        for at, (leaf, owner) in enumerate(zip(self.leaves, self.owners, strict=True)):
            if isinstance(leaf, jax.Array):  # As a constant, each step or key would compile anew.
                positions.add(at)
            elif self.keeps_numpy and isinstance(leaf, np.ndarray) and owner and owner > 1:
                positions.discard(at)
        leaves = {at: self.leaves[at] for at in positions.difference(self.batch)}
        return CallArrays(leaves, self.key, self.mutable)

    def with_arrays(self, arrays: CallArrays) -> "LossCall":
        leaves, key, mutable = arrays
        return dataclasses.replace(self.replaced(leaves), key=key, mutable=mutable)

    def with_weights(self, weights: Tree) -> "LossCall":
        return self.with_leaves(jax.tree.leaves(self.trained), jax.tree.leaves(weights))

    def with_rows(self, rows: Sequence[jax.Array]) -> "LossCall":
        """The inverse of `rows`."""
        pairs = zip(self.batch, rows, strict=True)
        return self.replaced({at: _moved(x, 0, self.dims[at] or 0) for at, x in pairs})

    def with_state(self, state: Mutable) -> "LossCall":
        return dataclasses.replace(self.replaced(state.in_modules), mutable=state.given)

    def likeliest_rows(self, unit: int, plans: Plans) -> int:
        """The number of rows that `sub_batched` would take among those that `unit` divides."""
        guesses = self.guesses(unit)
        divisible = [rows for rows in guesses if rows % unit == 0]
        if len(divisible) < 2:
            return guesses[0]

        def function(*args: Tree, **kwargs: Tree) -> Tree:
            return self.function(*args, **kwargs, **self._keywords(self.key))

        call = dataclasses.replace(self, function=function)
        return call.planned(unit, plans, divisible).problem.rows

    def with_batch_of(self, rows: int) -> "LossCall":
        """Finds the batch, which has so many rows."""
        (owner,), sizes = self.batch_owners(rows), list(map(self.size, range(len(self.leaves))))
        # Even NumPy's integers are data where they come with the batch.
        with_batch = [at for at, size in enumerate(sizes) if size and self.owners[at] == owner]
        data = [*with_batch, *(at for at in self.inputs(rows) if sizes[at] and self.owners[at])]
        converted = self.with_leaves(data, [jnp.asarray(self.leaves[at]) for at in data])
        return dataclasses.replace(converted, batch=[at for at in with_batch if sizes[at] == rows])

    def with_second_argument_as_batch(self) -> "LossCall":
        """Takes the argument after the weights for the batch, as `exact=False` does."""
        _, *given = self.arguments
        if len(given) == len(self.keywords):
            raise TypeError("Under exact=False, the batch is the argument after the weights.")
        if self.key is None and any(map(trees.is_key, given[1:])):
            warnings.warn(
                "paxclip: a random key after the batch goes to every sub-batch unchanged, so all "
                "draw the same numbers: pass it as key=.",
                stacklevel=5,
            )
        given = [at for at, dim in enumerate(self.dims) if self.owners[at] == 1 and dim is not None]
        batch = [at for at in given if batches.is_array(self.leaves[at]) and self.leaves[at].ndim]
        return dataclasses.replace(self, batch=batch, growing=batch)

    def outputs(self, axes: Axes = (), key: jax.Array | None = None) -> Outputs:
        """Calls the loss. Each replica over `axes` draws random numbers of its own.

        `key` is one for this pass and replica alone. Of the modules' state, the outputs hold only
        what was written.
        """
        keys = self._in_modules(lambda variable: graphs.is_a(variable.node, "RngKey"))
        of_replica = {at: folded(x, jax.lax.axis_index(axes)) for at, x in keys.items() if axes}
        key = exchange.own_key(self.key, axes) if key is None else key
        loss, changes = self.replaced(of_replica).run(**self._keywords(key))
        written = self.modules.by_position(changes)
        self._check_writes(written)
        state = self.state.holding(written)
        per_example = _boxed(loss.per_example)
        if self.growing and any(self.dims) and jax.tree.leaves(per_example):
            per_example = self._with_rows_first(per_example, key)
        return Outputs(
            loss=jnp.asarray(loss.value),
            weight=None if isinstance(loss.weight, float) and loss.weight == 1 else loss.weight,
            aux=_boxed(loss.aux),
            mutable=state if loss.mutable is None else state._replace(given=loss.mutable),
            per_example=per_example,
        )

    def whole(
        self, loop: Loop, overwritten: Overwritten, replicas: Replicas | None = None
    ) -> WholeLoss:
        """The loss, ready to be planned."""
        arrays = [at for at, x in enumerate(self.leaves) if isinstance(x, jax.Array) and x.ndim]
        further = [at for at in arrays if self.owners[at] and at not in self.batch]

        def loss_fn(
            weights: Tree, rows: Sequence[jax.Array], others: Sequence[jax.Array], axes: Axes
        ) -> Outputs:
            filled = self.with_leaves([*self.batch, *further], [*rows, *others])
            return filled.with_weights(weights).outputs(axes)

        inputs, owner = [*self._differentiated, *self.batch, *further], self.owners[self.batch[0]]
        roles = self.roles(inputs, self.size(self.batch[0]))
        # What does not come with the batch may be a second model, which is no part of its rows.
        with_batch = [at for at in roles.unbatched_data if self.owners[inputs[at]] == owner]
        return WholeLoss(
            loss_fn=loss_fn,
            loop=loop,
            weights=self.weights,
            batch=[self.leaves[at] for at in self.batch],
            overwritten=overwritten,
            further=[self.leaves[at] for at in further],
            roles=roles._replace(
                unbatched_data=with_batch, weights=sorted({*roles.weights} - {*with_batch})
            ),
            replicas=replicas,
        )

    def of_sub_batch(self, loop: Loop) -> Problem:
        """One pass of the plain loop, as a function of the weights and a sub-batch's rows."""
        inputs, rows = [*self._differentiated, *self.batch], loop.rows_of(self.rows)
        types = versions.types_of([self.leaves[at] for at in inputs])
        batch = range(len(inputs) - len(self.batch), len(inputs))

        def function(*arrays: jax.Array) -> Tree:
            return jax.tree.map(jnp.asarray, self.with_leaves(inputs, arrays).outputs(loop.axes))

        dims = [self.dims[at] or 0 for at in inputs]
        problem = Problem(function=function, types=types, batch=batch, row_dims=dims)
        return problem.resized(problem.dims(batch), Fraction(rows, problem.rows))

    def like_params(self, grads: Tree) -> Tree:
        """Gives an NNX module's gradient its own structure, with zeros for what is not trained."""
        if not any(map(graphs.is_module, self.arguments[0])):
            return grads
        trained, in_modules = {*jax.tree.leaves(self.trained)}, enumerate(self.modules.leaves)
        others = {at: x for at, x in in_modules if at not in trained and trees.is_numeric(x)}
        zeros = jax.tree.map(jnp.zeros_like, others)
        (nodes, *_), _ = self.with_weights(grads).replaced(zeros).opened()
        return self.of_params.unflatten(nodes)

    @property
    def _differentiated(self) -> list[int]:
        trained = jax.tree.leaves(self.trained)
        return [at for at in trained if trees.is_gradient(self.leaves[at])]

    def _with_rows_first(self, per_example: Tree, key: jax.Array | None) -> Tree:
        """A time as long as the rows may be chance, so their dimension is the one that grows."""

        def of_batch(*batch: jax.Array) -> Tree:
            loss, _ = self.with_leaves(self.growing, batch).run(**self._keywords(key))
            return _boxed(loss.per_example)

        def by_growth(array: jax.Array, larger: Var) -> _Moved:
            dims = (dim for dim, size in enumerate(jnp.shape(array)) if size != larger.shape[dim])
            return _Moved.of(array, next(dims, 0))

        def by_size(array: jax.Array) -> _Moved:
            shape, rows = jnp.shape(array), self.size(self.batch[0])
            if len(shape) > 1 and shape.count(rows) != 1:
                raise ValueError(
                    f"Loss.per_example has an array of shape {shape}, which does not show where "
                    f"its {rows} rows are: let the loss take any number of rows."
                )
            return _Moved.of(array, shape.index(rows) if len(shape) > 1 else 0)

        doubled = self._with_times_the_rows(2, self.growing, of_batch).attempt()
        if isinstance(doubled, Failure):
            return jax.tree.map(by_size, per_example)
        return jax.tree.map(by_growth, per_example, doubled.results.filled(doubled.graph.outputs))

    def _with_times_the_rows(
        self, times: int, positions: Sequence[int], function: Callable[..., Tree]
    ) -> Problem:
        """A function of the leaves at these positions."""
        types = versions.types_of([self.leaves[at] for at in positions])
        dims = {place: self.dims[at] or 0 for place, at in enumerate(positions)}
        return Problem(function=function, types=types, batch=()).resized(dims, times)

    def _in_modules(self, picks: Callable[[graphs.Variable], bool]) -> dict[int, jax.Array]:
        picked = [variable.positions for variable in self.modules.variables if picks(variable)]
        return {at: self.leaves[at] for at in jax.tree.leaves(picked)}

    def _keywords(self, key: jax.Array | None) -> dict[str, Tree]:
        """Each trace gets containers of its own, since the loss may update its state in place."""
        given = {"key": key, "mutable": jax.tree.map(trees.unchanged, self.mutable)}
        return {name: value for name, value in given.items() if value is not None}

    def _check_writes(self, written: Collection[int]) -> None:
        """A layer's write to a parameter of its own is meant to last only for the call."""
        trained = set(jax.tree.leaves(self.trained)).intersection(written)
        for path, node, positions in self.modules.variables if trained else ():
            if trained.intersection(jax.tree.leaves(positions)) and not graphs.is_a(node, "Param"):
                raise ValueError(
                    f"The loss writes to {'/'.join(map(str, path[1:]))}, which is trained, so the "
                    "write would be lost: pass a wrt that leaves it out, such as nnx.Param."
                )


def _as_loss(result: Tree) -> Loss:
    """Reads and checks what a `loss_fn` has returned."""
    if type(result) is tuple and len(result) == 2:
        result = Loss(result[0], aux=result[1])
    elif not isinstance(result, Loss | jax.Array):
        raise TypeError(
            f"loss_fn returned a {type(result).__name__}: return a scalar, a pair of it and its "
            "aux, or Loss(value, weight, aux=...)."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.value, jax.Array | float):
        raise TypeError(f"loss_fn's loss is a {type(loss.value).__name__}: give a real scalar.")
    dtype, shape = jnp.result_type(loss.value), jnp.shape(loss.value)
    if shape or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"loss_fn returned a {dtype} array of shape {shape}: return the loss as a real scalar."
        )
    if jnp.ndim(loss.weight):
        raise ValueError(f"The loss's weight has shape {jnp.shape(loss.weight)}: give one scalar.")
    return loss


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Box:
    """Takes a leaf that is no number, such as a string, through JAX's loops and maps."""

    leaf: Tree


class _Moved(NamedTuple):
    """An array whose rows have been moved to the front from `dim`."""

    array: jax.Array
    dim: _Box

    @classmethod
    def of(cls, array: jax.Array, dim: int) -> "_Moved":
        return cls(_moved(array, dim, 0), _Box(dim))


def _moved(array: jax.Array, source: int, destination: int) -> jax.Array:
    return array if source == destination else jnp.moveaxis(array, source, destination)


def _boxed(tree: Tree) -> Tree:
    def box(leaf: Tree) -> Tree:
        is_number = batches.is_array(leaf) or isinstance(leaf, int | float | complex)
        return leaf if is_number else _Box(leaf)

    return jax.tree.map(box, tree)


def unboxed(tree: Tree) -> Tree:
    """Gives the `aux` or the `per_example` of `LossCall.outputs` all of its leaves back."""

    def opened(node: Tree) -> Tree:
        if isinstance(node, _Moved):
            return _moved(node.array, 0, node.dim.leaf)
        return node.leaf if isinstance(node, _Box) else node

    return jax.tree.map(opened, tree, is_leaf=lambda node: isinstance(node, _Box | _Moved))
