"""A plain optax loop: four sub-batches of uneven size make one clipped Adam step."""

import functools

import jax
import jax.numpy as jnp
import optax

from paxclip import optimizers

inner = optax.chain(optimizers.clip_by_global_norm(1.0), optax.adam(0.1))
tx = optimizers.accumulate(inner, num_sub_batches=4)


def loss_fn(params, x, mask):
    errors = jnp.square(x @ params - x.sum(-1))
    return jnp.sum(errors * mask) / mask.sum()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, x, mask):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, mask)
    params, state = optimizers.apply_gradients(tx, grads, state, params, loss_weight=mask.sum())
    return params, state, loss


params = jnp.zeros(3)
state = tx.init(params)
for step in range(60):
    x = jax.random.normal(jax.random.key(step), (8, 3))
    params, state, loss = train_step(params, state, x, jnp.arange(8) < 3 + step % 5)
    if optimizers.has_stepped(state):
        print(f"loss {loss:.3f} norm {optimizers.metrics(state)['clip/norm']:.3f}")
