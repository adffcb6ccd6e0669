"""Experiments that stop a dead run, and explain a checkpoint that does not fit."""

from typing import Any

from paxml import base_experiment, checkpoint_paths, executors, parameterized_experiment, programs

from paxclip import learners
from paxclip.configs import _checkpoints
from paxclip.learners import _plan
from paxclip.optimizers._pax import Clipper, as_guards, layout


class _Executor(executors.DefaultExecutor):
    def setup(
        self, jax_task: Any, job_log_dir: Any, checkpointer: Any, *args: Any, **kw: Any
    ) -> None:
        if (step := checkpointer.step_to_restore) is not None:
            folder = checkpoint_paths.make_checkpoint_step_dir(
                job_log_dir / "checkpoints", step, checkpointer.checkpoint_type
            )
            _require_fit(folder, jax_task.learners[0])
        super().setup(jax_task, job_log_dir, checkpointer, *args, **kw)


def _require_fit(folder: Any, learner: Any) -> None:
    """Pax would drop a window in silence, and fail obscurely where the checkpoint lacks one."""
    saved = _checkpoints.contents(folder)
    if saved is None or not isinstance(learner, learners.Learner):
        return
    length = _plan.window_length(learner.optimizer)
    clipper = learner.clipper and Clipper.behind(learner.clipper)
    stages = [guard.name for guard in as_guards(learner.guard) if guard.init()]
    stages += [clipper.name] if clipper else []
    is_stock = hasattr(_plan.unwrapped(learner.optimizer), "optimizer_tpl")
    if saved.holds("accumulated_update") and not is_stock:
        reason = "holds the state of Praxis's accumulator"
    elif saved.holds(layout.KEY, layout.BUFFER_KEY) != (length > 1):
        reason = f"holds {'no' if length > 1 else 'an'} accumulator, unlike this config"
    elif missing := [
        name for name in stages if not (saved.holds(layout.KEY) and saved.holds(name))
    ]:
        reason = f"has no state for {', '.join(missing)}"
    else:
        return
    raise ValueError(f"The checkpoint {folder} {reason}: fit it with `paxclip migrate`.")


class Supervised(base_experiment.BaseExperiment):
    """Swaps Pax's default train program and executor for paxclip's, and keeps custom ones."""

    def train_programs(self) -> list[Any]:
        """The programs, with `learners.TrainProgram` in place of Pax's own."""
        return [
            learners.TrainProgram() if type(each) is programs.SingleTaskTrainProgram else each
            for each in super().train_programs()
        ]

    def executor(self) -> Any:
        """The executor."""
        return super().executor() or _Executor()


class Experiment(Supervised, parameterized_experiment.ParameterizedExperiment):
    """Pax's `ParameterizedExperiment`, with its fields, run by `learners.TrainProgram`.

    Raises:
        ValueError: At launch, where the log folder's checkpoint holds other state than the learner
            needs. `paxclip migrate` fits it.
    """
