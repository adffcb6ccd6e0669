"""The accumulator. Every entry point of paxclip is an adapter around its three operations.

sub-batch -> add (judge, weigh, sum) -> close (is there a step?) -> apply (the optimizer)
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from paxclip.optimizers._base import dtypes, kernels, placement, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._clip import starving
from paxclip.optimizers._norms.known_norms import Known
from paxclip.optimizers._window.meter import Meter, Reading
from paxclip.optimizers._window.verdicts import Rules, Verdict

# Negative zero is the one number that, added to any weight, changes no bit of it.
_NO_CHANGE = -0.0


class SubBatch(NamedTuple):
    """What one sub-batch brings."""

    grads: Tree
    weight: ArrayLike | None = None
    """What its loss is a mean over. `None` means 1."""
    loss: ArrayLike | None = None


class Window(NamedTuple):
    """A window that has not been closed."""

    state: StageState
    """The ledger and the guards' records."""
    mean: Tree
    """The kept sub-batches' weighted mean gradient. `()` is a window of one, which needs no sum."""
    has_loss: bool = False
    reading: Reading | None = None
    """The mean's norms, where they are known already."""


class Closed(NamedTuple):
    """The decision on a window."""

    state: StageState
    mean: Tree
    step: jax.Array
    """Whether the optimizer runs. It does not in mid-window, nor for a window that is given up."""
    known: Known
    """What the clip need not find out again about the mean."""


class Applied(NamedTuple):
    """The result of a call, whether it stepped or not."""

    updates: Tree
    """Zeros unless there was a step."""
    inner: Tree
    """The optimizer's state."""
    buffer: Arrays
    """The arrays to keep for the next `add`: the mean so far, or the updates that replaced it."""


Update = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
"""Maps the mean, the optimizer's state and the weights to the updates and the next state."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulator:
    """Applies a window's rules to gradients."""

    rules: Rules
    meter: Meter = dataclasses.field(default_factory=Meter)
    constrain: Callable[[Tree], Tree] = trees.unchanged
    """Holds gradients, weights and the optimizer's state to their variables' shardings."""

    def __post_init__(self) -> None:
        if not self.rules.guards:  # Only guards can tell the layers of a variable apart.
            object.__setattr__(self, "meter", dataclasses.replace(self.meter, layer_rank=None))

    def of_length(self, length: int) -> "Accumulator":
        return dataclasses.replace(self, rules=dataclasses.replace(self.rules, length=length))

    def init(self, params: Tree) -> StageState:
        return self.rules.init(trees.norm_dtype(trees.gradients(params)))

    def add(
        self,
        window: Window,
        sub_batch: SubBatch,
        *,
        reading: Reading | None = None,
        flush: ArrayLike = False,
        overflowed: ArrayLike = False,
    ) -> tuple[Window, Verdict]:
        """Judges a sub-batch, and blends it into the mean if it is kept.

        `reading` has the gradient's norms, where they are known already. `flush` marks a call that
        ends the window early. A gradient that has `overflowed` under a loss scale is no anomaly.
        """
        grads, weight, loss = sub_batch
        with jax.named_scope("paxclip_guard"):
            reading = reading or self.meter.read(grads)
            state, verdict = self.rules.admit(
                window.state, reading, weight=weight, loss=loss, flush=flush, overflowed=overflowed
            )
        if self.rules.length == 1 and not jax.tree.leaves(window.mean):
            return Window(state, grads, loss is not None, reading), verdict
        return Window(state, self.blend(window.mean, grads, verdict), loss is not None), verdict

    def blend(self, mean: Tree, grads: Tree, verdict: Verdict, *, hopeful: bool = False) -> Tree:
        """Returns the mean with a sub-batch's gradient in it, as far as the verdict allows.

        `hopeful` blends the gradient while it is measured, and not afterwards. The mean is then
        wrong unless the verdict's share is the presumed one. That is always done where nothing
        would read a wrong mean.
        """
        with jax.named_scope("paxclip_accumulate"):
            pairs, discards = _paired(mean, grads), self.rules.discards_anomalous_windows
            if discards and not hopeful:
                # No harm comes of a bad gradient here, but a stored state should hold no NaN.
                pairs = [(old, jnp.where(jnp.isfinite(new), new, 0)) for old, new in pairs]
            share = kernels.apart(verdict.presumed if hopeful or discards else verdict.share)
            flagged = zip(pairs, self.meter.are_overwritten(grads), strict=True)
            leaves = [(share.largest if flag else share.blend)(*pair) for pair, flag in flagged]
        return self.constrain(trees.with_gradients(grads, leaves))

    def close(self, window: Window, *, flush: ArrayLike = False, clippers: Tree = ()) -> Closed:
        """Ends the window if it is complete, and decides whether it makes a step.

        `clippers` is a state in which the clippers have recorded what they did to the last step.
        """
        rules, meter = self.rules, self.meter
        state, mean, has_loss, reading = window
        ends, blank = rules.ends(state, flush), meter.blank(mean)
        if rules.needs_window_norms and reading is None:
            norms = kernels.compute_if_or_always(ends, lambda: meter.norms(mean), blank.norms)
            reading = meter.reading(mean, norms)
        away = starving.has_clipped_away(clippers)
        state = rules.close(state, ends, reading or blank, has_loss=has_loss, clipped_away=away)
        return Closed(state, mean, rules.ledger(state).stepped, meter.known(mean, reading))

    def apply(
        self, closed: Closed, update: Update, inner: Tree, params: Tree, *, like: Tree
    ) -> Applied:
        """Runs `update` if there is a step. Otherwise the optimizer's state stays bit for bit.

        `like` is a sub-batch's gradient. The optimizer gets the mean in the dtypes in which it
        would get the big batch's gradient.
        """
        template = update_template = _template(like, params)

        def run(carry: tuple[Tree, Tree], params: Tree) -> tuple[Tree, Tree]:
            nonlocal update_template
            updates, inner = update(trees.like(carry[0], template), carry[1], params)
            updates = _filled(template, trees.where_gradient(template, updates))
            update_template = dtypes.widest(updates, template)
            return updates, inner

        # The updates take the mean's place, so that no further copy of the weights is needed.
        mean = dtypes.promoted(_filled(template, trees.gradients(closed.mean)), template)
        with jax.named_scope("paxclip_step"):
            result, inner = kernels.run_if(closed.step, run, (mean, inner), params, self.constrain)
        values = trees.gradients(result)
        updates = _filled(template, [jnp.where(closed.step, value, _NO_CHANGE) for value in values])
        return Applied(self.constrain(trees.like(updates, update_template)), inner, values)

    def advance(
        self, closed: Closed, step: Update, inner: Tree, weights: Tree, *, like: Tree
    ) -> tuple[Tree, Tree]:
        """The same for a `step` that returns the next state and weights. Only it reads those."""
        template = _template(like, weights)
        mean = _filled(template, trees.gradients(closed.mean))

        def run(carry: tuple[Tree, Tree], mean: Tree) -> tuple[Tree, Tree]:
            return step(trees.like(mean, template), *carry)

        with jax.named_scope("paxclip_step"):
            return kernels.run_if(closed.step, run, (inner, weights), mean, self.constrain)

    def no_updates(self, params: Tree, *, like: Tree) -> Tree:
        """The updates of a call without a step."""
        template = _template(like, params)
        leaves = [jnp.full(x.shape, _NO_CHANGE, x.dtype) for x in trees.gradients(template)]
        return _filled(template, leaves)


def empty_buffer(params: Tree) -> Tree:
    """Zeros in float32 or wider, for the mean. Integer variables get an empty node."""

    def empty(param: jax.Array) -> Tree:
        if not trees.is_gradient(param):
            return optax.MaskedNode()
        return placement.zeros_like(param, trees.wide_dtype(param))

    return jax.tree.map(empty, params)


def refilled(buffer: Tree, values: Sequence[jax.Array]) -> Tree:
    """The buffer to store after a call. A window of one has none."""
    return trees.like(values, buffer) if jax.tree.leaves(buffer) else buffer


def _paired(buffer: Tree, grads: Tree) -> list[tuple[jax.Array, jax.Array]]:
    held, given = trees.gradients(buffer), trees.gradients(grads)
    shapes = [[jnp.shape(leaf) for leaf in leaves] for leaves in (given, held)]
    if shapes[0] != shapes[1]:
        actual, wanted = (trees.listing(list(map(str, side))) or "none" for side in shapes)
        raise ValueError(
            f"The gradient has shapes {actual}, and the accumulator holds {wanted}: call init() "
            "with the variables that are trained, and migrate a state saved without accumulation."
        )
    return list(zip(held, given, strict=True))


def _template(grads: Tree, params: Tree) -> Tree:
    """The shapes and dtypes in which the inner optimizer would get one big batch's gradient."""
    leaves, structure = jax.tree.flatten(grads)
    weights = jax.tree.leaves(params)

    def describe(grad: jax.Array, weight: jax.Array) -> jax.ShapeDtypeStruct:
        if trees.is_gradient(grad):
            return jax.ShapeDtypeStruct(jnp.shape(grad), jnp.result_type(grad, weight))
        dtype = jnp.int32 if weight.dtype == jax.dtypes.float0 else weight.dtype
        return jax.ShapeDtypeStruct(jnp.shape(grad), dtype)

    weights = weights if len(weights) == len(leaves) else leaves
    return jax.tree.unflatten(structure, map(describe, leaves, weights))


def _filled(template: Tree, values: Sequence[jax.Array]) -> Tree:
    """`values` in their tree, with integer zeros for `float0`, which optax cannot add."""
    zeros = jax.tree.map(
        lambda x: x if trees.is_gradient(x) else jnp.zeros(x.shape, x.dtype), template
    )
    return trees.with_gradients(zeros, values)
