"""The checkpoints in tests/checkpoints, one for each layout.

Running this file writes those that are missing. Never rewrite one: users hold the like of it.
"""

import pathlib
import shutil
import tempfile

from absl import flags
from launching import run

FOLDER = pathlib.Path(__file__).parents[1] / "checkpoints" / "format_1"
EVERYTHING = "everything=True, stop_after=5, bad=[1], pmap=True"
# Each name's config, and its fiddlers. Each was saved at step 7.
LAYOUTS = {
    "window_tensorstore": ["experiments.ours(3)"],
    "window_guards_clippers": [f"experiments.ours(4, {EVERYTHING})"],
    "guards_clippers": [f"experiments.ours(2, mode='in_step', {EVERYTHING})"],
    "window_auxiliary_groups": ["experiments.ours(3, pmap=True)", "experiments.with_groups"],
    "window_stacked": [
        "experiments.tiny_lm(pmap=True, mode='across_steps')",
        "experiments.with_sgd",
    ],
}

WHOLE_WINDOWS = "experiments.ours({0: 2, 3: 3}, 'whole_windows', bad=[1], pmap=True)"
FOLDERS = {FOLDER / name: config for name, config in LAYOUTS.items()}
FOLDERS[FOLDER.with_name("format_2") / "whole_windows"] = [WHOLE_WINDOWS]
FOLDERS[FOLDER.with_name("format_3") / "whole_windows"] = [WHOLE_WINDOWS]

if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    for folder, config in FOLDERS.items():
        if not folder.exists():
            with tempfile.TemporaryDirectory() as scratch:
                done = run(
                    pathlib.Path(scratch), *config, overrides=["task.train.num_train_steps=7"]
                )
                (last,) = done.glob("checkpoints/*7")
                shutil.copytree(last, folder / "checkpoints" / last.name)
