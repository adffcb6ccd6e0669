"""Reading the plan of a task's loss, from shapes alone."""

import contextlib
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh
from paxml import trainer_lib
from paxml.tasks_lib import SingleTask
from praxis import base_layer, pax_fiddle

from paxclip import learners, optimizers
from paxclip.configs import _learner_configs
from paxclip.learners._modes.in_one_step import InOneStep
from paxclip.learners._modes.job import Job, require_exact
from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import sharding
from paxclip.learners._stock.forward_state import ForwardState, Role
from paxclip.learners._stock.train_step import Batches, GradCall, LossFn
from paxclip.optimizers._base.placement import Axes
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import T, Tree
from paxclip.optimizers._split import sharing


class Reading(NamedTuple):
    """What the plan says of an experiment's loss."""

    refusal: str | None = None
    """The error with which paxclip's Learner would refuse it."""
    flaw: str | None = None
    """Why a mean over sub-batches is not the big batch, where the run takes such a mean."""
    has_count: bool = False
    """Whether such a mean must weigh them by a count that varies."""
    clocks: tuple[str, ...] = ()
    """The variables that the loss reads, and that move on with each call of the model."""
    group_size: int = 1
    """How many adjacent rows of the big batch lie in one sub-batch."""
    plan: optimizers.Explanation | None = None
    """There is one where the run splits the loss."""
    tiles: Sequence[optimizers.Tiles] = ()


def mesh_of(sizes: Mapping[str, int]) -> Mesh:
    """A mesh for tracing, in which one device stands for all. This machine need not have them."""
    return Mesh(np.full([*sizes.values()], jax.local_devices()[0]), tuple(sizes))


def read(
    config: pax_fiddle.Config,
    task: SingleTask,
    hparams: Tree,
    batch: Tree,
    length: int,
    replica_axes: Axes = (),
) -> Reading:
    """Reads the loss of a run whose windows take `length` batches of these shapes.

    It gives the Learner's warning if the gradient cannot be exchanged once over `replica_axes`.
    """
    learner, mode = task.learners[0], _learner_configs.mode_of(config.train.learner)
    inside, is_ours = mode.sub_batches_per_step, isinstance(learner, learners.Learner)
    weighing = learner._settings.weighing if is_ours else Weighing(loss_name=learner.loss_name)
    weighing, gradient = weighing.under(task), learner.stochastic_gradient
    batch = _divisible(batch, inside * getattr(gradient, "group_size", 1))
    sizes = sharding.mesh_sizes(task.model)
    replicas = math.prod(sizes.get(axis, 1) for axis in replica_axes)
    # Nothing can be told where the rows do not divide, since a pod's input may give more of them.
    rows = [leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.shape]
    is_shared = replicas > 1 and not any(count % (inside * replicas) for count in rows)

    def window(call: GradCall) -> InOneStep:
        inputs = Batches((call.inputs,) * length) if mode.draws_batches else call.inputs
        job = Job(gradient, call._replace(inputs=inputs), weighing, hparams)
        return cast(InOneStep, learner._loop(job, task))

    def of_split_loss(call: GradCall) -> Reading:
        whole, plan = window(call).planned()
        explained = whole.explanation(whole.window(plan, weighing.max_passes))
        if is_shared:
            named = Replicas(mesh_of(sizes), replica_axes, argument="replica_axis")
            sharing.shared_out(plan, named)
        return Reading(group_size=plan.setting.group_size, plan=explained, tiles=explained.tiles)

    def of_mean(call: GradCall) -> Reading:
        inputs = jax.tree.map(lambda x: x[::inside] if x.ndim else x, call.inputs)
        call = call._replace(inputs=inputs)
        mean = Job(gradient, call, weighing, hparams).mean(length * inside)
        state = ForwardState.classified(call, hparams)
        flaw = mean.flaw or state.flaw_across_steps(call, length * inside)
        if is_ours and weighing.exact:
            require_exact(flaw)
        return Reading(
            flaw=flaw,
            has_count=not (mean.flaw or mean.is_fixed),
            clocks=tuple(state.names(Role.CLOCK, feeds_loss=True)),
            group_size=mean.group_size,
            tiles=weighing.tiling.found(call.forward, []) if is_ours else (),
        )

    try:
        if is_ours and weighing.exact and not mode.spans_steps:
            return _traced(of_split_loss, task, hparams, batch)
        reading = _traced(of_mean, task, hparams, batch)
    except ValueError as error:
        return Reading(refusal=str(error))
    if is_shared:  # There is no plan to ask. A layer may need more rows on the whole mesh.
        with mesh_of(sizes), contextlib.suppress(ValueError):
            _traced(lambda call: window(call).run(None), task, hparams, batch)
    return reading


def _divisible(batch: Tree, unit: int) -> Tree:
    """The batch's shapes, in whole `unit`s of rows. A pod's input has fewer rows on one machine."""

    def rounded(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        rows = [math.lcm(size, unit) for size in leaf.shape[:1]]
        return jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), leaf.dtype)

    return jax.tree.map(rounded, batch)


def _traced(reader: Callable[[GradCall], T], task: SingleTask, hparams: Tree, batch: Tree) -> T:
    """Calls `reader` with what Pax's train step would give to `grad_fn`."""
    context = base_layer.JaxContext.HParams(do_eval=False, summary_verbosity=task.summary_verbosity)
    loss_fn = trainer_lib._get_default_loss_fn(task, context, task.model.fprop_dtype, hparams)
    masks, results = trainer_lib.get_excluded_var_masks(hparams, task.learners[0]), []

    def grad_fn(
        given_loss_fn: LossFn, with_grad: Tree, rest: tuple[Tree, Tree], key: jax.Array
    ) -> tuple[None, Tree]:
        results.append(reader(GradCall(given_loss_fn, with_grad, *rest, key)))
        return None, with_grad

    def step(*arguments: Tree) -> None:
        learner = types.SimpleNamespace(stochastic_gradient=types.SimpleNamespace(grad_fn=grad_fn))
        trainer_lib._get_default_grad_fn(*masks)(loss_fn, learner, *arguments)

    variables = task.create_train_state_unpadded_shapes(hparams, discard_opt_states=True).mdl_vars
    is_pmap = task.model.mesh_shape is None
    axes = [(base_layer.PMAP_PARALLEL_AXIS_NAME, jax.device_count())] if is_pmap else None
    jax.make_jaxpr(step, axis_env=axes)(variables, batch, jax.random.PRNGKey(0))
    return results[0]
