"""A way to call each primitive of the rule table, on operands of the shape (8, 4, 4).

A primitive without parameters needs no entry: `call_of` finds out what it takes.
"""

import functools
import importlib
import inspect
import itertools
import pathlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import operations
from helpers import NEW_JAX, UNCHECKED, equations, explicit_mesh, mesh, shard_map
from jax import lax
from jax._src.core import Primitive
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from paxclip.optimizers._base import versions

SHAPE = (8, 4, 4)
_NOT_FOR_LOSSES = re.compile("jax2tf|mosaic|thunky|pallas/(?!pallas_call|mpmd)")
"""Those need other packages, or stand only inside a kernel."""


def _modules():
    """All of JAX's that may define a primitive, whether or not `import jax` loads them."""
    root = pathlib.Path(jax.__file__).parents[1]
    for file in sorted(root.glob("jax/**/*.py")):
        path = file.relative_to(root).with_suffix("").as_posix()
        if not _NOT_FOR_LOSSES.search(path) and re.search(rb"_p\b.* = ", file.read_bytes()):
            yield importlib.import_module(path.replace("/", "."))


PRIMITIVES = {
    versions.name_of(types.SimpleNamespace(primitive=value, params={"axes": ()})): value
    for module in _modules()
    for value in list(vars(module).values())
    if isinstance(value, Primitive)
}
"""Those of the running JAX."""
KEY = jax.random.key(0)


def integers(x):
    return jnp.uint32(jnp.abs(x) * 9)


def complexes(x):
    return lax.complex(x, x * x)


def positions(x):
    return jnp.int32(integers(x) % 4)


def keys(x):
    return jax.random.wrap_key_data(jnp.stack([integers(x)] * 2, -1))


def for_each(function, x):
    return functools.reduce(lambda inner, _: jax.vmap(inner), x.shape, function)(x)


def definite(x):
    return x @ x.swapaxes(1, 2) + 9 * np.eye(4, dtype=np.float32)


def pooled(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 2, 1), (1, 1, 1), "SAME")


def largest_of_two(x):
    return pooled(x, -np.inf, lax.max)


def written(method):
    def call(x, at, new):
        def in_row(row, at, new):
            return getattr(row.at[at], method)(new)

        at, new = (jnp.broadcast_to(y, SHAPE) for y in (positions(at), new))
        return jax.vmap(in_row)(x, at[:, 0, 0], new[:, 0])

    return call


def on_two_devices(function, out_spec=P("x"), **options):  # noqa: B008
    """The devices share the rows."""
    options = {"mesh": mesh((2,), ("x",)), "in_specs": P("x"), "out_specs": out_spec} | options
    return lambda x: shard_map(function, **options)(x)


def without_types(function):
    return on_two_devices(function, **{"check_vma": False} if NEW_JAX else UNCHECKED)


def resharded(x):
    """The second result gives the program its two devices, which an abstract mesh does not."""
    placed = CALLS["sharding_constraint"](x)
    with jax.sharding.use_abstract_mesh(explicit_mesh((2,), ("x",)).abstract_mesh):
        return jax.sharding.reshard(jax.sharding.reshard(x, P(None, "x")), P()), placed


def with_layout(x):
    from jax.experimental import layout

    return layout.with_layout_constraint(x, layout.Layout((2, 1, 0)))


def high_level(x):
    with jax._src.config.custom_vjp3(True):
        return operations.clipped(x)


custom_product = operations.with_vjp(
    jnp.multiply, lambda x, y, g: jax.vjp(jnp.multiply, x, y)[1](g)
)


def hashed(key, counter):
    key, counter = integers(key), jnp.broadcast_to(integers(counter), SHAPE)
    return versions.threefry(key, key + 1, counter, counter + 1)


def hashed_by(name, count):
    return lambda x: PRIMITIVES[name].bind(*(integers(x) + np.uint32(n) for n in range(count)))


def factors(x):
    return PRIMITIVES["geqrf"].bind(definite(x))


def squares_around(x, mask):
    return jnp.square((x - x.mean()) * mask).sum()


CALLS = {
    "all_gather": without_types(lambda x: lax.all_gather(x, "x", axis=1)),
    "all_gather_invariant": on_two_devices(
        lambda x: lax.all_gather(x, "x", tiled=True, to="invarying"), P()
    ),
    "all_to_all": without_types(lambda x: lax.all_to_all(x, "x", 1, 2, tiled=True)),
    "approx_top_k": lambda x: lax.approx_max_k(x, 2),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(2),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x, (2, *SHAPE), (1, 2, 3)),
    "call_hi_primitive": high_level,
    "cholesky": lambda x: lax.linalg.cholesky(definite(x)),
    "compute_on": lambda x, y: operations.on_host(jnp.subtract)(x, y),
    "concatenate": lambda x, y: (lax.concatenate([x, y], 1), lax.concatenate([x, y], 0)),
    "cond": lambda x, y: lax.cond(KEY == KEY, jnp.subtract, jnp.add, x, y),
    "conj": lambda x: lax.conj(complexes(x)),
    "conv_general_dilated": lambda x: lax.conv(x, operations.X[:3, :, :2], (1,), "SAME"),
    "convert_element_type": lambda x: x.astype(jnp.float16),
    "custom_jvp_call": lambda x, y: jnp.logaddexp(x, y),
    "custom_linear_solve": lambda x: jnp.linalg.solve(definite(x), x),
    "custom_vjp_call": lambda x, y: custom_product(x, y),
    "device_put": lambda x: jax.device_put(x, NamedSharding(mesh((2,), "x"), P("x"))),
    "dot_general": lambda x, y: lax.dot_general(x, y, (((2,), (1,)), ((0,), (0,)))),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (1, jnp.int32(1), 0), (8, 2, 4)),
    "dynamic_update_slice": lambda x, y: lax.dynamic_update_slice(x, y[:8, :1], (0, 1, 0)),
    "eig": lambda x: jnp.linalg.eigvals(definite(x)),
    "eigh": lambda x: jnp.linalg.eigvalsh(definite(x)),
    "exponentials_around": lambda x: jax.nn.logsumexp(x, 0),
    "fft": lambda x: jnp.fft.fft2(x),
    "gather": lambda x, at: jnp.take_along_axis(x, positions(at), 1),
    "geqp3": lambda x: PRIMITIVES["geqp3"].bind(x, positions(x[:, 0]) * 0, use_magma=None),
    "geqrf": factors,
    "hessenberg": lambda x: lax.linalg.hessenberg(definite(x)),
    "householder_product": lambda x: lax.linalg.householder_product(*factors(x)),
    "integer_pow": lambda x: x**3,
    "iota": lambda x: x + lax.broadcasted_iota(x.dtype, SHAPE, 0),
    "is_finite": lambda x: lax.is_finite(jnp.log(x)),
    "layout_constraint": with_layout,
    "lu": lambda x: lax.linalg.lu(definite(x)),
    "lu_pivots_to_permutation": lambda x: lax.linalg.lu_pivots_to_permutation(positions(x), 4),
    "mulhi": lambda x, y: lax.mulhi(integers(x) << 20, integers(y) << 20),
    "name": lambda x: checkpoint_name(x, "saved"),
    "optimization_barrier": lambda x, y: PRIMITIVES["optimization_barrier"].bind(x, y),
    "ormqr": lambda x: lax.linalg.ormqr(*factors(x), x),
    "pad": lambda x: lax.pad(x, x.max(), [(4, 0, 0), (1, -1, 1), (0, 0, 0)]),
    "philox2x32": hashed_by("philox2x32", 3),
    "philox4x32": hashed_by("philox4x32", 6),
    "pmax": without_types(lambda x: lax.pmax(x, "x")),
    "pmin": without_types(lambda x: lax.pmin(x, "x")),
    "polygamma": lambda m, x: lax.polygamma(jnp.floor(m * m), x),
    "polynomial": lambda x, y, z: lax.polynomial(x, [y, z, 2.0]),
    "ppermute": without_types(lambda x: lax.ppermute(x, "x", [(0, 1), (1, 0)])),
    "psum": without_types(lambda x: lax.psum(x, "x")),
    "psum2": on_two_devices(lambda x: lax.psum(x, "x"), P()),
    "psum_invariant": on_two_devices(lambda x: lax.psum(x, "x"), P()),
    "pvary": on_two_devices(lambda x: x * lax.psum(x, "x")),
    "qr": lambda x: jnp.linalg.qr(definite(x)),
    "random_bits": lambda x: integers(x) ^ jax.random.bits(KEY, SHAPE),
    "random_clone": lambda x: jax.random.key_data(jax.random.clone(keys(x))),
    "random_fold_in": lambda x, y: jax.random.key_data(
        PRIMITIVES["random_fold_in"].bind(keys(x), integers(y))
    ),
    "random_gamma": lambda x, a: jax.vmap(jax.random.gamma)(keys(x)[:, 0, 0], jnp.abs(a)),
    "random_gamma_grad": lambda a, x: PRIMITIVES["random_gamma_grad"].bind(jnp.abs(a), jnp.abs(x)),
    "random_poisson": lambda x: jax.random.poisson(KEY, 9 * x * x),
    "random_seed": lambda x: jax.random.key_data(for_each(jax.random.key, integers(x))),
    "random_split": lambda x: jax.random.key_data(for_each(jax.random.split, keys(x))),
    "random_unwrap": lambda x: jax.random.key_data(keys(x)),
    "random_wrap": lambda x: jax.random.key_data(keys(x)),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (1,)),
    "reduce_and": lambda x: ((x > -2).all(0), (x > -2).all(1)),
    "reduce_max": lambda x: (x.max(0), x.max(1), integers(x).max(0)),
    "reduce_min": lambda x: (x.min(0), x.min(1), integers(x).min(0)),
    "reduce_or": lambda x: ((x > 2).any(0), (x > 2).any(1)),
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 2),
    "reduce_prod": lambda x: (x.prod(0), x.prod(1)),
    "reduce_scatter": without_types(
        lambda x: lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True)
    ),
    "reduce_sum": lambda x: (x.sum(0), x.sum(1)),
    "reduce_window": lambda x: pooled(x, 1.0, lambda a, b: a * b),
    "reduce_window_max": largest_of_two,
    "reduce_window_min": lambda x: pooled(x, np.inf, lax.min),
    "reduce_window_sum": lambda x: pooled(x, 0.0, lax.add),
    "reduce_xor": lambda x: lax.reduce(x > 0, False, lax.bitwise_xor, (1,)),
    "regularized_incomplete_beta": lambda a, b, x: lax.betainc(a * a, b * b, jnp.abs(x) / 3),
    "remat2": lambda x, y: jax.checkpoint(jnp.subtract)(x, y),
    "reshape": lambda x: (x.reshape(32, 4), lax.reshape(x, (4, 32), (1, 0, 2))),
    "reshard": resharded,
    "rev": lambda x: lax.rev(x, (1, 2)),
    "row_wise": lambda x: operations.kernel(operations.W[:4, :4])(x),
    "row_wise_piece": lambda x: operations.kernel(operations.W[:4, :4])(x),
    "scaled_dot": lambda x: lax.scaled_dot(x, x, lhs_scale=x[..., ::2], rhs_scale=x[:, ::2]),
    "scaled_matmul_wrapper": lambda x: operations.scaled(x, x, 2),
    "scan": lambda x, y: lax.scan(lambda h, w: (h * w + y, h), x, np.arange(3.0)),
    "scatter": written("set"),
    "scatter-add": written("add"),
    "scatter-max": written("max"),
    "scatter-min": written("min"),
    "scatter-mul": written("multiply"),
    "scatter-sub": written("subtract"),
    "schur": lambda x: lax.linalg.schur(definite(x)),
    "select_and_gather_add": lambda x, y: jax.jvp(largest_of_two, [x], [y])[1],
    "select_and_scatter_add": lambda x, y: jax.vjp(largest_of_two, x)[1](y),
    "select_n": lambda which, x, y: lax.select_n(which > 0, x, y),
    "shard_map": without_types(jnp.sin),
    "sharding_constraint": lambda x: lax.with_sharding_constraint(
        x, NamedSharding(mesh((2,), "x"), P("x"))
    ),
    "slice": lambda x: lax.slice(x, (4, 1, 0), (8, 4, 4), (1, 2, 1)),
    "sort": lambda x, y: lax.sort((x, y), 1),
    "split": lambda x: (lax.split(x, (1, 3), 1), lax.split(x, (4, 4))),
    "squares_around": squares_around,
    "squeeze": lambda x: lax.squeeze(x[:, :1], (1,)),
    "stack": lambda x, y: jnp.stack([x, y]),
    "svd": lambda x: jnp.linalg.svd(x, compute_uv=False),
    "symmetric_product": lambda x: lax.linalg.symmetric_product(x, definite(x), beta=1.0),
    "threefry2x32": hashed,
    "threefry4x32": hashed_by("threefry4x32", 8),
    "tile": lambda x: jnp.tile(x, (2, 1, 2)),
    "top_k": lambda x: lax.top_k(x, 2),
    "transpose": lambda x: x.transpose(1, 2, 0),
    "triangular_solve": lambda x: lax.linalg.triangular_solve(definite(x), x, left_side=True),
    "tridiagonal": lambda x: lax.linalg.tridiagonal(definite(x)),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(
        x[..., 0].at[:, 0].set(0), 9 + x[..., 1], x[..., 2].at[:, -1].set(0), x
    ),
    "unstack": lambda x: jnp.unstack(x, axis=1),
    "while": lambda x, y: lax.while_loop(
        lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, carry[1] * y), (0, x)
    )[1],
    "xla_metadata_call": lambda x, y: operations.with_metadata(jnp.subtract)(x, y),
    "xla_metadata_value": lambda x: jax.experimental.xla_metadata.set_xla_metadata(x, group="one"),
} | {
    name: lambda x, name=name: getattr(lax, name)(x, 1, reverse=True)
    for name in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
}


def arity(call):
    return sum(x.default is x.empty for x in inspect.signature(call).parameters.values())


def traced(call, shapes):
    """The names of the primitives in a call, or `None` if JAX does not take such operands."""
    try:
        operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        program = jax.make_jaxpr(call, return_shape=True)(*operands)[0]
    except (TypeError, ValueError, IndexError, AssertionError):
        return None
    return {versions.name_of(equation) for equation in equations(program)}


def call_of(name):
    """A function of float arrays that uses the primitive, and how many it takes."""
    if name in CALLS:
        return CALLS[name], arity(CALLS[name])
    functions = [getattr(lax, name, None), PRIMITIVES[name].bind]
    casts = (lambda x: x, integers, complexes)
    for function, cast, count in itertools.product(filter(None, functions), casts, (1, 2, 3)):

        def call(*operands, function=function, cast=cast):
            return function(*map(cast, operands))

        if name in (traced(call, [SHAPE] * count) or ()):
            return call, count
    raise LookupError(f"There is no way to call {name}: add one to CALLS.")
