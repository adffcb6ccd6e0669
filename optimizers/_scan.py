"""The loop over one batch's sub-batches inside a compiled step."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxclip.optimizers import _dtypes, _norms, _placement, _trees
from paxclip.optimizers._state import StageState
from paxclip.optimizers._trees import Tree
from paxclip.optimizers._window import Window

REPLICAS = "paxclip_replicas"
"""The axis name under `over_replicas`."""


class Pass(NamedTuple):
    """One sub-batch's results. Over replicas, each one's `grads` is its share of the sum."""

    loss: jax.Array
    weight: jax.Array
    grads: Tree
    mutable: Tree
    outputs: Tree


class Scanned(NamedTuple):
    """All sub-batches' results. Over replicas, `mean` is still each one's share of the sum."""

    mean: list[jax.Array]
    ledger: StageState
    mutable: Tree
    outputs: Tree
    """Stacked on a new first axis, as `kept` and `losses` are."""
    kept: jax.Array
    losses: jax.Array
    section_norms: dict[str, jax.Array]
    """The largest among the sub-batches, as the ledger's `sub_batch_norm` is."""


PassFn = Callable[[Tree, jax.Array | None, Tree], Pass]
"""Takes a sub-batch, its key and the mutable state."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scan:
    """Runs a window within one step."""

    window: Window
    axis_name: str | None = None
    sum_locally: bool = False

    def __post_init__(self) -> None:
        if callable(self.window.length):
            raise ValueError(
                "num_sub_batches cannot be a schedule inside one step, because it sets array "
                "shapes: give an integer, or use accumulate()."
            )
        if self.window.on_anomaly == "replace":
            raise ValueError(
                "on_anomaly='replace' needs another sub-batch, and one step has no spare: use "
                "'drop' or 'skip_window'."
            )
        needy = [f"the guard {g.name!r}" for g in self.window.guards if g.needs_sub_batch_norms]
        needy += ["a threshold on sub-batch norms"] * (self.window.max_norm is not None)
        if self.sum_locally and needy:
            raise ValueError(
                f"sum_locally=True never forms a sub-batch's gradient, and {needy[0]} needs its "
                "norm: remove one of the two."
            )

    def __call__(
        self,
        pass_fn: PassFn,
        batch: Tree,
        *,
        weights: Tree,
        ledger: StageState,
        key: jax.Array | None,
        mutable: Tree,
        pin: Callable[[Tree], Tree] = _trees.unchanged,
    ) -> Scanned:
        """Scans `batch`. `weights` shapes the mean, and `pin` holds its sharding."""
        length = self.window.length
        assert isinstance(length, int)
        # Seen as (rows, K), each device's rows stay its own. (K, rows) would cost an all-to-all.
        folded = _fold(batch, (check_rows(batch, length) // length, length))

        def pinned(mean: Iterable[jax.Array]) -> list[jax.Array]:
            return _trees.gradients(pin(_trees.with_gradients(weights, list(mean))))

        def body(carry: tuple[Any, ...], index: jax.Array) -> tuple[tuple[Any, ...], Any]:
            mean, ledger, mutable = carry
            sub_batch = jax.tree.map(
                lambda x: jax.lax.dynamic_index_in_dim(x, index, 1, False) if jnp.ndim(x) else x,
                folded,
            )
            done = pass_fn(sub_batch, _fold_in(key, index), mutable)
            with jax.named_scope("paxclip_guard"):
                verdict, ledger = self.window.admit(
                    ledger, done.grads, self._norms(done.grads), weight=done.weight, loss=done.loss
                )
            with jax.named_scope("paxclip_accumulate"):
                mean = pinned(map(verdict.blend, mean, _trees.gradients(done.grads)))
            mutable = _dtypes.fit(_dtypes.select(verdict.kept, done.mutable, mutable), mutable)
            norms = (ledger.stages[self.window.name]["sub_batch_norm"], verdict.section_norms)
            norms = jax.tree.map(lambda norm: jnp.where(done.weight != 0, norm, 0), norms)
            stacked = (done.outputs, verdict.kept, done.loss, verdict.valid, norms)
            return (mean, ledger, mutable), stacked

        mean = pinned(jnp.zeros_like(x, _trees.wide_dtype(x)) for x in _trees.gradients(weights))
        if self.axis_name is not None:
            mean, mutable = _placement.make_varying((mean, mutable), self.axis_name)
        carry, stacked = _dtypes.widening(
            lambda start: jax.lax.scan(body, (mean, ledger, start), jnp.arange(length)), mutable
        )
        (mean, ledger, mutable), (outputs, kept, losses, valid, norms) = carry, stacked
        largest, section_norms = jax.tree.map(jnp.max, norms)
        name = self.window.name
        record = ledger.stages[name] | {"is_valid": valid.all(), "sub_batch_norm": largest}
        ledger = StageState(ledger.stages | {name: record})
        return Scanned(mean, ledger, mutable, outputs, kept, losses, section_norms)

    def _norms(self, grads: Tree) -> _norms.Norms:
        if self.axis_name is None:
            return self.window.measure(grads)
        if not self.sum_locally:
            whole = jax.lax.psum(list(map(_trees.widen, _trees.gradients(grads))), self.axis_name)
            return self.window.measure(_trees.with_gradients(grads, whole))
        # The shares' 1-norms are finite where the gradient is, and say nothing more about it.
        local = dataclasses.replace(self.window, sharded_over=self.axis_name).measure(grads, p=1)
        return _norms.Norms(*(jnp.where(jnp.isfinite(x), 0, x) for x in local))


def check_rows(batch: Tree, length: int, replicas: int = 1) -> int:
    """The batch's size, which must divide into `length` sub-batches on every replica."""
    sizes = sorted({jnp.shape(x)[0] for x in jax.tree.leaves(batch) if jnp.ndim(x)})
    if len(sizes) != 1:
        raise ValueError(
            f"The batch's arrays have first dimensions {sizes}: give them all one batch size, "
            "and close over arrays that are not split."
        )
    rows, unit = int(sizes[0]), length * replicas
    if rows % unit or not rows:
        near = [n for n in (rows // unit * unit, (rows // unit + 1) * unit) if n]
        lengths = [k for k in range(1, rows + 1) if rows % (k * replicas) == 0]
        raise ValueError(
            f"A batch of {rows} rows does not divide into num_sub_batches={length}"
            + (f" on each of {replicas} replicas" if replicas > 1 else "")
            + f": use {' or '.join(map(str, near))} rows"
            + (f", or num_sub_batches from {lengths}." if lengths else ".")
        )
    return rows


def _fold(batch: Tree, shape: tuple[int, int]) -> Tree:
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]) if jnp.ndim(x) else x, batch)


def _fold_in(key: jax.Array | None, index: jax.Array) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)


def in_row_order(stacked: jax.Array) -> jax.Array:
    """Turns (K, rows, ...) back into the batch's order."""
    return jnp.swapaxes(stacked, 0, 1).reshape(-1, *stacked.shape[2:])


def weighted_mean(values: jax.Array, weights: jax.Array, axis_name: str | None = None) -> jax.Array:
    """The mean over the first axis and the replicas. Values of weight 0 may hold anything."""
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    sums = (jnp.where(weights != 0, _trees.widen(values) * weights, 0).sum(0), weights.sum(0))
    total, weight = sums if axis_name is None else jax.lax.psum(sums, axis_name)
    mean: jax.Array = total / jnp.where(weight != 0, weight, 1)
    return mean


def as_share(pass_fn: PassFn, axis_name: str) -> PassFn:
    """Turns a replica's mean loss and gradient into its share of the whole sub-batch's."""

    def shared(sub_batch: Tree, key: jax.Array | None, mutable: Tree) -> Pass:
        done = pass_fn(sub_batch, _fold_in(key, jax.lax.axis_index(axis_name)), mutable)
        own = _placement.make_varying(done.weight, axis_name)
        # A negative weight must not hide in the sum.
        total = jax.lax.psum(jnp.where(own < 0, jnp.nan, own), axis_name)

        def share(value: jax.Array) -> Any:
            return jnp.where(own != 0, _trees.widen(value) * (own / total), 0)

        grads = _trees.with_gradients(done.grads, list(map(share, _trees.gradients(done.grads))))
        loss = jax.lax.psum(share(done.loss), axis_name)
        return done._replace(loss=loss, weight=total, grads=grads)

    return shared


def over_replicas(
    function: Callable[[Tree], tuple[Tree, Tree]], batch: Tree, mesh: Mesh, axis: str, length: int
) -> tuple[Tree, Tree]:
    """Maps `function` over each replica's rows, under the axis name `REPLICAS`.

    It returns what all replicas share, and what each has of its own. The latter gains a first
    axis. A `psum` over `REPLICAS` compiles to an all-reduce over the mesh's `axis`.
    """
    if axis not in mesh.shape:
        raise ValueError(f"The mesh has no axis {axis!r}: name one of {mesh.axis_names}.")
    if getattr(mesh, "explicit_axes", ()):  # JAX cannot lower a mapped `psum` over such an axis.
        raise ValueError(
            "mesh= needs automatic axes, and this mesh has explicit ones: call the function "
            f"inside shard_map over {axis!r}, and leave mesh= out."
        )
    replicas = mesh.shape[axis]
    folded = _fold(batch, (replicas, check_rows(batch, length, replicas) // replicas))
    shared, own = jax.vmap(
        function,
        in_axes=(jax.tree.map(lambda x: 0 if jnp.ndim(x) else None, folded),),
        out_axes=(None, 0),
        axis_name=REPLICAS,
        spmd_axis_name=axis,
    )(folded)
    return shared, own


def pin_to_replica(mesh: Mesh) -> Callable[[Tree], Tree]:
    """Under `over_replicas`, keeps each replica's arrays on its own devices."""

    def pin(x: jax.Array) -> jax.Array:
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
        pinned: jax.Array = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, free))
        return pinned

    return lambda mean: jax.tree.map(pin, mean)
