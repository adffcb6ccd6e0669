"""The derivative of a maximum or a minimum over some dimensions.

JAX shares it among the elements that equal the result. XLA may compute those elements twice, and
round them differently, so that none is equal and the gradient is wrong or NaN. Which programs that
strikes is chance, and splitting one changes it. So the ties are found here, on one stored copy.
"""

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import kernels, versions
from paxclip.optimizers._split.graph import TIES, Eqn

_EXTREMES = {"reduce_max": jnp.max, "reduce_min": jnp.min}


def has_ties(eqn: Eqn) -> bool:
    """Whether an operation's derivative goes by them."""
    return eqn.name in _EXTREMES and eqn.results[0].is_of(jnp.floating)


def of(eqn: Eqn, operand: jax.Array) -> jax.Array:
    """Which elements equal the result."""

    def is_extreme(stored: jax.Array) -> jax.Array:
        return stored == _EXTREMES[eqn.name](stored, tuple(eqn.params["axes"]), keepdims=True)

    return kernels.on_one_copy(is_extreme, jax.lax.stop_gradient(operand))


def bind(eqn: Eqn, operand: jax.Array) -> jax.Array:
    """Runs such an operation. No copy is stored if its derivative is unused, as in a softmax."""
    axes = tuple(eqn.params["axes"])

    @jax.custom_jvp
    def extreme(x: jax.Array) -> jax.Array:
        return versions.bind(eqn.traced, [x], {})[0]

    @extreme.defjvp
    def rule(xs: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        tied, dtype = of(eqn, xs[0]), tangents[0].dtype
        total = (tangents[0] * tied.astype(dtype)).sum(axes)
        return extreme(xs[0]), total / tied.sum(axes).astype(dtype)

    with jax.named_scope(TIES):
        return extreme(operand)
