"""A call of the `loss_fn` of a window: what is trained in it, its batch, and its state."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from paxclip.optimizers._api.arguments import is_array
from paxclip.optimizers._api.calls import Call
from paxclip.optimizers._api.frameworks import graphs, models
from paxclip.optimizers._base import dtypes, exchange, trees, versions
from paxclip.optimizers._base.in_place import Leaves
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.graph import Var
from paxclip.optimizers._split.problem import Failure, Problem
from paxclip.optimizers._split.reuse import Plans
from paxclip.optimizers._split.rules.randomness import folded
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.whole_loss import Outputs, WholeLoss

CallArrays = tuple[Leaves, jax.Array | None]
"""The arrays of a `LossCall` and its key, for a transformation that cannot close over them."""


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


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LossCall(Call):
    """A call whose first argument holds the weights and `mutable`. It changes nothing in place."""

    of_params: PyTreeDef
    """The structure of the weights, in which each NNX module is a leaf."""
    trained: Sequence[Tree]
    """See `models.trained`."""
    mutable: Sequence[int]
    """The positions of the leaves of the user's `mutable`."""
    key: jax.Array | None = None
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
        mutable: Tree,
        wrt: Tree,
        batch_axis: Tree,
    ) -> "LossCall":
        """Takes `loss_fn(params, *args, **kwargs, mutable=mutable)` apart."""
        # A bare variable among the weights is a tree like any other, and is not updated in place.
        nodes, of_params = jax.tree.flatten(params, graphs.is_module)
        state, of_state = jax.tree.flatten({} if mutable is None else {"mutable": mutable})

        def function(first: tuple[list[Tree], Arrays], /, *args: Tree, **kwargs: Tree) -> Loss:
            params, keywords = of_params.unflatten(first[0]), of_state.unflatten(first[1])
            return _as_loss(loss_fn(params, *args, **kwargs, **keywords))

        call = Call.of(function, ((nodes, state), *args), kwargs, batch_axis=batch_axis)
        trained, start = models.trained(params, wrt, call.modules), len(call.modules.leaves)
        positions = range(start + len(nodes), start + len(nodes) + len(state))
        loss = cls(**vars(call), of_params=of_params, trained=trained, mutable=positions)
        is_filtered = wrt is not None or any(map(graphs.is_module, nodes))
        if is_filtered and not trees.gradients(loss.weights):
            raise ValueError(
                f"wrt={wrt!r} picks no weight, so nothing would be trained: pick among "
                f"{trees.listing(trees.names(params))}."
            )
        return loss

    def run(self, **more: Tree) -> tuple[Tree, Tree]:
        return super().run(**more) if self.key is None else super().run(**more, key=self.key)

    @property
    def weights(self) -> Tree:
        """`params`, with `None` for a leaf that is not trained and a state for an NNX module."""
        return self.of_params.unflatten(jax.tree.map(self.leaves.__getitem__, self.trained))

    def with_weights(self, weights: Tree) -> "LossCall":
        return self.with_leaves(jax.tree.leaves(self.trained), jax.tree.leaves(weights))

    @property
    def rows(self) -> Arrays:
        """The batch's arrays."""
        return [self.leaves[at] for at in self.batch]

    def with_rows(self, rows: Sequence[jax.Array]) -> "LossCall":
        return self.with_leaves(self.batch, rows)

    @property
    def state(self) -> Leaves:
        """All that a pass may change: `mutable`, and the modules' statistics and random streams."""
        statistics = self._in_modules(models.is_statistic) - set(jax.tree.leaves(self.trained))
        return {at: self.leaves[at] for at in (*self.mutable, *statistics, *self._streams)}

    def moved_on(self, kept: jax.Array, new: Leaves, old: Leaves) -> Leaves:
        """The `new` state where `kept` holds. Random streams advance in any case."""
        return dtypes.select(kept, new, old) | {at: new[at] for at in self._streams & set(new)}

    @property
    def arrays(self) -> CallArrays:
        """All arrays and weights. As a constant, each step or key would compile anew."""
        of_jax = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, jax.Array)]
        inputs = [at for at in self.inputs() if not self.keeps_numpy or (self.owners[at] or 0) < 2]
        positions = (*of_jax, *inputs, *self._differentiated, *self.state, *self.batch)
        return {at: self.leaves[at] for at in positions}, self.key

    def with_arrays(self, arrays: CallArrays) -> "LossCall":
        return dataclasses.replace(self.replaced(arrays[0]), key=arrays[1])

    def with_likeliest_batch(self, unit: int, plans: Plans) -> "LossCall":
        """Finds the batch that `sub_batched` would take among those whose rows `unit` divides."""
        guesses = self.guesses(unit)
        divisible = [rows for rows in guesses if rows % unit == 0]
        is_open = len(divisible) > 1
        rows = self.planned(unit, plans, divisible).problem.rows if is_open else guesses[0]
        # Even NumPy's integers are data where they come with the batch.
        with_batch = self.with_rows_in(self.batch_owners(rows)[0])
        data = [*with_batch, *(at for at in self.inputs(rows) if self.size(at) and self.owners[at])]
        converted = self.replaced({at: jnp.asarray(self.leaves[at]) for at in data})
        batch = [at for at in with_batch if self.size(at) == rows]
        return dataclasses.replace(converted, batch=batch)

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
        batch = [at for at in given if is_array(self.leaves[at]) and self.leaves[at].ndim]
        return dataclasses.replace(self, batch=batch, growing=batch)

    def outputs(self, axes: Axes = (), key: jax.Array | None = None) -> Outputs:
        """Calls the loss. Each replica over `axes` draws random numbers of its own.

        `key` is one for this pass and replica alone. Of the modules' `state`, the outputs hold only
        what was written.
        """
        keys = self._in_modules(lambda node: graphs.is_a(node, "RngKey")) if axes else ()
        call = self.replaced({at: folded(self.leaves[at], jax.lax.axis_index(axes)) for at in keys})
        key = exchange.own_key(self.key, axes) if key is None else key
        call = dataclasses.replace(call, key=key)
        loss, changes = call.run()
        written, state = self.modules.by_position(changes), self.state
        self._check_writes(written)
        written |= self._next_mutable(loss.mutable)
        per_example = _boxed(loss.per_example)
        if self.growing and any(self.dims) and jax.tree.leaves(per_example):
            per_example = call._with_rows_first(per_example)
        return Outputs(
            loss=jnp.asarray(loss.value),
            weight=None if isinstance(loss.weight, float) and loss.weight == 1 else loss.weight,
            aux=_boxed(loss.aux),
            mutable={at: value for at, value in written.items() if at in state},
            per_example=per_example,
        )

    def whole(
        self, loop: Loop, overwritten: Overwritten, replicas: Replicas | None = None
    ) -> WholeLoss:
        """The loss, ready to be planned."""
        arrays = [at for at, x in enumerate(self.leaves) if isinstance(x, jax.Array) and x.ndim]
        data = [*self.batch, *(at for at in arrays if self.owners[at] and at not in self.batch)]

        def loss_fn(weights: Tree, given: Sequence[jax.Array], axes: Axes) -> Outputs:
            return self.with_leaves(data, given).with_weights(weights).outputs(axes)

        inputs, owner = [*self._differentiated, *data], self.owners[self.batch[0]]
        roles = self.roles(inputs, self.size(self.batch[0]))
        # What does not come with the batch may be a second model, which is no part of its rows.
        with_batch = [at for at in roles.unbatched_data if self.owners[inputs[at]] == owner]
        weights = [at for at in roles.weights if at not in with_batch]
        return WholeLoss(
            loss_fn=loss_fn,
            loop=loop,
            weights=self.weights,
            batch=[self.leaves[at] for at in data],
            overwritten=overwritten,
            roles=roles._replace(unbatched_data=with_batch, weights=weights),
            replicas=replicas,
        )

    def of_sub_batch(self, loop: Loop) -> Problem:
        """One pass of the plain loop, as a function of a sub-batch's rows."""
        loop.rows_of(self.rows, self.row_dims(self.batch))
        ratio = Fraction(1, loop.length)
        return self._resized(self.batch, ratio, lambda x: jax.tree.map(jnp.asarray, x.outputs()))

    def like_params(self, grads: Tree) -> Tree:
        """Gives an NNX module's gradient its own structure, with zeros for what is not trained."""
        if not any(map(graphs.is_module, self.arguments[0][0])):
            return grads
        trained, in_modules = {*jax.tree.leaves(self.trained)}, enumerate(self.modules.leaves)
        others = {at: x for at, x in in_modules if at not in trained and trees.is_numeric(x)}
        zeros = jax.tree.map(jnp.zeros_like, others)
        given, _ = self.with_weights(grads).replaced(zeros).opened()
        return self.of_params.unflatten(given[0][0])

    @property
    def _differentiated(self) -> list[int]:
        return [at for at in jax.tree.leaves(self.trained) if trees.is_gradient(self.leaves[at])]

    @property
    def _streams(self) -> set[int]:
        return self._in_modules(lambda node: graphs.is_a(node, "RngCount"))

    def _in_modules(self, picks: Callable[[Tree], bool]) -> set[int]:
        """The positions of the leaves of the variables that it picks."""
        return set(jax.tree.leaves([x.positions for x in self.modules.variables if picks(x.node)]))

    def _next_mutable(self, returned: Tree) -> Leaves:
        given = [self.leaves[at] for at in self.mutable]
        leaves = given if returned is None else jax.tree.leaves(returned)
        if len(leaves) != len(given):
            raise ValueError(
                f"Loss.mutable has {len(leaves)} arrays, and the call's mutable= has {len(given)}: "
                "pass the state as mutable=, and return it in the same structure."
            )
        return dict(zip(self.mutable, leaves, strict=True))

    def _with_rows_first(self, per_example: Tree) -> Tree:
        """A time as long as the rows may be chance, so their dimension is the one that grows."""
        doubled = self._resized(self.growing, 2, lambda x: _boxed(x.run()[0].per_example)).attempt()

        def by_growth(array: jax.Array, larger: Var) -> Tree:
            dims = (dim for dim, size in enumerate(jnp.shape(array)) if size != larger.shape[dim])
            return _moved(array, next(dims, 0))

        def by_size(array: jax.Array) -> Tree:
            shape, rows = jnp.shape(array), self.size(self.batch[0])
            if len(shape) > 1 and shape.count(rows) != 1:
                raise ValueError(
                    f"Loss.per_example has an array of shape {shape}, which does not show where "
                    f"its {rows} rows are: let the loss take any number of rows."
                )
            return _moved(array, shape.index(rows) if len(shape) > 1 else 0)

        if isinstance(doubled, Failure):
            return jax.tree.map(by_size, per_example)
        return jax.tree.map(by_growth, per_example, doubled.results.filled(doubled.graph.outputs))

    def _resized(
        self, positions: Sequence[int], ratio: Fraction | int, result: Callable[["LossCall"], Tree]
    ) -> Problem:
        """A call's `result` as a function of these leaves, with `ratio` times their rows."""
        problem = Problem(
            function=lambda *arrays: result(self.with_leaves(positions, arrays)),
            types=versions.types_of([self.leaves[at] for at in positions]),
            batch=(),
        )
        return problem.resized(dict(enumerate(self.row_dims(positions))), ratio)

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


def _moved(array: jax.Array, dim: int) -> jax.Array | _Moved:
    return _Moved(jnp.moveaxis(array, dim, 0), _Box(dim)) if dim else array


def _boxed(tree: Tree) -> Tree:
    def box(leaf: Tree) -> Tree:
        is_number = is_array(leaf) or isinstance(leaf, int | float | complex)
        return leaf if is_number else _Box(leaf)

    return jax.tree.map(box, tree)


def unboxed(tree: Tree) -> Tree:
    """Gives the `aux` or the `per_example` of `LossCall.outputs` all of its leaves back."""

    def opened(node: Tree) -> Tree:
        if isinstance(node, _Moved):
            return jnp.moveaxis(node.array, 0, node.dim.leaf)
        return node.leaf if isinstance(node, _Box) else node

    return jax.tree.map(opened, tree, is_leaf=lambda node: isinstance(node, _Box | _Moved))
