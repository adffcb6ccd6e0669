"""For each rule of the splitter, functions that need it. Each maps (16, 4, 6) to any array."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from helpers import NEW_JAX, mesh, shard_map
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.ode import odeint
from jax.scipy import special
from jax.scipy.sparse.linalg import cg
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import integers, normal

from paxclip import optimizers

X = normal(0, 16, 4, 6)
W, KERNEL = normal(1, 6, 6) / 2, normal(2, 3, 6, 6) / 3
IDS = integers(3, 4, 16)
KEY = jax.random.key(4)


def ids(x, high=4):
    """Positions that come from the data."""
    return jnp.int32(jnp.abs(lax.stop_gradient(x[:, 0, 0])) * 37) % high


def convolved(x, kernel=KERNEL, **options):
    return lax.conv_general_dilated(
        x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


def layers(step, x, **options):
    return lax.scan(step, x, KERNEL, **options)


def on_mesh(function, specs, out_specs=None, shape=(2, 2)):
    options = {"in_specs": specs, "out_specs": specs if out_specs is None else out_specs}
    return lambda x: shard_map(function, mesh=mesh(shape, tuple("xyz"[: len(shape)])), **options)(x)


def with_vjp(function, backward):
    """`backward` takes the arguments and then the cotangent."""
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: backward(*xs, g))
    return custom


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (rounded(*xs), 3 * ts[0] * jnp.cos(xs[0])))


@jax.custom_jvp
def centred_slope(x):
    return x


centred_slope.defjvp(lambda xs, ts: (xs[0], ts[0] - ts[0].mean(0)))


@jax.custom_jvp
def _softmax(x):
    """It has the name of JAX's own, and another derivative."""
    return jnp.exp(x) / jnp.exp(x).sum(0)


_softmax.defjvp(lambda xs, ts: (_softmax(*xs), ts[0]))
product = with_vjp(
    lambda x, w: x @ w, lambda x, w, g: (2 * g @ w.T, 3 * jnp.einsum("bti,btj->ij", x, g))
)
fused_loss = with_vjp(
    lambda x, w: jnp.square(x @ w).mean(),
    lambda x, w, g: (g * x @ w @ w.T, g * jnp.einsum("bti,btj->ij", x, x @ w)),
)
clipped = with_vjp(lambda x: x, lambda _, g: (jnp.clip(g, -0.05, 0.05),))
normalized = with_vjp(lambda x: x, lambda _, g: (g / jnp.linalg.norm(g),))
decayed = with_vjp(
    lambda x, w: x @ w, lambda x, w, g: (g @ w.T, jnp.einsum("bti,btj->ij", x, g) + w)
)


def weights(x):
    """A whole array that has a derivative."""
    return W * (1 + x.mean() / 9)


def called_back(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), lax.stop_gradient(x))


def kernel(w):
    return optimizers.row_wise(lambda x: x @ w * called_back(x))


def until_small(row):
    return lax.while_loop(lambda r: jnp.abs(r).max() > 0.3, lambda r: r / 2, row)


def drawn(function, *args, **options):
    return lambda x: x * function(KEY, *args, shape=x.shape, **options)


def pooled(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 2, 1), (1, 2, 1), "VALID")


def gram(x):
    return x @ x.swapaxes(1, 2) + 3 * jnp.eye(4)


def with_own_kernels(x, kernel=KERNEL, **options):
    """Each row is convolved with a kernel that it makes."""
    return jax.vmap(lambda row: convolved(row[None], kernel * row[0], **options)[0])(x)


def solved(matvec, solve, x, transposed=None):
    transposed = transposed or solve
    return lax.custom_linear_solve(matvec, x, lambda _, b: solve(b), lambda _, b: transposed(b))


def by_cg(row, **options):
    return cg(lambda v: v * (1 + row[1] ** 2) + 0.1 * v.sum(), row[0], **options)[0]


def with_lean_forward(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(
        lambda x: (function(x), jnp.cos(function(x))), lambda r, g: (r * g,), optimize_remat=True
    )
    return custom


def scaled(a, b, block):
    """The product over the last dimensions, with one scale for each block of terms."""
    scales = [jnp.exp(y[..., ::block] / 4) for y in (a, b)]
    return jax.nn.scaled_matmul(*lax.stop_gradient((a, b, *scales)))


def rows_last(x):
    return x.reshape(1, 64, 6).swapaxes(1, 2)


def on_host(function):
    from jax.experimental.compute_on import compute_on

    space = jax.memory.Space.Device
    return compute_on(function, compute_type="device_host", out_memory_spaces=space)


def with_metadata(function):
    from jax.experimental.xla_metadata import xla_metadata_call

    return xla_metadata_call(function, group="one")


SPLIT = {
    "elementwise": lambda x: jnp.where(x > 0, special.erf(x), x**2) + special.gammaln(2 + x * x),
    "broadcasting": lambda x: x * x[:, :1] + W[0],
    "bitcast": lambda x: x * lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint8)[..., 3],
    "name": lambda x: checkpoint_name(x, "saved"),
    "constraint": lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh((2,), "x"), P("x"))),
    "device_put": lambda x: jax.device_put(x, NamedSharding(mesh((2,), "x"), P("x"))),
    "broadcast": lambda x: jnp.broadcast_to(x[None, :, None], (2, 16, 3, 4, 6)),
    "iota along the rows": lambda x: x * jnp.arange(16.0)[:, None, None],
    "iota across them": lambda x: x * lax.broadcasted_iota(jnp.float32, x.shape, 1),
    "a constant with rows": lambda x: x * np.linspace(0, 1, 16, dtype="float32")[:, None, None],
    "reshape": lambda x: jnp.sin(x.reshape(64, 6) @ W).reshape(8, 2, 24).cumsum(1),
    "time first": lambda x: jnp.sin(x.swapaxes(0, 1).reshape(64, 6) @ W).reshape(4, 16, 6),
    "reshape in another order": lambda x: lax.reshape(x, (4, 96), (1, 0, 2)),
    "a whole reshape": lambda x: x * jnp.arange(384.0).reshape(x.shape) / 99,
    "squeeze": lambda x: x[None][0, :, 1],
    "stack": lambda x: jnp.stack([x, 2 * x]) * jnp.stack(list(x.swapaxes(0, 1))[::-1], 1),
    "concatenate": lambda x: jnp.concatenate([x, x**2], 1),
    "concatenate rows": lambda x: jnp.concatenate([x, x[:8] ** 2, X[:4]]),
    "tile": lambda x: jnp.tile(x, (2, 1, 2)),
    "repeat": lambda x: jnp.repeat(x, 3, 0),
    "split": lambda x: jnp.subtract(*jnp.split(x, 2)) * jnp.split(x, [1], 1)[0][:8],
    "slice": lambda x: x[4:12, 1:] * x[8:, :3],
    "strided slice": lambda x: (
        x[1::2] * x[::2] * lax.slice_in_dim(jnp.arange(16.0), 1, 16, 2)[:, None, None]
    ),
    "pad": lambda x: lax.pad(x, W[0, 0], [(4, -8, 0), (1, 0, 1), (0, 0, 0)]),
    "reverse": lambda x: x[:, ::-1],
    "sum": lambda x: x.sum(1) * x.sum((0, 1)),
    "maximum": lambda x: x.max(1) * x.max(0)[0] * x.min(),
    "tied maxima": lambda x: (x - lax.stop_gradient(x) + (jnp.arange(16) < 6)[:, None, None]).max(
        0
    ),
    "product": lambda x: (1 + x / 9).prod(0) * x.prod(1)[:, None],
    "any and all": lambda x: (
        x * (x > 1).any(0) * (x > -2).all(0) * ids(x, 9).max() * (1 + ids(x).min())
    ),
    "searchsorted": lambda x: jnp.interp(x, jnp.linspace(-4, 4, 6), W[0]),
    "argmax": lambda x: x[:, 0] * x.argmax(1) * x.argmin(2)[:, :1],
    "sort": lambda x: jnp.sort(x, 1)[..., :2] * lax.top_k(x, 2)[0] + x.cumsum(2)[..., :2],
    "pooling": lambda x: (
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME")
        * lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "SAME")
    ),
    "matrix product": lambda x: jnp.einsum("bti,ij,bsj->tbs", x, W, x),
    "product over rows": lambda x: jnp.einsum("bti,btj->ij", x, jnp.sin(x)),
    "convolution": lambda x: convolved(x) * convolved(x, KERNEL[:, :1], feature_group_count=6),
    "a kernel's gradient": lambda x: jax.grad(lambda k: jnp.sin(convolved(x, k)).sum())(KERNEL),
    "convolutions with each row's kernel": lambda x: (
        with_own_kernels(x) * with_own_kernels(x, KERNEL[:, :2], feature_group_count=3)
    ),
    "each row's kernel on one image": lambda x: jax.vmap(
        lambda row: convolved(X[:2], KERNEL[:, :2] * row[0], feature_group_count=3)
    )(x),
    "convolutions in groups of images": lambda x: jax.vmap(
        lambda row: (
            convolved(row[:, None], KERNEL * row[0], batch_group_count=2)
            * convolved(row[:, None], batch_group_count=2)
        )
    )(x),
    "a depthwise kernel's gradient": lambda x: jax.grad(
        lambda k: jnp.sin(convolved(x, k, feature_group_count=6)).sum()
    )(KERNEL[:, :1]),
    "triangular solves with one matrix": lambda x: jax.vmap(
        lambda row: (
            lax.linalg.triangular_solve(weights(x) + 3 * jnp.eye(6), row)
            * lax.linalg.triangular_solve(gram(X)[0], row, left_side=True)
        )
    )(x),
    "solves": lambda x: jnp.linalg.solve(gram(x), x) * jnp.linalg.inv(gram(x))[..., :1],
    "solves with one matrix": lambda x: jax.vmap(jnp.linalg.solve, (None, 0))(
        weights(x) + 3 * jnp.eye(6), x[:, 0]
    ),
    "solves with one right-hand side": lambda x: jax.vmap(jnp.linalg.solve, (0, None))(
        gram(x), W[0, :4]
    ),
    "determinants": lambda x: jnp.linalg.slogdet(gram(x))[1] + jnp.linalg.det(gram(x) / 9),
    "conjugate gradients": lambda x: jax.vmap(by_cg)(x) * jax.vmap(lambda r: by_cg(r, atol=0.3))(x),
    "odeint": lambda x: jax.vmap(
        lambda y: odeint(lambda y, t, w: jnp.tanh(y @ w), y, jnp.arange(2.0), weights(x), rtol=1e-3)
    )(x[:, 0]),
    "the normal distribution": lambda x: special.ndtr(x) * special.ndtri(jax.nn.sigmoid(x)),
    "softmax over the rows": lambda x: (
        jax.nn.softmax(x, 0) * 9 + jax.nn.logsumexp(x, (0, 1)) * jax.nn.log_softmax(x, 0) / 9
    ),
    "linear algebra": lambda x: jax.scipy.linalg.solve_triangular(
        jnp.linalg.cholesky(gram(x)), x, lower=True
    ),
    "decompositions": lambda x: (
        jnp.linalg.eigvalsh(gram(x)) * jnp.linalg.svd(x, compute_uv=False) / 99
        + jnp.linalg.qr(gram(x))[1][:, 0] / 9
        + lax.linalg.lu(gram(x) + 30 * jnp.eye(4))[0][:, 3] / 9
    ),
    "pivots": lambda x: x[..., 0] * lax.linalg.lu_pivots_to_permutation(ids(x)[:, None], 4),
    "running maxima": lambda x: (
        lax.cummax(x, 1) * lax.cummin(x, 2) + lax.cumlogsumexp(x, 1) + lax.cumprod(x / 9, 2)
    ),
    "other reductions": lambda x: (
        lax.reduce(x, 0.0, lambda a, b: a + b, (1,))[:, :2]
        * lax.approx_max_k(x[:, 0], 2)[0]
        * lax.reduce(x[:, 0] > 0, False, lax.bitwise_xor, (1,))[:, None]
    ),
    "other pooling": lambda x: (
        pooled(x, jnp.inf, lax.min)
        * pooled(lax.stop_gradient(x), 1.0, lambda a, b: a * b)
        * jax.grad(lambda y: jnp.sin(pooled(y, -jnp.inf, lax.max)).sum())(x)[:, ::2]
        + jax.jvp(lambda y: pooled(y, -jnp.inf, lax.max), [x], [x * x])[1]
    ),
    "other writes": lambda x: (
        x.at[:, IDS[:1] % 4]
        .multiply(W[0], unique_indices=True)
        .at[:, IDS[:2] % 4]
        .min(x[:, :2] / 2)
    ),
    "fft": lambda x: jnp.abs(jnp.fft.rfft(x) + 9),
    "dynamic slice": lambda x: lax.dynamic_slice(x, (IDS[0], IDS[1], 0), (16, 2, 6)),
    "dynamic update": lambda x: lax.dynamic_update_slice(x, x[:, :1] ** 2, (0, IDS[1], 0)),
    "embedding": lambda x: weights(x)[ids(x)],
    "shared positions": lambda x: x[:, IDS[:3]],
    "take_along_axis": lambda x: jnp.take_along_axis(x, ids(x)[:, None, None], 1),
    "own rows": lambda x: x[jnp.arange(16), ids(x)] * X[np.arange(16), ids(x)],
    "a mapped slice": lambda x: jax.vmap(lambda r, n: lax.dynamic_slice_in_dim(r, n, 2))(x, ids(x)),
    "scatter in own rows": lambda x: x.at[jnp.arange(16), ids(x)].set(2 * x[:, 0]),
    "scatter into zeros": lambda x: jnp.zeros((16, 4)).at[jnp.arange(16), ids(x)].add(x[:, 0, 1]),
    "a mapped scatter": lambda x: jax.vmap(lambda r, n: r.at[n].max(r[0] + 0.1))(x, ids(x)),
    "shared scatter": lambda x: x.at[:, IDS[:2]].add(x[:, 2:] ** 2),
    "segment sum": lambda x: jnp.sin(X[:4].at[ids(x)].add(x)),
    "segment maximum": lambda x: x * jax.ops.segment_max(ids(x, 9), ids(x), 4)[:, None].clip(0),
    "uniform": drawn(jax.random.uniform),
    "half precision draws": lambda x: x * jax.random.uniform(KEY, x.shape, jnp.float16),
    "bytes": lambda x: x[:, :3, :3] * jax.random.bits(KEY, (16, 3, 3), jnp.uint8),
    "rows in the middle": lambda x: x * jax.random.normal(KEY, (3, 16, 1, 1)),
    "mapped keys": lambda x: (
        x * jax.vmap(lambda k: jax.random.normal(k, (16, 1, 1)))(jax.random.split(KEY, 3))
    ),
    "keys from the data": lambda x: (
        x
        * jax.vmap(
            lambda n: jax.random.normal(jax.random.split(jax.random.fold_in(KEY, n))[1], (4, 6))
        )(ids(x))
    ),
    "seeds from the data": lambda x: (
        x * jax.vmap(lambda n: jax.random.normal(jax.random.PRNGKey(n), (4, 6)))(ids(x))
    ),
    "scan over layers": lambda x: layers(lambda h, w: (jnp.tanh(h @ w), h[:, 0]), x, reverse=True)[
        1
    ],
    "scan over time": lambda x: lax.scan(
        lambda h, t: (jnp.tanh(h @ W + t),) * 2, jnp.zeros((16, 6)), x.swapaxes(0, 1)
    )[1],
    "scan with a total": lambda x: layers(
        lambda c, w: ((c[0] @ w, c[1] + c[0].mean(0) ** 2), None), (x, X[0])
    )[0][1],
    "scan whose totals feed each other": lambda x: layers(
        lambda h, w: (jnp.sin(h @ w - h.mean(0)), h), x, reverse=True
    )[1],
    "scan of noise": lambda x: (
        x * layers(lambda h, w: (jnp.sin(h @ w), None), jax.random.normal(KEY, x.shape))[0]
    ),
    "map over rows": lambda x: lax.map(lambda row: jnp.tanh(row @ W), x),
    "sum over chunks": lambda x: lax.scan(
        lambda total, c: (total + jnp.sin(c @ W).sum(0), None), X[0], x.reshape(8, 2, 4, 6)
    )[0],
    "while": lambda x: (
        x
        * lax.while_loop(
            lambda c: c[0] < IDS[0] + 2, lambda c: (c[0] + 1, c[1] @ W), (0, lax.stop_gradient(x))
        )[1]
    ),
    "while for each row": lambda x: x * jax.vmap(until_small)(lax.stop_gradient(x)),
    "branch": lambda x: lax.cond(IDS[0] > 9, lambda: jnp.zeros_like(x), lambda: x @ W),
    "branch with totals": lambda x: lax.switch(
        (jnp.abs(x).sum() > 1) * 1, [lambda: x - x.mean(0), lambda: x * x.max(0), lambda: x]
    ),
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "remat": jax.checkpoint(lambda x: jnp.sin(x @ W - x.mean(0))),
    "row_wise": lambda x: kernel(weights(x))(x),
    "a gradient through row_wise": jax.grad(
        lambda x: jnp.sin(optimizers.row_wise(jnp.tanh)(x)).sum()
    ),
    "row_wise in a scan": lambda x: layers(lambda h, w: (kernel(w)(h), None), x)[0],
    "custom_jvp": lambda x: (
        rounded(x) * jax.nn.relu(x) * rounded(jax.random.normal(KEY, x.shape) * weights(x)[0])
    ),
    "custom_vjp": lambda x: product(x, weights(x)),
    "a fused loss": lambda x: fused_loss(x, weights(x)),
    "a clipped cotangent": lambda x: clipped(x) * x.mean(0),
    "shard_map": on_mesh(
        lambda x: jax.nn.relu(x) * lax.psum(x.sum(2, keepdims=True), "y"), P("x", None, "y")
    ),
    "shard_map with a total": on_mesh(lambda x: x * x.mean(0) + lax.pmean(x.mean(), "x"), P("x")),
    "all_gather": on_mesh(
        lambda x: (
            lax.all_gather(x, "y").prod(0) * lax.all_gather(x, "y", axis=2, tiled=True)[..., 2:5]
        ),
        P("x", None, "y"),
    ),
    "rows gathered and scattered": on_mesh(
        lambda x: lax.psum_scatter(jnp.sin(lax.all_gather(x, "x", tiled=True)), "x", tiled=True),
        P("x"),
    ),
    "all_to_all": on_mesh(lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True), P("x"), P(None, "x")),
    "ppermute": on_mesh(lambda x: lax.ppermute(x, "y", [(0, 1), (1, 0)]), P("x", "y")),
}
if NEW_JAX:
    SPLIT |= {
        "unstack": lambda x: jnp.multiply(*jnp.unstack(x, axis=1)[:2]),
        "subtracted writes": lambda x: x.at[:, IDS[:2] % 4].subtract(x[:, :2] ** 2),
        "shards' extremes": on_mesh(
            lambda x: x * lax.pmax(lax.stop_gradient(x), "y") + lax.pmin(lax.stop_gradient(x), "y"),
            P("x", "y"),
        ),
        "barrier": lambda x: jnp.multiply(*lax.optimization_barrier((x, W[0]))),
        "a polynomial": lambda x: lax.polynomial(x / 3, [x[:, :1], weights(x)[0, 0], 0.5]),
        "masked softmax over the rows": lambda x: (
            jax.nn.softmax(x, 0, where=(X > 0) & (W[0] > 0))
            + jnp.exp(jax.nn.logsumexp(x, 0, where=(X > 0) & (W[0] > 0))) / 9
        ),
        "softmax with a sub-batch of minus infinity": lambda x: (
            jax.nn.softmax(x + np.float32([0, -np.inf, -200, 0] * 4)[:, None, None], 0)
            * jax.nn.logsumexp(x + np.float32([-np.inf, -200, 2, 0] * 4)[:, None, None], 0)
        ),
        "a mapped softmax over the rows": lambda x: jax.vmap(
            lambda y, mask: jax.nn.softmax(y, 0, where=mask)
        )(x.transpose(2, 0, 1), W[:, :4] > -0.5),
        "softmax over the rows in a scan": lambda x: layers(
            lambda total, w: (total + jax.nn.logsumexp(x @ w, 0), None), X[0]
        )[0],
        "tridiagonal solves": lambda x: lax.linalg.tridiagonal_solve(
            x[..., 0].at[:, 0].set(0), 9 + x[..., 1], x[..., 2].at[:, -1].set(0), x
        ),
        "poisson": lambda x: x * jax.random.poisson(KEY, 9 * x * x) / 9,
        "poisson with rows last": lambda x: x * jax.random.poisson(KEY, 3.0, (4, 16)).T[..., None],
        "poisson with each row's key": lambda x: (
            x * jax.vmap(jax.random.poisson)(jax.random.split(KEY, 16), x * x)
        ),
        "scaled products": lambda x: x[..., :4] * scaled(x, x, 3),
        "scaled products with one matrix": lambda x: (
            x * scaled(x.reshape(1, 64, 6), W[None], 2).reshape(x.shape)
        ),
        "a scaled product over rows": lambda x: x @ scaled(rows_last(x), rows_last(x), 4)[0] / 99,
        "a lean forward rule": with_lean_forward(jnp.sin),
        "metadata": with_metadata(lambda x: jnp.sin(x @ W - x.mean(0))),
        "on the host": on_host(lambda x: jnp.sin(x @ W - x.mean(0))),
    }

JOINED = {
    "an unknown primitive": lambda x: x * called_back(x),
    "sorted rows": lambda x: jnp.sort(x, 0),
    "a running sum": lambda x: x.cumsum(0),
    "running maxima of rows": lambda x: (
        lax.cummax(x, 0) * lax.cummin(x, 0) + lax.cumlogsumexp(x, 0) + lax.cumprod(1 + x / 9, 0)
    ),
    "reversed rows": lambda x: x[::-1],
    "neighbours": lambda x: x[1:] * x[:-1],
    "a slice out of turn": lambda x: x[2:10] * x[:8],
    "a transform of the rows": lambda x: jnp.fft.fft(x, axis=0).real,
    "the next row": lambda x: x[np.roll(np.arange(16), 1)],
    "rows exchanged": on_mesh(lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True), P("x")),
    "shards of too few rows": on_mesh(jnp.sin, P(("x", "y", "z")), shape=(2, 2, 2)),
    "one row": lambda x: x[3] * x,
    "odd padding": lambda x: jnp.pad(x, ((1, 3), (0, 0), (0, 0))),
    "all pairs": lambda x: x[:, None] * x,
    "argmax over rows": lambda x: x.mean(0) * x.argmax(0),
    "pooled rows": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME"),
    "a dynamic row": lambda x: lax.dynamic_slice(x, (IDS[1], 0, 0), (4, 4, 6)),
    "other rows": lambda x: x[ids(x, 16)] * x[(jnp.arange(16) + 1) % 16],
    "rows written by the data": lambda x: X.at[ids(x, 16)].max(x),
    "complex maxima of segments": lambda x: (
        x * jnp.zeros(4, "complex64").at[ids(x)].max(ids(x, 9) + 0j).real[:, None]
    ),
    "a gamma draw from one key": lambda x: x * jax.random.gamma(KEY, 1.0 + ids(x))[:, None, None],
    "a carry over rows": lambda x: lax.scan(lambda c, row: (jnp.sin(c + row),) * 2, X[0], x)[1],
    "a sum that is read": lambda x: lax.scan(lambda c, row: (c + row, c), X[0], x)[1],
    "a join in a scan": lambda x: layers(lambda h, w: (h @ w * called_back(h), None), x)[0],
    "while any row goes on": lambda x: x * until_small(lax.stop_gradient(x)),
    "a derivative that mixes rows": centred_slope,
    "a normalized cotangent": normalized,
    "a gradient with a term of its own": lambda x: decayed(x, weights(x)),
    "a weight's clipped gradient": lambda x: x @ clipped(weights(x)),
    "row_wise with a total": lambda x: optimizers.row_wise(lambda y: called_back(y).sum(0))(x) * x,
    "rows as features in groups of two": lambda x: convolved(
        x.transpose(2, 1, 0), normal(5, 3, 8, 2), feature_group_count=2
    ),
    "a convolution along the rows": lambda x: convolved(x.swapaxes(0, 1)),
    "a triangular solve along the rows": lambda x: lax.linalg.triangular_solve(
        normal(5, 16, 16) + 9 * jnp.eye(16), x[:, 0], left_side=True
    ),
    "a solve along the rows": lambda x: jnp.linalg.solve(
        normal(5, 16, 16) + 9 * jnp.eye(16), x[:, 0]
    ),
    "one solver for all rows": lambda x: cg(lambda v: v * (1 + x * x), x, maxiter=2)[0],
    "an operator that mixes rows": lambda x: solved(lambda v: v * x[::-1], lambda b: b / 2, x),
    "a transposed solver that mixes rows": lambda x: solved(
        lambda v: v, lambda b: b, x, lambda b: b - b.mean(0)
    ),
    "an operator with a clipped weight": lambda x: jax.vmap(
        lambda b: solved(lambda v: v * clipped(weights(x))[0], lambda b: b / 2, b)
    )(x),
    "a look-alike of softmax": _softmax,
}
if NEW_JAX:
    JOINED |= {
        "blocks of several sub-batches' rows": lambda x: (
            x @ scaled(rows_last(x), rows_last(x), 32)[0] / 99
        ),
        "logsumexp with weights": lambda x: jax.nn.logsumexp(x, 0, b=jnp.abs(X)),
        "a lean forward rule that mixes rows": with_lean_forward(lambda x: x.cumsum(0)),
        "reversed rows with metadata": with_metadata(lambda x: x[::-1]),
        "reversed rows on the host": on_host(lambda x: x[::-1]),
    }


def as_loss(operation):
    """Gives each element of the result a weight of its own, so that any disorder shows."""

    def loss_fn(w, x):
        y = operation(x * w)
        return jnp.sum(jnp.sin(y) * normal(9, *y.shape)) + 99

    return loss_fn


GAIN = 1 + normal(8, 4, 6) / 9


# These are dear to compile.
WITH_LOOPS = [x for x in SPLIT if re.search("^solves|conjugate|determinants|odeint|poisson", x)]
