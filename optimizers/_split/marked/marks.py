"""Taking the user's word for a `row_wise` function, where the rules would join its rows.

The rules come first, and are all that most calls need. A result with rows that they would join is
computed as in the loss's trace at the size of a piece, by one operation. Totals, state and random
draws stay with the rules, on the big trace, and so they are the big batch's.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

from paxclip.optimizers._split import analysis
from paxclip.optimizers._split.context import Setting, Wanted
from paxclip.optimizers._split.graph import ROW_WISE, Eqn, Graph
from paxclip.optimizers._split.marked import counterparts, mixing, piece
from paxclip.optimizers._split.problem import Failure, Traced
from paxclip.optimizers._split.rules.remat import uses_references
from paxclip.optimizers._split.steps import Body
from paxclip.optimizers._split.values import ValueInfo


@dataclasses.dataclass(frozen=True)
class Marks:
    """The marked calls of a loss at both sizes, by their graphs in the big trace."""

    calls: Mapping[Graph, counterparts.Call] = dataclasses.field(default_factory=dict)
    failure: Failure | None = None
    """What the loss has raised at a piece's size."""
    _operations: dict[tuple[Hashable, ...], Eqn | str] = dataclasses.field(default_factory=dict)
    """Each, or its obstacle, is made once. A loop settles only if each turn meets the same one."""

    @classmethod
    def of(cls, big: Traced, small: Traced | Failure) -> "Marks":
        """Finds the calls in the loss's trace, and in that at a piece's size."""
        if isinstance(small, Failure):
            return cls(failure=small)
        return cls({call.big.graphs[0]: call for call in counterparts.calls(big, small)})

    def analyse(
        self, setting: Setting, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None
    ) -> Body:
        """See `Setting.body`."""
        body, call = analysis.analyse(setting, graph, inputs, wanted), self.calls.get(graph)
        if not call or not (names := _joined_results(call.big, body)):
            return body
        var, cut = next((var, cut) for var, cut in body.inputs if cut)
        groups = var.shape[cut.dim] // cut.run
        if (key := (graph, groups, *names)) not in self._operations:
            slots = [slot for step in body.steps for slot in step.operands]
            made = piece.operation(call, names, setting.count, groups, slots)
            if isinstance(made, Eqn):
                made = mixing.obstacle(setting, call, made, body.operands, groups) or made
            self._operations[key] = made
        if isinstance(eqn := self._operations[key], str):
            return body
        trusting = analysis.analyse(setting, piece.substituted(graph, eqn), inputs, wanted)
        is_split = any(step.eqn is eqn and all(step.recipe.results) for step in trusting.steps)
        return trusting if is_split else body

    def why_joined(self, graph: Graph, body: Body, count: int) -> str | None:
        """A sentence on why a loss's steps join the rows of a marked function, if they do."""
        for call, names in joined_calls(graph, body):
            if not _causes_join(call, body):
                continue
            if self.failure:
                why = (
                    f"the loss fails on a sub-batch's rows ({self.failure.error}): let it take any "
                    "number of rows, and pass every array with rows in the batch"
                )
            elif not (both := self.calls.get(call.graphs[0])):
                why = "the loss calls other functions for a sub-batch's rows: let it call the same"
            else:
                tried = [x for key, x in self._operations.items() if key[0] is call.graphs[0]]
                tried = tried or [piece.operation(both, names, count, groups=1)]
                why = "one of its operands cannot be split as the others are: explain shows where"
                why = next((x for x in tried if isinstance(x, str)), why)
            return f"The row_wise function at {call.line()} is joined, because {why}."
        return None


def joined_calls(graph: Graph, body: Body) -> Iterator[tuple[Eqn, list[str]]]:
    """The marked calls whose rows a loss's steps join, each with the names of those results."""
    steps = {step.eqn: step.recipe for step, _ in body.walk() if any(step.recipe.operands)}
    for eqn in graph.walk():
        if eqn.name != ROW_WISE:
            continue
        if eqn in steps:
            names = _joined_results(eqn, steps[eqn].bodies[0])
        elif _causes_join(eqn, body):  # It or its loop runs whole.
            names = list(filter(None, eqn.params["returned"]))
        else:
            continue
        if names:
            yield eqn, names


def _causes_join(call: Eqn, body: Body) -> bool:
    causes = {join.eqn for join in body.joins}
    return call in causes or not causes.isdisjoint(call.graphs[0].walk_with_derivatives())


def _joined_results(call: Eqn, body: Body) -> list[str]:
    """The results that may have an argument's rows, and that its steps make from all pieces."""
    sizes = {var.shape[cut.dim] for var, cut in body.inputs if cut}
    results, names = zip(call.params["returned"], body.outputs, body.infos, strict=True), []
    for name, (var, cut), info in results:
        crossings = body.joins if cut else body.crossings
        is_joined = uses_references(body) or any(x.bit & info.depends_on for x in crossings)
        if name and is_joined and sizes & set(var.shape):
            names.append(name)
    return names
