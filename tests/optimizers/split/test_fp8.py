"""Flax's FP8 layers get the big batch's next scales, wherever in a loss they stand."""

import functools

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


def twice(x):
    dense = nn.Dense(8, dot_general_cls=FP8)
    return dense(jnp.tanh(dense(x)))


def before_and_after_a_total(x):
    dense = nn.Dense(8, dot_general_cls=FP8)
    return dense(jnp.tanh(dense(x)).mean(0))


def in_a_loop(x):
    dense = nn.Dense(8, dot_general_cls=FP8)
    if dense.is_initializing():
        return dense(x)
    options = {"variable_broadcast": True, "split_rngs": {}, "length": 2}
    return nn.scan(lambda dense, x, _: (jnp.tanh(dense(x)), None), **options)(dense, x, None)[0]


def beside_a_frozen_use(x):
    dense = nn.Dense(8, dot_general_cls=FP8)
    return dense(x) - jax.lax.stop_gradient(dense(x[:, ::-1]))


def beside_a_join(x):
    h = nn.Dense(8)(x)
    return product(h, h, 0) + jnp.cumsum(nn.Dense(1)(x), 0).var()


MODELS = {
    "two layers": lambda x: layer(layer(x)),
    "after a join": lambda x: layer(jnp.sort(layer(x), axis=0)),
    "after a total": lambda x: layer(layer(x).mean(0)),
    "on a similarity matrix": lambda x: product(nn.Dense(8)(x), nn.Dense(8)(x), 1),
    "summing rows beside a join": beside_a_join,
    "beside a frozen use": beside_a_frozen_use,
}
SHARED = {each.__name__: each for each in (twice, before_and_after_a_total, in_a_loop)}
OVERWRITTEN = "_overwrite_with_gradient"
FM32 = nn.fp8_ops.fm32


class Loss(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        return jnp.square((MODELS | SHARED)[self.kind](x)).mean()


def problem(kind, dtype=jnp.float32):
    model = Loss(kind)

    def loss_fn(variables, x):
        scales = jax.tree.map(
            lambda x: jax.lax.convert_element_type(x, dtype), variables[OVERWRITTEN]
        )
        return model.apply(variables | {OVERWRITTEN: scales}, x)

    return loss_fn, jax.jit(model.init)(jax.random.key(0), X)


def split_gradient(loss_fn, variables, is_judged, **options):
    if is_judged:
        grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=3, **options)
        return jax.jit(grad_fn)(variables, X).grads
    return jax.jit(jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=3)))(variables, X)


def compare(loss_fn, variables, is_judged, **options):
    found = split_gradient(loss_fn, variables, is_judged, **options)
    wanted = jax.jit(jax.grad(loss_fn))(variables, X)
    close(found[OVERWRITTEN], wanted[OVERWRITTEN], 1e-5)
    assert distance(found["params"], wanted["params"]) < 1e-5


@pytest.mark.parametrize("is_judged", [False, True])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_the_next_scales_are_the_big_batch_s(kind, is_judged):
    compare(*problem(kind), is_judged)


def test_a_loss_scale_is_all_that_the_cotangents_are_multiplied_by():
    compare(*problem("two layers"), is_judged=True, loss_scale=1.0)


@pytest.mark.parametrize("is_judged", [False, True])
@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_a_shared_layer_needs_flax_s_dtype_for_its_scales(kind, is_judged):
    with pytest.raises(ValueError, match=r"test_fp8.py:\d+ reads may be used more than once.*fm32"):
        split_gradient(*problem(kind), is_judged)
    compare(*problem(kind, FM32), is_judged)


DENSE = nn.Dense(8, dot_general_cls=FP8)


def apply(stack, at, x, dtype=jnp.float32):
    variables = jax.tree.map(lambda x: x[at], stack)
    scales = jax.tree.map(lambda x: jax.lax.convert_element_type(x, dtype), variables[OVERWRITTEN])
    return jnp.sin(DENSE.apply(variables | {OVERWRITTEN: scales}, x))


def frozen_in_a_checkpoint(stack, x):
    first, second = jax.checkpoint(lambda: (apply(stack, 0, x), apply(stack, 0, 2 * x)))()
    return first - jax.lax.stop_gradient(second)


def scanned(stack, x):
    return jax.lax.scan(jax.checkpoint(lambda x, one: (apply(one, ..., x), None)), x, stack)[0]


def selected(stack, x):
    stack = jax.tree.map(lambda s: jnp.where(s > -9, s, jax.lax.stop_gradient(s)), stack)
    return apply(stack, 0, apply(stack, 0, x))


def in_either_branch(stack, x):
    is_first = stack["params"]["bias"].sum() == 0
    return jax.lax.cond(is_first, lambda: apply(stack, 0, x), lambda: apply(stack, 0, 2 * x))


def sliced_in(wrap, order=(0, 1)):
    def model(stack, x):
        for at in order:
            x = wrap(functools.partial(apply, stack, at))(x)
        return x

    return model


def every_other(stack, x, starts=(0, 1)):
    for start in starts:
        x = scanned(jax.tree.map(lambda s, at=start: jax.lax.slice_in_dim(s, at, 4, 2), stack), x)
    return x


def through_a_barrier(stack, x):
    barrier = jax.custom_vjp(lambda both: both)
    barrier.defvjp(lambda both: (both, None), lambda _, g: (jax.lax.optimization_barrier(g),))
    stack, x = barrier(jax.lax.optimization_barrier((stack, x)))
    return x + apply(stack, 0, x)


def in_an_unread_carry(stack, x):
    def turn(_, carry):
        return jnp.tanh(carry[0] @ stack["params"]["kernel"][1]), apply(stack, 0, carry[0])

    return jax.lax.fori_loop(0, 2, turn, (x, x))[0]


def carried(stack, x):
    def turn(_, carry):
        return carry[0], jnp.tanh(carry[1] @ carry[0]["params"]["kernel"][1])

    return apply(stack, 0, jax.lax.fori_loop(0, 2, turn, (stack, x))[1])


def used_as_it_is_carried(stack, x):
    return jax.lax.fori_loop(0, 2, lambda _, c: (c[0], apply(c[0], 0, c[1])), (stack, x))[1]


def hooked(model):
    hook = jax.custom_vjp(lambda s: s)
    hook.defvjp(lambda s: (s, None), lambda _, g: (jnp.minimum(g, 1e9),))
    return lambda stack, x: model(jax.tree.map(hook, stack), x)


def recomputed(model):
    wrapped = jax.custom_vjp(model)
    wrapped.defvjp(lambda *xs: (model(*xs), xs), lambda xs, g: jax.vjp(model, *xs)[1](g))
    return wrapped


ONCE = {
    "sliced in checkpoints": sliced_in(jax.checkpoint),
    "sliced in marked functions": sliced_in(optimizers.row_wise),
    "every other": every_other,
    "carried": carried,
    "hooked": hooked(lambda stack, x: apply(stack, 0, x)),
    "recomputed": lambda s, x: jax.nn.silu(recomputed(scanned)(s, x)),
    "each of a stack": lambda stack, x: apply(stack, 1, apply(stack, 0, x)),
    "scanned": scanned,
    "frozen in a checkpoint": frozen_in_a_checkpoint,
    "in either branch": in_either_branch,
}
if hasattr(jax.lax, "optimization_barrier"):
    ONCE["through a barrier"] = through_a_barrier
TWICE = {
    "one slice in two checkpoints": sliced_in(jax.checkpoint, (1, 1)),
    "the same half": functools.partial(every_other, starts=(0, 2)),
    "used as it is carried": used_as_it_is_carried,
    "in an unread carry": in_an_unread_carry,
    "hooked and shared": hooked(lambda s, x: apply(s, 0, apply(s, 0, x))),
    "recomputed and shared": recomputed(lambda s, x: apply(s, 0, apply(s, 0, x))),
    "one of a stack": lambda stack, x: apply(stack, 0, apply(stack, 1, apply(stack, 0, x))),
    "converted twice": lambda s, x: apply(s, 0, apply(s, 0, x, FM32), FM32),
    "mapped": lambda stack, x: jax.vmap(lambda x: apply(stack, 0, x))(jnp.stack([x, x * x])),
    "gathered": lambda stack, x: scanned(jax.tree.map(lambda s: s[jnp.zeros(2, int)], stack), x),
    "selected": selected,
    "with weight decay": lambda s, x: apply(s, 0, x) + sum(w.sum() for w in jax.tree.leaves(s)),
}


@pytest.mark.parametrize("kind", ONCE | TWICE)
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_stacked_scales_may_each_get_one_term(kind):
    def loss_fn(stack, x):
        return jnp.square((ONCE | TWICE)[kind](stack, x)).mean()

    stack = jax.jit(jax.vmap(DENSE.init, (0, None)))(jax.random.split(jax.random.key(0), 4), X)
    if kind in ONCE:
        compare(loss_fn, stack, is_judged=False)
    else:
        with pytest.raises(ValueError, match="more than once"):
            split_gradient(loss_fn, stack, is_judged=False)


@pytest.mark.parametrize("is_judged", [False, True])
def test_a_next_value_from_the_end_of_the_loss_may_be_negative(is_judged):
    recorded = jax.custom_vjp(lambda x, exponent: x)
    recorded.defvjp(lambda x, _: (x, jnp.log2(jnp.abs(x).max())), lambda found, g: (g, found))
    # It reads the exponent too, and gives it no next value.
    shifted = jax.custom_vjp(lambda x, exponent: x * 2**exponent)
    shifted.defvjp(lambda x, e: (x * 2**e, e), lambda e, g: (g * 2**e, None))

    def loss_fn(variables, x):
        exponent, mean = variables[OVERWRITTEN], (x * variables["params"]).mean(0)
        return jnp.square(shifted(recorded(mean, exponent), exponent)).sum()

    compare(loss_fn, {"params": jnp.float32(0.01), OVERWRITTEN: jnp.float32(1)}, is_judged)


@pytest.mark.parametrize(("kind", "dtype"), [("two layers", jnp.float32), ("twice", FM32)])
def test_layers_in_a_row_are_not_joined(kind, dtype):
    loss_fn, variables = problem(kind, dtype)
    plan = optimizers.explain(loss_fn, variables, X, num_sub_batches=3)
    assert not any(crossing.is_join for crossing in plan.crossings)
