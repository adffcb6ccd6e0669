"""The variables that the forward pass updates, such as step counters and running statistics.

The big batch updates each of them once per optimizer step. A variable's role says how the updates
of several sub-batches make that one.
"""

import dataclasses
import enum
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval
from praxis import base_layer

from paxclip.optimizers import _dtypes, _praxis, _trees
from paxclip.optimizers._trees import Tree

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


@dataclasses.dataclass(frozen=True)
class Variable:
    """What is known of one such variable."""

    role: Role
    feeds_loss: bool = False
    is_guess: bool = False
    """Whether it counts up without reading the batch, and has no flag that says what it counts."""


def gather(with_grad: Tree, no_grad: Tree) -> dict[str, Tree]:
    """The collections that the forward pass updates, from the trainer's two halves of the model."""
    return {
        name: jax.tree.map(
            lambda a, b: a if jax.tree.leaves(a) else b,
            with_grad[name],
            no_grad[name],
            is_leaf=lambda node: not jax.tree.leaves(node),
        )
        for name in COLLECTIONS
        if isinstance(no_grad, dict) and name in no_grad
    }


def placed(state: dict[str, Tree], no_grad: Tree) -> Tree:
    """The trainer's untrained half of the model, with `state` in it."""
    no_grad = no_grad.copy() if state else no_grad
    for name, collection in state.items():
        no_grad[name] = _trees.restrict(collection, no_grad[name])
    return no_grad


def updated(state: dict[str, Tree], aux: Any) -> dict[str, Tree]:
    """`state` as a forward pass left it."""
    return {name: aux.aux_info[2].get(name, old) for name, old in state.items()}


def unclassified(state: dict[str, Tree]) -> dict[str, Variable]:
    """The variables by name, for where each forward pass simply goes on from the last."""
    return dict.fromkeys(_trees.all_names(state), Variable(Role.RUNNING))


def classify(
    loss_fn: Callable[..., Any], with_grad: Tree, rest: Any, key: jax.Array, hparams: Tree
) -> dict[str, Variable]:
    """The variables by name. It traces the loss once more, to see which updates read the batch."""
    no_grad, inputs = rest
    state = gather(with_grad, no_grad)
    names, leaves = _trees.all_names(state), jax.tree.leaves(state)
    if not leaves:
        return {}
    if hparams is None:
        _praxis.warn(
            "this train step hides the variables' flags, so counters and statistics in the model "
            "move on every sub-batch: use paxml.trainer_lib.train_step_single_learner."
        )
        return unclassified(state)

    def forward(state: Tree, inputs: Tree) -> list[Any]:
        loss, aux = loss_fn(with_grad, (placed(state, no_grad), inputs), key)
        return [*jax.tree.leaves(updated(state, aux)), loss]

    program = partial_eval.convert_constvars_jaxpr(jax.make_jaxpr(forward)(state, inputs).jaxpr)
    num_inputs = len(jax.tree.leaves((state, inputs)))

    def pruned(program: Any, outputs: Sequence[int]) -> tuple[Any, list[bool]]:
        """The part that computes these outputs, and which of `forward`'s arguments it reads."""
        wanted = [index in outputs for index in range(len(program.outvars))]
        part, read = partial_eval.dce_jaxpr(program, wanted)
        return part, read[-num_inputs:]

    _, read_by_loss = pruned(program, [len(leaves)])
    described, found = _trees.by_name(hparams), {}
    for index, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        update, read = pruned(program, [index])
        own, reads_batch = described[name], any(read[len(leaves) :])
        averaged = base_layer.var_requires_mean_sync(own) or name.startswith("batch_stats/")
        if base_layer.var_requires_sum_sync(own):
            role = Role.TOTAL
        elif not reads_batch:
            role = Role.CLOCK
        else:
            role = Role.AVERAGE if averaged and _trees.is_gradient(leaf) else Role.RUNNING
        is_guess = role is Role.CLOCK and not averaged and read[index] and _adds(update)
        found[name] = Variable(role, read_by_loss[index], is_guess)
    return found


def _adds(program: Any) -> bool:
    return bool(re.search(r"= (add|sub) ", str(program)))


def _by_role(
    function: Callable[..., Any], variables: dict[str, Variable], *trees: dict[str, Tree]
) -> Any:
    """Maps `function(role, *leaves)` over trees that hold these variables."""
    roles = (variable.role for variable in variables.values())
    results = map(function, roles, *map(jax.tree.leaves, trees))
    return jax.tree.unflatten(jax.tree.structure(trees[0]), list(results))


def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    """Pax may have rounded `old` to bfloat16 for the forward pass. That rounding is no change."""
    return _trees.widen(new) - _trees.widen(old.astype(new.dtype))


def _moved(value: jax.Array, change: jax.Array, new: jax.Array) -> jax.Array:
    return (_trees.widen(value) + change).astype(jnp.promote_types(value.dtype, new.dtype))


class Merged(NamedTuple):
    """The variables inside one step, after the sub-batches that were kept so far."""

    values: dict[str, Tree]
    kept: jax.Array

    def seen(self, variables: dict[str, Variable], start: dict[str, Tree]) -> dict[str, Tree]:
        """What the next forward pass reads. Like the big batch, it sees the step's first values."""

        def choose(role: Role, value: jax.Array, first: jax.Array) -> jax.Array:
            return value if role is Role.RUNNING else first

        seen: dict[str, Tree] = _by_role(choose, variables, self.values, start)
        return seen

    def add(self, variables: dict[str, Variable], start: Tree, new: Tree) -> "Merged":
        """Takes in one more forward pass, which turned `start` into `new`."""

        def merge(role: Role, value: jax.Array, first: jax.Array, new: jax.Array) -> jax.Array:
            if role is Role.TOTAL:
                return _moved(value, _change(new, first), new)
            if role is Role.AVERAGE:
                change = (_trees.widen(new) - _trees.widen(value)) / (self.kept + 1)
                return jnp.where(self.kept == 0, new, _moved(value, change, new))
            return new

        return Merged(_by_role(merge, variables, self.values, start, new), self.kept + 1)


def settle(
    variables: dict[str, Variable],
    old: dict[str, Tree],
    new: dict[str, Tree],
    *,
    kept: Any,
    stepped: Any,
    calls: int,
) -> dict[str, Tree]:
    """The values to store after a Pax step, of which `calls` make one optimizer step.

    A checkpoint has no room for a window's pending statistics. Across steps they therefore move
    by a fraction of each change, which keeps their horizon the same in optimizer steps.
    """

    def choose(role: Role, old: jax.Array, new: jax.Array) -> jax.Array:
        if role is Role.AVERAGE and calls > 1:
            new = _moved(old, _change(new, old) / calls, new)
        return _dtypes.select(stepped if role is Role.CLOCK else kept, new, old)

    settled: dict[str, Tree] = _by_role(choose, variables, old, new)
    return settled
