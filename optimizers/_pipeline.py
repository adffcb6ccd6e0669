"""Guard, accumulate, clip and base optimizer, connected and laid out the way Pax needs.

Pax walks its optimizer state by shape, to find EMA weights among other things. So the window's
state is one more entry beside the base optimizer's entries, and does not wrap them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from paxclip.optimizers import _norms, _state, _trees
from paxclip.optimizers._accumulate import AccumulateState, Accumulator, Pending
from paxclip.optimizers._clipping import Clipper
from paxclip.optimizers._state import Record
from paxclip.optimizers._trees import Tree
from paxclip.optimizers._window import Verdict, Window

ENTRY = "paxclip"
FORMAT = 1
"""The version of the entry's layout, which every checkpoint records."""


def attach(base: Tree, entry: Any) -> Tree:
    """The base optimizer's state with the window's entry beside its own."""
    if type(base) is tuple:
        return (*base, {ENTRY: entry})
    if isinstance(base, dict):
        return type(base)({**base, ENTRY: entry})
    raise TypeError(
        f"The optimizer's state is a {type(base).__name__}: return a chain from "
        "get_grad_transformation, as Praxis's optimizers do."
    )


def detach(state: Tree) -> tuple[Tree, Record | None]:
    """Undoes `attach`. A state of stock Pax has no entry."""
    if isinstance(state, dict) and ENTRY in state:
        return type(state)({k: v for k, v in state.items() if k != ENTRY}), state[ENTRY]
    if type(state) is tuple and state and isinstance(state[-1], dict) and ENTRY in state[-1]:
        return state[:-1], state[-1][ENTRY]
    return state, None


def require_entry(state: Tree) -> tuple[Tree, Record]:
    """`detach`, for a state that must have an entry."""
    base, entry = detach(state)
    if entry is None:
        raise ValueError(
            "The optimizer state was made without accumulation, guard or clipper: make it with "
            "this config's init, or fit its checkpoint with `paxclip migrate`."
        )
    return base, entry


class Base(NamedTuple):
    """A base optimizer whose `update` also returns its summaries, as one vector."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree, jax.Array]]
    count_summaries: Callable[[Tree, Tree], int]


class Stepped(NamedTuple):
    """What a call leaves."""

    updates: Tree
    base: Tree
    entry: Record
    weights: Tree
    """The trained weights with the updates in them, where the pipeline has an `apply`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The stages for one model.

    Methods take trees of all the variables that the base optimizer knows. Only the trained ones
    are judged, summed and clipped; the base optimizer sees zero gradients for the others.
    """

    window: Window
    buffered: bool
    clip: optax.GradientTransformation
    base: Base
    trained: Callable[[Tree], Tree]
    """Masks the variables that are not trained."""
    norm_summaries: bool = True
    common_dtype: bool = False
    """Pax's global clip leaves all gradients in the widest dtype among them. True does so too."""
    pin: Callable[[Tree], Tree] = _trees.unchanged
    apply: Callable[[Tree, Tree], Tree] | None = None
    """Adds updates to the trained weights. In the step's loop, that is free between windows."""

    def init(self, variables: Tree) -> Tree:
        """The whole state."""
        base = self.base.init(variables)
        return attach(base, self.new_entry(variables, base))

    def new_entry(self, variables: Tree, base: Tree) -> Record:
        """The window's entry, before any gradient."""
        state = self._accumulator().init(self.trained(variables))
        # Checkpoints cannot hold an empty array.
        summaries = jnp.zeros(max(self.base.count_summaries(variables, base), 1), jnp.float32)
        return _entry(state._replace(inner=state.inner | {"summaries": summaries}))

    def add(self, entry: Record, grads: Tree, **sub_batch: Any) -> tuple[Verdict, Pending]:
        """Judges a sub-batch and adds it to the window."""
        state = AccumulateState(entry["ledger"], entry.get("buffer", ()), None)
        return self._accumulator().add(state, self.trained(grads), **sub_batch)

    def step(
        self, base: Tree, entry: Record, pending: Pending, grads: Tree, variables: Tree
    ) -> Stepped:
        """Steps if the window has ended."""
        trained = self.trained(variables)
        inner = {key: entry[key] for key in ("clip", "last", "summaries")} | {"base": base}
        if self.apply is not None:
            inner["weights"] = trained
        state = AccumulateState(entry["ledger"], entry.get("buffer", ()), inner)
        grads = _trees.like_structure(self.trained(grads), trained)
        updates, state = self._accumulator().step(
            state, pending, grads, trained, variables=variables
        )
        base, weights = state.inner["base"], state.inner.get("weights")
        return Stepped(self._widen_to(variables, updates), base, _entry(state), weights)

    def update(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        """All stages, with optax's signature."""
        base, entry = require_entry(state)
        _, pending = self.add(entry, grads)
        step = self.step(base, entry, pending, grads, grads if params is None else params)
        return step.updates, attach(step.base, step.entry)

    def clip_and_measure(self, mean: Tree, state: Record, weights: Tree) -> tuple[Tree, Record]:
        """The clipped gradient, with `state`'s "clip" and "last" brought up to date."""
        leaves, last = _trees.gradients(mean), state["last"]
        norms = _norms.measure(leaves)
        with _norms.reusing(leaves, norms):
            clipped, clip_state = self.clip.update(mean, state["clip"], weights)
        last = last | {"raw_norm": norms.total, "variable_norms": norms.parts}
        if self.norm_summaries:
            last["clipped_norm"] = self._clipped_norm(clipped, clip_state)
        return clipped, state | {"clip": clip_state, "last": last}

    def _clipped_norm(self, clipped: Tree, clip_state: Tree) -> jax.Array:
        clipper = Clipper.behind(self.clip)
        if clipper and all(limit.norm_type == 2 for limit in clipper.limits().values()):
            return _state.metrics(clip_state)[f"{clipper.name}/clipped_norm"]
        return _norms.measure(_trees.gradients(clipped)).total

    def _accumulator(self) -> Accumulator:
        inner = optax.GradientTransformationExtraArgs(self._init_inner, self._update_inner)
        return Accumulator(window=self.window, inner=inner, buffered=self.buffered, pin=self.pin)

    def _init_inner(self, trained: Tree) -> Record:
        last = {key: jnp.zeros(()) for key in ("raw_norm", "clipped_norm", "applied_norm")}
        tracked = _trees.gradients(trained) if self.apply else []
        last["weight_norm"] = _norms.measure(tracked).total.astype(last["raw_norm"].dtype)
        last["variable_norms"] = jnp.zeros(len(_trees.gradients(trained)))
        return {"clip": self.clip.init(trained), "last": last}

    def _update_inner(
        self, mean: Tree, state: Record, trained: Tree, *, variables: Tree
    ) -> tuple[Tree, Record]:
        weights = state.get("weights", trained)
        variables = _trees.merge(weights, variables)
        clipped, state = self.clip_and_measure(mean, state, weights)
        if self.common_dtype:
            leaves = _trees.gradients(clipped)
            dtype = jnp.result_type(*leaves) if leaves else None
            clipped = _trees.with_gradients(clipped, [leaf.astype(dtype) for leaf in leaves])
        updates, base, summaries = self.base.update(
            self.pin(self._widen_to(variables, clipped)), state["base"], variables
        )
        updates = self.pin(_trees.like_structure(self.trained(updates), mean))
        measured = {"applied_norm": updates} if self.norm_summaries else {}
        if self.apply is not None:
            state["weights"] = self.apply(weights, updates)
            measured["weight_norm"] = state["weights"]
        for key, tree in measured.items():
            state["last"][key] = _norms.measure(_trees.gradients(tree)).total
        kept = state["summaries"].at[: summaries.size].set(summaries)
        return updates, state | {"base": base, "summaries": kept}

    def _widen_to(self, variables: Tree, trained_values: Tree) -> Tree:
        """A tree like `variables`, with zeros for those that are not trained."""
        leaves, structure = jax.tree.flatten(variables)
        positions = jax.tree.leaves(self.trained(jax.tree.unflatten(structure, range(len(leaves)))))
        values = dict(zip(positions, jax.tree.leaves(trained_values), strict=True))
        filled = [values[i] if i in values else jnp.zeros_like(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, filled)


def _entry(state: AccumulateState) -> Record:
    entry = {key: value for key, value in state.inner.items() if key not in ("base", "weights")}
    buffer = {"buffer": state.buffer} if jax.tree.leaves(state.buffer) else {}
    return entry | buffer | {"ledger": state.ledger, "format": jnp.int32(FORMAT)}
