"""A split loss as one function that JAX can differentiate."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from paxclip.optimizers._split import replicas
from paxclip.optimizers._split.cuts import interleaved
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.run.passes import Passes, over_sub_batches
from paxclip.optimizers._split.run.pieces import PieceProgram, State


def call(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """Returns the function's outputs. Their derivative is made one sub-batch at a time too."""
    return list(_function(plan).differentiable(*inputs))


def passes(plan: Plan) -> int:
    """How often the model runs forward for the gradient by its weights."""
    return _function(plan).passes


def _function(plan: Plan) -> "_Function":
    if _Function not in plan.memo:
        plan.memo[_Function] = _Function(plan)
    function: _Function = plan.memo[_Function]
    return function


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Moving:
    """The inputs that are differentiated, as a part of the residuals."""

    positions: tuple[int, ...]


class _Function:
    """Its parts are jitted, so that a later call outside `jit` does not compile them again."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.piece_program = plan, PieceProgram(plan)
        self._values = jax.jit(self._forward_only)
        self._values_and_gradient = jax.jit(self._with_gradient, static_argnums=0)
        self._late_gradient = jax.jit(self._from_cotangents, static_argnums=(0, 1))
        self.differentiable: Any = jax.custom_vjp(lambda *inputs: self._values(inputs)[0])
        self.differentiable.defvjp(self._forward, self._backward, symbolic_zeros=True)

    @functools.cached_property
    def passes(self) -> int:
        """See the function of this name."""
        graph, weights = self.plan.traced.graph, self.plan.setting.weights
        if not graph.outputs[0].is_float:
            return 1
        passes = Passes(
            self.piece_program, [at for at in range(len(graph.inputs)) if weights >> at & 1]
        )
        return passes.count({crossing for each in passes.cotangents_read for crossing in each})

    def _forward_only(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns the outputs, and the totals of all crossings."""
        return self._outputs(
            Passes(self.piece_program, (), ()).gathered(
                State(inputs, {}), self.piece_program.crossings
            )
        )

    def _outputs(self, state: State) -> tuple[list[Any], list[Any]]:
        self.piece_program.side_effects(state)
        outputs = self.piece_program.end(state, range(len(self.plan.body.outputs)))
        return list(map(jnp.asarray, outputs)), [
            state.totals[crossing] for crossing in self.piece_program.crossings
        ]

    def _forward(self, *primals: Any) -> Any:
        """Makes the loss's gradient at once where it can, which saves a pass through the model."""
        inputs = [each.value for each in primals]
        pairs = enumerate(zip(primals, self.plan.traced.graph.inputs, strict=True))
        moving = tuple(at for at, (each, var) in pairs if each.perturbed and var.is_float)
        if self._needs_cotangent(moving):
            outputs, totals = self._values(inputs)
            return outputs, (_Moving(moving), inputs, totals, None)
        outputs, totals, grads = self._values_and_gradient(moving, inputs)
        return outputs, (_Moving(moving), inputs, totals, grads)

    def _with_gradient(self, moving: Sequence[int], inputs: Sequence[Any]) -> Any:
        passes = Passes(self.piece_program, moving)
        read = {crossing for each in passes.cotangents_read for crossing in each}
        state = passes.gathered(State(inputs, {}), passes.early(read))
        grads, state = self._gradient(passes, state, [1.0])
        return *self._outputs(state), grads

    def _from_cotangents(
        self, moving: Sequence[int], used: Sequence[int], inputs: Any, totals: Any, cotangents: Any
    ) -> list[Any]:
        state = State(inputs, dict(zip(self.piece_program.crossings, totals, strict=True)))
        return self._gradient(Passes(self.piece_program, moving, used), state, cotangents)[0]

    def _needs_cotangent(self, moving: Sequence[int]) -> bool:
        """Whether a gradient that is scaled afterwards would differ, as one in float16 would."""
        graph = self.plan.traced.graph
        if graph.outputs[0].shape:
            return True
        if not jnp.issubdtype(graph.outputs[0].aval.dtype, jnp.floating):
            return True
        variables = [*graph.inputs, *(var for eqn in graph.walk() for var in eqn.results)]
        dtypes = {var.aval.dtype for var in variables if var.is_float}
        is_narrow = any(jnp.finfo(dtype).nexp < 8 for dtype in dtypes)
        is_narrow |= any(eqn.params.get("exponent_bits", 8) < 8 for eqn in graph.walk())
        has_next_values = not set(self.plan.problem.overwritten).isdisjoint(moving)
        is_odd = is_narrow or has_next_values or self.plan.loss.needs_scale
        return is_odd or replicas.mixes_cotangents(self.plan, moving)

    def _backward(self, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        moving, inputs, totals, grads = residuals
        pairs = enumerate(zip(cotangents, self.plan.traced.graph.outputs, strict=True))
        used = [at for at, (x, var) in pairs if var.is_float and not isinstance(x, SymbolicZero)]
        if grads is not None and used == [0]:
            grads = [each * cotangents[0].astype(each.dtype) for each in grads]
        elif used:
            own = [cotangents[at] for at in used]
            grads = self._late_gradient(moving.positions, tuple(used), inputs, totals, own)
        else:
            return (None,) * len(inputs)
        by_input = dict(zip(moving.positions, grads, strict=True))
        return tuple(
            by_input[at].astype(var.aval.dtype) if at in by_input else None
            for at, var in enumerate(self.plan.traced.graph.inputs)
        )

    def _gradient(
        self, passes: Passes, state: State, cotangents: Sequence[Any]
    ) -> tuple[list[Any], State]:
        """Runs the last pass. Returns the gradient, and the state with all totals."""
        slopes, _ = passes.cotangents(state, passes.end_cotangents(state, cotangents))
        cuts, largest = self.plan.body.operands, self.plan.problem.overwritten
        stacked = [at for at in passes.moving if cuts[at] or at in largest]
        summed = [at for at in passes.moving if at not in stacked]

        def one(index: Any) -> Any:
            pulled = passes.pull(state, index)
            grads = dict(zip(passes.moving, pulled.back(slopes), strict=True))
            sums, stacks = passes.by_kind(pulled.partials)
            return ([grads[at] for at in summed], sums), ([grads[at] for at in stacked], stacks)

        (totals, sums), (each, stacks) = over_sub_batches(one, self.plan.layout.length)
        grads = dict(zip(summed, totals, strict=True))
        for at, stack in zip(stacked, each, strict=True):
            cut = cuts[at]
            grads[at] = interleaved(jnp.moveaxis(stack, 0, -1), cut) if cut else stack.max(0)
        state = state._replace(totals=passes.merged(self.piece_program.crossings, sums, stacks))
        for at, extra in passes.direct(state, cotangents).items():
            grads[at] = (jnp.maximum if at in largest else jnp.add)(grads[at], extra)
        return [grads[at] for at in passes.moving], state
