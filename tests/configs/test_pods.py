"""The pod configs' whole train step, lowered for TPU from shapes alone."""

import subprocess
import sys

import pytest
from forking import Forked
from launching import SUPPORT, environment


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "chips", "billions"), [("slice_1b", 16, 1.0), ("pod_13b", 256, 12.6)]
)
def test_the_train_step_lowers_for_tpu(name, chips, billions):
    command = [sys.executable, SUPPORT / "lower_for_tpu.py", name]
    with Forked(command, stdout=subprocess.PIPE, env=environment(chips)) as process:
        lines = process.stdout.read().splitlines()
    assert lines[-2:] == [
        f"{mode}: tpu, {chips} devices, {billions}B weights" for mode in ("across_steps", "in_step")
    ]
