"""Custom derivatives, and derivatives that JAX knows to be zero, give the big batch's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import UNCHECKED, distance, mesh, shard_map
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg
from jax.sharding import PartitionSpec as P
from splitting import joins, normal, plan_of

from paxclip import optimizers
from paxclip.optimizers._split.gradients import FLAT
from paxclip.optimizers._split.sizes import dropping, order

pytestmark = pytest.mark.filterwarnings("ignore:paxclip. the result is right")
W, X = jnp.array([0.7, 1.3]), jnp.abs(normal(0, 8, 2)).at[5, 0].set(0)


def by_sub_batched(loss_fn):
    return jax.grad(optimizers.sub_batched(loss_fn, num_sub_batches=4))


def by_window(loss_fn):
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4)
    return lambda *args: grad_fn(*args).grads


both = pytest.mark.parametrize("split", [by_sub_batched, by_window])


def assert_right(split, loss_fn, *args, wrap=jax.jit):
    expected = jax.grad(loss_fn)(*args)
    assert np.isfinite(expected).all()
    assert distance(wrap(split(loss_fn))(*args), expected) < 1e-5


def with_backward(backward, function=lambda x: x):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), None), lambda _, cotangent: backward(cotangent))
    return custom


def with_tangent(tangent, function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, tangents: (function(*xs), tangent(*tangents)))
    return custom


normalized = with_backward(lambda g: (g / jnp.linalg.norm(g),))
clipped = with_backward(lambda g: (jnp.clip(g, -0.05, 0.05),))
shifted_pair = with_backward(lambda g: (g[0] + 1, g[1]), lambda x, w: (x, w))


def in_a_branch(w, x):
    return lax.cond(w[0] > 0, lambda: jnp.broadcast_to(normalized(w), x.shape), lambda: x * w)


def in_a_carry(w, x):
    def turn(h, _):
        return jnp.broadcast_to(normalized(w), x.shape), (h * x).sum()

    last, sums = lax.scan(turn, x, None, length=2)
    return last + sums.sum()


def beside_rows(w, x):
    rows, whole = shifted_pair(x * w, w)
    return rows.sum() + whole.sum()


def without_a_gradient_in_a_scan(w, x):
    by_row = with_backward(lambda g: (g / jnp.linalg.norm(g, axis=-1, keepdims=True),))

    def turn(carry, _):
        rows, whole = with_backward(lambda g: g, lambda h, w: (h, w))(by_row(carry[0] * w), w)
        return (rows * whole, carry[1] + (w * lax.stop_gradient(whole)).sum()), None

    rows, penalty = lax.scan(turn, (x, 0.0), None, length=2)[0]
    return jnp.square(rows).sum() + penalty


def side_by_side(together):
    def loss_fn(w, x):
        rows, whole = together((with_backward(lambda g: (g + 1,))(x * w), w))
        return rows.sum() + whole.sum()

    return loss_fn


def stopped_early(b):
    return lax.custom_linear_solve(
        lambda v: v * W**4, b, lambda matvec, b: cg(matvec, b, maxiter=1)[0], symmetric=True
    )


NOT_LINEAR = {
    "a solver in a tangent": lambda w, x: (with_tangent(stopped_early, jnp.sin)(w) * x).sum(),
    "a whole value without a gradient in a scan": without_a_gradient_in_a_scan,
    "placed with a whole value": side_by_side(jax.device_put),
    "through one linear rule": side_by_side(with_backward(lambda g: (g,))),
    "behind one barrier": side_by_side(getattr(lax, "optimization_barrier", tuple)),
    "in a branch": lambda w, x: (in_a_branch(w, x) * x).sum(),
    "in a carry": lambda w, x: (in_a_carry(w, x) * x).sum(),
    "rows and a whole value": beside_rows,
    "inside a custom_jvp": lambda w, x: (
        with_tangent(lambda t: jax.jvp(normalized, [W], [t])[1], normalized)(w) * x
    ).sum(),
}


@pytest.mark.sample(
    "in a branch", "placed", "in a scan", "tangent-by_window", "rows and a whole value-by_window"
)
@both
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_derivative_that_is_not_linear_sees_its_whole_cotangent_once(name, split):
    assert_right(split, NOT_LINEAR[name], W, X)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: clipped(x * w).sum(),
        lambda w, x: jax.checkpoint(lambda: (clipped((x * w).sum()), x * w))()[0],
        lambda w, x: lax.map(lambda row: normalized(w) @ row, x).sum(),
    ],
    ids=["on rows", "on a total", "for each row"],
)
def test_one_that_is_safe_joins_nothing_but_needs_the_scale(loss_fn):
    assert joins(loss_fn, W, X) == set()
    assert plan_of(loss_fn, W, X).loss.needs_scale


def test_one_that_cannot_be_traced_is_not_taken_for_linear():
    def on_host(cotangent):
        return (np.clip(np.asarray(cotangent), -1, 1),)

    def loss_fn(w, x, backward):
        return (with_backward(backward)(w) * x).sum()

    assert joins(lambda w, x: loss_fn(w, x, on_host), W, X)
    plan = plan_of(lambda w, x: loss_fn(w, x, lambda g: (-g,)), W, X)
    assert not plan.joins()
    assert not plan.loss.needs_scale


def test_a_direct_solve_is_linear():
    def loss_fn(w, x):
        matrix = jnp.diag(w)
        positive = jax.scipy.linalg.cho_solve((matrix, True), w)
        return (x @ jnp.linalg.inv(matrix) * jnp.linalg.solve(matrix, w) * positive).sum()

    assert joins(loss_fn, W, X) == set()


def steep(w, x):
    """A total whose derivative is infinite."""
    return jnp.sqrt(w * x).mean()


def in_branch(function):
    return lambda w, x: lax.cond(w[0] > 0, function, lambda w, x: (w * x).sum(), w, x)


def in_loop(function):
    return lambda w, x: lax.scan(lambda _, w: (None, function(w, x)), None, w[None])[1].sum()


def with_ceiling(w, x):
    return (w * x).mean() * jnp.ceil(steep(w, x))


scaled_by_vjp = with_backward(lambda g: (g, None), jnp.multiply)
scaled_by_jvp = with_tangent(lambda tangent, _: tangent, jnp.multiply)
WITHOUT_COTANGENT = {
    "ceil": with_ceiling,
    "back into the rows": lambda w, x: jnp.sin(w * x * jnp.sign(steep(w, x))).mean(),
    "a custom_vjp": lambda w, x: scaled_by_vjp((w * x).mean(), steep(w, x)),
    "a custom_vjp on rows": lambda w, x: scaled_by_vjp(w * x, steep(w, x)).mean(),
    "a custom_jvp": lambda w, x: scaled_by_jvp((w * x).mean(), steep(w, x)),
    "a custom_jvp on rows": lambda w, x: scaled_by_jvp(w * x, steep(w, x)).mean(),
    "a sort's key": lambda w, x: lax.sort((W * steep(w, x), (w * x).mean(0)))[1][0],
    "a complex sign, which has one": lambda w, x: (w * x * jnp.sign((w * x).sum() + 1j).real).sum(),
    "in a branch": in_branch(with_ceiling),
    "in a loop": in_loop(with_ceiling),
}


@pytest.mark.sample("ceil", "custom_vjp on rows", "custom_jvp-by_window", "in a branch")
@both
@pytest.mark.parametrize("name", WITHOUT_COTANGENT)
def test_a_total_without_a_cotangent_is_not_pulled_back(name, split):
    assert_right(split, WITHOUT_COTANGENT[name], W, X)


@pytest.mark.parametrize("name", sorted(FLAT))
def test_jax_takes_no_derivative_through_what_is_listed_as_flat(name):
    def function(x):
        return getattr(lax, name)(x, *[x.dtype] * (name == "bitcast_convert_type"))

    assert jax.jvp(function, [W], [W * jnp.nan])[1].tolist() == [0, 0]


def by_vjp(strength):
    return with_backward(lambda g: (-strength * g,))


def by_jvp(strength):
    @jax.custom_jvp
    def reverse(x):
        return x

    reverse.defjvp(lambda xs, tangents: (reverse(*xs), -strength * tangents[0]))
    return reverse


def by_custom_gradient(strength):
    return jax.custom_gradient(lambda x: (x, lambda g: -strength * g))


CLOSURES = {
    "custom_vjp": lambda h, s: by_vjp(s)(h),
    "custom_jvp": lambda h, s: by_jvp(2 * s)(h),
    "custom_gradient": lambda h, s: by_custom_gradient(2 * s)(h),
    "in a loop": lambda h, s: lax.fori_loop(0, 2, lambda _, h: by_vjp(s)(jnp.sin(h)), h),
    "over rows": lambda h, s: by_vjp(lax.stop_gradient(h) * s)(h),
    "on a total": lambda h, s: h * by_vjp(s)(h.mean()),
    "in the function too": lambda h, s: with_backward(lambda g: (-s * g,), lambda x: s * x)(h),
}


@pytest.mark.sample("custom_vjp", "custom_jvp-by_window", "custom_gradient", "in a loop")
@both
@pytest.mark.parametrize("name", CLOSURES)
def test_a_rule_may_close_over_an_argument(name, split):
    def loss_fn(w, x, strength):
        return jnp.sin(jax.nn.relu(CLOSURES[name](w * x, strength))).mean()

    before = jax.custom_vjp.__call__
    assert_right(split, loss_fn, W, X, jnp.float32(0.3))
    assert jax.custom_vjp.__call__ is before
    assert joins(loss_fn, W, X, jnp.float32(0.3)) == set()


@pytest.mark.sample
@both
def test_a_rule_reads_each_call_s_own_closure_outside_jit(split):
    def loss_fn(w, x, strength):
        return jnp.sin(by_vjp(strength)(w * x)).mean()

    gradient = split(loss_fn)
    for strength in jnp.array([0.3, 0.5]):
        assert distance(gradient(W, X, strength), jax.grad(loss_fn)(W, X, strength)) < 1e-5


def test_a_rule_may_close_over_a_value_of_an_outer_trace():
    def gradient(split, strength):
        return split(lambda w, x: jnp.sin(by_vjp(strength)(w * x)).mean())(W, X)

    ours = jax.jit(gradient, static_argnums=0)(by_sub_batched, 0.3)
    assert distance(ours, gradient(jax.grad, 0.3)) < 1e-5


def decayed(start, rate):
    return odeint(lambda y, _: -rate * y, start, jnp.array([0.0, 1.0]))[-1]


SOLVERS = {
    "odeint on the batch": lambda w, x: decayed(x, w),
    "odeint on each row": lambda w, x: jax.vmap(decayed, (0, None))(x, w),
    "odeint on the weights": lambda w, x: decayed(w, w) * x,
    "cg that stops early": lambda w, x: x * cg(jnp.diag(w * w), W[::-1] * w, maxiter=1)[0],
    "cg with a fixed matrix": lambda w, x: jax.vmap(lambda b: cg(jnp.diag(W), b)[0])(w * x),
    "cg from a guess": lambda w, x: jax.vmap(lambda x0: cg(jnp.diag(W), w, x0)[0])(w * x) * x,
    "cg with one matrix": lambda w, x: jax.vmap(lambda b: cg(jnp.diag(w), b)[0])(x),
    "cg with each row's": lambda w, x: jax.vmap(lambda b: cg(jnp.diag(w + b), w)[0])(x),
    "cg with a function": lambda w, x: jax.vmap(lambda b: cg(lambda v: v * (w + b), b)[0])(x),
}


@pytest.mark.slow
@pytest.mark.sample("odeint on the batch", "fixed matrix-by_window", "stops early")
@both
@pytest.mark.parametrize("name", SOLVERS)
def test_solvers(name, split):
    assert_right(split, lambda w, x: jnp.sin(SOLVERS[name](w, x)).mean(), W, X)


def swapped(x):
    return jnp.concatenate(jnp.split(x, 2)[::-1])


def on_one_shard(function):
    return shard_map(function, mesh=mesh((2,), "x"), in_specs=P("x"), out_specs=P("x"), **UNCHECKED)


def shifted(x):
    return x + jnp.roll(x, 4, 0)


def past_first_row(x):
    return x * jnp.concatenate([jnp.zeros(1), jnp.ones(len(x) - 1)])[:, None]


BY_PLACE = {
    "a shift beside halves": (lambda g: shifted(swapped(g)), swapped),
    "a shift beside shards": (shifted, on_one_shard(jnp.sin)),
    "a shift by one": (lambda g: jnp.roll(g, 1, 0), jnp.sin),
    "a mask": (past_first_row, jnp.sin),
    "a running count": (lambda g: g * jnp.ones(len(g)).cumsum()[:, None], jnp.sin),
    "a ramp": (lambda g: g * jnp.arange(len(g))[:, None], jnp.sin),
}
BOTH_RULES = pytest.mark.parametrize(
    "with_rule",
    [with_tangent, lambda rule, function: with_backward(lambda g: (rule(g),), function)],
    ids=["jvp", "vjp"],
)


def finished_plan(function):
    def loss_fn(w, x):
        return jnp.sin(function(x * w)).mean()

    return dropping.finished(plan_of(loss_fn, W, normal(1, 32, 2)))


@BOTH_RULES
@pytest.mark.parametrize("name", BY_PLACE)
def test_one_that_goes_by_the_rows_places_neither_drops_rows_nor_joins_batches(name, with_rule):
    plan = finished_plan(with_rule(*BY_PLACE[name]))
    assert plan.obstacle
    assert "rows' places" in order.in_fitting_groups(plan, lambda size: plan)


@BOTH_RULES
@pytest.mark.parametrize("function", [swapped, on_one_shard(lambda x: 2 * x)])
def test_one_that_follows_the_number_of_rows_does_both(function, with_rule):
    plan = finished_plan(with_rule(function, function))
    assert plan.obstacle is None
    assert order.in_fitting_groups(plan, lambda size: plan) is plan


@pytest.mark.parametrize("rule", [lambda g: g - g.mean(0), lambda g: (1 - jnp.eye(len(g))) @ g])
def test_one_that_mixes_rows_in_any_order_may_join_batches(rule):
    plan = finished_plan(with_backward(lambda g: (rule(g),)))
    assert order.in_fitting_groups(plan, lambda size: plan) is plan


def test_one_that_is_not_taken_may_join_batches():
    frozen = with_backward(lambda g: (shifted(g),))
    plan = finished_plan(lambda x: frozen(lax.stop_gradient(x)) * jnp.sort(x, 0).mean())
    assert order.in_fitting_groups(plan, lambda size: plan) is plan
