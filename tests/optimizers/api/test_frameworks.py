"""NNX, Equinox and Flax's TrainState, each against the framework's own gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from helpers import close, distance, equations, explicit_mesh, mesh, put, same_bits, shard_map
from jax.sharding import PartitionSpec as P

from paxclip import optimizers
from paxclip.optimizers import Loss, accumulate, accumulate_value_and_grad

pytestmark = pytest.mark.slow
eqx = pytest.importorskip("equinox", reason="The core environment runs this.")
nnx = pytest.importorskip("flax.nnx")

X = np.float32(np.random.default_rng(0).normal(1, 1, (16, 4)))
BATCH = {"x": X, "mask": np.float32(np.arange(16) % 4 < np.arange(16) // 3 + 1)}


def loss_of(y, batch):
    count = batch["mask"].sum()
    return Loss(jnp.sum(jnp.square(y - 1).sum(1) * batch["mask"]) / count, count)


def loss_fn(model, batch):
    return loss_of(model(batch["x"]), batch)


def sub_batch(index, length=4):
    return jax.tree.map(lambda x: x[index::length], BATCH)


def noisy():
    rngs = nnx.Rngs(0)
    layers = (nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return nnx.Sequential(*layers)


def state_of(model):
    return nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))


def test_across_calls_a_skipped_sub_batch_leaves_the_statistics_alone():
    ours, plain = noisy(), noisy()
    tx = accumulate(optax.sgd(0.1), num_sub_batches=4, max_sub_batch_norm=1e3)
    optimizer = nnx.Optimizer(ours, tx, wrt=nnx.Param)

    @nnx.jit(static_argnums=3)
    def step(model, optimizer, x, is_told=True):
        told = {"before": nnx.clone(model)} if is_told else {}
        grads = nnx.grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizers.apply_gradients(optimizer, grads, model, loss_weight=1, **told)

    for x in (X, X * np.nan, 2 * X):
        step(ours, optimizer, x)
    plain(X), plain(2 * X)
    close(*(nnx.state(each, nnx.BatchStat) for each in (ours, plain)), 1e-5)
    with pytest.raises(ValueError, match=r"layers/1/mean: make before = nnx\.clone"):
        step(ours, optimizer, X, False)
    ours.eval()
    step(ours, optimizer, X, False)


def test_a_window_of_one_that_is_rejected_leaves_the_statistics_alone():
    class Never(optimizers.Guard):
        def reject_window(self, state, sample):
            return True

    model = noisy()
    tx = accumulate(optax.sgd(0.1), num_sub_batches=1, guard=Never())
    optimizer, before = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.clone(model)
    grads = nnx.grad(lambda model: loss_fn(model, BATCH).value)(model)
    for told in ({}, {"before": model}):
        with pytest.raises(ValueError, match="make before"):
            optimizers.apply_gradients(optimizer, grads, model, **told)
    optimizers.apply_gradients(optimizer, grads, model, before=before)
    same_bits(*(nnx.state(each, nnx.BatchStat) for each in (model, noisy())))
    result = accumulate_value_and_grad(loss_fn, num_sub_batches=2, wrt=nnx.Param)(model, BATCH)
    optimizers.apply_gradients(optimizer, result.grads, model, loss_weight=result.weight)


def test_taken_one_by_one_streams_and_statistics_move_as_in_a_plain_loop():
    grad_fn = accumulate_value_and_grad(loss_fn, num_sub_batches=4, wrt=nnx.Param, exact=False)
    ours, plain = noisy(), noisy()
    step, plain_step = nnx.jit(grad_fn), nnx.jit(nnx.grad(lambda *given: loss_fn(*given).value))
    for _ in range(2):
        each = [plain_step(plain, sub_batch(index)) for index in range(4)]
        counts = [sub_batch(index)["mask"].sum() for index in range(4)]
        mean = jax.tree.map(lambda *x, counts=counts: np.average(x, 0, counts), *each)
        grads = step(ours, BATCH).grads
        assert jax.tree.structure(grads) == jax.tree.structure(mean)
        assert distance(grads, mean) < 1e-5
        close(state_of(ours), state_of(plain), rtol=1e-5)


def test_streams_and_statistics_move_as_for_the_big_batch():
    ours, plain = noisy(), noisy()
    step = nnx.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4, wrt=nnx.Param))
    plain_step = nnx.jit(nnx.grad(lambda *given: loss_fn(*given).value))
    for _ in range(2):
        assert distance(step(ours, BATCH).grads, plain_step(plain, BATCH)) < 1e-5
        close(state_of(ours), state_of(plain), rtol=1e-5)


@pytest.mark.parametrize(("exact", "draws"), [(True, 1), (False, 4)])
def test_a_dropped_sub_batch_moves_the_streams_and_no_statistic(exact, draws):
    model = noisy()
    accumulate_value_and_grad(loss_fn, num_sub_batches=4, exact=exact)(
        model, BATCH | {"x": X * np.nan}
    )
    same_bits(nnx.state(model, nnx.BatchStat), nnx.state(noisy(), nnx.BatchStat))
    assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == [draws]


def test_replicas_draw_masks_of_their_own_and_agree_on_statistics():
    def outputs(model, batch):
        y = model(batch["x"])
        return loss_of(y, batch)._replace(per_example=y == 0)

    grad_fn = accumulate_value_and_grad(outputs, num_sub_batches=2, axis_name="x")

    def step(model, batch):
        return grad_fn(model, batch).per_example, model

    specs = {"in_specs": (P(), P("x")), "out_specs": (P("x"), P())}
    masks, model = jax.jit(shard_map(step, mesh=mesh((2,), "x"), **specs))(noisy(), BATCH)
    assert (masks[:8] != masks[8:]).any()
    assert model.layers[1].mean[...].any()


def test_stacked_layers_under_scan():
    class Stack(nnx.Module):
        def __init__(self):
            make = nnx.vmap(
                lambda r: nnx.Sequential(nnx.Linear(4, 4, rngs=r), nnx.Dropout(0.5, rngs=r))
            )
            self.layers = make(nnx.Rngs(0).split(3))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model, grad_fn = Stack(), nnx.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))
    assert grad_fn(model, BATCH).loss != grad_fn(model, BATCH).loss
    same_bits(nnx.state(model, nnx.Param), nnx.state(Stack(), nnx.Param))


def lora():
    layer = nnx.LoRALinear(4, 64, lora_rank=2, rngs=nnx.Rngs(0))
    layer.lora.lora_b[...] += 0.1
    return layer


def test_frozen_weights_have_no_buffer_and_no_part_in_the_verdict():
    def with_bad_slope(model, batch):  # Only the frozen bias gets an infinite gradient.
        loss = loss_fn(model, batch)
        return loss._replace(value=loss.value + jnp.sqrt(model.bias[...]).sum())

    grad_fn = accumulate_value_and_grad(with_bad_slope, num_sub_batches=4, wrt=nnx.LoRAParam)
    wanted = nnx.grad(lambda m: loss_fn(m, BATCH).value, argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert distance(grad_fn(lora(), BATCH).grads, wanted(lora())) < 1e-5
    program = jax.make_jaxpr(grad_fn)(lora(), BATCH)
    loops = [each for each in equations(program, ["cond"]) if each.primitive.name == "scan"]
    assert {(4, 2), (4, 64)} & {x.aval.shape for loop in loops for x in loop.outvars} == {(4, 2)}
    assert accumulate_value_and_grad(with_bad_slope, num_sub_batches=4)(lora(), BATCH).weight == 0


def test_a_reference_model_passes_unsplit_and_its_streams_move():
    def towards(model, batch, reference, beta):
        return loss_of(model(batch["x"])[:, :8] - beta * reference(batch["x"]), batch)

    reference, grad_fn = noisy(), accumulate_value_and_grad(towards, num_sub_batches=4)
    grad_fn(lora(), BATCH, reference, 0.5)
    assert jax.tree.leaves(nnx.state(reference, nnx.RngCount)) == [1]
    reference.eval()
    wanted = nnx.grad(lambda model: towards(model, BATCH, reference, 0.5).value)(lora())
    grads = grad_fn(lora(), BATCH, reference, 0.5).grads
    assert type(grads) is nnx.LoRALinear
    assert distance(nnx.state(grads, nnx.Param), wanted) < 1e-5


def test_a_stream_and_a_metric_among_the_arguments_move():
    def counting(model, batch, stream, metric):
        metric.update(values=jax.random.uniform(stream()))
        return loss_fn(model, batch)

    stream, metric = nnx.Rngs(0).default, nnx.metrics.Average()
    grad_fn = accumulate_value_and_grad(counting, num_sub_batches=4)
    nnx.jit(grad_fn)(lora(), BATCH, stream, metric)
    assert (stream.count[...], metric.count[...]) == (1, 1)
    with pytest.warns(UserWarning, match="pass it as key="):
        accumulate_value_and_grad(lambda w, x, _: w, num_sub_batches=4, exact=False)(
            1.0, X, stream()
        )


def test_without_a_filter_any_float_is_trained_unless_it_is_written():
    model = lora()
    model.gain = nnx.Variable(jnp.ones(()))

    def scaled(model, batch, writes=False):
        model.sow(nnx.Intermediate, "seen", batch["x"])
        if writes:
            model.gain[...] += 1
        return loss_of(model(batch["x"]) * model.gain[...], batch)

    grad_fn = accumulate_value_and_grad(scaled, num_sub_batches=4)
    wanted = jax.grad(lambda model: scaled(model, BATCH).value)(model)
    close(grad_fn(model, BATCH).grads.gain[...], wanted.gain[...], 1e-5)
    with pytest.raises(ValueError, match="writes to gain"):
        grad_fn(model, BATCH, True)
    by_path = accumulate_value_and_grad(scaled, num_sub_batches=4, wrt=lambda p, _: p == ("bias",))
    model.sow(nnx.Intermediate, "seen", X)
    assert list(by_path(model, BATCH, True).grads) == ["bias"]
    assert (model.gain[...], len(model.seen)) == (2, 1)


def test_one_all_reduce_with_dropout_frozen_weights_and_further_arrays():
    def shifted(model, batch, shift):
        return loss_of(model(batch["x"]) + shift, batch)

    def built():
        return nnx.Sequential(lora(), nnx.Dropout(1e-9, rngs=nnx.Rngs(0)))

    options = {"num_sub_batches": 2, "wrt": nnx.LoRAParam}
    wanted = accumulate_value_and_grad(shifted, **options)(built(), BATCH, jnp.ones(64)).grads
    grad_fn = accumulate_value_and_grad(shifted, axis_name="x", **options)
    with jax.set_mesh(on := explicit_mesh((2,), ("x",))):
        model, batch = built(), jax.tree.map(lambda x: put(x, on, "x"), BATCH)
        for _ in range(2):
            grads = nnx.jit(grad_fn)(model, batch, put(jnp.ones(64), on)).grads
    assert distance(grads, wanted) < 1e-5
    assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == [2]


def test_a_module_beside_an_array():
    def scaled(params, batch):
        return loss_of(params["model"](batch["x"]) * params["scale"], batch)

    params = {"model": lora(), "scale": jnp.array(2.0)}
    wanted = jax.grad(lambda params: scaled(params, BATCH).value)(params)
    grads = accumulate_value_and_grad(scaled, num_sub_batches=4)(params, BATCH).grads
    assert jax.tree.structure(grads) == jax.tree.structure(wanted)
    assert distance(grads, wanted) < 1e-5


@pytest.mark.parametrize("in_place", [True, False])
def test_flush_metrics_and_weights_through_an_nnx_optimizer(in_place):
    model, tx = lora(), accumulate(optax.sgd(1.0, momentum=0.9), num_sub_batches=8)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grad_fn = nnx.value_and_grad(lambda *given: loss_fn(*given)[:2], has_aux=True)
    (whole_loss, count), whole = grad_fn(model, BATCH)
    for index in range(2):
        (loss, weight), grads = grad_fn(model, sub_batch(index, 2))
        optimizer.update(model, grads, loss_weight=weight, loss=loss)
    if in_place:
        updates, state = optimizers.flush(optimizer, model), optimizer
        assert (
            distance(nnx.state(model), jax.tree.map(jnp.subtract, nnx.state(lora()), whole)) < 1e-5
        )
    else:
        updates, state = optimizers.flush(tx, optimizer.opt_state, nnx.state(model, nnx.Param))
        assert jax.tree.structure(state) == jax.tree.structure(optimizer.opt_state)
    assert distance(updates, jax.tree.map(jnp.negative, whole)) < 1e-5
    found = optimizers.metrics(state)
    close([found["accumulate/loss"], found["accumulate/weight"]], [whole_loss, count])
    assert optimizers.has_stepped(state)


def test_flush_and_weights_through_a_train_state():
    tx = accumulate(optax.sgd(1.0), num_sub_batches=3)
    state = train_state.TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
    for gradient, weight in [(4.0, 10), (1.0, 30)]:
        state = jax.jit(optimizers.update_train_state)(state, {"w": gradient}, loss_weight=weight)
    state = optimizers.flush(state)
    assert (state.params["w"], optimizers.metrics(state)["accumulate/weight"]) == (-1.75, 40)
    assert state.tx is tx


def test_a_train_state_takes_the_statistics_of_kept_sub_batches():
    class State(train_state.TrainState):
        batch_stats: float

    tx = accumulate(optax.sgd(1.0), num_sub_batches=3)
    state = State.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx, batch_stats=0.0)
    for value, overflow in [(4.0, False), (np.nan, False), (5.0, True)]:
        given = {"batch_stats": value, "overflow": overflow}
        state = optimizers.update_train_state(state, {"w": value}, **given)
        assert state.batch_stats == 4


def test_a_number_in_an_equinox_module_is_a_setting():
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 3, key=jax.random.key(0)), mlp().layers[1]])
    grads = accumulate_value_and_grad(eqx_loss, num_sub_batches=4)(model, BATCH).grads
    assert grads.layers[1].p is None


def mlp():
    layers = [eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.3, inference=True)]
    return eqx.nn.Sequential(layers)


def eqx_loss(model, batch):
    return loss_of(jax.vmap(model)(batch["x"]), batch)


def test_an_equinox_module_in_both_modes():
    model, inner = mlp(), optax.chain(optimizers.clip_by_global_norm(0.1), optax.adamw(0.1))
    slope = eqx.filter_grad(lambda *given: eqx_loss(*given).value)
    wanted, arrays = slope(model, BATCH), eqx.filter(model, eqx.is_inexact_array)
    grads = eqx.filter_jit(accumulate_value_and_grad(eqx_loss, num_sub_batches=4))(
        model, BATCH
    ).grads
    assert jax.tree.structure(grads) == jax.tree.structure(wanted)
    assert distance(grads, wanted) < 1e-5

    tx = accumulate(inner, num_sub_batches=3)
    state = tx.init(model)
    for rows in (sub_batch(0, 2), sub_batch(1, 2)):
        update = eqx.filter_jit(tx.update)
        _, state = update(slope(model, rows), state, model, loss_weight=jnp.sum(rows["mask"]))
    updates, _ = optimizers.flush(tx, state, model)
    assert distance(updates, inner.update(wanted, inner.init(arrays), arrays)[0]) < 1e-5
    assert eqx.apply_updates(model, updates).layers[1].p == 0.3


def test_an_equinox_filter_freezes_the_rest():
    model = mlp()
    nothing = jax.tree.map(lambda _: False, model)
    wrt = eqx.tree_at(lambda each: each.layers[0].layers[1].weight, nothing, True)
    grads = accumulate_value_and_grad(eqx_loss, num_sub_batches=4, wrt=wrt)(model, BATCH).grads
    wanted = eqx.filter(eqx.filter_grad(lambda m: eqx_loss(m, BATCH).value)(model), wrt)
    assert jax.tree.structure(grads) == jax.tree.structure(wanted)
    assert distance(grads, wanted) < 1e-5


def test_a_tree_with_functions_and_text():
    def loss(params, x):
        return params["act"](x @ params["w"]).reshape(params["pieces"], -1).mean()

    params = {"w": jnp.ones(4), "act": jnp.tanh, "name": "mine", "pieces": 2}
    grads = accumulate_value_and_grad(loss, num_sub_batches=4)(params, X).grads
    close(grads, jax.grad(lambda w: loss(params | {"w": w}, X))(params["w"]), rtol=1e-5)


@pytest.mark.parametrize(
    ("params", "wrt", "message"),
    [
        (lambda: {"w": X}, False, "picks no weight"),
        (lambda: {"w": X}, {"v": True}, "does not fit"),
        (lambda: {"w": X}, nnx.Param, "Only an NNX module"),
        (noisy, nnx.LoRAParam, "picks no weight.*layers/0/kernel"),
    ],
)
def test_a_filter_that_cannot_be_meant(params, wrt, message):
    with pytest.raises(ValueError, match=message):
        accumulate_value_and_grad(loss_fn, num_sub_batches=4, wrt=wrt)(params(), BATCH)


def test_check_accumulation_takes_models_and_leaves_them_alone():
    def cause(function, model, exact=False):
        options = {"num_sub_batches": 4, "exact": exact}
        return optimizers.check_accumulation(function, model, BATCH, **options).cause

    model = noisy()
    assert (cause(loss_fn, model, exact=True), cause(loss_fn, model)) == (None, "mixed examples")
    same_bits(state_of(model), state_of(noisy()))
    model.layers[1].use_running_average = True
    assert cause(loss_fn, model) == "randomness"
    assert (cause(loss_fn, lora()), cause(eqx_loss, mlp())) == (None, None)


@pytest.mark.parametrize("exact", [True, False])
def test_variables_that_come_as_mutable_are_returned_and_not_updated_in_place(exact):
    def counting(w, x, mutable):
        mutable["seen"][...] += x.sum()
        return optimizers.Loss(jnp.mean(w * x), mutable=mutable)

    before = {"seen": nnx.BatchStat(jnp.zeros(()))}
    grad_fn = accumulate_value_and_grad(counting, num_sub_batches=2, exact=exact)
    after = grad_fn(1.0, jnp.arange(4.0), mutable=before).mutable
    assert (before["seen"][...], after["seen"][...]) == (0, 6)
