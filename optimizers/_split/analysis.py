"""The analysis, which turns a graph into steps for one sub-batch. It knows no primitive.

It reads the graph twice. Going forward, it follows the cuts of the inputs and asks each operation's
rule for a recipe. Where there is none, it joins the operands and runs the operation whole, which is
always right. Going backward, it supplies the pieces of whole values that the recipes want, such as
masks and noise, and makes them at a piece's size where the rules allow.
"""

import collections
import math
from collections.abc import Sequence

import numpy as np

from paxclip.optimizers._base import trees
from paxclip.optimizers._split.context import Match, RuleContext, Setting, Wanted
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import RULES
from paxclip.optimizers._split.steps import Body, Cuts, Join, Recipe, Slot, Step
from paxclip.optimizers._split.values import Degree, ValueInfo, degree_of, met


def analyse(
    setting: Setting, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None
) -> Body:
    """See `Setting.body`."""
    forward = _Forward(setting, dict(zip(graph.inputs, inputs, strict=True)))
    for eqn in graph.eqns:
        forward.add(eqn)
    outputs: list[Slot] = [
        (var, forward.infos(var).cut if cut is ... else cut)
        for var, cut in zip(graph.outputs, wanted or [...] * len(graph.outputs), strict=True)
    ]
    infos = [forward.in_form(var, cut, var.source) for var, cut in outputs]

    needed: dict[Var, set[Cut | None]] = collections.defaultdict(set)
    for var, cut in outputs:
        needed[var].add(cut)
    steps = _backward(forward, needed)
    slots: list[Slot] = []
    for var, given in zip(graph.inputs, inputs, strict=True):
        forms = needed[var]
        if given.cut or (len(forms) == 1 and var not in setting.whole):
            slots.append((var, given.cut or next(iter(forms))))
        else:
            slots.append((var, None))
            steps += [Step.taking(var, cut) for cut in sorted(filter(None, forms))]
    return Body(slots, steps[::-1], outputs, infos)


class _Forward:
    """The steps so far, and the facts of each variable."""

    def __init__(self, setting: Setting, inputs: dict[Var, ValueInfo]) -> None:
        self.setting = setting
        self.steps: list[Step] = []
        floor = setting.floor._replace(degree=Degree.ZERO)
        self._infos = {var: infos.meet(floor) for var, infos in inputs.items()}
        self._whole: dict[Var, ValueInfo] = {}
        """The facts of the whole form of those cut variables that have one."""

    def infos(self, var: Var) -> ValueInfo:
        if var.value is None:
            return self._infos[var]
        is_number = var.is_float and not var.shape and not trees.is_traced(var.value)
        is_zero = is_number and np.asarray(var.value) == 0
        return self.setting.floor._replace(degree=Degree.ZERO if is_zero else Degree.FIXED)

    def in_form(self, var: Var, cut: Cut | None, cause: Eqn | None) -> ValueInfo:
        """The facts of a variable in a form. Any but its own takes the whole, so it is joined."""
        own = self.infos(var)
        if own.cut is None or own.cut == cut:
            return own._replace(cut=cut)
        if var not in self._whole:
            crossing, old = Join(cause, fill=1, var=var), own.cut
            self._whole[var] = self.setting.settle(crossing, var, own, own)
            recipe = Recipe(
                [old],
                [None],
                lambda piece, xs: [piece.layout.join(piece.total(crossing, xs[0]), old)],
                crossings=[crossing],
            )
            self.steps.append(Step(None, recipe, [(var, old)], [(var, None)], [own.depends_on]))
        return self._whole[var]._replace(cut=cut)

    def add(self, eqn: Eqn) -> None:
        """Decides how one operation runs."""
        infos = list(map(self.infos, eqn.operands))
        ctx = self.ctx(eqn, self._with_rows_cut(eqn, infos))
        if any(ctx.cuts) and (recipe := self._recipe(ctx)):
            self._enter(eqn, recipe, infos)
            return
        cause = next(iter(ctx.culprits), eqn)
        whole = [self.in_form(var, None, cause) for var in eqn.operands]
        recipe = RULES[eqn.name](self.ctx(eqn, whole)) if eqn.graphs else None
        unsplit = Match(eqn, [None] * len(whole), [None] * len(eqn.results))
        self._enter(eqn, recipe or unsplit.bound(), whole)
        self._cut_again(eqn, infos)

    def ctx(self, eqn: Eqn, infos: Sequence[ValueInfo], wanted: Cuts | None = None) -> RuleContext:
        return RuleContext(eqn, infos, wanted or [None] * len(eqn.results), self.setting)

    def _recipe(self, ctx: RuleContext) -> Recipe | None:
        if holders := [each.held_by for each in ctx.infos if each.held_by]:
            ctx.culprits.extend(holders)
            return None
        recipe = RULES[ctx.eqn.name](ctx) if ctx.eqn.name in RULES else None
        if recipe is None:
            return None
        pairs = zip(map(self.infos, ctx.eqn.operands), recipe.operands, strict=True)
        return None if any(cut and own.is_joined for own, cut in pairs) else recipe

    def _enter(self, eqn: Eqn, recipe: Recipe, operands: Sequence[ValueInfo]) -> None:
        self.steps.append(
            Step.of(eqn, recipe)._replace(depends_on=[x.depends_on for x in operands])
        )
        results = recipe.infos
        if results is None:
            each = met([self.setting.floor, *operands])._replace(degree=degree_of(eqn, operands))
            whole = each
            if recipe.crossings:
                early = [own for at, own in enumerate(operands) if at not in recipe.late]
                partial = met([self.setting.floor, *early])
                totals = [
                    self.setting.settle(crossing, (eqn, at), partial, each)
                    for at, crossing in enumerate(recipe.crossings)
                ]
                whole = met([*totals, *(operands[at] for at in recipe.late)])
            results = [each if cut else whole for cut in recipe.results]
        for var, cut, infos in zip(eqn.results, recipe.results, results, strict=True):
            if not var.is_float or eqn.name == "stop_gradient":
                infos = infos.without_derivative()
            has_rows = not cut and math.prod(var.shape) >= self.setting.count
            self._infos[var] = infos._replace(cut=cut, is_joined=infos.is_joined and has_rows)

    def _with_rows_cut(self, eqn: Eqn, infos: list[ValueInfo]) -> list[ValueInfo]:
        """Cuts a whole operand whose rows are reduced away, as in `ones(rows).sum()`."""
        if eqn.graphs or any(each.cut for each in infos) or any(x.grows for x in eqn.results):
            return infos
        groups = self.setting.rows // self.setting.group_size
        return [
            each._replace(cut=Cut(var.grows[0], var.shape[var.grows[0]] // groups))
            if len(var.grows) == 1 and var.shape[var.grows[0]] % groups == 0
            else each
            for var, each in zip(eqn.operands, infos, strict=True)
        ]

    def _cut_again(self, eqn: Eqn, operands: Sequence[ValueInfo]) -> None:
        """Cuts the rows that come out of a join of the data alone, such as a shuffle."""
        pairs = zip(eqn.operands, operands, strict=True)
        sizes = {each.cut: var.shape[each.cut.dim] for var, each in pairs if each.cut}
        for var in eqn.results:
            whole = self._infos[var]
            for cut, size in sizes.items():
                is_like = var.shape[cut.dim : cut.dim + 1] == (size,)
                is_data = not whole.depends_on & self.setting.weights and not whole.held_by
                if is_like and is_data and cut.fits(var.aval, self.setting.count):
                    self._whole[var], self._infos[var] = whole, whole._replace(cut=cut)

    def remade(self, eqn: Eqn, var: Var, cut: Cut) -> Recipe | None:
        """A recipe for a piece of one result of an operation whose operands are all whole."""
        infos = list(map(self.infos, eqn.operands))
        if eqn.name not in RULES or eqn.has_effects or any(each.cut for each in infos):
            return None
        ctx = self.ctx(eqn, infos, [cut if each is var else None for each in eqn.results])
        recipe = self._recipe(ctx)
        is_usable = recipe and not recipe.crossings and (var, cut) in Step.of(eqn, recipe).results
        return recipe if is_usable else None


def _backward(forward: _Forward, needed: dict[Var, set[Cut | None]]) -> list[Step]:
    """Returns the steps that are needed, from the last to the first."""
    steps: list[Step] = []

    def keep(step: Step) -> None:
        steps.append(step)
        for var, cut in step.results:
            needed[var].discard(cut)
        for var, cut in step.operands:
            needed[var].add(cut)

    for step in reversed(forward.steps):
        eqn, wholes = step.eqn, [var for var, cut in step.results if cut is None]
        is_one_form = sum(len(needed[var]) for var in wholes) == 1
        for var in wholes:
            for cut in sorted(filter(None, needed[var])):
                if cut not in needed[var] or (not eqn and cut == step.operands[0][1]):
                    continue
                recipe = (
                    forward.remade(eqn, var, cut) if eqn and not step.recipe.crossings else None
                )
                # Fresh random numbers would disagree with another form of the same value.
                if eqn and recipe and (is_one_form or not recipe.is_fresh):
                    keep(Step.of(eqn, recipe)._replace(depends_on=step.depends_on))
                else:
                    keep(Step.taking(var, cut))
        if any(cut in needed[var] for var, cut in step.results) or (eqn and eqn.has_effects):
            keep(step)
    return steps
