"""Merging the outputs of a step's sub-batches into those of the whole batch."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from praxis import base_layer

from paxclip.learners import _weighing
from paxclip.optimizers import _scan, _trees
from paxclip.optimizers._trees import Tree


class Outputs(NamedTuple):
    """What a pass returns beside its loss and gradient."""

    weight: jax.Array
    scalars: dict[str, tuple[jax.Array, jax.Array]]
    summaries: dict[str, Any]
    per_example: Tree
    clu_metrics: dict[str, Any] | None
    fp8: Tree


def outputs(stacked: Outputs, kept: jax.Array, rows: int, counts: Sequence[str]) -> Outputs:
    """Merges outputs that are stacked as (K, ...) or (replicas, K, ...).

    Dropped sub-batches count for nothing, except that their per-example rows stay in place.
    Scalars and summaries whose names match one of `counts` are summed.
    """
    lead = stacked.weight.shape
    kept = jnp.broadcast_to(kept, lead).reshape(-1)
    flat = jax.tree.map(lambda x: x.reshape(kept.size, *x.shape[len(lead) :]), stacked)
    weights = jnp.where(kept, flat.weight, 0)

    # A sub-batch of padding alone adds no gradient, but it is part of what the batch counts.
    present = kept | (flat.weight == 0)

    def is_count(key: str) -> bool:
        return any(re.search(pattern, key) for pattern in counts)

    def total(values: jax.Array) -> Any:
        return _where(present, _trees.widen(values), 0).sum(0)

    def scalar(key: str, values: jax.Array, own_weights: jax.Array) -> tuple[Any, Any]:
        mean, weight = _weighted(values, own_weights, kept)
        if not (is_count(key) or key == "aux_loss") or own_weights.ndim > 1:
            return mean, weight
        # Praxis gives a count, and its auxiliary loss, the weight 1 on each replica.
        unit = _weighing.num_replicas()
        is_unweighted = jnp.all(own_weights == unit)
        whole = total(values) if is_count(key) else _scan.weighted_mean(values, weights)
        return jnp.where(is_unweighted, whole, mean), jnp.where(is_unweighted, unit, weight)

    def average(values: jax.Array) -> jax.Array:
        if not _trees.is_gradient(values):
            return values[jnp.argmax(kept)]
        return _scan.weighted_mean(values, weights).astype(values.dtype)

    def per_example(values: jax.Array) -> jax.Array:
        if values.shape[1:2] != (rows // math.prod(lead),):
            return average(values)
        by_replica = values.reshape(-1, lead[-1], *values.shape[1:])
        return jax.vmap(_scan.in_row_order)(by_replica).reshape(rows, *values.shape[2:])

    def summary(key: str, values: jax.Array) -> Any:
        kind = base_layer.get_summary_base_type(base_layer.get_summary_type_from_key(key))
        if kind != base_layer.SummaryType.SCALAR:
            return values[jnp.argmax(kept)]  # An average of images or text would mean nothing.
        if is_count(key):
            return total(values)
        is_per_position = "ratio_unpadded_tokens" in key
        return _scan.weighted_mean(values, present * 1.0 if is_per_position else weights)

    return Outputs(
        weight=weights.sum(),
        scalars=type(flat.scalars)({k: scalar(k, v, w) for k, (v, w) in flat.scalars.items()}),
        summaries={key: summary(key, values) for key, values in flat.summaries.items()},
        per_example=jax.tree.map(per_example, flat.per_example),
        clu_metrics=flat.clu_metrics and {k: _clu(m, kept) for k, m in flat.clu_metrics.items()},
        # A scale comes from the old history alone, and the history's new entry is a maximum.
        fp8=jax.tree.map(lambda x: _where(kept, x, -jnp.inf).max(0), flat.fp8),
    )


def _where(kept: jax.Array, values: jax.Array, otherwise: Any) -> Any:
    return jnp.where(kept.reshape(-1, *[1] * (values.ndim - 1)), values, otherwise)


def _weighted(values: jax.Array, weights: jax.Array, kept: jax.Array) -> tuple[Any, Any]:
    weights = _where(kept, _trees.widen(weights), 0)
    return _scan.weighted_mean(values, weights), weights.sum(0)


def _clu(stacked: Any, kept: jax.Array) -> Any:
    first = jnp.argmax(kept)
    start = jax.tree.map(lambda x: x[first], stacked)
    merged = jax.eval_shape(lambda metric: metric.merge(metric), start)
    if [x.shape for x in jax.tree.leaves(merged)] != [x.shape for x in jax.tree.leaves(start)]:
        return stacked.reduce()  # A metric that collects rows keeps them all.

    def merge(total: Any, each: tuple[Any, jax.Array]) -> tuple[Any, None]:
        return _trees.select(each[1], total.merge(each[0]), total), None

    return jax.lax.scan(merge, start, (stacked, kept & (jnp.arange(kept.size) > first)))[0]


def replica_states(states: Tree, old: Tree, hparams: Tree) -> Tree:
    """Joins the replicas' non-trainable variables, as Pax does under pmap."""

    def join(new: jax.Array, start: jax.Array, own_hparams: Any) -> jax.Array:
        if new.dtype == jnp.bool_:
            return new[0]
        summed = own_hparams and base_layer.var_requires_sum_sync(own_hparams)
        change = (jnp.sum if summed else jnp.mean)(new - start, axis=0)
        return start + change.astype(start.dtype)

    settings = jax.tree.leaves(hparams) or [None] * len(jax.tree.leaves(old))
    joined = map(join, jax.tree.leaves(states), jax.tree.leaves(old), settings)
    return _trees.like_structure(list(joined), old)
