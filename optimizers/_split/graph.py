"""A traced program as the analysis reads it: calls inlined, and unused work removed."""

import dataclasses
import enum
import functools
import importlib.util
import itertools
import math
import numbers
import os
import pathlib
import site
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.source_info_util import NameStack

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._base.versions import Aval, ClosedJaxpr, Jaxpr, JaxprEqn

ROW_WISE = "row_wise"
"""The scope that `row_wise` opens, and the name of the operation that stands for such a call."""
TIES = "paxclip_ties"
"""The scope of a maximum that `ties.py` has wrapped. Tiles read it as the plain operation."""
_CALLS = ("jit", "call", "closed_call", "core_call", "custom_vmap_call", "eval_jaxpr", "remat_opt")
_NESTING = """compute_on cond custom_jvp_call custom_linear_solve custom_vjp_call remat2 scan
    shard_map while xla_metadata_call""".split()
_OURS = str(pathlib.Path(__file__).parents[1])
_MARK = str(pathlib.Path(_OURS, "_api", "row_wise.py"))
_PACKAGE = str(pathlib.Path(__file__).parents[2])
_JAX = f"{pathlib.Path(jax.__file__).parent}{os.sep}"  # Other libraries' names start with "jax".
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# Pax's main branch runs from checkouts.
_PAX = [spec for spec in map(importlib.util.find_spec, ("paxml", "praxis")) if spec]
_LIBRARIES = (*_INSTALLED, *(f"{x}/" for pax in _PAX for x in pax.submodule_search_locations or ()))


class Role(enum.Enum):
    """How the name starts that `row_wise` gives an array."""

    ARGUMENT = "row_wise argument"
    """It has rows if it follows their number."""
    ROWS = "row_wise rows"
    """The same, for one that `batch_argnums` names."""
    RESULT = "row_wise result"


class Frame(NamedTuple):
    """A line of a Python function."""

    file: str
    line: int
    code: types.CodeType

    @property
    def is_library(self) -> bool:
        return self.file.startswith((*_LIBRARIES, "<frozen", "<string>"))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclasses.dataclass(eq=False)
class Var:
    """One array, with the shape that it has for the whole batch. Tokens and `Ref`s pass for one."""

    aval: Aval
    value: Any = None
    """Its value, if it is a constant."""
    source: "Eqn | None" = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether it has a derivative."""
        return self.is_of(jnp.inexact) or self.is_fm32

    @functools.cached_property
    def is_fm32(self) -> bool:
        """Whether it has Flax's dtype for FP8 scales, whose sum is the maximum."""
        return self.is_of(jax.dtypes.extended) and not self.is_of(jax.dtypes.prng_key)

    def is_of(self, kind: type) -> bool:
        """Whether its dtype is of a kind, such as `jnp.integer`. A token has none."""
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, kind)

    @property
    def is_concrete(self) -> bool:
        """Whether it is a constant whose numbers are known now."""
        is_opaque = trees.is_traced(self.value) or self.is_of(jax.dtypes.extended)
        return self.value is not None and not is_opaque

    @property
    def is_zero(self) -> bool:
        """Whether it is known to add nothing to a sum. In `fm32` that is minus infinity."""
        if self.is_fm32 and self.source and len(self.source.operands) == 1:
            (x,) = self.source.operands
            return x.is_zero if x.is_fm32 else x.is_concrete and bool(np.all(x.value == -np.inf))
        return self.is_concrete and not np.asarray(self.value).any()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """`fm32` does not say that it holds float32."""
        return int(getattr(self.aval.dtype, "itemsize", 4))

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize if self.shape else 0


# pytest and debuggers print arguments, and the fields lead along every path to the inputs.
@dataclasses.dataclass(eq=False, repr=False)
class Eqn:
    """One operation."""

    name: str
    operands: list[Var]
    results: list[Var]
    graphs: list["Graph"]
    """The programs that it runs, if it is a loop, a branch or the like."""
    traced: JaxprEqn
    """JAX's own equation."""
    callers: tuple[JaxprEqn, ...]
    """JAX's equations for the calls and loops around it, from the outermost on."""
    scopes: NameStack
    """Its names for the profiler."""
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What its rule has traced, for the next analysis of the same graph."""

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self.traced.params
        return params

    @property
    def arrays(self) -> list[Var]:
        return [*self.operands, *self.results]

    @property
    def has_effects(self) -> bool:
        return versions.has_effects(self.traced)

    @property
    def named_axes(self) -> set[str]:
        """Those over which it exchanges arrays."""
        named = jax.tree.leaves([self.params.get(key) for key in ("axes", "axis_name")])
        return {x for x in named if not isinstance(x, numbers.Integral) and self.name != "pvary"}

    @property
    def is_in_shard(self) -> bool:
        """Whether the program has a `shard_map` around it."""
        return any(versions.name_of(caller) == "shard_map" for caller in self.callers)

    @property
    def uses_reference(self) -> bool:
        """Whether it reads or writes a `Ref`, whose contents no variable shows."""
        return any(hasattr(var.aval, "inner_aval") for var in self.operands)

    @functools.cached_property
    def call(self) -> tuple[int, ...]:
        """Equal for the operations of one inlined call, and empty for those of none."""
        is_inlined = bool(self.callers) and versions.name_of(self.callers[-1]) in _CALLS
        return tuple(map(id, self.callers)) if is_inlined else ()

    def walk(self) -> Iterator["Eqn"]:
        """It, and all operations inside it."""
        yield self
        for graph in self.graphs:
            yield from graph.walk()

    def walk_with_derivatives(self) -> Iterator["Eqn"]:
        """Also those of the custom derivatives that have been traced."""
        yield self
        for graph in (*jax.tree.leaves(self.memo), *self.graphs):
            yield from graph.walk_with_derivatives()

    def inputs_by_operand(self, number: int) -> dict[int, Var]:
        """The inputs of one of its graphs, by the positions of the operands."""
        counts = versions.constant_counts(self.traced)
        constants = range(sum(counts[:number]), sum(counts[: number + 1]))
        positions = [*constants, *range(sum(counts), len(self.operands))]
        return dict(zip(reversed(positions), reversed(self.graphs[number].inputs), strict=False))

    def calls(self) -> Iterator[tuple["Graph", dict[Var, Var]]]:
        """Each of its graphs, with the operand behind each input."""
        for number, graph in enumerate(self.graphs):
            inputs = self.inputs_by_operand(number).items()
            yield graph, {var: self.operands[at] for at, var in inputs}

    def frames(self) -> list[Frame]:
        """The calls that led to it from within the loss, from the innermost on, less JAX's."""
        frames = []
        for equation in self._own_equations():
            for frame in _frames(equation):
                if frame.file.startswith(_OURS) and frame.file != _MARK:
                    break
                if not frame.file.startswith((_JAX, _PACKAGE)):
                    frames.append(frame)
        return list(dict.fromkeys(frames))

    def codes(self) -> set[int]:
        """The identities of the code of all calls that led to it. It is quicker than `frames`."""
        stacks = [equation.source_info.traceback for equation in self._own_equations()]
        return {id(code) for stack in stacks if stack for code in stack.raw_frames()[0]}

    def _own_equations(self) -> list[JaxprEqn]:
        """Its own and its callers'. JAX traces its own functions once, for their first caller."""
        equations = [*self.callers, self.traced]
        for at, caller in enumerate(self.callers):
            if any(_JAX in versions.defined_at(x) for x in versions.inner_programs(caller)):
                return equations[at::-1]
        return equations[::-1]

    def line(self) -> str:
        """The user's file and line. That is a library's only where the whole loss is."""
        frames = sorted(self.frames(), key=lambda frame: frame.is_library)
        # The operation may be paxclip's own.
        return str(next(iter(frames or _frames(self.traced)), "an unknown file:0"))


@dataclasses.dataclass(eq=False)
class Graph:
    """A program."""

    inputs: list[Var]
    eqns: list[Eqn]
    outputs: list[Var]

    @classmethod
    def of(
        cls,
        program: "Jaxpr | ClosedJaxpr",
        callers: tuple[JaxprEqn, ...] = (),
        lifted: Sequence[int] = (),
    ) -> "Graph":
        """Reads a jaxpr. The constants at the positions `lifted` become the last inputs."""
        jaxpr, constants = _opened(program)
        # A graph may be kept. While JAX's 32-bit copy of a wider array lives, every trace takes it
        # for that array, even after a write in place.
        for var in constants:
            var.value = var.value.copy() if isinstance(var.value, np.ndarray) else var.value
        for position in lifted:
            constants[position].value = None
        inputs = [Var(cast(Aval, var.aval)) for var in jaxpr.invars]
        eqns, outputs = _inlined(jaxpr, constants + inputs, callers, NameStack())
        return cls(inputs + [constants[at] for at in lifted], _nested(eqns, outputs, 1), outputs)

    @classmethod
    def traced(cls, function: Callable[..., object], inputs: Sequence[Var], within: Eqn) -> "Graph":
        """Traces a function that belongs to the operation `within`, such as its derivative."""
        with versions.as_traced(within.traced, within.scopes):
            program = jax.make_jaxpr(function)(*(var.aval for var in inputs))
        return cls.of(program, (*within.callers, within.traced))

    def walk(self) -> Iterator[Eqn]:
        """All operations, including those inside others."""
        return (inner for eqn in self.eqns for inner in eqn.walk())

    def walk_with_derivatives(self) -> Iterator[Eqn]:
        return (inner for eqn in self.eqns for inner in eqn.walk_with_derivatives())


def needed(eqns: Sequence[Eqn], outputs: Iterable[Var], *, effects: bool = True) -> list[Eqn]:
    """The operations that these outputs depend on, and any side `effects`."""
    live, kept = set(outputs), []
    for eqn in reversed(eqns):
        if (effects and eqn.has_effects) or live.intersection(eqn.results):
            live.difference_update(eqn.results)
            live.update(eqn.operands)
            kept.append(eqn)
    return kept[::-1]


def _frames(equation: JaxprEqn) -> list[Frame]:
    """Each call that led to an equation, from the innermost on."""
    stack = equation.source_info.traceback
    calls = zip(stack.frames, stack.raw_frames()[0], strict=True) if stack else ()
    return [Frame(frame.file_name, frame.line_num, code) for frame, code in calls]


def _opened(program: "Jaxpr | ClosedJaxpr") -> tuple[Jaxpr, list[Var]]:
    """A jaxpr, and its constants."""
    jaxpr, values = versions.opened(program)
    return jaxpr, [
        Var(cast(Aval, var.aval), x) for var, x in zip(jaxpr.constvars, values, strict=True)
    ]


def _inlined(
    jaxpr: Jaxpr, given: list[Var], callers: tuple[JaxprEqn, ...], outer_scopes: NameStack
) -> tuple[list[Eqn], list[Var]]:
    """The operations of a jaxpr and of the functions that it calls, and its outputs."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    eqns: list[Eqn] = []

    def read(atom: Any) -> Var:
        return Var(atom.aval, atom.val) if versions.is_literal(atom) else known[atom]

    for traced in jaxpr.eqns:
        name, operands = versions.name_of(traced), list(map(read, traced.invars))
        scopes, inside = outer_scopes + traced.source_info.name_stack, (*callers, traced)
        is_wrapped = name == "custom_jvp_call" and any(x.name == TIES for x in scopes.stack)
        if name in _CALLS or is_wrapped:
            called, constants = _opened(versions.inner_programs(traced)[0])
            inner, results = _inlined(called, constants + operands, inside, scopes)
            eqns += inner
        else:
            programs = versions.inner_programs(traced) if name in _NESTING else []
            programs += versions.expansions(traced) if name == "call_hi_primitive" else []
            graphs = [Graph.of(program, inside) for program in programs]
            eqn = Eqn(name, operands, [], graphs, traced, callers, scopes)
            results = eqn.results = [
                Var(cast(Aval, var.aval), source=eqn) for var in traced.outvars
            ]
            eqns.append(eqn)
        known.update(zip(traced.outvars, results, strict=True))
    return eqns, list(map(read, jaxpr.outvars))


def _depth(eqn: Eqn) -> int:
    """How many calls of marked functions an operation is in."""
    return [scope.name for scope in eqn.scopes.stack].count(ROW_WISE)


def _role(eqn: Eqn, depth: int) -> Role | None:
    """That of the array which `eqn` names, if a marked call of this depth has left it."""
    if eqn.name != "name" or _depth(eqn) != depth:
        return None
    return next((role for role in Role if eqn.params["name"].startswith(role.value)), None)


def _runs(eqns: list[Eqn], depth: int) -> list[list[Eqn]]:
    """Divides operations into the marked calls of this depth, and the stretches between them.

    A call names its arguments, works, and names its results. The next one starts over.
    """
    stages = {Role.ARGUMENT: 0, Role.ROWS: 0, None: 1, Role.RESULT: 2}
    runs: list[list[Eqn]] = []
    for _, stretch in itertools.groupby(eqns, lambda eqn: _depth(eqn) >= depth):
        before = len(stages)
        for eqn in stretch:
            if (stage := stages[_role(eqn, depth)]) < before:
                runs.append([])
            runs[-1].append(eqn)
            before = stage
    return runs


def _nested(eqns: list[Eqn], outputs: list[Var], depth: int) -> list[Eqn]:
    """The needed operations, with one in place of each marked call of this depth."""
    live, kept = set(outputs), []
    for run in reversed(_runs(eqns, depth)):
        kept.append(needed([_call(run, live, depth)] if _depth(run[0]) >= depth else run, live))
        live.update(var for eqn in kept[-1] for var in eqn.operands)
    return [eqn for run in reversed(kept) for eqn in run]


def _call(run: list[Eqn], live: set[Var], depth: int) -> Eqn:
    """Makes one operation of a marked call, of which later operations read what is `live`.

    Its parameters `arguments` and `returned` have the names of its operands and results. Those of
    a closure, and what the function writes to its state, have the name "".
    """
    work = needed([eqn for eqn in run if not _role(eqn, depth)], live)
    read = live.union(*(eqn.operands for eqn in work))
    arguments: dict[Var, str] = {}
    returned: dict[Var, str] = {}
    outer: dict[Var, Var] = {}
    for eqn in run:
        if _role(eqn, depth) is Role.RESULT:
            returned.setdefault(eqn.operands[0], eqn.params["name"])
        elif _role(eqn, depth):
            var = eqn.results[0] if eqn.results[0] in read else eqn.operands[0]
            arguments.setdefault(var, eqn.params["name"])
            outer[eqn.results[0]] = eqn.operands[0]

    inputs: dict[Var, Var] = {}
    made: dict[Var, Var] = {}

    def inner(var: Var) -> Var:
        if var.value is not None:
            return var
        return made.get(var) or inputs.setdefault(var, Var(var.aval))

    eqns = []
    for eqn in work:
        eqns.append(dataclasses.replace(eqn, operands=list(map(inner, eqn.operands))))
        eqns[-1].results = [Var(var.aval, source=eqns[-1]) for var in eqn.results]
        made.update(zip(eqn.results, eqns[-1].results, strict=True))
    results = [var for var in (*outer, *made) if var in live]
    outputs = list(map(inner, results))
    graph = Graph(list(inputs.values()), _nested(eqns, outputs, depth + 1), outputs)
    params = {
        "arguments": tuple(arguments.get(var, "") for var in inputs),
        "returned": tuple(returned.get(var, "") for var in results),
    }
    effects = {effect for eqn in work for effect in eqn.traced.effects}
    traced = run[0].traced.replace(params=params, effects=effects)
    operands = [outer.get(var, var) for var in inputs]
    call = Eqn(ROW_WISE, operands, results, [graph], traced, run[0].callers, NameStack())
    for var in results:
        var.source = call
    return call
