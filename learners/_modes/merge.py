"""Merging the outputs of sub-batches that were each taken for a batch of its own."""

import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from praxis import base_layer

from paxclip.learners._stock import train_step
from paxclip.learners._stock.train_step import Outputs
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.plain import Added
from paxclip.optimizers._window.reducers import Reducer


def reduced(added: Added, rows: int, loop: Loop, counts: Sequence[str]) -> Outputs:
    """Returns the outputs of a batch of these `rows`, from those that its window has stacked.

    Dropped sub-batches count for nothing, except that their per-example rows stay in place.
    Scalars and summaries whose names match one of the `counts` are summed.
    """
    (stacked, examples), weights, kept = added.outputs, added.weights, added.summed.kept
    # A sub-batch of padding alone adds no gradient, but it is part of what the batch counts.
    of_kept, of_present = Reducer(kept), Reducer(kept | (weights == 0))

    def is_count(key: str) -> bool:
        return any(re.search(pattern, key) for pattern in counts)

    def scalar(key: str, values: jax.Array, declared: jax.Array) -> tuple[Tree, Tree]:
        mean, weight = of_kept.mean(values, declared), of_kept.total(declared)
        if not (is_count(key) or key == "aux_loss") or declared.ndim > 1:
            return mean, weight
        # Praxis gives a count, and its auxiliary loss, the weight 1 on each replica.
        unit = train_step.num_replicas()
        is_unweighted = jnp.all(declared == unit)
        whole = of_present.total(values) if is_count(key) else of_kept.mean(values, weights)
        return jnp.where(is_unweighted, whole, mean), jnp.where(is_unweighted, unit, weight)

    def summary(key: str, values: jax.Array) -> Tree:
        kind = base_layer.get_summary_base_type(base_layer.get_summary_type_from_key(key))
        if kind != base_layer.SummaryType.SCALAR:
            return of_kept.first(values)  # An average of images or text would mean nothing.
        if is_count(key):
            return of_present.total(values)
        return of_kept.mean(values, weights)

    def per_example(values: jax.Array) -> Tree:
        piece_rows = rows // loop.length
        if values.shape[1:2] in ((piece_rows,), (piece_rows // loop.group_size,)):
            return loop.in_row_order(values, piece_rows)
        if trees.is_gradient(values):
            return of_kept.mean(values, weights).astype(values.dtype)
        return of_kept.first(values)

    scalars, metrics = stacked.scalars, stacked.clu_metrics
    return Outputs(
        loss=added.summed.loss,
        scalars=type(scalars)({key: scalar(key, *pair) for key, pair in scalars.items()}),
        updated_vars=added.summed.mutable.values,
        summaries={key: summary(key, values) for key, values in stacked.summaries.items()},
        per_example=jax.tree.map(per_example, examples),
        clu_metrics=metrics and {key: _clu(metric, kept) for key, metric in metrics.items()},
    )


def _clu(stacked: Tree, kept: jax.Array) -> Tree:
    first = jnp.argmax(kept)
    start = jax.tree.map(lambda x: x[first], stacked)
    merged = jax.eval_shape(lambda metric: metric.merge(metric), start)
    if [x.shape for x in jax.tree.leaves(merged)] != [x.shape for x in jax.tree.leaves(start)]:
        return stacked.reduce()  # A metric that collects rows keeps them all.

    def merge(total: Tree, given: tuple[Tree, jax.Array]) -> tuple[Tree, None]:
        metric, is_kept = given
        return trees.select(is_kept, total.merge(metric), total), None

    return jax.lax.scan(merge, start, (stacked, kept & (jnp.arange(kept.size) > first)))[0]
