"""The derivative of a maximum or a minimum over some dimensions.

JAX shares it among the elements that equal the result. XLA may compute those elements twice, and
round them differently, so that none is equal and the gradient is wrong or NaN. Which programs that
strikes is chance, and splitting one changes it. So the ties are found here, on one stored copy.
"""

from typing import Any

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import kernels, versions
from paxclip.optimizers._split.graph import Eqn

_EXTREMES = {"reduce_max": jnp.max, "reduce_min": jnp.min}


def has_ties(eqn: Eqn) -> bool:
    """Whether an operation's derivative goes by them."""
    return eqn.name in _EXTREMES and jnp.issubdtype(eqn.results[0].aval.dtype, jnp.floating)


def of(eqn: Eqn, operand: Any) -> Any:
    """Which elements equal the result."""

    def found(stored: Any) -> Any:
        return stored == _EXTREMES[eqn.name](stored, tuple(eqn.params["axes"]), keepdims=True)

    return kernels.on_one_copy(found, jax.lax.stop_gradient(operand))


def bind(eqn: Eqn, operand: Any) -> Any:
    """Runs such an operation. No copy is stored if its derivative is unused, as in a softmax."""
    axes = tuple(eqn.params["axes"])

    @jax.custom_jvp
    def extreme(x: Any) -> Any:
        return versions.bind(eqn.traced, [x], {})[0]

    @extreme.defjvp
    def rule(xs: Any, tangents: Any) -> Any:
        tied, dtype = of(eqn, xs[0]), tangents[0].dtype
        total = (tangents[0] * tied.astype(dtype)).sum(axes)
        return extreme(xs[0]), total / tied.sum(axes).astype(dtype)

    return extreme(operand)
