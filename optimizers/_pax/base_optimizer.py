"""The optimizer that runs once a window, with its summaries turned into a return value."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from praxis import base_layer
from praxis.optimizers import GeneralGradientTransformation

from paxclip.optimizers._base import joining, trees
from paxclip.optimizers._base.trees import Tree

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class BaseOptimizer:
    """Wraps a Praxis transformation, so that it can run inside a loop.

    Some optimizers, such as Adafactor, write summaries, and Pax allows none inside a loop. So
    `update` returns them as one vector, and `write` writes them once the loop is over.
    """

    tx: GeneralGradientTransformation
    cache: dict[Hashable, Shapes] = dataclasses.field(default_factory=dict)
    """That of `summary_shapes`, which takes a trace. Pax asks many times as it starts."""

    def update(self, grads: Tree, state: Tree, variables: Tree) -> tuple[Tree, Tree, jax.Array]:
        """Returns the updates, the next state and the summaries."""
        updates, state, summaries = self._run(grads, state, variables)
        flat = [jnp.ravel(value).astype(jnp.float32) for value in jax.tree.leaves(summaries)]
        return updates, state, joining.short([jnp.zeros(0, jnp.float32), *flat])

    def write(self, vector: jax.Array, variables: Tree, state: Tree) -> None:
        """Writes the summaries that `vector` holds, under their own keys."""
        end = 0
        for key, shape in self.summary_shapes(variables, state).items():
            start, end = end, end + math.prod(shape)
            name = base_layer.trim_summary_type_from_key(key)
            kind = base_layer.get_summary_type_from_key(key)
            base_layer.add_global_summary(name, vector[start:end].reshape(shape), kind)

    def summary_shapes(self, variables: Tree, state: Tree) -> Shapes:
        """The shape of each summary, in the vector's order."""
        key = tuple((name, jnp.shape(x)) for name, x in trees.by_name((variables, state)).items())
        if key not in self.cache:
            # Shampoo names pmap's axis, which is not bound while the state is made.
            axis = [(base_layer.PMAP_PARALLEL_AXIS_NAME, 1)]
            unbound = None if base_layer.is_running_under_pmap() else axis
            trace = jax.make_jaxpr(self._run, axis_env=unbound, return_shape=True)
            _, (*_, summaries) = trace(variables, state, variables)
            self.cache[key] = {name: value.shape for name, value in summaries.items()}
        return self.cache[key]

    def _run(self, grads: Tree, state: Tree, variables: Tree) -> tuple[Tree, Tree, Tree]:
        # The verbosity is fixed, so that the size of the stored vector does not depend on the task.
        current = base_layer.JaxContext.top()
        hparams = current.hparams if current else base_layer.JaxContext.HParams()
        verbose = dataclasses.replace(hparams, summary_verbosity=3)
        with base_layer.JaxContext.new_context(hparams=verbose):
            updates, state = self.tx.update(grads, state, variables)
            return updates, state, dict(base_layer.all_global_summaries())
