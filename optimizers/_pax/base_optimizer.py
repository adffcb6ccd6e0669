"""The optimizer that runs once a window, with its summaries turned into a return value."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from praxis import base_layer
from praxis.optimizers import GeneralGradientTransformation

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree


class BaseOptimizer:
    """Wraps a Praxis transformation, so that it can run inside a loop.

    Some optimizers, such as Adafactor, write summaries, and Pax allows none inside a loop. So
    `update` returns them as one vector, and `write` writes them once the loop is over.

    Finding the vector's size takes a trace of the optimizer, and Pax asks for the state's shapes
    many times as it starts. Wrappers of the same optimizer can share the sizes in `known_sizes`.
    """

    def __init__(
        self, tx: GeneralGradientTransformation, known_sizes: dict[Hashable, int] | None = None
    ) -> None:
        self.tx = tx
        self._known_sizes = {} if known_sizes is None else known_sizes
        self._shapes: dict[str, tuple[int, ...]] | None = None

    def write(self, vector: jax.Array, variables: Tree, state: Tree) -> None:
        """Writes the summaries that `vector` holds, under their own keys."""
        if self._shapes is None:
            self._trace(variables, state)
        start = 0
        for key, shape in (self._shapes or {}).items():
            base_layer.add_global_summary(
                base_layer.trim_summary_type_from_key(key),
                vector[start : start + math.prod(shape)].reshape(shape),
                base_layer.get_summary_type_from_key(key),
            )
            start += math.prod(shape)

    def update(self, grads: Tree, state: Tree, variables: Tree) -> tuple[Tree, Tree, jax.Array]:
        """Returns the updates, the next state and the summaries."""
        # The verbosity is fixed, so that the size of the stored vector does not depend on the task.
        current = base_layer.JaxContext.top()
        hparams = current.hparams if current else base_layer.JaxContext.HParams()
        with base_layer.JaxContext.new_context(
            hparams=dataclasses.replace(hparams, summary_verbosity=3)
        ):
            updates, state = self.tx.update(grads, state, variables)
            summaries = dict(sorted(base_layer.all_global_summaries().items()))
        self._shapes = {key: jnp.shape(value) for key, value in summaries.items()}
        flat = [jnp.ravel(value).astype(jnp.float32) for value in summaries.values()]
        return updates, state, jnp.concatenate([jnp.zeros(0, jnp.float32), *flat])

    def count_summaries(self, variables: Tree, state: Tree) -> int:
        """The size of the vector of summaries."""
        key = tuple((name, jnp.shape(x)) for name, x in trees.by_name((variables, state)).items())
        if key not in self._known_sizes:
            self._trace(variables, state)
            self._known_sizes[key] = sum(map(math.prod, (self._shapes or {}).values()))
        return self._known_sizes[key]

    def _trace(self, variables: Tree, state: Tree) -> None:
        # Shampoo names pmap's axis, which is not bound while the state is made.
        axis = [(base_layer.PMAP_PARALLEL_AXIS_NAME, 1)]
        unbound = None if base_layer.is_running_under_pmap() else axis
        jax.make_jaxpr(lambda v, s: self.update(v, s, v), axis_env=unbound)(variables, state)
