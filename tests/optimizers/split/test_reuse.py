"""A later call reuses the plan where it computes the same, and only there."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import distance
from splitting import normal

from paxclip.optimizers import accumulate_value_and_grad, sub_batched
from paxclip.optimizers._split import plan

pytestmark = pytest.mark.slow
W, X = normal(0, 8, 8) / 3, normal(1, 16, 8)


def by_sub_batched(loss_fn):
    return jax.grad(sub_batched(loss_fn, num_sub_batches=4))


def by_window(loss_fn):
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4)
    return lambda *args, **keywords: grad_fn(*args, **keywords).grads


both = pytest.mark.parametrize("split", [by_sub_batched, by_window])


@pytest.fixture
def plans(monkeypatch):
    made, make = [], plan.make
    monkeypatch.setattr(plan, "make", lambda *args: made.append(None) or make(*args))
    return made


def with_dropout(w, x, key):
    h = jax.nn.relu(x @ w) * jax.random.bernoulli(key, 0.7, x.shape)
    return jnp.mean(jax.nn.softmax(h * np.arange(8.0) / 8)[:, 1])


@both
def test_other_values_and_keys_share_a_plan_and_other_shapes_do_not(split, plans):
    ours, theirs = split(with_dropout), jax.grad(with_dropout)
    for seed, (rows, count) in enumerate([(16, 1), (16, 1), (8, 2), (16, 2)]):
        given, key = (W + seed / 9, X[:rows] - seed / 9), jax.random.key(seed)
        assert distance(ours(*given, key=key), theirs(*given, key)) < 1e-5
        assert len(plans) == count


@both
def test_a_plan_from_one_trace_serves_the_next(split, plans):
    ours, key = split(with_dropout), jax.random.key(0)
    jax.eval_shape(lambda w, x, key: ours(w, x, key=key), W, X, key)
    found = jax.jit(lambda w, x, key: ours(w, x, key=key))(W, X, key)
    assert distance(found, jax.grad(with_dropout)(W, X, key)) < 1e-5
    assert len(plans) == 1


def test_a_second_call_outside_jit_compiles_nothing(caplog):
    ours = by_sub_batched(with_dropout)
    with jax.log_compiles():
        ours(W, X, jax.random.key(0))
        assert "Compiling" in caplog.text
        caplog.clear()
        ours(W, X, jax.random.key(1))
    assert "Compiling" not in caplog.text


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def reversing(gain, x):
    return x


reversing.defvjp(lambda gain, x: (x, None), lambda gain, _, slope: (-gain * slope,))


def in_place(table, h, number):
    table[0] = number
    return h * table


def by_its_first_operand(h, number):
    @jax.custom_jvp
    def product(x, y):
        return x * y

    def rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return primals[0] * primals[1], number * tangents[0] * primals[1]

    product.defjvp(rule, symbolic_zeros=True)
    return product(h, jnp.full(8, 2.0))


CHANGES = {
    "a derivative that only some operands have": by_its_first_operand,
    "a number": lambda h, number: h * number,
    "an array": lambda h, number: h * jnp.asarray(np.arange(8.0) ** number),
    "a NumPy array in place": functools.partial(in_place, np.ones(8, np.float32)),
    "one that JAX narrows": functools.partial(in_place, np.ones(8, np.float64)),
    "an operation": lambda h, number: [jnp.sin, jnp.cos][number - 1](h),
    "a parameter": lambda h, number: h ** (number + 1),
    "the order of operands": lambda h, number: jnp.subtract(*[h, jnp.sin(h)][:: 3 - 2 * number]),
    "a loop's body": lambda h, number: jax.lax.map(lambda row: row * number, h),
    "a derivative alone": lambda h, number: reversing(number, h),
}


@pytest.mark.sample
@both
@pytest.mark.parametrize("change", CHANGES)
def test_a_loss_that_has_changed_is_planned_again(split, change):
    numbers = [1]

    def loss_fn(w, x):
        return jnp.mean(CHANGES[change](x @ w, numbers[-1]) * x)

    ours = split(loss_fn)
    first = ours(W, X)
    numbers.append(2)
    assert distance(ours(W, X), jax.grad(loss_fn)(W, X)) < 1e-5 < distance(first, ours(W, X))


@both
def test_a_write_to_an_array_that_only_the_kept_plan_holds_changes_nothing(split):
    tables = [np.ones(8, np.float32)]
    ours = split(lambda w, x: jnp.mean(jnp.tanh(x @ w) * tables[-1]))
    first = np.array(ours(W, X))
    tables.append(tables[0].copy())
    tables[0] *= 5
    assert distance(ours(W, X), first) < 1e-6


def test_a_second_derivative_follows_a_rule_inside_a_rule():
    gains = [1]

    @jax.custom_vjp
    def outer(x):
        return x

    outer.defvjp(lambda x: (x, None), lambda _, slope: (reversing(gains[-1], slope),))

    def loss_fn(w, x):
        return jnp.mean(jnp.sin(outer(x @ w)))

    def second(gradient):
        return jax.grad(lambda w: jnp.square(gradient(w, X)).sum())(W)

    ours = by_sub_batched(loss_fn)
    second(ours)
    gains.append(-2)
    assert distance(second(ours), second(jax.grad(loss_fn))) < 1e-5


@both
def test_a_kept_plan_holds_on_to_no_argument(split):
    ours, x = split(lambda w, x: jnp.mean(reversing(1, jax.nn.relu(x @ w)))), X + 1
    ours(W, x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    with jax.checking_leaks():
        jax.jit(ours)(W, X[:8])


def test_a_constant_that_is_the_rows_only_by_chance_gets_a_plan_of_its_own():
    divisors = [len]
    grad_fn = accumulate_value_and_grad(
        lambda w, x: jnp.sum(w * x) / divisors[-1](x), num_sub_batches=2
    )
    x = jnp.ones(8).at[1].set(np.nan)
    assert grad_fn(1.0, x).grads == 1
    divisors.append(lambda x: 8)
    assert grad_fn(1.0, x).grads == 0.5
