"""A traced program as the analysis reads it: calls inlined, and unused work removed."""

import dataclasses
import functools
import math
import pathlib
import site
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import versions

_CALLS = ("jit", "call", "closed_call", "core_call", "custom_vmap_call", "eval_jaxpr")
_NESTING = ("scan", "while", "cond", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call")
_OURS = str(pathlib.Path(__file__).parents[1])
_PACKAGE = str(pathlib.Path(__file__).parents[2])
_JAX = str(pathlib.Path(jax.__file__).parent)
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


@dataclasses.dataclass(eq=False)
class Var:
    """One array of the program, with the shape that it has for the whole batch."""

    aval: Any
    value: Any = None
    """Its value, if it is a constant."""
    source: "Eqn | None" = None
    grows: tuple[int, ...] = ()
    """The dimensions whose size follows the number of rows, where that is known."""
    is_proportional: bool = True
    """Whether they follow it without an offset."""
    resized: Callable[[Any], Any] | None = None
    """For a constant that follows the number of rows, its value for a share of them."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether it is real or complex."""
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.aval.dtype.itemsize if self.shape else 0


@dataclasses.dataclass(eq=False)
class Eqn:
    """One operation."""

    name: str
    operands: list[Var]
    results: list[Var]
    graphs: list["Graph"]
    """The programs that it runs, if it is a loop, a branch or the like."""
    traced: Any
    """JAX's own equation."""
    callers: tuple[Any, ...]
    """JAX's equations for the calls and loops around it, from the outermost on."""
    scopes: Any
    """Its names for the profiler."""
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What its rule has traced, for the next analysis of the same graph."""

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self.traced.params
        return params

    @property
    def has_effects(self) -> bool:
        return versions.has_effects(self.traced)

    @functools.cached_property
    def call(self) -> tuple[int, ...]:
        """Equal for the operations of one inlined call, and empty for those of none."""
        is_inlined = bool(self.callers) and versions.name_of(self.callers[-1]) in _CALLS
        return tuple(map(id, self.callers)) if is_inlined else ()

    def line(self) -> str:
        """The user's file and line. That is a library's only where the whole loss is."""
        frames: list[tuple[str, int]] = []
        for equation in (self.traced, *reversed(self.callers)):
            called = versions.inner_programs(equation) if equation is not self.traced else []
            if any(_JAX in versions.defined_at(each) for each in called):
                frames = []  # JAX traces its own functions once, for whoever calls them first.
            own = [each for each in versions.frames(equation) if not each[0].startswith(_JAX)]
            ends = [index for index, each in enumerate(own) if each[0].startswith(_OURS)]
            frames += [x for x in own[: min(ends, default=None)] if not x[0].startswith(_PACKAGE)]
        frames = frames or versions.frames(self.traced)  # The operation may be paxclip's own.
        hidden = (*_LIBRARIES, _OURS, "<frozen", "<string>")
        users = [each for each in frames if not each[0].startswith(hidden)]
        return "{}:{}".format(*(users or frames or [("an unknown file", 0)])[0])


@dataclasses.dataclass(eq=False)
class Graph:
    """A program."""

    inputs: list[Var]
    eqns: list[Eqn]
    outputs: list[Var]

    @classmethod
    def of(cls, program: Any, callers: tuple[Any, ...] = (), lifted: Sequence[int] = ()) -> "Graph":
        """Reads a jaxpr. The constants at the positions `lifted` become the last inputs."""
        jaxpr, values = versions.opened(program)
        constants = [Var(v.aval, x) for v, x in zip(jaxpr.constvars, values, strict=True)]
        for position in lifted:
            constants[position].value = None
        inputs: list[Var] = [Var(each.aval) for each in jaxpr.invars]
        eqns: list[Eqn] = []
        outputs = _inline(jaxpr, constants + inputs, callers, None, eqns)
        return cls(inputs + [constants[each] for each in lifted], needed(eqns, outputs), outputs)

    @classmethod
    def traced(cls, function: Callable[..., Any], inputs: Sequence[Var], within: Eqn) -> "Graph":
        """Traces a function that belongs to the operation `within`, such as its derivative."""
        with versions.as_traced(within.traced, within.scopes):
            program = jax.make_jaxpr(function)(*(each.aval for each in inputs))
        return cls.of(program, (*within.callers, within.traced))

    def rewritten(self, change: Callable[[Any], Any]) -> "Graph":
        """A copy in which `change` has replaced each type and each of JAX's equations."""
        twins: dict[Var, Var] = {}

        def variables(own: list[Var], source: Eqn | None = None) -> list[Var]:
            return [twins.setdefault(x, Var(change(x.aval), x.value, source)) for x in own]

        def graphs(tree: Any) -> Any:
            return jax.tree.map(lambda graph: graph.rewritten(change), tree)

        inputs, eqns = variables(self.inputs), []
        for eqn in self.eqns:
            fields = {"graphs": graphs(eqn.graphs), "memo": graphs(eqn.memo)}
            twin = dataclasses.replace(eqn, traced=change(eqn.traced), **fields)
            twin.operands, twin.results = variables(eqn.operands), variables(eqn.results, twin)
            eqns.append(twin)
        return Graph(inputs, eqns, variables(self.outputs))

    def walk(self) -> Iterator[Eqn]:
        """All operations, including those inside others."""
        for eqn in self.eqns:
            yield eqn
            for graph in eqn.graphs:
                yield from graph.walk()


def _inline(
    jaxpr: Any, given: list[Var], callers: tuple[Any, ...], scopes: Any, eqns: list[Eqn]
) -> list[Var]:
    """Appends the operations of `jaxpr` to `eqns`, and returns its outputs."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Var:
        return Var(atom.aval, atom.val) if versions.is_literal(atom) else known[atom]

    for traced in jaxpr.eqns:
        name, operands = versions.name_of(traced), list(map(read, traced.invars))
        own = traced.source_info.name_stack
        own, inside = own if scopes is None else scopes + own, (*callers, traced)
        if name in _CALLS:
            inner, values = versions.opened(versions.inner_programs(traced)[0])
            constants = [Var(v.aval, x) for v, x in zip(inner.constvars, values, strict=True)]
            results = _inline(inner, constants + operands, inside, own, eqns)
        else:
            programs = versions.inner_programs(traced) if name in _NESTING else []
            programs += versions.expansions(traced) if name == "call_hi_primitive" else []
            graphs = [Graph.of(each, inside) for each in programs]
            eqn = Eqn(name, operands, [], graphs, traced, callers, own)
            results = eqn.results = [Var(each.aval, source=eqn) for each in traced.outvars]
            eqns.append(eqn)
        known.update(zip(traced.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def needed(eqns: list[Eqn], outputs: list[Var]) -> list[Eqn]:
    """The operations that these outputs or a side effect depend on."""
    live, kept = set(outputs), []
    for eqn in reversed(eqns):
        if eqn.has_effects or live.intersection(eqn.results):
            live.update(eqn.operands)
            kept.append(eqn)
    return kept[::-1]
