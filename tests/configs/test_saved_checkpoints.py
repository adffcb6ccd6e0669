"""Checkpoints that a release wrote must open in every later one."""

import json
import shutil

import numpy as np
import pytest
from helpers import distance, flat, same_bits
from launching import restore, run
from saved import FOLDER, FOLDERS

from paxclip import optimizers
from paxclip._cli import main
from paxclip.configs._checkpoints import contents
from paxclip.learners._stock import versions

POSITIONS = dict(zip(FOLDERS, (1, 2, 0, 1, 3, 0, 0), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_it_opens_whole_and_the_run_goes_on_as_if_unbroken(name, tmp_path):
    config = FOLDERS[name]
    saved = restore(shutil.copytree(name, tmp_path / "resumed"), *config)
    assert (saved.step, optimizers.metrics(saved)["accumulate/position"]) == (7, POSITIONS[name])
    if name.name == "window_stacked" and versions.IS_MAIN:
        pytest.skip("It opens, but its run had another Python's text, and another JAX's weights.")
    resumed, unbroken = (restore(run(tmp_path / n, *config), *config) for n in ("resumed", "whole"))
    # The release that saved these moved the running mean by another rule in the first 7 steps.
    for state in (saved, resumed, unbroken) if name.name != "window_stacked" else ():
        assert abs(state.mdl_vars["non_trainable"].pop("mean")) > 0
    counts = [
        {key: int(x) for key, x in optimizers.metrics(state).items() if x.dtype == np.int32}
        for state in (resumed, unbroken)
    ]
    for each in counts:  # A NaN reached fewer variables in that release's way of splitting.
        each.pop("culprit/num_nonfinite", None)
    assert counts[0] == counts[1]
    assert counts[0]["accumulate/sub_batches"] > optimizers.metrics(saved)["accumulate/sub_batches"]
    changes = [flat(state.mdl_vars) - flat(saved.mdl_vars) for state in (resumed, unbroken)]
    assert distance(*changes) < 1e-4


@pytest.mark.slow
def test_a_run_of_the_former_default_is_told_how_to_resume_and_can_move(tmp_path, capsys):
    old, new = shutil.copytree(FOLDER / "window_tensorstore", tmp_path / "old"), tmp_path / "new"
    config = "experiments.ours(3, mode=None)"
    with pytest.raises(ValueError, match=r"give mode='across_steps'.*paxclip migrate"):
        run(old, config)
    command = ["migrate", str(old), str(new), "--from", config]
    assert main(command) == 2
    fiddler = "paxclip.configs.adopt(mode='across_steps')"
    assert fiddler in capsys.readouterr().err
    assert main([*command, "--from-fiddler", fiddler]) == 0
    same_bits(restore(new, config).mdl_vars, restore(old, "experiments.ours(3)").mdl_vars)
    assert (restore(new, config).step, restore(run(new, config), config).step) == (2, 12)


def test_whole_windows_store_no_buffer():
    found = [
        contents.of(*FOLDER.parent.glob(f"format_{n}/whole_windows/checkpoints/*")) for n in (2, 3)
    ]
    assert [each.holds("paxclip", "buffer") for each in found] == [True, False]


def test_newer_orbax_s_positional_metadata_does_not_hide_the_window(tmp_path):
    (saved,) = FOLDER.glob("window_tensorstore/checkpoints/*")
    newer = shutil.copytree(saved, tmp_path / "newer")
    positions = {"('0',)": {"value_metadata": {"skip_deserialize": False}}}
    (newer / "state" / "_METADATA").write_text(json.dumps({"tree_metadata": positions}))
    (newer / "state" / "array_metadatas").mkdir()
    found = contents.of(newer)
    assert found.holds("paxclip", "buffer")
    assert found.num_arrays == contents.of(saved).num_arrays
