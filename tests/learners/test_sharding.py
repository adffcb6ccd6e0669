"""A real transformer, with stacked layers and an auxiliary optimizer, on eight devices."""

import jax
import jax.numpy as jnp
import pytest
from helpers import collectives, distance, flat
from jax.sharding import NamedSharding
from praxis import base_layer, layers
from praxis.layers.injection import fp8_nvidia_gpu
from training import (
    Config,
    Regression,
    Trainer,
    accumulating,
    optimizer,
    rows,
    stock_learner,
    tokens,
    transformer,
)

from paxclip import optimizers

pytestmark = pytest.mark.slow
MAIN = optimizer(momentum=0.5, clip_gradient_norm_to_value=0.5, decoupled_weight_decay=0.01)
AUXILIARY = (optimizer(learning_rate=0.5), ".*ff_layer")
BATCHES = [tokens(32, seed) for seed in range(2)]
LAYOUTS = {
    "pmap": 8,
    "data_parallel": (8, 1, 1),
    "fsdp": (1, 8, 1),
    "tensor_parallel": (1, 1, 8),
    "mixed": (2, 2, 2),
}


@pytest.fixture(scope="module")
def whole():
    run = Trainer(stock_learner(MAIN, *AUXILIARY), transformer(), BATCHES[0]).feed(*BATCHES)
    assert run.summaries["learning/grad_scale"] < 0.9
    return run


@pytest.mark.sample("across_steps-fsdp", "whole_windows-mixed", "in_step-pmap")
@pytest.mark.parametrize(
    ("mode", "layout"),
    [(mode, layout) for layout in LAYOUTS for mode in ("across_steps", "whole_windows")]
    + [("in_step", "mixed"), ("in_step", "pmap")],
)
def test_every_layout_gives_the_single_device_weights(whole, mode, layout):
    run = Trainer(
        accumulating(mode, 4, MAIN, *AUXILIARY), transformer(), BATCHES[0], LAYOUTS[layout]
    )
    assert distance(run.windows(mode, 4, *BATCHES).change, whole.change) < 1e-5
    if mode == "across_steps" and run.mesh:
        buffer = run.state.opt_states[0]["paxclip"]["buffer"]["params"]
        pairs = zip(*map(jax.tree.leaves, (buffer, run.state.mdl_vars["params"])), strict=True)
        assert all(a.sharding.is_equivalent_to(b.sharding, b.ndim) for a, b in pairs)


@pytest.mark.sample("across_steps")
@pytest.mark.parametrize("mode", ["across_steps", "whole_windows", "in_step"])
def test_a_pipeline_s_stages_may_be_sharded_beside_other_axes(mode):
    class Piped(Regression):
        def setup(self):
            stage = Config(layers.FeedForward, input_dims=3, output_dims=3)
            sizes = {"num_stages": 2, "num_microbatches": 2}
            pipeline = Config(layers.LayerwiseShardablePipelined, single_stage_body=stage, **sizes)
            pipeline.weight_split_dims_mapping.stages = ["mdl"]
            self.create_child("pipeline", pipeline)

        def compute_predictions(self, batch):
            return self.pipeline(batch.x).sum(1)

    config = accumulating(mode, 2, MAIN, guard=[Config(optimizers.name_culprit)], replica_axis=())
    run, alone = (
        Trainer(config, Config(Piped), rows(32), layout).windows(mode, 2, rows(32))
        for layout in ((2, 2, 2), None)
    )
    assert distance(run.change, alone.change) < 1e-5
    assert distance(*(x.summaries["learning/sub_batch_grad_norm"] for x in (run, alone))) < 1e-5


@pytest.mark.sample("True")
@pytest.mark.parametrize("exact", [True, False])
def test_the_mesh_may_shard_a_gradient_whose_variable_it_does_not(exact):
    class Biased(Regression):
        def setup(self):
            for name in "abcd":
                self.create_variable(name, base_layer.WeightHParams([8192]))

        def compute_predictions(self, batch):
            x = jnp.tile(batch.x[:, :2], 4096)
            x = base_layer.maybe_shard(x, ["replica", "mdl"], self.mesh_axis_names)
            for name in "abcd":
                x = base_layer.maybe_shard(
                    jnp.tanh(x + self.theta[name]), ["replica", "mdl"], self.mesh_axis_names
                )
            return x.mean(1)

    def norm(layout, **fields):
        config = accumulating("in_step", 2, MAIN, exact=exact, **fields)
        run = Trainer(config, Config(Biased), rows(32), layout).feed(rows(32))
        return run.summaries["learning/sub_batch_grad_norm"]

    assert distance(norm((2, 2, 2), replica_axis="replica"), norm(None)) < 0.02


def collectives_of_update(config, model):
    """Those of the learner alone, without the model's forward and backward pass."""
    run = Trainer(config, model, BATCHES[0], (2, 2, 2))
    learner, hparams = run.task.learners[0], run.hparams
    specs = run.task.create_train_state_partition_specs(hparams)
    shardings = jax.tree.map(lambda spec: NamedSharding(run.mesh, spec), specs)
    layout = (shardings.mdl_vars, shardings.opt_states[0])

    def update(grads, variables, state):
        with base_layer.JaxContext.new_context():
            updates, state = learner.update_states(grads, state, variables, hparams)
            return learner.apply_gradient(variables, updates, hparams), state

    step = jax.jit(update, in_shardings=(layout[0], *layout), out_shardings=layout)
    with run.mesh:
        compiled = step.lower(
            run.state.mdl_vars, run.state.mdl_vars, run.state.opt_states[0]
        ).compile()
    return {(kind, size) for kind, size, _ in collectives(compiled.as_text())}


@pytest.mark.sample("True")
@pytest.mark.parametrize("guarded", [False, True])
def test_guard_and_clip_add_only_scalar_collectives(guarded):
    guards = [Config(optimizers.skip_spikes), Config(optimizers.name_culprit)] * guarded
    found = collectives_of_update(
        accumulating("across_steps", 4, MAIN, *AUXILIARY, guard=guards), transformer()
    )
    bare = stock_learner(
        MAIN.clone().set(clip_gradient_norm_to_value=0.0),
        *AUXILIARY,
        check_valid_step=False,
        grad_norm_summary=False,
        var_norm_summary=False,
    )
    # XLA spreads the base optimizer's work on the replicated layer norms, under any learner.
    baseline = collectives_of_update(bare, transformer())
    assert baseline <= {("all-gather", 2 * 16)}
    per_layer = {("all-reduce", 2)} if guarded else set()
    assert found - baseline == {("all-reduce", 1)} | per_layer


@pytest.mark.filterwarnings("ignore:The function dot_general_with_precision")
@pytest.mark.parametrize("mode", ["across_steps", "in_step"])
def test_praxis_s_fp8_and_batch_norm_layers(mode):
    class Model(layers.ClassificationModel):
        def setup(self):
            linear = Config(layers.Linear, input_dims=8, output_dims=16)
            self.create_child("linear", linear.set(einsum_tpl=Config(fp8_nvidia_gpu.Fp8EinsumOp)))
            self.create_child("norm", Config(layers.BatchNorm, dim=16))

        def compute_predictions(self, batch):
            return self.norm(self.linear(batch.weights))

        def compute_loss(self, predictions, batch):
            return {"total_loss": (jnp.mean(predictions**3), jnp.float32(len(predictions)))}, {}

    batch = tokens(8)
    batch.weights = batch.weights * jnp.array([1, jnp.nan, 3, 1e3] + [1] * 4)[:, None]
    fields = {"on_anomaly": "drop", "exact": mode == "in_step"}
    run = Trainer(accumulating(mode, 2, optimizer(), **fields), Config(Model), batch)
    variables = run.windows(mode, 2, batch).variables
    assert jnp.isfinite(flat(variables)).all()
    assert variables["params"]["linear"]["einsum"]["input_amax_history"].max() == 3
    assert variables["non_trainable"]["norm"]["moving_mean"].any()
