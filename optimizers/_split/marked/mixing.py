"""Where the trace of a marked function shows that it mixes rows, against the user's word.

The word covers what the rules cannot see into. So they read the function once more, and take the
rows that come out of each join for pieces again. A total that they still meet is an obstacle.
"""

import dataclasses
import itertools
from collections.abc import Iterable

import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._split import analysis
from paxclip.optimizers._split.context import Setting
from paxclip.optimizers._split.cuts import Cuts
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.marked.counterparts import Call
from paxclip.optimizers._split.marked.piece import cut_of
from paxclip.optimizers._split.rules import derivatives
from paxclip.optimizers._split.steps import Crossing, Join
from paxclip.optimizers._split.values import PROPORTIONAL, Degree, ValueInfo, met


def obstacle(setting: Setting, call: Call, piece: Eqn, cuts: Cuts, groups: int) -> str | None:
    """Why `piece` would not give the call's rows or their gradient, for operands with `cuts`."""
    setting = dataclasses.replace(
        setting,
        weights=0,
        bits={},
        analyse=analysis.analyse,
        floor=ValueInfo(),
        in_derivative=True,
        is_trusting=True,
    )
    (big,), (small,) = call.big.graphs, call.small.graphs
    body = setting.body(big, list(map(ValueInfo, cuts)))
    rows = [body.infos[big.outputs.index(var)] for var in piece.results]
    if total := _total([x for x in body.crossings if not _is_count(x, big)], rows):
        return f"it mixes rows at {total.line()}: move that part out of it"

    calls = [[x for x in graph.walk() if x.name in versions.CUSTOM_CALLS] for graph in (big, small)]
    ours, theirs = ([(len(x.operands), len(x.results)) for x in side] for side in calls)
    if ours != theirs:
        return "it calls other functions for a sub-batch's rows: let it call the same"
    trusted = set(piece.walk())
    for eqn, twin in zip(*calls, strict=True):
        pairs = zip(eqn.arrays, twin.arrays, strict=True)
        of_call = [cut_of(*pair, setting.count, groups) for pair in pairs]
        if twin in trusted and _needs_all_rows(setting, eqn, of_call):
            return (
                f"the custom derivative at {eqn.line()} needs all rows at once: move it out of "
                "the function"
            )
    return None


def _is_count(crossing: Crossing, graph: Graph) -> bool:
    """Whether a total is read only as integers, as a sum of `one_hot` may be."""
    results = set(crossing.eqn.results if crossing.eqn else ())
    readers = [eqn for eqn in graph.walk() if results.intersection(eqn.operands)]
    return bool(readers) and all(
        eqn.name == "convert_element_type" and eqn.results[0].is_of(jnp.integer) for eqn in readers
    )


def _total(crossings: Iterable[Crossing], rows: Iterable[ValueInfo]) -> Eqn | None:
    """A total that these rows read. Sorting rows may count them, and scatter them back."""
    read = met(rows).depends_on
    totals = [x.eqn for x in crossings if x.eqn and x.bit & read and not isinstance(x, Join)]
    floats = [eqn for eqn in totals if eqn.results[0].is_float]
    return next((eqn for eqn in floats if not eqn.name.startswith("scatter")), None)


def _needs_all_rows(setting: Setting, eqn: Eqn, cuts: Cuts) -> bool:
    """Whether a row or its gradient reads a total, or a weight's gradient is no sum of terms."""
    if not (halves := derivatives.halves(eqn)):
        return False
    operands, results = cuts[: len(eqn.operands)], cuts[len(eqn.operands) :]
    forward = setting.body(halves[0], list(map(ValueInfo, operands)))
    residuals = [info._replace(degree=Degree.FIXED) for info in forward.infos[len(results) :]]
    floats = [cut for var, cut in zip(eqn.results, results, strict=True) if var.is_float]
    bit = setting.bits.setdefault(eqn, 1 << len(setting.bits))
    cotangents = [ValueInfo(cut, depends_on=bit) for cut in floats]
    backward = setting.body(halves[1], residuals + cotangents)
    grads = [operands[at] for at in derivatives.Call.of(eqn).moving]
    rows = [*itertools.compress(forward.infos, results), *itertools.compress(backward.infos, grads)]
    crossings = forward.crossings + backward.crossings
    if _total(crossings, rows + [crossing.partial for crossing in backward.crossings]):
        return True
    # A total that no cotangent goes into is a factor of a weight's gradient, and no term of it.
    if _total([x for x in crossings if not x.partial.depends_on & bit], backward.infos):
        return True
    # Each piece pulls its own term back, so the way to a whole operand must be linear.
    terms = [ValueInfo()] * len(residuals) + [ValueInfo(degree=Degree.LINEAR)] * len(floats)
    pairs = zip(grads, setting.body(halves[1], terms).infos, strict=True)
    is_linear = all(cut or grad.degree in PROPORTIONAL for cut, grad in pairs)
    return not is_linear and eqn.name in versions.CUSTOM_VJPS
