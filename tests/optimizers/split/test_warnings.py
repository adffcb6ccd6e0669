"""The warning of a plan that saves little memory, and the advice in it."""

import importlib
import re
import sys

import costly
import jax
import jax.numpy as jnp
import pytest
from costly import CHEAP, COSTLY, W, X, shaped
from helpers import NEW_JAX, UNCHECKED, distance, explicit_mesh, mesh, shard_map
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from operations import with_vjp
from splitting import normal

from paxclip import optimizers
from paxclip.optimizers import accumulate_value_and_grad, explain, sub_batched
from paxclip.optimizers._split import graph

needs_types = pytest.mark.skipif(not NEW_JAX, reason="Old JAX's types name no mesh.")
CASES = COSTLY | CHEAP
LIBRARY = """
import costly
import jax
import jax.numpy as jnp
from helpers import NEW_JAX

def sort(tokens, choices):
    order = jnp.argsort(choices)
    return tokens[order], order

class Experts:
    def __call__(self, w, h):
        tokens = h.reshape(-1, h.shape[-1])
        grouped, order = sort(tokens, tokens[:, :4].argmax(1))
        return costly.layers(w, grouped, 2)[jnp.argsort(order)].reshape(h.shape)

def kernel(h):
    how = {"vmap_method": "expand_dims"} if NEW_JAX else {"vectorized": True}
    return h * jax.pure_callback(abs, costly.shaped(*h.shape), jax.lax.stop_gradient(h), **how)
"""


def warning(loss_fn, *args, length=8):
    return explain(loss_fn, *args, num_sub_batches=length).warning


def plain(w, x):
    return costly.layers(w, x, 2).mean()


@pytest.mark.parametrize("name", CASES)
def test_only_a_costly_plan_is_warned_of(name):
    assert bool(warning(*CASES[name])) == (name in COSTLY)


@pytest.mark.skipif(not NEW_JAX, reason="The old CPU compiler reports no memory.")
@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
@pytest.mark.sample("late", "long rows", "a generator")
@pytest.mark.parametrize("name", CASES)
def test_the_compiler_agrees(name):
    loss_fn, w, x, *more = CASES[name]

    def scan(w, x, *more):
        def add(total, rows):
            return total + jax.grad(loss_fn)(w, rows, *more), None

        return jax.lax.scan(add, jnp.zeros_like(w), x.reshape(8, -1, *x.shape[1:]))[0]

    ours, theirs = (
        jax.jit(f).lower(w, x, *more).compile().memory_analysis().temp_size_in_bytes
        for f in (jax.grad(sub_batched(loss_fn, num_sub_batches=8)), scan)
    )
    assert (ours > 2 * theirs) == (name in COSTLY)


@pytest.mark.parametrize("wrap", [sub_batched, accumulate_value_and_grad])
def test_each_entry_point_warns_with_what_explain_leads_with(wrap):
    loss_fn, *args = COSTLY["a callback"]
    plan = explain(loss_fn, *args, num_sub_batches=8)
    assert str(plan).startswith(f"Warning: {plan.warning}\n")
    with pytest.warns(UserWarning, match=re.escape(plan.warning)):
        jax.eval_shape(wrap(loss_fn, num_sub_batches=8), *args)


def test_more_sub_batches_promise_more():
    loss_fn = costly.around(costly.back, 16, 1)
    assert [bool(warning(loss_fn, W, X, length=k)) for k in (2, 64)] == [False, True]


def test_the_cause_is_the_join_that_costs_and_not_an_earlier_one():
    loss_fn = costly.around(costly.sorted_experts, 1, 1)
    said = warning(lambda w, x: loss_fn(w, x + x[::-1].cumsum(0)), W, X)
    assert f"sort at {costly.__file__}:{costly.permuted.__code__.co_firstlineno + 1}" in said


@pytest.mark.parametrize(
    ("name", "function"), [("sorted experts", "sorted_experts"), ("a callback", "called_back")]
)
def test_the_mark_that_it_names_in_the_user_s_code_ends_the_warning(name, function, monkeypatch):
    original = getattr(costly, function)
    place = f"{costly.__file__}:{original.__code__.co_firstlineno}."
    said = warning(*COSTLY[name])
    assert f"`@optimizers.row_wise` above it at {place}" in said
    assert said.endswith("check_accumulation.")
    monkeypatch.setattr(costly, function, optimizers.row_wise(original))
    middle = costly.sorted_experts if function == "sorted_experts" else costly.back
    assert warning(costly.around(middle, 1, 1), W, X) is None


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(graph, "_LIBRARIES", (*graph._LIBRARIES, str(tmp_path)))
    yield importlib.import_module("installed")
    del sys.modules["installed"]


def test_a_library_s_method_is_named_and_marked_from_outside(library):
    loss_fn = costly.around(library.Experts(), 1, 1)
    said = warning(loss_fn, W, X)
    assert re.search(r"in installed.sort at \S+installed.py:8, called from \S+costly.py", said)
    (line,) = re.findall("`(.*)`", said)
    assert line == "installed.Experts.__call__ = optimizers.row_wise(installed.Experts.__call__)"
    exec(line, {"installed": library, "optimizers": optimizers})
    assert warning(loss_fn, W, X) is None
    arrays = normal(0, 4, 4), normal(1, 4, 3, 4)
    assert optimizers.check_accumulation(loss_fn, *arrays, num_sub_batches=2).matches


def test_a_library_s_function_is_marked_where_the_user_calls_it(library):
    said = warning(costly.around(lambda w, h: library.kernel(h), 1, 2), W, X)
    assert f"call `optimizers.row_wise(installed.kernel)` in its place at {__file__}" in said


@pytest.mark.parametrize("name", ["a contrastive loss of many rows", "time first"])
def test_coupled_rows_get_no_mark(name):
    said = warning(*COSTLY[name])
    assert "row_wise would be wrong" in said
    assert "optimizers.row_wise" not in said


ALONG_TIME = {
    "a running sum": lambda w, h: h.cumsum(0),
    "a convolution": lambda w, h: jax.lax.conv_general_dilated(
        h, jnp.stack([w, w]), (1,), "SAME", dimension_numbers=("WNC", "WIO", "WNC")
    ),
    "attention": lambda w, h: jnp.einsum("srd,trd,tre->sre", h @ w, h, h, optimize=[(0, 1)] * 2),
    "a reversal": lambda w, h: h[::-1],
}


@pytest.mark.parametrize("name", ALONG_TIME)
def test_a_layer_along_time_gets_batch_axis_and_no_mark(name):
    loss_fn = costly.around(ALONG_TIME[name], 1, 2)
    said = warning(loss_fn, W, X)
    assert "give batch_axis=1" in said
    assert "optimizers.row_wise" not in said
    assert explain(loss_fn, W, X, num_sub_batches=8, batch_axis=1).warning is None


def test_a_mark_says_which_rows_it_is_for_and_takes_only_rows_that_are_first():
    loss_fn, *args = COSTLY["a callback"]
    assert "each of the 64 rows along its first dimension" in warning(loss_fn, *args)
    said = explain(loss_fn, *args, num_sub_batches=8, batch_axis=1).warning
    assert "move it into a function that takes and returns arrays with the rows first" in said


@pytest.mark.parametrize("aux", [lambda w, x: x, lambda w, x: x @ w])
def test_a_large_result_is_named_and_gets_no_mark(aux):
    said = warning(lambda w, x: ((x @ w[0]).mean(), aux(w, x)), W, shaped(64, 1024, 64))
    assert "returns an array of shape (64, 1024, 64)" in said
    assert "row_wise" not in said


@pytest.mark.parametrize(
    ("backward", "is_beyond"),
    [
        (lambda g: g / jnp.linalg.norm(g), True),
        (lambda g: jnp.round(g / abs(g).max(0)), True),
        (lambda g: costly.called_back(jnp.ones_like(g) + g), False),
    ],
)
def test_a_derivative_of_all_rows_gets_no_mark(backward, is_beyond):
    custom = with_vjp(lambda x: x, lambda _, g: (backward(g),))
    said = warning(costly.around(lambda w, h: custom(h), 1, 2), W, X)
    assert ("needs all rows at once" in said) == is_beyond
    assert ("optimizers.row_wise" in said) != is_beyond


def test_a_derivative_that_draws_for_all_rows_is_warned_of():
    def backward(h, key, g):
        return g + jax.random.uniform(key, g.shape), None

    def loss_fn(w, x, key):
        return jnp.sin(with_vjp(lambda h, key: h, backward)(x @ w, key)).mean()

    x = shaped(256, *X.shape[1:])
    assert warning(loss_fn, W, x, jax.random.key(0), length=16) is None
    text = warning(loss_fn, W, x, jax.random.key(0, impl="unsafe_rbg"), length=16)
    assert re.search(f"draws numbers for all rows at {__file__}.*threefry", text)


def test_a_sort_with_a_custom_derivative_gets_its_mark():
    permuted = jax.custom_vjp(lambda x, order: x[order])
    permuted.defvjp(lambda x, order: (x[order], order), lambda at, g: (g[at.argsort()], None))

    def experts(w, h):
        order = h[:, 0, 0].argsort()
        return permuted(costly.layers(w, permuted(h, order), 2), order.argsort())

    assert "`@optimizers.row_wise` above it" in warning(costly.around(experts, 1, 1), W, X)


def test_a_clip_of_a_weight_s_gradient_gets_no_mark():
    clipped = with_vjp(lambda x: x, lambda _, g: (g.clip(-1, 1),))
    said = warning(lambda w, x: costly.layers(clipped(w * x.mean()), x, 2).mean(), W, X)
    assert "row_wise cannot help" in said


def test_under_a_vmap_the_user_s_own_function_is_the_one_to_mark(library):
    def solve(h):
        return library.kernel(h)

    said = warning(costly.around(lambda w, h: jax.vmap(solve)(h), 1, 2), W, X)
    assert f"above it at {__file__}:{solve.__code__.co_firstlineno}." in said


def test_a_model_that_runs_on_noise_is_split_with_the_big_batch_s_draws():
    split, key = sub_batched(costly.adversarial, num_sub_batches=4), jax.random.key(1)
    jax.eval_shape(split, W, X, key)  # A warning would be an error.
    w, x = normal(0, 4, 4) / 4, normal(1, 8, 3, 4)
    ours, theirs = (jax.jit(jax.grad(f))(w, x, key) for f in (split, costly.adversarial))
    assert distance(ours, theirs) < 1e-5


def test_noise_that_does_not_follow_the_rows_is_warned_of():
    said = warning(lambda w, x: plain(w, x[:, 0]) + costly.adversarial(w, jnp.ones(X.shape)), W, X)
    assert "Pass all arrays with rows in the batch" in said


def test_fewer_rows_than_sub_batches():
    assert "its rows make only 2" in warning(plain, W, shaped(2, 4096, 64))
    assert warning(plain, W, shaped(7, 4096, 64)) is None


def constrained(on):
    rows = NamedSharding(on, P("x"))
    return lambda w, x: plain(w, jax.lax.with_sharding_constraint(x, rows))


def mapped(on):
    double = shard_map(lambda x: 2 * x, mesh=on, in_specs=P("x"), out_specs=P("x"), **UNCHECKED)
    return lambda w, x: plain(w, double(x))


@pytest.mark.parametrize("sharded", [constrained, mapped])
def test_fewer_rows_than_devices(sharded):
    given = sharded(mesh((4, 2), ("x", "y"))), W, shaped(16, 64)
    assert warning(*given, length=4) is None
    assert re.search("than the 4 devices.*give num_sub_batches=4", warning(*given, length=8))


@needs_types
@pytest.mark.parametrize("wrap", [sub_batched, accumulate_value_and_grad])
@pytest.mark.parametrize("make", [mesh, explicit_mesh])
def test_fewer_rows_than_the_devices_of_the_batch_s_mesh(make, wrap):
    with jax.set_mesh(on := make((4, 2), ("data", "model"))):
        x = jax.device_put(jnp.ones((8, 64)), NamedSharding(on, P("data")))
        jax.jit(wrap(plain, num_sub_batches=2)).trace(W, x)
        with pytest.warns(UserWarning, match="fewer rows than the 4 devices"):
            jax.jit(wrap(plain, num_sub_batches=4)).trace(W, x)


@needs_types
def test_what_shows_the_sharding_comes_before_the_names_of_axes():
    def constrained(w, x):
        return plain(w, jax.lax.with_sharding_constraint(x, P("data")))

    with jax.set_mesh(on := mesh((2, 4), ("data", "fsdp"))):
        x = jax.device_put(jnp.ones((8, 64)), NamedSharding(on, P("data")))
        jax.jit(sub_batched(constrained, num_sub_batches=4)).trace(W, x)
        assert warning(plain, W, x, length=4) is None


def test_an_array_s_own_sharding_shows_its_devices():
    x = jax.device_put(jnp.ones((8, 64)), NamedSharding(mesh((4, 2), ("x", "y")), P("x")))
    assert "fewer rows than the 4 devices" in warning(plain, W, x, length=4)


def test_printing_an_array_does_not_print_the_program_before_it():
    def doubled(x):
        for _ in range(8):
            x = x + x
        return x

    program = graph.Graph.of(jax.make_jaxpr(doubled)(1.0))
    assert len(repr(program.outputs)) < 200


def test_a_constraint_may_leave_the_rows_unconstrained():
    sharding = NamedSharding(mesh((2,), ("x",)), P(P.UNCONSTRAINED, None))

    def loss_fn(w, x):
        return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), sharding).mean()

    w, x = normal(0, 4, 4), normal(1, 8, 4)
    found = jax.jit(jax.grad(sub_batched(loss_fn, num_sub_batches=4)))(w, x)
    assert distance(found, jax.jit(jax.grad(loss_fn))(w, x)) < 1e-5
