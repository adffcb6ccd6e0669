"""The contenders of the core's benchmarks, as steps that can be timed or only compiled.

A step maps `(weights, optimizer's state, last loss)` and an input to the next such triple.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from harness import Contender, K

from paxclip import optimizers


class Step(NamedTuple):
    """A step, the optimizer whose state it takes, and how many calls make a window."""

    function: Callable[[Any, Any], Any]
    tx: Any
    calls: int = 1

    def init(self, params: Any) -> Any:
        """The first state."""
        return params, self.tx.init(params), jnp.zeros(())

    def on(self, params: Any, inputs: Sequence[Any]) -> Contender:
        """Compiles it, to be timed on the first `calls` inputs."""
        return Contender(self.function, self.init(params), inputs[: self.calls])


def adam(clip: Any) -> Any:
    """The optimizer of every contender."""
    return optax.chain(clip(1.0), optax.adam(1e-3))


def ours(length: int = K, inner: Any = None, **options: Any) -> Any:
    """Ours, which skips a gradient that is not finite."""
    inner = inner or adam(optimizers.clip_by_global_norm)
    return optimizers.accumulate(inner, num_sub_batches=length, **options)


def multi_steps(inner: Any = None) -> Any:
    """optax's, with the same check."""
    inner = inner or adam(optax.clip_by_global_norm)
    return optax.MultiSteps(inner, K, should_skip_update_fn=optax.skip_not_finite)


def optimizing(tx: Any, calls: int = K, *, by_update: bool = False) -> Step:
    """The optimizer alone. Its input is a gradient. `by_update` does without `apply_gradients`."""

    def step(state: Any, grads: Any) -> Any:
        if by_update:
            updates, opt_state = tx.update(grads, state[1], state[0])
            return optax.apply_updates(state[0], updates), opt_state, state[2]
        return *optimizers.apply_gradients(tx, grads, state[1], state[0]), state[2]

    return Step(step, tx, calls)


def floor(clip: Any = optax.clip_by_global_norm) -> list[Step]:
    """The least that a window can cost: K bare additions and one clipped Adam step."""

    def add(state: Any, grads: Any) -> Any:
        return jax.tree.map(jnp.add, state[0], grads), *state[1:]

    return [Step(add, optax.identity(), K), optimizing(adam(clip), 1)]


def training(value_and_grad: Any, tx: Any, calls: int) -> Step:
    """A whole train step. Its input is a batch."""

    def step(state: Any, batch: jax.Array) -> Any:
        loss, grads = value_and_grad(state[0], batch)
        return *optimizers.apply_gradients(tx, grads, state[1], state[0]), loss

    return Step(step, tx, calls)


def in_step(loss_fn: Any, inner: Any, length: int = K, **options: Any) -> Step:
    """Ours inside one step, which makes no step if no sub-batch is kept."""
    grad_fn = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=length, **options)
    tx = ours(1, inner)

    def step(state: Any, batch: jax.Array) -> Any:
        found = grad_fn(state[0], batch)
        new = optimizers.apply_gradients(
            tx, found.grads, state[1], state[0], loss_weight=found.weight
        )
        return *new, found.loss

    return Step(step, tx)


def bare_scan(loss_fn: Any, tx: Any) -> Step:
    """A sum over the sub-batches, with no check and no weights."""

    def value_and_grad(params: Any, batch: jax.Array) -> Any:
        def add(total: Any, rows: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, rows)
            return jax.tree.map(jnp.add, total, grads), loss

        zeros = jax.tree.map(jnp.zeros_like, params)
        total, losses = jax.lax.scan(add, zeros, batch.reshape(K, -1, *batch.shape[1:]))
        return losses.mean(), jax.tree.map(lambda x: x / K, total)

    return training(value_and_grad, tx, 1)


def microbatch(loss_fn: Any, tx: Any, rows: int) -> Step:
    """optax's loop over sub-batches of so many rows, which has no check either."""
    mean = optax.microbatching.AccumulationType.MEAN
    return training(optax.microbatch(jax.value_and_grad(loss_fn), 1, rows, mean), tx, 1)


def whole_steps(loss_fn: Any, rows: int) -> dict[str, Step]:
    """Five ways to train on K sub-batches."""
    own, peer = (adam(each.clip_by_global_norm) for each in (optimizers, optax))
    return {
        "bare scan": bare_scan(loss_fn, peer),
        "microbatch": microbatch(loss_fn, peer, rows),
        "inside one step": in_step(loss_fn, own),
        "MultiSteps": training(jax.value_and_grad(loss_fn), multi_steps(peer), K),
        "across steps": training(jax.value_and_grad(loss_fn), ours(K, own), K),
    }
