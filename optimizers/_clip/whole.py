"""The clippers that have one threshold for the whole gradient."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Limit, Rule, of_whole, unpacked


def clip_by_global_norm(
    max_norm: float | jax.Array | None,
    *,
    norm_type: float = 2,
    name: str = "clip",
    per_variable: bool = False,
    error_if_nonfinite: bool = False,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales the gradient by `max_norm / norm` where its norm is above `max_norm`.

    >>> tx = clip_by_global_norm(1.0)
    >>> grads = jnp.array([300, 400], jnp.float16)
    >>> tx.update(grads, tx.init(grads))[0]
    Array([0.6, 0.8], dtype=float16)

    Args:
        max_norm: The threshold. `None` or infinity measures, and changes no bit.
        norm_type: As in `global_norm`.
        name: The prefix of this stage's metrics.
        per_variable: Also report each variable's norm, as `<name>/variables/<path>`.
        error_if_nonfinite: Raise `FloatingPointError` on a NaN or infinite norm. Under `jit`,
            wrap the step in `jax.experimental.checkify.checkify`.
        sharded_over: As in `global_norm`. Inside `accumulate`, the default is that
            of `accumulate`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: `max_norm` is 0, negative or NaN, or `norm_type` or `name` is not valid.
    """
    return of_whole(
        Limit(max_norm=max_norm, norm_type=norm_type),
        name,
        per_variable=per_variable,
        error_if_nonfinite=error_if_nonfinite,
        sharded_over=sharded_over,
    )


def measure_global_norm(
    *, name: str = "measure", **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Reports the norm and passes the gradient on.

    Args:
        name: The prefix of this stage's metrics.
        **options: `norm_type`, `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: `norm_type` or `name` is not valid.
    """
    return clip_by_global_norm(None, name=name, **unpacked(options))


def clip_by_tensor_norm(
    max_norm: float | jax.Array | None, *, norm_type: float = 2, name: str = "clip", **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf by its own norm. The metric `scale` is the smallest of the factors.

    Args:
        max_norm: The threshold for each leaf. `None` only measures.
        norm_type: As in `global_norm`.
        name: The prefix of this stage's metrics.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: `max_norm` is 0, negative or NaN, or `norm_type` or `name` is not valid.
    """
    limit = Limit(max_norm=max_norm, norm_type=norm_type, per_tensor=True)
    return of_whole(limit, name, **options)


def clip_by_rule(
    rule: Rule, *, init: Callable[[], Tree], name: str, norm_type: float = 2, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Clips to a threshold that adapts. This is how to write a clipper of your own.

    Args:
        rule: A function from `(memory, norm)` to `(max_norm, next memory)`. The memory is
            whatever the rule wants to keep between steps. It stays as it was where the norm or
            the next memory is not finite.
        init: Returns the first memory, a pytree of arrays.
        name: The prefix of this stage's metrics.
        norm_type: As in `global_norm`.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: `norm_type` or `name` is not valid.
    """
    limit = Limit(max_norm=None, norm_type=norm_type, rule=rule, init_memory=init)
    return of_whole(limit, name, **options)
