"""Comparing an accumulated gradient with the big batch's, and explaining a difference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from paxclip.optimizers._api.arguments import is_array
from paxclip.optimizers._api.grad_fn import GradFn, WindowResult
from paxclip.optimizers._api.losses import LossCall
from paxclip.optimizers._api.value_and_grad import accumulate_value_and_grad
from paxclip.optimizers._base import flags, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards.protocol import Guard, Sample
from paxclip.optimizers._split.graph import Graph
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._split.rules.remat import ON_TRUST
from paxclip.optimizers._split.sizes import dropping, means
from paxclip.optimizers._window import whole_loss

Vector = npt.NDArray[np.inexact[Any]]
_TOLERANCE = 1e-5
# bfloat16 has 8 bits, and a gradient is rounded several times on its way.
_HALF_TOLERANCE = 2e-2
_EXACT = "leave exact=False out"
_Finding = tuple[str, str, str]
"""The `cause`, the `why` and the `remedy` of an `AccumulationCheck`."""
_OF_DROPPING = (
    "dropping",
    "without a sub-batch, the gradient is not that of the batch without its rows",
    "remove any row_wise whose function counts its rows, or give on_anomaly='skip_window'",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccumulationCheck:
    """The result of `check_accumulation`. Printing it gives a sentence or two.

    Attributes:
        matches: Whether the accumulated gradient is the big batch's, to within `tolerance`.
        distance: The norm of their difference, as a share of the big batch's gradient norm.
        dropped_distance: The same with one sub-batch dropped, from the batch without its rows. It
            is `None` where none can be dropped, where fewer rows would draw other random numbers,
            and under `exact=False`.
        tolerance: 1e-5, or 0.02 for a loss that computes in half precision.
        cause: `None` for a match. Otherwise it is `"anomaly"`, `"randomness"`, `"mixed examples"`,
            `"dropping"` or `"rounding"`. Under `exact=False` it may also be `"split groups"`,
            `"wrong weight"`, `"summed loss"`, `"several terms"` or `"moving state"`.
        why: What the loss's plan shows, with the file and line.
        remedy: What to do about it.
    """

    matches: bool
    distance: float
    dropped_distance: float | None = None
    tolerance: float
    cause: str | None = None
    why: str | None = None
    remedy: str | None = None

    def __str__(self) -> str:
        off = f"The gradient is {self.distance:.1e} of its norm from the big batch's"
        if self.dropped_distance is not None:
            off += f", and {self.dropped_distance:.1e} with a sub-batch dropped"
        if self.matches:
            return f"{off}, which is a match: rounding allows {self.tolerance:.0e}."
        return f"{off}. Cause, {self.cause}: {self.why}. Remedy: {self.remedy}."


class _Rejecting(Guard):
    """Rejects the sub-batch whose number its state holds. They count from 1."""

    name = "rejecting"
    needs_window_norms = False

    def init(self) -> Record:
        return {"_number": jnp.zeros((), jnp.int32)}

    def reject_sub_batch(self, state: Record, sample: Sample) -> jax.Array:
        return jnp.equal(sample.sub_batches, state["_number"])


@flags.standard()
def check_accumulation(
    loss_fn: Callable[..., Tree],
    params: Tree,
    batch: Tree,
    *unsplit: Tree,
    num_sub_batches: int,
    batch_axis: Tree = 0,
    exact: bool = True,
    max_passes: int = 4,
    group_size: int = 1,
    wrt: Tree = None,
    key: jax.Array | None = None,
    mutable: Tree = None,
    **keywords: Tree,
) -> AccumulationCheck:
    """Tells whether accumulation gives the big batch's gradient, and if it does not, why.

    >>> def loss_fn(w, x):
    ...     return jnp.sum(w * x)
    >>> check_accumulation(loss_fn, 1.0, jnp.arange(4.0), num_sub_batches=2).matches
    True
    >>> check_accumulation(loss_fn, 1.0, jnp.arange(4.0), num_sub_batches=2, exact=False).cause
    'summed loss'

    It also drops a sub-batch, and compares with the batch without its rows. This runs the whole
    batch at once, in float32 and on one device, so use a small model or a small batch. Its rows
    should vary, and be padded unevenly. To check a loss for `accumulate`, which sees only
    gradients, give `exact=False`.

    Args:
        loss_fn: As in `accumulate_value_and_grad`.
        params: The weights, or a model. It is left as it is.
        batch: The whole batch.
        *unsplit: Further arguments for `loss_fn`.
        num_sub_batches: As in `accumulate_value_and_grad`.
        batch_axis: As in `accumulate_value_and_grad`.
        exact: As in `accumulate_value_and_grad`.
        max_passes: As in `accumulate_value_and_grad`.
        group_size: As in `accumulate_value_and_grad`.
        wrt: As in `accumulate_value_and_grad`.
        key: A random key, if `loss_fn` takes one.
        mutable: The mutable state, if `loss_fn` takes one.
        **keywords: Further keywords for `loss_fn`.

    Returns:
        An `AccumulationCheck`.

    Raises:
        ValueError: The big batch's gradient is zero or not finite, so that there is nothing to
            compare. The errors of `accumulate_value_and_grad` are raised here too.
    """
    grad_fn = accumulate_value_and_grad(
        loss_fn,
        num_sub_batches=num_sub_batches,
        batch_axis=batch_axis,
        exact=exact,
        max_passes=max_passes,
        group_size=group_size,
        wrt=wrt,
        guard=_Rejecting(),
    )
    params, args, keywords, mutable = jax.tree.map(
        _on_host, (params, (batch, *unsplit), keywords, mutable)
    )
    given = grad_fn.call(params, args, keywords, key, mutable)
    loss = grad_fn.with_batch(given)
    with jax.default_matmul_precision("float32"):
        whole, tolerance = _big_batch(loss)
        if not (np.isfinite(whole).all() and whole.any()):
            raise ValueError(
                f"The big batch's gradient has the norm {np.linalg.norm(whole)}, so there is "
                "nothing to compare: give other weights, or a batch without bad rows."
            )

        @jax.jit
        def run(weights: Tree, rows: list[jax.Array], rejected: int) -> WindowResult:
            state = grad_fn.init(params)
            state.stages[_Rejecting.name]["_number"] += rejected
            return grad_fn.window(loss.with_weights(weights).with_rows(rows), state)

        result, dropped = run(loss.weights, loss.rows, 0), None
        distance = _distance(_vector(result.grads), whole)
        if exact and distance <= tolerance and (rest := _without_first(grad_fn, loss)) is not None:
            dropped = _distance(_vector(run(loss.weights, loss.rows, 1).grads), rest)
    check = AccumulationCheck(
        matches=max(distance, dropped or 0) <= tolerance,
        distance=distance,
        dropped_distance=dropped,
        tolerance=tolerance,
    )
    if check.matches:
        return check
    anomalies = grad_fn.loop.accumulator.rules.ledger(result.state).anomalies
    if dropped is not None:
        cause, why, remedy = _OF_DROPPING
    elif counts := ", ".join(f"{cause}: {n}" for cause, n in anomalies.items() if n):
        cause, why = "anomaly", f"the big batch is finite, but sub-batches are not ({counts})"
        remedy = "give a sub-batch of padding the weight 0, and keep divisors from reaching 0"
    else:
        loss = dataclasses.replace(grad_fn, exact=True).with_batch(given)
        plan = loss.whole(grad_fn.loop, grad_fn.overwritten).plan()
        cause, why, remedy = (
            _of_split_loss(plan) if exact else _of_mean(plan, has_state=bool(loss.state))
        )
    return dataclasses.replace(check, cause=cause, why=why, remedy=remedy)


def _big_batch(loss: LossCall) -> tuple[Vector, float]:
    """Returns the gradient as one vector, and how large a distance rounding can explain."""
    weights = loss.weights

    @jax.jit
    def forward(leaves: list[jax.Array], rows: list[jax.Array]) -> Tree:
        return (
            loss.with_weights(trees.with_gradients(weights, leaves)).with_rows(rows).outputs().loss
        )

    value, backward = jax.vjp(lambda leaves: forward(leaves, loss.rows), trees.gradients(weights))
    # Only the way back to the weights counts. A mask in half precision rounds nothing.
    results = [x for eqn in Graph.of(jax.make_jaxpr(backward)(value)).walk() for x in eqn.results]
    is_half = any(var.is_float and var.itemsize < 4 for var in results)
    grads = trees.with_gradients(weights, backward(jnp.ones_like(value))[0])
    return _vector(grads), _HALF_TOLERANCE if is_half else _TOLERANCE


def _without_first(grad_fn: GradFn, loss: LossCall) -> Vector | None:
    """The gradient of the batch without the first sub-batch's rows, if dropping should give it."""
    whole = loss.whole(grad_fn.loop, grad_fn.overwritten)
    plan, function = whole.plan(), whole.problem().function
    sizes, length = plan.sizes, plan.layout.length
    if plan.obstacle or length == 1 or not sizes:
        return None
    draws = [eqn for eqn in plan.traced.graph.walk() if eqn.name.startswith(("random_", "rng_"))]
    if any(
        sizes.grows(eqn.results[0]) and not any(map(sizes.grows, eqn.operands)) for eqn in draws
    ):
        return None
    arrays, count = whole.arrays, len(plan.problem.whole)
    cuts = {at: cut for at, cut in plan.taken().items() if at < len(arrays)}

    @jax.jit
    def forward(weights: list[jax.Array], data: list[jax.Array]) -> Tree:
        kept = [*weights, *data]
        for at, (dim, run) in cuts.items():
            places = np.arange(kept[at].shape[dim])
            kept[at] = jnp.take(kept[at], places[places // run % length != 0], dim, mode="clip")
        return function(*kept).loss

    grads = _vector(
        trees.with_gradients(loss.weights, jax.grad(forward)(arrays[:count], arrays[count:]))
    )
    return grads if np.isfinite(grads).all() and grads.any() else None


def _of_split_loss(plan: Plan) -> _Finding:
    """Only what the plan cannot see, or cannot reproduce, makes a split loss differ."""
    for step, _ in plan.body.walk():
        if step.eqn and step.recipe.is_fresh and not step.recipe.bodies:
            return _random(step.eqn.line())
    for step, _ in plan.body.walk():
        if step.eqn and step.eqn.name == ON_TRUST:
            why = f"the row_wise function at {step.eqn.line()} does not treat each row by itself"
            return "mixed examples", why, "remove row_wise"
    why = "the sub-batches' sums are rounded in another order, and the loss magnifies that"
    return "rounding", why, "training needs no change; to compare, use float64"


def _of_mean(plan: Plan, *, has_state: bool) -> _Finding:
    """The likeliest of the causes that the plan shows. Those that are certain come first."""
    kind = means.of(plan)
    why = f"the loss {kind.why}"
    if (size := plan.setting.group_size) > plan.problem.group_size:
        why = f"the loss couples each {size} adjacent rows, which sub-batches pull apart"
        return "split groups", why, f"{_EXACT}, or give group_size={size}"
    if isinstance(kind, means.Coupled):
        return "mixed examples", why, _EXACT
    if isinstance(kind, means.SumOfMeans):
        return "several terms", why, _EXACT
    if isinstance(kind, means.OneSum):
        remedy = f"{_EXACT}, or divide it and return the divisor as its weight"
        return "summed loss", f"{why}, and sub-batches are averaged", remedy
    if draws := [eqn for eqn in plan.traced.graph.walk() if eqn.name == "random_bits"]:
        return _random(draws[0].line())
    if misplacement := dropping.misplacement(plan):
        return "mixed examples", f"the loss {misplacement}", _EXACT
    if has_state and bool(kind.count) == whole_loss.has_weight(plan):
        why = "the loss may read mutable state, which each sub-batch changes"
        return "moving state", why, _EXACT
    if kind.count:
        line = kind.count.scalar.line()
        why = f"the loss is divided by the count at {line}, which is not its weight"
        return "wrong weight", why, f"{_EXACT}, or return Loss(value, weight) with that count"
    why = "the loss is a mean over a fixed number, and its weight varies"
    return "wrong weight", why, f"{_EXACT}, or return the loss without a weight"


def _random(line: str) -> _Finding:
    why = f"the sub-batches draw other numbers than the big batch at {line}"
    return "randomness", why, "training needs no change; to compare, turn the draws off"


def _vector(grads: Tree) -> Vector:
    leaves = trees.gradients(Overwritten().hidden(grads))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def _distance(actual: Vector, expected: Vector) -> float:
    """The norm of the difference, as a share of the norm of `expected`, which is finite."""
    wide = expected.astype(np.result_type(expected, np.float64))
    return float(np.nan_to_num(np.linalg.norm(actual - wide) / np.linalg.norm(wide), nan=1.0))


def _on_host(leaf: Tree) -> Tree:
    """Takes a leaf off its devices, in float32 or wider."""
    if not is_array(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        return leaf
    leaf = jax.device_get(leaf)
    return trees.widen(leaf) if trees.is_gradient(leaf) else jnp.asarray(leaf)
