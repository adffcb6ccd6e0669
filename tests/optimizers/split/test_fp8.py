"""Flax's FP8 layers get the big batch's next scales, wherever in a loss they stand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import close, distance
from splitting import normal

from paxclip import optimizers

FP8 = getattr(nn, "Fp8DirectDotGeneralOp", nn.Fp8DotGeneralOp)
X = normal(0, 6, 8)


def layer(x):
    return jnp.tanh(nn.Dense(8, dot_general_cls=FP8)(x))


def product(a, b, dim):
    return FP8()(a, b, (((dim,), (dim,)), ((), ())), precision=None)


def beside_a_join(x):
    h = nn.Dense(8)(x)
    return product(h, h, 0) + jnp.cumsum(nn.Dense(1)(x), 0).var()


MODELS = {
    "two layers": lambda x: layer(layer(x)),
    "after a join": lambda x: layer(jnp.sort(layer(x), axis=0)),
    "after a total": lambda x: layer(layer(x).mean(0)),
    "on a similarity matrix": lambda x: product(nn.Dense(8)(x), nn.Dense(8)(x), 1),
    "summing rows beside a join": beside_a_join,
}


class Loss(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        return jnp.square(MODELS[self.kind](x)).mean()


@pytest.mark.parametrize("is_judged", [False, True])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_the_next_scales_are_the_big_batch_s(kind, is_judged):
    model = Loss(kind)
    variables = jax.jit(model.init)(jax.random.key(0), X)

    def loss_fn(variables, x):
        return model.apply(variables, x)

    if is_judged:
        grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=3)
        found = jax.jit(grad_fn)(variables, X).grads
    else:
        found = jax.jit(jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=3)))(variables, X)
    wanted = jax.jit(jax.grad(loss_fn))(variables, X)
    close(found["_overwrite_with_gradient"], wanted["_overwrite_with_gradient"], 1e-5)
    assert distance(found["params"], wanted["params"]) < 1e-5


def test_layers_in_a_row_are_not_joined():
    model = Loss("two layers")
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    plan = optimizers.explain(lambda v, x: model.apply(v, x), variables, X, num_sub_batches=3)
    assert not any(crossing.is_join for crossing in plan.crossings)
