"""Flax's TrainState, with an integer leaf among the weights and bfloat16 first moments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

from paxclip import optimizers

model = nn.Dense(1)
params = model.init(jax.random.key(0), jnp.zeros((1, 3))) | {"order": jnp.array([2, 0, 1])}
inner = optax.chain(optimizers.clip_by_global_norm(1.0), optax.adamw(0.2, mu_dtype=jnp.bfloat16))
tx = optimizers.accumulate(inner, num_sub_batches=4)
state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=tx)


def loss_fn(params, x):
    predictions = model.apply({"params": params["params"]}, x[:, params["order"]])
    return jnp.mean(jnp.square(predictions[:, 0] - x.sum(-1)))


@jax.jit
def train_step(state, x):
    loss, grads = jax.value_and_grad(loss_fn, allow_int=True)(state.params, x)
    return optimizers.update_train_state(state, grads, loss_weight=len(x), loss=loss)


for step in range(60):
    state = train_step(state, jax.random.normal(jax.random.key(step), (8, 3)))
    if optimizers.has_stepped(state):
        found = optimizers.metrics(state)
        print(f"loss {found['accumulate/loss']:.3f} norm {found['clip/norm']:.3f}")
