"""Keeping plans for later calls.

A function may compute something else each time, through what it closes over. So it is traced on
every call, at each size that the plan rests on, and the plan is reused only if all traces match.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._base.versions import Aval
from paxclip.optimizers._split import outlines
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.problem import Failure, Problem, Traced

_KEPT = 8
"""For so many sets of shapes, the last plan is kept."""


class _Kept(NamedTuple):
    plan: Plan
    """It lacks the function and its closure, which may hold the arguments of a call."""
    traces: list[tuple[Sequence[Aval], object]]
    """The input types and the outline of each trace that it rests on."""


class Plans:
    """The latest plans of one function. They hold on to none of its arguments."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}
        self._memos: dict[Hashable, tuple[object, Graph, dict[Hashable, Tree]]] = {}

    def get(self, problem: Problem, how: Hashable, make: Callable[[], Plan]) -> Plan:
        """The plan of `make`, or a kept one. `how` is all that `make` reads beside the problem.

        It lacks the function, and its trace's closure and results.
        """
        fields = [v for k, v in vars(problem).items() if k not in ("function", "traces")]
        key = (how, *(field if isinstance(field, int) else tuple(field) for field in fields))
        kept = self._kept.pop(key, None)
        if kept is None or not _holds(kept, problem):
            plan = make()
            sizes = [problem.types, *(x for _, x in problem.traces if x != tuple(problem.types))]
            kept = _Kept(_bare(plan), [(types, _outline(problem, types)) for types in sizes])
        self._kept = dict([*self._kept.items(), (key, kept)][-_KEPT:])
        return kept.plan

    def memo(self, problem: Problem) -> dict[Hashable, Tree]:
        """What stands for `Plan.memo` where there is no plan. It is new if the function is."""
        traced = problem.trace()
        key = (traced.results.structure, *problem.types)
        outline, kept = outlines.of(traced.graph), self._memos.pop(key, None)
        if kept is None or not outline == kept[0] == outlines.of(kept[1]):
            kept = outline, traced.graph, {}
        self._memos = dict([*self._memos.items(), (key, kept)][-_KEPT:])
        return kept[2]


def _holds(kept: _Kept, problem: Problem) -> bool:
    # A NumPy array that the kept plan holds may have been written to since.
    is_intact = kept.traces[0][1] == _described(kept.plan.traced, [])
    return is_intact and all(_outline(problem, types) == outline for types, outline in kept.traces)


def _outline(problem: Problem, types: Sequence[Aval]) -> object:
    traced = dataclasses.replace(problem, types=types).attempt()
    return None if isinstance(traced, Failure) else _described(traced, problem.trace().closure)


def _described(traced: Traced, closure: Sequence[object]) -> object:
    pairs = enumerate(zip(traced.closure, closure, strict=False))
    return outlines.of(traced.graph), [at for at, (ours, theirs) in pairs if ours is not theirs]


def _bare(plan: Plan) -> Plan:
    problem = dataclasses.replace(plan.problem, function=NotImplemented, traces={})
    traced = Traced(plan.traced.graph, [], NotImplemented)
    return dataclasses.replace(plan, problem=problem, traced=traced)
