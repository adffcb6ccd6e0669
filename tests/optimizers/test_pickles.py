"""A pickle names the module of each class, as the release that wrote it had it."""

import pickle

import jax.numpy as jnp
import optax
import pytest

from paxclip import optimizers

STATE = optimizers.accumulate(optax.sgd(1.0), num_sub_batches=2).init(jnp.ones(1))
RELEASED = {
    type(STATE): ("_accumulate", "_api.accumulate"),
    type(STATE.ledger): ("_state", "_base.stages"),
    optimizers.WindowResult: ("_in_step", "_api.grad_fn"),
    optimizers.Loss: ("_in_step", "_api.losses"),
}


@pytest.mark.parametrize("cls", RELEASED)
def test_each_released_name_leads_to_its_class(cls):
    for module in RELEASED[cls]:
        assert pickle.loads(f"cpaxclip.optimizers.{module}\n{cls.__name__}\n.".encode()) is cls
