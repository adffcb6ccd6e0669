"""Helpers for the tests that need no Pax."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip import optimizers
from paxclip.optimizers._norms import summing

NEW_JAX = hasattr(jax, "shard_map")
if NEW_JAX:
    shard_map = jax.shard_map
    UNCHECKED = {}
else:
    from jax.experimental.shard_map import shard_map  # noqa: F401

    UNCHECKED = {"check_rep": False}  # Old JAX cannot check replication through a loop.


def close(actual, expected, rtol=1e-6, atol=0, equal_nan=False):
    if isinstance(expected, list) and not isinstance(actual, list):
        expected = np.array(expected)
    leaves = [jax.tree.leaves(tree) for tree in (actual, expected)]
    for found, wanted in zip(*leaves, strict=True):
        wide = np.complex128 if np.iscomplexobj(found) else np.float64
        np.testing.assert_allclose(np.asarray(found).astype(wide), wanted, rtol, atol, equal_nan)


def same_bits(actual, expected):
    for found, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes())


def flat(tree):
    return np.concatenate([np.asarray(x).astype(np.float64).ravel() for x in jax.tree.leaves(tree)])


def distance(actual, expected):
    """The norm of the difference, as a share of the expected tree's."""
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def anomalies(result):
    """How many of each cause a window's result has counted."""
    metrics = optimizers.metrics(result.state).items()
    return {k.split("/")[-1]: int(v) for k, v in metrics if "anomalies" in k and v}


def assert_no_step(result):
    assert result.weight == 0
    assert not np.any(flat(result.grads))


def feed(tx, gradients, weights=None, losses=None, params=None, state=None, jit=True):
    """Every call's step, which is its negated update, and the last state."""
    gradients = [g if isinstance(g, dict) else jnp.asarray(g, jnp.float32) for g in gradients]
    params = jax.tree.map(jnp.zeros_like, gradients[0]) if params is None else params
    state = tx.init(params) if state is None else state
    update = jax.jit(tx.update) if jit else tx.update
    steps = []
    for index, gradient in enumerate(gradients):
        given = (("loss_weight", weights), ("loss", losses))
        extra = {key: float(values[index]) for key, values in given if values is not None}
        updates, state = update(gradient, state, params, **extra)
        params = optax.apply_updates(params, updates)
        steps.append(jax.tree.map(lambda x: -np.asarray(x), updates))
    return steps, state


def devices(count):
    """Accelerators where there are enough of them, else CPU devices."""
    return (jax.devices() if jax.device_count() >= 8 else jax.devices("cpu"))[:count]


def mesh(shape, names, on=None):
    return Mesh(np.array(on or devices(np.prod(shape))).reshape(shape), names)


def explicit_mesh(shape, names):
    kinds = (jax.sharding.AxisType.Explicit,) * len(shape)
    return jax.make_mesh(shape, names, axis_types=kinds, devices=devices(np.prod(shape)))


def put(value, on, *spec):
    return jax.device_put(jnp.asarray(value, jnp.float32), NamedSharding(on, PartitionSpec(*spec)))


_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def collectives(hlo):
    """(kind, size of the largest array, whether inside a loop) for each collective.

    The loop over a window's attempts does not count, since it turns once without an anomaly.
    """
    found = []
    for line in hlo.splitlines():
        if match := _COLLECTIVE.search(line):
            shapes = re.findall(r"\[([\d,]*)\]", match[1])
            size = max(int(np.prod([int(n) for n in s.split(",") if n])) for s in shapes)
            scopes = re.sub(r"paxclip_attempts\)*/while/body", "", line)
            found.append((match[2], size, "while/body" in scopes))
    return found


def equations(jaxpr, skip=()):
    """All equations of a jaxpr and those nested in it, except under the primitives in `skip`."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for value in () if equation.primitive.name in skip else equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns") or hasattr(inner, "jaxpr"):
                    yield from equations(inner, skip)


def cpu_jaxpr(function, *args):
    """The program of a CPU mesh, without the other platforms' branches."""
    with kernels_for("cpu", devices=8):
        return jax.make_jaxpr(function)(*args)


def count_sums(jaxpr, shape, skip=("cond",)):
    """How many reductions read an array of this shape."""
    return sum(
        e.primitive.name == "reduce_sum" and e.invars[0].aval.shape == shape
        for e in equations(jaxpr, skip)
    )


def by_name(tree):
    """The leaves, by their paths joined with slashes."""
    paths = jax.tree_util.tree_leaves_with_path(tree)
    return {"/".join(re.findall(r"\w+", jax.tree_util.keystr(path))): leaf for path, leaf in paths}


@contextlib.contextmanager
def kernels_for(platform, devices=1):
    """Traces what so many devices of `platform` would get, whatever it then runs on."""

    def choose(*args, default=None, **per_platform):
        return per_platform.get(platform, default)(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", choose)
        patch.setattr(summing, "jax", _WithDevices(devices))
        jax.clear_caches()
        yield
    jax.clear_caches()


class _WithDevices:
    def __init__(self, count):
        self.device_count = lambda: count

    def __getattr__(self, name):
        return getattr(jax, name)
