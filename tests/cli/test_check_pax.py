import json
import re

import costly
import fiddle as fdl
import jax.numpy as jnp
import own_losses
import pytest
from helpers import UNCHECKED, shard_map
from jax.interpreters import pxla
from jax.sharding import PartitionSpec as P
from paxml import sgf
from praxis import pax_fiddle

from paxclip._cli import main

STOCK = ("--fiddler", "experiments.with_stock_accumulator")
DROPOUT = ("--set", "task.model.lm_tpl.stacked_transformer_tpl.block.dropout_prob=0.1")


class Mapped(own_losses.Own):
    def compute_predictions(self, batch):
        specs = {"in_specs": P("replica"), "out_specs": P("replica"), **UNCHECKED}
        mesh = pxla.thread_resources.env.physical_mesh
        x = shard_map(jnp.tanh, mesh=mesh, **specs)(batch.x * self.theta.w[0, 0])
        return jnp.tanh(costly.called_back(x) @ self.theta.w)


def on_its_mesh():
    config = own_losses.experiment("tokens", mode="in_step")
    fdl.update_callable(config.task.model, Mapped)
    return config


def with_rows_over(axes):
    config = own_losses.experiment("tokens", mode="in_step")
    config.task.model.mesh_axis_names, config.task.model.ici_mesh_shape = ["x", "y"], [4, 8]
    config.task.train.inputs_split_mapping = {
        f"map_{rank}d": (axes, *[None] * (rank - 1)) for rank in (1, 2, 3)
    }
    return config


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = main(["check", "--json", *arguments])
        output, error = capsys.readouterr()
        assert status != 2, error
        found = json.loads(output)
        assert status == (found["verdict"] == "mismatch")
        return found

    return run


@pytest.mark.sample("arguments1", "arguments2")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["experiments.tiny_lm"], []),
        (["experiments.tiny_lm(mode='across_steps')", *DROPOUT, "--without-dropout"], []),
        (
            ["experiments.tiny_lm", *STOCK],
            ["sub-batch clipping", "repeated decay", "uneven padding"],
        ),
        (["experiments.tiny_lm", *DROPOUT], []),
        (["experiments.tiny_lm(mode='in_step')", "--fiddler", "experiments.with_batch_norm"], []),
        (
            ["experiments.SmallCloudSpmd", "--fiddler", "paxclip.configs.adopt(num_sub_batches=2)"],
            [],
        ),
    ],
)
def test_a_transformer(check, arguments, causes):
    found = check(*arguments, "--windows", "2")
    assert (found["verdict"], list(found["causes"])) == ("mismatch" if causes else "match", causes)
    assert found["comparison"]["variable"].startswith("params/lm/")
    assert found["comparison"]["tolerance"] < 3e-5
    assert (found["comparison"]["difference"] < 3e-5) == (not causes)
    is_synthetic = "Cloud" in arguments[0]
    assert any("the same data" in warning for warning in found["warnings"]) == is_synthetic


def test_the_text_report(capsys):
    assert main(["check", "experiments.linear(length=4, steps=14)", "--verbose"]) == 1
    output = capsys.readouterr().out
    for expected in (
        "Effective batch: 64 rows = 4 x 16",
        "Optimizer main: Adam, 4 weights\n  params/aux\n  params/w\n",
        "Clip group all: 2-norm at most 0.5",
        "its last 2 sub-batches train nothing",
        "Cause, repeated EMA",
    ):
        assert expected in output


def test_by_default_the_text_has_the_joins_and_no_lists(capsys):
    config = "own_losses.experiment('contrastive', mode='in_step')"
    assert main(["check", config, "--run", "never"]) == 0
    lines = capsys.readouterr().out.splitlines()
    joins = [line for line in lines if line.startswith("Rows are joined for dot_general at")]
    assert [join.endswith("for outputs only") for join in joins] == [False, True]
    assert "own_losses.py:" in joins[0]
    assert lines[-1] == "Verdict: match"
    assert not any("params/" in line or "a total by" in line for line in lines)


@pytest.mark.parametrize("devices", [8, 32])
def test_a_model_that_needs_its_mesh_gets_its_verdict_and_its_costs(check, devices):
    mesh = ("--set", f"task.model.ici_mesh_shape=[{devices}]")
    found = check(f"{__name__}.on_its_mesh", *mesh, "--run", "always" if devices == 8 else "never")
    assert found["verdict"] == "match"
    *of_rows, of_memory = (x for x in found["warnings"] if "and not once" not in x)
    assert ["fewer rows than the 32 devices" in x for x in of_rows] == [True] * (devices == 32)
    assert "joined for pure_callback" in of_memory
    assert "`@optimizers.row_wise` above it" in of_memory


@pytest.mark.parametrize(("axes", "devices"), [("'x'", None), ("('x', 'y')", 32)])
def test_the_devices_of_the_rows_are_those_of_the_input_s_mapping(check, axes, devices):
    found = check(f"{__name__}.with_rows_over({axes})", "--run", "never")
    said = re.findall(r"fewer rows than the (\d+) devices", str(found["warnings"]))
    assert said == ([str(devices)] if devices else [])
    assert found["replica_axes"] == re.findall(r"\w", axes)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("term", "exchange"),
    [("tokens", "once a window over 'replica'"), ("halves", "for each sub-batch")],
)
def test_it_says_how_often_the_gradient_is_exchanged(capsys, term, exchange, exact):
    config = f"own_losses.experiment({term!r}, mode='in_step', exact={exact})"
    assert main(["check", config, "--set", "task.model.ici_mesh_shape=[2]", "--run", "never"]) == 0
    output = capsys.readouterr().out
    assert f"Exchange: {exchange}" in output
    assert bool(re.search(r"not once.*own_losses\.py:\d+", output)) == (term == "halves")


class Custom(sgf.StandardGradient):
    def grad_fn(self, *args, **kwargs):
        return super().grad_fn(*args, **kwargs)


def with_custom_gradient():
    config = own_losses.experiment("tokens", mode="whole_windows", exact=False)
    config.task.model.ici_mesh_shape = [2]
    config.task.train.learner.stochastic_gradient = pax_fiddle.Config(Custom)
    return config


def test_a_custom_gradient_is_exchanged_for_each_sub_batch(check):
    found = check(f"{__name__}.with_custom_gradient", "--run", "never")
    assert found["replica_axes"] == []
    assert any("gets its gradient from Custom" in warning for warning in found["warnings"])


def with_experts(groups, rows, exact):
    config = own_losses.from_zoo("MoELarge")
    config.task.train.learner.exact = exact
    config.train_datasets[0].batch_size = rows
    config.task.model.ici_mesh_shape = [4, 1, 1]
    config.task.model.lm_tpl.stacked_transformer_tpl.block.num_groups = groups
    return config


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(("groups", "rows"), [(2, 16), (4, 8)])
def test_replicas_need_more_groups_of_experts_and_not_more_rows(check, groups, rows, exact):
    found = check(f"{__name__}.with_experts({groups}, {rows}, {exact})", "--run", "never")
    assert bool(found["replica_axes"]) == (groups == 4)
    assert ("a multiple of 4, with num_groups" in str(found["warnings"])) == (groups == 2)


@pytest.mark.slow
def test_a_pod_is_described_from_shapes(check):
    found = check("paxclip.configs.pods.pod_13b", "--set", "task.train.num_train_steps=12500")
    weights = found["optimizers"][0]["num_weights"]
    assert (found["verdict"], found["effective_batch_rows"]) == ("match", 2048)
    assert (found["comparison"], "takes 1 pass through" in found["plan"]) == (None, True)
    # Praxis keeps the scales, and all biases but one, whole on every chip of the data axis.
    whole = 2 * 5120 + 256 + 40 * (4 * 5120 + 8 * 5120 + 128)
    assert found["accumulator_bytes_per_device"] == 4 * (whole + (weights - whole) // 256)
    assert ["after 12500 optimizer steps" in warning for warning in found["warnings"]] == [True]
    assert check("paxclip.configs.pods.pod_13b", *STOCK)["verdict"] == "mismatch"


def test_groups_and_auxiliary_optimizers_are_listed(check):
    found = check("experiments.ours", "--fiddler", "experiments.with_groups")
    assert [(o["name"], o["variables"]) for o in found["optimizers"] + found["clip_groups"]] == [
        ("main", ["params/w"]),
        ("aux", ["params/aux"]),
        ("weights", ["params/w"]),
        ("others", ["params/aux"]),
    ]
    assert found["verdict"] == "match"
    assert found["warnings"] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["no.such.config"],
        ["os.getcwd"],
        ["experiments.ours", "--set", "task.nope=1"],
        ["experiments.ours(0)"],
    ],
)
def test_errors_get_one_line(arguments, capsys):
    assert main(["check", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("changes", "verdict", "causes"),
    [
        (["--set", "task.train.learner.optimizer.clip_gradient_norm_to_value=1e6"], "mismatch", 2),
        (["--fiddler", "experiments.with_stock_auxiliary(3)", "--run", "never"], "mismatch", 3),
        (
            ["--fiddler", "paxclip.configs.adopt", "--set", "train_datasets[0].bad=(1,)"],
            "match",
            0,
        ),
    ],
)
def test_what_a_run_cannot_show(check, changes, verdict, causes):
    found = check("experiments.linear(length=4)", *changes)
    assert (found["verdict"], len(found["causes"].keys() - {"uneven padding", "the loss"})) == (
        verdict,
        causes,
    )


@pytest.mark.sample("whole_windows'-None-always", "in_step", "refused-never", "the loss-always")
@pytest.mark.parametrize("run", ["never", "always"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("mode='whole_windows'", None),
        ("mode='in_step', pmap=True", None),
        ("mode='across_steps'", "refused"),
        ("mode='whole_windows', exact=False", "the loss"),
    ],
)
def test_the_plan_gives_the_verdict_with_or_without_a_run(check, options, cause, run):
    found = check(f"own_losses.experiment('tokens', 'labelled', {options})", "--run", run)
    assert list(found["causes"]) == [cause] * bool(cause)
    assert not cause or "own_losses.py:" in found["causes"][cause]
    if run == "always" and cause != "refused":
        assert (found["comparison"]["difference"] < 1e-5) == (not cause)


@pytest.mark.slow
def test_other_draws_across_steps_are_no_mismatch(check):
    config = "own_losses.from_zoo('BertSpmdL4H128, masked as it runs', 'across_steps')"
    found = check(config, "--windows", "1")
    assert (found["verdict"], found["comparison"]["difference"] > 0.01) == ("match", True)
    assert any("only in distribution" in note for note in found["notes"])


def test_per_core_dp_sgd_is_named(check):
    found = check("experiments.linear(4, pmap=True)", "--fiddler", "experiments.with_private_cores")
    assert "divided by 2" in found["causes"]["DP-SGD"]


@pytest.mark.slow
def test_a_full_size_class_gets_its_causes_and_a_mixin_that_works(check):
    adopt = "paxclip.configs.adopt(num_sub_batches=4, mode='in_step')"
    found = check("paxml.tasks.lm.params.nvidia.GLaM64B64EProxy", "--fiddler", adopt)
    assert (found["comparison"], found["causes"]) == (None, {})
    assert any("ignores --fiddler under --exp" in warning for warning in found["warnings"])
    module = {"__name__": "pasted"}
    exec(found["mixin"], module)
    learner = module["AccumulatedGLaM64B64EProxy"]().task().train.learner
    assert learner.stochastic_gradient.num_sub_batches == 4


@pytest.mark.slow
def test_experts_are_a_cause_across_steps_alone(check):
    assert check("own_losses.from_zoo('MoELarge')", "--windows", "1")["verdict"] == "match"
    found = check("own_losses.from_zoo('MoELarge', 'across_steps')", "--run", "never")
    assert "divided by different numbers" in found["causes"]["refused"]


def test_a_class_that_is_converted_needs_no_mixin(check):
    assert check("experiments.Mixed", "--run", "never")["mixin"] is None
    assert "PAXCLIP_NUM_SUB_BATCHES = 8" in check("experiments.SmallCloudPmap")["mixin"]


@pytest.mark.parametrize("safe", [False, True])
def test_the_spike_guard_is_advised_where_only_a_clip_stands(check, safe):
    fiddler = f"paxclip.configs.adopt(skip_spikes={safe})"
    found = check("experiments.sgd", "--fiddler", fiddler, "--run", "never")
    assert ["skip_spikes=True" in advice for advice in found["advice"]] == [True] * (not safe)


@pytest.mark.sample("whole_windows")
@pytest.mark.parametrize("mode", ["whole_windows", "across_steps"])
def test_it_says_what_is_tiled(capsys, mode):
    config = f"paxclip.configs.byte_lm.experiment(mode={mode!r}, width=16, depth=1, pmap=True)"
    fiddler = ("--fiddler", "paxclip.configs.adopt(num_tiles=4)")
    assert main(["check", config, *fiddler, "--run", "never"]) == 0
    assert re.search(
        r"logits of shape \(8, 128, \d+\) at .* run in 4 tiles", capsys.readouterr().out
    )
