"""The variables that the forward pass updates, such as step counters and running statistics.

The big batch updates each of them once per optimizer step. A variable's role says how the updates
of several sub-batches make that one.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from praxis import base_layer

from paxclip.learners._stock import train_step
from paxclip.learners._stock.layers import Sized
from paxclip.learners._stock.train_step import GradCall
from paxclip.optimizers._base import dtypes, trees
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import chaining

COLLECTIONS = (base_layer.NON_TRAINABLE, *base_layer.NON_PAX_VAR_COLLECTION)


class Role(enum.Enum):
    """How a variable follows the sub-batches."""

    CLOCK = enum.auto()
    """Its update does not read the batch, as a step counter's. It moves once per optimizer step."""
    TOTAL = enum.auto()
    """It has `REQUIRES_SUM_SYNC`, as a count of tokens. The sub-batches' changes add up."""
    AVERAGE = enum.auto()
    """It reads the batch and has `REQUIRES_MEAN_SYNC`, as batch norm's. Changes are averaged."""
    RUNNING = enum.auto()
    """Nothing says how to merge it. Each sub-batch goes on from the value that the last left."""


class Merged(NamedTuple):
    """The variables inside one step, after the sub-batches that were kept so far."""

    values: dict[str, Tree]
    kept: jax.Array


@dataclasses.dataclass(frozen=True)
class ForwardState:
    """These variables as they were when one of Pax's steps began."""

    start: dict[str, Tree]
    roles: dict[str, Role]
    read_by_loss: Collection[str] = ()

    @classmethod
    def of(cls, call: GradCall) -> "ForwardState":
        """Gathers the variables, and lets each forward pass simply go on from the last."""
        start = {
            name: call.variables(name)
            for name in COLLECTIONS
            if isinstance(call.no_grad, dict) and name in call.no_grad
        }
        return cls(start, dict.fromkeys(trees.all_names(start), Role.RUNNING))

    @classmethod
    def classified(cls, call: GradCall, hparams: Tree) -> "ForwardState":
        """Gathers the variables and finds their roles, by tracing the loss once more."""
        plain = cls.of(call)
        if not plain.roles or hparams is None:
            return plain
        # Pruning the program down to each result shows what that result reads.
        program = Program.of(functools.partial(_forward, call), plain.start, call.inputs)
        leaves, flags, roles = trees.by_name(plain.start), trees.by_name(hparams), {}
        for index, (name, leaf) in enumerate(leaves.items()):
            reads_batch = any(program.only([index]).reads[len(leaves) :])
            roles[name] = _role(name, leaf, flags[name], reads_batch=reads_batch)
        read_by_loss = itertools.compress(leaves, program.only([len(leaves)]).reads)
        return cls(plain.start, roles, set(read_by_loss))

    def names(self, *roles: Role, feeds_loss: bool) -> list[str]:
        """The variables that have one of these roles, and that the loss reads or does not."""
        names = [name for name, role in self.roles.items() if role in roles]
        return [name for name in names if (name in self.read_by_loss) == feeds_loss]

    def flaw_across_steps(self, call: GradCall, length: int) -> str | None:
        """Why `length` batches like that of `call` might not leave the big batch's values."""
        # A checkpoint has no room for the values that the variables had when the window began.
        if names := self.names(Role.RUNNING, Role.TOTAL, Role.AVERAGE, feeds_loss=True):
            return f"it reads {trees.listing(names, 2)}, which every batch changes"
        if names := self.names(Role.AVERAGE, feeds_loss=False):
            return f"the running mean {trees.listing(names, 2)} must move once for all batches"
        batch = train_step.arrays_with_rows(call.inputs)
        if not (self.roles and batch):
            return None
        leaves = trees.by_name(self.start)
        chained = {
            place: _reductions(role, leaves[name])
            for place, (name, role) in enumerate(self.roles.items())
            if role is not Role.CLOCK
        }
        update = functools.partial(_update_on_rows, call, self.start)
        flaw = chaining.flaw(update, leaves, batch, max(length, 2), chained)
        return flaw and f"the update of {flaw}"

    def seen(self, merged: Merged) -> dict[str, Tree]:
        """What the next forward pass reads. Like the big batch, it sees the step's first values."""

        def choose(role: Role, value: jax.Array, first: jax.Array) -> jax.Array:
            return value if role is Role.RUNNING else first

        return self._map(choose, merged.values, self.start)

    def merge(self, merged: Merged, updated_vars: dict[str, Tree]) -> Merged:
        """Takes in the result of one more forward pass inside the step."""

        def merge(role: Role, value: jax.Array, first: jax.Array, new: jax.Array) -> jax.Array:
            if role is Role.TOTAL:
                return _moved(value, _change(new, first), new)
            if role is Role.AVERAGE:
                change = (trees.widen(new) - trees.widen(value)) / (merged.kept + 1)
                return jnp.where(merged.kept == 0, new, _moved(value, change, new))
            return new

        new = _updated(self.seen(merged), updated_vars)
        return Merged(self._map(merge, merged.values, self.start, new), merged.kept + 1)

    def settle(
        self, updated_vars: dict[str, Tree], is_kept: jax.Array, stepped: jax.Array, calls: int
    ) -> dict[str, Tree]:
        """Returns the values to store after one of the `calls` of Pax that make an optimizer step.

        A checkpoint has no room for a window's pending statistics. Across steps they therefore
        move by a fraction of each change, which keeps their horizon the same in optimizer steps.
        """

        def choose(role: Role, old: jax.Array, new: jax.Array) -> jax.Array:
            if role is Role.AVERAGE and calls > 1:
                new = _moved(old, _change(new, old) / calls, new)
            return dtypes.select(stepped if role is Role.CLOCK else is_kept, new, old)

        return self._map(choose, self.start, _updated(self.start, updated_vars))

    def _map(self, function: Callable[..., jax.Array], *values: dict[str, Tree]) -> dict[str, Tree]:
        """Maps `function(role, *leaves)` over trees that hold these variables."""
        results = list(map(function, self.roles.values(), *map(jax.tree.leaves, values)))
        mapped: dict[str, Tree] = jax.tree.unflatten(jax.tree.structure(self.start), results)
        return mapped


def placed(values: dict[str, Tree], variables: Tree) -> Tree:
    """Returns the model's `variables` with these collections' values in them."""
    variables = variables.copy() if values else variables
    for name, collection in values.items():
        variables[name] = trees.restrict(collection, variables[name])
    return variables


def _updated(old: dict[str, Tree], updated_vars: dict[str, Tree]) -> dict[str, Tree]:
    return {name: updated_vars.get(name, collection) for name, collection in old.items()}


def _forward(call: GradCall, state: dict[str, Tree], inputs: Tree) -> list[jax.Array]:
    """The variables' next values, and then the loss."""
    loss, aux = call._replace(no_grad=placed(state, call.no_grad), inputs=inputs).forward()
    outputs = train_step.outputs_of(aux)
    return [*jax.tree.leaves(_updated(state, outputs.updated_vars if outputs else {})), loss]


def _update_on_rows(call: GradCall, start: dict[str, Tree], *arrays: jax.Array) -> list[jax.Array]:
    """The variables' next values, from their old ones and the arrays of any number of rows."""
    count = len(jax.tree.leaves(start))
    state, rows = trees.like_structure(arrays[:count], start), len(arrays[count])
    inputs = call.with_rows(arrays[count:]).inputs
    times = rows // train_step.rows_of(call.inputs)
    with nn.intercept_methods(Sized(Fraction(times), sub_batches=times, run=Fraction(1, rows))):
        # JAX's pruning also looks into loops, such as that over stacked layers.
        program = Program.of(functools.partial(_forward, call), state, inputs).only(range(count))
    return list(map(jnp.asarray, program(state, inputs)))


def _reductions(role: Role, leaf: jax.Array) -> Sequence[chaining.Reduction]:
    """Under pmap, Pax adds or averages the replicas' changes, except those of a boolean."""
    if train_step.num_replicas() == 1 or leaf.dtype == bool:
        return chaining.REDUCTIONS
    return [chaining.SUM] if role is Role.TOTAL else []


def _role(name: str, leaf: jax.Array, flags: Tree, *, reads_batch: bool) -> Role:
    if base_layer.var_requires_sum_sync(flags):
        return Role.TOTAL
    if not reads_batch:
        return Role.CLOCK
    is_averaged = name.startswith("batch_stats/") or base_layer.var_requires_mean_sync(flags)
    return Role.AVERAGE if is_averaged and trees.is_gradient(leaf) else Role.RUNNING


def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    """Pax may have rounded `old` to bfloat16 for the forward pass. That rounding is no change."""
    return trees.widen(new) - trees.widen(old.astype(new.dtype))


def _moved(value: jax.Array, change: jax.Array, new: jax.Array) -> jax.Array:
    return (trees.widen(value) + change).astype(jnp.promote_types(value.dtype, new.dtype))
