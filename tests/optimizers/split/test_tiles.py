"""A sub-batch's logits run in tiles of tokens, and nothing but rounding shows it."""

import contextlib
import re

import heads
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from heads import LOSSES, features, masked, paired, with_words, xent
from helpers import NEW_JAX, close, devices, distance, explicit_mesh, mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from splitting import assert_same, integers, normal
from traffic import sent

from paxclip.optimizers import accumulate_value_and_grad, explain, metrics, sub_batched

W, X = heads.weights(), heads.batch(4, 12)
PRODUCTS = {"frozen": 2, "distilled": 4, "dpo": 4, "two_calls": 4 * 20 / 12, "with_metrics": 5}
"""For each token. A loss that ends in a sum takes 3, as it does without tiles. A metric that
waits for a total, as a spread does, makes the logits once more."""


def gradient(loss, length, **options):
    split = sub_batched(paired(loss), num_sub_batches=length, has_aux=True, **options)
    return jax.value_and_grad(split, has_aux=True)


@pytest.mark.sample
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_heads_as_people_write_them(name, length):
    if (name, length) == ("with_metrics", 2) and not NEW_JAX:
        pytest.skip("Without a barrier, a sub-batch counts a maximum's ties in a branch.")
    loss = LOSSES[name]
    assert_same(paired(loss), W, X, length=length, has_aux=True, num_tiles=4)
    most, products = with_words(gradient(loss, length, num_tiles=4), W, X)
    assert most <= 48 / length / 4
    assert products <= 48 * PRODUCTS.get(name, 3)


@pytest.mark.sample
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("name", ["capped", "shifted", "dpo"])
def test_verdicts_and_dropping_go_by_sub_batch(name, length, exact):
    bad = X | {key: np.where(np.arange(4) == 1, np.nan, X[key].T).T for key in ("mask", "reward")}

    def step(num_tiles):
        options = {"num_sub_batches": length, "exact": exact, "loss_scale": 8.0}
        grad_fn = accumulate_value_and_grad(LOSSES[name], num_tiles=num_tiles, **options)
        return lambda w, x: (result := grad_fn(w, x))._replace(state=metrics(result.state))

    tiled, whole = jax.jit(step(4)), jax.jit(step(1))
    for x in (X, bad):
        close(*jax.tree.map(np.nan_to_num, (tiled(W, x), whole(W, x))), 1e-4, 1e-6)
    assert tiled(W, bad).state["sub_batches/skipped_sub_batches"] == 1
    most, products = with_words(step(4), W, X)
    assert most <= 48 / length / 4 < with_words(step(1), W, X)[0]
    assert products <= 48 * PRODUCTS.get(name, 3)


def shapes(rows, length, width, words):
    w = {"table": (words, width), "layer": (width, width), "head": (width, words), "bias": (words,)}
    x = {"ids": np.zeros((rows, length), np.int32), "mask": np.zeros((rows, length), np.float32)}
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in w.items()}, x


@pytest.mark.parametrize(
    ("rows", "length", "words", "asked", "expected"),
    [
        (2, 8192, 131_072, None, [16]),
        (1, 8192, 131_072, None, [16]),
        (2, 8191, 131_072, 16, [16]),
        (2, 8192, 131_072, 1, []),
        (2, 256, 131_072, None, []),
        (2, 8192, 256, None, []),
    ],
)
def test_the_default_tiles_where_it_pays(rows, length, words, asked, expected):
    plan = explain(
        heads.plain, *shapes(rows, length, 64, words), num_sub_batches=2, num_tiles=asked
    )
    assert [tiles.count for tiles in plan.tiles] == expected
    for tiles in plan.tiles:
        assert f"logits of shape (1, {length}, {words}) at {tiles.line} run in" in str(plan)
        assert "heads.py" in tiles.line


def test_logits_that_are_a_small_part_of_the_memory_get_no_tiles():
    def deep(w, x, depth):
        def layer(h, _):
            return jnp.tanh(h @ w["layer"]), None

        h = jax.lax.scan(layer, features(w, x), None, depth)[0]
        return xent(h @ w["head"], x["ids"]).mean()

    given = shapes(2, 8192, 512, 10_000)
    assert explain(deep, *given, 2, num_sub_batches=2).tiles
    assert not explain(deep, *given, 200, num_sub_batches=2).tiles
    # Tiles halve the temporaries here, though the head is a third of the size of the logits.
    assert explain(deep, *shapes(2, 2048, 640, 262_144), 2, num_sub_batches=2).tiles


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("with_loss", [False, True])
def test_tiles_take_the_place_of_a_checkpoint_on_the_head_alone(with_loss, length):
    def loss(w, x):
        h = jnp.tanh(jax.checkpoint(jnp.matmul)(features(w, x), jnp.tile(w["layer"], 8)))[..., :8]
        if with_loss:
            return jax.checkpoint(lambda h: xent(h @ w["table"].T, x["ids"]).mean())(h)
        return xent(jax.checkpoint(jnp.matmul)(h, w["head"]), x["ids"]).mean()

    assert_same(loss, W, X, length=length, num_tiles=4)
    step = gradient(loss, length, num_tiles=4)
    assert with_words(step, W, X) == (12 / length, 3 * 48)
    assert re.search("checkpoint|remat", str(jax.make_jaxpr(step)(W, X)))


def test_a_single_row_is_not_said_to_be_joined():
    plan = explain(heads.plain, *shapes(1, 8192, 64, 131_072), num_sub_batches=1)
    assert plan.tiles
    assert not plan.crossings


def test_a_loss_of_two_passes_has_tiles_in_both():
    def normalized(w, x):
        logits = jax.nn.standardize(features(w, x), (0, 1)) @ w["head"]
        balance = jnp.square(jax.nn.softmax(logits).mean((0, 1))).sum()
        return masked(xent(logits, x["ids"]), x["mask"]) + balance

    assert_same(normalized, W, X, length=2, num_tiles=4)
    assert with_words(gradient(normalized, 2, num_tiles=4), W, X)[0] == 6


def halves(w, x):
    chosen, rejected = map(xent, jnp.split(features(w, x) @ w["head"], 2), jnp.split(x["ids"], 2))
    return jax.nn.log_sigmoid(0.1 * (chosen - rejected).sum(1)).mean()


def drawn_labels(w, x):
    labels = jax.random.randint(jax.random.key(0, impl="rbg"), x["ids"].shape, 0, heads.WORDS)
    return xent(features(w, {"ids": labels}) @ w["head"], labels).mean()


def fewer_tokens_and_words(w, x):
    return xent((features(w, x) @ w["head"])[:, :-1, 2:50], x["ids"][:, 1:] % 48).mean()


def constant_features(w, x):
    return xent(np.float32(np.cos(np.arange(384))).reshape(4, 12, 8) @ w["head"], x["ids"]).mean()


@pytest.mark.parametrize("loss", [halves, drawn_labels, fewer_tokens_and_words, constant_features])
def test_less_usual_heads(loss):
    assert_same(loss, W, X, length=1, num_tiles=4)
    assert with_words(gradient(loss, 1, num_tiles=4), W, X)[0] <= 12


def test_a_narrow_layer_is_no_part_of_the_head_that_follows_it():
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ w[0]) @ w[1]).mean()

    w = normal(0, 64, 16) / 8, normal(1, 16, 16)
    assert_same(loss, w, normal(2, 4, 64), length=1, num_tiles=4)


def test_side_effects_keep_their_order():
    seen = []

    def loss(w, x):
        value = heads.plain(w, x)
        jax.debug.callback(lambda _: seen.append("loss"), value, ordered=True)
        jax.debug.callback(lambda: seen.append("end"), ordered=True)
        return value

    jax.jit(sub_batched(loss, num_sub_batches=1, num_tiles=4))(W, X)
    jax.effects_barrier()
    assert seen == ["loss", "end"]


def returned(w, x):
    logits = features(w, x) @ w["head"]
    return xent(logits, x["ids"]).mean(), logits


def mixed(w, x):
    logits = jnp.cumsum((features(w, x) @ w["head"]).reshape(-1, heads.WORDS), 0)
    return xent(logits, x["ids"].ravel()).mean()


def printed(w, x):
    logits = features(w, x) @ w["head"]
    jax.debug.callback(lambda _: None, logits)
    return xent(logits, x["ids"]).mean()


@pytest.mark.parametrize(
    ("loss", "why"),
    [(returned, "returns them"), (mixed, "cumsum needs all"), (printed, "side effect")],
)
def test_logits_that_must_stay_whole_are_right_and_warned_of(loss, why):
    with pytest.warns(UserWarning, match=f"held whole.*{why}.*num_tiles=1"):
        found = jax.jit(gradient(loss, 1, num_tiles=4))(W, X)
    assert distance(found, jax.value_and_grad(paired(loss), has_aux=True)(W, X)) < 1e-5


def test_a_metric_can_be_differentiated_and_the_gradient_again():
    def both(loss):
        def total(w):
            value, aux = loss(w, X)
            return value * aux["spread"]

        return jax.jit(jax.grad(lambda w: jnp.square(jax.grad(total)(w)["layer"]).sum()))(W)

    split = sub_batched(heads.with_metrics, num_sub_batches=1, has_aux=True, num_tiles=5)
    assert distance(both(split), both(heads.with_metrics)) < 1e-5


def test_one_sub_batch_still_runs_what_cannot_be_traced():
    assert sub_batched(lambda w: w if w > 0 else -w, num_sub_batches=1)(jnp.float32(-2)) == 2


def test_outside_jit_new_weights_give_a_new_result():
    split = sub_batched(heads.plain, num_sub_batches=1, num_tiles=3)
    for w in (W, jax.tree.map(jnp.negative, W)):
        assert distance(jax.grad(split)(w, X), jax.grad(heads.plain)(w, X)) < 1e-5


@pytest.mark.parametrize("bad", [0, 2.0, True, "8"])
def test_a_bad_number_is_refused(bad):
    for entry in (sub_batched, accumulate_value_and_grad):
        with pytest.raises(ValueError, match="num_tiles"):
            entry(heads.plain, num_sub_batches=2, num_tiles=bad)


def by_hand(around):
    def head(table, h, ids, mask):
        return masked(xent(h @ table, ids), mask)

    wrapped = around(sub_batched(head, num_sub_batches=4))
    return lambda w, x: wrapped(w["head"], features(w, x), x["ids"], x["mask"])


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["as it is", "under jit"])
def test_a_head_that_is_wrapped_by_hand_costs_no_more(around):
    loss = by_hand(around)
    assert_same(loss, W, X, length=2)
    assert with_words(gradient(loss, 2), W, X) == (6, 3 * 48)
    assert with_words(jax.grad(loss), W, X) == (12, 3 * 48)


@pytest.mark.filterwarnings("ignore:paxclip. the result is right, but the activations")
def test_one_that_tiles_do_not_reach_keeps_its_own_split():
    assert with_words(gradient(by_hand(jax.checkpoint), 2), W, X)[0] <= 12


@pytest.mark.parametrize("kind", ["contrastive", "hidden"])
@pytest.mark.filterwarnings("ignore:paxclip. the result is right, but the activations")
def test_so_does_one_that_is_no_head_of_a_sub_batch(kind):
    scores = sub_batched(lambda b, a: jax.nn.logsumexp(a @ b.T, -1), num_sub_batches=heads.WORDS)

    def loss(w, x):
        if kind == "contrastive":
            return scores(jnp.tanh(x @ w["layer"]), x).mean()
        return jnp.tanh(scores(w["table"], x)[:, None] * x @ w["layer"]).mean()

    rows = heads.WORDS if kind == "contrastive" else 4 * heads.WORDS
    x, length = normal(0, rows, 8), rows // (1 if kind == "contrastive" else heads.WORDS)
    assert_same(loss, W, x, length=length)
    assert f"[{heads.WORDS},{heads.WORDS}]" not in str(jax.make_jaxpr(gradient(loss, length))(W, x))


@pytest.mark.parametrize("kind", ["no rows", "gathered rows", "beside a larger one"])
@pytest.mark.filterwarnings("ignore:paxclip. the result is right, but the activations")
def test_one_that_is_wrapped_by_hand_is_never_held_whole(kind):
    wrapped = sub_batched(lambda head, h, ids: xent(h @ head, ids).mean(), num_sub_batches=8)

    def loss(w, x):
        h, ids = features(w, x).reshape(48, -1), x["ids"].ravel()
        if kind == "no rows":
            return h.mean() + wrapped(w["head"], jnp.tile(w["layer"], (6, 1)), jnp.arange(48))
        if kind == "gathered rows":
            return wrapped(w["head"], h[jnp.argsort(ids)], jnp.sort(ids))
        return wrapped(w["head"], h, ids) + wrapped(jnp.tile(w["layer"], 64), h, ids)

    assert_same(loss, W, X, length=2)
    assert with_words(gradient(loss, 2), W, X)[0] <= 8


def test_a_forward_pass_in_tiles_has_a_forward_derivative_and_any_number_of_heads():
    def perplexity(w, x):
        h, larger = features(w, x), jnp.tile(w["layer"], 8)
        return jnp.exp((xent(h @ w["head"], x["ids"]) + xent(h @ larger, x["ids"])).mean() / 9)

    def product(loss):
        return lambda w, x: jax.jvp(lambda w: jax.grad(loss)(w, x), (w,), (w,))[1]

    split = sub_batched(perplexity, num_sub_batches=2, num_tiles=4)
    assert distance(*(jax.jit(product(f))(W, X) for f in (split, perplexity))) < 1e-5
    assert with_words(jax.grad(split), W, X)[0] == 6


SHARDINGS = {
    "words": (None, None, "x"),
    "tokens": (None, "x", None),
    "rows and tokens": ("y", "x", None),
    "rows and words": ("y", None, "x"),
}


@pytest.mark.sample("automatic-rows and tokens", *["explicit-rows and words"] * NEW_JAX)
@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.parametrize("kind", ["automatic", *["explicit"] * NEW_JAX])
def test_on_a_mesh_tiles_add_no_traffic(kind, name):
    on, spec = (explicit_mesh if kind == "explicit" else mesh)((2, 2), ("x", "y")), SHARDINGS[name]

    def loss(head, h, labels):
        logits = h @ head
        if kind == "automatic":
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(on, P(*spec)))
        return optax.softmax_cross_entropy(logits, labels[..., None] == jnp.arange(512)).mean()

    arrays = normal(0, 32, 512), normal(1, 4, 32, 32), integers(2, 512, 4, 32)
    specs = P(None, spec[2]), P(*spec[:2]), P(*spec[:2])
    given = jax.device_put(arrays, tuple(NamedSharding(on, each) for each in specs))
    programs, found = {}, {}
    with jax.set_mesh(on) if kind == "explicit" else contextlib.nullcontext():
        for count in (1, 8):
            step = jax.grad(sub_batched(loss, num_sub_batches=1, num_tiles=count), (0, 1))
            programs[count] = jax.jit(step).lower(*given).compile()
            found[count] = programs[count](*given)
    assert distance(found[8], found[1]) < 1e-5
    assert "while" in programs[8].as_text()
    assert sent(programs[8].as_text()) < 1.02 * sent(programs[1].as_text())


@pytest.mark.sample("exact")
@pytest.mark.parametrize("entry", ["sub_batched", "exact", "inexact", "pmap"])
def test_replicas_run_their_own_tiles(entry):
    on, options = mesh((2,), ("x",)), {"num_sub_batches": 2, "num_tiles": 3, "axis_name": "x"}
    x = X | {"mask": np.ones_like(X["mask"])}

    def step(w, x):
        if entry == "sub_batched":
            return jax.grad(sub_batched(heads.capped, mesh=on, **options))(w, x)
        more = {} if entry == "pmap" else {"mesh": on, "exact": entry == "exact"}
        return accumulate_value_and_grad(heads.capped, **options, **more)(w, x).grads

    if entry == "pmap":
        step = jax.pmap(step, "x", in_axes=(None, 0), out_axes=None, devices=devices(2))
        given = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), x)
    else:
        step, given = jax.jit(step), jax.device_put(x, NamedSharding(on, P("x")))
    assert distance(step(W, given), jax.grad(heads.capped)(W, x)) < 1e-5
    assert with_words(step, W, given)[0] <= 8


@pytest.mark.skipif(not NEW_JAX, reason="Old JAX's types name no mesh.")
def test_logits_whose_sharding_is_unknown_are_left_whole_with_a_warning():
    w, x = shapes(4, 8192, 64, 131_072)
    x = jax.device_put(x, NamedSharding(mesh((2,), ("x",)), P("x")))
    with pytest.warns(UserWarning, match="Give them a sharding constraint"):
        assert not explain(heads.plain, w, x, num_sub_batches=2).tiles


def test_so_are_those_whose_tokens_the_devices_cannot_share():
    def loss(w, x):
        sharding = NamedSharding(mesh((2,), ("x",)), P(None, "x"))
        logits = jax.lax.with_sharding_constraint(features(w, x) @ w["head"], sharding)
        return xent(logits[:, :-1], x["ids"][:, 1:]).mean()

    with pytest.warns(UserWarning, match="2 devices cannot share 8191 tokens"):
        assert not explain(loss, *shapes(2, 8192, 64, 131_072), num_sub_batches=2).tiles


@pytest.mark.skipif(not NEW_JAX, reason="Old JAX's types do not say what varies.")
def test_in_a_shard_map_a_term_that_all_devices_have_counts_once():
    def loss(w, x):
        h = features(w, x)
        return jax.lax.psum(jnp.square(h @ w["head"]).mean(), "x") + jnp.square(h).mean()

    w = W | {"head": normal(3, 8, 54)}
    specs = dict.fromkeys(w, P()) | {"head": P(None, "x")}
    options = {"mesh": mesh((2,), ("x",)), "in_specs": (specs, P()), "out_specs": specs}
    found, wanted = (
        jax.jit(jax.shard_map(jax.grad(function), **options))(w, X)
        for function in (sub_batched(loss, num_sub_batches=2, num_tiles=4), loss)
    )
    assert distance(found, wanted) < 1e-5
