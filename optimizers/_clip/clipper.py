"""Scaling a gradient down to a norm. Every clipper is built from this."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify
from jax.typing import DTypeLike

from paxclip.optimizers._base import checks, kernels, kinds, placement, trees
from paxclip.optimizers._base.stages import Record, StageState, counted
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._norms import known_norms, measuring

Rule = Callable[[Tree, jax.Array], tuple[jax.Array, Tree]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limit:
    """How one set of leaves is clipped."""

    max_norm: float | jax.Array | None
    norm_type: float = 2
    per_tensor: bool = False
    rule: Rule | None = None
    """Chooses the threshold from `(memory, norm)`, in place of `max_norm`."""
    init_memory: Callable[[], Tree] | None = None

    def __post_init__(self) -> None:
        checks.threshold("max_norm", self.max_norm)
        object.__setattr__(self, "norm_type", checks.norm_type(self.norm_type))
        if not trees.is_traced(self.max_norm) and self.max_norm == math.inf:
            object.__setattr__(self, "max_norm", None)

    def init(self, dtype: DTypeLike) -> Record:
        """The record before any gradient."""
        record = new_record(dtype) | {"max_norm": jnp.zeros((), dtype)}
        return record | ({"_memory": self.init_memory()} if self.init_memory else {})

    def apply(
        self, leaves: Sequence[jax.Array], norms: measuring.Norms, record: Record
    ) -> tuple[list[jax.Array], Record]:
        """The clipped leaves and the next record. `max_norm` is recorded as 0 when off."""
        record = dict(record)
        max_norm = self.max_norm
        if self.rule is not None:
            max_norm, memory = self.rule(record["_memory"], norms.total)
            values = jax.tree.leaves((norms.total, memory))
            sound = jnp.stack([jnp.isfinite(value).all() for value in values]).all()
            record["_memory"] = trees.select(sound, memory, record["_memory"])
        if max_norm is None:
            record["max_norm"] = 0
            return list(leaves), tally(record, norms.total, norms.total, jnp.ones(()))

        record["max_norm"] = max_norm = jnp.asarray(max_norm, norms.total.dtype)
        norm = norms.parts if self.per_tensor else norms.total
        first, second = _factors(norm, max_norm)
        # Scaling leaves a count of non-zeros as it is.
        count, clipped = jnp.where(first == 0, 0, norm), jnp.minimum(norm, max_norm)
        clipped = jnp.where(self.norm_type == 0, count, clipped)
        if self.per_tensor:
            scaled = [_scale(leaf, first[i], second[i]) for i, leaf in enumerate(leaves)]
            clipped = measuring.combine(clipped, self.norm_type)
        else:
            scaled = [_scale(leaf, first, second) for leaf in leaves]
        return scaled, tally(record, norms.total, clipped, jnp.min(first * second, initial=1))


def _factors(norm: jax.Array, max_norm: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two numbers whose product is `min(1, max_norm / norm)`, which alone could underflow."""
    within = norm <= max_norm
    norm = jnp.where(within, 1, norm)
    ratio, root = max_norm / norm, jnp.sqrt(max_norm) / jnp.sqrt(norm)
    split = ratio < jnp.finfo(norm.dtype).tiny
    first, second = jnp.where(split, root, ratio), jnp.where(split, root, 1)
    return kernels.apart((jnp.where(within, 1, first), jnp.where(within, 1, second)))


@jax.jit  # So that variables of one shape share a trace.
def _scale(leaf: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return (trees.widen(leaf) * first * second).astype(jnp.result_type(leaf))


def new_record(dtype: DTypeLike) -> Record:
    """The metrics that every clipper has."""
    record = {key: jnp.zeros((), dtype) for key in ("norm", "clipped_norm", "clip_rate")}
    counts = {key: jnp.zeros((), jnp.int32) for key in ("steps", "clipped_steps")}
    return record | counts | {"scale": jnp.ones((), dtype)}


def tally(record: Record, norm: jax.Array, clipped_norm: jax.Array, scale: jax.Array) -> Record:
    """`record` after one more gradient."""
    steps, clipped_steps = counted(record["steps"]), counted(record["clipped_steps"], scale < 1)
    return record | {
        "norm": norm,
        "clipped_norm": clipped_norm,
        "scale": scale,
        "steps": steps,
        "clipped_steps": clipped_steps,
        "clip_rate": clipped_steps / steps,
    }


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Clipper:
    """Clips the whole gradient as one group, which has its name. A subclass may have several."""

    name: str
    groups: dict[str, Limit]
    per_variable: bool = False
    error_if_nonfinite: bool = False
    sharded_over: Tree = None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """Returns this clipper for optax. The clipper itself is the `update` function."""
        checks.name(self.name)
        return optax.GradientTransformationExtraArgs(self.init, self)

    @staticmethod
    def behind(tx: optax.GradientTransformation) -> "Clipper | None":
        """The clipper that made `tx`, unless `tx` is a chain or comes from elsewhere."""
        return tx.update if isinstance(tx.update, Clipper) else None

    def members(self, names: tuple[str, ...]) -> dict[str, list[int]]:
        """The positions of the leaves in each group."""
        return {self.name: list(range(len(names)))}

    def pack(self, records: dict[str, Record], last: Record | None, dtype: DTypeLike) -> Record:
        """The stage's record, from those of its groups and its last one."""
        return records[self.name]

    def unpack(self, record: Record) -> dict[str, Record]:
        """The records of the groups."""
        return {self.name: record}

    def init(self, params: Tree) -> StageState:
        """Resolves the variables' names, and starts the counters."""
        names, dtype = trees.names(params), trees.norm_dtype(trees.gradients(params))
        self.members(names)
        records = {key: limit.init(dtype) for key, limit in self.groups.items()}
        record = self.pack(records, None, dtype)
        if self.per_variable:
            # `optax.tree_map_params` calls this without weights, and needs a prefix of the state.
            norms = _nest({name: jnp.zeros((), dtype) for name in names})
            record["variables"] = jnp.zeros((), dtype) if _is_placeholder(params) else norms
        return StageState({self.name: record})

    def __call__(
        self, updates: Tree, state: StageState, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, StageState]:
        """Measures and clips, with optax's signature."""
        del params, extra_args
        kinds.check_gradient(updates)
        leaves, names, offer = trees.gradients(updates), trees.names(updates), known_norms.offered()
        told = self.sharded_over
        axes = offer.axes_of(updates) if told is None else placement.shard_axes(updates, told)
        is_overwritten, positions = offer.overwritten.flags(updates), offer.positions(leaves)
        measured = trees.gradients(offer.overwritten.hidden(updates))

        def measure(group: list[int], norm_type: float) -> measuring.Norms:
            raw, their_axes, known = [measured[i] for i in group], [axes[i] for i in group], None
            if positions and not trees.is_traced(norm_type) and norm_type == 2:
                known = offer.known.norms_at([positions[i] for i in group], raw, their_axes)
            return known or measuring.measure(raw, norm_type, axes=their_axes)

        last = state.stages[self.name]
        records, members, variables = self.unpack(last), self.members(names), {}
        for key, limit in self.groups.items():
            group = members[key]
            with jax.named_scope("paxclip_clip"):
                norms = measure(group, limit.norm_type)
                clipped, records[key] = limit.apply([leaves[i] for i in group], norms, records[key])
            if self.error_if_nonfinite:
                _require_finite(norms.total, key)
            for position, index in enumerate(group):
                leaves[index] = leaves[index] if is_overwritten[index] else clipped[position]
                if self.per_variable:
                    variables[names[index]] = norms.parts[position]
        record = self.pack(records, last, last["scale"].dtype)
        if self.per_variable:
            record = record | {"variables": _nest(variables)}
        new_state = trees.like(StageState({self.name: record}), state)
        return trees.with_gradients(updates, leaves), new_state


def of_whole(limit: Limit, name: str, **options: Any) -> optax.GradientTransformationExtraArgs:
    """The transformation that has one limit for the whole gradient."""
    checks.name(name)
    return Clipper(name=name, groups={name: limit}, **unpacked(options)).transformation()


def _is_placeholder(params: Tree) -> bool:
    """Whether it is an empty node of a kind that no model has."""
    return not jax.tree.leaves(params) and not isinstance(params, Collection | None)


def unpacked(options: dict[str, Any]) -> dict[str, Any]:
    """Returns a factory's `**options`, which `optax.inject_hyperparams` passes as one keyword."""
    return unpacked(options["options"]) if "options" in options else options


def _nest(values: Record) -> Record:
    """Splits keys at slashes, which checkpoint libraries would read as folders."""
    nested: Record = {}
    for name, value in values.items():
        *parents, last = name.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, nested)[last] = value
    return nested


def _require_finite(norm: jax.Array, name: str) -> None:
    message = (
        f"The gradient norm of {name!r} is {{norm}}, so it cannot be clipped. To skip such "
        "steps, wrap the optimizer in accumulate() and drop error_if_nonfinite."
    )
    if trees.is_traced(norm):
        # A check travels as a value. Raising from a callback would hang the other devices.
        checkify.check(jnp.isfinite(norm), message, norm=norm)
    elif not jnp.isfinite(norm):
        raise FloatingPointError(message.format(norm=norm))
