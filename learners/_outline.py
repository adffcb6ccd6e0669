"""Tracing a model on one sub-batch's shapes, to decide how a step is to be accumulated."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer

from paxclip.learners import _own_combine, _survey, _terms, _train_step
from paxclip.learners._own_combine import OwnCombine
from paxclip.learners._survey import Survey
from paxclip.learners._terms import SumOfTerms
from paxclip.learners._train_step import GradCall
from paxclip.learners._weighing import Weighing
from paxclip.optimizers._pax import Program, Tree, batches


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outline:
    """How one step runs."""

    survey: Survey
    has_weight: bool
    """Whether the task's loss comes with a single weight."""
    rows: int
    """How many rows the model sees at once."""
    passes: int
    """How many such calls of the model make the batch that stock Pax would give it at once."""
    group_size: int
    """How many adjacent rows stay together: the user's groups, and those that experts route."""
    loss: SumOfTerms | OwnCombine | None
    """How the loss is put together. `None` is a weighted mean of the sub-batches' losses."""
    terms: Sequence[str]
    """The names of the loss's terms, as far as they can be told apart."""
    guessed: Sequence[str]
    """The auxiliary losses whose weight does not depend on the batch, and so may be a default."""


def of(gradient: Any, call: GradCall, weighing: Weighing, replicas: int = 1) -> Outline:
    """Outlines a step of `SubBatchGradient`. Each of `replicas` runs a part of the rows alone."""
    length, group_size = gradient.num_sub_batches, gradient.group_size
    rows = batches.check_rows(call.inputs, length, replicas, group_size) // (length * replicas)
    sizes, keys = {rows, rows // group_size}, _terms.added_keys(weighing)
    found: dict[str, Any] = {}

    def forward(inputs: Tree) -> dict[str, Any]:
        """Takes notes, and returns the weights of the terms that users' layers have added."""
        with _survey.watching() as survey, _terms.capturing() as returned:
            _, aux = call._replace(inputs=inputs).forward()
        if _train_step.outputs_of(aux) is None:
            raise ValueError(
                "SubBatchGradient needs the outputs of Pax's own loss function: for another, use "
                "paxclip.optimizers.accumulate_value_and_grad."
            )
        terms = {n: t for k in keys if k in returned.scalars for n, t in returned.terms(k).items()}
        found.update(
            survey=survey,
            has_weight=weighing.weight(aux, survey) is not None,
            divisors={name: term.divisor for name, term in terms.items()},
        )
        if gradient.combine is not None:
            found["offered"] = jax.eval_shape(lambda: _own_combine.offered(returned, sizes))
        added = [
            name for name in survey.aux_losses if name in terms and terms[name].divisor == name
        ]
        return {name: terms[name].weight for name in added}

    inputs = jax.tree.map(lambda x: _with_rows(x, rows), call.inputs)
    program = Program.of(forward, inputs)
    guessed = [
        name
        for name in jax.eval_shape(program, inputs)
        if not any(Program.of(lambda each, name=name: program(each)[name], inputs).reads)
    ]

    loss: SumOfTerms | OwnCombine | None = None
    divisors = set(found["divisors"].values())
    if gradient.combine is not None:
        calls = length * replicas * _train_step.num_replicas()
        whole_rows = jax.tree.map(lambda x: _with_rows(x, len(x) * calls), found["offered"].rows)
        shapes, params = (
            found["offered"]._replace(rows=whole_rows),
            call.variables(base_layer.PARAMS),
        )
        loss = OwnCombine.of(gradient.combine, weighing.loss_keys(), sizes, params, shapes)
    elif divisors and (len(divisors) > 1 or not found["has_weight"]):
        loss = SumOfTerms(keys) if weighing.weigh_by is None and length > 1 else None
    routed = [each.rows_in_group(rows) or 1 for each in found["survey"].routing.values()]
    return Outline(
        survey=found["survey"],
        has_weight=found["has_weight"],
        rows=rows,
        passes=length * replicas,
        group_size=math.lcm(group_size, *routed),
        loss=loss,
        terms=list(found["divisors"]) if loss else [],
        guessed=guessed if isinstance(loss, SumOfTerms) else [],
    )


def _with_rows(array: Any, rows: int) -> jax.ShapeDtypeStruct:
    shape = jnp.shape(array)
    dtype = array.dtype if hasattr(array, "dtype") else jnp.result_type(array)
    return jax.ShapeDtypeStruct((rows, *shape[1:]) if shape else (), dtype)
