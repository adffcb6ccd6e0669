"""Each name in the table of rules runs on pieces, and gives what it gives on the whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEW_JAX
from primitives import CALLS, PRIMITIVES, SHAPE, call_of, traced
from splitting import plan_of
from unsplit import WITHOUT_RULE

from paxclip import optimizers
from paxclip.optimizers._split.rules import RULES

OWN = {"row_wise", "row_wise_piece", "squares_around", *(["exponentials_around"] * NEW_JAX)}
"""The splitter makes these operations itself."""
# The attention kernels need a GPU. test_rules.py checks their traces.
AVAILABLE = sorted(
    x for x in RULES.keys() & {*PRIMITIVES, *OWN} if "dot_product_attention" not in x
)
DEAR = [x for x in AVAILABLE if x.startswith(("philox", "random_poisson", "threefry4x32"))]
"""Those that take long to compile."""
CHEAP = [name for name in AVAILABLE if name not in DEAR]
JOIN_FOR_ONE_ROW = {"dynamic_update_slice"}
# Few values, so that some are equal. Most functions are finite for the positive ones under 1.
VALUES = np.float32([-2.6, -0.7, 0.2, 0.3, 0.6, 0.8, 1.4, 2.2])
BATCH = list(np.random.default_rng(0).choice(VALUES, (4, *SHAPE)))
WEIGHTS = list(np.random.default_rng(1).choice(VALUES, (4, *SHAPE)))
FORMS = {
    "rows": lambda weights, rows: rows,
    "whole": lambda weights, rows: weights,
    "scalar": lambda weights, rows: weights[0, 0, 0],
    "one row": lambda weights, rows: weights[:1],
    "one column": lambda weights, rows: rows[:, :1],
}
IN_ONE_PROGRAM = 16


@functools.cache
def case(name):
    """A function that makes the call on rows, and with each operand in each form that JAX takes."""
    call, count = call_of(name)
    shapes = {key: np.shape(form(WEIGHTS[0], BATCH[0])) for key, form in FORMS.items()}
    others = [
        [key if other == at else "rows" for other in range(count)]
        for at in range(count if count > 1 else 0)
        for key in list(FORMS)[1:]
    ]
    variants = [["rows"] * count]
    variants += [keys for keys in others if traced(call, [shapes[key] for key in keys])]

    def function(weights, batch):
        operands = [
            [FORMS[key](*x) for key, *x in zip(keys, weights, batch, strict=False)]
            for keys in variants
        ]
        results = [jax.tree.leaves(call(*xs)) for xs in operands]
        # From whole operands alone, the result is made in pieces where it meets the others.
        results.append(jax.tree.leaves(call(*weights[:count])))
        return batch[0].sum(), stacked(results)

    return function


def stacked(results):
    """Fewer outputs compile sooner."""
    alike = {}
    for leaves in results:
        for at, leaf in enumerate(leaves):
            alike.setdefault((at, leaf.shape), []).append(leaf)
    return [jnp.stack(leaves, -1) for leaves in alike.values()]


@functools.cache
def in_pieces_and_whole(names):
    def functions(weights, batch):
        return batch[0].sum(), {name: case(name)(weights, batch)[1] for name in names}

    split = optimizers.sub_batched(functions, num_sub_batches=4, has_aux=True, max_passes=9)
    return [jax.jit(function)(WEIGHTS, BATCH)[1] for function in (split, functions)]


@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
@pytest.mark.parametrize("name", CHEAP)
def test_it_runs_on_pieces_and_gives_the_whole_s_result(name):
    plan = plan_of(case(name), WEIGHTS, BATCH)
    steps = [step for step, _ in plan.body.walk() if step.eqn and step.eqn.name == name]
    in_pieces = [step for step in steps if any([*step.recipe.operands, *step.recipe.results])]
    batch = sum(1 << at for at in plan.problem.data)
    assert in_pieces
    for step in steps:
        if step not in in_pieces and any(x & batch for x in step.depends_on):
            assert name in JOIN_FOR_ONE_ROW
            assert any(var.shape[:1] == (1,) for var in step.eqn.operands)

    shared = [x for x in CHEAP if x != "reduce_xor"]  # XLA cannot run that one over two devices.
    programs = [shared[at : at + IN_ONE_PROGRAM] for at in range(0, len(shared), IN_ONE_PROGRAM)]
    split, whole = in_pieces_and_whole(tuple(next((x for x in programs if name in x), [name])))
    for ours, theirs in zip(split[name], whole[name], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    values = np.concatenate([np.ravel(x).astype(complex) for x in whole[name]])
    assert len(np.unique(values[np.isfinite(values)])) > 1, "No disorder would show."


@pytest.mark.sample("philox2x32")
@pytest.mark.parametrize("name", DEAR)
def test_so_does_one_that_is_dear_to_compile(name):
    test_it_runs_on_pieces_and_gives_the_whole_s_result(name)


@pytest.mark.skipif(not NEW_JAX, reason="Most names that JAX 0.4.26 lacks are newer.")
def test_a_name_that_this_jax_lacks_has_a_call_for_an_older_one():
    assert RULES.keys() - PRIMITIVES.keys() <= CALLS.keys()


@pytest.mark.skipif(not NEW_JAX, reason="The list is that of the newest JAX.")
def test_each_primitive_has_a_rule_or_a_reason_for_none():
    """When JAX gains one, give it a rule, or enter it in tests/support/unsplit.py."""
    listed = {name for names in WITHOUT_RULE.values() for name in names.split()}
    assert PRIMITIVES.keys() - RULES.keys() == listed
