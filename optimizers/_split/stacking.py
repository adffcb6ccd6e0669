"""Making one big batch of several batches, so that each of them is one of its sub-batches.

The batches take turns, each with a group of adjacent rows. A loss was written for one batch, so
whatever it assumes of its rows' places must still hold in the big one.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp

from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.report import line_of

_WAYS_ON = (
    "To split one batch and join none, use mode='in_step'. To take each batch by itself, give "
    "exact=False"
)
_CARRY_NUMBERS = frozenset(
    """add broadcast_in_dim clamp concatenate convert_element_type copy max min pad reshape select_n
    sharding_constraint slice squeeze stop_gradient sub transpose""".split()
)


def plan_for(length: int, plan_in_groups: Callable[[int], Plan]) -> Plan:
    """Plans the big batch of `length` batches. The function plans with a least group size."""
    plan = plan_in_groups(1)
    if eqn := _data_as_row_numbers(plan):
        raise ValueError(
            f"The loss takes numbers from the batch for row numbers at {eqn.line()}, and those "
            f"would name other rows in a window of {length} batches. {_WAYS_ON}."
        )
    rows, size = plan.problem.rows // length, plan.setting.group_size
    if not (line := _reader_of_places(plan)):
        return plan
    if rows % 4 == 2 and size == 1 and len(plan.groups()) < 2:
        raise ValueError(
            f"The loss may pair rows by their places at {line}, and batches of {rows} rows cannot "
            "be joined so that both neighbours and halves stay paired: give each device a "
            f"multiple of 4 rows. {_WAYS_ON}."
        )
    # Groups of half a batch keep both kinds of pair. An odd number of rows has no halves.
    safe = rows if rows % 2 else rows // 2
    if safe == size or safe % size:
        return plan
    wider = plan_in_groups(safe)
    return wider if wider.memory.whole <= plan.memory.whole else plan


def _reader_of_places(plan: Plan) -> str | None:
    """Where the loss may pair rows in a way that the plan does not show."""
    if joins := plan.joins():
        return line_of(joins[0])
    places: set[Var] = set()
    for step, _ in plan.body.walk():
        for var, cut in step.operands:
            is_table = cut and var.value is not None and not jnp.isscalar(var.value)
            is_iota = cut and var.source and var.source.params.get("dimension") == cut.dim
            if is_table or (is_iota and var.source and var.source.name == "iota"):
                places.add(var)
    for eqn in _following(plan.traced.graph, places, _CARRY_NUMBERS | {"lt"}):
        if not (_indices(eqn) and places.isdisjoint(eqn.operands[:1])):  # `x[arange(rows), y]`
            return eqn.line()
    return None


def _data_as_row_numbers(plan: Plan) -> Eqn | None:
    """Where integers from the batch index rows, or are compared with their numbers."""
    graph, rows = plan.traced.graph, plan.problem.rows

    def counts_rows(var: Var, dim: int) -> bool:
        return dim in var.grows if plan.is_sized else var.shape[dim] == rows and bool(plan.joins())

    iotas = [eqn for eqn in graph.walk() if eqn.name == "iota"]
    places = {x.results[0] for x in iotas if counts_rows(x.results[0], x.params["dimension"])}
    numbers = {graph.inputs[at] for at in plan.problem.batch if not graph.inputs[at].is_float}
    compared = {eqn for eqn in _following(graph, places, _CARRY_NUMBERS) if eqn.name == "eq"}
    for eqn in _following(graph, numbers, _CARRY_NUMBERS):
        if eqn in compared or any(
            column in numbers and counts_rows(eqn.operands[0], dim) for column, dim in _indices(eqn)
        ):
            return eqn
    return None


def _following(graph: Graph, marked: set[Var], through: frozenset[str]) -> Iterator[Eqn]:
    """Marks what these operations make of the marked integers, and yields their other readers."""
    for eqn in graph.eqns:
        for inner in eqn.graphs:
            pairs = zip(eqn.operands[::-1], inner.inputs[::-1], strict=False)
            marked.update(own for var, own in pairs if var in marked)
            yield from _following(inner, marked, through)
            pairs = zip(eqn.results, inner.outputs, strict=False)
            marked.update(var for var, own in pairs if own in marked)
        if eqn.graphs or marked.isdisjoint(eqn.operands):
            continue
        if eqn.name in through and not any(var.is_float for var in eqn.results):
            marked.update(eqn.results)
        else:
            yield eqn


def _indices(eqn: Eqn) -> list[tuple[Var, int]]:
    """The arrays that index an operation's first operand, each with the dimension it indexes."""
    if eqn.name == "dynamic_slice":
        return [(var, dim) for dim, var in enumerate(eqn.operands[1:])]
    if eqn.name != "gather" and not eqn.name.startswith("scatter"):
        return []
    numbers, indices = eqn.params["dimension_numbers"], eqn.operands[1]
    dims = numbers.start_index_map if eqn.name == "gather" else numbers.scatter_dims_to_operand_dims
    source = indices.source
    if source and source.name == "concatenate" and len(source.operands) == len(dims):
        return list(zip(source.operands, dims, strict=True))
    return [(indices, dim) for dim in dims]
