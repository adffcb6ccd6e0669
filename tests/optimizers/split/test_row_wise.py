"""`row_wise` saves a join where the user's word covers it, and changes no result."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, UNCHECKED, close, distance, mesh, shard_map
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P
from splitting import assert_same, joins, normal, plan_of

from paxclip.optimizers import row_wise, sub_batched

W, X, KEY = normal(0, 6, 6) / 3, normal(1, 8, 6), jax.random.key(0)
ONE_ROW_AND_TWO = pytest.mark.parametrize("length", [8, 4], ids=["one row", "two rows"])


def on_host(function, x, *others):
    """A callback whose result is of the type of `x`."""
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, like, *lax.stop_gradient((x, *others)))


def opaque(x):
    return x * on_host(np.cos, x)


def against_all(queries, keys):
    """Each query is treated by itself, and reads every key."""
    return queries * on_host(lambda q, k: np.tanh(q @ k.T) @ k, queries, keys)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.25, 0.25),))


def with_backward(function, backward):
    """`backward` takes the cotangent, and then the arguments."""
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *args: (function(*args), args), lambda args, g: backward(g, *args))
    return custom


def product(x, w):
    return x @ w


def obstacle(loss_fn, *args, length=4):
    return plan_of(loss_fn, *args, length=length).why_marks_join()


def assert_split(loss_fn, *args, length=4, **options):
    assert joins(loss_fn, *args, length=length) == set()
    return assert_same(loss_fn, *args, length=length, **options)


def test_the_function_gets_its_arguments_once_and_compiles_as_it_did():
    def logged(x, log, *, gain):
        log.append(x.sum())
        return gain * x

    def loss_fn(w, x, mark):
        log = []
        result = mark(logged)(x @ w, log, gain=2).sum()
        (total,) = log
        return result + total

    texts = [
        jax.jit(jax.grad(functools.partial(loss_fn, mark=mark)))
        .lower(W, X)
        .as_text()
        .split("\n")[1:]
        for mark in (row_wise, lambda function: function)
    ]
    assert texts[0] == texts[1]
    assert row_wise(logged).__name__ == "logged"


def test_the_loss_is_traced_at_a_piece_s_size_only_to_save_a_join():
    rows = []

    def loss_fn(w, x, function):
        rows.append(len(x))
        return row_wise(function)(x @ w).mean()

    assert joins(loss_fn, W, X, lambda x: jnp.tanh(x - x.mean(0))) == set()
    assert rows == [8]
    assert joins(loss_fn, W, X, opaque) == set()
    assert rows == [8, 8, 2]


def layers(w, x, layer):
    return lax.scan(lambda h, w: (row_wise(layer)(w, h), None), x, jnp.stack([w, w.T]))[0]


def chain(w, x):
    """The order of the products, and so that in which the weights are read, follows the rows."""
    wide, narrow = w[:, :3] + 1, w[:3]
    return row_wise(lambda x: jnp.einsum("bi,ij,jk->bk", opaque(x), wide, narrow))(x)


def by_rows(w, x):
    """A body's closure comes in the order of its first use, which differs here for one row."""
    first, second = w + 1, w.T

    def layer(h):
        if len(h) == 1:
            return opaque(h @ second) - h @ first
        return -(h @ first) + opaque(h @ second)

    return lax.scan(lambda h, _: (row_wise(layer)(h) / 9, None), x, None, 2)[0]


def with_a_total(w, x):
    def function(x):
        y = opaque(x @ w)
        return {"rows": y, "spread": jnp.var(y)}

    result = row_wise(function)(x)
    return result["rows"] * result["spread"]


def two_views(x):
    views = jnp.vstack([x, 2 * x])
    return opaque(views * jax.random.bernoulli(KEY, 0.5, views.shape)).reshape(2, -1, 6).sum(0)


def gradient_on_host(g, x, w):
    like = jax.ShapeDtypeStruct(w.shape, w.dtype)
    return g @ w.T, jax.pure_callback(lambda x, g: x.T @ g, like, x, g)


SPLIT = {
    "a draw for two views": lambda w, x: row_wise(two_views)(x @ w),
    "a weight's gradient on the host": lambda w, x: row_wise(
        with_backward(product, gradient_on_host)
    )(x, w),
    "weights first": lambda w, x: row_wise(lambda p, x: opaque(x @ p["w"]))({"w": w}, x),
    "as many rows by chance": lambda w, x: row_wise(lambda v, x: opaque(x @ v.T) @ v)(X + w[0], x),
    "a tree and a keyword": lambda w, x: row_wise(lambda b, y: opaque(b[0]) * y)([x @ w], y=x),
    "batch_argnums": lambda w, x: row_wise(
        lambda x, tokens: opaque(x) * opaque(tokens).reshape(x.shape), batch_argnums=(0, -1)
    )(x @ w, x.reshape(-1, 2)),
    "twice in a row": lambda w, x: row_wise(opaque)(row_wise(opaque)(x @ w)),
    "in itself": lambda w, x: row_wise(lambda x: opaque(row_wise(opaque)(x) @ w))(x),
    "in a scan": lambda w, x: layers(w, x, lambda w, h: clipped(opaque(h @ w))),
    "in a branch": lambda w, x: lax.cond(
        w[0, 0] < 9, row_wise(lambda x: opaque(x @ w)), jnp.sin, x
    ),
    "two views": lambda w, x: row_wise(opaque)(jnp.vstack([x, -x]) @ w).reshape(2, -1, 6).prod(0),
    "in a checkpoint": jax.checkpoint(lambda w, x: row_wise(lambda x: opaque(x @ w))(x)),
    "under vmap": lambda w, x: jax.vmap(row_wise(lambda r: r * lax.cumlogsumexp(r)))(x @ w),
    "a chain of products": chain,
    "another order": by_rows,
    "a total as an argument": lambda w, x: row_wise(lambda x, s: opaque(x @ w * s))(x, x.mean(0)),
    "a total of its rows": with_a_total,
    "a count in floats": lambda w, x: row_wise(
        lambda x: opaque(x @ w) * (jnp.int32(jnp.float32(x > 9).sum()) + 1)
    )(x),
    "a shared draw": lambda w, x: row_wise(
        lambda x: opaque(x @ (w + jax.random.normal(KEY, w.shape)))
    )(x),
}


@ONE_ROW_AND_TWO
@pytest.mark.parametrize("name", SPLIT)
def test_no_rows_are_joined(name, length):
    assert joins(lambda w, x: SPLIT[name](w, x).mean(), W, X, length=length) == set()


@ONE_ROW_AND_TWO
def test_and_each_result_is_the_big_batch_s(length):
    def loss_fn(w, x):
        terms = [jnp.mean(jnp.sin(function(w, x)) * x) for function in SPLIT.values()]
        return sum(terms), terms

    assert_same(loss_fn, W, X, length=length, has_aux=True)


def seeded(seed, x):
    return x * on_host(
        lambda x, s: np.random.default_rng(s.tolist()).random(x.shape, x.dtype), x, seed
    )


def in_a_loop(x):
    def noisy(h, _):
        return h + jax.random.normal(jax.random.key(1), h.shape), None

    return opaque(lax.scan(noisy, x, None, 2)[0])


def after_a_loop(x):
    h, key = lax.fori_loop(0, 2, lambda n, xs: (2 * xs[0], jax.random.fold_in(xs[1], n)), (x, KEY))
    return opaque(h + jax.random.normal(key, h.shape))


def noisy_backward(x):
    def backward(g, x, key):
        return g + jax.random.normal(key, g.shape), None

    return with_backward(lambda x, key: opaque(x), backward)(x, KEY)


def scaled_on_host(x, scale):
    return x * on_host(lambda x: np.cos(x) * np.float32(scale), x)


def scaled_backward(x, scale):
    return with_backward(opaque, lambda g, x: (g * scale,))(x)


def late_views(x):
    views = jnp.vstack([opaque(x), x])
    return (views * jax.random.bernoulli(KEY, 0.5, views.shape)).reshape(2, -1, 6).sum(0)


def normalized(x):
    return x / jnp.linalg.norm(x)


clipping = with_backward(product, lambda g, x, w: (g @ w.T, jnp.clip(x.T @ g, -0.01, 0.01)))
quantizing = with_backward(product, lambda g, x, w: (g @ w.T, normalized(x).T @ g))
squaring = with_backward(product, lambda g, x, w: (g @ w.T, jnp.outer(x.sum(0), g.sum(0))))
JOINED = {
    "a checkpoint's argument": (
        lambda h: row_wise(jax.checkpoint(lambda x, n: opaque(x) / n))(h, len(h)),
        "the number of rows",
    ),
    "a number that occurs twice": (
        lambda h: row_wise(lambda x: opaque(2 * x / 8) / len(h))(h),
        "the number of rows",
    ),
    "a total in a weight's gradient": (lambda h: row_wise(quantizing)(h, h.T @ h), "at once"),
    "a product of totals there": (lambda h: row_wise(squaring)(h, h.T @ h / 9), "at once"),
    "a callback's closure": (lambda h: row_wise(scaled_on_host)(h, len(h)), "the number of rows"),
    "a rule's closure": (lambda h: row_wise(scaled_backward)(h, 1 / len(h)), "the number of rows"),
    "an array": (
        lambda h: row_wise(lambda x: opaque(x) * (np.ones(6) / len(h)))(h),
        "the number of rows",
    ),
    "an exponent": (row_wise(lambda x: jnp.tanh(opaque(x)) ** len(x)), "the number of rows"),
    "a draw of unknown order": (row_wise(late_views), "which rows"),
    "a total first": (row_wise(lambda x: opaque(x / jnp.abs(x).max())), "mixes rows"),
    "a total last": (row_wise(lambda x: normalized(opaque(x))), "mixes rows"),
    "a rule's total": (
        row_wise(with_backward(opaque, lambda g, x: (normalized(g),))),
        "at once",
    ),
    "a clipped weight": (lambda h: row_wise(clipping)(h, h.T @ h / 9), "at once"),
    "a closure with rows": (lambda h: row_wise(lambda q: against_all(q, h))(h), "all rows"),
    "another argument": (lambda h: row_wise(against_all, batch_argnums=0)(h, h), "all rows"),
    "a longer argument": (lambda h: row_wise(against_all)(h, jnp.tile(h, (2, 1))), "different"),
    "the rows second": (lambda h: row_wise(jnp.sort)(h.T).T, "rows first"),
    "a mean": (lambda h: row_wise(lambda x: opaque(x) / len(h))(h), "the number of rows"),
    "a count": (
        lambda h: h * row_wise(lambda x: on_host(np.copy, jnp.int32(x)) + len(h))(h),
        "the number of rows",
    ),
    "a fixed size": (lambda h: row_wise(opaque)(h) * X, r"fails on a sub-batch's rows \(TypeError"),
    "other calls": (lambda h: row_wise(opaque)(h) if len(h) > 2 else h, "other functions"),
    "a key": (lambda h: row_wise(seeded)(jax.random.key_data(KEY), h), "the same numbers"),
    "a seed": (lambda h: row_wise(lambda x: seeded(jnp.int32(3), x))(h), "the same numbers"),
    "a draw in a loop": (row_wise(in_a_loop), "the same numbers"),
    "a key from a loop": (row_wise(after_a_loop), "the same numbers"),
    "a draw in a rule": (row_wise(noisy_backward), "the same numbers"),
}


@pytest.mark.parametrize("name", JOINED)
def test_what_the_word_does_not_cover_is_joined_with_the_reason(name):
    function, reason = JOINED[name]
    sentence = obstacle(lambda w, x: function(x @ w).mean(), W, X)
    assert re.search(f"row_wise function at {__file__}.*{reason}", sentence)


def test_the_warning_gives_that_reason():
    def loss_fn(w, x):
        h = row_wise(opaque)(x @ w) * X
        for _ in range(4):
            h = jnp.tanh(h @ w)
        return h.mean()

    with pytest.warns(UserWarning, match="result is right.*row_wise function at.*let it take any"):
        jax.eval_shape(sub_batched(loss_fn, num_sub_batches=4), W, X)


def test_and_that_is_right():
    # These two would keep all the others from being tried on pieces.
    names = sorted(JOINED.keys() - {"a fixed size", "other calls"})

    def loss_fn(w, x):
        terms = [jnp.mean(JOINED[name][0](x @ w) * x) for name in names]
        return sum(terms), terms

    assert_same(loss_fn, W, X, has_aux=True)


@ONE_ROW_AND_TWO
def test_draws_are_the_big_batch_s_and_no_table_is_taken_for_keys(length):
    table = jnp.arange(1, 7, dtype=jnp.uint32).reshape(3, 2)

    def noisy(x, raw, table):
        x += jax.random.normal(jax.random.key(7), x.shape) + jax.random.normal(raw, x.shape)
        own = jax.vmap(jax.random.uniform)(jax.random.split(KEY, len(x)))
        return opaque(x * own[:, None]) * jax.random.bernoulli(KEY, 0.5, x.shape) + table.sum()

    def loss_fn(w, x):
        y = row_wise(noisy)(x @ w, jax.random.PRNGKey(1), table + 0)
        return y.mean(), y

    assert_split(loss_fn, W, X, length=length, has_aux=True)


@pytest.mark.parametrize("inner", [jnp.positive, opaque])
def test_a_derivative_that_clips_sees_the_loss_s_scale(inner):
    def loss_fn(w, x):
        return row_wise(lambda x: clipped(inner(w * x)))(x).mean()

    assert joins(loss_fn, 1.0, jnp.ones(8)) == set()
    split = sub_batched(loss_fn, num_sub_batches=4)
    found = jax.grad(lambda w: 6 * split(w, jnp.ones(8)))(1.0)
    close(found, 2 * inner(jnp.ones(())))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.checkpoint], ids=["bare", "deep"])
def test_a_weight_s_gradient_is_clipped_once(wrap):
    def loss_fn(w, x):
        return row_wise(wrap(lambda x: opaque(x) @ clipped(w)))(x).sum()

    assert_same(loss_fn, W, X)


def test_an_array_that_meets_the_rows_only_later_is_made_smaller_too():
    def loss_fn(w, x, by_token):
        return (row_wise(opaque)(x @ w).ravel() * by_token).mean()

    assert joins(loss_fn, W, X, X.ravel()) == set()


def test_a_total_that_it_does_not_differentiate_gets_no_cotangent():
    function = row_wise(lambda h, scale: opaque(h) * lax.stop_gradient(scale))

    def loss_fn(w, x):
        return function(w * x, jnp.sqrt(w * x).mean()).mean()

    assert_split(loss_fn, jnp.ones(6), jnp.abs(X).at[5, 0].set(0))


def test_a_key_is_not_used_up_by_the_mark():
    noisy = row_wise(lambda x, key: opaque(x * jax.random.normal(key, x.shape)))
    with jax.debug_key_reuse(True):
        split = sub_batched(lambda w, x, key: noisy(x @ w, key).mean(), num_sub_batches=4)
        assert np.isfinite(jax.jit(split)(W, X, jax.random.key(0)))


def test_in_a_shard_map_that_checks_replication():
    mapped = shard_map(row_wise(jnp.sin), mesh=mesh((2,), "x"), in_specs=P("x"), out_specs=P("x"))
    assert_split(lambda w, x: mapped(x @ w).sum(), W, X, length=2)


def test_batch_argnums_must_name_arguments():
    with pytest.raises(ValueError, match="batch_argnums=1 is not valid"):
        row_wise(opaque, batch_argnums=1)(X)


def test_a_gradient_inside_the_loss():
    def loss_fn(w, x):
        energy = row_wise(lambda x: jnp.tanh(opaque(x @ w)))
        return jnp.square(jax.grad(lambda x: energy(x).sum())(x)).mean()

    assert_same(loss_fn, W, X)


def test_an_io_callback_sees_pieces_and_a_print_the_whole_batch():
    rows, printed = [], []

    @row_wise
    def logged(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        y = io_callback(lambda x: rows.append(len(x)) or np.sin(x), like, x)
        jax.debug.callback(printed.append, y.sum())
        return y

    split = sub_batched(lambda w, x: jnp.square(logged(x) @ w).mean(), num_sub_batches=4)
    close(jax.block_until_ready(split(W, X)), jnp.square(jnp.sin(X) @ W).mean(), 1e-5)
    jax.effects_barrier()
    assert set(rows) == {2}
    close(printed, [jnp.sin(X).sum()], 1e-5)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="This JAX has no references.")
@pytest.mark.parametrize("has_total", [False, True])
def test_what_passes_through_a_reference_is_not_lost(has_total):
    @row_wise
    def doubled(x):
        reference = jax.new_ref(jnp.zeros_like(x))
        reference[...] = x
        reference[...] += x
        return reference[...], reference[...].sum() if has_total else 1

    def loss_fn(w, x):
        y, total = doubled(x)
        return jnp.square(y @ w).mean() * total

    (assert_same if has_total else assert_split)(loss_fn, W, X)


def test_a_checkpoint_that_also_gives_a_total_does_not_count_as_whole():
    def loss_fn(w, x):
        y, size = row_wise(jax.checkpoint(lambda h: (opaque(opaque(opaque(h))), h.sum())))(x @ w)
        return y.mean() + size

    assert plan_of(loss_fn, W, X).memory.whole_share < 0.2
    assert_split(loss_fn, W, X)


def test_in_a_jit_that_was_traced_before_and_in_a_shard_map():
    layer = row_wise(lambda w, x: opaque(x @ w))
    specs = {"in_specs": (P(), P("x")), "out_specs": P("x")}
    mapped = shard_map(layer, mesh=mesh((2,), "x"), **specs, **UNCHECKED)
    loss_fn = jax.jit(lambda w, x: jnp.sin(mapped(w, layer(w, x))).mean())
    jax.eval_shape(loss_fn, W, X)
    assert joins(loss_fn, W, X, length=2) == set()
    assert_split(loss_fn, W, X)


@pytest.mark.skipif(not NEW_JAX, reason="Pallas cannot interpret this on JAX 0.4.26.")
def test_around_a_kernel_unless_it_draws():
    from jax.experimental import pallas

    def run(kernel, x, *others):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, like, interpret=True)(x, *others)

    def times(x, factor, out):
        out[...] = factor[0] * x[...]

    def dropout(x, seed, out):
        out[...] = x[...] * jax.random.bernoulli(jax.random.key(seed[0]), 0.5, x.shape)

    two = np.array([2], np.int32)
    doubled = jax.custom_vjp(lambda x: run(times, x, two))
    doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g),))
    assert_split(lambda w, x: jnp.sin(row_wise(doubled)(x @ w)).mean(), W, X)
    dropped = row_wise(lambda x: run(dropout, x, two))
    assert "the same numbers" in obstacle(lambda w, x: (dropped(x) @ w).mean(), W, X)

    def mean(x, out, rows):
        out[...] = x[...] / rows

    averaged = row_wise(lambda x: run(functools.partial(mean, rows=len(x)), x))
    assert "the number of rows" in obstacle(lambda w, x: (averaged(x) @ w).mean(), W, X)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        def inner(x):
            h = nn.Dropout(0.5, deterministic=False)(nn.Dense(6)(x))
            self.sow("losses", "size", jnp.square(h).mean())
            return opaque(h)

        return self.head(row_wise(inner)(x))

    @row_wise
    def head(self, x):
        return opaque(nn.Dense(6)(x))


def test_above_linen_s_compact():
    class Layer(nn.Module):
        @row_wise
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(x)

    assert list(jax.eval_shape(Layer().init, KEY, X)["params"]) == ["Dense_0"]


@ONE_ROW_AND_TWO
def test_in_linen_with_new_weights_dropout_and_a_sown_loss(length):
    def loss_fn(params, x):
        y, sown = Block().apply({"params": params}, x, rngs={"dropout": KEY}, mutable="losses")
        (size,) = sown["losses"]["size"]
        return (y * x).mean() + size

    params = jax.jit(Block().init)({"params": KEY, "dropout": KEY}, X)["params"]
    assert sorted(params) == ["Dense_0", "Dense_1"]
    assert_split(loss_fn, params, X, length=length)


@pytest.mark.skipif(not NEW_JAX, reason="The core environment runs this.")
@pytest.mark.parametrize(("form", "length"), [("method", 8), ("closure", 4)])
def test_in_nnx_with_dropout_and_a_sown_loss(form, length):
    from flax import nnx

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(6, 6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.size = nnx.Intermediate(jnp.zeros(()))

        def __call__(self, x):
            h = self.dropout(self.linear(x))
            self.size[...] = jnp.square(h).mean()
            return opaque(h)

        marked = row_wise(__call__)

    def loss_fn(layer, x):
        y = layer.marked(x) if form == "method" else row_wise(lambda x: layer(x))(x)
        return (y * x).mean() + layer.size[...]

    def two_steps(function):
        layer, step = Layer(nnx.Rngs(0)), nnx.jit(nnx.value_and_grad(function))
        return [(*step(layer, X), layer.size[...]) for _ in range(2)]

    assert joins(loss_fn, Layer(nnx.Rngs(0)), X, length=length) == set()
    found, wanted = two_steps(sub_batched(loss_fn, num_sub_batches=length)), two_steps(loss_fn)
    assert distance(found, wanted) < 1e-5
    assert found[0][0] != found[1][0]
