"""MaxText's and Gemma's experts, and int8, in a sub-batch's memory. See `make test-experts`."""

import contextlib
import functools
import pathlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gemma.gm.nn.gemma4 import _config, _modules, _moe, _transformer
from helpers import distance
from maxtext.configs import pyconfig
from maxtext.layers.moe import RoutedMoE
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, model_creation_utils
from splitting import integers

from paxclip.optimizers import accumulate_value_and_grad, explain, row_wise, sub_batched

K, ROWS, LENGTH, WORDS = 8, 16, 128, 256
IDS = 1 + integers(0, WORDS - 1, ROWS, LENGTH + 1)
MASK = jnp.int32(jnp.arange(LENGTH) < LENGTH // 2 + integers(1, LENGTH // 2, ROWS, 1))
BATCH = {
    "inputs": IDS[:, :-1],
    "inputs_position": jnp.tile(jnp.arange(LENGTH), (ROWS, 1)),
    "inputs_segmentation": MASK,
    "targets": IDS[:, 1:],
    "targets_segmentation": MASK,
}
SMALL = {
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_decoder_layers": 2,
    "base_num_kv_heads": 2,
    "base_num_query_heads": 2,
    "dtype": "float32",
    "head_dim": 32,
    "max_target_length": LENGTH,
    "skip_jax_distributed_system": True,
    "vocab_size": WORDS,
}
EXPERTS = {
    "base_moe_mlp_dim": 128,
    "decoder_block": "mixtral",
    "load_balance_loss_weight": 0.1,
    "megablox": False,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "sparse_matmul": False,
}
TILES = {
    f"{weight}_tile_{product}_{dim}": 64
    for weight in ("wi", "wo")
    for product in ("fwd", "dlhs", "drhs")
    for dim in ("batch_seq", "embed_dim", "mlp_dim")
}
SORTED = EXPERTS | TILES | {"sparse_matmul": True}
DEEPSEEK = {
    "attention_type": "mla",
    "decoder_block": "deepseek",
    "first_num_dense_layers": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 0,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "routed_bias": True,
    "routed_bias_update_rate": 0.01,
    "routed_score_func": "sigmoid",
    "shared_experts": 1,
    "v_head_dim": 16,
}
MAXTEXT = {
    "no experts": {},
    "dense": EXPERTS,
    "capacity": EXPERTS | {"capacity_factor": 1.0},
    "ragged_dot": SORTED,
    "megablox": SORTED | {"megablox": True},
}


@pytest.fixture
def maxtext(tmp_path):
    """Maps settings to MaxText's loss and its weights, and enters their mesh."""

    def build(settings, devices=1):
        base = pathlib.Path(pyconfig.__file__).with_name("decoupled_base_test.yml")
        sizes = SMALL | {"per_device_batch_size": ROWS // jax.device_count()}
        given = sizes | settings | {"base_output_directory": str(tmp_path)}
        config = pyconfig.initialize(["", str(base)], **given)
        mesh = maxtext_utils.get_mesh_from_config(config, jax.devices()[:devices])
        stack.enter_context(jax.set_mesh(mesh))
        stack.enter_context(nn.logical_axis_rules(config.logical_axis_rules))

        @nnx.jit
        def model():
            rngs = nnx.Rngs(params=0, dropout=1, aqt=2)
            return model_creation_utils.from_config(config, mesh=mesh, rngs=rngs)

        graph, params, rest = nnx.split(model(), nnx.Param, ...)

        def loss_fn(params, batch):
            merged = nnx.merge(graph, params, rest, copy=True)
            return train.loss_fn(merged, config, dict(batch), None, None)

        return loss_fn, params

    with contextlib.ExitStack() as stack:
        yield build


def scanned(loss_fn, params, batch):
    """The least that accumulation can hold: it adds the gradients, and gets the weights wrong."""

    def add(total, rows):
        grads, _ = jax.grad(loss_fn, has_aux=True)(params, rows)
        return jax.tree.map(jnp.add, total, grads), None

    stacked = jax.tree.map(lambda x: x.reshape(K, -1, *x.shape[1:]), batch)
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), stacked)[0]


def accumulated(loss_fn, params, batch):
    result = accumulate_value_and_grad(loss_fn, num_sub_batches=K)(params, batch)
    return (result.loss, result.aux), result.grads


def assert_exact_in_a_scan_s_memory(loss_fn, params, of_sub_batch=None, tolerance=1e-5):
    """Returns the big batch's outputs. The scan takes the loss `of_sub_batch`, if it is given."""
    split = sub_batched(loss_fn, num_sub_batches=K, has_aux=True)
    functions = {
        "big batch": jax.value_and_grad(loss_fn, has_aux=True),
        "scan": functools.partial(scanned, of_sub_batch or loss_fn),
        "sub_batched": jax.value_and_grad(split, has_aux=True),
        "accumulated": functools.partial(accumulated, loss_fn),
    }
    compiled = {name: jax.jit(f).lower(params, BATCH).compile() for name, f in functions.items()}
    held = {name: f.memory_analysis().temp_size_in_bytes / 1e6 for name, f in compiled.items()}
    print("Temporaries in MB:", held)
    (loss, aux), grads = compiled["big batch"](params, BATCH)
    for name in ("sub_batched", "accumulated"):
        (our_loss, our_aux), our_grads = compiled[name](params, BATCH)
        print("Errors of", name, distance(our_loss, loss), distance(our_grads, grads))
        for ours, theirs in zip(*map(jax.tree.leaves, (our_aux, aux)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        assert distance(our_loss, loss) < 1e-5
        assert distance(our_grads, grads) < tolerance
        assert held[name] < 1.15 * held["scan"] < held["big batch"] / 3
    return aux


def assert_one_pass_that_can_drop(loss_fn, params):
    plan = explain(loss_fn, params, BATCH, num_sub_batches=K)
    assert (plan.passes, plan.cannot_drop) == (1, None)


@pytest.mark.parametrize("name", MAXTEXT)
def test_maxtext(name, maxtext, monkeypatch):
    settings = MAXTEXT[name]
    if settings.get("sparse_matmul"):
        monkeypatch.setattr(RoutedMoE, "__call__", row_wise(RoutedMoE.__call__))
    loss_fn, params = maxtext(settings)
    assert_one_pass_that_can_drop(loss_fn, params)
    aux = assert_exact_in_a_scan_s_memory(loss_fn, params)
    assert (aux["moe_lb_loss"] > 0.05) == bool(settings)


def test_maxtext_s_sorted_experts_on_two_devices(maxtext, monkeypatch):
    monkeypatch.setattr(RoutedMoE, "__call__", row_wise(RoutedMoE.__call__))
    assert_exact_in_a_scan_s_memory(*maxtext(SORTED, devices=2))


def test_the_line_that_the_warning_names_splits_them(maxtext, monkeypatch):
    loss_fn, params = maxtext(SORTED)
    warning = explain(loss_fn, params, BATCH, num_sub_batches=K).warning
    (name,) = re.findall(r"`maxtext.layers.moe.RoutedMoE.(\w+) = ", warning)
    monkeypatch.setattr(RoutedMoE, name, row_wise(getattr(RoutedMoE, name)))
    assert_one_pass_that_can_drop(*maxtext(SORTED))


def test_the_router_s_bias_follows_the_whole_batch_s_counts(maxtext, monkeypatch):
    monkeypatch.setattr(RoutedMoE, "sparse_matmul", row_wise(RoutedMoE.sparse_matmul))
    loss_fn, params = maxtext(SORTED | DEEPSEEK)
    (updates,) = assert_exact_in_a_scan_s_memory(loss_fn, params)["moe_bias_updates"]
    assert set(np.sign(updates).flat) == {-1, 1}


def int8(scales):
    """A weight's gradient is rounded with so many scales over the rows, or with 0 not at all."""
    return {"quantization": "int8", "quantization_local_shard_count": scales}


def test_maxtext_in_int8(maxtext):
    loss_fn, params = maxtext(int8(0))
    assert_one_pass_that_can_drop(loss_fn, params)
    assert_exact_in_a_scan_s_memory(loss_fn, params)


def test_maxtext_in_int8_with_a_scale_for_each_sub_batch(maxtext):
    """A float's last bit may move an int8 by a level, so the big batch is no surer of itself."""
    of_sub_batch, _ = maxtext(int8(1))
    loss_fn, params = maxtext(int8(K))

    @jax.jit
    def gradient(factor):
        grads = jax.grad(lambda params: factor * loss_fn(params, BATCH)[0])(params)
        return jax.tree.map(lambda x: x / factor, grads)

    rounding = distance(gradient(3.0), gradient(1.0))
    print("The big batch against itself:", rounding)
    assert rounding < 1e-2
    assert_exact_in_a_scan_s_memory(loss_fn, params, of_sub_batch, rounding / 10)


def test_one_scale_for_the_gradients_of_all_rows_is_joined_with_a_warning(maxtext):
    loss_fn, params = maxtext(int8(1))
    with pytest.warns(UserWarning, match="the result is right.*row_wise cannot help"):
        jax.eval_shape(sub_batched(loss_fn, num_sub_batches=K, has_aux=True), params, BATCH)


def test_gemma(monkeypatch):
    monkeypatch.setattr(_moe.MoERagged, "__call__", row_wise(_moe.MoERagged.__call__))
    config = _config.TransformerConfig(
        num_embed=WORDS,
        embed_dim=64,
        hidden_dim=128,
        num_heads=2,
        head_dim=32,
        num_kv_heads=1,
        final_logit_softcap=30.0,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attention_types=(_modules.AttentionType.LOCAL_SLIDING, _modules.AttentionType.GLOBAL),
        sliding_window_size=32,
        global_rope_proportion=0.25,
        local_rope_proportion=1.0,
        enable_moe=True,
        num_experts=4,
        expert_dim=128,
        top_k_experts=2,
        moe_dense_hidden_dim=128,
    )
    model = _transformer.Transformer(config=config, dtype=jnp.float32)

    def loss_fn(params, batch):
        mask = batch["targets_segmentation"]
        logits = model.apply(params, batch["inputs"] * mask).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return (losses * mask).sum() / mask.sum(), mask.sum()

    params = jax.jit(model.init)(jax.random.key(0), BATCH["inputs"][:1])
    assert_one_pass_that_can_drop(loss_fn, params)
    assert_exact_in_a_scan_s_memory(loss_fn, params)
