"""The counter of bytes between devices, on which other tests rely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from helpers import devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@pytest.mark.parametrize(("axis", "between_slices"), [("slice", 1), ("inside", 0)])
def test_a_loop_counts_for_each_turn_and_only_where_it_crosses(axis, between_slices):
    mesh = Mesh(np.array(devices(4)).reshape(2, 2), ("slice", "inside"))
    x = jax.ShapeDtypeStruct((5, 2, 64), jnp.float32, sharding=NamedSharding(mesh, P(None, axis)))

    def step(x):
        return jax.lax.scan(
            lambda total, rows: (jnp.sin(total + rows.sum(0)), None), jnp.ones(64), x
        )[0]

    text = jax.jit(step, out_shardings=NamedSharding(mesh, P())).lower(x).compile().as_text()
    assert traffic.sent(text) == 5 * 64 * 4
    assert traffic.sent(text, slice_size=2) == 5 * 64 * 4 * between_slices
