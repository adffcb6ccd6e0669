"""The fields of Pax's task that count steps.

Across steps, Pax's step is a sub-batch. A field that the user meant in optimizer steps must then
be multiplied by the window's length. A test holds the two tables below to Pax's own classes.
"""

import functools
import math

from praxis import pax_fiddle

SCALED = (
    "train.num_train_steps",
    "train.save_interval_steps",
    "train.eval_interval_steps",
    "train.decode_interval_steps",
    "train.decode_start_after_n_steps",
    "train.summary_interval_steps",
    "train.log_train_output_interval_steps",
    "train.compute_steps_per_sec_interval_steps",
    "train.profiler_capture_step",
    "train.profiler_num_steps",
    "vn.vn_start_step",
)
UNSCALED = {
    "train.summary_accumulate_interval_steps": "It is the share of batches that summaries sample.",
    "train.max_inflight_steps": "It is how far the host runs ahead of the devices.",
    "decode.profiler_capture_step": "It counts batches of decoding.",
    "decode.profiler_num_steps": "It counts batches of decoding.",
    "infer_writer.restore_checkpoint_step": "It names a checkpoint.",
    "train.init_from_checkpoint_rules.step": "It names a checkpoint of another run.",
    "train.init_from_checkpoint_rules.load_step": "`Task` rescales the step when it is loaded.",
}
"""The other fields that speak of steps, and why each stays as it is."""


def rescale(task: pax_fiddle.Config, before: int, after: int) -> list[str]:
    """Changes `task` from windows of `before` steps to windows of `after`, and says how."""
    notes = []
    for path in SCALED:
        *parents, field = path.split(".")
        owner = functools.reduce(getattr, parents, task)
        if (old := getattr(owner, field)) and math.isfinite(old):
            setattr(owner, field, math.ceil(old / before) * after)
            notes.append(f"{field} goes from {int(old)} to {getattr(owner, field)}.")
    if task.train.external_checkpoint_path and after > 1:
        notes.append(
            "The step in external_checkpoint_path is not rescaled: fit that checkpoint with "
            "`paxclip migrate` first."
        )
    return notes


def keep_summaries_sampled(train: pax_fiddle.Config) -> list[str]:
    """Pax fails on a summary interval in which it has sampled no step."""
    sampling, interval = train.summary_accumulate_interval_steps, train.summary_interval_steps
    if not sampling or sampling <= interval:
        return []
    train.summary_accumulate_interval_steps = interval
    return [f"summary_accumulate_interval_steps goes from {sampling} to {interval}."]
