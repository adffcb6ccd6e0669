"""`custom_partitioning` and foreign functions, whose declarations prove less than they seem to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, collectives, distance, explicit_mesh, mesh, put
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import normal, plan_of

from paxclip import optimizers
from paxclip.optimizers._split.sizes import dropping, means

pytestmark = pytest.mark.filterwarnings("ignore:paxclip. the result is right")
X, W = normal(0, 16, 4), normal(1, 4, 4)
MESH = mesh((2,), ("data",))
ROWS = NamedSharding(MESH, P("data"))


def partitioned(function, of_shard=None):
    """All declare that the rows pass through. `of_shard` also gets the number of all rows."""

    def partition(_, operands, result):
        def lower(x):
            return of_shard(x, result.shape[0]) if of_shard else function(x)

        return MESH, lower, ROWS, (ROWS,)

    call = custom_partitioning(function)
    if NEW_JAX:
        call.def_partition(partition, sharding_rule="... i -> ... i")
    else:
        call.def_partition(partition, lambda *_: ROWS)
    return call


def running(x):
    return jnp.cumsum(x, 1)


def by_number(x, rows):
    return x * jax.lax.psum_scatter(jnp.arange(rows) / 2, "data", tiled=True)[:, None]


def by_all_rows(x, _):
    return jnp.sin(x) + 0 * jax.lax.psum(x.sum(), "data")


PLAIN = partitioned(running)
SPLIT = {
    "row by row": PLAIN,
    "divided by the rows": partitioned(lambda x: x / len(x), lambda x, rows: x / rows),
    "with a total in a shard alone": partitioned(jnp.sin, by_all_rows),
}
JOINED = {
    "centred": partitioned(
        lambda x: x - x.mean(0), lambda x, _: x - jax.lax.pmean(x.mean(0), "data")
    ),
    "numbered": partitioned(lambda x: x * jnp.arange(len(x))[:, None], by_number),
}


def loss_of(function):
    return lambda w, x: jnp.sin(function(x) @ w).mean()


@pytest.mark.parametrize("name", [*SPLIT, *JOINED])
def test_it_is_split_where_its_function_treats_each_row_by_itself(name):
    assert bool(plan_of(loss_of((SPLIT | JOINED)[name]), W, X).joins()) == (name in JOINED)


@pytest.mark.sample("divided", "with a total")
@pytest.mark.parametrize("name", [*SPLIT, *JOINED])
def test_the_gradient_on_a_mesh_is_the_big_batch_s(name):
    loss = loss_of((SPLIT | JOINED)[name])
    split = jax.jit(jax.grad(optimizers.sub_batched(loss, num_sub_batches=4)))
    wanted = jax.jit(jax.grad(loss))(W, X)
    with MESH:
        assert distance(split(W, put(X, MESH, "data")), wanted) < 1e-5


def test_each_device_keeps_its_rows():
    split = optimizers.sub_batched(loss_of(PLAIN), num_sub_batches=4)
    with MESH:
        text = jax.jit(split).lower(W, put(X, MESH, "data")).compile().as_text()
    assert {name for name, *_ in collectives(text)} == {"all-reduce"}


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no explicit meshes.")
def test_on_an_explicit_mesh():
    loss, devices = loss_of(PLAIN), explicit_mesh((2,), ("data",))
    wanted = jax.jit(jax.grad(loss))(W, X)
    with jax.set_mesh(devices):
        split = jax.jit(jax.grad(optimizers.sub_batched(loss, num_sub_batches=4)))
        assert distance(split(W, put(X, devices, "data")), wanted) < 1e-5


def test_a_sub_batch_may_be_dropped_unless_its_function_counts_the_rows():
    plain, counting = (
        dropping.finished(plan_of(loss_of(SPLIT[name]), W, X))
        for name in ("row by row", "divided by the rows")
    )
    assert plain.obstacle is None
    assert "changes with the number of rows" in counting.obstacle


def in_backward(shift):
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, None), lambda _, g: (shift(g),))
    return lambda w, x: jnp.sin(function(x @ w)).mean()


def in_tangent(shift):
    function = jax.custom_jvp(lambda y: y)
    function.defjvp(lambda ys, tangents: (ys[0], shift(tangents[0])))
    return lambda w, x: jnp.sin(function(x @ w)).mean()


SHIFTS = {
    "rolled": lambda x: x + jnp.roll(x, 4, 0),
    "padded": lambda x: x + jax.lax.pad(x, 0.0, [(4, -4, 0), (0, 0, 0)]),
    "sliced": lambda x: x + jnp.concatenate([x, -x])[4 : 4 + len(x)],
}
HIDDEN = {
    "partitioned": lambda shift: loss_of(partitioned(shift)),
    "backward": in_backward,
    "tangent": in_tangent,
}


@pytest.mark.parametrize("place", HIDDEN)
@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_that_the_plan_does_not_show_is_joined(shift, place):
    """With a sub-batch fewer, or on replicas, the same shift would pair other rows."""
    assert plan_of(HIDDEN[place](SHIFTS[shift]), W, X).joins()


@pytest.mark.parametrize("name", ["row by row", "with a total in a shard alone"])
def test_its_function_shows_whether_a_derivative_is_linear(name):
    function = jax.custom_vjp(lambda y: PLAIN(y))
    function.defvjp(lambda y: (PLAIN(y), None), lambda _, g: (SPLIT[name](g),))
    plan = dropping.finished(plan_of(lambda w, x: jnp.sin(function(x @ w)).mean(), W, X))
    assert plan.obstacle is None
    assert isinstance(means.of(plan), means.OneMean) == (name == "row by row")


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no ffi_call.")
@pytest.mark.parametrize("method", ["sequential", "expand_dims", "broadcast_all"])
def test_a_foreign_function_is_split_only_where_vmap_has_made_a_loop_of_it(method):
    """A call on a matrix looks the same, whether or not `vmap` has added its first dimension."""

    def foreign(x):
        like = jax.ShapeDtypeStruct(x.shape, np.float32)
        return jax.ffi.ffi_call("normalize", like, vmap_method=method)(x)

    assert plan_of(loss_of(foreign), W, X).joins()
    assert bool(plan_of(loss_of(jax.vmap(foreign)), W, X).joins()) == (method != "sequential")
