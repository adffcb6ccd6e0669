"""Accumulation across calls: one sub-batch a call, one optimizer step a window."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers import _dtypes, _gate, _norms, _state, _trees
from paxclip.optimizers._guard import Guard, as_guards
from paxclip.optimizers._state import StageState
from paxclip.optimizers._trees import Tree
from paxclip.optimizers._window import Verdict, Window, stacked_by

_NEAR_LOSS_WEIGHT = {"weight", "weights", "loss_weights", "sample_weight"}


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    ledger: StageState
    buffer: Tree
    """The window's mean so far, or the last updates once it has ended. `()` where none is kept."""
    inner: optax.OptState


class Pending(NamedTuple):
    """A window after its latest sub-batch, before the optimizer has seen it."""

    ledger: StageState
    mean: Tree
    has_loss: bool
    norms: _norms.Norms | None = None
    """The mean's norms, where they are known already."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulator:
    """`accumulate` in two halves, for callers that need the verdict before the step."""

    window: Window
    inner: optax.GradientTransformationExtraArgs
    buffered: bool
    pin: Callable[[Tree], Tree] = _trees.unchanged

    def init(self, params: Tree) -> AccumulateState:
        """The first state."""
        buffer = jax.tree.map(_empty_buffer, params) if self.buffered else ()
        state = AccumulateState(self.window.init(params), buffer, self.inner.init(params))
        if _state.records_with(state.inner, "stepped"):
            raise ValueError(
                "accumulate() is nested in accumulate(), which would lose the weights: use one, "
                "with the product of the lengths."
            )
        _state.records(state)  # Fails early where two stages have one name.
        return state

    def add(
        self, state: AccumulateState, grads: Tree, *, loss: Any = None, **sub_batch: Any
    ) -> tuple[Verdict, Pending]:
        """Judges a sub-batch and adds it to the mean."""
        grads = self.pin(grads)
        with jax.named_scope("paxclip_guard"):
            norms = self.window.measure(grads)
            verdict, ledger = self.window.admit(state.ledger, grads, norms, loss=loss, **sub_batch)
        if not self.buffered:
            return verdict, Pending(ledger, grads, loss is not None, norms)
        with jax.named_scope("paxclip_accumulate"):
            mean = [verdict.blend(*pair) for pair in _paired(state.buffer, grads)]
        pinned = self.pin(_trees.with_gradients(grads, mean))
        return verdict, Pending(ledger, pinned, loss is not None)

    def step(
        self,
        state: AccumulateState,
        pending: Pending,
        grads: Tree,
        params: Tree,
        *,
        flush: Any = False,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulateState]:
        """Runs the inner optimizer if the window has ended. `grads` only lends its dtypes."""
        closing = self.window.close(
            pending.ledger,
            pending.mean,
            has_loss=pending.has_loss,
            norms=pending.norms,
            flush=flush,
        )
        template = update_template = _template(grads, params)

        def run_inner(carry: tuple[Tree, Tree], params: Tree) -> tuple[Tree, Tree]:
            nonlocal update_template
            mean = _trees.like(carry[0], template)
            with _norms.reusing(_trees.gradients(mean), closing.norms):
                updates, inner = self.inner.update(mean, carry[1], params, **extra_args)
            updates = _filled(template, _where_gradient(template, updates))
            update_template = _dtypes.widest(updates, template)
            return updates, inner

        # The updates take the mean's place, so that no further copy of the weights is needed.
        mean = _filled(template, _trees.gradients(pending.mean))
        carry = (mean if self.buffered else _trees.like(mean, template), state.inner)
        with jax.named_scope("paxclip_step"):
            result, inner = _gate.run_if(closing.step, run_inner, carry, params, self.pin)
        values = _trees.gradients(result)
        buffer = _trees.like(values, state.buffer) if self.buffered else ()
        # Negative zero is the one number that, added to any weight, changes no bit of it.
        updates = _filled(template, [jnp.where(closing.step, value, -0.0) for value in values])
        new_state = AccumulateState(closing.ledger, buffer, inner)
        return self.pin(_trees.like(updates, update_template)), new_state

    def update(
        self,
        updates: Tree,
        state: AccumulateState,
        params: Tree = None,
        *,
        loss_weight: Any = None,
        loss: Any = None,
        flush: Any = False,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulateState]:
        """Both halves, with optax's signature."""
        if loss_weight is None and (near := _NEAR_LOSS_WEIGHT.intersection(extra_args)):
            warnings.warn(
                f"paxclip: {min(near)}= goes to the inner optimizer, and sub-batches weigh "
                "equally: write loss_weight= to weigh them, or add loss_weight=1 if this is meant.",
                stacklevel=2,
            )
        _, pending = self.add(state, updates, weight=loss_weight, loss=loss, flush=flush)
        return self.step(state, pending, updates, params, flush=flush, **extra_args)


def _empty_buffer(param: Any) -> Any:
    if not _trees.is_gradient(param):
        return optax.MaskedNode()
    return jnp.zeros_like(param, dtype=_trees.wide_dtype(param))


def _paired(buffer: Tree, grads: Tree) -> list[tuple[jax.Array, jax.Array]]:
    held, given = jax.tree.leaves(buffer), _trees.gradients(grads)
    shapes = [[jnp.shape(leaf) for leaf in leaves] for leaves in (given, held)]
    if shapes[0] != shapes[1]:
        found, wanted = (_trees.listing(list(map(str, each))) or "none" for each in shapes)
        raise ValueError(
            f"The gradient has shapes {found}, and the accumulator holds {wanted}: call init() "
            "with the variables that are trained, and migrate a state saved without accumulation."
        )
    return list(zip(held, given, strict=True))


def _template(grads: Tree, params: Tree) -> Tree:
    """The shapes and dtypes in which the inner optimizer would get one big batch's gradient."""
    leaves, structure = jax.tree.flatten(grads)
    weights = jax.tree.leaves(params)

    def describe(grad: Any, weight: Any) -> jax.ShapeDtypeStruct:
        if _trees.is_gradient(grad):
            return jax.ShapeDtypeStruct(jnp.shape(grad), jnp.result_type(grad, weight))
        dtype = jnp.int32 if weight.dtype == jax.dtypes.float0 else weight.dtype
        return jax.ShapeDtypeStruct(jnp.shape(grad), dtype)

    weights = weights if len(weights) == len(leaves) else leaves
    return jax.tree.unflatten(structure, map(describe, leaves, weights))


def _where_gradient(template: Tree, updates: Tree) -> list[jax.Array]:
    """The updates of the real and complex variables. Some optimizers make floats of the others."""
    pairs = zip(jax.tree.leaves(template), jax.tree.leaves(updates), strict=True)
    return [update for model, update in pairs if _trees.is_gradient(model)]


def _filled(template: Tree, values: Sequence[jax.Array]) -> Tree:
    """`values` in their tree, with integer zeros for `float0`, which optax cannot add."""
    zeros = jax.tree.map(
        lambda x: x if _trees.is_gradient(x) else jnp.zeros(x.shape, x.dtype), template
    )
    return _trees.with_gradients(zeros, values)


def accumulate(
    inner: optax.GradientTransformation,
    *,
    num_sub_batches: int | Callable[[jax.Array], Any],
    on_anomaly: str = "replace",
    max_sub_batch_norm: float | None = None,
    guard: Guard | Sequence[Guard] | None = None,
    stacked: Sequence[str] = (),
    sharded_over: Tree = None,
    name: str = "accumulate",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once a window, on the weighted mean of the window's gradients.

    >>> tx = accumulate(optax.sgd(1.0), num_sub_batches=2)
    >>> _, state = tx.update(jnp.array(8.0), tx.init(jnp.array(0.0)), loss_weight=1)
    >>> float(tx.update(jnp.array(0.0), state, loss_weight=3)[0])
    -2.0

    `update` takes the gradient of a sub-batch's mean loss, and returns zeros until the window
    ends. Beside `loss_weight` it takes `loss`, for guards, and `flush`, which ends the window
    with this sub-batch. Other keywords go to `inner`, from the call that ends the window.

    Args:
        inner: Any optax optimizer. The clip goes inside it.
        num_sub_batches: The window's length, or a function from optimizer steps to it. At the
            constant 1 no buffer is kept, and only the guard remains.
        on_anomaly: `"replace"` takes another sub-batch in a bad one's place, `"drop"` averages
            the rest, and `"skip_window"` gives up the window.
        max_sub_batch_norm: A norm at or above this is an anomaly, as NaN and infinity are.
        guard: Further guards.
        stacked: Patterns for variables whose first dimension counts layers, so that guards can
            tell the layers apart.
        sharded_over: As in `global_norm`.
        name: The prefix of this stage's metrics.
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner={inner!r} is not valid: give an optimizer, such as optax.sgd(0.1).")
    window = Window(
        length=num_sub_batches,
        on_anomaly=on_anomaly,
        max_norm=max_sub_batch_norm,
        guards=as_guards(guard),
        name=name,
        layer_rank=stacked_by(stacked),
        sharded_over=sharded_over,
    )
    stages = Accumulator(
        window=window, inner=optax.with_extra_args_support(inner), buffered=num_sub_batches != 1
    )
    return optax.GradientTransformationExtraArgs(stages.init, stages.update)


def flush(
    tx: optax.GradientTransformationExtraArgs, state: Tree, params: Tree, **extra_args: Any
) -> tuple[Tree, optax.OptState]:
    """Steps on a part-filled window, and returns what `tx.update` does. An empty one is left."""
    nothing = jax.tree.map(jnp.zeros_like, params)
    updates, state = tx.update(nothing, state, params, loss_weight=0, flush=True, **extra_args)
    return updates, state


def has_stepped(state: optax.OptState, *, name: str = "accumulate") -> jax.Array:
    """Whether the last call of the stage `name` made an optimizer step."""
    windows = _state.records_with(state, "stepped")
    if name not in windows:
        raise ValueError(
            f"The state has no accumulate() stage named {name!r}: it has {list(windows)}."
        )
    stepped: jax.Array = windows[name]["stepped"]
    return stepped
