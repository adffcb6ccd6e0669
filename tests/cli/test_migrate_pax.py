import experiments
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import by_name, close, flat, same_bits
from launching import last, restore, run

from paxclip import optimizers
from paxclip._cli import main

pytestmark = pytest.mark.slow


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def named(state, *parts):
    return [x for name, x in by_name(state.opt_states).items() if set(parts) & set(name.split("/"))]


@pytest.mark.sample(
    "Discarded", "from 10 to 2", "ours(2, 'whole_windows', steps=3)", "Kept", "Dropped"
)
@pytest.mark.parametrize(
    ("source", "target", "steps", "step", "said"),
    [
        ("linear(4, steps=10)", "ours(4)", 2, 8, "Discarded the part-filled window of 2"),
        ("linear(4, steps=10, pmap=True)", "ours(2, 'in_step', pmap=True)", 2, 2, "from 10 to 2"),
        (
            "ours(4, steps=10)",
            "ours(3, 'whole_windows')",
            2,
            2,
            "Discarded the part-filled window of 2",
        ),
        ("ours(2, 'whole_windows', steps=3)", "ours(2)", 3, 6, "from 3 to 6"),
        ("linear(steps=3)", "ours(2)", 3, 6, "from 3 to 6"),
        ("ours(4, steps=10)", "linear()", 2, 2, "the target stores no sum"),
        ("ours(4, steps=10)", "ours(3, stop_after=5)", 2, 8, "Kept the part-filled window of 2"),
        (
            "ours(1, steps=3, pmap=True)",
            "ours(1, everything=True, pmap=True)",
            3,
            3,
            "Started the state of: autoclip",
        ),
        (
            "ours(2, steps=5, everything=True, pmap=True)",
            "ours(2, pmap=True)",
            2,
            5,
            "Dropped the state of: autoclip",
        ),
    ],
)
def test_migrate_and_resume(tmp_path, finished_run, capsys, source, target, steps, step, said):
    source, target = f"experiments.{source}", f"experiments.{target}"
    old, new = finished_run(source), tmp_path / "new"
    before = contents(old)
    assert main(["migrate", str(old), str(new), "--from", source, "--to", target]) == 0
    assert said in capsys.readouterr().out
    assert contents(old) == before

    first, second = restore(old, source), restore(new, target)
    same_bits(
        *((s.mdl_vars, sorted(map(bytes, named(s, "m", "v", "ema")))) for s in (second, first))
    )
    counts = [
        x
        for n, x in by_name(second.opt_states).items()
        if n.endswith("/count") and "paxclip" not in n
    ]
    assert ({int(x) for x in counts}, second.step) == ({steps}, step)
    run(new, target)
    assert np.isfinite(last(new, "loss"))
    assert restore(new, target).step == 12


def test_a_run_that_gains_a_guard_goes_on_bit_for_bit(tmp_path):
    old, new, target = tmp_path / "old", tmp_path / "new", "experiments.ours(stop_after=5)"
    run(old, "experiments.ours(steps=6)", tensorstore_use_ocdbt=True)
    fiddler = ("--fiddler", "paxclip.configs.adopt(stop_after=5)")
    assert main(["migrate", str(old), str(new), "--from", "experiments.ours", *fiddler]) == 0
    resumed = restore(run(new, target, tensorstore_use_ocdbt=True), target)
    same_bits(resumed.mdl_vars, restore(run(tmp_path / "whole", target), target).mdl_vars)
    assert optimizers.metrics(resumed)["accumulate/sub_batches"] == 12


def test_an_ema_beside_auxiliary_optimizers_is_counted_in_windows(tmp_path, capsys):
    old, new, adopt = (
        run(tmp_path / "old", "experiments.multi"),
        tmp_path / "new",
        "paxclip.configs.adopt",
    )
    command = ["migrate", str(old), str(new), "--from", "experiments.multi", "--fiddler", adopt]
    assert main([*command, "--from-set", "task.train.learner.optimizer.num_sub_batches=5"]) == 2
    assert "do not fit num_sub_batches=5" in capsys.readouterr().err
    assert main(command) == 0
    state = restore(new, "experiments.multi", adopt)
    assert (state.step, state.opt_states[0][0]["count"]) == (8, 2)


def test_ocdbt_under_pmap(tmp_path):
    old, new, target = tmp_path / "old", tmp_path / "new", "experiments.ours(2, pmap=True)"
    run(old, source := "experiments.linear(steps=3, pmap=True)", tensorstore_use_ocdbt=True)
    assert main(["migrate", str(old), str(new), "--from", source, "--to", target]) == 0
    same_bits(restore(new, target).mdl_vars, restore(old, source).mdl_vars)
    assert restore(run(new, target, tensorstore_use_ocdbt=True), target).step == 12


@pytest.mark.sample("True")
@pytest.mark.parametrize("ocdbt", [False, True])
def test_large_variables_that_the_mesh_does_not_divide(tmp_path, ocdbt):
    old, new, source = tmp_path / "old", tmp_path / "new", "experiments.uneven"
    options = {"enforce_restore_shape_check": True, "tensorstore_use_ocdbt": ocdbt}
    fiddler = "paxclip.configs.adopt(mode='across_steps', num_sub_batches=2, steps=3)"
    run(old, source, **options)
    assert main(["migrate", str(old), str(new), "--from", source, "--fiddler", fiddler]) == 0
    first, second = restore(old, source), restore(new, source, fiddler)
    same_bits(*((each.mdl_vars, named(each, "m", "ema")) for each in (second, first)))
    trained = [first.mdl_vars["params"][name] for name in ("w", "aux", "table")]
    close(named(second, "weight_norm"), [np.linalg.norm(flat(trained))], 1e-5)
    assert restore(run(new, source, fiddler, **options), source, fiddler).step == 6


def test_refusals_write_nothing(tmp_path, capsys):
    old = run(tmp_path / "old", "experiments.ours(steps=1)")
    before = contents(tmp_path)
    for source, destination, arguments, message in [
        (old, old / "inside", [], "name a new folder"),
        (tmp_path / "none", tmp_path / "new", [], "holds no checkpoint"),
        (old, tmp_path / "new", ["--step", "7"], "use one of [0, 1]"),
        (old, tmp_path / "new", ["--from", "experiments.linear"], "does not fit --from"),
        (old, tmp_path / "new", ["--to", "experiments.ours(ema_decay=0.0)"], "has no place for"),
        (old, tmp_path / "new", ["--to", "experiments.linear(4)"], "uses Praxis's accumulator"),
    ]:
        command = [
            "migrate",
            str(source),
            str(destination),
            "--from",
            "experiments.ours",
            *arguments,
        ]
        assert main(command) == 2
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


class Counting(optimizers.Guard):
    name = "counting"

    def init(self):
        return {"_count": jnp.int32(0)}

    def record_sub_batch(self, state, sample):
        return {"_count": state["_count"] + 1}


def test_a_guard_s_own_count_is_not_taken_for_the_open_window_s(tmp_path, monkeypatch):
    def config(mode):
        own = experiments.ours(2, mode, steps=3, pmap=True)
        own.task.train.learner.guard = [Counting(), optimizers.noise_scale()]
        return own

    monkeypatch.setattr(experiments, "counting", config, raising=False)
    old, new = (f"experiments.counting({mode!r})" for mode in ("across_steps", "whole_windows"))
    folders = [str(run(tmp_path / "old", old)), str(tmp_path / "new")]
    assert main(["migrate", *folders, "--from", old, "--to", new]) == 0
    assert named(restore(folders[0], old), "_count") == [3, 1]
    assert named(restore(folders[1], new), "_count") == [3, 0]
