"""Old XLA multiplies a concatenation along a sharded dimension by the number of its copies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, flat, mesh, put
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from stacks import STACKS, each

from paxclip import optimizers
from paxclip.optimizers._base import joining
from paxclip.optimizers._guards.history import History

PLAIN = STACKS["scan"]
AXES = ("stage", "data", "model")


@pytest.mark.sample("concatenate-0", "stack-0")
@pytest.mark.parametrize(("name", "axis"), [("concatenate", 0), ("stack", 0), ("stack", -1)])
def test_arrays_are_joined_along_a_sharded_dimension(name, axis):
    on, arrays = mesh((2, 2, 2), AXES), np.arange(32.0).reshape(4, 2, 4)

    def joined(arrays):
        found = jnp.moveaxis(getattr(joining, name)(arrays, axis), axis, 0)
        return jax.lax.with_sharding_constraint(found, NamedSharding(on, P("stage")))

    expected = np.moveaxis(getattr(np, name)(arrays, axis), axis, 0)
    close(jax.jit(joined)([put(x, on, "stage") for x in arrays]), expected)


@pytest.mark.parametrize("length", [4, 2**20])
def test_vectors_of_any_length_are_joined_to_others(length):
    on, vector = mesh((2, 2, 2), AXES), np.arange(length)
    arrays = [jnp.zeros(0), put(vector, on, "stage"), jnp.ones(1), put(-vector, on, "data")]
    close(jax.jit(joining.short)(arrays), np.concatenate([vector, [1], -vector]))


def test_arrays_that_do_not_fit_are_not_broadcast():
    with pytest.raises(TypeError, match="Cannot concatenate"):
        joining.stack([jnp.ones((4, 3)), jnp.ones((1, 3))], -1)


def test_a_guard_s_history_may_be_sharded():
    on = mesh((2, 2, 2), AXES)
    ring = {"values": put(np.arange(8), on, "data"), "weights": put(np.ones(8), on, "data")}
    history = jax.jit(History.load)(ring | {"count": jnp.int32(11)})
    close(history.values, [2, 1, 0, 7, 6, 5, 4, 3])


def test_the_clip_is_right_where_the_layers_are_sharded():
    w, clip = PLAIN.weights(), optax.chain(optimizers.clip_by_global_norm(0.1), optax.sgd(1.0))
    tx = optimizers.accumulate(
        clip, num_sub_batches=1, stacked=[".*"], guard=optimizers.name_culprit()
    )
    grads = each(lambda a: put(a, mesh((2, 2, 2), AXES), "stage"), w)
    updates, _ = jax.jit(lambda grads: tx.update(grads, tx.init(grads), grads))(grads)
    close(flat(updates), -0.1 * flat(w) / np.linalg.norm(flat(w)), 1e-5)


@pytest.mark.sample("False")
@pytest.mark.parametrize("exact", [True, False])
def test_a_sub_batch_s_norm_is_right_there(exact):
    def loss(w, x):
        return (sum(jnp.square(a).sum() for a in w.values()) * x).mean()

    w, guard = PLAIN.weights(), optimizers.name_culprit()
    grad_fn = optimizers.accumulate_value_and_grad(
        loss, num_sub_batches=2, exact=exact, stacked=[".*"], guard=guard
    )
    sharded = each(lambda a: put(a, mesh((2, 2, 2), AXES), "stage"), w)
    state = jax.jit(lambda w: grad_fn(w, jnp.ones(4), state=grad_fn.init(w)).state)(sharded)
    norm = optimizers.metrics(state)["sub_batches/sub_batch_norm"]
    close(norm, 2 * np.linalg.norm(flat(w)), 1e-5)
