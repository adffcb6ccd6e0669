"""What shapes and configs alone tell about an experiment's accumulation."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from paxml import tasks_lib
from paxml.learners import Learner as PaxLearner
from praxis import base_layer, pax_fiddle
from praxis.optimizers import BaseOptimizer as Optimizer

from paxclip import learners
from paxclip._cli.loading import Built
from paxclip.configs import _learner_configs
from paxclip.learners._learner import summaries
from paxclip.learners._stock import sharding
from paxclip.optimizers._base import memory, trees
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Clipper, Limit
from paxclip.optimizers._pax import fields

_FOREVER = 2**30


@dataclasses.dataclass(frozen=True)
class Variables:
    """The variables of an optimizer or a clip group."""

    name: str
    setting: str
    num_weights: int
    variables: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """An experiment's accumulation."""

    learner: str
    mode: str
    num_sub_batches: int
    batches_per_window: int
    sub_batch_rows: int
    effective_batch_rows: int
    optimizer_steps: int
    accumulator_bytes_per_device: int
    replica_axes: Axes
    """Those over which the gradient is exchanged once a window."""
    optimizers: list[Variables]
    clip_groups: list[Variables]
    warnings: list[str]


def describe(built: Built, global_rows: int) -> Description:
    """`global_rows` are those of a batch over all hosts. A ramp is described at its last length."""
    config, task, batch, hparams = built
    learner, mode = task.learners[0], built.mode
    across, inside = mode.steps_per_window, mode.sub_batches_per_step
    frozen = tasks_lib.get_excluded_var_mask_for_grad_or_opt(hparams, learner, True, True)
    trained = tasks_lib.filter_vars_for_grad_or_opt(hparams, frozen)
    rows = jax.tree.leaves(batch)[0].shape[0]
    sizes = sharding.mesh_sizes(task.model)
    # The loss is read on one device, so its plan cannot show how many share the rows out.
    row_axes = sharding.axes_of_rows(task, sizes, hparams) if sizes else ()
    of_rows = memory.too_few_rows(global_rows, math.prod(sizes[x] for x in row_axes), inside)
    replica_axes = _replica_axes(built, trained, sizes)
    of_sum = {axis: 1 if axis in replica_axes else size for axis, size in sizes.items()}
    shards = (np.divide(x.full_shape, sharding.shards(x, of_sum)) for x in jax.tree.leaves(trained))
    buffer = sum(math.prod(map(math.ceil, shape)) for shape in shards)
    optimizers = _optimizers(learner, config.train.learner, trained)
    steps = int(config.train.num_train_steps)
    length = learner.optimizer._lengths(global_rows).counts[-1] if mode.draws_batches else across
    return Description(
        learner=f"{type(learner).__module__.split('._')[0]}.{type(learner).__qualname__}",
        mode=mode.name if mode.accumulates else "none",
        num_sub_batches=length * inside,
        batches_per_window=length,
        sub_batch_rows=rows // inside,
        effective_batch_rows=rows * length,
        optimizer_steps=steps // across,
        accumulator_bytes_per_device=4 * buffer if length * inside > 1 else 0,
        replica_axes=replica_axes,
        optimizers=optimizers,
        clip_groups=_clip_groups(learner, trained, optimizers),
        warnings=[*_length_warnings(learner, steps, across), *filter(None, [of_rows])],
    )


def _select(
    name: str, setting: str, trained: Tree, places: Iterable[int] | None = None
) -> Variables:
    names, leaves = summaries.pax_names(trained), jax.tree.leaves(trained)
    places = list(range(len(leaves)) if places is None else places)
    size = sum(math.prod(leaves[at].full_shape) for at in places)
    return Variables(name, setting, size, [names[at] for at in places])


def _optimizers(learner: PaxLearner, settings: pax_fiddle.Config, trained: Tree) -> list[Variables]:
    configs = [settings.optimizer, *_learner_configs.auxiliary_optimizers(settings)]
    kinds = [_learner_configs.without_accumulator(config).cls.__name__ for config in configs]
    if len(kinds) == 1:
        return [_select("main", kinds[0], trained)]
    auxiliary, main = learner.get_masks(trained)
    all_three = zip(["main", *learner.auxiliary_names], kinds, [main, *auxiliary], strict=True)
    return [
        _select(k, x, trained, np.flatnonzero(jax.tree.leaves(mask))) for k, x, mask in all_three
    ]


def _clip_groups(
    learner: PaxLearner, trained: Tree, optimizers: list[Variables]
) -> list[Variables]:
    limit = fields.limit_of(learner.optimizer)
    if isinstance(learner, learners.Learner) and learner.clipper is not None:
        if (clipper := Clipper.behind(learner.clipper)) is None:
            return [_select("all", "a custom clipper", trained)]
        members = clipper.members(trees.all_names(trained))
        return [_select(k, _setting(v), trained, members[k]) for k, v in clipper.groups.items()]
    if not getattr(learner, "apply_separate_scaling", False):
        return [_select("all", _setting(limit), trained)]
    limits = [limit, *(fields.limit_of(x.Instantiate()) for x in learner.auxiliary_optimizers)]
    pairs = zip(optimizers, limits, strict=True)
    return [dataclasses.replace(variables, setting=_setting(x)) for variables, x in pairs]


def _setting(limit: Limit) -> str:
    if limit.rule is not None:
        return "an adaptive threshold"
    if limit.max_norm is None:
        return "not clipped"
    scope = " for each tensor" if limit.per_tensor else ""
    return f"{limit.norm_type:g}-norm at most {limit.max_norm:g}{scope}"


def _length_warnings(learner: PaxLearner, pax_steps: int, length: int) -> Iterator[str]:
    steps, left = divmod(pax_steps, length)
    if left:
        yield (
            f"The run ends in mid-window, so its last {left} sub-batches train nothing: make "
            f"num_train_steps={pax_steps} a multiple of {length}."
        )
    if (end := _schedule_end(learner.optimizer)) > steps + 1:
        yield (
            f"The run ends after {steps} optimizer steps, and its schedule only at about {end}. "
            f"The schedule counts optimizer steps: set num_train_steps to {end * length}, or "
            "shorten the schedule."
        )


def _replica_axes(built: Built, trained: Tree, sizes: Mapping[str, int]) -> Axes:
    learner, mode = built.task.learners[0], built.mode
    if not isinstance(learner, learners.Learner) or mode.spans_steps or not mode.accumulates:
        return ()
    if not sizes:
        return (base_layer.PMAP_PARALLEL_AXIS_NAME,)
    return learner._replica_axes(built.task, built.hparams, trained, sizes)


def _schedule_end(optimizer: Optimizer) -> int:
    """The step from which the rate stays as it is, or 0 for a rate that never settles."""
    rate = jax.jit(optimizer.get_learning_rate)
    final = rate(jnp.int32(_FOREVER))

    def is_final(step: int) -> bool:
        return bool(rate(jnp.int32(step)) == final)

    if not is_final(high := _FOREVER // 2):
        return 0
    # A rate can pass through its final value early on, so come down from above.
    while high and is_final(high // 2):
        high //= 2
    return bisect.bisect_left(range(high), True, lo=high // 2, key=is_final)
