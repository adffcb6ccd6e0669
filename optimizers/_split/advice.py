"""Why a plan saves little memory, and the line of `row_wise` that may mend it."""

import collections
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator

import jax
from jax.sharding import Mesh, PartitionSpec

from paxclip.optimizers._base import placement, versions
from paxclip.optimizers._split import peak
from paxclip.optimizers._split.graph import Eqn, Frame, Graph, Var
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.rules import RULES, elementwise
from paxclip.optimizers._split.steps import Crossing, Join

_FRAMEWORKS = re.compile("/(equinox/[_i]|flax/(core|linen/(module|transforms)|nnx/transforms))")
_DATA_AXES = ("batch", "data", "dp", "fsdp", "replica")
_MIXING = re.compile("conv_general_dilated|cum.*|dot_general|fft|reduce_.*|rev")
_FOR_MARKS = {"gather", "scatter", "scatter-add", "sort", "while"}
"""These have rules, and yet may keep rows apart where no rule shows it."""
_SLICING = ("dynamic_slice", "scan", "slice", "unstack")
_TEST = "The mark is wrong where a row reads other rows, so test it with check_accumulation."


def shared_rows(plan: Plan, batch: object = None) -> list[tuple[int, int]]:
    """The size of each cut dimension that devices share out, and the number of those devices.

    `batch` is the batch's first array. Outside `jit` it shows a sharding that its type may not.
    """
    first, rows = plan.problem.batch[0], plan.problem.rows
    aval, dim = plan.problem.types[first], plan.problem.row_dim(first)
    shared, cuts = list[tuple[int, int]](), {}
    if isinstance(sharding := getattr(batch, "sharding", None), jax.sharding.NamedSharding):
        shared.append((rows, _devices(sharding.mesh, sharding.spec, dim)))
    for step, _ in plan.body.walk():
        cuts.update({var: cut for var, cut in step.operands if cut})
        if step.eqn and step.eqn.name in ("shard_map", "sharding_constraint"):
            shared += [
                (var.shape[cuts[var].dim], _devices(mesh, spec, cuts[var].dim))
                for var, (mesh, spec) in zip(step.eqn.operands, shardings(step.eqn), strict=False)
                if var in cuts
            ]
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    # Where nothing else shows which axes of an automatic mesh have the rows, their names may.
    if mesh and not (shared or plan.layout.axes):
        axes = tuple(axis for axis in getattr(mesh, "auto_axes", ()) if axis in _DATA_AXES)
        shared.append((rows, placement.size(mesh, axes)))
    return [(rows, versions.shards(aval, dim)), *shared]


def _devices(mesh: Mesh, spec: PartitionSpec, dim: int) -> int:
    return placement.size(mesh, placement.axes_of(spec, dim))


def shardings(eqn: Eqn) -> list[tuple[Mesh, PartitionSpec]]:
    """Those that an operation gives its operands, where they name axes."""
    if eqn.name == "shard_map":
        mapped = versions.Mapped.of(eqn.traced)
        return [(mapped.mesh, spec) for spec in mapped.in_specs]
    # Old JAX has converted it for the compiler.
    sharding = getattr(eqn.params["sharding"], "_original_sharding", eqn.params["sharding"])
    return [(sharding.mesh, sharding.spec)] if hasattr(sharding, "spec") else []


def cause(plan: Plan) -> str:
    """Why arrays stay whole, as the rest of a sentence, and then what can be done."""
    problem, graph, other_axis = plan.problem, plan.traced.graph, ""
    # Only a caller that has `batch_axis` gives the dimensions.
    if set(problem.row_dims) == {0} and any(problem.types[at].ndim > 1 for at in problem.batch):
        other_axis = " If the rows are not first, as in [time, rows, features], give batch_axis=1."
    draws = (var for step, _ in plan.body.walk() for var in peak.whole_draws(step))
    if draw := next((x.source for x in draws if x.nbytes > plan.memory.whole / 4), None):
        return (
            f"a custom derivative draws numbers for all rows {_place(draw)}, as its generator "
            "cannot make a part of them. Give it a key of JAX's default generator, threefry2x32."
        )
    crossing = _first_crossing(plan)
    # The join of a result has the result's own operation for its cause.
    if crossing and (var := array_of(crossing)) in graph.outputs and crossing.eqn is var.source:
        return (
            f"the loss returns an array of shape {var.shape}. Return less, or compute what you "
            "need of it inside the loss."
        )
    if not crossing or not (eqn := crossing.eqn):
        unsplit = plan.memory.unsplit
        work = f"the work {_place(unsplit)}" if unsplit else "most of the work"
        return (
            f"{work} is on arrays that are not cut with the batch's {problem.rows} rows. "
            f"Pass all arrays with rows in the batch, with the same number of them.{other_axis}"
        )
    what = "the rows are joined for" if isinstance(crossing, Join) else "all rows are summed by"
    finding = f"{what} {eqn.name} {_place(eqn)}."
    if marks := plan.why_marks_join():
        return f"{finding} {marks}"
    call = _with_derivative(graph, eqn)
    if not call and _mixes_rows(plan, eqn):
        return (
            f"{finding} Rows read other rows there, so row_wise would be wrong: keep the work that "
            f"follows it small.{other_axis}"
        )
    names = {x.name for x in call.walk_with_derivatives()} if call else set()
    is_plain = names and names <= RULES.keys() - _FOR_MARKS
    if is_plain and (eqn.name in versions.CUSTOM_VJPS or _mixes_rows(plan, eqn)):
        return (
            f"{finding} Its custom derivative needs all rows at once, so row_wise cannot help. If "
            "it clips, or scales to int8, let it do so for each row or for each sub-batch."
        )
    finding += other_axis if eqn.name in _SLICING else ""
    return f"{finding} {_mark(plan, eqn, array_of(crossing))} {_TEST}"


def _with_derivative(graph: Graph, eqn: Eqn) -> Eqn | None:
    """The call that an operation is, or in whose derivative it lies, if that is a custom one."""
    if eqn.name not in versions.CUSTOM_VJPS and eqn in graph.walk():
        return None
    calls = (x for x in graph.walk() if x.name in versions.CUSTOM_CALLS)
    return next((call for call in calls if eqn in call.walk_with_derivatives()), None)


def _mixes_rows(plan: Plan, eqn: Eqn) -> bool:
    """Whether it computes with several rows. Sorting rows only counts them, in integers."""
    if eqn.name == "scan":
        return bool(versions.scan_arity(eqn.traced)[1])
    if eqn.name in elementwise.RULES:
        joined = {join.var for join in plan.body.joins if join.eqn is eqn}
        return sum(var in joined for var in eqn.operands) > 1
    return bool(_MIXING.fullmatch(eqn.name)) and eqn.results[0].is_float


def array_of(crossing: Crossing) -> Var:
    """The whole array that it makes."""
    if isinstance(crossing, Join):
        return crossing.var
    assert crossing.eqn
    return max(crossing.eqn.results, key=lambda var: var.nbytes)


def _first_crossing(plan: Plan) -> Crossing | None:
    """The one that keeps the most bytes whole.

    What the model has made stays whole from its first join on. The data may be cut again.
    """
    crossings = [x for x in plan.body.crossings if array_of(x).nbytes]
    of_model = [x for x in crossings if x.total.is_joined]
    suspects = [*of_model, *sorted(crossings, key=lambda x: -array_of(x).nbytes)]
    blame = collections.Counter[Crossing | None]()
    for sources, size in plan.memory.sources.items():
        blame[next((x for x in suspects if x.bit & sources), None)] += size
    return max(blame, key=blame.__getitem__, default=None)


def _frames(eqn: Eqn) -> list[Frame]:
    """Those that are the model's own. A framework's only pass a call on."""
    return [x for x in eqn.frames() if not (x.is_library and _FRAMEWORKS.search(x.file))]


def _place(eqn: Eqn) -> str:
    """Where an operation is, in the library's own function if it lies in one."""
    innermost = (frames[0] for frames in (_frames(eqn), eqn.frames()) if frames)
    if not (frame := next((x for x in innermost if x.is_library), None)):
        return f"at {eqn.line()}"
    caller = "" if eqn.line() == str(frame) else f", called from {eqn.line()}"
    return f"in {_name(frame.code) or frame.code.co_name} at {frame}{caller}"


def _mark(plan: Plan, eqn: Eqn, array: Var) -> str:
    """A sentence with the line that marks the innermost fitting function around an operation."""
    frames, codes = _frames(eqn), functools.cache(Eqn.codes)
    calls = list(itertools.zip_longest(frames, frames[1:]))
    # What the user has mapped is row-wise as a whole, and the parts of a solver need not be.
    if any("vmap" in str(x.source_info.name_stack) for x in (*eqn.callers, eqn.traced)):
        calls.sort(key=lambda call: call[0].is_library)
    slots = [slot for step, _ in plan.body.walk() for slot in step.operands]
    dims = {var: cut.dim for var, cut in slots if cut}

    def has_batch_s_rows(var: Var) -> bool:
        usual = plan.problem.row_dim(plan.problem.batch[0])
        return var.shape[:1] == (plan.problem.rows,) and dims.get(var, usual) == 0

    def returned(code: types.CodeType, has_rows: Callable[[Var], bool]) -> list[Var]:
        """Its results with the rows that it takes, unless another is as large as the joined."""
        border = list(_border(plan.traced.graph, lambda x: id(code) in codes(x)))
        rows = {var.shape[:1] for var, leaves in border if not leaves and has_rows(var)}
        results = [var for var, leaves in border if leaves]
        # One that returns the order of a sort leaves it to its caller to undo that.
        kept = [x for x in results if x.shape[:1] in rows and (x.is_float or eqn.name != "sort")]
        return kept if all(x in kept or x.size < array.size for x in results) else []

    # Between two functions of tokens, the tokens may stand in another order than the rows.
    for has_rows in (has_batch_s_rows, lambda var: dims.get(var) == 0):
        for frame, caller in calls:
            if (line := _line(frame, caller)) and (results := returned(frame.code, has_rows)):
                return (
                    f"If {frame.code.co_name} treats each of the {results[0].shape[0]} rows along "
                    f"its first dimension by itself, {line}."
                )
    return (
        "If that code treats each row by itself, move it into a function that takes and returns "
        "arrays with the rows first, and write `@optimizers.row_wise` above that."
    )


def _border(graph: Graph, is_inside: Callable[[Eqn], bool]) -> Iterator[tuple[Var, bool]]:
    """The arrays that enter or leave a function's calls, each with whether it leaves."""
    readers = [(eqn.operands, is_inside(eqn)) for eqn in graph.eqns] + [(graph.outputs, False)]
    for variables, reads_inside in readers:
        for var in variables:
            if (leaves := bool(var.source and is_inside(var.source))) != reads_inside:
                yield var, leaves
    for eqn in graph.eqns:
        for inner in () if is_inside(eqn) else eqn.graphs:
            yield from _border(inner, is_inside)


def _line(frame: Frame, caller: Frame | None) -> str | None:
    """What the user writes to mark a function, if they can reach the name by which it is called."""
    code = frame.code
    if not frame.is_library:
        place = f"{frame.file}:{code.co_firstlineno}"
        if code.co_name == "<lambda>":
            return f"wrap it in `optimizers.row_wise` at {place}"
        is_named = code.co_name.isidentifier()
        return f"write `@optimizers.row_wise` above it at {place}" if is_named else None
    if not (name := _name(code)):
        return None
    is_method = not name.endswith(f"{getattr(_module(code), '__name__', '')}.{code.co_name}")
    if is_method or (caller and caller.file == frame.file):
        return f"write `{name} = optimizers.row_wise({name})` before you build the model"
    if caller and not caller.is_library:
        return f"call `optimizers.row_wise({name})` in its place at {caller}"
    return None


@functools.lru_cache(maxsize=64)
def _module(code: types.CodeType) -> types.ModuleType | None:
    # Reading an attribute would make a lazy module import itself.
    modules = [x for x in list(sys.modules.values()) if type(x) is types.ModuleType]
    return next((x for x in modules if vars(x).get("__file__") == code.co_filename), None)


def _name(code: types.CodeType) -> str | None:
    """The full name of a module's function or of a plain method. A closure has none."""
    if not (module := _module(code)):
        return None
    classes = [x for x in vars(module).values() if issubclass(type(x), type)]
    owners = {f"{x.__module__}.{x.__qualname__}": x for x in classes} | {module.__name__: module}
    for name, owner in owners.items():
        function = vars(owner).get(code.co_name)
        if not callable(function) or isinstance(function, staticmethod):
            continue
        if getattr(inspect.unwrap(function), "__code__", None) is code:
            return f"{name}.{code.co_name}"
    return None
