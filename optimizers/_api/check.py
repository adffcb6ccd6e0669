"""Comparing an accumulated gradient with the big batch's, and explaining a difference."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxclip.optimizers._api.losses import Losses, Mutable
from paxclip.optimizers._api.models import Model
from paxclip.optimizers._api.value_and_grad import accumulate_value_and_grad
from paxclip.optimizers._base import stages, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._diagnosis import trials
from paxclip.optimizers._diagnosis.trials import Finding, Gradient
from paxclip.optimizers._window import batches, parts

# bfloat16 has 8 bits, and a gradient is rounded several times on its way.
_HALF_TOLERANCE = 2e-2
_USE_COMBINE = "return Parts with the sums or the rows that the loss needs, and give combine="
_REMEDIES = {
    "anomaly": "give a sub-batch of padding the weight 0, and keep divisors from reaching 0",
    "randomness": "training needs no change; to compare, turn the random draws off",
    "summed loss": "divide the loss by a count, and return that count as its weight",
    "wrong weight": "return Loss(value, weight), with the number that the loss is divided by",
    "several terms": "return each term's total and count in Parts.sums, and divide in combine=",
    "mixed examples": f"{_USE_COMBINE}; a layer that mixes examples, such as batch norm, must go",
    "moving state": "let the loss read the state as it was before the step, and not from mutable",
    "not a sum": "put its total and its count in Parts.sums, and divide in combine",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccumulationCheck:
    """The result of `check_accumulation`. Printing it gives a sentence or two.

    Attributes:
        matches: Whether the accumulated gradient is the big batch's, to within `tolerance`.
        distance: The norm of their difference, as a share of the big batch's gradient norm.
        tolerance: 1e-5, or 0.02 for a loss that computes in half precision.
        cause: `None` for a match. Otherwise it is `"anomaly"`, `"randomness"`, `"split groups"`,
            `"wrong weight"`, `"summed loss"`, `"several terms"`, `"mixed examples"`,
            `"not a sum"` or `"moving state"`.
        why: What the experiments showed.
        remedy: What to do about it.
    """

    matches: bool
    distance: float
    tolerance: float
    cause: str | None = None
    why: str | None = None
    remedy: str | None = None

    def __str__(self) -> str:
        off = f"The gradient is {self.distance:.1e} of its norm from the big batch's"
        if self.matches:
            return f"{off}, which is a match: rounding allows {self.tolerance:.0e}."
        return f"{off}. Cause, {self.cause}: {self.why}. Remedy: {self.remedy}."


def check_accumulation(
    loss_fn: Callable[..., Any],
    params: Tree,
    batch: Tree,
    *unsplit: Any,
    num_sub_batches: int,
    combine: Callable[..., Any] | None = None,
    group_size: int = 1,
    wrt: Any = None,
    key: jax.Array | None = None,
    mutable: Tree = None,
) -> AccumulationCheck:
    """Tells whether accumulation gives the big batch's gradient, and if it does not, why.

    >>> def loss_fn(w, x):
    ...     return jnp.sum(w * x)
    >>> check_accumulation(loss_fn, 1.0, jnp.arange(4.0), num_sub_batches=2).cause
    'summed loss'

    This runs the whole batch at once, in float32 and on one device, so use a small model or a small
    batch. Its rows should vary, and be padded unevenly. Without `combine`, the answer also holds
    for `accumulate`.

    Args:
        loss_fn: As in `accumulate_value_and_grad`.
        params: The weights, or a model. It is left as it is.
        batch: The whole batch.
        *unsplit: Further arguments for `loss_fn`.
        num_sub_batches: As in `accumulate_value_and_grad`.
        combine: As in `accumulate_value_and_grad`.
        group_size: As in `accumulate_value_and_grad`.
        wrt: As in `accumulate_value_and_grad`.
        key: A random key, if `loss_fn` takes one.
        mutable: The mutable state, if `loss_fn` takes one.

    Returns:
        An `AccumulationCheck`.

    Raises:
        ValueError: The big batch's gradient is zero or not finite, so that there is nothing to
            compare. The errors of `accumulate_value_and_grad` are raised here too.
    """
    grad_fn = accumulate_value_and_grad(
        loss_fn, num_sub_batches=num_sub_batches, combine=combine, group_size=group_size, wrt=wrt
    )
    params, batch, mutable, unsplit = jax.tree.map(_on_host, (params, batch, mutable, unsplit))
    model = Model(params, unsplit, wrt)
    start = Mutable(mutable, model.carried())
    window = _Window(
        Losses(loss_fn, combine, model), model.weights, batch, key, start, num_sub_batches
    )
    with jax.default_matmul_precision("float32"):
        run = functools.partial(grad_fn.window, window.losses)
        result = jax.jit(run)(model.weights, batch, key, start, grad_fn.init(params))
        whole, tolerance = window.gradient(batch).values, window.tolerance
        if not (np.isfinite(whole).all() and whole.any()):
            raise ValueError(
                f"The big batch's gradient has the norm {np.linalg.norm(whole)}, so there is "
                "nothing to compare: give other weights, or a batch without bad rows."
            )
        distance = trials.distance(np.asarray(_vector(result.grads)), whole)
        if distance <= tolerance:
            return AccumulationCheck(matches=True, distance=distance, tolerance=tolerance)
        if counts := _anomalies(result.state):
            found = Finding(
                "anomaly", f"the big batch is finite, but sub-batches are not ({counts})"
            )
            remedy = None
        else:
            found, remedy = window.explain(group_size)
    return AccumulationCheck(
        matches=False,
        distance=distance,
        tolerance=tolerance,
        cause=found.name,
        why=found.why,
        remedy=remedy or _REMEDIES[found.name],
    )


@dataclasses.dataclass(frozen=True)
class _Window:
    """Runs the loss on batches of its own choosing, with no accumulator."""

    losses: Losses
    params: Tree
    batch: Tree
    key: jax.Array | None
    mutable: Mutable
    length: int

    def explain(self, group_size: int) -> tuple[Finding, str | None]:
        """Returns the cause of a difference, and its remedy where that is not the usual one."""
        whole = self.gradient(self.batch).values
        if trials.distance(self.gradient(self.batch, 1).values, whole) > self.tolerance:
            return trials.RANDOM, None
        moving = Finding("moving state", "the loss reads mutable state, which sub-batches change")
        if self._adds_up(group_size, whole):
            return moving, None
        rows = batches.check_rows(self.batch, self.length) // self.length
        for size in range(2 * group_size, rows + 1, group_size):
            if rows % size == 0 and self._adds_up(size, whole):
                why = f"the loss couples each {size} adjacent rows, which sub-batches pull apart"
                return Finding("split groups", why), f"give group_size={size}"
        if self.losses.combine is not None:
            return self._wrong_part(group_size) or moving, None
        run = trials.Trials(self.gradient, lambda subs: _joined(subs, group_size), self.tolerance)
        found = run.cause(self._split(group_size)) or moving
        if run.better_weight == "equal":
            return found, "return the loss without a weight"
        return found, run.better_weight and f"return Loss(value, weight), with {run.better_weight}"

    def gradient(self, batch: Tree, seed: int = 0) -> Gradient:
        """The gradient of one batch's own loss."""
        values, weight = self._run(self.params, batch, seed)
        sums = {
            f"the sum of the batch's {name}": float(np.sum(leaf).real)
            for name, leaf in trees.by_name(batch).items()
        }
        return Gradient(np.asarray(values), float(weight), {"equal": 1.0} | sums)

    @functools.cached_property
    def tolerance(self) -> float:
        """How large a distance rounding can explain."""

        def loss(leaves: list[jax.Array]) -> Any:
            return self._value(trees.with_gradients(self.params, leaves), self.batch, 0)[0]

        # Only the way back to the weights counts. A mask in half precision rounds nothing.
        value, backward = jax.vjp(jax.jit(loss), trees.gradients(self.params))
        program = str(jax.make_jaxpr(backward)(value))
        return _HALF_TOLERANCE if re.search(r":(bf16|f16|f8)\w*\[", program) else trials.TOLERANCE

    def _value(self, params: Tree, batch: Tree, seed: Any) -> tuple[jax.Array, Any]:
        key, mutable = batches.fold_in(self.key, seed), _advanced(self.mutable, seed)
        own = self.losses.call(params, batch, key, mutable)
        if self.losses.combine is None:
            return own.value, own.weight
        return self.losses.combined(params, parts.checked(own))[0], own.weight

    @functools.cached_property
    def _run(self) -> Any:
        def run(params: Tree, batch: Tree, seed: jax.Array) -> Any:
            grads, weight = jax.grad(self._value, has_aux=True, allow_int=True)(params, batch, seed)
            return _vector(grads), weight

        return jax.jit(run)

    @functools.cached_property
    def _parts(self) -> Any:
        call = functools.partial(self.losses.call, mutable=self.mutable)
        return jax.jit(lambda *given: parts.checked(call(*given)))

    def _adds_up(self, group_size: int, whole: Any) -> bool:
        """Whether sub-batches that all start from the first state give the big batch."""
        if self.losses.combine is not None:
            return self._wrong_part(group_size) is None
        mean = trials.weighted_mean(list(map(self.gradient, self._split(group_size))))
        return trials.distance(mean, whole) <= self.tolerance

    def _wrong_part(self, group_size: int) -> Finding | None:
        """Finds a part whose sub-batches do not give the big batch's."""
        key, all_batches = batches.fold_in(self.key, 0), [self.batch, *self._split(group_size)]
        whole, *each = (self._parts(self.params, batch, key) for batch in all_batches)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        for name, values in trees.by_name({"sums": stacked.sums}).items():
            expected = trees.by_name({"sums": whole.sums})[name]
            if trials.distance(values[stacked.weight != 0].sum(0), expected) > self.tolerance:
                why = f"Parts.{name} of the sub-batches of non-zero weight do not add up"
                return Finding("not a sum", f"{why} to the big batch's")
        rows = batches.check_rows(self.batch, self.length) // self.length
        for name, values in trees.by_name({"rows": stacked.rows}).items():
            found = batches.in_row_order(values, group_size if values.shape[1] == rows else 1)
            if trials.distance(found, trees.by_name({"rows": whole.rows})[name]) > self.tolerance:
                why = f"a row of Parts.{name} depends on the other rows of its batch"
                return Finding("mixed examples", why)
        return None

    def _split(self, group_size: int) -> list[Tree]:
        arranged = batches.split(self.batch, self.length, group_size)
        return [batches.take(arranged, index) for index in range(self.length)]


def _joined(sub_batches: Sequence[Tree], group_size: int) -> Tree:
    def join(*leaves: Any) -> Any:
        return (
            batches.in_row_order(jnp.stack(leaves), group_size) if np.ndim(leaves[0]) else leaves[0]
        )

    return jax.tree.map(join, *sub_batches)


def _advanced(mutable: Mutable, steps: Any) -> Mutable:
    """Moves the random streams of NNX modules on."""
    if mutable.in_modules is None:
        return mutable
    state, counts = mutable.in_modules
    counts = jax.tree.map(lambda count: count + jnp.asarray(steps, count.dtype), counts)
    return mutable._replace(in_modules=(state, counts))


def _vector(grads: Tree) -> jax.Array:
    leaves = trees.gradients(Overwritten().hidden(grads))
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def _on_host(leaf: Any) -> Any:
    """Takes a leaf off its devices, in float32 or wider."""
    if not hasattr(leaf, "dtype") or not trees.is_numeric(leaf):
        return leaf
    leaf = jax.device_get(leaf)
    return trees.widen(leaf) if trees.is_gradient(leaf) else jnp.asarray(leaf)


def _anomalies(state: Tree) -> str:
    counts = {
        k.split("/")[-1]: int(v) for k, v in stages.metrics(state).items() if "anomalies" in k
    }
    return ", ".join(f"{cause}: {count}" for cause, count in counts.items() if count)
