"""Replicas sum their own rows, and the gradient crosses between them once a window."""

import contextlib
import functools

import attention
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, UNCHECKED, close, devices, distance, explicit_mesh, mesh, shard_map
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import normal
from traffic import sent

from paxclip.optimizers import Loss, accumulate_value_and_grad, metrics, sub_batched

K = 8
PARAMS = {"a": normal(0, 64, 16384) / 8, "b": normal(1, 16384, 64) / 128}
"""With 2M weights, K fingerprints are a tenth of the gradient."""
SMALL = {"a": normal(0, 64, 16) / 8, "b": normal(1, 16, 64) / 4}
X = normal(2, 64, 64)
MESHES = ["automatic", *["explicit"] * NEW_JAX]
new_jax = pytest.mark.skipif(not NEW_JAX, reason="Old JAX has no explicit meshes.")


def errors(params, x, hidden=jnp.tanh):
    h = hidden(x @ params["a"])
    return jnp.square(h @ params["b"] - x).mean(1)


def loss_fn(params, x):
    return errors(params, x).mean()


@contextlib.contextmanager
def on_mesh(kind, shape=(2,), names=("x",)):
    """The mesh, and the arguments that an automatic one needs."""
    on = (explicit_mesh if kind == "explicit" else mesh)(shape, names)
    with jax.set_mesh(on) if kind == "explicit" else contextlib.nullcontext():
        yield on, {} if kind == "explicit" else {"axis_name": "x", "mesh": on}


def placed(on, params, x, rows="x", weights=None):
    return jax.device_put((params, x), (NamedSharding(on, P(weights)), NamedSharding(on, P(rows))))


def gradient(entry, loss=loss_fn, length=K, **options):
    if entry == "sub_batched":
        return jax.grad(sub_batched(loss, num_sub_batches=length, **options))
    options |= {"num_sub_batches": length, "exact": entry == "exact"}
    return lambda *args: accumulate_value_and_grad(loss, **options)(*args).grads


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile()


def on_replicas(layout, step):
    """A step that takes each of two replicas' rows, as a function of the whole batch."""
    if layout == "pmap":
        mapped = jax.pmap(step, "x", in_axes=(None, 0), out_axes=None, devices=devices(2))
        program = mapped.lower(PARAMS, X.reshape(2, 32, 64)).compile()
        return program, lambda x: program(PARAMS, x.reshape(2, 32, 64))
    specs = {"mesh": mesh((2,), ("x",)), "in_specs": (P(), P("x")), "out_specs": P()}
    program = compiled(shard_map(step, **specs, **UNCHECKED), PARAMS, X)
    return program, functools.partial(program, PARAMS)


def one_gradient(params, replicas=2):
    """The bytes that each replica sends in one all-reduce of it."""
    return 2 * (replicas - 1) / replicas * sum(x.nbytes for x in params.values())


@pytest.mark.sample("automatic-exact", f"{MESHES[-1]}-inexact")
@pytest.mark.parametrize("entry", ["exact", "inexact"])
@pytest.mark.parametrize("layout", [*MESHES, "shard_map", "pmap"])
def test_a_judged_window_sends_one_gradient_and_drops_what_one_replica_sees(layout, entry):
    def step(params, x, **options):
        grad_fn = accumulate_value_and_grad(
            loss_fn, num_sub_batches=K, exact=entry == "exact", max_sub_batch_norm=50.0, **options
        )
        result = grad_fn(params, x)
        return result.grads, metrics(result.state)["sub_batches/skipped_sub_batches"]

    bad = np.array(X)
    bad[3], bad[45] = np.nan, 100 * bad[45]
    rest = X[~np.isin(np.arange(64) % K, [3, 45 % K])]
    if layout in MESHES:
        with on_mesh(layout) as (on, options):
            program = compiled(functools.partial(step, **options), *placed(on, PARAMS, X))
            results = [program(*placed(on, PARAMS, x)) for x in (X, bad)]
    else:
        program, call = on_replicas(layout, functools.partial(step, axis_name="x"))
        results = [call(x) for x in (X, bad)]
    assert 1 <= sent(program.as_text()) / one_gradient(PARAMS) < 1.15
    for (grads, skipped), rows, count in zip(results, (X, rest), (0, 2), strict=True):
        assert distance(grads, jax.grad(loss_fn)(PARAMS, rows)) < 1e-5
        assert skipped == count


@pytest.mark.parametrize("layout", [*MESHES, "shard_map", "pmap"])
def test_sub_batched_sends_one_gradient(layout):
    if layout in MESHES:
        with on_mesh(layout) as (on, options):
            given = placed(on, PARAMS, X)
            program = compiled(gradient("sub_batched", **options), *given)
            grads, off = program(*given), compiled(gradient("sub_batched", axis_name=()), *given)
        assert sent(off.as_text()) / one_gradient(PARAMS) > 0.9 * K
    else:
        split = sub_batched(loss_fn, num_sub_batches=K)
        step = jax.grad(lambda *args: jax.lax.pmean(split(*args), "x"))
        is_typed = layout == "shard_map" and NEW_JAX
        program, call = on_replicas(
            layout, step if is_typed else lambda *args: jax.lax.pmean(jax.grad(split)(*args), "x")
        )
        grads = call(X)
    assert 1 <= sent(program.as_text()) / one_gradient(PARAMS) < 1.15
    assert distance(grads, jax.grad(loss_fn)(PARAMS, X)) < 1e-5


def gathering(on, rows):
    """A loss whose activations follow the rows, however the weights are sharded."""

    def product(x, w):
        if getattr(on, "explicit_axes", ()):
            return jnp.dot(x, w, out_sharding=P(rows))
        w = jax.lax.with_sharding_constraint(w, NamedSharding(on, P()))
        return jax.lax.with_sharding_constraint(x @ w, NamedSharding(on, P(rows)))

    return lambda p, x: jnp.square(product(jnp.tanh(product(x, p["a"])), p["b"]) - x).mean()


@pytest.mark.sample("sub_batched-automatic", f"sub_batched-{MESHES[-1]}")
@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize("entry", ["sub_batched", "exact", "inexact"])
def test_weights_that_are_sharded_within_a_slice_cross_between_slices_once(entry, kind):
    # A device sends whole fingerprints beside its half of the gradient, so the model is larger.
    larger = {"a": jnp.tile(PARAMS["a"], 2), "b": jnp.tile(PARAMS["b"], (2, 1))}
    params = SMALL if entry == "sub_batched" else larger
    with on_mesh(kind, (2, 2), ("x", "y")) as (on, options):
        given = placed(on, params, X, ("x", "y"), "y")
        program = compiled(gradient(entry, gathering(on, ("x", "y")), **options), *given)
        big = compiled(jax.grad(gathering(on, ("x", "y"))), *given)
        grads = program(*given)
    assert distance(grads, jax.grad(loss_fn)(params, X)) < 1e-5
    assert sent(program.as_text(), 2) < 1.15 * sent(big.as_text(), 2)
    if kind == "explicit":
        assert jax.tree.map(jax.typeof, grads) == jax.tree.map(jax.typeof, given[0])


@pytest.mark.parametrize("kind", MESHES)
def test_naming_an_axis_that_shards_the_weights_gathers_them_once(kind):
    with on_mesh(kind) as (on, _):
        given, loss = placed(on, SMALL, X, weights="x"), gathering(on, "x")
        program = compiled(gradient("sub_batched", loss, axis_name="x", mesh=on), *given)
        grads = program(*given)
        unnamed = compiled(gradient("sub_batched", loss), *given)
    assert distance(grads, jax.grad(loss_fn)(SMALL, X)) < 1e-5
    assert sent(program.as_text()) < 1.6 * one_gradient(SMALL) < sent(unnamed.as_text()) / 4


@new_jax
def test_sub_batched_leaves_weights_typed_reduced_to_their_types():
    with on_mesh("explicit") as (on, _):
        params = jax.device_put(SMALL, NamedSharding(on, P(reduced={"x"})))
        split = gradient("sub_batched")
        program = compiled(lambda *x: jax.reshard(split(*x), P()), params, placed(on, (), X)[1])
        assert distance(program(params, placed(on, (), X)[1]), jax.grad(loss_fn)(SMALL, X)) < 1e-5


@pytest.mark.sample("False-automatic", f"True-{MESHES[-1]}")
@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize("exact", [True, False])
def test_all_results_are_those_of_one_device(exact, kind):
    """Under `exact=False` too, batch norm and a contrastive term span the replicas."""

    def coupled(params, x, key, mutable):
        h = (x @ params["a"]) * jax.random.bernoulli(key, 0.8, (len(x), 16))
        each = errors(params, x, lambda _: (h - h.mean(0)) / (h.max() - mutable))
        aux = {"mean": each.mean(), "least": each.min()}
        loss = each.mean() + jax.nn.logsumexp(each) / 4
        return Loss(loss, len(x), aux, per_example=each, mutable=mutable + h.mean() / 8)

    def run(params, x, **options):
        reduce = {"mean": "sum"}
        grad_fn = accumulate_value_and_grad(
            coupled, num_sub_batches=2, exact=exact, reduce=reduce, max_passes=9, **options
        )
        result = jax.jit(grad_fn)(params, x, key=jax.random.key(0), mutable=jnp.zeros(()))
        return result._replace(state=None)

    expected = run(SMALL, X)
    with on_mesh(kind) as (on, options):
        result = run(*placed(on, SMALL, X), **options)
    assert distance(result.grads, expected.grads) < 1e-5
    close(result._replace(grads=None), expected._replace(grads=None), 1e-4)


@pytest.mark.sample("automatic-False", f"{MESHES[-1]}-True")
@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize("kind", MESHES)
def test_the_model_s_own_shard_map_keeps_its_shards(kind, is_typed):
    def layer(x, w):
        return jnp.tanh(x @ w) * jnp.cos(jnp.arange(len(x)))[:, None]

    with on_mesh(kind, (2, 2), ("x", "y")) as (on, options):
        specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
        specs["check_vma" if NEW_JAX else "check_rep"] = is_typed

        def loss(params, x):
            h = shard_map(layer, mesh=on, **specs)(x, params["a"])
            return jnp.square(h @ params["b"] - x).mean()

        given = placed(on, SMALL, X)
        program = compiled(gradient("sub_batched", loss, **options), *given)
        assert distance(program(*given), jax.jit(jax.grad(loss))(*given)) < 1e-5
    assert sent(program.as_text(), 2) < 1.15 * one_gradient(SMALL)


def in_shards(on, layer):
    """A loss whose hidden layer runs in a `shard_map` over the rows."""
    mapped = shard_map(layer, mesh=on, in_specs=P("x"), out_specs=P("x"))
    return lambda params, x: errors(params, x, mapped).mean()


@new_jax
def test_a_clip_in_the_model_s_shard_map_sees_the_whole_cotangent():
    clip = jax.custom_vjp(lambda h: h)
    clip.defvjp(lambda h: (h, None), lambda _, cotangent: (jnp.clip(cotangent, -2e-4, 2e-4),))
    on = mesh((2, 2), ("x", "y"))
    split = gradient("sub_batched", in_shards(on, clip), axis_name="x", mesh=on)
    with pytest.warns(UserWarning, match="for each sub-batch"):
        grads = jax.jit(split)(*placed(on, SMALL, X))
    assert distance(grads, jax.grad(lambda p: errors(p, X, clip).mean())(SMALL)) < 1e-5


@pytest.mark.parametrize("case", ["parts", "shard_map"])
def test_second_derivatives(case):
    def curvatures(first):
        def both(params, x):
            pulled = jax.vjp(lambda p: first(p, x), params)[1](params)
            return pulled, jax.jvp(lambda p: first(p, x), [params], [params])[1]

        return jax.jit(both)

    on = mesh((2,), ("x",)) if case == "parts" else mesh((2, 2), ("x", "y"))
    params, loss = (PARAMS, loss_fn) if case == "parts" else (SMALL, in_shards(on, jnp.tanh))
    split = gradient("sub_batched", loss, 2, axis_name="x", mesh=on)
    found = curvatures(split)(*placed(on, params, X[:4]))
    assert distance(found, curvatures(jax.grad(loss_fn))(params, X[:4])) < 1e-5


@new_jax
def test_large_weights_may_name_an_axis_of_size_one():
    with on_mesh("explicit", (2, 1), ("x", "y")) as (on, _):
        given = placed(on, PARAMS, X, weights="y")
        grads = jax.jit(gradient("exact", gathering(on, "x"), 2))(*given)
    assert distance(grads, jax.grad(loss_fn)(PARAMS, X)) < 1e-5
    assert jax.tree.map(jax.typeof, grads) == jax.tree.map(jax.typeof, given[0])


@new_jax
@pytest.mark.parametrize("case", ["closure", "device_put", "auto_axes", "mixed mesh"])
def test_explicit_meshes_need_no_more_with(case):
    def constrained(h):
        return jax.lax.with_sharding_constraint(h, P("x"))

    def step(params, x, mask):
        def loss(params, x):
            each = errors(params, x, lambda h: jnp.tanh(placing(h)))
            return (each * mask).sum() / mask.sum() if case == "closure" else each.mean()

        return gradient("sub_batched", loss, axis_name="x" if is_mixed else None)(params, x)

    kinds, is_mixed = jax.sharding.AxisType, case == "mixed mesh"
    types = (kinds.Auto if is_mixed else kinds.Explicit, kinds.Explicit)
    on = jax.sharding.Mesh(mesh((2, 2), ("x", "y")).devices, ("x", "y"), axis_types=types)
    placing = {
        "device_put": lambda h: jax.device_put(h, NamedSharding(on, P("x"))),
        "auto_axes": jax.sharding.auto_axes(constrained, out_sharding=P("x")),
        "mixed mesh": constrained,
    }.get(case, jnp.asarray)
    with jax.set_mesh(on):
        params, rows = placed(on, SMALL, (X, np.ones(64, np.float32)))
        program = compiled(step, params, *rows)
        grads = program(params, *rows)
    assert distance(grads, jax.grad(loss_fn)(SMALL, X)) < 1e-5
    assert sent(program.as_text(), 2) < 1.15 * one_gradient(SMALL)


@new_jax
def test_sharded_mutable_state_keeps_its_type():
    def carrying(params, x, mutable):
        return Loss(loss_fn(params, x + mutable), mutable=x)

    grad_fn = accumulate_value_and_grad(carrying, num_sub_batches=2, exact=False)
    with on_mesh("explicit") as (on, _):
        params, (x, carry) = placed(on, SMALL, (X, X[:32]))
        after = jax.jit(grad_fn)(params, x, mutable=carry).mutable
    assert jax.typeof(after) == jax.typeof(carry)
    close(after, X[1::2])


@new_jax
def test_an_explicit_axis_inside_a_typed_shard_map_is_right_and_warns():
    split = sub_batched(loss_fn, num_sub_batches=2)
    step = jax.grad(lambda *args: jax.lax.pmean(split(*args), "x"))
    with on_mesh("explicit", (2, 2), ("x", "y")) as (on, _):
        mapped = jax.shard_map(step, in_specs=(P(), P("x")), out_specs=P(), axis_names={"x"})
        with pytest.warns(UserWarning, match="inside a shard_map"):
            grads = jax.jit(mapped)(*placed(on, SMALL, X, ("x", "y")))
    assert distance(grads, jax.grad(loss_fn)(SMALL, X)) < 1e-5


@pytest.mark.sample(MESHES[-1])
@pytest.mark.parametrize("kind", MESHES)
@new_jax
def test_splash_attention_in_a_shard_map(kind):
    with on_mesh(kind) as (on, options), attention.interpreting():
        specs = {"mesh": on, "in_specs": P("x"), "out_specs": P("x"), "check_vma": False}

        def loss(gain, x):
            return jnp.square(shard_map(attention.splash, **specs)(x * gain, x, x)).mean()

        given = placed(on, normal(0, 128), normal(1, 4, 1, 128, 128) / 4)
        found = jax.jit(gradient("sub_batched", loss, 2, **options))(*given)
        assert distance(found, jax.jit(jax.grad(loss))(*given)) < 1e-5


def solved(params, x):
    def solve(row):
        return jax.scipy.sparse.linalg.cg(lambda v: v * (2 + row * row), row, maxiter=3)[0]

    return errors(params, x, lambda h: jax.vmap(solve)(jnp.tanh(h))).mean()


def counted(params, x):
    counts = jax.random.poisson(jax.random.key(0), 1 + jnp.abs(x[:, :16]))
    return errors(params, x, lambda h: h * counts).mean()


def generated(params, x):
    noise = jax.random.normal(jax.random.key(0), x.shape)
    return loss_fn(params, noise) - jnp.tanh(x @ params["a"]).mean()


def convolved(params, x):
    kernel = params["b"].reshape(2, 16, 32)[..., :16]
    layer = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"))
    return jnp.tanh(layer(x.reshape(-1, 4, 16), kernel, [1], "SAME")).mean() + loss_fn(params, x)


@pytest.mark.sample("generated", "convolved-automatic")
@pytest.mark.parametrize("kind", MESHES[::-1])
@pytest.mark.parametrize("loss", [generated, convolved, solved, *[counted] * NEW_JAX])
def test_noise_convolutions_and_solvers_need_no_more(loss, kind):
    if loss is solved and kind == "explicit":
        pytest.skip("JAX cannot trace this loss on an explicit mesh.")
    with on_mesh(kind) as (on, options):
        given = placed(on, SMALL, X)
        program = compiled(gradient("sub_batched", loss, **options), *given)
        grads = program(*given)
    assert distance(grads, jax.grad(loss)(SMALL, X)) < 1e-5
    assert sent(program.as_text()) < 1.15 * one_gradient(SMALL)


def halves(params, x):
    each = errors(params, x)
    return (each[:32] * each[32:]).mean()


def printed(params, x):
    jax.debug.print("{}", x.sum())
    return loss_fn(params, x)


def contrastive(params, x):
    return jnp.tanh(jnp.cumsum(x @ params["a"], 0) @ params["b"]).mean()


def exchanging(params, x):
    specs = {"mesh": mesh((2,), ("x",)), "in_specs": P("x"), "out_specs": P("x")}
    swapped = shard_map(lambda h: jax.lax.ppermute(h, "x", [(0, 1), (1, 0)]), **specs)
    return errors(params, x, swapped).mean()


@pytest.mark.sample("halves", "exchanging", "loss_fn")
@pytest.mark.filterwarnings("ignore:paxclip. the result is right, but (the activations|each of)")
@pytest.mark.parametrize(
    ("loss", "params", "rows", "why"),
    [
        (halves, SMALL, 64, r"regroups its rows at .*exchange.py:\d+"),
        (printed, SMALL, 64, r"side effect at .*exchange.py:\d+"),
        (contrastive, PARAMS, 64, r"works on all rows at .*exchange.py:\d+"),
        (exchanging, SMALL, 64, r"several replicas at .*exchange.py:\d+"),
        (loss_fn, SMALL, 24, "sub-batches of 3 rows.*a multiple of 2"),
    ],
)
def test_what_replicas_cannot_share_is_right_and_warns(loss, params, rows, why):
    given = placed(on := mesh((2,), ("x",)), params, X[:rows])
    with pytest.warns(UserWarning, match=why):
        grads = jax.jit(gradient("sub_batched", loss, axis_name="x", mesh=on))(*given)
    assert distance(grads, jax.jit(jax.grad(loss))(*given)) < 1e-5


def test_an_axis_that_means_nothing_is_refused():
    on = mesh((2,), ("x",))
    with pytest.raises(ValueError, match="name one of"):
        gradient("sub_batched", axis_name="y", mesh=on)
    with pytest.raises(ValueError, match="name one of"):
        gradient("sub_batched", mesh=on)
    with pytest.raises(ValueError, match="no mesh is set"):
        gradient("sub_batched", axis_name="x")(SMALL, X)
    with pytest.raises(ValueError, match="leave axis_name out"):
        on_replicas("pmap", gradient("sub_batched", axis_name="x"))
    with pytest.raises(ValueError, match="leave mesh out"):
        on_replicas("pmap", gradient("exact", axis_name="x", mesh=on))


@new_jax
def test_a_window_in_a_shard_map_asks_for_the_name_of_its_axis():
    def averaged(params, x):
        return jax.lax.pmean(loss_fn(params, x), "x")

    def trace(entry):
        specs = {"mesh": mesh((2,), ("x",)), "in_specs": (P(), P("x")), "out_specs": P()}
        jax.eval_shape(shard_map(gradient(entry, averaged), **specs), SMALL, X)

    with pytest.raises(ValueError, match=r"axis 'x'.*name it"):
        trace("exact")
    with pytest.warns(UserWarning, match="Name the axis"):
        trace("inexact")
