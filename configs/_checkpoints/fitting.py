"""Checking that a checkpoint fits the config that resumes from it."""

from etils import epath
from paxml.learners import Learner as PaxLearner
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState

from paxclip import learners
from paxclip.configs._checkpoints import contents
from paxclip.learners._learner import settings
from paxclip.learners._learner.reports import on_host
from paxclip.optimizers._clip.clipper import Clipper
from paxclip.optimizers._pax import layout
from paxclip.optimizers._pax.fields import warn
from paxclip.optimizers._window.ledger import Ledger

ACROSS_STEPS = (
    "give mode='across_steps', which is PAXCLIP_MODE on the mixin and --mode in paxclip train"
)


def require_fit(folder: epath.Path, learner: PaxLearner) -> None:
    """Pax would drop a window in silence, and fail obscurely where the checkpoint lacks one."""
    saved = contents.of(folder)
    if saved is None:
        return
    if not isinstance(learner, learners.Learner):
        if saved.is_across_steps or saved.holds(layout.WHOLE_KEY):
            raise ValueError(
                f"The checkpoint {folder} holds paxclip's accumulator, unlike this config: fit it "
                "with `paxclip migrate`."
            )
        return
    options = learner._settings
    is_whole, has_buffer = options.mode.draws_batches, options.mode.spans_steps
    clipper = learner.clipper and Clipper.behind(learner.clipper)
    stages = [guard.name for guard in options.rules.guards if guard.init()]
    stages += [clipper.name] if clipper else []
    is_stock = hasattr(settings.unwrapped(learner.optimizer), "optimizer_tpl")
    if saved.holds("accumulated_update") and not is_stock:
        reason = "holds the state of Praxis's accumulator"
    elif is_whole and saved.is_across_steps:
        raise ValueError(
            f"The checkpoint {folder} counts sub-batches as steps, and this config has whole "
            f"windows. To resume it as it was, {ACROSS_STEPS}. To move it to whole windows, use "
            "`paxclip migrate`."
        )
    elif saved.holds(layout.WHOLE_KEY) != is_whole:
        reason = f"is {'not ' if is_whole else ''}of a run of whole windows, unlike this config"
    elif saved.is_across_steps != has_buffer:
        reason = f"holds {'no' if has_buffer else 'an'} accumulator, unlike this config"
    elif missing := [
        name for name in stages if not (saved.holds(layout.KEY) and saved.holds(name))
    ]:
        reason = f"has no state for {', '.join(missing)}"
    else:
        return
    raise ValueError(f"The checkpoint {folder} {reason}: fit it with `paxclip migrate`.")


def steps_that_fit(ledger: Ledger, length: int) -> range:
    """A checkpoint does not hold its window's length, but its counts must add up to Pax's step."""
    made, held = int(ledger.optimizer_steps) * length, int(ledger.position)
    skipped = int(ledger.skipped_windows) * length + int(ledger.skipped_sub_batches)
    return range(made + min(held, length - 1), made + held + skipped + 1)


def check_length(task: SingleTask, state: TrainState) -> None:
    """Across steps, Pax's step counts sub-batches, so another window length moves the run's end."""
    learner, train = task.learners[0], task.train
    if not isinstance(learner, learners.Learner):
        return
    if (length := learner._settings.mode.steps_per_window) == 1:
        return
    stages, step = on_host((layout.load(state.opt_states[0])[1].state, state.step))
    ledger = learner._settings.rules.ledger(stages)
    fitting = steps_that_fit(ledger, length)
    is_warm = train.init_from_checkpoint_rules or train.external_checkpoint_path
    if int(step) in fitting or (is_warm and int(ledger.sub_batches) in fitting):
        return
    total = int(ledger.optimizer_steps) + max(train.num_train_steps - int(step), 0) // length
    message = (
        f"The checkpoint has made {ledger.optimizer_steps} optimizer steps in {step} of Pax's "
        f"steps, which does not fit num_sub_batches={length}, so the run would end after "
        f"{total:.0f} optimizer steps: fit it with `paxclip migrate`. With mode='whole_windows', "
        "the length can change at any time."
    )
    planned = getattr(task, "optimizer_steps", None)
    if planned and planned * length == train.num_train_steps and total != planned:
        raise ValueError(message)
    warn(message)
