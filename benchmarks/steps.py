"""The contenders of the core's benchmarks, as steps that can be timed or only compiled.

A step maps `(weights, optimizer's state, last loss)` and an input to the next such triple.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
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


def _key(state: Any) -> jax.Array:
    """The last loss stands in for the number of the step."""
    return jax.random.key(jax.lax.bitcast_convert_type(state[2], jnp.uint32))


def training(value_and_grad: Any, tx: Any, calls: int = 1) -> Step:
    """A whole train step. Its input is a batch."""

    def step(state: Any, batch: jax.Array) -> Any:
        loss, grads = value_and_grad(state[0], batch, key=_key(state))
        return *optimizers.apply_gradients(tx, grads, state[1], state[0]), loss

    return Step(step, tx, calls)


def split(loss_fn: Any, tx: Any, **options: Any) -> Step:
    """`sub_batched`, which has no check."""
    in_pieces = optimizers.sub_batched(loss_fn, num_sub_batches=K, **options)
    return training(jax.value_and_grad(in_pieces), tx)


def judging(loss_fn: Any, tx: Any, **options: Any) -> Step:
    """`accumulate_value_and_grad` with the spike guard, before an optimizer that always steps."""
    grad_fn = optimizers.accumulate_value_and_grad(
        loss_fn, num_sub_batches=K, guard=optimizers.skip_spikes(), **options
    )

    def step(state: Any, batch: jax.Array) -> Any:
        params, (opt_state, verdicts), _ = state
        found = grad_fn(params, batch, key=_key(state), state=verdicts)
        params, opt_state = optimizers.apply_gradients(tx, found.grads, opt_state, params)
        return params, (opt_state, found.state), found.loss

    return Step(step, SimpleNamespace(init=lambda params: (tx.init(params), grad_fn.init(params))))


def gated(loss_fn: Any, inner: Any) -> Step:
    """The same before one that makes no step if no sub-batch is kept."""
    grad_fn, tx = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=K), ours(1, inner)

    def step(state: Any, batch: jax.Array) -> Any:
        found = grad_fn(state[0], batch, key=_key(state))
        new = optimizers.apply_gradients(
            tx, found.grads, state[1], state[0], loss_weight=found.weight
        )
        return *new, found.loss

    return Step(step, tx)


def _folded(batch: jax.Array) -> jax.Array:
    """The sub-batches take turns, so that each device keeps its rows."""
    return batch.reshape(-1, K, *batch.shape[1:]).swapaxes(0, 1)


def bare_scan(loss_fn: Any, tx: Any) -> Step:
    """The mean of the sub-batches' gradients, with no check and no weights."""

    def value_and_grad(params: Any, batch: jax.Array, key: jax.Array) -> Any:
        def add(total: Any, each: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, *each)
            return jax.tree.map(jnp.add, total, grads), loss

        zeros = jax.tree.map(jnp.zeros_like, params)
        total, losses = jax.lax.scan(add, zeros, (_folded(batch), jax.random.split(key, K)))
        return losses.mean(), jax.tree.map(lambda x: x / K, total)

    return training(value_and_grad, tx)


def microbatch(loss_fn: Any, tx: Any) -> Step:
    """The same by optax's loop."""

    def one(params: Any, rows: jax.Array, keys: jax.Array) -> Any:
        return jax.value_and_grad(loss_fn)(params, rows, keys[0])

    def value_and_grad(params: Any, batch: jax.Array, key: jax.Array) -> Any:
        mean = optax.microbatching.AccumulationType.MEAN
        keys = jax.random.split(key, len(batch))
        return optax.microbatch(one, (1, 2), len(batch) // K, mean)(params, batch, keys)

    return training(value_and_grad, tx)


def inside_one_step(loss_fn: Any, tx: Any = None, **options: Any) -> dict[str, Step]:
    """Four ways to take a gradient in K sub-batches, before one optimizer. Ours take `options`."""
    tx = tx or adam(optax.clip_by_global_norm)
    return {
        "bare scan": bare_scan(loss_fn, tx),
        "optax.microbatch": microbatch(loss_fn, tx),
        "sub_batched": split(loss_fn, tx, **options),
        "accumulate_value_and_grad": judging(loss_fn, tx, **options),
    }


def whole_steps(loss_fn: Any) -> dict[str, Step]:
    """Those, and three that skip a step whose gradients are all bad."""
    own, peer = (adam(each.clip_by_global_norm) for each in (optimizers, optax))
    return inside_one_step(loss_fn) | {
        "the same with accumulate": gated(loss_fn, own),
        "accumulate across steps": training(jax.value_and_grad(loss_fn), ours(K, own), K),
        "optax.MultiSteps": training(jax.value_and_grad(loss_fn), multi_steps(peer), K),
    }
