"""A split loss as one function that JAX can differentiate."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from paxclip.optimizers._base import memory, overwritten, placement, programs, trees
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split import replicas
from paxclip.optimizers._split.cuts import interleaved
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.report import Tiles
from paxclip.optimizers._split.run.passes import Passes
from paxclip.optimizers._split.run.pieces import PieceProgram, State

_Gradient = dict[int, jax.Array]
"""By the positions of the inputs."""


def call(plan: Plan, inputs: Sequence[jax.Array]) -> Arrays:
    """Returns the function's outputs. Their derivative is made one sub-batch at a time too."""
    return list(_function(plan).differentiable(*inputs))


def values(plan: Plan, inputs: Sequence[jax.Array]) -> Arrays:
    """The same outputs, with the derivative that JAX derives from their loops."""
    with plan.flags():
        return list(_function(plan).values(inputs)[0])


def passes(plan: Plan) -> int:
    """How often the model runs forward for the gradient by its weights."""
    return _function(plan).passes


def tiles(plan: Plan) -> list[Tiles]:
    """What runs in tiles for that gradient."""
    return _function(plan).by_weights().tiles()


def _function(plan: Plan) -> "Function":
    if Function not in plan.memo:
        with plan.flags():
            plan.memo[Function] = Function(plan)
    function: Function = plan.memo[Function]
    return function


class Residuals(NamedTuple):
    inputs: Arrays
    totals: Arrays
    grads: dict[int, jax.Array | None]
    """The loss's by each input that moves. They are `None` unless made on the way forward."""


class Function:
    """Its parts are jitted, so that a later call outside `jit` does not compile them again."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.piece_program = plan, PieceProgram(plan)
        self.values = jax.jit(self._forward_only)
        self._values_and_gradient = jax.jit(self._with_gradient, static_argnums=0)
        self._late_gradient = jax.jit(self._from_cotangents, static_argnums=0)
        # JAX calls the derivative's rules later, under the user's flags.
        with_flags = plan.flags()
        function = jax.custom_vjp(lambda *inputs: self.values(inputs)[0])
        function.defvjp(with_flags(self._forward), with_flags(self._backward), symbolic_zeros=True)
        self.differentiable = with_flags(function.__call__)

    @functools.cached_property
    def passes(self) -> int:
        """See the function of this name."""
        if not self.plan.traced.graph.outputs[0].is_float:
            return 1
        passes = self.by_weights()
        with self.plan.flags():
            return passes.count(passes.read)

    def by_weights(self) -> Passes:
        """The passes for the gradient by the weights."""
        inputs, weights = self.plan.traced.graph.inputs, self.plan.setting.weights
        return Passes(self.piece_program, [at for at in range(len(inputs)) if weights >> at & 1])

    def _forward_only(self, inputs: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        passes = Passes(self.piece_program, (), ())
        return self._outputs(passes.gathered(State(inputs, {}), self.piece_program.crossings))

    def _outputs(self, state: State) -> tuple[Arrays, Arrays]:
        """Returns the outputs, and the totals of all crossings."""
        program = self.piece_program
        program.side_effects(state)
        outputs = program.end(state, range(len(self.plan.body.outputs)))
        return list(map(jnp.asarray, outputs)), program.known(state, program.crossings)

    def _forward(self, *primals: CustomVJPPrimal) -> tuple[Arrays, Residuals]:
        """Makes the loss's gradient at once where it can, which saves a pass through the model."""
        inputs = [primal.value for primal in primals]
        pairs = enumerate(zip(primals, self.plan.traced.graph.inputs, strict=True))
        moving = tuple(at for at, (primal, var) in pairs if primal.perturbed and var.is_float)
        if self._needs_cotangent(moving):
            (outputs, totals), grads = self.values(inputs), dict.fromkeys(moving)
        else:
            (outputs, totals), grads = self._values_and_gradient(moving, inputs)
        return outputs, Residuals(inputs, totals, grads)

    def _with_gradient(
        self, moving: Sequence[int], inputs: Arrays
    ) -> tuple[tuple[Arrays, Arrays], _Gradient]:
        passes = Passes(self.piece_program, moving)
        state = passes.gathered(State(inputs, {}), passes.early(passes.read))
        grads, state = _gradient(passes, state, [1.0])
        return self._outputs(state), grads

    def _from_cotangents(self, used: Sequence[int], saved: Residuals, given: Arrays) -> _Gradient:
        state = State(saved.inputs, {}).with_totals(self.piece_program.crossings, saved.totals)
        return _gradient(Passes(self.piece_program, sorted(saved.grads), used), state, given)[0]

    def _needs_cotangent(self, moving: Sequence[int]) -> bool:
        """Whether a gradient that is scaled afterwards would differ, as one in float16 would."""
        graph = self.plan.traced.graph
        if graph.outputs[0].shape or not graph.outputs[0].is_of(jnp.floating):
            return True
        variables = [*graph.inputs, *(var for eqn in graph.walk() for var in eqn.results)]
        dtypes = {var.aval.dtype for var in variables if var.is_of(jnp.inexact)}
        is_narrow = any(jnp.finfo(dtype).nexp < 8 for dtype in dtypes)
        is_narrow |= any(eqn.params.get("exponent_bits", 8) < 8 for eqn in graph.walk())
        has_next_values = not set(self.plan.problem.overwritten).isdisjoint(moving)
        is_odd = is_narrow or has_next_values or self.plan.loss.needs_scale
        return is_odd or replicas.mixes_cotangents(self.plan, moving)

    def _backward(self, saved: Residuals, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        graph = self.plan.traced.graph
        pairs = enumerate(zip(cotangents, graph.outputs, strict=True))
        used = [at for at, (x, var) in pairs if var.is_float and not isinstance(x, SymbolicZero)]
        made = {at: grad for at, grad in saved.grads.items() if grad is not None}
        if not used:
            grads = {}
        elif made and used == [0]:
            # Only with scanned layers has no second gradient existed yet.
            saves = trees.is_traced(cotangents[0]) and any(x.name == "scan" for x in graph.walk())
            times = functools.partial(programs.overwriting, _times) if saves else _times
            products = times(cotangents[0], list(made.values()))
            grads = dict(zip(made, products, strict=True))
        else:
            saved = saved._replace(grads=dict.fromkeys(saved.grads))
            grads = self._late_gradient(tuple(used), saved, [cotangents[at] for at in used])
        return tuple(
            memory.in_memory_of(grads[at].astype(var.aval.dtype), var.aval) if at in grads else None
            for at, var in enumerate(graph.inputs)
        )


def _times(factor: jax.Array, grads: Arrays) -> Arrays:
    def like(grad: jax.Array) -> jax.Array:
        """JAX multiplies an `unreduced` gradient only by what is `reduced`."""
        axes = placement.typed_axes(grad, "unreduced")
        return (placement.typed_reduced(factor, axes) if axes else factor).astype(grad.dtype)

    return [grad * like(grad) for grad in grads]


def _gradient(
    passes: Passes, state: State, of_outputs: Sequence[ArrayLike]
) -> tuple[_Gradient, State]:
    """Runs the passes back. Returns the gradient, and the state with all totals."""
    at_end = passes.end_cotangents(state, of_outputs)
    cotangents, _ = passes.cotangents(state, {x: passes.layout.share(c) for x, c in at_end.items()})
    last = passes.last(state, cotangents)
    cuts = passes.plan.body.operands
    grads = dict(zip([at for at in passes.moving if not cuts[at]], last.grads, strict=True))
    for at, stack in last.stacked_grads.items():
        cut = cuts[at]
        grads[at] = interleaved(jnp.moveaxis(stack, 0, -1), cut) if cut else stack.max(0)
    state = state._replace(totals=passes.merged(passes.piece_program.crossings, last.partials))
    for at, direct in passes.direct(state, of_outputs).items():
        if at in passes.plan.problem.overwritten:
            grads[at] = overwritten.either(grads[at], direct)
        else:
            grads[at] += passes.layout.share(direct)
    return grads, state
