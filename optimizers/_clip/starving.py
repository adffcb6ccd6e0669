"""Telling from the clippers' records that a step was clipped to almost nothing."""

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers._base import stages
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._clip import zclip

# A clipper that leaves less than this share of the norm has left almost nothing. A fixed threshold
# gets more room, because some runs use it to normalize every step.
_NOTHING_ADAPTIVE, _NOTHING_FIXED = 1e-3, 1e-6


def has_clipped_away(state: optax.OptState) -> jax.Array | bool:
    """Whether a clipper in `state` has scaled its last gradient to almost nothing."""
    is_starved: jax.Array | bool = False
    for _, record in stages.named_records(state):
        if {"clipped_steps", "clipped_norm"} <= record.keys():
            share = jnp.where(_was_fixed(record), _NOTHING_FIXED, _NOTHING_ADAPTIVE)
            is_starved |= jnp.any(record["clipped_norm"] < share * record["norm"])
    return is_starved


def _was_fixed(record: Record) -> jax.Array | bool:
    """Stored records have no room to say which of ZClip's two thresholds has applied."""
    memory = record.get("_memory")
    if zclip.Memory.describes(memory):
        return zclip.Memory.load(record["_memory"]).is_cap(record["max_norm"])
    return memory is None
