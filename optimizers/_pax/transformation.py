"""The accumulator and the optimizer step together, as Pax's kind of transformation."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from praxis import base_layer, optimizer_prefix_vectorization, optimizers

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout, roles
from paxclip.optimizers._pax.optimizer_step import OptimizerStep
from paxclip.optimizers._window.accumulator import SubBatch, Window


def transformation(step: OptimizerStep, hparams: Tree) -> optimizers.ShardedGradientTransformation:
    """Returns `init`, `init_partition_spec`, and an `update` that weighs all gradients equally."""
    accumulator = step.accumulator

    def optimized(tree: Tree) -> Tree:
        return roles.without_fp8(tree, hparams)

    def init(variables: Tree) -> Tree:
        base = step.base.tx.init(variables)
        return layout.attach(base, step.first_entry(variables, base).stored())

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        (base, entry), gradient = layout.load(state), optimized(grads)
        sub_batch = SubBatch(accumulator.constrain(step.trained(gradient)))
        window, _ = accumulator.add(Window(entry.state, entry.buffer), sub_batch)
        variables = gradient if params is None else optimized(params)
        closed = accumulator.close(window, clippers=entry.clip)
        done = step.apply(closed, base, entry, gradient, variables)
        return trees.merge(done.updates, grads), layout.attach(done.base, done.entry.stored())

    return optimizers.ShardedGradientTransformation(
        init=lambda variables: init(optimized(variables)),
        update=update,
        init_partition_spec=lambda hparams: _partition_spec(step, init, optimized(hparams)),
    )


def _partition_spec(step: OptimizerStep, init: Callable[[Tree], Tree], hparams: Tree) -> Tree:
    """Shards the buffer like its variables, and replicates the rest of the entry."""
    base_tx = step.base.tx
    shapes = jax.tree.map(
        lambda h: jax.ShapeDtypeStruct(h.full_shape, h.dtype or jnp.float32), hparams
    )
    base_shapes, stored = layout.detach(jax.eval_shape(init, shapes))
    entry = jax.tree.map(
        lambda x: base_layer.WeightHParams(
            x.shape, dtype=x.dtype, tensor_split_dims_mapping=[-1] * x.ndim
        ),
        stored,
    )
    if layout.BUFFER_KEY in entry:
        entry[layout.BUFFER_KEY] = jax.tree.map(
            lambda h, buffer: dataclasses.replace(h, init=None, collections=[], dtype=buffer.dtype),
            trees.like_structure(step.trained(hparams), entry[layout.BUFFER_KEY]),
            entry[layout.BUFFER_KEY],
        )
    # Praxis's chains wrap their spec in a `MaskedState`, and Pax strips the outermost one on every
    # path. So the entry needs one on its path too.
    if hasattr(base_tx, "init_partition_spec"):
        base = base_tx.init_partition_spec(hparams)
    else:
        base = optimizer_prefix_vectorization.partition_params(base_tx, hparams, base_shapes)
        if isinstance(base, dict):
            base = type(base)({key: optax.MaskedState(spec) for key, spec in base.items()})
    if isinstance(base, dict):
        return layout.attach(base, optax.MaskedState(entry))
    chain = base.inner_state if isinstance(base, optax.MaskedState) else base
    return optax.MaskedState(layout.attach(chain, entry))
