"""Making one big batch of several batches, so that each of them is one of its sub-batches.

The batches take turns, each with a group of adjacent rows. A loss was written for one batch, so
whatever it assumes of its rows' places must still hold in the big one.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp

from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.sizes import places
from paxclip.optimizers._split.sizes import twins as sizes
from paxclip.optimizers._split.sizes.places import Places, Twins

_WAYS_ON = (
    "To split one batch and join none, use mode='in_step'. To take each batch by itself, give "
    "exact=False"
)
_CARRY_NUMBERS = frozenset(
    """abs add and broadcast_in_dim ceil clamp concatenate convert_element_type copy div floor max
    min mul neg or pad rem reshape rev round select_n sharding_constraint slice squeeze
    stop_gradient sub transpose xor""".split()
)


def plan_for(length: int, plan_in_groups: Callable[[int], Plan]) -> Plan:
    """Plans the big batch of `length` batches. The function plans with a least group size."""
    plan = plan_in_groups(1)
    if length == 1 or _ignores_places(plan):
        return plan
    if not (twins := Twins.traced(plan, length)):
        raise ValueError(
            f"The loss may depend on its rows' places, and {plan.obstacle or 'it cannot be read'}, "
            f"so it may not hold for a window of {length} batches. {_WAYS_ON}."
        )
    found = in_fitting_groups(twins, length, plan_in_groups)
    if isinstance(found, str):
        raise ValueError(f"The loss {found}. {_WAYS_ON}.")
    return found


def in_fitting_groups(
    twins: Twins, length: int, plan_in_groups: Callable[[int], Plan]
) -> Plan | str:
    """The plan with the smallest groups that keep the loss's meaning, or else why none does."""
    plan = twins.plan
    found = Places(plan.traced.graph, twins.grows)
    if eqn := _data_as_row_numbers(twins, found):
        return (
            f"takes numbers from the batch for row numbers at {eqn.line()}, and those would name "
            f"other rows in a window of {length} batches"
        )
    rows, least = plan.problem.rows // length, plan.setting.group_size
    for size in (each for each in range(least, rows + 1, least) if rows % each == 0):
        own = plan if size == least else plan_in_groups(size)
        if not (misfit := _rearrangement(twins, own, found) or found.misfit(own, twins)):
            return own
        eqn = eqn or misfit
    return (
        f"depends on its rows' places at {eqn.line() if eqn else 'its end'}, and no order of a "
        f"window's {length} batches keeps what that means in each"
    )


def _ignores_places(plan: Plan) -> bool:
    """Whether the plan shows all that couples rows. This spares most losses a further trace."""
    if plan.joins() or not plan.is_sized or sizes.misfit(plan.body):
        return False
    graph = plan.traced.graph
    lookups = ((eqn.operands[0], dim) for eqn in places.of_loss(graph) for _, dim in _indices(eqn))
    is_indexed = any(dim in table.grows for table, dim in lookups)
    return not (is_indexed or Places(graph, lambda var: var.grows).numbered)


def _rearrangement(twins: Twins, plan: Plan, found: Places) -> Eqn | None:
    """An operation that goes by the order of the rows, and that `plan` does not keep to a batch."""
    # Each plan has a trace of its own.
    pairs = zip(twins.plan.traced.graph.walk(), plan.traced.graph.walk(), strict=True)
    same, steps = dict(pairs), {step.eqn: step for step, _ in plan.body.walk()}
    rows = plan.problem.rows, twins.other.inputs[plan.problem.batch[0]].shape[0]
    for eqn in places.of_loss(twins.plan.traced.graph):
        if not (dims := _in_order(eqn, twins, found)) or found.constants.issuperset(eqn.operands):
            continue
        step = steps.get(same[eqn])
        cuts = {cut.dim for _, cut in step.operands[:1] if cut} if step else set()
        lengths = [
            (var.shape[dim], twins.of[var].shape[dim])
            for var in eqn.results
            for dim in (dims if eqn.name in ("pad", "slice", "split") else ())
        ]
        is_proportional = all(ours * rows[1] == theirs * rows[0] for ours, theirs in lengths)
        if not (is_proportional and dims <= cuts):
            return eqn
    return None


def _in_order(eqn: Eqn, twins: Twins, found: Places) -> set[int]:
    """The dimensions of rows in the first operand along which an operation goes by position."""
    if not (eqn.operands and eqn.results):
        return set()
    source, result, params = eqn.operands[0], eqn.results[0], eqn.params
    dims = set(twins.grows(source))
    if eqn.name in ("dynamic_slice", "pad", "slice", "split"):
        return {dim for dim in dims if source.shape[dim] != result.shape[dim]}
    if eqn.name == "rev":
        return dims & set(params["dimensions"])
    if eqn.name.startswith("cum"):
        return dims & {params["axis"]}
    if eqn.name == "reshape":  # Merging dimensions pairs no rows.
        least = min((result.shape[dim] for dim in twins.grows(result)), default=0)
        return {dim for dim in dims if source.shape[dim] > least}
    fixed = [(var, dim) for var, dim in _indices(eqn) if var in found.constants - found.numbered]
    return dims & {dim for _, dim in fixed}


def _data_as_row_numbers(twins: Twins, found: Places) -> Eqn | None:
    """Where numbers from the batch index rows, or are compared with their numbers."""
    plan = twins.plan
    numbers = {plan.traced.graph.inputs[at] for at in plan.problem.batch}
    needed = set(places.of_loss(plan.traced.graph))
    for eqn in filter(needed.__contains__, _following(plan.traced.graph, numbers, found)):
        is_compared = eqn.name in ("eq", "ne") and any(
            var in found.numbered and not jnp.issubdtype(var.aval.dtype, bool)
            for var in eqn.operands
        )
        if is_compared or any(
            column in numbers and dim in twins.grows(eqn.operands[0])
            for column, dim in _indices(eqn)
        ):
            return eqn
    return None


def _following(graph: Graph, marked: set[Var], found: Places) -> Iterator[Eqn]:
    """Marks what arithmetic makes of the marked numbers, and yields their other readers."""
    for eqn in graph.eqns:
        for inner in eqn.graphs:
            pairs = zip(eqn.operands[::-1], inner.inputs[::-1], strict=False)
            marked.update(own for var, own in pairs if var in marked)
            yield from _following(inner, marked, found)
            pairs = zip(eqn.results, inner.outputs, strict=False)
            marked.update(var for var, own in pairs if own in marked)
        if eqn.graphs or marked.isdisjoint(eqn.operands):
            continue
        if eqn.name == "add" and any(_is_row_start(var, found) for var in eqn.operands):
            continue
        if eqn.name in _CARRY_NUMBERS or (eqn.name == "gather" and eqn.operands[0] in marked):
            marked.update(eqn.results)
        if eqn.name not in _CARRY_NUMBERS:
            yield eqn


def _is_row_start(var: Var, found: Places) -> bool:
    """Whether it is `arange(rows) * width`. What is added to that is a column, and no row."""
    while var.source and var.source.name in ("broadcast_in_dim", "reshape"):
        var = var.source.operands[0]
    return var in found.numbered and bool(var.source and var.source.name == "mul")


def _indices(eqn: Eqn) -> list[tuple[Var, int]]:
    """The arrays that index an operation's first operand, each with the dimension it indexes."""
    if eqn.name == "dynamic_slice":
        pairs = enumerate(zip(eqn.operands[0].shape, eqn.results[0].shape, strict=True))
        return [(eqn.operands[1 + dim], dim) for dim, (old, new) in pairs if old != new]
    if eqn.name != "gather" and not eqn.name.startswith("scatter"):
        return []
    numbers, indices = eqn.params["dimension_numbers"], eqn.operands[1]
    dims = numbers.start_index_map if eqn.name == "gather" else numbers.scatter_dims_to_operand_dims
    source = indices.source
    if source and source.name == "concatenate" and len(source.operands) == len(dims):
        return list(zip(source.operands, dims, strict=True))
    return [(indices, dim) for dim in dims]
