"""Checking that a checkpoint fits a config, and keeping the part of it that does."""

from typing import NoReturn

from paxml.learners import Learner as PaxLearner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState

from paxclip import learners
from paxclip._run.history import History
from paxclip.configs._checkpoints.contents import Contents
from paxclip.learners._learner import settings
from paxclip.learners._learner.reports import on_host
from paxclip.learners._modes.mode import Mode
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout
from paxclip.optimizers._pax.fields import warn
from paxclip.optimizers._window.ledger import Ledger

Arrays = dict[str, Tree]
"""The leaves of a tree, by name."""
ACROSS_STEPS = (
    "give mode='across_steps', which is PAXCLIP_MODE on the mixin and --mode in paxclip train"
)


def mode_of(learner: PaxLearner) -> Mode:
    """Where a built learner accumulates. Pax's own does not."""
    return learner._settings.mode if isinstance(learner, learners.Learner) else Mode("none")


def refuse(saved: Contents, reason: str) -> NoReturn:
    """Names what a resume would have to alter or discard."""
    raise ValueError(f"The checkpoint {saved.step_dir} {reason}: fit it with `paxclip migrate`.")


def require_mode(saved: Contents, learner: PaxLearner) -> None:
    """Refuses a checkpoint whose window would be lost, or whose step counts something else."""
    mode = mode_of(learner)
    is_stock = hasattr(settings.unwrapped(learner.optimizer), "optimizer_tpl")
    if saved.holds("accumulated_update") and not is_stock:
        refuse(saved, "holds the state of Praxis's accumulator")
    if mode.draws_batches and saved.is_across_steps:
        raise ValueError(
            f"The checkpoint {saved.step_dir} counts sub-batches as steps, and this config has "
            f"whole windows. To resume it as it was, {ACROSS_STEPS}. To move it to whole windows, "
            "use `paxclip migrate`."
        )
    if saved.is_whole and not mode.draws_batches:
        refuse(saved, "is of a run of whole windows, unlike this config")
    if saved.is_across_steps != mode.spans_steps:
        refuse(saved, f"holds {'no' if mode.spans_steps else 'an'} accumulator, unlike this config")


def misfits(old: Arrays, new: Arrays) -> list[str]:
    """The old arrays for which the new ones have no place."""
    return [name for name in old if name not in new or old[name].shape != new[name].shape]


def carry_over(old: Arrays, new: Arrays, *, keeps_window: bool) -> tuple[Arrays, list[str]]:
    """What a new entry keeps of an old one, and notes. A stage is kept whole or started anew."""
    dropped = misfits(old, new)
    changed = set(filter(None, map(layout.stage_of, dropped + misfits(new, old))))
    dropped += ["format", *(() if keeps_window else layout.of_open_window(old))]
    kept = {k: x for k, x in old.items() if k not in dropped and layout.stage_of(k) not in changed}
    sides = {"Dropped": old, "Started": new}
    lists = {verb: changed.intersection(map(layout.stage_of, x)) for verb, x in sides.items()}
    return kept, [f"{verb} the state of: {', '.join(sorted(s))}." for verb, s in lists.items() if s]


def steps_that_fit(ledger: Ledger, length: int) -> range:
    """A checkpoint does not hold its window's length, but its counts must add up to Pax's step."""
    made, held = int(ledger.optimizer_steps) * length, int(ledger.position)
    skipped = int(ledger.skipped_windows) * length + int(ledger.skipped_sub_batches)
    return range(made + min(held, length - 1), made + held + skipped + 1)


def require_counts(saved: Contents, task: SingleTask, state: TrainState, past: History) -> None:
    """Refuses a restored state whose counts would mean something else under this task."""
    learner, train = task.learners[0], task.train
    mode = mode_of(learner)
    if not mode.stores:
        return
    stages, step = on_host((layout.load(state.opt_states[0])[1].state, state.step))
    ledger, length = learner._settings.rules.ledger(stages), mode.steps_per_window
    if mode.draws_batches:
        if not saved.is_whole and ledger.sub_batches != step:
            refuse(saved, "has not counted one sub-batch for each of the input's batches")
        return
    fitting = steps_that_fit(ledger, length)
    fits = int(step) in fitting or int(ledger.sub_batches) in fitting
    if past.steps_per_window is not None:  # Older runs have only their counts to tell it by.
        fits = past.steps_per_window == length or (fits and not ledger.optimizer_steps)
    if fits:
        return
    total = int(ledger.optimizer_steps) + max(train.num_train_steps - int(step), 0) // length
    message = (
        f"The checkpoint has made {ledger.optimizer_steps} optimizer steps in {step} of Pax's "
        f"steps, which does not fit num_sub_batches={length}, so the run would end after "
        f"{total:.0f} optimizer steps: fit it with `paxclip migrate`. With mode='whole_windows', "
        "the length can change at any time."
    )
    # A warm start may have loaded the optimizer's count, and not Pax's step.
    is_warm = train.init_from_checkpoint_rules or train.external_checkpoint_path
    planned = getattr(task, "optimizer_steps", None)
    misses_plan = planned and planned * length == train.num_train_steps and total != planned
    if past.steps_per_window is not None or misses_plan or not is_warm:
        raise ValueError(message)
    warn(message)
