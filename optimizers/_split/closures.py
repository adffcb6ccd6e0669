"""Custom derivatives whose rules close over traced values, as gradient reversal does its strength.

JAX calls a rule when it differentiates, which a split loss does after its trace has ended. So a
loss that has such a rule is traced again, and this time each rule is traced where its function is
called. What it closes over becomes an argument, which JAX passes through loops and calls.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
from jax.tree_util import Partial

from paxclip.optimizers._base import trees, versions
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split.graph import Eqn, Graph
from paxclip.optimizers._split.rules import derivatives

_Function = Callable[[Arrays], Tree]
_Custom: TypeAlias = "jax.custom_jvp[Tree] | jax.custom_vjp[Tree]"
_ORDERS = contextvars.ContextVar("orders", default=0)
"""To which order rules are still closed. It has a limit, as one may call its own function."""
_REPLACING = threading.RLock()


def are_open(graph: Graph) -> bool:
    """Whether a rule in it may close over a traced value."""
    calls = {id(eqn.traced): eqn for eqn in graph.walk() if eqn.name in derivatives.RULES}
    return any(_is_open(eqn) for eqn in calls.values() if not versions.is_softmax(eqn.traced))


def _is_open(eqn: Eqn) -> bool:
    if not (halves := derivatives.halves(eqn)):
        return any(var.is_float for var in eqn.operands)
    read = [var for graph in halves for inner in graph.walk() for var in inner.operands]
    returned = [var for graph in halves for var in graph.outputs]
    return any(trees.is_traced(var.value) for var in read + returned)


@contextlib.contextmanager
def closing() -> Iterator[None]:
    """In this block and thread, custom derivatives take what they close over as arguments.

    JAX has no hook for their calls that reaches into the bodies of loops, so this replaces them.
    """
    with _REPLACING, _orders(3), contextlib.ExitStack() as stack:
        for kind in (jax.custom_jvp, jax.custom_vjp):
            call = vars(kind)["__call__"]
            stack.callback(setattr, kind, "__call__", call)
            setattr(kind, "__call__", functools.partialmethod(_call, call))  # noqa: B010
        yield


@contextlib.contextmanager
def _orders(count: int) -> Iterator[None]:
    token = _ORDERS.set(count)
    try:
        yield
    finally:
        _ORDERS.reset(token)


def _traced(function: Callable[..., Tree], *args: Tree) -> tuple[Partial, Tree]:
    """The function as a tree of the traced values that it closes over, and its results' types."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    (jaxpr, constants), structure = versions.opened(program), jax.tree.structure(shapes)
    concrete = [None if trees.is_traced(x) else x for x in constants]

    def run(closure: Arrays, *args: Tree) -> Tree:
        given = iter(closure)
        values = [next(given) if x is None else x for x in concrete]
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(args)))

    closure = list(filter(trees.is_traced, constants))
    return Partial(run, closure), structure.unflatten(program.out_avals)


def _call(custom: _Custom, call: Callable[..., Tree], /, *args: Tree, **kwargs: Tree) -> Tree:
    """Stands in for `call`, which is JAX's own method."""
    as_written = functools.partial(call, custom)
    static = {at: args[at] for at in custom.nondiff_argnums if at < len(args)}
    leaves, structure = jax.tree.flatten(
        ([None if at in static else arg for at, arg in enumerate(args)], kwargs)
    )
    moving = [at for at, x in enumerate(leaves) if trees.is_traced(x) and trees.is_gradient(x)]
    if not _ORDERS.get() or not moving:
        return as_written(*args, **kwargs)

    def on(function: Callable[..., Tree], xs: Arrays) -> Tree:
        moved = dict(zip(moving, xs, strict=True))
        given, keywords = structure.unflatten([moved.get(*x) for x in enumerate(leaves)])
        return function(*(static.get(*x) for x in enumerate(given)), **keywords)

    close = _with_jvp if isinstance(custom, jax.custom_jvp) else _with_vjp
    xs = [leaves[at] for at in moving]
    plain, with_rule = functools.partial(on, custom.fun), functools.partial(on, as_written)
    try:
        with _orders(_ORDERS.get() - 1):
            closed, rules = close(plain, with_rule, xs)
    except Exception:  # The user's rule raises it again, if it is ever differentiated.
        return as_written(*args, **kwargs)
    if set(map(id, jax.tree.leaves(rules))) <= set(map(id, leaves)):
        return as_written(*args, **kwargs)
    return call(closed, xs, rules)


def _with_jvp(plain: _Function, custom: _Function, xs: Arrays) -> tuple[_Custom, Tree]:
    """Returns a function of `xs` and of its own rule, and that rule."""
    rule, _ = _traced(lambda xs, tangents: jax.jvp(custom, [xs], [tangents]), xs, xs)
    function = jax.custom_jvp(lambda xs, _: plain(xs))
    function.defjvp(lambda primals, tangents: primals[1](primals[0], tangents[0]))
    return function, rule


def _with_vjp(plain: _Function, custom: _Function, xs: Arrays) -> tuple[_Custom, Tree]:
    """The same for a reverse derivative, which has two rules."""
    first, (results, pullback) = _traced(functools.partial(jax.vjp, custom), xs)
    cotangents = jax.tree.map(versions.tangent_type, results)
    second, _ = _traced(lambda back, cotangents: back(cotangents), pullback, cotangents)

    def forward(xs: Arrays, rules: tuple[Partial, Partial]) -> Tree:
        results, pullback = rules[0](xs)
        return results, (rules[1], jax.tree.leaves(pullback))

    def backward(saved: tuple[Partial, Arrays], cotangents: Tree) -> Tree:
        rule, residuals = saved
        return *rule(residuals, cotangents), None

    function = jax.custom_vjp(lambda xs, _: plain(xs))
    function.defvjp(forward, backward)
    return function, (first, second)
