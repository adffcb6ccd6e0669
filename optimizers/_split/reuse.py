"""Keeping plans for later calls.

A function may compute something else each time, through what it closes over. So it is traced on
every call, at each size that the plan rests on, and the plan is reused only if all traces match.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._base.versions import Aval
from paxclip.optimizers._split import outlines
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem, Traced

T = TypeVar("T")
_KEPT = 8
"""For so many sets of shapes, the last plan is kept."""


class _Kept(NamedTuple):
    value: object
    graph: Graph
    """The one that it was made from."""
    traces: list[tuple[Sequence[Aval], object]]
    """The input types and the outline of each trace that it rests on, from that of `graph` on."""

    def holds_for(self, problem: Problem) -> bool:
        # A NumPy array that the kept graph holds may have been written to since.
        is_intact = self.traces[0][1] == (outlines.of(self.graph), [])
        return is_intact and all(_outline(problem, types) == old for types, old in self.traces)


class Plans:
    """The latest plans of one function. They hold on to none of its arguments."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}

    def get(self, problem: Problem, how: Hashable, make: Callable[[], Plan]) -> Plan:
        """The plan of `make`, or a kept one. `how` is all that `make` reads beside the problem.

        It lacks the function, and its trace's closure and results, which may hold arguments.
        """
        return self._reused(problem, (Plan, how), lambda: bare(make()))

    def memo(self, problem: Problem) -> dict[Hashable, Tree]:
        """What stands for `Plan.memo` where there is no plan. It is new if the function is."""
        return self._reused(problem, problem.trace().results.structure, dict)

    def _reused(self, problem: Problem, how: Hashable, make: Callable[[], T]) -> T:
        fields = [v for k, v in vars(problem).items() if k not in ("function", "traces")]
        key = (how, *(tuple(x) if isinstance(x, Sequence) else x for x in fields))
        kept = self._kept.pop(key, None)
        if kept is None or not kept.holds_for(problem):
            value = make()
            sizes = [problem.types, *(x for _, x in problem.traces if x != tuple(problem.types))]
            traces = [(types, _outline(problem, types)) for types in sizes]
            kept = _Kept(value, problem.trace().graph, traces)
        self._kept = dict([*self._kept.items(), (key, kept)][-_KEPT:])
        return cast(T, kept.value)


def _outline(problem: Problem, types: Sequence[Aval]) -> object:
    """That of a trace, and where its closure differs from that at the problem's own size."""
    traced = dataclasses.replace(problem, types=types).attempt()
    if isinstance(traced, Failure):
        return None
    pairs = enumerate(zip(traced.closure, problem.trace().closure, strict=False))
    # The other sizes never run, and the plan has read only their first derivatives.
    outline = outlines.of(traced.graph, () if traced is problem.trace() else outlines.FIRST_ORDER)
    return outline, [at for at, (ours, theirs) in pairs if ours is not theirs]


def attached(plan: Plan, problem: Problem) -> Plan:
    """A kept plan, with the function, the closure and the results of this call's `problem`."""
    ours = dataclasses.replace(plan.problem, function=problem.function, traces=problem.traces)
    traced = problem.trace()._replace(graph=plan.traced.graph)
    return dataclasses.replace(plan, problem=ours, traced=traced)


def bare(plan: Plan) -> Plan:
    """The inverse of `attached`."""
    problem = dataclasses.replace(plan.problem, function=NotImplemented, traces={})
    traced = Traced(plan.traced.graph, [], NotImplemented)
    return dataclasses.replace(plan, problem=problem, traced=traced)
