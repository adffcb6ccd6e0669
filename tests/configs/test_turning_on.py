"""Turning paxclip, a guard or a clipper on in mid-run, in the same log folder."""

import shutil

import experiments
import pytest
from helpers import close, same_bits
from launching import evaluate, last, launch, restore, run, weights
from training import Config, big_batches

from paxclip import optimizers
from paxclip._run import files
from paxclip.learners._stock import versions

pytestmark = pytest.mark.slow
FORMATS = {"folders": {}, "flax": {"pmap": True}, "ocdbt": {}}


def test_a_stock_run_goes_on_with_one_more_flag(tmp_path):
    folder, flag = tmp_path / "run", "--fiddler=paxclip.configs.adopt(num_sub_batches=2)"
    run(folder, "experiments.stock_sgd(steps=3)")
    log = launch(folder, "--fdl_config=experiments.stock_sgd(steps=5)", flag)
    assert "so they start anew: clip, accumulate, whole_windows" in log
    expected = big_batches([[0], [1], [2], [3, 4], [5, 6]])[0]
    close(weights(folder, "experiments.sgd(adopt={'num_sub_batches': 2})"), expected, 1e-5)
    assert [last(folder, f"learning/{x}") for x in ("optimizer_steps", "batches_seen")] == [5, 7]


@pytest.mark.sample("flax")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_stock_run_with_several_optimizers_goes_on_as_it_would_have(tmp_path, kind):
    if kind == "ocdbt" and not versions.IS_MAIN:
        pytest.skip("Stock Pax 1.4.0 cannot read this config's state from that format either.")
    config = f"experiments.two_optimizers(pmap={kind == 'flax'})"
    flags, adopt = {"tensorstore_use_ocdbt": kind == "ocdbt"}, "paxclip.configs.adopt(stop_after=5)"
    stock = run(tmp_path / "stock", config, **flags)
    ours = shutil.copytree(stock, tmp_path / "ours")
    files.remove(files.checkpoints(ours)[4])
    evaluate(config, ours, adopt, **flags)
    found = restore(run(ours, config, adopt, **flags), config, adopt)
    close(found.mdl_vars, restore(stock, config).mdl_vars, 1e-5)
    assert optimizers.metrics(found)["accumulate/optimizer_steps"] == 4


def guarded(steps, guards=(), clippers=(), history=4, **options):
    config = experiments.ours(2, steps=steps, **{"mode": "whole_windows"} | options)
    made = {
        "spikes": Config(optimizers.skip_spikes, history=history),
        "stop": Config(optimizers.stop_after, 9),
        "stateless": optimizers.Guard(),
        "zclip": Config(optimizers.zclip),
        "autoclip": Config(optimizers.autoclip, history=4),
    }
    learner = config.task.train.learner
    learner.set(guard=[made[x] for x in guards], clipper=[made[x] for x in clippers] or None)
    if clippers:
        learner.optimizer.optimizer_tpl.clip_gradient_norm_to_value = 0.0
    config.task.train.eval_use_ema_states = True
    return config


@pytest.mark.sample("flax-False", "ocdbt-True")
@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
def test_guards_and_clippers_are_added_and_the_others_go_on(
    tmp_path, monkeypatch, caplog, kind, has_digests
):
    monkeypatch.setattr(experiments, "guarded", guarded, raising=False)
    flags = {"tensorstore_use_ocdbt": kind == "ocdbt"}

    def config(*arguments, **options):
        named = [f"{key}={value}" for key, value in (FORMATS[kind] | options).items()]
        return f"experiments.guarded({', '.join([*map(repr, arguments), *named])})"

    def go_on(*arguments, **options):
        for step_dir in () if has_digests else files.checkpoints(tmp_path).values():
            (step_dir / "paxclip_digests").rmtree(missing_ok=True)
        own = config(*arguments, **options)
        return optimizers.metrics(restore(run(tmp_path, own, **flags), own))

    go_on(1, ["stop"])
    evaluate(config(1, ["spikes", "stop"], ["zclip"]), tmp_path, **flags)
    go_on(2, ["stop", "stateless"], ["zclip"])
    counts = go_on(3, ["spikes", "stop", "stateless"], ["autoclip", "zclip"])
    assert "so they start anew: autoclip, spikes." in caplog.text
    keys = ("accumulate/optimizer_steps", "zclip/steps", "autoclip/steps")
    assert [counts[key] for key in keys] == [3, 2, 1]
    for arguments in ((["spikes"], ["autoclip", "zclip"]), (["spikes", "stop"], ["autoclip"])):
        with pytest.raises(ValueError, match=r"this config lacks.*: fit it with `paxclip mig"):
            go_on(4, *arguments)
    if has_digests:
        with pytest.raises(ValueError, match="resizes"):
            go_on(4, ["spikes", "stop"], ["autoclip", "zclip"], history=8)


def test_a_guard_that_is_added_in_mid_window_changes_no_bit(tmp_path, finished_run):
    folder = shutil.copytree(finished_run("experiments.ours(4, steps=10)"), tmp_path / "run")
    config = "experiments.ours(stop_after=5)"
    same_bits(*(restore(x, config).mdl_vars for x in (run(folder, config), finished_run(config))))


def test_what_would_alter_the_counts_is_left_to_migrate(tmp_path):
    run(tmp_path, "experiments.ours(2, 'in_step', steps=1, stop_after=5)")
    with pytest.raises(ValueError, match="has not counted one sub-batch for each"):
        run(tmp_path, "experiments.ours(2, 'whole_windows', stop_after=5)")
    with pytest.raises(ValueError, match="holds no accumulator"):
        run(tmp_path, "experiments.ours(2, stop_after=5)")
