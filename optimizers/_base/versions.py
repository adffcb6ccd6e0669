"""Reading and rebuilding traced programs, on every JAX from 0.4.26 on.

This file knows how JAX's releases differ in that, so that the splitter need not.
"""

import contextlib
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax._src import config, core, source_info_util
from jax._src.interpreters import batching, partial_eval
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from paxclip.optimizers._base import placement
from paxclip.optimizers._base.placement import Axes, recent_jax
from paxclip.optimizers._base.trees import Tree

T = TypeVar("T")
Aval: TypeAlias = core.ShapedArray
"""The type of an array: its shape, its dtype and, on recent JAX, its sharding."""
Jaxpr: TypeAlias = core.Jaxpr
ClosedJaxpr: TypeAlias = "core.ClosedJaxpr"  # The newest JAX calls this a Jaxpr too.
JaxprEqn: TypeAlias = core.JaxprEqn

_RENAMED = {
    "checkpoint": "remat2",
    "custom_vjp_call_jaxpr": "custom_vjp_call",
    "pjit": "jit",
}
_INNER = ("jaxpr", "call_jaxpr", "fun_jaxpr", "fwd_jaxpr", "call", "cond_jaxpr", "body_jaxpr")
CUSTOM_VJPS = ("call_hi_primitive", "custom_vjp_call")
"""The primitives whose way back JAX has not derived itself."""
CUSTOM_CALLS = (*CUSTOM_VJPS, "custom_jvp_call")
"""The primitives whose derivative is the user's."""
TRANSPOSES_TWICE = jax.__version_info__ >= (0, 7)
"""Whether one trace of a `custom_vjp` may be differentiated more than once. JAX 0.6 asserts."""
_TYPED: Any = getattr(config, "_check_vma", None)
"""The setting by which types say over which axes of a `shard_map` a value varies."""
CompilerError: type[Exception] = (
    getattr(jax.errors, "JaxRuntimeError", None) or recent_jax.lib.xla_client.XlaRuntimeError
)


def _recent(value: object) -> Any:
    """Gives access to an attribute that the oldest JAX, whose types are checked, does not have."""
    return value


def name_of(equation: JaxprEqn) -> str:
    """The name that an equation's primitive has in the newest JAX."""
    name: str = equation.primitive.name
    if name == "pbroadcast" and "axes" in equation.params:
        return "pvary"
    return _RENAMED.get(name, name)


def is_literal(atom: object) -> bool:
    """Whether an equation's operand is a number and no variable."""
    return isinstance(atom, core.Literal)


def is_constant(value: object) -> bool:
    """Whether it is an array of a type in which some releases keep a trace's constants."""
    return bool(core.valid_jaxtype(value)) and isinstance(types_of([value])[0], core.ShapedArray)


def opened(program: "Jaxpr | ClosedJaxpr") -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and the values of its constants. Old JAX keeps the two in a wrapper."""
    return cast("Jaxpr", getattr(program, "jaxpr", program)), getattr(program, "consts", ())


def with_constants_first(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that takes its constants as its first arguments. Some releases do not export this."""
    converted: Jaxpr = partial_eval.convert_constvars_jaxpr(jaxpr)
    return converted


def inner_programs(equation: JaxprEqn) -> "list[Jaxpr | ClosedJaxpr]":
    """The jaxprs that a call, a loop or a branch runs."""
    params = equation.params
    programs = [*params.get("branches", ()), *params.get("jaxprs", ()), *map(params.get, _INNER)]
    return [program for program in programs if program is not None]


def constant_counts(equation: JaxprEqn) -> list[int]:
    """How many of the first operands belong to each of those alone. They share the others."""
    params = equation.params
    if name_of(equation) == "custom_linear_solve":
        pairs = zip(params["const_lengths"], params["jaxprs"], strict=True)
        return [count for count, program in pairs if program is not None]
    return [params["cond_nconsts"], params["body_nconsts"]] if "cond_nconsts" in params else []


def has_custom_vjp(equation: JaxprEqn) -> bool:
    """Whether it or an equation inside it may have a way back that JAX has not derived itself."""
    return name_of(equation) in CUSTOM_VJPS or any(
        has_custom_vjp(inner)
        for jaxpr in core.jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )


def expansions(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxpr that a high-level primitive of recent JAX stands for, if it works on arrays."""
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, core.ShapedArray) for aval in avals) or has_effects(equation):
        return []
    expand = functools.partial(_recent(equation.primitive).to_lojax, **equation.params)
    try:
        return [jax.make_jaxpr(expand)(*avals[: len(equation.invars)])]
    except Exception:  # It may need the axes of a `shard_map` around it. Then it is joined.
        return []


def is_named_axis(effect: object) -> bool:
    """Whether an effect only says that a named axis is used."""
    return isinstance(effect, getattr(core, "NamedAxisEffect", ()))


def named_axes(sizes: Mapping[str, int]) -> contextlib.AbstractContextManager[object]:
    """A block in which these axes may be named."""
    block: contextlib.AbstractContextManager[object] = core.extend_axis_env_nd(sizes.items())
    return block


def is_bound(axis: str) -> bool:
    """Whether a `pmap`, a `shard_map` or a `vmap` around the present code has named this axis."""
    try:
        jax.lax.psum(1, axis)
    except NameError:
        return False
    return True


def shared_shard_maps() -> contextlib.AbstractContextManager[object]:
    """A block in which a `shard_map` may name the axes of a `vmap` that does not batch it."""
    setting: Any = getattr(config, "disable_vmap_shmap_error", contextlib.nullcontext)
    block: contextlib.AbstractContextManager[object] = setting(True)
    return block


def is_batched(value: object) -> bool:
    """Whether `vmap` holds one value for each member."""
    return isinstance(value, batching.BatchTracer) and value.batch_dim is not None


def has_effects(program: JaxprEqn | Jaxpr) -> bool:
    """Whether it does more than compute its results, as a print does."""
    return not all(map(is_named_axis, program.effects))


def bind(
    equation: JaxprEqn, operands: Sequence[ArrayLike], changes: dict[str, Any]
) -> list[jax.Array]:
    """Runs an equation's primitive on other operands, with some parameters changed."""
    primitive = equation.primitive
    params: Tree = {key: placement.within_shard(x) for key, x in equation.params.items()} | changes
    if name_of(equation) == "pvary":  # An operand may vary already.
        return list(placement.make_varying(list(operands), params["axes"]))
    if primitive.name == "psum2":  # It needs the checks that `Mapped.call` turns off.
        return list(jax.lax.psum(list(operands), params["axes"]))
    if primitive.name == "custom_linear_solve":
        # JAX ignores the tangents of what the solvers close over, but fails if it gets no others.
        matvec, vecmat, *solvers = params["const_lengths"]
        ignored = range(matvec + vecmat, matvec + vecmat + sum(solvers))
        operands = [
            jax.lax.stop_gradient(x) if at in ignored else x for at, x in enumerate(operands)
        ]
    params = primitive.get_bind_params(params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def as_traced(equation: JaxprEqn, names: source_info_util.NameStack) -> Iterator[None]:
    """Restores the source line, the profiler's scopes and the settings of an equation."""
    stack = source_info_util.current_name_stack() + names
    context = getattr(equation, "ctx", None)
    settings = context.manager if context else contextlib.nullcontext()
    manual = getattr(placement.current_mesh(), "manual_axes", ())
    is_untyped = manual and _TYPED is not None and not _TYPED.value
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=stack),
        settings,
        contextlib.ExitStack() as on_replica,
    ):
        if is_untyped:  # `Replicas.run` may have put a `shard_map` around it.
            on_replica.enter_context(_TYPED(False))
            if not (mesh := placement.current_mesh()).empty:
                inside = placement.with_manual(mesh, manual)
                on_replica.enter_context(recent_jax.sharding.use_abstract_mesh(inside))
        yield


def settings(equation: JaxprEqn) -> tuple[list[object], bool]:
    """Those under which an equation was traced. Old JAX takes the ones that hold later."""
    context = getattr(equation, "ctx", None)  # On some releases it compares by identity alone.
    names = [*getattr(context, "__slots__", ()), *getattr(context, "__dict__", ())]
    fields = [getattr(context, name, None) for name in names if name != "__weakref__"]
    return fields, jax.config.values["jax_threefry_partitionable"]


def within_shard(aval: Aval) -> Aval:
    """A type that was traced outside the present `shard_map`, for use inside it."""
    old = getattr(aval, "sharding", None)
    new = placement.within_shard(old)
    return aval if new is old else _recent(aval).update(sharding=new)


def constant_within_shard(value: jax.Array, aval: Aval) -> jax.Array:
    """The same for a constant of that type. A `shard_map` cannot close over one on its mesh."""
    if within_shard(aval) is aval or not isinstance(value, jax.Array):
        return value
    return typed_like(jax.numpy.asarray(np.asarray(value)), aval)


def defined_at(program: "Jaxpr | ClosedJaxpr") -> str:
    """The name, file and line of the function that a jaxpr was traced from."""
    return getattr(opened(program)[0].debug_info, "func_src_info", None) or ""


def is_softmax(equation: JaxprEqn) -> bool:
    """Whether it is the custom derivative inside JAX's own `softmax` or `logsumexp`."""
    programs = inner_programs(equation) if name_of(equation) == "custom_jvp_call" else []
    name, _, file = "".join(map(defined_at, programs)).partition(" at ")
    return name in ("_logsumexp_impl", "_softmax") and file.startswith(jax.__path__[0] + os.sep)


def scan_arity(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].update(equation.invars).unpack()
    return len(constants), len(carried)


def sharding_axes(aval: Aval, dim: int | None = None) -> Axes:
    """The axes of an explicit mesh that divide a dimension, or any dimension."""
    return placement.axes_of(getattr(getattr(aval, "sharding", None), "spec", ()), dim)


def shards(aval: Aval, dim: int, but: Axes = ()) -> int:
    """Into how many shards they divide it."""
    axes = tuple(axis for axis in sharding_axes(aval, dim) if axis not in but)
    return placement.size(_recent(aval).sharding.mesh, axes) if axes else 1


def typed_like(array: jax.Array, aval: Aval) -> jax.Array:
    """Gives an array the explicit sharding and the varying axes of a type of the same rank."""
    aval = within_shard(aval)
    if any(shards(aval, dim) > 1 for dim in range(aval.ndim)):
        array = placement.reshard(array, _recent(aval).sharding)
    typed: jax.Array = placement.make_varying(array, placement.varying_axes_of(aval))
    return typed


def types_of(arrays: Sequence[object]) -> list[Aval]:
    """The types that tracing gives arrays, or descriptions of arrays."""
    return list(jax.make_jaxpr(lambda *_: ())(*arrays).in_avals)


def tangent_type(aval: Aval) -> Aval:
    """The type of an array's tangents and cotangents."""
    name = "to_tangent_aval" if hasattr(aval, "to_tangent_aval") else "at_least_vspace"
    tangent: Aval = getattr(aval, name)()
    return tangent


def reshaped_type(aval: Aval, shape: Sequence[int]) -> Aval:
    """A type with another shape of the same rank."""
    reshaped: Aval = within_shard(aval).update(shape=tuple(shape))
    return reshaped


def threefry(*words: ArrayLike) -> Sequence[jax.Array]:
    """The hash behind JAX's default generator. It maps a key and a counter of two words each."""
    primitive = importlib.import_module("jax.extend.random").threefry2x32_p
    hashed: Sequence[jax.Array] = primitive.bind(*words)
    return hashed


def poisson_by_position() -> Callable[..., jax.Array] | None:
    """JAX's sampler for the elements at the positions `counts` of a draw, where it has one."""
    draw = getattr(inspect.getmodule(jax.random.poisson), "_poisson_impl_local", None)
    return draw if draw and "counts" in inspect.signature(draw).parameters else None


@functools.cache
def allow_names_in_shard_map() -> None:
    """Old JAX has no rule by which `shard_map` checks the replication of a `checkpoint_name`."""
    if not hasattr(jax, "shard_map"):
        old = importlib.import_module("jax.experimental.shard_map")
        primitive = importlib.import_module("jax._src.ad_checkpoint").name_p
        old.register_standard_check(primitive)
        old.register_standard_rewrite(primitive)


class Mapped(NamedTuple):
    """The settings of a `shard_map`."""

    mesh: Mesh
    in_specs: Sequence[PartitionSpec]
    out_specs: Sequence[PartitionSpec]
    axes: Axes
    """The axes that it maps over."""
    is_typed: bool
    """Whether the types inside it say over which of them a value varies."""

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Mapped":
        """Reads an equation's settings."""
        params, mesh = equation.params, equation.params["mesh"]
        if "in_names" in params:
            specs = [list(map(_as_spec, params[key])) for key in ("in_names", "out_names")]
            manual = set(mesh.axis_names) - params["auto"]
        else:
            specs = [params["in_specs"], params["out_specs"]]
            manual = params.get("newly_manual_axes", params.get("manual_axes"))
        axes = tuple(axis for axis in mesh.axis_names if axis in manual)
        return cls(mesh, specs[0], specs[1], axes, params.get("check_vma", False))

    def call(
        self, function: Callable[..., Tree], in_specs: Tree, out_specs: Tree, *args: Tree
    ) -> Tree:
        """Maps another function in the same way. Old JAX cannot check loops for replication."""
        if not self.axes:
            return function(*args)
        specs = {"mesh": self.mesh, "in_specs": in_specs, "out_specs": out_specs}
        if hasattr(jax, "shard_map"):
            options = {"axis_names": set(self.axes), "check_vma": self.is_typed}
            return recent_jax.shard_map(function, **specs, **options)(*args)
        old = importlib.import_module("jax.experimental.shard_map").shard_map
        others = frozenset(self.mesh.axis_names) - set(self.axes)
        return old(function, **specs, check_rep=False, auto=others)(*args)

    def inside(self, function: Callable[[], T]) -> T:
        """Calls a function that only traces, and may need the axes for that."""
        results: list[T] = []
        jax.eval_shape(lambda: self.call(lambda: results.append(function()), (), None))
        return results[0]


def _as_spec(names: dict[int, Axes]) -> PartitionSpec:
    return PartitionSpec(*(names.get(dim) for dim in range(max(names, default=-1) + 1)))
