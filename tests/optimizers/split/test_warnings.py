"""The warning of a plan that saves little memory, and the advice in it."""

import importlib
import re
import sys

import costly
import jax
import jax.numpy as jnp
import pytest
from costly import CHEAP, COSTLY, W, X, shaped
from helpers import NEW_JAX, UNCHECKED, explicit_mesh, mesh, shard_map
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
@pytest.mark.sample("late", "long rows")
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


def test_a_derivative_of_all_rows_is_said_to_be_beyond_a_mark():
    normalized = with_vjp(lambda x: x, lambda _, g: (g / jnp.linalg.norm(g),))
    said = warning(costly.around(lambda w, h: normalized(h), 1, 2), W, X)
    assert "No mark helps if a custom derivative needs all rows at once" in said


def test_under_a_vmap_the_user_s_own_function_is_the_one_to_mark(library):
    def solve(h):
        return library.kernel(h)

    said = warning(costly.around(lambda w, h: jax.vmap(solve)(h), 1, 2), W, X)
    assert f"above it at {__file__}:{solve.__code__.co_firstlineno}." in said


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
