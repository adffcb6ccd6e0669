"""Draws are the big batch's where the generator allows. Otherwise each sub-batch has its own, and
one draw has one value wherever it is read."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX, close, equations
from jax import lax
from operations import called_back
from splitting import plan_of

from paxclip import optimizers
from paxclip.optimizers._base import versions
from paxclip.optimizers._split.run.pieces import PieceProgram, State

ROWS, WIDTH = 8, 12
ZEROS = np.zeros((ROWS, WIDTH), np.float32)
GENERATORS = {
    "by position": ("threefry2x32", True),
    "in halves": ("threefry2x32", False),
    "rbg": ("rbg", False),
    "unsafe_rbg": ("unsafe_rbg", False),
}
KEY, RBG = jax.random.key(4), jax.random.key(0, impl="rbg")


def split(function):
    return optimizers.sub_batched(function, num_sub_batches=4)


def parameters(function):
    return inspect.signature(function).parameters


SAMPLERS = [
    name
    for name, function in sorted(vars(jax.random).items())
    if inspect.isfunction(function) and list(parameters(function))[:1] == ["key"]
]
ARGUMENTS = {
    **dict.fromkeys("b concentration df dfden dfnum lam loc mode scale".split(), 2.5),
    **dict.fromkeys("left lower minval".split(), 0),
    **dict.fromkeys("a d data maxval n right upper".split(), 3),
    "alpha": np.ones(2),
    "cov": np.eye(2),
    "logits": np.zeros(5),
    "mean": np.ones(2),
    "p": 0.5,
    "x": np.arange(ROWS * WIDTH),
}
"""For the parameters that have no default."""
OTHER_ARGUMENTS = {"multinomial": {"p": np.full(WIDTH, 1 / WIDTH)}, "wald": {"mean": 1.0}}


def sample(name, key, shape):
    """Floats of this shape. A function that makes keys is followed by a draw from them."""
    function = getattr(jax.random, name)
    required = [x.name for x in parameters(function).values() if x.default is x.empty]
    arguments = {x: ARGUMENTS[x] for x in required if x not in ("key", "shape")}
    if "shape" in parameters(function):
        arguments["shape"] = shape
    drawn = function(key, **arguments | OTHER_ARGUMENTS.get(name, {}))
    if jnp.issubdtype(drawn.dtype, jax.dtypes.prng_key):
        drawn = jax.random.uniform(drawn.ravel()[-1], shape)
    if drawn.shape[: len(shape)] != shape:
        drawn = drawn[: np.prod(shape)].reshape(shape)
    return jnp.float32(drawn.reshape(*shape, -1)[..., 0])


@pytest.mark.sample(
    "bits-by position", "laplace-in halves", "bernoulli-rbg", "split-unsafe", "fold_in-unsafe"
)
@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("name", SAMPLERS)
def test_each_sampler(name, generator):
    implementation, by_position = GENERATORS[generator]
    is_threefry = implementation == "threefry2x32"

    def one_row(key):
        return sample(name, key, (WIDTH,))

    key = jax.random.key(1, impl=implementation)
    try:
        program = jax.make_jaxpr(one_row)(key)
    except NotImplementedError as error:
        pytest.skip(str(error))
    # Plain JAX hangs on a mapped rbg loop, which draws from a first key that has stopped changing.
    primitives = {equation.primitive.name for equation in equations(program)}
    can_be_mapped = is_threefry or "while" not in primitives

    def draws(keys, x):
        """From one key, and from a key for each row, of which the first four are equal."""
        of_rows = [jax.vmap(one_row)(keys[1])] if can_be_mapped else []
        return tuple(x + drawn for drawn in (sample(name, keys[0], x.shape), *of_rows))

    def draws_read_twice(keys, x):
        def whole(keys):  # No rule cuts reversed rows.
            return [drawn[::-1] for drawn in draws(keys, ZEROS)]

        return draws(keys, x), whole(keys)

    with jax.threefry_partitionable(by_position):
        keys = jax.random.split(key, ROWS)
        keys = (keys[0], keys[np.array([1, 1, 1, 1, 4, 5, 6, 7])])
        drawn = jax.jit(split(draws))(keys, ZEROS)
        if is_threefry:
            close(drawn, jax.jit(draws)(keys, ZEROS), atol=1e-6)
            return
        in_pieces, reversed_rows = jax.jit(split(draws_read_twice))(keys, ZEROS)
    close(in_pieces, tuple(np.asarray(rows)[::-1] for rows in reversed_rows), atol=1e-6)
    for rows in drawn:
        assert len({np.asarray(rows)[first::4].tobytes() for first in range(4)}) == 4


def test_mixup_draws_a_share_for_each_row():
    def loss_fn(w, x, key):
        shares = jax.random.beta(key, 2, 2, (len(x),))
        return (w * x * shares).mean()

    w, x = jnp.ones(16), jnp.ones(16)
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=4)
    close(jax.jit(grad_fn)(w, x, key=KEY).grads, jax.jit(jax.grad(loss_fn))(w, x, KEY), rtol=1e-5)


def mask(key=RBG, shape=(16, 8)):
    return jnp.float32(jax.random.bernoulli(key, 0.5, shape))


def with_mask_drawn_again(x, key):
    """Dropout that stores no mask. Its derivative by `x` is the mask."""
    dropout = jax.custom_vjp(lambda x, key: x * mask(key))
    dropout.defvjp(
        lambda x, key: (dropout(x, key), key),
        lambda key, cotangent: (cotangent * mask(key)[::-1][::-1], None),
    )
    return dropout(x, key)


def bits(x):
    return x * (lax.rng_bit_generator(jax.random.key_data(RBG), x.shape)[1] >> 8)


TWICE = {
    "whole": (lambda x: x * mask(), lambda x: mask()),
    "another shape": (lambda x: x * mask(), lambda x: x.reshape(8, 16) * mask(shape=(8, 16))),
    "time first": (
        lambda x: x * mask() * np.arange(128).reshape(16, 8),
        lambda x: x.T * mask(shape=(8, 16)) * np.arange(128).reshape(8, 16),
    ),
    "in a loop": (
        lambda x: lax.scan(lambda h, _: (h * mask(), 0), x, None, 2)[0],
        lambda x: mask(),
    ),
    "whole in a branch": (
        lambda x: x * mask(),
        lambda x: lax.cond(RBG == RBG, lambda: mask().sum(), lambda: 0.0),
    ),
    "under remat": (jax.checkpoint(lambda x: x * mask()), lambda x: mask()),
    "in row_wise": (
        optimizers.row_wise(lambda x: called_back(x * mask())),
        lambda x: jnp.sin(mask()),
    ),
    "equal folds": (
        lambda x: x * mask(jax.random.fold_in(RBG, 1)),
        lambda x: mask(jax.random.fold_in(RBG, 1)),
    ),
    "equal splits": (
        lambda x: x * mask(jax.random.split(RBG)[1]),
        lambda x: mask(jax.random.split(RBG)[1]),
    ),
    "a fold that is worked out": (
        lambda x: x * mask(jax.random.fold_in(RBG, 1)),
        lambda x: mask(jax.random.fold_in(RBG, jnp.arange(2).sum())),
    ),
    "raw bits": (lambda x: x * (jax.random.bits(RBG, x.shape) >> 8), bits),
}


@pytest.mark.parametrize("name", TWICE)
def test_a_key_that_is_drawn_twice_gives_one_value(name):
    def sums(w, x):
        return [draw(w * x).sum() for draw in TWICE[name]]

    first, second = jax.jit(split(sums))(1.0, jnp.ones((16, 8)))
    close(first, second, rtol=1e-5)


def test_a_derivative_draws_again_what_its_function_drew():
    def loss_fn(x, rows):
        kept = with_mask_drawn_again(x * rows, RBG)
        return kept.sum(), kept

    split_loss = optimizers.sub_batched(loss_fn, num_sub_batches=4, has_aux=True)
    close(*jax.jit(jax.grad(split_loss, has_aux=True))(jnp.ones((16, 8)), jnp.ones((16, 8))))


def keys_by_folding(key):
    return [jax.random.fold_in(jax.random.fold_in(key, jnp.uint32(n)), 7) for n in range(3)]


@pytest.mark.parametrize("raw", [False, True], ids=["typed", "raw"])
@pytest.mark.parametrize("three_keys", [keys_by_folding, lambda key: jax.random.split(key, 3)])
def test_dropout_is_made_at_a_piece_s_size_beside_other_draws_of_that_size(three_keys, raw):
    def loss_fn(w, x, key):
        rows_first, time_first, of_weights = three_keys(key)
        dropped = (x * mask(rows_first)).T * mask(time_first, (8, 16))
        return ((w * mask(of_weights)) @ dropped).sum() + (x * mask(rows_first)).sum()

    with jax.default_prng_impl("rbg"):
        key = jax.random.PRNGKey(0) if raw else RBG
        program = jax.make_jaxpr(split(loss_fn))(jnp.ones((16, 8)), jnp.ones((16, 8)), key)
    drawn = [x.params["shape"] for x in equations(program) if x.primitive.name == "random_bits"]
    assert sorted(drawn) == [(4, 8), (4, 8), (8, 4), (16, 8)]


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_no_sub_batch_of_one_layer_repeats_one_of_another(implementation):
    key = jax.random.key(0, impl=implementation)

    def layers(w, x):
        keys = [key, *(jax.random.fold_in(key, layer) for layer in range(4))]
        return jnp.stack([x + jax.random.bits(layer, x.shape) for layer in keys], 1)

    assert len(np.unique(jax.jit(split(layers))(1.0, jnp.zeros(8, jnp.uint32)))) == 40


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_draws_inside_row_wise_are_the_big_batch_s(key):
    noisy = optimizers.row_wise(lambda x: x + jax.random.uniform(key, x.shape))
    close(jax.jit(split(lambda w, x: noisy(w * x)))(1.0, jnp.zeros(16)), noisy(jnp.zeros(16)))


def test_a_draw_without_a_key_is_refused():
    def loss_fn(w, x):
        return (w * x * lax.rng_uniform(0.0, 1.0, x.shape)).sum()

    line = loss_fn.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"without a key.*test_randomness.py:{line}.*jax.random"):
        split(loss_fn)(1.0, jnp.ones(16))


@pytest.mark.skipif(not NEW_JAX, reason="JAX 0.4.26 has neither these generators nor streams.")
def test_the_newer_generators_and_streams_give_the_big_batch_s_draws_where_they_can():
    def draws(w, x):
        of_rows = jax.vmap(
            lambda key, n: jax.random.bits(jax.random.split(jax.random.fold_in(key, n))[1], (3,)),
            (None, 0),
        )
        names = ("philox2x32", "philox4x32", "threefry4x32")
        streams = jax.random.bits(jax.random.key(0), x.shape, num_streams=2)
        return [of_rows(jax.random.key(0, impl=name), x) for name in names], x + streams[1]

    x = jnp.arange(8, dtype=jnp.uint32) // 2
    close(jax.jit(split(draws))(1.0, x), jax.jit(draws)(1.0, x), rtol=0)


@pytest.mark.sample
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_draws_are_the_big_batch_s_to_the_bit(dtype, by_position):
    def draw(key, x):
        return x ^ jax.random.bits(key, (3, *x.shape), dtype)

    x64 = jax.enable_x64 if NEW_JAX else jax.experimental.enable_x64
    with jax.threefry_partitionable(by_position), x64(dtype == "uint64"):
        x = jnp.zeros((15, 7), dtype)
        assert plan_of(draw, KEY, x, length=5).memory.pieces
        np.testing.assert_array_equal(
            optimizers.sub_batched(draw, num_sub_batches=5)(KEY, x), draw(KEY, x)
        )


@pytest.mark.parametrize("row", [8191, 16383])
def test_one_row_of_a_draw_with_more_than_2_to_the_32_elements(row):
    rows, width = 2**14, 2**19 + 3

    def draw(key, x):
        return x[:, None] ^ jax.random.bits(key, (rows, width))

    x = jnp.zeros(rows, jnp.uint32)
    with jax.threefry_partitionable(True):
        piece_program = PieceProgram(plan_of(draw, KEY, x, length=rows))
    (found,) = piece_program.run(State([x, KEY], {}), row, crossings=piece_program.crossings)[
        1
    ].values()
    counters = map(np.uint32, divmod(row * width + np.arange(width), 2**32))
    words = (jnp.full(width, each) for each in jax.random.key_data(KEY))
    np.testing.assert_array_equal(found[0], np.bitwise_xor(*versions.threefry(*words, *counters)))


def test_another_generator_gives_each_sub_batch_fresh_numbers_and_each_value_one_meaning():
    key = jax.random.key(0, impl="rbg")

    def noisy(w, x):
        return w * x + jax.random.uniform(key, x.shape)

    def twice(w, x):
        noise = jax.random.uniform(key, x.shape)
        return jnp.abs(jnp.sort(w * x + noise) - jnp.sort(noise)).sum()

    split = optimizers.sub_batched(noisy, num_sub_batches=4)
    assert len(set(split(1.0, jnp.zeros(16)).tolist())) == 16
    assert optimizers.sub_batched(twice, num_sub_batches=4)(1.0, jnp.zeros(16)) == 0
