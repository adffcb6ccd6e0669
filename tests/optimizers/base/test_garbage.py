"""Python's collector rests while a loss is traced, and is left as it was found."""

import gc

import jax.numpy as jnp
import pytest

from paxclip.optimizers import sub_batched


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_restored_even_after_an_error(is_enabled):
    def loss(w, x):
        raise ZeroDivisionError(gc.isenabled())

    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError, match="False"):
            sub_batched(loss, num_sub_batches=2)(jnp.ones(()), jnp.ones(4))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
