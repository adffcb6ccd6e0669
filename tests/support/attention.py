"""The TPU's attention kernels, interpreted on the CPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
from helpers import NEW_JAX
from jax.experimental import pallas
from jax.experimental.pallas.ops.tpu import splash_attention

if NEW_JAX:
    shard_map = functools.partial(jax.shard_map, check_vma=False)
else:
    from jax.experimental import shard_map as old

    shard_map = functools.partial(old.shard_map, check_rep=False)

WIDTH = 128
"""The least size of a head, and of a block of tokens."""


def interpreting():
    """Not every kernel has an option for this."""
    call = pallas.pallas_call
    return mock.patch.object(
        pallas, "pallas_call", lambda *args, **kwargs: call(*args, **kwargs | {"interpret": True})
    )


def splash(q, k, v, segments=None, **options):
    """Causal attention on arrays of [rows, heads, tokens, width]."""
    _, heads, length, _ = q.shape
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((length, length))] * heads)
    kernel = splash_attention.make_splash_mha(mask, head_shards=1, q_seq_shards=1, **options)
    ids = None if segments is None else splash_attention.SegmentIds(*[jnp.int32(segments)] * 2)
    return jax.vmap(kernel)(q, k, v, ids)
