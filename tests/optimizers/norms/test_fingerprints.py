"""Sub-batch norms on replicas, against NumPy's norms of the summed gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import traffic
from helpers import NEW_JAX, close, devices, explicit_mesh, mesh, put

from paxclip import optimizers
from paxclip.optimizers._base import replicas
from paxclip.optimizers._base.in_place import Layer
from paxclip.optimizers._norms import fingerprints
from paxclip.optimizers._window.describing import Describer
from paxclip.optimizers._window.meter import Meter, stacked_by
from paxclip.optimizers._window.sharding import WeightSharding

SHAPES = {"bias": (96,), "head": (256, 384), "layers": (3, 128, 128), "table": (1000, 128)}
PARTS = ["bias", "head", "layers", "layers", "layers", "table"]


def noise(seed=0, shapes=SHAPES):
    """The terms of two replicas."""
    generator = np.random.default_rng(seed)
    return {k: generator.standard_normal((2, *shape), np.float32) for k, shape in shapes.items()}


def norms_of(terms, number, axis="x", **meter):
    meter = Meter(layer_rank=stacked_by(["layers"]), **meter)
    describer = Describer(meter, WeightSharding((axis,)), terms)
    leaves = dict(enumerate(terms.values()))
    described = describer(leaves, Layer(dict.fromkeys(leaves, ())), number)
    return meter.reading(terms, describer.norms([described]))._replace(parts=())


def on_two(axis="x", **meter):
    function = functools.partial(norms_of, axis=axis, **meter)
    return jax.jit(jax.vmap(function, (0, None), None, axis_name=axis))


MEASURE = on_two()


def true_parts(terms):
    sums = {k: np.asarray(x, np.complex128).sum(0) for k, x in terms.items()}
    parts = [part for k, x in sums.items() for part in (x if k == "layers" else [x])]
    return np.array(list(map(np.linalg.norm, parts)))


def concentrated(kind):
    """Gradients whose norm lies where a careless fold would put it into few places."""
    terms = noise()
    if kind == "one column":
        terms["head"][:, :, 7] *= 1e3
    elif kind == "one column of all layers":
        terms["layers"][:] = terms["layers"][:, :1]
        terms["layers"][..., 7] *= 1e3
    elif kind == "few rows":
        terms["table"][:, np.random.default_rng(0).zipf(1.3, 64) % 1000] *= 1e3
    elif kind == "one small leaf":
        terms["bias"] *= 1e4
    elif kind == "constant":
        terms = jax.tree.map(np.ones_like, terms)
    elif kind == "cancelling":
        terms["table"][1] = noise(1)["table"][0] - 100 * terms["table"][0]
        terms["table"][0] *= 100
    return terms


@pytest.mark.sample("whole")
@pytest.mark.parametrize("axis", ["x", replicas.AXIS], ids=["whole", "in blocks"])
def test_the_error_is_unbiased_and_two_percent_is_four_deviations(axis):
    measure = MEASURE if axis == "x" else on_two(axis)
    kinds = ["one column", "one column of all layers", "few rows", "one small leaf"]
    for kind in [*kinds, "constant", "cancelling"]:
        terms = concentrated(kind)
        wanted, terms = true_parts(terms), jax.tree.map(jnp.asarray, terms)
        found = [measure(terms, np.int32(number)).norms for number in range(64)]
        errors = np.array([norms.total for norms in found]) / np.linalg.norm(wanted) - 1
        assert np.abs(errors).max() < 0.02, kind
        assert errors.std() < 0.006, kind
        assert abs(errors.mean()) < 0.002, kind
        close(np.sqrt(np.mean([np.square(norms.parts) for norms in found], 0)), wanted, 0.1)


@pytest.mark.parametrize(("shape", "count"), [((64, 16, 32), 64), ((512,), 256)])
def test_a_leaf_that_many_devices_may_shard_is_measured_as_well(shape, count):
    leaf = noise(shapes={"leaf": shape})["leaf"][0]
    measure = jax.jit(lambda leaf, seed: fingerprints.of([leaf], [0], seed, [(count,) * leaf.ndim]))
    found = [measure(leaf, fingerprints.mixed(seed)) for seed in jnp.arange(32, dtype=jnp.uint32)]
    norms = np.array([[np.linalg.norm(x.shared), np.linalg.norm(x.parts[0, :-1])] for x in found])
    errors = np.sqrt(np.square(norms / np.linalg.norm(leaf) - 1).mean(0))
    np.testing.assert_array_less(errors, [0.006, 0.15])


def test_a_small_model_s_terms_are_added_in_float32():
    terms = {"bias": np.full((2, 4), 40_000, np.float16)}
    close(MEASURE(terms, np.int32(0)).norms.total, 160_000)


def test_signs_follow_the_sub_batch_s_number():
    first, again, other = (MEASURE(noise(), np.int32(n)).norms.total for n in (5, 5, 6))
    assert first == again != other


def test_the_range_of_floats():
    terms = jax.tree.map(lambda x: np.copysign(1 + np.abs(x), x[:1]), noise())
    usual = MEASURE(terms, np.int32(0)).norms
    for scale in np.float32(2.0 ** np.array([-115, -63, 63, 115])):
        found = MEASURE(jax.tree.map(lambda x, by=scale: x * by, terms), np.int32(0)).norms
        close(found.total / scale, usual.total, 1e-4)
        close(found.parts / scale, usual.parts, 1e-4)
    assert MEASURE(jax.tree.map(np.zeros_like, terms), np.int32(0)).norms.total == 0


def test_a_few_equal_elements_are_never_lost():
    terms = jax.tree.map(np.zeros_like, noise())
    terms["bias"][0, [0, 47]] = 1  # These meet in the variable's own fingerprint.
    for number in range(8):
        close(MEASURE(terms, np.int32(number)).norms.total, np.sqrt(2))


@pytest.mark.parametrize(
    ("where", "bad", "wanted"),
    [(np.s_[5, 5], np.nan, np.nan), (np.s_[5, 5], -np.inf, np.inf)]
    + [(np.s_[:], bad, np.inf) for bad in (np.inf, 3e38)],
)
def test_what_is_not_finite_keeps_its_cause_and_its_layer(where, bad, wanted):
    terms = noise()
    terms["layers"][1, 2][where] = bad
    found = MEASURE(terms, np.int32(0)).norms
    np.testing.assert_array_equal([found.total, found.parts[4]], wanted)
    assert np.isfinite(np.delete(found.parts, 4)).all()


def test_each_group_s_norm_is_as_good_as_the_whole_s_and_a_small_one_s_is_exact():
    groups = {"bias": "small", "head": "weak", "layers": "weak", "table": "strong"}
    terms = noise()
    terms |= {"table": terms["table"] * 1e4, "head": terms["head"] * (1 + 2j)}
    terms["layers"] = jnp.asarray(terms["layers"], jnp.bfloat16)
    wanted, measure = true_parts(terms), on_two(groups=groups)
    for number in range(8):
        found = measure(terms, np.int32(number)).group_norms
        close(found["small"], wanted[0], 1e-6)
        close([found["weak"], found["strong"]], [np.linalg.norm(wanted[1:5]), wanted[5]], 0.02)


@pytest.mark.sample
@pytest.mark.parametrize("explicit", [False, True] if NEW_JAX else [False])
def test_sharded_leaves_stay_where_they_are(explicit):
    on = (explicit_mesh if explicit else mesh)((2, 2, 2), ("x", "y", "z"))
    specs = {"a": ("y", "z"), "b": (None, ("y", "z")), "layers": (None, "z", "y")}
    terms = noise(shapes={"a": (1024, 1024), "b": (1001, 1024), "layers": (2, 512, 1024)})
    terms["b"][:, :, 3] *= 100
    apart = replicas.Replicas(on, ("x",))

    def one_replica(rows, number):
        own = jax.tree.map(lambda x: x[0], rows)
        return norms_of(own, number, apart.named_axes[0]).norms.total, None

    placed = {name: put(x, on, "x", *specs[name]) for name, x in terms.items()}
    with jax.set_mesh(on) if NEW_JAX else on:
        step = jax.jit(lambda *args: apart.run(one_replica, *args)[0])
        compiled = step.lower(placed, np.int32(0)).compile()
        close(compiled(placed, np.int32(0)), np.linalg.norm(true_parts(terms)), 0.02)
    # One shard of one leaf has 10 times as many elements as a fingerprint.
    assert traffic.sent(compiled.as_text()) < 6.5 * 4 * fingerprints.WIDTH


class Seen(optimizers.Guard):
    needs_window_norms = False

    def init(self):
        return {"_norms": jnp.zeros(8), "_parts": jnp.zeros((8, len(PARTS)))}

    def record_sub_batch(self, state, sample):
        at = (sample.sub_batches - 1) % 8
        norms, parts = state["_norms"].at[at], state["_parts"].at[at]
        return {"_norms": norms.set(sample.norm), "_parts": parts.set(sample.part_norms)}


def language_model(w, batch):
    """The last layer's gradient alone is multiplied by each row's `fault`."""

    def layer(x, given):
        kernel, is_last = given
        y = x @ kernel
        factor = jnp.where(is_last, batch["fault"], 1)[:, None, None]
        faulty = jax.lax.stop_gradient(x) @ (kernel - jax.lax.stop_gradient(kernel))
        return x + jnp.tanh(y + faulty * (factor - 1)), None

    x = w["table"][batch["ids"][:, :-1]] + w["bias"]
    x = jax.lax.scan(jax.checkpoint(layer), x, (w["layers"], np.arange(3) == 2))[0]
    xent = optax.softmax_cross_entropy_with_integer_labels(x @ w["head"], batch["ids"][:, 1:])
    return xent.mean()


@pytest.mark.sample
@pytest.mark.parametrize("exact", [True, False])
def test_a_window_on_two_replicas(exact):
    shapes = {"bias": (256,), "head": (256, 4096), "layers": (3, 256, 256), "table": (4096, 256)}
    w = jax.tree.map(lambda x: x[0] / 16, noise(shapes=shapes))
    ids = np.random.default_rng(0).zipf(1.3, (2, 8, 17)) % 4096
    batch = {"ids": ids, "fault": np.ones((2, 8), np.float32)}
    options = {"guard": [Seen(), optimizers.name_culprit()], "stacked": ["layers"], "exact": exact}
    grad_fn = optimizers.accumulate_value_and_grad(
        language_model, num_sub_batches=8, axis_name="x", max_sub_batch_norm=100, **options
    )
    function = jax.pmap(
        lambda w, batch, state: grad_fn(w, batch, state=state),
        "x",
        in_axes=(None, 0, None),
        devices=devices(2),
    )
    step = function.lower(w, batch, start := grad_fn.init(w)).compile()
    big_batch = sum(x.nbytes for x in w.values())
    assert traffic.sent(step.as_text()) < 1.1 * big_batch

    oracle = jax.jit(jax.grad(language_model))
    grads = [oracle(w, jax.tree.map(lambda x, at=at: x[:, at], batch)) for at in range(8)]
    wanted = np.array([true_parts(jax.tree.map(lambda x: x[None], each)) for each in grads])
    state = step(w, batch, start).state
    seen = jax.tree.map(np.asarray, state.stages["guard"])
    close(seen["_norms"][0], np.linalg.norm(wanted, axis=1), 0.02)
    close(np.sqrt(np.square(seen["_parts"][0] / wanted).mean(0)), np.ones(6), 0.2)
    np.testing.assert_array_equal(*seen["_norms"])
    later = step(w, batch, jax.tree.map(lambda x: np.asarray(x)[0], state)).state
    assert (np.asarray(later.stages["guard"]["_norms"]) != seen["_norms"]).all()

    batch["fault"][1, 5] = 1e5
    result = step(w, batch, start)
    anomaly = optimizers.last_anomaly(result.state)
    assert (anomaly.sub_batch, anomaly.variable, anomaly.layer) == (6, "layers", 2)
    rest = np.mean([each["layers"] for each in grads[:5] + grads[6:]], 0)
    close(np.asarray(result.grads["layers"]), np.stack([rest, rest]), 1e-4, 1e-6)
