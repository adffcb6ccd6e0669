"""A task's loss and gradient with no learner around them, for finding the causes of a mismatch."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from paxml import tasks_lib, trainer_lib
from praxis import base_layer

from paxclip.learners import _forward_state, _outline, _survey, _weighing
from paxclip.learners._sub_batch_gradient import SubBatchGradient
from paxclip.learners._train_step import GradCall
from paxclip.optimizers._pax import Tree, roles, trees, trials


class Traced(NamedTuple):
    """What tracing the loss shows, at any size of model."""

    survey: _survey.Survey
    variables: dict[str, _forward_state.Variable]
    has_weight: bool
    outline: _outline.Outline | None
    """There is one where the learner accumulates inside one step."""


def _divisible(batch: Tree, unit: int) -> Tree:
    """The batch's shapes, in whole `unit`s of rows. A pod's input has fewer rows on one machine."""

    def rounded(leaf: Any) -> jax.ShapeDtypeStruct:
        rows = [math.lcm(each, unit) for each in leaf.shape[:1]]
        return jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), leaf.dtype)

    return jax.tree.map(rounded, batch)


class Probe:
    """Pax's own loss function for a task."""

    def __init__(self, task: Any, hparams: Tree) -> None:
        learner, self._hparams = task.learners[0], hparams
        self._stochastic_gradient = learner.stochastic_gradient
        weigh_by = getattr(learner, "weigh_by", None)
        self.weighing = _weighing.Weighing(learner.loss_name, weigh_by).under(task)
        context = base_layer.JaxContext.HParams(do_eval=False, summary_verbosity=0)
        dtype = task.model.fprop_dtype
        self._loss = trainer_lib._get_default_loss_fn(task, context, dtype, hparams)
        self._untrained = tasks_lib.get_excluded_var_mask_for_grad_or_opt(
            hparams, learner, mask_all_non_trainable=True, mask_all_overwrite_with_gradient=True
        )
        self._gradient = jax.jit(self._differentiate)

    def trace(self, variables: Tree, batch: Tree) -> Traced:
        """Traces the loss. Both arguments may be shapes."""
        found, gradient = [], self._stochastic_gradient
        if isinstance(gradient, SubBatchGradient):
            batch = _divisible(batch, gradient.num_sub_batches * gradient.group_size)

        def run(variables: Tree, batch: Tree, key: jax.Array) -> None:
            with _survey.watching() as survey:
                _, aux = self._loss(variables, batch, key)
            call = GradCall(
                lambda _, rest, key: self._loss(*rest, key), variables, variables, batch, key
            )
            state = _forward_state.ForwardState.classified(call, self._hparams)
            has_weight = self.weighing.weight(aux, survey) is not None
            outline = None
            if isinstance(gradient, SubBatchGradient):
                outline = _outline.of(gradient, call, self.weighing)
                survey = outline.survey
            found.append(Traced(survey, state.variables, has_weight, outline))

        jax.eval_shape(run, variables, batch, jax.random.PRNGKey(0))
        return found[0]

    def gradient(self, variables: Tree, batch: Tree, seed: int) -> trials.Gradient:
        """Runs the loss and its gradient. The candidates are the possible values of `weigh_by`."""
        values, weight, candidates = self._gradient(variables, batch, jax.random.PRNGKey(seed))
        candidates = {_weighing.EQUAL: 1.0} | jax.tree.map(float, candidates)
        return trials.Gradient(np.asarray(values), float(weight), candidates)

    def _differentiate(self, variables: Tree, batch: Tree, key: jax.Array) -> Any:
        def loss(trained: Tree) -> Any:
            return self._loss(trees.merge(trained, variables), batch, key)

        trained = roles.mask(variables, self._untrained)
        with _survey.watching() as survey:
            grads, aux = jax.grad(loss, has_aux=True, allow_int=True)(trained)
        weight, scalars = self.weighing.weight(aux, survey), _weighing.scalars_of(aux)
        names = [f"{name}.{half}" for name in scalars for half in ("weight", "value")]
        return (
            jnp.concatenate([leaf.ravel() for leaf in trees.gradients(grads)]),
            1.0 if weight is None else weight,
            {name: _weighing.named(name, scalars) for name in names},
        )
