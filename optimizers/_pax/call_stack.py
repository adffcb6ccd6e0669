"""Reading the call stack, for what Pax passes to none of the objects that it calls.

Pax tells an optimizer nothing about its learner, and tells `grad_fn` nothing about the optimizer's
state or the variables. No other file looks at the stack.
"""

import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from paxclip.optimizers._base.trees import Tree

_ARGUMENTS = ("jax_task", "states", "var_weight_hparams")


class TrainStep(NamedTuple):
    """The arguments of the train step that is running."""

    task: Any
    opt_state: Tree
    hparams: Tree
    """Pax's description of every variable."""
    program_modules: set[str] | None
    """The modules of the launcher's train program's classes, or `None` outside the launcher."""


def train_step() -> TrainStep | None:
    """Finds Pax's train step among the callers, or a user's that names its arguments alike."""
    for frame in _callers():
        code = frame.f_code
        if set(_ARGUMENTS) <= {*code.co_varnames, *code.co_cellvars}:
            task, states, hparams = map(frame.f_locals.get, _ARGUMENTS)
            if hasattr(states, "opt_states"):
                # Auto-sharding traces the step while the executor is set up.
                executor = _caller("paxml.executors")
                running = _caller("paxml.programs") or getattr(executor, "_train_program", None)
                program = running and _modules(running)
                return TrainStep(task, states.opt_states[0], hparams, program)  # type: ignore[union-attr]
        is_paxs = frame.f_globals.get("__name__") == "paxml.trainer_lib"
        if is_paxs and code.co_name == "train_step_single_learner":
            raise RuntimeError(
                f"This Pax's train_step_single_learner lacks one of the arguments {_ARGUMENTS}, "
                "which paxclip reads: use Pax 1.4.0."
            )
    return None


def is_called_by_stock_learner() -> bool:
    """Whether a method of Pax's own Learner is among the callers."""
    return _caller("paxml.learners") is not None


def _caller(module: str) -> Any:
    """Finds the object of a running method, if that derives from a class in `module`."""
    methods = (frame for frame in _callers() if frame.f_code.co_varnames[:1] == ("self",))
    objects = (frame.f_locals.get("self") for frame in methods)
    return next((each for each in objects if module in _modules(each)), None)


def _modules(instance: Any) -> set[str]:
    return {cls.__module__ for cls in type(instance).__mro__}


def _callers() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
