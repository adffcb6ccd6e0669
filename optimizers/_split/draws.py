"""A check on a finished analysis: one draw has one value wherever it is read.

Under some generators a piece gets fresh numbers, and not its part of the whole draw. Two operations
that draw from one key must still agree. So a draw is fresh only if every other one has a key that
is known to differ, has another size, or is fresh in the same pieces. The rest are made whole.
"""

import collections
import math
from collections.abc import Hashable, Iterator

import jax
import jax.numpy as jnp

from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import RULES
from paxclip.optimizers._split.steps import Body, Recipe

_CASTS = frozenset({"pvary", "random_clone", "random_unwrap", "random_wrap", "squeeze"})
_Draw = tuple[Hashable, ...]
"""A draw's generator, its size, and its key's `_lineage`. `None` stands for what is not known."""


def clashing(graph: Graph, body: Body) -> set[Eqn]:
    """The fresh draws that may equal a draw in another form."""
    forms: dict[Eqn, set[Hashable]] = collections.defaultdict(set)
    for step, _ in body.walk():
        if step.eqn and step.eqn.name == "random_bits":
            forms[step.eqn].add(_form(step.eqn, step.recipe))
    if not any(map(any, forms.values())):
        return set()
    draws = {eqn: draw for eqn in graph.walk_with_derivatives() if (draw := _draw_of(eqn))}
    uses = [(eqn, form) for eqn in draws for form in forms.get(eqn, [None])]
    return {
        eqn
        for eqn, form in uses
        if form and any(x != form and _may_equal(draws[eqn], draws[other]) for other, x in uses)
    }


def _may_equal(draw: _Draw, other: _Draw) -> bool:
    """Whether the two may give the same numbers for the whole batch."""
    return all(x is None or y is None or x == y for x, y in zip(draw, other, strict=False))


def _form(eqn: Eqn, recipe: Recipe) -> tuple[int, bool] | None:
    """The stride of a fresh draw's cut in the flat array, and whether its keys are cut too."""
    cut = recipe.results[0]
    if not cut or not recipe.is_fresh:
        return None
    return cut.run * math.prod(eqn.results[0].shape[cut.dim + 1 :]), bool(recipe.operands[0])


def _draw_of(eqn: Eqn) -> _Draw | None:
    """Also what a kernel, a callback or a derivative that was not traced may do with a key."""
    if eqn.name == "random_bits":
        key = eqn.operands[0]
        return key.aval.dtype, eqn.results[0].size, *_lineage(key)
    if eqn.name == "rng_bit_generator":
        return None, eqn.results[1].size
    is_known = eqn.name in RULES or eqn.name.startswith("random_") or not eqn.results
    is_opaque = not is_known or (eqn.name.startswith("custom_") and not eqn.memo)
    return (None, None) if is_opaque and any(map(_may_be_key, eqn.operands)) else None


def _may_be_key(var: Var) -> bool:
    is_raw = var.is_of(jnp.uint32) and var.shape[-1:] in ((2,), (4,))
    return is_raw or var.is_of(jax.dtypes.prng_key)


def _lineage(key: Var) -> Iterator[int | None]:
    """The number of each `fold_in` or `split` that made a key, from the last one on."""
    while eqn := (key := _before_casts(key)).source:
        if eqn.name == "random_fold_in":
            yield _number(eqn.operands[1])
            key = eqn.operands[0]
            continue
        if eqn.name == "slice" and key.shape[0] == 1:
            place = eqn.params["start_indices"][0]
        elif eqn.name == "unstack" and eqn.params["axis"] == 0:
            place = eqn.results.index(key)
        else:
            return
        split = _before_casts(eqn.operands[0]).source
        if not split or split.name != "random_split" or len(split.results[0].shape) != 1:
            return
        yield place
        key = split.operands[0]


def _before_casts(key: Var) -> Var:
    while key.source and key.source.name in _CASTS and len(key.source.operands) == 1:
        key = key.source.operands[0]
    return key


def _number(var: Var) -> int | None:
    """The value of a constant scalar, as `fold_in` takes it."""
    if var.source and var.source.name == "convert_element_type":
        var = var.source.operands[0]
    return int(var.value) % 2**32 if var.is_concrete and not var.shape else None
