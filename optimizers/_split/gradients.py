"""Which derivatives pass through a step, and whether the passes can take them.

Each sub-batch pulls its own term of a cotangent back through the whole values that it reads. The
terms add up only if the way back is linear. So a custom derivative that is not, such as one that
clips, is a member of `ValueInfo.perturbed_by`, as an input is. The analysis enters it there and
checks each finished recipe for it, so that no rule has to know of it.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import jax.numpy as jnp

from paxclip.optimizers._base import versions
from paxclip.optimizers._split.context import RuleContext, Setting
from paxclip.optimizers._split.graph import Eqn, Graph, Var
from paxclip.optimizers._split.rules import derivatives
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.steps import Recipe
from paxclip.optimizers._split.values import ValueInfo, met

FLAT = frozenset({"bitcast_convert_type", "ceil", "floor", "round", "sign"})
"""JAX takes no derivative through these, where they are real."""
SIDE_BY_SIDE = frozenset({"device_put", "optimization_barrier", "sort"})
"""Each result of these has a derivative by the operand at its own position alone."""


@dataclasses.dataclass(frozen=True)
class _Nonlinear:
    """Stands in `Setting.bits` for a derivative that is not linear."""

    eqn: Eqn
    is_whole: bool
    """Whether it must see the cotangent of all rows at once, or else treats each row by itself."""


class Gradients:
    """Follows the derivatives through the steps of one graph."""

    def __init__(self, setting: Setting, graph: Graph) -> None:
        self._setting = setting
        self._read = set(graph.outputs).union(*(eqn.operands for eqn in graph.eqns))
        self._inputs = sum(bit for key, bit in setting.bits.items() if isinstance(key, int))

    def _members(self, infos: Iterable[ValueInfo]) -> dict[Hashable, int]:
        """All that these have a derivative by, except the inputs."""
        perturbed_by = 0
        for info in infos:
            perturbed_by |= info.perturbed_by & ~self._inputs
        keys = self._setting.bits.items() if perturbed_by else ()
        return {key: bit for key, bit in keys if bit & perturbed_by}

    def holders(self, infos: Iterable[ValueInfo]) -> list[Eqn]:
        """The derivatives for whose sake these values must not reach a piece."""
        return [x.eqn for x in self._members(infos) if isinstance(x, _Nonlinear) and x.is_whole]

    def needs_scale(self, info: ValueInfo) -> bool:
        """See `ValueInfo.needs_scale`."""
        return any(isinstance(key, _Nonlinear) for key in self._members([info]))

    def through(
        self, ctx: RuleContext, recipe: Recipe, results: Sequence[ValueInfo]
    ) -> list[ValueInfo]:
        """A step's results, with exactly the derivatives that JAX takes through its operation."""
        eqn, members = ctx.eqn, self._members(ctx.infos)
        nonlinear = sum(bit for key, bit in members.items() if isinstance(key, _Nonlinear))
        is_custom = eqn.name in derivatives.RULES or eqn.name == "custom_linear_solve"
        operands, is_exposed = met(ctx.infos), False
        if not self._setting.in_derivative and (not recipe.bodies or is_custom):
            pairs = zip(eqn.results, recipe.results, strict=True)
            wholes = [var for var, cut in pairs if var.is_float and not cut]
            is_whole = len(wholes) > len(recipe.crossings) and not self._read.isdisjoint(wholes)
            # The end of the loss is differentiated by itself. From a whole result that JAX cannot
            # prune apart from the pieces, it would go on through one piece's derivatives.
            is_odd = bool(nonlinear or operands.perturbed_by & self._setting.overwritten)
            is_exposed = is_odd and is_whole and any(recipe.operands)
            if (is_exposed and self._setting.joins_exposed) or not _is_linear(ctx):
                bits = self._setting.bits
                nonlinear |= bits.setdefault(_Nonlinear(eqn, is_whole), 1 << len(bits))

        is_exposed |= operands.is_exposed
        results = [
            x._replace(is_exposed=not x.cut and (is_exposed or x.is_exposed)) for x in results
        ]
        perturbed = [info.perturbed_by for info in results]
        # A cotangent of zero is not harmless, as 0 * inf is NaN. So no total may get one.
        for at, positions in enumerate(_sources(ctx) if members else ()):
            passed = met(ctx.infos[position] for position in positions).perturbed_by
            perturbed[at] &= passed | ~sum(members.values())
        return [
            info._replace(perturbed_by=bits | nonlinear)
            if bits and has_tangent(eqn, var)
            else info._replace(perturbed_by=0)
            for var, info, bits in zip(eqn.results, results, perturbed, strict=True)
        ]


def has_tangent(eqn: Eqn, result: Var) -> bool:
    """Whether JAX takes a derivative of this result of the operation."""
    if not result.is_float or eqn.name == "stop_gradient":
        return False
    return eqn.name not in FLAT or jnp.issubdtype(result.aval.dtype, jnp.complexfloating)


def _sources(ctx: RuleContext) -> Sequence[Sequence[int]]:
    """For each result, the operands that it has a derivative by. It is empty if all may be."""
    if ctx.eqn.name in SIDE_BY_SIDE:
        return [[at] for at in range(len(ctx.eqn.results))]
    if ctx.eqn.name == ON_TRUST and not any(eqn.uses_reference for eqn in ctx.eqn.walk()):
        (graph,) = ctx.eqn.graphs
        bits: dict[Hashable, int] = {var: 1 << at for at, var in enumerate(graph.inputs)}
        operands = [ValueInfo(perturbed_by=bit) for bit in bits.values()]
        setting = dataclasses.replace(ctx.setting, bits=bits, floor=ValueInfo(), in_derivative=True)
        results = setting.body(graph, operands).infos
        return [[at for at in range(len(operands)) if x.perturbed_by >> at & 1] for x in results]
    is_custom = ctx.eqn.name in derivatives.RULES and ctx.eqn.graphs
    return derivatives.sources(ctx) if is_custom else ()


def _is_linear(ctx: RuleContext) -> bool:
    """Whether an operation's way back is proved to be linear. JAX's own derivatives all are."""
    eqn = ctx.eqn
    if eqn.name in derivatives.RULES or not eqn.graphs:
        has_rule = eqn.graphs or versions.has_custom_vjp(eqn.traced)
        return not has_rule or derivatives.is_linear(ctx)
    if not derivatives.solves_directly(eqn, ctx):
        return False
    operand = ValueInfo(perturbed_by=met(ctx.infos).perturbed_by)
    return all(
        _is_linear(RuleContext(x, [operand] * len(x.operands), [], ctx.setting))
        for graph in eqn.graphs
        for x in graph.eqns
    )
