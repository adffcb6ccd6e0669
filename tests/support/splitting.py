"""Comparing a split function with the function itself, and looking at its plan."""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from helpers import distance

from paxclip import optimizers
from paxclip.optimizers._api.calls import Call
from paxclip.optimizers._split.cuts import Layout


def normal(seed, *shape):
    return jnp.float32(np.random.default_rng(seed).normal(size=shape))


def integers(seed, high, *shape):
    return jnp.int32(np.random.default_rng(seed).integers(0, high, shape))


def plan_of(function, *args, length=4, **kwargs):
    return Call.of(function, args, kwargs).planned(length).plan


def merging():
    """A block in which `sub_batched` merges its pieces in threes, whatever K is."""
    return mock.patch.object(Layout, "about", lambda k, _: Layout(k, width=min(k, 3)))


def joins(function, *args, length=4, **kwargs):
    """The operations for which the rows are joined."""
    plan = plan_of(function, *args, length=length, **kwargs)
    return {crossing.eqn.name for crossing in plan.joins()}


def assert_same(
    function, *args, length=4, argnums=0, tolerance=1e-5, is_reference_eager=False, **options
):
    """Compares the value and the gradient, each by itself."""
    split = optimizers.sub_batched(function, num_sub_batches=length, **options)
    has_aux = options.get("has_aux", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "paxclip: the result is right")
        found = jax.jit(jax.value_and_grad(split, argnums, has_aux=has_aux))(*args)
    reference = jax.value_and_grad(function, argnums, has_aux=has_aux)
    wanted = (reference if is_reference_eager else jax.jit(reference))(*args)
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert distance(ours, theirs) < tolerance
    return found
