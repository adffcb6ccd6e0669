"""Lowers the Learner's and stock Pax's update for a GPU, into the folder that the argument names.

Pax's JAX cannot compile for a GPU that is not there, so `gpu_check.py` compiles these files.
"""

import pathlib
import pickle
import sys
from typing import Any

import jax
import jax.numpy as jnp
import models
import pax_speed
from harness import K
from jax.experimental import export
from paxml import learners as stock
from praxis.py_utils import NestedMap

from paxclip import learners

_FIELDS = ("mlir_module_serialized", "module_kept_var_idx")


def lowered(learner: Any) -> bytes:
    """A function from the state's leaves and the gradient's to the next state's."""
    shapes = models.GPT2.shapes
    params = NestedMap({k: jax.ShapeDtypeStruct(s, jnp.float32) for k, s in shapes.items()})
    step, init = pax_speed.update_of(learner, shapes, summaries=True)
    state, structure = jax.tree.flatten(jax.eval_shape(init, params))

    def flat(state: Any, grads: Any) -> Any:
        grads = jax.tree.unflatten(jax.tree.structure(params), grads)
        return jax.tree.leaves(step(jax.tree.unflatten(structure, state), grads))

    exported = export.export(flat, lowering_platforms=["cuda"])(state, jax.tree.leaves(params))
    # JAX's own format needs a newer flatbuffers than Pax's TensorFlow allows.
    fields = {name: getattr(exported, name) for name in _FIELDS}
    return pickle.dumps(([(x.shape, x.dtype.name) for x in exported.in_avals], len(state), fields))


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, instance in {
        "Learner": pax_speed.learner(learners, K),
        "Learner, optax's Adam": pax_speed.learner(learners, K, as_optax=True),
        "Learner, skip_window": pax_speed.learner(
            learners, K, as_optax=True, on_anomaly="skip_window"
        ),
        "Learner, K=1": pax_speed.learner(learners, 1),
        "stock": pax_speed.learner(stock, K),
        "stock, K=1": pax_speed.learner(stock, 1),
    }.items():
        (folder / name).write_bytes(lowered(instance))
