"""The analysis, which turns a graph into steps for one sub-batch. It knows no primitive.

It reads the graph twice. Going forward, it follows the cuts of the inputs and asks each operation's
rule for a recipe. Where there is none, it joins the operands and runs the operation whole, which is
always right. Going backward, it supplies the pieces of whole values that the recipes want, such as
masks and noise, and makes them at a piece's size where the rules allow.
"""

import collections
from collections.abc import Sequence

from paxclip.optimizers._split.context import Match, RuleContext, Setting, Wanted
from paxclip.optimizers._split.cuts import Cut
from paxclip.optimizers._split.gradients import Gradients
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import RULES, kernels
from paxclip.optimizers._split.rules.remat import RUN_ONCE, only_results
from paxclip.optimizers._split.steps import Body, Join, Recipe, Slot, Step
from paxclip.optimizers._split.values import Degree, ValueInfo, degree_of, met


def analyse(
    setting: Setting, graph: Graph, inputs: Sequence[ValueInfo], wanted: Wanted | None
) -> Body:
    """See `Setting.body`."""
    forward = _Forward(setting, graph, inputs)
    for eqn in graph.eqns:
        forward.add(eqn)
    outputs: list[Slot] = [
        (var, forward.info(var).cut if cut is ... else cut)
        for var, cut in zip(graph.outputs, wanted or [...] * len(graph.outputs), strict=True)
    ]
    infos = [forward.in_form(var, cut, var.source) for var, cut in outputs]
    infos = [info._replace(needs_scale=forward.gradients.needs_scale(info)) for info in infos]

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
    """The steps so far, and what is known about each variable."""

    def __init__(self, setting: Setting, graph: Graph, inputs: Sequence[ValueInfo]) -> None:
        self.setting, self.gradients = setting, Gradients(setting, graph)
        self.steps: list[Step] = []
        floor = setting.floor._replace(degree=Degree.ZERO)
        self._infos = {var: x.meet(floor) for var, x in zip(graph.inputs, inputs, strict=True)}
        self._whole: dict[Var, ValueInfo] = {}
        """The whole form of those cut variables that have one."""
        self._contexts: dict[Eqn, RuleContext] = {}

    def info(self, var: Var) -> ValueInfo:
        if var.value is None:
            return self._infos[var]
        is_zero = var.is_float and not var.shape and var.is_zero
        return self.setting.floor._replace(degree=Degree.ZERO if is_zero else Degree.FIXED)

    def in_form(self, var: Var, cut: Cut | None, cause: Eqn | None) -> ValueInfo:
        """A variable in a form. Any but its own takes the whole, so it is joined."""
        info = self.info(var)
        if info.cut is None or info.cut == cut:
            return info._replace(cut=cut)
        if var not in self._whole:
            join, old = Join(cause, fill=1, var=var, cut=info.cut), info.cut
            self._whole[var] = self.setting.settle(join, var, info, info)
            recipe = Recipe(
                [old],
                [None],
                lambda piece, xs: [piece.layout.join(piece.total(join, xs[0]), old)],
                crossings=[join],
            )
            self.steps.append(Step(None, recipe, [(var, old)], [(var, None)], [info.depends_on]))
        return self._whole[var]._replace(cut=cut)

    def add(self, eqn: Eqn) -> None:
        """Decides how one operation runs."""
        infos, uncut = list(map(self.info, eqn.operands)), [None] * len(eqn.results)
        ctx = RuleContext(eqn, self._with_rows_cut(eqn, infos), uncut, self.setting)
        if any(ctx.cuts) and self._try(ctx, self._on_pieces(ctx)):
            return
        cause = next(iter(ctx.culprits), eqn)
        whole = [self.in_form(var, None, cause) for var in eqn.operands]
        ctx = RuleContext(eqn, whole, uncut, self.setting)
        if not (eqn.graphs and self._try(ctx, RULES[eqn.name](ctx))):
            recipe = Match(eqn, ctx.cuts, uncut).bound()
            self._enter(ctx, recipe, self._results(ctx, recipe))
        self._cut_again(eqn, infos)

    def _on_pieces(self, ctx: RuleContext) -> Recipe | None:
        if holders := self.gradients.holders(ctx.infos):
            ctx.culprits.extend(holders)
            return None
        rule = RULES.get(ctx.eqn.name) or kernels.RULES.get(ctx.eqn.name)
        recipe = rule(ctx) if rule else None
        if recipe is None:
            return None
        pairs = zip(map(self.info, ctx.eqn.operands), recipe.operands, strict=True)
        return None if any(cut and info.is_joined for info, cut in pairs) else recipe

    def _try(self, ctx: RuleContext, recipe: Recipe | None) -> bool:
        """Enters a recipe, unless a piece would have a derivative that must be taken whole."""
        if recipe is None:
            return False
        results = self._results(ctx, recipe)
        pieces = [info for info in results if info.cut] + [x.partial for x in recipe.crossings]
        holders = self.gradients.holders(pieces)
        if holders or (any(recipe.operands) and ctx.eqn in self.gradients.holders(results)):
            ctx.culprits.extend(holders)
            return False
        self._enter(ctx, recipe, results)
        return True

    def _enter(self, ctx: RuleContext, recipe: Recipe, results: Sequence[ValueInfo]) -> None:
        self._contexts[ctx.eqn], depends_on = ctx, [info.depends_on for info in ctx.infos]
        self.steps.append(Step.of(ctx.eqn, recipe)._replace(depends_on=depends_on))
        for var, info in zip(ctx.eqn.results, results, strict=True):
            has_rows = not info.cut and var.size >= self.setting.count
            self._infos[var] = info._replace(is_joined=info.is_joined and has_rows)

    def _results(self, ctx: RuleContext, recipe: Recipe) -> list[ValueInfo]:
        infos = self._by_default(ctx, recipe) if recipe.infos is None else recipe.infos
        results = [info._replace(cut=cut) for info, cut in zip(infos, recipe.results, strict=True)]
        return self.gradients.through(ctx, recipe, results)

    def _by_default(self, ctx: RuleContext, recipe: Recipe) -> list[ValueInfo]:
        """Each result depends on all operands, and each whole one on the crossings."""
        setting, operands = self.setting, ctx.infos
        degree = degree_of(ctx.eqn, operands)
        if setting.is_trusting and ctx.eqn.name not in RULES:
            degree = max([Degree.FIXED, *(info.degree for info in operands)])
        piece = met([setting.floor, *operands])._replace(degree=degree)
        if ctx.eqn.name in kernels.RULES and not setting.is_trusting:
            return [piece._replace(degree=x) for x in kernels.degrees(ctx)]
        if not recipe.crossings:
            return [piece] * len(recipe.results)
        early = [info for at, info in enumerate(operands) if at not in recipe.late]
        totals = [
            setting.settle(crossing, (ctx.eqn, at), met([setting.floor, *early]), piece)
            for at, crossing in enumerate(recipe.crossings)
        ]
        whole = met([*totals, *(operands[at] for at in recipe.late)])
        return [piece if cut else whole for cut in recipe.results]

    def _with_rows_cut(self, eqn: Eqn, infos: list[ValueInfo]) -> list[ValueInfo]:
        """Cuts a whole operand whose rows are reduced away, as in `ones(rows).sum()`."""
        grows = self.setting.grows
        if eqn.graphs or any(info.cut for info in infos) or any(map(grows, eqn.results)):
            return infos
        groups = self.setting.rows // self.setting.group_size
        return [
            info._replace(cut=Cut(grows(var)[0], var.shape[grows(var)[0]] // groups))
            if len(grows(var)) == 1 and var.shape[grows(var)[0]] % groups == 0
            else info
            for var, info in zip(eqn.operands, infos, strict=True)
        ]

    def _cut_again(self, eqn: Eqn, operands: Sequence[ValueInfo]) -> None:
        """Cuts the rows that come out of a join of the data alone, such as a shuffle."""
        pairs = zip(eqn.operands, operands, strict=True)
        sizes = {info.cut: var.shape[info.cut.dim] for var, info in pairs if info.cut}
        for var in eqn.results if sizes else ():
            whole = self._infos[var]
            if whole.depends_on & self.setting.weights or self.gradients.holders([whole]):
                continue
            for cut, size in sizes.items():
                is_like = var.shape[cut.dim : cut.dim + 1] == (size,)
                if is_like and self.setting.fits(cut, var):
                    self._whole[var], self._infos[var] = whole, whole._replace(cut=cut)

    def remade(self, eqn: Eqn, var: Var, cut: Cut) -> Recipe | None:
        """A recipe for a piece of one result of an operation whose operands are all whole."""
        infos = list(map(self.info, eqn.operands))
        if eqn.name not in RULES or eqn.has_effects or any(info.cut for info in infos):
            return None
        if self.gradients.holders(map(self.info, eqn.results)):
            return None
        wanted = [cut if result is var else None for result in eqn.results]
        recipe = self._on_pieces(RuleContext(eqn, infos, wanted, self.setting))
        is_usable = recipe and not recipe.crossings and (var, cut) in Step.of(eqn, recipe).results
        return recipe if is_usable else None

    def narrowed(self, step: Step, read: Sequence[int]) -> Step:
        """The step of a call without the joins that serve only its unread results."""
        eqn, has_joins = step.eqn, any(body.joins for body in step.recipe.bodies)
        if not (eqn and eqn.name in RUN_ONCE and has_joins) or len(read) == len(eqn.results):
            return step
        call, ctx = only_results(eqn, read), self._contexts[eqn]
        recipe = self._on_pieces(RuleContext(call, ctx.infos, [None] * len(read), self.setting))
        # Later steps were planned on what was known of these results, down to their totals.
        known = [(step.recipe.results[at], (step.recipe.infos or ())[at]) for at in read]
        if not recipe or list(zip(recipe.results, recipe.infos or (), strict=True)) != known:
            return step
        return Step.of(call, recipe)._replace(eqn=eqn, depends_on=step.depends_on)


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
        is_local = not step.recipe.crossings
        is_one_form = sum(len(needed[var]) for var in wholes) == 1
        for var in wholes:
            for cut in sorted(filter(None, needed[var])):
                if cut not in needed[var] or (not eqn and cut == step.operands[0][1]):
                    continue
                recipe = forward.remade(eqn, var, cut) if eqn and is_local else None
                # Fresh random numbers would disagree with another form of the same value.
                if eqn and recipe and (is_one_form or not recipe.is_fresh):
                    keep(Step.of(eqn, recipe)._replace(depends_on=step.depends_on))
                else:
                    keep(Step.taking(var, cut))
        read = [at for at, (var, cut) in enumerate(step.results) if cut in needed[var]]
        if eqn and eqn.has_effects:
            keep(step)
        elif read:
            keep(forward.narrowed(step, read))
    return steps
