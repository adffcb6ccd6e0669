"""Layers from Flax and Equinox, as their authors wrote them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import close, distance
from splitting import assert_same, integers, normal

from paxclip.optimizers import accumulate_value_and_grad, explain, sub_batched

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
BATCH = {"x": normal(0, 8, 6, 4), "lengths": 1 + integers(1, 6, 8), "labels": integers(2, 3, 8)}


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        real = jnp.arange(6) < lengths[:, None]
        mask = nn.combine_masks(nn.make_causal_mask(real), nn.make_attention_mask(real, real))
        options = {"dropout_rate": 0.2, "broadcast_dropout": False, "deterministic": False}
        x += nn.MultiHeadDotProductAttention(2, **options)(nn.LayerNorm()(x), mask=mask)
        return nn.Dropout(0.2, deterministic=False)(nn.gelu(nn.Dense(8)(x)))


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        def block(module, x, _):
            return nn.Dense(4)(Attention()(x, lengths)), None

        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
        return nn.scan(nn.remat(block), length=2, **options)(self, x, None)[0]


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3))(x[..., None]))
        x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.GroupNorm(2)(nn.ConvTranspose(4, (2, 2), (2, 2))(x))
        return nn.avg_pool(nn.Conv(4, (3, 3), feature_group_count=4, padding="CIRCULAR")(x), (2, 2))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(4)), nn.RNN(nn.GRUCell(4)))
        carry, y = nn.RNN(nn.GRUCell(4))(
            both(x, seq_lengths=lengths), seq_lengths=lengths, return_carry=True
        )
        return y + carry[:, None]


class Experts(nn.Module):
    """Each pair of rows is routed together, to experts of limited capacity."""

    @nn.compact
    def __call__(self, x, lengths):
        groups = x.reshape(-1, 12, 4)
        gates = nn.softmax(nn.Dense(3)(groups))
        chosen = nn.one_hot(jax.lax.top_k(gates, 1)[1][..., 0], 3)
        places = nn.one_hot(chosen.cumsum(1) - 1, 4) * chosen[..., None]
        experts = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})(4)
        y = experts(jnp.einsum("gtec,gtd->egcd", places, groups))
        self.sow("losses", "balance", jnp.sum(gates.mean((0, 1)) * chosen.mean((0, 1))))
        return jnp.einsum("gtec,gte,egcd->gtd", places, gates, y).reshape(x.shape)


def scored(y, batch):
    logits = y.reshape(len(y), -1)
    logits = logits @ normal(3, logits.shape[1], 3)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def assert_split(loss_fn, params, passes, group_size=1):
    plan = explain(loss_fn, params, BATCH, num_sub_batches=4)
    assert (plan.passes, plan.group_size, plan.cannot_drop) == (passes, group_size, None)
    assert plan.whole_share < 0.05


@pytest.mark.parametrize(
    ("model", "passes", "group_size"),
    [
        (Attention(), 1, 1),
        (Stacked(), 1, 1),
        (Convolutional(), 2, 1),
        (Recurrent(), 1, 1),
        (Experts(), 2, 2),
    ],
    ids=lambda each: type(each).__name__,
)
def test_linen(model, passes, group_size):
    variables = jax.jit(model.init)({"params": KEY, "dropout": KEY}, BATCH["x"], BATCH["lengths"])
    variables.pop("losses", None)

    def loss_fn(params, batch):
        options = {"rngs": {"dropout": KEY}, "mutable": ["batch_stats", "losses"]}
        y, state = model.apply(
            variables | {"params": params}, batch["x"], batch["lengths"], **options
        )
        return scored(y, batch) + sum(jax.tree.leaves(state.get("losses"))), state

    assert_split(loss_fn, variables["params"], passes, group_size)
    (_, state), grads = assert_same(loss_fn, variables["params"], BATCH, has_aux=True)
    result = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))(
        variables["params"], BATCH
    )
    assert distance(result.grads, grads) < 1e-5
    close(result.aux, state, 1e-5, 1e-7)


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox", reason="The core environment runs this.")


def test_equinox_with_its_state_and_a_key_for_each_row(eqx):
    class Model(eqx.Module):
        layers: tuple

        def __call__(self, x, state, key):
            convolution, norm, attention, cell, dropout = self.layers
            x, state = norm(convolution(x.T), state)
            x = dropout(attention(*[jax.nn.relu(x.T)] * 3, key=key), key=key)
            return jax.lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(4), x)[0], state

    def build():
        return Model(
            (
                eqx.nn.Conv1d(4, 4, 3, key=KEY),
                eqx.nn.BatchNorm(4, "rows", mode="batch"),
                eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=KEY),
                eqx.nn.GRUCell(4, 4, key=KEY),
                eqx.nn.Dropout(0.2),
            )
        )

    def loss_fn(model, batch, state, key):
        mapped = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
        y, state = mapped(batch["x"], state, jax.random.split(key, len(batch["x"])))
        return scored(y, batch), state

    model, state = eqx.nn.make_with_state(build)()
    assert explain(loss_fn, model, BATCH, state, KEY, num_sub_batches=4).whole_share < 0.05
    found, wanted = (
        eqx.filter_jit(eqx.filter_value_and_grad(each, has_aux=True))(model, BATCH, state, KEY)
        for each in (sub_batched(loss_fn, num_sub_batches=4, has_aux=True), loss_fn)
    )
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    assert distance(found[1], wanted[1]) < 1e-5
    close(found[0], wanted[0], 1e-5, 1e-7)


def test_nnx_modules_are_updated_in_place(eqx):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(4, 4, 3, rngs=rngs)
            self.norm, self.tied = nnx.BatchNorm(4, rngs=rngs), self.first
            self.attention = nnx.MultiHeadAttention(
                2, 4, dropout_rate=0.1, decode=False, deterministic=False, rngs=rngs
            )
            self.recurrent = nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs), rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            x = self.attention(self.norm(self.first(x)))
            self.sow(nnx.Intermediate, "size", jnp.abs(x).mean())
            return self.dropout(self.tied(self.recurrent(x)))

    def loss_fn(model, batch):
        return scored(model(batch["x"]), batch)

    def trained(function):
        model, step = Model(nnx.Rngs(0)), nnx.jit(nnx.value_and_grad(function))
        return [step(model, BATCH) for _ in range(2)], nnx.state(model, nnx.Not(nnx.RngKey))

    assert_split(loss_fn, nnx.eval_shape(lambda: Model(nnx.Rngs(0))), 2)
    found, wanted = trained(sub_batched(loss_fn, num_sub_batches=4)), trained(loss_fn)
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    assert distance(found[0], wanted[0]) < 1e-5
    close(found[1], wanted[1], 1e-5, 1e-7)
