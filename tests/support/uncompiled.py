"""Running a function one primitive at a time, with its loops in Python.

Small programs take far longer to compile than to run, and all of them share the primitives' code.
"""

import jax
import numpy as np

from paxclip.optimizers._base import versions


def call(function, *args):
    """Traces the function as `jit` would, and returns its results as NumPy's arrays."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    with np.errstate(all="ignore"):
        leaves = _evaluate(program, jax.tree.leaves(args))
    return jax.tree.structure(shapes).unflatten(map(np.asarray, leaves))


def _evaluate(program, args):
    jaxpr, constants = versions.opened(program)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atom):
        return np.asarray(atom.val, atom.aval.dtype) if versions.is_literal(atom) else known[atom]

    for eqn in jaxpr.eqns:
        name, xs = versions.name_of(eqn), list(map(read, eqn.invars))
        if name in _CONTROL:
            results = _CONTROL[name](eqn, xs)
        elif name in _NUMPY:
            results = [np.asarray(_NUMPY[name](*xs, **eqn.params), eqn.outvars[0].aval.dtype)]
        elif name != "reduce" and (programs := versions.inner_programs(eqn)):
            results = _evaluate(programs[0], xs)
        else:
            results = list(map(np.asarray, versions.bind(eqn, xs, {})))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _cond(eqn, xs):
    return _evaluate(eqn.params["branches"][int(xs[0])], xs[1:])


def _scan(eqn, xs):
    fixed, carried = versions.scan_arity(eqn)
    carry = xs[fixed : fixed + carried]
    stacks = [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[carried:]]
    for turn in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        sliced = [x[turn] for x in xs[fixed + carried :]]
        outputs = _evaluate(eqn.params["jaxpr"], [*xs[:fixed], *carry, *sliced])
        carry = outputs[:carried]
        for stack, output in zip(stacks, outputs[carried:], strict=True):
            stack[turn] = output
    return [*carry, *stacks]


def _while(eqn, xs):
    tested = eqn.params["cond_nconsts"]
    first = tested + eqn.params["body_nconsts"]
    carry = xs[first:]
    while np.any(goes_on := _evaluate(eqn.params["cond_jaxpr"], xs[:tested] + carry)[0]):
        new = _evaluate(eqn.params["body_jaxpr"], xs[tested:first] + carry)
        carry = [np.where(goes_on.T, x.T, old.T).T for x, old in zip(new, carry, strict=True)]
    return carry


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, np.shape(x), strict=True))
    return np.broadcast_to(np.reshape(x, [sizes.get(dim, 1) for dim in range(len(shape))]), shape)


_CONTROL = {"cond": _cond, "scan": _scan, "while": _while}
# These are most of a program, in many shapes.
_NUMPY = {
    "add": np.add,
    "add_any": np.add,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda x, **_: x,
    "cos": lambda x, **_: np.cos(x),
    "mul": lambda x, y, **_: x * y,
    "neg": np.negative,
    "reduce_sum": lambda x, axes, **_: np.sum(x, tuple(axes)),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "select_n": lambda which, *cases: np.choose(which, cases),
    "sin": lambda x, **_: np.sin(x),
    "squeeze": lambda x, dimensions: np.squeeze(x, tuple(dimensions)),
    "stop_gradient": lambda x: x,
    "sub": np.subtract,
    "transpose": lambda x, permutation: np.transpose(x, permutation),
}
