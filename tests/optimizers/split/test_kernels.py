"""A kernel is split where its grid proves that right, and is joined otherwise."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention import WIDTH, interpreting, shard_map, splash
from helpers import NEW_JAX, close, distance, equations, mesh
from jax._src.state import primitives as state
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention
from jax.sharding import PartitionSpec as P
from splitting import assert_same, integers, normal, plan_of

from paxclip import optimizers
from paxclip.optimizers._split.sizes import dropping, means

pytestmark = pytest.mark.filterwarnings("ignore:paxclip. the result is right")
COMPILING = pl.pallas_call
X, W, TABLE = normal(0, 16, 4), normal(1, 4, 4), normal(2, 16, 4)


@pytest.fixture(autouse=True)
def _interpreting():
    with interpreting():
        yield


def spec(index_map=lambda i, *_: (i, 0), rows=1, **options):
    return pl.BlockSpec(block_shape=(rows, 4), index_map=index_map, **options)


ROW, FIRST = spec(), spec(lambda *_: (0, 0))
SCRATCH = [tpu.VMEM((1, 4), jnp.float32)]


def call(kernel, *xs, specs=None, out=ROW, grid=None, scratch=(), prefetch=(), axes=None, **more):
    """By default each step has one row of each array."""
    grid_spec = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(prefetch),
        grid=grid or (len(xs[0]),),
        in_specs=specs or [ROW] * len(xs),
        out_specs=out,
        scratch_shapes=scratch,
    )
    if axes:
        fields = {"dimension_semantics": axes}
        more["compiler_params"] = tpu.CompilerParams(**fields) if NEW_JAX else {"mosaic": fields}
    like = jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype)
    return pl.pallas_call(kernel, like, grid_spec=grid_spec, **more)(*prefetch, *xs)


def writing(function):
    """The kernel that writes a function of its operands' blocks."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return kernel


SINE, TIMES = writing(jnp.sin), writing(jnp.multiply)


def through_scratch(x, out, scratch):
    scratch[...] = jnp.sin(x[...])
    out[...] = scratch[...]


def running_sum(x, out, scratch):
    """The data say where it starts, so that it does not ask for its place."""
    scratch[...] = x[...] + jnp.where(x[0, 0] == np.asarray(X)[0, 0], 0, scratch[...])
    out[...] = scratch[...]


def restarted(is_first):
    def kernel(x, out, scratch):
        @pl.when(is_first(x))
        def _():
            scratch[...] = jnp.zeros_like(scratch)

        scratch[...] += x[...]
        out[...] = scratch[...]

    return kernel


def in_two_steps(kernel, x):
    axes = ("parallel", "arbitrary")
    return call(kernel, x, scratch=SCRATCH, grid=(len(x), 2), axes=axes)


def in_halves(read):
    def kernel(x, out, scratch):
        scratch[0, :2] = x[0, :2]
        out[0, :2], out[0, 2:] = scratch[0, read], x[0, 2:]
        scratch[...] = x[...]

    return kernel


def exchanging(x, out, scratch):
    out[...] = state.ref_swap(scratch, ..., x[...])


def set_in_a_loop(x, out, scratch):
    turns = jnp.int32(x[0, 0] > 0)
    jax.lax.fori_loop(0, turns, lambda *_: SINE(x, scratch), None)
    out[...] = scratch[...]


def set_last(x, out, scratch):
    """Only the last step of a row sets it, so that the first reads the row's before."""
    pl.when(pl.program_id(1) == 1)(lambda: SINE(x, scratch))
    pl.when(pl.program_id(1) == 0)(lambda: SINE(scratch, out))


BY_SECOND = {"specs": [spec(lambda _, i: (i, 0))], "out": spec(lambda _, i: (i, 0))}
PARALLEL = {"scratch": SCRATCH, "axes": ("parallel",)}


def into_shared(x, shared, out):
    @pl.when(x[0, 0] < 9)
    def _():
        shared[...] += x[...]

    out[...] = shared[...]


def into_result(x, _, out):
    out[...] += x[...]


def noisy(x, out):
    out[...] = x[...] * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)


def in_blocks(x, rows):
    blocks, kernel = spec(rows=rows), writing(lambda x: x - x.mean(0))
    return call(kernel, x, specs=[blocks], out=blocks, grid=(-(-len(x) // rows),))


def by_vmap(x, kernel, **options):
    return jax.vmap(lambda row: call(kernel, row, **options))(jnp.stack([x, -x], 1))


def dynamic(size):
    return jnp.int32(size) + 0


def unblocked(x):
    if NEW_JAX:
        return call(SINE, x, specs=[spec(rows=pl.Element(1))])
    return call(SINE, x, specs=[spec(indexing_mode=pl.unblocked)])


PLACE = writing(lambda x: x + pl.program_id(0))
SPLIT = {
    "no scratch": lambda x: call(SINE, x),
    "scratch that each step sets": lambda x: call(through_scratch, x, scratch=SCRATCH),
    "scratch that a row's first step sets": lambda x: in_two_steps(
        restarted(lambda _: pl.program_id(1) == 0), x
    ),
    "the part of a scratch that is set": lambda x: call(in_halves(slice(2)), x, **PARALLEL),
    "scratch, vmapped": lambda x: by_vmap(x, through_scratch, scratch=SCRATCH),
    "the place along another axis, vmapped": lambda x: by_vmap(x, PLACE),
    "the second axis": lambda x: call(PLACE, x, grid=(2, len(x)), **BY_SECOND),
    "a shared operand": lambda x: call(TIMES, x, W, specs=[ROW, FIRST]),
    "a whole operand with rows": lambda x: call(TIMES, x, TABLE),
    "blocks of several rows": lambda x: in_blocks(x, 2),
    "blocks of two sizes": lambda x: call(
        writing(lambda x, pair: x * pair[:1] + pair[1:]),
        x,
        jnp.stack([x, x * x], 1).reshape(-1, 4),
        specs=[ROW, spec(rows=2)],
    ),
    "a shared prefetched index": lambda x: call(
        lambda _, *refs: TIMES(*refs),
        x,
        W,
        specs=[ROW, spec(lambda _, at: (at[0], 0))],
        prefetch=[jnp.int32([2])],
    ),
    "an alias of the same blocks": lambda x: call(SINE, x, input_output_aliases={0: 0}),
    "another axis that is dynamic": lambda x: call(SINE, x, grid=(len(x), dynamic(2))),
    "a baked number of rows": lambda x: call(writing(lambda row: row / len(x)), x),
}
JOINED = {
    "another part of a scratch": lambda x: call(in_halves(slice(2, 4)), x, **PARALLEL),
    "scratch that its first write reads": lambda x: call(exchanging, x, **PARALLEL),
    "scratch that a loop may not set": lambda x: call(set_in_a_loop, x, **PARALLEL),
    "scratch that a row's last step sets": lambda x: in_two_steps(set_last, x),
    "scratch that is read first": lambda x: call(running_sum, x, **PARALLEL),
    "scratch that the data restart": lambda x: call(
        restarted(lambda x: x[0, 0] == np.asarray(X)[0, 0]), x, **PARALLEL
    ),
    "scratch that an outer axis restarts": lambda x: call(
        restarted(lambda _: pl.program_id(0) == 0),
        x,
        grid=(2, len(x)),
        scratch=SCRATCH,
        axes=("parallel", "parallel"),
        **BY_SECOND,
    ),
    "its place": lambda x: call(PLACE, x, axes=("parallel",)),
    "its place, vmapped over another dimension": lambda x: jax.vmap(functools.partial(call, PLACE))(
        jnp.stack([x, -x])
    ),
    "a dynamic axis, and its size": lambda x: call(
        writing(lambda x: x * pl.num_programs(0)), x, grid=(dynamic(len(x)),)
    ),
    "a dynamic axis": lambda x: call(SINE, x, grid=(dynamic(len(x)),)),
    "another row's block": lambda x: call(SINE, x, specs=[spec(lambda i: (15 - i, 0))]),
    "one row's block for all": lambda x: call(TIMES, x, x, specs=[ROW, FIRST]),
    "another block that reads the axis": lambda x: call(
        TIMES, x, W, specs=[ROW, spec(lambda i: (i // 4, 0))]
    ),
    "a diagonal": lambda x: call(
        TIMES, x, jnp.tile(TABLE, 16), specs=[ROW, spec(lambda i: (i, i))]
    ),
    "a longer operand": lambda x: call(TIMES, x, jnp.concatenate([TABLE, -TABLE])),
    "an operand without blocks": lambda x: call(
        writing(lambda x, rows: x - rows.mean(0)), x, x, specs=[ROW, pl.BlockSpec()]
    ),
    "an unblocked operand": unblocked,
    "blocks larger than a piece": lambda x: in_blocks(x, 8),
    "a last block that is not full": lambda x: call(
        SINE, x, specs=[spec(rows=3)], out=spec(rows=3), grid=(6,)
    ),
    "a prefetched index for each row": lambda x: call(
        lambda _, *refs: SINE(*refs),
        x,
        specs=[spec(lambda i, order: (order[i], 0))],
        prefetch=[jnp.arange(16)[::-1]],
    ),
    "prefetched rows": lambda x: call(
        writing(lambda signs, x: x * signs[3]), x, prefetch=[jnp.int32(x[:, 0] > 0) + 1]
    ),
    "a write to a shared operand": lambda x: call(into_shared, x, W, specs=[ROW, FIRST]),
    "a shared result": lambda x: call(
        into_result, x, TABLE, specs=[ROW, FIRST], out=FIRST, input_output_aliases={1: 0}
    ),
    "a shared result that is only an alias": lambda x: call(
        lambda *_: None, x, TABLE, specs=[ROW, FIRST], out=FIRST, input_output_aliases={1: 0}
    ),
    "an alias of other blocks": lambda x: call(
        TIMES, x, TABLE, specs=[ROW, FIRST], input_output_aliases={1: 0}
    ),
    "a draw": lambda x: call(noisy, x),
}
CASES = SPLIT | JOINED


def is_split(function, name="pallas_call"):
    plan = plan_of(lambda w, x: (function(x) @ w).mean(), W, X)
    (step,) = (step for step, _ in plan.body.walk() if step.eqn and step.eqn.name == name)
    return all(step.recipe.results)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_split_only_where_its_grid_proves_it(name):
    assert is_split(CASES[name]) == (name in SPLIT)


@pytest.mark.sample("split")
@pytest.mark.parametrize("cases", [SPLIT, JOINED], ids=["split", "joined"])
def test_its_results_are_the_big_batch_s(cases):
    def whole(w, x):
        """The planner keeps rows together only for the sake of the loss."""
        results = {name: case(x) for name, case in cases.items()}
        # What the first row reads of a scratch that nothing has set is not defined.
        return (in_blocks(x, 2) @ w).mean(), jax.tree.map(jnp.nan_to_num, results)

    split = optimizers.sub_batched(whole, num_sub_batches=4, has_aux=True)
    close(jax.jit(split)(W, X), jax.jit(whole)(W, X), 1e-5, 1e-6)


@pytest.mark.skipif(not NEW_JAX, reason="These kernels are written for the newest Pallas.")
def test_kernels_that_the_interpreter_cannot_all_run_are_joined_too():
    def copying(x, anywhere, out):
        tpu.sync_copy(anywhere.at[:1], out)

    def seeded(x, out):
        out[...] = x[...] + tpu.prng_random_bits(x.shape)

    def printing(x, out):
        pl.debug_print("{}", x[0, 0])
        SINE(x, out)

    def naming(x, out):
        out[...] = x[...] + jax.lax.axis_index("rows")

    in_loop = writing(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + pl.program_id(0), x))
    assert not is_split(lambda x: call(in_loop, x))
    specs = [ROW, pl.BlockSpec(memory_space=pl.ANY)]
    assert not is_split(lambda x: call(copying, x, W, specs=specs))
    assert not is_split(lambda x: call(seeded, x))
    assert not is_split(lambda x: call(printing, x))
    assert not is_split(lambda x: call(naming, x, grid=(("rows", len(x)),)))


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has no such parameter.")
def test_a_piece_s_cost_estimate_is_its_share_and_does_not_keep_it_from_being_dropped():
    def loss(w, x):
        cost = pl.CostEstimate(flops=8 * len(x), transcendentals=x.size, bytes_accessed=0)
        return (call(SINE, x, cost_estimate=cost) @ w).mean()

    program = jax.make_jaxpr(optimizers.sub_batched(loss, num_sub_batches=4))(W, X)
    kernels = [eqn for eqn in equations(program.jaxpr) if eqn.primitive.name == "pallas_call"]
    assert {eqn.params["cost_estimate"].flops for eqn in kernels} == {32}
    assert dropping.finished(plan_of(loss, W, X)).obstacle is None


COUNTING = {
    "in its body": SPLIT["a baked number of rows"],
    "in its blocks": lambda x: in_blocks(x, len(x) // 4),
    "in an index map": lambda x: call(
        TIMES, x, TABLE, specs=[ROW, spec(lambda _: (len(x) - 1, 0))]
    ),
    "in another axis": lambda x: call(PLACE, x, grid=(len(x), len(x)), **BY_SECOND),
}


@pytest.mark.parametrize("name", COUNTING)
def test_no_sub_batch_is_dropped_where_a_kernel_counts_the_rows(name):
    plan = dropping.finished(plan_of(lambda w, x: (COUNTING[name](x) @ w).mean(), W, X))
    assert not plan.body.joins
    assert "changes with the number of rows" in plan.obstacle


def with_backward(kernel, **options):
    """A loss whose cotangent passes through a kernel, and has a scale that is known last."""

    def loss(w, x):
        function = jax.custom_vjp(lambda y: y)
        function.defvjp(lambda y: (y, y), lambda y, g: (call(kernel, g, y, **options),))
        return jnp.log(jnp.square(function(x @ w)).mean())

    return loss


def guarded(g, y, out):
    out[...] = jnp.zeros_like(out)

    @pl.when(g[0, 0] > 0)
    def _():
        out[...] = g[...]


def squaring_the_last(g, y, out, scratch):
    """What it reads was written further down, by the step before."""
    pl.when(pl.program_id(1) == 0)(lambda: writing(jnp.zeros_like)(g, scratch))
    out[...] = g[...] * scratch[...]
    scratch[...] = g[...]


def accumulating(g, y, out, scratch):
    scratch[...] = jnp.zeros_like(scratch)

    def add(_, factor):
        scratch[...] += jnp.where(y[...] > 0, g[...], 0) * factor
        return jnp.cos(factor)

    jax.lax.fori_loop(0, 2, add, y[...])
    out[...] = scratch[...]


def looped(step, is_open=False):
    def function(g, y):
        turns = dynamic(3) if is_open else 3
        return jax.lax.fori_loop(0, turns, lambda _, pair: step(*pair), (g, g))[0]

    return writing(function)


TWO_STEPS = {"scratch": SCRATCH, "grid": (16, 2), "axes": ("parallel", "arbitrary")}
LINEAR = {
    "a product": with_backward(writing(lambda g, y: g * jnp.cos(y))),
    "a masked sum in scratch": with_backward(accumulating, **TWO_STEPS),
    "a loop of sums": with_backward(looped(lambda a, b: (a + b, a))),
}
NOT_LINEAR = {
    "a clip": with_backward(writing(lambda g, y: jnp.clip(g, -0.01, 0.01))),
    "a shift": with_backward(writing(lambda g, y: g + y)),
    "a branch": with_backward(guarded),
    "a square in scratch": with_backward(squaring_the_last, **TWO_STEPS),
    "a later turn of a loop": with_backward(looped(lambda a, b: (b, b * b))),
    "a later turn of an open loop": with_backward(looped(lambda a, b: (b, b * b), is_open=True)),
    "a shift by an alias": with_backward(into_result, input_output_aliases={1: 0}),
}


@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
def test_a_kernel_s_body_shows_whether_a_derivative_is_linear(name):
    plan = plan_of((LINEAR | NOT_LINEAR)[name], W, X)
    assert not plan.body.joins
    assert plan.loss.needs_scale == (name in NOT_LINEAR)


@pytest.mark.sample("a clip")
@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
def test_the_gradient_is_right_in_either_case(name):
    assert_same((LINEAR | NOT_LINEAR)[name], W, X)


def test_a_total_that_picks_a_block_in_a_derivative_is_that_of_all_rows():
    def backward(_, g):
        picked = spec(lambda _, total: (jnp.int32(total[0] > 0), 0))
        kernel, total = lambda _, *refs: TIMES(*refs), g.sum()[None]
        return (call(kernel, g, W, specs=[ROW, picked], prefetch=[total]),)

    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, None), backward)
    assert_same(lambda w, x: jnp.square(function(x @ w)).mean(), W, X)


def test_a_grouped_product_is_linear_under_row_wise():
    @optimizers.row_wise
    def experts(x, w):
        choice = jnp.int32(x[:, 0] > 0)
        order, sizes = jnp.argsort(choice), jnp.bincount(choice, length=2)
        return megablox.gmm(x[order], w, sizes, jnp.float32, (8, 128, 128))[jnp.argsort(order)]

    # A width that is no multiple of the tiles makes the kernel mask the last one.
    plan = plan_of(lambda w, x: jnp.sin(experts(x, w)).mean(), *GROUPED)
    assert not plan.joins()
    assert not plan.loss.needs_scale


GROUPED = normal(3, 2, 160, 160), normal(4, 32, 160)


def on_mesh(attention):
    rows = P("data")
    return shard_map(attention, mesh=mesh((2,), ("data",)), in_specs=rows, out_specs=rows)


def flash(q, k, v, segments):
    ids = flash_attention.SegmentIds(segments, segments)
    return flash_attention.flash_attention(q, k, v, segment_ids=ids, causal=True)


def in_pairs(q, k, v, _):
    """A step has two rows, and sets each one's part of the scratch by itself."""
    sizes = flash_attention.BlockSizes.get_default(*q.shape[:3], *k.shape[2:])
    sizes = dataclasses.replace(sizes, block_b=2)
    return flash_attention.flash_attention(q, k, v, block_sizes=sizes)


def fused(q, k, v, segments):
    names = "q kv kv_compute q_dkv kv_dkv kv_dkv_compute".split()
    blocks = {f"block_{name}": WIDTH for name in names}
    sizes = splash_attention.BlockSizes(**blocks, use_fused_bwd_kernel=True)
    return splash(q, k[:, :1], v[:, :1], segments, block_sizes=sizes, attn_logits_soft_cap=9.0)


ATTENTION = {
    "splash": splash,
    "splash, fused and with shared keys": fused,
    "splash under shard_map": lambda *xs: on_mesh(splash)(*xs),
    "flash": flash,
    "flash in pairs of rows": in_pairs,
    "flash under vmap": lambda *xs: jax.vmap(flash)(*(x[:, None] for x in xs))[:, 0],
    "flash under shard_map and remat": lambda *xs: jax.checkpoint(on_mesh(flash))(*xs),
}
LENGTH = 2 * WIDTH
PROJECTION = normal(5, 3, 4, 2, WIDTH) / 8
TOKENS = {"x": normal(6, 16, LENGTH, 4), "segments": jnp.sort(integers(7, 2, 16, LENGTH))}


def attending(name):
    def loss(w, batch):
        q, k, v = jnp.einsum("btd,cdnh->cbnth", batch["x"], w)
        return jnp.square(ATTENTION[name](q, k, v, batch["segments"])).mean()

    return loss


@pytest.mark.sample("splash under shard_map", "flash in pairs")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_one_mean_from_which_any_sub_batch_may_be_dropped(name):
    plan = dropping.finished(plan_of(attending(name), PROJECTION, TOKENS))
    assert (plan.body.joins, plan.obstacle, plan.fewest) == ([], None, 1)
    assert isinstance(means.of(plan), means.OneMean)


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 gives no figures for a CPU.")
@pytest.mark.sample("flash")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_takes_a_scan_s_memory(name):
    loss = attending(name)

    def scan(w, batch):
        def add(total, rows):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(w, rows)), None

        parts = jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch)
        return jax.tree.map(lambda x: x / 8, jax.lax.scan(add, (0.0, 0 * w), parts)[0])

    split = jax.value_and_grad(optimizers.sub_batched(loss, num_sub_batches=8))
    ours, theirs = (jax.jit(f).lower(PROJECTION, TOKENS).compile() for f in (split, scan))
    for found, wanted in zip(ours(PROJECTION, TOKENS), theirs(PROJECTION, TOKENS), strict=True):
        assert distance(found, wanted) < 1e-5
    memory = [x.memory_analysis().temp_size_in_bytes for x in (ours, theirs)]
    assert memory[0] < 1.15 * memory[1]


@pytest.mark.sample("a product")
@pytest.mark.parametrize("name", ["a product", "splash under shard_map"])
def test_a_sub_batch_with_a_nan_is_dropped(name):
    loss = LINEAR.get(name) or attending(name)
    w, batch = (W, X) if name in LINEAR else (PROJECTION, TOKENS)
    bad = jax.tree.map(lambda x: x.at[5].set(np.nan) if x.dtype == np.float32 else x, batch)
    rest = jax.tree.map(lambda x: x[np.arange(16) % 8 != 5], batch)
    result = jax.jit(optimizers.accumulate_value_and_grad(loss, num_sub_batches=8))(w, bad)
    assert distance(result.grads, jax.jit(jax.grad(loss))(w, rest)) < 1e-5


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 lowers for another platform in another way.")
@pytest.mark.sample("splash")
@pytest.mark.parametrize("name", ["splash", "flash"])
def test_the_pieces_lower_for_a_tpu_and_run_each_kernel_once(name, monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", COMPILING)
    # At the other tests' length, the kernels' own `jit` has kept their interpreted traces.
    batch = jax.tree.map(lambda x: jnp.repeat(x, 2, 1), TOKENS)
    split = jax.value_and_grad(optimizers.sub_batched(attending(name), num_sub_batches=8))
    text = jax.jit(split).trace(PROJECTION, batch).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("tpu_custom_call") == 3
