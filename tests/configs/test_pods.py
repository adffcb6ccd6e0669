"""The pod configs' whole train step, lowered for TPU from shapes alone."""

import subprocess
import sys
import types

import pytest
from forking import Forked
from jax._src import xla_bridge
from launching import SUPPORT, environment
from praxis import py_utils

from paxclip.configs import pods
from paxclip.learners._stock import versions


@pytest.mark.sample("pod_13b-2")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "slices", "chips", "billions"),
    [
        ("slice_1b", 1, 16, 1.0),
        ("slice_1b", 2, 32, 1.0),
        ("pod_13b", 1, 256, 12.6),
        ("pod_13b", 2, 512, 12.6),
    ],
)
def test_the_train_step_lowers_for_tpu(name, slices, chips, billions):
    if chips > 32 and versions.IS_MAIN:
        pytest.skip("With 256 CPU devices, the process ends without a word on this branch.")
    command = [sys.executable, SUPPORT / "lower_for_tpu.py", name, slices]
    with Forked(command, stdout=subprocess.PIPE, env=environment(chips)) as process:
        lines = process.stdout.read().splitlines()
    assert lines[-2:] == [
        f"{mode}: tpu, {chips} devices, {billions}B weights, {slices} sums"
        for mode in ("whole_windows", "in_step")
    ]


@pytest.mark.parametrize(("config", "side"), [(pods.slice_1b, 4), (pods.pod_13b, 16)])
def test_pax_can_lay_the_mesh_on_its_slice_of_v5e(config, side, monkeypatch):
    """Pax's function reads no more of a chip than its kind and its place."""
    model, kind = config().task.model, {"platform": "tpu", "device_kind": "TPU v5 lite"}
    chips = [
        types.SimpleNamespace(id=i, coords=(i % side, i // side, 0), core_on_chip=0, **kind)
        for i in range(side * side)
    ]
    monkeypatch.setattr(xla_bridge, "devices", lambda: chips)
    mesh = py_utils.create_device_mesh(model.ici_mesh_shape, model.dcn_mesh_shape)
    assert sorted(chip.id for chip in mesh.flat) == list(range(side * side))
    if side == 16:
        with pytest.raises(NotImplementedError):
            py_utils.create_device_mesh([1, 64, 4])
