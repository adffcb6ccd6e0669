"""Tracing a function, and pruning the work that its results do not need."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap  # type: ignore[attr-defined]
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, partial_eval
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from paxclip.optimizers._base import garbage, trees, versions
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._base.versions import Jaxpr, JaxprEqn

R = TypeVar("R")
T = TypeVar("T")


def if_differentiated(value: object, action: Callable[[], None]) -> None:
    """Calls `action` while tracing, if `value` depends on what is being differentiated."""

    def rule(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        if not isinstance(tangents[0], SymbolicZero):
            action()
        return primals[0], tangents[0]

    if trees.is_traced(value) and trees.is_gradient(value):
        probe = jax.custom_jvp(trees.unchanged)
        probe.defjvp(rule, symbolic_zeros=True)
        probe(value)


@custom_vmap
def _for_any_of_batch(flag: jax.Array) -> jax.Array:
    """Under `vmap`, a loop with a flag for each member would copy its carry, and bar `checkify`."""
    return flag


@_for_any_of_batch.def_vmap
def _of_batch(size: int, is_batched: Sequence[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _for_any_of_batch(flags.any()), False


def overwriting(
    function: Callable[[jax.Array, Arrays], Arrays], scalar: jax.Array, leaves: Arrays
) -> Arrays:
    """Returns `function(scalar, leaves)`, which must be `leaves` if the scalar is 1.

    On a CPU it is a loop of zero or one turns, whose carry XLA updates in place. It would otherwise
    store the result for one reader, and keep the leaves to compute it again for another.
    """
    if not hasattr(jax, "shard_map"):  # The old one cannot check a loop.
        return function(scalar, leaves)

    @jax.custom_jvp
    def looped(scalar: jax.Array, leaves: Arrays) -> Arrays:
        def turn(loop: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
            return ~loop[0], function(scalar, loop[1])

        start = _for_any_of_batch(scalar != 1), leaves
        return jax.lax.while_loop(lambda loop: loop[0], turn, start)[1]

    looped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    results: Arrays = jax.lax.platform_dependent(scalar, leaves, cpu=looped, default=function)
    return results


@dataclasses.dataclass(frozen=True)
class Program(Generic[R]):
    """A function that has been traced and pruned.

    JAX prunes a program when it compiles it, but not inside a `while_loop` and not outside `jit`.
    """

    reads: Sequence[bool]
    """For each leaf of the arguments, whether the results depend on it."""
    jaxpr: Jaxpr
    """It takes the constants, and then the leaves that are read."""
    _constants: Sequence[jax.Array]
    _structure: PyTreeDef

    @staticmethod
    @garbage.uncollected()
    def of(function: Callable[..., R], *args: Tree) -> "Program[R]":
        """Traces `function`. The arguments may be shapes."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = versions.with_constants_first(traced.jaxpr)
        structure = jax.tree.structure(shapes)
        whole: Program[R] = Program([True] * len(traced.in_avals), jaxpr, traced.consts, structure)
        return whole._pruned([True] * len(traced.out_avals), structure)

    def __call__(self, *args: Tree) -> R:
        return self.unflattened(jax.core.eval_jaxpr(self.jaxpr, (), *self.operands(*args)))

    def operands(self, *args: Tree) -> Arrays:
        """What the jaxpr takes in a call with these arguments."""
        return [*self._constants, *itertools.compress(jax.tree.leaves(args), self.reads)]

    def only(self, positions: Sequence[int]) -> "Program[Arrays]":
        """The part that computes these leaves of the results, whose positions must rise."""
        chosen = set(positions)
        wanted = [position in chosen for position in range(len(self.jaxpr.outvars))]
        return self._pruned(wanted, jax.tree.structure(list(positions)))

    def _pruned(self, wanted: list[bool], structure: PyTreeDef) -> "Program[Tree]":
        jaxpr, needed = partial_eval.dce_jaxpr(self.jaxpr, wanted)
        still_read = iter(needed[len(self._constants) :])
        reads = [is_read and next(still_read) for is_read in self.reads]
        return Program(reads, jaxpr, list(itertools.compress(self._constants, needed)), structure)

    def with_constraints(self, change: Callable[[Sharding], Sharding]) -> "Program[R]":
        """A copy in which `change` has replaced the sharding of each constraint, at any depth."""

        def rewritten(param: Tree) -> Tree:
            if type(param) is tuple:
                return tuple(map(rewritten, param))
            if hasattr(param, "consts") and param.jaxpr is not param:
                return param.replace(jaxpr=rewritten(param.jaxpr))
            if hasattr(param, "eqns"):
                return param.replace(eqns=[x.replace(params=params_of(x)) for x in param.eqns])
            return param

        def params_of(eqn: JaxprEqn) -> dict[str, Tree]:
            params = {key: rewritten(value) for key, value in eqn.params.items()}
            if eqn.primitive.name == "sharding_constraint":
                params["sharding"] = change(params["sharding"])
            return params

        return dataclasses.replace(self, jaxpr=rewritten(self.jaxpr))

    def for_keeping(self) -> "Program[R]":
        """A copy that shares no NumPy array with the traced function.

        While JAX's 32-bit copy of a wider array lives, every trace takes it for that array, even
        after a write in place.
        """
        constants = [x.copy() if isinstance(x, np.ndarray) else x for x in self._constants]
        return dataclasses.replace(self, _constants=constants)

    @property
    def types(self) -> Tree:
        """Those of the results, in their arrangement."""
        return self.unflattened([var.aval for var in self.jaxpr.outvars])

    def zeros(self) -> R:
        """Returns zeros that have the results' shapes, dtypes and shardings."""

        def zero(aval: versions.Aval) -> Tree:
            is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)  # Its zero would be a tangent.
            return jnp.zeros(aval.shape, aval.dtype) if is_key else ad.zeros_like_aval(aval)

        zeros: R = jax.tree.map(zero, self.types)
        return zeros

    @property
    def has_effects(self) -> bool:
        """Whether a run does more than return results, as a callback or a write to a `Ref` does."""
        return versions.has_effects(self.jaxpr)

    def repeated(self, first: T, revise: Callable[[T, R], tuple[jax.Array, T]]) -> R:
        """Calls the program with `first`, and then as long as `revise` asks for another call.

        `revise` maps the last argument and results to that flag and the next argument. Replicas all
        go on while one of them asks, so a needless call must do no harm. Reverse derivatives cannot
        pass through such a loop, so they are those of the last call alone.
        """
        fixed = dataclasses.replace(self, _constants=jax.lax.stop_gradient(self._constants))
        effects: Iterable[Tree] = self.jaxpr.effects
        axes = {effect.name for effect in effects if versions.is_named_axis(effect)}

        def turn(carry: tuple[jax.Array, T, R]) -> tuple[jax.Array, T, R]:
            results = fixed(carry[1])
            again, argument = revise(carry[1], results)
            if axes:  # Devices that exchange arrays would wait for one that has left the loop.
                again = jax.lax.pmax(again.astype(jnp.int32), tuple(sorted(axes, key=str))) > 0
            return _for_any_of_batch(again), argument, results

        start = (jnp.array(True), first, self.zeros())
        _, last, results = jax.lax.while_loop(lambda carry: carry[0], turn, start)
        return self._with_derivatives(last, results)

    def _with_derivatives(self, argument: Tree, results: R) -> R:
        """Gives the results of a call with `argument` their derivatives by the constants."""
        bare = dataclasses.replace(self, _constants=())  # JAX keeps the rule beyond this trace.

        @jax.custom_jvp
        def with_derivatives(
            constants: Sequence[jax.Array], argument: Tree, values: Arrays
        ) -> Arrays:
            return values

        def rule(primals: Tree, tangents: Tree) -> Tree:
            constants, argument, _ = primals
            changes = {
                index: tangent
                for index, tangent in enumerate(tangents[0])
                if trees.is_gradient(constants[index]) and not isinstance(tangent, SymbolicZero)
            }

            def call(varied: dict[int, jax.Array]) -> Arrays:
                moved = [varied.get(index, constant) for index, constant in enumerate(constants)]
                return trees.gradients(dataclasses.replace(bare, _constants=moved)(argument))

            return jax.jvp(call, [{index: constants[index] for index in changes}], [changes])

        with_derivatives.defjvp(rule, symbolic_zeros=True)
        values = with_derivatives(self._constants, argument, trees.gradients(results))
        differentiable: R = trees.with_gradients(results, values)
        return differentiable

    def unflattened(self, leaves: Sequence[Tree]) -> R:
        """Arranges one value for each of the jaxpr's results as the function did."""
        results: R = jax.tree.unflatten(self._structure, leaves)
        return results
