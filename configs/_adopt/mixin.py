"""Converting an experiment that is a class."""

import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from praxis import pax_fiddle

from paxclip import learners
from paxclip.configs._adopt import convert
from paxclip.configs._adopt.fiddler import converted, say
from paxclip.configs._adopt.modes import Count
from paxclip.configs._experiment import Supervised
from paxclip.configs._learner_configs import is_a

_PREFIX = "PAXCLIP_"
_ATTRIBUTES = [_PREFIX + name.upper() for name in convert.Options._fields]
_LAST = ("num_sub_batches", "global_batch_size", "mode", "steps", "scale_steps")
"""The options that `convert.equip` leaves, which apply after the derived classes' edits."""


class PaxclipMixin(Supervised):
    """Converts a class-based experiment. List it first: `class Mine(PaxclipMixin, Theirs)`.

    Each attribute is the argument of `adopt` that has the same name in lower case, without the
    prefix. A derived class's `task` gets paxclip's Learner with its guards and its threshold. It
    edits the optimizer and the step counts as in any Pax task, because the optimizer is wrapped and
    the counts are scaled after it returns.

    Raises:
        TypeError: The mixin is listed after the experiment, where it would have no effect, or an
            attribute that starts with `PAXCLIP_` is unknown.
    """

    PAXCLIP_NUM_SUB_BATCHES: Count | None = None
    PAXCLIP_GLOBAL_BATCH_SIZE: Count | None = None
    PAXCLIP_MODE: str | None = None
    PAXCLIP_CLIP_NORM: float | None = None
    PAXCLIP_STEPS: int | None = None
    PAXCLIP_SCALE_STEPS: bool = True
    PAXCLIP_STOP_AFTER: int | None = None
    PAXCLIP_SKIP_SPIKES: bool = False
    PAXCLIP_EXACT: bool | None = None
    PAXCLIP_MAX_PASSES: int | None = None
    PAXCLIP_REPLICA_AXIS: str | Sequence[str] | None = None
    PAXCLIP_NUM_TILES: int | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _check_names(cls)
        bases = [x for x in cls.__mro__ if x is PaxclipMixin or not issubclass(x, PaxclipMixin)]
        makers = [base for base in bases if "task" in vars(base)]
        if len(makers) > 2 and makers[-2] is PaxclipMixin:  # The last is Pax's abstract one.
            raise TypeError(
                f"{cls.__name__} would not be converted: list PaxclipMixin first among its "
                "bases, before the experiment that defines task()."
            )
        if _is_users(cls):
            cls.task = _converting_last(cls)  # type: ignore[method-assign, assignment]

    def task(self) -> pax_fiddle.Config:
        """The experiment's task, with all that leaves its optimizer and its step counts plain."""
        task, options = super().task().clone(), _options(self)
        if options.mode == "in_step":  # This mode wraps no optimizer, and scales no count.
            notes = convert.convert(task, options)
        else:
            notes = convert.equip(task.train.learner, options)
            if options.steps is not None:
                task.train.num_train_steps = options.steps
        # The derived classes' methods stand between here and `_finished`, and return only the task.
        self._paxclip_notes = notes
        return task


def _is_users(cls: type) -> bool:
    """`adopt` derives a class of its own, which converts the finished task once more."""
    return "adopted_with" not in vars(cls)


def _converting_last(cls: Any) -> Callable[[PaxclipMixin], pax_fiddle.Config]:
    """The `task` of a derived class. That of the most derived one finishes the conversion."""
    original = vars(cls).get("task") or (lambda self: super(cls, self).task())

    @functools.wraps(cls.task)
    def task(self: PaxclipMixin) -> pax_fiddle.Config:
        is_last = next(filter(_is_users, type(self).__mro__)) is cls
        return _finished(self, original(self)) if is_last else original(self)

    return task


def _finished(experiment: PaxclipMixin, task: pax_fiddle.Config) -> pax_fiddle.Config:
    """Converts what the derived classes have left. Their edits hold."""
    task, options = task.clone(), _options(experiment)
    notes = experiment.__dict__.pop("_paxclip_notes", None)
    if notes is not None:  # A `task` need not call its base's.
        if options.steps not in (None, task.train.num_train_steps):
            notes.append("A derived class has set num_train_steps, so PAXCLIP_STEPS has no effect.")
            options = options._replace(steps=None)
        if is_a(task.train.learner, learners.Learner):
            threshold = task.train.learner.optimizer.clip_gradient_norm_to_value
            if options.clip_norm not in (None, threshold):
                notes.append(
                    "A derived class has set the threshold, so PAXCLIP_CLIP_NORM has no effect."
                )
            left = {} if options.mode == "in_step" else {x: getattr(options, x) for x in _LAST}
            options = convert.Options(**left)
    say((*(notes or ()), *converted(lambda: experiment, task, options)))
    return task


def _options(experiment: PaxclipMixin) -> convert.Options:
    _check_names(experiment)
    return convert.Options(*(getattr(experiment, name) for name in _ATTRIBUTES))


def _check_names(experiment: object) -> None:
    for name in dir(experiment):
        if name.startswith(_PREFIX) and name not in _ATTRIBUTES:
            (nearest,) = difflib.get_close_matches(name, _ATTRIBUTES, n=1, cutoff=0)
            raise TypeError(
                f"{name} is no attribute of PaxclipMixin, so it would have no effect: use "
                f"{nearest}, or another of {', '.join(_ATTRIBUTES)}."
            )
