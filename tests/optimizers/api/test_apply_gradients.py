import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from helpers import NEW_JAX, UNCHECKED, close, distance, mesh, same_bits, shard_map
from jax.sharding import PartitionSpec as P

from paxclip import optimizers
from paxclip.optimizers import apply_gradients

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32) * np.arange(1, 13)[:, None]
PARTS = [X[:2], X[2:9], X[9:]]
PARAMS = {"w": jnp.array([1.0, -2, 3]), "b": jnp.array(-0.0)}


def gradient(params, x):
    return jax.grad(lambda p: jnp.mean(jnp.square(x @ p["w"] + p["b"] - 1)))(params)


def inner(clip=optimizers.clip_by_global_norm):
    return optax.chain(clip(1.0), optax.adamw(0.1, weight_decay=0.3))


def stepping(tx, jit=True):
    return (jax.jit if jit else lambda f: f)(functools.partial(apply_gradients, tx))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("in_chain", [False, True])
def test_windows_give_the_big_batch_s_weights_and_other_calls_change_no_bit(in_chain, jit):
    tx, whole = optimizers.accumulate(inner(), num_sub_batches=3), inner(optax.clip_by_global_norm)
    tx = optax.chain(optax.identity(), tx) if in_chain else tx
    step, (params, state), (wanted, own) = (
        stepping(tx, jit),
        *((PARAMS, each.init(PARAMS)) for each in (tx, whole)),
    )
    for _ in range(2):
        before = params
        for x in (PARTS[0], np.full((1, 3), np.nan), *PARTS[1:]):
            same_bits(params, before)
            params, state = step(gradient(params, x), state, params, loss_weight=len(x))
        updates, own = whole.update(gradient(wanted, X), own, wanted)
        wanted = optax.apply_updates(wanted, updates)
        close(params, wanted, 1e-5)


@pytest.mark.parametrize("length", [1, 2])
def test_calls_of_update_can_take_turns_with_it_in_any_dtype(length):
    params = {"w": jnp.ones(3, jnp.bfloat16), "order": jnp.arange(3), "z": jnp.ones(2, "complex64")}
    grads = {"w": jnp.arange(3.0), "order": np.zeros(3, jax.dtypes.float0), "z": params["z"] * 1j}
    tx = optimizers.accumulate(optax.sgd(0.25, momentum=0.5), num_sub_batches=length)

    @jax.jit
    def by_update(state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    gated = jax.jit(lambda state, params: apply_gradients(tx, grads, state, params))
    found, wanted = [(params, tx.init(params))] * 2
    for step in (gated, by_update, by_update, gated):
        found, wanted = step(*found[::-1]), by_update(*wanted[::-1])
        same_bits((found[0], found[1].inner), (wanted[0], wanted[1].inner))
    assert distance(found[0]["w"], params["w"]) > 0.1


def test_a_call_without_a_step_does_no_work_on_the_weights():
    params, grads = jnp.ones((64, 48), jnp.float16), jnp.ones((64, 48))
    tx = optimizers.accumulate(optax.adamw(0.1), num_sub_batches=4)

    def operations(step):
        hlo = jax.jit(step, donate_argnums=(0, 1)).lower(tx.init(grads), params).compile().as_text()
        entry = hlo[hlo.index("ENTRY") :].splitlines()
        return [x for x in entry if "= f16[64,48]" in x and (" fusion(" in x or " copy(" in x)]

    assert not operations(lambda state, params: apply_gradients(tx, grads, state, params)[::-1])
    assert operations(
        lambda s, p: (lambda u, s: (s, optax.apply_updates(p, u)))(*tx.update(grads, s, p))
    )


def test_a_leaf_without_a_gradient_stays():
    params, grads = PARAMS | {"act": jax.nn.relu}, {"w": jnp.ones(3), "b": None, "act": None}
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1)
    new, _ = apply_gradients(tx, grads, tx.init(grads), params)
    close(new["w"], [0, -3, 2])
    assert (new["b"], new["act"]) == (params["b"], jax.nn.relu)


def test_shards_make_one_step_together():
    tx = optax.chain(optimizers.clip_by_global_norm(1.0), optax.sgd(1.0))
    tx = optimizers.accumulate(tx, num_sub_batches=2, sharded_over="x")

    def window(params):
        state, grads = tx.init(params), params
        for each in (jnp.where(grads > 3, jnp.nan, grads), grads, grads):
            params, state = apply_gradients(tx, each, state, params)
        return params

    specs = {"mesh": mesh((2,), ("x",)), "in_specs": P("x"), "out_specs": P("x")}
    close(jax.jit(shard_map(window, **specs, **UNCHECKED))(jnp.array([3.0, 4.0])), [2.4, 3.2])


def test_a_train_state_s_own_method_still_runs():
    class Averaging(train_state.TrainState):
        average: dict

        def apply_gradients(self, **given):
            new = super().apply_gradients(**given)
            return new.replace(average=new.params)

    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=1)
    plain = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    own = Averaging.create(apply_fn=None, params=PARAMS, tx=tx, average=PARAMS)
    plain, own = (optimizers.update_train_state(each, PARAMS) for each in (plain, own))
    close([plain.params["w"], own.average["w"]], [np.zeros(3)] * 2)
    assert plain.step == own.step == 1


@pytest.mark.skipif(not NEW_JAX, reason="Pax's Flax has no NNX")
def test_an_nnx_optimizer_ends_as_after_its_own_update():
    from flax import nnx

    class Counting(nnx.Optimizer):
        def update(self, model, grads, **given):
            self.step[...] += 10
            return super().update(model, grads, **given)

    class Doubled(nnx.LoRAParam):
        def get_value(self, **options):
            return 2 * super().get_value(**options)

    def train(update, kind=nnx.Optimizer):
        model = nnx.LoRALinear(3, 2, lora_rank=1, rngs=nnx.Rngs(0))
        model.lora.lora_a = Doubled(model.lora.lora_a[...])
        tx = optimizers.accumulate(inner(), num_sub_batches=3)
        optimizer = kind(model, tx, wrt=nnx.LoRAParam)

        @nnx.jit
        def step(optimizer, model, x):
            grads = nnx.grad(lambda m: jnp.mean(jnp.square(m(x) - 1)))(model)
            update(optimizer, grads, model, loss_weight=len(x))

        for x in PARTS * 2:
            step(optimizer, model, x)
        return nnx.state(model), optimizers.metrics(optimizer), optimizer.step[...]

    wanted = train(lambda optimizer, grads, model, **given: optimizer.update(model, grads, **given))
    close(train(apply_gradients), wanted, 1e-5)
    assert wanted[1]["accumulate/optimizer_steps"] == 2
    assert train(apply_gradients, Counting)[2] == 66


@pytest.mark.skipif(not NEW_JAX, reason="Equinox needs the newest JAX")
def test_an_equinox_model():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    grad = eqx.filter_grad(lambda m, x: jnp.mean(jnp.square(jax.vmap(m)(x) - 1)))
    wanted = eqx.apply_updates(model, jax.tree.map(jnp.negative, grad(model, X)))
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=3)
    state, step = tx.init(model), eqx.filter_jit(apply_gradients)
    for x in PARTS:
        model, state = step(tx, grad(model, x), state, model, loss_weight=len(x))
    assert distance(*(eqx.filter(each, eqx.is_array) for each in (model, wanted))) < 1e-6
    assert model.activation is wanted.activation


def test_mistakes_are_named():
    tx = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=2)
    state = tx.init(PARAMS)
    assert tx.update.__name__ == "update"
    with pytest.raises(TypeError, match="lacks an argument"):
        apply_gradients(tx, PARAMS, state)
    with pytest.raises(ValueError, match="grads does not fit params"):
        apply_gradients(tx, PARAMS, PARAMS, state)
    with pytest.raises(ValueError, match="shapes differ"):
        apply_gradients(tx, PARAMS, state, PARAMS | {"w": jnp.ones((2, 3))})
    with pytest.raises(ValueError, match="loss_weight= has no effect"):
        apply_gradients(optax.sgd(1.0), PARAMS, optax.sgd(1.0).init(PARAMS), PARAMS, loss_weight=0)
