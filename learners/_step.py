"""Parts of one `update_states` call that come from how Pax's trainer treats variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from praxis import base_layer

from paxclip.learners import _forward_state
from paxclip.learners._handover import Forward
from paxclip.optimizers import _praxis, _trees
from paxclip.optimizers._accumulate import Pending
from paxclip.optimizers._pipeline import Pipeline
from paxclip.optimizers._state import Record
from paxclip.optimizers._trees import Tree


class Admitted(NamedTuple):
    """A Pax step's gradient, judged and added to its window."""

    pending: Pending
    kept: jax.Array
    weight: Any
    section_norms: dict[str, jax.Array]


def admit(pipeline: Pipeline, entry: Record, grads: Tree, forward: Forward) -> Admitted:
    """Judges and adds a sub-batch, or takes over the window that `SubBatchGradient` summed."""
    if forward.ledger is None:
        weight = 1 if forward.weight is None else forward.weight
        verdict, pending = pipeline.add(entry, grads, weight=weight, loss=forward.loss)
        return Admitted(pending, verdict.kept, weight, verdict.section_norms)
    mean, window = pipeline.trained(grads), pipeline.window
    pending = Pending(forward.ledger, mean, has_loss=True, norms=window.measure(mean))
    weight = forward.ledger.stages[window.name]["_weight"]
    return Admitted(pending, weight != 0, weight, forward.section_norms or {})


class Applied(NamedTuple):
    """The result of `apply_gradient`, which `update_states` has worked out already."""

    arguments: Tree
    """The variables and the updates for which it holds."""
    weights: Tree
    """The next trained weights."""
    weight_norm: jax.Array
    """The old ones' norm."""

    def is_for(self, *arguments: Tree) -> bool:
        """Whether the caller passes those very arrays on."""
        own, given = (list(map(id, jax.tree.leaves(each))) for each in (self.arguments, arguments))
        return own == given


def without_fp8(hparams: Tree) -> Callable[[Tree], Tree]:
    """A function that masks the variables which are overwritten, and not optimized."""
    fp8 = jax.tree.map(base_layer.var_overwrite_with_gradient, hparams)
    return lambda tree: _praxis.mask(tree, fp8)


def only_fp8(tree: Tree, hparams: Tree) -> Tree:
    """Masks all other variables."""
    others = jax.tree.map(lambda h: not base_layer.var_overwrite_with_gradient(h), hparams)
    return _praxis.mask(tree, others)


def forward_values(forward: Forward, **verdict: Any) -> dict[str, Tree]:
    """What becomes of the non-trainable variables. `verdict` is as in `_forward_state.settle`."""
    if not forward.updated_vars or not forward.old_vars:
        return {}
    new = {name: forward.updated_vars.get(name, old) for name, old in forward.old_vars.items()}
    variables = forward.variables or _forward_state.unclassified(new)
    return _forward_state.settle(variables, forward.old_vars, new, **verdict)


def with_forward_values(variables: Tree, values: dict[str, Tree]) -> Tree:
    """The optimizer's view of the model, which Pax gives the updated values for its EMA."""
    name = base_layer.NON_TRAINABLE
    if name in values:
        variables = variables.copy()
        variables[name] = _trees.restrict(values[name], variables[name])
    return variables


def count_steps(base: Tree, default: jax.Array) -> jax.Array:
    """The count that the schedule goes by: every Praxis chain starts with one."""
    counts = (x for name, x in _trees.by_name(base).items() if name.split("/")[-1] == "count")
    return jnp.ravel(next(counts, default))[0]
