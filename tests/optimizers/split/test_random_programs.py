"""Random losses of nested branches, loops and derivatives have plain JAX's value and gradient."""

import jax
import pytest
import random_programs
from helpers import NEW_JAX
from splitting import merging

# The first three have a rule that is not linear on a weight in a branch, a total without a
# cotangent, and a rule that adds a constant beside a whole result.
SEEDS = [31, 39, 75, *range(2, 30)]


@pytest.fixture(autouse=True)
def _in_float64():
    with (jax.enable_x64 if NEW_JAX else jax.experimental.enable_x64)(True):
        yield


def assert_right(seed, **options):
    errors = random_programs.errors(seed, **options)
    assert errors
    assert all(error < 1e-9 for error in errors.values()), random_programs.program(seed).text


@pytest.mark.sample(*(f"seed {seed}." for seed in SEEDS[:17]))
@pytest.mark.parametrize("seed", SEEDS, ids="seed {}.".format)
def test_a_random_program(seed):
    assert_right(seed)


@pytest.mark.sample("seed 2.", "seed 39.", "seed 7.")
@pytest.mark.parametrize("seed", SEEDS, ids="seed {}.".format)
def test_with_merged_pieces(seed):
    with merging():
        assert_right(seed)


@pytest.mark.sample("31")
@pytest.mark.parametrize("seed", SEEDS[:3])
def test_a_random_program_that_is_compiled(seed):
    assert_right(seed, call=lambda function, *args: jax.jit(function)(*args))
