"""All of optax inside `accumulate`, and paxclip's clippers in the places of optax's."""

import functools
import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from helpers import NEW_JAX, close, devices, distance, feed
from jax.experimental import sparse

from paxclip import optimizers
from paxclip.optimizers import accumulate, metrics

RANDOM = np.random.default_rng(0)
PARAMS = {"w": np.float32(RANDOM.normal(size=(3, 4))), "b": np.float32(RANDOM.normal(size=4))}
X = np.float32(RANDOM.normal(size=(3, 12, 3)))
CUTS = ((0, 3), (3, 12))
SGD = optax.sgd(0.1, momentum=0.9)

FACTORIES = {
    name: factory
    for module in (optax, optax.contrib)
    for name, factory in vars(module).items()
    if name[0].islower()
    and callable(factory)
    and (
        "Transformation" in str(getattr(factory, "__annotations__", {}).get("return"))
        or name in ("dog", "dowg", "hutchinson_estimator_diag_hessian")
    )
} | {"MultiSteps": optax.MultiSteps}
# A value for each argument without a default. A new kind of argument fails the test.
REQUIRED = {
    **dict.fromkeys("learning_rate step_size clipping max_delta threshold max_norm".split(), 0.1),
    **dict.fromkeys("decay eta gamma slow_step_size l2_norm_clip noise_multiplier".split(), 0.5),
    **dict.fromkeys("max_consecutive_errors every_k_schedule sync_period".split(), 2),
    **dict.fromkeys("inner optimizer base_optimizer fast_optimizer opt tx".split(), SGD),
    **dict.fromkeys(("max_backtracking_steps", "max_linesearch_steps"), 3),
    "should_transform_fn": lambda step: step > 0,
    "mask": {"w": True, "b": False},
    "freeze_mask": {"w": True, "b": False},
    "adv_optimizer": optax.sgd(0.01),
    "step_size_fn": lambda step: 0.1 / (step + 1),
    "transforms": {"w": SGD, "b": optax.adam(0.1)},
    "param_labels": {"w": "w", "b": "b"},
    "f": lambda updates, params: updates,
    "measure_name": "all",
    "measure": lambda updates: updates,
}
SPECIAL = {
    "chain": lambda: optax.chain(optax.clip(0.1), SGD),
    "named_chain": lambda: optax.named_chain(("sgd", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "inject_stateful_hyperparams": lambda: optax.inject_hyperparams(optax.sgd)(lambda i: i / 9),
    "scale_by_learning_rate": lambda: optax.scale_by_learning_rate(0.1),
    "scale_by_muon": lambda: optax.masked(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda _: optax.contrib.MuonDimensionNumbers(), tree
            )
        ),
        REQUIRED["mask"],
    ),
    "galore": lambda: optax.contrib.galore(0.1, rank=2, update_proj_gap=1),
    "scale_by_galore": lambda: optax.contrib.scale_by_galore(rank=2, update_proj_gap=1),
}
REFUSED = {
    "lookahead": "two sets of weights",
    "dpsgd": "each example's gradient",
    "differentially_private_aggregate": "each example's gradient",
}
# These call a function of the loss, which must cover the whole window.
LINE_SEARCHES = ("lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch")
HESSIANS = ("sophia", "hutchinson_estimator_diag_hessian")


def made(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    given = inspect.signature(FACTORIES[name]).parameters
    required = {key: REQUIRED[key] for key, each in given.items() if each.default is each.empty}
    return FACTORIES[name](**required, **({"key": jax.random.key(0)} if "key" in given else {}))


def loss_fn(params, x):
    return jnp.square(x @ params["w"] + params["b"] - 1).mean()


def trained(name, tx, cuts):
    def window(carry, x):
        params, state = carry
        whole = functools.partial(loss_fn, x=x)
        for start, end in cuts:
            value, grads = jax.value_and_grad(loss_fn)(params, x[start:end])
            given = {"loss_weight": end - start} if len(cuts) > 1 else {}
            given |= {} if name == "sam" else {"value": value}
            given |= {"grad": grads, "value_fn": whole} if name in LINE_SEARCHES else {}
            given |= {"obj_fn": whole} if name in HESSIANS else {}
            updates, state = tx.update(grads, state, params, **given)
            params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.jit(lambda params: jax.lax.scan(window, (params, tx.init(params)), X)[1])(PARAMS)


@pytest.mark.sample(
    "adamw",
    "MultiSteps",
    "inject_hyperparams",
    "muon",
    "momo",
    "reduce_on_plateau",
    "sam",
    "lookahead",
    "dpsgd",
    "lbfgs",
    "sophia",
)
@pytest.mark.skipif(not NEW_JAX, reason="The table is that of the newest optax.")
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", sorted(FACTORIES))
def test_each_optimizer_gives_the_big_batch_or_says_why_not(name):
    inner = made(name)
    tx = accumulate(inner, num_sub_batches=2)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            tx.init(PARAMS)
        return
    if name in LINE_SEARCHES + HESSIANS:
        with pytest.warns(UserWarning, match="must cover all of the window's data"):
            found = trained(name, tx, CUTS)
    else:
        found = trained(name, tx, CUTS)
    wanted = trained(name, optax.with_extra_args_support(inner), [(0, 12)])
    change = jax.tree.map(jnp.subtract, (found, wanted), (PARAMS, PARAMS))
    assert name == "set_to_zero" or distance(*change) < 1e-4
    close(found, wanted, rtol=1e-4, atol=1e-5)


def test_the_guide_lists_every_exception():
    guide = pathlib.Path(__file__).parents[3] / "docs" / "optax.md"
    missing = [
        n for n in (*REFUSED, *LINE_SEARCHES, *HESSIANS) if f"`{n}`" not in guide.read_text()
    ]
    assert missing == []


def test_momo_after_a_dropped_last_sub_batch():
    tx = accumulate(
        getattr(optax.contrib, "momo", optax.polyak_sgd)(), num_sub_batches=2, on_anomaly="drop"
    )
    params = jnp.ones(2)
    state = tx.update(params, tx.init(params), params, value=2.0)[1]
    updates, _ = tx.update(params * np.nan, state, params, value=np.nan)
    close(updates, [-1, -1], rtol=1e-5)


CLIPPERS = {
    "global": optimizers.clip_by_global_norm,
    "tensor": optimizers.clip_by_tensor_norm,
    "group": lambda max_norm, **options: optimizers.clip_by_group(
        [optimizers.ClipGroup(name="all", patterns=["w"], max_norm=max_norm)], **options
    ),
}
GRADS = {"w": jnp.array([3.0, 4.0])}


@pytest.mark.parametrize("kind", CLIPPERS)
def test_tree_map_params_passes_over_a_clipper(kind):
    inner = optax.chain(CLIPPERS[kind](1.0, per_variable=True), optax.adam(0.1))
    tx = accumulate(inner, num_sub_batches=2)
    marked = optax.tree_map_params(tx, lambda _: "weight", tx.init(GRADS))
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 3
    assert jax.tree.structure(marked) == jax.tree.structure(tx.init(GRADS))


@pytest.mark.parametrize(
    ("kind", "p", "norm"),
    [("tensor", 2, 5), *(("global", *each) for each in [(2, 5), (1, 7), (np.inf, 4), (0, 1)])],
)
def test_a_threshold_on_a_schedule(kind, p, norm):
    given = {} if p == 2 else {"norm_type": p}
    tx = optax.inject_hyperparams(CLIPPERS[kind])(max_norm=lambda step: 0.5 / (step + 1), **given)
    steps, _ = feed(tx, [GRADS] * 2)
    close(steps, [{"w": -GRADS["w"] * scale / norm} for scale in (0.5, 0.25)], rtol=1e-5)


def test_several_clippers_need_no_names():
    def stepped(clip):
        parts = {
            name: optax.chain(clip(limit), optax.sgd(1.0))
            for name, limit in (("b", 0.1), ("w", 1.0))
        }
        inner = optax.multi_transform(parts, {"w": "w", "b": "b"})
        return feed(accumulate(inner, num_sub_batches=1), [PARAMS])

    steps, state = stepped(optimizers.clip_by_global_norm)
    close(steps, stepped(optax.clip_by_global_norm)[0])
    close([metrics(state)[f"{name}/max_norm"] for name in ("clip", "clip_2")], [0.1, 1])


def test_a_clipper_under_vmap_and_grad():
    def clipped(tx, rows):
        return jax.vmap(lambda row: tx.update(row, tx.init(row))[0])(rows)[:, 0].sum()

    ours, theirs = (
        jax.value_and_grad(clipped, 1)(module.clip_by_global_norm(1.5), X[0])
        for module in (optimizers, optax)
    )
    close(ours, theirs, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (lambda: sparse.BCOO((jnp.ones(2), jnp.zeros((2, 1), int)), shape=(3,)), "is a BCOO"),
        (lambda: "text", "is a str"),
    ],
)
def test_a_leaf_that_cannot_be_measured(leaf, message):
    for tx in (optimizers.clip_by_global_norm(1.0), accumulate(SGD, num_sub_batches=2)):
        with pytest.raises(TypeError, match=f"gradient of w {message}"):
            tx.update({"w": leaf()}, tx.init({"w": jnp.ones(3)}))
    with pytest.raises(TypeError, match=message):
        optimizers.global_norm(leaf())


def test_a_guard_may_call_a_metric_alarms():
    class Mine(optimizers.Guard):
        def init(self):
            return {"alarms": jnp.ones((), int)}

    tx = accumulate(SGD, num_sub_batches=1, guard=[Mine(), optimizers.stop_after(1)])
    optimizers.raise_if_stopped(feed(tx, [1.0])[1])
    with pytest.raises(optimizers.DeadRunError):
        optimizers.raise_if_stopped(feed(tx, [np.nan])[1])


@pytest.mark.parametrize("guard", [None, optimizers.noise_scale()])
@pytest.mark.parametrize("before", [optax.identity(), optax.scale(2.0)])
def test_the_clip_inside_spans_the_shards_with_or_without_a_guard(guard, before):
    inner = optax.chain(before, optimizers.clip_by_global_norm(1.0))
    tx = accumulate(inner, num_sub_batches=2, sharded_over="x", guard=guard)

    def window(shard):
        return tx.update(shard, tx.update(shard, tx.init(shard))[1])[0]

    close(jax.pmap(window, "x", devices=devices(2))(jnp.array([3.0, 4.0])), [0.6, 0.8])


@pytest.mark.skipif(not NEW_JAX, reason="The oldest optax has no L-BFGS.")
def test_a_line_search_refuses_the_loss_in_its_own_words():
    def value_fn(w):
        return jnp.square(w - 1).sum()

    def step(tx, **more):
        value, grad = jax.value_and_grad(value_fn)(w := jnp.zeros(2))
        return tx.update(grad, tx.init(w), w, value=value, grad=grad, value_fn=value_fn, **more)[0]

    close(step(accumulate(optax.lbfgs(), num_sub_batches=1), loss=2.0), step(optax.lbfgs()))


def test_a_flush_finds_the_keyword_that_the_last_of_a_chain_takes():
    def update(updates, state, params=None, *, value):
        return updates / (1 + value), state

    last = optax.GradientTransformationExtraArgs(lambda params: (), update)
    first = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda x, state, params, *, value, **others: (x * value, state)
    )
    tx, w = accumulate(optax.chain(first, last), num_sub_batches=4), jnp.ones(2)
    _, state = tx.update(w, tx.init(w), w, value=jnp.float32(3))
    close(tx.update(0 * w, state, w, flush=True, loss_weight=0)[0], 0.75 * w)
